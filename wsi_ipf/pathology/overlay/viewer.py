"""The viewer's tile server. It listens on loopback, and answers only under a secret path."""

import json
import math
import re
import secrets
import threading
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib import resources
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import simplejpeg
from PIL import Image

from wsi_ipf.core.arrays import Pixels
from wsi_ipf.core.errors import InputError, SlideError
from wsi_ipf.core.progress import SILENT, Reporter
from wsi_ipf.experiment.results import OVERLAYS_DIR, REPORT_HTML
from wsi_ipf.pathology.overlay.index import SlideFinder, read_viewer_index
from wsi_ipf.pathology.slides.base import WHITE, Box, Slide
from wsi_ipf.pathology.slides.canvas import SlideCanvas, resample_window, resize_pixels
from wsi_ipf.pathology.store.index import PARTS_FOLDER, QUALITY_PAGE
from wsi_ipf.pathology.store.parts import CELLS_IMAGE
from wsi_ipf.workflow.artifacts import Artifact

TILE_PX = 256
CACHED_LEVELS, LEVEL_CACHE_BYTES = 4, 64 * 2**20

OPEN_SLIDES = 3
LOOPBACK_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?")  # any port, for the sake of tunnels
SLIDE_ROUTE = re.compile(r"slides/([0-9]{1,6})(?:/([0-9]{1,2})/([0-9]{1,6})/([0-9]{1,6})\.jpg)?")
SCRIPTS = ("maps.js", "probabilities.js", "findings.js", "connection.js", "address.js", "viewer.js")
STATIC = {
    "": ("wsi_ipf.pathology.overlay", "static/index.html"),
    **{name: ("wsi_ipf.pathology.overlay", f"static/{name}") for name in (*SCRIPTS, "viewer.css")},
    **{name: ("xstatic.pkg.leaflet", f"data/{name}") for name in ("leaflet.js", "leaflet.css")},
    "cjk.otf": ("noto_cjk_sans_jp_regular", "NotoSansCJKjp-Regular.otf"),
}
KINDS = {
    ".html": "text/html; charset=utf-8",
    ".js": "text/javascript",
    ".css": "text/css",
    ".png": "image/png",
    ".jpg": "image/jpeg",
    ".otf": "font/otf",
}
PAGES = {"Report": REPORT_HTML, "Patch quality": f"store/{QUALITY_PAGE}"}
SHOW_SERVED_LINKS = b"<style>.served { display: revert; } .unserved { display: none; }</style>"
LISTED = ("name", "case", "label", "of_case", "of_slide", "call", "wrong", "verdict", "shortfall", "caveat")
HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; style-src 'self' 'unsafe-inline'; "
    "frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}

HttpResponse = tuple[HTTPStatus, str, bytes]
NOT_FOUND: HttpResponse = (
    HTTPStatus.NOT_FOUND,
    "text/plain",
    b"Not found. Use the whole address that `wsi-ipf view` printed.",
)


