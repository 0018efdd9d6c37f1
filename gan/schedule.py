"""When each resolution fades in and settles."""

import math
from typing import NamedTuple

from gan.settings import GanSettings


class Stage(NamedTuple):
    level: int  # 0 is 4 px
    alpha: float  # weight of the newest level
    batch: int
    first: bool  # the first step at this level


class Schedule:
    def __init__(self, settings: GanSettings, patches: int) -> None:
        epochs = settings.epochs_per_phase
        images = settings.images_per_phase if epochs is None else epochs * patches
        self.batches = [settings.batch(level) for level in range(settings.levels)]
        self.phase_steps = [math.ceil(images / batch) for batch in self.batches]
        # 4 px has nothing to fade from.
        self.level_steps = [steps * (2 if level else 1) for level, steps in enumerate(self.phase_steps)]
        self.total_steps = sum(self.level_steps)

    def at(self, step: int) -> Stage:
        for level, steps in enumerate(self.level_steps):
            if step < steps:
                alpha = min(1.0, (step + 1) / self.phase_steps[level]) if level else 1.0
                return Stage(level, alpha, self.batches[level], step == 0)
            step -= steps
        raise IndexError("the schedule has ended")
