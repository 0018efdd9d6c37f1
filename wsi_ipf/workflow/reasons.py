"""Why work that was done once is to be done again."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from wsi_ipf.core.digests import LENGTH
from wsi_ipf.core.errors import InputError
from wsi_ipf.core.progress import Reporter, counted
from wsi_ipf.workflow.artifacts import Artifact
from wsi_ipf.workflow.damage import damaged_file
from wsi_ipf.workflow.shelf import Shelf
from wsi_ipf.workflow.tasks import Task

OTHER_INPUT = "their input changed"
OTHER_STORE = "the store's patches, cases or labels changed"


def reasons_for(
    pending: Sequence[Task], shelf: Shelf, known: Mapping[Task, str] | None = None
) -> dict[Task, list[str]]:
    """For tasks in order. One that was never done has none; one that waits for another has that one's."""
    reasons: dict[Task, list[str]] = {}
    for task in pending:
        inherited = [reason for need in task.needs for reason in reasons.get(need, [])]
        if known and task in known:
            reasons[task] = [known[task]]
        elif changes := [_changes(task, earlier) for earlier in shelf.namesakes(task)]:
            reasons[task] = list(dict.fromkeys([*min(changes, key=len), *inherited])) or [OTHER_INPUT]
        else:
            reasons[task] = []
    return reasons


def say_why(reasons: Iterable[Sequence[str]], reporter: Reporter) -> None:
    for reason, count in Counter("; ".join(found) for found in reasons if found).items():
        reporter.say(f"  {counted(count, 'task')} done before must run again: {reason}.")


def _changes(task: Task, earlier: Artifact) -> list[str]:
    if damaged_file(earlier.path):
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
        elif max(len(str(old)), len(str(new))) < LENGTH:
            yield f"{name} changed from {old} to {new}"
        else:
            yield f"{name} changed"
