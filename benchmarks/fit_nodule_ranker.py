"""Fits the ranker of the nodule search: python benchmarks/fit_nodule_ranker.py DATA/ct CACHE [--rounds N]

It learns from the nodules of the tuning patients, set into the scans of DATA/ct/lidc. Each round changes the host's
size, slices, breath, sharpness and noise. So that it does not learn the seam, nodules are set in three ways, the noise
and the sharpening come afterwards, and shams (the same outlines round clear lung) are among the negatives.
"""

import argparse
from dataclasses import replace
from functools import cache
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from planting import SEAMS, Crop, host, planted, read_crops, sham
from scipy import ndimage
from scipy.spatial.distance import cdist
from torch import nn

from wsi_ipf.ct.nodules.blobs import BUNDLED_RANKER_PATH, BlobRanker, excess_density, find_blobs
from wsi_ipf.ct.scans.scan import Scan, bounding_box

HOSTS = ("LIDC-IDRI-0001", "LIDC-IDRI-0002-slab")
A_LITRE = {"solid": 40, "ground glass": 24, "faded": 22, "sham": 10}
STEPS, BATCH, WIDTHS = 4000, 512, (128, 48)
REFRESH_STEPS = 500  # between looks for the negatives that it finds hardest


def one_lung(scan: Scan, lungs: np.ndarray, side: int, random: np.random.Generator) -> tuple[Scan, np.ndarray]:
    """Of another size, slice thickness and depth of breath, and unevenly aerated."""
    first, last = bounding_box(lungs == side)
    box = np.s_[:, first[1] - 8 : last[1] + 8, first[2] - 8 : last[2] + 8]
    hu, lung, spacing = scan.hu[box].astype(np.float32), (lungs[box] == side).astype(np.uint8), scan.spacing.copy()
    if spacing[0] < 2 and random.random() < 0.35:
        hu, lung, spacing[0] = (hu[::2] + hu[1::2]) / 2, lung[::2] & lung[1::2], 2 * spacing[0]
    spacing *= random.uniform(0.8, 1.2) * np.array([random.uniform(0.8, 1.05), 1, 1])
    patches = ndimage.zoom(
        random.normal(0, random.uniform(0, 30), (12, 12, 8)), np.divide(hu.shape, (12, 12, 8)), order=1
    )
    hu += (random.uniform(-70, 130) + patches) * (-hu / 850).clip(0, 1)
    return replace(scan, hu=hu.astype(np.int16), spacing=spacing), lung


def rescanned(scan: Scan, random: np.random.Generator) -> Scan:
    hu = scan.hu.astype(np.float32)
    grain = ndimage.gaussian_filter(random.standard_normal(hu.shape, np.float32), (0, *2 * [random.uniform(0.3, 1)]))
    hu += random.uniform(-1, 1.2) * (hu - ndimage.gaussian_filter(hu, (0, 1.2, 1.2)))
    hu += random.choice([0, 15, 30, 50, 80]) / grain.std() * grain
    return replace(scan, hu=hu.clip(-1024).astype(np.int16))


def drawn(crops: list[Crop], litres: float, random: np.random.Generator) -> list[Crop]:
    """Few nodules are ground glass, so solid ones are also faded to its density."""

    def faded(crop: Crop) -> Crop:
        lung = np.quantile(crop.hu, 0.25)
        share = min(1, random.uniform(100, 300) / max(1, crop.hu[crop.mask].mean() - lung))
        return crop._replace(hu=lung + share * (crop.hu - lung), texture=1)

    solid, ground_glass = ([crop for crop in crops if crop.kind == kind] for kind in ("solid", "ground glass"))
    pools = {"solid": solid, "ground glass": ground_glass, "faded": solid, "sham": list(filter(None, map(sham, crops)))}
    chosen = []
    for name, pool in pools.items():
        for number in random.choice(len(pool), round(A_LITRE[name] * litres)):
            crop, scale = faded(pool[number]) if name == "faded" else pool[number], random.uniform(0.85, 1.2)
            chosen.append(crop._replace(spacing=crop.spacing * scale, diameter_mm=crop.diameter_mm * scale))
    return chosen


