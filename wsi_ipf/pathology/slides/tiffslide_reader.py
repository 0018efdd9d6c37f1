"""The last resort, for a TIFF that neither the fast path nor OpenSlide takes."""

import re
import warnings
from typing import Any

import numpy as np
import tiffslide
from tifffile import COMPRESSION, PHOTOMETRIC, TIFF

from wsi_ipf.core.arrays import Pixels
from wsi_ipf.pathology.slides import metadata
from wsi_ipf.pathology.slides.base import (
    OpenRequest,
    Slide,
    WindowLevel,
    composite_on_white,
    level_downsample,
    parse_mpp,
)


def is_supported(tiff: Any) -> bool:
    """tiffslide returns samples as they are stored: it converts no colours, stitches nothing and leaves gaps black."""
    series = tiff.series[0]
    overlaps = re.findall(r'Overlap[XY]="([^"]*)"', _ventana_xml(tiff))
    if tiff.is_scn or tiff.is_philips or any(map(float, overlaps)) or series.axes != "YXS" or series.dtype != np.uint8:
        return False
    return all(
        (
            page.photometric == PHOTOMETRIC.RGB
            or (page.photometric, page.compression) == (PHOTOMETRIC.YCBCR, COMPRESSION.JPEG)
        )
        and page.compression in TIFF.DECOMPRESSORS
        and all(page.databytecounts)
        for page in (level.keyframe for level in series.levels)
    )


def load(request: OpenRequest) -> Slide:
    handle = request.resources.enter_context(tiffslide.TiffSlide(request.path))
    with warnings.catch_warnings(action="ignore"):  # about vendors' metadata, which is not taken from it
        full, sizes = handle.dimensions, handle.level_dimensions

    def level(index: int) -> WindowLevel:
        def read(x: int, y: int, width: int, height: int) -> Pixels:
            # tiffslide divides the position by its own downsample and rounds down.
            left, top = (int((value + 0.999) * handle.level_downsamples[index]) for value in (x, y))
            window = handle.read_region((left, top), index, (width, height), as_array=True)
            return composite_on_white(np.asarray(window, np.uint8))

        return WindowLevel(*sizes[index], level_downsample(full, sizes[index]), read)

    tiff = handle.ts_tifffile
    if scan := re.search(r'ScanRes="([^"]*)"', _ventana_xml(tiff)):
        mpp = parse_mpp(scan[1], None)
    else:
        mpp = metadata.read_tiff_mpp(tiff, tiff.series[0].keyframe)
    kind = "ventana" if tiff.is_bif else "hamamatsu" if tiff.is_ndpi else "tiff"
    return Slide(request.path, kind, *full, mpp, [level(index) for index in range(len(sizes))])


def _ventana_xml(tiff: Any) -> str:
    return "".join(str(page.tags.valueof("XMP", "")) for page in tiff.pages)
