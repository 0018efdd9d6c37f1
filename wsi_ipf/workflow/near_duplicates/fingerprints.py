"""Fingerprints: tiny grey images of a patch, a slide or a piece of tissue.

Manifests hold them as text, so old ones must stay readable.
"""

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
ANTIALIAS_PX = 0.4  # smoothing, without which a shift of half a pixel would give another image
FINGERPRINT_BLUR = 0.55  # the sigma of that smoothing and of the averaging together

PATCH_PX = 36  # the side of a patch's fingerprint
MIN_PATCH_PX = 32
PATCH_NOISE = 2.0  # grey levels; what is fainter counts as flat
PATCH_QUANTISATION_STEP = 0.8
PATCH_MAX_LEVEL = 2  # texture is kept in this many steps to either side of zero
PATCH_GRAIN = 1.0  # a lens shades bare glass, but gives it no grain of this many grey levels
MIN_GRAINY_PX = 150  # an image with fewer grainy pixels is blank

SLIDE_TISSUE_PX = 16_000  # a slide is shrunk to this much tissue, so that its pixel size does not matter
SLIDE_MAX_PX = 768
SLIDE_MARGIN_PX = 8
SLIDE_SAMPLE_PX = 512
UNSCANNED_GREY = 253
MIN_STAIN_DARKNESS = 10  # grey levels below the glass

# A slide's levels count its darkness below the glass, scaled so that the median of its tissue is MEDIAN_LEVEL.
SLIDE_NOISE = 0.3
FAINT_LEVEL = 4
CLEAR_LEVEL = 10
MEDIAN_LEVEL = 16
TOP_LEVEL = 63

PIECE_SAMPLE_PX = 1024
PIECE_REACH = 0.05  # how far a piece extends into the glass, as a share of the width of a square of all the tissue
MAX_TISSUE_PIECES = 6
MIN_PIECE_SHARE = 0.1  # of the largest piece; what is smaller may be dirt, or a mark that every slide bears
MIN_RESOLUTION_GAIN = 1.3  # of a piece's fingerprint over that of the whole slide


class FingerprintImage(NamedTuple):
    """The image that a fingerprint holds: a slide's darkness, or a patch's texture."""

    is_slide: bool
    levels: GreyImage

    @classmethod
    def read(cls, fingerprint: str) -> "FingerprintImage":
        """Decode a fingerprint's text."""
        packed = base64.b64decode(fingerprint)
        is_slide, rows, columns = HEADER.unpack_from(packed)
        levels = np.frombuffer(zlib.decompress(packed[HEADER.size :], -zlib.MAX_WBITS), np.int8)
        return cls(is_slide, levels.reshape(rows, columns).astype(np.float32))

    def fingerprint(self) -> str:
        """Encode the image as text: a header and the deflated levels, in base64."""
        compressor = zlib.compressobj(wbits=-zlib.MAX_WBITS, memLevel=6, strategy=zlib.Z_RLE)
        packed = compressor.compress(self.levels.astype(np.int8).tobytes()) + compressor.flush()
        return base64.b64encode(HEADER.pack(self.is_slide, *self.levels.shape) + packed).decode()

    def tissue(self) -> Mask:
        """Return the mask of a slide's tissue, with its air spaces filled."""
        stained = (self.levels >= FAINT_LEVEL).view(np.uint8)
        return np.asarray(cv2.morphologyEx(stained, cv2.MORPH_CLOSE, _square_kernel(2))) > 0

    def texture(self) -> GreyImage:
        """Return the local contrast, which is zero where there is no tissue.

        A slide's outline is left out, as different biopsies can have one shape.
        """
        if not self.is_slide:
            return self.levels
        inside = erode_square(self.tissue(), 3).astype(np.float32)
        weight = gaussian_blur(inside, SURROUND_PX) + 1e-6
        detail = (self.levels - gaussian_blur(self.levels * inside, SURROUND_PX) / weight) * inside
        return detail / np.sqrt(gaussian_blur(detail * detail, SURROUND_PX) / weight + SLIDE_NOISE**2)


