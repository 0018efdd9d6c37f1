"""Two more uses of synthetic patches, for the lung benchmark. They take real-long's steps, with half of each batch."""

from dataclasses import replace
from functools import partial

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
    """The settings of fine-tuning on batches that are half synthetic."""

    restained: bool  # whether each synthetic patch takes the stain of a real patch of another class


def transfer_stain(images: Tensor, donors: Tensor) -> Tensor:
    """Give each uint8 image its donor's mean and std of optical density, channel by channel."""
    density = _optical_density(images)
    std, mean = torch.std_mean(density, (2, 3), keepdim=True)
    donor_std, donor_mean = torch.std_mean(_optical_density(donors), (2, 3), keepdim=True)
    density = (density - mean) * donor_std / (std + 1e-3) + donor_mean
    return (256 * torch.exp(-density) - 1).clamp(0, 255).round().byte()


def _optical_density(images: Tensor) -> Tensor:
    return -torch.log((images.float() + 1) / 256)


def _fit_mixed(context: TaskContext, job: MixJob) -> TaskResult:
    """Fine-tune a network, with synthetic patches in place of half of each batch."""
    view = Store.from_artifact(context.inputs["synthetic"]).view()
    compute = ComputeConfig.for_device(context.device, job.side)
    loader = BalancedPatchLoader(
        view, job.side, lambda entry: job.classes.class_index(entry.label), context.seed, compute
    )

    def mix_into(real_batch: BatchFunction) -> BatchFunction:
        def mixed_batch(step: int) -> tuple[Tensor, Tensor]:
            images, targets = real_batch(step)
            half = len(images) // 2
            synthetic, synthetic_targets = loader.draw(step, half)
            if job.restained:
                is_other_class = synthetic_targets[:, None] != targets
                priorities = torch.rand(half, len(images), device=images.device) + is_other_class
                synthetic = transfer_stain(synthetic, donors=images[priorities.argmax(1)])
            return torch.cat([images[half:], synthetic]), torch.cat([targets[half:], synthetic_targets])

        return mixed_batch

    result = fit_network(context, job, mix_into)
    return TaskResult(Lineage.union([result.lineage, view.lineage]), result.details)


MIX = Step("model", _fit_mixed, version=1)


def _build_mixed(fold: Fold, restained: bool) -> Task:
    """Return real-long's last task, with synthetic patches mixed into both of its rounds."""

    def with_synthetic(task: Task) -> Task:
        job = MixJob(**dict(task.settings), restained=restained)
        return replace(task, step=MIX, settings=job, inputs={**task.inputs, "synthetic": fold.synthetic()})

    pretrained = with_synthetic(fold.pretrained_on_real())
    return with_synthetic(fold.finetuned(pretrained))


MIXED = Arm("mixed", "half of each batch is synthetic", partial(_build_mixed, restained=False), synthetic=True)
RESTAINED = Arm(
    "restained", "as mixed, in the other class's stain", partial(_build_mixed, restained=True), synthetic=True
)
