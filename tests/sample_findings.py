"""Slides with known findings, and their outlines."""

import json

import numpy as np
import shapely
from sample_data import PINK, PURPLE, stain_texture, tissue_on_glass, write_table

from wsi_ipf.pathology.demo.slides import write_svs

MPP = 7.7  # a patch is 64 px, and a square 8
TISSUE_BOX = (64, 64, 320, 192)
LILAC = (205, 175, 225)
FOCUS_RADIUS = 125 / MPP
FINDINGS_SETTINGS = {
    "preset": "quick",
    "pretrained": False,
    "backbones": ["test_resnet"],
    "tiling": {"size": 64},
    "folds": 2,
}


def write_outlined_slide(path, seed, fibrosis_px):
    """Write pink lung with purple fibrosis and two lilac foci of 250 µm, and return the shapes, outermost first."""
    rng = np.random.default_rng(seed)
    x, y, width, height = TISSUE_BOX
    pixels = tissue_on_glass(460, 330, TISSUE_BOX, seed, PINK, grain=3)
    foci = [shapely.Point(x + 30 + 60 * n + rng.integers(20), y + rng.integers(25, 165)) for n in (0, 3)]
    shapes = [("lung", shapely.box(x, y, x + width, y + height)), ("fibrosis", shapely.box(x, y, x + fibrosis_px, 256))]
    shapes += [("focus", centre.buffer(FOCUS_RADIUS)) for centre in foci]
    rows, columns = np.mgrid[:330, :460] + 0.5
    for index, (name, shape) in enumerate(shapes[1:]):
        inside = shapely.contains_xy(shape, columns, rows)
        pixels[inside] = stain_texture(460, 330, [seed, index], PURPLE if name == "fibrosis" else LILAC, 3)[inside]
    write_svs(path, pixels, MPP)
    return shapes


def write_outlines(path, shapes):
    """Write (name, shape) pairs as QuPath's GeoJSON, and return the file's name."""
    features = [
        {"type": "Feature", "geometry": shape.__geo_interface__, "properties": {"classification": {"name": name}}}
        for name, shape in shapes
    ]
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}), encoding="utf-8")
    return path.name


def true_shares(shapes):
    """Return each finding's share of the first shape. Later shapes cover earlier ones."""
    shares = {}
    covered = shapely.Polygon()
    for name, shape in reversed(shapes):
        shares[name] = shares.get(name, 0) + shape.difference(covered).area / shapes[0][1].area
        covered = covered.union(shape)
    return shares


def write_outlined_cohort(folder, cases=6, outlined=4, seed=0):
    """Write slides whose fibrosis grows with the case's number, and return their table and each case's shapes."""
    folder.mkdir(parents=True, exist_ok=True)
    shapes = {
        f"c{n}": write_outlined_slide(folder / f"c{n}.svs", seed + n, 60 + 200 * n // cases) for n in range(cases)
    }
    return write_outlined_table(folder / "cohort.csv", shapes, outlined), shapes


def write_outlined_table(path, shapes, outlined=4, labels=None):
    """Write a cohort table, and beside it region files for the first `outlined` cases."""
    rows = []
    for index, (case, case_shapes) in enumerate(shapes.items()):
        file = write_outlines(path.with_name(f"{path.stem}-{case}.geojson"), case_shapes) if index < outlined else ""
        rows.append((case, f"{case}.svs", file, *([labels[index]] if labels else [])))
    return write_table(path, rows, ("case", "path", "findings", *(["label"] if labels else [])))
