"""Read a TIFF with tiffslide, the last resort for one that neither the fast path nor OpenSlide supports."""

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


def load(request: OpenRequest) -> Slide:
    """Open a TIFF that `is_supported` has accepted."""
    handle = request.resources.enter_context(tiffslide.TiffSlide(request.path))
    with warnings.catch_warnings(action="ignore"):  # it warns about vendors' metadata, which we read ourselves
        full_size = handle.dimensions
        level_sizes = handle.level_dimensions

    def make_level(index: int, size: tuple[int, int]) -> WindowLevel:
        def read_window(x: int, y: int, width: int, height: int) -> Pixels:
            # tiffslide divides the location by its own downsample and rounds down.
            left, top = (int((value + 0.999) * handle.level_downsamples[index]) for value in (x, y))
            window = handle.read_region((left, top), index, (width, height), as_array=True)
            return composite_on_white(np.asarray(window, np.uint8))

        return WindowLevel(*size, level_downsample(full_size, size), read_window)

    tiff = handle.ts_tifffile
    scan_resolution = re.search(r'ScanRes="([^"]*)"', _read_ventana_xml(tiff))
    mpp = parse_mpp(scan_resolution[1]) if scan_resolution else metadata.read_tiff_mpp(tiff, tiff.series[0].keyframe)
    levels = [make_level(index, size) for index, size in enumerate(level_sizes)]
    return Slide(request.path, _format_name(tiff), *full_size, mpp, levels)


def is_supported(tiff: Any) -> bool:
    """Return whether tiffslide would read a TIFF correctly.

    It returns samples as they are stored: it converts no colours, stitches nothing and leaves gaps black.
    """
    series = tiff.series[0]
    tile_overlaps = re.findall(r'Overlap[XY]="([^"]*)"', _read_ventana_xml(tiff))
    if tiff.is_scn or tiff.is_philips or any(map(float, tile_overlaps)):
        return False
    if series.axes != "YXS" or series.dtype != np.uint8:
        return False
    return all(_is_supported_page(level.keyframe) for level in series.levels)


def _is_supported_page(page: Any) -> bool:
    is_ycbcr_jpeg = page.photometric == PHOTOMETRIC.YCBCR and page.compression == COMPRESSION.JPEG
    decodes_to_rgb = page.photometric == PHOTOMETRIC.RGB or is_ycbcr_jpeg
    return decodes_to_rgb and page.compression in TIFF.DECOMPRESSORS and all(page.databytecounts)


def _format_name(tiff: Any) -> str:
    if tiff.is_bif:
        return "ventana"
    return "hamamatsu" if tiff.is_ndpi else "tiff"


def _read_ventana_xml(tiff: Any) -> str:
    return "".join(str(page.tags.valueof("XMP", "")) for page in tiff.pages)
