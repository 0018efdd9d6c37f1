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

WORK_DIR, TASK_LIST_FILE, PROGRESS_FILE = "work", "tasks.json", ".progress.json"
PROGRESS_EVERY_SECONDS = 2.0


class TaskListEntry(Record):
    name: str
    folder: str  # within the work folder
    seconds: float | None = None  # the forecast, while the task is still to do


class TaskList(Record):
    """The tasks of the last run in a work folder."""

    tasks: Sequence[TaskListEntry]
    devices: int = 1
    published: bool = False  # the results beside the work folder are those of these tasks

    def write(self, work: Path) -> None:
        write_json(work / TASK_LIST_FILE, self.model_dump())

    @classmethod
    def read(cls, work: Path) -> "TaskList":
        try:
            return cls.model_validate(read_json(work / TASK_LIST_FILE))
        except ValidationError as error:
            raise InputError(f"{work / TASK_LIST_FILE}: is damaged. The next run writes it again.") from error


def mark_published(work: Path) -> None:
    if (work / TASK_LIST_FILE).is_file():
        TaskList.read(work).model_copy(update={"published": True}).write(work)


class TaskProgress(Record):
    """Of one task."""

    share: float = 0
    seconds_left: float | None = None

    @classmethod
    def read(cls, partial: Path) -> "TaskProgress":
        try:
            return cls.model_validate_json((partial / PROGRESS_FILE).read_bytes())
        except (OSError, ValueError):  # it has only just begun, or just ended
            return cls()


@contextmanager
def record_progress(partial: Path, update: ProgressCallback) -> Iterator[ProgressCallback]:
    first: tuple[float, float] | None = None  # a resumed task does not start at zero
    written = time.monotonic()

    def record(done: float, total: float) -> None:
        nonlocal first, written
        update(done, total)
        now, share = time.monotonic(), done / total
        started, share_at_start = first = first or (now, share)
        if now - written > PROGRESS_EVERY_SECONDS and share > share_at_start:
            seconds_left = (now - started) * (1 - share) / (share - share_at_start)
            write_json(partial / PROGRESS_FILE, TaskProgress(share=share, seconds_left=seconds_left).model_dump())
            written = now

    yield record
    (partial / PROGRESS_FILE).unlink(missing_ok=True)
