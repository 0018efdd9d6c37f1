"""The errors that a user can cause, a missing optional dependency among them. Each names its cause and remedy."""

from collections.abc import Sequence
from importlib.util import find_spec

from wsi_ipf.core.listing import group_messages

MAX_LISTED_PROBLEMS = 200

EXTRAS = {"ct": ("SimpleITK", "nibabel", "skimage", "optuna", "numba"), "slurm": ("dask_jobqueue",)}


class InputError(Exception):
    """Bad input or settings."""


class SlideError(InputError):
    """One image cannot be used; the others still can."""


class ScanError(InputError):
    """One CT scan cannot be used; the others still can."""


class LeakError(InputError):
    """A case would be scored by a model that it helped to shape."""


def raise_if_problems(problems: Sequence[str], subject: object) -> None:
    """Raise one error that lists all the problems, if there are any."""
    if not (problems := group_messages(problems)):
        return
    lines = [f"  - {problem}" for problem in problems[:MAX_LISTED_PROBLEMS]]
    if len(problems) > MAX_LISTED_PROBLEMS:
        lines.append(f"  and {len(problems) - MAX_LISTED_PROBLEMS} more")
    count = "a problem" if len(problems) == 1 else f"{len(problems)} problems"
    raise InputError("\n".join([f"{subject} has {count}:", *lines]))


def missing_extra_message(extra: str) -> str | None:
    """The remedy, if a package of the extra is not installed."""
    if missing := [package for package in EXTRAS[extra] if not find_spec(package)]:
        return f"{', '.join(missing)} must be installed. In the wsi-ipf clone, run: pip install '.[{extra}]'"
    return None


def require_extra(extra: str) -> None:
    if remedy := missing_extra_message(extra):
        raise InputError(remedy)
