"""Chest CT. Each `wsi-ipf ct` command is one of these functions."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from wsi_ipf.extras import require

if TYPE_CHECKING:
    from wsi_ipf.ct.demo.run import run_demo
    from wsi_ipf.ct.measures import density, nodule_candidates, scan_info, segment_lungs
    from wsi_ipf.ct.scans.reading import read_scan
    from wsi_ipf.ct.study.prediction import predict
    from wsi_ipf.ct.study.run import evaluate, run_study

# Loaded on first use, so that `--help` waits for no library.
_MODULES = {
    "density": "measures",
    "evaluate": "study.run",
    "nodule_candidates": "measures",
    "predict": "study.prediction",
    "read_scan": "scans.reading",
    "run_demo": "demo.run",
    "run_study": "study.run",
    "scan_info": "measures",
    "segment_lungs": "measures",
}
__all__ = [
    "density",
    "evaluate",
    "nodule_candidates",
    "predict",
    "read_scan",
    "run_demo",
    "run_study",
    "scan_info",
    "segment_lungs",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'wsi_ipf.ct' has no attribute '{name}'")
    require("ct")
    return getattr(import_module(f"wsi_ipf.ct.{_MODULES[name]}"), name)
