"""Which resolution each step trains, counted in real images shown."""

import math
from typing import NamedTuple

from gan.settings import GanSettings


class Stage(NamedTuple):
    level: int  # 0 is 4 px
    alpha: float  # weight of the newest level
    batch: int
    first: bool  # the first step at this level


class Span(NamedTuple):
    level: int
    batch: int
    steps: int


class Schedule:
    """PGGAN's levels share the images equally, and each fades in over half of its share. The others have one level."""

    def __init__(self, settings: GanSettings, patches: int, classes: int = 1) -> None:
        top = settings.levels - 1
        levels = range(0 if settings.model == "pggan" else top, top + 1)
        images = settings.total_images(patches, classes) / len(levels)
        batches = [max(settings.batch, min(settings.max_batch, settings.batch << (top - level))) for level in levels]
        self.spans = [Span(level, n, math.ceil(images / n)) for level, n in zip(levels, batches, strict=True)]
        self.total_steps = sum(span.steps for span in self.spans)

    def at(self, step: int) -> Stage:
        for span in self.spans:
            if step < span.steps:
                alpha = 1.0 if span is self.spans[0] else min(1.0, 2 * (step + 1) / span.steps)
                return Stage(span.level, alpha, span.batch, step == 0)
            step -= span.steps
        raise IndexError("the schedule has ended")

    def images_after(self, steps: int) -> int:
        shown = 0
        for span in self.spans:
            shown += span.batch * min(steps, span.steps)
            steps = max(0, steps - span.steps)
        return shown