class TilePyramid:
    """At reduction r, a tile's pixel spans 2 ** r of the slide's. Without the slide, its stored overview stands in."""

    def __init__(self, folder: Path, described: Mapping[str, Any], finder: SlideFinder) -> None:
        self.width, self.height = described["width"], described["height"]
        self.reductions = max(0, math.ceil(math.log2(max(self.width, self.height) / TILE_PX)))
        # The stored overview spares a slide without a pyramid from being read whole.
        overview, self.overview_downsample = folder / described["file"]["overview"], described["overview_downsample"]
        self.overview = np.asarray(Image.open(overview)) if overview.is_file() else None
        self._lock = threading.Lock()
        self.slide: Slide | None = None
        self.problem: str | None = None
        try:
            slide, self._covered = finder.open(described["file"], (self.width, self.height))
            self.slide = slide
            # It does not refer to self, so its memory is freed as soon as another slide is chosen.
            self._canvas = lru_cache(CACHED_LEVELS)(lambda scale: SlideCanvas(slide, scale, LEVEL_CACHE_BYTES))
        except SlideError as error:
            if self.overview is None:
                raise
            self.problem = f"Only a coarse overview is shown. {error}"

    @property
    def finest(self) -> int:
        """The least reduction that has any detail of its own."""
        return 0 if self.slide else min(self.reductions, max(0, math.floor(math.log2(self.overview_downsample))))

    def tile(self, reduction: int, column: int, row: int) -> bytes | None:
        """A JPEG file, or None beyond the slide."""
        if reduction < self.finest:
            raise SlideError(str(self.problem))
        if reduction > self.reductions:
            return None
        span = TILE_PX << reduction
        if column * span >= self.width or row * span >= self.height:
            return None
        box = Box(column * span, row * span, span, span)
        if self.overview is not None and (2**reduction >= self.overview_downsample or not self.slide):
            pixels = self._from_overview(self.overview, box, 2**reduction)
        else:
            with self._lock:
                canvas = self._canvas(2**reduction)
            x, y, side = np.divide((box.x + self._covered.x, box.y + self._covered.y, span), canvas.downsample)
            block = canvas.read(int(x), int(y), math.ceil(x % 1 + side), math.ceil(y % 1 + side))
            pixels = resample_window(block, Box(x % 1, y % 1, side, side), TILE_PX, TILE_PX)
            # A file's last tiles may be padded with black.
            pixels[math.ceil((self.height - box.y) / 2**reduction) :] = WHITE
            pixels[:, math.ceil((self.width - box.x) / 2**reduction) :] = WHITE
        return simplejpeg.encode_jpeg(np.ascontiguousarray(pixels), 90)

    def _from_overview(self, overview: Pixels, box: Box, scale: int) -> Pixels:
        rows, columns = (max(1, round(side * self.overview_downsample / scale)) for side in overview.shape[:2])
        part = resize_pixels(overview, columns, rows)[int(box.y) // scale :, int(box.x) // scale :][:TILE_PX, :TILE_PX]
        pixels = np.full((TILE_PX, TILE_PX, 3), WHITE, np.uint8)
        pixels[: part.shape[0], : part.shape[1]] = part
        return pixels


class Viewer(ThreadingHTTPServer):
    """Serves a result's slides and maps at `url` once `serve_forever` is called.

    `slides` is a folder in which to look for slides that were moved; it is remembered. Port 0 takes a free one.
    """

    def __init__(
        self, folder: Path | str, *, slides: Path | str | None = None, port: int = 0, reporter: Reporter = SILENT
    ) -> None:
        folder = Artifact.open(folder).path
        self.index, self.secret = read_viewer_index(folder), secrets.token_urlsafe(24)
        finder = SlideFinder(folder, Path(slides) if slides else None, reporter.say)
        self._pyramid = lru_cache(OPEN_SLIDES)(lambda number: TilePyramid(folder, self.index["slides"][number], finder))
        files = [*(folder / page for page in PAGES.values()), *(folder / OVERLAYS_DIR).glob("*.png")]
        files += folder.glob(f"store/{PARTS_FOLDER}/*/{CELLS_IMAGE}")  # the quality page of version 0.1 links to them
        self._files = {file.relative_to(folder).as_posix(): file for file in files if file.is_file()}
        self._opening = threading.Lock()
        try:
            super().__init__(("127.0.0.1", port), _Handler)
        except OSError as error:
            raise InputError(f"Port {port} cannot be used ({error.strerror}). Choose another --port.") from error
        self.url = f"http://127.0.0.1:{self.server_port}/{self.secret}/"

    def answer(self, host: str, path: str) -> HttpResponse:
        # The secret keeps out the machine's other users. The host check keeps out pages that rebind their own name.
        secret, slash, route = path.partition("?")[0].removeprefix("/").partition("/")
        if not (
            LOOPBACK_HOST.fullmatch(host) and slash and secrets.compare_digest(secret.encode(), self.secret.encode())
        ):
            return NOT_FOUND
        if route in STATIC:
            package, name = STATIC[route]
            return HTTPStatus.OK, KINDS[Path(name).suffix], (resources.files(package) / name).read_bytes()
        if (file := self._files.get(unquote(route))) and file.is_file():
            return (
                HTTPStatus.OK,
                KINDS[file.suffix],
                file.read_bytes() + (SHOW_SERVED_LINKS if route in PAGES.values() else b""),
            )
        if route == "cases":
            slides = [{key: slide[key] for key in LISTED if key in slide} for slide in self.index["slides"]]
            pages = {title: page for title, page in PAGES.items() if page in self._files}
            return _json(self.index | {"slides": slides, "pages": pages})
        if not (found := SLIDE_ROUTE.fullmatch(route)) or int(found[1]) >= len(self.index["slides"]):
            return NOT_FOUND
        try:
            return self._of_slide(*(int(number) for number in found.groups() if number))
        except SlideError as error:
            return HTTPStatus.CONFLICT, "text/plain; charset=utf-8", str(error).encode(errors="replace")

    def _of_slide(self, number: int, *tile: int) -> HttpResponse:
        """A tile, or else the slide's description."""
        with self._opening:
            if not tile:  # it is sought anew whenever it is chosen, as its file may be back, or be another by now
                self._pyramid.cache_clear()
            pyramid = self._pyramid(number)
        if tile:
            return (HTTPStatus.OK, "image/jpeg", jpeg) if (jpeg := pyramid.tile(*tile)) else NOT_FOUND
        state = {"reductions": pyramid.reductions, "finest": pyramid.finest, "problem": pyramid.problem}
        return _json(self.index["slides"][number] | {"file": None} | state)


def _json(content: object) -> HttpResponse:
    return HTTPStatus.OK, "application/json", json.dumps(content).encode()


class _Handler(BaseHTTPRequestHandler):
    server: Viewer
    protocol_version, timeout, disable_nagle_algorithm = "HTTP/1.1", 60, True

    def handle(self) -> None:
        with suppress(ConnectionError):  # a browser drops the tiles that it has scrolled past
            super().handle()

    def do_GET(self) -> None:
        status, kind, body = self.server.answer(self.headers.get("Host", ""), self.path)
        self.send_response(status)
        for name, value in (HEADERS | {"Content-Type": kind, "Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *arguments: object) -> None:
        """Paths hold the secret, so they are not logged."""
