"""The page that travels with a model. It names no case."""

from collections.abc import Mapping
from typing import Any

from wsi_ipf.labels import Classes
from wsi_ipf.report.pages import render
from wsi_ipf.workflow.artifacts import Artifact

CARD = "model_card.html"


def write_card(model: Artifact, metrics: Mapping[str, Any] | None = None) -> None:
    """`metrics` are those of the study that made the model."""
    settings = {key: value for key, value in model.manifest["settings"].items() if key != "cases"}
    render(
        "card.html",
        model.path / CARD,
        classes=Classes(**settings["classes"]),
        settings=settings,
        model=model.details,
        versions=model.manifest["versions"],
        metrics=metrics,
    )
