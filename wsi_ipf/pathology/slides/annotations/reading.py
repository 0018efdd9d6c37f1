"""From a file to its format's reader, with the limits that keep a bad file cheap."""

import io
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import shapely

from wsi_ipf.core.documents import TOO_DEEP, DocumentError, content_of, parse_json, parse_xml
from wsi_ipf.core.errors import SlideError
from wsi_ipf.pathology.slides.annotations import asap, halo, imagescope, ndpa, qupath, zen
from wsi_ipf.pathology.slides.annotations.regions import Frame, Rectangle, Region, RegionError, combine, on_slide

JSON_SUFFIXES = frozenset({".geojson", ".json"})
REGION_SUFFIXES = JSON_SUFFIXES | {".annotations", ".cz", ".ndpa", ".xml"}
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
    """The chosen classes as one valid (multi)polygon in image coordinates, without the parts outside the scene."""
    with _blaming(str(path)):
        regions, drawn_on = _read(path, frame)
        return combine(regions, frame, drawn_on, include, exclude)


def drawn_regions(path: Path, frame: Frame, czi_metadata_xml: str | None = None) -> list[Region]:
    """Each region with its classes: those in the file, or else those in the metadata of the CZI that it is."""
    with _blaming(str(path)):
        if czi_metadata_xml:
            return on_slide(zen.read(parse_xml(io.StringIO(czi_metadata_xml)), frame), frame, frame.scenes)
        regions, drawn_on = _read(path, frame)
        return on_slide(regions, frame, drawn_on)


def _read(path: Path, frame: Frame) -> tuple[Iterable[Region], Sequence[Rectangle]]:
    """The regions, and what their viewer showed."""
    content = _content(path)
    if path.suffix.lower() in JSON_SUFFIXES:
        return qupath.read(parse_json(content), frame), [qupath.shown_image(frame)]
    root = parse_xml(io.BytesIO(content))
    if root.tag not in READER_OF_ROOT:
        raise RegionError(
            f"XML that starts with <{root.tag}> is not from ASAP, HALO, ImageScope, NDP.view or ZEN. "
            "Give a file from one of those, or GeoJSON from QuPath."
        )
    read = halo.read if halo.wrote(root) else READER_OF_ROOT[root.tag]
    return read(root, frame), frame.scenes


def embedded_regions(
    czi_metadata_xml: str, name: str, frame: Frame, include: Sequence[str] = (), exclude: Sequence[str] = ()
) -> shapely.Geometry:
    """As `read_regions`, for the graphics that ZEN saved inside a CZI. `name` is for messages."""
    with _blaming(name):
        root = parse_xml(io.StringIO(czi_metadata_xml))
        return combine(zen.read(root, frame), frame, frame.scenes, include, exclude)


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except (RegionError, DocumentError) as error:
        raise SlideError(f"{name}: {error}") from error
    except RecursionError:
        raise SlideError(f"{name}: {TOO_DEEP}") from None


def _content(path: Path) -> bytes:
    if path.suffix.lower() not in REGION_SUFFIXES:
        raise RegionError(
            f"region files end in {', '.join(sorted(REGION_SUFFIXES))}. "
            "Export the regions as one of those, uncompressed."
        )
    if not path.is_file():
        raise RegionError("there is no such file. Check the `roi` column or --roi.")
    return content_of(path)
