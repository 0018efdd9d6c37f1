"""The content of a CT report, and the writers of its page, tables, maps and pictures."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from numpy.typing import ArrayLike, NDArray
from PIL import Image

from classify.comparison import CANNOT_TELL, HIGHER, LOWER
from classify.intervals import Estimate
from classify.metrics import BinaryMetrics, CaseTally
from wsi_ipf.core.files import write_json, write_text
from wsi_ipf.ct.scans.scan import Scan
from wsi_ipf.ct.table import ILA, parse_grade
from wsi_ipf.experiment.caveats import RESULT_CAVEATS
from wsi_ipf.experiment.pages import image_data_url, render_page
from wsi_ipf.experiment.plots import set_title, write_plot, write_png
from wsi_ipf.experiment.results import METRICS_JSON, MODEL_DIR, PAPER_OUTPUTS, REPORT_HTML, Results
from wsi_ipf.workflow.artifacts import package_versions

COMPARISON_PHRASES = {
    HIGHER: "It did better than",
    LOWER: "It did worse than",
    CANNOT_TELL: "These cases cannot tell whether it is better than",
}
AUC_EXPLANATION = "where 0.5 is chance and 1 is perfect"

SCANS_FOLDER = "scans"
CT_PREDICTION_OUTPUTS = (
    *(f"{table}.csv" for table in ("cases", "points", "agreement", "models", "slices", "findings", "nodules")),
    *(METRICS_JSON, REPORT_HTML, MODEL_DIR, SCANS_FOLDER),
)
CT_STUDY_OUTPUTS = (*CT_PREDICTION_OUTPUTS, *PAPER_OUTPUTS)
MAX_PICTURES = 60


@dataclass
class ReportContent:
    """`conclusions` opens the report. `metrics` goes to metrics.json, and `parts` to the page, in order."""

    conclusions: list[str] = field(default_factory=list)
    metrics: dict[str, Any] = field(default_factory=dict)
    parts: list[dict[str, Any]] = field(default_factory=list)

    def add_heading(self, text: str) -> None:
        self.parts.append({"heading": text})

    def add_note(self, text: str) -> None:
        self.parts.append({"note": text})

    def add_table(self, caption: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
        """A cell is text, a number, None, or an estimate with its interval."""
        self.parts.append({"caption": caption, "header": header, "rows": [list(row) for row in rows]})

    def add_figure(self, name: str, figure: Figure, caption: str) -> None:
        """It is also written as figures/NAME.svg."""
        self.parts.append({"plot": name, "figure": figure, "caption": caption})


def format_with_ci(estimate: Estimate, digits: int = 2) -> str:
    return "{} (95% interval {} to {})".format(*(f"{value:.{digits}f}" for value in estimate))


def format_percent_ci(estimate: Estimate) -> str:
    return "{:.1%} (95% interval {:.1%} to {:.1%})".format(*estimate)


def label_if_primary(name: str, primary: str) -> str:
    return f"{name} (primary)" if name == primary else name


def estimates_to_json(content: Any) -> Any:
    if isinstance(content, Estimate):
        return content._asdict()
    if isinstance(content, dict):
        return {key: estimates_to_json(value) for key, value in content.items()}
    return [estimates_to_json(item) for item in content] if isinstance(content, list | tuple) else content


def average_graded_cases(scans: pd.DataFrame, *columns: str) -> pd.DataFrame:
    """The mean over each labelled case's scans, with `truth` for ILA; an indeterminate case counts as negative."""
    kept: dict[str, Any] = {name: "first" for name in ("label", "fold") if name in scans}
    cases = scans.dropna(subset=["label", *columns]).groupby("case").agg(kept | dict.fromkeys(columns, "mean"))
    return cases.assign(truth=cases["label"].map(parse_grade) == ILA)


def ila_evidence(cases: pd.DataFrame, scores: ArrayLike) -> BinaryMetrics:
    folds = cases["fold"].to_numpy(str) if "fold" in cases else np.full(len(cases), "")
    return BinaryMetrics(
        CaseTally(cases["truth"].to_numpy(bool), folds, np.arange(len(cases)), np.asarray(scores, float)[None])
    )


def format_caveat_note(caveat_keys: Sequence[str]) -> str:
    return "; ".join(RESULT_CAVEATS[mark].title for mark in sorted(caveat_keys, key=lambda mark: mark != "phantom"))


@dataclass(frozen=True)
class ScanOutputs:
    """The folder of one scan's maps and pictures."""

    folder: Path
    name: str
    note: str

    def write_volume(self, kind: str, scan: Scan, values: NDArray[Any]) -> None:
        scan.write(values, self.folder / f"{kind}.nii.gz", self.note)

    def write_colour_table(self, kind: str, names: Sequence[str], colours: Sequence[Sequence[float]]) -> None:
        """A colour table, as 3D Slicer reads it."""
        lines = [
            " ".join([str(value), name.replace(" ", "_"), *(str(round(255 * part)) for part in colour)])
            for value, (name, colour) in enumerate(zip(names, colours, strict=False))
        ]
        write_text(self.folder / f"{kind}.ctbl", "\n".join([f"# Color table file. {self.note}", *lines, ""]))

    def write_json(self, name: str, content: object) -> None:
        write_json(self.folder / name, content)

    def write_figure(self, kind: str, figure: Figure, title: str) -> None:
        set_title(figure, f"{self.name}: {title}", self.note)
        write_png(self.folder / f"{kind}.png", figure)


def with_caveat_notes(tables: Mapping[str, pd.DataFrame], caveat_keys: Sequence[str]) -> dict[str, pd.DataFrame]:
    """Return the tables with the caveats in a column of every row, if there are any."""
    note = {"note": format_caveat_note(caveat_keys)} if caveat_keys else {}
    return {name: table.assign(**note) for name, table in tables.items()}


def write_ct_report(folder: Path, results: Results, summary: ReportContent, **described: object) -> None:
    pictures = sorted(folder.glob(f"{SCANS_FOLDER}/*/*.png"))
    shown = {
        f"{path.parent.name}: {path.stem}": image_data_url(Image.open(path), "jpeg") for path in pictures[:MAX_PICTURES]
    }
    plotted = {part["plot"]: part["figure"] for part in summary.parts if "plot" in part}
    render_page(
        "ct.html",
        folder / REPORT_HTML,
        summary=summary,
        results=results,
        plots={name: write_plot(folder, name, figure, results.caveat_keys) for name, figure in plotted.items()},
        pictures=shown,
        picture_count=len(pictures),
        versions=package_versions(),
        **described,
    )
