"""The tasks from which an arm builds one fold's model."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from wsi_ipf.core.errors import InputError
from wsi_ipf.experiment.backbones import Backbone
from wsi_ipf.experiment.foundation_models import describe_encoding_scale
from wsi_ipf.experiment.labels import Classes
from wsi_ipf.pathology.classifiers.clinical import clinical_task, combined_task, covariate_task
from wsi_ipf.pathology.classifiers.features import feature_task
from wsi_ipf.pathology.classifiers.finetune import FineTuner
from wsi_ipf.pathology.classifiers.model import ModelJob, TrainingSpec
from wsi_ipf.pathology.classifiers.pooled import pool_task
from wsi_ipf.pathology.classifiers.statistics import OtherLabInputs
from wsi_ipf.pathology.cohort.caveats import deduplicate_caveats
from wsi_ipf.pathology.cohort.covariates import Covariate
from wsi_ipf.pathology.findings.diagnosis import diagnosis_task
from wsi_ipf.pathology.findings.features import squares_task
from wsi_ipf.pathology.findings.outlines import CohortOutlines
from wsi_ipf.pathology.findings.training import FindingsTrainer
from wsi_ipf.pathology.recipe.settings import Recipe
from wsi_ipf.pathology.store import Store
from wsi_ipf.pathology.store.feature_files import FeatureSpace
from wsi_ipf.pathology.study.other_labs import OtherLabs
from wsi_ipf.pathology.synthesis.received_set import ReceivedSet
from wsi_ipf.pathology.synthesis.sampling import sample_task
from wsi_ipf.pathology.synthesis.training import find_critic_networks, generator_tasks
from wsi_ipf.workflow.artifacts import Artifact
from wsi_ipf.workflow.tasks import Task

ALL_CASES = "all-cases"  # the split of the final model, which holds no case out
NO_BACKBONE = "none"


@dataclass(frozen=True)
class Fold:
    """The builder of one arm's model, for one split, backbone and repeat. Its methods return tasks.

    A fold knows its training `cases` and not the held-out ones, so an arm cannot leak them by accident.
    """

    shared: "SharedTasks"
    split: str  # "fold-1" and so on, or ALL_CASES for the final model
    cases: Sequence[str]
    backbone: str
    arm: str
    repeat: int = 1

    @property
    def name(self) -> str:
        """The name of the task that fits the model, such as "fold-1/resnet18-real"."""
        return f"{self._seed_name}-{self.arm}"

    @property
    def spec(self) -> TrainingSpec:
        """The classes and cases that the model learns from."""
        return TrainingSpec(self.shared.classes, self.cases, for_use=self.split == ALL_CASES)

    def finetuned(self, start: Task | None = None) -> Task:
        """Return the task that fine-tunes the backbone, or the model that `start` fits, on real patches."""
        task = self._fine_tuner.finetune_task(self.name, self.shared.store, self.spec, start)
        return replace(task, seed_name=self._seed_name)

    def pretrained_on(self, synthetic: Task | ReceivedSet) -> Task:
        """Return the task that pretrains the backbone on a synthetic set."""
        if isinstance(synthetic, ReceivedSet):
            return self._pretrain(synthetic.artifact, TrainingSpec(self.shared.classes, synthetic.view.by_case()))
        return self._pretrain(synthetic, TrainingSpec(self.shared.classes, cases=None))

    def pretrained_on_real(self) -> Task:
        """Return the task that pretrains on real patches, for as many steps as on a synthetic set."""
        spec = TrainingSpec(self.shared.classes, self.cases)
        return self._pretrain(self.shared.store, spec, examples=self.shared.synthetic_patches)

    def synthetic(self) -> Task | ReceivedSet:
        """Return the set that the study was given, or else the task that makes one from the training cases."""
        return self.shared.received or self.shared.synthetic(self.split, self.cases)

    def synthetic_of_all_cases(self) -> Task:
        """Return the task that makes a synthetic set from all cases, the held-out ones included.

        The leak guard refuses to score a model that is built on it, unless the arm declares that it leaks.
        """
        return self.shared.synthetic(ALL_CASES, list(self.shared.class_of))

    def frozen_head(self, kind: str) -> Task:
        """Return the task that fits a head of the named `ModelKind` to the backbone's frozen features."""
        return pool_task(self.name, self.shared.features(self.backbone), self.spec, kind, self.shared.recipe)

    def frozen(self, with_other_labs: bool) -> Task:
        """Return the task that fits the default model. Only the discriminant can learn from other labs."""
        shared = self.shared
        kind = "discriminant" if shared.recipe.discriminant or shared.other_labs else "mean"
        if not (with_other_labs and shared.other_labs):
            return self.frozen_head(kind)
        other_labs = shared.other_lab_inputs(self.backbone)
        task = pool_task(self.name, shared.features(self.backbone), self.spec, kind, shared.recipe, other_labs)
        caveat_keys = deduplicate_caveats([*shared.recipe.caveat_keys, *shared.other_labs.model_caveat_keys])
        return replace(task, settings=task.settings.model_copy(update={"marks": tuple(caveat_keys)}))

    def clinical(self) -> Task:
        """Return the task that fits a regression to the covariates alone."""
        return clinical_task(self.name, self.shared.store, self.shared.covariate_set, self.spec)

    def with_covariates(self, pooled: Task) -> Task:
        """Return the task that fits what `pooled` would, and a regression on the covariates beside it."""
        assert isinstance(pooled.settings, ModelJob)
        caveat_keys = deduplicate_caveats([*pooled.settings.marks, *self.shared.covariate_caveat_keys])
        job = pooled.settings.model_copy(update={"marks": tuple(caveat_keys)})
        return combined_task(replace(pooled, settings=job), self.shared.covariate_set)

    def from_findings(self) -> Task:
        """Return the task that diagnoses from the shares of findings, learned from the training cases' outlines."""
        trainer = self.shared.findings_trainer(self.backbone)
        if not trainer.outlined_entries(self.cases):
            raise InputError(
                "Every case with outlines is in one fold, so that fold has none to learn findings from. "
                "Outline more cases, or part them with a `fold` column."
            )
        findings_model = trainer.task(f"{self.name}-finder", self.cases, self.spec.for_use)
        return diagnosis_task(self.name, findings_model, self.spec)

    def _pretrain(self, store: Task | Artifact, spec: TrainingSpec, examples: int | None = None) -> Task:
        task = self._fine_tuner.pretrain_task(f"{self.name}-pretrain", store, spec, examples)
        return replace(task, seed_name=f"{self._seed_name}-pretrain")

    @property
    def _fine_tuner(self) -> FineTuner:
        return FineTuner(self.shared.backbones[self.backbone], self.shared.recipe)

    @property
    def _seed_name(self) -> str:
        """The name from which seeds derive. It omits the arm, so that fine-tuned arms draw the same batches."""
        stem = f"{self.split}/{slugify(self.backbone)}"
        return stem if self.repeat == 1 else f"{stem}-repeat-{self.repeat}"


