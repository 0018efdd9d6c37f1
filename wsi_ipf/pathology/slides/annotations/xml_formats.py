"""Parse the XML annotations of ASAP, Aperio ImageScope, HALO, NDP.view and ZEN."""

from collections.abc import Iterator
from xml.etree.ElementTree import Element

import numpy as np
import shapely

from wsi_ipf.core.arrays import Floats
from wsi_ipf.core.errors import Problem
from wsi_ipf.pathology.slides.annotations.geometry import (
    EXPORT_ADVICE,
    AnnotationError,
    AnnotationFrame,
    SlideAnnotation,
    clean_class_names,
    close_polyline,
    make_ellipse,
    make_ellipse_in_box,
    make_polygon,
    make_rectangle,
    parse_numbers,
    parse_points,
    rotate_shape,
    unknown_shape_error,
)

ASAP_AREA_TYPES = ("Polygon", "Rectangle", "Spline")
ASAP_MARKER_TYPES = ("Dot", "PointSet", "Measurement")
ASAP_NO_GROUP = "None"
ASAP_MAX_GROUP_DEPTH = 100
SPLINE_STEPS_PER_SPAN = 16

PEN, RECTANGLE, ELLIPSE, ARROW, RULER, COUNTER = "012345"

HALO_AREA_TYPES = ("Polygon", "Rectangle", "Ellipse")
HALO_MARKER_TYPES = ("Ruler", "Pin")
HALO_TILE_PX = 256

NDPA_MARKER_TYPES = ("arrow", "linear", "linearmeasure", "pin", "pointer", "text")

ZEN_MARKER_TYPES = ("Cross", "Events", "Marker", "ScaleBar", "Text", "TextBox")
ZEN_LINE_TYPES = ("Arrow", "Line", "OpenArrow", "Profile")
ZEN_RULER_TYPES = ("Caliper", "ConnectedAngle", "DisconnectedAngle", "MultiCaliper")
# A CZI's experiment settings hold graphics too, which are no annotations.
ZEN_LAYER_PATHS = (".", "Metadata/Layers/Layer", "Metadata/MetadataNodes/MetadataNode/Layers/Layer")


def parse_asap(root: Element, frame: AnnotationFrame) -> Iterator[SlideAnnotation]:
    parents = {group.get("Name"): group.get("PartOfGroup") for group in root.iterfind("AnnotationGroups/Group")}
    for annotation in root.iterfind("Annotations/Annotation"):
        kind = annotation.get("Type")
        if kind in ASAP_MARKER_TYPES:
            continue
        if kind not in ASAP_AREA_TYPES:
            raise unknown_shape_error(kind)
        vertices = _asap_vertices(annotation) - frame.bounds_origin
        shape = make_polygon(_asap_spline(vertices) if kind == "Spline" else vertices)
        yield SlideAnnotation(shape, _asap_groups(annotation.get("PartOfGroup"), parents))


def _asap_vertices(annotation: Element) -> Floats:
    nodes = annotation.findall("Coordinates/Coordinate")
    order = parse_numbers([node.get("Order", 0) for node in nodes]).argsort(kind="stable")
    # The decimal mark can be a comma, depending on the computer's locale.
    return parse_points([[node.get(axis, "").replace(",", ".") for axis in "XY"] for node in nodes])[order]


def _asap_groups(group: str | None, parents: dict[str | None, str | None]) -> tuple[str, ...]:
    """A group and those that hold it."""
    groups: list[str] = []
    while group and group != ASAP_NO_GROUP and len(groups) < ASAP_MAX_GROUP_DEPTH:
        groups.append(group)
        group = parents.get(group)
    return clean_class_names(*groups)


def _asap_spline(vertices: Floats) -> Floats:
    """The curve that ASAP shows: a closed centripetal Catmull-Rom spline, here in Hermite form."""
    start = vertices[(vertices != np.roll(vertices, 1, axis=0)).any(axis=1)]
    if len(start) < 3:
        return start
    chord = np.roll(start, -1, axis=0) - start
    span = np.sqrt(np.linalg.norm(chord, axis=1, keepdims=True))
    previous_chord, previous_span = np.roll(chord, 1, axis=0), np.roll(span, 1, axis=0)
    tangent = previous_chord / previous_span + chord / span - (previous_chord + chord) / (previous_span + span)
    t = np.linspace(0, 1, SPLINE_STEPS_PER_SPAN, endpoint=False)[:, None, None]
    bend = span * t * (1 - t) * ((1 - t) * tangent - t * np.roll(tangent, -1, axis=0))
    curve = start + t**2 * (3 - 2 * t) * chord + bend
    return curve.swapaxes(0, 1).reshape(-1, 2)


