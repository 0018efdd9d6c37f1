"""The paper's six classifiers. Scaling, feature selection and grid search all see training cases only."""

from itertools import product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from sklearn.base import clone
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold
from sklearn.naive_bayes import GaussianNB
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from wsi_ipf.core.arrays import Floats, Ints
from wsi_ipf.ct.base.estimators import EstimatorArrays, estimator_to_arrays, predict_from_arrays

TEXTURE_CLASSIFIERS = ("stacking", "voting", "bagging", "forest", "svm", "bayes")
BASE_CLASSIFIERS = ("svm", "forest", "bayes")  # which stacking and voting combine
SVM_C_GRID = (1, 10, 100)
SVM_GAMMA_GRID = (0.01, 0.05, 0.25)
INNER_FOLDS = 3
NUM_BAGS = 10
SELECTION_PATIENCE = 2  # how many features in a row may fail to raise the accuracy

Splits = list[tuple[Ints, Ints]]  # the training and test indices of each inner fold


class TextureFitOptions(NamedTuple):
    """The settings that fitting the classifiers depends on."""

    trees: int
    select_features: bool
    seed: int


def fit_texture_classifiers(
    features: Floats, classes: Ints, cases: NDArray[np.str_], num_classes: int, options: TextureFitOptions
) -> EstimatorArrays:
    """Standardise and select features, tune the SVM, and fit all six classifiers.

    Args:
        features: N x 28 texture features.
        classes: The class of each row.
        cases: The case of each row. Inner folds keep a case's rows together.
        num_classes: The number of classes in the vocabulary.
        options: The size of the forest, whether to select features, and the seed.

    Returns:
        Only arrays and numbers, for `save_estimators`. "chosen" lists the indices of the selected features.
    """
    scaler = StandardScaler().fit(features)
    scaled = scaler.transform(features)
    inner_folds = GroupKFold(min(INNER_FOLDS, len(set(cases))))
    splits = list(inner_folds.split(scaled, classes, cases))
    selected = forward_selection(scaled, classes, splits) if options.select_features else list(range(scaled.shape[1]))
    inputs = scaled[:, selected]

    svm_grid = (SVC(C=c, gamma=gamma) for c, gamma in product(SVM_C_GRID, SVM_GAMMA_GRID))
    svm = max(svm_grid, key=lambda candidate: _out_of_fold_accuracy(candidate, inputs, classes, splits))
    bases = {
        "svm": svm,
        "forest": RandomForestClassifier(options.trees, random_state=options.seed),
        "bayes": GaussianNB(var_smoothing=1e-6),
    }
    stacker_inputs = np.hstack(
        [_out_of_fold_probabilities(bases[name], inputs, classes, splits, num_classes) for name in BASE_CLASSIFIERS]
    )
    return {name: estimator_to_arrays(base.fit(inputs, classes)) for name, base in bases.items()} | {
        "mean": scaler.mean_,
        "scale": scaler.scale_,
        "chosen": selected,
        "bags": _fit_bagged_svms(svm, inputs, classes, options.seed),
        "stacker": estimator_to_arrays(LogisticRegression(C=10, max_iter=1000).fit(stacker_inputs, classes)),
    }


def _fit_bagged_svms(svm: SVC, features: Floats, classes: Ints, seed: int) -> dict[int, EstimatorArrays]:
    """Fit copies of the SVM to bootstrap samples, which are drawn within each class so that none goes missing."""
    rng = np.random.default_rng(seed)
    indices_by_class = [np.flatnonzero(classes == class_index) for class_index in set(classes)]
    models = {}
    for bag in range(NUM_BAGS):
        sample = np.concatenate([rng.choice(indices, len(indices)) for indices in indices_by_class])
        models[bag] = estimator_to_arrays(clone(svm).fit(features[sample], classes[sample]))
    return models


def predict_texture_classes(
    model: EstimatorArrays, features: Floats, num_classes: int, classifiers: tuple[str, ...]
) -> dict[str, Ints]:
    """Return, for each of the named classifiers, the predicted class of each row of features."""
    if not len(features):
        return dict.fromkeys(classifiers, np.zeros(0, np.int64))
    scaled = (features - model["mean"]) / model["scale"]
    inputs = scaled[:, model["chosen"]]
    probabilities = {name: predict_from_arrays(model[name], inputs, num_classes) for name in BASE_CLASSIFIERS}
    predictions = {name: values.argmax(1) for name, values in probabilities.items()}
    # Unless the other two agree, the SVM either has a majority or breaks a three-way tie.
    others_agree = predictions["forest"] == predictions["bayes"]
    predictions["voting"] = np.where(others_agree, predictions["forest"], predictions["svm"])
    stacker_inputs = np.hstack(list(probabilities.values()))
    predictions["stacking"] = predict_from_arrays(model["stacker"], stacker_inputs, num_classes).argmax(1)
    if "bagging" in classifiers:
        votes = [predict_from_arrays(bag, inputs, num_classes) for bag in model["bags"].values()]
        predictions["bagging"] = np.sum(votes, 0).argmax(1)
    return {name: predictions[name] for name in classifiers}


def forward_selection(features: Floats, classes: Ints, splits: Splits) -> list[int]:
    """Select features by adding the one that most raises an SVM's out-of-fold accuracy, and return the best set.

    The search stops after `SELECTION_PATIENCE` additions without a gain.
    """
    num_features = features.shape[1]
    selected: list[int] = []
    best_accuracy = -1.0
    best_count = 0
    while len(selected) < min(num_features, best_count + SELECTION_PATIENCE):
        svm = SVC(C=10, gamma=1 / (len(selected) + 1))
        candidates = [index for index in range(num_features) if index not in selected]
        accuracies = [
            _out_of_fold_accuracy(svm, features[:, [*selected, index]], classes, splits) for index in candidates
        ]
        selected.append(candidates[int(np.argmax(accuracies))])
        if max(accuracies) > best_accuracy:
            best_accuracy = max(accuracies)
            best_count = len(selected)
    return selected[:best_count]


def _out_of_fold_probabilities(
    estimator: Any, features: Floats, classes: Ints, splits: Splits, num_classes: int
) -> Floats:
    """Return each row's probabilities from the fold that holds it out, or zeros if that fold trains on one class."""
    probabilities = np.zeros((len(features), num_classes))
    for train, test in splits:
        if len(set(classes[train])) > 1:
            model = estimator_to_arrays(estimator.fit(features[train], classes[train]))
            probabilities[test] = predict_from_arrays(model, features[test], num_classes)
    return probabilities


def _out_of_fold_accuracy(estimator: Any, features: Floats, classes: Ints, splits: Splits) -> float:
    probabilities = _out_of_fold_probabilities(estimator, features, classes, splits, num_classes=classes.max() + 1)
    return float(np.mean(probabilities.argmax(1) == classes))
