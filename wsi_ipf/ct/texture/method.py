"""`ct texture`: classify labelled points by their texture features, and map six patterns over whole lungs."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, ClassVar, Literal

import numpy as np
import pandas as pd
from pydantic import Field

from classify.intervals import bootstrap_mean
from wsi_ipf.core.arrays import Floats, Ints, LabelVolume
from wsi_ipf.core.errors import InputError, Problem
from wsi_ipf.core.progress import pluralise
from wsi_ipf.ct.annotations import CIP_TYPES, LabelVocabulary, read_labelled_regions
from wsi_ipf.ct.base.estimators import EstimatorArrays, load_estimators, save_estimators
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
from wsi_ipf.ct.texture.features import (
    TEXTURE_FEATURE_NAMES,
    TEXTURE_WINDOW_PX,
    compute_volume_texture_features,
)
from wsi_ipf.workflow.artifacts import Artifact, Record
from wsi_ipf.workflow.tasks import TaskContext

TEXTURE_PATTERNS = ("normal", "ground glass", "consolidation", "reticular", "emphysema", "honeycombing")
PIXEL_TOLERANCE = 0.2  # interpolation changes the noise, so scans this near the model's pixel size keep their own
WINDOWS_PER_BATCH = 10**5
AGREEMENT_HEADINGS = {
    "region": "Region: voxels that agree",
    "area": "Area: 1 - half the summed difference",
    "area_as_printed": "Area as printed: 1 - MSE",
}


class TextureRecipe(PointRecipe):
    """The settings of `ct texture`."""

    repeats: int = Field(default=20, ge=1, le=100)
    classifier: Literal["stacking", "voting", "bagging", "forest", "svm", "bayes"] = "stacking"  # the primary one
    select_features: bool = True
    trees: int = Field(default=200, ge=1)
    stride_px: int = Field(default=4, ge=1, le=TEXTURE_WINDOW_PX)  # between the windows of a map


class TextureDetails(Record):
    """The details that `ct texture` adds to a model's manifest."""

    features: list[str]  # the names of the selected features