def parse_imagescope(root: Element, frame: AnnotationFrame) -> Iterator[SlideAnnotation]:
    layers: list[tuple[list[SlideAnnotation], list[shapely.Geometry]]] = []
    shared_holes = []
    for number, layer in enumerate(root.iterfind("Annotation"), start=1):
        names = _imagescope_layer_names(layer, number)
        regions, holes = [], []
        for node in layer.iterfind("Regions/Region"):
            if node.get("NegativeROA") == "1":
                holes.append(_imagescope_shape(node, frame))
            else:
                regions.append(
                    SlideAnnotation(_imagescope_shape(node, frame), clean_class_names(*names, node.get("Text")))
                )
        layers.append((regions, holes))
        # A negative region that cuts nothing in its own layer can only be meant for the others.
        tree = shapely.STRtree([region.shape for region in regions])
        shared_holes += [hole for hole in holes if not tree.query(hole, predicate="intersects").size]
    for regions, holes in layers:
        cut = shapely.union_all(holes + shared_holes)
        yield from (SlideAnnotation(region.shape.difference(cut), region.classes) for region in regions)


def _imagescope_layer_names(layer: Element, number: int) -> list[str | None]:
    """Layers often have no name, and hold the class in the name of an attribute."""
    attributes = [attribute.get("Name") for attribute in layer.iterfind("Attributes/Attribute[@Value='']")]
    name = layer.get("Name") or f"Layer {layer.get('Id', number)}"
    return [name, *(attribute for attribute in attributes if attribute != "Description")]


def _imagescope_shape(node: Element, frame: AnnotationFrame) -> shapely.Geometry:
    kind = node.get("Type", PEN)
    if kind in (ARROW, RULER, COUNTER):
        return shapely.Polygon()
    if kind not in (PEN, RECTANGLE, ELLIPSE):
        raise unknown_shape_error(kind)
    vertices = parse_points([(vertex.get("X"), vertex.get("Y")) for vertex in node.iterfind("Vertices/Vertex")])
    vertices -= frame.bounds_origin
    # Two vertices are opposite corners of the bounding box. An edited "rectangle" can have thousands.
    if kind == PEN or len(vertices) != 2:
        return make_polygon(vertices)
    return make_rectangle(*vertices.ravel()) if kind == RECTANGLE else make_ellipse_in_box(*vertices.ravel())


def is_halo_xml(root: Element) -> bool:
    """Return whether the file is HALO's. It has ImageScope's layout, but calls a vertex V."""
    return root.find("Annotation/Regions/Region/Vertices/V") is not None


def parse_halo(root: Element, frame: AnnotationFrame) -> Iterator[SlideAnnotation]:
    """Yield each layer's regions, less the negative regions of that layer."""
    layers = root.findall("Annotation")
    drawn = [
        (_halo_shapes(layer, frame, negative=False), _halo_shapes(layer, frame, negative=True)) for layer in layers
    ]
    # A negative region that touches nothing in its own layer can only be meant for the others.
    shared_holes = [hole for shapes, holes in drawn for hole in holes if not shapely.intersects(hole, shapes).any()]
    for number, (layer, (shapes, holes)) in enumerate(zip(layers, drawn, strict=True), start=1):
        classes = clean_class_names(layer.get("Name") or f"Layer {number}")
        tree = shapely.STRtree(holes + shared_holes)
        for shape in shapes:
            touching = tree.geometries[tree.query(shape, predicate="intersects")]
            # A region that was drawn inside a negative one is an island, and stays.
            cutting = touching[~shapely.contains(touching, shape)]
            yield SlideAnnotation(shape.difference(shapely.union_all(cutting)), classes)


def _halo_shapes(layer: Element, frame: AnnotationFrame, negative: bool) -> list[shapely.Geometry]:
    nodes = [node for node in layer.iterfind("Regions/Region") if (node.get("NegativeROA") == "1") == negative]
    return [_halo_shape(node, frame) for node in nodes if node.get("Type") not in HALO_MARKER_TYPES]


