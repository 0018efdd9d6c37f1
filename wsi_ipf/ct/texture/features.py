"""The 28 features of a square window, compiled so that a whole lung can be covered window by window."""

import math
from typing import Any

import cv2
import numpy as np
from numba import njit
from numpy.typing import NDArray

from wsi_ipf.core.arrays import Floats, Hounsfield, Ints

TEXTURE_WINDOW_PX = 20
BINNED_HU = -1024, 200
COOCCURRENCE_LEVELS, RUN_LEVELS = 32, 196
LOW_ATTENUATION_HU = -950
TOP_HAT_PX = 7
DIRECTIONS = ((0, 1), (1, 1), (1, 0), (1, -1))
COOCCURRENCE = ("angular second moment", "contrast", "correlation", "inverse difference moment", "entropy", "inertia")
TEXTURE_FEATURE_NAMES = (
    *("mean", "deviation", "skewness", "kurtosis"),
    *(
        f"{name} {summary}"
        for name in ("gradient", "white top-hat", "black top-hat")
        for summary in ("mean", "deviation")
    ),
    *("short-run emphasis", "long-run emphasis"),
    *(f"{name} {summary}" for name in COOCCURRENCE for summary in ("mean", "deviation")),
    *("low-attenuation share", "low-attenuation areas", "area mean", "area deviation"),
)
IGNORED_LEVEL = 255  # a level that belongs to no pair and no run

Levels = NDArray[np.uint8]
compiled = njit(cache=True, nogil=True, fastmath=True, error_model="numpy")


def compute_texture_features(plane: Hounsfield, centres: Ints) -> Floats:
    """A row of `NAMES` for each centre, given as y, x. The window starts ten pixels before it."""
    half, reach = TEXTURE_WINDOW_PX // 2, TEXTURE_WINDOW_PX // 2 + TOP_HAT_PX
    first, last = centres.min(0) - reach, centres.max(0) + reach
    for axis in range(2):
        plane = plane.take(np.arange(first[axis], last[axis]), axis, mode="clip")
    levels = quantise_hu(plane, COOCCURRENCE_LEVELS), quantise_hu(plane, RUN_LEVELS)
    return _features(apply_filter_bank(plane), *levels, np.ascontiguousarray(centres - first - half))


def apply_filter_bank(plane: Hounsfield) -> NDArray[np.float32]:
    """The slice, its gradient's magnitude, and its white and black top-hats."""
    image, disc = plane.astype(np.float32), cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (TOP_HAT_PX, TOP_HAT_PX))
    hats = [cv2.morphologyEx(image, kind, disc) for kind in (cv2.MORPH_TOPHAT, cv2.MORPH_BLACKHAT)]
    return np.stack([image, np.hypot(*np.gradient(image)), *hats])


