"""Scoring held-out cases, behind the leak guard."""

from collections.abc import Callable, Collection, Mapping
from functools import cache, partial

import numpy as np
from torch import Tensor

from wsi_ipf.core.files import read_json, write_json
from wsi_ipf.core.progress import ProgressCallback
from wsi_ipf.core.settings import Settings
from wsi_ipf.experiment.leak_guard import require_held_out
from wsi_ipf.pathology.classifiers.clinical import load_clinical_model, read_saved_covariates
from wsi_ipf.pathology.classifiers.features import read_bags
from wsi_ipf.pathology.classifiers.finetune import FineTuneJob
from wsi_ipf.pathology.classifiers.head_cost import head_scoring_seconds
from wsi_ipf.pathology.classifiers.kinds import get_model_kind
from wsi_ipf.pathology.classifiers.model import ModelJob, SavedModel
from wsi_ipf.pathology.classifiers.predictor import Predictor, Scores, slide_means
from wsi_ipf.pathology.classifiers.tokens import (
    TOKEN_LOGITS_FILE,
    TokenLogits,
    TokenReader,
    read_token_logits,
    score_token_features,
    token_features_file,
    write_token_logits,
)
from wsi_ipf.pathology.cost import CostModel
from wsi_ipf.pathology.store import View
from wsi_ipf.pathology.store.cases import case_lineages, hash_case_ids, open_view
from wsi_ipf.workflow.artifact_cache import ArtifactCache
from wsi_ipf.workflow.artifacts import Artifact
from wsi_ipf.workflow.lineage import Lineage
from wsi_ipf.workflow.tasks import Cost, Step, Task, TaskContext, TaskResult

SCORES = "scores.json"


class ScoreJob(Settings):
    """The settings of a task that scores one fold's held-out cases."""

    cases: tuple[str, ...]  # digests
    different_patients: bool
    leaking_generators: bool


def score_task(model: Task, cases: Collection[str], different_patients: bool, leaking_generators: bool) -> Task:
    """Return the task that scores held-out cases with the model that another task fits.

    Args:
        model: The task that fits the model. Its store, features and covariates are used here too.
        cases: The ids of the held-out cases.
        different_patients: Whether the leak guard lets a match by id or by a near copy pass.
        leaking_generators: Whether the arm declares that its generators saw these cases.
    """
    job = ScoreJob(
        cases=hash_case_ids(cases), different_patients=different_patients, leaking_generators=leaking_generators
    )
    inputs = {name: source for name, source in model.inputs.items() if name in ("store", "features", "covariates")}
    return Task(f"{model.name}-scores", SCORE, job, {"model": model, **inputs}, model.run_seed)


def _score_fold(context: TaskContext, job: ScoreJob) -> TaskResult:
    """Score the held-out cases, and write the probabilities of their patches and of each case."""
    model = SavedModel.from_artifact(context.inputs["model"])
    store = context.inputs["store"]
    features = context.inputs.get("features")
    view = open_view(store, job.cases)
    bags = read_bags(features, view) if features else None
    fitted_on = open_view(store, model.job.cases).lineage if job.leaking_generators else None
    clinical = load_clinical_model(model)
    if clinical and not features:  # the covariates alone decide
        require_held_out(model.artifact.lineage, case_lineages(view), job.different_patients)
        scores = _uniform_scores(view, len(model.job.classes.names))
    else:
        predictor = Predictor(model, context.device)
        scores = score_held_out(predictor, view, job.different_patients, context.progress, bags, fitted_on)
    if clinical:
        covariates = read_saved_covariates(context.inputs["covariates"], scores.cases)
        scores = scores._replace(cases=clinical.probabilities(covariates, scores.cases))
    cases = {case: probabilities.tolist() for case, probabilities in scores.cases.items()}
    write_json(context.folder / SCORES, {"patches": scores.patches.tolist(), "cases": cases}, indent=None)
    if scores.tokens:
        write_token_logits(context.folder, view, scores.tokens)
    return TaskResult(model.artifact.lineage, {"patches": len(view)})


