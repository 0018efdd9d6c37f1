"""How many planted nodules the candidates hold: python benchmarks/nodules.py SCAN [--seed N]

Spheres are drawn into a real scan, blurred as its own structures are, before its lungs are found. The peer is
scikit-image's difference-of-Gaussians blob filter, cut to as many candidates.
"""

import argparse
from dataclasses import replace

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree
from skimage.feature import blob_dog

from wsi_ipf.ct.lungs import find_lungs, wall_distance
from wsi_ipf.ct.nodules.candidates import MAX_CANDIDATES, find_candidates
from wsi_ipf.ct.scans.reading import read_scan
from wsi_ipf.ct.scans.scan import Scan, extent

# Diameter and density. "Any vessel" includes the hilar ones, inside which 6 mm cannot be seen.
KINDS = {
    "4 mm free": (4, 0),
    "6 mm on the pleura": (6, 0),
    "8 mm ground glass": (8, -630),
    "6 mm on any vessel": (6, 0),
    "6 mm on a thinner vessel": (6, 0),
}
EACH, APART_MM, FINER = 25, 18, 5


def places(scan: Scan, seed: int) -> dict[str, np.ndarray]:
    lungs, random = find_lungs(scan), np.random.default_rng(seed)
    wall = wall_distance(lungs, scan)
    window = np.round(9 / scan.spacing).astype(int) | 1
    deep = ndimage.minimum_filter(lungs, window) > 0
    clear = deep & (ndimage.maximum_filter(scan.hu, window) < -600)
    vessel, thin = deep & (scan.hu > -300), ndimage.uniform_filter(scan.hu, window) < -580
    allowed = clear, (wall > 1.5) & (wall < 3) & (scan.hu < -700), deep & (scan.hu < -750), vessel, vessel & thin
    taken: list[np.ndarray] = []
    for number, mask in enumerate(allowed, 1):
        for index in random.permutation(np.argwhere(mask)):
            position = scan.positions(index + random.uniform(-0.5, 0.5, 3))
            if len(taken) == number * EACH:
                break
            if all(np.linalg.norm(position - other) > APART_MM for other in taken):
                taken.append(position)
    return dict(zip(KINDS, np.reshape(taken, (len(KINDS), EACH, 3)), strict=True))


def planted(scan: Scan, centres: dict[str, np.ndarray]) -> Scan:
    hu = scan.hu.copy()
    for kind, (diameter, density) in KINDS.items():
        for index in scan.indices(centres[kind]):
            reach = diameter / scan.spacing
            first, last = np.maximum(index - reach, 0).astype(int), np.minimum(index + reach + 1, hu.shape).astype(int)
            fine = np.ix_(
                *((np.arange(a * FINER, b * FINER) + 0.5) / FINER - 0.5 for a, b in zip(first, last, strict=True))
            )
            squared = sum(((axis - at) * step) ** 2 for axis, at, step in zip(fine, index, scan.spacing, strict=True))
            share = (squared <= diameter**2 / 4).reshape([n for size in last - first for n in (size, FINER)])
            share = ndimage.gaussian_filter(share.mean((1, 3, 5)), 0.5 / scan.spacing)
            box = tuple(map(slice, first, last))
            hu[box] += (share * np.maximum(density - hu[box], 0)).astype(np.int16)
    return replace(scan, hu=hu)


def blobs(scan: Scan, lungs: np.ndarray) -> np.ndarray:
    first, last = extent(lungs)
    inside = replace(scan, hu=np.where(lungs > 0, scan.hu, -850).astype(np.int16))
    grid = inside.resampled(first, (last - first) * scan.spacing, (1, 1, 1))
    volume = grid.hu.astype(np.float32)
    found = blob_dog(volume, 1, 4, threshold=40, overlap=1)
    strength = np.zeros(len(found))
    for sigma in np.unique(found[:, 3]):
        response = ndimage.gaussian_filter(volume, sigma) - ndimage.gaussian_filter(volume, 1.6 * sigma)
        strength[found[:, 3] == sigma] = response[tuple(found[found[:, 3] == sigma, :3].astype(int).T)]
    return grid.positions(found[np.argsort(-strength)[:MAX_CANDIDATES], :3])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scan")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    scan = read_scan(options.scan)
    centres = places(scan, options.seed)
    scan = planted(scan, centres)
    lungs = find_lungs(scan)
    found = {"ours": find_candidates(scan, lungs)[["x", "y", "z"]], "blob filter": blobs(scan, lungs)}
    for kind, (diameter, _) in KINDS.items():
        hits = {
            name: int((KDTree(points).query(centres[kind])[0] <= diameter / 2).sum()) for name, points in found.items()
        }
        print(f"{kind:20} of {EACH}: {hits}")


if __name__ == "__main__":
    main()
