"""The four CT studies on phantoms with shuffled labels: python benchmarks/ct_chance.py FOLDER [--shuffles N]

Point labels are shuffled within each scan, and grades (with their slice labels) between scans. The annotated nodules
move to random candidates, and keep their kinds; chance is then a ranking of the candidates at random.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from classify.metrics import roc_auc
from wsi_ipf import ct
from wsi_ipf.ct.demo import write_phantom_cohorts
from wsi_ipf.ct.lungs import find_lungs
from wsi_ipf.ct.nodules.candidates import find_candidates

LIGHT_SETTINGS: dict[str, dict[str, Any]] = {
    "texture": {"select_features": False},
    "patterns": {"networks": ["bcnn-2d", "mstage-2.5d"]},
    "ila": {"input_px": 64, "trees": 10, "cnn_steps": 10, "fit": {"min_steps": 40}},
    "nodules": {"candidates": 30},
}


def move_to_random_candidates(nodules: pd.DataFrame, scan_path: Path, rng: np.random.Generator) -> None:
    """Move a scan's annotated nodules onto random candidates of the nodule search, in place."""
    scan = ct.read_scan(scan_path)
    candidates = find_candidates(scan, find_lungs(scan), LIGHT_SETTINGS["nodules"]["candidates"])
    nodules[["x", "y", "z"]] = rng.permutation(candidates[["x", "y", "z"]].to_numpy())[: len(nodules)]
    nodules["diameter_mm"] = 4


def write_shuffled_cohort(method: str, table: Path, folder: Path, rng: np.random.Generator) -> Path:
    """Write a copy of a method's cohort table with its labels shuffled, and return the copy's path."""
    source = table.parent.resolve()
    rows = pd.read_csv(table, dtype=str).fillna("")
    rows["path"] = [source / name for name in rows["path"]]
    folder.mkdir(parents=True, exist_ok=True)
    if method == "ila":
        rows["slices"] = [source / name if name else "" for name in rows["slices"]]
        rows[["label", "slices"]] = rng.permutation(rows[["label", "slices"]].to_numpy())
        columns = ["case", "path", "slices", "label"]
    else:
        column = "nodules" if method == "nodules" else "points"
        for scan_path, name in zip(rows["path"], rows[column], strict=True):
            annotations = pd.read_csv(source / name)
            if method == "nodules":
                move_to_random_candidates(annotations, scan_path, rng)
            annotations["label"] = rng.permutation(annotations["label"])
            annotations.to_csv(folder / name, index=False)
        columns = ["case", "path", column]
    rows[columns].to_csv(folder / "table.csv", index=False)
    return folder / "table.csv"


def headline_metrics(method: str, results: Any) -> dict[str, float]:
    """Return a study's main metrics, under names that give each one's value by chance."""
    if method == "ila":
        return {"ila AUC (1/2)": results.metrics["results"]["3-2-forest"]["auc"]["value"]}
    if method == "nodules":
        findings = results.tables["findings"]
        nodules = results.tables["nodules"]
        is_ground_glass = nodules["label"] == "ground glass"
        return {
            "nodules AUC (1/2)": roc_auc(findings["outcome"] == "hit", findings["probability"], findings["fold"]),
            "ground glass AUC (1/2)": roc_auc(is_ground_glass, nodules["ground_glass"], nodules["fold"]),
        }
    chance = f"1/{len(results.metrics['classes'])}"
    primary = results.metrics["results"]["cross-validated"][results.metrics["primary"]]
    return {f"{method} SN ({chance})": primary["sn"]["value"]}


def main() -> None:
    """Run every method on each shuffle, and print the metrics and their means."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--shuffles", type=int, default=4)
    options = parser.parse_args()
    tables = write_phantom_cohorts(options.folder / "phantoms")
    rows = []
    for seed in range(options.shuffles):
        metrics: dict[str, float] = {}
        for method, settings in LIGHT_SETTINGS.items():
            folder = options.folder / f"{method}-{seed}"
            table = write_shuffled_cohort(method, tables[method], folder, np.random.default_rng(seed))
            results = ct.run_study(method, table, folder / "out", preset="quick", folds=2, **settings)
            metrics |= headline_metrics(method, results)
        rows.append(metrics)
        print({name: round(value, 3) for name, value in metrics.items()}, flush=True)
    print("mean:", pd.DataFrame(rows).mean().round(3).to_dict())


if __name__ == "__main__":
    main()
