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
from wsi_ipf.ct.base.estimators import estimator_to_arrays, predict_from_arrays

TEXTURE_CLASSIFIERS = ("stacking", "voting", "bagging", "forest", "svm", "bayes")
BASES = ("svm", "forest", "bayes")
COSTS, GAMMAS = (1, 10, 100), (0.01, 0.05, 0.25)
INNER_FOLDS, BAGS = 3, 10
SELECTION_PATIENCE = 2  # additions in a row that may fail to help

Splits = list[tuple[Ints, Ints]]


class TextureFitOptions(NamedTuple):
    trees: int
    select_features: bool
    seed: int


def fit_texture_classifiers(
    features: Floats, classes: Ints, cases: NDArray[np.str_], count: int, options: TextureFitOptions
) -> dict[str, Any]:
    """`count` is the number of classes in the vocabulary. The result holds only arrays and numbers."""
    scaler = StandardScaler().fit(features)
    scaled = scaler.transform(features)
    splits = list(GroupKFold(min(INNER_FOLDS, len(set(cases)))).split(scaled, classes, cases))
    chosen = forward_selection(scaled, classes, splits) if options.select_features else list(range(scaled.shape[1]))
    x = scaled[:, chosen]
    svm = max(
        (SVC(C=c, gamma=g) for c, g in product(COSTS, GAMMAS)), key=lambda svm: _accuracy(svm, x, classes, splits)
    )
    bases = {
        "svm": svm,
        "forest": RandomForestClassifier(options.trees, random_state=options.seed),
        "bayes": GaussianNB(var_smoothing=1e-6),
    }
    unseen = np.hstack([_unseen_votes(bases[name], x, classes, splits, count) for name in BASES])
    # Each bag is a resampling within the classes, so that none goes missing from it.
    random, members = np.random.default_rng(options.seed), [np.flatnonzero(classes == value) for value in set(classes)]
    bags = [np.concatenate([random.choice(rows, len(rows)) for rows in members]) for _ in range(BAGS)]
    return {name: estimator_to_arrays(base.fit(x, classes)) for name, base in bases.items()} | {
        "mean": scaler.mean_,
        "scale": scaler.scale_,
        "chosen": chosen,
        "bags": {number: estimator_to_arrays(clone(svm).fit(x[bag], classes[bag])) for number, bag in enumerate(bags)},
        "stacker": estimator_to_arrays(LogisticRegression(C=10, max_iter=1000).fit(unseen, classes)),
    }


def predict_texture_classes(
    model: dict[str, Any], features: Floats, count: int, wanted: tuple[str, ...]
) -> dict[str, Ints]:
    """The wanted classifiers' class for each row."""
    if not len(features):
        return dict.fromkeys(wanted, np.zeros(0, np.int64))
    x = ((features - model["mean"]) / model["scale"])[:, model["chosen"]]
    votes = {name: predict_from_arrays(model[name], x, count) for name in BASES}
    found = {name: vote.argmax(1) for name, vote in votes.items()}
    # Where all three disagree, the SVM decides.
    found["voting"] = np.where(found["forest"] == found["bayes"], found["forest"], found["svm"])
    found["stacking"] = predict_from_arrays(model["stacker"], np.hstack(list(votes.values())), count).argmax(1)
    if "bagging" in wanted:
        found["bagging"] = np.sum([predict_from_arrays(bag, x, count) for bag in model["bags"].values()], 0).argmax(1)
    return {name: found[name] for name in wanted}


def forward_selection(x: Floats, classes: Ints, splits: Splits) -> list[int]:
    """Add the feature that most raises an SVM's accuracy on unseen cases, until none does."""
    chosen: list[int] = []
    best, kept = -1.0, 0
    while len(chosen) < min(x.shape[1], kept + SELECTION_PATIENCE):
        rest = [feature for feature in range(x.shape[1]) if feature not in chosen]
        scores = [
            _accuracy(SVC(C=10, gamma=1 / (len(chosen) + 1)), x[:, [*chosen, feature]], classes, splits)
            for feature in rest
        ]
        chosen.append(rest[int(np.argmax(scores))])
        if max(scores) > best:
            best, kept = max(scores), len(chosen)
    return chosen[:kept]


def _unseen_votes(estimator: Any, x: Floats, classes: Ints, splits: Splits, count: int) -> Floats:
    votes = np.zeros((len(x), count))
    for train, test in splits:
        if len(set(classes[train])) > 1:
            votes[test] = predict_from_arrays(
                estimator_to_arrays(estimator.fit(x[train], classes[train])), x[test], count
            )
    return votes


def _accuracy(estimator: Any, x: Floats, classes: Ints, splits: Splits) -> float:
    return float(np.mean(_unseen_votes(estimator, x, classes, splits, classes.max() + 1).argmax(1) == classes))
