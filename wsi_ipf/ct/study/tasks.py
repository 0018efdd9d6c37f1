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

SCORES_FILE = "scores.json"


class CtTaskSettings(Settings):
    """The settings of any of the three tasks.

    Attributes:
        method: The method's name. It is empty in a scoring task, which takes the method from its model.
        recipe: Those of the method's settings that the task depends on.
        rows: By the name of each scan among the task's inputs, the fields of its `ScanRow`.
        digests: By name, the digests of the task's files.
        whole_scans: Whether scoring also maps the whole scans, and writes pictures.
        different_patients: Whether the user vouches that cases with a training case's id are other patients.
    """

    method: str
    recipe: dict[str, Any]
    rows: dict[str, dict[str, Any]] = {}  # noqa: RUF012 - pydantic copies defaults
    digests: dict[str, str] = {}  # noqa: RUF012
    whole_scans: bool = False
    different_patients: bool = False

    def key_fields(self) -> dict[str, Any]:
        """Return what the key hashes, which omits the scans' order, default values and the number of models."""
        recipe = self.create_method().recipe.key_fields() if self.recipe else {}
        recipe = {name: value for name, value in recipe.items() if name not in ("folds", "repeats")}
        return super().key_fields() | {"recipe": recipe, "rows": sorted(map(digest, self.rows.values()))}

    def create_method(self) -> AnyMethod:
        """Return the task's method, with its recipe."""
        method_class = get_method_class(self.method)
        return method_class(self.recipe)

    def scans(self, context: TaskContext) -> list[PreparedScan]:
        """Return the task's input scans sorted by case, so that the table's order does not affect the results."""
        scans = [
            PreparedScan(context.inputs[name], ScanRow(**row, files={"path": context.files.get(name, Path())}))
            for name, row in self.rows.items()
        ]

        def sort_key(scan: PreparedScan) -> tuple[str, str]:
            # The rows of a fitting task hold only digests of the cases, so the id comes from the scan's manifest.
            case = scan.artifact.settings_as(CtTaskSettings).rows["scan"]["case"]
            return case, scan.artifact.key

        return sorted(scans, key=sort_key)


class PretrainedFiles(NamedTuple):
    """A method's files of pretrained weights and their digests, which are computed once for all folds."""

    files: Mapping[str, Path]
    digests: dict[str, str]

    @classmethod
    def for_method(cls, method: AnyMethod) -> "PretrainedFiles":
        """Find or download the method's weights, and hash them."""
        files = method.pretrained_files()
        return cls(files, {name: full_file_digest(path) for name, path in files.items()})


def make_ct_prepare_task(method: AnyMethod, row: ScanRow) -> Task:
    """Return the task that reads one scan and extracts the method's arrays from it."""
    cells = {column: text for column, text in row.cells.items() if column != "fold"}
    settings = CtTaskSettings(
        method=method.name,
        recipe=method.recipe.model_dump(mode="json", include=set(method.extraction_settings)),
        rows={"scan": {"case": row.case, "cells": cells}},
        digests={column: scan_digest(path) for column, path in row.files.items()},
    )
    return Task(f"scans/{row.name}", PREPARE_STEP, settings, inputs={}, run_seed=0, files=row.files, seed_name="scan")


def _prepare_scan(context: TaskContext, settings: CtTaskSettings) -> TaskResult:
    """Save a scan's mask and arrays. An unusable scan is a result too, so that all of them are reported at once."""
    row = ScanRow(files=context.files, **settings.rows["scan"])
    method = settings.create_method()
    try:
        scan, lungs = method.read_scan_and_mask(row)
        with errors_with_path(row.files["path"]):
            arrays = method.extract(scan, lungs, row)
    except InputError as error:
        reason = redact_scan_paths(str(error), row.files)
        if isinstance(error, IneligibleScanError):
            details = ScanDetails(left_out=reason, ineligible=True)
        else:
            details = ScanDetails(left_out=reason, left_out_kind=redact_scan_paths(as_problem(error).group, row.files))
        return TaskResult(Lineage(), details.to_details())
    scan.write(lungs, context.folder / LUNG_MASK_FILE)
    for name, array in arrays.items():
        np.save(context.folder / f"{name}.npy", array)
    return TaskResult(scan_lineage(row.case, scan, lungs), ScanDetails(drawn=scan.is_phantom).to_details())


def make_ct_fit_task(name: str, method: AnyMethod, scans: Sequence[PreparedScan], weights: PretrainedFiles) -> Task:
    """Return the task that fits a model to the scans. Its manifest holds digests in place of the cases' ids."""
    rows = {}
    inputs = {}
    for index, scan in enumerate(scans):
        cells = {column: text for column, text in scan.row.cells.items() if column == "label"}
        rows[str(index)] = {"case": case_digest(scan.case), "cells": cells}
        inputs[str(index)] = scan.artifact
    settings = CtTaskSettings(
        method=method.name, recipe=method.recipe.model_dump(mode="json"), rows=rows, digests=weights.digests
    )
    return Task(name, FIT_STEP, settings, inputs, run_seed=method.recipe.seed, files=weights.files)