class TextureMethod(PointMethod[TextureRecipe, EstimatorArrays]):
    """Six classifiers of the texture in an axial window, which are compared within and across scanners."""

    name = "texture"
    title = "CT texture: six patterns of diffuse lung disease"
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
    extraction_settings = ("exclude", "pixel_mm")
    group_column = "scanner"
    recipe_type = TextureRecipe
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
        """The recipe's number of repeats."""
        return self.recipe.repeats

    def check_row(self, row: ScanRow) -> None:
        """Require labelled points or a reference map."""
        if "points" not in row.files and "reference" not in row.files:
            raise InputError("it has neither `points` nor `reference`; give one, or delete the row")
        super().check_row(row)

    def extract(self, scan: Scan, lungs: LabelVolume, row: ScanRow) -> ScanArrays:
        """Return the labelled points with their features, and the reference map's voxels as flat indices and labels."""
        positions, classes = self.read_points(scan, lungs, row)
        reference = self._read_reference_map(scan, lungs, row)
        labelled_voxels = np.flatnonzero(reference).astype(np.uint32)
        return {
            "marked_voxels": labelled_voxels,
            "marked_patterns": reference.ravel()[labelled_voxels],
            "positions": positions,
            "classes": classes,
            "features": self._compute_features(scan, positions),
        }

    def fit(self, scans: Sequence[PreparedScan], context: TaskContext) -> dict[str, Any]:
        """Fit all six classifiers to the labelled points."""
        features = ConcatenatedArray(scans, "features")
        classes = ConcatenatedArray(scans, "classes").array
        self.require_trainable(classes, features.cases.tolist())
        options = TextureFitOptions(self.recipe.trees, self.recipe.select_features, seed=context.seed % 2**32)
        model = fit_texture_classifiers(features.array, classes, features.cases, len(TEXTURE_PATTERNS), options)
        save_estimators(model, context.folder)
        return {"features": [TEXTURE_FEATURE_NAMES[index] for index in model["chosen"]]}

    def load(self, model: Artifact, device: str) -> EstimatorArrays:
        """Load the classifiers, which always run on the CPU."""
        return load_estimators(model.path)

    def score(self, model: EstimatorArrays, scan: PreparedScan, outputs: ScanOutputs | None) -> ResultTables:
        """Classify the labelled points, and compare maps of the whole lungs with the reference map if there is one."""
        predictions = predict_texture_classes(model, scan["features"], len(TEXTURE_PATTERNS), TEXTURE_CLASSIFIERS)
        tables = self.tabulate_predictions(scan, predictions, self.recipe.classifier)
        if outputs and len(scan["marked_voxels"]):
            tables["agreement"] = self._compare_with_reference(model, scan, outputs)
        return tables

    def summarise(self, tables: ResultTables, models: Sequence[Artifact]) -> ReportContent:
        """Report the accuracy on points, the most selected features, and the agreement with reference maps."""
        primary = self.recipe.classifier
        control = "bayes" if primary == "svm" else "svm"
        classifiers = sorted(TEXTURE_CLASSIFIERS, key=lambda name: name != primary)
        content = self.summarise_points(tables["points"], classifiers, control, metric="accuracy")
        selection_counts = Counter(name for model in models for name in model.details_as(TextureDetails).features)
        caption = f"Features that the {pluralise(len(models), 'model')} chose most"
        content.add_table(caption, ["Feature", "Models"], selection_counts.most_common(10))
        if "agreement" in tables:
            _add_agreement_section(content, tables["agreement"], classifiers)
        return content

    def predict(
        self, model: EstimatorArrays, scan: Scan, lungs: LabelVolume, row: ScanRow, outputs: ScanOutputs
    ) -> ResultTables:
        """Map the lungs with the primary classifier, and return each pattern's volume."""
        classifier = self.recipe.classifier
        grid, predictions = self._classify_lungs(model, scan, lungs, (classifier,))
        labels = grid.to_label_map(predictions[classifier])
        self.write_map(scan, labels, outputs)
        return {"cases": pd.DataFrame([measure_pattern_volumes(labels, TEXTURE_PATTERNS, scan)])}

    def _read_reference_map(self, scan: Scan, lungs: LabelVolume, row: ScanRow) -> LabelVolume:
        """Return the row's reference map within the lungs, or zeros if it has none."""
        if "reference" not in row.files:
            return np.zeros(scan.hu.shape, np.uint8)
        path = row.files["reference"]
        reference = read_labelled_regions(path, scan, self.vocabulary, self.recipe.exclude) * (lungs > 0)
        if not reference.any():
            raise InputError(Problem(path, "marks nothing inside the lungs.", "Check `reference`."))
        return reference

    def _compute_features(self, scan: Scan, positions: Floats) -> Floats:
        """Return the features at positions in LPS mm. Slices of another pixel size are first resampled in-plane."""
        pixel_mm = self.recipe.pixel_mm
        if np.abs(scan.spacing[1:] / pixel_mm - 1).max() > PIXEL_TOLERANCE:
            spacing = np.array([scan.spacing[0], pixel_mm, pixel_mm])
            shape = (scan.hu.shape * scan.spacing / spacing).round()
            scan = scan.resample((0, 0, 0), shape, spacing)
        centres = scan.lps_to_index(positions).round().astype(np.int64)
        return compute_volume_texture_features(scan.hu, centres)

    def _classify_lungs(
        self, model: EstimatorArrays, scan: Scan, lungs: LabelVolume, classifiers: tuple[str, ...]
    ) -> tuple[SamplingGrid, dict[str, Ints]]:
        """Return a grid of the windows that do not reach the chest wall, and each classifier's classes for them."""
        half_window = TEXTURE_WINDOW_PX / 2 * self.recipe.pixel_mm / scan.spacing[1:].mean()  # in the scan's pixels
        interior = np.stack([distance_transform(plane > 0) >= half_window for plane in lungs])
        # The stride counts the model's pixels within a slice, and half millimetres between slices.
        unit = np.append(1 / scan.spacing[0], self.recipe.pixel_mm / scan.spacing[1:])
        step = unit * self.recipe.stride_px / (2, 1, 1)
        grid = SamplingGrid(scan, lungs, np.maximum(1, step.round()), usable=interior)
        features = self._compute_features(scan, scan.index_to_lps(grid.indices))
        batches = [
            predict_texture_classes(model, batch, len(TEXTURE_PATTERNS), classifiers)
            for batch in np.array_split(features, 1 + len(features) // WINDOWS_PER_BATCH)
        ]
        return grid, {name: np.concatenate([batch[name] for batch in batches]) for name in classifiers}

    def _compare_with_reference(
        self, model: EstimatorArrays, prepared: PreparedScan, outputs: ScanOutputs
    ) -> pd.DataFrame:
        """Return each classifier's agreement with the scan's reference map, and write the primary one's map."""
        scan, lungs = prepared.read_scan_and_mask()
        grid, predictions = self._classify_lungs(model, scan, lungs, TEXTURE_CLASSIFIERS)
        rows = []
        for name, classes in predictions.items():
            labels = grid.to_label_map(classes)
            agreement = label_map_agreement(prepared["marked_patterns"], labels.ravel()[prepared["marked_voxels"]])
            rows.append({"classifier": name} | agreement)
            if name == self.recipe.classifier:
                self.write_map(scan, labels, outputs)
        return pd.DataFrame(rows)


def label_map_agreement(reference: LabelVolume, labels: LabelVolume) -> dict[str, float]:
    """Return the region and area agreements of two flat arrays of labels, as `AGREEMENT_HEADINGS` defines them."""
    reference_shares, predicted_shares = (
        np.bincount(values, minlength=len(TEXTURE_PATTERNS) + 1)[1:] / len(values) for values in (reference, labels)
    )
    differences = reference_shares - predicted_shares
    return {
        "region": float(np.mean(reference == labels)),
        "area": float(1 - np.abs(differences).sum() / 2),
        "area_as_printed": float(1 - np.mean(differences**2)),
    }


def _add_agreement_section(content: ReportContent, agreement: pd.DataFrame, classifiers: Sequence[str]) -> None:
    """Add each classifier's mean agreement over the cases that have a reference map."""
    by_case = agreement.groupby(["classifier", "case"])[list(AGREEMENT_HEADINGS)].mean()
    cross_validated = "fold" in agreement
    estimates = {
        name: {metric: bootstrap_mean(values, cross_validated) for metric, values in by_case.loc[name].items()}
        for name in classifiers
    }
    content.metrics["agreement"] = estimates
    content.add_heading("Whole lungs")
    num_cases = len(by_case.loc[classifiers[0]])
    content.add_table(
        f"Agreement with the reference maps of {pluralise(num_cases, 'held-out case')}",
        ["", *AGREEMENT_HEADINGS.values()],
        ([name, *row.values()] for name, row in estimates.items()),
    )
    content.add_note("Only voxels that a reference labels count. The paper's 1 - MSE cannot fall below 0.67.")
