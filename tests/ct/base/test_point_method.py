"""The metrics and the vocabularies of the two methods that learn from points."""

import numpy as np
import pytest
from sklearn import metrics

from classify.metrics import MulticlassMetrics, per_class_metrics
from wsi_ipf import InputError
from wsi_ipf.ct.annotations import read_point_file
from wsi_ipf.ct.patterns.method import PatternsMethod
from wsi_ipf.ct.texture.method import TextureMethod, label_map_agreement


def test_measures_agree_with_scikit_learn_and_the_papers_table():
    rng = np.random.default_rng(0)
    targets = rng.integers(5, size=400)
    predictions = np.where(rng.random(400) < 0.6, targets, rng.integers(5, size=400))
    actual, perfect = (
        MulticlassMetrics(np.arange(400) % 20, targets, predicted, 6) for predicted in (predictions, targets)
    )
    assert actual.estimates["accuracy"].value == pytest.approx(metrics.accuracy_score(targets, predictions))
    assert actual.estimates["sn"].value == pytest.approx(metrics.balanced_accuracy_score(targets, predictions))
    assert perfect.estimates["accuracy"].low < 1
    assert perfect.compare_with(actual, "accuracy", cross_validated=True)[1] < 0.01
    assert actual.compare_with(actual, "accuracy", cross_validated=True)[1] == 1
    normal = per_class_metrics(np.array([[8937, 1063], [351, 9649.0]]))  # the first row of its Table 5
    assert normal["gm"][0] == pytest.approx(0.9286, abs=1e-4)
    assert normal["ba"][0] == pytest.approx(0.9293, abs=1e-4)
    opposite = label_map_agreement(np.ones(9, np.uint8), np.full(9, 2, np.uint8))
    assert opposite == pytest.approx({"region": 0, "area": 0, "area_as_printed": 2 / 3})


def test_real_cip_points_of_other_types_must_be_excluded_by_name(shared_data):
    path = shared_data / "ct/cip/geometryTopologyData.xml"
    with pytest.raises(InputError, match=r"'type 2' is none of .* --exclude"):
        read_point_file(path, "", PatternsMethod.vocabulary, ())
    assert read_point_file(path, "", PatternsMethod.vocabulary, ["type 2"]) == [
        (("RAS", [2, 3.5, 3], "ground glass"), 1)
    ]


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
    class_index = PatternsMethod.vocabulary.class_index
    assert class_index("MildParaseptalEmphysema", ["type 10"]) == -1
    assert class_index("SeverePanlobularEmphysema", ["panlobular"]) == -1
    assert class_index("paraseptal emphysema", ["type 10"]) == 6
