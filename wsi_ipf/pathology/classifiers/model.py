"""A saved model: the settings and training details in its manifest."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import BeforeValidator

from classify.metrics import THRESHOLD
from classify.settings import FitSettings
from wsi_ipf.core.settings import Settings
from wsi_ipf.experiment.backbones import BackboneSettings
from wsi_ipf.experiment.caveats import RECEIVED_SET
from wsi_ipf.experiment.labels import Classes
from wsi_ipf.pathology.slides.settings import TileSettings
from wsi_ipf.pathology.store import Store, View
from wsi_ipf.pathology.store.cases import hash_case_ids
from wsi_ipf.pathology.store.feature_files import FeatureSpace
from wsi_ipf.workflow.artifacts import Artifact, Record
from wsi_ipf.workflow.tasks import Task

MODEL_KIND = "model"
FAILED_AUDIT = "failed-audit"  # a mark
COLOUR_PX, COLOUR_WIDTH = 64, 6
WEIGHTS = "model.safetensors"
ENCODER = "encoder.safetensors"


class FeatureJob(Settings):
    backbone: BackboneSettings | None  # None for colour alone

    @property
    def side(self) -> int:
        return self.backbone.encoder.size if self.backbone else COLOUR_PX


class ModelJob(FeatureJob):
    classes: Classes
    cases: tuple[str, ...] | None  # digests; None for every case in the store, and empty in an export
    marks: tuple[str, ...]
    for_use: bool  # on new input, so it needs what tells that a case is unfamiliar
    tiling: TileSettings | None  # a store's key does not cover its settings, and new input is cut by them
    fit: FitSettings | None = None  # None where the fit has a closed form
    pooling: str | None = None  # the name of its `ModelKind`; None for a fine-tuned network
    linear_head: bool = False  # of a fine-tuned network; it starts as a discriminant

    def key_fields(self) -> dict[str, Any]:
        """Return what goes into a key, less the marks about its synthetic set, which change no weight."""
        return super().key_fields() | {
            "marks": [mark for mark in self.marks if mark not in (FAILED_AUDIT, RECEIVED_SET)]
        }


class TrainingSpec(NamedTuple):
    """What a model is to learn, and from whom."""

    classes: Classes
    cases: Collection[str] | None  # None for every case in the store
    for_use: bool = False

    def job_fields(self, store: Task | Artifact) -> dict[str, Any]:
        tiling = tiling_for_key(store) if self.for_use and isinstance(store, Artifact) else None
        return {
            "classes": self.classes,
            "cases": None if self.cases is None else hash_case_ids(self.cases),
            "for_use": self.for_use,
            "tiling": tiling,
        }


def tiling_for_key(store: Artifact) -> TileSettings:
    """For a key. A colour policy that matters shows in the store's own."""
    return Store.from_artifact(store).tiling.model_copy(update={"czi_colour": "displayed"})


class PretrainingDetails(Record):
    patches: int
    steps: int


class PatchSpec(Record):
    """How a model's patches were cut, so that new input can be cut alike."""

    patch_um: float | None
    unscaled_patches: bool
    in_regions: bool
    tiling: Annotated[TileSettings, BeforeValidator(lambda written: TileSettings.from_manifest(dict(written)))]
    features: FeatureSpace | None = None  # if it was fitted to feature files, and so takes no pixels

    @staticmethod
    def of(view: View, store: Artifact) -> "PatchSpec":
        return PatchSpec(
            patch_um=view.patch_um,
            unscaled_patches=any(entry.patch_um is None for entry in view.entries),
            in_regions=any(entry.in_regions for entry in view.entries),
            tiling=Store.from_artifact(store).tiling,
            features=view.feature_space,
        )


class TrainingDetails(PatchSpec):
    """What a model learned from."""

    patches: int
    cases: dict[str, int]  # by the class's role
    threshold: float
    steps: int | None = None
    pretraining: PretrainingDetails | None = None
    width: int = COLOUR_WIDTH  # of the features that a pooling model takes
    exported: bool = False  # a copy without the training cases' ids and features

    @classmethod
    def on(cls, view: View, store: Artifact, classes: Classes, **facts: Any) -> "TrainingDetails":
        names = [classes.class_name(part.entries[0].label) for part in view.by_case().values()]
        return cls(
            patches=len(view),
            cases={role: names.count(name) for name, role in classes.roles.items()},
            threshold=THRESHOLD,
            **dict(PatchSpec.of(view, store)),
            **facts,
        )


@dataclass(frozen=True)
class SavedModel:
    artifact: Artifact
    job: ModelJob
    training: TrainingDetails

    @classmethod
    def of(cls, artifact: Artifact) -> "SavedModel":
        return cls(artifact, artifact.settings_as(ModelJob), artifact.details_as(TrainingDetails))

    @classmethod
    def open(cls, path: Path | str) -> "SavedModel":
        return cls.of(Artifact.open(path, MODEL_KIND))

    @property
    def path(self) -> Path:
        return self.artifact.path
