"""Fitted scikit-learn estimators as plain arrays, because its pickles do not load across its versions."""

from collections.abc import Callable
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

EstimatorArrays = dict[str, Any]  # as `estimator_to_arrays` returns it; the keys are saved with a model

ESTIMATORS_FILE = "estimators.safetensors"
KERNEL_BATCH_ROWS = 4096  # bounds the size of an SVM's kernel matrix


def estimator_to_arrays(estimator: Any) -> EstimatorArrays:
    """Return the arrays and numbers that `predict_from_arrays` needs of a fitted estimator.

    Args:
        estimator: A random forest, a `GaussianNB`, a `LogisticRegression`, or an SVM with an RBF kernel and a number
            as its gamma.

    Raises:
        TypeError: If the estimator is of another kind.
    """
    match estimator:
        case SVC() | SVR():
            arrays = _svm_to_arrays(estimator)
        case RandomForestClassifier() | RandomForestRegressor():
            arrays = _forest_to_arrays(estimator)
        case GaussianNB():
            arrays = _naive_bayes_to_arrays(estimator)
        case LogisticRegression():
            arrays = _logistic_regression_to_arrays(estimator)
        case _:
            raise TypeError(type(estimator))
    if hasattr(estimator, "classes_"):
        return {"classes": estimator.classes_} | arrays
    return arrays


def _svm_to_arrays(svm: SVC | SVR) -> EstimatorArrays:
    if isinstance(svm, SVC):
        weights = _one_vs_one_weights(svm)
        sign = -1 if len(svm.classes_) == 2 else 1  # scikit-learn negates the coefficients of a binary classifier
    else:
        weights = svm.dual_coef_.T
        sign = 1
    return {
        "kind": "svm",
        "gamma": float(svm.gamma),
        "vectors": svm.support_vectors_,
        "weights": sign * weights,
        "bias": sign * svm.intercept_,
    }


def _one_vs_one_weights(svm: SVC) -> Floats:
    """Return the dual coefficients as a matrix, support vectors x pairs of classes."""
    vector_classes = np.repeat(np.arange(len(svm.classes_)), svm.n_support_)
    pairs = combinations(range(len(svm.classes_)), 2)
    return np.column_stack(
        [svm.dual_coef_[j - 1] * (vector_classes == i) + svm.dual_coef_[i] * (vector_classes == j) for i, j in pairs]
    )


def _forest_to_arrays(forest: RandomForestClassifier | RandomForestRegressor) -> EstimatorArrays:
    """Concatenate the nodes of all trees. `roots` holds the index at which each tree starts."""
    trees = [estimator.tree_ for estimator in forest.estimators_]
    names = ("children_left", "children_right", "feature", "threshold", "value")
    nodes = {name: np.concatenate([getattr(tree, name) for tree in trees]) for name in names}
    roots = np.cumsum([0, *(tree.node_count for tree in trees[:-1])])
    return nodes | {"kind": "forest", "roots": roots}


def _naive_bayes_to_arrays(bayes: GaussianNB) -> EstimatorArrays:
    """Express the joint log-likelihood as a quadratic function of the features."""
    means = bayes.theta_
    variances = bayes.var_
    bias = np.log(bayes.class_prior_) - (np.log(variances) + means**2 / variances).sum(1) / 2
    return {"squares": -0.5 / variances, "weights": means / variances, "bias": bias, "kind": "softmax"}


def _logistic_regression_to_arrays(regression: LogisticRegression) -> EstimatorArrays:
    missing_rows = len(regression.classes_) - len(regression.coef_)  # the first of two classes has no coefficients
    weights = np.pad(regression.coef_, ((missing_rows, 0), (0, 0)))
    bias = np.pad(regression.intercept_, (missing_rows, 0))
    return {"squares": 0 * weights, "weights": weights, "bias": bias, "kind": "softmax"}


def predict_from_arrays(model: EstimatorArrays, features: Floats, num_classes: int = 0) -> Floats:
    """Return a regressor's N values, or a classifier's N x `num_classes` probabilities.

    Args:
        model: The result of `estimator_to_arrays`. An SVM classifier gives one-hot probabilities.
        features: N x features.
        num_classes: The number of classes in the vocabulary, which may include some that the classifier never saw.
            A regressor ignores it.
    """
    if model["kind"] == "forest":
        nodes = tuple(model[name] for name in ("roots", "children_left", "children_right", "feature", "threshold"))
        outputs = _predict_forest(np.ascontiguousarray(features, np.float32), nodes, model["value"][:, 0].copy())
    elif model["kind"] == "softmax":
        outputs = softmax(features**2 @ model["squares"].T + features @ model["weights"].T + model["bias"], 1)
    else:
        outputs = _predict_svm(model, features)
    if "classes" in model:
        return outputs @ np.eye(num_classes)[model["classes"]]
    return outputs[:, 0]


def _predict_svm(model: EstimatorArrays, features: Floats) -> Floats:
    """Return a regressor's values as one column, or the one-hot winner of a classifier's one-vs-one votes."""
    batches = (features[start : start + KERNEL_BATCH_ROWS] for start in range(0, len(features), KERNEL_BATCH_ROWS))
    kernels = (rbf_kernel(batch, model["vectors"], model["gamma"]) for batch in batches)
    decisions = np.concatenate([kernel @ model["weights"] for kernel in kernels]) + model["bias"]
    if "classes" not in model:
        return decisions
    one_hot = np.eye(len(model["classes"]))
    pairs = np.array(list(combinations(range(len(one_hot)), 2)))
    votes = (decisions > 0) @ one_hot[pairs[:, 0]] + (decisions <= 0) @ one_hot[pairs[:, 1]]
    return one_hot[votes.argmax(1)]


@njit(cache=True, nogil=True, boundscheck=True)
def _predict_forest(features: NDArray[np.float32], nodes: tuple[NDArray[Any], ...], node_values: Floats) -> Floats:
    """Return the mean, over the trees, of the value of the leaf that each row reaches."""
    roots, left, right, split_feature, threshold = nodes
    total = np.zeros((len(features), node_values.shape[1]))
    for root in roots:
        for row in range(len(features)):
            node = root
            while left[node] >= 0:
                goes_left = features[row, split_feature[node]] <= threshold[node]
                node = root + (left[node] if goes_left else right[node])
            for column in range(node_values.shape[1]):
                total[row, column] += node_values[node, column]
    return total / len(roots)


def save_estimators(models: EstimatorArrays, folder: Path, name: str = ESTIMATORS_FILE) -> None:
    """Write one estimator's arrays, or a nested dict of several, to the safetensors file `folder / name`."""
    tensors = _convert_leaves(models, np.ndarray, lambda array: torch.from_numpy(array.copy()))
    save_state(tensors, folder / name)


def load_estimators(folder: Path, name: str = ESTIMATORS_FILE) -> EstimatorArrays:
    """Read what `save_estimators` wrote."""
    return _convert_leaves(load_state(folder / name), torch.Tensor, torch.Tensor.numpy)


def _convert_leaves(value: Any, leaf_type: type, convert: Callable[[Any], Any]) -> Any:
    """Apply `convert` to every value of `leaf_type` in nested dicts."""
    if isinstance(value, dict):
        return {key: _convert_leaves(item, leaf_type, convert) for key, item in value.items()}
    return convert(value) if isinstance(value, leaf_type) else value
