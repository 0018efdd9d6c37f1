"""What a command that scores returns and writes: its tables, metrics.json and results.csv."""

import textwrap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from wsi_ipf.core.errors import Message
from wsi_ipf.core.files import write_json
from wsi_ipf.core.progress import pluralise
from wsi_ipf.core.tables import write_csv
from wsi_ipf.experiment.caveats import RESULT_CAVEATS

if TYPE_CHECKING:
    import pandas as pd

CASES_CSV = "cases.csv"
SLIDES_CSV = "slides.csv"
PATCHES_CSV = "patches.csv"
SPLITS_CSV = "splits.csv"
RESULTS_CSV = "results.csv"
METRICS_JSON = "metrics.json"
REPORT_HTML = "report.html"
FIGURES_DIR = "figures"
OVERLAYS_DIR = "overlays"
MODEL_DIR = "model"
PAPER_OUTPUTS = (RESULTS_CSV, FIGURES_DIR)
VIEWER_INDEX = f"{OVERLAYS_DIR}/viewer.json"  # it says where the slides are now, so it changes when they are moved

# Columns of the table of cases.
SLIDES_DISAGREE = "slides_disagree"
SLIDES_SCORED = "slides_scored"  # this and the next are there only if a slide was left out
WHY_LEFT_OUT = "left_out"
NOTE_COLUMN = "note"  # the titles of the caveats, so that they stay with a copy of the table
NOT_SCORED = "not scored"  # the value of SLIDES_SCORED for a case that has no score
ROWS_PER_PIECE = 50_000

SIGNIFICANCE_LEVEL = 0.05

# What keeps the repr of `Results` under 400 characters.
REPR_PATH_LENGTH = 80
REPR_TABLES_LENGTH = 110
REPR_FINDING_LENGTH = 160


@dataclass(frozen=True)
class Results:
    """What a command that scores has written to its folder.

    Attributes:
        path: The output folder.
        tables: The data frames by name. Each is written as NAME.csv.
        metrics: The content of metrics.json, or None if there were no labels to measure against.
        problems: One for each input that failed or was left out. `failures` gives them as text.
        caveat_keys: The caveats that apply, as keys of `RESULT_CAVEATS`.

    Example:
        >>> results = wsi_ipf.run_study("cohort.csv", "out", preset="quick")
        >>> print(*results.metrics["finding"])
        >>> results.cases.head()
    """

    path: Path
    tables: Mapping[str, "pd.DataFrame"]
    metrics: dict[str, Any] | None = None
    problems: Sequence[Message] = ()
    caveat_keys: tuple[str, ...] = ()

    def __repr__(self) -> str:
        path = str(self.path)
        if len(path) > REPR_PATH_LENGTH:
            path = "..." + path[-REPR_PATH_LENGTH:]
        sizes = ", ".join(f"{name}: {pluralise(len(table), 'row')}" for name, table in self.tables.items())
        tables = textwrap.shorten(sizes, REPR_TABLES_LENGTH, placeholder=" ...") or "no tables"
        summary = f"Results({path!r}, {tables}, {pluralise(len(self.problems), 'failure')})"
        finding = self.metrics.get("finding") if self.metrics else None
        if not finding:
            return summary
        return f"{summary}\n{textwrap.shorten(finding[0], REPR_FINDING_LENGTH, placeholder=' ...')}"

    @property
    def failures(self) -> list[str]:
        """A message for each input that failed or was left out."""
        return [str(problem) for problem in self.problems]

    @property
    def cases(self) -> "pd.DataFrame":
        """The rows of cases.csv that have a score. `tables["cases"]` lists the others too, as the file does."""
        cases = self.tables["cases"]
        if SLIDES_SCORED not in cases:
            return cases
        return cases[cases[SLIDES_SCORED] != NOT_SCORED].reset_index(drop=True)

    @property
    def slides(self) -> "pd.DataFrame":
        """The rows of slides.csv, which only results of slides have."""
        return self.tables["slides"]

    @property
    def patches(self) -> "pd.DataFrame":
        """The rows of patches.csv, which only results of slides have."""
        return self.tables["patches"]


