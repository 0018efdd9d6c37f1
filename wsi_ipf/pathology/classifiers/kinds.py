"""The kinds of model, each a small head that turns a case's bag of patch features into class logits.

Everything that depends on the kind is an attribute or a method of its class. To add a kind:

1. Subclass `ModelKind` in this file, with a `name`, a `description`, `__init__`, `fit` and `forward`.
2. Add an arm to `study/arms.py` that builds it with `lambda fold: fold.frozen_head(NAME)`.

`pooled.py` then fits and saves it, and `predictor.py` loads it to score. What `fit` learns must be in parameters or
buffers, as only the state dict is saved. `tests/pathology/classifiers/test_kinds.py` has a whole example.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from classify.backbones import Encoder, PatchClassifier
from classify.discriminant import project
from classify.pooling import AttentionPooling, CountPooling, MeanPooling, PatchDiscriminant, SharePooling
from classify.settings import FitSettings
from classify.training import BalancedSampler, SupervisedTrainer, predict_probabilities
from wsi_ipf.core.arrays import Floats
from wsi_ipf.core.errors import InputError
from wsi_ipf.pathology.classifiers.bags import BagSequence, patch_std_mean
from wsi_ipf.pathology.classifiers.model import ENCODER, WEIGHTS, ModelJob, SavedModel
from wsi_ipf.pathology.recipe.settings import Recipe
from wsi_ipf.pathology.squares.classifier import SQUARE_CLASSIFIER, SQUARE_ENCODER
from wsi_ipf.workflow.tasks import CHECKPOINT, TaskContext
from wsi_ipf.workflow.training import load_state, run_training

TRAINING_BAG_PATCHES = 128  # drawn from a case at each step of training
AVERAGES = "It averages over them"

KINDS: dict[str | None, type["ModelKind"]] = {}  # by name; a subclass of ModelKind enters itself


class ModelKind(nn.Module):
    """The head of a model, and all that the rest of the program needs to know about its kind.

    A subclass sets `name` and `description`, and defines three methods:

    - `__init__(width, classes)`, for features of that width and that number of classes;
    - `fit(bags, targets)`, unless it subclasses `SteppedModelKind`, which trains by gradient descent;
    - `forward(bags)`, from N x patches x width to N x classes logits.

    Attributes:
        name: What an arm passes to `Fold.frozen_head`, and what the model's manifest records as `pooling`.
        description: How the model card names the head, as in "left untouched under <description>".
        revision: Raise it after you change the class. It is part of the tasks' keys, so a rerun then fits again.
        patch_rule: How the report of `predict` says that a case's score comes from its patches.
        frozen_encoder: Whether the encoder is left as it is, so that one set of features serves every fold.
        sees_tissue: Whether the patches' content, and not only their number, decides the call.
        weighs_patches: Whether some patches count for more than others. `patch_weights` then says by how much.
        maps_findings: Whether a bag holds each patch's counts of findings, in place of an encoder's features.
        encoder_files: The files beside the head's weights that turn pixels into bags.
    """

    name: ClassVar[str | None]
    description: ClassVar[str]
    revision: ClassVar[int] = 0
    patch_rule: ClassVar[str] = "It judges them together"
    frozen_encoder: ClassVar[bool] = True
    sees_tissue: ClassVar[bool] = True
    weighs_patches: ClassVar[bool] = False
    maps_findings: ClassVar[bool] = False
    encoder_files: ClassVar[tuple[str, ...]] = (ENCODER,)

    def __init_subclass__(cls, **arguments: Any) -> None:
        super().__init_subclass__(**arguments)
        if "name" in vars(cls):
            KINDS[cls.name] = cls

    @classmethod
    def fit_settings(cls, recipe: Recipe) -> FitSettings | None:
        """Return the settings that `run_fit` will find in `job.fit`, or None if the fit needs none."""
        return None

    def fit(self, bags: Sequence[Tensor], targets: NDArray[np.intp]) -> None:
        """Fit the head to the training cases. The classes must weigh alike, as the model card says that they do.

        Args:
            bags: The features of each case, patches x width.
            targets: The index of each case's class.
        """
        raise NotImplementedError

    def run_fit(self, bags: BagSequence, targets: NDArray[np.intp], job: ModelJob, context: TaskContext) -> None:
        """Fit the head within a task. Override this where fitting needs the seed, the device or checkpoints."""
        self.fit(bags, targets)

    @classmethod
    def load(cls, model: SavedModel) -> tuple[Encoder | None, Self]:
        """Return a saved model's encoder, or None if it keeps none, and its head."""
        head = cls(model.training.width, len(model.job.classes.names))
        _load_weights(head, model.path / WEIGHTS)
        if not (model.job.backbone and ENCODER in cls.files(model)):
            return None, head
        encoder = Encoder(model.job.backbone.encoder)
        _load_weights(encoder, model.path / ENCODER)
        return encoder, head

    @classmethod
    def files(cls, model: SavedModel) -> tuple[str, ...]:
        """Return the names of the model's files of weights. Only a model for use on new input keeps its encoder."""
        keeps_encoder = model.job.backbone and model.job.for_use
        return (WEIGHTS, *cls.encoder_files) if keeps_encoder else (WEIGHTS,)

    def patch_logits(self, features: Tensor) -> Tensor:
        """Return N x classes logits for N x width features, judging each patch alone as a bag of one."""
        return self(features[:, None])

    def patch_probabilities(self, bag: Tensor) -> Floats:
        """Return the class probabilities of each of a bag's patches."""
        return predict_probabilities(self, bag[:, None]).numpy()

    def bag_probabilities(self, bag: Tensor) -> Floats:
        """Return the class probabilities of a case or a slide, from the features of all its patches."""
        return predict_probabilities(self, bag[None])[0].numpy()

    def weighted_probabilities(self, bag: Tensor, weights: Floats) -> Floats:
        """Return `bag_probabilities` with each patch weighed by its tissue. Only a kind that averages has to."""
        return self.bag_probabilities(bag)

    def patch_weights(self, bag: Tensor) -> Floats:
        """Return each patch's share in the bag's score. The shares sum to 1."""
        return np.full(len(bag), 1 / len(bag))


