"""The critics' losses and gradient penalties, and the equalised learning rate."""

import pytest
import torch
from sample_gans import trainer_on_noise

from gan.adversarial import gradient_penalty, r1_penalty, resize_to_stage
from gan.training import TrainerSetup, TrainingStage


def test_the_penalty_of_a_linear_critic_has_its_closed_form():
    weight = torch.randn(3, 4, 4, generator=torch.Generator().manual_seed(0)).requires_grad_()
    penalty = gradient_penalty(lambda x: (x * weight).sum((1, 2, 3)), torch.rand(5, 3, 4, 4), torch.rand(5, 3, 4, 4))
    penalty.backward()
    length = weight.detach().norm()
    torch.testing.assert_close(penalty.detach(), (length - 1) ** 2)
    torch.testing.assert_close(weight.grad, 2 * (length - 1) * weight.detach() / length)


def test_the_losses_have_their_closed_forms():
    trainer = trainer_on_noise("pggan", drift=0.5)
    real = torch.ones(2, 1, 2, 2)
    fake = torch.zeros(2, 1, 2, 2)
    trainer.critic = lambda x, stage, groups=1: x.sum((1, 2, 3))
    assert trainer.critic_loss(real, fake, None, None).item() == pytest.approx(-4 + 10 * (2 - 1) ** 2 + 0.5 * 16)
    assert r1_penalty(lambda x: 3 * x.sum((1, 2, 3)), real).item() == pytest.approx(4 * 9 / 2)


@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
@pytest.mark.parametrize("model", ["pggan", "stylegan"])
def test_the_gradient_penalty_reaches_the_critics_weights(model, autocast):
    """Two training steps that differ only in the penalty must give every layer in use another gradient."""
    gradients = []
    for penalty in (0.0, 10.0):
        trainer = trainer_on_noise(model, TrainerSetup(autocast=autocast), penalty=penalty)
        trainer.steps_done = 16  # PGGAN is fading in 16 px
        trainer.step()
        weights = {name: parameter for name, parameter in trainer.critic.named_parameters() if "weight" in name}
        gradients.append({name: weight.grad for name, weight in weights.items() if weight.grad is not None})
    assert len(gradients[0]) >= 9
    for name, without in gradients[0].items():
        assert (gradients[1][name] - without).norm() > 0.05 * without.norm(), name


def test_without_equalisation_a_step_moves_the_weights_in_use_by_the_learning_rate():
    trainer = trainer_on_noise("pggan", equalised=False, learning_rate=1e-3)
    layer = trainer.generator.to_rgb[0]
    before = layer.weight.detach() * layer.scale
    trainer.step()
    torch.testing.assert_close((layer.weight * layer.scale - before).abs(), torch.full_like(before, 1e-3))


def test_real_images_fade_as_generated_ones_do():
    chequerboard = (torch.arange(8)[:, None] + torch.arange(8)) % 2 * 255
    transformed = resize_to_stage(
        chequerboard.expand(1, 3, 8, 8).byte(), TrainingStage(level=1, alpha=0.25, batch=1, first=False)
    )
    torch.testing.assert_close(transformed[0, 0], (chequerboard / 127.5 - 1) * 0.25)
