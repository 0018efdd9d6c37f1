"""Why work that was done once is to be done again."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from wsi_ipf.core.digests import LENGTH
from wsi_ipf.core.errors import InputError
from wsi_ipf.core.progress import Reporter, counted
from wsi_ipf.workflow.artifacts import Artifact
from wsi_ipf.workflow.shelf import Shelf
from wsi_ipf.workflow.tasks import Task

OTHER_INPUT = "their input changed"
OTHER_STORE = "the store's patches, cases or labels changed"


def reasons_for(pending: Sequence[Task], shelf: Shelf) -> dict[Task, list[str]]:
    """For tasks in order. One that was never done has none; one that waits for another has that one's."""
    reasons: dict[Task, list[str]] = {}
    for task in pending:
        inherited = [reason for need in task.needs for reason in reasons.get(need, [])]
        changes = [_changes(task, earlier) for earlier in shelf.namesakes(task)]
        found = [*min(changes, key=len), *inherited] or [OTHER_INPUT] if changes else []
        reasons[task] = list(dict.fromkeys(found))
    return reasons


def say_why(reasons: Iterable[Sequence[str]], reporter: Reporter) -> None:
    for reason, count in Counter("; ".join(found) for found in reasons if found).items():
        reporter.say(f"  {counted(count, 'task')} done before must run again: {reason}.")


def _changes(task: Task, earlier: Artifact) -> list[str]:
    changes, provenance = [], earlier.provenance
    if earlier.settings.get("seed") != task.run_seed:
        return [f"seed changed from {earlier.settings.get('seed')} to {task.run_seed}"]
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
        elif max(len(str(old)), len(str(new))) < LENGTH:
            yield f"{name} changed from {old} to {new}"
        else:
            yield f"{name} changed"
