"""Scoring the points of a sampling grid plane by plane, so that overlapping patches share their convolutions."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from wsi_ipf.core.arrays import Hounsfield, Ints
from wsi_ipf.ct.patterns.networks import PatternNetwork
from wsi_ipf.ct.patterns.views import NORMALS, SIDE, SLAB, halved
from wsi_ipf.workflow.devices import Compute


@torch.no_grad()
def dense_probabilities(
    networks: Mapping[str, PatternNetwork], grid: Hounsfield, points: Ints, step: int, compute: Compute
) -> dict[str, Tensor]:
    """What each network makes of the points' patches. In any plane that is used, points lie `step` pixels apart."""
    found = {}
    precision = torch.autocast(compute.device.type, compute.autocast, enabled=compute.autocast is not None)
    # Nearly every plane has a shape of its own, for which cuDNN would time all its kernels again.
    with precision, torch.backends.cudnn.flags(enabled=True, benchmark=False):
        for name, network in networks.items():
            parts = [_hidden(network.eval(), view, grid, points, step, compute) for view in network.branches]
            found[name] = network.head(torch.stack(parts).sum(0)).double().softmax(1).cpu()
    return found


def _hidden(network: PatternNetwork, view: str, grid: Hounsfield, points: Ints, step: int, compute: Compute) -> Tensor:
    axis, scale = NORMALS.get(view, 0), 2 if view == "wide" else 1
    reach = SLAB // 2 if view == "slab" else 0
    planes, within, half = np.moveaxis(grid, axis, 0), np.delete(points, axis, 1), SIDE // 2 * scale
    parts, order = [], []
    for number in np.unique(points[:, axis]):
        here = np.flatnonzero(points[:, axis] == number)
        (top, left), (bottom, right) = within[here].min(0), within[here].max(0)
        pixels = planes[number - reach : number + reach + 1, top - half : bottom + half, left - half : right + half]
        pixels = halved(pixels[0])[None] if view == "wide" else np.ascontiguousarray(pixels)
        image = network.standardised(torch.from_numpy(pixels).to(compute.device))
        rows, columns = ((within[here] - (top, left)) // step).T
        parts.append(network.branches[view](image[None], step // scale // 4)[0, :, rows, columns].T)
        order.append(here)
    return torch.cat(parts)[np.argsort(np.concatenate(order))]
