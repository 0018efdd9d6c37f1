"""Keeping each case in its fold when a cohort changes, so that a rerun is no new draw."""

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from wsi_ipf.core.digests import case_digest
from wsi_ipf.core.errors import InputError
from wsi_ipf.core.files import read_json, write_json
from wsi_ipf.core.tables import read_table
from wsi_ipf.experiment.folds import Folds, fold_names
from wsi_ipf.experiment.looks import EARLIER_PREFIX
from wsi_ipf.experiment.results import CASES_CSV, METRICS_JSON
from wsi_ipf.workflow.artifacts import Artifact
from wsi_ipf.workflow.progress_file import WORK_DIR

FOLDS_FILE = "folds.json"
FOLDS_BY_DESIGN = TypeAdapter(dict[str, dict[str, str]])  # each case's fold by its digest


def keep_earlier_folds(
    folds: Folds, strata: Mapping[str, str], seed: int, folder: Path, *, record: bool = True
) -> dict[str, str]:
    """Return each case's fold: the one that it had in this folder under this seed, or else one that evens the folds.

    Args:
        folds: A fresh division of the cases. It stands if the table or the sites gave it, if the folder has had none
            like it, or if the earlier one no longer spreads the strata.
        strata: The class, or other stratum, of each case.
        seed: The seed of the fresh division.
        folder: The output folder.
        record: Whether to note the folds for the next run. A dry run does not.
    """
    if folds.method != "stratified":
        return folds.by_case
    names = fold_names(folds.by_case)
    design = f"{len(names)} folds from seed {seed}"
    file = folder / WORK_DIR / FOLDS_FILE
    recorded = {}
    with suppress(FileNotFoundError, ValidationError):
        recorded = FOLDS_BY_DESIGN.validate_json(file.read_bytes())
    earlier = recorded.get(design) or _published_folds(folder, seed, len(names))

    kept = {case: earlier[case_digest(case)] for case in folds.by_case if earlier.get(case_digest(case)) in names}
    by_case = extend_folds(kept, strata, folds.by_case) if kept else folds.by_case
    if not _spreads_strata(by_case, strata, len(names)):
        by_case = folds.by_case
    updated = earlier | {case_digest(case): fold for case, fold in by_case.items()}
    if record and updated != recorded.get(design):
        file.parent.mkdir(exist_ok=True)
        write_json(file, recorded | {design: updated})
    return by_case


def extend_folds(kept: Mapping[str, str], strata: Mapping[str, str], fresh: Mapping[str, str]) -> dict[str, str]:
    """Return the folds of the cases of `fresh`, in its order.

    A case that is not in `kept` goes to the fold that has the fewest of its stratum, and then the fewest cases.
    """
    by_case = dict(kept)
    names = fold_names(fresh)
    for case in fresh:
        if case not in by_case:
            sizes = Counter(by_case.values())
            alike = Counter(fold for other, fold in by_case.items() if strata[other] == strata[case])
            _, _, by_case[case] = min((alike[fold], sizes[fold], fold) for fold in names)
    return {case: by_case[case] for case in fresh}


def _spreads_strata(by_case: Mapping[str, str], strata: Mapping[str, str], count: int) -> bool:
    """Return whether no fold is empty, and each stratum lies in over half as many folds as it could."""
    if len(set(by_case.values())) < count:
        return False
    reached = Counter(stratum for stratum, _ in {(strata[case], fold) for case, fold in by_case.items()})
    sizes = Counter(strata[case] for case in by_case)
    return all(2 * reached[stratum] > min(size, count) for stratum, size in sizes.items())


def _published_folds(folder: Path, seed: int, count: int) -> dict[str, str]:
    """Return the folds of the latest results of this design, for a folder whose work has no record of them."""
    archives = sorted(folder.glob(f"{EARLIER_PREFIX}-*"), key=lambda path: (len(path.name), path.name), reverse=True)
    for results in (folder, *archives):
        with suppress(InputError, FileNotFoundError):  # they were deleted or damaged
            settings = Artifact.open(results).settings
            has_design = settings.get("seed") == seed and settings.get("folds") == count
            if has_design and read_json(results / METRICS_JSON).get("folds") == "stratified":
                rows = read_table(results / CASES_CSV, ["case", "fold"], ())
                return {case_digest(row.cells["case"]): row.cells["fold"] for row in rows}
    return {}
