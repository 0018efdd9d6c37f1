"""`ct nodules`."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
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
from wsi_ipf.ct.nodules.candidates import GEOMETRY_COLUMNS, CandidateSearch, find_candidates, non_max_suppression
from wsi_ipf.ct.nodules.crops import NoduleCropsMethod, is_crop_table
from wsi_ipf.ct.nodules.networks import augment_rois, build_detector, extract_rois
from wsi_ipf.ct.nodules.reference import (
    NODULE_TYPES,
    UNANNOTATED_SERIES,
    ReferenceNodule,
    has_unknown_patient,
    may_be_ranker_training_case,
    parse_lidc_xml,
    read_download_rows,
    read_reference_nodules,
    read_tabulated_nodules,
)
from wsi_ipf.ct.nodules.settings import NODULES_PRESETS, NodulesRecipe
from wsi_ipf.ct.scans.scan import Scan
from wsi_ipf.ct.scans.volumes import is_volume_file
from wsi_ipf.ct.table import MethodColumns, ScanRow
from wsi_ipf.experiment.backbones import find_backbone
from wsi_ipf.workflow.artifacts import Artifact, Record
from wsi_ipf.workflow.tasks import TaskContext

NO_PATIENTS = (
    "The download names no patients, so each scan counts as a case. A patient with two scans may be both trained "
    "and scored on, which flatters the figures. Put LIDC-IDRI's metadata.csv or LIDC-IDRI_MetaData.csv in its folder."
)


class NoduleNetworks(NamedTuple):
    detector: BinaryClassifier
    ground_glass: BinaryClassifier | None


class NodulesDetails(Record):
    """This method's part of a model's details."""

    ground_glass: EncoderSettings | None


class NodulesMethod(CtMethod[NodulesRecipe, NoduleNetworks]):
    name, title = "nodules", "CT: nodules and ground glass"
    limitations = (
        "A probability says how much a region looks like the marked nodules, and nothing about malignancy. "
        "This implementation has not been validated on patients."
    )
    columns = MethodColumns(optional=("nodules", "ignore"), files=("nodules", "ignore"))
    presets, extraction_settings, recipe_type = NODULES_PRESETS, ("min_readers", "candidates", "search"), NodulesRecipe

    @classmethod
    def for_table(cls, table: Path) -> type[CtMethod[Any, Any]]:
        return NoduleCropsMethod if is_crop_table(table) else cls

    def read_rows(self, table: Path) -> tuple[list[ScanRow], list[Message]]:
        rows, problems = (read_download_rows(table), []) if table.is_dir() else super().read_rows(table)
        if rows and not problems and not any("nodules" in row.files for row in rows):
            problems.append("no row names a file of marked nodules; add the column `nodules`, or `texture` for crops")
        return rows, problems

    def warnings(self, rows: Sequence[ScanRow]) -> list[str]:
        found = [NO_PATIENTS] if any(map(has_unknown_patient, rows)) else []
        if by_rule := sum(self._search(row) != self.recipe.search for row in rows):
            found.append(
                f"The search by rule was used for {pluralise(by_rule, 'scan')}, as the learned search was fitted to "
                "patients of LIDC-IDRI, who may include theirs. It finds fewer nodules."
            )
        return found

    def pretrained_files(self) -> dict[str, Path]:
        return find_backbone(self.recipe.backbone, self.recipe.input_px, self.recipe.pretrained).files

    def check_row(self, row: ScanRow) -> None:
        path = row.files.get("nodules")
        if not path or not row.line or is_volume_file(path):
            return
        if path.suffix.lower() == ".xml":
            parse_lidc_xml(path)
        else:
            read_tabulated_nodules(path, row)

    def extract(self, scan: Scan, lungs: LabelVolume, row: ScanRow) -> ScanArrays:
        if UNANNOTATED_SERIES in row.cells:
            raise InputError("no XML file describes this series. Add the LIDC-IDRI annotations to the folder.")
        annotated = np.reshape(
            read_reference_nodules(row, scan, self.recipe.min_readers), (-1, len(ReferenceNodule._fields))
        )
        nodules, ignored = annotated[annotated[:, -1] == 1], annotated[annotated[:, -1] == 0]
        if len(nodules):
            require_in_lungs(row.files["nodules"], nodules[:, :3], scan, lungs, nodules[:, 3] / 2)
        candidates = find_candidates(scan, lungs, self.recipe.candidates, self._search(row))[GEOMETRY_COLUMNS].to_numpy(
            float
        )
        hits = _within(candidates, nodules)
        # Candidates at an annotation's edge are neither sure positives nor sure negatives.
        near = _within(candidates, annotated + np.eye(annotated.shape[1])[3] * 6).any(1)
        beside = nodules[networks.spans_adjacent_slices(nodules[:, 3], scan)]
        examples = [(nodules, 0), (beside, 1), (beside, -1)]
        return {
            "candidates": candidates,
            "regions": extract_rois(scan, candidates[:, :3]),
            "targets": np.where(hits.any(1), 1, np.where(near, np.nan, 0)),
            "nodules": nodules,
            "ignored": ignored,
            "nodule_regions": np.concatenate([extract_rois(scan, rows[:, :3], shift) for rows, shift in examples]),
            "ground_glass": np.concatenate([rows[:, 4] for rows, _ in examples]),
        }

    def strata(self, scans: Sequence[PreparedScan]) -> dict[str, str]:
        kinds: dict[str, int] = defaultdict(int)
        for scan in scans:
            kinds[scan.case] = max(kinds[scan.case], (len(scan["nodules"]) > 0) + int(1 in scan["ground_glass"]))
        return {case: str(kind) for case, kind in kinds.items()}

    def fit(self, scans: Sequence[PreparedScan], context: TaskContext) -> dict[str, Any]:
        recipe, found, marked = (
            self.recipe,
            ConcatenatedArray(scans, "regions"),
            ConcatenatedArray(scans, "nodule_regions"),
        )
        targets = np.append(ConcatenatedArray(scans, "targets").array, np.ones(len(marked)))
        if not len(marked) or 0 not in targets:
            raise InputError(
                "A detector needs marked nodules and other candidates, and one fold's has none. Add cases."
            )
        known, cases = np.flatnonzero(~np.isnan(targets)), np.append(found.cases, marked.cases)

        def take(rows: Any) -> ByteImages:
            return np.stack(
                [
                    (found.take(np.array([n])) if n < len(found) else marked.take(np.array([n - len(found)])))[0]
                    for n in known[rows]
                ]
            )

        examples = TrainingExamples(take, targets[known], cases[known])
        trainer = make_balanced_trainer(examples, recipe.fit, 2 * len(marked), augment_rois, context.seed)
        train_and_save_network("detector", partial(build_detector, recipe.detector, recipe.input_px), trainer, context)
        kinds = ConcatenatedArray(scans, "ground_glass").array
        if not {0, 1} <= set(kinds):
            return {"ground_glass": None}
        typed = np.flatnonzero(~np.isnan(kinds))
        examples = TrainingExamples(lambda rows: marked.take(typed[rows]), kinds[typed], marked.cases[typed])
        return {"ground_glass": networks.train_ground_glass_network(examples, recipe, context)}

    def load(self, model: Artifact, device: str) -> NoduleNetworks:
        encoder = model.details_as(NodulesDetails).ground_glass
        return NoduleNetworks(
            load_network_weights(
                build_detector(self.recipe.detector, self.recipe.input_px), model.path, "detector", device
            ),
            load_network_weights(BinaryClassifier.from_timm(encoder), model.path, networks.GROUND_GLASS_NETWORK, device)
            if encoder
            else None,
        )

    def score(self, model: NoduleNetworks, scan: PreparedScan, files: ScanOutputs | None) -> ResultTables:
        findings, marked = _findings(model, scan["candidates"], scan["regions"]), np.array(scan["nodules"])
        places, scores = findings[GEOMETRY_COLUMNS].to_numpy(float), findings["probability"].to_numpy()
        hits = _within(places, marked)
        findings["outcome"] = np.where(
            hits.any(1), "hit", np.where(_within(places, scan["ignored"]).any(1), "ignored", "false")
        )
        nodules = pd.DataFrame(marked[:, :4].round(2), columns=GEOMETRY_COLUMNS).assign(
            label=[None if np.isnan(kind) else NODULE_TYPES.names[int(kind)] for kind in marked[:, 4]],
            readers=marked[:, 5],
            among_candidates=_within(scan["candidates"], marked).any(0),
            probability=[scores[own].max() if own.any() else np.nan for own in hits.T],
            ground_glass=_ground_glass(model, scan["nodule_regions"][: len(marked)]),
        )
        counts = {
            "nodules": len(marked),
            "found": int((nodules["probability"] >= THRESHOLD).sum()),
            "false_positives": int(((findings["outcome"] == "false") & (scores >= THRESHOLD)).sum()),
        }
        return {"cases": pd.DataFrame([counts]), "findings": findings, "nodules": nodules}

    def summarise(self, tables: ResultTables, fits: Sequence[Artifact]) -> ReportContent:
        return report.summarise_detection(tables)

    def predict(
        self, model: NoduleNetworks, scan: Scan, lungs: LabelVolume, row: ScanRow, files: ScanOutputs
    ) -> ResultTables:
        candidates = find_candidates(scan, lungs, self.recipe.candidates, self.recipe.search)[
            GEOMETRY_COLUMNS
        ].to_numpy(float)
        findings = _findings(model, candidates, extract_rois(scan, candidates[:, :3])).query(
            f"probability >= {THRESHOLD}"
        )
        return report.write_nodule_findings(findings, scan, lungs, files)

    def describe_prediction(self, scan: Mapping[Any, Any]) -> str:
        return f"lists {pluralise(scan['findings'], 'possible nodule')}"

    def _search(self, row: ScanRow) -> CandidateSearch:
        """No case is scored with a ranker that it shaped."""
        return "shells" if may_be_ranker_training_case(row.case) else self.recipe.search


def _within(points: Floats, nodules: Floats) -> Mask:
    """LUNA16's rule, points x nodules: within the nodule's radius."""
    return cdist(points[:, :3], nodules[:, :3]) <= nodules[:, 3] / 2


def _findings(model: NoduleNetworks, candidates: Floats, images: ByteImages) -> pd.DataFrame:
    """Best first. Hits on one structure, in one slice or in neighbouring ones, are one finding."""
    probabilities = model.detector.probabilities(images)
    order = np.argsort(-probabilities, kind="stable")
    kept = order[non_max_suppression(candidates[order, :3], candidates[order, 3])[: report.MAX_FINDINGS]]
    findings = pd.DataFrame(candidates[kept], columns=GEOMETRY_COLUMNS)
    findings.insert(0, "finding", range(1, len(kept) + 1))
    return findings.assign(probability=probabilities[kept], ground_glass=_ground_glass(model, images[kept]))


def _ground_glass(model: NoduleNetworks, images: ByteImages) -> Floats:
    return model.ground_glass.probabilities(images) if model.ground_glass else np.full(len(images), np.nan)
