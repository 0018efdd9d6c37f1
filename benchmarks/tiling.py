"""Tiling, against a plain loop and LazySlide: python benchmarks/tiling.py SLIDE... [--lazyslide PYTHON]

Each contender runs in a process of its own, on two threads, and is timed after its imports.
On a busy machine, set CPU_TIME=1 to count CPU time instead.
"""

import argparse
import csv
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np

# Other packages are imported where they are used, as LazySlide's interpreter runs this file too, and may lack them.

PATCH_PX = 256
PATCH_UM = 492.8
THREADS = 2
PATCHES_TIMED_WITHOUT_PYRAMID = 40
PSNR_PATCHES = 8
CLOCK = time.process_time if os.environ.get("CPU_TIME") else time.perf_counter

Cell = tuple[int, int, int]  # x, y and width, in level-0 pixels
Reader = Callable[[Cell], np.ndarray]


def read_cells(store: Path) -> list[Cell]:
    """Return the cell of each patch in a store."""
    with (store / "patches.csv").open() as file:
        return [(int(row["x"]), int(row["y"]), int(row["size"])) for row in csv.DictReader(file)]


def library_reader(slide: Path, full_resolution: bool) -> Reader:
    """Return a function that reads a cell through OpenSlide or pylibCZIrw, and reduces it by area averaging."""
    if slide.suffix == ".czi":
        from pylibCZIrw import czi

        document = czi.CziReader(str(slide))
        corner = document.total_bounding_rectangle_no_pyramid

        def read(x: int, y: int, size: int) -> np.ndarray:
            window = corner.x + x, corner.y + y, size, size
            zoom = 1.0 if full_resolution else PATCH_PX / size
            return document.read(roi=window, zoom=zoom, background_pixel=(1, 1, 1))[..., ::-1]
    else:
        import openslide

        handle = openslide.OpenSlide(slide)

        def read(x: int, y: int, size: int) -> np.ndarray:
            level = 0 if full_resolution else handle.get_best_level_for_downsample(size / PATCH_PX)
            side = round(size / handle.level_downsamples[level])
            return np.asarray(handle.read_region((x, y), level, (side, side)).convert("RGB"))

    return lambda cell: cv2.resize(read(*cell), (PATCH_PX, PATCH_PX), interpolation=cv2.INTER_AREA)


def time_wsi_ipf(slide: Path, store: Path) -> tuple[float, int]:
    """Tile a slide into a store, and return the seconds and the number of patches."""
    # `tile` loads a reader when it meets its format, and that import must not be timed.
    import wsi_ipf.pathology.slides.czi_reader
    import wsi_ipf.pathology.slides.tiff_reader

    tile = wsi_ipf.tile
    started = CLOCK()
    count = len(tile(slide, store, workers=THREADS).store)
    return CLOCK() - started, count


def time_plain_loop(slide: Path, store: Path) -> tuple[float, int]:
    """Read the store's cells from the slide without storing them, and return the seconds and the number of patches.

    Without a pyramid, a run of patches is timed and scaled up.
    """
    import wsi_ipf

    cells = sorted(read_cells(store), key=lambda cell: (cell[1], cell[0]))
    has_pyramid = len(wsi_ipf.slide_info(slide)["levels"]) > 1
    timed_cells = cells if has_pyramid else cells[len(cells) // 2 :][:PATCHES_TIMED_WITHOUT_PYRAMID]
    read = library_reader(slide, full_resolution=False)
    started = CLOCK()
    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(read, timed_cells))
    return (CLOCK() - started) * len(cells) / len(timed_cells), len(cells)


def time_lazyslide(slide: Path, store: Path) -> tuple[float, int]:
    """Tile a slide with LazySlide, and return the seconds and the number of patches."""
    import lazyslide as zs

    find_tissues = zs.pp.find_tissues
    tile_tissues = zs.pp.tile_tissues
    started = CLOCK()
    opened = zs.open_wsi(slide, store=str(store.with_name("lazyslide.zarr")))
    find_tissues(opened)
    tile_tissues(opened, PATCH_PX, mpp=PATCH_UM / PATCH_PX, background_fraction=0.9)
    count = len([tile.image for tile in opened.iter.tile_images("tiles")])
    return CLOCK() - started, count


CONTENDERS = {"wsi-ipf": time_wsi_ipf, "plain loop": time_plain_loop, "LazySlide": time_lazyslide}


def measure_psnrs(slide: Path, store: Path) -> list[float]:
    """Return some patches' PSNR against a full-resolution read. The last is the patch nearest the far corner."""
    import wsi_ipf

    cells = read_cells(store)
    view = wsi_ipf.Store.open(store).view()
    read = library_reader(slide, full_resolution=True)
    farthest = int(np.argmax(np.sum(cells, 1)))
    indices = [*range(0, len(cells), len(cells) // PSNR_PATCHES + 1), farthest]
    return [cv2.PSNR(view.take([index]).load()[0], read(cells[index])) for index in indices]


def compare(slide: Path, pythons: dict[str, str], repeats: int, check_pixels: bool) -> None:
    """Run each contender under its interpreter, and print its median time, patches and memory."""
    runs: dict[str, list[list[float]]] = {name: [] for name in pythons}
    for repeat in range(repeats):
        with tempfile.TemporaryDirectory() as folder:
            store = Path(folder, "store")
            for name, python in pythons.items():
                if name != "LazySlide" or repeat == 0:
                    output = subprocess.check_output([python, __file__, str(slide), "--run", name, str(store)])
                    runs[name].append(json.loads(output.splitlines()[-1]))
            if check_pixels and repeat == 0:
                psnrs = measure_psnrs(slide, store)
                print(f"{slide.name}: lowest PSNR {min(psnrs):.1f} dB, far corner {psnrs[-1]:.1f} dB")
    medians = {name: np.median(rows, axis=0) for name, rows in runs.items()}
    for name, (seconds, patches, megabytes) in medians.items():
        ratio = seconds / medians["wsi-ipf"][0]
        print(f"{slide.name}: {name:10} {seconds:6.2f} s {ratio:5.1f}x {patches:5.0f} patches {megabytes:5.0f} MB")


def main() -> None:
    """Compare the contenders on each slide. With the hidden option `--run`, be one contender's process."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("slides", nargs="+", type=Path)
    parser.add_argument("--lazyslide", metavar="PYTHON", help="an interpreter that has LazySlide; it is run once")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--alone", action="store_true", help="only wsi-ipf's time and memory")
    parser.add_argument("--run", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.run:
        name, store = options.run
        seconds, count = CONTENDERS[name](options.slides[0], Path(store))
        megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        print(json.dumps([seconds, count, megabytes]))
        return

    pythons = {"wsi-ipf": sys.executable}
    if not options.alone:
        pythons["plain loop"] = sys.executable
    if options.lazyslide:
        pythons["LazySlide"] = options.lazyslide
    for slide in options.slides:
        compare(slide, pythons, options.repeats, check_pixels=not options.alone)


if __name__ == "__main__":
    main()