class SteppedModelKind(ModelKind):
    """The base of the kinds that are trained by gradient descent, with the recipe's `mil` settings."""

    @classmethod
    def fit_settings(cls, recipe: Recipe) -> FitSettings:
        """Return the recipe's `mil` settings."""
        return recipe.mil

    def run_fit(self, bags: BagSequence, targets: NDArray[np.intp], job: ModelJob, context: TaskContext) -> None:
        """Minimise the cross-entropy on class-balanced batches of cases, each a random subset of its patches."""
        fit = job.fit
        assert fit
        sampler = BalancedSampler(targets, np.arange(len(bags)), context.seed)

        def draw_batch(step: int) -> tuple[Tensor, Tensor]:
            cases = sampler.draw(step, fit.batch)
            rng = np.random.default_rng([context.seed, step, 1])
            subsets = [bags.sample_patches(case, TRAINING_BAG_PATCHES, rng) for case in cases]
            return torch.stack(subsets), torch.from_numpy(targets[cases]).long()

        self.to(context.device)
        steps = fit.steps(len(bags))
        trainer = SupervisedTrainer(self, draw_batch, functional.cross_entropy, fit, steps, context.seed)
        run_training(trainer, context.folder / CHECKPOINT, context.progress)


class MeanModel(MeanPooling, ModelKind):
    """Logistic regression on the mean of a case's features."""

    name = "mean"
    description = "mean pooling"
    patch_rule = AVERAGES

    def weighted_probabilities(self, bag: Tensor, weights: Floats) -> Floats:
        return self.bag_probabilities(torch.from_numpy(np.average(bag.numpy(), 0, weights, keepdims=True)))


class DiscriminantModel(PatchDiscriminant, ModelKind):
    """A linear discriminant of each patch, averaged over the case. It is the default model."""

    name = "discriminant"
    description = "a linear discriminant"
    patch_rule = AVERAGES

    @torch.no_grad()
    def patch_probabilities(self, bag: Tensor) -> Floats:
        return (project(bag, self.linear.weight) + self.linear.bias).softmax(1).numpy()

    def bag_probabilities(self, bag: Tensor) -> Floats:
        """Return the mean of the patches' probabilities."""
        return self.patch_probabilities(bag).mean(0)

    def weighted_probabilities(self, bag: Tensor, weights: Floats) -> Floats:
        return np.average(self.patch_probabilities(bag), 0, weights)