class StainedArea(NamedTuple):
    """The area in which a grey overview is darker than its glass, judged on one pixel in each `step`."""

    step: int
    sample: np.ndarray
    glass: float  # its grey level
    mask: Mask


class TissuePiece(NamedTuple):
    """The bounding box of a separate piece of tissue, and the area of the tissue in it."""

    left: float
    top: float
    right: float
    bottom: float
    area: float

    @property
    def downsample(self) -> float:
        """The factor by which the piece is reduced for its fingerprint."""
        return fingerprint_downsample(self.area, max(self.right - self.left, self.bottom - self.top))

    def transformed(self, x: float, y: float, zoom: float) -> "TissuePiece":
        """Return the piece scaled by `zoom`, and then shifted by `x` and `y`."""
        left, top, right, bottom = (zoom * edge for edge in self[:4])
        return TissuePiece(x + left, y + top, x + right, y + bottom, zoom**2 * self.area)


def is_slide_fingerprint(fingerprint: str) -> bool:
    """Return whether a fingerprint is of a slide and not of a patch, from its header alone."""
    return HEADER.unpack_from(base64.b64decode(fingerprint[:8]))[0]


def patch_fingerprint(pixels: Pixels) -> str | None:
    """Return a patch's fingerprint, or None if it is too small or too blank to be told from others."""
    if min(pixels.shape[:2]) < MIN_PATCH_PX:
        return None
    small = _downscale(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY), PATCH_PX, PATCH_PX)
    if _is_blank(small, PATCH_GRAIN):
        return None
    detail = small - gaussian_blur(small, SURROUND_PX)
    texture = detail / np.sqrt(gaussian_blur(detail * detail, SURROUND_PX) + PATCH_NOISE**2)
    levels = np.rint(texture / PATCH_QUANTISATION_STEP).clip(-PATCH_MAX_LEVEL, PATCH_MAX_LEVEL)
    return FingerprintImage(is_slide=False, levels=levels).fingerprint()


def slide_fingerprint(overview: Pixels) -> str | None:
    """Return the fingerprint of a slide's overview, or None if it has no tissue, or nothing but an outline."""
    grey = np.asarray(cv2.cvtColor(overview, cv2.COLOR_RGB2GRAY))
    stain = find_stained_area(grey, SLIDE_SAMPLE_PX)
    if not stain.mask.any():
        return None

    left, top, width, height = (stain.step * side for side in cv2.boundingRect(stain.mask.view(np.uint8)))
    tissue_area = stain.step**2 * int(np.count_nonzero(stain.mask))
    downsample = fingerprint_downsample(tissue_area, max(width, height))
    margin = round(SLIDE_MARGIN_PX * downsample)
    crop = grey[max(0, top - margin) : top + height + margin, max(0, left - margin) : left + width + margin]
    small = _downscale(crop, math.ceil(crop.shape[1] / downsample), math.ceil(crop.shape[0] / downsample))

    median_darkness = stain.glass - float(np.median(stain.sample[stain.mask]))
    darkness = (stain.glass - small) * (MEDIAN_LEVEL / median_darkness)
    levels = np.where(darkness < FAINT_LEVEL / 2, 0, np.rint(darkness).clip(0, TOP_LEVEL))
    image = FingerprintImage(is_slide=True, levels=levels)
    return None if _is_blank(image.texture(), SLIDE_NOISE) else image.fingerprint()


def find_tissue_pieces(overview: Pixels) -> list[TissuePiece]:
    """Return the separate pieces of tissue in an overview, in its pixels."""
    stain = find_stained_area(np.asarray(cv2.cvtColor(overview, cv2.COLOR_RGB2GRAY)), PIECE_SAMPLE_PX)
    radius = math.ceil(PIECE_REACH * math.sqrt(np.count_nonzero(stain.mask)))
    joined = dilate_square(stain.mask, radius).view(np.uint8)
    count, components, boxes, _ = cv2.connectedComponentsWithStats(joined)
    areas = np.bincount(components[stain.mask], minlength=count)
    return [
        TissuePiece(left, top, left + width, top + height, area).transformed(x=0, y=0, zoom=stain.step)
        for (left, top, width, height, _), area in zip(boxes[1:].tolist(), areas[1:].tolist(), strict=True)
    ]


