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
DIVERGED_LOSS = 1e8  # no healthy loss comes near
CHECK_EVERY_STEPS = 50  # reading the loss makes the host wait for the GPU

UNLIMITED_STEPS = 10**9  # for a trainer that is only timed
SMALL_BATCH = 2
SLOW_SECONDS = 5.0  # a full batch that would take longer is not timed, but scaled up from a small one
TIMING_SECONDS = 0.1

StepFunction = Callable[[], Tensor]


def patch_trainer(
    network: nn.Module, batches: BatchFunction, fit: FitSettings, steps: int, seed: int, compute: ComputeConfig
) -> SupervisedTrainer:
    """Return the trainer that fine-tunes a patch classifier, with random flips and rotations.

    Args:
        network: The classifier. It is moved to the device.
        batches: Returns the images and targets of a step, given its number.
        fit: The optimiser's settings.
        steps: The total number of steps.
        seed: The seed from which each step derives its random numbers.
        compute: The device and precision.
    """

    def augment(images: Tensor) -> Tensor:
        return random_flip_rotate(images).contiguous(memory_format=torch.channels_last)

    return SupervisedTrainer(
        compute.to_device(network), batches, functional.cross_entropy, fit, steps, seed, augment, compute.autocast
    )


def run_training(
    trainer: TrainerProtocol,
    checkpoint: Path,
    progress: ProgressCallback,
    after_step: Callable[[], None] = lambda: None,
    runs: int = 0,
) -> None:
    """Train to the last step, with checkpoints and a watch for divergence.

    Args:
        trainer: The trainer of a GAN or a classifier.
        checkpoint: The file to resume from if it exists, and to save to every `CHECKPOINT_SECONDS`.
        progress: Called after each step with the steps done and the total.
        after_step: Called after each step, before any checkpoint.
        runs: How many runs like this one lie ahead. Steps are compiled if those would repay it.

    Raises:
        InputError: If training diverges. The last good checkpoint is kept.
    """
    if checkpoint.exists():
        trainer.load_state_dict(load_state(checkpoint))
    step = select_fastest_step(trainer, runs)
    last_saved = time.monotonic()
    while trainer.steps_done < trainer.total_steps:
        loss = step()
        is_checkpoint_due = time.monotonic() - last_saved >= CHECKPOINT_SECONDS
        will_be_saved = is_checkpoint_due or trainer.steps_done == trainer.total_steps
        should_check_loss = will_be_saved or trainer.steps_done % CHECK_EVERY_STEPS == 0
        if should_check_loss and not loss.abs() < DIVERGED_LOSS:  # written so that NaN fails too
            raise _divergence_error(trainer, loss, checkpoint)
        if will_be_saved and not _is_finite(trainer.state_dict()):
            raise _divergence_error(trainer, loss, checkpoint)
        after_step()
        if is_checkpoint_due:
            save_state(trainer.state_dict(), checkpoint)
            last_saved = time.monotonic()
        progress(trainer.steps_done, trainer.total_steps)


def _divergence_error(trainer: TrainerProtocol, loss: Tensor, checkpoint: Path) -> InputError:
    note = f"The last good checkpoint is {checkpoint}." if checkpoint.exists() else "It had no checkpoint yet."
    return InputError(
        f"Training diverged by step {trainer.steps_done} of {trainer.total_steps} (loss {float(loss):.3g}). "
        f"Lower learning_rate. {note}"
    )


def _is_finite(state: object) -> bool:
    """Return whether every tensor in a nested state is free of NaN and infinity."""
    if isinstance(state, dict):
        return all(map(_is_finite, state.values()))
    return not isinstance(state, Tensor) or bool(state.isfinite().all())


def save_state(state: dict[str, Any], path: Path) -> None:
    """Save nested tensors and plain values as safetensors, with the nesting in its metadata. Nothing is pickled."""
    tensors: dict[str, Tensor] = {}

    def flatten(value: Any, name: str) -> Any:
        if isinstance(value, Tensor):
            tensors[name] = value.detach().cpu().clone(memory_format=torch.contiguous_format)
            return {"tensor": name, "strides": value.stride()}
        if isinstance(value, dict):
            return {"items": [[key, flatten(item, f"{name}.{key}".lstrip("."))] for key, item in value.items()]}
        return {"value": value}

    metadata = {"outline": json.dumps(flatten(state, ""))}
    with atomic_write(path) as temporary:
        temporary.write_bytes(save(tensors, metadata))


def load_state(path: Path) -> dict[str, Any]:
    """Load what `save_state` wrote onto the CPU, and raise `InputError` if the file is missing or damaged."""
    try:
        with safe_open(path, "pt") as file:

            def unflatten(outline: dict[str, Any]) -> Any:
                if "tensor" in outline:
                    # Fused Adam needs its moments laid out in memory as their parameters are.
                    tensor = file.get_tensor(outline["tensor"])
                    return torch.empty_strided(tensor.shape, outline["strides"], dtype=tensor.dtype).copy_(tensor)
                if "items" in outline:
                    return {key: unflatten(item) for key, item in outline["items"]}
                return outline["value"]

            return unflatten(json.loads(file.metadata()["outline"]))
    except (SafetensorError, OSError) as error:
        raise InputError(
            f"{path}: is missing or damaged ({error}). Restore it, or delete its folder and run again."
        ) from error


def random_image_batch(count: int, side: int, device: torch.device) -> Tensor:
    """Return noise that is laid out as real batches are: uint8, `count` x 3 x `side` x `side`, channels-last."""
    return torch.randint(256, (count, side, side, 3), dtype=torch.uint8, device=device).permute(0, 3, 1, 2)


def seconds_per_step(stepper: Callable[[int], StepFunction], batch: int) -> float:
    """Return the time of one step at a batch size. `stepper` builds the step for any batch size."""
    scaled = time_step(stepper(SMALL_BATCH)) * batch / SMALL_BATCH
    return scaled if scaled > SLOW_SECONDS else time_step(stepper(batch))


def time_step(step: StepFunction, least_seconds: float = TIMING_SECONDS) -> float:
    """Return the mean seconds of a step, measured for at least `least_seconds`.

    Rounds of steps double in length. The host waits for the device only between them, as it does in training.
    """
    step().item()  # the first step chooses its kernels
    started = time.perf_counter()
    count = 0
    while not count or time.perf_counter() - started < least_seconds:
        losses = [step() for _ in range(max(1, count))]
        losses[-1].item()
        count += len(losses)
    return (time.perf_counter() - started) / count
