"""Using a CT model on scans without labels."""

import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from wsi_ipf.core.errors import InputError, Problem, as_problem
from wsi_ipf.core.files import fit_file_name
from wsi_ipf.core.progress import SILENT, Reporter, pluralise
from wsi_ipf.ct.base.records import scan_lineage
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

NAMED_SCANS = 5  # in the opening
COLUMNS_IN_WORDS = {
    "ila_score": "ILA score: the share of lung that is surely interstitial",
    "lung_ml": "both lungs, mL",
    **{f"suspicious_z_{rank}": f"suspicious slice {rank}, z in mm" for rank in (1, 2, 3)},
}
KIND = "ct prediction"


def predict(
    model: Path | str,
    scans: Path | str | Iterable[Path | str],
    output: Path | str,
    *,
    method: str | None = None,
    mask: Path | str | None = None,
    reporter: Reporter = SILENT,
) -> Results:
    """`scans` are files and DICOM folders, or one table with the columns case and path."""
    trained, output = open_ct_model(Path(model), method), Path(output)
    rows = read_unlabelled_rows(scans, mask)
    chosen, caveat_keys = restore_method(trained), ct_model_caveats(trained)
    loaded, parts, failures, left_out = chosen.load(trained.artifact, default_device()), [], [], []
    with open_publisher(output, KIND, CT_PREDICTION_OUTPUTS, reporter) as publisher:
        stage, reporter = publisher.stage, publisher.reporter
        for row in rows:
            files = ScanOutputs(
                stage / SCANS_FOLDER / fit_file_name(row.name), row.name, format_caveat_note(caveat_keys)
            )
            try:
                with reporter.track(row.name):
                    scan, lungs = read_scan_and_lungs(row)
                    with errors_with_path(row.files["path"]):
                        tables = chosen.predict(loaded, scan, lungs, row, files)
            except InputError as error:
                shutil.rmtree(files.folder, ignore_errors=True)
                reason = redact_scan_paths(str(error), row.files)
                left_out.append(f"{row.name}: {reason}")
                failures.append(Problem(row.files["path"], reason, kind=as_problem(error).group))
                continue
            files.write_volume("lungs", scan, lungs)
            tables["cases"] = tables["cases"].assign(**compute_quality_flags(scan, lungs))
            tables["cases"]["seen_in_training"] = (
                trained.artifact.lineage.match(scan_lineage(row.case, scan, lungs)) or "no"
            )
            parts.append(add_scan_columns(row, tables))
        if not parts:
            raise InputError("There is nothing to score.", *failures)
        tables = concat_tables(parts)
        warnings = format_quality_warnings(tables["cases"].to_dict("records"))
        results = Results(output, tables, {"warnings": warnings} if warnings else {}, failures, caveat_keys)
        summary = _summary(chosen, results.cases)
        design = f"The model was fitted to {pluralise(trained.details.cases, 'case')}. All labels here are its own."
        described = {
            "title": chosen.title,
            "limits": chosen.limitations,
            "settings": chosen.recipe.model_dump(mode="json"),
        }
        write_tables(stage, with_caveat_notes(results.tables, caveat_keys))
        write_ct_report(stage, results, summary, left_out=left_out, design=design, **described)
        publisher.publish()
    return results


def _summary(method: AnyMethod, cases: pd.DataFrame) -> ReportContent:
    scans = cases.to_dict("records")
    said = [f"In {scan['scan']}, the model {method.describe_prediction(scan)}." for scan in scans]
    summary = ReportContent(said if len(said) <= NAMED_SCANS else [f"The model scored {len(said):,} scans."])
    if seen := [scan["scan"] for scan in scans if scan["seen_in_training"] != "no"]:
        summary.conclusions.append(f"It learned from the case of {', '.join(seen)}, so that is no test of it.")
    for scan in scans:
        _tabulate(summary, scan)
    return summary


def _tabulate(summary: ReportContent, scan: Mapping[Any, Any]) -> None:
    """A pattern's volume and share stand side by side."""
    patterns = [name.removesuffix("_share") for name in scan if name.endswith("_share")]
    rest = {name: value for name, value in scan.items() if name.rpartition("_")[0] not in patterns}
    rows = ((_in_words(name), value) for name, value in rest.items() if name not in ("case", "scan"))
    summary.add_table(scan["scan"], (), rows)
    if patterns:
        amounts = ((_in_words(name), f"{scan[f'{name}_share']:.1%}", f"{scan[f'{name}_ml']:,.0f}") for name in patterns)
        summary.add_table("", ("Pattern", "Share of the lungs", "mL"), amounts)


def _in_words(column: str) -> str:
    return COLUMNS_IN_WORDS.get(column, column.replace("_", " "))
