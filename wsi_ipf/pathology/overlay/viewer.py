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
from wsi_ipf.core.progress import SILENT, Reporter, pluralise
from wsi_ipf.experiment.publisher import QUALITY_PAGE
from wsi_ipf.experiment.results import OVERLAYS_DIR, REPORT_HTML
from wsi_ipf.pathology.overlay.index import SlideFinder, read_viewer_index
from wsi_ipf.pathology.overlay.scores import TILE_PX
from wsi_ipf.pathology.slides.base import WHITE, Box, Slide
from wsi_ipf.pathology.slides.canvas import SlideCanvas, resample_window, resize_pixels
from wsi_ipf.pathology.store.index import PARTS_FOLDER
from wsi_ipf.pathology.store.parts import CELLS_IMAGE
from wsi_ipf.workflow.artifacts import Artifact

MAX_OPEN_SLIDES = 3
MAX_CACHED_LEVELS = 4  # of each open slide
LEVEL_CACHE_BYTES = 64 * 2**20
JPEG_QUALITY = 90

LOOPBACK_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?")  # any port, for the sake of tunnels
# slides/INDEX describes a slide, and slides/INDEX/REDUCTION/COLUMN/ROW.jpg is one of its tiles.
SLIDE_ROUTE = re.compile(r"slides/([0-9]{1,6})(?:/([0-9]{1,2})/([0-9]{1,6})/([0-9]{1,6})\.jpg)?")
SCRIPTS = ("maps.js", "probabilities.js", "findings.js", "connection.js", "address.js", "viewer.js")
STATIC_FILES = {  # the package and the file of each route
    "": ("wsi_ipf.pathology.overlay", "static/index.html"),
    **{name: ("wsi_ipf.pathology.overlay", f"static/{name}") for name in (*SCRIPTS, "viewer.css")},
    **{name: ("xstatic.pkg.leaflet", f"data/{name}") for name in ("leaflet.js", "leaflet.css")},
    "cjk.otf": ("noto_cjk_sans_jp_regular", "NotoSansCJKjp-Regular.otf"),
}
CONTENT_TYPES = {
    ".html": "text/html; charset=utf-8",
    ".js": "text/javascript",
    ".css": "text/css",
    ".png": "image/png",
    ".jpg": "image/jpeg",
    ".otf": "font/otf",
}
PAGES = {"Report": REPORT_HTML, "Patch quality": f"store/{QUALITY_PAGE}"}
SHOW_SERVED_LINKS = b"<style>.served { display: revert; } .unserved { display: none; }</style>"
LISTED_FIELDS = ("name", "case", "label", "of_case", "of_slide", "call", "wrong", "verdict", "shortfall", "caveat")
HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; style-src 'self' 'unsafe-inline'; "
    "frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}

HttpResponse = tuple[HTTPStatus, str, bytes]  # the status, the content type and the body
NOT_FOUND: HttpResponse = (
    HTTPStatus.NOT_FOUND,
    "text/plain",
    b"Not found. Use the whole address that `wsi-ipf view` printed.",
)


