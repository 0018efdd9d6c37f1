"""Running the tasks of a plan, in this process or on a pool of Dask workers."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from wsi_ipf.core.errors import InputError
from wsi_ipf.core.progress import Reporter, log_to_folder, pluralise
from wsi_ipf.workflow import compat
from wsi_ipf.workflow.artifact_cache import ArtifactCache, find_damaged_file, topological_order
from wsi_ipf.workflow.artifacts import Artifact
from wsi_ipf.workflow.folders import is_finished, partial_path
from wsi_ipf.workflow.machines import Machines
from wsi_ipf.workflow.progress_file import TaskList, TaskListEntry
from wsi_ipf.workflow.task_log import forward_log
from wsi_ipf.workflow.tasks import Task, count_similar_tasks, execute_task

if TYPE_CHECKING:
    from wsi_ipf.workflow.dask_pool import DaskPool


class Runner:
    """The scheduler of a plan's tasks, which skips those that are finished.

    Args:
        artifact_cache: Where artifacts are found and written.
        machines: The devices to use. Tasks that run in this process use the first.
        pool: The Dask workers, or None to run every task in this process.
    """

    def __init__(self, artifact_cache: ArtifactCache, machines: Machines, pool: "DaskPool | None" = None) -> None:
        self.artifact_cache = artifact_cache
        self.machines = machines
        self.reporter = artifact_cache.reporter
        self.pool = pool

    def run(
        self, goals: Iterable[Task], seconds: Mapping[str, float] | None = None, later: Sequence[Task] = ()
    ) -> None:
        """Run whatever the goals still need.

        Args:
            goals: The tasks whose artifacts are wanted.
            seconds: The forecast for `status`, by the task's name.
            later: Tasks that a later call will run, so that `status` counts them too.
        """
        goals = list(goals)
        tasks = topological_order([*goals, *later])
        if pending := self.artifact_cache.pending(goals):
            self._write_task_list(tasks, seconds or {})
            if self.pool:
                pending = self.pool.run(pending)
            if pending:
                self._run_serially(pending)
        self._write_task_list(tasks, {})

    def _run_serially(self, pending: Sequence[Task]) -> None:
        """Run tasks in this process, one after another."""
        with self.reporter.track(pluralise(len(pending), "task")) as overall_progress:
            for index, task in enumerate(pending):
                overall_progress(index, len(pending))
                path = self.artifact_cache.path(task)
                inputs = {name: self.artifact_cache.result(source) for name, source in task.inputs.items()}
                device = self.machines.devices[0] if task.step.needs_device else "cpu"
                similar_tasks = count_similar_tasks(task, pending[index:])
                name = f"[{index + 1}/{len(pending)}] {task.name}"
                with self.reporter.track(name) as progress, forward_log(self.reporter.say):
                    execute_task(task, path, inputs, device, progress, similar_tasks)

    def _write_task_list(self, tasks: Sequence[Task], seconds: Mapping[str, float]) -> None:
        """List the tasks and their forecasts in the work folder, for `status`."""
        work = self.artifact_cache.folder
        entries = []
        for task in tasks:
            folder = self.artifact_cache.path(task).relative_to(work).as_posix()
            entries.append(TaskListEntry(name=task.name, folder=folder, seconds=seconds.get(task.name)))
        device_count = len(self.machines.devices) if seconds else 1
        TaskList(tasks=entries, devices=device_count).write(work)


@contextmanager
def open_runner(artifact_cache: ArtifactCache, machines: Machines) -> Iterator[Runner]:
    """Yield a runner, with Dask workers for the length of the block if the machines call for them."""
    if not machines.is_distributed:
        yield Runner(artifact_cache, machines)
        return
    from wsi_ipf.workflow.dask_pool import DaskPool

    with closing(DaskPool(artifact_cache, machines)) as pool:
        yield Runner(artifact_cache, machines, pool)


def has_finished_result(path: Path, task: Task) -> bool:
    """Return whether a folder of the user's choice holds this task's artifact. Anything else in it raises."""
    if not (compat.holds_legacy_result(path, task) or is_finished(path, task.key)):
        return False
    if damaged := find_damaged_file(path, every_byte=True):
        raise InputError(f"{damaged}: is missing or damaged. Restore it, or delete its folder and run again.")
    return True


def run_single_task(task: Task, path: Path, device: str, reporter: Reporter) -> Artifact:
    """Run one task into a folder of the user's choice, unless it is finished, and return its artifact.

    Args:
        task: A task whose inputs are all artifacts.
        path: The artifact's folder, which also gets a run.log.
        device: The torch device to use.
        reporter: Receives messages and progress.
    """
    if has_finished_result(path, task):
        reporter.say(f"{path} is already finished.")
        return Artifact.open(path)
    inputs = {name: source for name, source in task.inputs.items() if isinstance(source, Artifact)}
    partial = partial_path(path, task.key)
    partial.mkdir(parents=True, exist_ok=True)  # for the log's first line
    with log_to_folder(reporter, partial, path) as log, log.track(task.name) as progress, forward_log(log.say):
        return execute_task(task, path, inputs, device, progress)
