"""Parse the XML annotations of ASAP, Aperio ImageScope, HALO, NDP.view and ZEN.

Each program has its own origin and unit. Every parser yields annotations in image coordinates, and leaves out markers,
rulers and text, or gives them an empty shape.
"""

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

# ASAP

ASAP_AREA_TYPES = ("Polygon", "Rectangle", "Spline")
ASAP_MARKER_TYPES = ("Dot", "PointSet", "Measurement")
ASAP_NO_GROUP = "None"
ASAP_MAX_GROUP_DEPTH = 100  # groups may hold each other in a circle
ASAP_SPLINE_STEPS = 16  # between two vertices


def parse_asap(root: Element, frame: AnnotationFrame) -> Iterator[SlideAnnotation]:
    """Yield ASAP's annotations, with their groups as classes. ASAP counts pixels from the corner of level 0."""
    parents = {group.get("Name"): group.get("PartOfGroup") for group in root.iterfind("AnnotationGroups/Group")}
    for annotation in root.iterfind("Annotations/Annotation"):
        kind = annotation.get("Type")
        if kind in ASAP_MARKER_TYPES:
            continue
        if kind not in ASAP_AREA_TYPES:
            raise unknown_shape_error(kind)
        vertices = _asap_vertices(annotation) - frame.bounds_origin
        if kind == "Spline":
            vertices = _asap_spline(vertices)
        yield SlideAnnotation(make_polygon(vertices), _asap_classes(annotation.get("PartOfGroup"), parents))


def _asap_vertices(annotation: Element) -> Floats:
    """Return an annotation's vertices, sorted by their `Order`."""
    nodes = annotation.findall("Coordinates/Coordinate")
    order = parse_numbers([node.get("Order", 0) for node in nodes]).argsort(kind="stable")
    # The decimal mark can be a comma, depending on the computer's locale.
    points = [[node.get(axis, "").replace(",", ".") for axis in "XY"] for node in nodes]
    return parse_points(points)[order]


def _asap_classes(group: str | None, parents: dict[str | None, str | None]) -> tuple[str, ...]:
    """Return the names of a group and of the groups that hold it."""
    groups: list[str] = []
    while group and group != ASAP_NO_GROUP and len(groups) < ASAP_MAX_GROUP_DEPTH:
        groups.append(group)
        group = parents.get(group)
    return clean_class_names(*groups)


def _asap_spline(vertices: Floats) -> Floats:
    """Return points on the curve that ASAP shows: a closed centripetal Catmull-Rom spline, here in Hermite form."""
    differs_from_previous = (vertices != np.roll(vertices, 1, axis=0)).any(axis=1)
    knots = vertices[differs_from_previous]
    if len(knots) < 3:
        return knots
    chord = np.roll(knots, -1, axis=0) - knots
    span = np.sqrt(np.linalg.norm(chord, axis=1, keepdims=True))
    previous_chord = np.roll(chord, 1, axis=0)
    previous_span = np.roll(span, 1, axis=0)
    tangent = previous_chord / previous_span + chord / span - (previous_chord + chord) / (previous_span + span)
    next_tangent = np.roll(tangent, -1, axis=0)
    t = np.linspace(0, 1, ASAP_SPLINE_STEPS, endpoint=False)[:, None, None]
    bend = span * t * (1 - t) * ((1 - t) * tangent - t * next_tangent)
    curve = knots + t**2 * (3 - 2 * t) * chord + bend
    return curve.swapaxes(0, 1).reshape(-1, 2)


# Aperio ImageScope

IMAGESCOPE_PEN = "0"
IMAGESCOPE_RECTANGLE = "1"
IMAGESCOPE_ELLIPSE = "2"
IMAGESCOPE_MARKER_TYPES = ("3", "4", "5")  # arrow, ruler and counter


def parse_imagescope(root: Element, frame: AnnotationFrame) -> Iterator[SlideAnnotation]:
    """Yield each layer's regions, less its negative regions. ImageScope counts pixels from the corner of level 0."""
    layers = [
        _imagescope_layer(layer, number, frame) for number, layer in enumerate(root.iterfind("Annotation"), start=1)
    ]
    # A negative region that touches nothing in its own layer can only be meant for the others.
    shared_holes = []
    for annotations, holes in layers:
        tree = shapely.STRtree([annotation.shape for annotation in annotations])
        shared_holes += [hole for hole in holes if not tree.query(hole, predicate="intersects").size]
    for annotations, holes in layers:
        all_holes = shapely.union_all(holes + shared_holes)
        for annotation in annotations:
            yield SlideAnnotation(annotation.shape.difference(all_holes), annotation.classes)


