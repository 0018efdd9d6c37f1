"""Training the projected GAN, with the hinge loss."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from gan.augment import adjust_colour, random_rotation, random_shift
from gan.families import ProjectedSettings
from gan.muon import Muon, is_hidden_kernel
from gan.projected.codes import pca_codes
from gan.projected.critic import CNN_STAGE_WIDTHS, STD_FLOOR, ProjectedCritic
from gan.projected.generator import ProjectedGenerator
from gan.training import BaseGenerator, Compiler, GanTrainer, Losses, RealBatch, TrainingStage, optimiser_step

GLARE = 2.0  # before tanh; 250 of 255
LOSS_SCALE = 1024.0  # at first, under float16
SHIFT = 1 / 16  # of the side
GENERATOR_KERNEL_PACE, CRITIC_KERNEL_PACE = 0.7, 0.4  # Muon's rate, as a multiple of Adam's
CALIBRATION_BATCHES, CALIBRATION_BATCH = 8, 32
VIT_STATISTICS_PATCHES = 128


class ProjectedTrainer(GanTrainer[ProjectedSettings]):
    generator_type = ProjectedGenerator
    generator: ProjectedGenerator

    def build(self) -> None:
        super().build()
        self.critic = ProjectedCritic(self.settings, self.classes, self.setup).to(self.setup.device)
        if self.critic.vit:
            drawn = self.patches.draw(0, min(VIT_STATISTICS_PATCHES, len(self.patches.classes)))
            self.critic.vit.standardise(_scaled(drawn.images.to(self.setup.device)))
        codes = self._study_patches()
        self.generator.mixture.fit(codes, self.patches.classes, self.patches.sampling_weights, self.settings.code_noise)
        self.codes = codes.to(self.setup.device)
        self.scaler = torch.amp.GradScaler(
            self.setup.device.type, LOSS_SCALE, enabled=self.setup.autocast is torch.float16
        )
        self.compile_with(lambda function: function)

    def compile_with(self, compiler: Compiler) -> bool:
        self._generate = compiler(self.generator.forward_before_tanh)
        self._features = compiler(self.critic.extract_features)
        self._score = compiler(self.critic.forward)
        self._texture_loss = compiler(_texture_loss)
        return True

    @torch.no_grad()
    def _study_patches(self) -> Tensor:
        """One pass over the patches scales the critic's channels, and gives each patch its code."""
        means, squares, colours = [], [], []
        for batch in self.patches.in_order():
            images = _scaled(batch.to(self.setup.device))
            with self.autocast():
                maps = self.critic.features(images)
            means.append(torch.cat([x.float().mean((2, 3)) for x in maps], 1))
            squares.append(torch.cat([x.float().square().mean((2, 3)) for x in maps], 1))
            colours.append(images.mean((2, 3)))
        pooled, widths = torch.cat(means), list(CNN_STAGE_WIDTHS.values())
        mean = pooled.mean(0)
        spreads = (torch.cat(squares).mean(0) - mean.square()).clamp(min=1e-12).sqrt().split(widths)
        deviations = [spread + STD_FLOOR * spread.mean() for spread in spreads]
        self.critic.projection.standardise(mean, torch.cat(deviations))
        self.generator.tint.bias.copy_(torch.cat(colours).mean(0).clamp(-0.9, 0.9).atanh())
        each_map_alike = torch.cat([deviation * len(deviation) ** 0.5 for deviation in deviations])
        return pca_codes((pooled / each_map_alike).cpu(), self.patches.sampling_weights, self.settings.code_length)

    def reset_optimisers(self) -> None:
        self.generator_optimiser, self.generator_muon = self._optimisers(self.generator)
        self.critic_optimiser, self.critic_muon = self._optimisers(self.critic.heads)

    def _optimisers(self, network: nn.Module) -> tuple[torch.optim.Adam, Muon]:
        """Each step sets their rates."""
        kernels = [parameter for parameter in network.parameters() if is_hidden_kernel(parameter)]
        others = [parameter for parameter in network.parameters() if not is_hidden_kernel(parameter)]
        adam = torch.optim.Adam(others, torch.zeros((), device=self.device), self.settings.betas, fused=True)
        return adam, Muon(kernels, self.setup.autocast or torch.float32)

    def train_batch(self, real: RealBatch, latents: Tensor, stage: TrainingStage) -> Losses:
        classes, heads = real.classes, self.critic.heads
        codes = self.codes[real.indices] + self.settings.code_noise * self.randn(len(classes), self.codes.shape[1])
        heads.requires_grad_(True)
        with self.autocast():
            # The frozen networks look at the generated images once, for both updates.
            real_maps = self._look(_scaled(real.images))
            unbounded = self._generate(latents, classes, codes)
            fake_maps = self._look(unbounded.tanh())
            both = [torch.cat([seen, made.detach()]) for seen, made in zip(real_maps, fake_maps, strict=True)]
            scores = self._score(both, classes.repeat(2), codes.repeat(2, 1))
        critic_loss = torch.stack([_hinge(*score.chunk(2)) for score in scores]).sum()
        optimiser_step(critic_loss, self.critic_optimiser, self.critic_muon, scaler=self.scaler)

        heads.requires_grad_(False)
        with self.autocast():
            scores = self._score(fake_maps, classes, codes)
        # Under softplus, the generator gains nothing from a score that is already high.
        losses = [functional.softplus(-score) if self.settings.softplus else -score for score in scores]
        generator_loss = torch.stack([loss.mean() for loss in losses]).sum()
        # Far out on tanh, the critic's slope no longer reaches the generator, and glass would stay blank white.
        generator_loss += self.settings.glare_penalty * functional.relu(unbounded.abs() - GLARE).square().mean()
        if self.settings.matching:
            generator_loss += self.settings.matching * self._texture_loss(real_maps, fake_maps)
        optimiser_step(generator_loss, self.generator_optimiser, self.generator_muon, scaler=self.scaler)
        return {"critic": critic_loss, "generator": generator_loss}

    def _look(self, images: Tensor) -> list[Tensor]:
        if self.settings.rotation:
            images = random_rotation(images, self.settings.rotation, self.random)
        if self.settings.colour_jitter:
            draws = torch.rand(3, len(images), 1, 1, 1, device=images.device, generator=self.random)
            images = adjust_colour(images, *(self.settings.colour_jitter * (2 * draws - 1)))
        return self._features(random_shift(images, round(SHIFT * self.settings.resolution), self.random))

    def set_learning_rates(self) -> None:
        left, decay = 1 - self.steps_done / self.total_steps, self.settings.decay
        rate = self.settings.learning_rate * (left / decay if left < decay else 1)
        rate *= min(1, (self.steps_done + 1) / (self.settings.warm_up + 1))
        for optimiser, pace in (
            (self.generator_optimiser, 1),
            (self.generator_muon, GENERATOR_KERNEL_PACE),
            (self.critic_optimiser, self.settings.critic_pace),
            (self.critic_muon, self.settings.critic_pace * CRITIC_KERNEL_PACE),
        ):
            optimiser.param_groups[0]["lr"].fill_(rate * pace)

    @torch.no_grad()
    def sampling_generator(self) -> BaseGenerator:
        """The averaged weights need batch statistics of their own, under codes from the mixture."""
        generator = copy.deepcopy(self.average).train()
        for layer in generator.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.reset_running_stats()
                layer.momentum = None
        self.random.manual_seed(self.setup.seed)
        batches = CALIBRATION_BATCHES if self.steps_done == self.total_steps else 1  # one will do for a sample grid
        classes = torch.arange(batches * CALIBRATION_BATCH, device=self.setup.device) % self.classes
        with self.autocast():
            for part in classes.split(CALIBRATION_BATCH):
                generator(self.randn(len(part), generator.input_dim), part)
        return generator.eval()

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"codes": self.codes, "scaler": self.scaler.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.codes = state["codes"].to(self.setup.device)
        if state.get("scaler"):
            self.scaler.load_state_dict(state["scaler"])


def _scaled(images: Tensor) -> Tensor:
    return images / 127.5 - 1


def _texture_loss(real_maps: list[Tensor], fake_maps: list[Tensor]) -> Tensor:
    return torch.stack([_texture_distance(real, fake) for real, fake in zip(real_maps, fake_maps, strict=True)]).sum()


def _texture_distance(real: Tensor, fake: Tensor) -> Tensor:
    """Between each channel's mean and deviation. Where things lie plays no part, so it rewards no copy."""

    def moments(maps: Tensor) -> Tensor:
        variance, mean = torch.var_mean(maps, (2, 3))
        return torch.cat([mean.float(), (variance.float() + 1e-4).sqrt()])

    return (moments(fake) - moments(real)).abs().mean()


def _hinge(real_scores: Tensor, fake_scores: Tensor) -> Tensor:
    return functional.relu(1 - real_scores).mean() + functional.relu(1 + fake_scores).mean()
