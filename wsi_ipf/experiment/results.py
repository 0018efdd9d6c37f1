"""What a command wrote to its folder."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from wsi_ipf.core.files import write_json
from wsi_ipf.core.tables import write_csv
from wsi_ipf.experiment.marks import MARKS

if TYPE_CHECKING:
    import pandas as pd

CASES, SLIDES, PATCHES = "cases.csv", "slides.csv", "patches.csv"
METRICS, REPORT = "metrics.json", "report.html"
OVERLAYS, MODEL = "overlays", "model"
FOR_A_PAPER = RESULTS, FIGURES = "results.csv", "figures"
VIEWER_INDEX = f"{OVERLAYS}/viewer.json"  # it says where the slides are now, so it changes when they are moved
SLIDES_DISAGREE = "slides_disagree"  # a column of the table of cases
SLIDES_SCORED, WHY_LEFT_OUT = "slides_scored", "left_out"  # two more, if any slide was left out
NOT_SCORED = "not scored"  # in the first, for a case that has no score
NOTE = "note"  # a column that holds the titles of the marks, so that they stay with a copy of the table
SIGNIFICANT = 0.05


@dataclass(frozen=True)
class Results:
    path: Path
    tables: Mapping[str, "pd.DataFrame"]  # each is written as NAME.csv
    metrics: dict[str, Any] | None = None  # None without labels
    failures: Sequence[str] = ()
    marks: tuple[str, ...] = ()  # caveats, as keys of MARKS

    @property
    def cases(self) -> "pd.DataFrame":
        """Those that have a score. `tables["cases"]` lists the others too, as the file does."""
        cases = self.tables["cases"]
        return cases[cases[SLIDES_SCORED] != NOT_SCORED].reset_index(drop=True) if SLIDES_SCORED in cases else cases

    @property
    def slides(self) -> "pd.DataFrame":
        return self.tables["slides"]

    @property
    def patches(self) -> "pd.DataFrame":
        """Results of slides have them."""
        return self.tables["patches"]


def write_tables(folder: Path, tables: Mapping[str, "pd.DataFrame"]) -> None:
    for name, table in tables.items():
        rows = table.astype(object).where(table.notna(), None).itertuples(index=False)
        write_csv(folder / f"{name}.csv", list(table.columns), rows)


def with_note(table: "pd.DataFrame", marks: Sequence[str]) -> "pd.DataFrame":
    """Return the table with the titles of the marks in every row, if there are any."""
    return table.assign(**{NOTE: "; ".join(MARKS[mark].title for mark in marks)}) if marks else table


def with_seen(tables: Mapping[str, "pd.DataFrame"], seen: Mapping[str, str]) -> dict[str, "pd.DataFrame"]:
    """Return the tables with each case's `seen_in_training`, so that no score can be joined without it."""
    return {name: table.assign(seen_in_training=table["case"].map(seen)) for name, table in tables.items()}


def write_metrics(folder: Path, metrics: Mapping[str, Any]) -> None:
    write_json(folder / METRICS, metrics)