def _imagescope_layer(
    layer: Element, number: int, frame: AnnotationFrame
) -> tuple[list[SlideAnnotation], list[shapely.Geometry]]:
    """Return a layer's positive regions, and the shapes of its negative ones."""
    layer_name = layer.get("Name") or f"Layer {layer.get('Id', number)}"
    # Layers often have no name, and hold the class in the name of an attribute.
    attributes = [attribute.get("Name") for attribute in layer.iterfind("Attributes/Attribute[@Value='']")]
    names = [layer_name, *(attribute for attribute in attributes if attribute != "Description")]
    annotations = []
    holes = []
    for region in layer.iterfind("Regions/Region"):
        shape = _imagescope_shape(region, frame)
        if _is_negative(region):
            holes.append(shape)
        else:
            annotations.append(SlideAnnotation(shape, clean_class_names(*names, region.get("Text"))))
    return annotations, holes


def _imagescope_shape(region: Element, frame: AnnotationFrame) -> shapely.Geometry:
    kind = region.get("Type", IMAGESCOPE_PEN)
    if kind in IMAGESCOPE_MARKER_TYPES:
        return shapely.Polygon()
    if kind not in (IMAGESCOPE_PEN, IMAGESCOPE_RECTANGLE, IMAGESCOPE_ELLIPSE):
        raise unknown_shape_error(kind)
    vertices = _region_vertices(region, "Vertex") - frame.bounds_origin
    # Two vertices are opposite corners of the bounding box. An edited "rectangle" can have thousands.
    if kind == IMAGESCOPE_PEN or len(vertices) != 2:
        return make_polygon(vertices)
    corners = vertices.ravel()
    return make_rectangle(*corners) if kind == IMAGESCOPE_RECTANGLE else make_ellipse_in_box(*corners)


def _region_vertices(region: Element, tag: str) -> Floats:
    """Return the vertices of an ImageScope or HALO region, whose files differ in a vertex's tag."""
    return parse_points([(vertex.get("X"), vertex.get("Y")) for vertex in region.iterfind(f"Vertices/{tag}")])


def _is_negative(region: Element) -> bool:
    return region.get("NegativeROA") == "1"


# HALO

HALO_AREA_TYPES = ("Polygon", "Rectangle", "Ellipse")
HALO_MARKER_TYPES = ("Ruler", "Pin")
HALO_TILE_PX = 256


def is_halo_xml(root: Element) -> bool:
    """Return whether the file is HALO's. It has ImageScope's layout, but calls a vertex V."""
    return root.find("Annotation/Regions/Region/Vertices/V") is not None


def parse_halo(root: Element, frame: AnnotationFrame) -> Iterator[SlideAnnotation]:
    """Yield each layer's regions, less its negative regions.

    HALO counts pixels from the corner of the 256 px tile in which the slide's bounds begin.
    """
    layers = []
    shared_holes = []
    for number, layer in enumerate(root.iterfind("Annotation"), start=1):
        classes = clean_class_names(layer.get("Name") or f"Layer {number}")
        regions = [node for node in layer.iterfind("Regions/Region") if node.get("Type") not in HALO_MARKER_TYPES]
        shapes = [_halo_shape(region, frame) for region in regions if not _is_negative(region)]
        holes = [_halo_shape(region, frame) for region in regions if _is_negative(region)]
        layers.append((classes, shapes, holes))
        # A negative region that touches nothing in its own layer can only be meant for the others.
        shared_holes += [hole for hole in holes if not shapely.intersects(hole, shapes).any()]
    for classes, shapes, holes in layers:
        tree = shapely.STRtree(holes + shared_holes)
        for shape in shapes:
            touching_holes = tree.geometries[tree.query(shape, predicate="intersects")]
            # A region that was drawn inside a negative one is an island, and stays.
            cutting_holes = touching_holes[~shapely.contains(touching_holes, shape)]
            yield SlideAnnotation(shape.difference(shapely.union_all(cutting_holes)), classes)


def _halo_shape(region: Element, frame: AnnotationFrame) -> shapely.Geometry:
    kind = region.get("Type")
    if kind not in HALO_AREA_TYPES:
        raise unknown_shape_error(kind)
    vertices = _region_vertices(region, "V") - np.mod(frame.bounds_origin, HALO_TILE_PX)
    if kind == "Polygon" or len(vertices) != 2:
        is_line = region.get("HasEndcaps") == "1"
        return close_polyline(vertices, frame) if is_line else make_polygon(vertices)
    corners = vertices.ravel()  # two opposite ones, of the bounding box
    return make_rectangle(*corners) if kind == "Rectangle" else make_ellipse_in_box(*corners)


# NDP.view

NDPA_MARKER_TYPES = ("arrow", "linear", "linearmeasure", "pin", "pointer", "text")


