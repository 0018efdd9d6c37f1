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
from wsi_ipf.core.files import fit_file_name, read_json
from wsi_ipf.core.progress import Reporter, pluralise
from wsi_ipf.workflow import compat
from wsi_ipf.workflow.artifacts import MANIFEST, Artifact, artifact_kind, has_damaged_manifest
from wsi_ipf.workflow.folders import LOCK_FILE, PARTIAL_INFIX, SHORT_KEY_LENGTH, move_aside
from wsi_ipf.workflow.tasks import Task

ALWAYS_DIGESTED_BYTES = 2**20  # a larger file is judged by its size, unless every byte is asked for
# What an artifact's folder and its lock add to the task's name.
NAME_SUFFIX_BYTES = len(f".-{PARTIAL_INFIX}{LOCK_FILE}") + 2 * SHORT_KEY_LENGTH

INPUT_CHANGED = "their input changed"
STORE_CHANGED = "the store's patches, cases or labels changed"


class ArtifactCache:
    """A work folder, which keeps each artifact under its task's name and key so that a change destroys nothing.

    Args:
        folder: The work folder. It need not exist yet.
        reporter: Told of each damaged artifact that is set aside.
    """

    def __init__(self, folder: Path, reporter: Reporter) -> None:
        if folder.is_symlink() and not folder.exists():
            raise InputError(f"{folder}: links to {folder.readlink()}, which is not there. Mount it, or make it.")
        self.folder = folder
        self.reporter = reporter
        self._checked: set[Task] = set()
        self._migration = compat.KeyMigration(self._find)

    def path(self, task: Task) -> Path:
        """Return the folder of a task's artifact, whether or not it exists."""
        return self.folder / f"{_folder_stem(task)}-{task.key[:SHORT_KEY_LENGTH]}"

    def result(self, source: Task | Artifact) -> Artifact:
        """Return the artifact of a finished task, or `source` itself if it is an artifact already."""
        return Artifact.open(self.path(source)) if isinstance(source, Task) else source

    def pending(self, goals: Iterable[Task]) -> list[Task]:
        """Return the tasks that must still run for the goals, in order.

        On the way, damaged artifacts are set aside, and those of version 0.1 get today's keys.
        """
        pending = []
        for task in topological_order(goals):
            if self.path(task).exists():
                self.check(task)
            else:
                self._adopt_previous(task)
            if not self.path(task).exists():
                pending.append(task)
        return pending

    def check(self, task: Task, every_byte: bool = False) -> None:
        """Set the task's artifact aside if it is damaged, so that it is made again."""
        path = self.path(task)
        if path.exists() and (every_byte or task not in self._checked):
            self._checked.add(task)
            is_intact = self._check_folder(path, every_byte)
            if is_intact and Artifact.open(path).key != task.key:
                self._set_aside(path, path / MANIFEST)

    def previous_artifacts(self, task: Task) -> list[Artifact]:
        """Return what tasks of this name made from other settings or inputs, newest first."""
        finished = [path for path in self._folders_named_after(task) if artifact_kind(path)]
        return [Artifact.open(path) for path in sorted(finished, key=lambda path: -path.stat().st_mtime_ns)]

    def _folders_named_after(self, task: Task) -> list[Path]:
        any_key = "[0-9a-f]" * SHORT_KEY_LENGTH
        return list(self.folder.glob(f"{glob.escape(_folder_stem(task))}-{any_key}"))

    def _adopt_previous(self, task: Task) -> None:
        """Move the task's artifact into place, if it lies under a name that version 0.1 gave it."""
        for path in filter(has_damaged_manifest, self._folders_named_after(task)):
            self._set_aside(path, path / MANIFEST)
        if migrated := self._migration.migrate(self.previous_artifacts(task), task, self._check_folder):
            migrated.rename(self.path(task))

    def _check_folder(self, folder: Path, every_byte: bool = False) -> bool:
        """Return whether an artifact is intact, and set it aside if it is not."""
        damaged = find_damaged_file(folder, every_byte)
        if damaged:
            self._set_aside(folder, damaged)
        return not damaged

    def _find(self, task: Task) -> Artifact | None:
        return self.result(task) if self.path(task).exists() else None

    def _set_aside(self, folder: Path, damaged: Path) -> None:
        """Rename an artifact's folder, and tell the user which of its files is damaged."""
        kept = move_aside(folder, "damaged")
        self.reporter.say(f"{damaged} is missing or damaged, so its task runs again. Its folder is now {kept}")


def _folder_stem(task: Task) -> str:
    """Return the task's name, shortened to fit: it may hold the name of a scan or of a file of weights."""
    folders, slash, name = task.name.rpartition("/")
    return folders + slash + fit_file_name(name, spare_bytes=NAME_SUFFIX_BYTES)