class Viewer(ThreadingHTTPServer):
    """A local web server that shows a result's slides under their maps.

    It answers once `serve_forever()` is called, and until `shutdown()` is called from another thread.

    Args:
        folder: The results of a study, a prediction or an evaluation of slides.
        slides: A folder in which to look for slides that were moved or renamed. It is remembered.
        port: The port on 127.0.0.1. With 0, a free one is taken.
        reporter: Receives messages for the user.

    Attributes:
        url: The address to open in a browser. It holds a random secret, so treat it as a password.

    Raises:
        InputError: If the folder has no overlays, `slides` is not a folder, or the port cannot be used.

    Example:
        >>> with wsi_ipf.Viewer("out") as viewer:
        ...     print(viewer.url)
        ...     viewer.serve_forever()
    """

    def __init__(
        self, folder: Path | str, *, slides: Path | str | None = None, port: int = 0, reporter: Reporter = SILENT
    ) -> None:
        folder = Artifact.open(folder).path
        self.folder = folder
        self.index = read_viewer_index(folder)
        self.secret = secrets.token_urlsafe(24)
        self._files = _list_served_files(folder)

        finder = SlideFinder(folder, Path(slides) if slides else None, reporter.say)

        def open_pyramid(slide_index: int) -> TilePyramid:
            return TilePyramid(folder, self.index["slides"][slide_index], finder)

        self._open_pyramid = lru_cache(MAX_OPEN_SLIDES)(open_pyramid)
        self._opening_lock = threading.Lock()

        try:
            super().__init__(("127.0.0.1", port), _RequestHandler)
        except OSError as error:
            raise InputError(f"Port {port} cannot be used ({error.strerror}). Choose another --port.") from error
        self.url = f"http://127.0.0.1:{self.server_port}/{self.secret}/"

    def __repr__(self) -> str:
        # The address is left out, as a saved notebook would keep its secret.
        return f"Viewer({str(self.folder)!r}, {pluralise(len(self.index['slides']), 'slide')}, port {self.server_port})"

    def answer(self, host: str, path: str) -> HttpResponse:
        """Return the response to a GET request, given its Host header and its path."""
        route = self._authorised_route(host, path)
        if route is None:
            return NOT_FOUND
        if route in STATIC_FILES:
            package, name = STATIC_FILES[route]
            return HTTPStatus.OK, CONTENT_TYPES[Path(name).suffix], (resources.files(package) / name).read_bytes()
        file = self._files.get(unquote(route))
        if file and file.is_file():
            body = file.read_bytes()
            if route in PAGES.values():
                body += SHOW_SERVED_LINKS
            return HTTPStatus.OK, CONTENT_TYPES[file.suffix], body
        if route == "cases":
            return self._answer_cases()
        return self._answer_slide_route(route)

    def _authorised_route(self, host: str, path: str) -> str | None:
        """Return the path after the secret, or None if the request is refused.

        The secret keeps out the machine's other users. The host check keeps out pages that rebind their own name.
        """
        path_without_query = path.partition("?")[0]
        secret, slash, route = path_without_query.removeprefix("/").partition("/")
        if not LOOPBACK_HOST.fullmatch(host) or not slash:
            return None
        if not secrets.compare_digest(secret.encode(), self.secret.encode()):
            return None
        return route

    def _answer_cases(self) -> HttpResponse:
        """Return the index without the slides' patches and files, which the list of cases does not need."""
        slides = [{key: slide[key] for key in LISTED_FIELDS if key in slide} for slide in self.index["slides"]]
        pages = {title: page for title, page in PAGES.items() if page in self._files}
        return _json_response(self.index | {"slides": slides, "pages": pages})

    def _answer_slide_route(self, route: str) -> HttpResponse:
        """Return a slide's description or one of its tiles, or the reason why its file cannot be read."""
        match = SLIDE_ROUTE.fullmatch(route)
        if not match:
            return NOT_FOUND
        slide_index, *tile_address = (int(group) for group in match.groups() if group)
        if slide_index >= len(self.index["slides"]):
            return NOT_FOUND
        try:
            if tile_address:
                return self._answer_tile(slide_index, *tile_address)
            return self._answer_description(slide_index)
        except SlideError as error:
            return HTTPStatus.CONFLICT, "text/plain; charset=utf-8", str(error).encode(errors="replace")

    def _answer_description(self, slide_index: int) -> HttpResponse:
        with self._opening_lock:
            # A slide is sought anew whenever it is chosen, as its file may be back, or be another by now.
            self._open_pyramid.cache_clear()
            pyramid = self._open_pyramid(slide_index)
        state = {"reductions": pyramid.reductions, "finest": pyramid.finest, "problem": pyramid.problem}
        return _json_response(self.index["slides"][slide_index] | {"file": None} | state)

    def _answer_tile(self, slide_index: int, reduction: int, column: int, row: int) -> HttpResponse:
        with self._opening_lock:
            pyramid = self._open_pyramid(slide_index)
        jpeg = pyramid.encode_tile(reduction, column, row)
        if not jpeg:
            return NOT_FOUND
        return HTTPStatus.OK, "image/jpeg", jpeg


def _list_served_files(folder: Path) -> dict[str, Path]:
    """Return the only files of the results that may be served, by route."""
    files = [folder / page for page in PAGES.values()]
    files += (folder / OVERLAYS_DIR).glob("*.png")
    files += folder.glob(f"store/{PARTS_FOLDER}/*/{CELLS_IMAGE}")  # the quality page of version 0.1 links to them
    return {file.relative_to(folder).as_posix(): file for file in files if file.is_file()}


def _json_response(content: object) -> HttpResponse:
    return HTTPStatus.OK, "application/json", json.dumps(content).encode()


