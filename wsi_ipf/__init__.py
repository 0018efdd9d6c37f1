"""Whole-slide pathology with GAN augmentation. Each command is one of these functions."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from wsi_ipf.errors import InputError, LeakError, SlideError

if TYPE_CHECKING:
    from wsi_ipf import ct
    from wsi_ipf.audit.run import audit_synthetic
    from wsi_ipf.demo.run import draw_cohort, run_demo
    from wsi_ipf.doctor import diagnose
    from wsi_ipf.inference import evaluate, predict
    from wsi_ipf.models.classifiers import train
    from wsi_ipf.models.fetching import fetch_weights
    from wsi_ipf.models.generators import train_generator
    from wsi_ipf.models.synthetic import sample
    from wsi_ipf.overlay.viewer import Viewer
    from wsi_ipf.progress import Terminal
    from wsi_ipf.slides.formats import slide_info
    from wsi_ipf.store import Store
    from wsi_ipf.study.config import settings_file
    from wsi_ipf.study.run import plan_study, run_study, tile_study
    from wsi_ipf.tiling.cohorts import init_cohort, split_cohort
    from wsi_ipf.tiling.export import export
    from wsi_ipf.tiling.tile import tile

# Loaded on first use, so that the commands that need no torch never wait for it.
_MODULES = {
    "Store": "store",
    "Terminal": "progress",
    "Viewer": "overlay.viewer",
    "audit_synthetic": "audit.run",
    "diagnose": "doctor",
    "draw_cohort": "demo.run",
    "evaluate": "inference",
    "export": "tiling.export",
    "fetch_weights": "models.fetching",
    "init_cohort": "tiling.cohorts",
    "plan_study": "study.run",
    "predict": "inference",
    "run_demo": "demo.run",
    "run_study": "study.run",
    "sample": "models.synthetic",
    "settings_file": "study.config",
    "slide_info": "slides.formats",
    "split_cohort": "tiling.cohorts",
    "tile": "tiling.tile",
    "tile_study": "study.run",
    "train": "models.classifiers",
    "train_generator": "models.generators",
}
__all__ = [
    "InputError",
    "LeakError",
    "SlideError",
    "Store",
    "Terminal",
    "Viewer",
    "audit_synthetic",
    "ct",
    "diagnose",
    "draw_cohort",
    "evaluate",
    "export",
    "fetch_weights",
    "init_cohort",
    "plan_study",
    "predict",
    "run_demo",
    "run_study",
    "sample",
    "settings_file",
    "slide_info",
    "split_cohort",
    "tile",
    "tile_study",
    "train",
    "train_generator",
]


def __getattr__(name: str) -> Any:
    if name == "ct":
        return import_module("wsi_ipf.ct")
    if name not in _MODULES:
        raise AttributeError(f"module 'wsi_ipf' has no attribute '{name}'")
    return getattr(import_module(f"wsi_ipf.{_MODULES[name]}"), name)
