"""The settings and the base class that the two methods of `ct nodules` share: one for scans, one for crops."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from pydantic import Field

from classify.settings import FitSettings
from wsi_ipf.core.progress import pluralise
from wsi_ipf.ct.base.method import CtMethod, CtRecipe, ModelT
from wsi_ipf.ct.nodules.candidates import MAX_CANDIDATES, CandidateSearch

QUICK_FIT = {"epochs": 1, "min_steps": 80, "batch": 24}
NODULES_PRESETS: dict[str, dict[str, Any]] = {
    "quick": {
        "folds": 3,
        "candidates": 100,
        "backbone": "test_resnet",
        "pretrained": False,
        "input_px": 64,
        "fit": QUICK_FIT | {"learning_rate": 3e-4},
        "ground_glass_fit": QUICK_FIT | {"learning_rate": 5e-3},
    },
    "standard": {
        "search": "learned",
        "fit": {"epochs": 100, "min_steps": 2000, "batch": 128},
        "ground_glass_fit": {"epochs": 20, "min_steps": 300},
    },
    "paper": {"input_px": 227},
}


class NodulesRecipe(CtRecipe):
    """The settings of `ct nodules`."""

    min_readers: int = Field(default=3, ge=1, le=4)  # of LIDC-IDRI's four, who must outline a nodule for it to count
    candidates: int = Field(default=MAX_CANDIDATES, ge=1, le=MAX_CANDIDATES)  # in a scan
    search: CandidateSearch = "shells"  # as older models used; the presets choose "learned"
    detector: Literal["alexnet", "googlenet"] = "alexnet"
    backbone: str = Field(default="resnet50", pattern=r"^[\w.:/-]+$")  # of the ground-glass network
    pretrained: bool = True
    input_px: int = Field(default=128, ge=64, le=512)
    fit: FitSettings = FitSettings()  # of the detector
    ground_glass_fit: FitSettings = FitSettings()


class BaseNodulesMethod(CtMethod[NodulesRecipe, ModelT]):
    """A method whose models list the possible nodules in a scan."""

    presets: ClassVar = NODULES_PRESETS
    recipe_type = NodulesRecipe

    def describe_prediction(self, case_row: Mapping[Any, Any]) -> str:
        """Give the number of findings."""
        return f"lists {pluralise(case_row['findings'], 'possible nodule')}"
