import pytest
import torch
from torch import nn
from torch.nn import functional

from gan.adversarial import gradient_penalty, r1_penalty, resize_to_stage
from gan.augment import diff_augment
from gan.families import FAMILIES
from gan.layers import conv2d_resample, downsample_2x, upsample_2x
from gan.pggan import PgganTrainer, ProgressiveCritic, ProgressiveGenerator
from gan.sampling import sample_images
from gan.stylegan import StyledConv
from gan.training import InMemoryPatches, TrainerSetup, TrainingSchedule, TrainingStage
from wsi_ipf.workflow.training import load_state, save_state

SMALL = {"resolution": 16, "max_channels": 8, "images": 192, "max_batch": 8, "critic_channels": 8}
ANY_FAMILYS = {"resolution": 32, "images": 64, "batch": 4, "max_batch": 4}
every_model = pytest.mark.parametrize("model", FAMILIES)


def settings_of(model, **values):
    return FAMILIES[model].settings(
        model, **{key: values[key] for key in values.keys() & FAMILIES[model].setting_names}
    )


def on_noise(model, setup=None, **changes):
    settings = settings_of(model, **SMALL | changes)
    return FAMILIES[model].trainer(
        settings, InMemoryPatches.from_noise(20, settings.resolution), setup or TrainerSetup()
    )


def finished(trainer):
    while trainer.steps_done < trainer.total_steps:
        trainer.step()
    return trainer


