"""Running the tasks of a plan, in this process or on a pool of Dask workers."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from wsi_ipf.core.errors import InputError
from wsi_ipf.core.progress import Reporter, log_to_folder
from wsi_ipf.workflow import compat
from wsi_ipf.workflow.artifact_cache import ArtifactCache, find_damaged_file, topological_order
from wsi_ipf.workflow.artifacts import Artifact, artifact_kind
from wsi_ipf.workflow.folders import is_finished, partial_path
from wsi_ipf.workflow.machines import Machines
from wsi_ipf.workflow.progress_file import TaskList, TaskListEntry
from wsi_ipf.workflow.tasks import Task, count_similar_tasks, execute_task

if TYPE_CHECKING:
    from wsi_ipf.workflow.dask_pool import DaskPool


class Runner:
    def __init__(self, artifact_cache: ArtifactCache, machines: Machines, pool: "DaskPool | None" = None) -> None:
        self.artifact_cache = artifact_cache
        self.machines = machines
        self.reporter = artifact_cache.reporter
        self.pool = pool

    def run(
        self, goals: Iterable[Task], seconds: Mapping[str, float] | None = None, later: Sequence[Task] = ()
    ) -> None:
        """`seconds` is the forecast, by the task's name. `status` also counts the tasks that are to come `later`."""
        goals = list(goals)
        tasks = topological_order([*goals, *later])
        if pending := self.artifact_cache.pending(goals):
            self._post(tasks, seconds or {})
            if self.pool:
                pending = self.pool.run(pending)
            self._run(pending)
        self._post(tasks, {})

    def _run(self, pending: Sequence[Task]) -> None:
        for number, task in enumerate(pending, 1):
            inputs = {name: self.artifact_cache.result(source) for name, source in task.inputs.items()}
            device = self.machines.devices[0] if task.step.needs_device else "cpu"
            with self.reporter.track(f"[{number}/{len(pending)}] {task.name}") as update:
                execute_task(
                    task,
                    self.artifact_cache.path(task),
                    inputs,
                    device,
                    update,
                    count_similar_tasks(task, pending[number - 1 :]),
                )

    def _post(self, tasks: Sequence[Task], seconds: Mapping[str, float]) -> None:
        folders = [self.artifact_cache.path(task).relative_to(self.artifact_cache.folder).as_posix() for task in tasks]
        listed = [
            TaskListEntry(name=task.name, folder=folder, seconds=seconds.get(task.name))
            for task, folder in zip(tasks, folders, strict=True)
        ]
        TaskList(tasks=listed, devices=len(self.machines.devices) if seconds else 1).write(self.artifact_cache.folder)


@contextmanager
def open_runner(artifact_cache: ArtifactCache, machines: Machines) -> Iterator[Runner]:
    if not machines.is_distributed:
        yield Runner(artifact_cache, machines)
        return
    from wsi_ipf.workflow.dask_pool import DaskPool

    with closing(DaskPool(artifact_cache, machines)) as pool:
        yield Runner(artifact_cache, machines, pool)


def has_finished_result(path: Path, task: Task) -> bool:
    """Whether a folder of the user's choice holds this task's artifact. Anything else in it is an error."""
    is_released = artifact_kind(path) and compat.is_legacy_result(Artifact.open(path), task, lambda need: None)
    if not (is_released or is_finished(path, task.key)):
        return False
    if damaged := find_damaged_file(path, every_byte=True):
        raise InputError(f"{damaged}: is missing or damaged. Restore it, or delete its folder and run again.")
    return True


def run_single_task(task: Task, path: Path, device: str, reporter: Reporter) -> Artifact:
    """Run a task whose inputs all exist, into a folder of the user's choice."""
    if has_finished_result(path, task):
        reporter.say(f"{path} is already finished.")
        return Artifact.open(path)
    inputs = {name: source for name, source in task.inputs.items() if isinstance(source, Artifact)}
    partial = partial_path(path, task.key)
    partial.mkdir(parents=True, exist_ok=True)  # for the log's first line
    with log_to_folder(reporter, partial, path) as log, log.track(task.name) as update:
        return execute_task(task, path, inputs, device, update)
