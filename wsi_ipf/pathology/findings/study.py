"""`findings study`: learning findings from the slides that have outlines, and mapping every slide."""

import shutil
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from wsi_ipf.core.digests import digest
from wsi_ipf.core.errors import refuse
from wsi_ipf.core.listing import grouped
from wsi_ipf.core.progress import SILENT, Reporter, counted
from wsi_ipf.experiment.folds import FOLDS_BESIDE_SITES, choose_folds, fold_names, site_folds, stratified_folds
from wsi_ipf.experiment.guard import require_separate
from wsi_ipf.experiment.pages import render
from wsi_ipf.experiment.publishing import Publisher, looks_warning, publishing
from wsi_ipf.experiment.results import (
    CASES,
    METRICS,
    MODEL,
    OVERLAYS,
    REPORT,
    RESULTS,
    Results,
    with_note,
    write_metrics,
    write_tables,
)
from wsi_ipf.experiment.results_table import write_results
from wsi_ipf.pathology.cohort.table import Row, caseless_problems, read_cohort
from wsi_ipf.pathology.findings import mapped
from wsi_ipf.pathology.findings.features import squares_task
from wsi_ipf.pathology.findings.inputs import STORE, Request
from wsi_ipf.pathology.findings.learning import Teacher
from wsi_ipf.pathology.findings.mapped import MappedImage, share_tables
from wsi_ipf.pathology.findings.mapping import map_task, read_calls
from wsi_ipf.pathology.findings.maps import colours_of, write_maps
from wsi_ipf.pathology.findings.names import NamedClusters
from wsi_ipf.pathology.findings.outlines import Outlined, read_outlines
from wsi_ipf.pathology.findings.record import FindingsModel
from wsi_ipf.pathology.findings.validation import findings_results, validated
from wsi_ipf.pathology.recipe.settings import Recipe
from wsi_ipf.pathology.report.overlays import overlays_by_case
from wsi_ipf.pathology.store import Store
from wsi_ipf.pathology.store.coverage import Coverage
from wsi_ipf.pathology.store.patients import patients_in
from wsi_ipf.pathology.store.quality_page import quality_link
from wsi_ipf.pathology.store.uniformity import training_problems
from wsi_ipf.workflow.artifacts import versions
from wsi_ipf.workflow.board import WORK
from wsi_ipf.workflow.machines import Machines
from wsi_ipf.workflow.runner import open_runner
from wsi_ipf.workflow.shelf import Shelf
from wsi_ipf.workflow.tasks import Task

KIND = "findings study"
RESULT_NAMES = (f"{mapped.SLIDES}.csv", CASES, METRICS, RESULTS, REPORT, OVERLAYS, MODEL)
NAMED_CLUSTERS = "named-clusters"  # a mark


class Split(NamedTuple):
    fold: str | None  # None for the final model, which maps the cases that have no outlines
    cases: list[str]  # that it maps
    model: Task
    maps: Task | None


@dataclass(frozen=True)
class Plan:
    store: Store
    teacher: Teacher
    splits: list[Split]  # the final model's is last
    marks: tuple[str, ...]
    left_out: list[str]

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
    table, request = Path(cohort), Request.of(output, arguments)
    recipe, named = request.recipe, NamedClusters.read(Path(clusters)) if clusters else None
    rows, problems = read_cohort(table, labelled=False, check_files=False)
    inspection, unreadable = request.inspected(rows)
    problems += caseless_problems(rows) + unreadable + _among_results(rows, request.output)
    if recipe.site_folds and any(row.fold for row in rows):
        problems.append(FOLDS_BESIDE_SITES)
    if not named:
        outlined, unusable = read_outlines(inspection.sources, recipe.findings.ignore)
        problems += unusable or _folds(rows, outlined, recipe)[1]
    refuse(problems, table)

    machines, backbone = Machines.chosen(request.devices, request.scheduler), request.backbone()
    with publishing(request.output, KIND, RESULT_NAMES, reporter, scratch=(STORE, WORK)) as publisher:
        tiled = request.tiled(inspection, publisher.reporter, before_replacing=publisher.withdraw)
        view = tiled.store.view()
        require_separate(patients_in(view), different_patients)
        if named:
            outlined = named.outlines_on(view.entries)
            recipe = recipe.model_copy(
                update={"findings": recipe.findings.model_copy(update={"unoutlined": "unknown"})}
            )
        outlined = outlined.on(view.entries)
        for notice in grouped(outlined.notices):
            publisher.reporter.say(notice)
        folds, problems = _folds(rows, outlined, recipe)
        refuse(problems + training_problems(view), table)

        assert tiled.store.artifact
        teacher = Teacher(squares_task(tiled.store.artifact, backbone, recipe.findings.input_px), outlined, recipe)
        if named:
            teacher = replace(teacher, marks=(NAMED_CLUSTERS,))
        marks = (*recipe.marks, *teacher.marks, *(["different-patients"] if different_patients else []))
        splits = _splits(teacher, list(view.by_case()), folds, different_patients)
        plan = Plan(tiled.store, teacher, splits, marks, tiled.failures + tiled.empty)
        shelf = Shelf(request.output / WORK, publisher.reporter)
        shelf.check(splits[-1].model, every_byte=True)  # model/ is copied from it
        with open_runner(shelf, machines) as runner:
            runner.run(plan.goals)
        return _publish(publisher, plan, shelf)