def score_held_out(
    predictor: Predictor,
    view: View,
    different_patients: bool,
    progress: ProgressCallback,
    bags: Mapping[str, Tensor] | None = None,
    fitted_on: Lineage | None = None,
) -> Scores:
    """Score cases after the leak guard has checked that none of them shaped the model.

    Args:
        predictor: The loaded model.
        view: The held-out cases.
        different_patients: Whether a match by id or by a near copy may pass.
        progress: Called with the patches done and their total.
        bags: Each case's features, if a study has encoded them already.
        fitted_on: Replaces the model's lineage. Only a leaking arm gives it, so that its generators are overlooked.

    Raises:
        LeakError: If one of the cases shaped the model.
    """
    require_held_out(fitted_on or predictor.model.artifact.lineage, case_lineages(view), different_patients)
    return predictor.score(view, progress, bags)


def _uniform_scores(view: View, classes: int) -> Scores:
    """Return equal probabilities for every class, as the tissue's scores of a model that does not see it."""
    uniform = np.full(classes, 1 / classes)
    return Scores(np.tile(uniform, (len(view), 1)), dict.fromkeys(view.by_case(), uniform), distances={})


def _scoring_cost(task: Task, job: ScoreJob, costs: CostModel) -> Cost:
    """Return the cost of scoring a fold. Only a fine-tuned network has to encode its patches."""
    model = task.inputs["model"].settings
    if "features" in task.inputs and isinstance(model, ModelJob):
        return Cost(seconds=head_scoring_seconds(model, costs.count_patches(job.cases), costs))
    if not (isinstance(model, FineTuneJob) and model.backbone):
        return Cost()
    return Cost(seconds=costs.count_patches(job.cases) * costs.forward_seconds(model.backbone.encoder))


SCORE = Step("scores", _score_fold, version=1, cost=_scoring_cost)


def read_scores(artifact: Artifact) -> Scores:
    """Read the probabilities of patches and cases that a `score_task` wrote."""
    written = read_json(artifact.path / SCORES)
    patches = np.array(written["patches"])
    cases = np.array(list(written["cases"].values()))
    if patches.ndim == 1:  # version 0.1 kept only the second class's probability
        patches = np.column_stack([1 - patches, patches])
        cases = np.column_stack([1 - cases, cases])
    return Scores(patches, dict(zip(written["cases"], cases, strict=True)), distances={})


def with_slide_scores(scores: Scores, view: View, task: Task, artifact_cache: ArtifactCache) -> Scores:
    """Add to a finished task's scores the score that each of its slides would get alone.

    They are not kept with the others, as slides can be renamed, and a small model of fixed features takes no time.
    """
    model = SavedModel.from_artifact(artifact_cache.result(task.inputs["model"]))
    if get_model_kind(model.job.pooling).frozen_encoder:
        bags = read_bags(artifact_cache.result(task.inputs["features"]), view)
        slides = Predictor(model, "cpu").slide_probabilities(view, bags, scores.patches)
    else:
        slides = slide_means(view, scores.patches, model.job.ignores_glass)
    if clinical := load_clinical_model(model):
        covariates = read_saved_covariates(artifact_cache.result(task.inputs["covariates"]), scores.cases)
        slides = clinical.slide_probabilities(covariates, slides)
    return scores._replace(slides=slides)


def token_readers(view: View, task: Task, artifact_cache: ArtifactCache) -> dict[str, TokenReader]:
    """Return, by the slide's name, a function that gives its token logits under a finished scoring task.

    Nothing is read until a map has to be drawn. Slides whose tokens were not kept, as by version 0.2, are left out.
    """
    folder = artifact_cache.result(task).path
    if (folder / TOKEN_LOGITS_FILE).exists():
        return _readers_by_name(view, partial(read_token_logits, folder))
    if "features" not in task.inputs:
        return {}
    features = artifact_cache.result(task.inputs["features"]).path
    model = SavedModel.from_artifact(artifact_cache.result(task.inputs["model"]))

    def score_case(case: str) -> dict[int, TokenLogits]:
        return score_token_features(token_features_file(features, case), Predictor(model, "cpu").head)

    readers: dict[str, TokenReader] = {}
    for case, case_view in view.by_case().items():
        if token_features_file(features, case).exists():
            readers |= _readers_by_name(case_view, partial(score_case, case))
    return readers


def _readers_by_name(view: View, read_all: Callable[[], Mapping[int, TokenLogits]]) -> dict[str, TokenReader]:
    """Return a reader for each of the view's images, given a function that returns all their logits by index."""
    read_once = cache(read_all)

    def read(index: int) -> TokenLogits | None:
        return read_once().get(index)

    return {entry.name: partial(read, index) for index, entry in enumerate(view.entries)}
