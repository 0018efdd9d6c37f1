"""`features`, against a plain float32 loop: python benchmarks/features.py SLIDE [--backbone NAME]

The loop reads the slide patch by patch, from the best level, and encodes batches. It is given the patches' places, and
writes nothing. Both load their weights, and are timed after their imports.

With --feed, it times instead how fast a foundation model is fed, with a network that does nothing, against decoding
the same tiles of a JPEG SVS and nothing else.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeVar
from unittest import mock

import h5py
import numpy as np
import openslide
import simplejpeg
import tifffile
import torch
from PIL import Image

# `extract_features` loads these modules when it is called, and their imports must not be timed.
import wsi_ipf.pathology.classifiers.finetune
import wsi_ipf.pathology.feature_extraction.run
import wsi_ipf.pathology.feature_extraction.writer
import wsi_ipf.pathology.slides.tiff_reader
from classify.backbones import Encoder
from wsi_ipf.experiment.backbones import Backbone, find_backbone
from wsi_ipf.workflow.devices import ComputeConfig, default_device

INPUT_PX = 224
BATCH_SIZE = 32
Result = TypeVar("Result")


@torch.no_grad()
def plain_loop(path: Path, backbone: Backbone, corners: np.ndarray, cell_px: int) -> torch.Tensor:
    """Return the features of a slide's cells, whose corners and width are in level-0 pixels."""
    slide = openslide.OpenSlide(path)
    device = default_device()
    network = Encoder(backbone.settings.encoder, backbone.weights).eval().to(device)
    level = slide.get_best_level_for_downsample(cell_px / INPUT_PX)
    level_px = round(cell_px / slide.level_downsamples[level])

    def read_patch(corner: np.ndarray) -> Image.Image:
        region = slide.read_region(tuple(corner), level, (level_px, level_px))
        return region.convert("RGB").resize((INPUT_PX, INPUT_PX), Image.Resampling.BOX)

    features = []
    for start in range(0, len(corners), BATCH_SIZE):
        patches = np.stack([read_patch(corner) for corner in corners[start : start + BATCH_SIZE]])
        images = torch.from_numpy(patches).permute(0, 3, 1, 2).contiguous().to(device)
        features.append(network(images).cpu())
    return torch.cat(features)


def timed(work: Callable[[], Result]) -> tuple[Result, np.ndarray]:
    """Call a function, and return its result with its wall-clock and CPU seconds."""
    started = np.array([time.perf_counter(), time.process_time()])
    result = work()
    return result, np.array([time.perf_counter(), time.process_time()]) - started


def decode_alone(path: Path, corners: np.ndarray, cell_px: int) -> None:
    """Read and decode, at half their size, the full-resolution JPEG tiles that the cells touch."""
    with tifffile.TiffFile(path) as file, path.open("rb") as stream:
        page = file.pages[0]
        tile_px = page.tilewidth
        is_needed = np.zeros(page.chunked[:2], bool)
        for first, last in zip(corners // tile_px, (corners + cell_px - 1) // tile_px + 1, strict=True):
            is_needed[first[1] : last[1], first[0] : last[0]] = True
        for index in np.flatnonzero(is_needed):
            stream.seek(page.dataoffsets[index])
            data = stream.read(page.databytecounts[index])
            whole = page.jpegtables[:-2] + data[2:] if page.jpegtables else data
            simplejpeg.decode_jpeg(whole, min_width=tile_px // 2, min_height=tile_px // 2)


def report_feeding(slide: Path) -> None:
    """Print the tiles a CPU-second that reach the network, for patches of 16 tiles and of one."""
    idle = mock.patch.object(Encoder, "forward", lambda encoder, images: torch.zeros(len(images), encoder.width))
    for patch_um, tiles in ((492.8, 16), (112, 1)):
        with tempfile.TemporaryDirectory() as folder, idle:
            config = Path(folder) / "idle.toml"
            config.write_text("pretrained = false\nbackbone_arguments = {embed_dim = 16, depth = 0, num_heads = 1}")
            options = {"backbone": "kaiko-vits16", "config": config, "patch_um": patch_um, "devices": ["cpu"]}
            extracted, ours = timed(partial(wsi_ipf.extract_features, slide, Path(folder) / "out", **options))
            with h5py.File(extracted.files[0]) as file:
                corners = file["coords"][:]
                cell_px = file["coords"].attrs["patch_size_level0"]
        _, decoder = timed(partial(decode_alone, slide, corners, cell_px))
        count = tiles * len(corners)
        print(
            f"{patch_um} µm, {count:,} tiles: {count / ours[1]:.0f} a CPU-second, "
            f"the decoder alone {count / decoder[1]:.0f}: {ours[1] / decoder[1]:.2f}x its time"
        )


def main() -> None:
    """Extract the slide's features both ways, and print the times and how well the features agree."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("slide", type=Path)
    parser.add_argument("--backbone", default="densenet121")
    parser.add_argument("--feed", action="store_true")
    options = parser.parse_args()
    if options.feed:
        report_feeding(options.slide)
        return

    backbone = find_backbone(options.backbone, INPUT_PX)
    with tempfile.TemporaryDirectory() as folder:
        extracted, our_times = timed(lambda: wsi_ipf.extract_features(options.slide, folder, backbone=options.backbone))
        with h5py.File(extracted.files[0]) as file:
            features = file["features"][:]
            corners = file["coords"][:]
            cell_px = file["coords"].attrs["patch_size_level0"]
    expected, plain_times = timed(lambda: plain_loop(options.slide, backbone, corners, cell_px))

    compute = ComputeConfig.for_device(default_device())
    print(f"{options.backbone} on {compute.device}, {compute.autocast or torch.float32}, {len(corners)} patches")
    for name, ours, plain in zip(("by the clock", "of CPU"), our_times, plain_times, strict=True):
        print(f"{ours:6.1f} s {name}, plain {plain:6.1f}: {plain / ours:.2f}x")
    cosine = torch.cosine_similarity(torch.from_numpy(features), expected).median()
    print(f"median cosine to the loop's features: {cosine:.4f}")


if __name__ == "__main__":
    main()
