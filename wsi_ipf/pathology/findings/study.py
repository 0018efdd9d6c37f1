"""The `findings study` command: learning findings from the slides that have outlines, and mapping every slide."""

import shutil
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from wsi_ipf.core.errors import InputError, Message, Problem, group_messages, raise_if_problems
from wsi_ipf.core.files import write_json
from wsi_ipf.core.progress import SILENT, Reporter, pluralise
from wsi_ipf.experiment.folds import FOLD_COLUMN_CONFLICT, fold_names, make_folds
from wsi_ipf.experiment.kept_folds import keep_earlier_folds
from wsi_ipf.experiment.leak_guard import require_distinct_patients
from wsi_ipf.experiment.pages import render_page
from wsi_ipf.experiment.publisher import STORE_DIR, Publisher, open_publisher, write_results
from wsi_ipf.experiment.results import (
    CASES_CSV,
    METRICS_JSON,
    MODEL_DIR,
    OVERLAYS_DIR,
    REPORT_HTML,
    RESULTS_CSV,
    SLIDES_CSV,
    Results,
)
from wsi_ipf.pathology.cohort.inputs import InputPaths, as_paths, resolve_inputs
from wsi_ipf.pathology.cohort.sources import Inspection
from wsi_ipf.pathology.cohort.table import CohortRow, missing_case_problems, read_cohort
from wsi_ipf.pathology.findings.clusters import NamedClusters
from wsi_ipf.pathology.findings.features import squares_task
from wsi_ipf.pathology.findings.maps import MappedImage, share_tables, write_maps_for_report
from wsi_ipf.pathology.findings.model import (
    EVIDENCE,
    EVIDENCE_KEYS,
    UNCLIPPED_WARNING,
    FindingsModel,
    map_task,
    read_square_labels,
)
from wsi_ipf.pathology.findings.outlines import CohortOutlines, read_outlines
from wsi_ipf.pathology.findings.request import FindingsRequest
from wsi_ipf.pathology.findings.training import FindingsTrainer
from wsi_ipf.pathology.findings.validation import findings_result_rows, validation_metrics
from wsi_ipf.pathology.recipe.settings import Recipe
from wsi_ipf.pathology.slides.formats import SLIDE_SUFFIXES
from wsi_ipf.pathology.store import Entry, Store
from wsi_ipf.pathology.store.cases import CaseCoverage, case_lineages
from wsi_ipf.pathology.store.tiling import Tiled
from wsi_ipf.pathology.store.uniformity import training_problems
from wsi_ipf.workflow.artifact_cache import ArtifactCache
from wsi_ipf.workflow.machines import Machines
from wsi_ipf.workflow.progress_file import WORK_DIR
from wsi_ipf.workflow.runner import open_runner
from wsi_ipf.workflow.tasks import Task

KIND = "findings study"
RESULT_NAMES = (SLIDES_CSV, CASES_CSV, METRICS_JSON, RESULTS_CSV, REPORT_HTML, OVERLAYS_DIR, MODEL_DIR)
RECORDED_SETTINGS = {"preset", "seed", "folds", "tiling", "findings"}
NAMED_CLUSTERS_CAVEAT = "named-clusters"


class FindingsSplit(NamedTuple):
    """The tasks that fit one model, and map with it the cases that it did not train on."""

    fold: str | None  # None for the final model, which maps the cases that have no outlines
    mapped_cases: list[str]
    model: Task
    maps: Task | None  # None if there is no case to map


@dataclass(frozen=True)
class FindingsPlan:
    """The tasks of a findings study, with what its report needs."""

    store: Store
    trainer: FindingsTrainer
    splits: list[FindingsSplit]  # the final model's is last
    caveat_keys: tuple[str, ...]
    left_out: list[Problem]

    @property
    def goals(self) -> list[Task]:
        """The last task of each split."""
        return [split.maps or split.model for split in self.splits]

    @property
    def outline_source(self) -> str:
        """The report's words for what the models learned from."""
        return "named clusters" if NAMED_CLUSTERS_CAVEAT in self.caveat_keys else "outlines"


