"""How far the work in a folder has come. It reads files only, so it is quick and disturbs no run."""

import glob
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from wsi_ipf.core.errors import InputError
from wsi_ipf.core.progress import LOG_FILE, format_duration, pluralise
from wsi_ipf.workflow.artifacts import MANIFEST, Artifact, artifact_kind
from wsi_ipf.workflow.folders import LOCK_FILE, PARTIAL_INFIX, is_locked, lock_path
from wsi_ipf.workflow.progress_file import TASK_LIST_FILE, WORK_DIR, TaskList, TaskListEntry, TaskProgress

SAMPLE_GRIDS = "samples/[!.]*.png"


class RunningTask(NamedTuple):
    """A task that is running, and the share of it that is done, from 0 to 1."""

    name: str
    share: float


@dataclass
class RunStatus:
    """The state of the work in an output folder.

    Attributes:
        active: Whether a command is at work on the folder now.
        finished: Whether the folder holds results, and nothing is left to do.
        done: The names of the finished tasks.
        running: The name of each running task, with the share of it that is done.
        left: The names of the tasks that have not started, or were stopped.
        seconds_left: The estimated time to finish, or None while there is nothing to judge by.
        sample_grid: The newest picture of a generator's samples, if there is one.
        log: The run.log, if there is one.
    """

    active: bool
    finished: bool = False
    done: list[str] = field(default_factory=list)
    running: list[RunningTask] = field(default_factory=list)
    left: list[str] = field(default_factory=list)
    seconds_left: float | None = None
    sample_grid: Path | None = None
    log: Path | None = None

    def __repr__(self) -> str:
        state = "active" if self.active else "stopped"
        parts = ["finished" if self.finished else state]
        if self.done or self.running or self.left:
            parts.append(
                f"{pluralise(len(self.done), 'task')} done, {len(self.running)} running, {len(self.left)} left"
            )
        if self.seconds_left:
            parts.append(f"about {format_duration(self.seconds_left)} to go")
        return f"RunStatus({', '.join(parts)})"


def status(folder: Path | str) -> RunStatus:
    """Return how far the work in an output folder has come, without disturbing a run.

    Args:
        folder: The output of a command that tiles, trains or scores, finished or not.

    Returns:
        Whether a run is active or finished, its tasks by state, and the time that is left.

    Raises:
        InputError: If the folder is no such output, or its manifest or list of tasks is damaged.

    Example:
        >>> wsi_ipf.status("out")
        RunStatus(active, 4 tasks done, 1 running, 7 left, about 12.0 min to go)
    """
    folder = _finished_path(Path(folder))
    work = folder / WORK_DIR
    if (work / TASK_LIST_FILE).is_file():
        task_list = TaskList.read(work)
        run_status = _status_of_tasks(task_list, work)
        has_results = task_list.published and bool(Artifact.open(folder).key)
    elif (folder / MANIFEST).exists():
        run_status = RunStatus(active=False, sample_grid=_newest(list(folder.glob(SAMPLE_GRIDS))))
        # CT results of version 0.1 had no key.
        has_results = bool(Artifact.open(folder).key) or (folder / "report.html").exists()
    else:
        return _status_of_unfinished_output(folder)
    run_status.active = run_status.active or is_locked(folder / LOCK_FILE)
    run_status.finished = has_results and not (run_status.active or run_status.left)
    run_status.log = _newest([folder / LOG_FILE])
    return run_status


def _status_of_unfinished_output(folder: Path) -> RunStatus:
    """Return the status of a command, such as `train`, whose folder appears only when it is finished."""
    started = _find_started_artifacts(folder)
    if not started:
        raise InputError(f"{folder}: is not the output of a command that tiles, trains or scores. Check the path.")
    entries = [TaskListEntry(name=path.name, folder=path.name) for path in started]
    run_status = _status_of_tasks(TaskList(tasks=entries), folder.parent)
    run_status.log = _newest([partial / LOG_FILE for path in started for partial in _find_partial_folders(path)])
    return run_status


def _finished_path(path: Path) -> Path:
    """Return the name that a partial folder will have when it is finished. Any other path is returned as it is."""
    if PARTIAL_INFIX not in path.name:
        return path
    return path.with_name(path.name.partition(PARTIAL_INFIX)[0])


def _find_started_artifacts(output: Path) -> list[Path]:
    """Return the artifacts that a command is making: any pretrained model, and then `output` itself."""
    partials = output.parent.glob(f"{glob.escape(output.name)}.pretrained-*{PARTIAL_INFIX}*")
    pretrained = [_finished_path(path) for path in partials]
    return [*pretrained, output] if pretrained or _find_partial_folders(output) else []


def _find_partial_folders(path: Path) -> list[Path]:
    return list(path.parent.glob(f"{glob.escape(path.name)}{PARTIAL_INFIX}*"))


def _status_of_tasks(task_list: TaskList, work: Path) -> RunStatus:
    """Sort the tasks into done, running and left, by their folders in `work`."""
    run_status = RunStatus(active=False)
    grids = []
    remaining: list[tuple[TaskListEntry, TaskProgress]] = []
    for task in task_list.tasks:
        path = work / task.folder
        partials = _find_partial_folders(path)
        grids += [grid for folder in (path, *partials) for grid in folder.glob(SAMPLE_GRIDS)]
        if artifact_kind(path):
            run_status.done.append(task.name)
            continue
        locked = [partial for partial in partials if is_locked(lock_path(partial))]
        if locked:
            progress = TaskProgress.read(locked[0])
            run_status.running.append(RunningTask(task.name, progress.share))
        else:
            shares = [TaskProgress.read(partial).share for partial in partials]
            progress = TaskProgress(share=max(shares, default=0))
            run_status.left.append(task.name)
        remaining.append((task, progress))
    run_status.active = bool(run_status.running)
    run_status.sample_grid = _newest(grids)
    run_status.seconds_left = _estimate_seconds_left(remaining, task_list.devices)
    return run_status


def _estimate_seconds_left(remaining: list[tuple[TaskListEntry, TaskProgress]], devices: int) -> float | None:
    """Return the time that the remaining tasks will take, or None if that of any one is unknown.

    A running task's measured pace replaces the forecast, also for tasks of the same name in other folds.
    """
    measured_totals = defaultdict(list)
    for task, progress in remaining:
        if progress.seconds_left is not None and progress.share < 1:
            measured_totals[Path(task.name).name].append(progress.seconds_left / (1 - progress.share))
    seconds_left = []
    for task, progress in remaining:
        measured = measured_totals.get(Path(task.name).name)
        total = fmean(measured) if measured else task.seconds
        if total is None:
            return None
        seconds_left.append(total * (1 - progress.share))
    if not seconds_left:
        return 0.0
    return max(sum(seconds_left) / devices, *seconds_left)


def _newest(paths: list[Path]) -> Path | None:
    """Return the most recently changed of the paths that exist."""
    return max(filter(Path.exists, paths), key=lambda path: path.stat().st_mtime_ns, default=None)
