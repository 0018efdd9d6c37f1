import pytest
import torch

from gan.layers import double
from gan.losses import critic_loss, gradient_penalty
from gan.pggan import Critic, Generator
from gan.sampling import sample
from gan.schedule import Schedule, Stage
from gan.settings import GanSettings
from gan.training import Trainer, as_seen_at
from wsi_ipf.workflow.training import load_state, save_state

CPU = torch.device("cpu")
SMALL = GanSettings(resolution=16, max_channels=8, images_per_phase=32, max_batch=8, min_batch=8)


def noise(side):
    return lambda step, count: torch.randint(
        256, (count, 3, side, side), generator=torch.Generator().manual_seed(step)
    ).byte()


def test_the_penalty_of_a_linear_critic_has_its_closed_form():
    weight = torch.randn(3, 4, 4, generator=torch.Generator().manual_seed(0)).requires_grad_()
    penalty = gradient_penalty(lambda x: (x * weight).sum((1, 2, 3)), torch.rand(5, 3, 4, 4), torch.rand(5, 3, 4, 4))
    penalty.backward()
    length = weight.detach().norm()
    torch.testing.assert_close(penalty.detach(), (length - 1) ** 2)
    torch.testing.assert_close(weight.grad, 2 * (length - 1) * weight.detach() / length)


def test_the_critic_loss_has_its_closed_form():
    real, fake = torch.ones(2, 1, 2, 2), torch.zeros(2, 1, 2, 2)
    loss = critic_loss(lambda x: x.sum((1, 2, 3)), real, fake, penalty=10, drift=0.5)
    assert loss.item() == pytest.approx(-4 + 10 * (2 - 1) ** 2 + 0.5 * 16)


@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
def test_the_gradient_penalty_reaches_the_critics_weights(autocast):
    """Two training steps that differ only in the penalty must give every layer in use another gradient."""
    gradients = []
    for penalty in (0.0, 10.0):
        settings = GanSettings(**vars(SMALL) | {"gradient_penalty": penalty})
        trainer = Trainer(settings, noise(16), 100, 0, CPU, autocast)
        trainer.steps_done = sum(trainer.schedule.level_steps[:2]) + 1  # fading in 16 px
        trainer.step()
        gradients.append(
            {n: p.grad for n, p in trainer.critic.named_parameters() if "weight" in n and p.grad is not None}
        )
    assert len(gradients[0]) == 9
    for name, without in gradients[0].items():
        assert (gradients[1][name] - without).norm() > 0.05 * without.norm(), name


def test_every_level_from_4_to_256_px_fades_in():
    settings = GanSettings(max_channels=4)
    generator, critic, latents = Generator(settings), Critic(settings), torch.randn(2, 128)
    assert generator(latents, 0).shape == (2, 3, 4, 4)
    for level in range(1, 7):
        coarse, fine = generator(latents, level - 1), generator(latents, level)
        assert fine.shape[-1] == 4 * 2**level
        torch.testing.assert_close(generator(latents, level, 0.25), 0.75 * double(coarse) + 0.25 * fine)
        torch.testing.assert_close(critic(double(coarse), level, 0.0), critic(coarse, level - 1))


def test_real_images_fade_as_generated_ones_do():
    checks = (torch.arange(8)[:, None] + torch.arange(8)) % 2 * 255
    seen = as_seen_at(checks.expand(1, 3, 8, 8).byte(), Stage(1, 0.25, 1, False))
    torch.testing.assert_close(seen[0, 0], (checks / 127.5 - 1) * 0.25)


def test_the_schedule_shows_each_phase_its_images():
    schedule = Schedule(GanSettings(images_per_phase=1280), patches=1)
    stages = [schedule.at(step) for step in range(schedule.total_steps)]
    assert [stage.batch for stage in stages if stage.first] == [128, 128, 128, 64, 32, 16, 8]
    assert sum(stage.batch for stage in stages) == 13 * 1280
    assert [stage.alpha for stage in stages if stage.level == 1] == [n / 10 for n in range(1, 11)] + [1] * 10


def test_the_pggan_learns_a_simple_distribution():
    """Images are red on the left and blue on the right, with a green level drawn evenly from 60 to 200."""

    def real(step, count):
        images = torch.full((count, 3, 8, 8), 40, dtype=torch.uint8)
        images[:, 0, :, :4] = images[:, 2, :, 4:] = 220
        images[:, 1] = torch.randint(60, 201, (count, 1, 1), generator=torch.Generator().manual_seed(step))
        return images

    settings = GanSettings(resolution=8, max_channels=16, images_per_phase=9600, max_batch=32, learning_rate=5e-3)
    trainer = Trainer(settings, real, 1, 0, CPU)

    def drawn():
        return torch.cat(list(sample(trainer.average, 256, seed=0))).permute(0, 3, 1, 2).float()

    target = real(0, 4096).float().mean(0)
    assert (drawn().mean(0) - target).abs().mean() > 60
    while trainer.steps_done < trainer.total_steps:
        trainer.step()
    green = drawn()[:, 1]
    assert (drawn().mean(0) - target).abs().mean() < 12
    assert green.mean((1, 2)).std() == pytest.approx(140 / 12**0.5, rel=0.35)
    assert green.std((1, 2)).mean() < 20


def test_training_resumes_mid_fade_to_the_same_weights(tmp_path):
    unbroken, resumed = (Trainer(SMALL, noise(16), 100, 3, CPU) for _ in range(2))
    while unbroken.steps_done < unbroken.total_steps:
        if unbroken.steps_done == 6:
            assert 0 < unbroken.schedule.at(6).alpha < 1
            save_state(unbroken.state_dict(), tmp_path / "state")
        unbroken.step()
    resumed.load_state_dict(load_state(tmp_path / "state"))
    while resumed.steps_done < resumed.total_steps:
        resumed.step()
    torch.testing.assert_close(resumed.average.state_dict(), unbroken.average.state_dict(), rtol=0, atol=0)


def test_samples_follow_the_seed_whatever_the_batch():
    generator = Generator(SMALL)
    first, second, other = (torch.cat(list(sample(generator, 10, *case))).int() for case in ((1, 3), (1, 10), (2, 10)))
    assert (first - second).abs().max() <= 1
    assert (first - other).abs().max() > 50
