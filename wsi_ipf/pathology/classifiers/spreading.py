"""Scoring patches on several devices, a case at a time."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from wsi_ipf.core.progress import Update
from wsi_ipf.pathology.classifiers.record import Model
from wsi_ipf.pathology.classifiers.trained import Scores, Trained
from wsi_ipf.pathology.store import Entry, Store, View
from wsi_ipf.workflow.machines import Machines, require_shared


def score_on(machines: Machines, model: Model, view: View, update: Update) -> Scores:
    parts = view.by_case()
    if not machines.scheduler and min(len(parts), len(machines.devices)) == 1:
        return Trained(model, machines.devices[0]).score(view, update)
    from wsi_ipf.workflow.cluster import map_on_workers

    calls = [(model.path.absolute(), view.path.absolute(), part.entries) for part in parts.values()]
    owners = np.array(view.per_patch(lambda entry: entry.case))
    whole = Scores(np.zeros((len(view), len(model.job.classes.names))), {}, {})
    for case, scores in zip(parts, map_on_workers(machines, score_case, calls, update), strict=True):
        whole.patches[owners == case] = scores.patches
        whole.cases.update(scores.cases)
        whole.distances.update(scores.distances)
    return whole


def score_case(model: Path, store: Path, entries: Sequence[Entry]) -> Scores:
    from wsi_ipf.workflow.cluster import worker_device

    require_shared(model, store)
    view = View(Store.open(store), entries)
    return Trained(Model.open(model), worker_device()).score(view, lambda done, total: None)
