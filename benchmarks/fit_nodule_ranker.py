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
from planting import SEAMS, Crop, make_shams, plant_nodules, read_crops, read_host
from scipy import ndimage
from scipy.spatial.distance import cdist
from torch import nn

from wsi_ipf.ct.nodules.blobs import BUNDLED_RANKER_PATH, BlobRanker, excess_density, find_blobs
from wsi_ipf.ct.scans.scan import Scan, bounding_box

HOSTS = ("LIDC-IDRI-0001", "LIDC-IDRI-0002-slab")
CROPS_PER_LITRE = {"solid": 40, "ground glass": 24, "faded": 22, "sham": 10}
MARGIN_PX = 8  # around a lung
# What a blob has in place of a nodule's index.
NEGATIVE = -1
IGNORED = -2

STEPS = 4000
BATCH_SIZE = 512
HIDDEN_WIDTHS = (128, 48)
BLOBS_PER_NODULE = 6
MINING_STEPS = 500  # between searches for the hardest negatives

read_host_once = cache(read_host)


def augment_lung(scan: Scan, lung_mask: np.ndarray, rng: np.random.Generator) -> tuple[Scan, np.ndarray]:
    """Crop a scan and its mask to one lung, of another size, slice thickness and breath, and unevenly aerated."""
    first, last = bounding_box(lung_mask)
    box = np.s_[:, first[1] - MARGIN_PX : last[1] + MARGIN_PX, first[2] - MARGIN_PX : last[2] + MARGIN_PX]
    hu = scan.hu[box].astype(np.float32)
    lung = lung_mask[box].astype(np.uint8)
    spacing = scan.spacing.copy()
    if spacing[0] < 2 and rng.random() < 0.35:
        hu = (hu[::2] + hu[1::2]) / 2
        lung = lung[::2] & lung[1::2]
        spacing[0] *= 2
    spacing *= rng.uniform(0.8, 1.2) * np.array([rng.uniform(0.8, 1.05), 1, 1])
    noise = rng.normal(0, rng.uniform(0, 30), (12, 12, 8))
    uneven_hu = ndimage.zoom(noise, np.divide(hu.shape, noise.shape), order=1)
    hu += (rng.uniform(-70, 130) + uneven_hu) * (-hu / 850).clip(0, 1)
    return replace(scan, hu=hu.astype(np.int16), spacing=spacing), lung


def augment_scanner(scan: Scan, rng: np.random.Generator) -> Scan:
    """Sharpen or smooth a scan and add noise, as another scanner would."""
    hu = scan.hu.astype(np.float32)
    noise = rng.standard_normal(hu.shape, np.float32)
    sigma = rng.uniform(0.3, 1)
    grain = ndimage.gaussian_filter(noise, (0, sigma, sigma))
    hu += rng.uniform(-1, 1.2) * (hu - ndimage.gaussian_filter(hu, (0, 1.2, 1.2)))
    hu += rng.choice([0, 15, 30, 50, 80]) / grain.std() * grain
    return replace(scan, hu=hu.clip(-1024).astype(np.int16))


def fade(crop: Crop, rng: np.random.Generator) -> Crop:
    """Fade a solid nodule to the density of ground glass, of which there are few."""
    lung_hu = np.quantile(crop.hu, 0.25)
    contrast = min(1, rng.uniform(100, 300) / max(1, crop.hu[crop.mask].mean() - lung_hu))
    return crop._replace(hu=lung_hu + contrast * (crop.hu - lung_hu), texture=1)


def sample_crops(crops: list[Crop], litres: float, rng: np.random.Generator) -> list[Crop]:
    """Draw crops of every kind for a lung of this volume, each rescaled at random."""
    solid = [crop for crop in crops if crop.kind == "solid"]
    ground_glass = [crop for crop in crops if crop.kind == "ground glass"]
    pools = {"solid": solid, "ground glass": ground_glass, "faded": solid, "sham": make_shams(crops)}
    sample = []
    for name, pool in pools.items():
        for index in rng.choice(len(pool), round(CROPS_PER_LITRE[name] * litres)):
            crop = fade(pool[index], rng) if name == "faded" else pool[index]
            scale = rng.uniform(0.85, 1.2)
            sample.append(crop._replace(spacing=crop.spacing * scale, diameter_mm=crop.diameter_mm * scale))
    return sample


