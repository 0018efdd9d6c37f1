"""`ct nodules` on whole scans: a detector scores the candidates, and a second network recognises ground glass."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.spatial.distance import cdist

from classify.metrics import THRESHOLD
from classify.settings import EncoderSettings
from wsi_ipf.core.arrays import Floats, LabelVolume, Mask
from wsi_ipf.core.errors import InputError, Message
from wsi_ipf.core.progress import pluralise
from wsi_ipf.ct.annotations import require_in_lungs
from wsi_ipf.ct.base.method import CtMethod, ResultTables, ScanArrays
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
from wsi_ipf.ct.nodules import networks, report
from wsi_ipf.ct.nodules.base import BaseNodulesMethod
from wsi_ipf.ct.nodules.candidates import GEOMETRY_COLUMNS, CandidateSearch, find_candidates, non_max_suppression
from wsi_ipf.ct.nodules.crops import NoduleCropsMethod, is_crop_table
from wsi_ipf.ct.nodules.downloads import (
    UNANNOTATED_SERIES,
    has_unknown_patient,
    may_be_ranker_training_case,
    read_download_rows,
)
from wsi_ipf.ct.nodules.networks import augment_rois, build_detector, extract_rois
from wsi_ipf.ct.nodules.reference import (
    NODULE_TYPES,
    ReferenceNodule,
    parse_lidc_xml,
    read_reference_nodules,
    read_tabulated_nodules,
)
from wsi_ipf.ct.scans.scan import Scan
from wsi_ipf.ct.scans.volumes import is_volume_file
from wsi_ipf.ct.table import MethodColumns, ScanRow
from wsi_ipf.workflow.artifacts import Artifact, Record
from wsi_ipf.workflow.tasks import TaskContext

UNKNOWN_PATIENTS_WARNING = (
    "The download names no patients, so each scan counts as a case. A patient with two scans may be both trained "
    "and scored on, which flatters the figures. Put LIDC-IDRI's metadata.csv or LIDC-IDRI_MetaData.csv in its folder."
)
AMBIGUOUS_MARGIN_MM = 3  # a candidate this near an annotation's edge is neither a sure positive nor a sure negative

# Arrays of nodules have a column for each field of `ReferenceNodule`, and arrays of candidates have the first four.
POSITION = slice(0, 3)
GEOMETRY = slice(0, 4)
DIAMETER, GROUND_GLASS, READERS, IS_RELEVANT = range(3, 7)


class NoduleNetworks(NamedTuple):
    """A loaded model of `ct nodules`."""

    detector: BinaryClassifier
    ground_glass: BinaryClassifier | None  # None unless the training nodules were of both kinds


class NodulesDetails(Record):
    """The details that `ct nodules` adds to a model's manifest."""

    ground_glass: EncoderSettings | None