@pytest.mark.parametrize("kernel", [1, 3])
@pytest.mark.parametrize("resample", [None, "up", "down"])
def test_fused_convolutions_equal_the_textbook_ones_to_the_second_derivative(resample, kernel):
    def textbook(x, weight, bias, resample):
        y = functional.conv2d(upsample_2x(x) if resample == "up" else x, weight, bias, padding=kernel // 2)
        return downsample_2x(y) if resample == "down" else y

    torch.manual_seed(0)
    inputs = [torch.randn(shape).double().requires_grad_() for shape in ((2, 3, 8, 8), (5, 3, kernel, kernel), (5,))]
    found = []
    for function in (conv2d_resample, textbook):
        y = function(*inputs, resample).tanh()
        (slope,) = torch.autograd.grad(y.sum(), inputs[0], create_graph=True)
        found.append([y, slope, *torch.autograd.grad(slope.square().sum() + y.square().sum(), inputs)])
    torch.testing.assert_close(*found)


def test_the_penalty_of_a_linear_critic_has_its_closed_form():
    weight = torch.randn(3, 4, 4, generator=torch.Generator().manual_seed(0)).requires_grad_()
    penalty = gradient_penalty(lambda x: (x * weight).sum((1, 2, 3)), torch.rand(5, 3, 4, 4), torch.rand(5, 3, 4, 4))
    penalty.backward()
    length = weight.detach().norm()
    torch.testing.assert_close(penalty.detach(), (length - 1) ** 2)
    torch.testing.assert_close(weight.grad, 2 * (length - 1) * weight.detach() / length)


def test_the_losses_have_their_closed_forms():
    trainer, real, fake = (
        on_noise("pggan", drift=0.5),
        torch.ones(2, 1, 2, 2),
        torch.zeros(2, 1, 2, 2),
    )
    trainer.critic = lambda x, *_: x.sum((1, 2, 3))
    assert trainer.critic_loss(real, fake, None, None).item() == pytest.approx(-4 + 10 * (2 - 1) ** 2 + 0.5 * 16)
    assert r1_penalty(lambda x: 3 * x.sum((1, 2, 3)), real).item() == pytest.approx(4 * 9 / 2)


@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
@pytest.mark.parametrize("model", ["pggan", "stylegan"])
def test_the_gradient_penalty_reaches_the_critics_weights(model, autocast):
    """Two training steps that differ only in the penalty must give every layer in use another gradient."""
    gradients = []
    for penalty in (0.0, 10.0):
        trainer = on_noise(model, TrainerSetup(autocast=autocast), penalty=penalty)
        trainer.steps_done = 16  # PGGAN is fading in 16 px
        trainer.step()
        gradients.append(
            {n: p.grad for n, p in trainer.critic.named_parameters() if "weight" in n and p.grad is not None}
        )
    assert len(gradients[0]) >= 9
    for name, without in gradients[0].items():
        assert (gradients[1][name] - without).norm() > 0.05 * without.norm(), name


def test_without_equalisation_a_step_moves_the_weights_in_use_by_the_learning_rate():
    trainer = on_noise("pggan", equalised=False, learning_rate=1e-3)
    layer = trainer.generator.to_rgb[0]
    before = layer.weight.detach() * layer.scale
    trainer.step()
    torch.testing.assert_close((layer.weight * layer.scale - before).abs(), torch.full_like(before, 1e-3))


def test_every_level_from_4_to_256_px_fades_in():
    def at(level, alpha=1.0):
        return TrainingStage(level, alpha, 2, False)

    settings = settings_of("pggan", max_channels=4)
    generator, critic, latents = ProgressiveGenerator(settings), ProgressiveCritic(settings), torch.randn(2, 128)
    assert generator(latents, None, at(0)).shape == (2, 3, 4, 4)
    for level in range(1, 7):
        coarse, fine = generator(latents, None, at(level - 1)), generator(latents, None, at(level))
        assert fine.shape[-1] == 4 * 2**level
        torch.testing.assert_close(generator(latents, None, at(level, 0.25)), 0.75 * upsample_2x(coarse) + 0.25 * fine)
        torch.testing.assert_close(critic(upsample_2x(coarse), at(level, 0.0)), critic(coarse, at(level - 1)))


def test_real_and_generated_images_are_judged_together_as_they_are_apart():
    critic, stage, images = (
        ProgressiveCritic(settings_of("pggan", **SMALL)),
        TrainingStage(2, 1.0, 4, False),
        torch.randn(8, 3, 16, 16),
    )
    torch.testing.assert_close(critic(images, stage, 2), torch.cat([critic(half, stage) for half in images.chunk(2)]))


def test_the_dcgan_has_the_papers_layers():
    trainer = on_noise("dcgan", resolution=256, max_channels=4)

    def count(network, kind):
        return sum(isinstance(layer, kind) for layer in network.modules())

    assert (count(trainer.generator, nn.Conv2d), trainer.generator.stem(torch.zeros(1, 128)).shape[-1]) == (
        5,
        256 // 2**4,
    )
    assert (count(trainer.critic, nn.Conv2d), count(trainer.critic, nn.Linear)) == (6, 1)


def test_scaling_activations_equals_demodulating_each_images_weights():
    torch.manual_seed(0)
    layer, x, style = StyledConv(4, 6, 5), torch.randn(1, 4, 8, 8), torch.randn(1, 5)
    weight = layer.weight * (layer.affine(style) + 1).view(1, 4, 1, 1)
    weight = weight / weight.square().sum((1, 2, 3), keepdim=True).sqrt()
    expected = functional.leaky_relu(functional.conv2d(x, weight, padding=1), 0.2) * 2**0.5
    torch.testing.assert_close(layer(x, style, torch.zeros(1, 1, 8, 8)), expected)


def test_augmentation_strikes_at_its_chance_and_lets_gradients_through():
    images = torch.rand(2000, 3, 32, 32, requires_grad=True)
    seen = diff_augment(images, 0.25, torch.Generator().manual_seed(0))
    assert (seen == images).all((1, 2, 3)).float().mean() == pytest.approx(0.75**3, abs=0.03)
    assert torch.autograd.grad(seen.sum(), images)[0].abs().sum((1, 2, 3)).min() > 0


def test_real_images_fade_as_generated_ones_do():
    checks = (torch.arange(8)[:, None] + torch.arange(8)) % 2 * 255
    seen = resize_to_stage(checks.expand(1, 3, 8, 8).byte(), TrainingStage(1, 0.25, 1, False))
    torch.testing.assert_close(seen[0, 0], (checks / 127.5 - 1) * 0.25)


def test_the_schedule_is_in_images_shown():
    schedule = TrainingSchedule.from_settings(settings_of("pggan", images=7 * 2560), patches=1)
    stages = [schedule.at(step) for step in range(schedule.total_steps)]
    assert [stage.batch for stage in stages if stage.first] == [128, 128, 128, 64, 32, 16, 8]
    assert sum(stage.batch for stage in stages) == schedule.images_after(len(stages)) == 7 * 2560
    assert [stage.alpha for stage in stages if stage.level == 1] == [n / 10 for n in range(1, 11)] + [1] * 10
    assert TrainingSchedule.from_settings(settings_of("dcgan", epochs=2000), patches=400).total_steps == 2000 * 400 / 8


def halves(count=4096, classes=1):
    """Red on one side and blue on the other, by class, with a green level drawn evenly from 60 to 200."""
    images, kinds = torch.full((count, 3, 8, 8), 40, dtype=torch.uint8), torch.arange(count) % classes
    images[:, 0, :, :4] = images[:, 2, :, 4:] = 220
    images[:, 1] = torch.randint(60, 201, (count, 1, 1), generator=torch.Generator().manual_seed(0))
    return InMemoryPatches(torch.where(kinds.view(-1, 1, 1, 1) == 1, images.flip(3), images), kinds)


def drawn(trainer, label=0):
    return torch.cat(list(sample_images(trainer.average, 256, seed=0, label=label))).permute(0, 3, 1, 2).float()


def test_the_pggan_learns_a_simple_distribution():
    settings = settings_of(
        "pggan", resolution=8, max_channels=16, images=24_000, batch=32, max_batch=32, learning_rate=4e-3, critic_pace=2
    )
    trainer, target = PgganTrainer(settings, halves(), TrainerSetup()), halves().images.float().mean(0)
    assert (drawn(trainer).mean(0) - target).abs().mean() > 60
    images = drawn(finished(trainer))
    assert (images.mean(0) - target).abs().mean() < 12
    assert images[:, 1].mean((1, 2)).std() == pytest.approx(140 / 12**0.5, rel=0.35)
    assert images[:, 1].std((1, 2)).mean() < 20


def test_one_stylegan_learns_two_classes():
    settings = settings_of(
        "stylegan",
        resolution=8,
        latent=16,
        max_channels=16,
        images=2400,
        batch=16,
        learning_rate=8e-3,
        penalty=1,
        augment=0.1,
    )
    trainer = finished(FAMILIES["stylegan"].trainer(settings, halves(classes=2), TrainerSetup()))
    target = halves().images.float().mean(0)
    assert (drawn(trainer, 0).mean(0) - target).abs().mean() < 25
    assert (drawn(trainer, 1).mean(0) - target.flip(2)).abs().mean() < 25


@every_model
def test_training_resumes_mid_fade_to_the_same_weights(model, tmp_path):
    unbroken, resumed = (on_noise(model, TrainerSetup(seed=3), **ANY_FAMILYS) for _ in range(2))
    for _ in range(4):
        unbroken.step()
    unbroken.sampling_generator()  # as the sample grids do
    assert (0 < unbroken.schedule.at(4).alpha < 1) == (model == "pggan")
    save_state(unbroken.state_dict(), tmp_path / "state")
    resumed.load_state_dict(load_state(tmp_path / "state"))
    torch.testing.assert_close(
        *(finished(one).sampling_generator().state_dict() for one in (resumed, unbroken)), rtol=0, atol=0
    )


@every_model
def test_samples_follow_the_seed_whatever_the_batch(model):
    generator = finished(on_noise(model, TrainerSetup(seed=3), **ANY_FAMILYS, learning_rate=0.01)).sampling_generator()
    first, second, other = (
        torch.cat(list(sample_images(generator, 10, *case))).int() for case in ((1, 3), (1, 10), (2, 10))
    )
    assert (first - second).abs().max() <= 1
    assert (first - other).abs().max() > 10


@every_model
@pytest.mark.gpu
def test_each_model_trains_on_the_gpu(model):
    trainer = on_noise(model, TrainerSetup(0, torch.device("cuda:0"), torch.bfloat16), **ANY_FAMILYS)
    assert all(trainer.step().isfinite() for _ in range(trainer.total_steps))
