"""Which recipe makes the best model of 24 cases: python -m benchmarks.lung COHORT FOLDER [--draws N] [--recipes A,B]

Each draw trains on 12 cases of each class and scores all the others. Every recipe meets the same draws. Intervals
resample both the draws and the scored cases. A rerun skips what FOLDER already holds.

The `set` recipes need `--set FOLDER`: another lab's synthetic patches, as CLASS/NAME.png. For `pooled`, half of the
scored cases are the other lab, and the other half is scored; then the halves change places.
"""

import argparse
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import wsi_ipf
from benchmarks.mixing import MIXED, RESTAINED
from benchmarks.received_sets import ReceivedSets
from wsi_ipf.core.digests import digest
from wsi_ipf.core.progress import Terminal
from wsi_ipf.experiment.labels import resolve_binary_classes
from wsi_ipf.pathology.classifiers.finetune import classifier_backbone
from wsi_ipf.pathology.classifiers.model import OtherLab, TrainingSpec
from wsi_ipf.pathology.classifiers.pooled import pool_task
from wsi_ipf.pathology.classifiers.scoring import read_scores, score_task
from wsi_ipf.pathology.store import Store
from wsi_ipf.pathology.store.audits import Audit
from wsi_ipf.pathology.study.arms import ARMS, Arm
from wsi_ipf.pathology.study.fold import Fold, SharedTasks
from wsi_ipf.pathology.study.other_labs import OtherLabs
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
    received: str | None = None  # the copy of the other lab's set that it learns from, as `ReceivedSets.open` names it
    pools: bool = False  # whether it pools another lab's model


