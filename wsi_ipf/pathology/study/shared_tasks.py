"""The tasks that a study's arms, backbones and repeats share, each made once."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from wsi_ipf.experiment.backbones import Backbone
from wsi_ipf.experiment.foundation import scale_note
from wsi_ipf.experiment.labels import Classes
from wsi_ipf.pathology.classifiers.clinical.tasks import covariate_task
from wsi_ipf.pathology.classifiers.features import feature_task
from wsi_ipf.pathology.cohort.covariates import Covariate
from wsi_ipf.pathology.findings.features import squares_task
from wsi_ipf.pathology.findings.learning import Teacher
from wsi_ipf.pathology.findings.outlines import Outlined
from wsi_ipf.pathology.store import Store
from wsi_ipf.pathology.store.feature_space import FeatureSpace
from wsi_ipf.pathology.study.recipe import StudyRecipe
from wsi_ipf.pathology.synthesis.generators import generator_tasks, pretrained_networks
from wsi_ipf.pathology.synthesis.received import ReceivedSet
from wsi_ipf.pathology.synthesis.sampling import sample_task
from wsi_ipf.workflow.artifacts import Artifact
from wsi_ipf.workflow.tasks import Task

ALL_CASES, NO_BACKBONE = "all-cases", "none"


@dataclass
class SharedTasks:
    recipe: StudyRecipe
    store: Artifact
    classes: Classes
    class_of: Mapping[str, str]  # by case
    backbones: Mapping[str, Backbone]
    received: ReceivedSet | None = None  # takes the place of each fold's generators
    covariates: Sequence[Covariate] = ()
    encoder: Backbone | None = None  # takes the place of the backbones in the arms that leave theirs frozen
    outlined: Outlined | None = None
    covariate_marks: Sequence[str] = ()
    teachers: dict[str, Teacher] = field(default_factory=dict)  # by backbone
    synthetic_sets: dict[str, Task] = field(default_factory=dict)  # by split
    feature_sets: dict[str, Task] = field(default_factory=dict)  # by backbone

    @property
    def networks(self) -> dict[str, Backbone]:
        """The backbones and the encoder, by name."""
        return {**self.backbones, **({self.encoder.settings.name: self.encoder} if self.encoder else {})}

    @property
    def synthetic_patches(self) -> int:
        """In one set."""
        return len(self.received.view) if self.received else len(self.classes.names) * self.recipe.synthetic_per_class

    @cached_property
    def critic_networks(self) -> dict[str, Backbone]:
        """The pretrained networks that generators train with. Checking their weights takes seconds."""
        return pretrained_networks(self.recipe)

    @cached_property
    def covariate_set(self) -> Task:
        return covariate_task(f"{ALL_CASES}/covariates", self.covariates)

    @cached_property
    def given_features(self) -> FeatureSpace | None:
        """If the store was made from feature files. There are then no backbones."""
        return Store.of(self.store).view().feature_space

    @property
    def scale_notes(self) -> list[str]:
        """How each foundation model sees the patches, where its features are used."""
        patch_um = Store.of(self.store).view().patch_um
        used = [self.networks[name].settings for name in self.feature_sets if name in self.networks]
        return [note for backbone in used if (note := scale_note(backbone.name, backbone.encoder, patch_um))]

    def by_class(self, cases: Sequence[str]) -> dict[str, list[str]]:
        return {name: [case for case in cases if self.class_of[case] == name] for name in self.classes.roles}

    def features(self, backbone: str) -> Task:
        """Without a backbone, those of colour. Those of feature files serve every arm."""
        if self.given_features:
            backbone = self.given_features.name
        if backbone not in self.feature_sets:
            name = f"{ALL_CASES}/{'colour' if backbone == NO_BACKBONE else slug(backbone)}-features"
            self.feature_sets[backbone] = feature_task(name, self.store, self.networks.get(backbone))
        return self.feature_sets[backbone]

    def teacher(self, backbone: str) -> Teacher:
        """Of findings."""
        if backbone not in self.teachers:
            assert self.outlined
            name, input_px = f"{ALL_CASES}/{slug(backbone)}-squares", self.recipe.findings.input_px
            squares = squares_task(self.store, self.networks[backbone], input_px, name)
            self.teachers[backbone] = Teacher(squares, self.outlined, self.recipe)
        return self.teachers[backbone]

    def synthetic(self, split: str, cases: Sequence[str]) -> Task:
        if split not in self.synthetic_sets:
            recipe = self.recipe
            generators = generator_tasks(
                split, self.store, self.by_class(cases), self.classes.roles, recipe, self.critic_networks
            )
            per_class = recipe.synthetic_per_class
            self.synthetic_sets[split] = sample_task(f"{split}/synthetic", generators, per_class, recipe.seed)
        return self.synthetic_sets[split]


def slug(name: str) -> str:
    return re.sub(r"[^\w.-]", "_", name)
