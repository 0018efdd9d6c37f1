"""The report of a prediction: one file, which stays small enough to mail however many cases it has."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from wsi_ipf.core.progress import counted
from wsi_ipf.experiment.pages import render
from wsi_ipf.experiment.publishing import Publisher
from wsi_ipf.experiment.results import REPORT
from wsi_ipf.pathology.classifiers.card import evidence_of, marks_of, shown_of
from wsi_ipf.pathology.classifiers.trained import Scores, Trained
from wsi_ipf.pathology.prediction.covariates import CaseValues
from wsi_ipf.pathology.prediction.reasons.alike import TrainingPatches
from wsi_ipf.pathology.prediction.reasons.cases import Detail, Explainer, ShownCase
from wsi_ipf.pathology.prediction.reasons.caveats import WARNINGS
from wsi_ipf.pathology.prediction.reasons.pictures import BLUE, ORANGE
from wsi_ipf.pathology.report.overlays import overlays_by_case
from wsi_ipf.pathology.report.tables import whole_slides
from wsi_ipf.pathology.store import Store
from wsi_ipf.pathology.store.coverage import Coverage
from wsi_ipf.pathology.store.quality_page import quality_link

PICTURE_BYTES, PATCH_BYTES = 8_500_000, 5_500_000  # the overlays get what the patches leave
FEW_CASES, OF_FEW, OF_MANY = 12, Detail(side=224, alike=2), Detail(side=144, alike=1)


@dataclass(frozen=True)
class Prediction:
    trained: Trained
    store: Store
    scores: Scores  # of the tissue alone
    values: CaseValues
    tables: Mapping[str, pd.DataFrame]
    overlays: Sequence[Path]


def write_prediction_report(publisher: Publisher, predicted: Prediction, training: TrainingPatches | str) -> None:
    """`training` may be the sentence that says why no training patches can be shown."""
    model, view, tables = predicted.trained.model, predicted.store.view(), predicted.tables
    searched = None if isinstance(training, str) else training
    explainer = Explainer(predicted.trained, predicted.store, predicted.scores, predicted.values, searched)
    cases = [explainer.described(row) for row in tables["cases"].to_dict("records") if row["patches"]]
    doubtful_first = sorted(cases, key=_certainty)
    detail, spent, illustrated = OF_FEW if len(cases) <= FEW_CASES else OF_MANY, 0, set()
    with publisher.reporter.working(f"Explaining {counted(len(cases), 'case')}") as update:
        for case in doubtful_first:
            if spent < PATCH_BYTES:
                explainer.illustrate(case, detail)
                illustrated.add(case.name)
                spent += case.picture_bytes
            update(len(illustrated), len(cases))
    evidence = evidence_of(model)
    render(
        "prediction.html",
        publisher.stage / REPORT,
        classes=model.job.classes,
        marks=predicted.values.marks_with([*marks_of(model), *(evidence["marks"] if evidence else ())]),
        evidence=evidence,
        cases=cases,
        warned={mark: own for mark in WARNINGS.values() if (own := [case for case in cases if mark in case.warnings])},
        illustrated=illustrated,
        coverage=Coverage(predicted.store),
        slides={case: own.to_dict("records") for case, own in whole_slides(tables["slides"], view).groupby("case")},
        overlays=overlays_by_case(
            view, predicted.overlays, [case.name for case in doubtful_first], PICTURE_BYTES - spent
        ),
        quality=quality_link(predicted.store, publisher.folder),
        orange=ORANGE,
        blue=BLUE,
        method=explainer.looker.method,
        searched=searched,
        why_no_training=None if searched else training,
        **shown_of(model),
    )


def _certainty(case: ShownCase) -> tuple[bool, float]:
    return not case.warnings, case.probabilities[case.call] - case.probabilities[case.rival]
