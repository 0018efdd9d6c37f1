"""The study's tasks."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from gan.quality import MIN_SET
from gan.settings import CONDITIONAL
from wsi_ipf.audit.run import audit_task
from wsi_ipf.errors import InputError
from wsi_ipf.labels import Classes
from wsi_ipf.models.classifiers import fit_task
from wsi_ipf.models.features import feature_task
from wsi_ipf.models.generators import generator_task
from wsi_ipf.models.pooled import Pooling, permutation_task, pool_task
from wsi_ipf.models.scoring import score_task
from wsi_ipf.models.settings import CONTROLS, LEAKING_ARM, Recipe
from wsi_ipf.models.synthetic import sample_task
from wsi_ipf.models.weights import Backbone
from wsi_ipf.store import Store
from wsi_ipf.workflow.artifacts import Artifact
from wsi_ipf.workflow.folds import fold_names
from wsi_ipf.workflow.tasks import Task

ALL_CASES, NO_BACKBONE = "all-cases", "none"
POOLED: dict[str, Pooling] = {"colour": "mean", "count": "count", "frozen": "mean", "mil": "attention"}


class Run(NamedTuple):
    backbone: str
    arm: str


class Scoring(NamedTuple):
    run: Run
    fold: str
    repeat: int
    cases: list[str]
    task: Task


@dataclass
class Plan:
    recipe: Recipe
    store: Artifact
    classes: Classes
    class_of: Mapping[str, str]  # by case
    backbones: Mapping[str, Backbone]
    audit_encoder: Backbone | None
    scorings: list[Scoring] = field(default_factory=list)
    audits: dict[str, Task] = field(default_factory=dict)  # by fold
    synthetic: dict[str, Task] = field(default_factory=dict)  # by split
    features: dict[str, Task] = field(default_factory=dict)  # by backbone
    permutation: Task = field(init=False)
    final: Task = field(init=False)

    def run_of(self, arm: str, backbone: str | None = None) -> Run:
        return Run(NO_BACKBONE if arm in CONTROLS else backbone or next(iter(self.backbones)), arm)

    @property
    def primary(self) -> Run:
        return self.run_of(self.recipe.primary_arm)

    @property
    def runs(self) -> list[Run]:
        runs = dict.fromkeys(self.run_of(arm, backbone) for backbone in self.backbones for arm in self.recipe.arms)
        return sorted(runs, key=lambda run: run.arm in CONTROLS)

    @property
    def goals(self) -> list[Task]:
        """Audits come early, so that failed generators can be seen before days of fitting."""
        return [self.permutation, *self.audits.values(), *(scoring.task for scoring in self.scorings), self.final]

    def cross_validate(self, folds: Mapping[str, str], different_patients: bool) -> None:
        """Repeats fit the classifiers again from other seeds, on the same folds and the same synthetic patches."""
        for number, fold in enumerate(fold_names(folds), 1):
            split, training = f"fold-{number}", [case for case in folds if folds[case] != fold]
            held_out = [case for case in folds if folds[case] == fold]
            for run in self.runs:
                seedless = run.arm in POOLED and POOLED[run.arm] != "attention"
                for repeat in range(1, 2 if seedless else self.recipe.repeats + 1):
                    model = self._model(split, training, run, repeat)
                    task = score_task(model, held_out, different_patients, run.arm == LEAKING_ARM)
                    self.scorings.append(Scoring(run, fold, repeat, held_out, task))
            if self.audit_encoder and split in self.synthetic:
                sizes = [len(Store.of(self.store).view(cases)) for cases in self._by_class(training).values()]
                if min(*sizes, self.recipe.synthetic_per_class) < MIN_SET:
                    raise InputError(
                        f"The audit needs {MIN_SET} real and synthetic patches a class. Set audit = false."
                    )
                self.audits[fold] = audit_task(
                    f"{split}/audit", self.synthetic[split], self.store, self._by_class(training), self.audit_encoder
                )
        frozen = self._features(self.run_of("frozen").backbone)
        self.permutation = permutation_task(f"{ALL_CASES}/permutations", frozen, folds, self.classes, self.recipe.seed)
        self.final = self._model(ALL_CASES, list(folds), self.primary, 1)

    def _model(self, split: str, cases: Sequence[str], run: Run, repeat: int) -> Task:
        recipe, for_use = self.recipe, split == ALL_CASES
        stem = f"{split}/{_slug(run.backbone)}" + (f"-repeat-{repeat}" if repeat > 1 else "")
        name = f"{stem}-{run.arm}"
        if run.arm in POOLED:
            return pool_task(name, self._features(run.backbone), cases, self.classes, POOLED[run.arm], recipe, for_use)

        # All arms draw on the same seeds, so that they differ only in what they are pretrained on.
        common, start = (self.classes, self.backbones[run.backbone], recipe), None
        if run.arm == "real-long":
            examples = 2 * recipe.synthetic_per_class
            start = fit_task(f"{name}-pretrain", self.store, cases, *common, recipe.pretrain, examples=examples)
        elif run.arm != "real":
            source = (ALL_CASES, list(self.class_of)) if run.arm == LEAKING_ARM else (split, cases)
            start = fit_task(f"{name}-pretrain", self._synthetic(*source), None, *common, recipe.pretrain)
        start = start and replace(start, seed_name=f"{stem}-pretrain")
        return replace(fit_task(name, self.store, cases, *common, recipe.finetune, start, for_use), seed_name=stem)

    def _features(self, backbone: str) -> Task:
        if backbone not in self.features:
            name = f"{ALL_CASES}/{_slug(backbone) if backbone in self.backbones else 'colour'}-features"
            self.features[backbone] = feature_task(name, self.store, self.backbones.get(backbone))
        return self.features[backbone]

    def _by_class(self, cases: Sequence[str]) -> dict[str, list[str]]:
        names = self.classes.positive, self.classes.negative_name
        return {name: [case for case in cases if self.class_of[case] == name] for name in names}

    def _synthetic(self, split: str, cases: Sequence[str]) -> Task:
        """Backbones and repeats share a fold's generators."""
        if split not in self.synthetic:
            by_class, recipe = self._by_class(cases), self.recipe
            if recipe.generator.model in CONDITIONAL:
                generators = [generator_task(f"{split}/generator", self.store, by_class, recipe)]
            else:
                generators = [
                    generator_task(f"{split}/generator-{side}", self.store, {label: by_class[label]}, recipe)
                    for side, label in zip(("positive", "negative"), by_class, strict=True)
                ]
            per_class = recipe.synthetic_per_class
            self.synthetic[split] = sample_task(f"{split}/synthetic", generators, per_class, recipe.seed)
        return self.synthetic[split]


def _slug(name: str) -> str:
    return re.sub(r"[^\w.-]", "_", name)
