"""What a generator's training leaves for the user to watch: sample grids and TensorBoard curves."""

from concurrent.futures import Future
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.tensorboard import SummaryWriter

from gan.sampling import sample
from gan.training import Trainer
from wsi_ipf.core.arrays import Pixels
from wsi_ipf.core.files import replacing
from wsi_ipf.core.threads import Workers

GRIDS, CURVE_POINTS = 10, 200


class Monitor:
    """Call `after_step` after each step. Grids are named by the class's number and the real images shown so far."""

    def __init__(self, trainer: Trainer[Any], folder: Path, numbers: list[int]) -> None:
        self.trainer, self.folder, self.numbers = trainer, folder, numbers
        self.writer: SummaryWriter | None = None
        self.saver = Workers(1)  # a grid takes as long to compress as several steps do on a GPU
        self.saved: list[Future[None]] = []

    def after_step(self) -> None:
        trainer = self.trainer

        def due(times: int) -> bool:
            return (
                trainer.steps_done * times // trainer.total_steps
                > (trainer.steps_done - 1) * times // trainer.total_steps
            )

        if not due(CURVE_POINTS):
            return
        shown, stage = trainer.schedule.images_after(trainer.steps_done), trainer.schedule.at(trainer.steps_done - 1)
        # After a resume, purge_step hides what the stopped run logged past its checkpoint.
        self.writer = self.writer or SummaryWriter(self.folder / "curves" / str(self.numbers[0]), purge_step=shown)
        for name, loss in trainer.losses.items():
            self.writer.add_scalar(f"loss/{name}", float(loss), shown)
        self.writer.add_scalar("level", stage.level + stage.alpha - 1, shown)
        if due(GRIDS):
            side, generator = trainer.settings.resolution, trainer.result()
            across = 8 if side <= 64 else 4
            for label, number in enumerate(self.numbers):
                images = torch.cat(list(sample(generator, across**2, 0, label=label, stage=stage))).numpy()
                path = self.folder / "samples" / f"{number}-{shown:09d}.png"
                self.saved.append(self.saver.submit(_save_grid, path, images, across, side))
            self.writer.flush()

    def close(self) -> None:
        if self.writer:
            self.writer.close()
        self.saver.shutdown()
        for saved in self.saved:
            saved.result()


def _save_grid(path: Path, images: Pixels, across: int, side: int) -> None:
    grid = Image.fromarray(np.vstack([np.hstack(list(row)) for row in np.split(images, across)]))
    with replacing(path) as temporary:
        grid.resize((across * side,) * 2, Image.Resampling.NEAREST).save(temporary, compress_level=1)
