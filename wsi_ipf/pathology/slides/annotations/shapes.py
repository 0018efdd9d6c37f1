"""Checked numbers, and valid shapes made from them."""

import numpy as np
import shapely
from shapely import affinity

from wsi_ipf.core.arrays import Floats
from wsi_ipf.pathology.slides.annotations.regions import Frame, RegionError

EXPORT_AGAIN = "Export the regions again from the program that drew them."
MAX_COORDINATE = 1e12  # far past any slide, even in nanometres, and far short of overflow
MAX_CROSSINGS = 10_000
EDGES_PER_QUERY = 32
WIDEST_GAP = 0.1  # between the ends of a line that is an outline, as a share of its length


def numbers(values: object) -> Floats:
    """Numbers, or their text, in nested lists."""
    try:
        array = np.array(values, dtype=np.float64)
    except (OverflowError, TypeError, ValueError) as error:
        raise RegionError(f"a shape's coordinates are not all numbers. {EXPORT_AGAIN}") from error
    if not (np.abs(array) <= MAX_COORDINATE).all():
        raise RegionError(f"a coordinate is missing, not finite or absurdly large. {EXPORT_AGAIN}")
    return array


def points(values: object) -> Floats:
    """Rows of x and y, without the z that GeoJSON allows."""
    array = numbers(values)
    if array.size == 0:
        return np.empty((0, 2))
    if array.ndim != 2 or array.shape[1] < 2:
        raise RegionError(f"an outline is not a list of x, y pairs. {EXPORT_AGAIN}")
    return array[:, :2]


def outline(vertices: Floats) -> shapely.Geometry:
    """All that the closed line winds around, however many times."""
    if len(vertices) < 3:
        return shapely.Polygon()
    polygon = shapely.polygons(vertices)
    if polygon.is_valid:
        return polygon
    _refuse_scribble(vertices)
    # The default method is even-odd, which would turn a loop drawn twice into a hole.
    return shapely.make_valid(polygon, method="structure", keep_collapsed=False)


def line_outline(vertices: Floats, frame: Frame) -> shapely.Geometry:
    """Return what a line encloses if it ends about where it began. Otherwise it has no area, and `frame` lists it."""
    if len(vertices) < 3:  # a ruler or an arrow
        return shapely.Polygon()
    length = np.linalg.norm(np.diff(vertices, axis=0), axis=1).sum()
    if np.linalg.norm(vertices[-1] - vertices[0]) <= WIDEST_GAP * length:
        return outline(vertices)
    frame.open_lines.append(vertices)
    return shapely.Polygon()


def rectangle(left: float, top: float, right: float, bottom: float) -> shapely.Geometry:
    return outline(np.array([(left, top), (right, top), (right, bottom), (left, bottom)]))


def ellipse(x: float, y: float, radius_x: float, radius_y: float) -> shapely.Geometry:
    angles = np.linspace(0, 2 * np.pi, 360, endpoint=False)
    return outline(np.column_stack([x + radius_x * np.cos(angles), y + radius_y * np.sin(angles)]))


def ellipse_within(left: float, top: float, right: float, bottom: float) -> shapely.Geometry:
    return ellipse((left + right) / 2, (top + bottom) / 2, (right - left) / 2, (bottom - top) / 2)


def rotated(shape: shapely.Geometry, degrees: float) -> shapely.Geometry:
    """Turned clockwise on the screen, about the centre of its bounding box."""
    if shape.is_empty or not degrees:
        return shape
    # Rounding can push parts that touched across each other.
    return shapely.make_valid(affinity.rotate(shape, degrees), method="structure", keep_collapsed=False)


def unknown_shape(kind: object) -> RegionError:
    return RegionError(f"shape type {kind!r:.60} is not supported. Redraw it as a polygon, or delete it.")


def _refuse_scribble(vertices: Floats) -> None:
    """Repair slows with every crossing: a few thousand shuffled vertices would take minutes."""
    edges = shapely.linestrings(np.stack([vertices, np.roll(vertices, -1, axis=0)], axis=1))
    tree = shapely.STRtree(edges)
    crossing_edges = 0
    for start in range(0, len(edges), EDGES_PER_QUERY):
        crossing_edges += tree.query(edges[start : start + EDGES_PER_QUERY], predicate="crosses").shape[1]
        if crossing_edges > 2 * MAX_CROSSINGS:
            raise RegionError(f"an outline crosses itself more than {MAX_CROSSINGS:,} times. Draw it again.")