def examples(data: Path, crops: list[Crop], number: int) -> dict[str, np.ndarray]:
    """Of each blob: its features, and its nodule's number, -1 for none, or -2 if it counts neither way."""
    random = np.random.default_rng(number)
    whole, lungs, marks = cached_host(data / "lidc" / HOSTS[number % 2])
    scan, lung = one_lung(whole, lungs, 1 + number // 2 % 2, random)
    chosen = drawn(crops, lung.sum() * scan.voxel_ml / 1000, random)
    scan, positions = planted(scan, lung, chosen, list(random.choice(SEAMS, len(chosen))), random)
    scan = rescanned(scan, random)
    grid, excess = excess_density(scan, lung)
    places, features = find_blobs(scan, lung, excess)

    real = [n for n, crop in enumerate(chosen) if crop.texture and not np.isnan(positions[n, 0])]
    radii, away = (
        np.array([chosen[n].diameter_mm / 2 for n in real]),
        cdist(places[:, :3], grid.lps_to_index(positions[real])),
    )
    fits = (away <= np.maximum(1.5, 0.6 * radii)) & (np.abs(np.log(places[:, 3:] / (2 * radii))) < np.log(2))
    owners = np.where(fits.any(1), fits.argmax(1), np.where((away <= radii).any(1), -2, -1))
    corner = np.append(0, bounding_box(lungs == 1 + number // 2 % 2)[0][1:] - 8)
    own = grid.lps_to_index(scan.index_to_lps(whole.lps_to_index(marks[:, :3]) - corner))
    owners[(cdist(places[:, :3], own) < marks[:, 3]).any(1)] = -2
    return {"features": features, "owners": owners}


cached_host = cache(host)


def fitted(rounds: list[dict[str, np.ndarray]]) -> list[np.ndarray]:
    """A nodule scores what its best blob does. Half of a batch's negatives are among the hardest."""
    torch.manual_seed(0)
    features = torch.from_numpy(np.concatenate([own["features"] for own in rounds]))
    owners = np.concatenate(
        [np.where(own["owners"] < 0, own["owners"], own["owners"] + 10**4 * n) for n, own in enumerate(rounds)]
    )
    negatives = torch.from_numpy(np.flatnonzero(owners == -1))
    groups = ndimage.value_indices(np.maximum(owners, -1), ignore_value=-1).values()
    nodules = torch.from_numpy(np.array([np.resize(rows, 6) for (rows,) in groups]))
    mean, deviation = features.mean(0), features.std(0) + 1e-3
    features.sub_(mean).div_(deviation)
    sizes = (features.shape[1], *WIDTHS, 1)
    linear = [nn.Linear(*pair) for pair in pairwise(sizes)]
    network = nn.Sequential(linear[0], nn.ReLU(), nn.Dropout(0.1), linear[1], nn.ReLU(), linear[2])
    optimiser = torch.optim.AdamW(network.parameters(), weight_decay=0.2)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 3e-3, total_steps=STEPS)
    for step in range(STEPS):
        if step % REFRESH_STEPS == 0:
            with torch.no_grad():
                scores = torch.cat([network.eval()(part)[:, 0] for part in features.split(50_000)])[negatives]
            hard = negatives[scores.topk(len(negatives) // 15).indices]
        wrong = torch.cat([pool[torch.randint(len(pool), (BATCH // 2,))] for pool in (negatives, hard)])
        right = nodules[torch.randint(len(nodules), (BATCH // 8,))]
        inputs = features[torch.cat([wrong, right.ravel()])]
        logits = network.train()(inputs + 0.1 * torch.randn_like(inputs))[:, 0]
        best = logits[BATCH:].view(right.shape).logsumexp(1) - np.log(right.shape[1])
        loss = nn.functional.softplus(logits[:BATCH]).mean() + 0.3 * nn.functional.softplus(-best).mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()
    with torch.no_grad():
        linear[0].weight /= deviation
        linear[0].bias -= linear[0].weight @ mean
        return [torch.vstack([layer.weight.T, layer.bias]).numpy() for layer in linear]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("cache", type=Path, help="keeps each round's examples")
    parser.add_argument("--rounds", type=int, default=40)
    options = parser.parse_args()
    crops = read_crops(options.data / "nodule-crops/nodules.csv", tuning=True)
    options.cache.mkdir(exist_ok=True)
    paths = [options.cache / f"{number}.npz" for number in range(options.rounds)]
    for number, path in enumerate(paths):
        if not path.exists():
            np.savez(path, **examples(options.data, crops, number))
    patients = sorted({crop.case for crop in crops} | {name.removesuffix("-slab") for name in HOSTS})
    BlobRanker(fitted([dict(np.load(path)) for path in paths]), patients).save(BUNDLED_RANKER_PATH)


if __name__ == "__main__":
    main()
