"""Whether the maps in `predict`'s report point at what decides: python benchmarks/attribution.py MODEL STORE

A square from a patch of the other class is planted in a patch, a third as wide, at a random place. Where that moves
the score by a logit or more, the map's strongest cell for the other class should lie on it, as one in nine does by
chance. The patch's own tissue may score more strongly, so the cell that the square changed most is counted too.
"""

import argparse

import numpy as np
import torch
from torch import Tensor

from classify.attribution import Attributor
from wsi_ipf import Store
from wsi_ipf.experiment.labels import Classes
from wsi_ipf.pathology.classifiers.model import SavedModel
from wsi_ipf.pathology.classifiers.predictor import Predictor
from wsi_ipf.pathology.store import View


def load_class(view: View, classes: Classes, class_index: int, count: int, side: int) -> tuple[Tensor, ...]:
    """Return evenly spaced patches of one class, each a uint8 batch of 1 x 3 x side x side."""
    class_view = view.where(lambda entry: classes.class_index(entry.label) == class_index)
    patches = torch.from_numpy(class_view.load_evenly_spaced(count, side))
    return patches.permute(0, 3, 1, 2).split(1)


def peak_is_on_square(evidence: Tensor, side: int, top: int, left: int, width: int) -> bool:
    """Return whether the centre of a map's highest cell lies on a square. All lengths are in the patch's pixels."""
    peak = np.array(divmod(int(evidence.argmax()), len(evidence)))
    offset = (peak + 0.5) * side / len(evidence) - (top, left)
    return bool(((offset >= 0) & (offset < width)).all())


def main() -> None:
    """Plant the squares, and print how often the maps find them."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="of two classes")
    parser.add_argument("store", help="with labels")
    parser.add_argument("--pairs", type=int, default=200)
    options = parser.parse_args()

    predictor = Predictor(SavedModel.open(options.model), "cpu")
    assert predictor.encoder
    view = Store.open(options.store).view()
    job = predictor.model.job
    side = predictor.encoder.tiles * job.side
    negatives, positives = (load_class(view, job.classes, index, options.pairs, side) for index in (0, 1))
    encoder = predictor.compute.to_device(predictor.encoder).eval()
    attributor = Attributor(encoder, negatives[0], predictor.compute.autocast)

    def margin(features: Tensor) -> Tensor:
        return predictor.head.patch_logits(features).diff()[:, 0]

    rng = np.random.default_rng(0)
    width = side // 3
    pairs = list(zip(negatives, positives, strict=False))
    hits = []
    for index, (negative, positive) in enumerate(pairs):
        host, donor = (negative, positive) if index % 2 else (positive, negative)
        sign = 1 if donor is positive else -1
        top, left = rng.integers(side - width + 1, size=2)
        image = host.clone()
        image[..., top : top + width, left : left + width] = donor[..., width : 2 * width, width : 2 * width]
        before = attributor(host, margin)
        after = attributor(image, margin)
        if sign * margin(torch.stack([before.features, after.features])).diff() >= 1:
            maps = after.evidence, after.evidence - before.evidence
            hits.append([peak_is_on_square(sign * evidence, side, top, left, width) for evidence in maps])

    strongest, most_changed = np.sum(hits, 0)
    print(
        f"{'Split' if attributor.uses_cam else 'Covered'}: {len(hits)} of {len(pairs)} squares moved the score. "
        f"The strongest cell lay on {strongest} of them, and the cell that changed most on {most_changed}."
    )


if __name__ == "__main__":
    main()
