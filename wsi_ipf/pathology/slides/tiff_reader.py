"""TIFF files of every dialect: SVS, OME-TIFF, QPTIFF, ImageJ and plain ones here, the rest through libraries."""

import math
import struct
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from tifffile import COMPRESSION, PHOTOMETRIC

from wsi_ipf.core.errors import Problem, SlideError
from wsi_ipf.pathology.slides import metadata, openslide_reader, scenes
from wsi_ipf.pathology.slides.base import (
    Level,
    OpenRequest,
    SharedFile,
    Slide,
    UnsupportedLayoutError,
    integer_downsample,
    level_downsample,
    not_brightfield_message,
    unsupported_layout_message,
)
from wsi_ipf.pathology.slides.metadata import ChannelMetadata, find_unusable_reason
from wsi_ipf.pathology.slides.scenes import ImageSeries
from wsi_ipf.pathology.slides.tiff_levels import TiffLevel, require_tested_layout

UNSTITCHED_VENDORS = ("aperio", "generic-tiff", None)  # as OpenSlide names them; each level is one plain grid
TIFFSLIDE_VENDORS = (*UNSTITCHED_VENDORS, "ventana", "hamamatsu")
COLOURS_FOR_LIBRARIES = (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR, PHOTOMETRIC.PALETTE)  # CMYK would need its profile


def load(request: OpenRequest) -> Slide:
    tiff = request.resources.enter_context(tifffile.TiffFile(request.path))
    if not tiff.pages:
        raise EOFError("the file ends before its first image")
    if ".ome." in request.path.name.lower() and _lost_its_description(tiff):
        raise EOFError("the file ends before its OME-XML does")
    channels = metadata.read_tiff_channels(tiff)
    if (
        tiff.is_scn
        or tiff.is_ndpi
        or tiff.is_bif
        or openslide_reader.detect_vendor(request.path) not in UNSTITCHED_VENDORS
    ):
        if any(channel.is_fluorescent for channel in channels):
            raise SlideError(Problem(request.path, f"{not_brightfield_message('a fluorescence channel')}."))
        return _through_libraries(request, tiff)
    file = SharedFile(request.path, request.resources)
    if tiff.is_ome and tiff.series[0].kind == "ome":
        return scenes.assemble_slide(list(_ome_members(request, tiff, file)), request)
    # The label and the overview are series too, and can come first.
    largest = max(tiff.series, key=lambda series: series.keyframe.size)
    pages = {number: series for number, series in enumerate(tiff.series) if series is largest or _may_be_scan(series)}
    if len(pages) > 1 and not (tiff.is_svs or tiff.is_qpi):
        return scenes.assemble_slide(list(_plain_members(request, file, pages, largest)), request)
    return _image(request, file, largest, metadata.read_tiff_mpp(tiff, largest.keyframe), channels)


def is_tiff_patch(path: Path, max_px: int) -> bool:
    """Return whether a TIFF is one untiled image of at most `max_px` a side, without a pixel size."""
    with tifffile.TiffFile(path) as tiff:
        page = tiff.pages.first
        if page.is_tiled or page.subifds or len(tiff.pages) > 1 or tiff.is_ome or tiff.is_svs:
            return False
        return max(_size(page)) <= max_px and metadata.read_tiff_mpp(tiff, page) is None


def _may_be_scan(series: Any) -> bool:
    return "S" in series.axes and not series.keyframe.is_reduced


def _plain_members(
    request: OpenRequest, file: SharedFile, pages: Mapping[int, Any], largest: Any
) -> Iterator[ImageSeries]:
    for number, series in pages.items():
        page = series.keyframe
        name = "" if series is largest else f"{series.name} {page.tags.valueof('PageName', '')} {page.description}"
        image = _image(request, file, series, metadata.read_tiff_mpp(page.parent, page), [])
        yield ImageSeries(number, name, image, has_mpp_from_tags=True)


def _lost_its_description(tiff: Any) -> bool:
    """OME-XML is written last, and tifffile passes over a tag that points beyond the end of the file."""
    page = tiff.pages.first
    tiff.filehandle.seek(page.offset)
    (listed,) = struct.unpack(tiff.tiff.tagnoformat, tiff.filehandle.read(tiff.tiff.tagnosize))
    return not page.description and len(page.tags) < listed


