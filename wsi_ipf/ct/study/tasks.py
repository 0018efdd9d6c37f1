"""The three tasks of a CT study: prepare a scan, fit a model, and score scans that it has not seen."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from wsi_ipf.core.digests import case_digest, digest, whole_digest
from wsi_ipf.core.errors import InputError
from wsi_ipf.core.file_names import file_name
from wsi_ipf.core.files import read_json, write_json
from wsi_ipf.core.settings import Settings
from wsi_ipf.ct.scans.reading import blaming, scan_digest, without_uids
from wsi_ipf.ct.study.method import IneligibleError, Method, Tables, method_named
from wsi_ipf.ct.study.outputs import SCANS, ScanFiles, caveat
from wsi_ipf.ct.study.prepared import LUNGS, Prepared, lineage_of
from wsi_ipf.ct.study.record import MODEL_KIND, CtModel, ModelFacts, ScanFacts
from wsi_ipf.ct.table import ScanRow
from wsi_ipf.experiment.guard import require_held_out, unchecked_marks
from wsi_ipf.workflow.artifacts import Artifact
from wsi_ipf.workflow.lineage import Lineage
from wsi_ipf.workflow.tasks import Context, Outcome, Step, Task

SCORES = "scores.json"
AnyMethod = Method[Any, Any]


class Job(Settings):
    method: str
    recipe: dict[str, Any]
    rows: dict[str, dict[str, Any]] = {}  # noqa: RUF012 - by input: the scan's case, name and cells
    digests: dict[str, str] = {}  # noqa: RUF012 - of the task's files
    whole_scans: bool = False
    different_patients: bool = False

    def shaping(self) -> dict[str, Any]:
        """Not the order of the scans, a setting that is left at its default, or how many models there are."""
        recipe = self.recipe and method_named(self.method)(self.recipe).recipe.shaping()
        recipe = {name: value for name, value in recipe.items() if name not in ("folds", "repeats")}
        return super().shaping() | {"recipe": recipe, "rows": sorted(map(digest, self.rows.values()))}

    def scans(self, context: Context) -> list[Prepared]:
        """By case, so that the table's order does not shape the results. A model's own rows hold only digests."""
        scans = [
            Prepared(context.inputs[name], ScanRow(**row, files={"path": context.files.get(name, Path())}))
            for name, row in self.rows.items()
        ]
        return sorted(scans, key=lambda scan: (scan.artifact.settings_as(Job).rows["scan"]["case"], scan.artifact.key))


class Weights(NamedTuple):
    files: Mapping[str, Path]
    digests: dict[str, str]

    @classmethod
    def of(cls, method: AnyMethod) -> "Weights":
        files = method.weights()
        return cls(files, {name: whole_digest(path) for name, path in files.items()})


def prepare_task(method: AnyMethod, row: ScanRow) -> Task:
    settings = method.recipe.model_dump(mode="json", include=set(method.extraction))
    cells = {name: text for name, text in row.cells.items() if name != "fold"}
    digests = {column: scan_digest(path) for column, path in row.files.items()}
    job = Job(method=method.name, recipe=settings, rows={"scan": {"case": row.case, "cells": cells}}, digests=digests)
    return Task(f"scans/{row.name}", PREPARE, job, {}, 0, row.files, seed_name="scan")


def fit_task(name: str, method: AnyMethod, scans: Sequence[Prepared], weights: Weights) -> Task:
    job = Job(
        method=method.name,
        recipe=method.recipe.model_dump(mode="json"),
        rows={
            str(number): {"case": case_digest(scan.case), "cells": _labels(scan)} for number, scan in enumerate(scans)
        },
        digests=weights.digests,
    )
    inputs = {str(number): scan.artifact for number, scan in enumerate(scans)}
    return Task(name, FIT, job, inputs, method.recipe.seed, weights.files)


def score_task(
    name: str, model: Task | Artifact, scans: Sequence[Prepared], whole_scans: bool, different_patients: bool
) -> Task:
    numbered = {str(number): scan for number, scan in enumerate(scans)}
    rows = {key: {"case": scan.case, "name": scan.row.name, "cells": scan.row.cells} for key, scan in numbered.items()}
    job = Job(method="", recipe={}, rows=rows, whole_scans=whole_scans, different_patients=different_patients)
    inputs = {"model": model} | {key: scan.artifact for key, scan in numbered.items()}
    return Task(name, SCORE, job, inputs, 0, {key: scan.row.files["path"] for key, scan in numbered.items()})


def method_of(model: CtModel) -> AnyMethod:
    return method_named(model.settings.method)(model.settings.recipe)


def marks_of(model: CtModel) -> tuple[str, ...]:
    """Its settings' marks too, as version 0.1 did not record them all."""
    unchecked = unchecked_marks(model.artifact.lineage, expects_fingerprints=False)
    return tuple(dict.fromkeys([*model.facts.marks, *method_of(model).marks, *unchecked]))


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
    row, method = ScanRow(files=context.files, **job.rows["scan"]), method_named(job.method)(job.recipe)
    try:
        scan, lungs = method.open(row)
        with blaming(row.files["path"]):
            arrays = method.extract(scan, lungs, row)
    except InputError as error:
        reason = without_paths(str(error), row.files)
        return Outcome(
            Lineage(), ScanFacts(left_out=reason, ineligible=isinstance(error, IneligibleError)).model_dump()
        )
    scan.write(lungs, context.folder / LUNGS)
    for name, array in arrays.items():
        np.save(context.folder / f"{name}.npy", array)
    return Outcome(lineage_of(row.case, scan, lungs), ScanFacts(drawn=scan.drawn).model_dump())


def _fit(context: Context, job: Job) -> Outcome:
    method, scans = method_named(job.method)(job.recipe), job.scans(context)
    marks = [*method.marks, "phantom"] if any(scan.facts.drawn for scan in scans) else method.marks
    facts = ModelFacts(marks=tuple(marks), cases=len({scan.case for scan in scans}))
    details = method.fit(scans, context) | facts.model_dump(mode="json")
    return Outcome(Lineage.union(scan.artifact.lineage for scan in scans), details)


def _score(context: Context, job: Job) -> Outcome:
    """The only way to score CT scans against labels."""
    model, scans = CtModel.of(context.inputs["model"]), job.scans(context)
    require_held_out(model.artifact.lineage, patients_in(scans), job.different_patients)
    method, note, parts = method_of(model), caveat(marks_of(model)), []
    loaded = method.load(model.artifact, context.device)
    for done, scan in enumerate(scans, 1):
        files = ScanFiles(context.folder / SCANS / file_name(scan.row.name), scan.row.name, note)
        groups = {name: scan.row.cells[name] for name in ("scanner", "kernel") if scan.row.cells.get(name)}
        parts.append(of_scan(scan.row, method.score(loaded, scan, files if job.whole_scans else None), **groups))
        context.update(done, len(scans))
    tables = {name: table.astype(object).where(table.notna(), None) for name, table in joined(parts).items()}
    write_json(context.folder / SCORES, {name: table.to_dict("list") for name, table in tables.items()}, None)
    return Outcome(model.artifact.lineage, {})


def patients_in(scans: Sequence[Prepared]) -> list[tuple[str, Lineage]]:
    """As the leak guard takes them."""
    return [(scan.case, scan.artifact.lineage) for scan in scans]


PREPARE = Step("ct scan", _prepare, 1, needs_device=False)
FIT = Step(MODEL_KIND, _fit, 1)
SCORE = Step("ct scores", _score, 3)
