"""Weighting the networks into an ensemble, and the histogram and texture models that join it.

A few hundred labelled points are too few for networks alone. So the combined model has three members: the networks'
ensemble, nearest neighbours on local histograms, and a logistic regression on texture features.
"""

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
from wsi_ipf.ct.texture.features import compute_volume_texture_features

WEIGHT_SAMPLERS = {
    "tpe": optuna.samplers.TPESampler,
    "random": optuna.samplers.RandomSampler,
    "gp": optuna.samplers.GPSampler,
}
BRIER_WEIGHT = 0.01  # the error rate is flat almost everywhere, so the Brier score breaks ties between weights

NETWORKS_MEMBER = "networks"
HISTOGRAM_MEMBER = "histogram"
TEXTURE_MEMBER = "texture"

HISTOGRAM_PX = 31
HISTOGRAM_EDGES_HU = np.linspace(-1050, 50, 23)
MAX_WALL_DISTANCE_MM = 30
WALL_DISTANCE_WEIGHT = 0.5
NUM_NEIGHBOURS = 5
KNN_POINTS_PER_CLASS = 600  # as many as the paper trains on

TEXTURE_MEMBER_FILE = "texture.safetensors"
TEXTURE_C_GRID = (0.02, 0.2, 2)
TEXTURE_POINTS_PER_CLASS = 2000

INNER_FOLDS = 5
MIXING_WEIGHTS = np.linspace(0, 1, 21)
SHRINKAGE_CASES = 6  # a member that is validated on n cases gets at most n / (n + this) of the weight

optuna.logging.set_verbosity(optuna.logging.ERROR)


def balanced_sample_weights(classes: Ints, total: int = 1) -> Floats:
    """Return a weight for each point, such that all classes weigh the same and the weights sum to `total`."""
    return total / np.bincount(classes)[classes] / len(set(classes))


def average_probabilities(probabilities: Mapping[str, Tensor], weights: Mapping[str, float]) -> Tensor:
    """Return the ensemble's probabilities: the sum of each network's, times its weight."""
    return torch.stack([weight * probabilities[name] for name, weight in weights.items()]).sum(0)


def majority_vote(probabilities: Mapping[str, Tensor]) -> Tensor:
    """Return the class that most networks predict for each point. A tie goes to the higher mean probability."""
    stacked = torch.stack(list(probabilities.values()))
    votes = torch.eye(stacked.shape[2])[stacked.argmax(2)].sum(0)
    return (votes + stacked.mean(0) / 2).argmax(1)


def search_ensemble_weights(
    probabilities: Mapping[str, Tensor], classes: Ints, search: str, trials: int, seed: int
) -> dict[str, float]:
    """Return the networks' weights with the lowest class-balanced error.

    The weights sum to 1, so that the ensemble's certainty is a probability.

    Args:
        probabilities: By network, N x classes for the validation points.
        classes: The true class of each point.
        search: A key of `WEIGHT_SAMPLERS`.
        trials: The number of sets of weights to try, of which the first are equal weights.
        seed: Seeds the search.
    """
    targets = torch.from_numpy(classes)
    sample_weights = torch.from_numpy(balanced_sample_weights(classes))

    def normalise(weights: Mapping[str, float]) -> dict[str, float]:
        return {name: weight / sum(weights.values()) for name, weight in weights.items()}

    def objective(trial: optuna.Trial) -> float:
        weights = {name: trial.suggest_float(name, 1e-3, 1) for name in probabilities}
        ensemble = average_probabilities(probabilities, normalise(weights))
        errors = ensemble.argmax(1) != targets
        brier = (ensemble - torch.eye(ensemble.shape[1])[targets]).square().sum(1)
        return float(sample_weights @ (errors + BRIER_WEIGHT * brier))

    study = optuna.create_study(sampler=WEIGHT_SAMPLERS[search](seed=seed))
    study.enqueue_trial(dict.fromkeys(probabilities, 0.5))
    study.optimize(objective, trials)
    return normalise(study.best_params)


class PointFeatures(NamedTuple):
    """The inputs of the histogram and texture members, with a row for each point. The fields name arrays on disk."""

    histograms: Floats  # as `local_histograms` returns them
    textures: Floats

    def select(self, indices: Ints) -> "PointFeatures":
        """Return the features of some of the points."""
        return PointFeatures(self.histograms[indices], self.textures[indices])

    @property
    def design_matrix(self) -> Floats:
        """The texture member's inputs. Long-tailed features are compressed, and histograms are also made cumulative."""
        histograms = self.histograms[:, :-1]
        wall_distance = self.histograms[:, -1:]
        mean_hu = self.textures[:, :1]
        compressed = np.arcsinh(self.textures[:, 1:])
        cumulative = histograms.cumsum(1)[:, :-1]  # a linear model reads these best
        return np.hstack([mean_hu, compressed, np.sqrt(histograms), cumulative, wall_distance, np.sqrt(wall_distance)])


