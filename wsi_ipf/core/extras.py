"""Optional dependencies."""

from importlib.util import find_spec

from wsi_ipf.core.errors import InputError

EXTRAS = {"ct": ("SimpleITK", "nibabel", "skimage", "optuna", "numba"), "slurm": ("dask_jobqueue",)}


def missing_from(extra: str) -> str | None:
    """The remedy, if a package of the extra is not installed."""
    if missing := [package for package in EXTRAS[extra] if not find_spec(package)]:
        return f"{', '.join(missing)} must be installed. In the wsi-ipf clone, run: pip install '.[{extra}]'"
    return None


def require(extra: str) -> None:
    if remedy := missing_from(extra):
        raise InputError(remedy)
