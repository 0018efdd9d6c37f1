"""`ct ila`: a network scores each slice, and a case model turns that profile into the probability of ILA."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import partial
from itertools import product
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from pydantic import Field, field_validator
from torch import Tensor

from classify.settings import EncoderSettings, FitSettings
from wsi_ipf.core.arrays import Floats, LabelVolume
from wsi_ipf.core.errors import InputError
from wsi_ipf.ct.base.estimators import EstimatorArrays, load_estimators, save_estimators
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


class IlaVariant(NamedTuple):
    """One of the paper's twelve models, which is named after its fields, as in "3-2-forest"."""

    slice_labels: int  # the number of labels, 2 or 3, with which the slice network is trained
    case_labels: int  # the same for the case model
    case_model: str


ILA_VARIANTS = {
    f"{slice_labels}-{case_labels}-{kind}": IlaVariant(slice_labels, case_labels, kind)
    for slice_labels, case_labels, kind in product(GRADE_TARGETS, GRADE_TARGETS, CASE_MODEL_KINDS)
}
ILA_PRESETS: dict[str, dict[str, Any]] = {
    "quick": {
        "folds": 3,
        "inner_folds": 2,
        "backbone": "test_resnet",
        "pretrained": False,
        "input_px": 96,
        "trees": 25,
        "cnn_steps": 40,
        "fit": {"epochs": 0.5, "min_steps": 60, "batch": 16, "learning_rate": 5e-3},
    },
    "standard": {"fit": {"epochs": 10, "min_steps": 200}},
    "paper": {},
}


class IlaRecipe(CtRecipe):
    """The settings of `ct ila`."""

    model: str = "3-2-forest"  # the primary variant
    eligible_only: bool = True  # whether to apply the paper's inclusion criteria
    inner_folds: int = Field(default=3, ge=2, le=10)
    backbone: str = Field(default="resnet18", pattern=r"^[\w.:/-]+$")
    pretrained: bool = True
    input_px: int = Field(default=320, ge=32, le=1024)
    fit: FitSettings = FitSettings()  # of the slice networks
    trees: int = Field(default=300, ge=1)
    cnn_steps: int = Field(default=300, ge=1)

    @field_validator("model")
    @classmethod
    def _check_model_name(cls, name: str) -> str:
        if name not in ILA_VARIANTS:
            raise ValueError(f"there is no model named {name}; choose from {', '.join(ILA_VARIANTS)}")
        return name


class IlaModel(NamedTuple):
    """A loaded model of `ct ila`."""

    slice_networks: dict[int, list[BinaryClassifier]]  # by number of labels, one for each inner fold
    case_models: dict[str, EstimatorArrays]  # by variant
    thresholds: Mapping[str, float]  # each variant's Youden threshold


class IlaDetails(Record):
    """The details that `ct ila` adds to a model's manifest."""

    encoder: EncoderSettings
    slice_networks: list[str]  # named by their inner folds
    thresholds: dict[str, float]