def study_findings(
    cohort: InputPaths,
    output: Path | str,
    *,
    clusters: Path | str | None = None,
    different_patients: bool = False,
    reporter: Reporter = SILENT,
    **arguments: Any,
) -> Results:
    """Learn findings from outlines or named clusters, cross-validate them by case, and map every slide.

    Args:
        cohort: The cohort's table. Its `findings` column names the region files of some or all slides. With
            `clusters`, it may be any input of `discover_findings`: slides, folders of them, tables or stores.
        output: The folder for the results. A rerun reuses the work that is finished.
        clusters: The folder that `discover_findings` wrote, or a table of names in it. The named clusters then take
            the place of the `findings` column.
        different_patients: Whether cases that look like near copies are known to be different people.
        reporter: Where progress is shown.
        **arguments: `backbone`, `preset`, `config`, `mpp`, `skip_failed`, `devices` and `scheduler`, as the command's
            options, and any keys of the settings file.

    Returns:
        The results, with each finding's share and area in `slides` and `cases`, and the validation in `metrics`.

    Raises:
        InputError: The table, an image, the outlines or a setting cannot be used.
        LeakError: A case would be mapped by a model that it helped to shape.

    Example:
        >>> study_findings("cohort.csv", "findings").cases["fibrosis_share"]
    """
    paths = as_paths(cohort)
    place = paths[0] if len(paths) == 1 else "The input"
    request = FindingsRequest.from_arguments(output, arguments)
    named_clusters = NamedClusters.read(Path(clusters)) if clusters else None
    stores: list[Path] = []
    if named_clusters:
        rows, stores = resolve_inputs(paths, reporter)
        problems: list[Message] = []
    else:
        rows, problems = read_cohort(_require_table(paths), labelled=False, check_files=False)
    inspection, outlines, cohort_problems = _check_cohort(rows, request, use_outlines=not named_clusters)
    raise_if_problems(problems + cohort_problems, place)

    machines = Machines.select(request.devices, request.scheduler)
    backbone = request.backbone()
    with open_publisher(request.output, KIND, RESULT_NAMES, reporter, scratch=(STORE_DIR, WORK_DIR)) as publisher:
        tiled = request.tile(publisher, inspection, stores)
        view = tiled.store.view()
        require_distinct_patients(case_lineages(view), different_patients)
        recipe = request.recipe
        if named_clusters:
            outlines = named_clusters.outlines_on(view.entries)
            findings_settings = recipe.findings.model_copy(update={"unoutlined": "unknown"})
            recipe = recipe.model_copy(update={"findings": findings_settings})
        outlines = outlines.restricted_to(view.entries)
        for notice in group_messages(outlines.notices):
            publisher.reporter.say(notice)
        folds, problems = _assign_folds(view.entries, outlines, recipe, request.output)
        raise_if_problems([*problems, *missing_case_problems(view.entries), *training_problems(view)], place)

        assert tiled.store.artifact
        squares = squares_task(tiled.store.artifact, backbone, recipe.findings.input_px)
        trainer = FindingsTrainer(squares, outlines, recipe, (NAMED_CLUSTERS_CAVEAT,) if named_clusters else ())
        artifact_cache = ArtifactCache(request.output / WORK_DIR, publisher.reporter)
        for clipped in (False, True):  # a study that version 0.2 finished stays finished
            plan = _make_plan(tiled, replace(trainer, clipped=clipped), folds, different_patients=different_patients)
            artifact_cache.check(plan.splits[-1].model, every_byte=True)  # model/ is copied from it
            if not artifact_cache.pending(split.model for split in plan.splits):
                break
        with open_runner(artifact_cache, machines) as runner:
            runner.run(plan.goals)
        return _publish(publisher, plan, artifact_cache)


def _require_table(paths: Sequence[Path]) -> Path:
    """Return the one table that names the outlines, and raise `InputError` for any other input."""
    if len(paths) == 1 and not paths[0].is_dir() and paths[0].suffix.lower() not in SLIDE_SUFFIXES:
        return paths[0]
    raise InputError(
        "Outlines are named in the `findings` column of one cohort table. Give that table, or give these slides with "
        "--clusters from `wsi-ipf findings discover`."
    )


