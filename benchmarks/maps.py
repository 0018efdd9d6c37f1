"""Maps on real tissue: python benchmarks/maps.py DATA FOLDER [--mosaics N] [--seed N] [--config FILE]

DATA holds colon/ and lung/, each with a cohort.csv of 224 px patches, which are laid into slides at 2.2 µm a pixel.
The default model learns from slides of 12 + 12 cases, and every measurement is on other cases.

- colon: carcinoma is set into benign colon, in shapes about a patch wide. It prints the AUC by pixel of the maps and of
  the patches' squares, and the share of the glass that is painted.
- lung: each case's tissue is scored whole, shifted against the grid, and cut into four pieces. It prints how far the
  case's probability moves. Lung is used because its cases are hard, and their probabilities far from 0 and 1.
"""

import argparse
import re
import time
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import tifffile
from PIL import Image
from sklearn.metrics import roc_auc_score

import wsi_ipf
from wsi_ipf.pathology.demo.slides import GLASS, write_svs

MPP = 2.2
TILE_PX = 224  # as wide as a patch
TRAINING_CASES = 12  # of each label
POSITIVE = "adenocarcinoma"
SHAPES = 3  # of carcinoma in each mosaic
GAP_PX = 150  # between the pieces


def split_cases(table: Path, rng: np.random.Generator) -> tuple[dict, dict]:
    """Return the training cases and the others, each as {label: {case: its patches' files}}."""
    training = {}
    unseen = {}
    for label, rows in pd.read_csv(table).groupby("label"):
        files = {case: [table.parent / name for name in group["path"]] for case, group in rows.groupby("case")}
        cases = rng.permutation(list(files))
        training[label] = {case: files[case] for case in cases[:TRAINING_CASES]}
        unseen[label] = {case: files[case] for case in cases[TRAINING_CASES:]}
    return training, unseen


def lay_tiles(files: list[Path], rows: int, columns: int) -> np.ndarray:
    """Return a block of patches. If there are too few, they come again turned by a quarter."""
    tiles = []
    for index in range(rows * columns):
        turns, position = divmod(index, len(files))
        tiles.append(np.rot90(np.asarray(Image.open(files[position]).convert("RGB")), turns))
    return np.vstack([np.hstack(tiles[row * columns : (row + 1) * columns]) for row in range(rows)])


def place_on_glass(image: np.ndarray, x: int, y: int, fill: int = GLASS) -> np.ndarray:
    """Return a slide of whole patches, with the image at this corner."""
    bottom, right = (TILE_PX + -(start + side) % TILE_PX for start, side in zip((y, x), image.shape, strict=False))
    margins = [(y, bottom), (x, right), (0, 0)]
    return np.pad(image, margins[: image.ndim], constant_values=fill)


