import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import binomtest
from sklearn import metrics as reference
from torch import nn
from torch.nn import functional

from classify.intervals import wilson_interval
from classify.metrics import ConfusionMatrix, roc_auc, roc_curve
from classify.settings import FitSettings
from classify.training import BalancedSampler, SupervisedTrainer, predict_probabilities
from classify.transforms import random_flip_rotate
from wsi_ipf.workflow.training import load_state, save_state

SOFT_LABELS = torch.tensor([[0.7, 0.2, 0.1], [0.1, 0.6, 0.3], [0.25, 0.05, 0.7]], dtype=torch.float64)


def volumes(step):
    """Two-channel float64 volumes, with a bright slab across the axis that their class names."""
    random = torch.Generator().manual_seed(step)
    kinds = torch.randint(3, (24,), generator=random)
    inputs = 0.2 * torch.randn(24, 2, 4, 4, 4, generator=random, dtype=torch.float64)
    for volume, kind in zip(inputs, kinds, strict=True):
        volume.select(int(kind) + 1, 0).add_(1)
    return inputs, SOFT_LABELS[kinds]


def volume_fitter(steps):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv3d(2, 8, 3), nn.ReLU(), nn.Flatten(), nn.Dropout(0.05), nn.Linear(64, 3)).double()

    def jitter(x):
        return x + 0.01 * torch.randn_like(x)

    return SupervisedTrainer(
        network, volumes, functional.cross_entropy, FitSettings(learning_rate=0.01), steps, 0, jitter
    )


def test_the_loop_fits_three_classes_of_soft_labelled_volumes():
    fitter = volume_fitter(300)
    for _ in range(300):
        fitter.step()
    inputs, targets = volumes(10_000)
    assert (predict_probabilities(fitter.module, inputs) - targets).abs().mean() < 0.03


def test_fitting_resumes_to_the_same_weights(tmp_path):
    unbroken, resumed = volume_fitter(10), volume_fitter(10)
    for step in range(10):
        if step == 4:
            save_state(unbroken.state_dict(), tmp_path / "state")
        unbroken.step()
    resumed.load_state_dict(load_state(tmp_path / "state"))
    for _ in range(6):
        resumed.step()
    torch.testing.assert_close(resumed.module.state_dict(), unbroken.module.state_dict(), rtol=0, atol=0)


def test_augmentation_gives_the_eight_symmetries_evenly():
    image = np.arange(9).reshape(3, 3)
    expected = {np.rot90(side, turns).tobytes() for side in (image, image.T) for turns in range(4)}
    batch = random_flip_rotate(torch.tensor(image).expand(4000, 1, 3, 3), torch.Generator().manual_seed(0))
    found, counts = np.unique(batch.numpy(), axis=0, return_counts=True)
    assert {one.tobytes() for one in found} == expected
    assert counts.min() > 430


def test_sampling_balances_classes_and_then_cases():
    cases = np.repeat(["a", "b", "c"], [1000, 10, 50])
    drawn = cases[BalancedSampler(cases == "c", cases, seed=0).draw(0, 40_000)]
    assert [np.mean(drawn == case) for case in "abc"] == pytest.approx([0.25, 0.25, 0.5], abs=0.01)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.tuples(st.booleans(), st.integers(0, 10)), max_size=40))
def test_metrics_agree_with_scikit_learn(pairs):
    truth, tenths = np.array([(0, 3), (1, 5), *pairs]).T
    scores = tenths / 10
    assert roc_auc(truth, scores) == pytest.approx(reference.roc_auc_score(truth, scores))
    np.testing.assert_allclose(
        roc_curve(truth, scores), reference.roc_curve(truth, scores, drop_intermediate=False)[:2], atol=1e-12
    )
    assert ConfusionMatrix.from_scores(truth, scores) == ConfusionMatrix(
        *reference.confusion_matrix(truth, scores >= 0.5).ravel()[::-1]
    )


def test_auc_counts_pairs_within_folds():
    truth, scores = [0, 1, 0, 1], [0.1, 0.2, 0.8, 0.9]
    assert (roc_auc(truth, scores, list("aabb")), roc_auc(truth, scores), roc_auc(truth, scores, list("abab"))) == (
        1,
        0.75,
        None,
    )


def test_the_papers_confusion_matrix_gives_its_figures():
    shares = [right / total for right, total in ConfusionMatrix(11, 1, 3, 9).proportions().values()]
    assert shares == pytest.approx([0.917, 0.750, 0.833], abs=5e-4)


@pytest.mark.parametrize("right", [0, 7, 20, 24])
def test_wilson_agrees_with_scipy(right):
    assert wilson_interval(right, 24) == pytest.approx(tuple(binomtest(right, 24).proportion_ci(method="wilson")))
