"""The `gan share` command, which leads from a cohort to an audited synthetic set that can be sent to another lab."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from wsi_ipf.core.digests import digest
from wsi_ipf.core.errors import InputError, Problem, raise_if_problems
from wsi_ipf.core.names import canonical_name
from wsi_ipf.core.progress import SILENT, Reporter, log_to_folder, pluralise
from wsi_ipf.experiment.publisher import STORE_DIR
from wsi_ipf.pathology.recipe.settings import Recipe
from wsi_ipf.pathology.sharing.export import export
from wsi_ipf.pathology.sharing.models import MIN_PATIENTS
from wsi_ipf.pathology.store import Store, View
from wsi_ipf.pathology.store.cases import count_real_patients
from wsi_ipf.pathology.store.tiling import tile
from wsi_ipf.pathology.store.uniformity import training_problems
from wsi_ipf.pathology.synthesis.audit.metrics import find_audit_encoder
from wsi_ipf.pathology.synthesis.audit.run import audit_synthetic
from wsi_ipf.pathology.synthesis.sampling import require_count, sample
from wsi_ipf.pathology.synthesis.training import find_critic_networks, generator_task
from wsi_ipf.pathology.synthesis.verdicts import AuditVerdict, verdict_of
from wsi_ipf.workflow.artifacts import Artifact, artifact_kind, write_manifest
from wsi_ipf.workflow.devices import default_device
from wsi_ipf.workflow.folders import claim_folder
from wsi_ipf.workflow.runner import run_single_task

KIND = "gan share"
GENERATOR_DIR = "generator"
SYNTHETIC_DIR = "synthetic"
AUDIT_DIR = "audit"
EXPORT_DIR = "to-send"
PATCHES_PER_LABEL = 1000


class SharedSet(NamedTuple):
    """The outcome of `share_synthetic`.

    Attributes:
        export: The folder to send, or None if the set did not pass its audit.
        verdict: The audit's verdict.
        problems: A problem for each of the cohort's images that could not be read or gave no patch.
    """

    export: Path | None
    verdict: AuditVerdict
    problems: Sequence[Problem]


def share_synthetic(
    cohort: Path | str,
    output: Path | str,
    *,
    count: int = PATCHES_PER_LABEL,
    mpp: float | None = None,
    preset: str | None = None,
    config: Path | str | None = None,
    reporter: Reporter = SILENT,
    **settings: Any,
) -> SharedSet:
    """Tile a cohort, train a generator on it, audit a sample, and export that with its datasheet if it passes.

    Only `output/to-send` may leave the lab. A run that was stopped resumes.

    Args:
        cohort: A cohort table, a store that was tiled from one, or the folder of a study.
        output: The folder to write.
        count: The number of patches of each label.
        mpp: The microns per pixel of images whose scale neither their file nor the table gives.
        preset: "quick", "standard" or "paper".
        config: A TOML file of settings, which override the preset's.
        reporter: Where progress is shown.
        **settings: Keys of the settings file, which override both. `exclude`, `tiling`, `generator` and `seed`
            matter here.

    Returns:
        The `export` to send, which is None unless the set passed, with the audit's `verdict`.

    Raises:
        InputError: If the cohort or a setting cannot be used.

    Example:
        >>> share_synthetic("cohort.csv", "shared").export
        PosixPath('shared/to-send')
    """
    cohort = Path(cohort)
    output = Path(output)
    recipe = Recipe.load(preset, config, **settings)
    require_count("-n", count)
    critic_networks = find_critic_networks(recipe)
    find_audit_encoder()  # missing weights should show now, and not after the training

    names = (STORE_DIR, GENERATOR_DIR, SYNTHETIC_DIR, AUDIT_DIR, EXPORT_DIR)
    with claim_folder(output, KIND, names), log_to_folder(reporter, output) as reporter:
        store, problems = _open_or_tile(cohort, output / STORE_DIR, recipe, mpp, reporter)
        cases = _cases_by_label(Store.open(store).view(), recipe.exclude, cohort)
        task = generator_task(GENERATOR_DIR, Artifact.open(store), cases, recipe, critic_networks)
        generator = run_single_task(task, output / GENERATOR_DIR, default_device(), reporter)
        synthetic = sample(generator.path, output / SYNTHETIC_DIR, count, seed=recipe.seed, reporter=reporter).path
        if not verdict_of(synthetic).audits:
            audit_synthetic(synthetic, store, output / AUDIT_DIR, reporter=reporter)
        verdict = verdict_of(synthetic)
        if verdict.passed:
            export(synthetic, output / EXPORT_DIR, reporter=reporter)
        write_manifest(output, KIND, digest(Artifact.open(synthetic).key))
    return SharedSet(output / EXPORT_DIR if verdict.passed else None, verdict, problems)


def _open_or_tile(
    cohort: Path, new_store: Path, recipe: Recipe, mpp: float | None, reporter: Reporter
) -> tuple[Path, list[Problem]]:
    """Return the cohort's store, and the problems of tiling it."""
    kind = artifact_kind(cohort)
    if kind in ("store", "study"):
        return cohort / STORE_DIR if kind == "study" else cohort, []
    tiled = tile(cohort, new_store, mpp=mpp, reporter=reporter, **recipe.tiling.model_dump())
    return new_store, list(tiled.problems)


def _cases_by_label(view: View, exclude: Sequence[str], cohort: Path) -> dict[str, list[str]]:
    """Return the cases of each label that is not excluded, and raise `InputError` unless each label has enough."""
    if not (count_real_patients(view) and all(entry.label for entry in view.entries)):
        raise InputError(
            f"{cohort}: does not give a real patient and a label for every image, which the datasheet counts. "
            "Give a cohort table; `wsi-ipf cohort init` writes one."
        )
    excluded = set(map(canonical_name, exclude))
    labels = {canonical_name(entry.label) for entry in view.entries}
    view = view.where(lambda entry: canonical_name(entry.label) not in excluded)
    cases = defaultdict(list)
    for case, case_view in view.by_case().items():
        cases[case_view.entries[0].label].append(case)

    problems = training_problems(view)
    problems += [f"no case is labelled {name}, to exclude" for name in exclude if canonical_name(name) not in labels]
    if not cases:
        problems.append("every label is excluded")
    for label, label_cases in cases.items():
        if len(label_cases) < MIN_PATIENTS:
            problems.append(
                f"{label} has {pluralise(len(label_cases), 'case')}, and synthetic patches of fewer than "
                f"{MIN_PATIENTS} would show those patients' own tissue; leave it out with --exclude"
            )
    raise_if_problems(problems, cohort)
    return cases
