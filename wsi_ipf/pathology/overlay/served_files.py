"""The files of a result that the viewer serves: its pages, tables and pictures, and whatever those pages link to."""

import html
import re
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from wsi_ipf.experiment.publisher import QUALITY_PAGE, STORE_DIR
from wsi_ipf.experiment.results import CASES_CSV, MODEL_DIR, OVERLAYS_DIR, REPORT_HTML, SLIDES_CSV
from wsi_ipf.pathology.overlay.cluster_names import CLUSTERS_PAGE
from wsi_ipf.pathology.store.index import PARTS_FOLDER
from wsi_ipf.pathology.store.parts import CELLS_IMAGE

QUALITY_ROUTE = f"{STORE_DIR}/{QUALITY_PAGE}"
PAGES = {  # the route of each, by the title of the viewer's link
    "Report": REPORT_HTML,
    "Patch quality": QUALITY_ROUTE,
    "Model card": f"{MODEL_DIR}/model_card.html",
    CASES_CSV: CASES_CSV,
    SLIDES_CSV: SLIDES_CSV,
}
PICTURES = (f"{OVERLAYS_DIR}/*.png", f"{STORE_DIR}/{PARTS_FOLDER}/*/{CELLS_IMAGE}")
CONTENT_TYPES = {
    ".html": "text/html; charset=utf-8",
    ".csv": "text/csv; charset=utf-8",
    ".json": "application/json",
    ".js": "text/javascript",
    ".css": "text/css",
    ".png": "image/png",
    ".jpg": "image/jpeg",
    ".svg": "image/svg+xml",
    ".pdf": "application/pdf",
    ".otf": "font/otf",
}
# Users' text is escaped, so only a template can have written these.
RELATIVE_LINK = re.compile(r'<(?:a href|img src)="([^"#:]+)[#"]')
OTHER_STORES_QUALITY_LINK = re.compile(rf'<a href="([^":]*{re.escape(QUALITY_PAGE)})" class="unserved">')

SHOW_SERVED_LINKS = "<style>.served { display: revert; } .unserved { display: none; }</style>"
NAMING_SCRIPT = '<script src="names.js"></script>'


def list_served_files(folder: Path) -> dict[str, Path]:
    """Return the only files that may be served, by route. All but the quality page lie in the folder."""
    pending = {route: folder / route for route in (*PAGES.values(), CLUSTERS_PAGE)}
    for pattern in PICTURES:
        pending |= {file.relative_to(folder).as_posix(): file for file in folder.glob(pattern)}
    report = folder / REPORT_HTML
    if report.is_file() and (link := OTHER_STORES_QUALITY_LINK.search(_read_page(report))):
        pending[QUALITY_ROUTE] = folder / _link_to_path(link[1])
    files = {}
    while pending:
        route, file = pending.popitem()
        if route in files or file.suffix not in CONTENT_TYPES or not file.is_file():
            continue
        files[route] = file
        if file.suffix == ".html":
            for target in map(_link_to_path, RELATIVE_LINK.findall(_read_page(file))):
                if not target.is_absolute() and ".." not in target.parts:
                    pending.setdefault(str(PurePosixPath(route).parent / target), file.parent / target)
    return files


def read_served_file(route: str, file: Path) -> bytes:
    """Return a file's content. A page gains the links and fields that work only while it is served."""
    if file.suffix != ".html":
        return file.read_bytes()
    page = OTHER_STORES_QUALITY_LINK.sub(f'<a href="{QUALITY_ROUTE}">', _read_page(file))
    page += SHOW_SERVED_LINKS
    if route == CLUSTERS_PAGE:
        page += NAMING_SCRIPT
    return page.encode()


def _read_page(file: Path) -> str:
    return file.read_text("utf-8", errors="replace")


def _link_to_path(link: str) -> PurePosixPath:
    return PurePosixPath(unquote(html.unescape(link)).replace("\\", "/"))
