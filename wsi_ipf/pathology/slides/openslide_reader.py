"""NDPI, MIRAX, DICOM and the rest of OpenSlide's formats."""

import math
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import openslide

from wsi_ipf.core.arrays import Pixels
from wsi_ipf.pathology.slides.base import Slide, WindowLevel, damaged, on_white, plausible_mpp, true_downsample

MANY_FILE_FORMATS = ("dicom", "mirax")


def detect(path: Path) -> str | None:
    return openslide.OpenSlide.detect_format(path)


def open_slide(path: Path, resources: ExitStack) -> Slide:
    try:
        handle = resources.enter_context(openslide.OpenSlide(path))
    except openslide.OpenSlideError as error:
        raise damaged(path, error) from error
    properties = handle.properties
    left, top, width, height = (
        int(properties.get(f"openslide.bounds-{name}", whole))
        for name, whole in zip(("x", "y", "width", "height"), (0, 0, *handle.dimensions), strict=True)
    )

    def level(index: int) -> WindowLevel:
        reported = handle.level_downsamples[index]
        factor = true_downsample(handle.dimensions, handle.level_dimensions[index])
        first_x, first_y = math.floor(left / factor), math.floor(top / factor)

        def read(x: int, y: int, columns: int, rows: int) -> Pixels:
            # OpenSlide divides the position by its own downsample, so multiply by the same.
            position = round((first_x + x) * reported), round((first_y + y) * reported)
            try:
                return on_white(np.asarray(handle.read_region(position, index, (columns, rows))))
            except openslide.OpenSlideError as error:
                raise damaged(path, error) from error

        size = (max(1, int((left + width) / factor) - first_x), max(1, int((top + height) / factor) - first_y))
        return WindowLevel(*size, factor, read, (first_x * factor - left, first_y * factor - top))

    vendor = properties["openslide.vendor"]
    centre_x, centre_y = (properties.get(f"hamamatsu.{axis}OffsetFromSlideCentre") for axis in "XY")
    return Slide(
        path,
        vendor,
        width,
        height,
        plausible_mpp(properties.get("openslide.mpp-x"), properties.get("openslide.mpp-y")),
        [level(index) for index in range(handle.level_count)],
        identity=properties.get("openslide.quickhash-1") if vendor in MANY_FILE_FORMATS else None,
        origin=(left, top),
        centre_offset_nm=(float(centre_x), float(centre_y)) if centre_x and centre_y else None,
    )
