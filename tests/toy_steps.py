"""Steps that Dask workers can import."""

import os

import torch

from wsi_ipf.workflow.lineage import Lineage
from wsi_ipf.workflow.tasks import Step, TaskResult


def _run_out_of_memory_once(context, settings):
    """Runs out of memory once, after leaving a checkpoint."""
    checkpoint = context.folder / "half"
    if not checkpoint.exists():
        checkpoint.write_text(os.environ["CUDA_VISIBLE_DEVICES"])
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB")
    return TaskResult(Lineage(), {"process": os.getpid()})


OUT_OF_MEMORY_STEP = Step("toy", _run_out_of_memory_once, version=1, needs_device=False)
