"""The three tasks of a CT study: prepare a scan, fit a model, and score scans that it has not seen."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from wsi_ipf.core.digests import case_digest, digest, full_file_digest
from wsi_ipf.core.errors import InputError, as_problem
from wsi_ipf.core.files import fit_file_name, read_json, write_json
from wsi_ipf.core.settings import Settings
from wsi_ipf.ct.base.method import IneligibleScanError, ResultTables
from wsi_ipf.ct.base.records import (
    CT_MODEL_KIND,
    LUNG_MASK_FILE,
    CtModel,
    CtModelDetails,
    PreparedScan,
    ScanDetails,
    scan_lineage,
)
from wsi_ipf.ct.base.report import SCANS_FOLDER, ScanOutputs, format_caveat_note
from wsi_ipf.ct.scans.reader import errors_with_path, redact_uids, scan_digest
from wsi_ipf.ct.study.registry import AnyMethod, ct_model_caveats, get_method_class, restore_method
from wsi_ipf.ct.table import ScanRow
from wsi_ipf.experiment.leak_guard import require_held_out
from wsi_ipf.workflow.artifacts import Artifact
from wsi_ipf.workflow.lineage import Lineage
from wsi_ipf.workflow.tasks import Step, Task, TaskContext, TaskResult

SCORES = "scores.json"


class CtTaskSettings(Settings):
    method: str
    recipe: dict[str, Any]
    rows: dict[str, dict[str, Any]] = {}  # noqa: RUF012 - by input: the scan's case, name and cells
    digests: dict[str, str] = {}  # noqa: RUF012 - of the task's files
    whole_scans: bool = False
    different_patients: bool = False

    def key_fields(self) -> dict[str, Any]:
        """Not the order of the scans, a setting that is left at its default, or how many models there are."""
        recipe = self.recipe and get_method_class(self.method)(self.recipe).recipe.key_fields()
        recipe = {name: value for name, value in recipe.items() if name not in ("folds", "repeats")}
        return super().key_fields() | {"recipe": recipe, "rows": sorted(map(digest, self.rows.values()))}

    def scans(self, context: TaskContext) -> list[PreparedScan]:
        """By case, so that the table's order does not shape the results. A model's own rows hold only digests."""
        scans = [
            PreparedScan(context.inputs[name], ScanRow(**row, files={"path": context.files.get(name, Path())}))
            for name, row in self.rows.items()
        ]
        return sorted(
            scans, key=lambda scan: (scan.artifact.settings_as(CtTaskSettings).rows["scan"]["case"], scan.artifact.key)
        )


class PretrainedFiles(NamedTuple):
    files: Mapping[str, Path]
    digests: dict[str, str]

    @classmethod
    def of(cls, method: AnyMethod) -> "PretrainedFiles":
        files = method.pretrained_files()
        return cls(files, {name: full_file_digest(path) for name, path in files.items()})


def make_ct_prepare_task(method: AnyMethod, row: ScanRow) -> Task:
    settings = method.recipe.model_dump(mode="json", include=set(method.extraction_settings))
    cells = {name: text for name, text in row.cells.items() if name != "fold"}
    digests = {column: scan_digest(path) for column, path in row.files.items()}
    job = CtTaskSettings(
        method=method.name, recipe=settings, rows={"scan": {"case": row.case, "cells": cells}}, digests=digests
    )
    return Task(f"scans/{row.name}", PREPARE, job, {}, 0, row.files, seed_name="scan")


def make_ct_fit_task(name: str, method: AnyMethod, scans: Sequence[PreparedScan], weights: PretrainedFiles) -> Task:
    job = CtTaskSettings(
        method=method.name,
        recipe=method.recipe.model_dump(mode="json"),
        rows={
            str(number): {"case": case_digest(scan.case), "cells": _labels(scan)} for number, scan in enumerate(scans)
        },
        digests=weights.digests,
    )
    inputs = {str(number): scan.artifact for number, scan in enumerate(scans)}
    return Task(name, FIT, job, inputs, method.recipe.seed, weights.files)


def make_ct_score_task(
    name: str, model: Task | Artifact, scans: Sequence[PreparedScan], whole_scans: bool, different_patients: bool
) -> Task:
    numbered = {str(number): scan for number, scan in enumerate(scans)}
    rows = {key: {"case": scan.case, "name": scan.row.name, "cells": scan.row.cells} for key, scan in numbered.items()}
    job = CtTaskSettings(
        method="", recipe={}, rows=rows, whole_scans=whole_scans, different_patients=different_patients
    )
    inputs = {"model": model} | {key: scan.artifact for key, scan in numbered.items()}
    return Task(name, SCORE, job, inputs, 0, {key: scan.row.files["path"] for key, scan in numbered.items()})


def read_score_tables(scores: Artifact) -> ResultTables:
    return {name: pd.DataFrame(columns) for name, columns in read_json(scores.path / SCORES).items()}


def concat_tables(parts: Iterable[ResultTables]) -> ResultTables:
    grouped = defaultdict(list)
    for part in parts:
        for name, table in part.items():
            grouped[name].append(table)
    return {
        name: pd.concat([table for table in tables if len(table)] or tables[:1], ignore_index=True)
        for name, tables in grouped.items()
    }


def add_scan_columns(row: ScanRow, tables: ResultTables, **more: str) -> ResultTables:
    """Each table, with the scan's case and name in front."""
    front = {"case": row.case, "scan": row.name, **more}
    return {name: table.assign(**front)[[*front, *table.columns]] for name, table in tables.items()}


