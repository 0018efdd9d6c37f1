"""Random flips and rotations."""

import numpy as np
import torch

from classify.transforms import random_flip_rotate


def test_augmentation_gives_the_eight_symmetries_evenly():
    image = np.arange(9).reshape(3, 3)
    expected = {np.rot90(side, turns).tobytes() for side in (image, image.T) for turns in range(4)}
    batch = random_flip_rotate(torch.tensor(image).expand(4000, 1, 3, 3), torch.Generator().manual_seed(0))
    orientations, counts = np.unique(batch.numpy(), axis=0, return_counts=True)
    assert {orientation.tobytes() for orientation in orientations} == expected
    assert counts.min() > 430
