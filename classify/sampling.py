"""Which examples go into a batch."""

import numpy as np
from numpy.typing import ArrayLike, NDArray


class BalancedSampler:
    """Draws a class, then one of its cases, then one of that case's examples, so that no large biopsy dominates.

    A draw depends only on the seed and the step, so there is no state to save.
    """

    def __init__(self, classes: ArrayLike, cases: ArrayLike, seed: int) -> None:
        class_ids = np.unique(classes, return_inverse=True)[1]
        case_ids = np.unique(cases, return_inverse=True)[1]
        groups, group_ids, sizes = np.unique(
            np.column_stack([class_ids, case_ids]), axis=0, return_inverse=True, return_counts=True
        )
        cases_in_class = np.bincount(groups[:, 0])
        weights = 1 / (cases_in_class[class_ids] * sizes[group_ids.ravel()])
        self.cumulative = np.cumsum(weights) / weights.sum()
        self.seed = seed

    def draw(self, step: int, count: int) -> NDArray[np.intp]:
        points = np.random.default_rng([self.seed, step]).random(count)
        return np.searchsorted(self.cumulative[:-1], points, side="right")
