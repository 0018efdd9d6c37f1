"""The page that travels with a model. It names no case."""

from collections.abc import Mapping
from typing import Any

from wsi_ipf.experiment.pages import render
from wsi_ipf.pathology.classifiers.record import Model

CARD = "model_card.html"


def write_card(model: Model, metrics: Mapping[str, Any] | None = None) -> None:
    """`metrics` are those of the study that made the model."""
    render("card.html", model.path / CARD, metrics=metrics, versions=model.artifact.versions, **shown_of(model))


def shown_of(model: Model) -> dict[str, Any]:
    """What the templates need to describe a model."""
    settings = {key: value for key, value in model.artifact.settings.items() if key != "cases"}
    return {"job": model.job, "training": model.training, "settings": settings}
