"""Parse QuPath's GeoJSON, which counts pixels from the corner of the slide's bounds, or of one scene."""

import ast
import json
import re
from collections.abc import Iterator
from typing import Any

import shapely

from wsi_ipf.core.errors import Problem, TileOption
from wsi_ipf.pathology.slides.annotations.geometry import (
    EXPORT_ADVICE,
    AnnotationError,
    AnnotationFrame,
    Rectangle,
    SlideAnnotation,
    clean_class_names,
    close_polyline,
    make_polygon,
    parse_points,
    unknown_shape_error,
)

GeoJsonFeature = dict[str, Any]

NOT_GEOJSON = 'it is not valid GeoJSON. In QuPath, use "Export objects as GeoJSON".'
KNOWN_GEOMETRIES = ("LineString", "MultiLineString", "Polygon", "MultiPolygon", "GeometryCollection")
# Older versions of QuPath give an object's type as the feature's id.
NON_ANNOTATION_IDS = ("PathDetectionObject", "PathCellObject", "PathTileObject", "TMACoreObject")
# These find the name in a classification that was saved as text, as JSON or as Python prints it. The whole text cannot
# be parsed, as its colour may be neither.
QUOTED = r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*["]"""
NAME_IN_TEXT = re.compile(rf"""["']names?["']\s*:\s*(?:array\()?({QUOTED}|\[(?:{QUOTED}|[\s,])*\])""")


def parse_geojson(document: object, frame: AnnotationFrame) -> list[SlideAnnotation]:
    """Return a document's annotations that have an area or, if there are none, its detections and other objects."""
    features = list(_walk_features(document))
    annotations = _parse_features([feature for feature in features if _is_annotation(feature)], frame)
    if annotations:
        return annotations
    return _parse_features([feature for feature in features if not _is_annotation(feature)], frame)


def qupath_image_bounds(frame: AnnotationFrame) -> Rectangle:
    """Return the part of the slide that QuPath shows, which opens each scene as an image of its own.

    Raises:
        AnnotationError: If the slide has several scenes, and none is selected.
    """
    if frame.scene is None and len(frame.scenes) > 1:
        cause = f"QuPath regions belong to one scene, and the slide has {len(frame.scenes)}."
        option = TileOption("scene", conjunction=" or with ")
        remedy = ("Name the scene they were drawn on in the `scene` column", option, ".")
        raise AnnotationError(Problem(None, cause, remedy, kind="regions need a scene"))
    return frame.scene or frame.whole_image


def _walk_features(node: Any) -> Iterator[GeoJsonFeature]:
    """Yield every feature under a node, child objects too, each with a dict of properties. A bare geometry is one."""
    match node:
        case list(members) | {"type": "FeatureCollection", "features": list(members)}:
            for member in members:
                yield from _walk_features(member)
        case {"type": "Feature"}:
            properties = node.get("properties") or {}
            if not isinstance(properties, dict):
                raise AnnotationError(NOT_GEOJSON)
            yield {"id": node.get("id"), "geometry": node.get("geometry"), "properties": properties}
            yield from _walk_features(properties.get("childObjects") or [])
        case {"coordinates": _} | {"geometries": _}:
            yield {"geometry": node, "properties": {}}
        case _:
            raise AnnotationError(NOT_GEOJSON)


def _is_annotation(feature: GeoJsonFeature) -> bool:
    """Return whether a feature is an annotation, wherever its version of QuPath keeps the object's type.

    What other programs write has no type, and counts as an annotation.
    """
    properties = feature["properties"]
    kind = properties.get("objectType", properties.get("object_type", "annotation"))
    return kind == "annotation" and feature.get("id") not in NON_ANNOTATION_IDS


def _parse_features(features: list[GeoJsonFeature], frame: AnnotationFrame) -> list[SlideAnnotation]:
    """Return an annotation for each feature that has an area."""
    annotations = []
    for feature in features:
        shape = _parse_geometry(feature.get("geometry"), frame)
        classes = _parse_classes(feature["properties"])
        if not shape.is_empty:
            annotations.append(SlideAnnotation(shape, classes))
    return annotations


def _parse_classes(properties: dict[str, Any]) -> tuple[str, ...]:
    """Return a feature's classification, or else its name, followed by the parts of that."""
    match properties:
        case {"classification": {"names": list(parts)}}:
            name = ": ".join(map(str, parts))
        case {"classification": str(text)} if text.lstrip().startswith("{"):
            name = _parse_name_from_text(text)
        case {"classification": {"name": str(name)} | str(name)} | {"classification.name": str(name)}:
            pass
        case {"name": str(name)}:
            pass
        case _:
            name = ""
    # A derived class such as "Tumor: Positive" also answers to its parts.
    return clean_class_names(name, *name.split(":"))


def _parse_name_from_text(classification: str) -> str:
    """Return the name of a classification that a table library, such as GeoPandas, saved as text."""
    name_field = NAME_IN_TEXT.search(classification)
    quoted = re.findall(QUOTED, name_field[1]) if name_field else []
    try:
        names = [json.loads(name) if name.startswith('"') else ast.literal_eval(name) for name in quoted]
    except (ValueError, SyntaxError):
        names = []
    if not names:
        cause = f"the classification {classification!r:.60} has no readable name."
        raise AnnotationError(Problem(None, cause, EXPORT_ADVICE, kind="unreadable classification"))
    return ": ".join(names)


def _parse_geometry(geometry: object, frame: AnnotationFrame) -> shapely.Geometry:
    """Return a geometry's area in image coordinates, which is empty for points and open lines."""
    corner = qupath_image_bounds(frame)[:2]
    match geometry:
        case None | {"type": "Point" | "MultiPoint"}:
            return shapely.Polygon()
        case {"type": "LineString", "coordinates": list(line)}:
            return close_polyline(parse_points(line) + corner, frame)
        case {"type": "MultiLineString", "coordinates": list(lines)}:
            strokes = [vertices + corner for vertices in map(parse_points, lines) if len(vertices) > 1]
            joined = shapely.get_parts(shapely.line_merge(shapely.MultiLineString(strokes)))
            return shapely.union_all([close_polyline(shapely.get_coordinates(line), frame) for line in joined])
        case {"type": "Polygon", "coordinates": list(rings)}:
            if not rings:
                return shapely.Polygon()
            outline, *holes = (make_polygon(parse_points(ring) + corner) for ring in rings)
            return outline.difference(shapely.union_all(holes)) if holes else outline
        case {"type": "MultiPolygon", "coordinates": list(polygons)}:
            parts = [_parse_geometry({"type": "Polygon", "coordinates": rings}, frame) for rings in polygons]
            return shapely.union_all(parts)
        case {"type": "GeometryCollection", "geometries": list(members)}:
            return shapely.union_all([_parse_geometry(member, frame) for member in members])
        case {"type": str(kind)} if kind not in KNOWN_GEOMETRIES:
            raise unknown_shape_error(kind)
        case _:
            raise AnnotationError(f"a geometry lacks its type or its coordinates. {EXPORT_ADVICE}")
