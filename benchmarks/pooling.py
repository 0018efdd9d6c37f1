"""What pooling the generators costs: python benchmarks/pooling.py FOLDER [--cohorts N]

Drawn cohorts of 12 + 12 cases, each with a tint of its own and a random label. An honest arm averages an AUC of 0.5.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

import wsi_ipf

CASES = 24
PATCHES_PER_CASE = 8
PATCH_PX = 16
# Fine-tuning is light, as in the paper, so that what pretraining taught survives it.
SETTINGS = {
    "preset": "quick",
    "arms": ["gan", "pooled-gan"],
    "folds": 3,
    "backbones": ["test_resnet"],
    "pretrained": False,
    "input_px": PATCH_PX,
    "drawn": True,
    "tiling": {"size": PATCH_PX},
    "synthetic_per_class": 1000,
    "generator": {"model": "stylegan", "resolution": 4, "images": 24_000, "batch": 32, "augment": 0, "penalty": 0.01},
    "pretrain": {"epochs": 3, "learning_rate": 5e-3},
    "finetune": {"epochs": 3, "min_steps": 1, "learning_rate": 5e-4},
}


def draw_cohort(folder: Path, seed: int) -> Path:
    """Write a cohort of tinted noise patches, and return its table."""
    folder.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(seed)
    rows = []
    for case, label in enumerate(rng.permutation(["IPF", "NSIP"] * (CASES // 2))):
        tint = rng.uniform(40, 215, 3)
        for index in range(PATCHES_PER_CASE):
            name = f"{case}-{index}.png"
            pixels = rng.normal(tint, 24, (PATCH_PX, PATCH_PX, 3)).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(folder / name)
            rows.append({"case": case, "label": label, "path": name})
    pd.DataFrame(rows).to_csv(folder / "cohort.csv", index=False)
    return folder / "cohort.csv"


def main() -> None:
    """Study each cohort, and print each arm's AUCs and their mean."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--cohorts", type=int, default=5)
    options = parser.parse_args()
    rows = []
    for seed in range(options.cohorts):
        folder = options.folder / str(seed)
        metrics = wsi_ipf.run_study(draw_cohort(folder, seed), folder / "study", **SETTINGS).metrics
        aucs = {run["arm"]: round(run["case"]["auc"], 3) for run in metrics["results"]}
        rows.append(aucs)
        print(f"cohort {seed}: {aucs}", flush=True)
    print(f"mean: {pd.DataFrame(rows).mean().round(3).to_dict()}")


if __name__ == "__main__":
    main()
