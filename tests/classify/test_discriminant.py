"""The discriminant against scikit-learn, and pooled statistics against those of the union."""

import numpy as np
import pytest
import torch
from sample_bags import gaussian_bags
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.metrics import roc_auc_score

from classify.discriminant import (
    CLASS_SEPARATION,
    CaseMoments,
    ClassStatistics,
    OtherCohort,
    classes_differ,
    fit_discriminant,
    labels_contradict,
)


@pytest.mark.parametrize("classes", [2, 4])
def test_unshrunken_and_with_a_case_for_each_class_it_is_scikit_learns(classes, monkeypatch):
    monkeypatch.setattr("classify.discriminant.SHRINKAGE", 0.0)
    bags, labels = (part[:classes] for part in gaussian_bags(classes))
    weights, biases, *_ = fit_discriminant(bags, labels)
    patches = torch.cat(bags).double()
    theirs = LinearDiscriminantAnalysis().fit(patches, labels.repeat_interleave(30)).decision_function(patches)
    theirs = np.diff(theirs) if classes > 2 else theirs[:, None]
    ours = np.diff((patches @ weights.T + biases).numpy())
    # The biases are not Fisher's.
    ours = ours - ours.mean(0)
    theirs = theirs - theirs.mean(0)
    np.testing.assert_allclose(ours / ours.std(), theirs / theirs.std(), atol=1e-5)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("patches", [1, 30])
