"""Convert a file's samples to 8-bit RGB where its tags do not settle how, and measure the colour of pixels."""

import io
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import Any, TypeVar

import cv2
import numpy as np
from numpy.typing import NDArray

from wsi_ipf.core.arrays import Pixels
from wsi_ipf.pathology.slides.base import UnsupportedLayoutError

RawPixels = NDArray[Any]  # rows x columns x channels, of 8 or 16 bits
PixelConverter = Callable[[RawPixels], Pixels]
Item = TypeVar("Item")

SAMPLED_TILES = 5

# Bit depth.
CAMERA_BITS = (8, 10, 12, 14, 16)
OVERSHOOT = 1.1  # how far lossy compression may pass the brightest value that a camera gives
MIN_PADDING_VALUE = 64_000  # unscanned areas are filled with 65,535, whatever the camera gives

# RGB or YCbCr.
NEUTRAL_CHROMA = 128
MAX_GLASS_STD = 3.0


def sample_evenly(items: Sequence[Item]) -> Sequence[Item]:
    """Return up to `SAMPLED_TILES` items, evenly spaced from the first to the last."""
    if not items:
        return []
    indices = np.linspace(0, len(items) - 1, SAMPLED_TILES).astype(int)
    return [items[index] for index in np.unique(indices)]


def estimate_white_level(tiles: Iterable[RawPixels], declared_bits: int | None = None) -> int:
    """Return the value of white in 16-bit samples. Files often declare 16 bits, or none, for a 12-bit camera.

    Glass is nearly white, so the brightest samples of a brightfield image lie in the top two bits that are in use.
    """
    brightest = max(map(_brightest_scanned_value, tiles), default=0) / OVERSHOOT
    if not brightest:
        return 2 ** (declared_bits or 16) - 1
    if declared_bits and 2**declared_bits / 4 < brightest < 2**declared_bits:
        return 2**declared_bits - 1
    return next(2**bits - 1 for bits in CAMERA_BITS if brightest < 2**bits)


def _brightest_scanned_value(tile: RawPixels) -> float:
    """Return about the brightest value in a tile outside its padding, or 0 if it is all padding."""
    sample = tile[::4, ::4, :3]
    padding = (sample.min(2) >= MIN_PADDING_VALUE).astype(np.uint8)
    padding_and_edge = cv2.dilate(padding, np.ones((5, 5), np.uint8))  # compression blurs the edge
    scanned = sample.max(2)[padding_and_edge == 0]
    return float(np.quantile(scanned, 0.999)) if scanned.size else 0


def scale_to_uint8(samples: RawPixels, white: int) -> Pixels:
    """Scale 16-bit samples so that `white` becomes 255. Samples of 8 bits are returned as they are."""
    if samples.dtype == np.uint8:
        return samples
    return np.asarray(cv2.convertScaleAbs(samples, alpha=255 / white), np.uint8)


def is_ycbcr_data(tiles: Iterable[Pixels]) -> bool:
    """Return whether tiles hold YCbCr, in a layout that other programs fill with RGB under the same tags.

    Stain darkens red, green and blue together, whereas chroma stays level or rises as luma falls.

    Raises:
        UnsupportedLayoutError: If the pixels could be either.
    """
    samples = (tile[::2, ::2, :3].reshape(-1, 3) for tile in tiles)
    pixels = np.concatenate([np.empty((0, 3)), *samples])
    if not len(pixels):
        return False
    first_channel = pixels[:, 0]
    other_channels = pixels[:, 1:].mean(1)
    if first_channel.std() < MAX_GLASS_STD:
        others_mean = other_channels.mean()
        return bool(abs(others_mean - NEUTRAL_CHROMA) < abs(others_mean - first_channel.mean()))
    regression_slope = np.cov(first_channel, other_channels)[0, 1] / first_channel.var()
    if 0.2 < regression_slope < 0.35:
        raise UnsupportedLayoutError("tiles that could hold either RGB or YCbCr")
    return bool(regression_slope <= 0.2)


def is_ycbcr_jpeg(stream: bytes) -> bool | None:
    """Return whether a JPEG stream declares YCbCr or RGB, or None if it leaves that to the file around it."""
    from PIL.JpegImagePlugin import JpegImageFile  # not every command that imports this module needs it

    header = JpegImageFile(io.BytesIO(stream))
    sampling_factors = {(horizontal, vertical) for _, horizontal, vertical, _ in header.layer}
    if "jfif" in header.info or len(sampling_factors) > 1:
        return True
    if "adobe_transform" in header.info:
        return bool(header.info["adobe_transform"])
    component_ids = bytes(component[0] for component in header.layer)
    return False if component_ids == b"RGB" else None


def ycbcr_to_rgb(pixels: Pixels) -> Pixels:
    """Convert YCbCr to RGB, keeping any alpha channel."""
    ycrcb = np.ascontiguousarray(pixels[..., [0, 2, 1]])
    rgb = cv2.cvtColor(ycrcb, cv2.COLOR_YCrCb2RGB)
    return np.dstack([rgb, pixels[..., 3:]])


def darkest_channel(image: np.ndarray) -> np.ndarray:
    """Return each pixel's minimum over the channels, several times faster than `image.min(2)`."""
    return reduce(np.minimum, cv2.split(image))


def brightest_channel(image: np.ndarray) -> np.ndarray:
    """Return each pixel's maximum over the channels."""
    return reduce(np.maximum, cv2.split(image))


def chroma(image: np.ndarray) -> np.ndarray:
    """Return each pixel's brightest channel minus its darkest, which is 0 for grey."""
    channels = cv2.split(image)
    return reduce(np.maximum, channels) - reduce(np.minimum, channels)
