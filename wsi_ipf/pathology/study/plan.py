"""The study's tasks."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gan.quality import MIN_SET_SIZE
from wsi_ipf.core.digests import case_digest
from wsi_ipf.core.errors import InputError, Problem
from wsi_ipf.experiment.backbones import Backbone
from wsi_ipf.experiment.folds import fold_names
from wsi_ipf.experiment.publisher import Publisher
from wsi_ipf.pathology.classifiers.pooled import PermutationJob, permutation_task
from wsi_ipf.pathology.classifiers.scoring import score_task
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
    """An arm on a backbone: a row of the report."""

    backbone: str
    arm: Arm


class FoldScoring(NamedTuple):
    run: ArmRun
    fold: str
    repeat: int
    cases: list[str]
    task: Task


class StudyPlan:
    """Repeats fit the classifiers again from other seeds, on the same folds and the same synthetic patches."""

    def __init__(
        self,
        recipe: StudyRecipe,
        shared: SharedTasks,
        folds: Mapping[str, str],
        audit_encoder: Backbone | None,
        different_patients: bool,
    ) -> None:
        self.shared, self.recipe, self.audit_encoder = shared, recipe, audit_encoder
        self.scorings: list[FoldScoring] = []
        self.audits: dict[str, Task] = {}  # by fold, and ALL_CASES for the set of the final model
        self._split_of = {fold: f"fold-{number}" for number, fold in enumerate(fold_names(folds), 1)}
        for fold, split in self._split_of.items():
            training = [case for case in folds if folds[case] != fold]
            held_out = [case for case in folds if folds[case] == fold]
            for run in self.runs:
                for repeat in range(1, 1 + (self.recipe.repeats if run.arm.seeded else 1)):
                    model = run.arm.build(Fold(shared, split, training, run.backbone, run.arm.name, repeat))
                    task = score_task(model, held_out, different_patients, run.arm.leaks)
                    self.scorings.append(FoldScoring(run, fold, repeat, held_out, task))
            self._add_audit(fold, split, training)
        features = shared.features(self.run_of(FROZEN.name).backbone)
        by_digest = {case_digest(case): fold for case, fold in folds.items()}
        job = PermutationJob(classes=shared.classes, folds=by_digest, different_patients=different_patients)
        self.permutation = permutation_task(f"{ALL_CASES}/permutations", features, job, self.recipe.seed)
        self._finals = {run: self._final(run, list(folds)) for run in (self.primary, self.fallback)}
        self._add_audit(ALL_CASES, ALL_CASES, list(folds))

    @property
    def backbones(self) -> list[str]:
        """The first is primary. For feature files, it is the encoder that they name."""
        given = self.shared.given_features
        return [given.name] if given else list(self.shared.backbones)

    def run_of(self, arm: str, backbone: str | None = None) -> ArmRun:
        if not ARMS[arm].uses_backbone:
            return ArmRun(NO_BACKBONE, ARMS[arm])
        if self.shared.encoder and (ARMS[arm].needs_outlines or not ARMS[arm].needs_pixels):
            return ArmRun(self.shared.encoder.settings.name, ARMS[arm])
        return ArmRun(backbone or self.backbones[0], ARMS[arm])

    def name_of(self, run: ArmRun) -> str:
        several = len(self.backbones) > 1 and run.backbone != NO_BACKBONE
        return f"{run.backbone} {run.arm.title}" if several else run.arm.title

    @property
    def primary(self) -> ArmRun:
        return self.run_of(self.recipe.primary_arm.name)

    @property
    def runs(self) -> list[ArmRun]:
        """Controls come last."""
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
    def validation(self) -> list[Task]:
        """All but the final model. Audits come early, so that failed generators show before days of fitting."""
        return [self.permutation, *self.audits.values(), *(scoring.task for scoring in self.scorings)]

    def verdict(self, artifact_cache: ArtifactCache, folds: Iterable[str]) -> AuditVerdict:
        """Of these folds' sets, by the audits that are finished. A received set serves all folds."""
        received, audits = self.shared.received, list[Audit]()
        for fold in [ALL_CASES] if received else sorted(folds):
            audit, synthetic = self.audits.get(fold), self.shared.synthetic_sets.get(self._split_of.get(fold, fold))
            if audit and artifact_cache.path(audit).exists():
                audits.append(Audit.from_artifact(artifact_cache.result(audit)))
            if (
                synthetic and artifact_cache.path(synthetic).exists()
            ):  # a failure stands, even if the audit is then switched off
                audits += [
                    found for found in verdict_of(artifact_cache.path(synthetic)).audits if found.standing == "failed"
                ]
        return AuditVerdict(audits=[*audits, *received.verdict.audits] if received else audits)

    def shipped_run(self, artifact_cache: ArtifactCache) -> ArmRun:
        """Whose model goes into model/. No held-out score takes part in the choice."""
        return self.fallback if self.verdict(artifact_cache, [ALL_CASES]).failed else self.primary

    def final(self, artifact_cache: ArtifactCache) -> Task:
        """Until its set is audited, it is taken to be the primary arm's."""
        return self._finals[self.shipped_run(artifact_cache)]

    def goals(self, artifact_cache: ArtifactCache) -> list[Task]:
        artifact_cache.pending(
            [*self.audits.values(), *self.shared.synthetic_sets.values()]
        )  # sets aside what is damaged
        return [*self.validation, self.final(artifact_cache)]

    def _final(self, run: ArmRun, cases: Sequence[str]) -> Task:
        return run.arm.build(Fold(self.shared, ALL_CASES, cases, run.backbone, run.arm.name))

    def _add_audit(self, fold: str, split: str, cases: Sequence[str]) -> None:
        """A received set is audited once, against all cases, so that a copy of any of them is found."""
        shared = self.shared
        received = shared.received if split == ALL_CASES else None
        synthetic = received.artifact if received else shared.synthetic_sets.get(split)
        if not (self.audit_encoder and synthetic):
            return
        by_class, store = shared.by_class(cases), Store.from_artifact(shared.store)
        sizes = [len(store.view(members)) for members in by_class.values()]
        if min(shared.synthetic_patches // len(by_class), *sizes) < MIN_SET_SIZE:
            raise InputError(f"The audit needs {MIN_SET_SIZE} real and synthetic patches a class. Set audit = false.")
        labels = received.class_of_label if received else None
        self.audits[fold] = audit_task(f"{split}/audit", synthetic, shared.store, by_class, self.audit_encoder, labels)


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
