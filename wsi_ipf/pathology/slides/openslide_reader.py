"""NDPI, MIRAX and the rest of OpenSlide's formats."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import openslide

from wsi_ipf.core.arrays import Pixels
from wsi_ipf.core.errors import Problem, SlideError
from wsi_ipf.pathology.slides.base import (
    OpenRequest,
    Slide,
    UnsupportedLayoutError,
    WindowLevel,
    composite_on_white,
    damaged_file_error,
    level_downsample,
    not_brightfield_message,
    parse_mpp,
)

MANY_FILE_FORMATS = ("dicom", "mirax")
OLDEST_LIBRARY = (4, 0, 1)  # older ones give wrong colours and swapped pixel sizes for some DICOM


class LevelCorrection(NamedTuple):
    """What is known of a level that OpenSlide gets wrong."""

    downsample: float | None = None
    recolour: Callable[[Pixels], Pixels] = np.asarray


def detect_vendor(path: Path) -> str | None:
    return openslide.OpenSlide.detect_format(path)


def load(request: OpenRequest, corrections: Mapping[tuple[int, int], LevelCorrection] | None = None) -> Slide:
    """`corrections` are by a level's width and height."""
    path, handle = request.path, _open(request)
    properties = handle.properties
    left, top, width, height = (
        int(properties.get(f"openslide.bounds-{name}", whole))
        for name, whole in zip(("x", "y", "width", "height"), (0, 0, *handle.dimensions), strict=True)
    )

    def level(index: int) -> WindowLevel:
        reported, whole = handle.level_downsamples[index], handle.level_dimensions[index]
        correction = (corrections or {}).get(whole, LevelCorrection())
        factor = correction.downsample or level_downsample(handle.dimensions, whole)
        first_x, first_y = math.floor(left / factor), math.floor(top / factor)

        def read(x: int, y: int, columns: int, rows: int) -> Pixels:
            # OpenSlide divides the position by its own downsample, so multiply by the same.
            position = round((first_x + x) * reported), round((first_y + y) * reported)
            try:
                return composite_on_white(
                    correction.recolour(np.asarray(handle.read_region(position, index, (columns, rows))))
                )
            except openslide.OpenSlideError as error:
                raise damaged_file_error(path, error) from error

        size = (max(1, int((left + width) / factor) - first_x), max(1, int((top + height) / factor) - first_y))
        return WindowLevel(*size, factor, read, (first_x * factor - left, first_y * factor - top))

    kind = properties["openslide.vendor"]
    centre_x, centre_y = (properties.get(f"hamamatsu.{axis}OffsetFromSlideCentre") for axis in "XY")
    fluorescent = "FLUORESC" in properties.get("mirax.GENERAL.SLIDE_TYPE", "").upper()
    return Slide(
        path,
        kind,
        width,
        height,
        parse_mpp(properties.get("openslide.mpp-x"), properties.get("openslide.mpp-y")),
        [level(index) for index in range(handle.level_count)],
        unusable_reason=not_brightfield_message("a fluorescence channel") if fluorescent else None,
        identity=properties.get("openslide.quickhash-1") if kind in MANY_FILE_FORMATS else None,
        origin=(left, top),
        centre_offset_nm=(float(centre_x), float(centre_y)) if centre_x and centre_y else None,
    )


def _open(request: OpenRequest) -> openslide.OpenSlide:
    version = openslide.__library_version__
    if tuple(int(part) for part in version.partition("+")[0].split(".")[:3]) < OLDEST_LIBRARY:
        oldest = ".".join(map(str, OLDEST_LIBRARY))
        raise SlideError(
            Problem(
                request.path,
                f"needs OpenSlide {oldest} or later, and {version} is loaded. Run: pip install --upgrade openslide-bin",
                kind="old OpenSlide",
            )
        )
    try:
        return request.resources.enter_context(openslide.OpenSlide(request.path))
    except openslide.OpenSlideError as error:
        raise UnsupportedLayoutError(f"OpenSlide says: {error}") from error
