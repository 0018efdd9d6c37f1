"""Scoring held-out cases, behind the leak guard."""

from collections.abc import Collection, Mapping

import numpy as np
from torch import Tensor

from wsi_ipf.core.files import read_json, write_json
from wsi_ipf.core.progress import ProgressCallback
from wsi_ipf.core.settings import Settings
from wsi_ipf.experiment.leak_guard import require_held_out
from wsi_ipf.pathology.classifiers.clinical import load_clinical_model, read_saved_covariates
from wsi_ipf.pathology.classifiers.features import read_bags
from wsi_ipf.pathology.classifiers.finetune import FineTuneJob
from wsi_ipf.pathology.classifiers.kinds import get_model_kind
from wsi_ipf.pathology.classifiers.model import SavedModel
from wsi_ipf.pathology.classifiers.predictor import Predictor, Scores, slide_means
from wsi_ipf.pathology.cost import CostModel
from wsi_ipf.pathology.store import View
from wsi_ipf.pathology.store.cases import case_lineages, hash_case_ids, open_view
from wsi_ipf.workflow.artifact_cache import ArtifactCache
from wsi_ipf.workflow.artifacts import Artifact
from wsi_ipf.workflow.lineage import Lineage
from wsi_ipf.workflow.tasks import Cost, Step, Task, TaskContext, TaskResult

SCORES = "scores.json"


def score_held_out(
    model: Predictor,
    view: View,
    different_patients: bool,
    update: ProgressCallback,
    bags: Mapping[str, Tensor] | None = None,
    fitted_on: Lineage | None = None,
) -> Scores:
    """The one exception: `fitted_on` stands in for the model's lineage, to overlook a leaking arm's generators."""
    require_held_out(fitted_on or model.model.artifact.lineage, case_lineages(view), different_patients)
    return model.score(view, update, bags)


class ScoreJob(Settings):
    cases: tuple[str, ...]  # digests
    different_patients: bool
    leaking_generators: bool


def score_task(model: Task, cases: Collection[str], different_patients: bool, leaking_generators: bool) -> Task:
    job = ScoreJob(
        cases=hash_case_ids(cases), different_patients=different_patients, leaking_generators=leaking_generators
    )
    inputs = {name: source for name, source in model.inputs.items() if name in ("store", "features", "covariates")}
    return Task(f"{model.name}-scores", SCORE, job, {"model": model, **inputs}, model.run_seed)


def _score_fold(context: TaskContext, job: ScoreJob) -> TaskResult:
    model, store, features = (
        SavedModel.of(context.inputs["model"]),
        context.inputs["store"],
        context.inputs.get("features"),
    )
    view = open_view(store, job.cases)
    bags = read_bags(features, view) if features else None
    fitted_on = open_view(store, model.job.cases).lineage if job.leaking_generators else None
    clinical = load_clinical_model(model)
    if clinical and not features:
        require_held_out(model.artifact.lineage, case_lineages(view), job.different_patients)
        scores = _undecided(view, len(model.job.classes.names))
    else:
        trained = Predictor(model, context.device)
        scores = score_held_out(trained, view, job.different_patients, context.update, bags, fitted_on)
    if clinical:
        covariates = read_saved_covariates(context.inputs["covariates"], scores.cases)
        scores = scores._replace(cases=clinical.probabilities(covariates, scores.cases))
    cases = {case: probabilities.tolist() for case, probabilities in scores.cases.items()}
    write_json(context.folder / SCORES, {"patches": scores.patches.tolist(), "cases": cases}, indent=None)
    return TaskResult(model.artifact.lineage, {"patches": len(view)})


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


def with_slide_scores(scores: Scores, view: View, task: Task, artifact_cache: ArtifactCache) -> Scores:
    """Add to a finished task's scores the score that each of its slides would get alone.

    They are not kept with the others, as slides can be renamed, and a small model of fixed features takes no time.
    """
    model = SavedModel.of(artifact_cache.result(task.inputs["model"]))
    if get_model_kind(model.job.pooling).frozen_encoder:
        bags = read_bags(artifact_cache.result(task.inputs["features"]), view)
        slides = Predictor(model, "cpu").slide_probabilities(view, bags, scores.patches)
    else:
        slides = slide_means(view, scores.patches)
    if clinical := load_clinical_model(model):
        slides = clinical.slide_probabilities(
            read_saved_covariates(artifact_cache.result(task.inputs["covariates"]), scores.cases), slides
        )
    return scores._replace(slides=slides)


def _scoring_cost(task: Task, job: ScoreJob, costs: CostModel) -> Cost:
    """Return the cost of scoring a fold. Only a fine-tuned network has to encode its patches."""
    model = task.inputs["model"].settings
    if not (isinstance(model, FineTuneJob) and model.backbone):
        return Cost()
    return Cost(seconds=costs.count_patches(job.cases) * costs.forward_seconds(model.backbone.encoder))


SCORE = Step("scores", _score_fold, version=1, cost=_scoring_cost)
