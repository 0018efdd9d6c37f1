"""`doctor --benchmark`: how fast this machine trains and scores, against a plain float32 loop."""

import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from classify.backbones import Encoder, PatchClassifier
from classify.settings import EncoderSettings, FitSettings
from gan.families import FAMILIES
from gan.training import InMemoryPatches, LevelSpan, TrainerSetup, TrainingSchedule
from wsi_ipf.core.progress import SILENT, Reporter, pluralise
from wsi_ipf.pathology.classifiers.features import encode
from wsi_ipf.pathology.recipe.settings import Recipe
from wsi_ipf.pathology.store import View
from wsi_ipf.pathology.store.loader import BalancedPatchLoader
from wsi_ipf.pathology.store.tiling import tile
from wsi_ipf.workflow.cuda_graphs import select_fastest_step
from wsi_ipf.workflow.devices import ComputeConfig, default_device
from wsi_ipf.workflow.training import UNLIMITED_STEPS, StepFunction, patch_trainer, time_step

MIN_TIMING_SECONDS = 1.0  # the least duration of each timing
STORED_PX = 256
INPUT_PX = 224
DISTINCT_PATCHES = 32
BACKBONES = ("densenet121.tv_in1k", "vit_small_patch14_dinov2.lvd142m")
# A smaller generator, as a step of the preset's would take a CPU minutes.
CPU_GENERATOR_SETTINGS: dict[str, Any] = {"resolution": 64, "max_channels": 128, "channel_base": 1536, "batch": 8}


class Throughput(NamedTuple):
    """The speed of one kind of work in images a second, here and in a plain float32 loop."""

    work: str
    per_second: float
    plain_per_second: float
    operators: tuple[int, int] | None = None  # that Python issues for a training step, and for a plain one

    @property
    def ratio(self) -> float:
        """The speed-up over the plain loop."""
        return self.per_second / self.plain_per_second


class BenchmarkReport(NamedTuple):
    """The speeds of one device. `print` shows them as a Markdown table."""

    device: str
    rows: list[Throughput]
    host_ms: float  # the time per patch that the main thread spends on scoring, apart from the network

    def __str__(self) -> str:
        """Return the speeds as a Markdown table."""
        lines = [
            self.device,
            "",
            "| Work | Images/s | Plain loop | Ratio | Operators a step (plain) |",
            "|---|---|---|---|---|",
        ]
        for row in self.rows:
            operators = "{:,} ({:,})".format(*row.operators) if row.operators else ""
            rates = f"{row.per_second:,.1f} | {row.plain_per_second:,.1f}"
            lines.append(f"| {row.work} | {rates} | {row.ratio:.1f} | {operators} |")
        return "\n".join([*lines, "", f"Feeding a network takes {self.host_ms:.3f} ms a patch on the critical path."])

    def __repr__(self) -> str:
        return f"BenchmarkReport({self.device}; {pluralise(len(self.rows), 'timing')}, which print() shows as a table)"


def benchmark(*, reporter: Reporter = SILENT) -> BenchmarkReport:
    """Time training and scoring on the default device, with noise and random weights. Nothing is downloaded.

    Args:
        reporter: Where progress is shown.

    Returns:
        The speeds, which `print` shows as a table.
    """
    compute = ComputeConfig.for_device(default_device())
    rows = []
    on_gpu = compute.device.type == "cuda"
    with tempfile.TemporaryDirectory() as folder, reporter.track("Timing") as progress:
        view = View.concat([_tile_noise(Path(folder))] * (128 if on_gpu else 1))
        for row in _time_workloads(view, compute):
            rows.append(row)
            progress(len(rows), 2 + 2 * len(BACKBONES))
        started = time.thread_time()
        _encode_view(_NullEncoder(), view, compute)
        host_ms = 1000 * (time.thread_time() - started) / len(view)
    if on_gpu:
        name = torch.cuda.get_device_name(compute.device)
    else:
        name = f"CPU, {pluralise(torch.get_num_threads(), 'thread')}"
    precision = str(compute.autocast or torch.float32).removeprefix("torch.")
    return BenchmarkReport(f"{name}, {precision}, torch {torch.__version__}", rows, host_ms)


def _time_workloads(view: View, compute: ComputeConfig) -> Iterator[Throughput]:
    for model in ("projected", "pggan"):
        yield _time_generator_training(model, compute)
    for backbone in BACKBONES:
        yield _time_fine_tuning(backbone, view, compute)
        yield _time_scoring(backbone, view, compute)


def _tile_noise(folder: Path) -> View:
    """Write patches of noise, and return a view of their store."""
    (folder / "noise").mkdir()
    shape = (DISTINCT_PATCHES, STORED_PX, STORED_PX, 3)
    for index, pixels in enumerate(np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)):
        Image.fromarray(pixels).save(folder / f"noise/{index}.png", compress_level=0)
    return tile(folder / "noise", folder / "store").store.view()


