"""Weighting the networks into an ensemble, and the histogram and texture models that join it."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import optuna
import torch
from numpy.typing import NDArray
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold
from sklearn.neighbors import KNeighborsClassifier
from torch import Tensor

from wsi_ipf.core.arrays import Floats, Hounsfield, Ints
from wsi_ipf.ct.base.estimators import EstimatorArrays, estimator_to_arrays, predict_from_arrays
from wsi_ipf.ct.patterns.networks import average_probabilities
from wsi_ipf.ct.texture.features import TEXTURE_FEATURE_NAMES, compute_texture_features

SAMPLERS = {"tpe": optuna.samplers.TPESampler, "random": optuna.samplers.RandomSampler, "gp": optuna.samplers.GPSampler}
TIE_BREAK = 0.01  # the error is flat almost everywhere, so the Brier score tells equal weights apart
HISTOGRAM_PX, HISTOGRAM_EDGES = 31, np.linspace(-1050, 50, 23)
WALL_MM, WALL_WEIGHT, NEIGHBOURS = 30, 0.5, 5

HISTOGRAM_MEMBER, TEXTURE_MEMBER, NETWORKS_MEMBER = "histogram", "texture", "networks"
TEXTURE_MEMBER_FILE = "texture.safetensors"
INNER_FOLDS, COSTS = 5, (0.02, 0.2, 2)
MAX_POINTS_A_CLASS = 2000
SHARES = np.linspace(0, 1, 21)
DOUBTING_CASES = 6  # a member that n cases speak for gets at most n / (n + this) of the weight

optuna.logging.set_verbosity(optuna.logging.ERROR)


def balanced_sample_weights(classes: Ints) -> Tensor:
    """They sum to 1, and to the same within each class."""
    return torch.from_numpy(1 / np.bincount(classes)[classes] / len(set(classes)))


def search_ensemble_weights(
    probabilities: Mapping[str, Tensor], classes: Ints, search: str, trials: int, seed: int
) -> dict[str, float]:
    """Those with the least class-balanced error. They sum to 1, so that the ensemble's certainty is a probability."""
    truth, importance = torch.from_numpy(classes), balanced_sample_weights(classes)

    def normalised(weights: Mapping[str, float]) -> dict[str, float]:
        return {name: weight / sum(weights.values()) for name, weight in weights.items()}

    def error(trial: optuna.Trial) -> float:
        mean = average_probabilities(
            probabilities, normalised({n: trial.suggest_float(n, 1e-3, 1) for n in probabilities})
        )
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


def local_histograms(grid: Hounsfield, points: Ints, wall_mm: Floats) -> Floats:
    """The distribution of density round each point, in its slice, and its distance from the chest wall."""
    half = HISTOGRAM_PX // 2
    windows = (grid[z, y - half : y + half + 1, x - half : x + half + 1] for z, y, x in points)
    counts = [
        np.bincount(np.searchsorted(HISTOGRAM_EDGES, w.ravel()), minlength=len(HISTOGRAM_EDGES) + 1) for w in windows
    ]
    shares = np.reshape(counts, (-1, len(HISTOGRAM_EDGES) + 1)) / HISTOGRAM_PX**2
    return np.column_stack([shares, WALL_WEIGHT * np.minimum(wall_mm / WALL_MM, 1)])


def fit_histogram_knn(histograms: Floats, classes: Ints, seed: int) -> EstimatorArrays:
    """At most 600 points a class, as the paper trains on."""
    random = np.random.default_rng(seed)
    kept = np.concatenate([random.permutation(np.flatnonzero(classes == value))[:600] for value in np.unique(classes)])
    return {"histograms": histograms[kept], "classes": classes[kept]}


def predict_histogram_knn(examples: EstimatorArrays, histograms: Floats, count: int) -> Floats:
    """The votes of the nearest examples, for classes numbered below `count`."""
    neighbours = KNeighborsClassifier(min(NEIGHBOURS, len(examples["classes"])), metric="manhattan", algorithm="brute")
    votes = neighbours.fit(examples["histograms"], examples["classes"]).predict_proba(histograms)
    return votes @ np.eye(count)[neighbours.classes_]


class PointFeatures(NamedTuple):
    """A row for each point."""

    histograms: Floats
    textures: Floats

    def select(self, rows: Ints) -> "PointFeatures":
        return PointFeatures(self.histograms[rows], self.textures[rows])

    @property
    def design_matrix(self) -> Floats:
        """Several features of texture have long tails, and a linear model reads a histogram best summed up."""
        shares, wall = self.histograms[:, :-1], self.histograms[:, -1:]
        mean_hu, others = self.textures[:, :1], self.textures[:, 1:]
        return np.hstack([mean_hu, np.arcsinh(others), np.sqrt(shares), shares.cumsum(1)[:, :-1], wall, np.sqrt(wall)])


def compute_point_features(grid: Hounsfield, points: Ints, wall_mm: Floats) -> PointFeatures:
    """From the axial plane round each point."""
    textures = np.empty((len(points), len(TEXTURE_FEATURE_NAMES)))
    for plane in np.unique(points[:, 0]):
        here = points[:, 0] == plane
        textures[here] = compute_texture_features(grid[plane], points[here, 1:])
    return PointFeatures(local_histograms(grid, points, wall_mm), textures)


