"""What the host does while a GPU waits, in a `standard` study: python -m benchmarks.host_time FOLDER [--patches N]

The study is real, of 24 drawn slides, but whatever a GPU would compute is replaced by nothing. Each kind of task is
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

CASES, SIDE, WIDTH = 24, 256, 384
ARMS = ["real", "gan", "real-long", "colour", "count", "frozen"]
NOISE = np.random.default_rng(0).integers(256, size=2**24, dtype=np.uint8)


def draw_slides(folder: Path, patches: int) -> Path:
    table = folder / "cohort.csv"
    if table.exists():
        return table
    folder.mkdir(parents=True)
    across = math.ceil(math.sqrt(patches / CASES))
    width, height = SIDE * across, SIDE * round(patches / CASES / across)
    for case in range(CASES):
        grain = np.random.default_rng(case).integers(-40, 40, (height // 8, width // 8, 1))
        tissue = cv2.resize((grain + np.array([190, 110, 170])).astype(np.uint8), (width, height))
        slide = np.pad(tissue, ((SIDE, SIDE), (SIDE, SIDE), (0, 0)), constant_values=243)
        write_svs(folder / f"{case}.svs", slide, PAPER_PATCH_UM / SIDE)
    rows = [(f"P{case}", ("IPF", "NSIP")[case % 2], f"{case}.svs") for case in range(CASES)]
    write_csv(table, ("case", "label", "path"), rows)
    return table


class Clock(Reporter):
    """Adds up CPU seconds by the kind of task."""

    def __init__(self) -> None:
        self.driving, self.all_threads, self.tasks = Counter[str](), Counter[str](), Counter[str]()

    @contextmanager
    def track(self, name: str) -> Iterator[ProgressCallback]:
        kind = re.sub(r"^\[.*/|dinov2-s-|real-long-?|real-?|gan-?|\d[\d,]* ", "", name) or "fine-tuning"
        kind = "scores" if kind.endswith("scores") else kind.removeprefix("none-")
        driving, all_threads = time.thread_time(), time.process_time()
        yield lambda done, total: None
        self.driving[kind] += time.thread_time() - driving
        self.all_threads[kind] += time.process_time() - all_threads
        self.tasks[kind] += 1


def idle_step(trainer: Any, *arguments: Any) -> Callable[[], Tensor]:
    """The host's part of a step runs while the device works on the one before."""

    def step() -> Tensor:
        trainer.steps_done += 1
        return torch.zeros(())

    return step


def drawn_noise(generator: Any, count: int, seed: int, **options: Any) -> Iterator[Tensor]:
    """The copy stands for that from the device."""
    for start in range(0, count, 64):
        shape = min(64, count - start), SIDE, SIDE, 3
        yield torch.from_numpy(NOISE[start + seed % 9999 :][: math.prod(shape)].reshape(shape).copy())


def patch_codes(trainer: Any) -> Tensor:
    return torch.randn(sum(map(len, trainer.patches.in_order())), trainer.settings.code_length)


def first_pixels(batches: Iterable[Tensor]) -> SearchImages:
    pixels = torch.cat([batch[:, 0, 0, 0].clone() for batch in batches])
    return SearchImages(pixels, pixels)


def no_matches(training: Any, queries: SearchImages, groups: Any = None) -> NearestMatches:
    count = len(queries.grey)
    return NearestMatches(torch.zeros(count), torch.zeros(count, dtype=torch.long), torch.eye(3).repeat(count, 1, 1))


NOTHING = {
    "wsi_ipf.workflow.training.select_fastest_step": idle_step,
    "wsi_ipf.pathology.cost.CostModel.time_once": lambda costs, timer, *arguments: 0,
    "classify.backbones.Encoder.forward": lambda encoder, images: images[:, 1, :16, :24].reshape(-1, WIDTH) / 64,
    "wsi_ipf.pathology.classifiers.features.colour_moments": lambda images: images[:, 1, 0, :6].float(),
    "gan.projected.trainer.ProjectedTrainer._fit_statistics_and_codes": patch_codes,
    "gan.projected.trainer.ProjectedTrainer.sampling_generator": lambda trainer: trainer.average,
    "gan.projected.critic.VitFeatures.standardise": lambda features, real: None,
    "gan.sampling.sample_images": drawn_noise,
    "wsi_ipf.pathology.synthesis.training.sample_images": drawn_noise,
    "gan.memorisation.SearchImages.from_batches": first_pixels,
    "gan.memorisation.TrainingImageIndex.__init__": lambda training, images: setattr(training, "images", images),
    "gan.memorisation.TrainingImageIndex.nearest_whole": no_matches,
    "gan.memorisation.TrainingImageIndex.nearest_moved": no_matches,
    "wsi_ipf.pathology.synthesis.audit.metrics.downsample_batches": first_pixels,
    "wsi_ipf.pathology.synthesis.audit.metrics.find_fixed_pattern": lambda synthetic, real: FixedPattern(0, 0, 0),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--patches", type=int, default=30_000)
    options = parser.parse_args()
    table, study = draw_slides(options.folder / "slides", options.patches), options.folder / "study"
    shutil.rmtree(study / "work", ignore_errors=True)
    shutil.rmtree(study / "store/encoded", ignore_errors=True)
    clock, started, started_in_all = Clock(), time.thread_time(), time.process_time()
    with ExitStack() as patched:
        for target, replacement in NOTHING.items():
            patched.enter_context(patch(target, replacement))
        wsi_ipf.run_study(table, study, arms=ARMS, synthetic_per_class=options.patches // 3, reporter=clock)
    driving, all_threads = time.thread_time() - started, time.process_time() - started_in_all
    rows = [(kind, clock.tasks[kind], seconds, clock.all_threads[kind]) for kind, seconds in clock.driving.items()]
    rows.append(("outside tasks", "", driving - clock.driving.total(), all_threads - clock.all_threads.total()))
    rows.append(("all", "", driving, all_threads))
    print("| Work | Tasks | Driving thread, CPU seconds | Other threads |\n|---|---|---|---|")
    for kind, tasks, own, together in rows:
        print(f"| {kind} | {tasks} | {own:.1f} | {together - own:.1f} |")


if __name__ == "__main__":
    main()
