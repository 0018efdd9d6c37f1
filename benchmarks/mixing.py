"""Two more uses of synthetic patches, for the lung benchmark. They take real-long's steps, with half of each batch."""

from dataclasses import replace

import torch
from torch import Tensor

from classify.training import BatchFunction
from wsi_ipf.pathology.classifiers.finetune import FineTuneJob, fit_network
from wsi_ipf.pathology.store import Store
from wsi_ipf.pathology.store.loader import BalancedPatchLoader
from wsi_ipf.pathology.study.arms import Arm
from wsi_ipf.pathology.study.fold import Fold
from wsi_ipf.workflow.devices import ComputeConfig
from wsi_ipf.workflow.lineage import Lineage
from wsi_ipf.workflow.tasks import Step, Task, TaskContext, TaskResult


class MixJob(FineTuneJob):
    restained: bool


def in_stain_of(images: Tensor, donors: Tensor) -> Tensor:
    """Each image gets its donor's mean and deviation of optical density, channel by channel."""
    own, theirs = (-torch.log((x.float() + 1) / 256) for x in (images, donors))
    (own_spread, own_mean), (spread, mean) = (torch.std_mean(x, (2, 3), keepdim=True) for x in (own, theirs))
    density = (own - own_mean) * spread / (own_spread + 1e-3) + mean
    return (256 * torch.exp(-density) - 1).clamp(0, 255).round().byte()


def _fit(context: TaskContext, job: MixJob) -> TaskResult:
    view, compute = (
        Store.from_artifact(context.inputs["synthetic"]).view(),
        ComputeConfig.for_device(context.device, job.side),
    )
    synthetic = BalancedPatchLoader(
        view, job.side, lambda entry: job.classes.class_index(entry.label), context.seed, compute
    )

    def mixed(real: BatchFunction) -> BatchFunction:
        def batch(step: int) -> tuple[Tensor, Tensor]:
            images, classes = real(step)
            half = len(images) // 2
            drawn, drawn_classes = synthetic.draw(step, half)
            if job.restained:
                chances = torch.rand(half, len(images), device=images.device) + (drawn_classes[:, None] != classes)
                drawn = in_stain_of(drawn, images[chances.argmax(1)])
            return torch.cat([images[half:], drawn]), torch.cat([classes[half:], drawn_classes])

        return batch

    fitted = fit_network(context, job, mixed)
    return TaskResult(Lineage.union([fitted.lineage, view.lineage]), fitted.details)


MIX = Step("model", _fit, version=1)


def _mixing(fold: Fold, restained: bool) -> Task:
    def with_synthetic(task: Task) -> Task:
        job = MixJob(**dict(task.settings), restained=restained)
        return replace(task, step=MIX, settings=job, inputs={**task.inputs, "synthetic": fold.synthetic()})

    return with_synthetic(fold.finetuned(with_synthetic(fold.pretrained_on_real())))


MIXED = Arm("mixed", "half of each batch is synthetic", lambda fold: _mixing(fold, False), synthetic=True)
RESTAINED = Arm("restained", "as mixed, in the other class's stain", lambda fold: _mixing(fold, True), synthetic=True)
