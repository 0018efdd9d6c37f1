"""The artifact cache: each task's result under its name and key, damage checks, and why a task runs again."""

import glob
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from wsi_ipf.core.digests import DIGEST_LENGTH, digest, full_file_digest
from wsi_ipf.core.errors import InputError
from wsi_ipf.core.files import fit_file_name, read_json, write_json
from wsi_ipf.core.progress import Reporter, pluralise
from wsi_ipf.workflow import compat
from wsi_ipf.workflow.artifacts import MANIFEST, Artifact, artifact_kind, has_damaged_manifest
from wsi_ipf.workflow.folders import LOCK_FILE, PARTIAL_INFIX, SHORT_KEY_LENGTH, move_aside
from wsi_ipf.workflow.tasks import Task

ALWAYS_DIGESTED_BYTES = 2**20  # a larger file is judged by its size, unless every byte is asked for

OTHER_INPUT = "their input changed"
OTHER_STORE = "the store's patches, cases or labels changed"


def topological_order(goals: Iterable[Task]) -> list[Task]:
    """The goals in turn, each after what it needs, and every task once."""
    ordered: dict[Task, None] = {}
    for goal in goals:
        needs, unexplored = {}, [goal]
        while unexplored:
            task = unexplored.pop(0)
            needs[task] = [need for need in task.dependencies if need not in ordered]
            unexplored += needs[task]
        ordered |= dict.fromkeys(TopologicalSorter(needs).static_order())
    return list(ordered)


def _stem(task: Task) -> str:
    """It may hold the name of a scan or of a file of weights, and its lock's name is longer still."""
    folders, slash, name = task.name.rpartition("/")
    return (
        folders + slash + fit_file_name(name, spare_bytes=len(f".-{PARTIAL_INFIX}{LOCK_FILE}") + 2 * SHORT_KEY_LENGTH)
    )


class ArtifactCache:
    def __init__(self, folder: Path, reporter: Reporter) -> None:
        if folder.is_symlink() and not folder.exists():
            raise InputError(f"{folder}: links to {folder.readlink()}, which is not there. Mount it, or make it.")
        self.folder, self.reporter = folder, reporter
        self._checked: set[Task] = set()
        self._released: dict[Task, Artifact] = {}  # the damaged ones too, to recognise what was built on them

    def path(self, task: Task) -> Path:
        return self.folder / f"{_stem(task)}-{task.key[:SHORT_KEY_LENGTH]}"

    def result(self, source: Task | Artifact) -> Artifact:
        return Artifact.open(self.path(source)) if isinstance(source, Task) else source

    def pending(self, goals: Iterable[Task]) -> list[Task]:
        """The tasks still to do. Damaged artifacts are set aside, and those of version 0.1 get today's keys."""
        pending = []
        for task in topological_order(goals):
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
        if path.exists() and (every_byte or task not in self._checked):
            self._checked.add(task)
            if damaged := find_damaged_file(path, every_byte):
                self._set_aside(path, damaged)
            elif Artifact.open(path).key != task.key:
                self._set_aside(path, path / MANIFEST)

    def previous_artifacts(self, task: Task) -> list[Artifact]:
        """What a task of this name made from other settings or inputs, newest first."""
        whole = [path for path in self._folders_named_as(task) if artifact_kind(path)]
        return [Artifact.open(path) for path in sorted(whole, key=lambda path: -path.stat().st_mtime_ns)]

    def _folders_named_as(self, task: Task) -> list[Path]:
        return list(self.folder.glob(f"{glob.escape(_stem(task))}-{'[0-9a-f]' * SHORT_KEY_LENGTH}"))

    def _take_over(self, task: Task) -> None:
        for path in filter(has_damaged_manifest, self._folders_named_as(task)):
            self._set_aside(path, path / MANIFEST)
        for artifact in self.previous_artifacts(task):
            if compat.is_legacy_result(artifact, task, self._find):
                self._released[task] = artifact
                if damaged := find_damaged_file(artifact.path):
                    self._set_aside(artifact.path, damaged)
                    return
                write_json(artifact.path / MANIFEST, compat.migrate_key(artifact, task).manifest)
            elif artifact.key != task.key:  # if it is, a run was stopped between these two steps
                continue
            artifact.path.rename(self.path(task))
            return

    def _find(self, task: Task) -> Artifact | None:
        return self._released.get(task) or (self.result(task) if self.path(task).exists() else None)

    def _set_aside(self, folder: Path, damaged: Path) -> None:
        kept = move_aside(folder, "damaged")
        self.reporter.say(f"{damaged} is missing or damaged, so its task runs again. Its folder is now {kept}")


