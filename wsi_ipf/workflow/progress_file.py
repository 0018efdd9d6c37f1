"""The progress files that a run writes and `status` reads."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from pydantic import ValidationError

from wsi_ipf.core.errors import InputError
from wsi_ipf.core.files import read_json, write_json
from wsi_ipf.core.progress import ProgressCallback
from wsi_ipf.workflow.artifacts import Record

WORK_DIR = "work"
TASK_LIST_FILE = "tasks.json"
PROGRESS_FILE = ".progress.json"
PROGRESS_EVERY_SECONDS = 2.0


class TaskListEntry(Record):
    """One task in a work folder's list."""

    name: str
    folder: str  # within the work folder
    seconds: float | None = None  # the forecast, while the task is still to do


class TaskList(Record):
    """The tasks of the last run in a work folder."""

    tasks: Sequence[TaskListEntry]
    devices: int = 1
    published: bool = False  # the results beside the work folder are those of these tasks

    def write(self, work: Path) -> None:
        """Write the list into a work folder."""
        write_json(work / TASK_LIST_FILE, self.model_dump())

    @classmethod
    def read(cls, work: Path) -> "TaskList":
        """Read a work folder's list, and raise `InputError` if it is missing or damaged."""
        try:
            return cls.model_validate(read_json(work / TASK_LIST_FILE))
        except ValidationError as error:
            raise InputError(f"{work / TASK_LIST_FILE}: is damaged. The next run writes it again.") from error


def mark_published(work: Path) -> None:
    """Note in the task list, if there is one, that the results of its tasks are published."""
    if (work / TASK_LIST_FILE).is_file():
        TaskList.read(work).model_copy(update={"published": True}).write(work)


class TaskProgress(Record):
    """The share of one task that is done, from 0 to 1, and the time that the rest will take at its pace so far."""

    share: float = 0
    seconds_left: float | None = None

    @classmethod
    def read(cls, partial: Path) -> "TaskProgress":
        """Read the progress in a task's partial folder, which is zero if none is written."""
        try:
            return cls.model_validate_json((partial / PROGRESS_FILE).read_bytes())
        except (OSError, ValueError):  # it has only just begun, or just ended
            return cls()


@contextmanager
def record_progress(partial: Path, progress: ProgressCallback) -> Iterator[ProgressCallback]:
    """Yield a callback that passes progress on, and now and then writes it into the task's partial folder."""
    first_report: tuple[float, float] | None = None  # time and share; a resumed task does not start at zero
    last_written = time.monotonic()

    def record(done: float, total: float) -> None:
        nonlocal first_report, last_written
        progress(done, total)
        now = time.monotonic()
        share = done / total
        if first_report is None:
            first_report = (now, share)
        started, share_at_start = first_report
        if now - last_written > PROGRESS_EVERY_SECONDS and share > share_at_start:
            seconds_left = (now - started) * (1 - share) / (share - share_at_start)
            write_json(partial / PROGRESS_FILE, TaskProgress(share=share, seconds_left=seconds_left).model_dump())
            last_written = now

    yield record
    (partial / PROGRESS_FILE).unlink(missing_ok=True)
