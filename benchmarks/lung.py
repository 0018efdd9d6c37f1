"""Which recipe makes the best model of 24 cases: python -m benchmarks.lung COHORT FOLDER [--draws N] [--recipes A,B]

Each draw trains on 12 cases of each class and scores all the others. Every recipe meets the same draws. Intervals
resample both the draws and the scored cases. A rerun skips what FOLDER already holds.
"""

import argparse
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import wsi_ipf
from benchmarks.mixing import MIXED, RESTAINED
from wsi_ipf.core.progress import Terminal
from wsi_ipf.experiment.labels import resolve_binary_classes
from wsi_ipf.pathology.classifiers.finetune import classifier_backbone
from wsi_ipf.pathology.classifiers.scoring import read_scores, score_task
from wsi_ipf.pathology.store import Store
from wsi_ipf.pathology.store.audits import Audit
from wsi_ipf.pathology.study.arms import ARMS, Arm
from wsi_ipf.pathology.study.fold import Fold, SharedTasks
from wsi_ipf.pathology.study.recipe import StudyRecipe
from wsi_ipf.pathology.synthesis.audit.metrics import find_audit_encoder
from wsi_ipf.pathology.synthesis.audit.run import audit_task
from wsi_ipf.workflow.artifact_cache import ArtifactCache
from wsi_ipf.workflow.artifacts import Artifact
from wsi_ipf.workflow.machines import Machines
from wsi_ipf.workflow.runner import open_runner
from wsi_ipf.workflow.tasks import Task

CASES_PER_CLASS = 12
RESAMPLES = 2000


class Variant(NamedTuple):
    """One of the recipes that are compared."""

    arm: Arm
    settings: Mapping[str, Any] = {}  # over those of `standard`
    against: str | None = None  # the recipe that it is compared with


FROZEN = ARMS["frozen"]
REAL = ARMS["real"]
DENSENET = {"backbones": ["densenet121"]}
RESNET = {"backbones": ["resnet18"]}
CLASS_TOKEN = {"backbones": ["vit_small_patch14_dinov2.lvd142m"]}
RANDOM_HEAD = {"discriminant": False, "views": 1}
RECIPES = {
    "frozen-means": Variant(FROZEN, CLASS_TOKEN | {"discriminant": False, "views": 1}),
    "frozen-patches": Variant(FROZEN, CLASS_TOKEN | {"views": 1}, "frozen-means"),
    "frozen": Variant(FROZEN, {}, "frozen-means"),
    "frozen-densenet": Variant(FROZEN, DENSENET, "frozen"),
    "frozen-resnet": Variant(FROZEN, RESNET, "frozen"),
    "real": Variant(REAL, {}, "frozen"),
    "real-densenet": Variant(REAL, DENSENET, "frozen-densenet"),
    "real-densenet-random-head": Variant(REAL, DENSENET | RANDOM_HEAD, "frozen-densenet"),
    "real-resnet": Variant(REAL, RESNET, "frozen-resnet"),
    "real-resnet-random-head": Variant(REAL, RESNET | RANDOM_HEAD, "frozen-resnet"),
    "real-long": Variant(ARMS["real-long"], {}, "real"),
    "gan": Variant(ARMS["gan"], {}, "real-long"),
    "mixed": Variant(MIXED, {}, "real-long"),
    "restained": Variant(RESTAINED, {}, "real-long"),
    "real-long-random-head": Variant(ARMS["real-long"], RANDOM_HEAD, "frozen"),
    "gan-random-head": Variant(ARMS["gan"], RANDOM_HEAD, "real-long-random-head"),
}


