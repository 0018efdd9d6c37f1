"""The plan of a study: the tasks that fit and score a model for every fold, arm, backbone and repeat."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from gan.quality import MIN_SET_SIZE
from wsi_ipf.core.digests import case_digest
from wsi_ipf.core.errors import InputError, Problem
from wsi_ipf.experiment.backbones import Backbone
from wsi_ipf.experiment.folds import fold_names
from wsi_ipf.experiment.publisher import Publisher
from wsi_ipf.pathology.classifiers.model import SavedModel
from wsi_ipf.pathology.classifiers.scoring import score_task
from wsi_ipf.pathology.classifiers.splits import PermutationJob, can_permute, permutation_task
from wsi_ipf.pathology.cohort.caveats import CohortCaveat
from wsi_ipf.pathology.store import Store
from wsi_ipf.pathology.store.audits import Audit
from wsi_ipf.pathology.study.arms import ARMS, FALLBACK_ARM, FROZEN, Arm
from wsi_ipf.pathology.study.fold import ALL_CASES, NO_BACKBONE, Fold, SharedTasks
from wsi_ipf.pathology.study.recipe import StudyRecipe
from wsi_ipf.pathology.study.second_question import StudyArguments
from wsi_ipf.pathology.synthesis.audit.run import audit_task
from wsi_ipf.pathology.synthesis.verdicts import AuditVerdict, verdict_of
from wsi_ipf.workflow.artifact_cache import ArtifactCache
from wsi_ipf.workflow.machines import Machines
from wsi_ipf.workflow.tasks import Task


class ArmRun(NamedTuple):
    """An arm on one backbone, which is one row of the report."""

    backbone: str
    arm: Arm


class FoldScoring(NamedTuple):
    """The task that scores one fold's held-out `cases`, for one run and repeat."""

    run: ArmRun
    fold: str
    repeat: int
    cases: list[str]
    task: Task


