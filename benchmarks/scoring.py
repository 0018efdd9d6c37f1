"""What scoring costs besides the network, with a network that does nothing: python benchmarks/scoring.py

The critical path is the time that the thread which drives the device works. Reading runs beside it, on other threads.
"""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image
from torch import Tensor, nn

import wsi_ipf
from wsi_ipf.core.threads import available_cores
from wsi_ipf.pathology.classifiers.features import encode, encode_with_colour
from wsi_ipf.pathology.store import View
from wsi_ipf.workflow.devices import ComputeConfig, default_device

COMPUTE, STORED_PX, INPUT_PX, IMAGES = ComputeConfig.for_device(default_device()), 256, 224, 256
REPEATS = 8 if COMPUTE.device.type == "cpu" else 64


class Nothing(nn.Module):
    tiles = 1

    def forward(self, images: Tensor) -> Tensor:
        return images[:, :, 0, 0].float()


def milliseconds(score: Callable[..., object], view: View) -> tuple[float, float, float]:
    """For each patch: on the critical path, on all threads, and by the clock."""
    clocks = (time.thread_time, time.process_time, time.perf_counter)
    started = np.array([clock() for clock in clocks])
    score(Nothing(), INPUT_PX, view, COMPUTE, lambda done, total: None)
    return tuple(1000 * (np.array([clock() for clock in clocks]) - started) / len(view))


def main() -> None:
    with tempfile.TemporaryDirectory() as temporary:
        folder, random = Path(temporary), np.random.default_rng(0)
        (folder / "images").mkdir()
        for number in range(IMAGES):
            pixels = random.integers(256, size=(STORED_PX, STORED_PX, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(folder / f"images/{number}.png")
        view = View.concat([wsi_ipf.tile(folder / "images", folder / "store").store.view()] * REPEATS)
        print(f"{COMPUTE.device}, {available_cores()} cores, {len(view)} patches; ms a patch")
        print(f"{'':20} {'critical path':>13} {'all threads':>13} {'clock':>13}")
        for name, score in (("features", encode), ("features and colour", encode_with_colour)):
            best = np.min([milliseconds(score, view) for _ in range(3)], 0)
            print(f"{name:20}", *(f"{figure:13.3f}" for figure in best))


if __name__ == "__main__":
    main()