class _RequestHandler(BaseHTTPRequestHandler):
    """The HTTP side of `Viewer.answer`."""

    server: Viewer
    protocol_version = "HTTP/1.1"
    timeout = 60
    disable_nagle_algorithm = True

    def handle(self) -> None:
        with suppress(ConnectionError):  # a browser drops the tiles that it has scrolled past
            super().handle()

    def do_GET(self) -> None:
        status, content_type, body = self.server.answer(self.headers.get("Host", ""), self.path)
        self.send_response(status)
        headers = HEADERS | {"Content-Type": content_type, "Content-Length": str(len(body))}
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *arguments: object) -> None:
        """Log nothing, because paths hold the secret."""


class TilePyramid:
    """A slide cut into the viewer's tiles. At reduction r, a tile's pixel spans 2 ** r of the slide's.

    If the slide's file is not found, its stored overview stands in, and `problem` says so.

    Args:
        folder: The folder of results.
        fields: The slide's fields in the viewer's index.
        finder: The search for the slide's file.

    Raises:
        SlideError: If there is neither the slide nor its overview.
    """

    def __init__(self, folder: Path, fields: Mapping[str, Any], finder: SlideFinder) -> None:
        self.width = fields["width"]
        self.height = fields["height"]
        # At this reduction, one tile holds the whole slide.
        self.reductions = max(0, math.ceil(math.log2(max(self.width, self.height) / TILE_PX)))
        # The stored overview spares a slide without a pyramid from being read whole.
        overview_path = folder / fields["file"]["overview"]
        self.overview = np.asarray(Image.open(overview_path)) if overview_path.is_file() else None
        self.overview_downsample = fields["overview_downsample"]
        self._lock = threading.Lock()
        self.slide: Slide | None = None
        self.problem: str | None = None
        try:
            slide, self._covered = finder.open(fields["file"], (self.width, self.height))
            self.slide = slide
            # The cache does not refer to self, so its memory is freed as soon as another slide is chosen.
            self._canvas = lru_cache(MAX_CACHED_LEVELS)(lambda scale: SlideCanvas(slide, scale, LEVEL_CACHE_BYTES))
        except SlideError as error:
            if self.overview is None:
                raise
            self.problem = f"Only a coarse overview is shown. {error}"

    @property
    def finest(self) -> int:
        """The least reduction that has any detail of its own."""
        if self.slide:
            return 0
        overview_reduction = max(0, math.floor(math.log2(self.overview_downsample)))
        return min(self.reductions, overview_reduction)

    def encode_tile(self, reduction: int, column: int, row: int) -> bytes | None:
        """Return a tile as a JPEG file, or None if it lies beyond the slide.

        Raises:
            SlideError: If the tile needs the slide's file, and that is missing or cannot be read.
        """
        if reduction < self.finest:
            raise SlideError(str(self.problem))
        if reduction > self.reductions:
            return None
        scale = 1 << reduction
        span = TILE_PX * scale
        box = Box(column * span, row * span, span, span)
        if box.x >= self.width or box.y >= self.height:
            return None
        if self.overview is not None and (scale >= self.overview_downsample or not self.slide):
            pixels = self._read_from_overview(self.overview, box, scale)
        else:
            pixels = self._read_from_slide(box, scale)
        return simplejpeg.encode_jpeg(np.ascontiguousarray(pixels), JPEG_QUALITY)

    def _read_from_slide(self, box: Box, scale: int) -> Pixels:
        with self._lock:
            canvas = self._canvas(scale)
        x, y, side = np.divide((box.x + self._covered.x, box.y + self._covered.y, box.width), canvas.downsample)
        block = canvas.read_region(int(x), int(y), math.ceil(x % 1 + side), math.ceil(y % 1 + side))
        pixels = resample_window(block, Box(x % 1, y % 1, side, side), TILE_PX, TILE_PX)
        # A file's last tiles may be padded with black.
        pixels[math.ceil((self.height - box.y) / scale) :] = WHITE
        pixels[:, math.ceil((self.width - box.x) / scale) :] = WHITE
        return pixels

    def _read_from_overview(self, overview: Pixels, box: Box, scale: int) -> Pixels:
        height, width = (max(1, round(side * self.overview_downsample / scale)) for side in overview.shape[:2])
        top = int(box.y) // scale
        left = int(box.x) // scale
        crop = resize_pixels(overview, width, height)[top : top + TILE_PX, left : left + TILE_PX]
        pixels = np.full((TILE_PX, TILE_PX, 3), WHITE, np.uint8)
        pixels[: crop.shape[0], : crop.shape[1]] = crop
        return pixels
