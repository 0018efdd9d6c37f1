"""`ct ila`."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pandas as pd
import torch
from pydantic import Field, field_validator
from torch import Tensor

from classify.settings import EncoderSettings, FitSettings
from wsi_ipf.core.arrays import Floats, LabelVolume
from wsi_ipf.core.errors import InputError
from wsi_ipf.ct.base.estimators import load_estimators, save_estimators
from wsi_ipf.ct.base.method import CtMethod, CtRecipe, IneligibleScanError, ResultTables, ScanArrays
from wsi_ipf.ct.base.networks import (
    BinaryClassifier,
    ByteImages,
    TrainingExamples,
    load_network_weights,
    make_balanced_trainer,
    train_and_save_network,
)
from wsi_ipf.ct.base.records import ConcatenatedArray, PreparedScan
from wsi_ipf.ct.base.report import ReportContent, ScanOutputs
from wsi_ipf.ct.ila import report
from wsi_ipf.ct.ila.case_models import (
    CASE_MODEL_KINDS,
    GRADE_TARGETS,
    CaseModelOptions,
    fit_case_model,
    predict_case_probabilities,
    resample_profile,
)
from wsi_ipf.ct.ila.slices import (
    UNGRADED,
    exclusion_reasons,
    extract_slice_images,
    read_graded_ranges,
    read_slice_grades,
    select_lung_slices,
    slice_z_positions,
)
from wsi_ipf.ct.lungs import find_lungs
from wsi_ipf.ct.scans.reader import errors_with_path, read_scan
from wsi_ipf.ct.scans.scan import Scan
from wsi_ipf.ct.table import ILA, NO_ILA, MethodColumns, ScanRow, parse_grade
from wsi_ipf.experiment.backbones import find_backbone
from wsi_ipf.experiment.folds import stratified_folds
from wsi_ipf.workflow.artifacts import Artifact, Record
from wsi_ipf.workflow.tasks import TaskContext

MODELS = {
    f"{first}-{second}-{kind}": (first, second, kind)
    for first, second, kind in product(GRADE_TARGETS, GRADE_TARGETS, CASE_MODEL_KINDS)
}
QUICK = {"folds": 3, "inner_folds": 2, "backbone": "test_resnet", "pretrained": False, "input_px": 96, "trees": 25}


class IlaRecipe(CtRecipe):
    model: str = "3-2-forest"
    eligible_only: bool = True
    inner_folds: int = Field(default=3, ge=2, le=10)
    backbone: str = Field(default="resnet18", pattern=r"^[\w.:/-]+$")
    pretrained: bool = True
    input_px: int = Field(default=320, ge=32, le=1024)
    fit: FitSettings = FitSettings()
    trees: int = Field(default=300, ge=1)
    cnn_steps: int = Field(default=300, ge=1)

    @field_validator("model")
    @classmethod
    def _is_known(cls, name: str) -> str:
        if name not in MODELS:
            raise ValueError(f"there is no model named {name}; choose from {', '.join(MODELS)}")
        return name


class IlaModel(NamedTuple):
    slices: dict[int, list[BinaryClassifier]]  # by number of labels
    cases: dict[str, Any]
    thresholds: Mapping[str, float]


class IlaDetails(Record):
    """This method's part of a model's details."""

    encoder: EncoderSettings
    slice_networks: list[str]  # named by their inner folds
    thresholds: dict[str, float]


class IlaMethod(CtMethod[IlaRecipe, IlaModel]):
    name, title = "ila", "CT: probability of interstitial lung abnormality"
    limitations = (
        "The paper does not describe its slice network, so this one is not the authors', and it has not been validated "
        "on patients. Training weighs ILA and the rest equally, so a probability is not a risk at your prevalence."
    )
    columns = MethodColumns(("label",), ("slices", "kernel", *report.READER_COLUMNS), ("slices",))
    presets: ClassVar = {
        "quick": QUICK | {"cnn_steps": 40, "fit": {"epochs": 0.5, "min_steps": 60, "batch": 16, "learning_rate": 5e-3}},
        "standard": {"fit": {"epochs": 10, "min_steps": 200}},
        "paper": {},
    }
    extraction_settings, recipe_type = ("eligible_only", "input_px"), IlaRecipe

    def pretrained_files(self) -> dict[str, Path]:
        return find_backbone(self.recipe.backbone, self.recipe.input_px, self.recipe.pretrained).files

    def check_row(self, row: ScanRow) -> None:
        for column in ("label", *report.READER_COLUMNS):
            if row.cells[column]:
                parse_grade(row.cells[column])
        if "slices" in row.files:
            read_graded_ranges(row.files["slices"], row.case)

    def read_scan_and_mask(self, row: ScanRow) -> tuple[Scan, LabelVolume]:
        """Return an eligible scan and its lungs. The rules come first: a scan that they leave out stops no study."""
        scan = read_scan(row.files["path"])
        with errors_with_path(row.files["path"]):
            self._require_eligible(scan, row)
            return scan, find_lungs(scan, row.files.get("mask"))

    def extract(self, scan: Scan, lungs: LabelVolume, row: ScanRow) -> ScanArrays:
        planes = select_lung_slices(scan, lungs)
        z, grades = slice_z_positions(scan, planes), np.full(len(planes), UNGRADED)
        if "slices" in row.files:
            grades = read_slice_grades(row.files["slices"], row.case, z)
        if parse_grade(row.label) == NO_ILA:
            grades = np.maximum(grades, NO_ILA)
        return {"images": extract_slice_images(scan, lungs, planes, self.recipe.input_px), "z": z, "grades": grades}

    def strata(self, scans: Sequence[PreparedScan]) -> dict[str, str]:
        with_slices = {scan.case for scan in scans if (scan["grades"] == ILA).any()}
        return {scan.case: f"{parse_grade(scan.row.label)}{scan.case in with_slices}" for scan in scans}

    def fit(self, scans: Sequence[PreparedScan], context: TaskContext) -> dict[str, Any]:
        """Each case's profile comes from a slice network that did not train on it."""
        recipe, seed = self.recipe, context.seed % 2**32
        fold_of = stratified_folds(self.strata(scans), recipe.inner_folds, seed)
        folds, grades = np.array([fold_of[s.case] for s in scans]), np.array([parse_grade(s.row.label) for s in scans])
        encoder = find_backbone(recipe.backbone, recipe.input_px, False).settings.encoder
        profiles: dict[int, dict[int, Floats]] = {labels: {} for labels in GRADE_TARGETS}
        for labels, fold in product(GRADE_TARGETS, sorted(set(folds))):
            training = [scan for scan, own in zip(scans, folds, strict=True) if own != fold]
            network = self._slice_network(f"slices-{labels}-{fold}", labels, training, encoder, context)
            for number in np.flatnonzero(folds == fold).tolist():
                profiles[labels][number] = resample_profile(network.probabilities(scans[number]["images"]))
        effort, models, thresholds = CaseModelOptions(recipe.trees, recipe.cnn_steps, seed), {}, {}
        for name, (first, second, kind) in MODELS.items():
            unseen = np.array([profiles[first][number] for number in range(len(scans))])
            models[name], thresholds[name] = fit_case_model(kind, second, unseen, grades, folds, effort)
        save_estimators(models, context.folder)
        return {"thresholds": thresholds, "encoder": asdict(encoder), "slice_networks": sorted(set(folds.tolist()))}

    def load(self, model: Artifact, device: str) -> IlaModel:
        facts = model.details_as(IlaDetails)
        encoder, folds = facts.encoder, facts.slice_networks
        slices = {
            labels: [
                load_network_weights(BinaryClassifier.from_timm(encoder), model.path, f"slices-{labels}-{fold}", device)
                for fold in folds
            ]
            for labels in GRADE_TARGETS
        }
        return IlaModel(slices, load_estimators(model.path), facts.thresholds)

    def score(self, model: IlaModel, scan: PreparedScan, files: ScanOutputs | None) -> ResultTables:
        tables, label = self._scored(model, scan["images"], scan["z"], list(MODELS)), scan.row.cells["label"]
        readers = {reader: scan.row.cells[reader] or None for reader in report.READER_COLUMNS}
        return tables | {
            "cases": tables["cases"].assign(label=label, **readers),
            "models": tables["models"].assign(label=label),
        }

    def summarise(self, tables: ResultTables, fits: Sequence[Artifact]) -> ReportContent:
        return report.summarise_ila(tables, self.recipe.model)

    def predict(
        self, model: IlaModel, scan: Scan, lungs: LabelVolume, row: ScanRow, files: ScanOutputs
    ) -> ResultTables:
        self._require_eligible(scan, row)
        planes = select_lung_slices(scan, lungs)
        z = slice_z_positions(scan, planes)
        tables = self._scored(
            model, extract_slice_images(scan, lungs, planes, self.recipe.input_px), z, [self.recipe.model]
        )
        slices, title = (
            tables["slices"]["probability"].to_numpy(),
            f"probability of ILA {tables['cases']['probability'][0]:.2f}",
        )
        files.write_figure("profile", report.plot_slice_profile(scan, lungs, planes, z, slices), title)
        suspicious = {
            f"suspicious_z_{rank}": round(z[n], 2) for rank, n in enumerate(report.most_suspicious_slices(z, slices), 1)
        }
        return {"cases": tables["cases"].assign(**suspicious), "slices": tables["slices"]}

    def describe_prediction(self, scan: Mapping[Any, Any]) -> str:
        return f"gives interstitial lung abnormality a probability of {scan['probability']:.2f}"

    def _require_eligible(self, scan: Scan, row: ScanRow) -> None:
        if self.recipe.eligible_only and (reasons := exclusion_reasons(scan, row.cells.get("kernel", ""))):
            raise IneligibleScanError(f"not eligible under the paper's rules: {'; '.join(reasons)}.")

    def _slice_network(
        self, name: str, labels: int, scans: Sequence[PreparedScan], encoder: EncoderSettings, context: TaskContext
    ) -> BinaryClassifier:
        images, grades = (
            ConcatenatedArray(scans, "images"),
            ConcatenatedArray(scans, "grades").array if scans else np.zeros(0, np.int64),
        )
        if not {NO_ILA, ILA} <= set(grades) or len({parse_grade(scan.row.label) == ILA for scan in scans}) < 2:
            raise InputError(
                "A slice network needs cases with and without ILA, and slices labelled ILA; one fold's has none. "
                "Give `slices` for at least four cases with ILA, and as many cases without."
            )
        known, fit = np.flatnonzero(grades != UNGRADED), self.recipe.fit
        examples = TrainingExamples(
            lambda rows: images.take(known[rows]), GRADE_TARGETS[labels][grades[known]], images.cases[known]
        )
        trainer = make_balanced_trainer(examples, fit, len(known), _mirrored, context.seed)
        build = partial(
            BinaryClassifier.from_timm, encoder, context.files["weights"] if self.recipe.pretrained else None
        )
        return train_and_save_network(name, build, trainer, context)

    def _scored(self, model: IlaModel, images: ByteImages, z: Floats, names: Sequence[str]) -> ResultTables:
        """A case model answers for each slice network's profile, and the answers are averaged."""
        used, primary = {MODELS[name][0] for name in names}, self.recipe.model
        slices = {labels: [network.probabilities(images) for network in model.slices[labels]] for labels in used}
        profiles = {labels: np.array([resample_profile(each) for each in found]) for labels, found in slices.items()}
        scores = {
            name: float(predict_case_probabilities(model.cases[name], profiles[MODELS[name][0]]).mean())
            for name in names
        }
        rows = [(name, score, model.thresholds[name]) for name, score in scores.items()]
        return {
            "cases": pd.DataFrame([{"probability": scores[primary], "youden_threshold": model.thresholds[primary]}]),
            "models": pd.DataFrame(rows, columns=["model", "probability", "threshold"]),
            "slices": pd.DataFrame({"z": np.round(z, 2), "probability": np.mean(slices[MODELS[primary][0]], 0)}),
        }


def _mirrored(images: Tensor) -> Tensor:
    return torch.where(torch.rand(len(images), 1, 1, 1, device=images.device) < 0.5, images.flip(-1), images)
