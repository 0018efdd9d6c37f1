"""Scoring patches on several devices, a case at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from wsi_ipf.core.progress import Update
from wsi_ipf.pathology.classifiers.record import Model
from wsi_ipf.pathology.classifiers.trained import Scores, Trained
from wsi_ipf.pathology.slides.settings import TileSettings
from wsi_ipf.pathology.store import Entry, Store, View
from wsi_ipf.workflow.machines import Machines, require_shared


@dataclass(frozen=True)
class Scorer:
    machines: Machines
    model: Model

    @cached_property
    def here(self) -> Trained:
        """In this process, loaded once."""
        return Trained(self.model, self.machines.devices[0])

    def score(self, view: View, update: Update) -> Scores:
        parts = view.by_case()
        if not self.machines.scheduler and min(len(parts), len(self.machines.devices)) == 1:
            return self.here.score(view, update)
        from wsi_ipf.workflow.cluster import map_on_workers

        shared = self.model.path.absolute(), view.path.absolute(), view.size, view.tiling
        calls = [(*shared, part.entries) for part in parts.values()]
        found = map_on_workers(self.machines, score_case, calls, update)
        owners = np.array(view.per_patch(lambda entry: entry.case))
        patches = np.zeros((len(view), len(self.model.job.classes.names)))
        for case, scores in zip(parts, found, strict=True):
            patches[owners == case] = scores.patches
        by_case: dict[str, Any] = {
            field: {case: value for scores in found for case, value in getattr(scores, field).items()}
            for field in Scores._fields[1:]
        }
        return Scores(patches, **by_case)


def score_case(model: Path, store: Path, size: int, tiling: TileSettings, entries: Sequence[Entry]) -> Scores:
    """Score a case on a worker. The store's index is not read, as it may not list these entries yet."""
    from wsi_ipf.workflow.cluster import worker_device

    require_shared(model, store)
    view = View(Store(store, size, entries, {}, tiling=tiling), entries)
    return Trained(Model.open(model), worker_device()).score(view, lambda done, total: None)
