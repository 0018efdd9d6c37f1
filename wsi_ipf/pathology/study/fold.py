"""The pieces from which an arm builds one model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from wsi_ipf.pathology.classifiers.fitting import Learner
from wsi_ipf.pathology.classifiers.pooled import pool_task
from wsi_ipf.pathology.classifiers.record import Pooling, Purpose
from wsi_ipf.pathology.study.shared_tasks import ALL_CASES, SharedTasks, slug
from wsi_ipf.pathology.synthesis.received import ReceivedSet
from wsi_ipf.workflow.artifacts import Artifact
from wsi_ipf.workflow.tasks import Task


@dataclass(frozen=True)
class Fold:
    """One arm's model of one split, backbone and repeat. It is handed the training cases alone."""

    shared: SharedTasks
    split: str  # "fold-1" and so on, or ALL_CASES for the final model
    cases: Sequence[str]
    backbone: str
    arm: str
    repeat: int = 1

    @property
    def name(self) -> str:
        """Of the model's task."""
        return f"{self._seed_name}-{self.arm}"

    @property
    def purpose(self) -> Purpose:
        return Purpose(self.shared.classes, self.cases, for_use=self.split == ALL_CASES)

    def finetuned(self, start: Task | None = None) -> Task:
        task = self._learner.finetuning(self.name, self.shared.store, self.purpose, start)
        return replace(task, seed_name=self._seed_name)

    def pretrained_on(self, synthetic: Task | ReceivedSet) -> Task:
        if isinstance(synthetic, ReceivedSet):
            return self._pretraining(synthetic.artifact, Purpose(self.shared.classes, synthetic.view.by_case()))
        return self._pretraining(synthetic, Purpose(self.shared.classes, None))

    def pretrained_on_real(self) -> Task:
        """For as many steps as on a synthetic set."""
        purpose = Purpose(self.shared.classes, self.cases)
        return self._pretraining(self.shared.store, purpose, self.shared.synthetic_patches)

    def synthetic(self) -> Task | ReceivedSet:
        """The set that the study was given, or else one from generators of the training cases."""
        return self.shared.received or self.shared.synthetic(self.split, self.cases)

    def synthetic_of_all_cases(self) -> Task:
        """The guard refuses to score what is built on it, unless the arm declares that it leaks."""
        return self.shared.synthetic(ALL_CASES, list(self.shared.class_of))

    def pooled(self, pooling: Pooling) -> Task:
        return pool_task(self.name, self.shared.features(self.backbone), self.purpose, pooling, self.shared.recipe)

    def _pretraining(self, store: Task | Artifact, purpose: Purpose, examples: int | None = None) -> Task:
        task = self._learner.pretraining(f"{self.name}-pretrain", store, purpose, examples)
        return replace(task, seed_name=f"{self._seed_name}-pretrain")

    @property
    def _learner(self) -> Learner:
        return Learner(self.shared.backbones[self.backbone], self.shared.recipe)

    @property
    def _seed_name(self) -> str:
        """It leaves the arm out, so that fine-tuned arms draw the same batches."""
        stem = f"{self.split}/{slug(self.backbone)}"
        return stem if self.repeat == 1 else f"{stem}-repeat-{self.repeat}"
