"""Whole-lung work against doing it window by window: python benchmarks/ct_maps.py SCAN"""

import argparse
import time
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch
from skimage.feature import graycomatrix, graycoprops
from skimage.measure import label

from wsi_ipf.ct.base.networks import forward_in_batches
from wsi_ipf.ct.base.point_method import SamplingGrid
from wsi_ipf.ct.lungs import find_lungs
from wsi_ipf.ct.patterns.networks import (
    PATTERN_NETWORKS,
    VIEW_PX,
    PatternNetwork,
    extract_views,
    predict_dense,
    resample_around_points,
)
from wsi_ipf.ct.patterns.training import PatternsRecipe
from wsi_ipf.ct.scans.reader import read_scan
from wsi_ipf.ct.scans.scan import Scan
from wsi_ipf.ct.texture import features
from wsi_ipf.workflow.devices import ComputeConfig, default_device

BASELINE_WINDOWS = 512  # the slow baselines are timed on a sample
COOCCURRENCE_PROPERTIES = ("ASM", "contrast", "correlation", "homogeneity", "entropy")
Result = TypeVar("Result")


def timed(function: Callable[..., Result], *arguments: Any) -> tuple[Result, float]:
    """Call a function, and return its result and the seconds that it took."""
    started = time.perf_counter()
    result = function(*arguments)
    return result, time.perf_counter() - started


def scikit_image_features(plane: np.ndarray, centres: np.ndarray) -> list[list[Any]]:
    """Compute a slice's texture features window by window.

    The slice is filtered once, as ours is. Run lengths are left out, as scikit-image has none.
    """
    filtered = features.apply_filter_bank(plane)
    quantised = features.quantise_hu(plane, features.COOCCURRENCE_LEVELS)
    angles = np.arange(4) * np.pi / 4
    rows = []
    for y, x in centres:
        box = np.s_[..., y - 10 : y + 10, x - 10 : x + 10]
        matrix = graycomatrix(quantised[box], [1], angles, features.COOCCURRENCE_LEVELS, symmetric=True, normed=True)
        by_angle = np.array([graycoprops(matrix, name) for name in COOCCURRENCE_PROPERTIES])
        windows = filtered[box].reshape(4, -1)
        moments = np.mean((windows[0] - windows[0].mean()) ** np.array([[3], [4]]), 1)
        low_attenuation = label(plane[box] < features.LOW_ATTENUATION_HU, connectivity=1)
        areas = np.bincount(low_attenuation.ravel())
        rows.append([windows.mean(1), windows.std(1), by_angle.mean(2), by_angle.std(2), moments, areas.std()])
    return rows


def report_texture(scan: Scan, lungs: np.ndarray) -> None:
    """Time the texture features of the slice with the most lung, against scikit-image."""
    slice_index = np.count_nonzero(lungs, (1, 2)).argmax()
    plane = scan.hu[slice_index]
    centres = np.argwhere(lungs[slice_index])
    features.compute_texture_features(plane, centres[:1])  # the first call compiles
    _, seconds = timed(features.compute_texture_features, plane, centres)
    ours = seconds / len(centres)

    sample = np.random.default_rng(0).permutation(centres)[:BASELINE_WINDOWS]
    _, seconds = timed(scikit_image_features, plane, sample)
    peer = seconds / len(sample)
    print(f"texture: {len(centres):,} windows, {ours * 1e6:.1f} µs each; peer {peer * 1e6:.0f}: {peer / ours:.0f}x")


def report_patterns(scan: Scan, lungs: np.ndarray) -> None:
    """Time the pattern networks' dense prediction over both lungs, against running them patch by patch."""
    recipe = PatternsRecipe()
    compute = ComputeConfig.for_device(default_device(), VIEW_PX)
    networks = {
        name: PatternNetwork(name, recipe.width, 8, (-700, 300)).to(compute.device) for name in PATTERN_NETWORKS
    }
    spacing = np.full(3, recipe.pixel_mm)
    grid = SamplingGrid(scan, lungs, recipe.grid_px * spacing / scan.spacing, lungs > 0)
    volume, points = resample_around_points(scan, grid.indices, spacing, VIEW_PX)
    dense, ours = timed(predict_dense, networks, volume, points, recipe.grid_px, compute)
    sample = np.random.default_rng(0).permutation(len(points))[:BASELINE_WINDOWS]

    def predict_by_patch() -> dict[str, torch.Tensor]:
        patches = extract_views(volume, points[sample], VIEW_PX)
        return {name: forward_in_batches(network, patches, compute).softmax(1) for name, network in networks.items()}

    by_patch, seconds = timed(predict_by_patch)
    peer = seconds * len(points) / len(sample)
    difference = max(torch.dist(dense[name][sample], by_patch[name], torch.inf) for name in by_patch)
    print(f"patterns: {len(points):,} points, {ours:.1f} s; by patch {peer:.0f} s (scaled up): {peer / ours:.1f}x")
    print(f"largest difference in a probability: {difference:.1e}")


def main() -> None:
    """Read the scan, find its lungs, and time both methods."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scan")
    options = parser.parse_args()
    scan, reading_seconds = timed(read_scan, options.scan)
    lungs, lung_seconds = timed(find_lungs, scan)
    print(f"reading {reading_seconds:.1f} s, lungs {lung_seconds:.1f} s")
    report_texture(scan, lungs)
    report_patterns(scan, lungs)


if __name__ == "__main__":
    main()
