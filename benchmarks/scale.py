"""Time and memory of one epoch of `train` on a large store: python benchmarks/scale.py FOLDER PATCHES

The patches are noise at 256 px, 197 kB each on disk. The network is tiny, so that reading is what is measured.
"""

import argparse
import resource
import time
from pathlib import Path

import numpy as np

import wsi_ipf
from wsi_ipf.core.digests import digest, pixel_digest
from wsi_ipf.pathology.slides.settings import TileSettings
from wsi_ipf.pathology.slides.tiler import Patch
from wsi_ipf.pathology.store import Entry, Store
from wsi_ipf.pathology.store.parts import write_part_metadata, write_pixels
from wsi_ipf.workflow.artifacts import write_manifest
from wsi_ipf.workflow.folders import build_folder, is_finished

PATCH_PX = 256
PATCHES_PER_CASE = 1000
SETTINGS = {
    "backbone": "vit_tiny_patch16_224",
    "backbone_arguments": {"embed_dim": 16, "depth": 1, "num_heads": 1},
    "pretrained": False,
    "stain_jitter": 0,
    "finetune": {"epochs": 1},
}


def write_noise_store(path: Path, cases: int) -> None:
    """Write a store of noise patches directly, without tiling."""
    noise = np.random.default_rng(0).integers(256, size=2**24, dtype=np.uint8)
    entries = []
    with build_folder(path, "noise") as folder:
        for case in range(cases):
            entry = Entry(str(case), str(case), ("IPF", "NSIP")[case % 2], "patch", digest(case), 0, PATCHES_PER_CASE)
            entries.append(entry)
            starts = range(case * PATCHES_PER_CASE, (case + 1) * PATCHES_PER_CASE)
            images = (noise[start : start + PATCH_PX**2 * 3].reshape(PATCH_PX, PATCH_PX, 3) for start in starts)
            patches = (Patch(image, pixel_digest(image)) for image in images)
            part = folder / "parts" / entry.part
            write_part_metadata(part, write_pixels(part, patches, PATCHES_PER_CASE, PATCH_PX))
        result = Store(folder, PATCH_PX, entries, {}).finish_as_task_result()
        write_manifest(folder, "store", "noise", TileSettings().model_dump(), *result)


def main() -> None:
    """Write the store unless it exists, train on it, and print the time and the peak memory."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("patches", type=int)
    options = parser.parse_args()

    store = options.folder / "store"
    if not is_finished(store, "noise"):
        write_noise_store(store, options.patches // PATCHES_PER_CASE)
    train = wsi_ipf.train  # imports its module, which must not be timed
    started = time.perf_counter()
    train(store, options.folder / "model", **SETTINGS)
    seconds = time.perf_counter() - started
    gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"{options.patches:,} patches: {seconds:.0f} s, {gigabytes:.1f} GB")


if __name__ == "__main__":
    main()