def redact_scan_paths(message: str, files: Mapping[str, Path]) -> str:
    """For outputs: folders are often named after patients."""
    message = message.replace(f"{files['path']}: ", "")
    for path in files.values():
        message = message.replace(str(path), path.name)
    return redact_uids(message)


def _labels(scan: PreparedScan) -> dict[str, str]:
    return {name: text for name, text in scan.row.cells.items() if name == "label"}


def _prepare(context: TaskContext, job: CtTaskSettings) -> TaskResult:
    """A scan that cannot be used is a result too, so that all such scans are reported at once."""
    row, method = ScanRow(files=context.files, **job.rows["scan"]), get_method_class(job.method)(job.recipe)
    try:
        scan, lungs = method.read_scan_and_mask(row)
        with errors_with_path(row.files["path"]):
            arrays = method.extract(scan, lungs, row)
    except InputError as error:
        reason = redact_scan_paths(str(error), row.files)
        if isinstance(error, IneligibleScanError):
            return TaskResult(Lineage(), ScanDetails(left_out=reason, ineligible=True).to_details())
        kind = redact_scan_paths(as_problem(error).group, row.files)
        return TaskResult(Lineage(), ScanDetails(left_out=reason, left_out_kind=kind).to_details())
    scan.write(lungs, context.folder / LUNG_MASK_FILE)
    for name, array in arrays.items():
        np.save(context.folder / f"{name}.npy", array)
    return TaskResult(scan_lineage(row.case, scan, lungs), ScanDetails(drawn=scan.is_phantom).to_details())


def _fit(context: TaskContext, job: CtTaskSettings) -> TaskResult:
    method, scans = get_method_class(job.method)(job.recipe), job.scans(context)
    marks = [*method.caveat_keys, "phantom"] if any(scan.details.drawn for scan in scans) else method.caveat_keys
    facts = CtModelDetails(marks=tuple(marks), cases=len({scan.case for scan in scans}))
    details = method.fit(scans, context) | facts.model_dump(mode="json")
    return TaskResult(Lineage.union(scan.artifact.lineage for scan in scans), details)


def _score(context: TaskContext, job: CtTaskSettings) -> TaskResult:
    """The only way to score CT scans against labels."""
    model, scans = CtModel.of(context.inputs["model"]), job.scans(context)
    require_held_out(model.artifact.lineage, scan_lineages(scans), job.different_patients)
    method, note, parts = restore_method(model), format_caveat_note(ct_model_caveats(model)), []
    loaded = method.load(model.artifact, context.device)
    for done, scan in enumerate(scans, 1):
        files = ScanOutputs(context.folder / SCANS_FOLDER / fit_file_name(scan.row.name), scan.row.name, note)
        groups = {name: scan.row.cells[name] for name in ("scanner", "kernel") if scan.row.cells.get(name)}
        parts.append(
            add_scan_columns(scan.row, method.score(loaded, scan, files if job.whole_scans else None), **groups)
        )
        context.update(done, len(scans))
    tables = {name: table.astype(object).where(table.notna(), None) for name, table in concat_tables(parts).items()}
    write_json(context.folder / SCORES, {name: table.to_dict("list") for name, table in tables.items()}, None)
    return TaskResult(model.artifact.lineage, {})


def scan_lineages(scans: Sequence[PreparedScan]) -> list[tuple[str, Lineage]]:
    """As the leak guard takes them."""
    return [(scan.case, scan.artifact.lineage) for scan in scans]


PREPARE = Step("ct scan", _prepare, 1, needs_device=False)
FIT = Step(CT_MODEL_KIND, _fit, 1)
SCORE = Step("ct scores", _score, 3)
