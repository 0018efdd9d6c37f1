"""The training loop for any trainer, its checkpoints, and the timing of its steps."""

import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn
from torch.nn import functional

from classify.settings import FitSettings
from classify.training import BatchFunction, SupervisedTrainer
from classify.transforms import random_flip_rotate
from wsi_ipf.core.errors import InputError
from wsi_ipf.core.files import atomic_write
from wsi_ipf.core.progress import ProgressCallback
from wsi_ipf.workflow.cuda_graphs import TrainerProtocol, select_fastest_step
from wsi_ipf.workflow.devices import ComputeConfig

CHECKPOINT_SECONDS = 120.0
DIVERGED = 1e8  # no healthy loss comes near
CHECK_EVERY_STEPS = 50  # reading the loss makes the host wait for the GPU

UNLIMITED_STEPS = 10**9  # steps
SMALL_BATCH = 2
SLOW_SECONDS = 5.0  # a full batch that would take longer is not timed, but scaled up from a small one
TIMING_SECONDS = 0.1
StepFunction = Callable[[], Tensor]


def patch_trainer(
    network: nn.Module, batches: BatchFunction, fit: FitSettings, steps: int, seed: int, compute: ComputeConfig
) -> SupervisedTrainer:
    """Return the trainer that fine-tunes a patch classifier on this device, with random flips and rotations."""

    def augment(images: Tensor) -> Tensor:
        return random_flip_rotate(images).contiguous(memory_format=torch.channels_last)

    return SupervisedTrainer(
        compute.to_device(network), batches, functional.cross_entropy, fit, steps, seed, augment, compute.autocast
    )


def run_training(
    trainer: TrainerProtocol,
    checkpoint: Path,
    update: ProgressCallback,
    after_step: Callable[[], None] = lambda: None,
    runs: int = 0,
) -> None:
    """Train from the checkpoint, if there is one. Steps are compiled if `runs` runs like this one would repay it."""
    if checkpoint.exists():
        trainer.load_state_dict(load_state(checkpoint))
    step, saved = select_fastest_step(trainer, runs), time.monotonic()
    while trainer.steps_done < trainer.total_steps:
        loss = step()
        due = time.monotonic() - saved >= CHECKPOINT_SECONDS
        kept = due or trainer.steps_done == trainer.total_steps
        checked = kept or trainer.steps_done % CHECK_EVERY_STEPS == 0
        if (checked and not loss.abs() < DIVERGED) or (kept and not _finite(trainer.state_dict())):
            left = f"The last good checkpoint is {checkpoint}." if checkpoint.exists() else "It had no checkpoint yet."
            raise InputError(
                f"Training diverged by step {trainer.steps_done} of {trainer.total_steps} (loss {float(loss):.3g}). "
                f"Lower learning_rate. {left}"
            )
        after_step()
        if due:
            save_state(trainer.state_dict(), checkpoint)
            saved = time.monotonic()
        update(trainer.steps_done, trainer.total_steps)


def _finite(state: object) -> bool:
    if isinstance(state, dict):
        return all(map(_finite, state.values()))
    return not isinstance(state, Tensor) or bool(state.isfinite().all())


def save_state(state: dict[str, Any], path: Path) -> None:
    """Nested tensors and plain values as safetensors, with the nesting in its metadata. Nothing is pickled."""
    tensors: dict[str, Tensor] = {}

    def outline(value: Any, name: str) -> Any:
        if isinstance(value, Tensor):
            tensors[name] = value.detach().cpu().clone(memory_format=torch.contiguous_format)
            return {"tensor": name, "strides": value.stride()}
        if isinstance(value, dict):
            return {"items": [[key, outline(item, f"{name}.{key}".lstrip("."))] for key, item in value.items()]}
        return {"value": value}

    metadata = {"outline": json.dumps(outline(state, ""))}
    with atomic_write(path) as temporary:
        temporary.write_bytes(save(tensors, metadata))


def load_state(path: Path) -> dict[str, Any]:
    try:
        with safe_open(path, "pt") as file:

            def filled(outline: dict[str, Any]) -> Any:
                if "tensor" in outline:
                    # Fused Adam needs its moments laid out in memory as their parameters are.
                    tensor = file.get_tensor(outline["tensor"])
                    return torch.empty_strided(tensor.shape, outline["strides"], dtype=tensor.dtype).copy_(tensor)
                return {key: filled(item) for key, item in outline["items"]} if "items" in outline else outline["value"]

            return filled(json.loads(file.metadata()["outline"]))
    except (SafetensorError, OSError) as error:
        raise InputError(
            f"{path}: is missing or damaged ({error}). Restore it, or delete its folder and run again."
        ) from error


def random_image_batch(count: int, side: int, device: torch.device) -> Tensor:
    """uint8, N x 3 x H x W and channels-last, as real batches are."""
    return torch.randint(256, (count, side, side, 3), dtype=torch.uint8, device=device).permute(0, 3, 1, 2)


def seconds_per_step(stepper: Callable[[int], StepFunction], batch: int) -> float:
    scaled = time_step(stepper(SMALL_BATCH)) * batch / SMALL_BATCH
    return scaled if scaled > SLOW_SECONDS else time_step(stepper(batch))


def time_step(step: StepFunction, least_seconds: float = TIMING_SECONDS) -> float:
    """Rounds of steps double in length. The host waits for the device only between them, as it does in training."""
    step().item()  # the first step chooses its kernels
    started, count = time.perf_counter(), 0
    while not count or time.perf_counter() - started < least_seconds:
        results = [step() for _ in range(max(1, count))]
        results[-1].item()
        count += len(results)
    return (time.perf_counter() - started) / count
