"""`findings study`: learning findings from the slides that have outlines, and mapping every slide."""

import shutil
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from wsi_ipf.core.errors import Message, Problem, group_messages, raise_if_problems
from wsi_ipf.core.progress import SILENT, Reporter, pluralise
from wsi_ipf.experiment.folds import (
    FOLD_COLUMN_CONFLICT,
    fold_names,
    make_folds,
)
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
from wsi_ipf.pathology.cohort.table import CohortRow, missing_case_problems, read_cohort
from wsi_ipf.pathology.findings.clusters import NamedClusters
from wsi_ipf.pathology.findings.features import squares_task
from wsi_ipf.pathology.findings.maps import MappedImage, finding_colours, share_tables, write_maps
from wsi_ipf.pathology.findings.model import FindingsModel, map_task, read_square_labels
from wsi_ipf.pathology.findings.outlines import CohortOutlines, read_outlines
from wsi_ipf.pathology.findings.request import FindingsRequest
from wsi_ipf.pathology.findings.training import FindingsTrainer
from wsi_ipf.pathology.findings.validation import findings_result_rows, validation_metrics
from wsi_ipf.pathology.recipe.settings import Recipe
from wsi_ipf.pathology.report.page import overlays_by_case
from wsi_ipf.pathology.store import Store
from wsi_ipf.pathology.store.cases import CaseCoverage, case_lineages
from wsi_ipf.pathology.store.quality import quality_page_link
from wsi_ipf.pathology.store.uniformity import training_problems
from wsi_ipf.workflow.artifact_cache import ArtifactCache
from wsi_ipf.workflow.machines import Machines
from wsi_ipf.workflow.progress_file import WORK_DIR
from wsi_ipf.workflow.runner import open_runner
from wsi_ipf.workflow.tasks import Task

KIND = "findings study"
RESULT_NAMES = (SLIDES_CSV, CASES_CSV, METRICS_JSON, RESULTS_CSV, REPORT_HTML, OVERLAYS_DIR, MODEL_DIR)
NAMED_CLUSTERS = "named-clusters"  # a mark


class FindingsSplit(NamedTuple):
    fold: str | None  # None for the final model, which maps the cases that have no outlines
    cases: list[str]  # that it maps
    model: Task
    maps: Task | None


@dataclass(frozen=True)
class FindingsPlan:
    store: Store
    findings_trainer: FindingsTrainer
    splits: list[FindingsSplit]  # the final model's is last
    caveat_keys: tuple[str, ...]
    left_out: list[Problem]

    @property
    def goals(self) -> list[Task]:
        return [split.maps or split.model for split in self.splits]


def study_findings(
    cohort: Path | str,
    output: Path | str,
    *,
    clusters: Path | str | None = None,
    different_patients: bool = False,
    reporter: Reporter = SILENT,
    **arguments: Any,
) -> Results:
    """Learn findings from the `findings` column or from named `clusters`, validate by case, and map every slide.

    `arguments` are `backbone`, `preset`, `config`, keys of the settings file, and the options that `Request` lists.
    """
    table, request = Path(cohort), FindingsRequest.of(output, arguments)
    recipe, named = request.recipe, NamedClusters.read(Path(clusters)) if clusters else None
    rows, problems = read_cohort(table, labelled=False, check_files=False)
    inspection, unreadable = request.inspect(rows)
    problems += missing_case_problems(rows) + unreadable + _among_results(rows, request.output)
    if recipe.site_folds and any(row.fold for row in rows):
        problems.append(FOLD_COLUMN_CONFLICT)
    if not named:
        outlined, unusable = read_outlines(inspection.sources, recipe.findings.ignore)
        problems += unusable or _folds(rows, outlined, recipe)[1]
    raise_if_problems(problems, table)

    machines, backbone = Machines.select(request.devices, request.scheduler), request.backbone()
    with open_publisher(request.output, KIND, RESULT_NAMES, reporter, scratch=(STORE_DIR, WORK_DIR)) as publisher:
        tiled = request.tile(publisher, inspection)
        view = tiled.store.view()
        require_distinct_patients(case_lineages(view), different_patients)
        if named:
            outlined = named.outlines_on(view.entries)
            recipe = recipe.model_copy(
                update={"findings": recipe.findings.model_copy(update={"unoutlined": "unknown"})}
            )
        outlined = outlined.on(view.entries)
        for notice in group_messages(outlined.notices):
            publisher.reporter.say(notice)
        folds, problems = _folds(rows, outlined, recipe)
        raise_if_problems(problems + training_problems(view), table)

        assert tiled.store.artifact
        findings_trainer = FindingsTrainer(
            squares_task(tiled.store.artifact, backbone, recipe.findings.input_px), outlined, recipe
        )
        if named:
            findings_trainer = replace(findings_trainer, caveat_keys=(NAMED_CLUSTERS,))
        caveat_keys = (
            *recipe.caveat_keys,
            *findings_trainer.caveat_keys,
            *(["different-patients"] if different_patients else []),
        )
        splits = _splits(findings_trainer, list(view.by_case()), folds, different_patients)
        plan = FindingsPlan(tiled.store, findings_trainer, splits, caveat_keys, tiled.problems)
        artifact_cache = ArtifactCache(request.output / WORK_DIR, publisher.reporter)
        artifact_cache.check(splits[-1].model, every_byte=True)  # model/ is copied from it
        with open_runner(artifact_cache, machines) as runner:
            runner.run(plan.goals)
        return _publish(publisher, plan, artifact_cache)


