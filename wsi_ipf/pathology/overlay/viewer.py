"""The viewer's web server. It listens on loopback, and answers only under a secret path."""

import json
import re
import secrets
import threading
from contextlib import suppress
from functools import lru_cache, partial
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib import resources
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from pydantic import ValidationError

from wsi_ipf.core.digests import digest
from wsi_ipf.core.errors import InputError, SlideError
from wsi_ipf.core.names import join_names
from wsi_ipf.core.progress import SILENT, Reporter, pluralise
from wsi_ipf.experiment.results import VIEWER_INDEX
from wsi_ipf.pathology.overlay.cluster_names import CLUSTERS_PAGE, DISCOVERY_KIND, ClusterName, NamesTable
from wsi_ipf.pathology.overlay.index import SlideFinder, read_viewer_index
from wsi_ipf.pathology.overlay.maps import encode_for_viewer
from wsi_ipf.pathology.overlay.pyramid import TilePyramid
from wsi_ipf.pathology.overlay.served_files import CONTENT_TYPES, PAGES, list_served_files, read_served_file
from wsi_ipf.workflow.artifacts import MANIFEST, Artifact

MAX_OPEN_SLIDES = 3
MAX_POSTED_BYTES = 4096

LOOPBACK_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?")  # any port, for the sake of tunnels
# slides/INDEX describes a slide, and slides/INDEX/REDUCTION/COLUMN/ROW.jpg is one of its tiles.
SLIDE_ROUTE = re.compile(r"slides/([0-9]{1,6})(?:/([0-9]{1,2})/([0-9]{1,6})/([0-9]{1,6})\.jpg)?")
SCRIPTS = ("maps.js", "probabilities.js", "findings.js", "connection.js", "address.js", "viewer.js", "names.js")
STATIC_FILES = {  # the package and the file of each route
    "": ("wsi_ipf.pathology.overlay", "static/index.html"),
    **{name: ("wsi_ipf.pathology.overlay", f"static/{name}") for name in (*SCRIPTS, "viewer.css")},
    **{name: ("xstatic.pkg.leaflet", f"data/{name}") for name in ("leaflet.js", "leaflet.css")},
    "cjk.otf": ("wsi_ipf.experiment", "static/cjk.otf"),
}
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


def _text_response(status: HTTPStatus, text: object) -> HttpResponse:
    return status, "text/plain; charset=utf-8", str(text).encode(errors="replace")


def _json_response(content: object) -> HttpResponse:
    return HTTPStatus.OK, "application/json", json.dumps(content).encode()


NOT_FOUND = _text_response(HTTPStatus.NOT_FOUND, "Not found. Use the whole address that `wsi-ipf view` printed.")
REPLACED = _text_response(HTTPStatus.GONE, "A rerun has replaced these results.")
WITHDRAWN = _text_response(
    HTTPStatus.SERVICE_UNAVAILABLE, "The folder has no results now. Those of a rerun will be shown when it ends."
)


