"""A saved findings model, and the task that maps held-out cases with it."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydantic import Field

from wsi_ipf.core.settings import Settings
from wsi_ipf.experiment.leak_guard import require_held_out
from wsi_ipf.pathology.classifiers.model import PatchSpec
from wsi_ipf.pathology.findings.features import SquareFeatures, SquaresJob
from wsi_ipf.pathology.recipe.settings import UnoutlinedMode
from wsi_ipf.pathology.slides.settings import TileSettings
from wsi_ipf.pathology.squares.classifier import SquareClassifier, SquareLabels
from wsi_ipf.pathology.squares.grid import SQUARES_PER_PATCH
from wsi_ipf.pathology.store import View
from wsi_ipf.pathology.store.cases import case_lineages, hash_case_ids, open_view
from wsi_ipf.workflow.artifacts import Artifact
from wsi_ipf.workflow.tasks import Step, Task, TaskContext, TaskResult

FINDINGS_MODEL_KIND = "findings model"
OTHER = "other"  # the finding of tissue that is like no outline

CALLS = "calls.npy"


class FindingsJob(SquaresJob):
    findings: tuple[str, ...]
    cases: tuple[str, ...]  # digests; empty in an export
    unoutlined: UnoutlinedMode
    marks: tuple[str, ...]
    tiling: TileSettings | None  # for a model that meets new input, and so keeps its encoder
    outlines_digest: str
    # By image digest: each one's finding, and its shape as WKB. Too large for a manifest.
    outlines: Mapping[str, tuple[tuple[str | None, bytes], ...]] = Field(default={}, exclude=True)


class FindingsDetails(PatchSpec):
    examples: dict[str, int]  # the outlined squares of each finding that it knows
    cases: int
    knows_other: bool  # it learned from the tissue outside the outlines


@dataclass(frozen=True)
class FindingsModel:
    artifact: Artifact
    job: FindingsJob
    training: FindingsDetails

    @classmethod
    def of(cls, artifact: Artifact) -> "FindingsModel":
        return cls(artifact, artifact.settings_as(FindingsJob), artifact.details_as(FindingsDetails))

    @classmethod
    def open(cls, path: Path | str) -> "FindingsModel":
        return cls.of(Artifact.open(path, FINDINGS_MODEL_KIND))

    @property
    def findings(self) -> tuple[str, ...]:
        """Without `other`, if it never learned that."""
        return self.job.findings if self.job.findings[-1] in self.training.examples else self.job.findings[:-1]

    @property
    def path(self) -> Path:
        return self.artifact.path


class MapJob(Settings):
    cases: tuple[str, ...]  # digests
    different_patients: bool


def map_task(model: Task, cases: Collection[str], different_patients: bool) -> Task:
    job = MapJob(cases=hash_case_ids(cases), different_patients=different_patients)
    return Task(f"{model.name}-maps", MAP, job, {"model": model, **model.inputs}, model.run_seed)


def _map(context: TaskContext, job: MapJob) -> TaskResult:
    model, store = context.inputs["model"], context.inputs["store"]
    view = open_view(store, job.cases)
    require_held_out(model.lineage, case_lineages(view), job.different_patients)
    features, finder, calls = SquareFeatures(store, context.inputs["squares"]), SquareClassifier.load(model.path), []
    for entry in view.entries:
        calls.append(features.calls(entry, finder))
        context.update(len(calls), len(view.entries))
    np.save(context.folder / CALLS, np.concatenate(calls))
    return TaskResult(model.lineage, {"patches": len(view)})


def read_square_labels(maps: Artifact, view: View) -> list[SquareLabels]:
    """For each image of the view that was mapped."""
    ends = np.cumsum([entry.count * SQUARES_PER_PATCH for entry in view.entries])
    return np.split(np.load(maps.path / CALLS), ends[:-1])


MAP = Step("findings maps", _map, version=1, needs_device=False)