class NodulesMethod(BaseNodulesMethod[NoduleNetworks]):
    """Detection of nodules in whole scans, which is scored by the rules of the LUNA16 challenge."""

    name = "nodules"
    title = "CT: nodules and ground glass"
    limitations = (
        "A probability says how much a region looks like the marked nodules, and nothing about malignancy. "
        "This implementation has not been validated on patients."
    )
    columns = MethodColumns(optional=("nodules", "ignore"), files=("nodules", "ignore"))
    extraction_settings = ("min_readers", "candidates", "search")

    @classmethod
    def for_table(cls, table: Path) -> type[CtMethod[Any, Any]]:
        """Return the method for crops if the table lists crops, and otherwise this one."""
        return NoduleCropsMethod if is_crop_table(table) else cls

    def read_rows(self, table: Path) -> tuple[list[ScanRow], list[Message]]:
        """Read a table of scans, or the folder of a LUNA16 or LIDC-IDRI download."""
        if table.is_dir():
            return read_download_rows(table), []
        rows, problems = super().read_rows(table)
        if rows and not problems and not any("nodules" in row.files for row in rows):
            problems.append("no row names a file of marked nodules; add the column `nodules`, or `texture` for crops")
        return rows, problems

    def warnings(self, rows: Sequence[ScanRow]) -> list[str]:
        """Warn of scans whose patient is unknown, and of those that fell back on the rule-based search."""
        warnings = []
        if any(map(has_unknown_patient, rows)):
            warnings.append(UNKNOWN_PATIENTS_WARNING)
        num_fallbacks = sum(self._choose_search(row) != self.recipe.search for row in rows)
        if num_fallbacks:
            warnings.append(
                f"The search by rule was used for {pluralise(num_fallbacks, 'scan')}, as the learned search was fitted "
                "to patients of LIDC-IDRI, who may include theirs. It finds fewer nodules."
            )
        return warnings

    def check_row(self, row: ScanRow) -> None:
        """Parse the row's annotations, unless they are a label map or the row comes from a download."""
        path = row.files.get("nodules")
        if not path or not row.line or is_volume_file(path):
            return
        if path.suffix.lower() == ".xml":
            parse_lidc_xml(path)
        else:
            read_tabulated_nodules(path, row)

    def extract(self, scan: Scan, lungs: LabelVolume, row: ScanRow) -> ScanArrays:
        """Return the candidates with their regions and targets, and the annotated nodules with their regions.

        A candidate's target is NaN if it is ambiguous. "nodule_regions" starts with the central region of each nodule,
        and the off-centre regions of the larger ones follow.
        """
        if UNANNOTATED_SERIES in row.cells:
            raise InputError("no XML file describes this series. Add the LIDC-IDRI annotations to the folder.")
        reference = read_reference_nodules(row, scan, self.recipe.min_readers)
        annotations = np.reshape(reference, (-1, len(ReferenceNodule._fields)))
        nodules = annotations[annotations[:, IS_RELEVANT] == 1]
        ignored = annotations[annotations[:, IS_RELEVANT] == 0]
        if len(nodules):
            require_in_lungs(row.files["nodules"], nodules[:, POSITION], scan, lungs, nodules[:, DIAMETER] / 2)

        candidates = self._find_candidates(scan, lungs, self._choose_search(row))
        enlarged = annotations.copy()
        enlarged[:, DIAMETER] += 2 * AMBIGUOUS_MARGIN_MM
        targets = np.zeros(len(candidates))
        targets[_find_hits(candidates, enlarged).any(1)] = np.nan
        targets[_find_hits(candidates, nodules).any(1)] = 1

        large = nodules[networks.spans_adjacent_slices(nodules[:, DIAMETER], scan)]
        nodules_by_shift = {0: nodules, 1: large, -1: large}
        nodule_regions = [extract_rois(scan, rows[:, POSITION], shift) for shift, rows in nodules_by_shift.items()]
        return {
            "candidates": candidates,
            "regions": extract_rois(scan, candidates[:, POSITION]),
            "targets": targets,
            "nodules": nodules,
            "ignored": ignored,
            "nodule_regions": np.concatenate(nodule_regions),
            "ground_glass": np.concatenate([rows[:, GROUND_GLASS] for rows in nodules_by_shift.values()]),
        }

    def strata(self, scans: Sequence[PreparedScan]) -> dict[str, str]:
        """Stratify by whether a case has no nodule (0), has nodules (1), or has ground glass among them (2)."""
        strata: dict[str, int] = defaultdict(int)
        for scan in scans:
            has_nodules = len(scan["nodules"]) > 0
            has_ground_glass = 1 in scan["ground_glass"]
            strata[scan.case] = max(strata[scan.case], int(has_nodules) + int(has_ground_glass))
        return {case: str(stratum) for case, stratum in strata.items()}

    def fit(self, scans: Sequence[PreparedScan], context: TaskContext) -> dict[str, Any]:
        """Train the detector, and the ground-glass network too if there are nodules of both kinds."""
        nodule_images = ConcatenatedArray(scans, "nodule_regions")
        self._train_detector(scans, nodule_images, context)
        targets = ConcatenatedArray(scans, "ground_glass").array
        if not {0, 1} <= set(targets):
            return {"ground_glass": None}
        labelled = np.flatnonzero(~np.isnan(targets))
        examples = TrainingExamples(
            take=lambda indices: nodule_images.take(labelled[indices]),
            targets=targets[labelled],
            cases=nodule_images.cases[labelled],
        )
        return {"ground_glass": networks.train_ground_glass_network(examples, self.recipe, context)}

    def load(self, model: Artifact, device: str) -> NoduleNetworks:
        """Load the detector, and the ground-glass network if the model has one."""
        encoder = model.details_as(NodulesDetails).ground_glass
        detector = build_detector(self.recipe.detector, self.recipe.input_px)
        detector = load_network_weights(detector, model.path, networks.DETECTOR_NETWORK, device)
        ground_glass = networks.load_ground_glass_network(encoder, model.path, device) if encoder else None
        return NoduleNetworks(detector, ground_glass)

    def score(self, model: NoduleNetworks, scan: PreparedScan, outputs: ScanOutputs | None) -> ResultTables:
        """Match the detector's findings to the annotated nodules, and return a table of each."""
        findings = _detect(model, scan["candidates"], scan["regions"])
        geometry = findings[GEOMETRY_COLUMNS].to_numpy(float)
        probabilities = findings["probability"].to_numpy()
        reference = np.array(scan["nodules"])
        hits = _find_hits(geometry, reference)
        is_ignored = _find_hits(geometry, scan["ignored"]).any(1)
        findings["outcome"] = np.select([hits.any(1), is_ignored], ["hit", "ignored"], default="false")

        nodules = pd.DataFrame(reference[:, GEOMETRY].round(2), columns=GEOMETRY_COLUMNS).assign(
            label=[None if np.isnan(kind) else NODULE_TYPES.names[int(kind)] for kind in reference[:, GROUND_GLASS]],
            readers=reference[:, READERS],
            among_candidates=_find_hits(scan["candidates"], reference).any(0),
            probability=[probabilities[is_hit].max() if is_hit.any() else np.nan for is_hit in hits.T],
            ground_glass=_predict_ground_glass(model, scan["nodule_regions"][: len(reference)]),
        )
        is_false_positive = (findings["outcome"] == "false") & (probabilities >= THRESHOLD)
        counts = {
            "nodules": len(reference),
            "found": int((nodules["probability"] >= THRESHOLD).sum()),
            "false_positives": int(is_false_positive.sum()),
        }
        return {"cases": pd.DataFrame([counts]), "findings": findings, "nodules": nodules}

    def summarise(self, tables: ResultTables, models: Sequence[Artifact]) -> ReportContent:
        """Report the FROC curve, the sensitivity by size, and the ground-glass network."""
        return report.summarise_detection(tables)

    def predict(
        self, model: NoduleNetworks, scan: Scan, lungs: LabelVolume, row: ScanRow, outputs: ScanOutputs
    ) -> ResultTables:
        """List the findings with a probability of at least 0.5, and write their markups and pictures."""
        candidates = self._find_candidates(scan, lungs, self.recipe.search)
        findings = _detect(model, candidates, extract_rois(scan, candidates[:, POSITION]))
        return report.write_nodule_findings(findings.query(f"probability >= {THRESHOLD}"), scan, lungs, outputs)

    def _choose_search(self, row: ScanRow) -> CandidateSearch:
        """Fall back on the rule-based search for a case on which the ranker may have been trained."""
        return "shells" if may_be_ranker_training_case(row.case) else self.recipe.search

    def _find_candidates(self, scan: Scan, lungs: LabelVolume, search: CandidateSearch) -> Floats:
        """Return the candidates as rows of x, y, z and diameter."""
        candidates = find_candidates(scan, lungs, limit=self.recipe.candidates, search=search)
        return candidates[GEOMETRY_COLUMNS].to_numpy(float)

    def _train_detector(
        self, scans: Sequence[PreparedScan], nodule_images: ConcatenatedArray, context: TaskContext
    ) -> None:
        """Train and save the detector. Its examples are the unambiguous candidates, and then the annotated nodules."""
        candidate_images = ConcatenatedArray(scans, "regions")
        targets = np.append(ConcatenatedArray(scans, "targets").array, np.ones(len(nodule_images)))
        if not len(nodule_images) or 0 not in targets:
            raise InputError(
                "A detector needs marked nodules and other candidates, and one fold's has none. Add cases."
            )
        cases = np.append(candidate_images.cases, nodule_images.cases)
        labelled = np.flatnonzero(~np.isnan(targets))

        def read_image(index: int) -> ByteImages:
            if index < len(candidate_images):
                return candidate_images.take(np.array([index]))[0]
            return nodule_images.take(np.array([index - len(candidate_images)]))[0]

        examples = TrainingExamples(
            take=lambda indices: np.stack([read_image(index) for index in labelled[indices]]),
            targets=targets[labelled],
            cases=cases[labelled],
        )
        epoch_size = 2 * len(nodule_images)
        make_trainer = make_balanced_trainer(examples, self.recipe.fit, epoch_size, augment_rois, context.seed)
        build_network = partial(build_detector, self.recipe.detector, self.recipe.input_px)
        train_and_save_network(networks.DETECTOR_NETWORK, build_network, make_trainer, context)