FROZEN = ARMS["frozen"]
REAL = ARMS["real"]
DENSENET = {"backbones": ["densenet121"]}
RESNET = {"backbones": ["resnet18"]}
CLASS_TOKEN = {"backbones": ["vit_small_patch14_dinov2.lvd142m"]}
RANDOM_HEAD = {"discriminant": False, "views": 1}
RECIPES = {
    "frozen-means": Variant(FROZEN, CLASS_TOKEN | {"discriminant": False, "views": 1}),
    "frozen-patches": Variant(FROZEN, CLASS_TOKEN | {"views": 1}, "frozen-means"),
    "frozen-last-block": Variant(FROZEN, {"blocks": 1}, "frozen-means"),
    "frozen": Variant(FROZEN, {}, "frozen-last-block"),
    "frozen-base": Variant(FROZEN, {"backbones": ["dinov2-b"], "views": 1}, "frozen"),
    "set": Variant(FROZEN, {}, "frozen", received="as-sent"),
    "set-recoloured": Variant(FROZEN, {}, "frozen", received="recoloured"),
    "set-shuffled": Variant(FROZEN, {}, "frozen", received="shuffled"),
    "set-swapped": Variant(FROZEN, {}, "frozen", received="swapped"),
    "pooled": Variant(FROZEN, {}, "frozen", pools=True),
    "pooled-and-set": Variant(FROZEN, {}, "frozen", received="as-sent", pools=True),
    "frozen-densenet": Variant(FROZEN, DENSENET, "frozen"),
    "frozen-resnet": Variant(FROZEN, RESNET, "frozen-last-block"),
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
        received_sets: The maker of copies of the other lab's synthetic set, if there is one.
    """

    def __init__(
        self, store: Artifact, positive: str, config: Path | None, seed: int, received_sets: ReceivedSets | None
    ) -> None:
        self.received_sets = received_sets
        self.store = store
        self.positive = positive
        self.config = config
        self.seed = seed
        entries = Store.from_artifact(store).view().entries
        self.classes, _ = resolve_binary_classes((entry.label for entry in entries), positive, (), ())
        self.class_of = dict(sorted((entry.case, self.classes.class_name(entry.label)) for entry in entries))
        self.synthetic_sets: dict[str, Task] = {}  # all recipes learn from the same ones
        self.feature_sets: dict[tuple[int, int], dict[str, Task]] = defaultdict(dict)  # by views and blocks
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

    def score_tasks(self, name: str, draws: int) -> Iterator[list[Task]]:
        """Yield the tasks that score a recipe's models in each draw, and add an audit of each new synthetic set."""
        variant = RECIPES[name]
        recipe = StudyRecipe.load("standard", self.config, positive=self.positive, **variant.settings)
        backbone = classifier_backbone(recipe.backbones[0], recipe)
        shared = SharedTasks(recipe, self.store, self.classes, self.class_of, {backbone.settings.name: backbone})
        shared.synthetic_sets = self.synthetic_sets
        shared.feature_sets = self.feature_sets[recipe.views, recipe.blocks]
        if variant.received:
            assert self.received_sets, f"The recipe {name} needs --set."
            shared.other_labs = OtherLabs.open(
                self.classes, [self.received_sets.open(variant.received, self.classes)], []
            )
        for draw in range(draws):
            split = f"draw-{draw + 1}"
            cases = self.training_cases(draw)
            fold = Fold(shared, split, cases, backbone.settings.name, name)
            scored = sorted(self.class_of.keys() - cases, key=lambda case: (self.class_of[case], digest(case, draw)))
            if variant.pools:
                halves = {"first": (scored[::2], scored[1::2]), "second": (scored[1::2], scored[::2])}
                models = [(pooled_model(fold, half, other), held_out) for half, (other, held_out) in halves.items()]
            else:
                models = [(variant.arm.build(fold), scored)]
            if split in self.synthetic_sets and draw not in self.audits:
                self.audits[draw] = audit_task(
                    f"{split}/audit", self.synthetic_sets[split], self.store, shared.by_class(cases), self.audit_encoder
                )
            yield [score_task(*model, different_patients=False, leaking_generators=False) for model in models]

    def bootstrap_aucs(self, artifact: Artifact) -> np.ndarray:
        """Return a case AUC for each resample. The first counts each case once; the rest is a Bayesian bootstrap."""
        cases = list(self.class_of)
        targets = np.array([self.class_of[case] == self.classes.names[1] for case in cases])
        rng = np.random.default_rng(0)
        weights = np.vstack([np.ones(len(cases)), rng.exponential(size=(RESAMPLES, len(cases)))])
        by_case = read_scores(artifact).cases
        scores = np.array([by_case[case][1] if case in by_case else np.nan for case in cases])
        positives = np.isfinite(scores) & targets
        negatives = np.isfinite(scores) & ~targets
        wins = (np.sign(scores[positives, None] - scores[negatives]) + 1) / 2
        pairs = weights[:, positives].sum(1) * weights[:, negatives].sum(1)
        return (weights[:, positives] @ wins * weights[:, negatives]).sum(1) / pairs


def pooled_model(fold: Fold, half: str, other_cases: Sequence[str]) -> Task:
    """Return the task that fits the fold's model with the final model of a lab that has the other cases."""
    shared = fold.shared
    features = shared.features(fold.backbone)
    spec = TrainingSpec(shared.classes, other_cases, for_use=True)
    their_model = pool_task(f"{fold.split}/{half}-other-lab", features, spec, "discriminant", shared.recipe)
    by_class = shared.by_class(other_cases)
    lab = OtherLab(synthetic=False, rows=(0, 1), cases=tuple(len(by_class[name]) for name in shared.classes.names))
    sets = shared.other_lab_inputs(fold.backbone) if shared.other_labs else []
    other_labs = [*sets, (lab, their_model)]
    return pool_task(f"{fold.name}-{half}", features, fold.spec, "discriminant", shared.recipe, other_labs)


def format_with_interval(aucs: np.ndarray, sign: str = "") -> str:
    """Format the mean of AUCs, resamples x draws, with a 95% interval that also resamples the draws."""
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
    parser.add_argument("--recipes", help="By default all, or without --set all that need none.")
    parser.add_argument("--set", type=Path, help="Another lab's synthetic patches, in a folder for each class.")
    parser.add_argument("--config", type=Path, help="Settings for all recipes.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--tasks-per-gpu", type=int)
    options = parser.parse_args()

    wsi_ipf.tile(options.cohort, options.folder / "store")
    received_sets = ReceivedSets(options.set, options.folder / "sets") if options.set else None
    store = Artifact.open(options.folder / "store")
    benchmark = Benchmark(store, options.positive, options.config, options.seed, received_sets)
    possible = [name for name, variant in RECIPES.items() if received_sets or not variant.received]
    names = options.recipes.split(",") if options.recipes else possible
    score_tasks = {name: list(benchmark.score_tasks(name, options.draws)) for name in names}
    goals = [task for draws in score_tasks.values() for tasks in draws for task in tasks]
    cache = ArtifactCache(options.folder / "work", Terminal())
    with open_runner(cache, Machines.select(tasks_per_gpu=options.tasks_per_gpu)) as runner:
        runner.run([*benchmark.audits.values(), *goals])

    for draw, task in benchmark.audits.items():
        print_audit(draw, Audit.from_artifact(cache.result(task)))
    aucs = {}
    for name, draws in score_tasks.items():
        by_draw = [np.mean([benchmark.bootstrap_aucs(cache.result(task)) for task in tasks], 0) for tasks in draws]
        aucs[name] = np.column_stack(by_draw)
    print_comparison(aucs)


if __name__ == "__main__":
    main()
