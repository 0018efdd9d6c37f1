"""The histogram and texture members of the patterns' ensemble, and the codes of the Chest Imaging Platform."""

import numpy as np
import pytest

from wsi_ipf.ct.patterns.ensemble import (
    FeatureMembers,
    PointFeatures,
    blend_members,
    compute_point_features,
    predict_members,
)
from wsi_ipf.ct.patterns.method import PatternsMethod, is_confidently_interstitial
from wsi_ipf.ct.patterns.networks import STORED_VIEW_PX, VIEW_CHANNELS, extract_views
from wsi_ipf.ct.texture.method import TextureMethod

CLASSES, CASES = np.arange(180) // 6 % 3, (np.arange(180) // 6).astype(str)
CHECKING = np.arange(36)


def points(histogram_signal, texture_signal, by=CLASSES):
    random, marks = np.random.default_rng(0), np.random.default_rng(1).random((30, 25))[by]
    histograms = random.random((180, 25)) + histogram_signal * marks
    return PointFeatures(histograms, random.normal(size=(180, 28)) + texture_signal * np.eye(28)[by % 28])


def test_networks_get_weight_only_by_being_better():
    members = FeatureMembers(points(0.4, 1), CLASSES, CASES, 3, 0)
    right = 0.02 + 0.94 * np.eye(3)[CLASSES[CHECKING]]
    guessing = np.random.default_rng(0).dirichlet(np.ones(3), len(CHECKING))
    good, bad = (members.weights(answers, CHECKING, True) for answers in (right, guessing))
    assert (sum(good.values()), sum(bad.values())) == pytest.approx((1, 1))
    assert good["networks"] >= 0.4
    assert bad["networks"] == 0


def test_networks_that_one_case_speaks_for_get_little_weight():
    weights = FeatureMembers(points(0.4, 1), CLASSES, CASES, 3, 0).weights(np.eye(3)[CLASSES[:6]], np.arange(6), True)
    assert weights["networks"] <= 1 / 7


def test_the_member_that_sees_the_pattern_gets_the_weight():
    weights = FeatureMembers(points(0, 8), CLASSES, CASES, 3, 0).weights(np.full((36, 3), 1 / 3), CHECKING, True)
    assert weights["texture"] >= 0.75, weights


def test_inner_folds_give_nothing_for_recognising_a_case():
    members = FeatureMembers(points(3, 0, by=CASES.astype(int)), CLASSES, CASES, 3, 0)
    for name, answers in members.unseen.items():
        assert np.mean(answers.argmax(1) == CLASSES) < 0.55, name


def test_the_saved_texture_model_holds_no_point_and_answers_alone():
    members = FeatureMembers(given := points(0, 8), CLASSES, CASES, 3, 0)
    assert max(len(array) for array in members.texture.values() if isinstance(array, np.ndarray)) == 3
    answers = blend_members(predict_members({"texture": members.texture}, given, 3), {"texture": 0, "histogram": 1})
    assert answers.sum(1) == pytest.approx(1)
    assert np.mean(answers.argmax(1) == CLASSES) > 0.95


def test_a_map_and_a_labelled_point_are_described_alike():
    grid = np.random.default_rng(0).integers(-1000, 0, (70, 140, 140)).astype(np.int16)
    nodes, wall = np.array([[33, 70, 66], [35, 64, 75]]), np.array([4.0, 50])
    patches = extract_views(grid, nodes, STORED_VIEW_PX)[:, VIEW_CHANNELS["axial"].start]
    for ours, theirs in zip(
        compute_point_features(grid, nodes, wall),
        compute_point_features(patches, np.array([[0, 32, 32], [1, 32, 32]]), wall),
        strict=True,
    ):
        np.testing.assert_allclose(ours, theirs)


@pytest.mark.parametrize("code", [4, 10, 11, 12, 16, 17, 18, 19, 20, 21, 37, 67, 68, 69])
def test_every_code_of_emphysema_and_honeycombing_is_read(code):
    label = f"type {code}"
    assert TextureMethod.vocabulary.names[TextureMethod.vocabulary.class_index(label, ())] == (
        "honeycombing" if code == 37 else "emphysema"
    )
    kind = {10: 6, 11: 6, 12: 6, 67: 6, 16: 7, 17: 7, 18: 7, 68: 7}.get(code)
    if kind:
        assert PatternsMethod.vocabulary.class_index(label, ()) == kind
    else:
        with pytest.raises(ValueError, match="--exclude"):
            PatternsMethod.vocabulary.class_index(label, ())
    assert PatternsMethod.vocabulary.class_index(label, [label]) == -1


def test_a_grade_is_excluded_by_its_code_alone_or_with_its_kind():
    number = PatternsMethod.vocabulary.class_index
    assert number("MildParaseptalEmphysema", ["type 10"]) == number("SeverePanlobularEmphysema", ["panlobular"]) == -1
    assert number("paraseptal emphysema", ["type 10"]) == 6


def test_doubt_about_the_kind_of_interstitial_change_does_not_empty_the_ila_score():
    normal, reticular, scar, emphysema = np.eye(8)[[0, 2, 4, 7]]
    points = np.array([reticular, (reticular + scar) / 2, 0.9 * reticular + 0.1 * normal, emphysema])
    assert list(is_confidently_interstitial(points, of_any_kind=True)) == [True, True, False, False]
    assert list(is_confidently_interstitial(points, of_any_kind=False)) == [True, False, False, False]
