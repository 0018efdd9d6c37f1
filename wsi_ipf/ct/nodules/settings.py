"""Settings of `ct nodules`."""

from typing import Any, Literal

from pydantic import Field

from classify.settings import FitSettings
from wsi_ipf.ct.base.method import CtRecipe
from wsi_ipf.ct.nodules.candidates import MAX_CANDIDATES, CandidateSearch

QUICK_FIT = {"epochs": 1, "min_steps": 80, "batch": 24}
NODULES_PRESETS: dict[str, dict[str, Any]] = {
    "quick": {"folds": 3, "candidates": 100, "backbone": "test_resnet", "pretrained": False, "input_px": 64}
    | {"fit": QUICK_FIT | {"learning_rate": 3e-4}, "ground_glass_fit": QUICK_FIT | {"learning_rate": 5e-3}},
    "standard": {
        "search": "learned",
        "fit": {"epochs": 100, "min_steps": 2000, "batch": 128},
        "ground_glass_fit": {"epochs": 20, "min_steps": 300},
    },
    "paper": {"input_px": 227},
}


class NodulesRecipe(CtRecipe):
    min_readers: int = Field(default=3, ge=1, le=4)
    candidates: int = Field(default=MAX_CANDIDATES, ge=1, le=MAX_CANDIDATES)
    search: CandidateSearch = "shells"
    detector: Literal["alexnet", "googlenet"] = "alexnet"
    backbone: str = Field(default="resnet50", pattern=r"^[\w.:/-]+$")
    pretrained: bool = True
    input_px: int = Field(default=128, ge=64, le=512)
    fit: FitSettings = FitSettings()
    ground_glass_fit: FitSettings = FitSettings()
