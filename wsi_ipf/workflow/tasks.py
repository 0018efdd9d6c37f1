"""Tasks as data, and the running of one of them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from wsi_ipf.digests import digest
from wsi_ipf.progress import Update
from wsi_ipf.settings import Settings
from wsi_ipf.workflow.artifacts import Artifact, building, is_finished, write_manifest
from wsi_ipf.workflow.lineage import Lineage

CHECKPOINT = "checkpoint.safetensors"


@dataclass(frozen=True)
class Context:
    """All that a task is handed besides its settings."""

    folder: Path
    inputs: Mapping[str, Artifact]
    seed: int
    device: str
    update: Update
    files: Mapping[str, Path]


class Outcome(NamedTuple):
    """A task's result, apart from the files it wrote."""

    lineage: Lineage
    details: Mapping[str, Any]


@dataclass(frozen=True)
class Step:
    """A module-level function that writes one kind of artifact. Raise `version` when its results change."""

    kind: str
    function: Callable[[Context, Any], Outcome]
    version: int
    needs_device: bool = True


@dataclass(frozen=True, eq=False)
class Task:
    name: str
    step: Step
    settings: Settings
    inputs: Mapping[str, "Task | Artifact"]
    run_seed: int
    # Where to find files that the settings identify, such as pretrained weights. Not part of the key.
    files: Mapping[str, Path] = field(default_factory=dict)
    seed_name: str = ""  # replaces the name, for tasks that are meant to share their random numbers

    @property
    def seed(self) -> int:
        return int(digest(self.run_seed, self.seed_name or self.name)[:12], 16)

    @cached_property
    def key(self) -> str:
        inputs = {name: source.key for name, source in self.inputs.items()}
        return digest(self.step.kind, self.step.version, self.settings.model_dump(mode="json"), self.seed, inputs)


def execute(task: Task, path: Path, inputs: Mapping[str, Artifact], device: str, update: Update) -> Artifact:
    """Write the task's artifact, going on from a checkpoint if a stopped run left one."""
    if not is_finished(path, task.key):
        with building(path, task.key, resume=True) as folder:
            outcome = task.step.function(Context(folder, inputs, task.seed, device, update, task.files), task.settings)
            settings = task.settings.model_dump(mode="json") | {"seed": task.run_seed}
            write_manifest(folder, task.step.kind, task.key, settings, outcome.lineage, outcome.details)
            for checkpoint in folder.glob(f"*{CHECKPOINT}"):
                checkpoint.unlink()
    return Artifact.open(path)
