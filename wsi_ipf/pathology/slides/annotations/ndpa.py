"""NDP.view's XML: nanometres from the centre of the glass slide."""

from collections.abc import Iterator
from xml.etree.ElementTree import Element

from wsi_ipf.core.arrays import Floats
from wsi_ipf.pathology.slides.annotations.regions import Frame, Region, RegionError, class_names
from wsi_ipf.pathology.slides.annotations.shapes import (
    EXPORT_AGAIN,
    ellipse,
    line_outline,
    numbers,
    outline,
    points,
    unknown_shape,
)

MARKS = ("arrow", "linear", "linearmeasure", "pin", "pointer", "text")


def read(root: Element, frame: Frame) -> Iterator[Region]:
    if frame.centre_offset_nm is None or not frame.mpp:
        raise RegionError(
            "NDPA regions need the scan's pixel size and its position on the glass, which this slide does not record. "
            "Use the original NDPI file, or draw the regions in QuPath."
        )
    nm_per_pixel, image_centre_nm = frame.mpp * 1000, frame.centre_offset_nm

    def pixels(nodes: list[Element]) -> Floats:
        nanometres = points([(node.findtext("x"), node.findtext("y")) for node in nodes])
        return (nanometres - image_centre_nm) / nm_per_pixel + (frame.width / 2, frame.height / 2)

    for view in root.iterfind("ndpviewstate"):
        annotation = view.find("annotation")
        # A saved view has no annotation, or an empty one.
        if annotation is None or len(annotation) == 0 or (kind := annotation.get("type", "").lower()) in MARKS:
            continue
        if (unit := view.findtext("coordformat", "nanometers").strip()) != "nanometers":
            raise RegionError(f"its coordinates are in {unit!r}, not nanometres. {EXPORT_AGAIN}")
        classes = class_names(view.findtext("title"))
        if kind == "circle":
            x, y = pixels([annotation])[0]
            radius = float(numbers(annotation.findtext("radius"))) / nm_per_pixel
            yield Region(ellipse(x, y, radius, radius), classes)
        elif kind != "freehand":  # rectangles are freehand too
            raise unknown_shape(kind)
        else:
            vertices = pixels(annotation.findall("pointlist/point"))
            is_line = annotation.findtext("closed", "1").strip() == "0"
            yield Region(line_outline(vertices, frame) if is_line else outline(vertices), classes)
