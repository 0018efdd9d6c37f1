"""`ct texture`."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, ClassVar, Literal

import numpy as np
import pandas as pd
from pydantic import Field

from classify.intervals import bootstrap_mean
from wsi_ipf.core.arrays import Floats, LabelVolume
from wsi_ipf.core.errors import InputError, Problem
from wsi_ipf.core.progress import pluralise
from wsi_ipf.ct.annotations import CIP_TYPES, LabelVocabulary, read_labelled_regions
from wsi_ipf.ct.base.estimators import load_estimators, save_estimators
from wsi_ipf.ct.base.method import ResultTables, ScanArrays
from wsi_ipf.ct.base.point_method import PointMethod, PointRecipe, SamplingGrid, measure_pattern_volumes
from wsi_ipf.ct.base.records import ConcatenatedArray, PreparedScan
from wsi_ipf.ct.base.report import ReportContent, ScanOutputs
from wsi_ipf.ct.morphology import distance_transform
from wsi_ipf.ct.scans.scan import Scan
from wsi_ipf.ct.table import MethodColumns, ScanRow
from wsi_ipf.ct.texture.classifiers import (
    TEXTURE_CLASSIFIERS,
    TextureFitOptions,
    fit_texture_classifiers,
    predict_texture_classes,
)
from wsi_ipf.ct.texture.features import TEXTURE_FEATURE_NAMES, TEXTURE_WINDOW_PX, compute_texture_features
from wsi_ipf.workflow.artifacts import Artifact, Record
from wsi_ipf.workflow.tasks import TaskContext

TEXTURE_PATTERNS = ("normal", "ground glass", "consolidation", "reticular", "emphysema", "honeycombing")
PIXEL_TOLERANCE = 0.2  # interpolation changes the noise, so scans this near the model's pixel size keep their own
AGREEMENTS = {
    "region": "Region: voxels that agree",
    "area": "Area: 1 - half the summed difference",
    "area_as_printed": "Area as printed: 1 - MSE",
}


class TextureRecipe(PointRecipe):
    repeats: int = Field(default=20, ge=1, le=100)
    classifier: Literal["stacking", "voting", "bagging", "forest", "svm", "bayes"] = "stacking"
    select_features: bool = True
    trees: int = Field(default=200, ge=1)
    stride_px: int = Field(default=4, ge=1, le=TEXTURE_WINDOW_PX)


class TextureDetails(Record):
    """This method's part of a model's details."""

    features: list[str]  # those that were selected


class TextureMethod(PointMethod[TextureRecipe, dict[str, Any]]):
    name, title = "texture", "CT texture: six patterns of diffuse lung disease"
    limitations = (
        "Texture depends on the scanner and its kernel, and a window cannot judge the outer 7 mm of lung, which take "
        "their neighbours' label. This implementation has not been validated on patients."
    )
    columns = MethodColumns(optional=("points", "reference"), files=("points", "reference"))
    presets: ClassVar = {
        "quick": {"folds": 3, "repeats": 1, "trees": 30, "stride_px": 6},
        "standard": {},
        "paper": {"stride_px": 1},
    }
    extraction_settings, group_column, recipe_type = ("exclude", "pixel_mm"), "scanner", TextureRecipe
    vocabulary = LabelVocabulary(
        TEXTURE_PATTERNS, {name: "emphysema" for name in CIP_TYPES.values() if "emphysema" in name}
    )
    control_descriptions: ClassVar = {"svm": "a support vector machine (svm)", "bayes": "naive Bayes (bayes)"}
    classifiers_note = (
        "Each row classifies the same measures of texture: svm is a support vector machine, forest a random forest "
        "and bayes naive Bayes. Stacking and voting join those three, and bagging joins several SVMs."
    )

    @property
    def repeats(self) -> int:
        return self.recipe.repeats

    def check_row(self, row: ScanRow) -> None:
        if not {"points", "reference"} & row.files.keys():
            raise InputError("it has neither `points` nor `reference`; give one, or delete the row")
        super().check_row(row)

    def extract(self, scan: Scan, lungs: LabelVolume, row: ScanRow) -> ScanArrays:
        positions, classes = self.read_points(scan, lungs, row)
        marked = np.zeros(scan.hu.shape, np.uint8)
        if "reference" in row.files:
            marked = read_labelled_regions(row.files["reference"], scan, self.vocabulary, self.recipe.exclude) * (
                lungs > 0
            )
            if not marked.any():
                raise InputError(
                    Problem(row.files["reference"], "marks nothing inside the lungs.", "Check `reference`.")
                )
        features = self._features(scan, positions)
        reference = np.flatnonzero(marked).astype(np.uint32)
        arrays: ScanArrays = {"marked_voxels": reference, "marked_patterns": marked.ravel()[reference]}
        return arrays | {"positions": positions, "classes": classes, "features": features}

    def fit(self, scans: Sequence[PreparedScan], context: TaskContext) -> dict[str, Any]:
        features, classes, recipe = (
            ConcatenatedArray(scans, "features"),
            ConcatenatedArray(scans, "classes").array,
            self.recipe,
        )
        self.require_trainable(classes, features.cases.tolist())
        options = TextureFitOptions(recipe.trees, recipe.select_features, context.seed % 2**32)
        model = fit_texture_classifiers(features.array, classes, features.cases, len(TEXTURE_PATTERNS), options)
        save_estimators(model, context.folder)
        return {"features": [TEXTURE_FEATURE_NAMES[number] for number in model["chosen"]]}

    def load(self, model: Artifact, device: str) -> dict[str, Any]:
        return load_estimators(model.path)

    def score(self, model: dict[str, Any], scan: PreparedScan, files: ScanOutputs | None) -> ResultTables:
        tables = self.tabulate_predictions(
            scan,
            predict_texture_classes(model, scan["features"], len(TEXTURE_PATTERNS), TEXTURE_CLASSIFIERS),
            self.recipe.classifier,
        )
        if files and len(scan["marked_voxels"]):
            opened, rows = scan.read_scan_and_mask(), []
            lattice, called = self._whole_lung(model, *opened, TEXTURE_CLASSIFIERS)
            for name, classes in called.items():
                labels = lattice.fill_lungs(classes.astype(np.uint8) + 1)
                rows.append(
                    {"classifier": name}
                    | label_map_agreement(scan["marked_patterns"], labels.ravel()[scan["marked_voxels"]])
                )
                if name == self.recipe.classifier:
                    self.write_map(opened[0], labels, files)
            tables["agreement"] = pd.DataFrame(rows)
        return tables

    def summarise(self, tables: ResultTables, fits: Sequence[Artifact]) -> ReportContent:
        primary = self.recipe.classifier
        ordered = sorted(TEXTURE_CLASSIFIERS, key=lambda name: name != primary)
        summary = self.summarise_points(tables["points"], ordered, "bayes" if primary == "svm" else "svm", "accuracy")
        chosen = Counter(name for fit in fits for name in fit.details_as(TextureDetails).features)
        summary.add_table(
            f"Features that the {pluralise(len(fits), 'model')} chose most",
            ["Feature", "Models"],
            chosen.most_common(10),
        )
        if "agreement" in tables:
            by_case = tables["agreement"].groupby(["classifier", "case"])[list(AGREEMENTS)].mean()
            cross_validated = "fold" in tables["agreement"]
            found = {
                name: {key: bootstrap_mean(values, cross_validated) for key, values in by_case.loc[name].items()}
                for name in ordered
            }
            summary.metrics["agreement"] = found
            summary.add_heading("Whole lungs")
            caption = f"Agreement with the reference maps of {pluralise(len(by_case.loc[primary]), 'held-out case')}"
            summary.add_table(
                caption, ["", *AGREEMENTS.values()], ([name, *row.values()] for name, row in found.items())
            )
            summary.add_note("Only voxels that a reference labels count. The paper's 1 - MSE cannot fall below 0.67.")
        return summary

    def predict(
        self, model: dict[str, Any], scan: Scan, lungs: LabelVolume, row: ScanRow, files: ScanOutputs
    ) -> ResultTables:
        lattice, called = self._whole_lung(model, scan, lungs, (self.recipe.classifier,))
        labels = lattice.fill_lungs(called[self.recipe.classifier].astype(np.uint8) + 1)
        self.write_map(scan, labels, files)
        return {"cases": pd.DataFrame([measure_pattern_volumes(labels, TEXTURE_PATTERNS, scan)])}

    def _features(self, scan: Scan, positions: Floats) -> Floats:
        pixel = self.recipe.pixel_mm
        if np.abs(scan.spacing[1:] / pixel - 1).max() > PIXEL_TOLERANCE:
            spacing = np.array([scan.spacing[0], pixel, pixel])
            scan = scan.resample((0, 0, 0), (scan.hu.shape * scan.spacing / spacing).round(), spacing)
        indices = scan.lps_to_index(positions).round().astype(np.int64)
        features = np.empty((len(indices), len(TEXTURE_FEATURE_NAMES)))
        for plane in np.unique(indices[:, 0]):
            here = indices[:, 0] == plane
            features[here] = compute_texture_features(scan.hu[plane], indices[here, 1:])
        return features

    def _whole_lung(
        self, model: dict[str, Any], scan: Scan, lungs: LabelVolume, wanted: tuple[str, ...]
    ) -> tuple[SamplingGrid, ScanArrays]:
        """Windows that would reach the chest wall are not classified."""
        reach = TEXTURE_WINDOW_PX / 2 * self.recipe.pixel_mm / scan.spacing[1:].mean()
        eroded = np.stack([distance_transform(plane > 0) >= reach for plane in lungs])
        step = (
            np.append(1 / scan.spacing[0], self.recipe.pixel_mm / scan.spacing[1:]) * self.recipe.stride_px / (2, 1, 1)
        )
        lattice = SamplingGrid(scan, lungs, np.maximum(1, step.round()), eroded)
        features = self._features(scan, scan.index_to_lps(lattice.indices))
        parts = [
            predict_texture_classes(model, part, len(TEXTURE_PATTERNS), wanted)
            for part in np.array_split(features, 1 + len(features) // 10**5)
        ]
        return lattice, {name: np.concatenate([part[name] for part in parts]) for name in wanted}


def label_map_agreement(reference: LabelVolume, labels: LabelVolume) -> dict[str, float]:
    shares = [
        np.bincount(values, minlength=len(TEXTURE_PATTERNS) + 1)[1:] / len(values) for values in (reference, labels)
    ]
    off = shares[0] - shares[1]
    values = np.mean(reference == labels), 1 - np.abs(off).sum() / 2, 1 - np.mean(off**2)
    return dict(zip(AGREEMENTS, map(float, values), strict=True))