def _time_generator_training(model: str, compute: ComputeConfig) -> Throughput:
    family = FAMILIES[model]
    settings = Recipe.load("standard", None, generator={"model": model}).generator
    if compute.device.type == "cpu":
        settings = replace(settings, **CPU_GENERATOR_SETTINGS)

    def build_trainer(autocast: torch.dtype | None, patches_on: torch.device | str) -> Any:
        """Return a trainer that stays at the full resolution."""
        patches = InMemoryPatches.from_noise(settings.batch, settings.resolution, patches_on)
        trainer = family.trainer(settings, patches, TrainerSetup(0, compute.device, autocast))
        trainer.schedule = TrainingSchedule([LevelSpan(settings.levels - 1, settings.batch, UNLIMITED_STEPS)])
        trainer.total_steps = UNLIMITED_STEPS
        return trainer

    optimised = build_trainer(autocast=compute.autocast_for(family.float16), patches_on=compute.device)
    plain = build_trainer(autocast=None, patches_on="cpu")
    step = select_fastest_step(optimised, runs=1)
    return _compare_steps(f"train {model}, {settings.resolution} px", step, plain.step, settings.batch)


def _time_fine_tuning(backbone: str, view: View, compute: ComputeConfig) -> Throughput:
    fit = FitSettings(batch=32 if compute.device.type == "cuda" else 8)
    optimised = PatchClassifier(Encoder(EncoderSettings(backbone, INPUT_PX)))
    plain = PatchClassifier(Encoder(EncoderSettings(backbone, INPUT_PX)))
    loader = BalancedPatchLoader(view, INPUT_PX, lambda entry: 0, 0, compute)
    trainer = patch_trainer(optimised, lambda step: loader.draw(step, fit.batch), fit, UNLIMITED_STEPS, 0, compute)
    images, targets = (part.cpu().contiguous() for part in loader.draw(0, fit.batch))
    optimiser = torch.optim.Adam(plain.to(compute.device).parameters(), fit.learning_rate)

    def plain_step() -> Tensor:
        loss = functional.cross_entropy(plain(images.to(compute.device)), targets.to(compute.device))
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        return loss.detach()

    return _compare_steps(f"fine-tune {backbone}", select_fastest_step(trainer, runs=1), plain_step, fit.batch)


def _time_scoring(backbone: str, view: View, compute: ComputeConfig) -> Throughput:
    optimised = Encoder(EncoderSettings(backbone, INPUT_PX)).to(compute.device).eval()
    plain = Encoder(EncoderSettings(backbone, INPUT_PX)).to(compute.device).eval()
    batch_view = view.sample_balanced(DISTINCT_PATCHES)

    @torch.no_grad()
    def plain_batch() -> Tensor:
        pixels = np.stack(list(batch_view.patches(INPUT_PX)))
        images = torch.from_numpy(pixels).permute(0, 3, 1, 2).contiguous()
        return plain(images.to(compute.device)).cpu()[0, 0]

    seconds = time_step(lambda: _encode_view(optimised, view, compute), MIN_TIMING_SECONDS)
    plain_seconds = time_step(plain_batch, MIN_TIMING_SECONDS)
    return Throughput(f"score {backbone}", len(view) / seconds, len(batch_view) / plain_seconds)


def _encode_view(encoder: Any, view: View, compute: ComputeConfig) -> Tensor:
    """Encode every patch, and return one value, which a timer can wait for."""
    return encode(encoder, INPUT_PX, view, compute)[0, 0]


def _compare_steps(work: str, step: StepFunction, plain_step: StepFunction, batch: int) -> Throughput:
    """Time a training step against a plain one, whose loop reads the loss after every step."""
    seconds = time_step(step, MIN_TIMING_SECONDS)
    plain_seconds = time_step(lambda: plain_step().cpu(), MIN_TIMING_SECONDS)
    operators = (_count_operators(step), _count_operators(plain_step))
    return Throughput(work, batch / seconds, batch / plain_seconds, operators)


def _count_operators(step: Callable[[], object]) -> int:
    with _OperatorCounter() as counter:
        step()
    return counter.operators


class _OperatorCounter(TorchDispatchMode):
    """A context that counts the operators that torch dispatches, other than views."""

    operators = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.operators += not func.is_view
        return func(*args, **kwargs or {})


class _NullEncoder(nn.Module):
    """An encoder that takes no time, so that only the loading of its batches is timed."""

    tiles = 1
    ignore_glass = False

    def forward(self, images: Tensor) -> Tensor:
        return images[:, :, 0, 0].float()
