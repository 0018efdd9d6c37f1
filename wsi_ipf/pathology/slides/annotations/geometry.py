"""Build valid shapes from annotation coordinates, and combine the selected classes into one ROI."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import compress

import numpy as np
import shapely
from shapely import affinity

from wsi_ipf.core.arrays import Floats, Mask
from wsi_ipf.core.errors import Problem, TileOption
from wsi_ipf.core.listing import join_names

Rectangle = tuple[int, int, int, int]  # x, y, width, height

IGNORED_CLASS = "ignore*"
UNCLASSIFIED = "Unclassified"

EXPORT_ADVICE = "Export the regions again from the program that drew them."
MAX_COORDINATE = 1e12  # far past any slide, even in nanometres, and far short of overflow
MAX_CROSSINGS = 10_000
EDGES_PER_QUERY = 32
WIDEST_GAP = 0.1  # between the ends of a line that is an outline, as a share of its length


class AnnotationError(Exception):
    """A cause and its remedy. The entry points add the file's name and raise a SlideError."""


@dataclass(frozen=True)
class AnnotationFrame:
    """Where the image lies in the coordinate systems of region files. All in full-resolution pixels."""

    width: int  # of the image: its bounds where it has them; all scenes together
    height: int
    mpp: float | None = None  # the scanner's own pixel size
    bounds_origin: tuple[int, int] = (0, 0)  # the image's corner within OpenSlide's level 0
    scenes: tuple[Rectangle, ...] = ()  # every scene, in image coordinates
    scene: Rectangle | None = None  # the one the user chose
    centre_offset_nm: tuple[float, float] | None = None  # NDPI: from the glass slide's centre to the image's
    seen_classes: set[str] = field(default_factory=set)  # filled in by reading, in lower case
    open_lines: list[Floats] = field(default_factory=list)  # filled in likewise: those skipped that may be outlines


@dataclass(frozen=True)
class SlideAnnotation:
    """A valid shape in image coordinates, and the names that choose it."""

    shape: shapely.Geometry
    classes: tuple[str, ...]


def clean_class_names(*candidates: str | None) -> tuple[str, ...]:
    """The candidates that are not blank, so that every region has a name to be chosen by."""
    return tuple(name.strip() for name in candidates if name and name.strip()) or (UNCLASSIFIED,)


def combine_annotations(
    regions: Iterable[SlideAnnotation],
    frame: AnnotationFrame,
    drawn_on: Sequence[Rectangle],
    include: Sequence[str],
    exclude: Sequence[str],
) -> shapely.Geometry:
    """The included area less the excluded. `drawn_on` is what the viewer showed, if not the whole image."""
    image = (0, 0, frame.width, frame.height)
    drawn = validate_annotations(regions, frame, drawn_on)
    if not drawn:
        raise AnnotationError(
            "it has no region with an area. Draw a closed outline; points, open lines and text do not count."
        )

    frame.seen_classes.update(*(_folded(region.classes) for region in drawn))
    wanted = _folded(include)
    unwanted = _folded(exclude) | ({IGNORED_CLASS} - wanted)
    kept = [region.shape for region in drawn if not wanted or wanted & _folded(region.classes)]
    cut = [region.shape for region in drawn if unwanted & _folded(region.classes)]
    chosen = shapely.difference(shapely.disjoint_subset_union_all(kept), shapely.union_all(cut))
    if chosen.is_empty:
        names = sorted({name for region in drawn for name in region.classes})
        raise AnnotationError(
            Problem(
                None,
                f"no area is left after choosing classes. Its classes are {join_names(map(repr, names))}.",
                (
                    "Change ",
                    TileOption("roi_include"),
                    " or ",
                    TileOption("roi_exclude"),
                    "; Ignore* is excluded unless you include it.",
                ),
                kind="no area left",
            )
        )

    # Clipping leaves lines and points where a shape only touches the edge.
    parts, shown = shapely.get_parts(chosen.intersection(_area_of([image]))), _area_of([frame.scene or image])
    polygons = list(parts[(shapely.area(parts) > 0) & _overlap(parts, shown)])
    if not polygons:
        raise AnnotationError(
            Problem(
                None,
                "the chosen regions lie outside the scene or image.",
                ("Check the `scene` column", TileOption("scene", conjunction=" or "), ", and the classes."),
            )
        )
    return polygons[0] if len(polygons) == 1 else shapely.MultiPolygon(polygons)


def validate_annotations(
    regions: Iterable[SlideAnnotation], frame: AnnotationFrame, drawn_on: Sequence[Rectangle]
) -> list[SlideAnnotation]:
    """Those that have an area, provided that they all touch what the viewer showed."""
    drawn = [region for region in regions if not region.shape.is_empty]
    _refuse_strays(drawn, _area_of(drawn_on or [(0, 0, frame.width, frame.height)]))
    return drawn


