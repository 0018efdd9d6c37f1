"""The 28 texture features of a square window, compiled with numba so that every window of a lung can be measured.

They are histogram moments, gradient and top-hat statistics, run-length emphases, grey-level co-occurrence (GLCM)
features, and measures of the low-attenuation areas.
"""

import math
from typing import Any

import cv2
import numpy as np
from numba import njit
from numpy.typing import NDArray

from wsi_ipf.core.arrays import Floats, Hounsfield, Ints

TEXTURE_WINDOW_PX = 20
QUANTISED_HU = (-1024, 200)  # the range that is divided into grey levels
COOCCURRENCE_LEVELS = 32
RUN_LENGTH_LEVELS = 196
IGNORED_LEVEL = 255  # a grey level that belongs to no pair and no run
LOW_ATTENUATION_HU = -950
TOP_HAT_PX = 7
DIRECTIONS = ((0, 1), (1, 1), (1, 0), (1, -1))  # (dy, dx) to the next pixel

# Saved models index the features by position and list them by name, so neither may change. "Inertia" is another name
# for contrast, and has the same value. A "deviation" is a standard deviation.
COOCCURRENCE_FEATURE_NAMES = (
    "angular second moment",
    "contrast",
    "correlation",
    "inverse difference moment",
    "entropy",
    "inertia",
)
FILTER_NAMES = ("gradient", "white top-hat", "black top-hat")
TEXTURE_FEATURE_NAMES = (
    *("mean", "deviation", "skewness", "kurtosis"),
    *(f"{name} {statistic}" for name in FILTER_NAMES for statistic in ("mean", "deviation")),
    *("short-run emphasis", "long-run emphasis"),
    *(f"{name} {statistic}" for name in COOCCURRENCE_FEATURE_NAMES for statistic in ("mean", "deviation")),
    *("low-attenuation share", "low-attenuation areas", "area mean", "area deviation"),
)
NUM_TEXTURE_FEATURES = len(TEXTURE_FEATURE_NAMES)

GreyLevels = NDArray[np.uint8]

# The compiled functions cast indices to uint32, which spares numba its check for negative ones.
compiled = njit(cache=True, nogil=True, fastmath=True, error_model="numpy")


def compute_volume_texture_features(volume: Hounsfield, centres: Ints) -> Floats:
    """Return the N x 28 features of the axial windows around N voxels, which are given as z, y, x."""
    features = np.empty((len(centres), NUM_TEXTURE_FEATURES))
    for z in np.unique(centres[:, 0]):
        in_slice = centres[:, 0] == z
        features[in_slice] = compute_texture_features(volume[z], centres[in_slice, 1:])
    return features


def compute_texture_features(plane: Hounsfield, centres: Ints) -> Floats:
    """Return the features of windows in one slice, N x 28, in the order of `TEXTURE_FEATURE_NAMES`.

    Args:
        plane: The slice. Its border is repeated where a window passes it.
        centres: N x 2, as y and x. Each window starts ten pixels before its centre.
    """
    half = TEXTURE_WINDOW_PX // 2
    margin = half + TOP_HAT_PX
    start = centres.min(0) - margin
    stop = centres.max(0) + margin
    for axis in range(2):
        plane = plane.take(np.arange(start[axis], stop[axis]), axis, mode="clip")
    return _compute_window_features(
        apply_filter_bank(plane),
        quantise_hu(plane, COOCCURRENCE_LEVELS),
        quantise_hu(plane, RUN_LENGTH_LEVELS),
        np.ascontiguousarray(centres - start - half),
    )


def apply_filter_bank(plane: Hounsfield) -> NDArray[np.float32]:
    """Return 4 x H x W images: the slice, the magnitude of its gradient, and its white and black top-hats."""
    image = plane.astype(np.float32)
    disc = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (TOP_HAT_PX, TOP_HAT_PX))
    top_hats = [cv2.morphologyEx(image, operation, disc) for operation in (cv2.MORPH_TOPHAT, cv2.MORPH_BLACKHAT)]
    return np.stack([image, np.hypot(*np.gradient(image)), *top_hats])


def quantise_hu(plane: Hounsfield, num_levels: int) -> GreyLevels:
    """Return the slice in so many grey levels, which divide `QUANTISED_HU` equally."""
    low, high = QUANTISED_HU
    levels = (plane.astype(np.int32) - low) * num_levels // (high - low)
    return levels.clip(0, num_levels - 1).astype(np.uint8)


@compiled
def _compute_window_features(
    images: NDArray[np.float32], cooccurrence_levels: GreyLevels, run_levels: GreyLevels, corners: Ints
) -> Floats:
    """Return a row of features for each window, given by its top left corner. `images` is the filter bank's output."""
    features = np.empty((len(corners), NUM_TEXTURE_FEATURES))
    by_direction = np.empty((4, 6))
    # Loops over flat copies of the window are several times as fast as those over slices.
    values = np.empty((4, TEXTURE_WINDOW_PX**2), np.float32)
    levels = np.empty((2, TEXTURE_WINDOW_PX, TEXTURE_WINDOW_PX), np.uint8)
    for window in range(len(corners)):
        top = np.uint32(corners[window, 0])
        left = np.uint32(corners[window, 1])
        for y in range(TEXTURE_WINDOW_PX):
            for x in range(TEXTURE_WINDOW_PX):
                levels[0, y, x] = cooccurrence_levels[top + y, left + x]
                levels[1, y, x] = run_levels[top + y, left + x]
                for image in range(4):
                    values[image, y * TEXTURE_WINDOW_PX + x] = images[image, top + y, left + x]
        row = features[window]
        row[0], row[1], row[2], row[3] = intensity_moments(values[0])
        for image in range(1, 4):
            row[2 + 2 * image], row[3 + 2 * image], _, _ = intensity_moments(values[image])
        row[10], row[11] = run_length_emphases(levels[1])
        cooccurrence_features(levels[0], by_direction)
        for feature in range(6):
            row[12 + 2 * feature], row[13 + 2 * feature], _, _ = intensity_moments(by_direction[:, feature])
        row[24], row[25], row[26], row[27] = _measure_low_attenuation_areas(values[0])
    return features


