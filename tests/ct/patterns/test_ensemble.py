"""The weights of the networks, and the histogram and texture members."""

import numpy as np
import pytest
import torch

from wsi_ipf.ct.patterns.ensemble import (
    FeatureMembers,
    PointFeatures,
    blend_members,
    compute_point_features,
    majority_vote,
    predict_members,
    search_ensemble_weights,
)
from wsi_ipf.ct.patterns.networks import STORED_VIEW_PX, VIEW_CHANNELS, extract_views

CLASSES = np.arange(180) // 6 % 3
CASES = (np.arange(180) // 6).astype(str)
VALIDATION = np.arange(36)


def make_features(histogram_signal, texture_signal, by=CLASSES):
    """Return noisy features of 180 points, with a signal that depends on `by`."""
    rng = np.random.default_rng(0)
    signatures = np.random.default_rng(1).random((30, 25))[by]
    histograms = rng.random((180, 25)) + histogram_signal * signatures
    textures = rng.normal(size=(180, 28)) + texture_signal * np.eye(28)[by % 28]
    return PointFeatures(histograms, textures)


def test_networks_get_weight_only_by_being_better():
    members = FeatureMembers(make_features(0.4, 1), CLASSES, CASES, 3, 0)
    right = 0.02 + 0.94 * np.eye(3)[CLASSES[VALIDATION]]
    guessing = np.random.default_rng(0).dirichlet(np.ones(3), len(VALIDATION))
    good, bad = (
        members.choose_weights(probabilities, VALIDATION, with_histogram=True) for probabilities in (right, guessing)
    )
    assert sum(good.values()) == pytest.approx(1)
    assert sum(bad.values()) == pytest.approx(1)
    assert good["networks"] >= 0.4
    assert bad["networks"] == 0


def test_networks_that_one_case_speaks_for_get_little_weight():
    members = FeatureMembers(make_features(0.4, 1), CLASSES, CASES, 3, 0)
    weights = members.choose_weights(np.eye(3)[CLASSES[:6]], np.arange(6), with_histogram=True)
    assert weights["networks"] <= 1 / 7


def test_the_member_that_sees_the_pattern_gets_the_weight():
    members = FeatureMembers(make_features(0, 8), CLASSES, CASES, 3, 0)
    weights = members.choose_weights(np.full((36, 3), 1 / 3), VALIDATION, with_histogram=True)
    assert weights["texture"] >= 0.75, weights


def test_inner_folds_give_nothing_for_recognising_a_case():
    members = FeatureMembers(make_features(3, 0, by=CASES.astype(int)), CLASSES, CASES, 3, 0)
    for name, probabilities in members.out_of_fold.items():
        assert np.mean(probabilities.argmax(1) == CLASSES) < 0.55, name


def test_the_saved_texture_model_holds_no_point_and_answers_alone():
    points = make_features(0, 8)
    members = FeatureMembers(points, CLASSES, CASES, 3, 0)
    assert max(len(array) for array in members.texture.values() if isinstance(array, np.ndarray)) == 3
    probabilities = blend_members(
        predict_members({"texture": members.texture}, points, 3), {"texture": 0, "histogram": 1}
    )
    assert probabilities.sum(1) == pytest.approx(1)
    assert np.mean(probabilities.argmax(1) == CLASSES) > 0.95


def test_a_map_and_a_labelled_point_are_described_alike():
    volume = np.random.default_rng(0).integers(-1000, 0, (70, 140, 140)).astype(np.int16)
    nodes = np.array([[33, 70, 66], [35, 64, 75]])
    wall_mm = np.array([4.0, 50])
    patches = extract_views(volume, nodes, STORED_VIEW_PX)[:, VIEW_CHANNELS["axial"].start]
    from_volume = compute_point_features(volume, nodes, wall_mm)
    from_patches = compute_point_features(patches, np.array([[0, 32, 32], [1, 32, 32]]), wall_mm)
    np.testing.assert_allclose(from_volume.histograms, from_patches.histograms)
    np.testing.assert_allclose(from_volume.textures, from_patches.textures)


@pytest.mark.parametrize("search", ["tpe", "random", "gp"])
def test_weights_favour_the_network_that_is_right_and_sum_to_one(search):
    targets = np.arange(60) % 3
    probabilities = {
        "right": 0.1 + 0.7 * torch.eye(3)[targets].double(),
        "wrong": torch.eye(3)[(targets + 1) % 3].double(),
    }
    weights = search_ensemble_weights(probabilities, targets, search, 12, 0)
    assert sum(weights.values()) == pytest.approx(1)
    assert weights["right"] > 0.6
    assert majority_vote(probabilities | {"again": probabilities["right"]}).tolist() == targets.tolist()
