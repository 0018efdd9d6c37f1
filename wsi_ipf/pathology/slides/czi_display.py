"""A CZI's samples as 8-bit RGB: as ZEN displays them, or as the camera stored them."""

from collections.abc import Iterable
from functools import partial
from xml.etree.ElementTree import Element

import cv2
import numpy as np

from wsi_ipf.core.arrays import Floats
from wsi_ipf.pathology.slides.colour import Samples, ToPixels, full_scale, scaled


def as_stored(metadata: Element) -> ToPixels:
    bits = _declared_bits(metadata) or 16
    return partial(scaled, white=2 ** (bits if bits > 8 else 16) - 1)


def as_displayed(metadata: Element, deep_tiles: Iterable[Samples] | None) -> ToPixels:
    """`deep_tiles` are a few tiles of a 16-bit file, which show how many of the bits are in use."""
    display = metadata.find("Metadata/DisplaySetting/Channels/Channel")
    if display is None:
        display = Element("Channel")
        gamma = float(metadata.findtext(".//GammaDefault") or 1)  # the camera's own
    else:
        gamma = float(display.findtext("Gamma") or 1)
    low, high = float(display.findtext("Low") or 0), float(display.findtext("High") or 1)
    if not (0 < gamma < np.inf and -np.inf < low < high < np.inf):
        raise ValueError(f"its display setting has gamma {gamma}, black at {low} and white at {high}")

    largest = 255 if deep_tiles is None else 65535
    in_use = largest if deep_tiles is None else full_scale(deep_tiles, _declared_bits(metadata))
    # Black and white are shares of the sample type's range, unless that puts white far past all that the camera gives.
    unit = largest if high * largest <= 2 * in_use else in_use
    ramp = np.clip((np.arange(largest + 1) / unit - low) / (high - low), 0, 1)
    is_spline = display.findtext("Mode", "").lower() == "spline"
    curve = _spline(ramp, display.findtext("Points", "")) if is_spline else ramp**gamma
    table = np.rint(255 * curve).astype(np.uint8)

    if deep_tiles is not None:
        return table.take
    if np.array_equal(table, np.arange(256)):
        return np.asarray
    return lambda samples: np.asarray(cv2.LUT(samples, table))


def _declared_bits(metadata: Element) -> int | None:
    return int(metadata.findtext(".//Information/Image/ComponentBitCount") or 0) or None


def _spline(ramp: Floats, points: str) -> Floats:
    """A curve drawn in ZEN, through points written as "x,y x,y"."""
    from scipy.interpolate import CubicSpline  # slow to import, and rarely needed

    drawn = {float(x): float(y) for x, y in (point.split(",") for point in points.split())}
    x, y = zip(*sorted(({0.0: 0.0, 1.0: 1.0} | drawn).items()), strict=True)
    return np.clip(CubicSpline(x, y, bc_type="natural")(ramp), 0, 1)