def _check_cohort(
    rows: Sequence[CohortRow], request: FindingsRequest, *, use_outlines: bool
) -> tuple[Inspection, CohortOutlines, list[Message]]:
    """Open the images and, if they are used, read the outlines. Return both, with all the problems."""
    recipe = request.recipe
    inspection, problems = request.inspect(rows)
    problems += missing_case_problems(rows) + _overwritten_outline_problems(rows, request.output)
    if recipe.site_folds and any(row.fold for row in rows):
        problems.append(FOLD_COLUMN_CONFLICT)
    outlines = CohortOutlines({})
    if use_outlines:
        outlines, outline_problems = read_outlines(inspection.sources, recipe.findings.ignore)
        problems += outline_problems
        if not outline_problems:
            _, fold_problems = _assign_folds(rows, outlines, recipe)
            problems += fold_problems
    return inspection, outlines, problems


def _overwritten_outline_problems(rows: Sequence[CohortRow], output: Path) -> list[Problem]:
    """Return a problem for each region file that lies among the output's maps.

    A map that was corrected where it lay would give way to the new one, which the next run would learn from.
    """
    maps_folder = (output / OVERLAYS_DIR).resolve()
    return [
        row.problem(
            f"{row.findings} would be replaced by this run's own map",
            f"move it out of {output / OVERLAYS_DIR}",
            kind="findings among results",
        )
        for row in rows
        if row.findings and row.findings.resolve().is_relative_to(maps_folder)
    ]


def _assign_folds(
    rows: Sequence[CohortRow | Entry], outlines: CohortOutlines, recipe: Recipe, output: Path | None = None
) -> tuple[dict[str, str], list[Message]]:
    """Return the fold of each case that has outlines, and any problems. Folds are stratified by the rarest finding."""
    outlined_rows = [row for row in rows if row.image_key in outlines.by_image]
    strata = _rarest_finding_by_case(outlined_rows, outlines)
    if len(strata) < 2:
        return {}, [
            f"it has outlines for {pluralise(len(strata), 'case')}, and validation by patient needs two or more; "
            "name region files in a `findings` column, or give --clusters that `wsi-ipf findings discover` found in "
            "several cases"
        ]
    uses_fold_column = any(row.fold for row in rows) and not recipe.site_folds
    if uses_fold_column and not any(row.fold for row in outlined_rows):
        return {}, ["its `fold` column is empty for every case that has outlines; fill it in, or remove it"]
    one_class = dict.fromkeys(strata, "outlined")
    num_folds = min(recipe.folds, len(strata))
    folds = make_folds(one_class, outlined_rows, num_folds, recipe.seed, by_site=recipe.site_folds, strata=strata)
    by_case = keep_earlier_folds(folds, strata, recipe.seed, output) if output else folds.by_case
    return by_case, folds.problems


def _rarest_finding_by_case(rows: Sequence[CohortRow | Entry], outlines: CohortOutlines) -> dict[str, str]:
    """Return, of each case's findings, the one that the fewest cases have."""
    pairs = set()
    for row in rows:
        pairs.update({(row.case, finding) for finding, _ in outlines.by_image[row.image_key] if finding})
    case_counts = Counter(finding for _, finding in pairs)
    commonest_first = sorted(pairs, key=lambda pair: (-case_counts[pair[1]], pair))
    return dict(commonest_first)  # a case's last pair wins


def _make_plan(
    tiled: Tiled, trainer: FindingsTrainer, folds: Mapping[str, str], *, different_patients: bool
) -> FindingsPlan:
    """Plan a model for each fold and a final one, so that every case is mapped by a model that it did not shape."""
    cases = list(tiled.store.view().by_case())
    split_names: dict[str | None, str] = {fold: f"fold-{number}" for number, fold in enumerate(fold_names(folds), 1)}
    split_names[None] = "all-cases"
    splits = []
    for fold, name in split_names.items():
        training_cases = [case for case in folds if folds[case] != fold]
        held_out = [case for case in cases if folds.get(case) == fold]
        model = trainer.task(f"{name}/findings", training_cases, for_use=fold is None)
        maps = map_task(model, held_out, different_patients=different_patients) if held_out else None
        splits.append(FindingsSplit(fold, held_out, model, maps))
    caveat_keys = (*trainer.recipe.caveat_keys, *trainer.caveat_keys)
    if different_patients:
        caveat_keys += ("different-patients",)
    return FindingsPlan(tiled.store, trainer, splits, caveat_keys, tiled.problems)


