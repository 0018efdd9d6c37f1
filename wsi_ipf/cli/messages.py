"""What a command prints when it ends: its results, its failures, and advice that fits its options."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from typer import Typer
from typer.main import get_command

from wsi_ipf.core.errors import MAX_EXAMPLES, MAX_LISTED_PROBLEMS, Message, OptionWording, TileOption, group_messages
from wsi_ipf.core.progress import LoggingReporter, Terminal, pluralise
from wsi_ipf.experiment.caveats import RESULT_CAVEATS
from wsi_ipf.experiment.results import REPORT_HTML, Results

MAX_PRINTED_CASES = 30
PER_SLIDE_OPTIONS = ("mpp", "roi", "scene")  # a table has a column for each; the other options of `tile` are settings


class PartialFailureError(Exception):
    """The error that ends a command when some inputs failed and the rest were done.

    Args:
        failures: A message for each input that failed.
        heading: The word that starts each printed line, such as "Failed".
        examples: The most places to name for a group of like failures.
    """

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
    """Raise `PartialFailureError` if there are failures, so that `main` names them and exits with 1."""
    if failures:
        raise PartialFailureError(failures, heading, examples)


def finish_command(
    folder: Path, lines: Iterable[str], failures: Iterable[Message] = (), heading: str = "Failed"
) -> None:
    """Print a command's last lines, add them to its log, and end with status 1 if any input failed.

    Args:
        folder: The command's output folder, which holds the log.
        lines: What to print.
        failures: A message for each input that failed.
        heading: The word that starts each failure's line.
    """
    log = LoggingReporter(Terminal(), folder)
    failures = list(failures)
    for line in lines:
        log.say(line)
    for failure in failures:
        log.note(f"{heading}: {failure}")
    raise_on_failures(failures, heading, examples=MAX_EXAMPLES)  # a few suffice, as the log has them all


def caveat_lines(results: Results) -> list[str]:
    """Return a sentence for each of the results' caveats."""
    return [RESULT_CAVEATS[key].sentence for key in results.caveat_keys]


def report_line(folder: Path) -> str:
    """Return the line that tells the user where a folder's report is."""
    return f"The report is {folder / REPORT_HTML}"


def print_results(results: Results, metric_lines: Iterable[str] = ()) -> None:
    """Finish a command by printing `metric_lines`, and then the results' conclusions, warnings and caveats."""
    metrics = results.metrics or {}
    lines = [*metric_lines, *metrics.get("finding", ()), *metrics.get("warnings", ()), *caveat_lines(results)]
    left_out_count = len(metrics.get("left_out", ()))
    if left_out_count > len(results.failures):  # some failed earlier, when the store was tiled
        lines.append(f"The results lack {pluralise(left_out_count, 'image')}; see the report.")
    lines.append(report_line(results.path))
    finish_command(results.path, lines, results.problems, heading="Left out")


def print_slide_results(results: Results) -> None:
    """Finish a study or an evaluation of slides, starting with a line of case metrics for each model."""
    from wsi_ipf.experiment.pages import format_metric  # slow to import

    assert results.metrics
    lines = []
    for run in results.metrics["results"]:
        case = run["case"]
        rates = ", ".join(f"{key} {format_metric(case[key])}" for key in ("sensitivity", "specificity", "accuracy"))
        lines.append(f"{run['name']}: case AUC {format_metric(case['auc'])}, {rates}")
    print_results(results, lines)


def option_wording(app: Typer, arguments: Sequence[str]) -> OptionWording:
    """Return a function that words an option of `tile` for the command that the arguments name.

    A message may come up under several commands, and its advice must name only what the running one offers. So an
    option that the command lacks is dropped, or is replaced by its setting, or is said to belong to `tile`.
    """
    command: Any = get_command(app)
    for argument in arguments:
        command = getattr(command, "commands", {}).get(argument, command)
    option_names = {parameter.name for parameter in command.params}
    tiles_by_settings_file = {"config", "mpp"} <= option_names

    def word_option(option: TileOption) -> str:
        if option.name in option_names:
            return str(option)
        if option.conjunction:
            return ""
        if tiles_by_settings_file and option.name not in PER_SLIDE_OPTIONS:
            return f"the setting tiling.{option.name}"
        return f"{option} (an option of `tile`)"

    return word_option
