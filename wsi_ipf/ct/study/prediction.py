"""Applying a CT model to scans that have no labels."""

import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from wsi_ipf.core.errors import InputError, Problem, as_problem
from wsi_ipf.core.files import fit_file_name
from wsi_ipf.core.progress import SILENT, Reporter, pluralise
from wsi_ipf.ct.base.records import CtModel, scan_lineage
from wsi_ipf.ct.base.report import (
    CT_PREDICTION_OUTPUTS,
    SCANS_FOLDER,
    ReportContent,
    ScanOutputs,
    format_caveat_note,
    with_caveat_notes,
    write_ct_report,
)
from wsi_ipf.ct.chest import compute_quality_flags
from wsi_ipf.ct.lungs import read_scan_and_lungs
from wsi_ipf.ct.quality_flags import format_quality_warnings
from wsi_ipf.ct.scans.reader import errors_with_path
from wsi_ipf.ct.study.registry import AnyMethod, ct_model_caveats, open_ct_model, restore_method
from wsi_ipf.ct.study.tasks import add_scan_columns, concat_tables, redact_scan_paths
from wsi_ipf.ct.table import read_unlabelled_rows
from wsi_ipf.experiment.publisher import open_publisher
from wsi_ipf.experiment.results import Results, write_tables
from wsi_ipf.workflow.devices import default_device

RESULTS_KIND = "ct prediction"
MAX_DESCRIBED_SCANS = 5  # in the report's opening
COLUMN_DESCRIPTIONS = {
    "ila_score": "ILA score: the share of lung that is surely interstitial",
    "lung_ml": "both lungs, mL",
    **{f"suspicious_z_{rank}": f"suspicious slice {rank}, z in mm" for rank in (1, 2, 3)},
}


def predict(
    model: Path | str,
    scans: Path | str | Iterable[Path | str],
    output: Path | str,
    *,
    method: str | None = None,
    mask: Path | str | None = None,
    reporter: Reporter = SILENT,
) -> Results:
    """Apply a fitted model to scans, and write tables, maps, pictures and a report.

    Args:
        model: The folder `model` of a CT study.
        scans: Volume files and DICOM folders, or one table with the columns `case` and `path`.
        output: The folder to write to. Earlier results in it are moved aside.
        method: If given, the method to which the model must belong, such as "texture".
        mask: A lung mask to use in place of the built-in segmentation. A table gives masks in its `mask` column.
        reporter: Receives messages and progress.

    Returns:
        The results. `cases` has a row for each scan that was scored, and `failures` names the others.

    Raises:
        InputError: If the model cannot be opened, or no scan can be scored.

    Example:
        >>> results = ct.predict("out/model", ["new.nii.gz"], "scored")
        >>> results.cases
    """
    ct_model = open_ct_model(Path(model), method)
    output = Path(output)
    rows = read_unlabelled_rows(scans, mask)
    ct_method = restore_method(ct_model)
    caveat_keys = ct_model_caveats(ct_model)
    caveat_note = format_caveat_note(caveat_keys)
    loaded_model = ct_method.load(ct_model.artifact, default_device())

    with open_publisher(output, RESULTS_KIND, CT_PREDICTION_OUTPUTS, reporter) as publisher:
        tables_by_scan = []
        problems = []
        left_out = []  # for the report, which shows no paths
        for row in rows:
            outputs = ScanOutputs(publisher.stage / SCANS_FOLDER / fit_file_name(row.name), row.name, caveat_note)
            try:
                with publisher.reporter.track(row.name):
                    scan, lungs = read_scan_and_lungs(row)
                    with errors_with_path(row.files["path"]):
                        tables = ct_method.predict(loaded_model, scan, lungs, row, outputs)
            except InputError as error:
                shutil.rmtree(outputs.folder, ignore_errors=True)
                reason = redact_scan_paths(str(error), row.files)
                left_out.append(f"{row.name}: {reason}")
                problems.append(Problem(row.files["path"], reason, kind=as_problem(error).group))
                continue
            outputs.write_volume("lungs", scan, lungs)
            training_match = ct_model.artifact.lineage.match(scan_lineage(row.case, scan, lungs))
            tables["cases"] = tables["cases"].assign(**compute_quality_flags(scan, lungs))
            tables["cases"]["seen_in_training"] = training_match or "no"
            tables_by_scan.append(add_scan_columns(row, tables))
        if not tables_by_scan:
            raise InputError("There is nothing to score.", *problems)

        tables = concat_tables(tables_by_scan)
        warnings = format_quality_warnings(tables["cases"].to_dict("records"))
        results = Results(output, tables, {"warnings": warnings} if warnings else {}, problems, caveat_keys)
        _write_predictions(publisher.stage, results, ct_method, ct_model, left_out)
        publisher.publish()
    return results


def _write_predictions(folder: Path, results: Results, method: AnyMethod, model: CtModel, left_out: list[str]) -> None:
    """Write the tables and the report."""
    content = _summarise_predictions(method, results.cases)
    write_tables(folder, with_caveat_notes(results.tables, results.caveat_keys))
    write_ct_report(
        folder,
        results,
        content,
        title=method.title,
        limitations=method.limitations,
        left_out=left_out,
        design=f"The model was fitted to {pluralise(model.details.cases, 'case')}. All labels here are its own.",
        settings=method.recipe.model_dump(mode="json"),
    )


def _summarise_predictions(method: AnyMethod, cases: pd.DataFrame) -> ReportContent:
    rows = cases.to_dict("records")
    if len(rows) <= MAX_DESCRIBED_SCANS:
        conclusions = [f"In {row['scan']}, the model {method.describe_prediction(row)}." for row in rows]
    else:
        conclusions = [f"The model scored {len(rows):,} scans."]
    training_scans = [row["scan"] for row in rows if row["seen_in_training"] != "no"]
    if training_scans:
        conclusions.append(f"It learned from the case of {', '.join(training_scans)}, so that is no test of it.")
    content = ReportContent(conclusions)
    for row in rows:
        _add_scan_tables(content, row)
    return content


def _add_scan_tables(content: ReportContent, case_row: Mapping[Any, Any]) -> None:
    """Add a table of one scan's values, and a second in which each pattern's share and volume stand side by side."""
    patterns = [column.removesuffix("_share") for column in case_row if column.endswith("_share")]
    value_rows = [
        (_describe_column(column), value)
        for column, value in case_row.items()
        if column not in ("case", "scan") and column.rpartition("_")[0] not in patterns
    ]
    content.add_table(case_row["scan"], (), value_rows)
    if not patterns:
        return
    pattern_rows = []
    for pattern in patterns:
        share = case_row[f"{pattern}_share"]
        volume_ml = case_row[f"{pattern}_ml"]
        pattern_rows.append((_describe_column(pattern), f"{share:.1%}", f"{volume_ml:,.0f}"))
    content.add_table("", ("Pattern", "Share of the lungs", "mL"), pattern_rows)


def _describe_column(column: str) -> str:
    return COLUMN_DESCRIPTIONS.get(column, column.replace("_", " "))