def _fit_model(context: TaskContext, settings: CtTaskSettings) -> TaskResult:
    method = settings.create_method()
    scans = settings.scans(context)
    caveat_keys = tuple(method.caveat_keys)
    if any(scan.details.drawn for scan in scans):
        caveat_keys += ("phantom",)
    common_details = CtModelDetails(marks=caveat_keys, cases=len({scan.case for scan in scans}))
    details = method.fit(scans, context) | common_details.model_dump(mode="json")
    return TaskResult(Lineage.union(scan.artifact.lineage for scan in scans), details)


def make_ct_score_task(
    name: str,
    model: Task | Artifact,
    scans: Sequence[PreparedScan],
    *,
    whole_scans: bool,
    different_patients: bool = False,
) -> Task:
    """Return the task that scores held-out scans with a model. `CtTaskSettings` describes the two options."""
    scans_by_key = {str(index): scan for index, scan in enumerate(scans)}
    rows = {
        key: {"case": scan.case, "name": scan.row.name, "cells": scan.row.cells} for key, scan in scans_by_key.items()
    }
    settings = CtTaskSettings(
        method="", recipe={}, rows=rows, whole_scans=whole_scans, different_patients=different_patients
    )
    inputs = {"model": model} | {key: scan.artifact for key, scan in scans_by_key.items()}
    files = {key: scan.row.files["path"] for key, scan in scans_by_key.items()}
    return Task(name, SCORE_STEP, settings, inputs, run_seed=0, files=files)


def _score_scans(context: TaskContext, settings: CtTaskSettings) -> TaskResult:
    """Pass the leak guard and score the scans. There is no other way to score CT scans against labels."""
    model = CtModel.from_artifact(context.inputs["model"])
    scans = settings.scans(context)
    require_held_out(model.artifact.lineage, scan_lineages(scans), different_patients=settings.different_patients)
    method = restore_method(model)
    caveat_note = format_caveat_note(ct_model_caveats(model))
    loaded_model = method.load(model.artifact, context.device)
    tables_by_scan = []
    for done, scan in enumerate(scans, 1):
        row = scan.row
        outputs = ScanOutputs(context.folder / SCANS_FOLDER / fit_file_name(row.name), row.name, caveat_note)
        tables = method.score(loaded_model, scan, outputs if settings.whole_scans else None)
        groups = {column: row.cells[column] for column in ("scanner", "kernel") if row.cells.get(column)}
        tables_by_scan.append(add_scan_columns(row, tables, **groups))
        context.progress(done, len(scans))
    _write_score_tables(context.folder, concat_tables(tables_by_scan))
    return TaskResult(model.artifact.lineage, {})


PREPARE_STEP = Step("ct scan", _prepare_scan, version=1, needs_device=False)
FIT_STEP = Step(CT_MODEL_KIND, _fit_model, version=1)
SCORE_STEP = Step("ct scores", _score_scans, version=3)


def _write_score_tables(folder: Path, tables: ResultTables) -> None:
    """Write the tables column by column as JSON, with null for each missing value."""
    columns = {name: table.astype(object).where(table.notna(), None).to_dict("list") for name, table in tables.items()}
    write_json(folder / SCORES_FILE, columns, None)


def read_score_tables(scores: Artifact) -> ResultTables:
    """Read the tables that a scoring task wrote."""
    return {name: pd.DataFrame(columns) for name, columns in read_json(scores.path / SCORES_FILE).items()}


def concat_tables(parts: Iterable[ResultTables]) -> ResultTables:
    """Concatenate the tables of each name. Empty ones are skipped, unless all of that name are empty."""
    tables_by_name = defaultdict(list)
    for part in parts:
        for name, table in part.items():
            tables_by_name[name].append(table)
    concatenated = {}
    for name, tables in tables_by_name.items():
        non_empty = [table for table in tables if len(table)]
        concatenated[name] = pd.concat(non_empty or tables[:1], ignore_index=True)
    return concatenated


def add_scan_columns(row: ScanRow, tables: ResultTables, **extra_columns: str) -> ResultTables:
    """Return the tables with the scan's case, its name and any extra columns in front."""
    leading = {"case": row.case, "scan": row.name, **extra_columns}
    return {name: table.assign(**leading)[[*leading, *table.columns]] for name, table in tables.items()}


def redact_scan_paths(message: str, files: Mapping[str, Path]) -> str:
    """Remove UIDs, and the folders of a row's files, from a message. Folders are often named after patients."""
    message = message.replace(f"{files['path']}: ", "")
    for path in files.values():
        message = message.replace(str(path), path.name)
    return redact_uids(message)


def scan_lineages(scans: Sequence[PreparedScan]) -> list[tuple[str, Lineage]]:
    """Return (case, lineage) pairs for the leak guard."""
    return [(scan.case, scan.artifact.lineage) for scan in scans]
