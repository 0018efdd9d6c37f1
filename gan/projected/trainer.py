"""The trainer of the projected GAN, and its losses."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from gan.adversarial import non_saturating_loss
from gan.augment import adjust_colour, random_rotation, random_shift
from gan.families import ProjectedSettings
from gan.layers import normalise_pixels
from gan.muon import Muon, is_hidden_kernel
from gan.projected.codes import pca_codes
from gan.projected.critic import CNN_STAGE_WIDTHS, STD_FLOOR, ProjectedCritic
from gan.projected.generator import ProjectedGenerator
from gan.training import BaseGenerator, Compiler, GanTrainer, Losses, RealBatch, TrainingStage, optimiser_step

GLARE_THRESHOLD = 2.0  # before tanh; 250 of 255
INITIAL_LOSS_SCALE = 1024.0  # under float16
MAX_SHIFT = 1 / 16  # of the side
# Muon's learning rates, as multiples of Adam's.
GENERATOR_MUON_MULTIPLIER = 0.7
CRITIC_MUON_MULTIPLIER = 0.4
# The batches from which the averaged generator's batch norms take their statistics.
CALIBRATION_BATCHES = 8
CALIBRATION_BATCH_SIZE = 32
VIT_STATISTICS_PATCHES = 128


class ProjectedTrainer(GanTrainer[ProjectedSettings]):
    """A trainer with the hinge loss, which updates hidden convolution kernels by Muon and all else by Adam."""

    generator_type = ProjectedGenerator
    generator: ProjectedGenerator

    def build(self) -> None:
        """Create both networks, and fit their fixed statistics and the codes to the real patches."""
        super().build()
        device = self.setup.device
        self.critic = ProjectedCritic(self.settings, self.classes, self.setup).to(device)
        if self.critic.vit:
            batch = self.patches.draw(0, min(VIT_STATISTICS_PATCHES, len(self.patches.classes)))
            self.critic.vit.standardise(normalise_pixels(batch.images.to(device)))
        codes = self._fit_statistics_and_codes()
        self.generator.mixture.fit(codes, self.patches.classes, self.patches.sampling_weights, self.settings.code_noise)
        self.codes = codes.to(device)
        is_float16 = self.setup.autocast is torch.float16
        self.scaler = torch.amp.GradScaler(device.type, INITIAL_LOSS_SCALE, enabled=is_float16)
        self.compile_with(lambda function: function)

    def compile_with(self, compiler: Compiler) -> bool:
        """Pass the generator, the frozen networks, the heads and the texture loss through `compiler`."""
        self._generate = compiler(self.generator.forward_before_tanh)
        self._extract_features = compiler(self.critic.extract_features)
        self._score = compiler(self.critic.forward)
        self._texture_loss = compiler(_texture_loss)
        return True

    def reset_optimisers(self) -> None:
        self.generator_optimiser, self.generator_muon = self._make_optimisers(self.generator)
        self.critic_optimiser, self.critic_muon = self._make_optimisers(self.critic.heads)

    def set_learning_rates(self) -> None:
        """Apply the linear warm-up and the final linear decay to all four optimisers."""
        remaining = 1 - self.steps_done / self.total_steps
        decay = remaining / self.settings.decay if remaining < self.settings.decay else 1
        warm_up = min(1, (self.steps_done + 1) / (self.settings.warm_up + 1))
        learning_rate = self.settings.learning_rate * decay * warm_up
        for optimiser, multiplier in (
            (self.generator_optimiser, 1),
            (self.generator_muon, GENERATOR_MUON_MULTIPLIER),
            (self.critic_optimiser, self.settings.critic_pace),
            (self.critic_muon, self.settings.critic_pace * CRITIC_MUON_MULTIPLIER),
        ):
            optimiser.param_groups[0]["lr"].fill_(learning_rate * multiplier)

    def train_batch(self, real: RealBatch, latents: Tensor, stage: TrainingStage) -> Losses:
        classes = real.classes
        codes = self.codes[real.indices] + self.settings.code_noise * self.randn(len(classes), self.codes.shape[1])

        self.critic.heads.requires_grad_(True)
        with self.autocast():
            real_maps = self._augment_and_extract(normalise_pixels(real.images))
            before_tanh = self._generate(latents, classes, codes)
            # The frozen networks see the generated images once, for both updates.
            fake_maps = self._augment_and_extract(before_tanh.tanh())
            joined_maps = [
                torch.cat([real_map, fake_map.detach()])
                for real_map, fake_map in zip(real_maps, fake_maps, strict=True)
            ]
            scores = self._score(joined_maps, classes.repeat(2), codes.repeat(2, 1))
        critic_loss = torch.stack([_hinge_loss(*head_scores.chunk(2)) for head_scores in scores]).sum()
        optimiser_step(critic_loss, self.critic_optimiser, self.critic_muon, scaler=self.scaler)

        self.critic.heads.requires_grad_(False)
        with self.autocast():
            scores = self._score(fake_maps, classes, codes)
        generator_loss = torch.stack([self._adversarial_loss(head_scores) for head_scores in scores]).sum()
        generator_loss += self.settings.glare_penalty * _glare_penalty(before_tanh)
        if self.settings.matching:
            generator_loss += self.settings.matching * self._texture_loss(real_maps, fake_maps)
        optimiser_step(generator_loss, self.generator_optimiser, self.generator_muon, scaler=self.scaler)
        return {"critic": critic_loss, "generator": generator_loss}

    @torch.no_grad()
    def sampling_generator(self) -> BaseGenerator:
        """Return a copy of the averaged generator with batch statistics of its own, under codes from the mixture."""
        generator = copy.deepcopy(self.average).train()
        for layer in generator.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.reset_running_stats()
                layer.momentum = None
        self.rng.manual_seed(self.setup.seed)
        batches = CALIBRATION_BATCHES if self.steps_done == self.total_steps else 1  # one will do for a sample grid
        all_classes = torch.arange(batches * CALIBRATION_BATCH_SIZE, device=self.setup.device) % self.classes
        with self.autocast():
            for classes in all_classes.split(CALIBRATION_BATCH_SIZE):
                generator(self.randn(len(classes), generator.input_dim), classes)
        return generator.eval()

    def state_dict(self) -> dict[str, Any]:
        """Return the base trainer's state, with the codes and the loss scale."""
        return super().state_dict() | {"codes": self.codes, "scaler": self.scaler.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.codes = state["codes"].to(self.setup.device)
        if state.get("scaler"):
            self.scaler.load_state_dict(state["scaler"])

    @torch.no_grad()
    def _fit_statistics_and_codes(self) -> Tensor:
        """Standardise the critic's channels, set the generator's mean colour, and return each patch's code."""
        patch_means, patch_mean_squares, patch_colours = self._pool_features()
        mean = patch_means.mean(0)
        variance = (patch_mean_squares.mean(0) - mean.square()).clamp(min=1e-12)
        stds_by_map = variance.sqrt().split(list(CNN_STAGE_WIDTHS.values()))
        stds_by_map = tuple(std + STD_FLOOR * std.mean() for std in stds_by_map)
        self.critic.projection.standardise(mean, torch.cat(stds_by_map))
        self.generator.tint.bias.copy_(patch_colours.mean(0).clamp(-0.9, 0.9).atanh())
        # Every feature map weighs the same in the codes, however many channels it has.
        scale = torch.cat([std * len(std) ** 0.5 for std in stds_by_map])
        return pca_codes((patch_means / scale).cpu(), self.patches.sampling_weights, self.settings.code_length)

    def _pool_features(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return each real patch's mean and mean square of every CNN channel, and its mean colour."""
        means = []
        mean_squares = []
        colours = []
        for batch in self.patches.in_order():
            images = normalise_pixels(batch.to(self.setup.device))
            with self.autocast():
                maps = self.critic.features(images)
            means.append(torch.cat([x.float().mean((2, 3)) for x in maps], 1))
            mean_squares.append(torch.cat([x.float().square().mean((2, 3)) for x in maps], 1))
            colours.append(images.mean((2, 3)))
        return torch.cat(means), torch.cat(mean_squares), torch.cat(colours)

    def _make_optimisers(self, network: nn.Module) -> tuple[torch.optim.Adam, Muon]:
        """Return a network's two optimisers, whose learning rates are zero until a step sets them."""
        kernels = [parameter for parameter in network.parameters() if is_hidden_kernel(parameter)]
        others = [parameter for parameter in network.parameters() if not is_hidden_kernel(parameter)]
        adam = torch.optim.Adam(others, lr=torch.zeros((), device=self.device), betas=self.settings.betas, fused=True)
        return adam, Muon(kernels, self.setup.autocast or torch.float32)

    def _augment_and_extract(self, images: Tensor) -> list[Tensor]:
        """Return the critic's feature maps of randomly augmented images."""
        if self.settings.rotation:
            images = random_rotation(images, self.settings.rotation, self.rng)
        if self.settings.colour_jitter:
            draws = torch.rand(3, len(images), 1, 1, 1, device=images.device, generator=self.rng)
            brightness, saturation, contrast = self.settings.colour_jitter * (2 * draws - 1)
            images = adjust_colour(images, brightness, saturation, contrast)
        images = random_shift(images, round(MAX_SHIFT * self.settings.resolution), self.rng)
        return self._extract_features(images)

    def _adversarial_loss(self, fake_scores: Tensor) -> Tensor:
        """Return the generator's loss from one head. Under softplus, a score that is already high gains it nothing."""
        if self.settings.softplus:
            return non_saturating_loss(fake_scores)
        return (-fake_scores).mean()


def _hinge_loss(real_scores: Tensor, fake_scores: Tensor) -> Tensor:
    return functional.relu(1 - real_scores).mean() + functional.relu(1 + fake_scores).mean()


def _glare_penalty(before_tanh: Tensor) -> Tensor:
    """Penalise saturated pixels, where tanh passes no gradient from the critic and glass would stay blank white."""
    return functional.relu(before_tanh.abs() - GLARE_THRESHOLD).square().mean()


def _texture_loss(real_maps: list[Tensor], fake_maps: list[Tensor]) -> Tensor:
    """Return the sum of the texture distances over all feature maps."""
    distances = [_texture_distance(real, fake) for real, fake in zip(real_maps, fake_maps, strict=True)]
    return torch.stack(distances).sum()


def _texture_distance(real: Tensor, fake: Tensor) -> Tensor:
    """Return the L1 distance between the channels' means and stds, which ignores layout and so rewards no copy."""

    def moments(maps: Tensor) -> Tensor:
        variance, mean = torch.var_mean(maps, (2, 3))
        return torch.cat([mean.float(), (variance.float() + 1e-4).sqrt()])

    return (moments(fake) - moments(real)).abs().mean()