def test_the_threshold_lies_midway_between_the_classes_average_cases(seed, patches):
    bags, labels = (part[:-1] for part in gaussian_bags(2, seed, patches))
    for bag in bags[1::2]:  # patchy disease
        bag[: patches // 5] += 20
    weights, biases, *_ = fit_discriminant(bags, labels)
    logits = [(bag.double() @ weights.T + biases).diff() for bag in bags]
    means = torch.stack([case.mean() for case in logits])
    scores = torch.stack([case.sigmoid().mean() for case in logits])
    assert float(means[labels == 1].mean() - means[labels == 0].mean()) == pytest.approx(CLASS_SEPARATION)
    assert float(scores[labels == 1].mean() + scores[labels == 0].mean()) / 2 == pytest.approx(0.5, abs=1e-3)


def test_a_large_biopsy_weighs_no_more_and_features_that_never_vary_do_no_harm():
    bags, labels = gaussian_bags(2)
    torch.testing.assert_close(
        fit_discriminant([bags[0].repeat(50, 1), *bags[1:]], labels)[:2], fit_discriminant(bags, labels)[:2]
    )
    weights, biases, *_ = fit_discriminant([torch.ones(3, 4)] * 8, labels)
    assert not weights.any()
    assert biases[0] == biases[1]


def test_a_far_off_class_does_not_make_the_calls_among_the_others_timid():
    bags, labels = gaussian_bags(2)
    far_bags = [bag + 100 for bag in bags]
    weights, biases, *_ = fit_discriminant(bags + far_bags, torch.cat([labels, labels + 2]))
    logits = torch.stack([(bag.double() @ weights.T + biases).mean(0) for bag in bags]).diff()[:, 0]
    assert float(logits[labels == 1].mean() - logits[labels == 0].mean()) == pytest.approx(CLASS_SEPARATION)


def draw_lab(cases, seed, shift=0.0, patchy=False):
    """Return the bags and classes of a lab with so many cases in each class. All labs share the classes' centres."""
    centres = torch.randn(len(cases), 12, generator=torch.Generator().manual_seed(0)) / 2
    rng = torch.Generator().manual_seed(seed + 1)
    labels = torch.arange(len(cases)).repeat_interleave(torch.tensor(cases))
    bags = []
    for label in labels:
        bag = torch.randn(int(torch.randint(20, 60, (), generator=rng)), 12, generator=rng)
        affected = len(bag) // 5 if patchy and label else len(bag)
        bag[:affected] += centres[label] * len(bag) / affected
        bags.append(bag + torch.randn(12, generator=rng) / 2 + shift)
    return bags, labels


def case_probabilities(fitted, bags):
    return torch.stack([(bag.double() @ fitted.weights.T + fitted.biases).softmax(1).mean(0) for bag in bags])


@pytest.mark.parametrize("patchy", [False, True])
@pytest.mark.parametrize("sizes", [[(12, 12), (10, 30)], [(5, 9), (20, 11), (14, 14)], [(9, 8, 7), (10, 20, 15)]])
def test_pooling_gives_the_weights_of_the_union_and_nearly_its_probabilities(sizes, patchy):
    labs = [draw_lab(cases, seed, shift=seed / 10, patchy=patchy) for seed, cases in enumerate(sizes)]
    pooled = fit_discriminant(*labs[0], [OtherCohort(ClassStatistics.from_bags(*lab)) for lab in labs[1:]])
    union = fit_discriminant([bag for bags, _ in labs for bag in bags], torch.cat([labels for _, labels in labs]))
    torch.testing.assert_close(pooled.weights, union.weights)
    new, _ = draw_lab(sizes[0], seed=9, patchy=patchy)
    torch.testing.assert_close(case_probabilities(pooled, new), case_probabilities(union, new), atol=0.03, rtol=0)


def synthetic_set(patients, shift=0.0, order=(0, 1), **options):
    bags, labels = draw_lab((40, 40), seed=5, shift=shift)
    by_class = [torch.cat([bag for bag, label in zip(bags, labels, strict=True) if label == index]) for index in order]
    statistics = ClassStatistics.from_bags(by_class, torch.arange(2))
    return OtherCohort(statistics._replace(cases=torch.tensor(patients).double()), synthetic=True, **options)


def test_a_shift_in_a_sets_stain_changes_nothing():
    lab = draw_lab((6, 6), seed=0)
    plain = fit_discriminant(*lab, [synthetic_set((10, 40))])
    shifted = fit_discriminant(*lab, [synthetic_set((10, 40), shift=3)])
    torch.testing.assert_close(shifted.weights, plain.weights, atol=1e-4, rtol=0)
    torch.testing.assert_close(shifted.biases, plain.biases, atol=1e-4, rtol=0)
    assert not torch.allclose(plain.weights, fit_discriminant(*lab).weights, atol=0.01)


def test_a_set_with_swapped_labels_is_left_out():
    lab = draw_lab((6, 6), seed=0)
    fitted = fit_discriminant(*lab, [synthetic_set((40, 40), order=(1, 0))])
    assert fitted.others == [None]
    torch.testing.assert_close(fitted.weights, fit_discriminant(*lab).weights)


def test_a_model_with_swapped_labels_is_left_out_and_one_that_knows_nothing_seldom_is():
    lab = draw_lab((10, 10), seed=0)
    bags, labels = draw_lab((12, 12), seed=1)
    swapped = OtherCohort(ClassStatistics.from_bags(bags, 1 - labels))
    assert fit_discriminant(*lab, [swapped]).others == [None]
    rng = torch.Generator().manual_seed(0)
    unrelated = torch.stack([lab[1][torch.randperm(20, generator=rng)] for _ in range(1000)])
    assert 0.92 < swapped.holds_up(CaseMoments.from_bags(lab[0]).means, unrelated).double().mean() < 0.98


@pytest.mark.parametrize(("share", "expected"), [(None, [7, 40]), (1, [7, 9]), (0.5, [4, 4.5])])
def test_an_uncounted_set_weighs_no_more_than_the_labs_own_cases(share, expected):
    fitted = fit_discriminant(*draw_lab((8, 9), seed=0), [synthetic_set((7, 40), share_of_own=share)])
    assert fitted.others[0].cases.tolist() == expected


@pytest.mark.parametrize("seed", range(10))
def test_two_classes_contradict_if_their_auc_is_under_a_half(seed):
    logits = torch.randn(14, 2, generator=torch.Generator().manual_seed(seed))
    labels = torch.arange(14) % 2
    assert labels_contradict(logits, labels) == (roc_auc_score(labels, logits.diff()) < 0.5)


def test_two_swapped_classes_among_four_contradict():
    labels = torch.arange(24) % 4
    logits = torch.eye(4)[labels]
    assert not labels_contradict(logits, labels)
    assert labels_contradict(logits[:, [0, 1, 3, 2]], labels)


@pytest.mark.parametrize("seed", range(5))
def test_shuffled_patches_have_no_classes_that_differ(seed):
    rng = torch.Generator().manual_seed(seed)
    patches = torch.randn(1000, 20, generator=rng)
    patches[500:] += 0.3
    assert classes_differ(patches.split(500))
    assert not classes_differ(patches[torch.randperm(1000, generator=rng)].split(500))


@pytest.mark.parametrize("weighted", [False, True])
def test_a_sample_of_large_cases_gives_the_model_of_all_their_patches(weighted, monkeypatch):
    bags, labels = gaussian_bags(2, patches=9000, width=64)
    rng = torch.Generator().manual_seed(1)
    for bag in bags:  # one end of each slide is unlike the other
        bag[:3000] += 4 * torch.randn(64, generator=rng)
    tissue = [torch.linspace(0, 1, len(bag)) for bag in bags] if weighted else None
    sampled = fit_discriminant(bags, labels, tissue=tissue)
    monkeypatch.setattr("classify.discriminant.MAX_SAMPLED_PATCHES", 9000)
    whole = fit_discriminant(bags, labels, tissue=tissue)
    assert torch.equal(sampled.own.means, whole.own.means)
    assert not torch.equal(sampled.own.within, whole.own.within)
    scores = [(torch.cat(bags).double() @ fit.weights.T + fit.biases).softmax(1) for fit in (sampled, whole)]
    errors = (scores[0] - scores[1]).view(len(bags), -1, 2)
    assert errors.abs().mean() < 0.01
    assert errors.mean(1).abs().max() < 0.01
