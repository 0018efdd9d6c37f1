"""A view's patches in balanced batches: from memory where they fit, and otherwise from the store."""

import math
import os
from collections.abc import Callable, Iterable, Iterator
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from classify.sampling import BalancedSampler
from wsi_ipf.core.arrays import Pixels
from wsi_ipf.core.errors import InputError
from wsi_ipf.core.threads import Workers
from wsi_ipf.pathology.slides.canvas import resized
from wsi_ipf.pathology.store import Entry, View
from wsi_ipf.pathology.store.feeding import batch_size, fed
from wsi_ipf.workflow.devices import Compute

BUDGET_VARIABLE, BUDGET_GB = "WSI_IPF_PATCH_MEMORY_GB", 8.0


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
        self.pixels = _load(view, size, compute) if fits else None
        self.view, self.compute = view, compute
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

    def in_order(self) -> Iterator[Tensor]:
        """Yield every patch once, in uint8 batches of N x 3 x H x W."""
        if self.pixels is None:
            return fed(self.view, self.size, self.compute)
        return iter(self.pixels.permute(0, 3, 1, 2).split(batch_size(self.size, self.compute)))


def _load(view: View, size: int, compute: Compute) -> Tensor:
    """Return all patches, N x size x size x 3, on the device if they fit there. Threads read them."""
    shape = len(view), size, size, 3
    device = compute.device if compute.has_room_for(math.prod(shape)) else torch.device("cpu")
    pixels = torch.empty(shape, dtype=torch.uint8, device=device)
    done = 0
    for images in fed(view, size, compute):
        pixels[done : done + len(images)].copy_(images.permute(0, 2, 3, 1))
        done += len(images)
    return pixels


def batched(patches: Iterable[Pixels], compute: Compute) -> Iterator[Tensor]:
    """uint8 on the host, N x 3 x H x W and channels-last. `feeding.fed` is faster for a view."""
    stream = iter(patches)
    for first in stream:
        batch = [first, *islice(stream, batch_size(len(first), compute) - 1)]
        yield torch.from_numpy(np.stack(batch)).permute(0, 3, 1, 2)
