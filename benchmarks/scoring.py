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

STORED_PX = 256
INPUT_PX = 224
IMAGES = 256
CLOCKS = (time.thread_time, time.process_time, time.perf_counter)


class IdleEncoder(nn.Module):
    """An encoder that takes no time."""

    tiles = 1

    def forward(self, images: Tensor) -> Tensor:
        """Return each image's first pixel."""
        return images[:, :, 0, 0].float()


def milliseconds_per_patch(score: Callable[..., object], view: View, compute: ComputeConfig) -> np.ndarray:
    """Return three times: on the critical path, on all threads, and by the clock."""
    started = np.array([clock() for clock in CLOCKS])
    score(IdleEncoder(), INPUT_PX, view, compute)
    ended = np.array([clock() for clock in CLOCKS])
    return 1000 * (ended - started) / len(view)


def main() -> None:
    """Score a store of noise with and without its colour, and print the best of three runs."""
    compute = ComputeConfig.for_device(default_device())
    repeats = 8 if compute.device.type == "cpu" else 64
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        (folder / "images").mkdir()
        for index in range(IMAGES):
            pixels = rng.integers(256, size=(STORED_PX, STORED_PX, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(folder / f"images/{index}.png")
        store = wsi_ipf.tile(folder / "images", folder / "store").store
        view = View.concat([store.view()] * repeats)

        print(f"{compute.device}, {available_cores()} cores, {len(view)} patches; ms a patch")
        print(f"{'':20} {'critical path':>13} {'all threads':>13} {'clock':>13}")
        for name, score in (("features", encode), ("features and colour", encode_with_colour)):
            best = np.min([milliseconds_per_patch(score, view, compute) for _ in range(3)], 0)
            print(f"{name:20}", *(f"{milliseconds:13.3f}" for milliseconds in best))


if __name__ == "__main__":
    main()
