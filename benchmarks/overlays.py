"""Where `predict` spends its time, and how fast the viewer's tiles come: python benchmarks/overlays.py MODEL SLIDE"""

import argparse
import functools
import json
import resource
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.request import ProxyHandler, build_opener

import numpy as np
import torch

from classify.backbones import Encoder
from wsi_ipf import Viewer, predict
from wsi_ipf.pathology.overlay.writer import OverlayWriter

SCREEN_COLUMNS = 5  # tiles
SCREEN_ROWS = 3
ZOOMED_PATCHES = 5
seconds_spent: Counter[str] = Counter()  # by the function's name


def time_calls(owner: object, name: str) -> None:
    """Replace a module's or class's function with one that adds its time to `seconds_spent`."""
    function = getattr(owner, name)

    @functools.wraps(function)
    def timed(*arguments: object, **keywords: object) -> object:
        started = time.perf_counter()
        result = function(*arguments, **keywords)
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        seconds_spent[name] += time.perf_counter() - started
        return result

    setattr(owner, name, timed)


def tiles_on_zooming(slide: dict[str, Any], x: int, y: int) -> Iterator[tuple[int, int, int]]:
    """Yield the (reduction, column, row) of a screenful of tiles around a point, at each level from the coarsest."""
    for reduction in range(slide["reductions"], -1, -1):
        span = 256 << reduction
        for across, down in np.ndindex(SCREEN_COLUMNS, SCREEN_ROWS):
            column = x // span + across - SCREEN_COLUMNS // 2
            row = y // span + down - SCREEN_ROWS // 2
            if 0 <= column * span < slide["width"] and 0 <= row * span < slide["height"]:
                yield reduction, column, row


def time_tiles(url: str) -> list[float]:
    """Zoom in on some patches, fetching one tile at a time and none twice, and return each tile's seconds."""
    fetch = build_opener(ProxyHandler({})).open
    slide = json.load(fetch(f"{url}slides/0"))
    seconds = {}
    for x, y, _, _ in slide["patches"][:: len(slide["patches"]) // ZOOMED_PATCHES + 1]:
        for tile in tiles_on_zooming(slide, x, y):
            if tile not in seconds:
                started = time.perf_counter()
                fetch("{}slides/0/{}/{}/{}.jpg".format(url, *tile)).read()
                seconds[tile] = time.perf_counter() - started
    return list(seconds.values())


def main() -> None:
    """Predict the slide, serve its overlay, and print the times."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("slide", type=Path)
    options = parser.parse_args()

    time_calls(Encoder, "features_and_maps")
    time_calls(OverlayWriter, "measure_shares")
    time_calls(OverlayWriter, "write")
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        patches = len(predict(options.model, options.slide, folder).patches)
        seconds = time.perf_counter() - started
        gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        in_network = seconds_spent["features_and_maps"] / seconds
        print(f"predict: {patches} patches, {seconds:.1f} s, {in_network:.0%} in the network")
        print(f"peak memory: {gigabytes:.1f} GB")
        print(f"the map and its files: {seconds_spent['measure_shares'] + seconds_spent['write']:.2f} s")
        with Viewer(folder) as viewer:
            threading.Thread(target=viewer.serve_forever, daemon=True).start()
            milliseconds = 1000 * np.array(time_tiles(viewer.url))
            viewer.shutdown()
    median, slow, slowest = np.percentile(milliseconds, [50, 95, 100])
    print(f"{len(milliseconds)} tiles: median {median:.0f} ms, 95th percentile {slow:.0f} ms, slowest {slowest:.0f} ms")


if __name__ == "__main__":
    main()
