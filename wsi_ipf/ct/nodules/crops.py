"""`ct nodules` on a table of cropped nodules, which train the ground-glass network and no detector."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import SimpleITK as sitk
from scipy import ndimage

from classify.metrics import THRESHOLD, youden_threshold
from classify.settings import EncoderSettings
from wsi_ipf.core.arrays import LabelVolume
from wsi_ipf.core.errors import InputError, Problem, ScanError
from wsi_ipf.core.progress import pluralise
from wsi_ipf.core.tables import MissingColumnError, read_table
from wsi_ipf.ct.base.method import CtMethod, ResultTables, ScanArrays
from wsi_ipf.ct.base.networks import BinaryClassifier, ByteImages, TrainingExamples, load_network_weights
from wsi_ipf.ct.base.records import ConcatenatedArray, PreparedScan
from wsi_ipf.ct.base.report import ReportContent, ScanOutputs
from wsi_ipf.ct.nodules import networks, reference, report
from wsi_ipf.ct.nodules.candidates import find_candidates
from wsi_ipf.ct.nodules.networks import ROI_PX, extract_rois
from wsi_ipf.ct.nodules.reference import NODULE_TYPES, equivalent_diameter_mm
from wsi_ipf.ct.nodules.settings import NODULES_PRESETS, NodulesRecipe
from wsi_ipf.ct.scans.reader import errors_with_path, read_label_map, scan_read_errors
from wsi_ipf.ct.scans.scan import AIR_HU, ORIENTATION, Scan
from wsi_ipf.ct.scans.volumes import read_volume
from wsi_ipf.ct.table import MethodColumns, ScanRow
from wsi_ipf.experiment.backbones import find_backbone
from wsi_ipf.workflow.artifacts import Artifact, Record
from wsi_ipf.workflow.tasks import TaskContext

CROP_COLUMNS = MethodColumns(required=("mask", "texture"))
LUNG_HU = -500  # round any nodule there is something darker
MAX_SPAN_MM = 80  # of an outline; a lung mask is wider

CORE_PX = 32  # 22 mm, which every crop holds; a wider view would differ between crops and whole scans


def is_crop_table(table: Path) -> bool:
    """A table of scans has no `texture`, or else names their `nodules`."""
    try:
        rows = read_table(table, ("case", "path", "texture"), ("nodules",)) if table.is_file() else []
    except MissingColumnError:
        return False
    return bool(rows) and not any(row.cells["nodules"] for row in rows)


def read_nodule_crop(row: ScanRow) -> tuple[Scan, LabelVolume]:
    """With its outline. It is no chest, so it is not checked as one."""
    with scan_read_errors(row.files["path"]):
        image = sitk.DICOMOrient(read_volume(row.files["path"]), ORIENTATION)
        values = np.nan_to_num(sitk.GetArrayFromImage(image).astype(np.float32), nan=AIR_HU)
        if values.min() > LUNG_HU:
            raise ScanError(
                Problem(
                    None,
                    f"is not in Hounsfield units: its least value is {values.min():g}.",
                    "Crop it with no window.",
                    kind="windowed crop",
                )
            )
        hu, direction = (
            values.round().clip(AIR_HU, 2**15 - 1).astype(np.int16),
            np.reshape(image.GetDirection(), (3, 3)),
        )
        crop = Scan(hu, np.array(image.GetSpacing()[::-1]), np.array(image.GetOrigin()), direction)
    outline = read_label_map(row.files["mask"], crop)[0] > 0
    with errors_with_path(row.files["mask"]):
        if not outline.any() or (np.ptp(np.argwhere(outline), axis=0) * crop.spacing).max() > MAX_SPAN_MM:
            raise ScanError(f"does not outline one nodule: it is empty, or over {MAX_SPAN_MM} mm wide. Check `mask`.")
    return crop, outline.view(np.uint8)


class NoduleCropsDetails(Record):
    """This method's part of a model's details."""

    ground_glass: EncoderSettings
    threshold_hu: float  # a nodule whose mean is below it is called ground glass


class GroundGlassModel(NamedTuple):
    network: BinaryClassifier
    threshold_hu: float


class NoduleCropsMethod(CtMethod[NodulesRecipe, GroundGlassModel]):
    name, title = "nodule-crops", "CT: ground glass among cropped nodules"
    limitations = (
        "Crops teach which nodules are ground glass, and not how to find nodules. In a whole scan, this model judges "
        "the round structures that a built-in search finds, whose probability is only that search's score. "
        "Nothing here judges malignancy."
    )
    columns, presets, extraction_settings, recipe_type = CROP_COLUMNS, NODULES_PRESETS, (), NodulesRecipe

    def pretrained_files(self) -> dict[str, Path]:
        return find_backbone(self.recipe.backbone, self.recipe.input_px, self.recipe.pretrained).files

    def check_row(self, row: ScanRow) -> None:
        if row.cells["texture"]:
            reference.is_ground_glass(row)

    def read_scan_and_mask(self, row: ScanRow) -> tuple[Scan, LabelVolume]:
        return read_nodule_crop(row)

    def extract(self, scan: Scan, lungs: LabelVolume, row: ScanRow) -> ScanArrays:
        """`lungs` is the nodule's outline. The first region is through its middle."""
        outline = lungs > 0
        centre, diameter = (
            scan.index_to_lps([ndimage.center_of_mass(outline)]),
            equivalent_diameter_mm(outline.sum() * scan.voxel_ml),
        )
        shifts = (0, 1, -1) if networks.spans_adjacent_slices(diameter, scan) else (0,)
        return {
            "regions": _cores(np.concatenate([extract_rois(scan, centre, shift) for shift in shifts])),
            "ground_glass": np.full(len(shifts), float(reference.is_ground_glass(row))),
            "nodule": np.array([[diameter, scan.hu[outline].mean(), reference.is_ground_glass(row)]]),
        }

    def strata(self, scans: Sequence[PreparedScan]) -> dict[str, str]:
        counts: dict[str, int] = defaultdict(int)
        for scan in scans:
            counts[scan.case] += int(scan["ground_glass"][0])
        return {case: str(min(count, 2)) for case, count in counts.items()}

    def fit(self, scans: Sequence[PreparedScan], context: TaskContext) -> dict[str, Any]:
        images, (_, mean_hu, truth) = ConcatenatedArray(scans, "regions"), ConcatenatedArray(scans, "nodule").array.T
        if len(set(truth)) < 2:
            raise InputError("A model needs ground-glass and solid nodules, and one fold's has one kind. Add cases.")
        examples = TrainingExamples(images.take, ConcatenatedArray(scans, "ground_glass").array, images.cases)
        threshold = -youden_threshold(truth == 1, -mean_hu)
        return {
            "ground_glass": networks.train_ground_glass_network(examples, self.recipe, context),
            "threshold_hu": threshold,
        }

    def load(self, model: Artifact, device: str) -> GroundGlassModel:
        facts = model.details_as(NoduleCropsDetails)
        network = load_network_weights(
            BinaryClassifier.from_timm(facts.ground_glass), model.path, networks.GROUND_GLASS_NETWORK, device
        )
        return GroundGlassModel(network, facts.threshold_hu)

    def score(self, model: GroundGlassModel, scan: PreparedScan, files: ScanOutputs | None) -> ResultTables:
        diameter, mean_hu, truth = scan["nodule"][0]
        row = {
            "diameter_mm": round(diameter, 1),
            "label": NODULE_TYPES.names[int(truth)],
            "ground_glass": model.network.probabilities(scan["regions"][:1])[0],
            "mean_hu": round(mean_hu, 1),
            "threshold_hu": round(model.threshold_hu, 1),
        }
        return {"cases": pd.DataFrame([row])}

    def summarise(self, tables: ResultTables, fits: Sequence[Artifact]) -> ReportContent:
        summary = ReportContent()
        report.add_density_comparison(tables["cases"], summary)
        report.add_threshold_table(tables["cases"], summary)
        return summary

    def predict(
        self, model: GroundGlassModel, scan: Scan, lungs: LabelVolume, row: ScanRow, files: ScanOutputs
    ) -> ResultTables:
        candidates = find_candidates(scan, lungs, report.MAX_FINDINGS).query(f"score >= {THRESHOLD}")
        findings = candidates.rename(columns={"score": "probability"})
        findings.insert(0, "finding", range(1, len(findings) + 1))
        images = _cores(extract_rois(scan, findings[["x", "y", "z"]].to_numpy(float)))
        return report.write_nodule_findings(
            findings.assign(ground_glass=model.network.probabilities(images)), scan, lungs, files
        )

    def describe_prediction(self, scan: Mapping[Any, Any]) -> str:
        return f"lists {pluralise(scan['findings'], 'possible nodule')}"


def _cores(images: ByteImages) -> ByteImages:
    margin = (ROI_PX - CORE_PX) // 2
    return images[..., margin:-margin, margin:-margin]