class CountModel(CountPooling, ModelKind):
    """The control that sees only the number of a case's patches."""

    name = "count"
    description = "count pooling"
    patch_rule = AVERAGES
    sees_tissue = False


class FindingSharesModel(SharePooling, ModelKind):
    """Logistic regression on each finding's share of a case's tissue."""

    name = "shares"
    description = "a map of findings and a regression on their shares,"
    patch_rule = AVERAGES
    maps_findings = True
    encoder_files = (SQUARE_CLASSIFIER, SQUARE_ENCODER)


class AttentionModel(AttentionPooling, SteppedModelKind):
    """Attention-based multiple-instance learning."""

    name = "attention"
    description = "attention pooling"
    patch_rule = "It chooses how much weight each one gets"
    weighs_patches = True

    def run_fit(self, bags: BagSequence, targets: NDArray[np.intp], job: ModelJob, context: TaskContext) -> None:
        """Standardise the features, and then train."""
        std, self.mean = patch_std_mean(bags)
        self.deviation = std + 0.1 * std.mean() + 1e-6  # a feature that is nearly constant must not be blown up
        super().run_fit(bags, targets, job, context)

    @torch.no_grad()
    def patch_weights(self, bag: Tensor) -> Floats:
        """Return the attention that each patch gets."""
        attention, _ = self.eval().attention_and_embeddings(bag[None])
        return attention.flatten().numpy()


class FineTunedModel(ModelKind):
    """The head of a network that `finetune.py` trains end to end. A case gets its patches' mean probability."""

    name = None
    description = "a fine-tuned network"
    patch_rule = AVERAGES
    frozen_encoder = False
    encoder_files = ()  # the encoder's weights are in one file with the head's

    def __init__(self, patch_head: nn.Module) -> None:
        super().__init__()
        self.patch_head = patch_head

    @classmethod
    def load(cls, model: SavedModel) -> tuple[Encoder, Self]:
        """Return the encoder and the head of the one network that the model saved."""
        network = load_patch_classifier(model)
        return network.encoder, cls(network.head)

    def forward(self, bags: Tensor) -> Tensor:
        """Return the log of the sum of the patches' probabilities, whose softmax is their mean."""
        return self.patch_head(bags).log_softmax(2).logsumexp(1)

    def patch_logits(self, features: Tensor) -> Tensor:
        return self.patch_head(features)

    def patch_probabilities(self, bag: Tensor) -> Floats:
        return predict_probabilities(self.patch_head, bag).numpy()

    def bag_probabilities(self, bag: Tensor) -> Floats:
        """Return the mean of the patches' probabilities."""
        return self.patch_probabilities(bag).mean(0)

    def weighted_probabilities(self, bag: Tensor, weights: Floats) -> Floats:
        return np.average(self.patch_probabilities(bag), 0, weights)


def get_model_kind(name: str | None) -> type[ModelKind]:
    """Return the kind of model that has this name, such as a job's `pooling`."""
    if name not in KINDS:
        known = ", ".join(filter(None, KINDS))
        raise InputError(f"There is no kind of model named {name}; the kinds are {known}. Upgrade wsi-ipf to use it.")
    return KINDS[name]


def load_patch_classifier(model: SavedModel) -> PatchClassifier:
    """Return a fine-tuned model's whole network."""
    assert model.job.backbone
    encoder = Encoder(model.job.backbone.encoder)
    network = PatchClassifier(encoder, len(model.job.classes.names), model.job.linear_head)
    _load_weights(network, model.path / WEIGHTS)
    return network


def _load_weights(network: nn.Module, file: Path) -> None:
    """Load a file's state dict, and raise `InputError` if it does not fit the network."""
    try:
        network.load_state_dict(load_state(file))
    except RuntimeError as error:
        raise InputError(
            f"{file}: does not fit the network as it is built here ({' '.join(str(error).split())[:300]}). "
            "Use the code, and the version of timm, that the model was trained with."
        ) from error
