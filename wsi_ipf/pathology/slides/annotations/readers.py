"""Read an annotation file with the parser for its format."""

import io
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import shapely

from wsi_ipf.core.errors import Problem, SlideError, TileOption, as_problem
from wsi_ipf.core.files import TOO_DEEP, DocumentError, parse_json, parse_xml, read_document
from wsi_ipf.pathology.slides.annotations import qupath, xml_formats
from wsi_ipf.pathology.slides.annotations.geometry import (
    AnnotationError,
    AnnotationFrame,
    Rectangle,
    SlideAnnotation,
    combine_annotations,
    validate_annotations,
)

JSON_SUFFIXES = frozenset({".geojson", ".json"})
ANNOTATION_SUFFIXES = JSON_SUFFIXES | {".annotations", ".cz", ".ndpa", ".xml"}
PARSERS_BY_ROOT_TAG = {
    "ASAP_Annotations": xml_formats.parse_asap,
    "Annotations": xml_formats.parse_imagescope,
    "annotations": xml_formats.parse_ndpa,
    "GraphicsDocument": xml_formats.parse_zen,
    "ImageDocument": xml_formats.parse_zen,
}


def read_roi(
    path: Path, frame: AnnotationFrame, include: Sequence[str] = (), exclude: Sequence[str] = ()
) -> shapely.Geometry:
    """The chosen classes as one valid (multi)polygon in image coordinates, without the parts outside the scene."""
    with _blaming(str(path)):
        regions, drawn_on = _read(path, frame)
        return combine_annotations(regions, frame, drawn_on, include, exclude)


def read_annotations(path: Path, frame: AnnotationFrame, czi_metadata_xml: str | None = None) -> list[SlideAnnotation]:
    """Each region with its classes: those in the file, or else those in the metadata of the CZI that it is."""
    with _blaming(str(path)):
        if czi_metadata_xml:
            return validate_annotations(
                xml_formats.parse_zen(parse_xml(io.StringIO(czi_metadata_xml)), frame), frame, frame.scenes
            )
        regions, drawn_on = _read(path, frame)
        return validate_annotations(regions, frame, drawn_on)


def _read(path: Path, frame: AnnotationFrame) -> tuple[Iterable[SlideAnnotation], Sequence[Rectangle]]:
    """The regions, and what their viewer showed."""
    content = _content(path)
    if path.suffix.lower() in JSON_SUFFIXES:
        return qupath.parse_geojson(parse_json(content), frame), [qupath.qupath_image_bounds(frame)]
    root = parse_xml(io.BytesIO(content))
    if root.tag not in PARSERS_BY_ROOT_TAG:
        raise AnnotationError(
            Problem(
                None,
                f"XML that starts with <{root.tag}> is not from ASAP, HALO, ImageScope, NDP.view or ZEN.",
                "Give a file from one of those, or GeoJSON from QuPath.",
                kind="unknown XML",
            )
        )
    read = xml_formats.parse_halo if xml_formats.is_halo_xml(root) else PARSERS_BY_ROOT_TAG[root.tag]
    return read(root, frame), frame.scenes


def read_embedded_roi(
    czi_metadata_xml: str, name: str, frame: AnnotationFrame, include: Sequence[str] = (), exclude: Sequence[str] = ()
) -> shapely.Geometry:
    """As `read_roi`, for the graphics that ZEN saved inside a CZI. `name` is for messages."""
    with _blaming(name):
        root = parse_xml(io.StringIO(czi_metadata_xml))
        return combine_annotations(xml_formats.parse_zen(root, frame), frame, frame.scenes, include, exclude)


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except (AnnotationError, DocumentError) as error:
        raise SlideError(as_problem(error).at(name)) from error
    except RecursionError:
        raise SlideError(Problem(name, TOO_DEEP)) from None


def _content(path: Path) -> bytes:
    if path.suffix.lower() not in ANNOTATION_SUFFIXES:
        raise AnnotationError(
            f"region files end in {', '.join(sorted(ANNOTATION_SUFFIXES))}. "
            "Export the regions as one of those, uncompressed."
        )
    if not path.is_file():
        raise AnnotationError(
            Problem(
                None, "there is no such file.", ("Check the `roi` column", TileOption("roi", conjunction=" or "), ".")
            )
        )
    return read_document(path)
