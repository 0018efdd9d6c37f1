"""Tasks as data, and the running of one of them."""

import gc
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from wsi_ipf.core.digests import digest, full_file_digest
from wsi_ipf.core.files import write_json
from wsi_ipf.core.progress import LOG_FILE, ProgressCallback
from wsi_ipf.core.settings import Settings
from wsi_ipf.workflow.artifacts import MANIFEST, Artifact, FileChecksum, Provenance, build_manifest
from wsi_ipf.workflow.folders import build_folder, is_finished
from wsi_ipf.workflow.lineage import Lineage
from wsi_ipf.workflow.progress_file import record_progress

CHECKPOINT = "checkpoint.safetensors"
GC_AFTER_SECONDS = 5  # a task that took longer may have left gigabytes in reference cycles


@dataclass(frozen=True)
class TaskContext:
    """All that a step's function is handed besides its settings.

    Attributes:
        folder: Where to write the artifact's files. It may hold the checkpoint of a stopped run.
        inputs: The finished artifacts that the task reads, by name.
        seed: The seed of all the task's random numbers.
        device: The torch device to use.
        progress: The progress callback, to call with the amount done and the total.
        files: The task's `files`, such as pretrained weights.
        similar_tasks: How many like tasks this process expects to run, this one included. They share compiled code.
    """

    folder: Path
    inputs: Mapping[str, Artifact]
    seed: int
    device: str
    progress: ProgressCallback
    files: Mapping[str, Path]
    similar_tasks: int = 1


class TaskResult(NamedTuple):
    """A task's result, apart from the files it wrote."""

    lineage: Lineage
    details: Mapping[str, Any]


class Cost(NamedTuple):
    """What a task is expected to take."""

    seconds: float = 0  # on one device
    disk_bytes: int = 0


def negligible_cost(task: "Task", settings: Any, cost_model: Any) -> Cost:
    """Return the cost of a step that takes neither time nor space to speak of."""
    return Cost()


@dataclass(frozen=True)
class Step:
    """A module-level function that writes one kind of artifact.

    Attributes:
        kind: The kind of the artifact, as its manifest records it.
        function: Called with a task's context and settings, to write the artifact's files.
        version: Part of every task's key. Raise it when the function's results change.
        needs_device: Whether the function can use a GPU.
        cost: Called with a task, its settings and the study's `CostModel`, for the forecast.
    """

    kind: str
    function: Callable[[TaskContext, Any], TaskResult]
    version: int
    needs_device: bool = True
    cost: Callable[["Task", Any, Any], Cost] = negligible_cost


@dataclass(frozen=True, eq=False)
class Task:
    """One piece of work as data, which any runner can execute.

    Attributes:
        name: Unique within a plan, such as `fold-1/generator`. It names the artifact's folder.
        step: What to do.
        settings: Passed to the step's function.
        inputs: The tasks or finished artifacts that it reads, by name.
        run_seed: The seed of the whole run.
        files: Where to find files that the settings identify, such as pretrained weights. Not part of the key.
        seed_name: Replaces the name in the seed, for tasks that are meant to share their random numbers.
    """

    name: str
    step: Step
    settings: Settings
    inputs: Mapping[str, "Task | Artifact"]
    run_seed: int
    files: Mapping[str, Path] = field(default_factory=dict)
    seed_name: str = ""

    @property
    def seed(self) -> int:
        """The task's own seed, derived from the run's seed and the task's name."""
        return task_seed(self.run_seed, self.seed_name or self.name)

    @cached_property
    def key(self) -> str:
        """The digest of all that determines the artifact: the step, the settings, the seed and the inputs' keys."""
        inputs = sorted(source.key for source in self.inputs.values())
        return digest(self.step.kind, self.step.version, self.settings.key_fields(), self.seed, inputs)

    @property
    def dependencies(self) -> list["Task"]:
        """The inputs that are tasks, and so must run first."""
        return [source for source in self.inputs.values() if isinstance(source, Task)]

    @property
    def weights_bytes(self) -> int:
        """The size of the pretrained weights that the task starts from, or 0 if there are none."""
        return self.files["weights"].stat().st_size if "weights" in self.files else 0

    def provenance(self, folder: Path, details: Mapping[str, Any]) -> Provenance:
        """Return the provenance of the task's artifact, whose files must already be in `folder`."""
        paths = sorted(path for path in folder.iterdir() if path.is_file() and not path.name.startswith("."))
        checksums = {
            path.name: FileChecksum(size=path.stat().st_size, digest=full_file_digest(path))
            for path in paths
            if path.name not in (MANIFEST, LOG_FILE) and not path.name.endswith(CHECKPOINT)
        }
        return Provenance(
            version=self.step.version,
            inputs={name: source.key for name, source in self.inputs.items()},
            details=digest(details),
            files=checksums,
        )


def task_seed(run_seed: int, name: str) -> int:
    """Return the seed of the task of this name."""
    return int(digest(run_seed, name)[:12], 16)


def count_similar_tasks(task: Task, pending: Iterable[Task]) -> int:
    """Count the pending tasks that do the same step on the same pretrained networks, as a study's folds do."""
    return sum(other.step == task.step and other.files == task.files for other in pending)


def execute_task(
    task: Task,
    path: Path,
    inputs: Mapping[str, Artifact],
    device: str,
    progress: ProgressCallback,
    similar_tasks: int = 1,
) -> Artifact:
    """Write a task's artifact unless it is finished, resuming from a checkpoint if a stopped run left one.

    Args:
        task: The task to run.
        path: The folder of the finished artifact.
        inputs: The artifact of each of the task's inputs.
        device: The torch device to use.
        progress: Called with the amount done and the total.
        similar_tasks: As in `TaskContext`.
    """
    started = time.monotonic()
    if not is_finished(path, task.key):
        with build_folder(path, task.key, resume=True) as folder:
            with record_progress(folder, progress) as recorded_progress:
                context = TaskContext(folder, inputs, task.seed, device, recorded_progress, task.files, similar_tasks)
                result = task.step.function(context, task.settings)
            settings = task.settings.model_dump(mode="json") | {"seed": task.run_seed}
            manifest = build_manifest(task.step.kind, task.key, settings, result.lineage, result.details)
            manifest["task"] = task.provenance(folder, result.details).model_dump()
            write_json(folder / MANIFEST, manifest)
            for checkpoint in folder.glob(f"*{CHECKPOINT}"):
                checkpoint.unlink()
    if time.monotonic() - started > GC_AFTER_SECONDS:
        gc.collect()
    return Artifact.open(path)
