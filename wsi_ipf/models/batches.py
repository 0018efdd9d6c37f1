"""A view's patches in memory, and balanced batches of them."""

from collections.abc import Callable, Collection

import torch
from torch import Tensor

from classify.sampling import BalancedSampler
from wsi_ipf.digests import case_digest
from wsi_ipf.store import Entry, Store, View
from wsi_ipf.workflow.artifacts import Artifact
from wsi_ipf.workflow.devices import Compute


def digests_of(cases: Collection[str]) -> tuple[str, ...]:
    """Settings name cases by digest, so that a model that is handed on lists no ids."""
    return tuple(sorted(map(case_digest, cases)))


def view_of(store: Artifact, cases: Collection[str] | None) -> View:
    """The patches of the cases with these digests, or all."""
    view, wanted = Store.of(store).view(), set(cases or ())
    return view if cases is None else view.where(lambda entry: case_digest(entry.case) in wanted)


class PatchBatches:
    def __init__(self, view: View, size: int, class_of: Callable[[Entry], int], seed: int, compute: Compute) -> None:
        classes = view.per_patch(class_of)
        self.sampler = BalancedSampler(classes, view.per_patch(lambda entry: entry.case), seed)
        self.pixels = compute.resident(torch.from_numpy(view.load(size)))
        self.classes = torch.tensor(classes, device=self.pixels.device)
        self.device = compute.device

    def draw(self, step: int, count: int) -> tuple[Tensor, Tensor]:
        """uint8 images, N x 3 x H x W and channels-last, and their classes, on the device."""
        chosen = torch.from_numpy(self.sampler.draw(step, count)).to(self.pixels.device, non_blocking=True)
        images = self.pixels.index_select(0, chosen).to(self.device).permute(0, 3, 1, 2)
        return images, self.classes[chosen].to(self.device)
