"""Differentiable augmentation."""

import pytest
import torch
from torch.nn import functional

from gan.augment import apply_flips, diff_augment, random_rotation, random_shift, roll_images


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.mark.slow
def test_augmentation_applies_with_its_probability_and_lets_gradients_through():
    images = torch.rand(2000, 3, 32, 32, requires_grad=True)
    transformed = diff_augment(images, 0.25, torch.Generator().manual_seed(0))
    assert (transformed == images).all((1, 2, 3)).float().mean() == pytest.approx(0.75**3, abs=0.03)
    assert torch.autograd.grad(transformed.sum(), images)[0].abs().sum((1, 2, 3)).min() > 0


def test_a_shift_is_a_window_on_the_mirrored_image():
    images = torch.rand(200, 3, 8, 8)
    windows = functional.pad(images, (1, 1, 1, 1), "reflect").unfold(2, 8, 1).unfold(3, 8, 1)
    shifted = random_shift(images, max_shift=1, rng=torch.Generator())
    matches = (windows == shifted[:, :, None, None]).all((1, 4, 5)).flatten(1)
    assert (matches.sum(1) == 1).all()
    assert matches.any(0).all()


def test_three_flips_give_the_eight_symmetries():
    image = torch.arange(4).view(2, 2)
    flips = torch.cartesian_prod(*[torch.tensor([False, True])] * 3)
    expected = [side.rot90(turns).tolist() for side in (image, image.T) for turns in range(4)]
    assert sorted(apply_flips(image.expand(8, 1, 2, 2), flips)[:, 0].tolist()) == sorted(expected)


def test_a_roll_is_torchs():
    images = torch.rand(1, 3, 8, 8)
    assert torch.equal(roll_images(images, torch.tensor([[0.25, 0.7]])), images.roll((-2, -5), (2, 3)))


def test_rotation_moves_its_share_of_images_by_any_angle_and_a_little_scale():
    line = torch.linspace(-1, 1, 16)
    coordinates = torch.stack(torch.meshgrid(line, line, indexing="xy")).expand(2000, -1, -1, -1)
    augmented = random_rotation(coordinates, 0.6, torch.Generator().manual_seed(0))
    moved = (augmented - coordinates).abs().amax((1, 2, 3)) > 1e-5
    assert moved.double().mean() == pytest.approx(0.6, abs=0.03)
    step = torch.complex(*(augmented[moved, :, 8, 8] - augmented[moved, :, 8, 7]).T) / (line[1] - line[0])
    assert step.abs().min() == pytest.approx(0.8, abs=0.01)
    assert step.abs().max() == pytest.approx(1.1, abs=0.01)
    assert step.angle().histc(4).min() > 0.2 * len(step)
