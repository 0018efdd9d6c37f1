"""Combining the networks' answers."""

from collections.abc import Mapping

import numpy as np
import optuna
import torch
from torch import Tensor

from wsi_ipf.core.arrays import Ints
from wsi_ipf.ct.patterns.networks import weighted_mean

SAMPLERS = {"tpe": optuna.samplers.TPESampler, "random": optuna.samplers.RandomSampler, "gp": optuna.samplers.GPSampler}
TIE_BREAK = 0.01  # the error is flat almost everywhere, so the Brier score tells equal weights apart

optuna.logging.set_verbosity(optuna.logging.ERROR)


def class_weights(classes: Ints) -> Tensor:
    """They sum to 1, and to the same within each class."""
    return torch.from_numpy(1 / np.bincount(classes)[classes] / len(set(classes)))


def search_weights(
    probabilities: Mapping[str, Tensor], classes: Ints, search: str, trials: int, seed: int
) -> dict[str, float]:
    """Those with the least class-balanced error. They sum to 1, so that the ensemble's certainty is a probability."""
    truth, importance = torch.from_numpy(classes), class_weights(classes)

    def normalised(weights: Mapping[str, float]) -> dict[str, float]:
        return {name: weight / sum(weights.values()) for name, weight in weights.items()}

    def error(trial: optuna.Trial) -> float:
        mean = weighted_mean(probabilities, normalised({n: trial.suggest_float(n, 1e-3, 1) for n in probabilities}))
        brier = (mean - torch.eye(mean.shape[1])[truth]).square().sum(1)
        return float(importance @ ((mean.argmax(1) != truth) + TIE_BREAK * brier))

    study = optuna.create_study(sampler=SAMPLERS[search](seed=seed))
    study.enqueue_trial(dict.fromkeys(probabilities, 0.5))
    study.optimize(error, trials)
    return normalised(study.best_params)


def majority_vote(probabilities: Mapping[str, Tensor]) -> Tensor:
    """A tie goes to the class with the higher mean probability."""
    each = torch.stack(list(probabilities.values()))
    return (torch.eye(each.shape[2])[each.argmax(2)].sum(0) + each.mean(0) / 2).argmax(1)
