"""The model card, a page that travels with a model and so names no case."""

from collections.abc import Mapping
from typing import Any

from wsi_ipf.core.files import read_json, write_json
from wsi_ipf.experiment.caveats import POOLED_MODEL, RECEIVED_SET, caveats_on_new_input
from wsi_ipf.experiment.leak_guard import unchecked_leak_caveats
from wsi_ipf.experiment.pages import render_page
from wsi_ipf.experiment.results import METRICS_JSON, MODEL_DIR
from wsi_ipf.pathology.classifiers.clinical import load_clinical_model
from wsi_ipf.pathology.classifiers.kinds import get_model_kind
from wsi_ipf.pathology.classifiers.model import SavedModel
from wsi_ipf.workflow.artifacts import artifact_kind

CARD = "model_card.html"
EVIDENCE = "evidence.json"  # the part of its study's metrics that the card shows
EVIDENCE_KEYS = ("finding", "warnings", "marks", "model")


def write_card(model: SavedModel, metrics: Mapping[str, Any] | None = None) -> None:
    """Write the card into the model's folder.

    Args:
        model: The model to describe.
        metrics: The metrics of the study that made it, if any. What the card shows of them is kept for its exports.
    """
    evidence = {key: metrics[key] for key in EVIDENCE_KEYS if key in metrics} if metrics else None
    if evidence:
        write_json(model.path / EVIDENCE, evidence)
    render_page(
        "card.html",
        model.path / CARD,
        metrics=evidence,
        versions=model.artifact.versions,
        **model_template_values(model),
    )


def card_metrics(model: SavedModel) -> Mapping[str, Any] | None:
    """Return the metrics behind a model's card, or None if no study measured it."""
    if (model.path / EVIDENCE).is_file():
        return read_json(model.path / EVIDENCE)
    # Version 0.1 kept them only in the study's folder.
    folder = model.path.resolve()
    study = folder.parent
    if folder.name == MODEL_DIR and artifact_kind(study) == "study" and (study / METRICS_JSON).is_file():
        return read_json(study / METRICS_JSON)
    return None


def model_caveats(model: SavedModel) -> tuple[str, ...]:
    """Return the keys of a model's caveats: its own, and those for what the leak guard cannot check."""
    study_caveats = (card_metrics(model) or {}).get("marks", ())
    received = [key for key in study_caveats if key in (RECEIVED_SET, POOLED_MODEL)]
    own = caveats_on_new_input(model.job.marks)
    return tuple(dict.fromkeys([*own, *received, *unchecked_leak_caveats(model.artifact.lineage)]))


def describe_model(model: SavedModel) -> str:
    """Return a noun phrase that names the model in the middle of a sentence."""
    evidence = card_metrics(model) or {}
    encoder = model.job.backbone or model.training.features
    if run := evidence.get("model") or evidence.get("primary"):
        return f"the final model of a study's {run['arm']} arm"
    if not encoder:
        return "a model that knows only colour"
    if get_model_kind(model.job.pooling).frozen_encoder:
        return f"a classifier of {encoder.name}'s features"
    return f"a fine-tuned {encoder.name}"


def model_template_values(model: SavedModel) -> dict[str, Any]:
    """Return the values that the templates need to describe a model."""
    settings = {key: value for key, value in model.artifact.settings.items() if key != "cases"}
    return {
        "job": model.job,
        "kind": get_model_kind(model.job.pooling),
        "training": model.training,
        "settings": settings,
        "clinical": load_clinical_model(model),
    }
