"""A saved findings model, and the task that maps held-out cases with it, behind the leak guard."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from pydantic import Field

from wsi_ipf.core.files import read_json
from wsi_ipf.core.settings import Settings
from wsi_ipf.experiment.leak_guard import require_held_out
from wsi_ipf.pathology.classifiers.model import PatchSpec
from wsi_ipf.pathology.findings.features import SquareFeatures, SquaresJob
from wsi_ipf.pathology.recipe.settings import UnoutlinedMode
from wsi_ipf.pathology.slides.settings import TileSettings
from wsi_ipf.pathology.squares.classifier import SquareClassifier, SquareLabels
from wsi_ipf.pathology.squares.grid import MAP_CELLS_PER_SIDE
from wsi_ipf.pathology.store import View
from wsi_ipf.pathology.store.cases import case_lineages, hash_case_ids, open_view
from wsi_ipf.workflow.artifacts import Artifact
from wsi_ipf.workflow.tasks import Step, Task, TaskContext, TaskResult

if TYPE_CHECKING:  # it loads torch
    from classify.out_of_distribution import OutOfDistributionReference

FINDINGS_MODEL_KIND = "findings model"
OTHER = "other"  # the finding of tissue that resembles no outline
UNCLIPPED_WARNING = (
    "This model is from version 0.2, whose maps and shares count the glass between pieces of tissue. "
    "To leave it out, run `findings study` with another -o."
)

LABELS_FILE = "calls.npy"
REFERENCE_FILE = "familiar.safetensors"  # a sample of the training patches' features, which an export leaves behind
EVIDENCE = "evidence.json"  # in a study's model/, the part of its metrics that a prediction's report shows
EVIDENCE_KEYS = ("finding", "by_finding")  # they name no case


class FindingsJob(SquaresJob):
    """The settings of the task that fits a findings model.

    Attributes:
        findings: The names of the findings, in the order of their indices. `other` is last.
        cases: The digests of the training cases. An export has none.
        unoutlined: How tissue outside the outlines is treated.
        marks: The keys of the caveats that go with the model's results.
        tiling: How the patches were tiled. Only a model that will meet new slides has this, and keeps its encoder.
        outlines_digest: The digest of `outlines`, which stands for them in the key.
        outlines: By image digest, each outline's finding and its shape as WKB. They are too large for a manifest.
        clipped: Whether glass is left out of the examples and the maps. It is false only for version 0.2's models.
    """

    findings: tuple[str, ...]
    cases: tuple[str, ...]
    unoutlined: UnoutlinedMode
    marks: tuple[str, ...]
    tiling: TileSettings | None
    outlines_digest: str
    outlines: Mapping[str, tuple[tuple[str | None, bytes], ...]] = Field(default={}, exclude=True)
    clipped: bool = False


class FindingsDetails(PatchSpec):
    """The details in a findings model's manifest.

    Attributes:
        examples: The number of labelled squares of each finding that the model learned.
        cases: The number of training cases.
        knows_other: Whether it learned `other` from the tissue outside the outlines.
    """

    examples: dict[str, int]
    cases: int
    knows_other: bool


@dataclass(frozen=True)
class FindingsModel:
    """A typed view of a findings model's artifact."""

    artifact: Artifact
    job: FindingsJob
    training: FindingsDetails

    @classmethod
    def from_artifact(cls, artifact: Artifact) -> "FindingsModel":
        """Read a findings model from its artifact."""
        return cls(artifact, artifact.settings_as(FindingsJob), artifact.details_as(FindingsDetails))

    @classmethod
    def open(cls, path: Path | str) -> "FindingsModel":
        """Open the findings model in a folder."""
        return cls.from_artifact(Artifact.open(path, FINDINGS_MODEL_KIND))

    @property
    def findings(self) -> tuple[str, ...]:
        """The names of the model's findings, without `other` if it never learned that."""
        other = self.job.findings[-1]
        return self.job.findings if other in self.training.examples else self.job.findings[:-1]

    def unlearned(self, findings: Iterable[str]) -> tuple[str, ...]:
        """Return those of these findings that the model saw no example of, and so can never map."""
        return tuple(name for name in findings if name not in self.training.examples)

    def load_reference(self) -> "OutOfDistributionReference | None":
        """Load the out-of-distribution reference, or return None for an export or a model of version 0.2."""
        from classify.out_of_distribution import OutOfDistributionReference
        from wsi_ipf.workflow.training import load_state

        file = self.path / REFERENCE_FILE
        return OutOfDistributionReference(**load_state(file)) if file.is_file() else None

    @property
    def evidence(self) -> dict[str, Any] | None:
        """What the model's study measured, or None for an export or a model of version 0.2."""
        return read_json(self.path / EVIDENCE) if (self.path / EVIDENCE).is_file() else None

    @property
    def path(self) -> Path:
        """The model's folder."""
        return self.artifact.path


class MapJob(Settings):
    """The settings of the task that maps held-out cases."""

    cases: tuple[str, ...]  # digests
    different_patients: bool


def map_task(model: Task, cases: Collection[str], *, different_patients: bool) -> Task:
    """Return the task that maps these cases with the model from the task `model`, which they must not have shaped."""
    job = MapJob(cases=hash_case_ids(cases), different_patients=different_patients)
    return Task(f"{model.name}-maps", MAP_STEP, job, {"model": model, **model.inputs}, model.run_seed)


def _map_cases(context: TaskContext, job: MapJob) -> TaskResult:
    """Write the label of every cell of the held-out cases' maps."""
    model = context.inputs["model"]
    store = context.inputs["store"]
    view = open_view(store, job.cases)
    require_held_out(model.lineage, case_lineages(view), job.different_patients)
    features = SquareFeatures(store, context.inputs["squares"])
    classifier = SquareClassifier.load(model.path)
    labels = []
    for entry in view.entries:
        labels.append(features.classify(entry, classifier, MAP_CELLS_PER_SIDE))
        context.progress(len(labels), len(view.entries))
    np.save(context.folder / LABELS_FILE, np.concatenate(labels))
    return TaskResult(model.lineage, {"patches": len(view)})


MAP_STEP = Step("findings maps", _map_cases, version=1, needs_device=False)


def read_square_labels(maps: Artifact, view: View) -> list[SquareLabels]:
    """Return the labels that `map_task` wrote, as an array for each image of the view that it mapped."""
    by_patch = np.load(maps.path / LABELS_FILE).reshape(len(view), -1)
    ends = np.cumsum([entry.count for entry in view.entries])
    return [labels.ravel() for labels in np.split(by_patch, ends[:-1])]
