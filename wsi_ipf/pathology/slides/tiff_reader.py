"""SVS, OME-TIFF and plain TIFF. tifffile finds the pyramid; tiles are decoded straight from the file."""

import re
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import simplejpeg
import tifffile
from defusedxml import ElementTree

from wsi_ipf.core.arrays import Pixels
from wsi_ipf.pathology.slides import openslide_reader
from wsi_ipf.pathology.slides.base import (
    WHITE,
    GridLevel,
    Level,
    SharedFile,
    Slide,
    Tile,
    not_brightfield,
    on_white,
    padded,
    plausible_mpp,
    true_downsample,
)

# An Adobe marker that tells the JPEG decoder "these are RGB already"; Aperio says so only in the TIFF tags.
RGB_MARKER = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00\x00"
MICRONS_PER_OME_UNIT = {"µm": 1.0, "μm": 1.0, "um": 1.0, "nm": 1e-3, "mm": 1e3, "cm": 1e4, "m": 1e6}
MICRONS_PER_TIFF_UNIT = {2: 25_400.0, 3: 1e4, 4: 1e3, 5: 1.0}
FINEST_PRINT_MPP = 10.0  # 2,400 dpi: anything coarser in the resolution tags was written for a printer


class PageLevel(GridLevel):
    """A TIFF page of interleaved tiles or strips."""

    def __init__(self, file: SharedFile, page: Any, downsample: float) -> None:
        super().__init__(page.imagewidth, page.imagelength, downsample, (page.chunks[1], page.chunks[0]))
        self.file, self.page, self.decode_chunk = file, page, page.decode
        if (np.array(page.dataoffsets) + np.array(page.databytecounts)).max() > file.size:
            raise EOFError("the file ends before its pixels do")
        self.jpeg_start = None
        if page.compression == tifffile.COMPRESSION.JPEG and page.is_tiled and page.samplesperpixel == 3:
            marker = RGB_MARKER if page.photometric == tifffile.PHOTOMETRIC.RGB else b""
            self.jpeg_start = b"\xff\xd8" + marker + (page.jpegtables or b"")[2:-2]

    def decode(self, tile: Tile, shrink: int) -> Pixels:
        data = self.file.read(self.page.dataoffsets[tile.number], self.page.databytecounts[tile.number])
        if not data:
            return np.full((self.tile_height, self.tile_width, 3), WHITE, np.uint8)
        if self.jpeg_start:
            scale = min(shrink, 8)
            return simplejpeg.decode_jpeg(
                self.jpeg_start + data[2:], min_width=self.tile_width // scale, min_height=self.tile_height // scale
            )
        pixels = self.decode_chunk(data, tile.number, jpegtables=self.page.jpegtables)[0]
        return padded(on_white(pixels[0]), self.tile_width, self.tile_height)


class PlanarLevel(GridLevel):
    """Each colour in tiles or strips of its own, in one page or in three."""

    def __init__(self, file: SharedFile, level: Any, downsample: float) -> None:
        self.file, self.page = file, level.keyframe
        tile = self.page.tilewidth or self.page.imagewidth, self.page.tilelength or self.page.rowsperstrip
        super().__init__(self.page.imagewidth, self.page.imagelength, downsample, tile)
        pages = list(level.pages[:3])
        if any(page is None or page.parent is not self.page.parent for page in pages):
            raise ValueError("its channels lie in other files")
        self.chunks = [chunk for page in pages for chunk in zip(page.dataoffsets, page.databytecounts, strict=True)]

    def decode(self, tile: Tile, shrink: int) -> Pixels:
        planes = []
        for offset, size in self.chunks[tile.number :: self.columns * self.rows]:
            if not size:
                return np.full((self.tile_height, self.tile_width, 3), WHITE, np.uint8)
            planes.append(
                self.page.decode(self.file.read(offset, size), tile.number, jpegtables=self.page.jpegtables)[0][0]
            )
        return padded(on_white(np.concatenate(planes, 2)), self.tile_width, self.tile_height)


def open_slide(path: Path, resources: ExitStack) -> Slide:
    tiff = resources.enter_context(tifffile.TiffFile(path))
    # The label and the overview are series too, and can come first.
    number, series = max(enumerate(tiff.series), key=lambda found: found[1].keyframe.size)
    first = series.keyframe
    if first.compression == tifffile.COMPRESSION.APERIO_JP2000_YCBC:
        return openslide_reader.open_slide(path, resources)  # tifffile leaves these in YCbCr
    file = SharedFile(path, resources)
    full = (first.imagewidth, first.imagelength)
    ome = ElementTree.fromstring(tiff.ome_metadata).findall(".//{*}Pixels")[number] if series.kind == "ome" else None

    def level(index: int) -> Level:
        page = series.levels[index].keyframe
        downsample = true_downsample(full, (page.imagewidth, page.imagelength))
        if series.axes == "YXS":
            return PageLevel(file, page, downsample)
        return PlanarLevel(file, series.levels[index], downsample)

    return Slide(
        path,
        "aperio" if tiff.is_svs else "ome-tiff" if tiff.is_ome else "tiff",
        *full,
        _ome_mpp(ome) if ome is not None else _aperio_mpp(first) if tiff.is_svs else _tag_mpp(first),
        [level(index) for index in range(len(series.levels))],
        unusable=_why_unusable(series, ome),
    )


def _why_unusable(series: Any, ome: Any) -> str | None:
    if ome is not None and any(
        channel.get("Fluor") or channel.get("EmissionWavelength") for channel in ome.iterfind("{*}Channel")
    ):
        return not_brightfield("channels with dyes or emission wavelengths")
    colour = series.keyframe.photometric in (tifffile.PHOTOMETRIC.RGB, tifffile.PHOTOMETRIC.YCBCR)
    rgb = (colour and series.axes in ("YXS", "SYX")) or (series.axes == "CYX" and series.shape[0] == 3)
    if not rgb or series.dtype != np.uint8:
        return not_brightfield(f"{series.dtype} pixels of shape {series.shape} in place of 8-bit RGB")
    return None


def _aperio_mpp(page: Any) -> float | None:
    found = re.search(r"\|\s*MPP\s*=\s*(\d+[.,]?\d*(?:[eE][-+]?\d+)?)", page.description)
    return plausible_mpp(found[1].replace(",", ".") if found else None, None)


def _ome_mpp(pixels: Any) -> float | None:
    return plausible_mpp(
        *(
            float(pixels.get(f"PhysicalSize{axis}", 0))
            * MICRONS_PER_OME_UNIT.get(pixels.get(f"PhysicalSize{axis}Unit", "µm"), 0)
            for axis in "XY"
        )
    )


def _tag_mpp(page: Any) -> float | None:
    microns = MICRONS_PER_TIFF_UNIT.get(page.resolutionunit, 0)
    mpp = plausible_mpp(*(microns / per_unit if per_unit else None for per_unit in page.resolution))
    return mpp if mpp and mpp < FINEST_PRINT_MPP else None
