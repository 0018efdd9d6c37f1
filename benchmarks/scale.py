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

SIZE, PATCHES_A_CASE = 256, 1000
TINY = {"embed_dim": 16, "depth": 1, "num_heads": 1}


def fill(path: Path, cases: int) -> None:
    noise, entries = np.random.default_rng(0).integers(256, size=2**24, dtype=np.uint8), []
    with build_folder(path, "noise") as folder:
        for case in range(cases):
            starts = range(case * PATCHES_A_CASE, (case + 1) * PATCHES_A_CASE)
            images = (noise[start : start + SIZE * SIZE * 3].reshape(SIZE, SIZE, 3) for start in starts)
            entries.append(
                Entry(str(case), str(case), ("IPF", "NSIP")[case % 2], "patch", digest(case), 0, PATCHES_A_CASE)
            )
            part = folder / "parts" / entries[-1].part
            write_part_metadata(
                part, write_pixels(part, (Patch(x, pixel_digest(x)) for x in images), PATCHES_A_CASE, SIZE)
            )
        write_manifest(
            folder,
            "store",
            "noise",
            TileSettings().model_dump(),
            *Store(folder, SIZE, entries, {}).finish_as_task_result(),
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("patches", type=int)
    options = parser.parse_args()
    if not is_finished(store := options.folder / "store", "noise"):
        fill(store, options.patches // PATCHES_A_CASE)
    train, started = wsi_ipf.train, time.perf_counter()
    settings = {"backbone_arguments": TINY, "pretrained": False, "stain_jitter": 0, "finetune": {"epochs": 1}}
    train(store, options.folder / "model", backbone="vit_tiny_patch16_224", **settings)
    seconds, gigabytes = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"{options.patches:,} patches: {seconds:.0f} s, {gigabytes:.1f} GB")


if __name__ == "__main__":
    main()