class Viewer(ThreadingHTTPServer):
    """A local web server that shows a result's slides under their maps, or takes the names of clusters.

    It answers once `serve_forever()` is called, and until `shutdown()` is called from another thread. It always shows
    what the folder holds now, so it may stay open through a rerun.

    Args:
        folder: The results of a study, a prediction or an evaluation of slides, or of a `findings` command.
        slides: A folder in which to look for slides that were moved or renamed. It is remembered.
        port: The port on 127.0.0.1. With 0, a free one is taken.
        reporter: Receives messages for the user.

    Attributes:
        url: The address to open in a browser. It holds a random secret, so treat it as a password.

    Raises:
        InputError: If the folder has no overlays or clusters, `slides` is not a folder, or the port cannot be used.

    Example:
        >>> with wsi_ipf.Viewer("out") as viewer:
        ...     print(viewer.url)
        ...     viewer.serve_forever()
    """

    def __init__(
        self, folder: Path | str, *, slides: Path | str | None = None, port: int = 0, reporter: Reporter = SILENT
    ) -> None:
        artifact = Artifact.open(folder)
        self.folder = artifact.path
        self.secret = secrets.token_urlsafe(24)
        self._names = NamesTable(self.folder) if artifact.kind == DISCOVERY_KIND else None
        self._finder = SlideFinder(self.folder, Path(slides) if slides else None, reporter.say)
        self._lock = threading.Lock()
        self._results = self._read_results()
        if slides and not self._names:
            self._results.report_found_slides(slides, reporter)
        try:
            super().__init__(("127.0.0.1", port), _RequestHandler)
        except OSError as error:
            raise InputError(f"Port {port} cannot be used ({error.strerror}). Choose another --port.") from error
        self.url = f"http://127.0.0.1:{self.server_port}/{self.secret}/"

    def __repr__(self) -> str:
        # The address is left out, as a saved notebook would keep its secret.
        content = "clusters" if self._names else pluralise(len(self._results.index["slides"]), "slide")
        return f"Viewer({str(self.folder)!r}, {content}, port {self.server_port})"

    def answer(self, host: str, path: str) -> HttpResponse:
        """Return the response to a GET request, given its Host header and its path."""
        path, _, query = path.partition("?")
        route = self._authorised_route(host, path)
        if route is None:
            return NOT_FOUND
        if self._names and not route:
            route = CLUSTERS_PAGE
        if route in STATIC_FILES:
            package, name = STATIC_FILES[route]
            return HTTPStatus.OK, CONTENT_TYPES[Path(name).suffix], (resources.files(package) / name).read_bytes()
        try:
            results = self._current_results()
        except InputError:
            results = None
        # A page that lists earlier results would put another patient's slide under a name.
        if query.startswith("revision=") and not (results and query == f"revision={results.revision}"):
            return REPLACED
        if not results:
            return WITHDRAWN
        try:
            if self._names and route == "names":
                return _json_response(self._names.read())
            return results.answer(route)
        except InputError as error:
            return _text_response(HTTPStatus.CONFLICT, error)

    def save_name(self, host: str, path: str, origin: str, body: bytes) -> HttpResponse:
        """Save a cluster's name, and return the response to the POST request with these headers, path and body."""
        if not self._names or self._authorised_route(host, path) != "names":
            return NOT_FOUND
        if origin != f"http://{host}":
            return _text_response(HTTPStatus.FORBIDDEN, "Names are taken only from the page of clusters.")
        try:
            self._names.save(ClusterName.model_validate_json(body))
        except ValidationError:
            return _text_response(HTTPStatus.BAD_REQUEST, "The request holds no run, cluster and name.")
        except InputError as error:
            return _text_response(HTTPStatus.CONFLICT, error)
        return _text_response(HTTPStatus.OK, "Saved.")

    def _authorised_route(self, host: str, path: str) -> str | None:
        """Return the path after the secret, or None if the request is refused.

        The secret keeps out the machine's other users. The host check keeps out pages that rebind their own name.
        """
        secret, slash, route = path.removeprefix("/").partition("/")
        if not LOOPBACK_HOST.fullmatch(host) or not slash:
            return None
        if not secrets.compare_digest(secret.encode(), self.secret.encode()):
            return None
        return route

    def _current_results(self) -> "ServedResults":
        """Return the results, which are read again if a run has published since."""
        with self._lock:
            if self._results.revision != _read_revision(self.folder):
                self._results = self._read_results()
            return self._results

    def _read_results(self) -> "ServedResults":
        revision = _read_revision(self.folder)  # first, so that a run which publishes meanwhile is noticed
        if self._names and not (self.folder / CLUSTERS_PAGE).is_file():
            raise InputError(f"{self.folder}: has no {CLUSTERS_PAGE}. Run `findings discover` again.")
        index = {"slides": []} if self._names else read_viewer_index(self.folder)
        return ServedResults(self.folder, revision, index, self._finder)


def _read_revision(folder: Path) -> str:
    """Return a digest that changes whenever a run publishes results into the folder, or moves them aside."""
    stamps = []
    for name in (MANIFEST, VIEWER_INDEX):
        with suppress(FileNotFoundError):
            status = (folder / name).stat()
            stamps.append((status.st_ino, status.st_mtime_ns, status.st_size))
    return digest(stamps)


