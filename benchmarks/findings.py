"""Shares on real tissue: python benchmarks/findings.py DATA FOLDER [--kinds A,B] [--seed N] [--backbone NAME]

DATA holds colon/ and lung/, each with a cohort.csv of 224 px patches. Each of 12 mosaics is made of cases of its own,
and 8 have outlines. Every mosaic is mapped by a model that saw none of its cases.
"""

import argparse
import json
import time
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import pandas as pd
import shapely
from PIL import Image

import wsi_ipf
from wsi_ipf.pathology.demo.slides import GLASS, write_svs

MOSAICS = 12
OUTLINED_MOSAICS = 8
TILES_ACROSS = 5
TILE_PX = 224
FOCUS_UM = 250
# Each tissue's folder in DATA, and its labels there.
TISSUES = {
    "benign": ("colon", ["benign"]),
    "carcinoma": ("colon", ["adenocarcinoma"]),
    "lung": ("lung", ["adenocarcinoma", "squamous"]),
    "glandular": ("lung", ["adenocarcinoma"]),
    "squamous": ("lung", ["squamous"]),
}
Shapes = list[tuple[str, shapely.Geometry]]  # each with its tissue; later shapes lie over earlier ones


class MosaicKind(NamedTuple):
    """A way of laying out and outlining mosaics."""

    tissues: tuple[str, ...]
    mpp: float  # which sets a tile's width
    scattered: bool = False  # otherwise each tissue's tiles lie together
    foci: str | None = None  # the tissue of discs that are laid over the tiles
    unoutlined: str | None = None  # a tissue that nobody outlines
    examples: bool = False  # only a third of the tiles is outlined


KINDS = {
    "blocks": MosaicKind(("benign", "carcinoma"), 2.2),
    "scattered": MosaicKind(("benign", "carcinoma", "lung"), 1.6, scattered=True),
    "foci": MosaicKind(("benign", "carcinoma"), 2.0, foci="lung"),
    "small tiles": MosaicKind(("benign", "lung"), 1.1, scattered=True),
    "examples": MosaicKind(("benign", "carcinoma", "lung"), 2.5, examples=True),
    "rest": MosaicKind(("benign", "lung"), 1.8, foci="carcinoma", unoutlined="benign"),
    "lung types": MosaicKind(("glandular", "squamous"), 2.2),
}


def deal_patches(data: Path, tissue: str, rng: np.random.Generator) -> list[list[Path]]:
    """Return each mosaic's shuffled patches of a tissue, from two cases that no other mosaic has."""
    folder, labels = TISSUES[tissue]
    table = pd.read_csv(data / folder / "cohort.csv")
    table = table[table["label"].isin(labels)]
    case_pairs = rng.permutation(table["case"].unique())[: 2 * MOSAICS].reshape(-1, 2)
    patches_by_mosaic = []
    for cases in case_pairs:
        names = rng.permutation(table["path"][table["case"].isin(cases)])
        patches_by_mosaic.append([data / folder / name for name in names])
    return patches_by_mosaic


def draw_mosaic(
    kind: MosaicKind, patches: dict[str, list[Path]], rng: np.random.Generator
) -> tuple[np.ndarray, Shapes]:
    """Lay tiles on glass, off the patch grid, and return the pixels and the shapes. `patches` is used up."""
    corner = int(rng.integers(100, 200))
    side = TILES_ACROSS * TILE_PX
    pixels = np.full((side + 500, side + 500, 3), GLASS, np.uint8)
    shares = rng.dirichlet([2] * len(kind.tissues))
    tissues = rng.choice(kind.tissues, TILES_ACROSS**2, p=shares)
    if not kind.scattered:
        tissues.sort()
    shapes: Shapes = []
    for index, tissue in enumerate(tissues):
        if not patches[tissue]:
            tissue = max(kind.tissues, key=lambda name: len(patches[name]))
        y, x = corner + TILE_PX * np.array(divmod(index, TILES_ACROSS))
        pixels[y : y + TILE_PX, x : x + TILE_PX] = Image.open(patches[tissue].pop()).convert("RGB")
        shapes.append((str(tissue), shapely.box(x, y, x + TILE_PX, y + TILE_PX)))

    if kind.foci:
        radius = round(FOCUS_UM / kind.mpp / 2)
        diameter = 2 * radius
        disc = cv2.circle(np.zeros((diameter, diameter), np.uint8), (radius, radius), radius, (1,), -1) > 0
        for path in patches[kind.foci][: rng.integers(2, 13)]:
            x, y = corner + rng.integers(side - diameter, size=2)
            source = np.asarray(Image.open(path).convert("RGB"))[:diameter, :diameter]
            pixels[y : y + diameter, x : x + diameter][disc] = source[disc]
            shapes.append((kind.foci, shapely.Point(x + radius, y + radius).buffer(radius)))
    return pixels, shapes