def _halo_shape(node: Element, frame: AnnotationFrame) -> shapely.Geometry:
    kind = node.get("Type")
    if kind not in HALO_AREA_TYPES:
        raise unknown_shape_error(kind)
    vertices = parse_points([(vertex.get("X"), vertex.get("Y")) for vertex in node.iterfind("Vertices/V")])
    vertices -= np.mod(frame.bounds_origin, HALO_TILE_PX)
    if kind == "Polygon" or len(vertices) != 2:
        return close_polyline(vertices, frame) if node.get("HasEndcaps") == "1" else make_polygon(vertices)
    # Two vertices are opposite corners of the bounding box.
    return make_rectangle(*vertices.ravel()) if kind == "Rectangle" else make_ellipse_in_box(*vertices.ravel())


def parse_ndpa(root: Element, frame: AnnotationFrame) -> Iterator[SlideAnnotation]:
    if frame.centre_offset_nm is None or not frame.mpp:
        raise AnnotationError(
            "NDPA regions need the scan's pixel size and its position on the glass, which this slide does not record. "
            "Use the original NDPI file, or draw the regions in QuPath."
        )
    nm_per_pixel, image_centre_nm = frame.mpp * 1000, frame.centre_offset_nm

    def pixels(nodes: list[Element]) -> Floats:
        nanometres = parse_points([(node.findtext("x"), node.findtext("y")) for node in nodes])
        return (nanometres - image_centre_nm) / nm_per_pixel + (frame.width / 2, frame.height / 2)

    for view in root.iterfind("ndpviewstate"):
        annotation = view.find("annotation")
        # A saved view has no annotation, or an empty one.
        if (
            annotation is None
            or len(annotation) == 0
            or (kind := annotation.get("type", "").lower()) in NDPA_MARKER_TYPES
        ):
            continue
        if (unit := view.findtext("coordformat", "nanometers").strip()) != "nanometers":
            raise AnnotationError(
                Problem(
                    None, f"its coordinates are in {unit!r}, not nanometres.", EXPORT_ADVICE, kind="wrong NDPA unit"
                )
            )
        classes = clean_class_names(view.findtext("title"))
        if kind == "circle":
            x, y = pixels([annotation])[0]
            radius = float(parse_numbers(annotation.findtext("radius"))) / nm_per_pixel
            yield SlideAnnotation(make_ellipse(x, y, radius, radius), classes)
        elif kind != "freehand":  # rectangles are freehand too
            raise unknown_shape_error(kind)
        else:
            vertices = pixels(annotation.findall("pointlist/point"))
            is_line = annotation.findtext("closed", "1").strip() == "0"
            yield SlideAnnotation(close_polyline(vertices, frame) if is_line else make_polygon(vertices), classes)


def parse_zen(root: Element, frame: AnnotationFrame) -> Iterator[SlideAnnotation]:
    for path in ZEN_LAYER_PATHS:
        for element in root.iterfind(f"{path}/Elements/*"):
            if element.tag not in ZEN_MARKER_TYPES + ZEN_LINE_TYPES + ZEN_RULER_TYPES:
                degrees = float(parse_numbers(element.findtext("Attributes/Rotation") or 0))
                labels = [text.text for text in element.iterfind("TextElements/TextElement/Text")]
                classes = clean_class_names(element.findtext("Attributes/Name"), *labels)
                yield SlideAnnotation(rotate_shape(_zen_shape(element, frame), degrees), classes)


def _zen_shape(element: Element, frame: AnnotationFrame) -> shapely.Geometry:
    def geometry(*fields: str) -> list[float]:
        return parse_numbers([element.findtext(f"Geometry/{field}") for field in fields]).tolist()

    match element.tag:
        case "Rectangle" | "RectRoi":
            left, top, width, height = geometry("Left", "Top", "Width", "Height")
            return make_rectangle(left, top, left + width, top + height)
        case "Ellipse":
            return make_ellipse(*geometry("CenterX", "CenterY", "RadiusX", "RadiusY"))
        case "Circle" | "InOutCircle" | "OutInCircle" | "PointsCircle":
            return make_ellipse(*geometry("CenterX", "CenterY", "Radius", "Radius"))
        # ZEN's smoothing of a Bezier is not published, so its points are joined, as in Bio-Formats.
        case "Polygon" | "ClosedPolyline" | "Bezier":
            return make_polygon(_zen_vertices(element))
        case "Polyline" | "OpenPolyline" | "OpenBezier":
            return (
                close_polyline(_zen_vertices(element), frame)
                if element.findtext("Geometry/Points")
                else shapely.Polygon()
            )
        case kind:
            raise unknown_shape_error(kind)


def _zen_vertices(element: Element) -> Floats:
    pairs = element.findtext("Geometry/Points")
    return parse_points(None if pairs is None else [pair.split(",") for pair in pairs.split()])
