"""The study's tasks."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gan.quality import MIN_SET
from wsi_ipf.core.digests import case_digest
from wsi_ipf.core.errors import InputError
from wsi_ipf.experiment.backbones import Backbone
from wsi_ipf.experiment.folds import fold_names
from wsi_ipf.pathology.classifiers.pooled import PermutationJob, permutation_task
from wsi_ipf.pathology.classifiers.scoring import score_task
from wsi_ipf.pathology.store import Store
from wsi_ipf.pathology.study.arms import ARMS
from wsi_ipf.pathology.study.arms.arm import Arm
from wsi_ipf.pathology.study.fold import Fold
from wsi_ipf.pathology.study.shared_tasks import ALL_CASES, NO_BACKBONE, SharedTasks
from wsi_ipf.pathology.synthesis.audit.run import audit_task
from wsi_ipf.workflow.tasks import Task


class Run(NamedTuple):
    """An arm on a backbone: a row of the report."""

    backbone: str
    arm: Arm


class Scoring(NamedTuple):
    run: Run
    fold: str
    repeat: int
    cases: list[str]
    task: Task


class Plan:
    """Repeats fit the classifiers again from other seeds, on the same folds and the same synthetic patches."""

    def __init__(
        self, shared: SharedTasks, folds: Mapping[str, str], audit_encoder: Backbone | None, different_patients: bool
    ) -> None:
        self.shared, self.recipe, self.audit_encoder = shared, shared.recipe, audit_encoder
        self.scorings: list[Scoring] = []
        self.audits: dict[str, Task] = {}  # by fold
        for number, fold in enumerate(fold_names(folds), 1):
            split, training = f"fold-{number}", [case for case in folds if folds[case] != fold]
            held_out = [case for case in folds if folds[case] == fold]
            for run in self.runs:
                for repeat in range(1, 1 + (self.recipe.repeats if run.arm.seeded else 1)):
                    model = run.arm.build(Fold(shared, split, training, run.backbone, run.arm.name, repeat))
                    task = score_task(model, held_out, different_patients, run.arm.leaks)
                    self.scorings.append(Scoring(run, fold, repeat, held_out, task))
            self._add_audit(fold, split, training)
        features = shared.features(self.backbones[0])
        by_digest = {case_digest(case): fold for case, fold in folds.items()}
        job = PermutationJob(classes=shared.classes, folds=by_digest, different_patients=different_patients)
        self.permutation = permutation_task(f"{ALL_CASES}/permutations", features, job, self.recipe.seed)
        backbone, arm = self.primary
        self.final = arm.build(Fold(shared, ALL_CASES, list(folds), backbone, arm.name))

    @property
    def backbones(self) -> list[str]:
        """The first is primary."""
        return list(self.shared.backbones)

    def run_of(self, arm: str, backbone: str | None = None) -> Run:
        return Run(NO_BACKBONE if ARMS[arm].control_for else backbone or self.backbones[0], ARMS[arm])

    def name_of(self, run: Run) -> str:
        several = len(self.backbones) > 1 and run.backbone != NO_BACKBONE
        return f"{run.backbone} {run.arm.title}" if several else run.arm.title

    @property
    def primary(self) -> Run:
        return self.run_of(self.recipe.primary_arm.name)

    @property
    def runs(self) -> list[Run]:
        """Controls come last."""
        runs = dict.fromkeys(self.run_of(arm, backbone) for backbone in self.backbones for arm in self.recipe.arms)
        return sorted(runs, key=lambda run: run.backbone == NO_BACKBONE)

    @property
    def goals(self) -> list[Task]:
        """Audits come early, so that failed generators can be seen before days of fitting."""
        return [self.permutation, *self.audits.values(), *(scoring.task for scoring in self.scorings), self.final]

    def _add_audit(self, fold: str, split: str, training: Sequence[str]) -> None:
        shared = self.shared
        if not self.audit_encoder or split not in shared.synthetic_sets:
            return
        by_class, store = shared.by_class(training), Store.of(shared.store)
        if min(self.recipe.synthetic_per_class, *(len(store.view(cases)) for cases in by_class.values())) < MIN_SET:
            raise InputError(f"The audit needs {MIN_SET} real and synthetic patches a class. Set audit = false.")
        synthetic = shared.synthetic_sets[split]
        self.audits[fold] = audit_task(f"{split}/audit", synthetic, shared.store, by_class, self.audit_encoder)
