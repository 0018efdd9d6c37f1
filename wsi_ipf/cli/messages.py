"""What a command prints when it ends: its results, its failures, and advice that fits its options."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from typer import Typer
from typer.main import get_command

from wsi_ipf.core.errors import MAX_EXAMPLES, MAX_LISTED_PROBLEMS, Message, OptionWording, TileOption, group_messages
from wsi_ipf.core.progress import LoggingReporter, Terminal, pluralise
from wsi_ipf.experiment.caveats import RESULT_CAVEATS

if TYPE_CHECKING:
    from wsi_ipf.experiment.results import Results


OF_ONE_SLIDE = ("mpp", "roi", "scene")  # a table has a column for each; the other options of `tile` are settings


class PartialFailureError(Exception):
    """Some inputs failed, and the rest were done."""

    def __init__(self, failures: Sequence[Message], heading: str, examples: int) -> None:
        super().__init__(failures, heading, examples)
        self.failures = failures
        self.heading = heading
        self.examples = examples

    def render(self, word_option: OptionWording) -> str:
        """Return a line for each failure, or for each group of like failures."""
        lines = group_messages(self.failures, self.examples, word_option)
        return "\n".join(f"{self.heading}: {line}" for line in lines)


def raise_on_failures(
    failures: Sequence[Message], heading: str = "Failed", examples: int = MAX_LISTED_PROBLEMS
) -> None:
    """Name what failed, and exit with 1 if anything did."""
    if failures:
        raise PartialFailureError(failures, heading, examples)


def finish_command(
    folder: Path, lines: Iterable[str], failures: Iterable[Message] = (), heading: str = "Failed"
) -> None:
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
    finish_command(results.path, [*said, f"The report is {results.path / 'report.html'}"], results.problems, "Left out")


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


def option_wording(app: Typer, arguments: Sequence[str]) -> OptionWording:
    """Return a function that words an option of `tile` for the command that the arguments name.

    An option that the command lacks is dropped, or becomes its setting, or is said to be tile's.
    """
    command: Any = get_command(app)
    for argument in arguments:
        command = getattr(command, "commands", {}).get(argument, command)
    offered = {parameter.name for parameter in command.params}
    tiles_by_settings_file = {"config", "mpp"} <= offered

    def word_option(option: TileOption) -> str:
        if option.name in offered:
            return str(option)
        if option.conjunction:
            return ""
        if tiles_by_settings_file and option.name not in OF_ONE_SLIDE:
            return f"the setting tiling.{option.name}"
        return f"{option} (an option of `tile`)"

    return word_option