def quantise_hu(plane: Hounsfield, levels: int) -> Levels:
    low, high = BINNED_HU
    return ((plane.astype(np.int32) - low) * levels // (high - low)).clip(0, levels - 1).astype(np.uint8)


@compiled
def _features(images: NDArray[np.float32], coarse: Levels, fine: Levels, corners: Ints) -> Floats:
    found, directed = np.empty((len(corners), 28)), np.empty((4, 6))
    # Loops over flat copies of the window are several times as fast as those over slices.
    values, levels = (
        np.empty((4, TEXTURE_WINDOW_PX**2), np.float32),
        np.empty((2, TEXTURE_WINDOW_PX, TEXTURE_WINDOW_PX), np.uint8),
    )
    for number in range(len(corners)):
        top, left, row = np.uint32(corners[number, 0]), np.uint32(corners[number, 1]), found[number]
        for y in range(TEXTURE_WINDOW_PX):
            for x in range(TEXTURE_WINDOW_PX):
                levels[0, y, x], levels[1, y, x] = coarse[top + y, left + x], fine[top + y, left + x]
                for image in range(4):
                    values[image, y * TEXTURE_WINDOW_PX + x] = images[image, top + y, left + x]
        row[0], row[1], row[2], row[3] = intensity_moments(values[0])
        for image in range(1, 4):
            row[2 + 2 * image], row[3 + 2 * image], _, _ = intensity_moments(values[image])
        row[10], row[11] = run_length_emphases(levels[1])
        cooccurrence_features(levels[0], directed)
        for feature in range(6):
            row[12 + 2 * feature], row[13 + 2 * feature], _, _ = intensity_moments(directed[:, feature])
        row[24], row[25], row[26], row[27] = _clusters(values[0])
    return found


@compiled
def intensity_moments(values: NDArray[Any]) -> tuple[float, float, float, float]:
    """Mean, deviation, skewness and excess kurtosis."""
    total = second = third = fourth = 0.0
    for number in range(len(values)):
        total += values[number]
    mean = total / values.size
    for number in range(len(values)):
        off = values[number] - mean
        second, third, fourth = second + off * off, third + off * off * off, fourth + (off * off) ** 2
    variance = second / values.size
    if variance < 1e-18:
        return mean, 0.0, 0.0, 0.0
    return mean, math.sqrt(variance), third / values.size / variance**1.5, fourth / values.size / variance**2 - 3


@compiled
def run_length_emphases(levels: Levels) -> tuple[float, float]:
    """Short- and long-run emphasis, averaged over the four directions."""
    height, width = levels.shape
    pixels, short, long = np.count_nonzero(levels != IGNORED_LEVEL), 0.0, 0.0
    lengths = np.empty((height, width), np.float32)
    for down, across in DIRECTIONS:
        # Each pixel starts as a run. One that lengthens another from n - 1 to n replaces that run's term in each sum.
        runs, inverse, squares, lengths[:] = pixels, 0.0, 0.0, 1
        for y in range(height - down):
            for x in range(max(0, -across), width - max(0, across)):
                here, ahead = (np.uint32(y), np.uint32(x)), (np.uint32(y + down), np.uint32(x + across))
                if levels[here] == levels[ahead] and levels[here] != IGNORED_LEVEL:
                    lengths[ahead] = length = lengths[here] + 1
                    inverse, squares = inverse + 1 / length**2 - 1 / (length - 1) ** 2, squares + 2 * length - 1
                    runs -= 1
        short, long = short + (1 + inverse / runs) / 4, long + (1 + squares / runs) / 4
    return short, long


@compiled
def cooccurrence_features(levels: Levels, out: Floats) -> None:
    """Fills in `COOCCURRENCE` for each direction, from the symmetric matrix of neighbouring levels."""
    height, width = levels.shape
    counts = np.zeros((COOCCURRENCE_LEVELS, COOCCURRENCE_LEVELS), np.int32)
    for direction, (down, across) in enumerate(DIRECTIONS):
        pairs, lowest, highest = 0, COOCCURRENCE_LEVELS, 0
        for y in range(height - down):
            for x in range(max(0, -across), width - max(0, across)):
                one, other = levels[np.uint32(y), np.uint32(x)], levels[np.uint32(y + down), np.uint32(x + across)]
                low, high = min(one, other), max(one, other)
                if high != IGNORED_LEVEL:
                    counts[low, high] += 1
                    pairs, lowest, highest = pairs + 1, min(lowest, low), max(highest, high)
        energy = contrast = homogeneity = entropy = mean = square = 0.0
        for low in range(lowest, highest + 1):
            for high in range(low, highest + 1):
                if counts[low, high]:
                    share, counts[low, high] = counts[low, high] / pairs, 0
                    cell = share if low == high else share / 2
                    energy, entropy = energy + share * cell, entropy - share * math.log2(cell)
                    contrast += share * (high - low) ** 2
                    homogeneity += share / (1 + (high - low) ** 2)
                    mean, square = mean + share * (low + high) / 2, square + share * (low**2 + high**2) / 2
        correlation = 1 - contrast / (2 * (square - mean**2)) if highest > lowest else 1.0
        for feature, value in enumerate((energy, contrast, correlation, homogeneity, entropy, contrast)):
            out[direction, feature] = value


@compiled
def _clusters(hu: NDArray[np.float32]) -> tuple[float, float, float, float]:
    """Of the low-attenuation pixels: their share, and the number, mean and deviation of their 4-connected areas."""
    side = TEXTURE_WINDOW_PX + 2
    waiting, stack = np.zeros(side * side, np.bool_), np.empty(hu.size, np.int64)
    for y in range(TEXTURE_WINDOW_PX):
        for x in range(TEXTURE_WINDOW_PX):
            waiting[(y + 1) * side + x + 1] = hu[y * TEXTURE_WINDOW_PX + x] < LOW_ATTENUATION_HU
    count = total = squares = 0
    for start in range(side * side):
        if not waiting[start]:
            continue
        waiting[start], stack[0], area, visited = False, start, 1, 0
        while visited < area:
            for step in (-side, -1, 1, side):
                pixel = stack[visited] + step
                if waiting[pixel]:
                    waiting[pixel], stack[area], area = False, pixel, area + 1
            visited += 1
        count, total, squares = count + 1, total + area, squares + area * area
    mean = total / max(count, 1)
    return total / hu.size, float(count), mean, math.sqrt(max(0.0, squares / max(count, 1) - mean**2))
