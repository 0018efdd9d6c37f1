"""A saved model: the settings and training details in its manifest."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median_low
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
from wsi_ipf.pathology.store.uniformity import feature_patch_widths
from wsi_ipf.workflow.artifacts import Artifact, Record
from wsi_ipf.workflow.tasks import Task

MODEL_KIND = "model"  # the kind of artifact, which every `ModelKind` shares
FAILED_AUDIT = "failed-audit"  # the key of a caveat
COLOUR_PX = 64  # the size at which a patch's colour is measured
COLOUR_WIDTH = 6  # the mean and std of red, green and blue
WEIGHTS = "model.safetensors"
ENCODER = "encoder.safetensors"
MIN_SHARED_CASES = 10  # in each class, for an export to carry its class statistics


class FeatureJob(Settings):
    """The settings of a task that encodes patches."""

    backbone: BackboneSettings | None  # None for colour alone

    @property
    def side(self) -> int:
        """The width in pixels of the images that the encoder takes."""
        return self.backbone.encoder.size if self.backbone else COLOUR_PX

    @property
    def ignores_glass(self) -> bool:
        """Whether a slide's patches are encoded over its section alone, and weigh by their share of it."""
        return bool(self.backbone and self.backbone.encoder.ignore_glass)


class OtherLab(Settings):
    """Another lab's synthetic set or model, from whose class statistics a job also learns. See `OtherCohort`."""

    synthetic: bool
    rows: tuple[int, ...]  # for each of the job's classes, its row in those statistics
    cases: tuple[float, ...]  # the most that each class weighs
    share_of_own: float | None = None


class ModelJob(FeatureJob):
    """The settings of a task that fits a model, which the model's manifest keeps."""

    classes: Classes
    cases: tuple[str, ...] | None  # digests; None for every case in the store, and empty in an export
    marks: tuple[str, ...]  # the keys of the caveats that its scores carry
    for_use: bool  # whether it is to score new input, and so keeps its encoder and an out-of-distribution reference
    tiling: TileSettings | None  # a store's key does not cover its settings, and new input is cut by them
    fit: FitSettings | None = None  # None where the fit has a closed form
    pooling: str | None = None  # the name of its `ModelKind`; None for a fine-tuned network
    linear_head: bool = False  # whether a fine-tuned network's head is linear, and starts as a discriminant
    other_labs: tuple[OtherLab, ...] = ()

    def key_fields(self) -> dict[str, Any]:
        """Return what goes into a key, less the caveats about the synthetic set, which change no weight."""
        caveat_keys = [key for key in self.marks if key not in (FAILED_AUDIT, RECEIVED_SET)]
        return super().key_fields() | {"marks": caveat_keys}


class TrainingSpec(NamedTuple):
    """The classes that a model is to learn, and the cases that it learns from."""

    classes: Classes
    cases: Collection[str] | None  # None for every case in the store
    for_use: bool = False  # True for a final model, which is to score new input

    def job_fields(self, store: Task | Artifact) -> dict[str, Any]:
        """Return the fields of a `ModelJob` that follow from this spec and its store."""
        tiling = tiling_for_key(store) if self.for_use and isinstance(store, Artifact) else None
        return {
            "classes": self.classes,
            "cases": None if self.cases is None else hash_case_ids(self.cases),
            "for_use": self.for_use,
            "tiling": tiling,
        }


def tiling_for_key(store: Artifact) -> TileSettings:
    """Return a store's tile settings without the CZI colour policy, which the store's own key covers."""
    return Store.from_artifact(store).tiling.model_copy(update={"czi_colour": "displayed"})


class PretrainingDetails(Record):
    """The size of the pretraining that came before a model's fine-tuning."""

    patches: int
    steps: int


class PatchSpec(Record):
    """The way that a model's patches were cut, so that new input can be cut alike."""

    patch_um: float | None
    unscaled_patches: bool  # whether any had no known scale
    in_regions: bool  # whether any slide was tiled only inside regions
    tiling: Annotated[TileSettings, BeforeValidator(lambda written: TileSettings.from_manifest(dict(written)))]
    from_slides: bool = False  # whether any was cut from a slide; it is recorded since models can ignore glass
    features: FeatureSpace | None = None  # if it was fitted to feature files, and so takes no pixels
    feature_patch_um: float | None = None  # their patches' median width, which only the slides may have shown

    @staticmethod
    def from_view(view: View, store: Artifact) -> "PatchSpec":
        """Describe the patches of a view of the store."""
        widths = feature_patch_widths(view).values()
        return PatchSpec(
            patch_um=view.patch_um,
            unscaled_patches=any(entry.patch_um is None for entry in view.entries),
            in_regions=any(entry.in_regions for entry in view.entries),
            tiling=Store.from_artifact(store).tiling,
            from_slides=any(entry.kind == "slide" for entry in view.entries),
            features=view.feature_space,
            feature_patch_um=median_low(widths) if widths else None,
        )


class TrainingDetails(PatchSpec):
    """The details in a model's manifest, which say what it learned from."""

    patches: int
    cases: dict[str, int]  # by the class's role
    threshold: float
    steps: int | None = None
    pretraining: PretrainingDetails | None = None
    width: int = COLOUR_WIDTH  # of the features that a pooling model takes
    exported: bool = False  # a copy without the training cases' ids and features
    other_cases: Sequence[list[float] | None] = ()  # each other lab's weight by class; None if it was left out
    reach: dict[str, float] | None = None  # of the out-of-distribution check; None if it keeps no statistics
    own_lineage: dict[str, list[str]] | None = None  # anonymised; only if other labs are in the model's lineage too

    @classmethod
    def from_training(cls, view: View, store: Artifact, classes: Classes, **details: Any) -> "TrainingDetails":
        """Describe a model that was trained on a view of the store. `details` are its other fields."""
        case_classes = [classes.class_name(case_view.entries[0].label) for case_view in view.by_case().values()]
        return cls(
            patches=len(view),
            cases={role: case_classes.count(name) for name, role in classes.roles.items()},
            threshold=THRESHOLD,
            **dict(PatchSpec.from_view(view, store)),
            **details,
        )


@dataclass(frozen=True)
class SavedModel:
    """A model's folder, with typed views of its manifest. `Predictor` loads its weights."""

    artifact: Artifact
    job: ModelJob
    training: TrainingDetails

    @classmethod
    def from_artifact(cls, artifact: Artifact) -> "SavedModel":
        """Read the settings and details of a model's artifact."""
        return cls(artifact, artifact.settings_as(ModelJob), artifact.details_as(TrainingDetails))

    @classmethod
    def open(cls, path: Path | str) -> "SavedModel":
        """Open a model's folder, and raise `InputError` if it is none."""
        return cls.from_artifact(Artifact.open(path, MODEL_KIND))

    @property
    def path(self) -> Path:
        """The model's folder."""
        return self.artifact.path