def _publish(publisher: Publisher, plan: FindingsPlan, artifact_cache: ArtifactCache) -> Results:
    """Publish the tables, the metrics, the maps, the report and the final model."""
    models = [FindingsModel.from_artifact(artifact_cache.result(split.model)) for split in plan.splits]
    final_model = models[-1]
    findings = max((model.findings for model in models), key=len)  # some may not have learned `other`
    images = _read_mapped_images(plan, artifact_cache, findings)
    tables = share_tables(images)
    mapped_cases = tables["cases"]
    fold_of_case = {case: split.fold for split in plan.splits for case in split.mapped_cases}
    mapped_cases["fold"] = mapped_cases["case"].map(fold_of_case)
    coverage = CaseCoverage(plan.store)
    tables["cases"] = coverage.annotate_cases(mapped_cases)
    image_locations = [(entry.name, entry.path, entry.part) for entry in (*plan.store.entries, *plan.store.unread)]
    metrics = _measure(plan, models, images, coverage)

    def write_pages(results: Results) -> None:
        shutil.copytree(final_model.path, publisher.stage / MODEL_DIR)
        write_json(publisher.stage / MODEL_DIR / EVIDENCE, {key: metrics[key] for key in EVIDENCE_KEYS})
        render_page(
            "findings.html",
            publisher.stage / REPORT_HTML,
            metrics=results.metrics,
            source=plan.outline_source,
            model=final_model,
            **write_maps_for_report(publisher, images, mapped_cases, plan.caveat_keys),
        )

    return write_results(
        publisher,
        tables,
        metrics,
        result_rows=findings_result_rows,
        write_pages=write_pages,
        problems=plan.left_out,
        note_caveats=True,
        settings=plan.trainer.recipe.model_dump(mode="json", include=RECORDED_SETTINGS),
        sources=[[task.key for task in plan.goals], image_locations],
        lineage=final_model.artifact.lineage,
    )


def _measure(
    plan: FindingsPlan, models: Sequence[FindingsModel], images: Sequence[MappedImage], coverage: CaseCoverage
) -> dict[str, Any]:
    """Return what metrics.json holds. The last of the models is the final one."""
    knows_other = models[-1].training.knows_other
    metrics = {
        "marks": list(plan.caveat_keys),
        "left_out": coverage.reasons,
        "folds": len(plan.splits) - 1,
        "unoutlined": "other" if knows_other else "unknown",
        **validation_metrics(
            images, plan.trainer.outlines, unoutlined_is_other=knows_other, source=plan.outline_source
        ),
    }
    if any(model.training.knows_other != knows_other for model in models):
        metrics["warnings"].append(
            "The folds disagree on whether tissue outside the outlines is a finding of its own, so their shares are "
            "not comparable. Say which with --unoutlined other or --unoutlined unknown."
        )
    if not plan.trainer.clipped:
        metrics["warnings"].append(UNCLIPPED_WARNING)
    if not all(image.entry.from_table for image in images):
        metrics["warnings"].append(
            "Images that no table lists each count as a patient. If a patient gave several, these figures flatter: "
            "give a cohort table instead. The clusters' names stay valid."
        )
    return metrics


def _read_mapped_images(
    plan: FindingsPlan, artifact_cache: ArtifactCache, findings: Sequence[str]
) -> list[MappedImage]:
    """Return every split's mapped images, sorted by case and name."""
    images = []
    for split in plan.splits:
        if split.maps:
            view = plan.store.view(split.mapped_cases)
            unlearned = FindingsModel.from_artifact(artifact_cache.result(split.model)).unlearned(findings)
            labels_by_image = read_square_labels(artifact_cache.result(split.maps), view)
            for entry, labels in zip(view.entries, labels_by_image, strict=True):
                images.append(MappedImage(plan.store, entry, findings, labels, unlearned))
    return sorted(images, key=lambda image: (image.entry.case, image.entry.name))
