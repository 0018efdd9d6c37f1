"""results.csv: what metrics.json holds, as one row for each figure, with its interval and its caveats."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from wsi_ipf.core.progress import counted
from wsi_ipf.core.tables import write_csv
from wsi_ipf.experiment.marks import MARKS
from wsi_ipf.experiment.results import REPORT, RESULTS


class Result(NamedTuple):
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

    def of(self, measure: str, found: Mapping[str, float] | float | None) -> "Result":
        """With a number, or with an estimate as metrics.json holds it."""
        if isinstance(found, Mapping):
            return self._replace(measure=measure, value=found["value"], low=found["low"], high=found["high"])
        return self._replace(measure=measure, value=found)


def yes_or_no(true: object) -> str:
    return "yes" if true else "no"


def write_results(folder: Path, results: Iterable[Result], metrics: Mapping[str, Any]) -> None:
    """Every row carries the caveats of the whole run after its own, as a row may be copied alone."""
    shared = _caveats(metrics)
    rows = (row._replace(caveat="; ".join(filter(None, [row.caveat, *shared]))) for row in results)
    write_csv(folder / RESULTS, Result._fields, rows)


def _caveats(metrics: Mapping[str, Any]) -> list[str]:
    """They name no case, as the table may be published. Only the rows of a leaking arm are called leaking."""
    caveats = [MARKS[mark].title for mark in metrics.get("marks", ()) if mark != "leaking"]
    if looks := metrics.get("earlier_looks"):
        caveats.append(counted(looks, "earlier look"))
    if left_out := metrics.get("left_out"):
        caveats.append(f"{counted(len(left_out), 'image')} left out")
    if unjoined := metrics.get("unjoined"):
        caveats.append(f"{counted(len(unjoined), 'case')} not joined")
    if warnings := metrics.get("warnings"):
        caveats.append(f"{counted(len(warnings), 'warning')} in {REPORT}")
    return caveats
