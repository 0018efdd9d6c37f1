"""The leak guard. All scoring against labels goes through `score_held_out`."""

from collections.abc import Collection, Mapping

import numpy as np
from torch import Tensor

from wsi_ipf.errors import InputError
from wsi_ipf.files import read_json, write_json
from wsi_ipf.models.batches import digests_of, view_of
from wsi_ipf.models.features import read_bags
from wsi_ipf.models.trained import Scores, Trained
from wsi_ipf.progress import Update
from wsi_ipf.settings import Settings
from wsi_ipf.store import View
from wsi_ipf.workflow.artifacts import Artifact
from wsi_ipf.workflow.lineage import Lineage, require_unseen
from wsi_ipf.workflow.tasks import Context, Outcome, Step, Task

SCORES = "scores.json"


def require_patients(view: View) -> None:
    if synthetic := sorted({entry.case for entry in view.entries if entry.synthetic}):
        raise InputError(
            f"These cases hold synthetic patches, which are never scored as patients: {', '.join(synthetic[:20])}. "
            "Remove them; `train --pretrain` is the place for synthetic patches."
        )


def require_held_out(shaped_by: Lineage, view: View, different_patients: bool) -> None:
    require_patients(view)
    require_unseen(shaped_by, {case: part.lineage for case, part in view.by_case().items()}, different_patients)


def score_held_out(
    model: Trained,
    view: View,
    different_patients: bool,
    update: Update,
    bags: Mapping[str, Tensor] | None = None,
    fitted_on: Lineage | None = None,
) -> Scores:
    """The one exception: `fitted_on` stands in for the model's lineage, to overlook the pooled-gan arm's generators."""
    require_held_out(fitted_on or model.model.lineage, view, different_patients)
    return model.score(view, update, bags)


class ScoreJob(Settings):
    cases: tuple[str, ...]  # digests
    different_patients: bool
    leaking_generators: bool


def score_task(model: Task, cases: Collection[str], different_patients: bool, leaking_generators: bool) -> Task:
    job = ScoreJob(
        cases=digests_of(cases), different_patients=different_patients, leaking_generators=leaking_generators
    )
    inputs = {name: source for name, source in model.inputs.items() if name in ("store", "features")}
    return Task(f"{model.name}-scores", SCORE, job, {"model": model, **inputs}, model.run_seed)


def _score(context: Context, job: ScoreJob) -> Outcome:
    model, store, features = context.inputs["model"], context.inputs["store"], context.inputs.get("features")
    view = view_of(store, job.cases)
    bags = read_bags(features, view.by_case()) if features else None
    fitted_on = view_of(store, model.manifest["settings"]["cases"]).lineage if job.leaking_generators else None
    scores = score_held_out(
        Trained(model, context.device), view, job.different_patients, context.update, bags, fitted_on
    )
    write_json(context.folder / SCORES, {"patches": scores.patches.tolist(), "cases": scores.cases}, indent=None)
    return Outcome(model.lineage, {"patches": len(view)})


def read_scores(artifact: Artifact) -> Scores:
    written = read_json(artifact.path / SCORES)
    return Scores(np.array(written["patches"]), written["cases"], {})


SCORE = Step("scores", _score, version=1)
