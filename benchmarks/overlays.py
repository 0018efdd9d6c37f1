"""Where `predict` spends its time, and how fast the viewer's tiles come: python benchmarks/overlays.py MODEL SLIDE"""

import argparse
import functools
import json
import resource
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import numpy as np

from wsi_ipf import Viewer, predict
from wsi_ipf.pathology.classifiers import features
from wsi_ipf.pathology.overlay import exports

SCREEN = (5, 3)  # tiles across and down
PLACES = 5
spent: Counter[str] = Counter()


def time_calls(module: object, name: str) -> None:
    function = getattr(module, name)

    @functools.wraps(function)
    def timed(*arguments: object) -> object:
        started = time.perf_counter()
        result = function(*arguments)
        spent[name] += time.perf_counter() - started
        return result

    setattr(module, name, timed)


def tile_seconds(url: str) -> list[float]:
    """Zooms in on some patches, fetching a screenful at each level, one tile at a time and none twice."""
    fetch = build_opener(ProxyHandler({})).open
    slide, seconds = json.load(fetch(f"{url}slides/0")), {}
    for x, y, _, _ in slide["patches"][:: len(slide["patches"]) // PLACES + 1]:
        for reduction in range(slide["reductions"], -1, -1):
            span = 256 << reduction
            for across, down in np.ndindex(SCREEN):
                tile = reduction, x // span + across - SCREEN[0] // 2, y // span + down - SCREEN[1] // 2
                if (
                    tile not in seconds
                    and 0 <= tile[1] * span < slide["width"]
                    and 0 <= tile[2] * span < slide["height"]
                ):
                    started = time.perf_counter()
                    fetch("{}slides/0/{}/{}/{}.jpg".format(url, *tile)).read()
                    seconds[tile] = time.perf_counter() - started
    return list(seconds.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("slide", type=Path)
    options = parser.parse_args()
    time_calls(features, "outputs")
    time_calls(exports, "write_slide_overlays")
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        patches = len(predict(options.model, options.slide, folder).patches)
        whole, gigabytes = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        print(f"predict: {patches} patches, {whole:.1f} s, {spent['outputs'] / whole:.0%} in the network")
        print(f"peak memory: {gigabytes:.1f} GB")
        print(f"the three exports: {spent['write_slide_overlays']:.2f} s")
        with Viewer(folder) as viewer:
            threading.Thread(target=viewer.serve_forever, daemon=True).start()
            found = 1000 * np.array(tile_seconds(viewer.url))
            viewer.shutdown()
    print(
        "{} tiles: median {:.0f} ms, 95th percentile {:.0f} ms, slowest {:.0f} ms".format(
            len(found), *np.percentile(found, [50, 95, 100])
        )
    )


if __name__ == "__main__":
    main()
