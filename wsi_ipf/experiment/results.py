"""What a command that scores returns and writes: its tables, metrics.json and results.csv."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from wsi_ipf.core.errors import Message
from wsi_ipf.core.files import write_json
from wsi_ipf.core.progress import pluralise
from wsi_ipf.core.tables import write_csv
from wsi_ipf.experiment.caveats import RESULT_CAVEATS

if TYPE_CHECKING:
    import pandas as pd


CASES_CSV, SLIDES_CSV, PATCHES_CSV = "cases.csv", "slides.csv", "patches.csv"
METRICS_JSON, REPORT_HTML = "metrics.json", "report.html"
OVERLAYS_DIR, MODEL_DIR = "overlays", "model"
PAPER_OUTPUTS = RESULTS_CSV, FIGURES_DIR = "results.csv", "figures"
VIEWER_INDEX = f"{OVERLAYS_DIR}/viewer.json"  # it says where the slides are now, so it changes when they are moved
SLIDES_DISAGREE = "slides_disagree"  # a column of the table of cases
SLIDES_SCORED, WHY_LEFT_OUT = "slides_scored", "left_out"  # two more, if any slide was left out
NOT_SCORED = "not scored"  # in the first, for a case that has no score
NOTE_COLUMN = "note"  # a column that holds the titles of the marks, so that they stay with a copy of the table
SIGNIFICANCE_LEVEL = 0.05


@dataclass(frozen=True)
class Results:
    path: Path
    tables: Mapping[str, "pd.DataFrame"]  # each is written as NAME.csv
    metrics: dict[str, Any] | None = None  # None without labels
    problems: Sequence[Message] = ()  # one for each input that failed or was left out
    caveat_keys: tuple[str, ...] = ()  # caveats, as keys of MARKS

    @property
    def failures(self) -> list[str]:
        """A message for each input that failed or was left out."""
        return [str(problem) for problem in self.problems]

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


def add_caveat_column(table: "pd.DataFrame", caveat_keys: Sequence[str]) -> "pd.DataFrame":
    """Return the table with the titles of the marks in every row, if there are any."""
    return (
        table.assign(**{NOTE_COLUMN: "; ".join(RESULT_CAVEATS[mark].title for mark in caveat_keys)})
        if caveat_keys
        else table
    )


def add_seen_column(tables: Mapping[str, "pd.DataFrame"], seen: Mapping[str, str]) -> dict[str, "pd.DataFrame"]:
    """Return the tables with each case's `seen_in_training`, so that no score can be joined without it."""
    return {name: table.assign(seen_in_training=table["case"].map(seen)) for name, table in tables.items()}


def write_metrics(folder: Path, metrics: Mapping[str, Any]) -> None:
    write_json(folder / METRICS_JSON, metrics)


class ResultRow(NamedTuple):
    """The fields are the columns, which are the same for every command."""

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

    def with_value(self, measure: str, found: Mapping[str, float] | float | None) -> "ResultRow":
        """With a number, or with an estimate as metrics.json holds it."""
        if isinstance(found, Mapping):
            return self._replace(measure=measure, value=found["value"], low=found["low"], high=found["high"])
        return self._replace(measure=measure, value=found)


def yes_or_no(true: object) -> str:
    return "yes" if true else "no"


def write_results_csv(folder: Path, results: Iterable[ResultRow], metrics: Mapping[str, Any]) -> None:
    """Every row carries the caveats of the whole run after its own, as a row may be copied alone."""
    shared = _caveats(metrics)
    rows = (row._replace(caveat="; ".join(filter(None, [row.caveat, *shared]))) for row in results)
    write_csv(folder / RESULTS_CSV, ResultRow._fields, rows)


def _caveats(metrics: Mapping[str, Any]) -> list[str]:
    """They name no case, as the table may be published. Only the rows of a leaking arm are called leaking."""
    caveats = [RESULT_CAVEATS[mark].title for mark in metrics.get("marks", ()) if mark != "leaking"]
    if looks := metrics.get("earlier_looks"):
        caveats.append(pluralise(looks, "earlier look"))
    if left_out := metrics.get("left_out"):
        caveats.append(f"{pluralise(len(left_out), 'image')} left out")
    if unjoined := metrics.get("unjoined"):
        caveats.append(f"{pluralise(len(unjoined), 'case')} not joined")
    if warnings := metrics.get("warnings"):
        caveats.append(f"{pluralise(len(warnings), 'warning')} in {REPORT_HTML}")
    return caveats