def make_examples(data: Path, crops: list[Crop], round_index: int) -> dict[str, np.ndarray]:
    """Plant nodules in one lung, and return each blob's "features" and its entry in "owners".

    A blob's owner is the index of its nodule, `NEGATIVE`, or `IGNORED` if it counts neither way.
    """
    rng = np.random.default_rng(round_index)
    host, lungs, annotated = read_host_once(data / "lidc" / HOSTS[round_index % 2])
    lung_mask = lungs == 1 + round_index // 2 % 2
    scan, lung = augment_lung(host, lung_mask, rng)
    planted = sample_crops(crops, lung.sum() * scan.voxel_ml / 1000, rng)
    seams = list(rng.choice(SEAMS, len(planted)))
    scan, positions = plant_nodules(scan, lung, planted, seams, rng)
    scan = augment_scanner(scan, rng)
    grid, excess = excess_density(scan, lung)
    blobs, features = find_blobs(scan, lung, excess)
    blob_centres = blobs[:, :3]
    blob_diameters = blobs[:, 3:]

    nodules = [index for index, crop in enumerate(planted) if crop.kind != "sham" and not np.isnan(positions[index, 0])]
    radii = np.array([planted[index].diameter_mm / 2 for index in nodules])
    distances = cdist(blob_centres, grid.lps_to_index(positions[nodules]))
    is_centred = distances <= np.maximum(1.5, 0.6 * radii)
    is_same_size = np.abs(np.log(blob_diameters / (2 * radii))) < np.log(2)
    matches = is_centred & is_same_size
    unmatched = np.where((distances <= radii).any(1), IGNORED, NEGATIVE)
    owners = np.where(matches.any(1), matches.argmax(1), unmatched)

    # The host's own nodules are no negatives.
    corner = np.append(0, bounding_box(lung_mask)[0][1:] - MARGIN_PX)
    annotated_lps = scan.index_to_lps(host.lps_to_index(annotated[:, :3]) - corner)
    owners[(cdist(blob_centres, grid.lps_to_index(annotated_lps)) < annotated[:, 3]).any(1)] = IGNORED
    return {"features": features, "owners": owners}


def group_blobs(rounds: list[dict[str, np.ndarray]]) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the rows of the negative blobs, and those of each nodule's blobs (nodules x `BLOBS_PER_NODULE`)."""
    owners_by_round = []
    for index, examples in enumerate(rounds):
        owners = examples["owners"]
        owners_by_round.append(np.where(owners < 0, owners, owners + 10**4 * index))
    owners = np.concatenate(owners_by_round)
    negatives = np.flatnonzero(owners == NEGATIVE)
    groups = ndimage.value_indices(np.maximum(owners, NEGATIVE), ignore_value=NEGATIVE).values()
    nodules = np.array([np.resize(rows, BLOBS_PER_NODULE) for (rows,) in groups])
    return torch.from_numpy(negatives), torch.from_numpy(nodules)


def fit_ranker(rounds: list[dict[str, np.ndarray]]) -> list[np.ndarray]:
    """Train the ranker, and return each layer's weights with its bias as the last row.

    A nodule scores what its best blob does. Half of a batch's negatives are among the hardest.
    """
    torch.manual_seed(0)
    negatives, nodules = group_blobs(rounds)
    features = torch.from_numpy(np.concatenate([examples["features"] for examples in rounds]))
    mean = features.mean(0)
    std = features.std(0) + 1e-3
    features.sub_(mean).div_(std)

    layers = [nn.Linear(*widths) for widths in pairwise((features.shape[1], *HIDDEN_WIDTHS, 1))]
    network = nn.Sequential(layers[0], nn.ReLU(), nn.Dropout(0.1), layers[1], nn.ReLU(), layers[2])
    optimiser = torch.optim.AdamW(network.parameters(), weight_decay=0.2)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 3e-3, total_steps=STEPS)
    for step in range(STEPS):
        if step % MINING_STEPS == 0:
            with torch.no_grad():
                scores = torch.cat([network.eval()(part)[:, 0] for part in features.split(50_000)])[negatives]
            hardest = negatives[scores.topk(len(negatives) // 15).indices]
        negative_rows = torch.cat([pool[torch.randint(len(pool), (BATCH_SIZE // 2,))] for pool in (negatives, hardest)])
        nodule_rows = nodules[torch.randint(len(nodules), (BATCH_SIZE // 8,))]
        inputs = features[torch.cat([negative_rows, nodule_rows.ravel()])]
        logits = network.train()(inputs + 0.1 * torch.randn_like(inputs))[:, 0]
        nodule_logits = logits[BATCH_SIZE:].view(nodule_rows.shape).logsumexp(1) - np.log(BLOBS_PER_NODULE)
        negative_loss = nn.functional.softplus(logits[:BATCH_SIZE]).mean()
        nodule_loss = nn.functional.softplus(-nodule_logits).mean()
        loss = negative_loss + 0.3 * nodule_loss
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()

    with torch.no_grad():
        # Fold the standardisation into the first layer.
        layers[0].weight.div_(std)
        layers[0].bias.sub_(layers[0].weight @ mean)
        return [torch.vstack([layer.weight.T, layer.bias]).numpy() for layer in layers]


def main() -> None:
    """Make the examples that the cache lacks, fit the ranker, and overwrite the bundled one."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("cache", type=Path, help="keeps each round's examples")
    parser.add_argument("--rounds", type=int, default=40)
    options = parser.parse_args()

    crops = read_crops(options.data / "nodule-crops/nodules.csv", tuning=True)
    options.cache.mkdir(exist_ok=True)
    paths = [options.cache / f"{index}.npz" for index in range(options.rounds)]
    for index, path in enumerate(paths):
        if not path.exists():
            np.savez(path, **make_examples(options.data, crops, index))
    layers = fit_ranker([dict(np.load(path)) for path in paths])
    patients = sorted({crop.case for crop in crops} | {name.removesuffix("-slab") for name in HOSTS})
    BlobRanker(layers, patients).save(BUNDLED_RANKER_PATH)


if __name__ == "__main__":
    main()