def _among_results(rows: Sequence[CohortRow], output: Path) -> list[Problem]:
    """A map that was corrected where it lay would give way to the new one, which the next run would learn from."""
    maps = (output / OVERLAYS_DIR).resolve()
    return [
        row.problem(
            f"{row.findings} would be replaced by this run's own map",
            f"move it out of {output / OVERLAYS_DIR}",
            kind="findings among results",
        )
        for row in rows
        if row.findings and row.findings.resolve().is_relative_to(maps)
    ]


def _folds(rows: Sequence[CohortRow], outlined: CohortOutlines, recipe: Recipe) -> tuple[dict[str, str], list[Message]]:
    """Of the cases that have outlines, and the problems. The cases of a rare finding are spread over the folds."""
    has_folds = any(row.fold for row in rows)
    rows = [row for row in rows if row.image in outlined.by_image]
    shown = {(row.case, name) for row in rows for name, _ in outlined.by_image[row.image] if name}
    cases_of = Counter(name for _, name in shown)
    rarest = dict(sorted(shown, key=lambda pair: (-cases_of[pair[1]], pair)))
    if len(rarest) < 2:
        return {}, [
            f"it has outlines for {pluralise(len(rarest), 'case')}, and validation by patient needs two or more; "
            "name region files in a `findings` column, or give --clusters from `wsi-ipf findings discover`"
        ]
    if has_folds and not recipe.site_folds and not any(row.fold for row in rows):
        return {}, ["its `fold` column is empty for every case that has outlines; fill it in, or remove it"]
    one_class = dict.fromkeys(rarest, "outlined")
    count = min(recipe.folds, len(rarest))
    folds = make_folds(one_class, rows, count, recipe.seed, by_site=recipe.site_folds, strata=rarest)
    return folds.by_case, folds.problems


def _splits(
    findings_trainer: FindingsTrainer, cases: Sequence[str], folds: Mapping[str, str], different_patients: bool
) -> list[FindingsSplit]:
    """Every case is mapped by a model that it did not shape."""
    names = {fold: f"fold-{number}" for number, fold in enumerate(fold_names(folds), 1)}
    splits = []
    for fold, name in [*names.items(), (None, "all-cases")]:
        model = findings_trainer.task(
            f"{name}/findings", [case for case in folds if folds[case] != fold], for_use=fold is None
        )
        held_out = [case for case in cases if folds.get(case) == fold]
        splits.append(
            FindingsSplit(fold, held_out, model, map_task(model, held_out, different_patients) if held_out else None)
        )
    return splits


def _publish(publisher: Publisher, plan: FindingsPlan, artifact_cache: ArtifactCache) -> Results:
    models = [FindingsModel.of(artifact_cache.result(split.model)) for split in plan.splits]
    final, images = models[-1], _mapped(plan, artifact_cache, max((model.findings for model in models), key=len))
    tables = share_tables(images)
    fold_of = {case: split.fold for split in plan.splits for case in split.cases}
    tables["cases"]["fold"] = tables["cases"]["case"].map(fold_of)
    mapped_cases, coverage = tables["cases"], CaseCoverage(plan.store)
    tables["cases"] = coverage.annotate_cases(mapped_cases)
    source = "named clusters" if NAMED_CLUSTERS in plan.caveat_keys else "outlines"
    metrics = {
        "marks": list(plan.caveat_keys),
        "left_out": coverage.reasons,
        "folds": len(plan.splits) - 1,
        "unoutlined": "other" if final.training.knows_other else "unknown",
        **validation_metrics(images, plan.findings_trainer.outlined, final.training.knows_other, source),
    }
    if len({model.training.knows_other for model in models}) > 1:
        metrics["warnings"].append(
            "The folds disagree on whether tissue outside the outlines is a finding of its own, so their shares are "
            "not comparable. Say which with --unoutlined other or --unoutlined unknown."
        )
    settings = plan.findings_trainer.recipe.model_dump(
        mode="json", include={"preset", "seed", "folds", "tiling", "findings"}
    )
    places = [(entry.name, entry.path, entry.part) for entry in (*plan.store.entries, *plan.store.unread)]

    def write_pages(results: Results) -> None:
        shutil.copytree(final.path, publisher.stage / MODEL_DIR)
        maps = overlays_by_case(
            plan.store.view(), write_maps(publisher, images, plan.caveat_keys), mapped_cases["case"]
        )
        render_page(
            "findings.html",
            publisher.stage / REPORT_HTML,
            metrics=results.metrics,
            source=source,
            model=final,
            colours=finding_colours(images[0].findings),
            cases=mapped_cases.fillna({"fold": ""}).to_dict("records"),
            coverage=coverage,
            quality=quality_page_link(plan.store, publisher.folder),
            figures={slide: shown for of_case in maps.values() for slide, shown in of_case.items()},
        )

    return write_results(
        publisher,
        tables,
        metrics,
        result_rows=findings_result_rows,
        write_pages=write_pages,
        problems=plan.left_out,
        note_caveats=True,
        settings=settings,
        sources=[[task.key for task in plan.goals], places],
        lineage=final.artifact.lineage,
    )


def _mapped(plan: FindingsPlan, artifact_cache: ArtifactCache, findings: Sequence[str]) -> list[MappedImage]:
    images = []
    for split in plan.splits:
        if split.maps:
            view = plan.store.view(split.cases)
            calls = read_square_labels(artifact_cache.result(split.maps), view)
            images += [MappedImage(plan.store, e, findings, own) for e, own in zip(view.entries, calls, strict=True)]
    return sorted(images, key=lambda image: (image.entry.case, image.entry.name))