def _refuse_strays(regions: Sequence[SlideAnnotation], slide: shapely.Geometry) -> None:
    """One stray region shows that the file is for another slide, so the rest would select the wrong tissue."""
    if stray := next(compress(regions, ~_overlap([region.shape for region in regions], slide)), None):
        raise AnnotationError(
            Problem(
                None,
                f"a region of class {stray.classes[0]!r} ({_extent(stray.shape)}) misses the slide ({_extent(slide)}).",
                "Check that the file was drawn on this slide and scene, or delete that region.",
                kind="region off the slide",
            )
        )


def _overlap(shapes: Sequence[shapely.Geometry], area: shapely.Geometry) -> Mask:
    """Which shapes share more than an edge with the area."""
    shapely.prepare(area)
    return np.asarray(shapely.intersects(area, shapes) & ~shapely.touches(area, shapes))


def _area_of(boxes: Iterable[Rectangle]) -> shapely.Geometry:
    return shapely.union_all([shapely.box(x, y, x + width, y + height) for x, y, width, height in boxes])


def _extent(shape: shapely.Geometry) -> str:
    left, top, right, bottom = shape.bounds
    return f"x {left:.0f} to {right:.0f}, y {top:.0f} to {bottom:.0f}"


def _folded(names: Iterable[str]) -> set[str]:
    return {name.strip().casefold() for name in names}


def parse_numbers(values: object) -> Floats:
    """Numbers, or their text, in nested lists."""
    try:
        array = np.array(values, dtype=np.float64)
    except (OverflowError, TypeError, ValueError) as error:
        raise AnnotationError(f"a shape's coordinates are not all numbers. {EXPORT_ADVICE}") from error
    if not (np.abs(array) <= MAX_COORDINATE).all():
        raise AnnotationError(f"a coordinate is missing, not finite or absurdly large. {EXPORT_ADVICE}")
    return array


def parse_points(values: object) -> Floats:
    """Rows of x and y, without the z that GeoJSON allows."""
    array = parse_numbers(values)
    if array.size == 0:
        return np.empty((0, 2))
    if array.ndim != 2 or array.shape[1] < 2:
        raise AnnotationError(f"an outline is not a list of x, y pairs. {EXPORT_ADVICE}")
    return array[:, :2]


def make_polygon(vertices: Floats) -> shapely.Geometry:
    """All that the closed line winds around, however many times."""
    if len(vertices) < 3:
        return shapely.Polygon()
    polygon = shapely.polygons(vertices)
    if polygon.is_valid:
        return polygon
    _refuse_scribble(vertices)
    # The default method is even-odd, which would turn a loop drawn twice into a hole.
    return shapely.make_valid(polygon, method="structure", keep_collapsed=False)


def close_polyline(vertices: Floats, frame: AnnotationFrame) -> shapely.Geometry:
    """Return what a line encloses if it ends about where it began. Otherwise it has no area, and `frame` lists it."""
    if len(vertices) < 3:  # a ruler or an arrow
        return shapely.Polygon()
    length = np.linalg.norm(np.diff(vertices, axis=0), axis=1).sum()
    if np.linalg.norm(vertices[-1] - vertices[0]) <= WIDEST_GAP * length:
        return make_polygon(vertices)
    frame.open_lines.append(vertices)
    return shapely.Polygon()


def make_rectangle(left: float, top: float, right: float, bottom: float) -> shapely.Geometry:
    return make_polygon(np.array([(left, top), (right, top), (right, bottom), (left, bottom)]))


def make_ellipse(x: float, y: float, radius_x: float, radius_y: float) -> shapely.Geometry:
    angles = np.linspace(0, 2 * np.pi, 360, endpoint=False)
    return make_polygon(np.column_stack([x + radius_x * np.cos(angles), y + radius_y * np.sin(angles)]))


def make_ellipse_in_box(left: float, top: float, right: float, bottom: float) -> shapely.Geometry:
    return make_ellipse((left + right) / 2, (top + bottom) / 2, (right - left) / 2, (bottom - top) / 2)


def rotate_shape(shape: shapely.Geometry, degrees: float) -> shapely.Geometry:
    """Turned clockwise on the screen, about the centre of its bounding box."""
    if shape.is_empty or not degrees:
        return shape
    # Rounding can push parts that touched across each other.
    return shapely.make_valid(affinity.rotate(shape, degrees), method="structure", keep_collapsed=False)


def unknown_shape_error(kind: object) -> AnnotationError:
    return AnnotationError(
        Problem(
            None,
            f"shape type {kind!r:.60} is not supported.",
            "Redraw it as a polygon, or delete it.",
            kind="unsupported shape",
        )
    )


def _refuse_scribble(vertices: Floats) -> None:
    """Repair slows with every crossing: a few thousand shuffled vertices would take minutes."""
    edges = shapely.linestrings(np.stack([vertices, np.roll(vertices, -1, axis=0)], axis=1))
    tree = shapely.STRtree(edges)
    crossing_edges = 0
    for start in range(0, len(edges), EDGES_PER_QUERY):
        crossing_edges += tree.query(edges[start : start + EDGES_PER_QUERY], predicate="crosses").shape[1]
        if crossing_edges > 2 * MAX_CROSSINGS:
            raise AnnotationError(f"an outline crosses itself more than {MAX_CROSSINGS:,} times. Draw it again.")
