"""The permutation test, against refitted models and simulation."""

import numpy as np
import pytest
import torch
from simulated_scores import Design
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from classify import permutation
from classify.cross_validation import CaseCovariances
from classify.discriminant import ClassStatistics, OtherCohort, fit_discriminant
from classify.linear import inverse_penalty
from classify.metrics import roc_auc
from classify.permutation import discriminant_refit, permutation_test, ridge_refit

TARGETS = np.arange(24) < 12
FIVE_FOLDS = (np.arange(24) % 5).astype(str)


def ridge_test(features, *arguments):
    return permutation_test(ridge_refit(features), *arguments)


def random_bags(rng, targets, effect=0.0, width=12):
    means = rng.normal(effect * np.eye(width)[targets], 1)
    return [torch.from_numpy(rng.normal(3 + mean, 1, (rng.integers(1, 9), width))).float() for mean in means]


@pytest.mark.slow
def test_random_labels_are_seldom_called_better_than_chance():
    rng = np.random.default_rng(0)
    tests = [ridge_test(rng.normal(size=(24, 6)), TARGETS, FIVE_FOLDS, seed, 99) for seed in range(500)]
    assert 0.01 <= np.mean([test.p <= 0.05 for test in tests]) <= 0.07
    assert ridge_test(rng.normal(2 * TARGETS[:, None], size=(24, 6)), TARGETS, FIVE_FOLDS, 0).p <= 0.002


@pytest.mark.parametrize("width", [6, 200])
def test_the_permutation_test_cross_validates_scikit_learns_ridge_regression(width):
    features = np.random.default_rng(0).normal(5 + 0.3 * TARGETS[:, None], 2, (24, width))
    scores = np.zeros(24)
    for fold in np.unique(FIVE_FOLDS):
        test = fold == FIVE_FOLDS
        ridge = make_pipeline(StandardScaler(), Ridge(4 / inverse_penalty(width)))
        scores[test] = ridge.fit(features[~test], TARGETS[~test]).predict(features[test])
    assert ridge_test(features, TARGETS, FIVE_FOLDS, 0).auc == pytest.approx(roc_auc(TARGETS, scores, FIVE_FOLDS))


@pytest.mark.slow
def test_the_permutation_test_keeps_its_error_rate_with_several_unequal_classes():
    rng = np.random.default_rng(0)
    classes = np.repeat([0, 1, 2], [5, 7, 12])
    tests = [ridge_test(rng.normal(size=(24, 40)), classes, FIVE_FOLDS, seed, 99) for seed in range(400)]
    assert 0.01 <= np.mean([test.p <= 0.05 for test in tests]) <= 0.07
    assert ridge_test(rng.normal(3 * np.eye(3)[classes]), classes, FIVE_FOLDS, 0).p <= 0.002


def test_folds_of_one_class_allow_no_test():
    assert ridge_test(np.eye(24), TARGETS, TARGETS.astype(str), 0, 9) is None


@pytest.mark.parametrize(("classes", "pooled"), [(2, False), (3, False), (2, True)])
def test_each_labelling_gets_the_scores_of_the_discriminant_that_is_fitted_to_it(classes, pooled):
    rng = np.random.default_rng(0)
    targets = np.arange(24) % classes
    bags = random_bags(rng, targets, effect=1)
    theirs = [ClassStatistics.from_bags(random_bags(rng, targets, effect=1), torch.from_numpy(targets))] * pooled
    training = np.arange(18)
    labellings = np.array([targets[training], rng.permutation(targets[training])])
    refit = discriminant_refit(CaseCovariances(bags), targets, [OtherCohort(cohort) for cohort in theirs])
    scores = refit(training, np.arange(18, 24), np.eye(classes)[labellings].swapaxes(1, 2))
    for labels, found in zip(labellings, scores, strict=True):
        own = ClassStatistics.from_bags(bags[:18], torch.from_numpy(labels))
        weights, biases = ClassStatistics.pool([own, *theirs]).solve()
        expected = [(bag.double() @ weights.T + biases).softmax(1).mean(0).tolist() for bag in bags[18:]]
        np.testing.assert_allclose(found.T, expected, atol=1e-5)


@pytest.mark.slow
def test_over_many_splits_the_discriminant_keeps_its_error_rate():
    """The splits are stratified by the true labels alone, so this is not given by construction."""
    rng = np.random.default_rng(0)
    design = Design((0, 0), cases=(10, 14), fold_count=3, splits=2)
    targets = design.targets.astype(int)

    def p_of(effect, seed):
        refit = discriminant_refit(CaseCovariances(random_bags(rng, targets, effect)), targets)
        return permutation_test(refit, targets, design.all_folds(), seed, 39).p

    assert 0.01 <= np.mean([p_of(0, seed) <= 0.05 for seed in range(150)]) <= 0.09
    assert p_of(4, 0) <= 0.05


@pytest.mark.parametrize("sizes", [(9, 9), (6, 12), (4, 6, 8)])
def test_each_labelling_leaves_out_and_centres_a_synthetic_set_as_its_fit_does(sizes, monkeypatch):
    monkeypatch.setattr(permutation, "CHUNK_PATCHES", 3)
    rng = np.random.default_rng(0)
    labels = np.repeat(np.arange(len(sizes)), sizes)
    targets = np.concatenate([labels, labels])
    bags = random_bags(rng, targets, effect=3)
    swapped = torch.from_numpy(np.choose(labels, [1, 0, 2]))
    statistics = ClassStatistics.from_bags([bag + 2 for bag in random_bags(rng, labels, effect=3)], swapped)
    others = [OtherCohort(statistics, synthetic=True, share_of_own=0.5)]
    labellings = np.array([labels, *(rng.permutation(labels) for _ in range(7))])
    refit = discriminant_refit(CaseCovariances(bags), targets, others)
    scores = refit(np.arange(18), np.arange(18, 36), np.eye(len(sizes))[labellings].swapaxes(1, 2))
    fits = [fit_discriminant(bags[:18], torch.from_numpy(labelling), others) for labelling in labellings]
    assert fits[0].others == [None]
    assert any(fit.others[0] for fit in fits)
    for fit, found in zip(fits, scores, strict=True):
        used = list(filter(None, fit.others))
        # All labellings share the features' stds, which are taken with the set centred on the mean of the cases.
        moved = [cohort._replace(means=cohort.means - fit.own.centre + fit.own.mean) for cohort in used]
        scaling = ClassStatistics.pool([fit.own, *moved]).shrunk_covariance()
        with monkeypatch.context() as patch:
            patch.setattr(ClassStatistics, "shrunk_covariance", lambda _, scaling=scaling: scaling)
            weights, biases = ClassStatistics.pool([fit.own, *used]).solve()
        expected = [(bag.double() @ weights.T + biases).softmax(1).mean(0).tolist() for bag in bags[18:]]
        np.testing.assert_allclose(found.T, expected, atol=1e-5)
