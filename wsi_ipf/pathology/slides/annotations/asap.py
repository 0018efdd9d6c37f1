"""ASAP's XML: pixels from the corner of level 0."""

from collections.abc import Iterator
from xml.etree.ElementTree import Element

import numpy as np

from wsi_ipf.core.arrays import Floats
from wsi_ipf.pathology.slides.annotations.regions import Frame, Region, class_names
from wsi_ipf.pathology.slides.annotations.shapes import numbers, outline, points, unknown_shape

OUTLINES = ("Polygon", "Rectangle", "Spline")
MARKS = ("Dot", "PointSet", "Measurement")
NO_GROUP = "None"
MAX_GROUP_DEPTH = 100
STEPS_PER_SPAN = 16


def read(root: Element, frame: Frame) -> Iterator[Region]:
    parents = {group.get("Name"): group.get("PartOfGroup") for group in root.iterfind("AnnotationGroups/Group")}
    for annotation in root.iterfind("Annotations/Annotation"):
        kind = annotation.get("Type")
        if kind in MARKS:
            continue
        if kind not in OUTLINES:
            raise unknown_shape(kind)
        vertices = _vertices(annotation) - frame.bounds_origin
        shape = outline(_spline(vertices) if kind == "Spline" else vertices)
        yield Region(shape, _groups(annotation.get("PartOfGroup"), parents))


def _vertices(annotation: Element) -> Floats:
    nodes = annotation.findall("Coordinates/Coordinate")
    order = numbers([node.get("Order", 0) for node in nodes]).argsort(kind="stable")
    # The decimal mark can be a comma, depending on the computer's locale.
    return points([[node.get(axis, "").replace(",", ".") for axis in "XY"] for node in nodes])[order]


def _groups(group: str | None, parents: dict[str | None, str | None]) -> tuple[str, ...]:
    """A group and those that hold it."""
    groups: list[str] = []
    while group and group != NO_GROUP and len(groups) < MAX_GROUP_DEPTH:
        groups.append(group)
        group = parents.get(group)
    return class_names(*groups)


def _spline(vertices: Floats) -> Floats:
    """The curve that ASAP shows: a closed centripetal Catmull-Rom spline, here in Hermite form."""
    start = vertices[(vertices != np.roll(vertices, 1, axis=0)).any(axis=1)]
    if len(start) < 3:
        return start
    chord = np.roll(start, -1, axis=0) - start
    span = np.sqrt(np.linalg.norm(chord, axis=1, keepdims=True))
    previous_chord, previous_span = np.roll(chord, 1, axis=0), np.roll(span, 1, axis=0)
    tangent = previous_chord / previous_span + chord / span - (previous_chord + chord) / (previous_span + span)
    t = np.linspace(0, 1, STEPS_PER_SPAN, endpoint=False)[:, None, None]
    bend = span * t * (1 - t) * ((1 - t) * tangent - t * np.roll(tangent, -1, axis=0))
    curve = start + t**2 * (3 - 2 * t) * chord + bend
    return curve.swapaxes(0, 1).reshape(-1, 2)
