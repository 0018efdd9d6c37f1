"""A work folder: each artifact under its task's name and key, so that changing a setting destroys nothing."""

import glob
from collections.abc import Iterable
from graphlib import TopologicalSorter
from pathlib import Path

from wsi_ipf.core.digests import whole_digest
from wsi_ipf.core.errors import InputError
from wsi_ipf.core.progress import Reporter
from wsi_ipf.workflow import released
from wsi_ipf.workflow.artifacts import MANIFEST, Artifact, kind_of
from wsi_ipf.workflow.folders import KEY_IN_NAME, set_aside
from wsi_ipf.workflow.tasks import Task


def in_order(goals: Iterable[Task]) -> list[Task]:
    """The goals in turn, each after what it needs, and every task once."""
    ordered: dict[Task, None] = {}
    for goal in goals:
        needs, unexplored = {}, [goal]
        while unexplored:
            task = unexplored.pop(0)
            needs[task] = [need for need in task.needs if need not in ordered]
            unexplored += needs[task]
        ordered |= dict.fromkeys(TopologicalSorter(needs).static_order())
    return list(ordered)


class Shelf:
    def __init__(self, folder: Path, reporter: Reporter) -> None:
        if folder.is_symlink() and not folder.exists():
            raise InputError(f"{folder}: links to {folder.readlink()}, which is not there. Mount it, or make it.")
        self.folder, self.reporter = folder, reporter

    def path(self, task: Task) -> Path:
        return self.folder / f"{task.name}-{task.key[:KEY_IN_NAME]}"

    def result(self, source: Task | Artifact) -> Artifact:
        return Artifact.open(self.path(source)) if isinstance(source, Task) else source

    def pending(self, goals: Iterable[Task]) -> list[Task]:
        """The tasks still to do. Damaged artifacts are set aside, and those of version 0.1 get today's keys."""
        pending = []
        for task in in_order(goals):
            if self.path(task).exists():
                self.check(task)
            else:
                self._take_over(task)
            if not self.path(task).exists():
                pending.append(task)
        return pending

    def check(self, task: Task, every_byte: bool = False) -> None:
        """Set the task's artifact aside if it is damaged, so that it is made again."""
        path = self.path(task)
        if path.exists() and (damaged := _damaged_file(path, task.key, every_byte)):
            kept = set_aside(path, "damaged")
            self.reporter.say(f"{damaged} is missing or damaged, so that task alone runs again. It is now in {kept}")

    def namesakes(self, task: Task) -> list[Artifact]:
        """What a task of this name made from other settings or inputs, newest first."""
        paths = self.folder.glob(f"{glob.escape(task.name)}-{'[0-9a-f]' * KEY_IN_NAME}")
        whole = [path for path in paths if kind_of(path)]
        return [Artifact.open(path) for path in sorted(whole, key=lambda path: -path.stat().st_mtime_ns)]

    def _take_over(self, task: Task) -> None:
        for artifact in self.namesakes(task):
            if released.is_result_of(artifact, task, self._find):
                released.rekey(artifact, task)
            elif artifact.key != task.key:  # if it is, a run was stopped between these two steps
                continue
            artifact.path.rename(self.path(task))
            return

    def _find(self, task: Task) -> Artifact | None:
        return self.result(task) if self.path(task).exists() else None


def _damaged_file(path: Path, key: str, every_byte: bool) -> Path | None:
    if not kind_of(path) or (artifact := Artifact.open(path)).key != key or not artifact.provenance:
        return path / MANIFEST
    for name, recorded in artifact.provenance.files.items():
        file = path / name
        if not file.is_file() or file.stat().st_size != recorded.size:
            return file
        if every_byte and whole_digest(file) != recorded.digest:
            return file
    return None
