"""Recognising and migrating the artifacts of version 0.1.

Its keys hashed every setting, defaults included, and only a sample of each file of weights. All that is known about
those keys is in this module.

Other old data needs no migration, and is read where it is used. A field that an earlier version did not write has a
pydantic default on its `Record`, which says what that version did. `Lineage.from_json`, `find_damaged_file`, `status`
and the `Publisher` likewise allow for manifests without fingerprints, checksums, a key or a list of files.
"""

import json
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from wsi_ipf.core.digests import digest, full_file_digest, sampled_file_digest
from wsi_ipf.core.files import write_json
from wsi_ipf.workflow.artifacts import MANIFEST, Artifact, artifact_kind
from wsi_ipf.workflow.tasks import Task

LEGACY_STEP_VERSION = 1

ArtifactLookup = Callable[[Task], Artifact | None]  # returns a task's artifact, if it exists


class KeyMigration:
    """The migration of one work folder's artifacts from the keys of version 0.1 to today's.

    An old key hashes the old keys of its inputs, so tasks must be offered in topological order.

    Args:
        find: Returns the artifact that lies under a task's current key, if there is one.
    """

    def __init__(self, find: ArtifactLookup) -> None:
        self._find_current = find
        self._legacy_artifacts: dict[Task, Artifact] = {}  # damaged ones too, to recognise what was built on them

    def migrate(self, artifacts: Iterable[Artifact], task: Task, check: Callable[[Path], bool]) -> Path | None:
        """Find a task's artifact from version 0.1, and write the task's key into its manifest.

        The manifest keeps the old key too, by which the artifacts that were built on this one are recognised.

        Args:
            artifacts: The artifacts that have the task's name, newest first.
            task: A task that has no artifact under its current key.
            check: Returns whether the folder that was found is intact. A damaged one is not migrated.

        Returns:
            The artifact's folder, for the caller to rename, or None if there is no intact one.
        """
        for artifact in artifacts:
            if is_legacy_result(artifact, task, self._find):
                self._legacy_artifacts[task] = artifact
                if not check(artifact.path):
                    return None
                _write_current_key(artifact, task)
                return artifact.path
            if artifact.key == task.key:  # a run was stopped between rewriting the manifest and renaming the folder
                return artifact.path
        return None

    def _find(self, task: Task) -> Artifact | None:
        return self._legacy_artifacts.get(task) or self._find_current(task)


def holds_legacy_result(path: Path, task: Task) -> bool:
    """Return whether a folder outside any work folder holds what version 0.1 made for this task."""
    if not artifact_kind(path):
        return False
    return is_legacy_result(Artifact.open(path), task, lambda dependency: None)


def is_legacy_result(artifact: Artifact, task: Task, find: ArtifactLookup) -> bool:
    """Return whether version 0.1 made an artifact for what is now this task.

    Args:
        artifact: The artifact in question.
        task: The task as it is planned today.
        find: Looks up the artifacts of the task's dependencies, whose old keys are part of this one's.
    """
    if "task" in artifact.manifest or artifact.kind != task.step.kind or task.step.version != LEGACY_STEP_VERSION:
        return False
    recorded = {name: value for name, value in artifact.settings.items() if name != "seed"}
    if "marks" in recorded:  # caveats that shape nothing may have been added since
        recorded["marks"] = task.settings.key_fields().get("marks", recorded["marks"])
    if artifact.key != _legacy_key(task, recorded, find):
        return False
    migrated = _replace_digests(recorded, _full_digests_by_sampled(task))
    try:
        settings = type(task.settings).model_validate(migrated)
    except ValidationError:
        return False
    return settings.key_fields() == task.settings.key_fields()


def _write_current_key(artifact: Artifact, task: Task) -> None:
    """Rewrite the manifest as this version would have written it, with the old key as `released_key`."""
    provenance = task.provenance(artifact.path, artifact.details).model_copy(update={"released_key": artifact.key})
    write_json(artifact.path / MANIFEST, {**artifact.manifest, "key": task.key, "task": provenance.model_dump()})


def _legacy_key(task: Task, settings: Mapping[str, Any], find: ArtifactLookup) -> str:
    """Return the key that version 0.1 gave a task with these recorded settings."""
    inputs = {name: _legacy_input_key(source, task, settings, find) for name, source in task.inputs.items()}
    return digest(task.step.kind, LEGACY_STEP_VERSION, settings, task.seed, inputs)


def _legacy_input_key(source: Task | Artifact, task: Task, recorded: Mapping[str, Any], find: ArtifactLookup) -> str:
    """Return the key in version 0.1 of an input of `task`, whose own settings were `recorded`."""
    artifact = find(source) if isinstance(source, Task) else source
    if artifact:
        provenance = artifact.provenance
        return provenance.released_key if provenance and provenance.released_key else artifact.key
    assert isinstance(source, Task)
    sampled_by_full = {full: sampled for sampled, full in _full_digests_by_sampled(source).items()}
    settings = source.settings.model_dump(mode="json", exclude_unset=True)
    # `train` deletes its pretrained model, which had the fine-tuned one's fields and caveats.
    if source.step == task.step:
        settings = _keep_recorded_fields(source.settings.model_dump(mode="json"), recorded)
        settings["marks"] = recorded["marks"]
    return _legacy_key(source, _replace_digests(settings, sampled_by_full), find)


def _keep_recorded_fields(settings: Any, recorded: Any) -> Any:
    """Return settings without the fields, at any depth, that the recorded ones do not have."""
    if not (isinstance(settings, dict) and isinstance(recorded, Mapping)):
        return settings
    return {name: _keep_recorded_fields(value, recorded[name]) for name, value in settings.items() if name in recorded}


def _full_digests_by_sampled(task: Task) -> dict[str, str]:
    """Map the sampled digest of each of a task's files of weights to its full digest."""
    return {
        sampled_file_digest(path): full_file_digest(path)
        for path in task.files.values()
        if path.suffix == ".safetensors"
    }


def _replace_digests(settings: Mapping[str, Any], digests: Mapping[str, str]) -> dict[str, Any]:
    """Return settings in which each digest, at any depth, is replaced by the one that it maps to."""
    text = json.dumps(settings)
    for old, new in digests.items():
        text = text.replace(old, new)
    return json.loads(text)