@compiled
def intensity_moments(values: NDArray[Any]) -> tuple[float, float, float, float]:
    """Return the mean, standard deviation, skewness and excess kurtosis of a 1D array."""
    total = second = third = fourth = 0.0
    for index in range(len(values)):
        total += values[index]
    mean = total / values.size
    for index in range(len(values)):
        centred = values[index] - mean
        second += centred * centred
        third += centred * centred * centred
        fourth += (centred * centred) ** 2
    variance = second / values.size
    if variance < 1e-18:
        return mean, 0.0, 0.0, 0.0
    skewness = third / values.size / variance**1.5
    kurtosis = fourth / values.size / variance**2 - 3
    return mean, math.sqrt(variance), skewness, kurtosis


@compiled
def run_length_emphases(levels: GreyLevels) -> tuple[float, float]:
    """Return the short-run and long-run emphasis, each averaged over the four directions."""
    height, width = levels.shape
    num_pixels = np.count_nonzero(levels != IGNORED_LEVEL)
    short_run = long_run = 0.0
    lengths = np.empty((height, width), np.float32)
    for dy, dx in DIRECTIONS:
        # Each pixel starts as a run. One that lengthens another from n - 1 to n replaces that run's term in each sum.
        lengths[:] = 1
        num_runs = num_pixels
        inverse_squares = squares = 0.0
        for y in range(height - dy):
            for x in range(max(0, -dx), width - max(0, dx)):
                pixel = (np.uint32(y), np.uint32(x))
                neighbour = (np.uint32(y + dy), np.uint32(x + dx))
                if levels[pixel] == levels[neighbour] and levels[pixel] != IGNORED_LEVEL:
                    length = lengths[pixel] + 1
                    lengths[neighbour] = length
                    inverse_squares = inverse_squares + 1 / length**2 - 1 / (length - 1) ** 2
                    squares = squares + 2 * length - 1
                    num_runs -= 1
        short_run += (1 + inverse_squares / num_runs) / 4
        long_run += (1 + squares / num_runs) / 4
    return short_run, long_run


@compiled
def cooccurrence_features(levels: GreyLevels, out: Floats) -> None:
    """Fill `out`, 4 directions x `COOCCURRENCE_FEATURE_NAMES`, from the symmetric GLCM of each direction."""
    height, width = levels.shape
    counts = np.zeros((COOCCURRENCE_LEVELS, COOCCURRENCE_LEVELS), np.int32)  # only the upper triangle is used
    for direction, (dy, dx) in enumerate(DIRECTIONS):
        num_pairs = 0
        lowest = COOCCURRENCE_LEVELS
        highest = 0
        for y in range(height - dy):
            for x in range(max(0, -dx), width - max(0, dx)):
                level = levels[np.uint32(y), np.uint32(x)]
                neighbour = levels[np.uint32(y + dy), np.uint32(x + dx)]
                low = min(level, neighbour)
                high = max(level, neighbour)
                if high != IGNORED_LEVEL:
                    counts[low, high] += 1
                    num_pairs += 1
                    lowest = min(lowest, low)
                    highest = max(highest, high)
        energy = contrast = homogeneity = entropy = mean = mean_square = 0.0
        for low in range(lowest, highest + 1):
            for high in range(low, highest + 1):
                if counts[low, high]:
                    probability = counts[low, high] / num_pairs
                    counts[low, high] = 0  # for the next direction
                    cell = probability if low == high else probability / 2  # the full matrix has two such cells
                    energy += probability * cell
                    entropy -= probability * math.log2(cell)
                    contrast += probability * (high - low) ** 2
                    homogeneity += probability / (1 + (high - low) ** 2)
                    mean += probability * (low + high) / 2
                    mean_square += probability * (low**2 + high**2) / 2
        correlation = 1 - contrast / (2 * (mean_square - mean**2)) if highest > lowest else 1.0
        for feature, value in enumerate((energy, contrast, correlation, homogeneity, entropy, contrast)):
            out[direction, feature] = value


@compiled
def _measure_low_attenuation_areas(hu: NDArray[np.float32]) -> tuple[float, float, float, float]:
    """Return a flat window's share of low-attenuation pixels, and their 4-connected areas' count, mean size and std."""
    side = TEXTURE_WINDOW_PX + 2  # with a border, so that the flood fill needs no bounds check
    unvisited = np.zeros(side * side, np.bool_)
    queue = np.empty(hu.size, np.int64)
    for y in range(TEXTURE_WINDOW_PX):
        for x in range(TEXTURE_WINDOW_PX):
            unvisited[(y + 1) * side + x + 1] = hu[y * TEXTURE_WINDOW_PX + x] < LOW_ATTENUATION_HU
    count = total = squares = 0
    for start in range(side * side):
        if not unvisited[start]:
            continue
        unvisited[start] = False
        queue[0] = start
        area = 1
        head = 0
        while head < area:
            for offset in (-side, -1, 1, side):
                pixel = queue[head] + offset
                if unvisited[pixel]:
                    unvisited[pixel] = False
                    queue[area] = pixel
                    area += 1
            head += 1
        count += 1
        total += area
        squares += area * area
    mean = total / max(count, 1)
    variance = max(0.0, squares / max(count, 1) - mean**2)
    return total / hu.size, float(count), mean, math.sqrt(variance)
