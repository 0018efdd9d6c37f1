"""Fingerprints: tiny grey images of a patch, a slide or a piece of tissue. Manifests hold them as text."""

import base64
import math
import struct
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from wsi_ipf.core.arrays import Mask, Pixels

GreyImage = NDArray[np.float32]

HEADER = struct.Struct("<?HH")  # whether it is of a slide, rows, columns
SURROUND_PX = 3.0  # texture is what differs from the mean of this surround
ALIAS_PX = 0.4  # smoothing, without which a shift of half a pixel would give another picture
FINGERPRINT_BLUR = 0.55  # that and the averaging together

PATCH_PX, SMALLEST_PATCH_PX = 36, 32
PATCH_NOISE = 2.0  # grey levels; what is fainter counts as flat
PATCH_STEP, PATCH_STEPS = 0.8, 2  # texture is kept in this many steps to either side of zero
PATCH_GRAIN, LEAST_GRAINY_PX = 1.0, 150  # a lens shades bare glass, but gives it no grain of this many grey levels

SLIDE_TISSUE_PX = 16_000  # a slide is shrunk to this much tissue, so that its pixel size does not matter
SLIDE_MAX_PX, SLIDE_MARGIN_PX, SAMPLE_PX = 768, 8, 512
UNSCANNED, LEAST_STAIN = 253, 10  # grey levels
# A slide's levels count its darkness below the glass.
SLIDE_NOISE, FAINT_LEVEL, CLEAR_LEVEL, MEDIAN_LEVEL, TOP_LEVEL = 0.3, 4, 10, 16, 63

PIECE_SAMPLE_PX = 1024
REACH = 0.05  # how far a piece extends into the glass, as a share of the width of a square of all the tissue
MAX_TISSUE_PIECES = 6
LEAST_SHARE = 0.1  # of the largest piece; what is smaller may be dirt, or a mark that every slide bears
LEAST_GAIN = 1.3  # in resolution, over the fingerprint of the whole


class FingerprintImage(NamedTuple):
    """What a fingerprint holds: a slide's darkness, or a patch's texture."""

    is_slide: bool
    levels: GreyImage

    @classmethod
    def read(cls, fingerprint: str) -> "FingerprintImage":
        packed = base64.b64decode(fingerprint)
        is_slide, rows, columns = HEADER.unpack_from(packed)
        levels = np.frombuffer(zlib.decompress(packed[HEADER.size :], -zlib.MAX_WBITS), np.int8)
        return cls(is_slide, levels.reshape(rows, columns).astype(np.float32))

    def fingerprint(self) -> str:
        packer = zlib.compressobj(wbits=-zlib.MAX_WBITS, memLevel=6, strategy=zlib.Z_RLE)
        packed = packer.compress(self.levels.astype(np.int8).tobytes()) + packer.flush()
        return base64.b64encode(HEADER.pack(self.is_slide, *self.levels.shape) + packed).decode()

    def tissue(self) -> Mask:
        """Of a slide, with its air spaces."""
        stained = (self.levels >= FAINT_LEVEL).view(np.uint8)
        return np.asarray(cv2.morphologyEx(stained, cv2.MORPH_CLOSE, np.ones((5, 5), np.uint8))) > 0

    def texture(self) -> GreyImage:
        """Zero where there is none. A slide's outline is left out, as different biopsies can have one shape."""
        if not self.is_slide:
            return self.levels
        inside = cv2.erode(self.tissue().view(np.uint8), np.ones((7, 7), np.uint8)).astype(np.float32)
        weight = gaussian_blur(inside, SURROUND_PX) + 1e-6
        detail = (self.levels - gaussian_blur(self.levels * inside, SURROUND_PX) / weight) * inside
        return detail / np.sqrt(gaussian_blur(detail * detail, SURROUND_PX) / weight + SLIDE_NOISE**2)


class StainedArea(NamedTuple):
    """Where a grey overview is darker than its glass, judged on a sample of one pixel in each `step`."""

    step: int
    sample: np.ndarray
    glass: float
    mask: Mask


def is_slide_fingerprint(fingerprint: str) -> bool:
    """Without unpacking it."""
    return HEADER.unpack_from(base64.b64decode(fingerprint[:8]))[0]


def patch_fingerprint(pixels: Pixels) -> str | None:
    """None for a patch that is too small or too blank to be told from others."""
    if min(pixels.shape[:2]) < SMALLEST_PATCH_PX:
        return None
    small = _shrunk(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY), PATCH_PX, PATCH_PX)
    if _is_plain(small, PATCH_GRAIN):
        return None
    detail = small - gaussian_blur(small, SURROUND_PX)
    texture = detail / np.sqrt(gaussian_blur(detail * detail, SURROUND_PX) + PATCH_NOISE**2)
    levels = np.rint(texture / PATCH_STEP).clip(-PATCH_STEPS, PATCH_STEPS)
    return FingerprintImage(False, levels).fingerprint()