class Benchmark:
    """The tasks of every recipe on the same draws of one store.

    Args:
        store: The cohort's patches.
        positive: The positive label.
        config: A file of settings for all recipes.
        seed: The seed of the draws.
    """

    def __init__(self, store: Artifact, positive: str, config: Path | None, seed: int) -> None:
        self.store = store
        self.positive = positive
        self.config = config
        self.seed = seed
        entries = Store.from_artifact(store).view().entries
        self.classes, _ = resolve_binary_classes((entry.label for entry in entries), positive, (), ())
        self.class_of = dict(sorted((entry.case, self.classes.class_name(entry.label)) for entry in entries))
        self.synthetic_sets: dict[str, Task] = {}  # all recipes learn from the same ones
        self.feature_sets: dict[int, dict[str, Task]] = defaultdict(dict)  # by the number of views
        self.audits: dict[int, Task] = {}  # by draw
        self.audit_encoder = find_audit_encoder()

    def training_cases(self, draw: int) -> list[str]:
        """Return a draw's training cases."""
        rng = np.random.default_rng([self.seed, draw])
        training = []
        for name in self.classes.names:
            cases = [case for case in self.class_of if self.class_of[case] == name]
            training += rng.choice(cases, CASES_PER_CLASS, replace=False).tolist()
        return sorted(training)

    def score_tasks(self, name: str, draws: int) -> Iterator[Task]:
        """Yield the task that scores a recipe's model in each draw, and add an audit of each new synthetic set."""
        variant = RECIPES[name]
        recipe = StudyRecipe.load("standard", self.config, positive=self.positive, **variant.settings)
        backbone = classifier_backbone(recipe.backbones[0], recipe)
        shared = SharedTasks(recipe, self.store, self.classes, self.class_of, {backbone.settings.name: backbone})
        shared.synthetic_sets = self.synthetic_sets
        shared.feature_sets = self.feature_sets[recipe.views]
        for draw in range(draws):
            split = f"draw-{draw + 1}"
            cases = self.training_cases(draw)
            model = variant.arm.build(Fold(shared, split, cases, backbone.settings.name, name))
            if split in self.synthetic_sets and draw not in self.audits:
                self.audits[draw] = audit_task(
                    f"{split}/audit", self.synthetic_sets[split], self.store, shared.by_class(cases), self.audit_encoder
                )
            yield score_task(model, self.class_of.keys() - cases, different_patients=False, leaking_generators=False)

    def bootstrap_aucs(self, score_artifacts: list[Artifact]) -> np.ndarray:
        """Return case AUCs, resamples x draws. Row 0 counts each case once; the rest is a Bayesian bootstrap."""
        cases = list(self.class_of)
        targets = np.array([self.class_of[case] == self.classes.names[1] for case in cases])
        rng = np.random.default_rng(0)
        weights = np.vstack([np.ones(len(cases)), rng.exponential(size=(RESAMPLES, len(cases)))])
        columns = []
        for artifact in score_artifacts:
            by_case = read_scores(artifact).cases
            scores = np.array([by_case[case][1] if case in by_case else np.nan for case in cases])
            positives = np.isfinite(scores) & targets
            negatives = np.isfinite(scores) & ~targets
            wins = (np.sign(scores[positives, None] - scores[negatives]) + 1) / 2
            pairs = weights[:, positives].sum(1) * weights[:, negatives].sum(1)
            columns.append((weights[:, positives] @ wins * weights[:, negatives]).sum(1) / pairs)
        return np.column_stack(columns)


def format_with_interval(aucs: np.ndarray, sign: str = "") -> str:
    """Format the mean of `bootstrap_aucs` with a 95% interval that also resamples the draws."""
    draws = np.random.default_rng(1).integers(aucs.shape[1], size=aucs[1:].shape)
    means = np.take_along_axis(aucs[1:], draws, 1).mean(1)
    low, high = np.percentile(means, [2.5, 97.5])
    return f"{aucs[0].mean():{sign}.3f} ({low:{sign}.3f} to {high:{sign}.3f})"


def print_audit(draw: int, audit: Audit) -> None:
    """Print the audit of one draw's synthetic set."""
    for label, metrics in audit.labels.items():
        print(
            f"Draw {draw + 1}, {label}: kernel distance {metrics.kernel_distance:.1f}, "
            f"precision {metrics.precision:.2f}, recall {metrics.recall:.2f}, {metrics.copies} copies.",
            "Passed." if metrics.passed else "Failed.",
        )


def print_comparison(aucs: Mapping[str, np.ndarray]) -> None:
    """Print a Markdown table of each recipe's AUC, and its difference from the recipe that it is compared with."""
    print("| Recipe | Case AUC | Against | Difference |\n|---|---|---|---|")
    for name in aucs:
        baseline = RECIPES[name].against
        comparison = "|"
        if baseline in aucs:
            comparison = f"`{baseline}` | {format_with_interval(aucs[name] - aucs[baseline], sign='+')}"
        print(f"| `{name}` | {format_with_interval(aucs[name])} | {comparison} |")


def main() -> None:
    """Run every recipe on every draw, and print the audits and the comparison."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cohort", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--positive", default="squamous")
    parser.add_argument("--draws", type=int, default=10)
    parser.add_argument("--recipes", default=",".join(RECIPES))
    parser.add_argument("--config", type=Path, help="Settings for all recipes.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--tasks-per-gpu", type=int)
    options = parser.parse_args()

    wsi_ipf.tile(options.cohort, options.folder / "store")
    benchmark = Benchmark(Artifact.open(options.folder / "store"), options.positive, options.config, options.seed)
    score_tasks = {name: list(benchmark.score_tasks(name, options.draws)) for name in options.recipes.split(",")}
    cache = ArtifactCache(options.folder / "work", Terminal())
    with open_runner(cache, Machines.select(tasks_per_gpu=options.tasks_per_gpu)) as runner:
        runner.run([*benchmark.audits.values(), *(task for tasks in score_tasks.values() for task in tasks)])

    for draw, task in benchmark.audits.items():
        print_audit(draw, Audit.from_artifact(cache.result(task)))
    aucs = {}
    for name, tasks in score_tasks.items():
        aucs[name] = benchmark.bootstrap_aucs([cache.result(task) for task in tasks])
    print_comparison(aucs)


if __name__ == "__main__":
    main()