def select_pieces_to_fingerprint(pieces: Sequence[TissuePiece], downsample: float) -> list[TissuePiece]:
    """Return the largest pieces that a fingerprint of their own would show in more detail.

    Where pieces lie far apart, the fingerprint of the whole slide shows too little of each.

    Args:
        pieces: All the slide's pieces of tissue, in its full-resolution pixels.
        downsample: That of the overview from which the whole slide was fingerprinted.
    """
    if not pieces:
        return []
    lefts, tops, rights, bottoms, areas = zip(*pieces, strict=True)
    whole = TissuePiece(min(lefts), min(tops), max(rights), max(bottoms), sum(areas))
    whole_downsample = max(downsample, whole.downsample)
    min_area = MIN_PIECE_SHARE * max(areas)
    largest = sorted(pieces, key=lambda piece: piece.area, reverse=True)[:MAX_TISSUE_PIECES]
    return [
        piece
        for piece in largest
        if piece.area >= min_area and MIN_RESOLUTION_GAIN * piece.downsample <= whole_downsample
    ]


def find_stained_area(grey: np.ndarray, sample_px: int) -> StainedArea:
    """Find the tissue in a grey overview, on a sample whose longer side is at most `sample_px`."""
    step = math.ceil(max(grey.shape) / sample_px)
    sample = np.asarray(cv2.blur(grey, (step, step)))[::step, ::step]
    scanned = sample[sample < UNSCANNED_GREY]
    glass = float(np.percentile(scanned, 98)) if scanned.size else 0
    without_dust = cv2.medianBlur((sample < glass - MIN_STAIN_DARKNESS).view(np.uint8), 3)
    return StainedArea(step, sample, glass, np.asarray(without_dust) > 0)


def fingerprint_downsample(area: float, extent: float) -> float:
    """Return the factor by which an image is reduced for its fingerprint, given its tissue's area and longer side."""
    return max(1, math.sqrt(area / SLIDE_TISSUE_PX), extent / SLIDE_MAX_PX)


def gaussian_blur(image: GreyImage, sigma: float) -> GreyImage:
    """Blur an image with a Gaussian kernel that is cut off at 2.5 sigma."""
    side = 2 * math.ceil(2.5 * sigma) + 1
    return np.asarray(cv2.GaussianBlur(image, (side, side), sigma))


def dilate_square(mask: Mask, radius: int) -> Mask:
    """Grow a mask by `radius` pixels, with a square kernel."""
    return np.asarray(cv2.dilate(mask.view(np.uint8), _square_kernel(radius))) > 0


def erode_square(mask: Mask, radius: int, from_border: bool = False) -> Mask:
    """Shrink a mask by `radius` pixels, with a square kernel. With `from_border`, the image's edge erodes it too."""
    outside = 0 if from_border else 1
    return np.asarray(cv2.erode(mask.view(np.uint8), _square_kernel(radius), borderValue=(outside,))) > 0


def _square_kernel(radius: int) -> NDArray[np.uint8]:
    side = 2 * radius + 1
    return np.ones((side, side), np.uint8)


def _is_blank(image: GreyImage, faintest: float) -> bool:
    """Return whether too few pixels have grain that is stronger than `faintest`."""
    grain = np.abs(image - gaussian_blur(image, 1.0))[2:-2, 2:-2]
    return int(np.count_nonzero(grain > faintest)) < MIN_GRAINY_PX


def _downscale(grey: np.ndarray, width: int, height: int) -> GreyImage:
    """Shrink an image by way of a whole multiple of the size, from which averaging is several times faster."""
    multiple = 2 * max(1, min(grey.shape[1] // (2 * width), grey.shape[0] // (2 * height)))
    resized = cv2.resize(grey, (multiple * width, multiple * height))
    doubled = cv2.resize(resized, (2 * width, 2 * height), interpolation=cv2.INTER_AREA).astype(np.float32)
    smoothed = gaussian_blur(doubled, 2 * ANTIALIAS_PX)
    return np.asarray(cv2.resize(smoothed, (width, height), interpolation=cv2.INTER_AREA))
