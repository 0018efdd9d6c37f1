"""What a command prints when it ends: its results, its failures, and advice that fits its options."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from typer import Typer
from typer.main import get_command

from wsi_ipf.cli.options import TILING_OPTIONS
from wsi_ipf.core.errors import MAX_LISTED_PROBLEMS
from wsi_ipf.core.listing import MAX_EXAMPLES, group_messages
from wsi_ipf.core.progress import LoggingReporter, Terminal, pluralise
from wsi_ipf.experiment.caveats import RESULT_CAVEATS

if TYPE_CHECKING:
    from wsi_ipf.experiment.results import Results


OF_ONE_SLIDE = ("mpp", "roi", "scene")  # a table has a column for each; the other options of `tile` are settings
QUOTED_OR_OPTION = re.compile(r"`[^`]*`|(?P<alternative>,? or(?: with)?)? --(?P<option>[a-z-]+)")


class PartialFailureError(Exception):
    """The rest was done. Its text names what failed."""


def raise_on_failures(failures: Sequence[str], heading: str = "Failed", examples: int = MAX_LISTED_PROBLEMS) -> None:
    """Name what failed, and exit with 1 if anything did."""
    if failures:
        raise PartialFailureError("\n".join(f"{heading}: {failure}" for failure in group_messages(failures, examples)))


def finish_command(folder: Path, lines: Iterable[str], failures: Iterable[str] = (), heading: str = "Failed") -> None:
    """Exits with 1 if anything failed."""
    log, failures = LoggingReporter(Terminal(), folder), list(failures)
    for line in lines:
        log.say(line)
    for failure in failures:
        log.note(f"{heading}: {failure}")
    raise_on_failures(failures, heading, MAX_EXAMPLES)  # the log has them all


def caveat_lines(results: "Results") -> list[str]:
    return [RESULT_CAVEATS[mark].sentence for mark in results.caveat_keys]


def print_results(results: "Results", metric_lines: Iterable[str] = ()) -> None:
    metrics = results.metrics or {}
    said = [*metric_lines, *metrics.get("finding", ()), *metrics.get("warnings", ()), *caveat_lines(results)]
    if (lacking := len(metrics.get("left_out", ()))) > len(results.failures):  # they failed when the store was tiled
        said.append(f"The results lack {pluralise(lacking, 'image')}; see the report.")
    finish_command(results.path, [*said, f"The report is {results.path / 'report.html'}"], results.failures, "Left out")


def print_slide_results(results: "Results") -> None:
    from wsi_ipf.experiment.pages import format_metric

    assert results.metrics
    lines = []
    for run in results.metrics["results"]:
        case = run["case"]
        pooled = f" (pooled {format_metric(case['auc_pooled'])})" if "arm" in run else ""
        shares = ", ".join(f"{key} {format_metric(case[key])}" for key in ("sensitivity", "specificity", "accuracy"))
        lines.append(f"{run['name']}: case AUC {format_metric(case['auc'])}{pooled}, {shares}")
    print_results(results, lines)


def adapt_advice_to_command(message: str, app: Typer, arguments: Sequence[str]) -> str:
    """An option of `tile` that the command lacks is dropped, or becomes its setting, or is said to be tile's."""
    command: Any = get_command(app)
    for argument in arguments:
        command = getattr(command, "commands", {}).get(argument, command)
    offered = {parameter.name for parameter in command.params}

    def usable(found: re.Match[str]) -> str:
        name, before = (found["option"] or "").replace("-", "_"), found["alternative"] or ""
        if name not in TILING_OPTIONS or name in offered:
            return found[0]
        if name in OF_ONE_SLIDE and before:
            return ""
        if name not in OF_ONE_SLIDE and {"config", "mpp"} <= offered:  # it cuts slides, by its settings file
            return f"{before} the setting tiling.{name}"
        return f"{found[0]} (an option of `tile`)"

    return QUOTED_OR_OPTION.sub(usable, message)
