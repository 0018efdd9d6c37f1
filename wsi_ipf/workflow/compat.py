"""Recognising the artifacts of version 0.1, whose keys hashed every setting and a sample of each file of weights."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from pydantic import ValidationError

from wsi_ipf.core.digests import digest, full_file_digest, sampled_file_digest
from wsi_ipf.workflow.artifacts import Artifact
from wsi_ipf.workflow.tasks import Task

RELEASED_STEP_VERSION = 1
ArtifactLookup = Callable[[Task], Artifact | None]  # a task's artifact, if it is there


def is_legacy_result(artifact: Artifact, task: Task, find: ArtifactLookup) -> bool:
    """Whether version 0.1 made this artifact for what is now this task."""
    if "task" in artifact.manifest or (artifact.kind, RELEASED_STEP_VERSION) != (task.step.kind, task.step.version):
        return False
    recorded = {name: value for name, value in artifact.settings.items() if name != "seed"}
    if "marks" in recorded:  # those that shape nothing may have been added since
        recorded["marks"] = task.settings.key_fields().get("marks", recorded["marks"])
    if artifact.key != _released_key(task, recorded, find):
        return False
    try:
        settings = type(task.settings).model_validate(_replaced(recorded, _weights_digests(task)))
    except ValidationError:
        return False
    return settings.key_fields() == task.settings.key_fields()


def migrate_key(artifact: Artifact, task: Task) -> Artifact:
    """It keeps its old key too, by which the artifacts that were built on it are recognised."""
    provenance = task.provenance(artifact.path, artifact.details).model_copy(update={"released_key": artifact.key})
    return Artifact(artifact.path, {**artifact.manifest, "key": task.key, "task": provenance.model_dump()})


def _released_key(task: Task, settings: Mapping[str, Any], find: ArtifactLookup) -> str:
    inputs = {name: _released_key_of(source, task, settings, find) for name, source in task.inputs.items()}
    return digest(task.step.kind, RELEASED_STEP_VERSION, settings, task.seed, inputs)


def _released_key_of(source: Task | Artifact, task: Task, recorded: Mapping[str, Any], find: ArtifactLookup) -> str:
    """Return the key in version 0.1 of an input of `task`, whose own settings were `recorded`."""
    if artifact := find(source) if isinstance(source, Task) else source:
        return (artifact.provenance and artifact.provenance.released_key) or artifact.key
    assert isinstance(source, Task)
    sampled = {whole: sample for sample, whole in _weights_digests(source).items()}
    settings = source.settings.model_dump(mode="json", exclude_unset=True)
    # `train` deletes its pretrained model, which had the fine-tuned one's fields and marks.
    if source.step == task.step:
        settings = _with_fields_of(source.settings.model_dump(mode="json"), recorded) | {"marks": recorded["marks"]}
    return _released_key(source, _replaced(settings, sampled), find)


def _with_fields_of(settings: Any, recorded: Any) -> Any:
    """Return settings without the fields, at any depth, that the recorded ones do not have."""
    if not (isinstance(settings, dict) and isinstance(recorded, Mapping)):
        return settings
    return {name: _with_fields_of(value, recorded[name]) for name, value in settings.items() if name in recorded}


def _weights_digests(task: Task) -> dict[str, str]:
    """From the sampled digest to the whole one."""
    return {
        sampled_file_digest(path): full_file_digest(path)
        for path in task.files.values()
        if path.suffix == ".safetensors"
    }


def _replaced(settings: Mapping[str, Any], digests: Mapping[str, str]) -> dict[str, Any]:
    text = json.dumps(settings)
    for old, new in digests.items():
        text = text.replace(old, new)
    return json.loads(text)
