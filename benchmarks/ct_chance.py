"""The four CT studies on phantoms with shuffled labels: python benchmarks/ct_chance.py FOLDER [--shuffles N]

Point labels are shuffled within each scan, and grades (with their slice labels) between scans. The nodule marks move
to candidates chosen at random, with the same kinds; chance is then a ranking of the candidates at random.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd

from classify.metrics import roc_auc
from wsi_ipf import ct
from wsi_ipf.ct.demo import write_phantom_cohorts
from wsi_ipf.ct.lungs import find_lungs
from wsi_ipf.ct.nodules.candidates import find_candidates

LIGHT = {
    "texture": {"select_features": False},
    "patterns": {"networks": ["bcnn-2d", "mstage-2.5d"]},
    "ila": {"input_px": 64, "trees": 10, "cnn_steps": 10, "fit": {"min_steps": 40}},
    "nodules": {"candidates": 30},
}


def shuffled(method: str, table: Path, folder: Path, random: np.random.Generator) -> Path:
    rows, source = pd.read_csv(table, dtype=str).fillna(""), table.parent.resolve()
    rows["path"] = [source / name for name in rows["path"]]
    folder.mkdir(parents=True, exist_ok=True)
    if method == "ila":
        rows["slices"] = [name and source / name for name in rows["slices"]]
        rows[["label", "slices"]] = random.permutation(rows[["label", "slices"]].to_numpy())
    column = {"ila": "slices", "nodules": "nodules"}.get(method, "points")
    for path, name in zip(rows["path"], rows[column] if method != "ila" else (), strict=False):
        marks = pd.read_csv(source / name)
        if method == "nodules":
            scan = ct.read_scan(path)
            found = find_candidates(scan, find_lungs(scan), LIGHT[method]["candidates"])
            marks[["x", "y", "z"]] = random.permutation(found[["x", "y", "z"]].to_numpy())[: len(marks)]
            marks["diameter_mm"] = 4
        marks.assign(label=random.permutation(marks["label"])).to_csv(folder / name, index=False)
    kept = ["case", "path", column, "label"] if method == "ila" else ["case", "path", column]
    rows[kept].to_csv(folder / "table.csv", index=False)
    return folder / "table.csv"


def figures(method: str, results) -> dict[str, float]:
    found = results.metrics.get("results", {})
    if method == "ila":
        return {"ila AUC (1/2)": found["3-2-forest"]["auc"]["value"]}
    if method == "nodules":
        findings, nodules = results.tables["findings"], results.tables["nodules"]
        return {
            "nodules AUC (1/2)": roc_auc(findings["outcome"] == "hit", findings["probability"], findings["fold"]),
            "ground glass AUC (1/2)": roc_auc(
                nodules["label"] == "ground glass", nodules["ground_glass"], nodules["fold"]
            ),
        }
    chance = f"1/{len(results.metrics['classes'])}"
    return {f"{method} SN ({chance})": found["cross-validated"][results.metrics["primary"]]["sn"]["value"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--shuffles", type=int, default=4)
    options, rows = parser.parse_args(), []
    tables = write_phantom_cohorts(options.folder / "phantoms")
    for seed in range(options.shuffles):
        rows.append({})
        for method, settings in LIGHT.items():
            folder = options.folder / f"{method}-{seed}"
            table = shuffled(method, tables[method], folder, np.random.default_rng(seed))
            rows[-1] |= figures(
                method, ct.run_study(method, table, folder / "out", preset="quick", folds=2, **settings)
            )
        print({name: round(value, 3) for name, value in rows[-1].items()}, flush=True)
    print("mean:", pd.DataFrame(rows).mean().round(3).to_dict())


if __name__ == "__main__":
    main()
