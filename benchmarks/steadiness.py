"""How steady and how true a small study's AUC is: python -m benchmarks.steadiness STUDY [--cohorts N] [--designs A,B]

STUDY is the folder of a finished study whose primary arm is `frozen`. Small cohorts are drawn from its cases, and are
cross-validated as a study would. The truth is the AUC, on all the other cases, of the model of the whole small cohort.
"""

import argparse
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from classify.cross_validation import count_splits, iter_folds
from classify.intervals import Estimate
from classify.metrics import BinaryMetrics, CaseTally, roc_auc
from classify.permutation import discriminant_refit, permutation_test
from wsi_ipf.experiment.folds import stratified_folds
from wsi_ipf.pathology.classifiers.bags import BagSequence
from wsi_ipf.pathology.classifiers.features import read_bags
from wsi_ipf.pathology.classifiers.kinds import DiscriminantModel
from wsi_ipf.pathology.classifiers.model import SavedModel
from wsi_ipf.pathology.classifiers.pooled import Refitter
from wsi_ipf.pathology.store import Store
from wsi_ipf.workflow.artifacts import Artifact

FOLDS = 5
SEEDS = 4  # of each of the first cohorts
COHORTS_WITH_SEEDS = 10


class CohortDesign(NamedTuple):
    """The size of the cohorts that are drawn, and whether their labels are random."""

    positives: int
    negatives: int
    random_labels: bool = False


DESIGNS = {
    "12+12": CohortDesign(12, 12),
    "8+16": CohortDesign(8, 16),
    "random": CohortDesign(12, 12, random_labels=True),
}


class CohortResult(NamedTuple):
    """What one seed makes of one cohort."""

    one_split: Estimate
    many_splits: Estimate
    p: float


def read_study(folder: Path) -> tuple[BagSequence, np.ndarray]:
    """Return each case's bag of the primary model's features, and its class index."""
    model = SavedModel.open(folder / "model")
    assert model.artifact.provenance
    key = model.artifact.provenance.inputs["features"]
    features = Artifact.open(next(folder.glob(f"work/all-cases/*-features-{key[:12]}")))
    view = Store.open(folder / "store").view()
    targets = [model.job.classes.class_index(part.entries[0].label) for part in view.by_case().values()]
    return read_bags(features, view).in_order(), np.array(targets)


def cross_validate(refitter: Refitter, seed: int) -> CohortResult:
    """Cross-validate a cohort over the splits of a seed, and test it against 199 shuffles."""
    targets = refitter.targets
    strata = {f"{case:04}": str(target) for case, target in enumerate(targets)}
    splits = [stratified_folds(strata, FOLDS, 1000 * seed + split) for split in range(count_splits(len(targets)))]
    folds = np.array([[split[case] for case in strata] for split in splits])
    scores = np.zeros(folds.shape)
    for split, training, held_out in iter_folds(folds):
        scores[split, held_out] = softmax(refitter.held_out_logits(training, held_out), 1)[:, 1]
    cases = np.arange(len(targets))
    one_split = BinaryMetrics(CaseTally(targets == 1, folds[0], cases, scores[:1])).estimates["auc"]
    many_splits = BinaryMetrics(CaseTally(targets == 1, folds, cases, scores)).estimates["auc"]
    test = permutation_test(discriminant_refit(refitter.covariances, targets), targets, folds, seed, 199)
    return CohortResult(one_split, many_splits, test.p)


def run_design(bags: BagSequence, targets: np.ndarray, design: CohortDesign, cohorts: int) -> tuple[list, list]:
    """Return each cohort's results under one or more seeds, and each cohort's true AUC."""
    rng = np.random.default_rng(0)
    head = DiscriminantModel(bags[0].shape[1], 2)
    results = []
    truths = []
    for cohort in range(cohorts):
        labels = rng.permutation(targets) if design.random_labels else targets
        negatives = rng.choice(np.flatnonzero(labels == 0), design.negatives, replace=False)
        positives = rng.choice(np.flatnonzero(labels == 1), design.positives, replace=False)
        drawn = np.concatenate([negatives, positives])
        refitter = Refitter(head, bags[drawn], labels[drawn])
        seeds = SEEDS if cohort < COHORTS_WITH_SEEDS else 1
        results.append([cross_validate(refitter, SEEDS * cohort + seed) for seed in range(seeds)])

        others = np.setdiff1d(np.arange(len(bags)), drawn)
        head.fit(refitter.bags, refitter.targets)
        scores = [head.bag_probabilities(bags[case])[1] for case in others]
        truths.append(0.5 if design.random_labels else roc_auc(labels[others], scores))
    return results, truths


def print_design(name: str, results: list[list[CohortResult]], truths: list[float]) -> None:
    """Print a design's two rows of the table."""
    significant = np.mean([seeds[0].p <= 0.05 for seeds in results])
    for kind in ("one_split", "many_splits"):
        aucs = [[getattr(result, kind).value for result in seeds] for seeds in results[:COHORTS_WITH_SEEDS]]
        spread = np.sqrt(np.var(aucs, axis=1, ddof=1).mean())
        values, lows, highs = np.transpose([getattr(seeds[0], kind) for seeds in results])
        covered = np.mean((lows <= truths) & (truths <= highs))
        print(
            f"| {name}, {kind.replace('_', ' ')} | {np.mean(truths):.3f} | {values.mean():.3f} | {spread:.3f} "
            f"| {covered:.1%} | {np.mean(highs - lows):.3f} | {np.mean(lows > 0.5):.1%} "
            f"| {f'{significant:.1%}' if kind == 'many_splits' else ''} |",
            flush=True,
        )


def main() -> None:
    """Print a Markdown table with two rows for each design."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", type=Path)
    parser.add_argument("--cohorts", type=int, default=200)
    parser.add_argument("--designs", default=",".join(DESIGNS))
    options = parser.parse_args()

    bags, targets = read_study(options.study)
    print("| Cohorts | True AUC | Mean AUC | Std over seeds | Covers | Width | Above 0.5 | p at most 0.05 |")
    print("|---" * 8 + "|")
    for name in options.designs.split(","):
        print_design(name, *run_design(bags, targets, DESIGNS[name], options.cohorts))


if __name__ == "__main__":
    main()
