"""Aperio ImageScope's XML: pixels from the corner of level 0."""

from collections.abc import Iterator
from xml.etree.ElementTree import Element

import shapely

from wsi_ipf.pathology.slides.annotations.regions import Frame, Region, class_names
from wsi_ipf.pathology.slides.annotations.shapes import ellipse_within, outline, points, rectangle, unknown_shape

PEN, RECTANGLE, ELLIPSE, ARROW, RULER, COUNTER = "012345"


def read(root: Element, frame: Frame) -> Iterator[Region]:
    layers: list[tuple[list[Region], list[shapely.Geometry]]] = []
    shared_holes = []
    for number, layer in enumerate(root.iterfind("Annotation"), start=1):
        names = _layer_names(layer, number)
        regions, holes = [], []
        for node in layer.iterfind("Regions/Region"):
            if node.get("NegativeROA") == "1":
                holes.append(_shape(node, frame))
            else:
                regions.append(Region(_shape(node, frame), class_names(*names, node.get("Text"))))
        layers.append((regions, holes))
        # A negative region that cuts nothing in its own layer can only be meant for the others.
        tree = shapely.STRtree([region.shape for region in regions])
        shared_holes += [hole for hole in holes if not tree.query(hole, predicate="intersects").size]
    for regions, holes in layers:
        cut = shapely.union_all(holes + shared_holes)
        yield from (Region(region.shape.difference(cut), region.classes) for region in regions)


def _layer_names(layer: Element, number: int) -> list[str | None]:
    """Layers often have no name, and hold the class in the name of an attribute."""
    attributes = [attribute.get("Name") for attribute in layer.iterfind("Attributes/Attribute[@Value='']")]
    name = layer.get("Name") or f"Layer {layer.get('Id', number)}"
    return [name, *(attribute for attribute in attributes if attribute != "Description")]


def _shape(node: Element, frame: Frame) -> shapely.Geometry:
    kind = node.get("Type", PEN)
    if kind in (ARROW, RULER, COUNTER):
        return shapely.Polygon()
    if kind not in (PEN, RECTANGLE, ELLIPSE):
        raise unknown_shape(kind)
    vertices = points([(vertex.get("X"), vertex.get("Y")) for vertex in node.iterfind("Vertices/Vertex")])
    vertices -= frame.bounds_origin
    # Two vertices are opposite corners of the bounding box. An edited "rectangle" can have thousands.
    if kind == PEN or len(vertices) != 2:
        return outline(vertices)
    return rectangle(*vertices.ravel()) if kind == RECTANGLE else ellipse_within(*vertices.ravel())