def parse_ndpa(root: Element, frame: AnnotationFrame) -> Iterator[SlideAnnotation]:
    """Yield NDP.view's annotations, with their titles as classes. It counts nanometres from the glass's centre."""
    if frame.centre_offset_nm is None or not frame.mpp:
        raise AnnotationError(
            "NDPA regions need the scan's pixel size and its position on the glass, which this slide does not record. "
            "Use the original NDPI file, or draw the regions in QuPath."
        )
    nm_per_pixel = frame.mpp * 1000
    image_centre_nm = frame.centre_offset_nm

    def to_pixels(nodes: list[Element]) -> Floats:
        nanometres = parse_points([(node.findtext("x"), node.findtext("y")) for node in nodes])
        return (nanometres - image_centre_nm) / nm_per_pixel + (frame.width / 2, frame.height / 2)

    for view in root.iterfind("ndpviewstate"):
        annotation = view.find("annotation")
        if annotation is None or len(annotation) == 0:  # a saved view has no annotation, or an empty one
            continue
        kind = annotation.get("type", "").lower()
        if kind in NDPA_MARKER_TYPES:
            continue
        unit = view.findtext("coordformat", "nanometers").strip()
        if unit != "nanometers":
            cause = f"its coordinates are in {unit!r}, not nanometres."
            raise AnnotationError(Problem(None, cause, EXPORT_ADVICE, kind="wrong NDPA unit"))
        if kind == "circle":
            x, y = to_pixels([annotation])[0]
            radius = float(parse_numbers(annotation.findtext("radius"))) / nm_per_pixel
            shape = make_ellipse(x, y, radius, radius)
        elif kind == "freehand":  # rectangles are freehand too
            vertices = to_pixels(annotation.findall("pointlist/point"))
            is_line = annotation.findtext("closed", "1").strip() == "0"
            shape = close_polyline(vertices, frame) if is_line else make_polygon(vertices)
        else:
            raise unknown_shape_error(kind)
        yield SlideAnnotation(shape, clean_class_names(view.findtext("title")))


# ZEN

ZEN_MARKER_TYPES = ("Cross", "Events", "Marker", "ScaleBar", "Text", "TextBox")
ZEN_LINE_TYPES = ("Arrow", "Line", "OpenArrow", "Profile")
ZEN_RULER_TYPES = ("Caliper", "ConnectedAngle", "DisconnectedAngle", "MultiCaliper")
# Only these layers count: a CZI's experiment settings hold graphics too, which are not annotations.
ZEN_LAYER_PATHS = (".", "Metadata/Layers/Layer", "Metadata/MetadataNodes/MetadataNode/Layers/Layer")


def parse_zen(root: Element, frame: AnnotationFrame) -> Iterator[SlideAnnotation]:
    """Yield ZEN's graphics, with their names and texts as classes.

    ZEN counts pixels from the corner of all scenes together, and not in the sub-blocks' stage coordinates.
    """
    for path in ZEN_LAYER_PATHS:
        for element in root.iterfind(f"{path}/Elements/*"):
            if element.tag in ZEN_MARKER_TYPES + ZEN_LINE_TYPES + ZEN_RULER_TYPES:
                continue
            degrees = float(parse_numbers(element.findtext("Attributes/Rotation") or 0))
            texts = [node.text for node in element.iterfind("TextElements/TextElement/Text")]
            classes = clean_class_names(element.findtext("Attributes/Name"), *texts)
            yield SlideAnnotation(rotate_shape(_zen_shape(element, frame), degrees), classes)


def _zen_shape(element: Element, frame: AnnotationFrame) -> shapely.Geometry:
    """Return an element's shape before its rotation."""

    def read_geometry(*fields: str) -> list[float]:
        return parse_numbers([element.findtext(f"Geometry/{field}") for field in fields]).tolist()

    match element.tag:
        case "Rectangle" | "RectRoi":
            left, top, width, height = read_geometry("Left", "Top", "Width", "Height")
            return make_rectangle(left, top, left + width, top + height)
        case "Ellipse":
            return make_ellipse(*read_geometry("CenterX", "CenterY", "RadiusX", "RadiusY"))
        case "Circle" | "InOutCircle" | "OutInCircle" | "PointsCircle":
            return make_ellipse(*read_geometry("CenterX", "CenterY", "Radius", "Radius"))
        # ZEN's smoothing of a Bezier is not published, so its points are joined, as in Bio-Formats.
        case "Polygon" | "ClosedPolyline" | "Bezier":
            return make_polygon(_zen_vertices(element))
        case "Polyline" | "OpenPolyline" | "OpenBezier":
            if not element.findtext("Geometry/Points"):
                return shapely.Polygon()
            return close_polyline(_zen_vertices(element), frame)
        case kind:
            raise unknown_shape_error(kind)


def _zen_vertices(element: Element) -> Floats:
    """Return an element's points, which are written as "x,y x,y". An element without any is an error."""
    text = element.findtext("Geometry/Points")
    return parse_points(None if text is None else [pair.split(",") for pair in text.split()])
