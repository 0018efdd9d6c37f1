"""Slides with known findings, and their outlines."""

import json

import numpy as np
import shapely
from sample_data import PINK, PURPLE, stain_texture, tissue_on_glass, write_table

from wsi_ipf.pathology.demo.slides import write_svs

MPP, TISSUE_BOX, LILAC = 7.7, (64, 64, 320, 192), (205, 175, 225)  # a patch is 64 px, and a square 8
FOCUS_RADIUS = 125 / MPP
FINDINGS_SETTINGS = {
    "preset": "quick",
    "pretrained": False,
    "backbones": ["test_resnet"],
    "tiling": {"size": 64},
    "folds": 2,
}


def write_outlined_slide(path, seed, fibrosis_px):
    """Pink lung, purple fibrosis on its left, and two lilac foci of 250 µm. Returns the shapes, outermost first."""
    random, (x, y, width, height) = np.random.default_rng(seed), TISSUE_BOX
    pixels = tissue_on_glass(460, 330, TISSUE_BOX, seed, PINK, grain=3)
    foci = [shapely.Point(x + 30 + 60 * n + random.integers(20), y + random.integers(25, 165)) for n in (0, 3)]
    shapes = [("lung", shapely.box(x, y, x + width, y + height)), ("fibrosis", shapely.box(x, y, x + fibrosis_px, 256))]
    shapes += [("focus", centre.buffer(FOCUS_RADIUS)) for centre in foci]
    rows, columns = np.mgrid[:330, :460] + 0.5
    for number, (name, shape) in enumerate(shapes[1:]):
        inside = shapely.contains_xy(shape, columns, rows)
        pixels[inside] = stain_texture(460, 330, [seed, number], PURPLE if name == "fibrosis" else LILAC, 3)[inside]
    write_svs(path, pixels, MPP)
    return shapes


def write_outlines(path, shapes):
    features = [
        {"type": "Feature", "geometry": shape.__geo_interface__, "properties": {"classification": {"name": name}}}
        for name, shape in shapes
    ]
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}), encoding="utf-8")
    return path.name


def true_shares(shapes):
    shares, above = {}, shapely.Polygon()
    for name, shape in reversed(shapes):
        shares[name] = shares.get(name, 0) + shape.difference(above).area / shapes[0][1].area
        above = above.union(shape)
    return shares


def write_outlined_cohort(folder, cases=6, outlined=4, seed=0):
    """Fibrosis grows with the case's number. Returns the table, and each case's shapes."""
    folder.mkdir(parents=True, exist_ok=True)
    shapes = {
        f"c{n}": write_outlined_slide(folder / f"c{n}.svs", seed + n, 60 + 200 * n // cases) for n in range(cases)
    }
    return write_outlined_table(folder / "cohort.csv", shapes, outlined), shapes


def write_outlined_table(path, shapes, outlined=4, labels=None):
    """With new region files beside it, for the first cases."""
    rows = []
    for number, (case, own) in enumerate(shapes.items()):
        file = write_outlines(path.with_name(f"{path.stem}-{case}.geojson"), own) if number < outlined else ""
        rows.append((case, f"{case}.svs", file, *([labels[number]] if labels else [])))
    return write_table(path, rows, ("case", "path", "findings", *(["label"] if labels else [])))
