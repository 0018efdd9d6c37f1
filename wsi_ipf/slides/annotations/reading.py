"""From a file to its format's reader, with the limits that keep a bad file cheap."""

import io
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from xml.etree.ElementTree import Element

import shapely
from defusedxml import DefusedXmlException, ElementTree

from wsi_ipf.errors import SlideError
from wsi_ipf.slides.annotations import asap, imagescope, ndpa, qupath, zen
from wsi_ipf.slides.annotations.regions import Frame, RegionError, combine
from wsi_ipf.slides.annotations.shapes import EXPORT_AGAIN

JSON_SUFFIXES = frozenset({".geojson", ".json"})
REGION_SUFFIXES = JSON_SUFFIXES | {".cz", ".ndpa", ".xml"}
MAX_MEGABYTES = 200
MAX_XML_DEPTH = 100
TOO_DEEP = f"it is nested too deeply to be a region file. {EXPORT_AGAIN}"
READER_OF_ROOT = {
    "ASAP_Annotations": asap.read,
    "Annotations": imagescope.read,
    "annotations": ndpa.read,
    "GraphicsDocument": zen.read,
    "ImageDocument": zen.read,
}


def read_regions(
    path: Path, frame: Frame, include: Sequence[str] = (), exclude: Sequence[str] = ()
) -> shapely.Geometry:
    """The chosen classes as one valid (multi)polygon in image coordinates, clipped to the image or chosen scene."""
    with _blaming(str(path)):
        content = _content(path)
        if path.suffix.lower() in JSON_SUFFIXES:
            regions = qupath.read(_parse_json(content), frame)
            return combine(regions, frame, [qupath.shown_image(frame)], include, exclude)
        root = _parse_xml(io.BytesIO(content))
        if root.tag not in READER_OF_ROOT:
            raise RegionError(
                f"XML that starts with <{root.tag}> is not from ASAP, ImageScope, NDP.view or ZEN. "
                "Give a file from one of those, or GeoJSON from QuPath."
            )
        return combine(READER_OF_ROOT[root.tag](root, frame), frame, frame.scenes, include, exclude)


def embedded_regions(
    czi_metadata_xml: str, name: str, frame: Frame, include: Sequence[str] = (), exclude: Sequence[str] = ()
) -> shapely.Geometry:
    """As `read_regions`, for the graphics that ZEN saved inside a CZI. `name` is for messages."""
    with _blaming(name):
        root = _parse_xml(io.StringIO(czi_metadata_xml))
        return combine(zen.read(root, frame), frame, frame.scenes, include, exclude)


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except RegionError as error:
        raise SlideError(f"{name}: {error}") from error
    except RecursionError:
        raise SlideError(f"{name}: {TOO_DEEP}") from None


def _content(path: Path) -> bytes:
    if path.suffix.lower() not in REGION_SUFFIXES:
        raise RegionError(
            f"region files end in {', '.join(sorted(REGION_SUFFIXES))}. "
            "Export the regions as one of those, uncompressed."
        )
    try:
        if not path.is_file():
            raise RegionError("there is no such file. Check the `roi` column or --roi.")
        if path.stat().st_size > MAX_MEGABYTES * 1_000_000:
            raise RegionError(f"it is over the limit of {MAX_MEGABYTES} MB. Export the annotations without detections.")
        return path.read_bytes()
    except OSError as error:
        raise RegionError(f"it cannot be read ({error.strerror}). Check its path and permissions.") from error


def _parse_json(content: bytes) -> object:
    try:
        return json.loads(content.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise RegionError("it is not UTF-8 text. Save it as UTF-8.") from error
    except ValueError as error:
        raise RegionError(f"it is not valid JSON ({error}). {EXPORT_AGAIN}") from error


def _parse_xml(source: io.BytesIO | io.StringIO) -> Element:
    depth = 0
    try:
        events = ElementTree.iterparse(source, events=("start", "end"))
        for event, _ in events:
            depth += 1 if event == "start" else -1
            if depth > MAX_XML_DEPTH:
                raise RegionError(TOO_DEEP)
    except DefusedXmlException as error:
        raise RegionError("it declares XML entities, which are not safe to expand. Remove its DOCTYPE.") from error
    except (ElementTree.ParseError, LookupError, ValueError) as error:  # the last two: an unsupported encoding
        raise RegionError(f"it is not valid XML ({error}). Save it as UTF-8, or export the regions again.") from error
    return events.root
