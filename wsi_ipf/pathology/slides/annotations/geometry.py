"""Build valid shapes from annotation coordinates, and combine the selected classes into one ROI."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
import shapely
from shapely import affinity

from wsi_ipf.core.arrays import Floats, Mask
from wsi_ipf.core.errors import Problem, TileOption
from wsi_ipf.core.names import join_names

Rectangle = tuple[int, int, int, int]  # x, y, width, height

IGNORED_CLASS = "ignore*"  # QuPath's class for what must be left out, case-folded
UNCLASSIFIED = "Unclassified"

EXPORT_ADVICE = "Export the regions again from the program that drew them."
MAX_COORDINATE = 1e12  # far past any slide, even in nanometres, and far short of overflow
MAX_CROSSINGS = 10_000
EDGES_PER_QUERY = 32
MAX_GAP_FRACTION = 0.1  # between the ends of a line that is an outline, as a fraction of its length


class AnnotationError(Exception):
    """A fault in an annotation file, and its remedy. The readers add the file's name and raise a SlideError."""


@dataclass(frozen=True)
class AnnotationFrame:
    """Where a slide's image lies in the coordinate systems of annotation files. Lengths are in level-0 pixels.

    Attributes:
        width: The image's width: within its bounds where it has them, and of all scenes together.
        height: The image's height, likewise.
        mpp: The scanner's own pixel size.
        bounds_origin: The image's corner within OpenSlide's level 0.
        scenes: Every scene, in image coordinates.
        scene: The scene that the user chose, if any.
        centre_offset_nm: For NDPI, the offset from the centre of the glass slide to that of the image.
        seen_classes: Filled in by reading an ROI: the classes that the file holds, in lower case.
        open_lines: Filled in by reading: the lines that were skipped, though they may be meant as outlines.
    """

    width: int
    height: int
    mpp: float | None = None
    bounds_origin: tuple[int, int] = (0, 0)
    scenes: tuple[Rectangle, ...] = ()
    scene: Rectangle | None = None
    centre_offset_nm: tuple[float, float] | None = None
    seen_classes: set[str] = field(default_factory=set)
    open_lines: list[Floats] = field(default_factory=list)

    @property
    def whole_image(self) -> Rectangle:
        """The rectangle of the whole image."""
        return 0, 0, self.width, self.height


@dataclass(frozen=True)
class SlideAnnotation:
    """A valid shape in image coordinates, and the class names by which it can be selected."""

    shape: shapely.Geometry
    classes: tuple[str, ...]


def clean_class_names(*candidates: str | None) -> tuple[str, ...]:
    """Return the names that are not blank, or `UNCLASSIFIED`, so that every annotation can be selected by a name."""
    names = tuple(name.strip() for name in candidates if name and name.strip())
    return names or (UNCLASSIFIED,)


def validate_annotations(
    annotations: Iterable[SlideAnnotation], frame: AnnotationFrame, viewed: Sequence[Rectangle]
) -> list[SlideAnnotation]:
    """Return the annotations that have an area, provided that they all lie on the slide.

    Args:
        annotations: What a parser read.
        frame: The slide's size.
        viewed: The parts of the image that the file's viewer showed, or nothing for the whole image.

    Raises:
        AnnotationError: If any misses those parts. The file is then for another slide, and the others would select
            the wrong tissue.
    """
    annotations = [annotation for annotation in annotations if not annotation.shape.is_empty]
    slide_area = _union_of_rectangles(viewed or [frame.whole_image])
    is_on_slide = _overlaps([annotation.shape for annotation in annotations], slide_area)
    if not is_on_slide.all():
        stray = annotations[is_on_slide.argmin()]
        cause = (
            f"a region of class {stray.classes[0]!r} ({_describe_extent(stray.shape)}) "
            f"misses the slide ({_describe_extent(slide_area)})."
        )
        remedy = "Check that the file was drawn on this slide and scene, or delete that region."
        raise AnnotationError(Problem(None, cause, remedy, kind="region off the slide"))
    return annotations


