"""From a file's samples to 8-bit RGB, where its tags do not settle how."""

import io
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL.JpegImagePlugin import JpegImageFile

from wsi_ipf.core.arrays import Pixels
from wsi_ipf.pathology.slides.base import UnsupportedLayoutError

RawPixels = NDArray[Any]  # rows, columns and colours, of 8 or 16 bits
PixelConverter = Callable[[RawPixels], Pixels]
Item = TypeVar("Item")

SAMPLED_TILES = 5
CAMERA_BITS = (8, 10, 12, 14, 16)
OVERSHOOT = 1.1  # of lossy compression, past the brightest value that a camera gives
LEAST_PADDING = 64_000  # unscanned areas are filled with 65,535, whatever the camera gives
NEUTRAL_CHROMA = 128
LEAST_CONTRAST = 3.0


def sample_evenly(items: Sequence[Item]) -> Sequence[Item]:
    """A few, from first to last."""
    return [items[n] for n in np.unique(np.linspace(0, len(items) - 1, SAMPLED_TILES).astype(int))] if items else []


def estimate_white_level(tiles: Iterable[RawPixels], declared_bits: int | None = None) -> int:
    """The value of white in 16-bit samples. Files often declare 16 bits, or none, for a 12-bit camera.

    Glass is nearly white, so the brightest samples of a brightfield image lie in the top two bits that are in use.
    """
    brightest = max(map(_brightest_scanned, tiles), default=0) / OVERSHOOT
    if not brightest:
        return 2 ** (declared_bits or 16) - 1
    if declared_bits and 2**declared_bits / 4 < brightest < 2**declared_bits:
        return 2**declared_bits - 1
    return next(2**bits - 1 for bits in CAMERA_BITS if brightest < 2**bits)


def _brightest_scanned(tile: RawPixels) -> float:
    sample = tile[::4, ::4, :3]
    padding = (sample.min(2) >= LEAST_PADDING).astype(np.uint8)
    scanned = sample.max(2)[cv2.dilate(padding, np.ones((5, 5), np.uint8)) == 0]  # compression blurs its edge
    return float(np.quantile(scanned, 0.999)) if scanned.size else 0


def scale_to_uint8(samples: RawPixels, white: int) -> Pixels:
    if samples.dtype == np.uint8:
        return samples
    return np.asarray(cv2.convertScaleAbs(samples, alpha=255 / white), np.uint8)


def is_ycbcr_data(tiles: Iterable[Pixels]) -> bool:
    """For layouts that some programs fill with RGB and others with YCbCr, under the same tags.

    Stain darkens red, green and blue together, whereas chroma stays level or rises as luma falls.
    """
    pixels = np.concatenate([np.empty((0, 3)), *(tile[::2, ::2, :3].reshape(-1, 3) for tile in tiles)])
    if not len(pixels):
        return False
    first, others = pixels[:, 0], pixels[:, 1:].mean(1)
    if first.std() < LEAST_CONTRAST:  # bare glass
        return bool(abs(others.mean() - NEUTRAL_CHROMA) < abs(others.mean() - first.mean()))
    slope = np.cov(first, others)[0, 1] / first.var()
    if 0.2 < slope < 0.35:
        raise UnsupportedLayoutError("tiles that could hold either RGB or YCbCr")
    return bool(slope <= 0.2)


def ycbcr_to_rgb(pixels: Pixels) -> Pixels:
    """Keeps an alpha channel."""
    rgb = cv2.cvtColor(np.ascontiguousarray(pixels[..., [0, 2, 1]]), cv2.COLOR_YCrCb2RGB)
    return np.dstack([rgb, pixels[..., 3:]])


def is_ycbcr_jpeg(stream: bytes) -> bool | None:
    """What a JPEG stream says of itself, or None if it leaves that to the file around it."""
    header = JpegImageFile(io.BytesIO(stream))
    if "jfif" in header.info or len({(across, down) for _, across, down, _ in header.layer}) > 1:
        return True
    if "adobe_transform" in header.info:
        return bool(header.info["adobe_transform"])
    return False if bytes(component[0] for component in header.layer) == b"RGB" else None
