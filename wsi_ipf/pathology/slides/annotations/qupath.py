"""QuPath's GeoJSON: pixels from the corner of the slide's bounds, or of one CZI scene."""

from collections.abc import Iterator
from typing import Any

import shapely

from wsi_ipf.pathology.slides.annotations.regions import Frame, Rectangle, Region, RegionError, class_names
from wsi_ipf.pathology.slides.annotations.shapes import EXPORT_AGAIN, outline, points, unknown_shape

Feature = dict[str, Any]

NOT_GEOJSON = 'it is not valid GeoJSON. In QuPath, use "Export objects as GeoJSON".'
OLD_OTHER_OBJECTS = ("PathDetectionObject", "PathCellObject", "PathTileObject", "TMACoreObject")


def shown_image(frame: Frame) -> Rectangle:
    """What QuPath opens: it makes an image of each scene."""
    if frame.scene is None and len(frame.scenes) > 1:
        raise RegionError(
            f"QuPath regions belong to one scene, and the slide has {len(frame.scenes)}. "
            "Name the scene they were drawn on in the `scene` column or with --scene."
        )
    return frame.scene or (0, 0, frame.width, frame.height)


def read(document: object, frame: Frame) -> list[Region]:
    corner = shown_image(frame)[:2]
    features = list(_features(document))
    annotations = [feature for feature in features if _is_annotation(feature)]
    return _regions(annotations, corner) or _regions(features, corner)


def _features(node: Any) -> Iterator[Feature]:
    match node:
        case list(members) | {"type": "FeatureCollection", "features": list(members)}:
            for member in members:
                yield from _features(member)
        case {"type": "Feature"}:
            properties = node.get("properties") or {}
            if not isinstance(properties, dict):
                raise RegionError(NOT_GEOJSON)
            yield {"id": node.get("id"), "geometry": node.get("geometry"), "properties": properties}
            yield from _features(properties.get("childObjects") or [])
        case {"coordinates": _} | {"geometries": _}:
            yield {"geometry": node, "properties": {}}
        case _:
            raise RegionError(NOT_GEOJSON)


def _is_annotation(feature: Feature) -> bool:
    """The kind of object has moved between versions. What other programs write has none, and counts."""
    properties = feature["properties"]
    kind = properties.get("objectType", properties.get("object_type", "annotation"))
    return kind == "annotation" and feature.get("id") not in OLD_OTHER_OBJECTS


def _regions(features: list[Feature], corner: tuple[int, int]) -> list[Region]:
    regions = (Region(_shape(item.get("geometry"), corner), _classes(item["properties"])) for item in features)
    return [region for region in regions if not region.shape.is_empty]


def _classes(properties: dict[str, Any]) -> tuple[str, ...]:
    match properties:
        case {"classification": {"names": list(parts)}}:
            name = ": ".join(map(str, parts))
        case {"classification": {"name": str(name)} | str(name)} | {"name": str(name)}:
            pass
        case _:
            name = ""
    # A derived class such as "Tumor: Positive" also answers to its parts.
    return class_names(name, *name.split(":"))


def _shape(geometry: object, corner: tuple[int, int]) -> shapely.Geometry:
    match geometry:
        case None | {"type": "Point" | "MultiPoint" | "LineString" | "MultiLineString"}:
            return shapely.Polygon()
        case {"type": "Polygon", "coordinates": list(rings)}:
            areas = [outline(points(ring) + corner) for ring in rings] or [shapely.Polygon()]
            return areas[0].difference(shapely.union_all(areas[1:])) if areas[1:] else areas[0]
        case {"type": "MultiPolygon", "coordinates": list(polygons)}:
            return shapely.union_all([_shape({"type": "Polygon", "coordinates": rings}, corner) for rings in polygons])
        case {"type": "GeometryCollection", "geometries": list(members)}:
            return shapely.union_all([_shape(member, corner) for member in members])
        case {"type": str(kind)} if kind not in ("Polygon", "MultiPolygon", "GeometryCollection"):
            raise unknown_shape(kind)
        case _:
            raise RegionError(f"a geometry lacks its type or its coordinates. {EXPORT_AGAIN}")
