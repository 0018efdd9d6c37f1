"""Whole-lung work against doing it window by window: python benchmarks/ct_maps.py SCAN"""

import argparse
import time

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
from wsi_ipf.ct.texture import features
from wsi_ipf.workflow.devices import ComputeConfig, default_device

PEER_SAMPLE = 512
PROPERTIES = ("ASM", "contrast", "correlation", "homogeneity", "entropy")


def timed(function, *arguments):
    started = time.perf_counter()
    return function(*arguments), time.perf_counter() - started


def by_scikit_image(plane: np.ndarray, centres: np.ndarray) -> list:
    """The slice is filtered once, as ours is. Run lengths are left out, as scikit-image has none."""
    images, levels, rows = (
        features.apply_filter_bank(plane),
        features.quantise_hu(plane, features.COOCCURRENCE_LEVELS),
        [],
    )
    for y, x in centres:
        box = np.s_[..., y - 10 : y + 10, x - 10 : x + 10]
        matrix = graycomatrix(levels[box], [1], np.arange(4) * np.pi / 4, features.COOCCURRENCE_LEVELS, True, True)
        windows, directed = images[box].reshape(4, -1), np.array([graycoprops(matrix, name) for name in PROPERTIES])
        areas = np.bincount(label(plane[box] < features.LOW_ATTENUATION_HU, connectivity=1).ravel())
        shape = np.mean((windows[0] - windows[0].mean()) ** np.array([[3], [4]]), 1)
        rows.append([windows.mean(1), windows.std(1), directed.mean(2), directed.std(2), shape, areas.std()])
    return rows


def texture(scan, lungs) -> None:
    number = np.count_nonzero(lungs, (1, 2)).argmax()
    plane, centres = scan.hu[number], np.argwhere(lungs[number])
    features.compute_texture_features(plane, centres[:1])  # compiles
    ours = timed(features.compute_texture_features, plane, centres)[1] / len(centres)
    sample = np.random.default_rng(0).permutation(centres)[:PEER_SAMPLE]
    peer = timed(by_scikit_image, plane, sample)[1] / len(sample)
    print(f"texture: {len(centres):,} windows, {ours * 1e6:.1f} µs each; peer {peer * 1e6:.0f}: {peer / ours:.0f}x")


def patterns(scan, lungs) -> None:
    recipe, compute = PatternsRecipe(), ComputeConfig.for_device(default_device(), VIEW_PX)
    networks = {
        name: PatternNetwork(name, recipe.width, 8, (-700, 300)).to(compute.device) for name in PATTERN_NETWORKS
    }
    spacing = np.full(3, recipe.pixel_mm)
    lattice = SamplingGrid(scan, lungs, recipe.grid_px * spacing / scan.spacing, lungs > 0)
    grid, points = resample_around_points(scan, lattice.indices, spacing, VIEW_PX)
    dense, ours = timed(predict_dense, networks, grid, points, recipe.grid_px, compute)
    sample = np.random.default_rng(0).permutation(len(points))[:PEER_SAMPLE]

    def by_patch() -> dict:
        patches = extract_views(grid, points[sample], VIEW_PX)
        return {name: forward_in_batches(network, patches, compute).softmax(1) for name, network in networks.items()}

    each, seconds = timed(by_patch)
    peer, off = seconds * len(points) / len(sample), max(torch.dist(dense[n][sample], each[n], torch.inf) for n in each)
    print(f"patterns: {len(points):,} points, {ours:.1f} s; by patch {peer:.0f} s (scaled up): {peer / ours:.1f}x")
    print(f"largest difference in a probability: {off:.1e}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scan")
    scan, reading = timed(read_scan, parser.parse_args().scan)
    lungs, finding = timed(find_lungs, scan)
    print(f"reading {reading:.1f} s, lungs {finding:.1f} s")
    texture(scan, lungs)
    patterns(scan, lungs)


if __name__ == "__main__":
    main()
