"""Scoring held-out cases, behind the leak guard."""

from collections.abc import Collection, Mapping

import numpy as np
from torch import Tensor

from wsi_ipf.core.files import read_json, write_json
from wsi_ipf.core.progress import Update
from wsi_ipf.core.settings import Settings
from wsi_ipf.experiment.guard import require_held_out
from wsi_ipf.pathology.classifiers.clinical.regression import clinical_of
from wsi_ipf.pathology.classifiers.clinical.tasks import covariates_of
from wsi_ipf.pathology.classifiers.features import read_bags
from wsi_ipf.pathology.classifiers.record import Model
from wsi_ipf.pathology.classifiers.trained import Scores, Trained, slide_means
from wsi_ipf.pathology.store import View
from wsi_ipf.pathology.store.patients import patients_in
from wsi_ipf.pathology.store.selection import digests_of, view_of
from wsi_ipf.workflow.artifacts import Artifact
from wsi_ipf.workflow.lineage import Lineage
from wsi_ipf.workflow.shelf import Shelf
from wsi_ipf.workflow.tasks import Context, Outcome, Step, Task

SCORES = "scores.json"


def score_held_out(
    model: Trained,
    view: View,
    different_patients: bool,
    update: Update,
    bags: Mapping[str, Tensor] | None = None,
    fitted_on: Lineage | None = None,
) -> Scores:
    """The one exception: `fitted_on` stands in for the model's lineage, to overlook a leaking arm's generators."""
    require_held_out(fitted_on or model.model.artifact.lineage, patients_in(view), different_patients)
    return model.score(view, update, bags)


class ScoreJob(Settings):
    cases: tuple[str, ...]  # digests
    different_patients: bool
    leaking_generators: bool


def score_task(model: Task, cases: Collection[str], different_patients: bool, leaking_generators: bool) -> Task:
    job = ScoreJob(
        cases=digests_of(cases), different_patients=different_patients, leaking_generators=leaking_generators
    )
    inputs = {name: source for name, source in model.inputs.items() if name in ("store", "features", "covariates")}
    return Task(f"{model.name}-scores", SCORE, job, {"model": model, **inputs}, model.run_seed)


def _score(context: Context, job: ScoreJob) -> Outcome:
    model, store, features = Model.of(context.inputs["model"]), context.inputs["store"], context.inputs.get("features")
    view = view_of(store, job.cases)
    bags = read_bags(features, view.by_case()) if features else None
    fitted_on = view_of(store, model.job.cases).lineage if job.leaking_generators else None
    clinical = clinical_of(model)
    if clinical and not features:
        require_held_out(model.artifact.lineage, patients_in(view), job.different_patients)
        scores = _undecided(view, len(model.job.classes.names))
    else:
        trained = Trained(model, context.device)
        scores = score_held_out(trained, view, job.different_patients, context.update, bags, fitted_on)
    if clinical:
        covariates = covariates_of(context.inputs["covariates"], scores.cases)
        scores = scores._replace(cases=clinical.probabilities(covariates, scores.cases))
    cases = {case: probabilities.tolist() for case, probabilities in scores.cases.items()}
    write_json(context.folder / SCORES, {"patches": scores.patches.tolist(), "cases": cases}, indent=None)
    return Outcome(model.artifact.lineage, {"patches": len(view)})


def _undecided(view: View, classes: int) -> Scores:
    """What the slides say to a model that does not look at them."""
    even = np.full(classes, 1 / classes)
    return Scores(np.tile(even, (len(view), 1)), dict.fromkeys(view.by_case(), even), {})


def read_scores(artifact: Artifact) -> Scores:
    written = read_json(artifact.path / SCORES)
    patches, cases = np.array(written["patches"]), np.array(list(written["cases"].values()))
    if patches.ndim == 1:  # version 0.1 kept the second class's alone
        patches, cases = (np.column_stack([1 - second, second]) for second in (patches, cases))
    return Scores(patches, dict(zip(written["cases"], cases, strict=True)), {})


def with_slide_scores(scores: Scores, view: View, task: Task, shelf: Shelf) -> Scores:
    """Add to a finished task's scores the score that each of its slides would get alone.

    They are not kept with the others, as slides can be renamed, and a small model of fixed features takes no time.
    """
    model = Model.of(shelf.result(task.inputs["model"]))
    if model.job.pooling:
        bags = read_bags(shelf.result(task.inputs["features"]), view.by_case())
        slides = Trained(model, "cpu").slide_probabilities(view, bags, scores.patches)
    else:
        slides = slide_means(view, scores.patches)
    if clinical := clinical_of(model):
        slides = clinical.slide_probabilities(
            covariates_of(shelf.result(task.inputs["covariates"]), scores.cases), slides
        )
    return scores._replace(slides=slides)


SCORE = Step("scores", _score, version=1)
