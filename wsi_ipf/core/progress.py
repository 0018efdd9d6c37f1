"""Reporters, which send messages and progress to the terminal and to run.log."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console

if TYPE_CHECKING:
    from rich.progress import Progress

LOG_FILE = "run.log"
LOG_EVERY_SECONDS = 60

ProgressCallback = Callable[[float, float], None]  # called with (done, total)


class Reporter:
    """The receiver of a command's messages and progress. This base class discards both."""

    def say(self, text: str) -> None:
        """Show a message.

        Args:
            text: Plain text, without a final line break.
        """

    def detail(self, text: str) -> None:
        """Show a message that matters less, such as that one task of many is done. A terminal leaves it to the log.

        Args:
            text: Plain text, without a final line break.
        """
        self.say(text)

    @contextmanager
    def track(self, name: str) -> Iterator[ProgressCallback]:
        """Follow the progress of the work that is done in the block. A block inside another is a part of its work.

        Args:
            name: What to call the work.

        Yields:
            A function to call with the amount done and the total.
        """
        yield ignore_progress

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


SILENT = Reporter()


class Terminal(Reporter):
    """A reporter that prints. Progress is a bar on a terminal, and a line each minute if output is redirected.

    Example:
        >>> wsi_ipf.tile("slides", "store", reporter=wsi_ipf.Terminal())
    """

    def __init__(self) -> None:
        self.console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._is_tracking = False
        self._bar: Progress | None = None

    def say(self, text: str) -> None:
        self.console.print(text)

    def detail(self, text: str) -> None:
        pass

    @contextmanager
    def track(self, name: str) -> Iterator[ProgressCallback]:
        with ExitStack() as stack:
            if not self._is_tracking:  # the parts of a work leave no line behind
                self._is_tracking = True
                stack.callback(setattr, self, "_is_tracking", False)
                stack.enter_context(_report_duration(name, self.say))
            if self.console.is_terminal:
                yield stack.enter_context(self._show_bar(name))
            else:
                yield _periodic_progress_logger(name, self.say)

    @contextmanager
    def _show_bar(self, name: str) -> Iterator[ProgressCallback]:
        from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

        columns = (
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TaskProgressColumn(),
            TimeRemainingColumn(),
        )
        with ExitStack() as stack:
            bar = self._bar
            if bar is None:
                bar = stack.enter_context(Progress(*columns, console=self.console, transient=True))
                self._bar = bar
                stack.callback(setattr, self, "_bar", None)
            task = bar.add_task(name, total=None)
            stack.callback(bar.remove_task, task)
            yield lambda done, total: bar.update(task, completed=done, total=total)


class LoggingReporter(Reporter):
    """A reporter that passes everything on to another, and appends it to run.log at once.

    Args:
        reporter: The reporter to pass on to.
        *folders: Where the log lies. A folder that will be renamed has two names; the first that exists is used.
    """

    def __init__(self, reporter: Reporter, *folders: Path) -> None:
        self.reporter = reporter
        self.folders = folders

    def say(self, text: str) -> None:
        self.note(text)
        self.reporter.say(text)

    def detail(self, text: str) -> None:
        self.note(text)
        self.reporter.detail(text)

    def note(self, text: str) -> None:
        """Write a line to the log only. A full disk is left to be reported by the work that it stops."""
        folder = next((folder for folder in self.folders if folder.is_dir()), self.folders[0])
        with suppress(OSError), (folder / LOG_FILE).open("a", encoding="utf-8", errors="backslashreplace") as log:
            log.write(f"{time.strftime('%Y-%m-%d %H:%M:%S')}  {text}\n")

    @contextmanager
    def track(self, name: str) -> Iterator[ProgressCallback]:
        log_progress = _periodic_progress_logger(name, self.note)
        self.note(f"{name}: started")
        with _report_duration(name, self.note), self.reporter.track(name) as show_progress:

            def progress(done: float, total: float) -> None:
                show_progress(done, total)
                log_progress(done, total)

            yield progress


@contextmanager
def log_to_folder(reporter: Reporter, *folders: Path) -> Iterator[Reporter]:
    """Yield a `LoggingReporter`, and log the error or interruption if one ends the block."""
    log = LoggingReporter(reporter, *folders)
    try:
        yield log
    except KeyboardInterrupt:
        log.note("Stopped.")
        raise
    except Exception as error:
        log.note(f"Error: {str(error) or type(error).__name__}")
        raise


def _periodic_progress_logger(name: str, say: Callable[[str], None]) -> ProgressCallback:
    """Return a callback that says the percentage done, at most once in `LOG_EVERY_SECONDS`."""
    last_logged = time.monotonic()

    def progress(done: float, total: float) -> None:
        nonlocal last_logged
        if time.monotonic() - last_logged > LOG_EVERY_SECONDS:
            last_logged = time.monotonic()
            say(f"{name}: {done / total:.0%}")

    return progress


@contextmanager
def _report_duration(name: str, say: Callable[[str], None]) -> Iterator[None]:
    """Say how long the block took, unless it raises."""
    started = time.monotonic()
    yield
    say(format_done(name, time.monotonic() - started))


def format_done(name: str, seconds: float) -> str:
    """Return the line that announces finished work."""
    return f"{name}: done in {format_duration(seconds)}"


def format_duration(seconds: float) -> str:
    """Return a duration in a unit that suits it, such as `4.2 s` or `3.5 h`."""
    for unit, unit_seconds in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:.1f} {unit}"
    return f"{seconds:.0f} s" if seconds >= 10 else f"{seconds:.1f} s"


def pluralise(count: float, noun: str) -> str:
    """Return a count with its noun, such as `1 patch` or `2,000 patches`."""
    if count != 1:
        noun += "es" if noun.endswith(("tch", "ss")) else "s"
    return f"{count:,.12g} {noun}"


def ignore_progress(done: float, total: float) -> None:
    """Report nothing, for work that is too brief to need a progress bar."""