class ResultRow(NamedTuple):
    """One row of results.csv: a metric with its interval and its caveats. Every command has these columns."""

    name: str = ""  # of the arm or model
    backbone: str = ""
    arm: str = ""
    minus: str = ""  # in a paired difference, the name of what is subtracted
    level: str = ""  # what is counted, such as case or patch
    group: str = ""  # a class, a finding or a design; empty for all
    measure: str = ""
    value: float | None = None
    low: float | None = None
    high: float | None = None
    n: int | None = None
    primary: str = ""
    reading: str = ""
    caveat: str = ""

    def with_value(self, measure: str, estimate: Mapping[str, float] | float | None) -> "ResultRow":
        """Return the row for a measure, given as a number or as metrics.json's `value`, `low` and `high`."""
        if isinstance(estimate, Mapping):
            return self._replace(measure=measure, value=estimate["value"], low=estimate["low"], high=estimate["high"])
        return self._replace(measure=measure, value=estimate)


def write_tables(folder: Path, tables: Mapping[str, "pd.DataFrame"]) -> None:
    """Write each table as NAME.csv, with empty cells for missing values."""
    for name, table in tables.items():
        # Cells as Python objects take several times the table's memory, so they are made piece by piece.
        pieces = (table.iloc[start : start + ROWS_PER_PIECE] for start in range(0, len(table), ROWS_PER_PIECE))
        cells = (piece.astype(object).where(piece.notna(), None).itertuples(index=False) for piece in pieces)
        write_csv(folder / f"{name}.csv", list(table.columns), chain.from_iterable(cells))


def add_caveat_column(table: "pd.DataFrame", caveat_keys: Sequence[str]) -> "pd.DataFrame":
    """Return the table with the titles of the caveats in every row, if there are any."""
    if not caveat_keys:
        return table
    titles = "; ".join(RESULT_CAVEATS[key].title for key in caveat_keys)
    return table.assign(**{NOTE_COLUMN: titles})


def add_seen_column(tables: Mapping[str, "pd.DataFrame"], seen: Mapping[str, str]) -> dict[str, "pd.DataFrame"]:
    """Return the tables with each case's `seen_in_training`, so that no score can be joined without it."""
    return {name: table.assign(seen_in_training=table["case"].map(seen)) for name, table in tables.items()}


def write_metrics(folder: Path, metrics: Mapping[str, Any]) -> None:
    """Write metrics.json."""
    write_json(folder / METRICS_JSON, metrics)


def yes_or_no(condition: object) -> str:
    """Return "yes" or "no", as tables write a truth value."""
    return "yes" if condition else "no"


def write_results_csv(folder: Path, results: Iterable[ResultRow], metrics: Mapping[str, Any]) -> None:
    """Write results.csv. Every row carries the run's caveats after its own, as a row may be copied alone."""
    run_caveats = _run_caveats(metrics)
    rows = []
    for row in results:
        caveats = filter(None, [row.caveat, *run_caveats])
        rows.append(row._replace(caveat="; ".join(caveats)))
    write_csv(folder / RESULTS_CSV, ResultRow._fields, rows)


def _run_caveats(metrics: Mapping[str, Any]) -> list[str]:
    """Return the caveats of the whole run, which name no case, as the table may be published.

    Leaking is not among them: only the rows of a leaking arm are called that.
    """
    caveats = [RESULT_CAVEATS[key].title for key in metrics.get("marks", ()) if key != "leaking"]
    if looks := metrics.get("earlier_looks"):
        caveats.append(pluralise(looks, "earlier look"))
    if changes := metrics.get("cohort_changes"):
        caveats.append(f"{pluralise(len(changes), 'change')} of the cohort")
    if left_out := metrics.get("left_out"):
        caveats.append(f"{pluralise(len(left_out), 'image')} left out")
    if unjoined := metrics.get("unjoined"):
        caveats.append(f"{pluralise(len(unjoined), 'case')} not joined")
    if warnings := metrics.get("warnings"):
        caveats.append(f"{pluralise(len(warnings), 'warning')} in {REPORT_HTML}")
    return caveats
