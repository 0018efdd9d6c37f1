"""The linear discriminant of patches."""

import numpy as np
import pytest
import torch
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from torch import nn

from classify import linear as discriminant
from classify.backbones import Encoder, PatchClassifier
from classify.linear import CLASS_SEPARATION, fit_discriminant
from classify.pooling import PatchPooling
from classify.settings import EncoderSettings
from classify.transforms import iter_orientations


def cohort(classes, seed=0, patches=30, width=6):
    random = torch.Generator().manual_seed(seed)
    mixing, centres = torch.randn(width, width, generator=random), torch.randn(classes, width, generator=random)
    labels = torch.arange(4 * classes) % classes
    return [torch.randn(patches, width, generator=random) @ mixing + centres[label] for label in labels], labels


@pytest.mark.parametrize("classes", [2, 4])
def test_unshrunken_and_with_a_case_for_each_class_it_is_scikit_learns(classes, monkeypatch):
    monkeypatch.setattr(discriminant, "SHRINKAGE", 0.0)
    bags, labels = (part[:classes] for part in cohort(classes))
    weights, biases = fit_discriminant(bags, labels)
    patches = torch.cat(bags).double()
    theirs = LinearDiscriminantAnalysis().fit(patches, labels.repeat_interleave(30)).decision_function(patches)
    ours, theirs = np.diff((patches @ weights.T + biases).numpy()), np.diff(theirs) if classes > 2 else theirs[:, None]
    ours, theirs = ours - ours.mean(0), theirs - theirs.mean(0)  # the biases are not Fisher's
    np.testing.assert_allclose(ours / ours.std(), theirs / theirs.std(), atol=1e-5)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("patches", [1, 30])
def test_the_threshold_lies_midway_between_the_classes_average_cases(seed, patches):
    bags, labels = (part[:-1] for part in cohort(2, seed, patches))
    for bag in bags[1::2]:  # patchy disease
        bag[: patches // 5] += 20
    weights, biases = fit_discriminant(bags, labels)
    logits = [(bag.double() @ weights.T + biases).diff() for bag in bags]
    means, scores = (torch.stack([each(case).mean() for case in logits]) for each in (torch.clone, torch.sigmoid))
    assert float(means[labels == 1].mean() - means[labels == 0].mean()) == pytest.approx(CLASS_SEPARATION)
    assert float(scores[labels == 1].mean() + scores[labels == 0].mean()) / 2 == pytest.approx(0.5, abs=1e-3)


def test_a_large_biopsy_weighs_no_more_and_features_that_never_vary_do_no_harm():
    bags, labels = cohort(2)
    torch.testing.assert_close(
        fit_discriminant([bags[0].repeat(50, 1), *bags[1:]], labels), fit_discriminant(bags, labels)
    )
    weights, biases = fit_discriminant([torch.ones(3, 4)] * 8, labels)
    assert not weights.any()
    assert biases[0] == biases[1]


def test_a_far_off_class_does_not_make_the_calls_among_the_others_timid():
    bags, labels = cohort(2)
    four = [*bags, *(bag + 100 for bag in bags)], torch.cat([labels, labels + 2])
    weights, biases = fit_discriminant(*four)
    logits = torch.stack([(bag.double() @ weights.T + biases).mean(0) for bag in bags]).diff()[:, 0]
    assert float(logits[labels == 1].mean() - logits[labels == 0].mean()) == pytest.approx(CLASS_SEPARATION)


def test_a_case_gets_the_mean_of_its_patches_probabilities():
    bags, labels = cohort(3)
    model = PatchPooling(6, 3)
    model.fit(bags, labels.numpy())
    torch.testing.assert_close(model(bags[0][None]).softmax(1)[0], model(bags[0][:, None]).softmax(1).mean(0))


@pytest.mark.parametrize("linear", [False, True])
def test_batch_norms_keep_their_statistics_only_under_a_fitted_head(linear):
    network = PatchClassifier(Encoder(EncoderSettings("resnet10t", 32)), linear=linear).train()
    assert {layer.training for layer in network.modules() if isinstance(layer, nn.BatchNorm2d)} == {not linear}
    assert network.encoder.stain.training


def test_eight_views_make_the_features_the_same_in_every_orientation():
    torch.manual_seed(0)
    images = torch.randint(256, (2, 3, 32, 32))
    assert len({tuple(view.flatten().tolist()) for view in iter_orientations(images, 8)}) == 8
    for views in (1, 8):
        encoder = Encoder(EncoderSettings("resnet10t", 32, views=views)).eval()
        assert torch.allclose(encoder(images), encoder(images.rot90(1, (2, 3))), atol=1e-5) == (views == 8)