def slide_fingerprint(overview: Pixels) -> str | None:
    """None for a slide without tissue, or with nothing but an outline."""
    grey = np.asarray(cv2.cvtColor(overview, cv2.COLOR_RGB2GRAY))
    stain = find_stained_area(grey, SAMPLE_PX)
    if not stain.mask.any():
        return None
    left, top, width, height = (stain.step * side for side in cv2.boundingRect(stain.mask.view(np.uint8)))
    shrink = fingerprint_downsample(stain.step**2 * int(np.count_nonzero(stain.mask)), max(width, height))
    margin = round(SLIDE_MARGIN_PX * shrink)
    framed = grey[max(0, top - margin) : top + height + margin, max(0, left - margin) : left + width + margin]
    small = _shrunk(framed, math.ceil(framed.shape[1] / shrink), math.ceil(framed.shape[0] / shrink))
    levels = (stain.glass - small) * (MEDIAN_LEVEL / (stain.glass - float(np.median(stain.sample[stain.mask]))))
    sketch = FingerprintImage(True, np.where(levels < FAINT_LEVEL / 2, 0, np.rint(levels).clip(0, TOP_LEVEL)))
    return None if _is_plain(sketch.texture(), SLIDE_NOISE) else sketch.fingerprint()


def find_stained_area(grey: np.ndarray, sample_px: int) -> StainedArea:
    step = math.ceil(max(grey.shape) / sample_px)
    sample = np.asarray(cv2.blur(grey, (step, step)))[::step, ::step]
    scanned = sample[sample < UNSCANNED]
    glass = float(np.percentile(scanned, 98)) if scanned.size else 0
    without_dust = cv2.medianBlur((sample < glass - LEAST_STAIN).view(np.uint8), 3)
    return StainedArea(step, sample, glass, np.asarray(without_dust) > 0)


def fingerprint_downsample(area: float, extent: float) -> float:
    """How many times a picture is reduced for its fingerprint, given its tissue's area and longer side."""
    return max(1, math.sqrt(area / SLIDE_TISSUE_PX), extent / SLIDE_MAX_PX)


def gaussian_blur(picture: GreyImage, sigma: float) -> GreyImage:
    side = 2 * math.ceil(2.5 * sigma) + 1
    return np.asarray(cv2.GaussianBlur(picture, (side, side), sigma))


def _is_plain(picture: GreyImage, faintest: float) -> bool:
    grain = np.abs(picture - gaussian_blur(picture, 1.0))[2:-2, 2:-2]
    return int(np.count_nonzero(grain > faintest)) < LEAST_GRAINY_PX


def _shrunk(grey: np.ndarray, width: int, height: int) -> GreyImage:
    """By way of a whole multiple of the size, from which averaging is several times faster."""
    multiple = 2 * max(1, min(grey.shape[1] // (2 * width), grey.shape[0] // (2 * height)))
    near = cv2.resize(grey, (multiple * width, multiple * height))
    doubled = cv2.resize(near, (2 * width, 2 * height), interpolation=cv2.INTER_AREA).astype(np.float32)
    return np.asarray(cv2.resize(gaussian_blur(doubled, 2 * ALIAS_PX), (width, height), interpolation=cv2.INTER_AREA))


class TissuePiece(NamedTuple):
    """A rectangle, and the area of the tissue in it."""

    left: float
    top: float
    right: float
    bottom: float
    area: float

    @property
    def shrink(self) -> float:
        return fingerprint_downsample(self.area, max(self.right - self.left, self.bottom - self.top))

    def transformed(self, x: float, y: float, zoom: float) -> "TissuePiece":
        left, top, right, bottom = (zoom * edge for edge in self[:4])
        return TissuePiece(x + left, y + top, x + right, y + bottom, zoom**2 * self.area)


def find_tissue_pieces(overview: Pixels) -> list[TissuePiece]:
    stain = find_stained_area(np.asarray(cv2.cvtColor(overview, cv2.COLOR_RGB2GRAY)), PIECE_SAMPLE_PX)
    side = 2 * math.ceil(REACH * math.sqrt(np.count_nonzero(stain.mask))) + 1
    joined = cv2.dilate(stain.mask.view(np.uint8), np.ones((side, side), np.uint8))
    count, numbers, boxes, _ = cv2.connectedComponentsWithStats(joined)
    areas = np.bincount(numbers[stain.mask], minlength=count)
    return [
        TissuePiece(left, top, left + width, top + height, area).transformed(0, 0, stain.step)
        for (left, top, width, height, _), area in zip(boxes[1:].tolist(), areas[1:].tolist(), strict=True)
    ]


def select_pieces_to_fingerprint(pieces: Sequence[TissuePiece], downsample: float) -> list[TissuePiece]:
    """Pieces are in the slide's own pixels, and the whole was fingerprinted from an overview at `downsample`."""
    if not pieces:
        return []
    lefts, tops, rights, bottoms, areas = zip(*pieces, strict=True)
    of_whole = max(downsample, TissuePiece(min(lefts), min(tops), max(rights), max(bottoms), sum(areas)).shrink)
    largest = sorted(pieces, key=lambda piece: piece.area, reverse=True)[:MAX_TISSUE_PIECES]
    return [one for one in largest if one.area >= LEAST_SHARE * max(areas) and LEAST_GAIN * one.shrink <= of_whole]
