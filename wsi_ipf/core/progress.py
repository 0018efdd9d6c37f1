"""Reporters, which send messages and progress to the terminal and to run.log."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from rich.console import Console

ProgressCallback = Callable[[float, float], None]  # (done, total)
LOG_EVERY_SECONDS = 60

LOG_FILE = "run.log"


class Reporter:
    """Says nothing."""

    def say(self, text: str) -> None:
        pass

    @contextmanager
    def track(self, name: str) -> Iterator[ProgressCallback]:
        yield lambda done, total: None


class Terminal(Reporter):
    """Progress bars on a terminal, and plain lines in a log."""

    def __init__(self) -> None:
        self.console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)

    def say(self, text: str) -> None:
        self.console.print(text)

    @contextmanager
    def track(self, name: str) -> Iterator[ProgressCallback]:
        started = time.monotonic()
        with (
            self._bar(name)
            if self.console.is_terminal
            else nullcontext(periodic_progress_logger(name, self.say)) as update
        ):
            yield update
        self.say(f"{name}: done in {format_duration(time.monotonic() - started)}")

    @contextmanager
    def _bar(self, name: str) -> Iterator[ProgressCallback]:
        from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

        columns = (
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TaskProgressColumn(),
            TimeRemainingColumn(),
        )
        with Progress(*columns, console=self.console, transient=True) as bar:
            task = bar.add_task(name, total=None)
            yield lambda done, total: bar.update(task, completed=done, total=total)


def periodic_progress_logger(name: str, say: Callable[[str], None]) -> ProgressCallback:
    """Progress as a line now and then."""
    last = time.monotonic()

    def update(done: float, total: float) -> None:
        nonlocal last
        if time.monotonic() - last > LOG_EVERY_SECONDS:
            last = time.monotonic()
            say(f"{name}: {done / total:.0%}")

    return update


SILENT = Reporter()


def format_duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.1f} {unit}"
    return f"{seconds:.0f} s" if seconds >= 10 else f"{seconds:.1f} s"


def pluralise(count: float, noun: str) -> str:
    return f"{count:,.12g} {noun}{'' if count == 1 else 'es' if noun.endswith(('tch', 'ss')) else 's'}"


class LoggingReporter(Reporter):
    """Passes everything on to another reporter, and adds it to the folder's log at once."""

    def __init__(self, reporter: Reporter, *folders: Path) -> None:
        """A folder that is renamed when whole goes by two names; the first that exists is used."""
        self.reporter, self.folders = reporter, folders

    def say(self, text: str) -> None:
        self.note(text)
        self.reporter.say(text)

    def note(self, text: str) -> None:
        """In the log alone. A full disk is reported by the work that it stops, not by this."""
        folder = next((folder for folder in self.folders if folder.is_dir()), self.folders[0])
        with suppress(OSError), (folder / LOG_FILE).open("a", encoding="utf-8", errors="backslashreplace") as log:
            log.write(f"{time.strftime('%Y-%m-%d %H:%M:%S')}  {text}\n")

    @contextmanager
    def track(self, name: str) -> Iterator[ProgressCallback]:
        started, in_log = time.monotonic(), periodic_progress_logger(name, self.note)
        self.note(f"{name}: started")
        with self.reporter.track(name) as on_screen:

            def update(done: float, total: float) -> None:
                on_screen(done, total)
                in_log(done, total)

            yield update
        self.note(f"{name}: done in {format_duration(time.monotonic() - started)}")


@contextmanager
def log_to_folder(reporter: Reporter, *folders: Path) -> Iterator[Reporter]:
    """Whatever ends the block early is logged too."""
    log = LoggingReporter(reporter, *folders)
    try:
        yield log
    except KeyboardInterrupt:
        log.note("Stopped.")
        raise
    except Exception as error:
        log.note(f"Error: {str(error) or type(error).__name__}")
        raise
