"""Running a plan's tasks on Dask workers. Artifacts pass between them through shared storage."""

import math
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from graphlib import TopologicalSorter
from pathlib import Path
from typing import NamedTuple

import torch
from distributed import Client, Future, as_completed

from wsi_ipf.core.progress import format_done, ignore_progress, pluralise
from wsi_ipf.workflow.artifact_cache import ArtifactCache
from wsi_ipf.workflow.artifacts import Artifact
from wsi_ipf.workflow.cluster import WorkerLostError, connect_client, future_result, submit_call, worker_device
from wsi_ipf.workflow.devices import GpuError
from wsi_ipf.workflow.machines import Machines, require_shared_paths
from wsi_ipf.workflow.task_log import forward_log
from wsi_ipf.workflow.tasks import Task, count_similar_tasks, execute_task


class TaskReport(NamedTuple):
    """What a worker tells of a task that it has finished."""

    seconds: float
    messages: list[str]  # what the task logged


class DaskPool:
    """Dask workers that run tasks. A lost worker's task goes to another, which resumes from its checkpoint."""

    def __init__(self, artifact_cache: ArtifactCache, machines: Machines) -> None:
        self.artifact_cache = artifact_cache
        self.machines = machines
        self.reporter = artifact_cache.reporter
        self.connection = ExitStack()
        self.client: Client = self.connection.enter_context(connect_client(machines))

    def close(self) -> None:
        """Disconnect, and stop the workers if they were started here."""
        self.connection.close()

    def run(self, pending: list[Task]) -> list[Task]:
        """Run the tasks on the workers. Return those that are left if there proves to be room for only one process."""
        while self.machines.is_distributed:
            try:
                self._run_on_workers(pending)
                return []
            except (RuntimeError, WorkerLostError, GpuError) as error:
                if self.machines.tasks_per_gpu == 1 or not _is_gpu_contention(error):
                    raise
            self._halve_tasks_per_gpu()
            pending = self.artifact_cache.pending(pending)
        return pending

    def _halve_tasks_per_gpu(self) -> None:
        """Start again with half as many workers on each GPU."""
        self.close()
        self.machines = replace(self.machines, tasks_per_gpu=self.machines.tasks_per_gpu // 2)
        tasks = pluralise(self.machines.tasks_per_gpu, "task")
        self.reporter.say(f"There was no room for so many. Going on with {tasks} at a time on a GPU.")
        if self.machines.is_distributed:
            self.client = self.connection.enter_context(connect_client(self.machines))

    def _run_on_workers(self, pending: Sequence[Task]) -> None:
        """Submit each task as soon as its dependencies are done, and wait for all."""
        unfinished = set(pending)
        graph = {task: [source for source in task.dependencies if source in unfinished] for task in pending}
        sorter = TopologicalSorter(graph)
        sorter.prepare()
        worker_count = len(self.client.nthreads())
        if not worker_count:
            self.reporter.say("Waiting for the cluster's first worker.")
            worker_count = len(pending)  # so many may yet come

        running = {}
        completed = as_completed(loop=self.client.loop)
        with self.reporter.track(pluralise(len(pending), "task")) as progress:
            for done in range(1, len(pending) + 1):
                for task in sorter.get_ready():
                    similar_tasks = math.ceil(count_similar_tasks(task, pending) / worker_count)
                    future = self._submit(task, similar_tasks)
                    running[future] = task
                    completed.add(future)
                future = next(completed)
                report = future_result(future)
                task = running.pop(future)
                future.release()  # or Dask would compute it again if its worker were lost
                sorter.done(task)
                for message in report.messages:
                    self.reporter.say(f"{task.name}: {message}")
                self.reporter.detail(format_done(f"[{done}/{len(pending)}] {task.name}", report.seconds))
                progress(done, len(pending))

    def _submit(self, task: Task, similar_tasks: int) -> "Future[TaskReport]":
        """Submit a copy of the task that has absolute paths, and stubs for its inputs."""
        # Workers read the inputs' manifests themselves; the task's key needs only their keys.
        inputs = {}
        for name, source in task.inputs.items():
            input_path = self.artifact_cache.path(source) if isinstance(source, Task) else source.path
            inputs[name] = Artifact(input_path.resolve(), {"key": source.key})
        files = {name: path.absolute() for name, path in task.files.items()}
        portable_task = replace(task, inputs=inputs, files=files)
        work_folder = self.artifact_cache.folder.resolve()
        path = self.artifact_cache.path(task).resolve()
        return submit_call(self.client, task.name, _execute_on_worker, portable_task, work_folder, path, similar_tasks)


def _is_gpu_contention(error: Exception) -> bool:
    """Return whether an error may come from too many processes on one GPU.

    A card may admit only one process. For lack of memory, torch, cuBLAS and cuDNN each have their own words.
    """
    message = str(error).lower()
    return isinstance(error, WorkerLostError | GpuError) or "out of memory" in message or "alloc" in message


def _execute_on_worker(task: Task, work_folder: Path, path: Path, similar_tasks: int) -> TaskReport:
    """Write a task's artifact to `path`, and return the time that it took and what it logged."""
    require_shared_paths(work_folder, *task.files.values())
    started = time.monotonic()
    inputs = {name: Artifact.open(source.path) for name, source in task.inputs.items() if isinstance(source, Artifact)}
    device = worker_device() if task.step.needs_device else "cpu"
    messages: list[str] = []
    with forward_log(messages.append):
        execute_task(task, path, inputs, device, ignore_progress, similar_tasks)
    torch.cuda.empty_cache()  # for the other workers on this card
    return TaskReport(time.monotonic() - started, messages)