class IlaMethod(CtMethod[IlaRecipe, IlaModel]):
    """Slice networks and case models that detect interstitial lung abnormality, in all twelve of the paper's forms."""

    name = "ila"
    title = "CT: probability of interstitial lung abnormality"
    limitations = (
        "The paper does not describe its slice network, so this one is not the authors', and it has not been validated "
        "on patients. Training weighs ILA and the rest equally, so a probability is not a risk at your prevalence."
    )
    columns = MethodColumns(
        required=("label",), optional=("slices", "kernel", *report.READER_COLUMNS), files=("slices",)
    )
    presets: ClassVar = ILA_PRESETS
    extraction_settings = ("eligible_only", "input_px")
    recipe_type = IlaRecipe

    def check_row(self, row: ScanRow) -> None:
        """Parse the row's grades and its table of graded slices."""
        for column in ("label", *report.READER_COLUMNS):
            if row.cells[column]:
                parse_grade(row.cells[column])
        if "slices" in row.files:
            read_graded_ranges(row.files["slices"], row.case)

    def read_scan_and_mask(self, row: ScanRow) -> tuple[Scan, LabelVolume]:
        """Return an eligible scan and its lungs. The criteria come first, so that an ineligible scan stops no study."""
        scan = read_scan(row.files["path"])
        with errors_with_path(row.files["path"]):
            self._require_eligible(scan, row)
            return scan, find_lungs(scan, row.files.get("mask"))

    def extract(self, scan: Scan, lungs: LabelVolume, row: ScanRow) -> ScanArrays:
        """Return each slice's image, z position and grade. In a case without ILA, ungraded slices count as normal."""
        slice_indices = select_lung_slices(scan, lungs)
        z = slice_z_positions(scan, slice_indices)
        grades = np.full(len(z), UNGRADED)
        if "slices" in row.files:
            grades = read_slice_grades(row.files["slices"], row.case, z)
        if parse_grade(row.label) == NO_ILA:
            grades = np.maximum(grades, NO_ILA)
        images = extract_slice_images(scan, lungs, slice_indices, self.recipe.input_px)
        return {"images": images, "z": z, "grades": grades}

    def strata(self, scans: Sequence[PreparedScan]) -> dict[str, str]:
        """Stratify by the case's grade, and by whether any of its slices is graded ILA."""
        cases_with_ila_slices = {scan.case for scan in scans if (scan["grades"] == ILA).any()}
        return {scan.case: f"{parse_grade(scan.row.label)}{scan.case in cases_with_ila_slices}" for scan in scans}

    def fit(self, scans: Sequence[PreparedScan], context: TaskContext) -> dict[str, Any]:
        """Train slice networks in inner folds, and then fit the case models to their out-of-fold profiles."""
        recipe = self.recipe
        seed = context.seed % 2**32
        fold_by_case = stratified_folds(self.strata(scans), recipe.inner_folds, seed)
        folds = np.array([fold_by_case[scan.case] for scan in scans])
        grades = np.array([parse_grade(scan.row.label) for scan in scans])
        encoder = find_backbone(recipe.backbone, recipe.input_px, pretrained=False).settings.encoder
        profiles = {
            num_labels: self._out_of_fold_profiles(num_labels, scans, folds, encoder, context)
            for num_labels in GRADE_TARGETS
        }
        options = CaseModelOptions(trees=recipe.trees, steps=recipe.cnn_steps, seed=seed)
        case_models = {}
        thresholds = {}
        for name, variant in ILA_VARIANTS.items():
            case_models[name], thresholds[name] = fit_case_model(
                variant.case_model, variant.case_labels, profiles[variant.slice_labels], grades, folds, options
            )
        save_estimators(case_models, context.folder)
        return {"thresholds": thresholds, "encoder": asdict(encoder), "slice_networks": sorted(set(folds.tolist()))}

    def load(self, model: Artifact, device: str) -> IlaModel:
        """Load the slice networks of every inner fold, and the case models."""
        details = model.details_as(IlaDetails)

        def load_network(num_labels: int, fold: str) -> BinaryClassifier:
            network = BinaryClassifier.from_timm(details.encoder)
            return load_network_weights(network, model.path, _slice_network_name(num_labels, fold), device)

        slice_networks = {
            num_labels: [load_network(num_labels, fold) for fold in details.slice_networks]
            for num_labels in GRADE_TARGETS
        }
        return IlaModel(slice_networks, load_estimators(model.path), details.thresholds)

    def score(self, model: IlaModel, scan: PreparedScan, outputs: ScanOutputs | None) -> ResultTables:
        """Score the scan with all twelve variants, and add its grades to the tables."""
        tables = self._score_slices(model, scan["images"], scan["z"], variants=list(ILA_VARIANTS))
        label = scan.row.cells["label"]
        reader_grades = {column: scan.row.cells[column] or None for column in report.READER_COLUMNS}
        tables["cases"] = tables["cases"].assign(label=label, **reader_grades)
        tables["models"] = tables["models"].assign(label=label)
        return tables

    def summarise(self, tables: ResultTables, models: Sequence[Artifact]) -> ReportContent:
        """Report all twelve variants, with the recipe's as the primary one."""
        return report.summarise_ila(tables, self.recipe.model)

    def predict(
        self, model: IlaModel, scan: Scan, lungs: LabelVolume, row: ScanRow, outputs: ScanOutputs
    ) -> ResultTables:
        """Score an eligible scan with the primary variant, and plot its profile and most suspicious slices."""
        self._require_eligible(scan, row)
        slice_indices = select_lung_slices(scan, lungs)
        z = slice_z_positions(scan, slice_indices)
        images = extract_slice_images(scan, lungs, slice_indices, self.recipe.input_px)
        tables = self._score_slices(model, images, z, variants=[self.recipe.model])

        probabilities = tables["slices"]["probability"].to_numpy()
        figure = report.plot_slice_profile(scan, lungs, slice_indices, z, probabilities)
        outputs.write_figure("profile", figure, f"probability of ILA {tables['cases']['probability'][0]:.2f}")
        suspicious = report.most_suspicious_slices(z, probabilities)
        columns = {f"suspicious_z_{rank}": round(z[index], 2) for rank, index in enumerate(suspicious, 1)}
        return {"cases": tables["cases"].assign(**columns), "slices": tables["slices"]}

    def describe_prediction(self, case_row: Mapping[Any, Any]) -> str:
        """Give the scan's probability of ILA."""
        return f"gives interstitial lung abnormality a probability of {case_row['probability']:.2f}"

    def _require_eligible(self, scan: Scan, row: ScanRow) -> None:
        if not self.recipe.eligible_only:
            return
        reasons = exclusion_reasons(scan, row.cells.get("kernel", ""))
        if reasons:
            raise IneligibleScanError(f"not eligible under the paper's rules: {'; '.join(reasons)}.")

    def _out_of_fold_profiles(
        self,
        num_labels: int,
        scans: Sequence[PreparedScan],
        folds: NDArray[np.str_],
        encoder: EncoderSettings,
        context: TaskContext,
    ) -> Floats:
        """Train a slice network for each inner fold, and return each scan's profile from the one that held it out."""
        profiles = {}
        for fold in sorted(set(folds)):
            training = [scan for scan, scan_fold in zip(scans, folds, strict=True) if scan_fold != fold]
            name = _slice_network_name(num_labels, fold)
            network = self._train_slice_network(name, num_labels, training, encoder, context)
            for index in np.flatnonzero(folds == fold).tolist():
                profiles[index] = resample_profile(network.probabilities(scans[index]["images"]))
        return np.array([profiles[index] for index in range(len(scans))])

    def _train_slice_network(
        self, name: str, num_labels: int, scans: Sequence[PreparedScan], encoder: EncoderSettings, context: TaskContext
    ) -> BinaryClassifier:
        """Train and save a network on the scans' graded slices."""
        images = ConcatenatedArray(scans, "images")
        grades = ConcatenatedArray(scans, "grades").array if scans else np.zeros(0, np.int64)
        has_both_kinds_of_slice = {NO_ILA, ILA} <= set(grades)
        has_both_kinds_of_case = len({parse_grade(scan.row.label) == ILA for scan in scans}) == 2
        if not (has_both_kinds_of_slice and has_both_kinds_of_case):
            raise InputError(
                "A slice network needs cases with and without ILA, and slices labelled ILA; one fold's has none. "
                "Give `slices` for at least four cases with ILA, and as many cases without."
            )
        graded = np.flatnonzero(grades != UNGRADED)
        examples = TrainingExamples(
            take=lambda indices: images.take(graded[indices]),
            targets=GRADE_TARGETS[num_labels][grades[graded]],
            cases=images.cases[graded],
        )
        make_trainer = make_balanced_trainer(examples, self.recipe.fit, len(graded), _flip_left_right, context.seed)
        weights = context.files["weights"] if self.recipe.pretrained else None
        return train_and_save_network(
            name, partial(BinaryClassifier.from_timm, encoder, weights), make_trainer, context
        )

    def _score_slices(self, model: IlaModel, images: ByteImages, z: Floats, variants: Sequence[str]) -> ResultTables:
        """Return one scan's tables. A case model scores each slice network's profile, and the scores are averaged."""
        slice_probabilities = {}
        profiles = {}
        for num_labels in {ILA_VARIANTS[name].slice_labels for name in variants}:
            by_network = [network.probabilities(images) for network in model.slice_networks[num_labels]]
            slice_probabilities[num_labels] = np.mean(by_network, 0)
            profiles[num_labels] = np.array([resample_profile(probabilities) for probabilities in by_network])
        scores = {}
        for name in variants:
            by_profile = predict_case_probabilities(model.case_models[name], profiles[ILA_VARIANTS[name].slice_labels])
            scores[name] = float(by_profile.mean())

        primary = self.recipe.model
        model_rows = [(name, score, model.thresholds[name]) for name, score in scores.items()]
        primary_slices = slice_probabilities[ILA_VARIANTS[primary].slice_labels]
        return {
            "cases": pd.DataFrame([{"probability": scores[primary], "youden_threshold": model.thresholds[primary]}]),
            "models": pd.DataFrame(model_rows, columns=["model", "probability", "threshold"]),
            "slices": pd.DataFrame({"z": np.round(z, 2), "probability": primary_slices}),
        }


def _slice_network_name(num_labels: int, fold: str) -> str:
    return f"slices-{num_labels}-{fold}"


def _flip_left_right(images: Tensor) -> Tensor:
    """Mirror each image with a probability of 0.5."""
    flips = torch.rand(len(images), 1, 1, 1, device=images.device) < 0.5
    return torch.where(flips, images.flip(-1), images)
