"""`features`, against a plain float32 loop: python benchmarks/features.py SLIDE [--backbone NAME]

The loop reads the slide patch by patch, from the best level, and encodes batches. It is given the patches' places, and
writes nothing. Both load their weights, and are timed after their imports.
"""

import argparse
import importlib
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import h5py
import numpy as np
import openslide
import torch
from PIL import Image

import wsi_ipf
from classify.backbones import Encoder
from wsi_ipf.experiment.backbones import Backbone, find_backbone
from wsi_ipf.workflow.devices import ComputeConfig, default_device

SIDE, BATCH = 224, 32
Result = TypeVar("Result")


@torch.no_grad()
def plain(path: Path, backbone: Backbone, corners: np.ndarray, cell_px: int) -> torch.Tensor:
    slide, device = openslide.OpenSlide(path), default_device()
    network = Encoder(backbone.settings.encoder, backbone.weights).eval().to(device)
    level = slide.get_best_level_for_downsample(cell_px / SIDE)
    span, features = round(cell_px / slide.level_downsamples[level]), []
    for start in range(0, len(corners), BATCH):
        regions = (slide.read_region(tuple(corner), level, (span, span)) for corner in corners[start : start + BATCH])
        patches = np.stack([region.convert("RGB").resize((SIDE, SIDE), Image.Resampling.BOX) for region in regions])
        features.append(network(torch.from_numpy(patches).permute(0, 3, 1, 2).contiguous().to(device)).cpu())
    return torch.cat(features)


def timed(work: Callable[[], Result]) -> tuple[Result, np.ndarray]:
    """With its seconds by the clock, and of CPU."""
    started = np.array([time.perf_counter(), time.process_time()])
    return work(), np.array([time.perf_counter(), time.process_time()]) - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("slide", type=Path)
    parser.add_argument("--backbone", default="densenet121")
    given = parser.parse_args()
    backbone = find_backbone(given.backbone, SIDE)
    for module in ("extraction.run", "extraction.writing", "classifiers.fitting", "slides.tiff_reader"):
        importlib.import_module(f"wsi_ipf.pathology.{module}")
    with tempfile.TemporaryDirectory() as folder:
        extracted, ours = timed(lambda: wsi_ipf.extract_features(given.slide, folder, backbone=given.backbone))
        with h5py.File(extracted.files[0]) as file:
            features, corners, cell_px = (
                file["features"][:],
                file["coords"][:],
                file["coords"].attrs["patch_size_level0"],
            )
    expected, loop = timed(lambda: plain(given.slide, backbone, corners, cell_px))
    compute = ComputeConfig.for_device(default_device())
    print(f"{given.backbone} on {compute.device}, {compute.autocast or torch.float32}, {len(corners)} patches")
    for name, own, other in zip(("by the clock", "of CPU"), ours, loop, strict=True):
        print(f"{own:6.1f} s {name}, plain {other:6.1f}: {other / own:.2f}x")
    cosine = torch.cosine_similarity(torch.from_numpy(features), expected).median()
    print(f"median cosine to the loop's features: {cosine:.4f}")


if __name__ == "__main__":
    main()
