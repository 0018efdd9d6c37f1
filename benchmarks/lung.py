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

CASES_A_CLASS, RESAMPLES = 12, 2000


class Entry(NamedTuple):
    arm: Arm
    settings: Mapping[str, Any] = {}  # over those of `standard`
    against: str | None = None  # the recipe that it is compared with


FROZEN, REAL = ARMS["frozen"], ARMS["real"]
DENSENET, RESNET = {"backbones": ["densenet121"]}, {"backbones": ["resnet18"]}
CLASS_TOKEN = {"backbones": ["vit_small_patch14_dinov2.lvd142m"]}
RANDOM_HEAD = {"discriminant": False, "views": 1}
RECIPES = {
    "frozen-means": Entry(FROZEN, CLASS_TOKEN | {"discriminant": False, "views": 1}),
    "frozen-patches": Entry(FROZEN, CLASS_TOKEN | {"views": 1}, "frozen-means"),
    "frozen": Entry(FROZEN, {}, "frozen-means"),
    "frozen-densenet": Entry(FROZEN, DENSENET, "frozen"),
    "frozen-resnet": Entry(FROZEN, RESNET, "frozen"),
    "real": Entry(REAL, {}, "frozen"),
    "real-densenet": Entry(REAL, DENSENET, "frozen-densenet"),
    "real-densenet-random-head": Entry(REAL, DENSENET | RANDOM_HEAD, "frozen-densenet"),
    "real-resnet": Entry(REAL, RESNET, "frozen-resnet"),
    "real-resnet-random-head": Entry(REAL, RESNET | RANDOM_HEAD, "frozen-resnet"),
    "real-long": Entry(ARMS["real-long"], {}, "real"),
    "gan": Entry(ARMS["gan"], {}, "real-long"),
    "mixed": Entry(MIXED, {}, "real-long"),
    "restained": Entry(RESTAINED, {}, "real-long"),
    "real-long-random-head": Entry(ARMS["real-long"], RANDOM_HEAD, "frozen"),
    "gan-random-head": Entry(ARMS["gan"], RANDOM_HEAD, "real-long-random-head"),
}


class Benchmark:
    def __init__(self, store: Artifact, positive: str, config: Path | None, seed: int) -> None:
        self.store, self.positive, self.config, self.seed = store, positive, config, seed
        entries = Store.from_artifact(store).view().entries
        self.classes, _ = resolve_binary_classes((entry.label for entry in entries), positive, (), ())
        self.class_of = dict(sorted((entry.case, self.classes.class_name(entry.label)) for entry in entries))
        self.synthetic_sets: dict[str, Task] = {}  # all recipes learn from the same ones
        self.feature_sets: dict[int, dict[str, Task]] = defaultdict(dict)  # by the number of views
        self.audits: dict[int, Task] = {}
        self.encoder = find_audit_encoder()

    def training_cases(self, draw: int) -> list[str]:
        random = np.random.default_rng([self.seed, draw])
        by_class = [[case for case in self.class_of if self.class_of[case] == name] for name in self.classes.names]
        return sorted(str(case) for cases in by_class for case in random.choice(cases, CASES_A_CLASS, replace=False))

    def scorings(self, name: str, draws: int) -> Iterator[Task]:
        entry = RECIPES[name]
        recipe = StudyRecipe.load("standard", self.config, positive=self.positive, **entry.settings)
        backbone = classifier_backbone(recipe.backbones[0], recipe)
        backbones = {backbone.settings.name: backbone}
        shared = SharedTasks(recipe, self.store, self.classes, self.class_of, backbones)
        shared.synthetic_sets, shared.feature_sets = self.synthetic_sets, self.feature_sets[recipe.views]
        for draw in range(draws):
            split, cases = f"draw-{draw + 1}", self.training_cases(draw)
            model = entry.arm.build(Fold(shared, split, cases, backbone.settings.name, name))
            if split in self.synthetic_sets and draw not in self.audits:
                synthetic, by_class = self.synthetic_sets[split], shared.by_class(cases)
                self.audits[draw] = audit_task(f"{split}/audit", synthetic, self.store, by_class, self.encoder)
            yield score_task(model, self.class_of.keys() - cases, different_patients=False, leaking_generators=False)

    def aucs(self, scorings: list[Artifact]) -> np.ndarray:
        """Resamples x draws. The first row counts each case once, and the others as a Bayesian bootstrap."""
        cases, random = np.array(list(self.class_of)), np.random.default_rng(0)
        positive = np.array([self.class_of[case] == self.classes.names[1] for case in cases])
        counts = np.vstack([np.ones(len(cases)), random.exponential(size=(RESAMPLES, len(cases)))])
        columns = []
        for scoring in scorings:
            scored = read_scores(scoring).cases
            score = np.array([scored[case][1] if case in scored else np.nan for case in cases])
            ill, well = (np.isfinite(score) & (positive == kind) for kind in (True, False))
            wins = (np.sign(score[ill, None] - score[well]) + 1) / 2
            pairs = counts[:, ill].sum(1) * counts[:, well].sum(1)
            columns.append((counts[:, ill] @ wins * counts[:, well]).sum(1) / pairs)
        return np.column_stack(columns)


def with_interval(aucs: np.ndarray, sign: str = "") -> str:
    draws = np.random.default_rng(1).integers(aucs.shape[1], size=aucs[1:].shape)
    low, high = np.percentile(np.take_along_axis(aucs[1:], draws, 1).mean(1), [2.5, 97.5])
    return f"{aucs[0].mean():{sign}.3f} ({low:{sign}.3f} to {high:{sign}.3f})"


def main() -> None:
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
    scorings = {name: list(benchmark.scorings(name, options.draws)) for name in options.recipes.split(",")}
    artifact_cache = ArtifactCache(options.folder / "work", Terminal())
    with open_runner(artifact_cache, Machines.select(tasks_per_gpu=options.tasks_per_gpu)) as runner:
        runner.run([*benchmark.audits.values(), *(task for tasks in scorings.values() for task in tasks)])

    for draw, audit in benchmark.audits.items():
        for label, found in Audit.from_artifact(artifact_cache.result(audit)).labels.items():
            likeness = f"kernel distance {found.kernel_distance:.1f}, precision {found.precision:.2f}"
            print(f"Draw {draw + 1}, {label}: {likeness}, recall {found.recall:.2f}, {found.copies} copies.", end=" ")
            print("Passed." if found.passed else "Failed.")
    aucs = {name: benchmark.aucs([artifact_cache.result(task) for task in tasks]) for name, tasks in scorings.items()}
    print("| Recipe | Case AUC | Against | Difference |\n|---|---|---|---|")
    for name, own in aucs.items():
        other = RECIPES[name].against
        compared = f"`{other}` | {with_interval(own - aucs[other], '+')}" if other in aucs else "|"
        print(f"| `{name}` | {with_interval(own)} | {compared} |")


if __name__ == "__main__":
    main()