@dataclass
class SharedTasks:
    """A study's inputs, and the tasks that several folds or arms use, each of which is made once."""

    recipe: Recipe
    store: Artifact
    classes: Classes
    class_of: Mapping[str, str]  # by case
    backbones: Mapping[str, Backbone]
    received: ReceivedSet | None = None  # takes the place of each fold's generators
    other_labs: OtherLabs | None = None  # the frozen arm also learns from these
    covariates: Sequence[Covariate] = ()
    encoder: Backbone | None = None  # takes the place of the backbones in the arms that leave theirs frozen
    outlines: CohortOutlines | None = None
    covariate_caveat_keys: Sequence[str] = ()
    critic_networks: Mapping[str, Backbone] | None = None  # that generators train with; None until they are found
    findings_trainers: dict[str, FindingsTrainer] = field(default_factory=dict)  # by backbone
    synthetic_sets: dict[str, Task] = field(default_factory=dict)  # by split
    feature_sets: dict[str, Task] = field(default_factory=dict)  # by backbone
    other_lab_sets: dict[str, OtherLabInputs] = field(default_factory=dict)  # by backbone

    @property
    def networks(self) -> dict[str, Backbone]:
        """The backbones and the encoder, by name."""
        networks = dict(self.backbones)
        if self.encoder:
            networks[self.encoder.settings.name] = self.encoder
        return networks

    @property
    def synthetic_patches(self) -> int:
        """The number of patches in one synthetic set."""
        return len(self.received.view) if self.received else len(self.classes.names) * self.recipe.synthetic_per_class

    @cached_property
    def covariate_set(self) -> Task:
        """The task that records every case's covariates."""
        return covariate_task(f"{ALL_CASES}/covariates", self.covariates)

    @cached_property
    def feature_space(self) -> FeatureSpace | None:
        """The features in a store that was made from feature files, which takes no backbone."""
        return Store.from_artifact(self.store).view().feature_space

    @property
    def scale_notes(self) -> list[str]:
        """A sentence on the scale at which each foundation model sees the patches, if its features are used."""
        patch_um = Store.from_artifact(self.store).view().patch_um
        used = [self.networks[name].settings for name in self.feature_sets if name in self.networks]
        notes = [describe_encoding_scale(backbone.name, backbone.encoder, patch_um) for backbone in used]
        return [note for note in notes if note]

    def by_class(self, cases: Sequence[str]) -> dict[str, list[str]]:
        """Group cases by the name of their class."""
        return {name: [case for case in cases if self.class_of[case] == name] for name in self.classes.roles}

    def features(self, backbone: str) -> Task:
        """Return the task that encodes every patch with a backbone, or measures its colour for `NO_BACKBONE`.

        A store of feature files has one set of features, which serves every arm.
        """
        if self.feature_space:
            backbone = self.feature_space.name
        if backbone not in self.feature_sets:
            stem = "colour" if backbone == NO_BACKBONE else slugify(backbone)
            name = f"{ALL_CASES}/{stem}-features"
            self.feature_sets[backbone] = feature_task(name, self.store, self.networks.get(backbone))
        return self.feature_sets[backbone]

    def other_lab_inputs(self, backbone: str) -> OtherLabInputs:
        """Return the other labs' sets and models, each with the input that holds its statistics under a backbone."""
        if backbone not in self.other_lab_sets:
            assert self.other_labs
            self.other_lab_sets[backbone] = self.other_labs.model_inputs(self.features(backbone))
        return self.other_lab_sets[backbone]

    def findings_trainer(self, backbone: str) -> FindingsTrainer:
        """Return the maker of tasks that learn findings from a backbone's features."""
        if backbone not in self.findings_trainers:
            assert self.outlines
            name = f"{ALL_CASES}/{slugify(backbone)}-squares"
            squares = squares_task(self.store, self.networks[backbone], self.recipe.findings.input_px, name)
            self.findings_trainers[backbone] = FindingsTrainer(squares, self.outlines, self.recipe)
        return self.findings_trainers[backbone]

    def synthetic(self, split: str, cases: Sequence[str]) -> Task:
        """Return the task that samples a split's synthetic set, from generators trained on `cases`."""
        if split not in self.synthetic_sets:
            if self.critic_networks is None:  # checking their weights takes seconds
                self.critic_networks = find_critic_networks(self.recipe)
            recipe = self.recipe
            generators = generator_tasks(
                split, self.store, self.by_class(cases), self.classes.roles, recipe, self.critic_networks
            )
            per_class = recipe.synthetic_per_class
            self.synthetic_sets[split] = sample_task(f"{split}/synthetic", generators, per_class, recipe.seed)
        return self.synthetic_sets[split]


def slugify(name: str) -> str:
    """Return a name in a form that is safe in a file's name."""
    return re.sub(r"[^\w.-]", "_", name)
