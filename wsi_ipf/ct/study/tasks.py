"""The three tasks of a CT study: prepare a scan, fit a model, and score scans that it has not seen."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from wsi_ipf.ct.measures import open_scan
from wsi_ipf.ct.scans.reading import blaming, scan_digest, without_uids
from wsi_ipf.ct.study.method import IneligibleError, Method, Tables, method_named
from wsi_ipf.ct.study.outputs import SCANS, ScanFiles, caveat
from wsi_ipf.ct.study.prepared import LUNGS, Prepared, lineage_of
from wsi_ipf.ct.table import ScanRow
from wsi_ipf.digests import case_digest, file_digest
from wsi_ipf.errors import InputError
from wsi_ipf.files import read_json, write_json
from wsi_ipf.settings import Settings
from wsi_ipf.workflow.artifacts import Artifact
from wsi_ipf.workflow.lineage import Lineage, require_unseen
from wsi_ipf.workflow.tasks import Context, Outcome, Step, Task

MODEL_KIND, SCORES = "ct model", "scores.json"
AnyMethod = Method[Any, Any]


class Job(Settings):
    method: str
    recipe: dict[str, Any]
    rows: dict[str, dict[str, Any]] = {}  # noqa: RUF012 - by input: the scan's case, name and cells
    digests: dict[str, str] = {}  # noqa: RUF012 - of the task's files
    whole_scans: bool = False
    different_patients: bool = False

    def scans(self, context: Context) -> list[Prepared]:
        return [
            Prepared(context.inputs[name], ScanRow(**row, files={"path": context.files.get(name, Path())}))
            for name, row in self.rows.items()
        ]


def prepare_task(method: AnyMethod, row: ScanRow) -> Task:
    settings = method.recipe.model_dump(mode="json", include=set(method.extraction))
    cells = {name: text for name, text in row.cells.items() if name != "fold"}
    digests = {column: scan_digest(path) for column, path in row.files.items()}
    job = Job(method=method.name, recipe=settings, rows={"scan": {"case": row.case, "cells": cells}}, digests=digests)
    return Task(f"scans/{row.name}", PREPARE, job, {}, 0, row.files, seed_name="scan")


def fit_task(name: str, method: AnyMethod, scans: Sequence[Prepared], weights: Mapping[str, Path]) -> Task:
    job = Job(
        method=method.name,
        recipe=method.recipe.model_dump(mode="json"),
        rows={
            str(number): {"case": case_digest(scan.case), "cells": _labels(scan)} for number, scan in enumerate(scans)
        },
        digests={name: file_digest(path) for name, path in weights.items()},
    )
    inputs = {str(number): scan.artifact for number, scan in enumerate(scans)}
    return Task(name, FIT, job, inputs, method.recipe.seed, weights)


def score_task(
    name: str, model: Task | Artifact, scans: Sequence[Prepared], whole_scans: bool, different_patients: bool
) -> Task:
    numbered = {str(number): scan for number, scan in enumerate(scans)}
    rows = {key: {"case": scan.case, "name": scan.row.name, "cells": scan.row.cells} for key, scan in numbered.items()}
    job = Job(method="", recipe={}, rows=rows, whole_scans=whole_scans, different_patients=different_patients)
    inputs = {"model": model} | {key: scan.artifact for key, scan in numbered.items()}
    return Task(name, SCORE, job, inputs, 0, {key: scan.row.files["path"] for key, scan in numbered.items()})


def method_of(model: Artifact) -> AnyMethod:
    settings = model.manifest["settings"]
    return method_named(settings["method"])(settings["recipe"])


def read_scores(scores: Artifact) -> Tables:
    return {name: pd.DataFrame(columns) for name, columns in read_json(scores.path / SCORES).items()}


def joined(parts: Iterable[Tables]) -> Tables:
    grouped = defaultdict(list)
    for part in parts:
        for name, table in part.items():
            grouped[name].append(table)
    return {
        name: pd.concat([table for table in tables if len(table)] or tables[:1], ignore_index=True)
        for name, tables in grouped.items()
    }


def of_scan(row: ScanRow, tables: Tables, **more: str) -> Tables:
    """Each table, with the scan's case and name in front."""
    front = {"case": row.case, "scan": row.name, **more}
    return {name: table.assign(**front)[[*front, *table.columns]] for name, table in tables.items()}


def without_paths(message: str, files: Mapping[str, Path]) -> str:
    """For outputs: folders are often named after patients."""
    message = message.replace(f"{files['path']}: ", "")
    for path in files.values():
        message = message.replace(str(path), path.name)
    return without_uids(message)


def _labels(scan: Prepared) -> dict[str, str]:
    return {name: text for name, text in scan.row.cells.items() if name == "label"}


def _prepare(context: Context, job: Job) -> Outcome:
    """A scan that cannot be used is a result too, so that all such scans are reported at once."""
    row = ScanRow(files=context.files, **job.rows["scan"])
    try:
        scan, lungs = open_scan(row)
        with blaming(row.files["path"]):
            arrays = method_named(job.method)(job.recipe).extract(scan, lungs, row)
    except InputError as error:
        reason = without_paths(str(error), row.files)
        return Outcome(Lineage(), {"left_out": reason, "ineligible": isinstance(error, IneligibleError)})
    scan.write(lungs, context.folder / LUNGS)
    for name, array in arrays.items():
        np.save(context.folder / f"{name}.npy", array)
    return Outcome(lineage_of(row.case, scan, lungs), {"drawn": scan.drawn})


def _fit(context: Context, job: Job) -> Outcome:
    method, scans = method_named(job.method)(job.recipe), job.scans(context)
    marks = [*method.marks, *["phantom"] * any(scan.artifact.details["drawn"] for scan in scans)]
    details = method.fit(scans, context) | {"marks": marks, "cases": len({scan.case for scan in scans})}
    return Outcome(Lineage.union(scan.artifact.lineage for scan in scans), details)


def _score(context: Context, job: Job) -> Outcome:
    """The only way to score CT scans against labels."""
    model, scans = context.inputs["model"], job.scans(context)
    require_held_out(model, scans, job.different_patients)
    method, parts = method_of(model), []
    loaded = method.load(model, context.device)
    for done, scan in enumerate(scans, 1):
        files = ScanFiles(context.folder / SCANS / scan.row.name, scan.row.name, caveat(model.details["marks"]))
        groups = {name: scan.row.cells[name] for name in ("scanner", "kernel") if scan.row.cells.get(name)}
        parts.append(of_scan(scan.row, method.score(loaded, scan, files if job.whole_scans else None), **groups))
        context.update(done, len(scans))
    tables = {name: table.astype(object).where(table.notna(), None) for name, table in joined(parts).items()}
    write_json(context.folder / SCORES, {name: table.to_dict("list") for name, table in tables.items()}, None)
    return Outcome(model.lineage, {})


def require_held_out(model: Artifact, scans: Sequence[Prepared], different_patients: bool) -> None:
    cases = {
        case: Lineage.union(s.artifact.lineage for s in scans if s.case == case) for case in {s.case for s in scans}
    }
    require_unseen(model.lineage, dict(sorted(cases.items())), different_patients)


PREPARE = Step("ct scan", _prepare, 1, needs_device=False)
FIT = Step(MODEL_KIND, _fit, 1)
SCORE = Step("ct scores", _score, 1)