def write_slide(path: Path, pixels: np.ndarray) -> Path:
    """Write a slide unless it is there, as a new file would be tiled again."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if not path.exists():
        write_svs(path, pixels, MPP)
    return path


def train_model(folder: Path, cases: dict, config: Path | None, rng: np.random.Generator) -> Path:
    """Study the default model on a slide of each case, whose tissue lies off the grid, and return the model."""
    rows = []
    for label, files_by_case in cases.items():
        for case, files in files_by_case.items():
            pixels = place_on_glass(lay_tiles(files, 2, 3), *rng.integers(TILE_PX, size=2))
            rows.append((case, label, write_slide(folder / f"{case}.svs", pixels).name))
    pd.DataFrame(rows, columns=["case", "label", "path"]).to_csv(folder / "cohort.csv", index=False)
    study = wsi_ipf.run_study(folder / "cohort.csv", folder / "out", config=config, positive=POSITIVE, arms=["frozen"])
    return study.path / "model"


def draw_mosaic(benign: list[Path], carcinoma: list[Path], rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return a slide of benign colon with ovals of carcinoma, and its truth: 0 is glass, 1 benign and 2 carcinoma."""
    pixels = lay_tiles(benign, 3, 4)
    is_carcinoma = np.zeros(pixels.shape[:2], np.uint8)
    for _ in range(SHAPES):
        centre = rng.uniform(TILE_PX / 2, np.subtract(pixels.shape[1::-1], TILE_PX / 2))
        axes = TILE_PX * rng.uniform(0.8, 1.4, 2)
        cv2.ellipse(is_carcinoma, (tuple(centre), tuple(axes), rng.uniform(0, 180)), (1,), -1)
    pixels = np.where(is_carcinoma[..., None], lay_tiles(carcinoma, 3, 4), pixels)
    corner = rng.integers(TILE_PX // 4, TILE_PX, size=2)
    return place_on_glass(pixels, *corner), place_on_glass(is_carcinoma + 1, *corner, fill=0)


def read_map(path: Path, shape: tuple[int, int]) -> np.ndarray:
    """Read a map of probabilities at the slide's own resolution."""
    with tifffile.TiffFile(path) as file:
        downsample = float(re.search(r'PhysicalSizeX="([\d.]+)"', file.ome_metadata)[1]) / MPP
        values = file.asarray()
    rows, columns = ((np.arange(side) / downsample + 1e-6).astype(int) for side in shape)
    return values[np.ix_(rows, columns)]


def measure_maps(data: Path, folder: Path, mosaics: int, config: Path | None, rng: np.random.Generator) -> None:
    """Print the AUC by pixel on mosaics of unseen colon cases, and how much of the glass is painted."""
    training, unseen = split_cases(data / "colon/cohort.csv", rng)
    model = train_model(folder / "training", training, config, rng)
    truths = {}
    pairs = zip(unseen["benign"].values(), unseen[POSITIVE].values(), strict=True)
    for number, (benign, carcinoma) in enumerate(list(pairs)[:mosaics], 1):
        pixels, truths[f"mosaic-{number:02d}"] = draw_mosaic(benign, carcinoma, rng)
        write_slide(folder / f"mosaics/mosaic-{number:02d}.svs", pixels)
    results = wsi_ipf.predict(model, [folder / f"mosaics/{name}.svs" for name in truths], folder / "scored")

    samples = []
    for name, truth in truths.items():
        tokens = read_map(results.path / f"overlays/{name}.probability.ome.tif", truth.shape)
        squares = np.full(truth.shape, np.nan)
        for row in results.patches[results.patches["slide"] == name].itertuples():
            squares[row.y : row.y + row.size, row.x : row.x + row.size] = row.probability
        images = {"truth": truth, "tokens": tokens, "squares": squares}
        samples.append(pd.DataFrame({key: image[::3, ::3].ravel() for key, image in images.items()}).assign(slide=name))
    pixels = pd.concat(samples)
    tissue = pixels[pixels["truth"] > 0]
    for kind in ("tokens", "squares"):
        scored = tissue.dropna(subset=kind)
        pooled = roc_auc_score(scored["truth"] == 2, scored[kind])
        within = [roc_auc_score(rows["truth"] == 2, rows[kind]) for _, rows in scored.groupby("slide")]
        painted = pixels[kind][pixels["truth"] == 0].notna().mean()
        print(
            f"{kind}: AUC by pixel {np.mean(within):.3f} within a mosaic (lowest {min(within):.2f}), {pooled:.3f} "
            f"pooled; {len(scored) / len(tissue):.1%} of the tissue and {painted:.2%} of the glass painted"
        )


def measure_stability(data: Path, folder: Path, cases: int, config: Path | None, rng: np.random.Generator) -> None:
    """Print how far a lung case's probability moves when its tissue is shifted, or cut into four."""
    training, unseen = split_cases(data / "lung/cohort.csv", rng)
    model = train_model(folder / "training", training, config, rng)
    slides = []
    for files_by_case in unseen.values():
        for case, files in list(files_by_case.items())[: cases // len(unseen)]:
            block = lay_tiles(files, 4, 4)
            middle = len(block) // 2
            pieces = np.insert(np.insert(block, [middle] * GAP_PX, GLASS, 0), [middle] * GAP_PX, GLASS, 1)
            for layout, image in {"whole": block, "shifted": block, "cut": pieces}.items():
                pixels = place_on_glass(image, *rng.integers(TILE_PX, size=2))
                slides.append(write_slide(folder / f"layouts/{case}.{layout}.svs", pixels))
    scored = wsi_ipf.predict(model, slides, folder / "scored").cases
    scored[["case", "layout"]] = scored["case"].str.rsplit(".", n=1, expand=True)
    table = scored.pivot(index="case", columns="layout", values="probability")
    print(f"{len(table)} cases, with probabilities from {table['whole'].min():.2f} to {table['whole'].max():.2f}")
    for layout in ("shifted", "cut"):
        moved = (table[layout] - table["whole"]).abs()
        print(f"{layout}: the probability moves by {moved.mean():.3f} on average, and {moved.max():.3f} at most")


def main() -> None:
    """Run the measurements."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tissues", default="colon,lung")
    parser.add_argument("--mosaics", type=int, default=12, help="The number of mosaics, and of lung cases.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--config", type=Path, help="Settings of the study, such as ignore_glass = false.")
    options = parser.parse_args()
    for tissue in options.tissues.split(","):
        started = time.process_time()
        measure = {"colon": measure_maps, "lung": measure_stability}[tissue]
        folder = options.folder / f"{tissue}-{options.seed}"
        measure(options.data, folder, options.mosaics, options.config, np.random.default_rng(options.seed))
        print(f"{tissue}: {time.process_time() - started:.0f} CPU-s", flush=True)


if __name__ == "__main__":
    main()
