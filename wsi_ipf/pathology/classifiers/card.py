"""The page that travels with a model. It names no case."""

from collections.abc import Mapping
from typing import Any

from wsi_ipf.core.files import read_json, write_json
from wsi_ipf.experiment.guard import unchecked_marks
from wsi_ipf.experiment.marks import RECEIVED_SET
from wsi_ipf.experiment.pages import render
from wsi_ipf.experiment.results import METRICS, MODEL
from wsi_ipf.pathology.classifiers.clinical.regression import clinical_of
from wsi_ipf.pathology.classifiers.record import Model
from wsi_ipf.workflow.artifacts import kind_of

CARD, EVIDENCE = "model_card.html", "evidence.json"
EVIDENCE_KEYS = ("finding", "warnings", "marks", "model")


def write_card(model: Model, metrics: Mapping[str, Any] | None = None) -> None:
    """`metrics` are those of the study that made the model. What the card shows of them is kept for its exports."""
    evidence = {key: metrics[key] for key in EVIDENCE_KEYS if key in metrics} if metrics else None
    if evidence:
        write_json(model.path / EVIDENCE, evidence)
    render("card.html", model.path / CARD, metrics=evidence, versions=model.artifact.versions, **shown_of(model))


def evidence_of(model: Model) -> Mapping[str, Any] | None:
    """The metrics behind its card. Version 0.1 kept them only in the study's folder."""
    if (model.path / EVIDENCE).is_file():
        return read_json(model.path / EVIDENCE)
    folder = model.path.resolve()
    in_study = folder.name == MODEL and kind_of(folder.parent) == "study" and (folder.parent / METRICS).is_file()
    return read_json(folder.parent / METRICS) if in_study else None


def marks_of(model: Model) -> tuple[str, ...]:
    """Return the marks of a model's scores: its own, and those for what the leak guard cannot check with it."""
    of_study = (evidence_of(model) or {}).get("marks", ())
    received = [RECEIVED_SET] if RECEIVED_SET in of_study else []
    return tuple(dict.fromkeys([*model.job.marks, *received, *unchecked_marks(model.artifact.lineage)]))


def name_of(model: Model) -> str:
    """For the middle of a sentence."""
    evidence, encoder = evidence_of(model) or {}, model.job.backbone or model.training.features
    if run := evidence.get("model") or evidence.get("primary"):
        return f"the final model of a study's {run['arm']} arm"
    if not encoder:
        return "a model that knows only colour"
    return f"a classifier of {encoder.name}'s features" if model.job.pooling else f"a fine-tuned {encoder.name}"


def shown_of(model: Model) -> dict[str, Any]:
    """What the templates need to describe a model."""
    settings = {key: value for key, value in model.artifact.settings.items() if key != "cases"}
    return {"job": model.job, "training": model.training, "settings": settings, "clinical": clinical_of(model)}
