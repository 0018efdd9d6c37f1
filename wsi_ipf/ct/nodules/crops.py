"""`ct nodules` on a table of cropped nodules, which train the ground-glass network and no detector."""

from collections import defaultdict
from collections.abc import Sequence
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
from wsi_ipf.core.tables import MissingColumnError, read_table
from wsi_ipf.ct.base.method import ResultTables, ScanArrays
from wsi_ipf.ct.base.networks import BinaryClassifier, ByteImages, TrainingExamples
from wsi_ipf.ct.base.records import ConcatenatedArray, PreparedScan
from wsi_ipf.ct.base.report import ReportContent, ScanOutputs
from wsi_ipf.ct.nodules import networks, reference, report
from wsi_ipf.ct.nodules.base import BaseNodulesMethod
from wsi_ipf.ct.nodules.candidates import find_candidates
from wsi_ipf.ct.nodules.networks import ROI_PX, extract_rois
from wsi_ipf.ct.nodules.reference import NODULE_TYPES, equivalent_diameter_mm
from wsi_ipf.ct.scans.reader import errors_with_path, read_label_map, scan_read_errors
from wsi_ipf.ct.scans.scan import AIR_HU, ORIENTATION, Scan
from wsi_ipf.ct.scans.volumes import read_volume
from wsi_ipf.ct.table import MethodColumns, ScanRow
from wsi_ipf.workflow.artifacts import Artifact, Record
from wsi_ipf.workflow.tasks import TaskContext

LUNG_HU = -500  # every crop has a voxel darker than this, unless it was windowed
MAX_OUTLINE_MM = 80  # a lung mask, given by mistake, is wider
CORE_PX = 32  # 22 mm, which every crop holds; a wider view would differ between crops and whole scans


class NoduleCropsDetails(Record):
    """The details that a study of crops adds to a model's manifest."""

    ground_glass: EncoderSettings
    threshold_hu: float  # the baseline calls a nodule ground glass if its mean density is below this


class GroundGlassModel(NamedTuple):
    """A loaded model of a study of crops: the network, and the threshold on density that it is compared with."""

    network: BinaryClassifier
    threshold_hu: float


