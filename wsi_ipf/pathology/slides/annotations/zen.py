"""ZEN's graphics: pixels from the corner of all scenes together, not the sub-blocks' stage coordinates."""

from collections.abc import Iterator
from xml.etree.ElementTree import Element

import shapely

from wsi_ipf.core.arrays import Floats
from wsi_ipf.pathology.slides.annotations.regions import Frame, Region, class_names
from wsi_ipf.pathology.slides.annotations.shapes import (
    ellipse,
    line_outline,
    numbers,
    outline,
    points,
    rectangle,
    rotated,
    unknown_shape,
)

POINTS_AND_TEXT = ("Cross", "Events", "Marker", "ScaleBar", "Text", "TextBox")
LINES = ("Arrow", "Line", "OpenArrow", "Profile")
RULERS = ("Caliper", "ConnectedAngle", "DisconnectedAngle", "MultiCaliper")
# A CZI's experiment settings hold graphics too, which are no annotations.
HOLDERS = (".", "Metadata/Layers/Layer", "Metadata/MetadataNodes/MetadataNode/Layers/Layer")


def read(root: Element, frame: Frame) -> Iterator[Region]:
    for path in HOLDERS:
        for element in root.iterfind(f"{path}/Elements/*"):
            if element.tag not in POINTS_AND_TEXT + LINES + RULERS:
                degrees = float(numbers(element.findtext("Attributes/Rotation") or 0))
                labels = [text.text for text in element.iterfind("TextElements/TextElement/Text")]
                classes = class_names(element.findtext("Attributes/Name"), *labels)
                yield Region(rotated(_upright_shape(element, frame), degrees), classes)


def _upright_shape(element: Element, frame: Frame) -> shapely.Geometry:
    def geometry(*fields: str) -> list[float]:
        return numbers([element.findtext(f"Geometry/{field}") for field in fields]).tolist()

    match element.tag:
        case "Rectangle" | "RectRoi":
            left, top, width, height = geometry("Left", "Top", "Width", "Height")
            return rectangle(left, top, left + width, top + height)
        case "Ellipse":
            return ellipse(*geometry("CenterX", "CenterY", "RadiusX", "RadiusY"))
        case "Circle" | "InOutCircle" | "OutInCircle" | "PointsCircle":
            return ellipse(*geometry("CenterX", "CenterY", "Radius", "Radius"))
        # ZEN's smoothing of a Bezier is not published, so its points are joined, as in Bio-Formats.
        case "Polygon" | "ClosedPolyline" | "Bezier":
            return outline(_vertices(element))
        case "Polyline" | "OpenPolyline" | "OpenBezier":
            return line_outline(_vertices(element), frame) if element.findtext("Geometry/Points") else shapely.Polygon()
        case kind:
            raise unknown_shape(kind)


def _vertices(element: Element) -> Floats:
    pairs = element.findtext("Geometry/Points")
    return points(None if pairs is None else [pair.split(",") for pair in pairs.split()])
