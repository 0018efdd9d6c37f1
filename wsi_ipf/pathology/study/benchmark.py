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

SECONDS = 1.0  # of each timing, at least
STORED_PX, INPUT_PX, DISTINCT_PATCHES = 256, 224, 32
BACKBONES = ("densenet121.tv_in1k", "vit_small_patch14_dinov2.lvd142m")
# Whole steps would take a CPU minutes.
ON_A_CPU: dict[str, Any] = {"resolution": 64, "max_channels": 128, "channel_base": 1536, "batch": 8}


class Throughput(NamedTuple):
    work: str
    per_second: float  # images
    plain_per_second: float
    operators: tuple[int, int] | None = None  # that Python issues for a training step, and for a plain one

    @property
    def ratio(self) -> float:
        return self.per_second / self.plain_per_second


class BenchmarkReport(NamedTuple):
    device: str
    rows: list[Throughput]
    host_ms: float  # a patch, that the thread which drives the device spends on scoring besides the network

    def __str__(self) -> str:
        """In Markdown."""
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


def benchmark(*, reporter: Reporter = SILENT) -> BenchmarkReport:
    """Time the default device on noise, with random weights. Nothing is downloaded."""
    compute, rows = ComputeConfig.for_device(default_device()), []
    on_gpu = compute.device.type == "cuda"
    with tempfile.TemporaryDirectory() as folder, reporter.track("Timing") as update:
        view = View.concat([_noise(Path(folder))] * (128 if on_gpu else 1))
        for row in _measured(view, compute):
            rows.append(row)
            update(len(rows), 2 + 2 * len(BACKBONES))
        started = time.thread_time()
        _scored(_Nothing(), view, compute)
        host_ms = 1000 * (time.thread_time() - started) / len(view)
    name = (
        torch.cuda.get_device_name(compute.device) if on_gpu else f"CPU, {pluralise(torch.get_num_threads(), 'thread')}"
    )
    precision = str(compute.autocast or torch.float32).removeprefix("torch.")
    return BenchmarkReport(f"{name}, {precision}, torch {torch.__version__}", rows, host_ms)


def _measured(view: View, compute: ComputeConfig) -> Iterator[Throughput]:
    for model in ("projected", "pggan"):
        yield _generator_training(model, compute)
    for backbone in BACKBONES:
        yield _fine_tuning(backbone, view, compute)
        yield _scoring(backbone, view, compute)


def _noise(folder: Path) -> View:
    (folder / "noise").mkdir()
    shape = (DISTINCT_PATCHES, STORED_PX, STORED_PX, 3)
    for number, pixels in enumerate(np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)):
        Image.fromarray(pixels).save(folder / f"noise/{number}.png", compress_level=0)
    return tile(folder / "noise", folder / "store").store.view()


def _generator_training(model: str, compute: ComputeConfig) -> Throughput:
    family, settings = FAMILIES[model], Recipe.load("standard", None, generator={"model": model}).generator
    if compute.device.type == "cpu":
        settings = replace(settings, **ON_A_CPU)

    def trainer(autocast: torch.dtype | None, patches_on: torch.device | str) -> Any:
        patches = InMemoryPatches.from_noise(settings.batch, settings.resolution, patches_on)
        made = family.trainer(settings, patches, TrainerSetup(0, compute.device, autocast))
        made.schedule, made.total_steps = (
            TrainingSchedule([LevelSpan(settings.levels - 1, settings.batch, UNLIMITED_STEPS)]),
            UNLIMITED_STEPS,
        )
        return made

    ours, plain = trainer(compute.autocast_for(family.float16), compute.device), trainer(None, "cpu")
    return _compared(
        f"train {model}, {settings.resolution} px", select_fastest_step(ours, runs=1), plain.step, settings.batch
    )


def _fine_tuning(backbone: str, view: View, compute: ComputeConfig) -> Throughput:
    fit = FitSettings(batch=32 if compute.device.type == "cuda" else 8)
    ours, plain = (PatchClassifier(Encoder(EncoderSettings(backbone, INPUT_PX))) for _ in range(2))
    batches = BalancedPatchLoader(view, INPUT_PX, lambda entry: 0, 0, compute)
    fitter = patch_trainer(ours, lambda step: batches.draw(step, fit.batch), fit, UNLIMITED_STEPS, 0, compute)
    images, classes = (part.cpu().contiguous() for part in batches.draw(0, fit.batch))
    optimiser = torch.optim.Adam(plain.to(compute.device).parameters(), fit.learning_rate)

    def plain_step() -> Tensor:
        loss = functional.cross_entropy(plain(images.to(compute.device)), classes.to(compute.device))
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        return loss.detach()

    return _compared(f"fine-tune {backbone}", select_fastest_step(fitter, runs=1), plain_step, fit.batch)


def _scoring(backbone: str, view: View, compute: ComputeConfig) -> Throughput:
    ours, plain = (Encoder(EncoderSettings(backbone, INPUT_PX)).to(compute.device).eval() for _ in range(2))
    few = view.sample_balanced(DISTINCT_PATCHES)

    @torch.no_grad()
    def plain_batch() -> Tensor:
        images = torch.from_numpy(np.stack(list(few.patches(INPUT_PX)))).permute(0, 3, 1, 2).contiguous()
        return plain(images.to(compute.device)).cpu()[0, 0]

    seconds = time_step(lambda: _scored(ours, view, compute), SECONDS)
    return Throughput(f"score {backbone}", len(view) / seconds, len(few) / time_step(plain_batch, SECONDS))


def _scored(encoder: Any, view: View, compute: ComputeConfig) -> Tensor:
    return encode(encoder, INPUT_PX, view, compute, lambda done, total: None)[0, 0]


def _compared(work: str, step: StepFunction, plain_step: StepFunction, batch: int) -> Throughput:
    """The plain loop reads its loss after every step."""
    rates = batch / time_step(step, SECONDS), batch / time_step(lambda: plain_step().cpu(), SECONDS)
    return Throughput(work, *rates, (_operators_of(step), _operators_of(plain_step)))


def _operators_of(step: Callable[[], object]) -> int:
    with _Counting() as counting:
        step()
    return counting.operators


class _Counting(TorchDispatchMode):
    operators = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.operators += not func.is_view
        return func(*args, **kwargs or {})


class _Nothing(nn.Module):
    tiles = 1

    def forward(self, images: Tensor) -> Tensor:
        return images[:, :, 0, 0].float()
