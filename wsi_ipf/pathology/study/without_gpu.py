"""Without a GPU, `standard` leaves out the arms that train networks, unless they are named."""

import os
import shutil
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from wsi_ipf.core.files import read_json
from wsi_ipf.core.listing import in_a_list
from wsi_ipf.experiment.results import METRICS
from wsi_ipf.pathology.study.arms import ARMS
from wsi_ipf.pathology.study.arms.finetuned import GAN
from wsi_ipf.workflow.artifacts import Artifact, kind_of
from wsi_ipf.workflow.machines import Machines

GPU_PRESET = "standard"


def named_arms(given: Mapping[str, Any], synthetic: object = None) -> list[str]:
    """Return the arms that the given settings ask for, by name or through an option that serves only them.

    The gan arm brings its controls, without which its result would say nothing.
    """
    named = [given.get("primary")]
    for key in ("arms", "comparison"):
        if isinstance(given.get(key), list | tuple):
            named += given[key]
    if synthetic or names_generator(given):
        named.append(GAN.name)
    if GAN.name in named:
        named += GAN.compared_with
    return [name for name in ARMS if name in named]


def names_generator(given: Mapping[str, Any]) -> bool:
    return isinstance(given.get("generator"), Mapping) and "model" in given["generator"]


def arms_needing_gpu(preset: str, arms: Sequence[str], named: Collection[str]) -> tuple[str, ...]:
    """Return those of a study's arms that run only if there is a GPU."""
    if preset != GPU_PRESET:
        return ()
    return tuple(name for name in arms if ARMS[name].trains_network and name not in named)


def arms_to_leave_out(needing_gpu: Sequence[str], machines: Machines, output: Path) -> tuple[str, ...]:
    """Return the arms that these machines do not run. One whose results are in `output` already stays."""
    if machines.scheduler or set(machines.devices) != {"cpu"}:
        return ()
    published = _published_arms(output)
    return tuple(name for name in needing_gpu if name not in published)


def _published_arms(output: Path) -> Collection[str]:
    """Return the arms of the folder's results, unless another preset made those."""
    settings = Artifact.open(output).settings if kind_of(output) == "study" else {}
    if settings:
        return settings["arms"] if settings["preset"] == GPU_PRESET else ()
    if not (output / METRICS).is_file():
        return ()
    metrics = read_json(output / METRICS)  # the manifest was lost, or the last run was stopped as it published
    return () if "trial" in metrics.get("marks", ()) else [run.get("arm") for run in metrics.get("results", ())]


def left_out_notice(left_out: Sequence[str], arms: Sequence[str]) -> str:
    """Return what the plan and the report say of the arms that were left out. `arms` are those that run."""
    every_arm = ",".join(name for name in ARMS if name in {*left_out, *arms})
    return (
        f"No GPU is in use, so the arms that train networks are left out: {in_a_list(left_out, before_last=' and ')}. "
        "On a CPU they can take weeks. To add them, run the same command on a machine with a GPU, or name them with "
        f"--arms {every_arm}. Finished work is kept."
    )


def signs_of_gpus() -> tuple[object, ...]:
    """Return values that change when a GPU comes within reach. Counting the GPUs would mean loading torch."""
    cards = sorted(path.name for path in Path("/dev").glob("nvidia[0-9]*"))
    return cards, shutil.which("nvidia-smi"), os.environ.get("CUDA_VISIBLE_DEVICES")