class StudyPlan:
    """The tasks of a study. Making a plan runs none of them.

    Repeats fit the classifiers again from other seeds, on the same folds and the same synthetic patches.

    Args:
        recipe: The study's settings.
        shared: The store and the tasks that folds and arms share.
        folds: The name of each case's fold.
        audit_encoder: The network with which synthetic sets are audited, or None for no audit.
        different_patients: Whether the leak guard lets a match by id or by a near copy pass.

    Attributes:
        scorings: The scoring tasks. Each has the task that fits its model as an input.
        audits: The audit of each fold's synthetic set by fold, and of the final model's under `ALL_CASES`.
        permutation: The cohort's permutation test, or None if the primary model gets one of its own.
        folds: The name of each case's fold.
    """

    def __init__(
        self,
        recipe: StudyRecipe,
        shared: SharedTasks,
        folds: Mapping[str, str],
        audit_encoder: Backbone | None,
        different_patients: bool,
    ) -> None:
        self.recipe = recipe
        self.shared = shared
        self.scorings: list[FoldScoring] = []
        self.audits: dict[str, Task] = {}
        self.folds = folds
        self._audit_encoder = audit_encoder
        self.different_patients = different_patients
        # The user may name the folds, so the folder under work/ is named after a fold's position.
        self._split_of = {fold: f"fold-{number}" for number, fold in enumerate(fold_names(folds), 1)}

        for fold in self._split_of:
            self._add_fold(fold)
        self.permutation = None if can_permute(self.fold_model(self.primary)) else self._build_permutation_test()
        self._final_models = {run: self._build_final_model(run) for run in (self.primary, self.fallback)}
        self._add_audit(ALL_CASES, ALL_CASES, list(folds))

    @property
    def backbones(self) -> list[str]:
        """The backbones' names, with the primary one first. Feature files give their encoder's name."""
        feature_space = self.shared.feature_space
        return [feature_space.name] if feature_space else list(self.shared.backbones)

    def run_of(self, arm: str, backbone: str | None = None) -> ArmRun:
        """Return the arm's run on a backbone, by default the primary one, or on whatever replaces it."""
        if not ARMS[arm].uses_backbone:
            return ArmRun(NO_BACKBONE, ARMS[arm])
        leaves_backbone_frozen = ARMS[arm].needs_outlines or not ARMS[arm].needs_pixels
        if self.shared.encoder and leaves_backbone_frozen:
            return ArmRun(self.shared.encoder.settings.name, ARMS[arm])
        return ArmRun(backbone or self.backbones[0], ARMS[arm])

    def name_of(self, run: ArmRun) -> str:
        """Return a run's name in the report, which includes the backbone if the study has several."""
        several = len(self.backbones) > 1 and run.backbone != NO_BACKBONE
        return f"{run.backbone} {run.arm.title}" if several else run.arm.title

    @property
    def primary(self) -> ArmRun:
        """The run that gives the study's headline result and its overlays."""
        return self.run_of(self.recipe.primary_arm.name)

    @property
    def runs(self) -> list[ArmRun]:
        """Every arm on every backbone that it uses. Those without a backbone come last."""
        runs = dict.fromkeys(self.run_of(arm, backbone) for backbone in self.backbones for arm in self.recipe.arms)
        return sorted(runs, key=lambda run: run.backbone == NO_BACKBONE)

    @property
    def fallback(self) -> ArmRun:
        """The primary arm's control, whose model is shipped if the primary arm's synthetic patches fail."""
        if not self.primary.arm.synthetic:
            return self.primary
        controls = [name for name in self.primary.arm.compared_with if not ARMS[name].synthetic]
        return self.run_of(next((name for name in controls if name in self.recipe.arms), FALLBACK_ARM.name))

    @property
    def validation_tasks(self) -> list[Task]:
        """Every goal but the final model. Audits come early, so that failed generators show before days of fitting."""
        permutation = [self.permutation] if self.permutation else []
        return [*permutation, *self.audits.values(), *(scoring.task for scoring in self.scorings)]

    def fold_model(self, run: ArmRun) -> Task:
        """Return the task that fits a run's model in the first fold."""
        model = next(scoring.task.inputs["model"] for scoring in self.scorings if scoring.run == run)
        assert isinstance(model, Task)
        return model

    def verdict(self, artifact_cache: ArtifactCache, folds: Iterable[str]) -> AuditVerdict:
        """Return the finished audits' verdict on these folds' synthetic sets. A received set serves all folds."""
        received = self.shared.received
        if received:
            return AuditVerdict(audits=[*self._finished_audits(artifact_cache, ALL_CASES), *received.verdict.audits])
        audits = [audit for fold in sorted(folds) for audit in self._finished_audits(artifact_cache, fold)]
        return AuditVerdict(audits=audits)

    def shipped_run(self, artifact_cache: ArtifactCache) -> ArmRun:
        """Return the run whose model goes into model/. No held-out score takes part in the choice."""
        return self.fallback if self.verdict(artifact_cache, [ALL_CASES]).failed else self.primary

    def final_model_task(self, artifact_cache: ArtifactCache) -> Task:
        """Return the task that fits the final model, which is the primary arm's unless its set has failed an audit."""
        return self._final_models[self.shipped_run(artifact_cache)]

    def goals(self, artifact_cache: ArtifactCache) -> list[Task]:
        """Return the tasks whose results are published. The runner finds all others among their inputs."""
        # The verdict is read from these artifacts, and asking for the pending ones sets aside any that is damaged.
        artifact_cache.pending([*self.audits.values(), *self.shared.synthetic_sets.values()])
        return [*self.validation_tasks, self.final_model_task(artifact_cache)]

    def describe_other_labs(self, artifact_cache: ArtifactCache) -> list[dict[str, Any]]:
        """Return what the finished models made of each other lab's set or model, for metrics.json."""
        if not self.shared.other_labs:
            return []
        frozen = self.run_of(FROZEN.name)
        fold_tasks = [scoring.task.inputs["model"] for scoring in self.scorings if scoring.run == frozen]
        folds = [SavedModel.from_artifact(artifact_cache.result(task)) for task in fold_tasks]
        final = SavedModel.from_artifact(artifact_cache.result(self.final_model_task(artifact_cache)))
        return self.shared.other_labs.describe(final if final.job.other_labs else None, folds)

    def _add_fold(self, fold: str) -> None:
        """Add the tasks that fit each run to the other folds' cases, and score it on this fold's."""
        split = self._split_of[fold]
        training = [case for case in self.folds if self.folds[case] != fold]
        held_out = [case for case in self.folds if self.folds[case] == fold]
        for run in self.runs:
            repeats = self.recipe.repeats if run.arm.seeded else 1
            for repeat in range(1, repeats + 1):
                model = run.arm.build(Fold(self.shared, split, training, run.backbone, run.arm.name, repeat))
                task = score_task(
                    model, held_out, different_patients=self.different_patients, leaking_generators=run.arm.leaks
                )
                self.scorings.append(FoldScoring(run, fold, repeat, held_out, task))
        self._add_audit(fold, split, training)

    def _build_permutation_test(self) -> Task:
        """Return the task that tests the frozen arm's features against shuffled labels."""
        features = self.shared.features(self.run_of(FROZEN.name).backbone)
        job = PermutationJob(
            classes=self.shared.classes,
            folds={case_digest(case): fold for case, fold in self.folds.items()},
            different_patients=self.different_patients,
        )
        return permutation_task(f"{ALL_CASES}/permutations", features, job, self.recipe.seed)

    def _build_final_model(self, run: ArmRun) -> Task:
        """Return the task that fits a run's model to all cases."""
        return run.arm.build(Fold(self.shared, ALL_CASES, list(self.folds), run.backbone, run.arm.name))

    def _add_audit(self, fold: str, split: str, cases: Sequence[str]) -> None:
        """Add the audit of a split's synthetic set against its training cases, if it has a set and audits are on.

        A received set is audited once, against all cases, so that a copy of any of them is found.
        """
        shared = self.shared
        received = shared.received if split == ALL_CASES else None
        synthetic = received.artifact if received else shared.synthetic_sets.get(split)
        if not (self._audit_encoder and synthetic):
            return
        by_class = shared.by_class(cases)
        store = Store.from_artifact(shared.store)
        real_patches = [len(store.view(members)) for members in by_class.values()]
        if min(shared.synthetic_patches // len(by_class), *real_patches) < MIN_SET_SIZE:
            raise InputError(f"The audit needs {MIN_SET_SIZE} real and synthetic patches a class. Set audit = false.")
        labels = received.class_of_label if received else None
        self.audits[fold] = audit_task(f"{split}/audit", synthetic, shared.store, by_class, self._audit_encoder, labels)

    def _finished_audits(self, artifact_cache: ArtifactCache, fold: str) -> list[Audit]:
        """Return the study's audit of a fold's set, and every failed one, which stands even if audits are now off."""
        audits = []
        task = self.audits.get(fold)
        if task and artifact_cache.path(task).exists():
            audits.append(Audit.from_artifact(artifact_cache.result(task)))
        synthetic = self.shared.synthetic_sets.get(self._split_of.get(fold, fold))
        if synthetic and artifact_cache.path(synthetic).exists():
            recorded = verdict_of(artifact_cache.path(synthetic)).audits
            audits += [audit for audit in recorded if audit.standing == "failed"]
        return audits


@dataclass(frozen=True)
class PlannedStudy:
    """A study that is tiled and planned, with its folder claimed."""

    plan: StudyPlan
    machines: Machines
    artifact_cache: ArtifactCache
    publisher: Publisher
    left_out: list[Problem]  # the images that failed or gave no patch
    caveat_keys: list[str]
    fold_method: str  # "stratified", "site" or "given"
    arms_left_out: tuple[str, ...]  # for want of a GPU
    arguments: StudyArguments
    caveats: Sequence[CohortCaveat]  # of joining labels and covariates to the cases
    excluded: Sequence[str]  # the case of each image whose label is excluded
