"""The study's tasks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from gan.settings import CONDITIONAL
from wsi_ipf.labels import Classes
from wsi_ipf.models.classifiers import fit_task
from wsi_ipf.models.generators import generator_task
from wsi_ipf.models.scoring import score_task
from wsi_ipf.models.settings import Recipe
from wsi_ipf.models.synthetic import sample_task
from wsi_ipf.models.weights import Backbone
from wsi_ipf.workflow.artifacts import Artifact
from wsi_ipf.workflow.tasks import Task


class Run(NamedTuple):
    backbone: str
    arm: str


class Scoring(NamedTuple):
    run: Run
    fold: str
    cases: list[str]
    task: Task


@dataclass
class Plan:
    recipe: Recipe
    store: Artifact
    classes: Classes
    class_of: Mapping[str, str]  # by case
    backbones: Mapping[str, Backbone]
    scorings: list[Scoring] = field(default_factory=list)
    synthetic: dict[str, Task] = field(default_factory=dict)
    final: Task = field(init=False)

    @property
    def primary(self) -> Run:
        """Fixed by the settings, never by the results."""
        return Run(self.recipe.backbones[0], "gan" if "gan" in self.recipe.arms else self.recipe.arms[0])

    @property
    def goals(self) -> list[Task]:
        return [*(scoring.task for scoring in self.scorings), self.final]

    def cross_validate(self, folds: Mapping[str, str], different_patients: bool) -> None:
        runs = [Run(backbone, arm) for backbone in self.backbones for arm in dict.fromkeys(self.recipe.arms)]
        for number, fold in enumerate(sorted(set(folds.values()), key=lambda fold: (len(fold), fold)), 1):
            training = [case for case in folds if folds[case] != fold]
            held_out = [case for case in folds if folds[case] == fold]
            for run in runs:
                model = self._model(f"fold-{number}", training, run)
                task = score_task(f"{model.name}-scores", model, self.store, held_out, different_patients)
                self.scorings.append(Scoring(run, fold, held_out, task))
        self.final = self._model("all-cases", list(folds), self.primary)

    def _model(self, split: str, cases: Sequence[str], run: Run) -> Task:
        recipe, backbone, name = self.recipe, self.backbones[run.backbone], f"{split}/{run.backbone}-{run.arm}"
        start = None
        if run.arm == "gan":
            synthetic = self._synthetic(split, cases)
            start = fit_task(f"{name}-pretrain", synthetic, None, self.classes, backbone, recipe, recipe.pretrain)
        return fit_task(name, self.store, cases, self.classes, backbone, recipe, recipe.finetune, start)

    def _by_class(self, cases: Sequence[str]) -> dict[str, list[str]]:
        names = self.classes.positive, self.classes.negative_name
        return {name: [case for case in cases if self.class_of[case] == name] for name in names}

    def _synthetic(self, split: str, cases: Sequence[str]) -> Task:
        """Backbones share a fold's generators."""
        if split not in self.synthetic:
            by_class, recipe = self._by_class(cases), self.recipe
            if recipe.generator.model in CONDITIONAL:
                generators = [generator_task(f"{split}/generator", self.store, by_class, recipe)]
            else:
                generators = [
                    generator_task(f"{split}/generator-{side}", self.store, {label: by_class[label]}, recipe)
                    for side, label in zip(("positive", "negative"), by_class, strict=True)
                ]
            self.synthetic[split] = sample_task(
                f"{split}/synthetic", generators, recipe.synthetic_per_class, recipe.seed
            )
        return self.synthetic[split]
