"""run.log: what the terminal said, kept with the output."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from wsi_ipf.core.progress import Reporter, Update, duration, in_lines

LOG = "run.log"


class Logged(Reporter):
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
        with suppress(OSError), (folder / LOG).open("a", encoding="utf-8", errors="backslashreplace") as log:
            log.write(f"{time.strftime('%Y-%m-%d %H:%M:%S')}  {text}\n")

    @contextmanager
    def working(self, name: str) -> Iterator[Update]:
        started, in_log = time.monotonic(), in_lines(name, self.note)
        self.note(f"{name}: started")
        with self.reporter.working(name) as on_screen:

            def update(done: float, total: float) -> None:
                on_screen(done, total)
                in_log(done, total)

            yield update
        self.note(f"{name}: done in {duration(time.monotonic() - started)}")


@contextmanager
def logged(reporter: Reporter, *folders: Path) -> Iterator[Reporter]:
    """Whatever ends the block early is logged too."""
    log = Logged(reporter, *folders)
    try:
        yield log
    except KeyboardInterrupt:
        log.note("Stopped.")
        raise
    except Exception as error:
        log.note(f"Error: {str(error) or type(error).__name__}")
        raise