def _ome_members(request: OpenRequest, tiff: Any, file: SharedFile) -> Iterator[ImageSeries]:
    images = metadata.parse_ome_xml(tiff.ome_metadata)
    unscaled = not any(image.states_pixel_size for image in images)
    described = enumerate(images)
    for series in tiff.series:
        # tifffile leaves out images that have no pixels, and takes in those of neighbouring files.
        for number, image in described:
            if image.size == _size(series.keyframe) and series.name in (image.name, ""):
                if series.keyframe.parent is tiff:
                    tagged = metadata.read_tiff_mpp(tiff, series.keyframe) if unscaled else None
                    slide = _image(request, file, series, image.mpp or tagged, image.channels)
                    yield ImageSeries(number, image.name, slide, has_mpp_from_tags=tagged is not None)
                break
        else:
            raise UnsupportedLayoutError("OME-XML that does not describe the file's images")


def _image(
    request: OpenRequest, file: SharedFile, series: Any, mpp: float | None, channels: Sequence[ChannelMetadata]
) -> Slide:
    page, sizes = series.keyframe, dict(zip(series.axes, series.shape, strict=True))
    tiff, dtype = page.parent, series.dtype
    if page.photometric == PHOTOMETRIC.PALETTE and "C" not in sizes:
        sizes["S"] = 3
    unusable_reason = find_unusable_reason(sizes, dtype, channels)
    own = _own_levels(file, series, sizes.get("C", 1))
    levels: Sequence[Level] = own
    if not unusable_reason:
        try:
            require_tested_layout(series)
            if page.compression == COMPRESSION.JPEG_2000_LOSSY and own[0].holds_ycbcr:
                levels = own[:1]  # libvips makes each coarser level from YCbCr that it takes for RGB
        except UnsupportedLayoutError as layout:
            try:
                levels = _library_levels(request, series)
            except UnsupportedLayoutError:
                unusable_reason = unsupported_layout_message(layout)
    kind = "aperio" if tiff.is_svs else "ome-tiff" if tiff.is_ome else "tiff"
    return Slide(request.path, kind, *_size(page), mpp, levels, unusable_reason=unusable_reason)


def _own_levels(file: SharedFile, series: Any, channels: int) -> list[TiffLevel]:
    levels: list[TiffLevel] = []
    for level in sorted(series.levels, key=lambda level: -level.keyframe.size):
        finer, page = levels[-1] if levels else None, level.keyframe
        downsample = _downsample(_size(series.keyframe), page, finer.downsample) if finer else 1.0
        levels.append(TiffLevel(file, _planes(level, channels), downsample, finer))
    return levels


def _planes(level: Any, channels: int) -> list[Any]:
    page = level.keyframe
    if level.is_truncated:  # past 4 GB, ImageJ describes only the first plane, and the others follow it
        starts = (tuple(start + number * page.nbytes for start in page.dataoffsets) for number in range(channels))
        return [
            tifffile.TiffFrame(page.parent, number, keyframe=page, dataoffsets=at, databytecounts=page.databytecounts)
            for number, at in enumerate(starts)
        ]
    planes = [level.pages[number] for number in range(min(len(level.pages), channels))]
    return [plane for plane in planes if plane is not None and plane.parent is page.parent] or [page]


def _downsample(full: tuple[int, int], page: Any, finer: float) -> float:
    """Some programs pad each level to whole tiles, and its size then misleads."""
    if page.is_tiled and not integer_downsample(full, _size(page)):
        tile = page.tilewidth, page.tilelength
        for factor in (2 * finer, 4 * finer, 8 * finer):
            filled = tuple(math.ceil(side // factor / step) * step for side, step in zip(full, tile, strict=True))
            if filled == _size(page):
                return factor
    return level_downsample(full, _size(page))


def _library_levels(request: OpenRequest, series: Any) -> Sequence[Level]:
    """The libraries see only a file's first image, and only in 8 bits and one page."""
    page = series.keyframe
    if page.offset != page.parent.pages.first.offset or series.dtype != np.uint8 or len(series.pages) > 1:
        raise UnsupportedLayoutError
    if page.photometric not in COLOURS_FOR_LIBRARIES:
        raise UnsupportedLayoutError
    return _through_libraries(request, page.parent).levels


def _through_libraries(request: OpenRequest, tiff: Any) -> Slide:
    try:
        return openslide_reader.load(request)
    except UnsupportedLayoutError as refusal:
        from wsi_ipf.pathology.slides import tiffslide_reader

        if not tiff.is_ndpi:  # whose offsets wrap round at 4 GB
            _require_whole(tiff)
        if openslide_reader.detect_vendor(request.path) not in TIFFSLIDE_VENDORS or not tiffslide_reader.is_supported(
            tiff
        ):
            raise refusal from None
        return tiffslide_reader.load(request)


def _require_whole(tiff: Any) -> None:
    ends = (np.add(page.dataoffsets, page.databytecounts).max(initial=0) for page in tiff.pages)
    if max(ends) > tiff.filehandle.size:
        raise EOFError("the file ends before its pixels do")


def _size(page: Any) -> tuple[int, int]:
    return page.imagewidth, page.imagelength