def combine_annotations(
    annotations: Sequence[SlideAnnotation], frame: AnnotationFrame, include: Sequence[str], exclude: Sequence[str]
) -> shapely.Geometry:
    """Return the area of the included classes less that of the excluded ones, and note all classes on `frame`."""
    if not annotations:
        raise AnnotationError(
            "it has no region with an area. Draw a closed outline; points, open lines and text do not count."
        )
    included = _casefold(include)
    excluded = _casefold(exclude) | ({IGNORED_CLASS} - included)
    shapes = []
    holes = []
    for annotation in annotations:
        classes = _casefold(annotation.classes)
        frame.seen_classes.update(classes)
        if not included or included & classes:
            shapes.append(annotation.shape)
        if excluded & classes:
            holes.append(annotation.shape)
    roi = shapely.difference(shapely.disjoint_subset_union_all(shapes), shapely.union_all(holes))
    if roi.is_empty:
        raise _no_area_left_error(annotations)
    return _clip_to_image(roi, frame)


def _no_area_left_error(annotations: Sequence[SlideAnnotation]) -> AnnotationError:
    names = sorted({name for annotation in annotations for name in annotation.classes})
    cause = f"no area is left after choosing classes. Its classes are {join_names(map(repr, names))}."
    options = (TileOption("roi_include"), " or ", TileOption("roi_exclude"))
    remedy = ("Change ", *options, "; Ignore* is excluded unless you include it.")
    return AnnotationError(Problem(None, cause, remedy, kind="no area left"))


def _clip_to_image(roi: shapely.Geometry, frame: AnnotationFrame) -> shapely.Geometry:
    """Clip a shape to the image, and keep those of its polygons that reach into the selected scene."""
    parts = shapely.get_parts(roi.intersection(_union_of_rectangles([frame.whole_image])))
    scene_area = _union_of_rectangles([frame.scene or frame.whole_image])
    has_area = shapely.area(parts) > 0  # clipping leaves lines and points where a shape only touches the edge
    polygons = list(parts[has_area & _overlaps(parts, scene_area)])
    if not polygons:
        remedy = ("Check the `scene` column", TileOption("scene", conjunction=" or "), ", and the classes.")
        raise AnnotationError(Problem(None, "the chosen regions lie outside the scene or image.", remedy))
    return polygons[0] if len(polygons) == 1 else shapely.MultiPolygon(polygons)


def _overlaps(shapes: Sequence[shapely.Geometry], area: shapely.Geometry) -> Mask:
    """Return which shapes share more than an edge with an area."""
    shapely.prepare(area)
    return np.asarray(shapely.intersects(area, shapes) & ~shapely.touches(area, shapes))


def _union_of_rectangles(rectangles: Iterable[Rectangle]) -> shapely.Geometry:
    return shapely.union_all([shapely.box(x, y, x + width, y + height) for x, y, width, height in rectangles])


def _describe_extent(shape: shapely.Geometry) -> str:
    left, top, right, bottom = shape.bounds
    return f"x {left:.0f} to {right:.0f}, y {top:.0f} to {bottom:.0f}"


def _casefold(names: Iterable[str]) -> set[str]:
    return {name.strip().casefold() for name in names}


# Checked numbers, and the valid shapes that the parsers make from them.


def parse_numbers(values: object) -> Floats:
    """Convert numbers or their text, alone or in nested lists, to an array of finite floats."""
    try:
        array = np.array(values, dtype=np.float64)
    except (OverflowError, TypeError, ValueError) as error:
        raise AnnotationError(f"a shape's coordinates are not all numbers. {EXPORT_ADVICE}") from error
    if not (np.abs(array) <= MAX_COORDINATE).all():
        raise AnnotationError(f"a coordinate is missing, not finite or absurdly large. {EXPORT_ADVICE}")
    return array


