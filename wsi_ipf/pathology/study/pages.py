"""A study's overlays and report."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from wsi_ipf.experiment.plots import write_plot
from wsi_ipf.pathology.overlay.figures import maps_side_by_side
from wsi_ipf.pathology.overlay.folder import write_overlays
from wsi_ipf.pathology.overlay.scored import scored_slides
from wsi_ipf.pathology.report.page import Scored, patch_strip, write_report
from wsi_ipf.pathology.store import Store, View
from wsi_ipf.pathology.store.coverage import Coverage
from wsi_ipf.pathology.study.plan import Plan, Run
from wsi_ipf.pathology.study.prepared import Study
from wsi_ipf.pathology.synthesis.audit.run import pictures
from wsi_ipf.workflow.shelf import Shelf

Tables = dict[Run, pd.DataFrame]


def write_pages(
    study: Study,
    cases: Tables,
    by_slide: Tables,
    patches: Tables,
    metrics: Mapping[str, Any],
    settings: Mapping[str, Any],
) -> None:
    plan, store = study.plan, Store.of(study.plan.shared.store)
    # The paper sets the primary arm beside the plainest that it is meant to improve on.
    runs = [*map(plan.run_of, plan.primary.arm.compared_with[-1:]), plan.primary]
    shown = {plan.name_of(run): run for run in runs if run in patches}
    first_repeat = {name: patches[run].query("repeat == 1") for name, run in shown.items()}
    coverage = Coverage(store)
    slides = {
        name: scored_slides(
            store,
            plan.shared.classes,
            coverage.noted_in(cases[run].query("repeat == 1")),
            by_slide[run].query("repeat == 1"),
            first_repeat[name],
        )
        for name, run in shown.items()
    }
    primary = plan.name_of(plan.primary)
    repeat = ", in its first repeat" if cases[plan.primary]["repeat"].max() > 1 else ""
    model = f"the {primary} arm ({plan.primary.arm.in_plain_words}){repeat}"
    overlays = write_overlays(study.publisher, slides[primary], metrics["marks"], model, coverage)
    named_cases = pd.concat(table.assign(name=plan.name_of(run)) for run, table in cases.items())
    maps = maps_side_by_side(slides)
    write_report(
        "study.html",
        study.publisher.stage,
        metrics,
        Scored(
            store.view(), named_cases, by_slide[plan.primary].query("repeat == 1"), first_repeat, overlays, coverage
        ),
        settings=settings,
        arms=plan.recipe.chosen_arms,
        maps=maps and write_plot(study.publisher.stage, "maps", maps, metrics["marks"], "jpeg"),
        slide_um=store.view().where(lambda entry: entry.kind == "slide").patch_um,
        backbones=[backbone.settings for backbone in plan.shared.backbones.values()],
        features=plan.shared.given_features,
        scales=plan.shared.scale_notes,
        encoder=plan.shared.encoder,
        fold_count=named_cases["fold"].nunique(),
        **_synthetic_pictures(plan, store, study.shelf),
    )


def _synthetic_pictures(plan: Plan, store: Store, shelf: Shelf) -> dict[str, Any]:
    """Of the first fold's generators, or of the received set."""
    shared = plan.shared
    if shared.received:
        synthetic = shared.received.view
    elif shared.synthetic_sets:
        synthetic = Store.of(shelf.result(next(iter(shared.synthetic_sets.values())))).view()
    else:
        return {"generator_px": None, "strips": {}, "audit_pictures": None}
    strips = {}
    for name, cases in () if plan.audits else shared.by_class(list(shared.class_of)).items():
        of_class = View.joined(
            [part for part in synthetic.by_case().values() if shared.classes.name_of(part.entries[0].label) == name]
        )
        strips[f"{name}, real"] = patch_strip(store.view(cases), synthetic.size)
        strips[f"{name}, synthetic"] = patch_strip(of_class, synthetic.size)
    audited = pictures(shelf.result(next(iter(plan.audits.values()))).path) if plan.audits else None
    return {"generator_px": synthetic.size, "strips": strips, "audit_pictures": audited}
