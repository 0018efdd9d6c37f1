"""Whether the maps in `predict`'s report point at what decides: python benchmarks/attribution.py MODEL STORE

A square from a patch of the other class is planted in a patch, a third as wide, at a random place. Where that moves
the score by a logit or more, the map's strongest cell for the other class should lie on it, as one in nine does by
chance. The patch's own tissue may speak more strongly, so the cell that the square changed most is counted too.
"""

import argparse

import numpy as np
import torch

from classify.attribution import Attributor
from wsi_ipf import Store
from wsi_ipf.pathology.classifiers.model import SavedModel
from wsi_ipf.pathology.classifiers.predictor import Predictor


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="of two classes")
    parser.add_argument("store", help="with labels")
    parser.add_argument("--pairs", type=int, default=200)
    options = parser.parse_args()
    trained, view = Predictor(SavedModel.open(options.model), "cpu"), Store.open(options.store).view()
    assert trained.encoder
    classes, side, random = (
        trained.model.job.classes,
        trained.encoder.tiles * trained.model.job.side,
        np.random.default_rng(0),
    )
    negative, positive = (
        torch.from_numpy(
            view.where(lambda e, n=n: classes.class_index(e.label) == n).load_evenly_spaced(options.pairs, side)
        )
        .permute(0, 3, 1, 2)
        .split(1)
        for n in (0, 1)
    )
    attributor = Attributor(trained.compute.to_device(trained.encoder).eval(), negative[0], trained.compute.autocast)

    def margin(features: torch.Tensor) -> torch.Tensor:
        return trained.head.patch_logits(features).diff()[:, 0]

    hits, width = [], side // 3
    for number, pair in enumerate(zip(negative, positive, strict=False)):
        (host, donor), sign = (pair, 1) if number % 2 else (pair[::-1], -1)
        top, left = random.integers(side - width + 1, size=2)
        image = host.clone()
        image[..., top : top + width, left : left + width] = donor[..., width : 2 * width, width : 2 * width]
        before, after = attributor(host, margin), attributor(image, margin)
        if sign * margin(torch.stack([before.features, after.features])).diff() >= 1:
            maps = after.evidence, after.evidence - before.evidence
            peaks = np.array([divmod(int((sign * one).argmax()), len(one)) for one in maps])
            offsets = (peaks + 0.5) * side / len(after.evidence) - (top, left)
            hits.append(((offsets >= 0) & (offsets < width)).all(1))
    strongest, most_changed = np.sum(hits, 0)
    print(
        f"{'Split' if attributor.uses_cam else 'Covered'}: {len(hits)} of {number + 1} squares moved the score. "
        f"The strongest cell lay on {strongest} of them, and the cell that changed most on {most_changed}."
    )


if __name__ == "__main__":
    main()