def find_damaged_file(folder: Path, every_byte: bool = False) -> Path | None:
    try:
        artifact = Artifact.open(folder)
        provenance = artifact.provenance
    except InputError:
        return folder / MANIFEST
    if provenance and provenance.details != digest(artifact.details):
        return folder / MANIFEST
    if not provenance:  # version 0.1 recorded no digests
        return next((file for file in sorted(folder.iterdir()) if not _opens(file)), None)
    for name, recorded in provenance.files.items():
        file = folder / name
        if not file.is_file() or file.stat().st_size != recorded.size:
            return file
        if (every_byte or recorded.size <= ALWAYS_DIGESTED_BYTES) and full_file_digest(file) != recorded.digest:
            return file
    return None


def _opens(file: Path) -> bool:
    try:
        if file.suffix == ".json":
            read_json(file)
        elif file.suffix == ".safetensors":
            safe_open(file, "numpy")
    except (InputError, SafetensorError, OSError):
        return False
    return True


def rerun_reasons(
    pending: Sequence[Task], artifact_cache: ArtifactCache, known: Mapping[Task, str] | None = None
) -> dict[Task, list[str]]:
    """For tasks in order. One that was never done has none; one that waits for another has that one's."""
    reasons: dict[Task, list[str]] = {}
    for task in pending:
        inherited = [reason for need in task.dependencies for reason in reasons.get(need, [])]
        if known and task in known:
            reasons[task] = [known[task]]
        elif changes := [_changes(task, earlier) for earlier in artifact_cache.previous_artifacts(task)]:
            reasons[task] = list(dict.fromkeys([*min(changes, key=len), *inherited])) or [OTHER_INPUT]
        else:
            reasons[task] = []
    return reasons


def report_rerun_reasons(reasons: Iterable[Sequence[str]], reporter: Reporter) -> None:
    for reason, count in Counter("; ".join(found) for found in reasons if found).items():
        reporter.say(f"  {pluralise(count, 'task')} done before must run again: {reason}.")


def _changes(task: Task, earlier: Artifact) -> list[str]:
    if find_damaged_file(earlier.path):
        return ["their earlier result is damaged"]
    changes, provenance = [], earlier.provenance
    if earlier.run_seed != task.run_seed:
        return [f"seed changed from {earlier.run_seed} to {task.run_seed}"]
    if (provenance.version if provenance else 1) != task.step.version:
        changes.append("this version of wsi-ipf computes them differently")
    if provenance and "store" in task.inputs:
        store = task.inputs["store"]
        if isinstance(store, Artifact) and provenance.inputs.get("store") != store.key:
            changes.append(OTHER_STORE)
    try:
        before = earlier.settings_as(type(task.settings)).model_dump(mode="json")
    except InputError:
        return [*changes, "their settings changed"]
    return [*changes, *_differences(before, task.settings.model_dump(mode="json"))]


def _differences(before: Mapping[str, Any], now: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for key in (key for key in now if key in before and before[key] != now[key]):
        name, old, new = f"{prefix}{key}", before[key], now[key]
        if key in ("cases", "rows", "folds") and isinstance(new, list | dict):  # digests, which would tell nothing
            yield "the cases or their folds changed"
        elif isinstance(old, dict) and isinstance(new, dict) and old.keys() & new.keys():
            yield from _differences(old, new, f"{name}.")
        elif max(len(str(old)), len(str(new))) < DIGEST_LENGTH:
            yield f"{name} changed from {old} to {new}"
        else:
            yield f"{name} changed"
