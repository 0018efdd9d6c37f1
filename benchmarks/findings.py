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

MOSAICS, OUTLINED, TILE_PX, FOCUS_UM = 12, 8, 224, 250
TISSUES = {
    "benign": ("colon", ["benign"]),
    "carcinoma": ("colon", ["adenocarcinoma"]),
    "lung": ("lung", ["adenocarcinoma", "squamous"]),
    "glandular": ("lung", ["adenocarcinoma"]),
    "squamous": ("lung", ["squamous"]),
}


class Kind(NamedTuple):
    tissues: tuple[str, ...]
    mpp: float  # which sets a tile's width
    scattered: bool = False  # otherwise each tissue's tiles lie together
    foci: str | None = None  # the tissue of discs that are laid over the tiles
    unoutlined: str | None = None  # a tissue that nobody outlines
    examples: bool = False  # only a third of the tiles is outlined


KINDS = {
    "blocks": Kind(("benign", "carcinoma"), 2.2),
    "scattered": Kind(("benign", "carcinoma", "lung"), 1.6, scattered=True),
    "foci": Kind(("benign", "carcinoma"), 2.0, foci="lung"),
    "small tiles": Kind(("benign", "lung"), 1.1, scattered=True),
    "examples": Kind(("benign", "carcinoma", "lung"), 2.5, examples=True),
    "rest": Kind(("benign", "lung"), 1.8, foci="carcinoma", unoutlined="benign"),
    "lung types": Kind(("glandular", "squamous"), 2.2),
}


def patches_of(data: Path, tissue: str, random: np.random.Generator) -> list[list[Path]]:
    """For each mosaic, from two cases that no other has."""
    folder, labels = TISSUES[tissue]
    table = pd.read_csv(data / folder / "cohort.csv")
    table = table[table["label"].isin(labels)]
    pairs = random.permutation(table["case"].unique())[: 2 * MOSAICS].reshape(-1, 2)
    return [[data / folder / p for p in random.permutation(table["path"][table["case"].isin(two)])] for two in pairs]


def draw_mosaic(
    kind: Kind, patches: dict[str, list[Path]], random: np.random.Generator
) -> tuple[np.ndarray, list[tuple[str, shapely.Geometry]]]:
    """Off the patch grid, on glass. Later shapes lie over earlier ones."""
    across, corner = 5, int(random.integers(100, 200))
    pixels = np.full((across * TILE_PX + 500, across * TILE_PX + 500, 3), GLASS, np.uint8)
    wanted = random.choice(kind.tissues, across**2, p=random.dirichlet([2] * len(kind.tissues)))
    shapes = []
    for place, tissue in enumerate(wanted if kind.scattered else np.sort(wanted)):
        tissue = tissue if patches[tissue] else max(kind.tissues, key=lambda name: len(patches[name]))
        y, x = corner + TILE_PX * np.array(divmod(place, across))
        pixels[y : y + TILE_PX, x : x + TILE_PX] = Image.open(patches[tissue].pop()).convert("RGB")
        shapes.append((str(tissue), shapely.box(x, y, x + TILE_PX, y + TILE_PX)))
    radius = round(FOCUS_UM / kind.mpp / 2)
    disc = cv2.circle(np.zeros((2 * radius, 2 * radius), np.uint8), (radius, radius), radius, (1,), -1) > 0
    for path in patches[kind.foci][: random.integers(2, 13)] if kind.foci else ():
        x, y = corner + random.integers(across * TILE_PX - 2 * radius, size=2)
        source = np.asarray(Image.open(path).convert("RGB"))[: 2 * radius, : 2 * radius]
        pixels[y : y + 2 * radius, x : x + 2 * radius][disc] = source[disc]
        shapes.append((str(kind.foci), shapely.Point(x + radius, y + radius).buffer(radius)))
    return pixels, shapes


def true_shares(shapes: list[tuple[str, shapely.Geometry]]) -> pd.Series:
    areas, above = {}, shapely.Polygon()
    for tissue, shape in reversed(shapes):
        areas[tissue] = areas.get(tissue, 0) + shape.difference(above).area
        above = above.union(shape)
    return pd.Series(areas) / above.area


def write_cohort(data: Path, folder: Path, kind: Kind, seed: int) -> pd.DataFrame:
    """Returns each mosaic's true shares."""
    folder.mkdir(parents=True, exist_ok=True)
    random, rows, truths = np.random.default_rng(seed), [], {}
    pools = {tissue: patches_of(data, tissue, random) for tissue in filter(None, (*kind.tissues, kind.foci))}
    for number in range(MOSAICS):
        name = f"mosaic-{number + 1:02d}"
        pixels, shapes = draw_mosaic(kind, {tissue: pool[number] for tissue, pool in pools.items()}, random)
        if not (folder / f"{name}.svs").exists():  # a new file would be tiled again
            write_svs(folder / f"{name}.svs", pixels, kind.mpp)
        features = [
            {"type": "Feature", "geometry": shape.__geo_interface__, "properties": {"classification": {"name": tissue}}}
            for tissue, shape in (shapes[::3] if kind.examples else shapes)
            if tissue != kind.unoutlined
        ]
        (folder / f"{name}.geojson").write_text(json.dumps(features))
        rows.append({"case": name, "path": f"{name}.svs", "findings": f"{name}.geojson" if number < OUTLINED else ""})
        truths[name] = true_shares(shapes).rename({kind.unoutlined: "other"})
    pd.DataFrame(rows).to_csv(folder / "cohort.csv", index=False)
    return pd.DataFrame(truths).T.fillna(0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--kinds", default=",".join(KINDS))
    parser.add_argument("--seed", type=int, default=1, help="The constants were chosen on seed 0.")
    parser.add_argument("--backbone")
    given = parser.parse_args()
    for name in given.kinds.split(","):
        folder, kind = given.folder / f"{name}-{given.seed}", KINDS[name]
        truth, started = write_cohort(given.data, folder, kind, given.seed), time.process_time()
        results = wsi_ipf.study_findings(folder / "cohort.csv", folder / "out", backbone=given.backbone)
        shares = results.tables["slides"].set_index("case").filter(like="_share")
        errors = 100 * shares.rename(columns=lambda column: column.removesuffix("_share")).sub(truth, fill_value=0)
        within = int((errors.abs().max(axis=1) <= 5).sum())
        foci = f"; foci {100 * truth[kind.foci].mean():.1f}%, bias {errors[kind.foci].mean():+.1f}" if kind.foci else ""
        print(
            f"{name}: mean error {errors.abs().mean(axis=None):.1f} points, largest {errors.abs().max(axis=None):.1f}, "
            f"{within} of {MOSAICS} mosaics within 5{foci}; unoutlined tissue {results.metrics['unoutlined']}; "
            f"{time.process_time() - started:.0f} CPU-s",
            flush=True,
        )


if __name__ == "__main__":
    main()
