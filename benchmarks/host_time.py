"""What the host does while a GPU waits, in a `standard` study: python -m benchmarks.host_time FOLDER [--patches N]

The study is real, of 24 drawn slides, but whatever a GPU would compute is stubbed out. Each kind of task is
charged the CPU time of the thread that drives the device, and that of the threads which read and write beside it.
At full size it needs 30 GB of disk.
"""

import argparse
import math
import re
import shutil
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import cv2
import numpy as np
import torch
from torch import Tensor

import wsi_ipf
from gan.memorisation import NearestMatches, SearchImages
from gan.quality import FixedPattern
from wsi_ipf.core.progress import ProgressCallback, Reporter
from wsi_ipf.core.tables import write_csv
from wsi_ipf.pathology.demo.slides import write_svs
from wsi_ipf.pathology.slides.settings import PAPER_PATCH_UM

CASES = 24
PATCH_PX = 256
FEATURE_WIDTH = 384
ARMS = ["real", "gan", "real-long", "colour", "count", "frozen"]
NOISE = np.random.default_rng(0).integers(256, size=2**24, dtype=np.uint8)


def draw_slides(folder: Path, patches: int) -> Path:
    """Write slides that give about this many patches in all, unless they exist, and return their cohort table."""
    table = folder / "cohort.csv"
    if table.exists():
        return table
    folder.mkdir(parents=True)
    columns = math.ceil(math.sqrt(patches / CASES))
    width = PATCH_PX * columns
    height = PATCH_PX * round(patches / CASES / columns)
    for case in range(CASES):
        grain = np.random.default_rng(case).integers(-40, 40, (height // 8, width // 8, 1))
        tissue = cv2.resize((grain + np.array([190, 110, 170])).astype(np.uint8), (width, height))
        slide = np.pad(tissue, ((PATCH_PX, PATCH_PX), (PATCH_PX, PATCH_PX), (0, 0)), constant_values=243)
        write_svs(folder / f"{case}.svs", slide, PAPER_PATCH_UM / PATCH_PX)
    rows = [(f"P{case}", ("IPF", "NSIP")[case % 2], f"{case}.svs") for case in range(CASES)]
    write_csv(table, ("case", "label", "path"), rows)
    return table


class TaskTimer(Reporter):
    """A reporter that adds up CPU seconds by the kind of task."""

    def __init__(self) -> None:
        self.task_counts = Counter[str]()
        self.driving_seconds = Counter[str]()
        self.total_seconds = Counter[str]()  # of all threads

    @contextmanager
    def track(self, name: str) -> Iterator[ProgressCallback]:
        """Charge a task's CPU time to its kind, which is its name without the split, backbone, arm or counts."""
        kind = re.sub(r"^\[.*/|dinov2-s-|real-long-?|real-?|gan-?|\d[\d,]* ", "", name) or "fine-tuning"
        kind = "scores" if kind.endswith("scores") else kind.removeprefix("none-")
        thread_started = time.thread_time()
        process_started = time.process_time()
        yield lambda done, total: None
        self.driving_seconds[kind] += time.thread_time() - thread_started
        self.total_seconds[kind] += time.process_time() - process_started
        self.task_counts[kind] += 1


def idle_step(trainer: Any, *arguments: Any) -> Callable[[], Tensor]:
    """Return a step that only counts, as the host's part of a step runs while the device works on the one before."""

    def step() -> Tensor:
        trainer.steps_done += 1
        return torch.zeros(())

    return step


def pixels_as_features(encoder: Any, images: Tensor) -> Tensor:
    """Return a corner of each image's green channel in place of its features."""
    return images[:, 1, :16, :24].reshape(-1, FEATURE_WIDTH) / 64


def pixels_as_features_and_maps(encoder: Any, images: Tensor) -> tuple[Tensor, Tensor]:
    """Return those features, and a map in which every token has them."""
    features = pixels_as_features(encoder, images)
    return features, features[..., None, None].expand(-1, -1, encoder.map_side, encoder.map_side)


def sample_noise(generator: Any, count: int, seed: int, **options: Any) -> Iterator[Tensor]:
    """Yield batches of noise in place of samples. Each is copied, which stands for the copy from the device."""
    for start in range(0, count, 64):
        shape = min(64, count - start), PATCH_PX, PATCH_PX, 3
        pixels = NOISE[start + seed % 9999 :][: math.prod(shape)]
        yield torch.from_numpy(pixels.reshape(shape).copy())


def random_codes(trainer: Any) -> Tensor:
    """Read every training patch, and return a random code for each."""
    count = sum(len(batch) for batch in trainer.patches.in_order())
    return torch.randn(count, trainer.settings.code_length)


def first_pixels(batches: Iterable[Tensor]) -> SearchImages:
    """Read every batch, and keep one pixel of each image."""
    pixels = torch.cat([batch[:, 0, 0, 0].clone() for batch in batches])
    return SearchImages(pixels, pixels)


def no_matches(index: Any, queries: SearchImages, groups: Any = None) -> NearestMatches:
    """Return a similarity of zero for every query."""
    count = len(queries.grey)
    return NearestMatches(
        similarity=torch.zeros(count),
        nearest=torch.zeros(count, dtype=torch.long),
        pose=torch.eye(3).repeat(count, 1, 1),
    )


# What a GPU would compute, by its dotted name, and the stub that takes its place.
STUBS = {
    "wsi_ipf.workflow.training.select_fastest_step": idle_step,
    "wsi_ipf.pathology.cost.CostModel.time_once": lambda costs, timer, *arguments: 0,
    "classify.backbones.Encoder.forward": pixels_as_features,
    "classify.backbones.Encoder.features_and_maps": pixels_as_features_and_maps,
    "wsi_ipf.pathology.classifiers.features.colour_moments": lambda images: images[:, 1, 0, :6].float(),
    "gan.projected.trainer.ProjectedTrainer._fit_statistics_and_codes": random_codes,
    "gan.projected.trainer.ProjectedTrainer.sampling_generator": lambda trainer: trainer.average,
    "gan.projected.critic.VitFeatures.standardise": lambda features, real: None,
    "gan.sampling.sample_images": sample_noise,
    "wsi_ipf.pathology.synthesis.training.sample_images": sample_noise,
    "gan.memorisation.SearchImages.from_batches": first_pixels,
    "gan.memorisation.TrainingImageIndex.__init__": lambda index, images: setattr(index, "images", images),
    "gan.memorisation.TrainingImageIndex.nearest_whole": no_matches,
    "gan.memorisation.TrainingImageIndex.nearest_moved": no_matches,
    "wsi_ipf.pathology.synthesis.audit.metrics.downsample_batches": first_pixels,
    "wsi_ipf.pathology.synthesis.audit.metrics.find_fixed_pattern": lambda synthetic, real: FixedPattern(0, 0, 0),
}


def print_row(work: str, tasks: int | str, driving_seconds: float, total_seconds: float) -> None:
    """Print one row of the Markdown table."""
    print(f"| {work} | {tasks} | {driving_seconds:.1f} | {total_seconds - driving_seconds:.1f} |")


def main() -> None:
    """Run the study with its stubs, and print the CPU time of each kind of task."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--patches", type=int, default=30_000)
    options = parser.parse_args()

    table = draw_slides(options.folder / "slides", options.patches)
    study = options.folder / "study"
    shutil.rmtree(study / "work", ignore_errors=True)
    shutil.rmtree(study / "store/encoded", ignore_errors=True)

    timer = TaskTimer()
    thread_started = time.thread_time()
    process_started = time.process_time()
    with ExitStack() as stack:
        for target, stub in STUBS.items():
            stack.enter_context(patch(target, stub))
        wsi_ipf.run_study(table, study, arms=ARMS, synthetic_per_class=options.patches // 3, reporter=timer)
    driving = time.thread_time() - thread_started
    total = time.process_time() - process_started

    print("| Work | Tasks | Driving thread, CPU seconds | Other threads |\n|---|---|---|---|")
    for kind, tasks in timer.task_counts.items():
        print_row(kind, tasks, timer.driving_seconds[kind], timer.total_seconds[kind])
    print_row("outside tasks", "", driving - timer.driving_seconds.total(), total - timer.total_seconds.total())
    print_row("all", "", driving, total)


if __name__ == "__main__":
    main()
