"""A generator's loss curves: a table and a plot, and TensorBoard's events if that is installed."""

import csv
import time
from collections import defaultdict
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from wsi_ipf.core.tables import write_csv

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter

PLOT_EVERY_SECONDS = 60.0
PLOT_DPI = 80


class CurvePoint(NamedTuple):
    """A row of the table: one curve's value after so many real images."""

    images: int
    name: str
    value: float


class CurveWriter:
    """A writer of one network's curves, to PATH.csv and PATH.png, and for TensorBoard to the folder PATH.

    Args:
        path: The files' path, without a suffix.
        first_images: The images seen at the first point that it will get. What a stopped run logged from there on is
            dropped.
    """

    def __init__(self, path: Path, first_images: int) -> None:
        self.table = path.with_suffix(".csv")
        self.points = [point for point in _read_points(self.table) if point.images < first_images]
        self.last_plotted = time.monotonic()
        self.events: SummaryWriter | None = None
        if find_spec("tensorboard"):
            from torch.utils import tensorboard

            self.events = tensorboard.SummaryWriter(path, purge_step=first_images)

    def add(self, images: int, values: Mapping[str, float]) -> None:
        """Log each curve's value, by its name, after so many real images."""
        self.points += [CurvePoint(images, name, value) for name, value in values.items()]
        write_csv(self.table, CurvePoint._fields, self.points)
        if self.events:
            for name, value in values.items():
                self.events.add_scalar(name, value, images)
            self.events.flush()
        if time.monotonic() - self.last_plotted >= PLOT_EVERY_SECONDS:
            self._plot()

    def close(self) -> None:
        """Draw the plot for the last time, and close TensorBoard's file."""
        self._plot()
        if self.events:
            self.events.close()

    def _plot(self) -> None:
        """Draw the losses over the images seen."""
        from wsi_ipf.experiment.plots import new_figure, write_png  # only training needs matplotlib

        curves = defaultdict(list)
        for point in self.points:
            if point.name.startswith("loss/"):
                curves[point.name.removeprefix("loss/")].append((point.images, point.value))
        figure = new_figure(7, 4)
        axes = figure.subplots()
        for name, points in curves.items():
            axes.plot(*zip(*points, strict=True), label=name, linewidth=1)
        axes.set(xlabel="Real images seen", ylabel="Loss")
        figure.legend(loc="outside right upper")
        write_png(self.table.with_suffix(".png"), figure, PLOT_DPI)
        self.last_plotted = time.monotonic()


def _read_points(table: Path) -> list[CurvePoint]:
    if not table.exists():
        return []
    with table.open(encoding="utf-8-sig", newline="") as file:
        return [CurvePoint(int(row["images"]), row["name"], float(row["value"])) for row in csv.DictReader(file)]
