"""The content of a CT report, and the writers of its page, tables, maps and pictures.

A model's caveats, such as having been trained on phantoms, go into every file.
"""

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
TABLE_NAMES = ("cases", "points", "agreement", "models", "slices", "findings", "nodules")
CT_PREDICTION_OUTPUTS = (*(f"{name}.csv" for name in TABLE_NAMES), METRICS_JSON, REPORT_HTML, MODEL_DIR, SCANS_FOLDER)
CT_STUDY_OUTPUTS = (*CT_PREDICTION_OUTPUTS, *PAPER_OUTPUTS)
MAX_PICTURES = 60  # that the page embeds


@dataclass
class ReportContent:
    """What a method has to report.

    Attributes:
        conclusions: The sentences that open the report.
        metrics: The method's part of metrics.json.
        parts: The page's headings, notes, tables and figures, in order.
    """

    conclusions: list[str] = field(default_factory=list)
    metrics: dict[str, Any] = field(default_factory=dict)
    parts: list[dict[str, Any]] = field(default_factory=list)

    def add_heading(self, text: str) -> None:
        """Start a section."""
        self.parts.append({"heading": text})

    def add_note(self, text: str) -> None:
        """Add a paragraph of small print."""
        self.parts.append({"note": text})

    def add_table(self, caption: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
        """Add a table, whose cells may be text, numbers, None or estimates with their intervals."""
        self.parts.append({"caption": caption, "header": header, "rows": [list(row) for row in rows]})

    def add_figure(self, name: str, figure: Figure, caption: str) -> None:
        """Add a plot, which is also written as figures/NAME.svg."""
        self.parts.append({"plot": name, "figure": figure, "caption": caption})


@dataclass(frozen=True)
class ScanOutputs:
    """The folder of one scan's maps and pictures.

    Attributes:
        folder: Where the files go.
        scan_name: The scan's name, for the titles of pictures.
        caveat_note: The model's caveats in words, which each file carries.
    """

    folder: Path
    scan_name: str
    caveat_note: str

    def write_volume(self, stem: str, scan: Scan, values: NDArray[Any]) -> None:
        """Write values that lie on the scan's grid as STEM.nii.gz."""
        scan.write(values, self.folder / f"{stem}.nii.gz", self.caveat_note)

    def write_colour_table(self, stem: str, names: Sequence[str], colours: Sequence[Sequence[float]]) -> None:
        """Write STEM.ctbl for 3D Slicer, with the name and the RGBA colour (0 to 1) of each label value from 0 up."""
        lines = [f"# Color table file. {self.caveat_note}"]
        for value, (name, colour) in enumerate(zip(names, colours, strict=False)):
            channels = [str(round(255 * channel)) for channel in colour]
            lines.append(" ".join([str(value), name.replace(" ", "_"), *channels]))
        write_text(self.folder / f"{stem}.ctbl", "\n".join(lines) + "\n")

    def write_json(self, name: str, content: object) -> None:
        """Write a JSON file of this name."""
        write_json(self.folder / name, content)

    def write_figure(self, stem: str, figure: Figure, title: str) -> None:
        """Write the figure as STEM.png, under a title that starts with the scan's name."""
        set_title(figure, f"{self.scan_name}: {title}", self.caveat_note)
        write_png(self.folder / f"{stem}.png", figure)


def write_ct_report(
    folder: Path,
    results: Results,
    content: ReportContent,
    *,
    title: str,
    limitations: str,
    left_out: Sequence[str],
    design: str,
    settings: Mapping[str, Any],
) -> None:
    """Write report.html and its figures.

    Args:
        folder: The folder of results, which already holds the scans' pictures.
        results: Gives the caveats and the warnings.
        content: What the method has to report.
        title: The page's title.
        limitations: The method's limitations.
        left_out: A line for each scan that was left out.
        design: The text of the section "Methods".
        settings: The recipe, as JSON values.
    """
    picture_paths = sorted(folder.glob(f"{SCANS_FOLDER}/*/*.png"))
    pictures = {
        f"{path.parent.name}: {path.stem}": image_data_url(Image.open(path), "jpeg")
        for path in picture_paths[:MAX_PICTURES]
    }
    figures = {part["plot"]: part["figure"] for part in content.parts if "plot" in part}
    render_page(
        "ct.html",
        folder / REPORT_HTML,
        content=content,
        results=results,
        plots={name: write_plot(folder, name, figure, results.caveat_keys) for name, figure in figures.items()},
        pictures=pictures,
        picture_count=len(picture_paths),
        versions=package_versions(),
        title=title,
        limitations=limitations,
        left_out=left_out,
        design=design,
        settings=settings,
    )


def format_caveat_note(caveat_keys: Sequence[str]) -> str:
    """Return the caveats' titles as one line, with the caveat about phantoms first."""
    ordered = sorted(caveat_keys, key=lambda key: key != "phantom")
    return "; ".join(RESULT_CAVEATS[key].title for key in ordered)


def with_caveat_notes(tables: Mapping[str, pd.DataFrame], caveat_keys: Sequence[str]) -> dict[str, pd.DataFrame]:
    """Return the tables with the caveats in a column of every row, if there are any."""
    note = {"note": format_caveat_note(caveat_keys)} if caveat_keys else {}
    return {name: table.assign(**note) for name, table in tables.items()}


def format_with_ci(estimate: Estimate, digits: int = 2) -> str:
    """Return an estimate and its confidence interval as decimals."""
    value, low, high = (f"{number:.{digits}f}" for number in estimate)
    return f"{value} (95% interval {low} to {high})"


def format_percent_ci(estimate: Estimate) -> str:
    """Return an estimate and its confidence interval as percentages."""
    return f"{estimate.value:.1%} (95% interval {estimate.low:.1%} to {estimate.high:.1%})"


def label_if_primary(name: str, primary: str) -> str:
    """Return a classifier's name for a table, followed by "(primary)" if it is the primary one."""
    return f"{name} (primary)" if name == primary else name


def estimates_to_json(content: Any) -> Any:
    """Return nested dicts and lists with each `Estimate` as a dict of its fields."""
    if isinstance(content, Estimate):
        return content._asdict()
    if isinstance(content, dict):
        return {key: estimates_to_json(value) for key, value in content.items()}
    if isinstance(content, list | tuple):
        return [estimates_to_json(item) for item in content]
    return content


def average_graded_cases(scans: pd.DataFrame, *columns: str) -> pd.DataFrame:
    """Return a row for each case that has an ILA grade, with the mean of these columns over its scans.

    The rows keep `label` and `fold`, and gain `is_ila`. An indeterminate case counts as negative.
    """
    aggregations: dict[str, Any] = {name: "first" for name in ("label", "fold") if name in scans}
    aggregations |= dict.fromkeys(columns, "mean")
    cases = scans.dropna(subset=["label", *columns]).groupby("case").agg(aggregations)
    return cases.assign(is_ila=cases["label"].map(parse_grade) == ILA)


def compute_ila_metrics(cases: pd.DataFrame, scores: ArrayLike) -> BinaryMetrics:
    """Measure how well the scores detect ILA in the cases that `average_graded_cases` returned."""
    targets = cases["is_ila"].to_numpy(bool)
    folds = cases["fold"].to_numpy(str) if "fold" in cases else np.full(len(cases), "")
    return BinaryMetrics(CaseTally(targets, folds, np.arange(len(cases)), np.asarray(scores, float)[None]))