class NoduleCropsMethod(BaseNodulesMethod[GroundGlassModel]):
    """The ground-glass network alone, trained on small volumes that each hold one outlined nodule."""

    name = "nodule-crops"
    title = "CT: ground glass among cropped nodules"
    limitations = (
        "Crops teach which nodules are ground glass, and not how to find nodules. In a whole scan, this model judges "
        "the round structures that a built-in search finds, whose probability is only that search's score. "
        "Nothing here judges malignancy."
    )
    columns = MethodColumns(required=("mask", "texture"))
    extraction_settings = ()

    def check_row(self, row: ScanRow) -> None:
        """Parse the row's `texture`."""
        if row.cells["texture"]:
            reference.is_ground_glass(row)

    def read_scan_and_mask(self, row: ScanRow) -> tuple[Scan, LabelVolume]:
        """Return the crop, and the nodule's outline as its mask."""
        return read_nodule_crop(row)

    def extract(self, scan: Scan, lungs: LabelVolume, row: ScanRow) -> ScanArrays:
        """Return the nodule's regions, with the central one first, and its diameter, mean HU and class.

        In this method, `lungs` is the nodule's outline.
        """
        outline = lungs > 0
        centre = scan.index_to_lps([ndimage.center_of_mass(outline)])
        diameter_mm = equivalent_diameter_mm(outline.sum() * scan.voxel_ml)
        is_ground_glass = reference.is_ground_glass(row)
        shifts = (0, 1, -1) if networks.spans_adjacent_slices(diameter_mm, scan) else (0,)
        regions = np.concatenate([extract_rois(scan, centre, shift) for shift in shifts])
        return {
            "regions": _crop_cores(regions),
            "ground_glass": np.full(len(shifts), float(is_ground_glass)),
            "nodule": np.array([[diameter_mm, scan.hu[outline].mean(), is_ground_glass]]),
        }

    def strata(self, scans: Sequence[PreparedScan]) -> dict[str, str]:
        """Stratify by whether a case has no, one or several ground-glass nodules."""
        counts: dict[str, int] = defaultdict(int)
        for scan in scans:
            counts[scan.case] += int(scan["ground_glass"][0])
        return {case: str(min(count, 2)) for case, count in counts.items()}

    def fit(self, scans: Sequence[PreparedScan], context: TaskContext) -> dict[str, Any]:
        """Train the network, and choose the baseline's Youden threshold on mean density."""
        images = ConcatenatedArray(scans, "regions")
        _, mean_hu, targets = ConcatenatedArray(scans, "nodule").array.T
        if len(set(targets)) < 2:
            raise InputError("A model needs ground-glass and solid nodules, and one fold's has one kind. Add cases.")
        threshold_hu = -youden_threshold(targets == 1, -mean_hu)
        examples = TrainingExamples(images.take, ConcatenatedArray(scans, "ground_glass").array, images.cases)
        encoder = networks.train_ground_glass_network(examples, self.recipe, context)
        return {"ground_glass": encoder, "threshold_hu": threshold_hu}

    def load(self, model: Artifact, device: str) -> GroundGlassModel:
        """Load the network and the baseline's threshold."""
        details = model.details_as(NoduleCropsDetails)
        network = networks.load_ground_glass_network(details.ground_glass, model.path, device)
        return GroundGlassModel(network, details.threshold_hu)

    def score(self, model: GroundGlassModel, scan: PreparedScan, outputs: ScanOutputs | None) -> ResultTables:
        """Classify the region through the nodule's centre."""
        diameter_mm, mean_hu, target = scan["nodule"][0]
        row = {
            "diameter_mm": round(diameter_mm, 1),
            "label": NODULE_TYPES.names[int(target)],
            "ground_glass": model.network.probabilities(scan["regions"][:1])[0],
            "mean_hu": round(mean_hu, 1),
            "threshold_hu": round(model.threshold_hu, 1),
        }
        return {"cases": pd.DataFrame([row])}

    def summarise(self, tables: ResultTables, models: Sequence[Artifact]) -> ReportContent:
        """Compare the network with the baseline, and report it at each threshold."""
        content = ReportContent()
        report.add_density_comparison(tables["cases"], content)
        report.add_threshold_table(tables["cases"], content)
        return content

    def predict(
        self, model: GroundGlassModel, scan: Scan, lungs: LabelVolume, row: ScanRow, outputs: ScanOutputs
    ) -> ResultTables:
        """Classify the best candidates of a whole scan. With no detector, the search's score is their probability."""
        candidates = find_candidates(scan, lungs, limit=report.MAX_FINDINGS).query(f"score >= {THRESHOLD}")
        findings = candidates.rename(columns={"score": "probability"})
        findings.insert(0, "finding", range(1, len(findings) + 1))
        images = _crop_cores(extract_rois(scan, findings[["x", "y", "z"]].to_numpy(float)))
        findings = findings.assign(ground_glass=model.network.probabilities(images))
        return report.write_nodule_findings(findings, scan, lungs, outputs)


def _crop_cores(images: ByteImages) -> ByteImages:
    margin = (ROI_PX - CORE_PX) // 2
    return images[..., margin:-margin, margin:-margin]


def is_crop_table(table: Path) -> bool:
    """Return whether a table lists crops. A table of scans has no column `texture`, or else it names `nodules`."""
    if not table.is_file():
        return False
    try:
        rows = read_table(table, ("case", "path", "texture"), ("nodules",))
    except MissingColumnError:
        return False
    return bool(rows) and not any(row.cells["nodules"] for row in rows)


def read_nodule_crop(row: ScanRow) -> tuple[Scan, LabelVolume]:
    """Return a row's crop and its nodule's outline. A crop is not a chest, so it skips the checks of a scan."""
    with scan_read_errors(row.files["path"]):
        image = sitk.DICOMOrient(read_volume(row.files["path"]), ORIENTATION)
        values = np.nan_to_num(sitk.GetArrayFromImage(image).astype(np.float32), nan=AIR_HU)
        if values.min() > LUNG_HU:
            cause = f"is not in Hounsfield units: its least value is {values.min():g}."
            raise ScanError(Problem(None, cause, "Crop it with no window.", kind="windowed crop"))
        hu = values.round().clip(AIR_HU, 2**15 - 1).astype(np.int16)
        spacing = np.array(image.GetSpacing()[::-1])
        direction = np.reshape(image.GetDirection(), (3, 3))
        crop = Scan(hu, spacing, np.array(image.GetOrigin()), direction)
    outline = read_label_map(row.files["mask"], crop)[0] > 0
    with errors_with_path(row.files["mask"]):
        if not outline.any() or (np.ptp(np.argwhere(outline), axis=0) * crop.spacing).max() > MAX_OUTLINE_MM:
            raise ScanError(
                f"does not outline one nodule: it is empty, or over {MAX_OUTLINE_MM} mm wide. Check `mask`."
            )
    return crop, outline.view(np.uint8)
