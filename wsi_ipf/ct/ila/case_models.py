"""Case models, which regress a scan's profile of slice probabilities to its probability of ILA."""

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
GRADE_TARGETS = {2: np.array([0, 0, 1.0]), 3: np.array([0, 0.5, 1])}  # for each grade, under two labels and under three
PROFILE_LENGTH = 64
CNN_FIT = FitSettings(batch=16, learning_rate=1e-2)


class CaseModelOptions(NamedTuple):
    trees: int
    steps: int
    seed: int


def resample_profile(probabilities: Floats) -> Floats:
    """Resampled cubically to a fixed length, from apex to base."""
    if len(probabilities) == 1:
        return np.full(PROFILE_LENGTH, probabilities[0])
    curve = make_interp_spline(np.linspace(0, 1, len(probabilities)), probabilities, min(3, len(probabilities) - 1))
    return curve(np.linspace(0, 1, PROFILE_LENGTH)).clip(0, 1)


class ProfileNetwork(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        layers = nn.Conv1d(1, width, 5, 2, 2), nn.ReLU(), nn.Conv1d(width, width, 5, 2, 2), nn.ReLU()
        self.layers = nn.Sequential(*layers, nn.AdaptiveAvgPool1d(4), nn.Flatten(), nn.Linear(4 * width, 1))

    def forward(self, profiles: Tensor) -> Tensor:
        return self.layers(4 * profiles[:, None].float() - 2)[:, 0]


def predict_case_probabilities(model: EstimatorArrays, profiles: Floats) -> Floats:
    if "kind" in model:  # otherwise it is a CNN's weights
        return predict_from_arrays(model, profiles).clip(0, 1)
    network = ProfileNetwork(len(model["layers.0.weight"]))
    network.load_state_dict({name: torch.from_numpy(array) for name, array in model.items()})
    return predict_outputs(network, torch.from_numpy(profiles)).double().sigmoid().numpy()


def fit_case_model(
    kind: str, labels: int, profiles: Floats, grades: Ints, folds: NDArray[np.str_], effort: CaseModelOptions
) -> tuple[Any, float]:
    """The grid's best by Brier score on validation cases, and the Youden threshold of its scores on them."""
    targets, ill = GRADE_TARGETS[labels][grades], grades == ILA
    weights = 1 / (2 * np.where(ill, ill.mean(), 1 - ill.mean()))  # ILA and the rest count equally

    def validated(options: dict[str, Any]) -> Floats:
        scores = np.zeros(len(profiles))
        for fold in np.unique(folds):
            rest = folds != fold
            model = _fit_one(kind, options, profiles[rest], targets[rest], weights[rest], effort)
            scores[~rest] = predict_case_probabilities(model, profiles[~rest])
        return scores

    tried = [(options, validated(options)) for options in _grid(kind)]
    options, scores = min(tried, key=lambda trial: weights @ (trial[1] - targets) ** 2)
    return _fit_one(kind, options, profiles, targets, weights, effort), youden_threshold(ill, scores)


def _grid(kind: str) -> Iterator[dict[str, Any]]:
    grids: dict[str, dict[str, list[Any]]] = {
        "svm": {"C": [0.3, 3, 30], "gamma": [0.01, 0.1, 1]},
        "forest": {"max_depth": [2, None]},
        "cnn": {"width": [4, 16]},
    }
    return (dict(zip(grids[kind], values, strict=True)) for values in product(*grids[kind].values()))


def _fit_one(
    kind: str, options: dict[str, Any], x: Floats, targets: Floats, weights: Floats, effort: CaseModelOptions
) -> Any:
    if kind == "svm":
        return estimator_to_arrays(SVR(epsilon=0.05, **options).fit(x, targets, weights))
    if kind == "forest":
        forest = RandomForestRegressor(effort.trees, max_features="sqrt", random_state=effort.seed, **options)
        return estimator_to_arrays(forest.fit(x, targets, weights))
    torch.manual_seed(effort.seed)
    network, sampler = ProfileNetwork(**options), BalancedSampler(targets == 1, np.arange(len(x)), effort.seed)

    def batch(step: int) -> tuple[Tensor, Tensor]:
        rows = sampler.draw(step, CNN_FIT.batch)
        return torch.from_numpy(x[rows]), torch.from_numpy(targets[rows]).float()

    fitter = SupervisedTrainer(
        network, batch, functional.binary_cross_entropy_with_logits, CNN_FIT, effort.steps, effort.seed
    )
    for _ in range(effort.steps):
        fitter.step()
    return {name: tensor.numpy() for name, tensor in network.state_dict().items()}
