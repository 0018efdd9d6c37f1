"""Read TIFF slides of every dialect.

SVS, OME-TIFF, QPTIFF, ImageJ and plain files take the fast path in `tiff_levels`. Other dialects and untested layouts
fall back on OpenSlide, and then on tiffslide. `tiff`, `series` and `page` are tifffile's objects throughout.
"""

import math
import struct
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from tifffile import COMPRESSION, PHOTOMETRIC

from wsi_ipf.core.errors import Problem, SlideError
from wsi_ipf.pathology.slides import metadata, openslide_reader
from wsi_ipf.pathology.slides.base import (
    Level,
    OpenRequest,
    SharedFile,
    Slide,
    UnsupportedLayoutError,
    fluorescence_message,
    integer_downsample,
    level_downsample,
    unsupported_layout_message,
)
from wsi_ipf.pathology.slides.metadata import ChannelMetadata
from wsi_ipf.pathology.slides.scenes import ImageSeries, assemble_slide
from wsi_ipf.pathology.slides.tiff_levels import TiffLevel, require_tested_layout

FAST_PATH_VENDORS = ("aperio", "generic-tiff", None)  # as OpenSlide names them; each level is one plain grid
TIFFSLIDE_VENDORS = (*FAST_PATH_VENDORS, "ventana", "hamamatsu")
FALLBACK_PHOTOMETRICS = (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR, PHOTOMETRIC.PALETTE)  # CMYK would need its profile


def load(request: OpenRequest) -> Slide:
    """Open a TIFF slide, which may hold several scenes beside its label and macro images."""
    tiff = request.resources.enter_context(tifffile.TiffFile(request.path))
    if not tiff.pages:
        raise EOFError("the file ends before its first image")
    if ".ome." in request.path.name.lower() and _has_lost_description(tiff):
        raise EOFError("the file ends before its OME-XML does")
    channels = metadata.read_tiff_channels(tiff)
    if not _is_fast_path_dialect(request.path, tiff):
        if metadata.has_fluorescence(channels):
            raise SlideError(Problem(request.path, f"{fluorescence_message()}."))
        return _load_with_fallback(request, tiff)

    file = SharedFile(request.path, request.resources)
    if tiff.is_ome and tiff.series[0].kind == "ome":
        return assemble_slide(list(_load_ome_series(request, tiff, file)), request)
    # The label and macro images are series too, and can come first.
    largest = max(tiff.series, key=lambda series: series.keyframe.size)
    scans = {number: series for number, series in enumerate(tiff.series) if series is largest or _may_be_scan(series)}
    if len(scans) > 1 and not (tiff.is_svs or tiff.is_qpi):
        return assemble_slide(list(_load_plain_series(request, file, scans, largest)), request)
    return _load_image(request, file, largest, metadata.read_tiff_mpp(tiff, largest.keyframe), channels)


def is_tiff_patch(path: Path, max_px: int) -> bool:
    """Return whether a TIFF is one untiled image of at most `max_px` a side, without a pixel size."""
    with tifffile.TiffFile(path) as tiff:
        page = tiff.pages.first
        if page.is_tiled or page.subifds or len(tiff.pages) > 1 or tiff.is_ome or tiff.is_svs:
            return False
        return max(_page_size(page)) <= max_px and metadata.read_tiff_mpp(tiff, page) is None


def _has_lost_description(tiff: Any) -> bool:
    """Return whether truncation has cut off the first page's description.

    OME-XML is written last, and tifffile skips a tag that points beyond the end of the file.
    """
    page = tiff.pages.first
    tiff.filehandle.seek(page.offset)
    (tag_count,) = struct.unpack(tiff.tiff.tagnoformat, tiff.filehandle.read(tiff.tiff.tagnosize))
    return not page.description and len(page.tags) < tag_count


def _is_fast_path_dialect(path: Path, tiff: Any) -> bool:
    if tiff.is_scn or tiff.is_ndpi or tiff.is_bif:
        return False
    return openslide_reader.detect_vendor(path) in FAST_PATH_VENDORS


def _may_be_scan(series: Any) -> bool:
    """Return whether a series is in colour, and not marked as a reduced copy of another."""
    return "S" in series.axes and not series.keyframe.is_reduced


def _load_plain_series(
    request: OpenRequest, file: SharedFile, scans: Mapping[int, Any], largest: Any
) -> Iterator[ImageSeries]:
    """Yield the images of a file without OME-XML. The largest gets no name, so that none can mark it as a label."""
    for number, series in scans.items():
        page = series.keyframe
        name = "" if series is largest else f"{series.name} {page.tags.valueof('PageName', '')} {page.description}"
        image = _load_image(request, file, series, metadata.read_tiff_mpp(page.parent, page), channels=[])
        yield ImageSeries(number, name, image, has_mpp_from_tags=True)


def _load_ome_series(request: OpenRequest, tiff: Any, file: SharedFile) -> Iterator[ImageSeries]:
    """Yield the images of an OME-TIFF, numbered as in its OME-XML."""
    ome_images = metadata.parse_ome_xml(tiff.ome_metadata)
    states_pixel_size = any(ome_image.states_pixel_size for ome_image in ome_images)
    # tifffile leaves out images that have no pixels, so each series is the next image that matches it.
    remaining = enumerate(ome_images)
    for series in tiff.series:
        page = series.keyframe
        for number, ome_image in remaining:
            if ome_image.size != _page_size(page) or series.name not in (ome_image.name, ""):
                continue
            if page.parent is tiff:  # tifffile also takes in the images of neighbouring files
                tag_mpp = None if states_pixel_size else metadata.read_tiff_mpp(tiff, page)
                image = _load_image(request, file, series, ome_image.mpp or tag_mpp, ome_image.channels)
                yield ImageSeries(number, ome_image.name, image, has_mpp_from_tags=tag_mpp is not None)
            break
        else:
            raise UnsupportedLayoutError("OME-XML that does not describe the file's images")