def _among_results(rows: Sequence[Row], output: Path) -> list[str]:
    """A map that was corrected where it lay would give way to the new one, which the next run would learn from."""
    maps = (output / OVERLAYS).resolve()
    return [
        f"{row.place}: {row.findings} would be replaced by this run's own map; move it out of {output / OVERLAYS}"
        for row in rows
        if row.findings and row.findings.resolve().is_relative_to(maps)
    ]


def _folds(rows: Sequence[Row], outlined: Outlined, recipe: Recipe) -> tuple[dict[str, str], list[str]]:
    """Of the cases that have outlines, and the problems. The cases of a rare finding are spread over the folds."""
    has_folds = any(row.fold for row in rows)
    rows = [row for row in rows if row.image in outlined.by_image]
    shown = {(row.case, name) for row in rows for name, _ in outlined.by_image[row.image] if name}
    cases_of = Counter(name for _, name in shown)
    rarest = dict(sorted(shown, key=lambda pair: (-cases_of[pair[1]], pair)))
    if len(rarest) < 2:
        return {}, [
            f"it has outlines for {counted(len(rarest), 'case')}, and validation by patient needs two or more; "
            "name region files in a `findings` column, or give --clusters from `wsi-ipf findings discover`"
        ]
    alike, count = dict.fromkeys(rarest, "outlined"), min(recipe.folds, len(rarest))
    if recipe.site_folds:
        return site_folds(alike, [(row.case, row.site) for row in rows], count)
    if has_folds and not any(row.fold for row in rows):
        return {}, ["its `fold` column is empty for every case that has outlines; fill it in, or remove it"]
    if has_folds:
        return choose_folds(alike, [(row.case, row.fold) for row in rows], count, recipe.seed)
    return stratified_folds(rarest, count, recipe.seed), []


def _splits(teacher: Teacher, cases: Sequence[str], folds: Mapping[str, str], different_patients: bool) -> list[Split]:
    """Every case is mapped by a model that it did not shape."""
    names = {fold: f"fold-{number}" for number, fold in enumerate(fold_names(folds), 1)}
    splits = []
    for fold, name in [*names.items(), (None, "all-cases")]:
        model = teacher.task(f"{name}/findings", [case for case in folds if folds[case] != fold], for_use=fold is None)
        held_out = [case for case in cases if folds.get(case) == fold]
        splits.append(Split(fold, held_out, model, map_task(model, held_out, different_patients) if held_out else None))
    return splits


def _publish(publisher: Publisher, plan: Plan, shelf: Shelf) -> Results:
    models = [FindingsModel.of(shelf.result(split.model)) for split in plan.splits]
    final, images = models[-1], _mapped(plan, shelf, max((model.findings for model in models), key=len))
    tables = share_tables(images)
    fold_of = {case: split.fold for split in plan.splits for case in split.cases}
    tables[mapped.CASES]["fold"] = tables[mapped.CASES]["case"].map(fold_of)
    mapped_cases, coverage = tables[mapped.CASES], Coverage(plan.store)
    tables[mapped.CASES] = coverage.noted_in(mapped_cases)
    write_tables(publisher.stage, tables)
    source = "named clusters" if NAMED_CLUSTERS in plan.marks else "outlines"
    metrics = {
        "marks": list(plan.marks),
        "left_out": coverage.reasons,
        "earlier_looks": publisher.count_look(),
        "folds": len(plan.splits) - 1,
        "unoutlined": "other" if final.training.knows_other else "unknown",
        **validated(images, plan.teacher.outlined, final.training.knows_other, source),
    }
    if len({model.training.knows_other for model in models}) > 1:
        metrics["warnings"].append(
            "The folds disagree on whether tissue outside the outlines is a finding of its own, so their shares are "
            "not comparable. Say which with --unoutlined other or --unoutlined unknown."
        )
    metrics["warnings"] += looks_warning(metrics["earlier_looks"])
    tables[mapped.CASES] = with_note(tables[mapped.CASES], plan.marks)  # only now, as a note makes no new look
    write_tables(publisher.stage, tables)
    settings = plan.teacher.recipe.model_dump(mode="json", include={"preset", "seed", "folds", "tiling", "findings"})
    places = [(entry.name, entry.path, entry.part) for entry in (*plan.store.entries, *plan.store.unread)]
    key = digest([task.key for task in plan.goals], places, metrics, settings, versions())
    if not publisher.is_current(key):
        write_metrics(publisher.stage, metrics)
        write_results(publisher.stage, findings_results(metrics), metrics)
        shutil.copytree(final.path, publisher.stage / MODEL)
        maps = overlays_by_case(plan.store.view(), write_maps(publisher, images, plan.marks), mapped_cases["case"])
        render(
            "findings.html",
            publisher.stage / REPORT,
            metrics=metrics,
            source=source,
            model=final,
            colours=colours_of(images[0].findings),
            cases=mapped_cases.fillna({"fold": ""}).to_dict("records"),
            coverage=coverage,
            quality=quality_link(plan.store, publisher.folder),
            figures={slide: shown for of_case in maps.values() for slide, shown in of_case.items()},
        )
        publisher.publish(key, settings, final.artifact.lineage)
    return Results(publisher.folder, tables, metrics, plan.left_out, plan.marks)


def _mapped(plan: Plan, shelf: Shelf, findings: Sequence[str]) -> list[MappedImage]:
    images = []
    for split in plan.splits:
        if split.maps:
            view = plan.store.view(split.cases)
            calls = read_calls(shelf.result(split.maps), view)
            images += [MappedImage(plan.store, e, findings, own) for e, own in zip(view.entries, calls, strict=True)]
    return sorted(images, key=lambda image: (image.entry.case, image.entry.name))
