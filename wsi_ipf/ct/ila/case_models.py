"""Case models, which map a scan's profile of slice probabilities to its probability of ILA.

All are regressions, as the target of an indeterminate case may be 0.5.
"""

from collections.abc import Iterator
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.interpolate import make_interp_spline
from sklearn.ensemble import RandomForestRegressor
from sklearn.svm import SVR
from torch import Tensor, nn
from torch.nn import functional

from classify.metrics import youden_threshold
from classify.settings import FitSettings
from classify.training import BalancedSampler, SupervisedTrainer, predict_outputs
from wsi_ipf.core.arrays import Floats, Ints
from wsi_ipf.ct.base.estimators import EstimatorArrays, estimator_to_arrays, predict_from_arrays
from wsi_ipf.ct.table import ILA

CASE_MODEL_KINDS = ("svm", "forest", "cnn")
HYPERPARAMETER_GRIDS: dict[str, dict[str, list[Any]]] = {
    "svm": {"C": [0.3, 3, 30], "gamma": [0.01, 0.1, 1]},
    "forest": {"max_depth": [2, None]},
    "cnn": {"width": [4, 16]},
}
# The targets of no ILA, indeterminate and ILA, under the paper's two-label and three-label methods.
GRADE_TARGETS = {2: np.array([0, 0, 1.0]), 3: np.array([0, 0.5, 1])}
PROFILE_LENGTH = 64
CNN_FIT = FitSettings(batch=16, learning_rate=1e-2)


class CaseModelOptions(NamedTuple):
    """The settings of the case models that are not searched."""

    trees: int  # of a forest
    steps: int  # of a CNN's training
    seed: int


class ProfileNetwork(nn.Module):
    """A small 1D CNN over a profile, with `width` channels in each convolution."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv1d(1, width, kernel_size=5, stride=2, padding=2),
            nn.ReLU(),
            nn.Conv1d(width, width, kernel_size=5, stride=2, padding=2),
            nn.ReLU(),
            nn.AdaptiveAvgPool1d(4),
            nn.Flatten(),
            nn.Linear(4 * width, 1),
        )

    def forward(self, profiles: Tensor) -> Tensor:
        """Return N logits for N profiles of probabilities."""
        centred = 4 * profiles[:, None].float() - 2
        return self.layers(centred)[:, 0]


def resample_profile(probabilities: Floats) -> Floats:
    """Resample a scan's slice probabilities, from apex to base, to `PROFILE_LENGTH` values with a cubic spline."""
    if len(probabilities) == 1:
        return np.full(PROFILE_LENGTH, probabilities[0])
    degree = min(3, len(probabilities) - 1)
    spline = make_interp_spline(np.linspace(0, 1, len(probabilities)), probabilities, degree)
    return spline(np.linspace(0, 1, PROFILE_LENGTH)).clip(0, 1)


def fit_case_model(
    kind: str, num_labels: int, profiles: Floats, grades: Ints, folds: NDArray[np.str_], options: CaseModelOptions
) -> tuple[EstimatorArrays, float]:
    """Choose a case model's hyperparameters by out-of-fold Brier score, and fit it to all scans.

    Args:
        kind: One of `CASE_MODEL_KINDS`.
        num_labels: 2 or 3, which decides the target of an indeterminate case.
        profiles: A resampled profile for each scan.
        grades: Each scan's ILA grade.
        folds: Each scan's inner fold.
        options: The settings that are not searched.

    Returns:
        The model, and the Youden threshold of its out-of-fold scores.
    """
    targets = GRADE_TARGETS[num_labels][grades]
    is_ila = grades == ILA
    weights = 1 / (2 * np.where(is_ila, is_ila.mean(), 1 - is_ila.mean()))  # ILA and the rest count equally

    def score_out_of_fold(hyperparameters: dict[str, Any]) -> Floats:
        scores = np.zeros(len(profiles))
        for fold in np.unique(folds):
            train = folds != fold
            model = _fit(kind, hyperparameters, profiles[train], targets[train], weights[train], options)
            scores[~train] = predict_case_probabilities(model, profiles[~train])
        return scores

    trials = [(hyperparameters, score_out_of_fold(hyperparameters)) for hyperparameters in _iterate_grid(kind)]
    best, best_scores = min(trials, key=lambda trial: weights @ (trial[1] - targets) ** 2)
    return _fit(kind, best, profiles, targets, weights, options), youden_threshold(is_ila, best_scores)


def predict_case_probabilities(model: EstimatorArrays, profiles: Floats) -> Floats:
    """Return the probability of ILA for each profile."""
    if "kind" in model:  # otherwise it is a CNN's state dict
        return predict_from_arrays(model, profiles).clip(0, 1)
    network = ProfileNetwork(width=len(model["layers.0.weight"]))
    network.load_state_dict({name: torch.from_numpy(array) for name, array in model.items()})
    return predict_outputs(network, torch.from_numpy(profiles)).double().sigmoid().numpy()


def _iterate_grid(kind: str) -> Iterator[dict[str, Any]]:
    """Yield every combination of a kind's hyperparameters."""
    grid = HYPERPARAMETER_GRIDS[kind]
    for values in product(*grid.values()):
        yield dict(zip(grid, values, strict=True))


def _fit(
    kind: str,
    hyperparameters: dict[str, Any],
    profiles: Floats,
    targets: Floats,
    weights: Floats,
    options: CaseModelOptions,
) -> EstimatorArrays:
    """Fit one model. A CNN balances the classes by sampling, and so ignores the sample weights."""
    if kind == "cnn":
        return _fit_cnn(profiles, targets, options, **hyperparameters)
    if kind == "svm":
        estimator = SVR(epsilon=0.05, **hyperparameters)
    else:
        estimator = RandomForestRegressor(
            options.trees, max_features="sqrt", random_state=options.seed, **hyperparameters
        )
    return estimator_to_arrays(estimator.fit(profiles, targets, sample_weight=weights))


def _fit_cnn(profiles: Floats, targets: Floats, options: CaseModelOptions, width: int) -> EstimatorArrays:
    torch.manual_seed(options.seed)
    network = ProfileNetwork(width)
    sampler = BalancedSampler(targets == 1, np.arange(len(profiles)), options.seed)

    def load_batch(step: int) -> tuple[Tensor, Tensor]:
        indices = sampler.draw(step, CNN_FIT.batch)
        return torch.from_numpy(profiles[indices]), torch.from_numpy(targets[indices]).float()

    loss = functional.binary_cross_entropy_with_logits
    trainer = SupervisedTrainer(network, load_batch, loss, CNN_FIT, options.steps, options.seed)
    for _ in range(options.steps):
        trainer.step()
    return {name: tensor.numpy() for name, tensor in network.state_dict().items()}
