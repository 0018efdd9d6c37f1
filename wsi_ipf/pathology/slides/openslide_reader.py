"""Read NDPI, MIRAX and the rest of OpenSlide's formats."""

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
    fluorescence_message,
    level_downsample,
    parse_mpp,
)

MULTI_FILE_VENDORS = ("dicom", "mirax")
MIN_LIBRARY_VERSION = (4, 0, 1)  # older ones give wrong colours and swapped pixel sizes for some DICOM


class LevelCorrection(NamedTuple):
    """The true downsample and the colour conversion for a level that OpenSlide gets wrong."""

    downsample: float | None = None
    recolour: Callable[[Pixels], Pixels] = np.asarray


def load(request: OpenRequest, corrections: Mapping[tuple[int, int], LevelCorrection] | None = None) -> Slide:
    """Open a slide with OpenSlide, cropped to its bounds. `corrections` are keyed by a level's (width, height)."""
    handle = _open_handle(request)
    properties = handle.properties
    left, top, width, height = bounds = _read_bounds(handle)
    corrections = corrections or {}
    levels = [
        _make_level(request.path, handle, index, bounds, corrections.get(size, LevelCorrection()))
        for index, size in enumerate(handle.level_dimensions)
    ]
    vendor = properties["openslide.vendor"]
    centre_x, centre_y = (properties.get(f"hamamatsu.{axis}OffsetFromSlideCentre") for axis in "XY")
    is_fluorescent = "FLUORESC" in properties.get("mirax.GENERAL.SLIDE_TYPE", "").upper()
    return Slide(
        request.path,
        vendor,
        width,
        height,
        mpp=parse_mpp(properties.get("openslide.mpp-x"), properties.get("openslide.mpp-y")),
        levels=levels,
        unusable_reason=fluorescence_message() if is_fluorescent else None,
        identity=properties.get("openslide.quickhash-1") if vendor in MULTI_FILE_VENDORS else None,
        origin=(left, top),
        centre_offset_nm=(float(centre_x), float(centre_y)) if centre_x and centre_y else None,
    )


def detect_vendor(path: Path) -> str | None:
    """Return OpenSlide's name for a file's format, or None if it does not recognise the file."""
    return openslide.OpenSlide.detect_format(path)


def _open_handle(request: OpenRequest) -> openslide.OpenSlide:
    version = openslide.__library_version__
    release = version.partition("+")[0].split(".")[:3]
    if tuple(map(int, release)) < MIN_LIBRARY_VERSION:
        oldest = ".".join(map(str, MIN_LIBRARY_VERSION))
        cause = f"needs OpenSlide {oldest} or later, and {version} is loaded. Run: pip install --upgrade openslide-bin"
        raise SlideError(Problem(request.path, cause, kind="old OpenSlide"))
    try:
        return request.resources.enter_context(openslide.OpenSlide(request.path))
    except openslide.OpenSlideError as error:
        raise UnsupportedLayoutError(f"OpenSlide says: {error}") from error


def _read_bounds(handle: openslide.OpenSlide) -> tuple[int, int, int, int]:
    """Return the (x, y, width, height) of the scanned area, which is all of level 0 in most formats."""
    width, height = handle.dimensions
    return (
        int(handle.properties.get("openslide.bounds-x", 0)),
        int(handle.properties.get("openslide.bounds-y", 0)),
        int(handle.properties.get("openslide.bounds-width", width)),
        int(handle.properties.get("openslide.bounds-height", height)),
    )


def _make_level(
    path: Path, handle: openslide.OpenSlide, index: int, bounds: tuple[int, int, int, int], correction: LevelCorrection
) -> WindowLevel:
    """Return the part of one of OpenSlide's levels that lies within the bounds."""
    left, top, width, height = bounds
    openslide_downsample = handle.level_downsamples[index]
    downsample = correction.downsample or level_downsample(handle.dimensions, handle.level_dimensions[index])
    first_column = math.floor(left / downsample)
    first_row = math.floor(top / downsample)

    def read_window(x: int, y: int, columns: int, rows: int) -> Pixels:
        # OpenSlide divides the location by its own downsample, so multiply by the same.
        location = round((first_column + x) * openslide_downsample), round((first_row + y) * openslide_downsample)
        try:
            rgba = np.asarray(handle.read_region(location, index, (columns, rows)))
        except openslide.OpenSlideError as error:
            raise damaged_file_error(path, error) from error
        return composite_on_white(correction.recolour(rgba))

    return WindowLevel(
        width=max(1, int((left + width) / downsample) - first_column),
        height=max(1, int((top + height) / downsample) - first_row),
        downsample=downsample,
        read_window=read_window,
        corner=(first_column * downsample - left, first_row * downsample - top),
    )
