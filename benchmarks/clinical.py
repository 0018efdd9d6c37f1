"""Clinical arms on real patches: python benchmarks/clinical.py COHORT FOLDER --positive LABEL [--draws N]

The covariates are simulated. Age and FVC differ between the classes by an effect size, sex does not, and a tenth of
the values are missing. Every study after the first is a second question of its store.
"""

import argparse
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

import wsi_ipf

SETTINGS = {"preset": "quick", "arms": ["frozen"], "input_px": 112, "discriminant": True}


class Question(NamedTuple):
    """A way of simulating the patients' table."""

    effect_size: float  # the covariates' difference between the classes, in standard deviations
    shuffled: bool  # whether the labels are shuffled before the covariates are drawn


QUESTIONS = {
    "slides alone tell": Question(0, shuffled=False),
    "both tell": Question(0.7, shuffled=False),
    "covariates alone tell": Question(0.7, shuffled=True),
    "random labels": Question(0, shuffled=True),
}


def simulate_patients(labels: pd.Series, positive: str, question: Question, seed: int) -> pd.DataFrame:
    """Return a table of each case's label, age, FVC and sex. `labels` is indexed by case."""
    rng = np.random.default_rng(seed)
    case_labels = rng.permutation(labels) if question.shuffled else labels.to_numpy()
    table = pd.DataFrame({"case": labels.index, "label": case_labels})
    shift = question.effect_size * (table["label"] == positive)
    covariates = pd.DataFrame(
        {
            "age": rng.normal(62 + 8 * shift, 8).round(),
            "fvc": rng.normal(80 - 15 * shift, 15).round(1),
            "sex": rng.choice(["M", "F"], len(table)),
        }
    )
    missing = rng.random(covariates.shape) < 0.1
    return table.join(covariates.mask(missing))


def main() -> None:
    """Run the studies, and print each arm's mean AUC for each question."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cohort", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--positive", required=True)
    parser.add_argument("--draws", type=int, default=3)
    options = parser.parse_args()

    settings = SETTINGS | {"positive": options.positive}
    first_study = options.folder / "first"
    labels = wsi_ipf.run_study(options.cohort, first_study, **settings).cases.set_index("case")["label"]
    print(f"first study: {time.process_time():.0f} CPU-seconds", flush=True)

    table = options.folder / "patients.csv"
    rows = []
    for name, question in QUESTIONS.items():
        for seed in range(options.draws):
            started = time.process_time()
            simulate_patients(labels, options.positive, question, seed).to_csv(table, index=False)
            output = options.folder / f"{name} {seed}"
            results = wsi_ipf.run_study(first_study, output, labels=table, covariates=["age", "sex", "fvc"], **settings)
            aucs = {run["arm"]: run["case"]["auc"] for run in results.metrics["results"]}
            rows.append({"question": name, **aucs, "CPU-seconds": time.process_time() - started})
    print(pd.DataFrame(rows).groupby("question", sort=False).mean().round(2).to_string())


if __name__ == "__main__":
    main()