def topological_order(goals: Iterable[Task]) -> list[Task]:
    """Return the goals in turn and all that they depend on, each task once and after its dependencies."""
    ordered: dict[Task, None] = {}
    for goal in goals:
        graph = {}
        unexplored = [goal]
        while unexplored:
            task = unexplored.pop(0)
            graph[task] = [dependency for dependency in task.dependencies if dependency not in ordered]
            unexplored += graph[task]
        ordered |= dict.fromkeys(TopologicalSorter(graph).static_order())
    return list(ordered)


def find_damaged_file(folder: Path, every_byte: bool = False) -> Path | None:
    """Return the first file of an artifact that is missing or damaged, or None if all are intact.

    A large file is judged by its size alone, unless `every_byte` is set.
    """
    try:
        artifact = Artifact.open(folder)
        provenance = artifact.provenance
    except InputError:
        return folder / MANIFEST
    if provenance and provenance.details != digest(artifact.details):
        return folder / MANIFEST
    if not provenance:  # version 0.1 recorded no digests
        return next((file for file in sorted(folder.iterdir()) if not _is_readable(file)), None)
    for name, recorded in provenance.files.items():
        file = folder / name
        if not file.is_file() or file.stat().st_size != recorded.size:
            return file
        if (every_byte or recorded.size <= ALWAYS_DIGESTED_BYTES) and full_file_digest(file) != recorded.digest:
            return file
    return None


def _is_readable(file: Path) -> bool:
    """Return whether a JSON or safetensors file can be parsed. Any other file passes."""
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
    """Return why each pending task must run again.

    Args:
        pending: The tasks, in topological order.
        artifact_cache: Holds their earlier artifacts, if there are any.
        known: The reason for each task about which the caller knows better.

    Returns:
        The reasons of each task, which include those of its dependencies. A task that never ran has none.
    """
    reasons: dict[Task, list[str]] = {}
    for task in pending:
        if known and task in known:
            reasons[task] = [known[task]]
            continue
        changes = [_describe_changes(task, earlier) for earlier in artifact_cache.previous_artifacts(task)]
        if not changes:
            reasons[task] = []
            continue
        fewest_changes = min(changes, key=len)
        inherited = [reason for dependency in task.dependencies for reason in reasons.get(dependency, [])]
        reasons[task] = list(dict.fromkeys([*fewest_changes, *inherited])) or [INPUT_CHANGED]
    return reasons


def report_rerun_reasons(reasons: Iterable[Sequence[str]], reporter: Reporter) -> None:
    """Say how many tasks run again for each distinct list of reasons."""
    counts = Counter("; ".join(task_reasons) for task_reasons in reasons if task_reasons)
    for reason, count in counts.items():
        reporter.say(f"  {pluralise(count, 'task')} done before must run again: {reason}.")


def _describe_changes(task: Task, earlier: Artifact) -> list[str]:
    """Return a phrase for each way in which a task differs from the one that made an earlier artifact."""
    if find_damaged_file(earlier.path):
        return ["their earlier result is damaged"]
    changes = []
    provenance = earlier.provenance
    if earlier.run_seed != task.run_seed:
        return [f"seed changed from {earlier.run_seed} to {task.run_seed}"]
    earlier_version = provenance.version if provenance else compat.LEGACY_STEP_VERSION
    if earlier_version != task.step.version:
        changes.append("this version of wsi-ipf computes them differently")
    if provenance and "store" in task.inputs:
        store = task.inputs["store"]
        if isinstance(store, Artifact) and provenance.inputs.get("store") != store.key:
            changes.append(STORE_CHANGED)
    try:
        before = earlier.settings_as(type(task.settings)).model_dump(mode="json")
    except InputError:
        return [*changes, "their settings changed"]
    return [*changes, *_describe_differences(before, task.settings.model_dump(mode="json"))]


def _describe_differences(before: Mapping[str, Any], now: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    """Yield a phrase for each setting, at any depth, whose value has changed."""
    for key, new in now.items():
        if key not in before or before[key] == new:
            continue
        old = before[key]
        name = f"{prefix}{key}"
        if key in ("cases", "rows", "folds") and isinstance(new, list | dict):  # digests, which would tell nothing
            yield "the cases or their folds changed"
        elif isinstance(old, dict) and isinstance(new, dict) and old.keys() & new.keys():
            yield from _describe_differences(old, new, f"{name}.")
        elif max(len(str(old)), len(str(new))) < DIGEST_LENGTH:
            yield f"{name} changed from {old} to {new}"
        else:
            yield f"{name} changed"
