"""QuPath's GeoJSON: pixels from the corner of the slide's bounds, or of one CZI scene."""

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
OLD_OTHER_OBJECTS = ("PathDetectionObject", "PathCellObject", "PathTileObject", "TMACoreObject")
# Within a classification that was turned into text, as JSON or as Python prints it. Its colour may be neither.
QUOTED = r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*["]"""
NAME_IN_TEXT = re.compile(rf"""["']names?["']\s*:\s*(?:array\()?({QUOTED}|\[(?:{QUOTED}|[\s,])*\])""")


def qupath_image_bounds(frame: AnnotationFrame) -> Rectangle:
    """What QuPath opens: it makes an image of each scene."""
    if frame.scene is None and len(frame.scenes) > 1:
        raise AnnotationError(
            Problem(
                None,
                f"QuPath regions belong to one scene, and the slide has {len(frame.scenes)}.",
                (
                    "Name the scene they were drawn on in the `scene` column",
                    TileOption("scene", conjunction=" or with "),
                    ".",
                ),
                kind="regions need a scene",
            )
        )
    return frame.scene or (0, 0, frame.width, frame.height)


def parse_geojson(document: object, frame: AnnotationFrame) -> list[SlideAnnotation]:
    features = list(_features(document))
    annotations = [feature for feature in features if _is_annotation(feature)]
    others = [feature for feature in features if not _is_annotation(feature)]
    return _regions(annotations, frame) or _regions(others, frame)


def _features(node: Any) -> Iterator[GeoJsonFeature]:
    match node:
        case list(members) | {"type": "FeatureCollection", "features": list(members)}:
            for member in members:
                yield from _features(member)
        case {"type": "Feature"}:
            properties = node.get("properties") or {}
            if not isinstance(properties, dict):
                raise AnnotationError(NOT_GEOJSON)
            yield {"id": node.get("id"), "geometry": node.get("geometry"), "properties": properties}
            yield from _features(properties.get("childObjects") or [])
        case {"coordinates": _} | {"geometries": _}:
            yield {"geometry": node, "properties": {}}
        case _:
            raise AnnotationError(NOT_GEOJSON)


def _is_annotation(feature: GeoJsonFeature) -> bool:
    """The kind of object has moved between versions. What other programs write has none, and counts."""
    properties = feature["properties"]
    kind = properties.get("objectType", properties.get("object_type", "annotation"))
    return kind == "annotation" and feature.get("id") not in OLD_OTHER_OBJECTS


def _regions(features: list[GeoJsonFeature], frame: AnnotationFrame) -> list[SlideAnnotation]:
    regions = (SlideAnnotation(_shape(item.get("geometry"), frame), _classes(item["properties"])) for item in features)
    return [region for region in regions if not region.shape.is_empty]


def _classes(properties: dict[str, Any]) -> tuple[str, ...]:
    match properties:
        case {"classification": {"names": list(parts)}}:
            name = ": ".join(map(str, parts))
        case {"classification": str(text)} if text.lstrip().startswith("{"):
            name = _name_in_text(text)
        case {"classification": {"name": str(name)} | str(name)} | {"classification.name": str(name)}:
            pass
        case {"name": str(name)}:
            pass
        case _:
            name = ""
    # A derived class such as "Tumor: Positive" also answers to its parts.
    return clean_class_names(name, *name.split(":"))


def _name_in_text(classification: str) -> str:
    """Return the name of a classification that a table library, such as GeoPandas, saved as text."""
    quoted = re.findall(QUOTED, found[1]) if (found := NAME_IN_TEXT.search(classification)) else []
    try:
        names = [json.loads(name) if name.startswith('"') else ast.literal_eval(name) for name in quoted]
    except (ValueError, SyntaxError):
        names = []
    if not names:
        raise AnnotationError(
            Problem(
                None,
                f"the classification {classification!r:.60} has no readable name.",
                EXPORT_ADVICE,
                kind="unreadable classification",
            )
        )
    return ": ".join(names)


def _shape(geometry: object, frame: AnnotationFrame) -> shapely.Geometry:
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
            areas = [make_polygon(parse_points(ring) + corner) for ring in rings] or [shapely.Polygon()]
            return areas[0].difference(shapely.union_all(areas[1:])) if areas[1:] else areas[0]
        case {"type": "MultiPolygon", "coordinates": list(polygons)}:
            return shapely.union_all([_shape({"type": "Polygon", "coordinates": rings}, frame) for rings in polygons])
        case {"type": "GeometryCollection", "geometries": list(members)}:
            return shapely.union_all([_shape(member, frame) for member in members])
        case {"type": str(kind)} if kind not in KNOWN_GEOMETRIES:
            raise unknown_shape_error(kind)
        case _:
            raise AnnotationError(f"a geometry lacks its type or its coordinates. {EXPORT_ADVICE}")