class ServedResults:
    """The results that a folder held at one time.

    Args:
        folder: The folder of results.
        revision: What tells them from the results before and after them.
        index: The viewer's index.
        finder: The search for the slides' files.
    """

    def __init__(self, folder: Path, revision: str, index: dict[str, Any], finder: SlideFinder) -> None:
        self.revision = revision
        self.index = index
        self._folder = folder
        self._files = list_served_files(folder)
        self._finder = finder
        open_pyramid = partial(TilePyramid, folder, finder=finder)
        self._open_pyramid = lru_cache(MAX_OPEN_SLIDES)(lambda number: open_pyramid(index["slides"][number]))
        self._opening_lock = threading.Lock()

    def report_found_slides(self, slide_folder: Path | str, reporter: Reporter) -> None:
        """Look for every slide, and say which are missing."""
        slides = self.index["slides"]
        missing = []
        with reporter.track(f"Looking for {pluralise(len(slides), 'slide')}") as progress:
            for done, fields in enumerate(slides):
                progress(done, len(slides))
                try:
                    slide, _ = self._finder.open(fields["file"], (fields["width"], fields["height"]))
                    slide.resources.close()
                except SlideError:
                    missing.append(fields["name"])
        found = f"Found {len(slides) - len(missing) or 'none'} of {pluralise(len(slides), 'slide')}."
        if missing:
            found += f" No file in {slide_folder} has the content of {join_names(missing)}, so an overview stands in."
        reporter.say(found)

    def answer(self, route: str) -> HttpResponse:
        """Return a file, the list of cases, a slide's description or a tile.

        Raises:
            InputError: If that needs a slide or a map whose file cannot be read.
        """
        file_route = unquote(route)
        file = self._files.get(file_route)
        if file and file.is_file():
            return HTTPStatus.OK, CONTENT_TYPES[file.suffix], read_served_file(file_route, file)
        if route == "revision":
            return _json_response(self.revision)
        if route == "cases":
            return self._answer_cases()
        match = SLIDE_ROUTE.fullmatch(route)
        if not match:
            return NOT_FOUND
        number, *tile_address = (int(group) for group in match.groups() if group)
        if number >= len(self.index["slides"]):
            return NOT_FOUND
        if tile_address:
            return self._answer_tile(number, *tile_address)
        return self._answer_description(number)

    def _answer_cases(self) -> HttpResponse:
        """Return the index without the slides' patches and files, which the list of cases does not need."""
        slides = [{key: slide[key] for key in LISTED_FIELDS if key in slide} for slide in self.index["slides"]]
        for listed, slide in zip(slides, self.index["slides"], strict=True):
            listed["detail"] = slide.get("map", {}).get("detail")
        pages = {title: page for title, page in PAGES.items() if page in self._files}
        return _json_response(self.index | {"slides": slides, "pages": pages, "revision": self.revision})

    def _answer_description(self, number: int) -> HttpResponse:
        with self._opening_lock:
            # A slide is sought anew whenever it is chosen, as its file may be back, or be another by now.
            self._open_pyramid.cache_clear()
            pyramid = self._open_pyramid(number)
        fields = self.index["slides"][number]
        state = {"reductions": pyramid.reductions, "finest": pyramid.finest, "problem": pyramid.problem}
        return _json_response(fields | state | {"file": None, "raster": encode_for_viewer(self._folder, fields)})

    def _answer_tile(self, number: int, reduction: int, column: int, row: int) -> HttpResponse:
        with self._opening_lock:
            pyramid = self._open_pyramid(number)
        jpeg = pyramid.encode_tile(reduction, column, row)
        if not jpeg:
            return NOT_FOUND
        return HTTPStatus.OK, "image/jpeg", jpeg


class _RequestHandler(BaseHTTPRequestHandler):
    """The HTTP side of `Viewer.answer` and `Viewer.save_name`."""

    server: Viewer
    protocol_version = "HTTP/1.1"
    timeout = 60
    disable_nagle_algorithm = True

    def handle(self) -> None:
        with suppress(ConnectionError):  # a browser drops the tiles that it has scrolled past
            super().handle()

    def do_GET(self) -> None:
        self._send(self.server.answer(self.headers.get("Host", ""), self.path))

    def do_POST(self) -> None:
        self.close_connection = True  # a body that is refused stays unread
        length = self.headers.get("Content-Length", "")
        if not re.fullmatch("[0-9]{1,9}", length) or int(length) > MAX_POSTED_BYTES:
            limit = f"A request must state its length, of at most {MAX_POSTED_BYTES} bytes."
            self._send(_text_response(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, limit))
            return
        host = self.headers.get("Host", "")
        origin = self.headers.get("Origin", "")
        self._send(self.server.save_name(host, self.path, origin, self.rfile.read(int(length))))

    def _send(self, response: HttpResponse) -> None:
        status, content_type, body = response
        self.send_response(status)
        headers = HEADERS | {"Content-Type": content_type, "Content-Length": str(len(body))}
        if self.close_connection:
            headers["Connection"] = "close"
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *arguments: object) -> None:
        """Log nothing, because paths hold the secret."""