def _find_hits(points: Floats, nodules: Floats) -> Mask:
    """Return a points x nodules mask of LUNA16's hit criterion, which is to lie within the nodule's radius."""
    return cdist(points[:, POSITION], nodules[:, POSITION]) <= nodules[:, DIAMETER] / 2


def _detect(model: NoduleNetworks, candidates: Floats, images: ByteImages) -> pd.DataFrame:
    """Return the findings, best first. Candidates on one structure, even in neighbouring slices, are one finding."""
    probabilities = model.detector.probabilities(images)
    order = np.argsort(-probabilities, kind="stable")
    distinct = non_max_suppression(candidates[order, POSITION], candidates[order, DIAMETER])
    kept = order[distinct[: report.MAX_FINDINGS]]
    findings = pd.DataFrame(candidates[kept], columns=GEOMETRY_COLUMNS)
    findings.insert(0, "finding", range(1, len(kept) + 1))
    return findings.assign(probability=probabilities[kept], ground_glass=_predict_ground_glass(model, images[kept]))


def _predict_ground_glass(model: NoduleNetworks, images: ByteImages) -> Floats:
    """Return each region's probability of ground glass, or NaN if the model has no such network."""
    if model.ground_glass is None:
        return np.full(len(images), np.nan)
    return model.ground_glass.probabilities(images)
