"""Fitted scikit-learn estimators as plain arrays, because its pickles do not load across its versions."""

from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numba import njit
from numpy.typing import NDArray
from scipy.special import softmax
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.linear_model import LogisticRegression
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.naive_bayes import GaussianNB
from sklearn.svm import SVC, SVR

from wsi_ipf.core.arrays import Floats
from wsi_ipf.workflow.training import load_state, save_state

EstimatorArrays = dict[str, Any]  # as `as_arrays` gives it
ESTIMATORS = "estimators.safetensors"
ROWS = 4096


def estimator_to_arrays(estimator: Any) -> EstimatorArrays:
    """SVMs must have a radial kernel, and a number as gamma."""
    labels = {"classes": estimator.classes_} if hasattr(estimator, "classes_") else {}
    match estimator:
        case SVC() | SVR():
            weights = _pair_weights(estimator) if labels else estimator.dual_coef_.T
            sign = -1 if len(labels.get("classes", ())) == 2 else 1  # two classes have theirs the other way round
            kernel = {"kind": "svm", "gamma": float(estimator.gamma), "vectors": estimator.support_vectors_}
            return labels | kernel | {"weights": sign * weights, "bias": sign * estimator.intercept_}
        case RandomForestClassifier() | RandomForestRegressor():
            trees = [tree.tree_ for tree in estimator.estimators_]
            names = "children_left", "children_right", "feature", "threshold", "value"
            nodes = {name: np.concatenate([getattr(tree, name) for tree in trees]) for name in names}
            return labels | nodes | {"kind": "forest", "roots": np.cumsum([0, *(t.node_count for t in trees[:-1])])}
        case GaussianNB():
            means, variances = estimator.theta_, estimator.var_
            bias = np.log(estimator.class_prior_) - (np.log(variances) + means**2 / variances).sum(1) / 2
            terms = {"squares": -0.5 / variances, "weights": means / variances, "bias": bias}
        case LogisticRegression():
            first = len(estimator.classes_) - len(estimator.coef_)  # the first of two classes has no row
            weights = np.pad(estimator.coef_, ((first, 0), (0, 0)))
            terms = {"squares": 0 * weights, "weights": weights, "bias": np.pad(estimator.intercept_, (first, 0))}
        case _:
            raise TypeError(type(estimator))
    return labels | terms | {"kind": "softmax"}


def predict_from_arrays(model: EstimatorArrays, x: Floats, count: int = 0) -> Floats:
    """A regression's values; or the probabilities of classes numbered below `count`, an SVM's being 0 or 1."""
    if model["kind"] == "forest":
        nodes = tuple(model[name] for name in ("roots", "children_left", "children_right", "feature", "threshold"))
        found = _forest_mean(np.ascontiguousarray(x, np.float32), nodes, model["value"][:, 0].copy())
    elif model["kind"] == "softmax":
        found = softmax(x**2 @ model["squares"].T + x @ model["weights"].T + model["bias"], 1)
    else:
        kernels = (rbf_kernel(x[row : row + ROWS], model["vectors"], model["gamma"]) for row in range(0, len(x), ROWS))
        found = np.concatenate([kernel @ model["weights"] for kernel in kernels]) + model["bias"]
        if "classes" in model:
            each = np.eye(len(model["classes"]))
            first, second = each[np.array(list(combinations(range(len(each)), 2))).T]
            found = each[((found > 0) @ first + (found <= 0) @ second).argmax(1)]
    return found @ np.eye(count)[model["classes"]] if "classes" in model else found[:, 0]


def save_estimators(models: EstimatorArrays, folder: Path, name: str = ESTIMATORS) -> None:
    save_state(_converted(models, np.ndarray, lambda array: torch.from_numpy(array.copy())), folder / name)


def load_estimators(folder: Path, name: str = ESTIMATORS) -> EstimatorArrays:
    return _converted(load_state(folder / name), torch.Tensor, torch.Tensor.numpy)


def _converted(value: Any, kind: type, convert: Any) -> Any:
    if isinstance(value, dict):
        return {key: _converted(item, kind, convert) for key, item in value.items()}
    return convert(value) if isinstance(value, kind) else value


def _pair_weights(svm: SVC) -> Floats:
    """Support vectors x pairs of classes."""
    owners = np.repeat(np.arange(len(svm.classes_)), svm.n_support_)
    pairs = combinations(range(len(svm.classes_)), 2)
    return np.column_stack(
        [svm.dual_coef_[j - 1] * (owners == i) + svm.dual_coef_[i] * (owners == j) for i, j in pairs]
    )


@njit(cache=True, nogil=True, boundscheck=True)
def _forest_mean(x: NDArray[np.float32], nodes: tuple[NDArray[Any], ...], value: Floats) -> Floats:
    roots, left, right, feature, threshold = nodes
    total = np.zeros((len(x), value.shape[1]))
    for root in roots:
        for row in range(len(x)):
            node = root
            while left[node] >= 0:
                node = root + (left[node] if x[row, feature[node]] <= threshold[node] else right[node])
            for column in range(value.shape[1]):
                total[row, column] += value[node, column]
    return total / len(roots)
