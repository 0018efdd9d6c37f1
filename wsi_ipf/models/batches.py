"""A view's patches in balanced batches: from memory where they fit, and otherwise from the store."""

import os
from collections.abc import Callable, Collection

import numpy as np
import torch
from torch import Tensor

from classify.sampling import BalancedSampler
from wsi_ipf.digests import case_digest
from wsi_ipf.errors import InputError
from wsi_ipf.slides.canvas import resized
from wsi_ipf.slides.tiler import Workers
from wsi_ipf.store import Entry, Store, View
from wsi_ipf.workflow.artifacts import Artifact
from wsi_ipf.workflow.devices import Compute

BUDGET_VARIABLE, BUDGET_GB = "WSI_IPF_PATCH_MEMORY_GB", 8.0


def digests_of(cases: Collection[str]) -> tuple[str, ...]:
    """Settings name cases by digest, so that a model that is handed on lists no ids."""
    return tuple(sorted(map(case_digest, cases)))


def view_of(store: Artifact, cases: Collection[str] | None) -> View:
    """The patches of the cases with these digests, or all."""
    view, wanted = Store.of(store).view(), set(cases or ())
    return view if cases is None else view.where(lambda entry: case_digest(entry.case) in wanted)


def memory_budget() -> float:
    try:
        return float(os.environ.get(BUDGET_VARIABLE, BUDGET_GB)) * 1e9
    except ValueError as error:
        raise InputError(f"{BUDGET_VARIABLE} must be a number of gigabytes, such as {BUDGET_GB:g}.") from error


class PatchBatches:
    """The batches are the same either way."""

    def __init__(self, view: View, size: int, class_of: Callable[[Entry], int], seed: int, compute: Compute) -> None:
        classes = view.per_patch(class_of)
        self.sampler = BalancedSampler(classes, view.per_patch(lambda entry: entry.case), seed)
        self.size, self.device, self.classes = size, compute.device, torch.tensor(classes, device=compute.device)
        fits = len(view) * size * size * 3 <= memory_budget()
        self.pixels = compute.resident(torch.from_numpy(view.load(size))) if fits else None
        self.read, self.readers = view.reader(), Workers()

    def draw(self, step: int, count: int) -> tuple[Tensor, Tensor]:
        """uint8 images, N x 3 x H x W and channels-last, and their classes, on the device."""
        numbers = self.sampler.draw(step, count)
        chosen = torch.from_numpy(numbers).to(self.device, non_blocking=True)
        if self.pixels is None:
            patches = self.readers.map(lambda number: resized(self.read(number), self.size, self.size), numbers)
            images = torch.from_numpy(np.stack(list(patches)))
        else:
            images = self.pixels.index_select(0, chosen if self.pixels.is_cuda else torch.from_numpy(numbers))
        return images.to(self.device).permute(0, 3, 1, 2), self.classes[chosen]
