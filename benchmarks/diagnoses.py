"""Several diagnoses on real patches: `python benchmarks/diagnoses.py OUTPUT COHORT...`.

Each cohort's labels become classes, named after its folder. A second study shuffles them among the cases.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

import wsi_ipf

SETTINGS = {"backbones": ["resnet18"], "arms": ["frozen", "mil", "colour"], "primary": "frozen", "views": 1}


def read_with_organ(cohort: Path) -> pd.DataFrame:
    """Read a cohort table, and put its folder's name before every case and label."""
    rows = pd.read_csv(cohort, dtype=str)
    folder = cohort.resolve().parent
    return pd.DataFrame(
        {
            "case": f"{folder.name}-" + rows["case"],
            "label": f"{folder.name} " + rows["label"],
            "path": [folder / path for path in rows["path"]],
        }
    )


def main(output: Path, *cohorts: Path) -> None:
    """Study the joined cohorts with true and with shuffled labels, and print each arm's metrics."""
    output.mkdir(parents=True, exist_ok=True)
    table = pd.concat(map(read_with_organ, cohorts))
    table.to_csv(output / "cohort.csv", index=False)
    cases = table.drop_duplicates("case")[["case", "label"]]
    shuffled_labels = np.random.default_rng(0).permutation(cases["label"])
    cases.assign(label=shuffled_labels).to_csv(output / "shuffled.csv", index=False)

    settings = SETTINGS | {"classes": sorted(set(table["label"]))}
    true = wsi_ipf.run_study(output / "cohort.csv", output / "true", **settings)
    shuffled = wsi_ipf.run_study(true.path, output / "shuffled", labels=output / "shuffled.csv", **settings)
    for results in (true, shuffled):
        print(f"\n{results.path}", *results.metrics["finding"], sep="\n")
        for run in results.metrics["results"]:
            metrics = run["case"]
            aucs = ", ".join(f"{name} {by_class['auc']:.2f}" for name, by_class in metrics["classes"].items())
            print(f"{run['name']}: accuracy {metrics['accuracy']:.2f}, mean AUC {metrics['auc']:.2f}; {aucs}")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