def parse_points(values: object) -> Floats:
    """Convert a list of points to an N x 2 array of x and y, dropping the z that GeoJSON allows."""
    array = parse_numbers(values)
    if array.size == 0:
        return np.empty((0, 2))
    if array.ndim != 2 or array.shape[1] < 2:
        raise AnnotationError(f"an outline is not a list of x, y pairs. {EXPORT_ADVICE}")
    return array[:, :2]


def make_polygon(vertices: Floats) -> shapely.Geometry:
    """Return a valid shape of all that a closed line winds around, however many times."""
    if len(vertices) < 3:
        return shapely.Polygon()
    polygon = shapely.polygons(vertices)
    if polygon.is_valid:
        return polygon
    _require_few_crossings(vertices)
    # The default method is even-odd, which would turn a loop drawn twice into a hole.
    return shapely.make_valid(polygon, method="structure", keep_collapsed=False)


def close_polyline(vertices: Floats, frame: AnnotationFrame) -> shapely.Geometry:
    """Return what a line encloses if it ends about where it began. Otherwise it has no area, and `frame` lists it."""
    if len(vertices) < 3:  # a ruler or an arrow
        return shapely.Polygon()
    length = np.linalg.norm(np.diff(vertices, axis=0), axis=1).sum()
    gap = np.linalg.norm(vertices[-1] - vertices[0])
    if gap <= MAX_GAP_FRACTION * length:
        return make_polygon(vertices)
    frame.open_lines.append(vertices)
    return shapely.Polygon()


def make_rectangle(left: float, top: float, right: float, bottom: float) -> shapely.Geometry:
    """Return the rectangle between two opposite corners."""
    return make_polygon(np.array([(left, top), (right, top), (right, bottom), (left, bottom)]))


def make_ellipse(x: float, y: float, radius_x: float, radius_y: float) -> shapely.Geometry:
    """Return an ellipse about (x, y), as a polygon with a vertex for each degree."""
    angles = np.linspace(0, 2 * np.pi, 360, endpoint=False)
    return make_polygon(np.column_stack([x + radius_x * np.cos(angles), y + radius_y * np.sin(angles)]))


def make_ellipse_in_box(left: float, top: float, right: float, bottom: float) -> shapely.Geometry:
    """Return the ellipse that fills the rectangle between two opposite corners."""
    return make_ellipse((left + right) / 2, (top + bottom) / 2, (right - left) / 2, (bottom - top) / 2)


def rotate_shape(shape: shapely.Geometry, degrees: float) -> shapely.Geometry:
    """Rotate a shape clockwise on the screen, about the centre of its bounding box."""
    if shape.is_empty or not degrees:
        return shape
    # Rounding can push parts that touched across each other.
    return shapely.make_valid(affinity.rotate(shape, degrees), method="structure", keep_collapsed=False)


def unknown_shape_error(kind: object) -> AnnotationError:
    """Return the error for a type of shape that the parser does not know."""
    cause = f"shape type {kind!r:.60} is not supported."
    return AnnotationError(Problem(None, cause, "Redraw it as a polygon, or delete it.", kind="unsupported shape"))


def _require_few_crossings(vertices: Floats) -> None:
    """Refuse a scribble. Repair slows with every crossing: a few thousand shuffled vertices would take minutes."""
    edges = shapely.linestrings(np.stack([vertices, np.roll(vertices, -1, axis=0)], axis=1))
    tree = shapely.STRtree(edges)
    crossing_edges = 0
    for start in range(0, len(edges), EDGES_PER_QUERY):
        crossing_edges += tree.query(edges[start : start + EDGES_PER_QUERY], predicate="crosses").shape[1]
        if crossing_edges > 2 * MAX_CROSSINGS:  # each crossing is counted from both of its edges
            raise AnnotationError(f"an outline crosses itself more than {MAX_CROSSINGS:,} times. Draw it again.")
