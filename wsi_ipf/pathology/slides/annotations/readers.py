"""Read annotations with the parser for their format, as separate shapes or combined into one ROI."""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import shapely

from wsi_ipf.core.errors import Problem, SlideError, TileOption, as_problem
from wsi_ipf.core.files import TOO_DEEP, DocumentError, parse_json, parse_xml, read_document
from wsi_ipf.pathology.slides.annotations import qupath, xml_formats
from wsi_ipf.pathology.slides.annotations.geometry import (
    AnnotationError,
    AnnotationFrame,
    SlideAnnotation,
    combine_annotations,
    validate_annotations,
)

JSON_SUFFIXES = frozenset({".geojson", ".json"})
ANNOTATION_SUFFIXES = JSON_SUFFIXES | {".annotations", ".cz", ".ndpa", ".xml"}
PARSERS_BY_ROOT_TAG = {
    "ASAP_Annotations": xml_formats.parse_asap,
    "Annotations": xml_formats.parse_imagescope,  # HALO's root has this tag too
    "annotations": xml_formats.parse_ndpa,
    "GraphicsDocument": xml_formats.parse_zen,
    "ImageDocument": xml_formats.parse_zen,
}


def read_annotations(path: Path, frame: AnnotationFrame, czi_metadata_xml: str | None = None) -> list[SlideAnnotation]:
    """Read each annotation that has an area, with its classes.

    Args:
        path: An annotation file from QuPath, ASAP, HALO, ImageScope, NDP.view or ZEN, or else a CZI slide.
        frame: Where the slide's image lies in the file's coordinates.
        czi_metadata_xml: If `path` is a CZI slide, its metadata, whose graphics are then read instead.

    Raises:
        SlideError: If the file cannot be read, or any annotation misses the slide.
    """
    with _translate_errors(path):
        if czi_metadata_xml:
            return _parse_czi_metadata(czi_metadata_xml, frame)
        return _parse_file(path, frame)


def read_roi(
    path: Path, frame: AnnotationFrame, include: Sequence[str] = (), exclude: Sequence[str] = ()
) -> shapely.Geometry:
    """Read an annotation file as one valid (multi)polygon, without the parts that lie outside the scene.

    Args:
        path: An annotation file from QuPath, ASAP, HALO, ImageScope, NDP.view or ZEN.
        frame: Where the slide's image lies in the file's coordinates.
        include: The classes to use, in any letter case. All are used if this is empty.
        exclude: The classes to subtract. QuPath's Ignore* is subtracted too, unless it is included.

    Raises:
        SlideError: If the file cannot be read, any annotation misses the slide, or no area is left.
    """
    with _translate_errors(path):
        return combine_annotations(_parse_file(path, frame), frame, include, exclude)


def read_embedded_roi(
    czi_metadata_xml: str, name: str, frame: AnnotationFrame, include: Sequence[str] = (), exclude: Sequence[str] = ()
) -> shapely.Geometry:
    """Read the graphics that ZEN saved inside a CZI as one ROI, in the way that `read_roi` reads a file.

    Args:
        czi_metadata_xml: The slide's metadata.
        name: The slide's name, for errors.
        frame: The slide's size and scenes.
        include: The classes to use, in any letter case. All are used if this is empty.
        exclude: The classes to subtract.
    """
    with _translate_errors(name):
        return combine_annotations(_parse_czi_metadata(czi_metadata_xml, frame), frame, include, exclude)


def _parse_file(path: Path, frame: AnnotationFrame) -> list[SlideAnnotation]:
    """Return a file's annotations, checked against the area that its viewer showed."""
    content = _read_bytes(path)
    if path.suffix.lower() in JSON_SUFFIXES:
        annotations = qupath.parse_geojson(parse_json(content), frame)
        return validate_annotations(annotations, frame, viewed=[qupath.qupath_image_bounds(frame)])
    root = parse_xml(io.BytesIO(content))
    if root.tag not in PARSERS_BY_ROOT_TAG:
        cause = f"XML that starts with <{root.tag}> is not from ASAP, HALO, ImageScope, NDP.view or ZEN."
        remedy = "Give a file from one of those, or GeoJSON from QuPath."
        raise AnnotationError(Problem(None, cause, remedy, kind="unknown XML"))
    parse = xml_formats.parse_halo if xml_formats.is_halo_xml(root) else PARSERS_BY_ROOT_TAG[root.tag]
    return validate_annotations(parse(root, frame), frame, viewed=frame.scenes)


def _parse_czi_metadata(xml: str, frame: AnnotationFrame) -> list[SlideAnnotation]:
    """Return the annotations in a CZI's metadata, checked against its scenes."""
    root = parse_xml(io.StringIO(xml))
    return validate_annotations(xml_formats.parse_zen(root, frame), frame, viewed=frame.scenes)


def _read_bytes(path: Path) -> bytes:
    if path.suffix.lower() not in ANNOTATION_SUFFIXES:
        suffixes = ", ".join(sorted(ANNOTATION_SUFFIXES))
        raise AnnotationError(f"region files end in {suffixes}. Export the regions as one of those, uncompressed.")
    if not path.is_file():
        remedy = ("Check the `roi` column", TileOption("roi", conjunction=" or "), ".")
        raise AnnotationError(Problem(None, "there is no such file.", remedy))
    return read_document(path)


@contextmanager
def _translate_errors(source: Path | str) -> Iterator[None]:
    """Turn a parser's errors within the block into a SlideError that names their source."""
    try:
        yield
    except (AnnotationError, DocumentError) as error:
        raise SlideError(as_problem(error).at(str(source))) from error
    except RecursionError:
        raise SlideError(Problem(str(source), TOO_DEEP)) from None