def _load_image(
    request: OpenRequest, file: SharedFile, series: Any, mpp: float | None, channels: Sequence[ChannelMetadata]
) -> Slide:
    """Return one series as a slide, on the fast path if its layout is tested."""
    page = series.keyframe
    sizes = dict(zip(series.axes, series.shape, strict=True))
    if page.photometric == PHOTOMETRIC.PALETTE and "C" not in sizes:
        sizes["S"] = 3
    unusable_reason = metadata.find_unusable_reason(sizes, series.dtype, channels)
    fast_levels = _make_levels(file, series, channel_count=sizes.get("C", 1))
    levels: Sequence[Level] = fast_levels
    if not unusable_reason:
        try:
            require_tested_layout(series)
            if page.compression == COMPRESSION.JPEG_2000_LOSSY and fast_levels[0].holds_ycbcr:
                levels = fast_levels[:1]  # libvips makes each coarser level from YCbCr that it takes for RGB
        except UnsupportedLayoutError as layout:
            try:
                levels = _load_fallback_levels(request, series)
            except UnsupportedLayoutError:
                unusable_reason = unsupported_layout_message(layout)
    width, height = _page_size(page)
    return Slide(request.path, _format_name(page.parent), width, height, mpp, levels, unusable_reason=unusable_reason)


def _format_name(tiff: Any) -> str:
    if tiff.is_svs:
        return "aperio"
    return "ome-tiff" if tiff.is_ome else "tiff"


def _make_levels(file: SharedFile, series: Any, channel_count: int) -> list[TiffLevel]:
    """Return the fast path's levels of a series, finest first."""
    full_size = _page_size(series.keyframe)
    levels: list[TiffLevel] = []
    for level in sorted(series.levels, key=lambda level: -level.keyframe.size):
        finer = levels[-1] if levels else None
        downsample = _infer_downsample(full_size, level.keyframe, finer.downsample) if finer else 1.0
        levels.append(TiffLevel(file, _channel_pages(level, channel_count), downsample, finer))
    return levels


def _channel_pages(level: Any, channel_count: int) -> list[Any]:
    """Return the pages in this file that hold a level's channels."""
    page = level.keyframe
    if level.is_truncated:  # past 4 GB, ImageJ describes only the first plane, and the others follow it
        return [
            tifffile.TiffFrame(
                page.parent,
                channel,
                keyframe=page,
                dataoffsets=tuple(offset + channel * page.nbytes for offset in page.dataoffsets),
                databytecounts=page.databytecounts,
            )
            for channel in range(channel_count)
        ]
    planes = [level.pages[channel] for channel in range(min(len(level.pages), channel_count))]
    planes_in_file = [plane for plane in planes if plane is not None and plane.parent is page.parent]
    return planes_in_file or [page]


def _infer_downsample(full_size: tuple[int, int], page: Any, finer_downsample: float) -> float:
    """Return a level's downsample. Some programs pad each level to whole tiles, and its size then misleads."""
    size = _page_size(page)
    if page.is_tiled and not integer_downsample(full_size, size):
        full_width, full_height = full_size
        for downsample in (2 * finer_downsample, 4 * finer_downsample, 8 * finer_downsample):
            padded_width = math.ceil(full_width // downsample / page.tilewidth) * page.tilewidth
            padded_height = math.ceil(full_height // downsample / page.tilelength) * page.tilelength
            if (padded_width, padded_height) == size:
                return downsample
    return level_downsample(full_size, size)


def _load_fallback_levels(request: OpenRequest, series: Any) -> Sequence[Level]:
    """Return a series' levels from OpenSlide or tiffslide, which see only a first image of 8 bits in one page."""
    page = series.keyframe
    if page.offset != page.parent.pages.first.offset or series.dtype != np.uint8 or len(series.pages) > 1:
        raise UnsupportedLayoutError
    if page.photometric not in FALLBACK_PHOTOMETRICS:
        raise UnsupportedLayoutError
    return _load_with_fallback(request, page.parent).levels


def _load_with_fallback(request: OpenRequest, tiff: Any) -> Slide:
    """Open a file with OpenSlide or, if that refuses it, with tiffslide."""
    try:
        return openslide_reader.load(request)
    except UnsupportedLayoutError as openslide_error:
        from wsi_ipf.pathology.slides import tiffslide_reader

        if not tiff.is_ndpi:  # NDPI's offsets wrap round at 4 GB
            _require_untruncated(tiff)
        vendor = openslide_reader.detect_vendor(request.path)
        if vendor not in TIFFSLIDE_VENDORS or not tiffslide_reader.is_supported(tiff):
            raise openslide_error from None
        return tiffslide_reader.load(request)


def _require_untruncated(tiff: Any) -> None:
    page_ends = (np.add(page.dataoffsets, page.databytecounts).max(initial=0) for page in tiff.pages)
    if max(page_ends) > tiff.filehandle.size:
        raise EOFError("the file ends before its pixels do")


def _page_size(page: Any) -> tuple[int, int]:
    return page.imagewidth, page.imagelength