def compute_point_features(volume: Hounsfield, points: Ints, wall_mm: Floats) -> PointFeatures:
    """Describe the axial plane around each point (z, y, x). `wall_mm` is each one's distance from the chest wall."""
    return PointFeatures(local_histograms(volume, points, wall_mm), compute_volume_texture_features(volume, points))


def local_histograms(volume: Hounsfield, points: Ints, wall_mm: Floats) -> Floats:
    """Return the normalised histogram of HU around each point, with its scaled wall distance as a last column."""
    half = HISTOGRAM_PX // 2
    num_bins = len(HISTOGRAM_EDGES_HU) + 1
    windows = (volume[z, y - half : y + half + 1, x - half : x + half + 1] for z, y, x in points)
    counts = [
        np.bincount(np.searchsorted(HISTOGRAM_EDGES_HU, window.ravel()), minlength=num_bins) for window in windows
    ]
    histograms = np.reshape(counts, (-1, num_bins)) / HISTOGRAM_PX**2
    wall_distance = WALL_DISTANCE_WEIGHT * np.minimum(wall_mm / MAX_WALL_DISTANCE_MM, 1)
    return np.column_stack([histograms, wall_distance])


def fit_histogram_knn(histograms: Floats, classes: Ints, seed: int) -> EstimatorArrays:
    """Return the examples of the nearest-neighbour classifier, which are a random subset of each class."""
    rng = np.random.default_rng(seed)
    by_class = [np.flatnonzero(classes == class_index) for class_index in np.unique(classes)]
    kept = np.concatenate([rng.permutation(indices)[:KNN_POINTS_PER_CLASS] for indices in by_class])
    return {"histograms": histograms[kept], "classes": classes[kept]}


def predict_histogram_knn(examples: EstimatorArrays, histograms: Floats, num_classes: int) -> Floats:
    """Return each class's share of the votes of the nearest examples, N x `num_classes`."""
    num_neighbours = min(NUM_NEIGHBOURS, len(examples["classes"]))
    knn = KNeighborsClassifier(num_neighbours, metric="manhattan", algorithm="brute")
    votes = knn.fit(examples["histograms"], examples["classes"]).predict_proba(histograms)
    return votes @ np.eye(num_classes)[knn.classes_]


def _fit_texture_member(points: PointFeatures, classes: Ints, c: float, seed: int) -> EstimatorArrays:
    """Fit a logistic regression. Unlike the SVMs and forests of `ct texture`, it holds no patient's features."""
    rng = np.random.default_rng(seed)
    by_class = [np.flatnonzero(classes == class_index) for class_index in set(classes)]
    kept = np.concatenate([rng.permutation(indices)[:TEXTURE_POINTS_PER_CLASS] for indices in by_class])
    inputs = points.select(kept).design_matrix
    mean = inputs.mean(0)
    scale = inputs.std(0) + 0.02
    regression = LogisticRegression(C=c, class_weight="balanced", max_iter=1000)
    model = estimator_to_arrays(regression.fit((inputs - mean) / scale, classes[kept]))
    # Fold the standardisation into the coefficients.
    return model | {"weights": model["weights"] / scale, "bias": model["bias"] - model["weights"] @ (mean / scale)}


def predict_members(
    models: Mapping[str, EstimatorArrays], points: PointFeatures, num_classes: int
) -> dict[str, Floats]:
    """Return the probabilities of each member in `models`. An exported model lacks the histogram member."""
    probabilities = {}
    if HISTOGRAM_MEMBER in models:
        examples = models[HISTOGRAM_MEMBER]
        probabilities[HISTOGRAM_MEMBER] = predict_histogram_knn(examples, points.histograms, num_classes)
    if TEXTURE_MEMBER in models:
        probabilities[TEXTURE_MEMBER] = predict_from_arrays(models[TEXTURE_MEMBER], points.design_matrix, num_classes)
    return probabilities


def blend_members(probabilities: Mapping[str, Floats], weights: Mapping[str, float]) -> Floats:
    """Return the weighted mean of the members' probabilities. A missing member leaves its weight to the others."""
    present = np.array([weights[name] for name in probabilities]) + 1e-6
    return np.tensordot(present / present.sum(), list(probabilities.values()), 1)