def true_shares(shapes: Shapes) -> pd.Series:
    """Return each tissue's share of the visible area."""
    areas: dict[str, float] = {}
    covered = shapely.Polygon()
    for tissue, shape in reversed(shapes):
        areas[tissue] = areas.get(tissue, 0) + shape.difference(covered).area
        covered = covered.union(shape)
    return pd.Series(areas) / covered.area


def write_cohort(data: Path, folder: Path, kind: MosaicKind, seed: int) -> pd.DataFrame:
    """Write the mosaics, their outlines and cohort.csv, and return the true shares (mosaics x tissues)."""
    folder.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(seed)
    patches = {tissue: deal_patches(data, tissue, rng) for tissue in (*kind.tissues, kind.foci) if tissue}
    rows = []
    shares = {}
    for index in range(MOSAICS):
        name = f"mosaic-{index + 1:02d}"
        pixels, shapes = draw_mosaic(kind, {tissue: by_mosaic[index] for tissue, by_mosaic in patches.items()}, rng)
        if not (folder / f"{name}.svs").exists():  # a new file would be tiled again
            write_svs(folder / f"{name}.svs", pixels, kind.mpp)
        outlined_shapes = shapes[::3] if kind.examples else shapes
        features = [
            {"type": "Feature", "geometry": shape.__geo_interface__, "properties": {"classification": {"name": tissue}}}
            for tissue, shape in outlined_shapes
            if tissue != kind.unoutlined
        ]
        (folder / f"{name}.geojson").write_text(json.dumps(features))
        outlines = f"{name}.geojson" if index < OUTLINED_MOSAICS else ""
        rows.append({"case": name, "path": f"{name}.svs", "findings": outlines})
        shares[name] = true_shares(shapes).rename({kind.unoutlined: "other"})
    pd.DataFrame(rows).to_csv(folder / "cohort.csv", index=False)
    return pd.DataFrame(shares).T.fillna(0)


def main() -> None:
    """Study each kind of mosaic, and print the errors of the estimated shares in percentage points."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--kinds", default=",".join(KINDS))
    parser.add_argument("--seed", type=int, default=1, help="The method was chosen on seeds 0 and 1.")
    parser.add_argument("--backbone")
    options = parser.parse_args()
    for name in options.kinds.split(","):
        kind = KINDS[name]
        folder = options.folder / f"{name}-{options.seed}"
        targets = write_cohort(options.data, folder, kind, options.seed)
        started = time.process_time()
        results = wsi_ipf.study_findings(folder / "cohort.csv", folder / "out", backbone=options.backbone)

        shares = results.tables["slides"].set_index("case").filter(like="_share")
        shares = shares.rename(columns=lambda column: column.removesuffix("_share"))
        errors = 100 * shares.sub(targets, fill_value=0)
        within = int((errors.abs().max(axis=1) <= 5).sum())
        foci = ""
        if kind.foci:
            foci = f"; foci {100 * targets[kind.foci].mean():.1f}%, bias {errors[kind.foci].mean():+.1f}"
        print(
            f"{name}: mean error {errors.abs().mean(axis=None):.1f} points, largest {errors.abs().max(axis=None):.1f}, "
            f"{within} of {MOSAICS} mosaics within 5{foci}; unoutlined tissue {results.metrics['unoutlined']}; "
            f"{time.process_time() - started:.0f} CPU-s",
            flush=True,
        )


if __name__ == "__main__":
    main()
