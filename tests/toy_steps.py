"""Tasks that do next to nothing, and a step that Dask workers can import."""

import os

import torch

from wsi_ipf.core.settings import Settings
from wsi_ipf.workflow import cuda_graphs
from wsi_ipf.workflow.lineage import Lineage
from wsi_ipf.workflow.tasks import Step, Task, TaskResult


def _run_out_of_memory_once(context, settings):
    """Run out of memory once, after leaving a checkpoint."""
    checkpoint = context.folder / "half"
    if not checkpoint.exists():
        checkpoint.write_text(os.environ["CUDA_VISIBLE_DEVICES"])
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB")
    return TaskResult(Lineage(), {"process": os.getpid()})


OUT_OF_MEMORY_STEP = Step("toy", _run_out_of_memory_once, version=1, needs_device=False)


def _log_a_message(context, settings):
    cuda_graphs.LOG.info("Plain training steps: %s.", "no room")
    return TaskResult(Lineage(), {})


LOGGING_STEP = Step("toy", _log_a_message, version=1, needs_device=False)


def toy_task(name, work=lambda context: None, settings=None, **inputs):
    """Return a task that calls `work` with its context, and depends on `inputs`."""

    def function(context, settings):
        work(context)
        return TaskResult(Lineage(), {})

    return Task(name, Step("toy", function, version=1), settings or Settings(), inputs, run_seed=0)