class FeatureMembers:
    """The histogram and texture members, cross-validated by case in order to tune and weight them.

    Args:
        points: The features of all training points.
        classes: The class of each point.
        cases: The case of each point.
        num_classes: The number of classes in the vocabulary.
        seed: Seeds the choice of points within large classes.

    Attributes:
        out_of_fold: By member, each point's probabilities from the inner fold that held out its case.
        texture: The texture member, with the best C, fitted to all cases.
    """

    def __init__(
        self, points: PointFeatures, classes: Ints, cases: NDArray[np.str_], num_classes: int, seed: int
    ) -> None:
        self._classes = classes
        self._cases = cases
        histogram = np.zeros((len(classes), num_classes))
        texture_by_c = np.zeros((len(TEXTURE_C_GRID), len(classes), num_classes))
        inner_folds = GroupKFold(min(INNER_FOLDS, len(set(cases))))
        for train, test in inner_folds.split(classes, classes, cases):
            examples = fit_histogram_knn(points.histograms[train], classes[train], seed)
            histogram[test] = predict_histogram_knn(examples, points.histograms[test], num_classes)
            if len(set(classes[train])) < 2:
                continue
            for texture, c in zip(texture_by_c, TEXTURE_C_GRID, strict=True):
                model = _fit_texture_member(points.select(train), classes[train], c, seed)
                texture[test] = predict_from_arrays(model, points.select(test).design_matrix, num_classes)
        best = int(np.argmin([_balanced_brier_scores(texture, classes).mean() for texture in texture_by_c]))
        self.out_of_fold = {HISTOGRAM_MEMBER: histogram, TEXTURE_MEMBER: texture_by_c[best]}
        self.texture = _fit_texture_member(points, classes, TEXTURE_C_GRID[best], seed)

    def choose_weights(self, networks: Floats, validation: Ints, *, with_histogram: bool) -> dict[str, float]:
        """Return the weights of the three members, which sum to 1.

        The validation points also stopped and weighted the networks, which flatters them, and they are few. So the
        networks get the least weight whose loss is within one standard error of the best.

        Args:
            networks: The probabilities that the networks' ensemble gives the validation points.
            validation: The indices of those points, on which the networks did not train.
            with_histogram: Whether the histogram member may get any weight.
        """
        histogram = self.out_of_fold[HISTOGRAM_MEMBER]
        texture = self.out_of_fold[TEXTURE_MEMBER]
        texture_share = 1.0
        if with_histogram:
            texture_share = _choose_mixing_weight(histogram, texture, self._classes, self._cases, standard_errors=0)
        without_networks = (1 - texture_share) * histogram + texture_share * texture
        networks_weight = _choose_mixing_weight(
            without_networks[validation],
            networks,
            self._classes[validation],
            self._cases[validation],
            standard_errors=1,
        )
        return {
            NETWORKS_MEMBER: networks_weight,
            TEXTURE_MEMBER: (1 - networks_weight) * texture_share,
            HISTOGRAM_MEMBER: (1 - networks_weight) * (1 - texture_share),
        }


def _balanced_brier_scores(probabilities: Floats, classes: Ints) -> Floats:
    """Return each point's Brier score, weighted so that every class counts equally in their mean."""
    one_hot = np.eye(probabilities.shape[1])[classes]
    return balanced_sample_weights(classes, total=len(classes)) * np.square(probabilities - one_hot).sum(1)


def _choose_mixing_weight(
    first: Floats, second: Floats, classes: Ints, cases: NDArray[np.str_], standard_errors: float
) -> float:
    """Return the least weight of `second` in a mixture whose Brier score is within so many standard errors of the best.

    The mixture may not make more class-balanced errors than `first` alone. Many points of a few cases say little about
    the next scanner or patient, so the number of cases also limits the weight.
    """
    mixtures = [(1 - weight) * first + weight * second for weight in MIXING_WEIGHTS]
    one_hot = np.eye(first.shape[1])
    errors = np.array([_balanced_brier_scores(one_hot[mixture.argmax(1)], classes).mean() for mixture in mixtures])
    num_cases = len(set(cases))
    max_weight = num_cases / (num_cases + SHRINKAGE_CASES)
    allowed = (errors <= errors[0] + 1e-9) & (max_weight + 1e-9 >= MIXING_WEIGHTS)
    losses = np.array([_balanced_brier_scores(mixture, classes) for mixture in mixtures])[allowed]
    excess = losses - losses[losses.mean(1).argmin()]
    is_near_best = excess.mean(1) <= standard_errors * excess.std(1) / np.sqrt(len(classes))
    return float(MIXING_WEIGHTS[allowed][np.argmax(is_near_best)])