def predict_members(models: Mapping[str, EstimatorArrays], points: PointFeatures, count: int) -> dict[str, Floats]:
    """Of those that the model has: an exported one lacks the histogram's examples. `count` is the number of classes."""
    found = {}
    if HISTOGRAM_MEMBER in models:
        found[HISTOGRAM_MEMBER] = predict_histogram_knn(models[HISTOGRAM_MEMBER], points.histograms, count)
    if TEXTURE_MEMBER in models:
        found[TEXTURE_MEMBER] = predict_from_arrays(models[TEXTURE_MEMBER], points.design_matrix, count)
    return found


def blend_members(probabilities: Mapping[str, Floats], weights: Mapping[str, float]) -> Floats:
    """Members that are missing leave their weight to the others."""
    present = np.array([weights[name] for name in probabilities]) + 1e-6
    return np.tensordot(present / present.sum(), list(probabilities.values()), 1)


class FeatureMembers:
    """Fitted to all the points. `unseen` is what each makes of a point when its case is left out, in inner folds."""

    def __init__(self, points: PointFeatures, classes: Ints, cases: NDArray[np.str_], count: int, seed: int) -> None:
        self.classes, self.cases, self.seed = classes, cases, seed
        splits = list(GroupKFold(min(INNER_FOLDS, len(set(cases)))).split(classes, classes, cases))
        by_cost, neighbours = np.zeros((len(COSTS), len(classes), count)), np.zeros((len(classes), count))
        for train, test in splits:
            examples = fit_histogram_knn(points.histograms[train], classes[train], seed)
            neighbours[test] = predict_histogram_knn(examples, points.histograms[test], count)
            for unseen, cost in zip(by_cost, COSTS if len(set(classes[train])) > 1 else (), strict=False):
                unseen[test] = predict_from_arrays(
                    self._texture(points, train, cost), points.select(test).design_matrix, count
                )
        best = int(np.argmin([_losses(unseen, classes).mean() for unseen in by_cost]))
        self.unseen = {HISTOGRAM_MEMBER: neighbours, TEXTURE_MEMBER: by_cost[best]}
        self.texture = self._texture(points, np.arange(len(classes)), COSTS[best])

    def _texture(self, points: PointFeatures, rows: Ints, cost: float) -> EstimatorArrays:
        """A logistic regression. Unlike the SVMs and forests of `ct texture`, it holds no patient's features."""
        random, classes = np.random.default_rng(self.seed), self.classes[rows]
        kept = np.concatenate([random.permutation(rows[classes == own])[:MAX_POINTS_A_CLASS] for own in set(classes)])
        x = points.select(kept).design_matrix
        mean, scale = x.mean(0), x.std(0) + 0.02
        fitted = LogisticRegression(C=cost, class_weight="balanced", max_iter=1000)
        model = estimator_to_arrays(fitted.fit((x - mean) / scale, self.classes[kept]))
        return model | {"weights": model["weights"] / scale, "bias": model["bias"] - model["weights"] @ (mean / scale)}

    def weights(self, networks: Floats, checking: Ints, with_histogram: bool) -> dict[str, float]:
        """They sum to 1. `networks` is what their ensemble makes of the points `checking`, which it did not train on.

        Those points also stopped and weighed the networks, which flatters them, and they are few. So the networks get
        the least share that comes within a standard error of the best.
        """
        histogram, texture = self.unseen[HISTOGRAM_MEMBER], self.unseen[TEXTURE_MEMBER]
        share = _best_share(histogram, texture, self.classes, self.cases, 0) if with_histogram else 1.0
        others = (1 - share) * histogram + share * texture
        own = _best_share(others[checking], networks, self.classes[checking], self.cases[checking], 1)
        return {NETWORKS_MEMBER: own, TEXTURE_MEMBER: (1 - own) * share, HISTOGRAM_MEMBER: (1 - own) * (1 - share)}


def _losses(probabilities: Floats, classes: Ints) -> Floats:
    """Each point's Brier score, weighed so that every class counts alike in their mean."""
    importance = len(classes) / np.bincount(classes)[classes] / len(set(classes))
    return importance * np.square(probabilities - np.eye(probabilities.shape[1])[classes]).sum(1)


def _best_share(first: Floats, second: Floats, classes: Ints, cases: NDArray[np.str_], errors: float) -> float:
    """The least share of `second` that is within so many standard errors of the best, and calls no worse than none.

    Many points of a few cases say little of the next scanner or patient, so the number of cases limits the share.
    """
    mixes = [(1 - share) * first + share * second for share in SHARES]
    wrong = np.array([_losses(np.eye(mix.shape[1])[mix.argmax(1)], classes).mean() for mix in mixes])
    most = len(set(cases)) / (len(set(cases)) + DOUBTING_CASES)
    allowed = (wrong <= wrong[0] + 1e-9) & (most + 1e-9 >= SHARES)
    losses = np.array([_losses(mix, classes) for mix in mixes])[allowed]
    behind = losses - losses[losses.mean(1).argmin()]
    return float(SHARES[allowed][np.argmax(behind.mean(1) <= errors * behind.std(1) / np.sqrt(len(classes)))])
