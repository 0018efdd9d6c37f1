"""How far the work in a folder has come. It reads files only, so it is quick and disturbs no run."""

import glob
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from wsi_ipf.core.errors import InputError
from wsi_ipf.core.progress import LOG_FILE
from wsi_ipf.workflow.artifacts import MANIFEST, Artifact, artifact_kind
from wsi_ipf.workflow.folders import LOCK_FILE, PARTIAL_INFIX, is_locked, lock_path
from wsi_ipf.workflow.progress_file import TASK_LIST_FILE, WORK_DIR, TaskList, TaskListEntry, TaskProgress


class RunningTask(NamedTuple):
    name: str
    share: float


@dataclass
class RunStatus:
    active: bool  # a command is at work on the folder now
    finished: bool = False  # it holds results, and nothing is left to do
    done: list[str] = field(default_factory=list)  # tasks, by name
    running: list[RunningTask] = field(default_factory=list)
    left: list[str] = field(default_factory=list)
    seconds_left: float | None = None  # None while there is nothing to judge by
    sample_grid: Path | None = None  # the newest
    log: Path | None = None


def status(folder: Path | str) -> RunStatus:
    """Of the output of a command that tiles, trains or scores, finished or not."""
    folder = Path(folder)
    if PARTIAL_INFIX in folder.name:
        folder = folder.with_name(folder.name.partition(PARTIAL_INFIX)[0])
    if (folder / WORK_DIR / TASK_LIST_FILE).is_file():
        task_list = TaskList.read(folder / WORK_DIR)
        found, has_results = (
            _status_of_tasks(task_list, folder / WORK_DIR),
            task_list.published and bool(Artifact.open(folder).key),
        )
    elif not (folder / MANIFEST).exists() and (begun := _begun(folder)):
        found = _status_of_tasks(
            TaskList(tasks=[TaskListEntry(name=path.name, folder=path.name) for path in begun]), folder.parent
        )
        found.log = _newest([partial / LOG_FILE for path in begun for partial in _partials(path)])
        return found
    elif (folder / MANIFEST).exists():
        found = RunStatus(active=False, sample_grid=_newest(list(folder.glob("samples/[!.]*.png"))))
        has_results = (
            bool(Artifact.open(folder).key) or (folder / "report.html").exists()
        )  # CT in version 0.1 had no key
    else:
        raise InputError(f"{folder}: is not the output of a command that tiles, trains or scores. Check the path.")
    found.active = found.active or is_locked(folder / LOCK_FILE)
    found.finished = has_results and not (found.active or found.left)
    found.log = _newest([folder / LOG_FILE])
    return found


def _begun(output: Path) -> list[Path]:
    """The artifacts of a command that makes its folder last: that folder, and a pretrained model before it."""
    partials = output.parent.glob(f"{glob.escape(output.name)}.pretrained-*{PARTIAL_INFIX}*")
    pretrained = [path.with_name(path.name.partition(PARTIAL_INFIX)[0]) for path in partials]
    return [*pretrained, output] if pretrained or _partials(output) else []


def _partials(path: Path) -> list[Path]:
    return list(path.parent.glob(f"{glob.escape(path.name)}{PARTIAL_INFIX}*"))


def _status_of_tasks(task_list: TaskList, work: Path) -> RunStatus:
    found, grids = RunStatus(active=False), []
    remaining: list[tuple[TaskListEntry, TaskProgress]] = []
    for task in task_list.tasks:
        path, partials = work / task.folder, _partials(work / task.folder)
        grids += [grid for place in (path, *partials) for grid in place.glob("samples/[!.]*.png")]
        if artifact_kind(path):
            found.done.append(task.name)
        elif live := [partial for partial in partials if is_locked(lock_path(partial))]:
            remaining.append((task, progress := TaskProgress.read(live[0])))
            found.running.append(RunningTask(task.name, progress.share))
        else:
            remaining.append((task, TaskProgress(share=max((TaskProgress.read(p).share for p in partials), default=0))))
            found.left.append(task.name)
    found.active, found.sample_grid = bool(found.running), _newest(grids)
    found.seconds_left = _seconds_left(remaining, task_list.devices)
    return found


def _seconds_left(remaining: list[tuple[TaskListEntry, TaskProgress]], devices: int) -> float | None:
    """A running task's own pace counts for more than the forecast, also for its like in other folds."""
    paces = defaultdict(list)
    for task, progress in remaining:
        if progress.seconds_left is not None and progress.share < 1:
            paces[Path(task.name).name].append(progress.seconds_left / (1 - progress.share))
    each = []
    for task, progress in remaining:
        like = paces.get(Path(task.name).name)
        if (whole := fmean(like) if like else task.seconds) is None:
            return None
        each.append(whole * (1 - progress.share))
    return max(sum(each) / devices, *each) if each else 0.0


def _newest(paths: list[Path]) -> Path | None:
    return max(filter(Path.exists, paths), key=lambda path: path.stat().st_mtime_ns, default=None)
