"""Running a plan's tasks on Dask workers. Artifacts pass between them through shared storage."""

import math
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from graphlib import TopologicalSorter
from pathlib import Path

import torch
from distributed import Client, Future, as_completed

from wsi_ipf.core.progress import format_duration, pluralise
from wsi_ipf.workflow.artifact_cache import ArtifactCache
from wsi_ipf.workflow.artifacts import Artifact
from wsi_ipf.workflow.cluster import WorkerLostError, connect_client, future_result, submit_call, worker_device
from wsi_ipf.workflow.devices import GpuError
from wsi_ipf.workflow.machines import Machines, require_shared_paths
from wsi_ipf.workflow.tasks import Task, count_similar_tasks, execute_task


class DaskPool:
    """Dask gives a lost worker's task to another, which goes on from its checkpoint."""

    def __init__(self, artifact_cache: ArtifactCache, machines: Machines) -> None:
        self.artifact_cache = artifact_cache
        self.machines = machines
        self.reporter = artifact_cache.reporter
        self.connection = ExitStack()
        self.client: Client = self.connection.enter_context(connect_client(machines))

    def close(self) -> None:
        self.connection.close()

    def run(self, pending: list[Task]) -> list[Task]:
        """Run the tasks on the workers. Return those that are left if there proves to be room for only one process."""
        while self.machines.is_distributed:
            try:
                self._spread(pending)
                return []
            except (RuntimeError, WorkerLostError, GpuError) as error:
                if self.machines.tasks_per_gpu == 1 or not _is_from_crowding(error):
                    raise
            self._share_less()
            pending = self.artifact_cache.pending(pending)
        return pending

    def _share_less(self) -> None:
        self.close()
        self.machines = replace(self.machines, tasks_per_gpu=self.machines.tasks_per_gpu // 2)
        tasks = pluralise(self.machines.tasks_per_gpu, "task")
        self.reporter.say(f"There was no room for so many. Going on with {tasks} at a time on a GPU.")
        if self.machines.is_distributed:
            self.client = self.connection.enter_context(connect_client(self.machines))

    def _spread(self, pending: Sequence[Task]) -> None:
        waiting = set(pending)
        order = TopologicalSorter({task: [need for need in task.dependencies if need in waiting] for task in pending})
        order.prepare()
        workers = len(self.client.nthreads())
        if not workers:
            self.reporter.say("Waiting for the cluster's first worker.")
            workers = len(pending)  # so many may yet come
        running, finishing = {}, as_completed(loop=self.client.loop)
        with self.reporter.track(pluralise(len(pending), "task")) as update:
            for number in range(1, len(pending) + 1):
                for task in order.get_ready():
                    similar_tasks = math.ceil(count_similar_tasks(task, pending) / workers)
                    running[future := self._submit(task, similar_tasks)] = task
                    finishing.add(future)
                seconds, task = future_result(future := next(finishing)), running.pop(future)
                future.release()  # or Dask would compute it again if its worker were lost
                order.done(task)
                self.reporter.say(f"[{number}/{len(pending)}] {task.name}: done in {format_duration(seconds)}")
                update(number, len(pending))

    def _submit(self, task: Task, similar_tasks: int) -> "Future[float]":
        # Workers read the inputs' manifests themselves; the task's key needs only their keys.
        inputs = {
            name: Artifact(
                (self.artifact_cache.path(source) if isinstance(source, Task) else source.path).resolve(),
                {"key": source.key},
            )
            for name, source in task.inputs.items()
        }
        light = replace(task, inputs=inputs, files={name: path.absolute() for name, path in task.files.items()})
        folder, path = self.artifact_cache.folder.resolve(), self.artifact_cache.path(task).resolve()
        return submit_call(self.client, task.name, _execute, light, folder, path, similar_tasks)


def _is_from_crowding(error: Exception) -> bool:
    """A card may admit only one process. For lack of memory, torch, cuBLAS and cuDNN each have their own words."""
    said = str(error).lower()
    return isinstance(error, WorkerLostError | GpuError) or "out of memory" in said or "alloc" in said


def _execute(task: Task, folder: Path, path: Path, similar_tasks: int) -> float:
    require_shared_paths(folder, *task.files.values())
    started = time.monotonic()
    inputs = {name: Artifact.open(source.path) for name, source in task.inputs.items() if isinstance(source, Artifact)}
    device = worker_device() if task.step.needs_device else "cpu"
    execute_task(task, path, inputs, device, lambda done, total: None, similar_tasks)
    torch.cuda.empty_cache()  # for the other workers on this card
    return time.monotonic() - started
