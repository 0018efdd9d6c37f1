"""What pooling the generators costs: python benchmarks/pooling.py FOLDER [--cohorts N]

Drawn cohorts of 12 + 12 cases, each with a tint of its own and a random label. An honest arm averages an AUC of 0.5.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

import wsi_ipf

CASES, PATCHES, SIDE = 24, 8, 16
# Fine-tuning is light, as in the paper, so that what pretraining taught survives it.
SETTINGS = {
    "preset": "quick",
    "arms": ["gan", "pooled-gan"],
    "folds": 3,
    "backbones": ["test_resnet"],
    "pretrained": False,
    "input_px": SIDE,
    "drawn": True,
    "tiling": {"size": SIDE},
    "synthetic_per_class": 1000,
    "generator": {"model": "stylegan", "resolution": 4, "images": 24_000, "batch": 32, "augment": 0, "penalty": 0.01},
    "pretrain": {"epochs": 3, "learning_rate": 5e-3},
    "finetune": {"epochs": 3, "min_steps": 1, "learning_rate": 5e-4},
}


def draw_cohort(folder: Path, seed: int) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    random, rows = np.random.default_rng(seed), []
    for case, label in enumerate(random.permutation(["IPF", "NSIP"] * (CASES // 2))):
        tint = random.uniform(40, 215, 3)
        for number in range(PATCHES):
            pixels = random.normal(tint, 24, (SIDE, SIDE, 3)).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(folder / f"{case}-{number}.png")
            rows.append({"case": case, "label": label, "path": f"{case}-{number}.png"})
    pd.DataFrame(rows).to_csv(folder / "cohort.csv", index=False)
    return folder / "cohort.csv"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--cohorts", type=int, default=5)
    options, areas = parser.parse_args(), []
    for seed in range(options.cohorts):
        folder = options.folder / str(seed)
        metrics = wsi_ipf.run_study(draw_cohort(folder, seed), folder / "study", **SETTINGS).metrics
        areas.append({run["arm"]: round(run["case"]["auc"], 3) for run in metrics["results"]})
        print(f"cohort {seed}: {areas[-1]}", flush=True)
    print(f"mean: {pd.DataFrame(areas).mean().round(3).to_dict()}")


if __name__ == "__main__":
    main()
