"""HALO's XML: pixels from the corner of the 256 px tile in which the slide's bounds begin."""

from collections.abc import Iterator
from xml.etree.ElementTree import Element

import numpy as np
import shapely

from wsi_ipf.pathology.slides.annotations.regions import Frame, Region, class_names
from wsi_ipf.pathology.slides.annotations.shapes import (
    ellipse_within,
    line_outline,
    outline,
    points,
    rectangle,
    unknown_shape,
)

OUTLINES = ("Polygon", "Rectangle", "Ellipse")
MARKS = ("Ruler", "Pin")
TILE_PX = 256


def wrote(root: Element) -> bool:
    """Return whether the file is HALO's. It has ImageScope's layout, but calls a vertex V."""
    return root.find("Annotation/Regions/Region/Vertices/V") is not None


def read(root: Element, frame: Frame) -> Iterator[Region]:
    """Yield each layer's regions, less the negative regions of that layer."""
    layers = root.findall("Annotation")
    drawn = [(_shapes(layer, frame, negative=False), _shapes(layer, frame, negative=True)) for layer in layers]
    # A negative region that touches nothing in its own layer can only be meant for the others.
    shared_holes = [hole for shapes, holes in drawn for hole in holes if not shapely.intersects(hole, shapes).any()]
    for number, (layer, (shapes, holes)) in enumerate(zip(layers, drawn, strict=True), start=1):
        classes = class_names(layer.get("Name") or f"Layer {number}")
        tree = shapely.STRtree(holes + shared_holes)
        for shape in shapes:
            touching = tree.geometries[tree.query(shape, predicate="intersects")]
            # A region that was drawn inside a negative one is an island, and stays.
            cutting = touching[~shapely.contains(touching, shape)]
            yield Region(shape.difference(shapely.union_all(cutting)), classes)


def _shapes(layer: Element, frame: Frame, negative: bool) -> list[shapely.Geometry]:
    nodes = [node for node in layer.iterfind("Regions/Region") if (node.get("NegativeROA") == "1") == negative]
    return [_shape(node, frame) for node in nodes if node.get("Type") not in MARKS]


def _shape(node: Element, frame: Frame) -> shapely.Geometry:
    kind = node.get("Type")
    if kind not in OUTLINES:
        raise unknown_shape(kind)
    vertices = points([(vertex.get("X"), vertex.get("Y")) for vertex in node.iterfind("Vertices/V")])
    vertices -= np.mod(frame.bounds_origin, TILE_PX)
    if kind == "Polygon" or len(vertices) != 2:
        return line_outline(vertices, frame) if node.get("HasEndcaps") == "1" else outline(vertices)
    # Two vertices are opposite corners of the bounding box.
    return rectangle(*vertices.ravel()) if kind == "Rectangle" else ellipse_within(*vertices.ravel())
