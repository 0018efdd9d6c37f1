"""What every format is read into, and how the chosen classes become one shape."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import compress

import numpy as np
import shapely

from wsi_ipf.core.arrays import Floats, Mask
from wsi_ipf.core.listing import in_a_list

Rectangle = tuple[int, int, int, int]  # x, y, width, height

IGNORED_CLASS = "ignore*"
NO_CLASS = "Unclassified"


class RegionError(Exception):
    """A cause and its remedy. The entry points add the file's name and raise a SlideError."""


@dataclass(frozen=True)
class Frame:
    """Where the image lies in the coordinate systems of region files. All in full-resolution pixels."""

    width: int  # of the image: its bounds where it has them; all scenes together
    height: int
    mpp: float | None = None  # the scanner's own pixel size
    bounds_origin: tuple[int, int] = (0, 0)  # the image's corner within OpenSlide's level 0
    scenes: tuple[Rectangle, ...] = ()  # every scene, in image coordinates
    scene: Rectangle | None = None  # the one the user chose
    centre_offset_nm: tuple[float, float] | None = None  # NDPI: from the glass slide's centre to the image's
    classes_met: set[str] = field(default_factory=set)  # filled in by reading, in lower case
    open_lines: list[Floats] = field(default_factory=list)  # filled in likewise: those skipped that may be outlines


@dataclass(frozen=True)
class Region:
    """A valid shape in image coordinates, and the names that choose it."""

    shape: shapely.Geometry
    classes: tuple[str, ...]


def class_names(*candidates: str | None) -> tuple[str, ...]:
    """The candidates that are not blank, so that every region has a name to be chosen by."""
    return tuple(name.strip() for name in candidates if name and name.strip()) or (NO_CLASS,)


def combine(
    regions: Iterable[Region],
    frame: Frame,
    drawn_on: Sequence[Rectangle],
    include: Sequence[str],
    exclude: Sequence[str],
) -> shapely.Geometry:
    """The included area less the excluded. `drawn_on` is what the viewer showed, if not the whole image."""
    image = (0, 0, frame.width, frame.height)
    drawn = on_slide(regions, frame, drawn_on)
    if not drawn:
        raise RegionError(
            "it has no region with an area. Draw a closed outline; points, open lines and text do not count."
        )

    frame.classes_met.update(*(_folded(region.classes) for region in drawn))
    wanted = _folded(include)
    unwanted = _folded(exclude) | ({IGNORED_CLASS} - wanted)
    kept = [region.shape for region in drawn if not wanted or wanted & _folded(region.classes)]
    cut = [region.shape for region in drawn if unwanted & _folded(region.classes)]
    chosen = shapely.difference(shapely.disjoint_subset_union_all(kept), shapely.union_all(cut))
    if chosen.is_empty:
        names = sorted({name for region in drawn for name in region.classes})
        raise RegionError(
            f"no area is left after choosing classes. Its classes are {in_a_list(map(repr, names))}. "
            "Change --roi-include or --roi-exclude; Ignore* is excluded unless you include it."
        )

    # Clipping leaves lines and points where a shape only touches the edge.
    parts, shown = shapely.get_parts(chosen.intersection(_area_of([image]))), _area_of([frame.scene or image])
    polygons = list(parts[(shapely.area(parts) > 0) & _overlap(parts, shown)])
    if not polygons:
        raise RegionError(
            "the chosen regions lie outside the scene or image. Check the `scene` column or --scene, and the classes."
        )
    return polygons[0] if len(polygons) == 1 else shapely.MultiPolygon(polygons)


def on_slide(regions: Iterable[Region], frame: Frame, drawn_on: Sequence[Rectangle]) -> list[Region]:
    """Those that have an area, provided that they all touch what the viewer showed."""
    drawn = [region for region in regions if not region.shape.is_empty]
    _refuse_strays(drawn, _area_of(drawn_on or [(0, 0, frame.width, frame.height)]))
    return drawn


def _refuse_strays(regions: Sequence[Region], slide: shapely.Geometry) -> None:
    """One stray region shows that the file is for another slide, so the rest would select the wrong tissue."""
    if stray := next(compress(regions, ~_overlap([region.shape for region in regions], slide)), None):
        raise RegionError(
            f"a region of class {stray.classes[0]!r} ({_extent(stray.shape)}) misses the slide "
            f"({_extent(slide)}). Check that the file was drawn on this slide and scene, or delete that region."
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
