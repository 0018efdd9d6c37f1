"""The classes, settings and training of `ct patterns`."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal, Self, get_args

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field, model_validator
from torch import Tensor, nn
from torch.nn import functional

from classify.settings import FitSettings
from classify.training import BalancedSampler, EarlyStopping, SupervisedTrainer
from wsi_ipf.core.arrays import Ints, Mask
from wsi_ipf.ct.base.estimators import save_estimators
from wsi_ipf.ct.base.networks import forward_in_batches, train_and_save_network
from wsi_ipf.ct.base.point_method import PointRecipe
from wsi_ipf.ct.base.records import ConcatenatedArray, PreparedScan
from wsi_ipf.ct.patterns.ensemble import (
    HISTOGRAM_MEMBER,
    TEXTURE_MEMBER_FILE,
    FeatureMembers,
    PointFeatures,
    average_probabilities,
    balanced_sample_weights,
    fit_histogram_knn,
    search_ensemble_weights,
)
from wsi_ipf.ct.patterns.networks import (
    FUSION_BASELINES,
    NETWORKS_2D,
    PATTERN_NETWORKS,
    PRETRAINED_BASELINES,
    VIEW_PX,
    BaselineNetwork,
    PatternNetwork,
    augment_views,
    centre_crop_views,
)
from wsi_ipf.workflow.devices import ComputeConfig
from wsi_ipf.workflow.tasks import TaskContext

INTERSTITIAL_PATTERNS = ("ground glass", "reticular", "nodular", "linear scar", "subpleural line")
PATTERN_NAMES = ("normal", *INTERSTITIAL_PATTERNS, "paraseptal emphysema", "centrilobular emphysema")
NUM_PATTERNS = len(PATTERN_NAMES)

BaselineName = Literal["histogram", "googlenet", "vgg16", "vgg16-pretrained", "vgg16-early", "vgg16-late"]
WeightSearch = Literal["tpe", "random", "gp"]

PATTERNS_PRESETS: dict[str, dict[str, Any]] = {
    "quick": {
        "folds": 3,
        "width": 4,
        "examples_a_class": 40,
        "trials": 30,
        "l2": 0,
        "fit": {"epochs": 8, "batch": 24, "learning_rate": 5e-3, "cosine_decay": True},
    },
    "standard": {"combined": True, "fit": {"epochs": 300, "batch": 128, "learning_rate": 1e-3, "cosine_decay": False}},
    "paper": {"searches": get_args(WeightSearch), "baselines": get_args(BaselineName)},
}

VALIDATION_SHARE = 0.2  # of the cases
MAX_VALIDATION_POINTS = 2000
MAX_MOMENT_POINTS = 1000  # from which the inputs' mean and standard deviation are estimated
BASELINE_LR_FACTOR = 0.1  # VGG-16 has no batch normalisation, and stalls at the small networks' learning rate


class PatternsRecipe(PointRecipe):
    """The settings of `ct patterns`."""

    folds: int = Field(default=10, ge=2)
    networks: tuple[str, ...] = Field(default=tuple(PATTERN_NETWORKS), min_length=1)
    baselines: tuple[BaselineName, ...] = ("histogram",)
    searches: tuple[WeightSearch, ...] = Field(default=("tpe",), min_length=1)  # the first gives the ensemble
    combined: bool = False  # whether the histogram and texture models join the networks
    trials: int = Field(default=100, ge=1)  # of each search for the networks' weights
    width: int = Field(default=32, ge=2, le=256)  # channels in a network's first stage
    examples_a_class: int = Field(default=600, ge=1)  # in an epoch
    patience: int = Field(default=30, ge=1)  # of early stopping, in epochs
    l2: float = Field(default=0.0025, ge=0)
    sponge_ml: float = Field(default=100, ge=0, le=1000)  # the largest change of lung volume in augmentation
    grid_px: int = Field(default=8, ge=8, le=48, multiple_of=8)  # between the points of a map
    fit: FitSettings = FitSettings()

    @model_validator(mode="after")
    def _check_network_names(self) -> Self:
        if not set(self.networks) <= PATTERN_NETWORKS.keys():
            raise ValueError(f"networks must be among {', '.join(PATTERN_NETWORKS)}")
        return self

    @property
    def is_2d(self) -> bool:
        """Whether no network or baseline looks beyond a point's own slice."""
        return set(self.networks) <= set(NETWORKS_2D) and set(self.baselines).isdisjoint(FUSION_BASELINES)

    @property
    def deep_baselines(self) -> list[str]:
        """The baselines that are networks."""
        return [name for name in self.baselines if name != HISTOGRAM_MEMBER]


def fit_pattern_ensemble(scans: Sequence[PreparedScan], recipe: PatternsRecipe, context: TaskContext) -> dict[str, Any]:
    """Train and save the networks, baselines and other members, and return the weights that combine them.

    Validation cases, which are set aside from the scans, stop each network and choose the ensemble's weights.
    """
    seed = context.seed % 2**32
    data = PatternTrainingSet(scans, recipe, ComputeConfig.for_device(context.device, VIEW_PX), seed)

    probabilities = {}
    for index, name in enumerate(recipe.networks):
        build_network = partial(PatternNetwork, name, recipe.width, NUM_PATTERNS, data.moments)
        network_context = replace(context, seed=context.seed + index)
        network = train_and_save_network(name, build_network, data.make_trainer, network_context)
        probabilities[name] = data.validation_logits(network).softmax(1)
    for name in recipe.deep_baselines:
        pretrained = context.files["vgg16"] if name in PRETRAINED_BASELINES else None
        build_baseline = partial(BaselineNetwork, name, NUM_PATTERNS, data.moments, pretrained)
        train_and_save_network(name, build_baseline, data.make_trainer, context)

    histograms = ConcatenatedArray(scans, "histograms")
    with_histogram = HISTOGRAM_MEMBER in recipe.baselines
    if with_histogram:
        save_estimators({HISTOGRAM_MEMBER: fit_histogram_knn(histograms.array, data.classes, seed)}, context.folder)
    weights = {
        search: search_ensemble_weights(probabilities, data.classes[data.validation], search, recipe.trials, seed)
        for search in recipe.searches
    }
    if not recipe.combined:
        return {"weights": weights}

    points = PointFeatures(histograms.array, ConcatenatedArray(scans, "textures").array)
    members = FeatureMembers(points, data.classes, data.cases, NUM_PATTERNS, seed)
    save_estimators(members.texture, context.folder, TEXTURE_MEMBER_FILE)
    ensemble = average_probabilities(probabilities, weights[recipe.searches[0]]).numpy()
    member_weights = members.choose_weights(ensemble, data.validation, with_histogram=with_histogram)
    return {"weights": weights, "members": member_weights}


class PatternTrainingSet:
    """The labelled points of some scans, split by case into training and validation points, which all networks share.

    Attributes:
        classes: The class of every point.
        cases: The case of every point.
        validation: The indices of the validation points.
        moments: The mean and standard deviation of the training patches, in HU.
    """

    def __init__(
        self, scans: Sequence[PreparedScan], recipe: PatternsRecipe, compute: ComputeConfig, seed: int
    ) -> None:
        self._recipe = recipe
        self._compute = compute
        self._seed = seed
        self._views = ConcatenatedArray(scans, "views")
        self._lung_ml = ConcatenatedArray(scans, "lung_ml").array
        self.classes = ConcatenatedArray(scans, "classes").array
        self.cases = self._views.cases

        is_validation = choose_validation_points(self.classes, self.cases, seed)
        rng = np.random.default_rng(seed)
        self.validation = rng.permutation(np.flatnonzero(is_validation))[:MAX_VALIDATION_POINTS]
        self._validation_views = centre_crop_views(self._views.take(self.validation))
        self._training = np.flatnonzero(~is_validation)
        self._sampler = BalancedSampler(self.classes[self._training], self.cases[self._training], seed)

        sample = centre_crop_views(self._views.take(rng.permutation(self._training)[:MAX_MOMENT_POINTS]))
        self.moments = (float(sample.mean()), float(sample.std()))

    def make_trainer(self, network: nn.Module) -> EarlyStopping:
        """Return a trainer that validates the network after each epoch, and stops it early."""
        recipe = self._recipe
        fit = recipe.fit
        l2 = recipe.l2
        if isinstance(network, BaselineNetwork):
            fit = replace(fit, learning_rate=fit.learning_rate * BASELINE_LR_FACTOR)
            l2 = 0
        penalised = [parameter for parameter in network.parameters() if parameter.ndim > 1 and parameter.requires_grad]

        def loss(logits: Tensor, targets: Tensor) -> Tensor:
            if logits.ndim == 3:  # a baseline gives the logits of each of its heads
                targets = targets[:, None].expand(-1, logits.shape[2])
            penalty = l2 / 2 * sum(parameter.square().sum() for parameter in penalised) if l2 else 0
            return functional.cross_entropy(logits, targets) + penalty

        epoch_size = recipe.examples_a_class * len(set(self.classes))
        trainer = SupervisedTrainer(
            network, self._load_batch, loss, fit, fit.steps(epoch_size), self._seed, autocast=self._compute.autocast
        )
        steps_per_epoch = math.ceil(epoch_size / fit.batch)
        return EarlyStopping(trainer, partial(self._validation_loss, network), steps_per_epoch, recipe.patience)

    def validation_logits(self, network: nn.Module) -> Tensor:
        """Return the network's logits for the validation points."""
        return forward_in_batches(network, self._validation_views, self._compute)

    def _validation_loss(self, network: nn.Module) -> float:
        """Return the class-balanced cross-entropy of the validation points."""
        classes = self.classes[self.validation]
        losses = functional.cross_entropy(self.validation_logits(network), torch.from_numpy(classes), reduction="none")
        return float(torch.from_numpy(balanced_sample_weights(classes)) @ losses)

    def _load_batch(self, step: int) -> tuple[Tensor, Tensor]:
        """Return a step's class-balanced batch of augmented views, and their classes."""
        indices = self._training[self._sampler.draw(step, self._recipe.fit.batch)]
        views = torch.from_numpy(self._views.take(indices)).to(self._compute.device)
        lung_ml = torch.from_numpy(self._lung_ml[indices]).to(self._compute.device)
        return augment_views(views, lung_ml, self._recipe.sponge_ml), torch.from_numpy(self.classes[indices])


def choose_validation_points(classes: Ints, cases: NDArray[np.str_], seed: int) -> Mask:
    """Return a mask of the points of a fifth of the cases, chosen if possible to leave every pattern to train on."""
    shuffled_cases = np.random.default_rng(seed).permutation(np.unique(cases))
    num_validation_cases = math.ceil(VALIDATION_SHARE * len(shuffled_cases))
    is_validation = np.zeros(len(cases), bool)
    for case in shuffled_cases:
        if len(set(cases[is_validation])) >= num_validation_cases:
            break
        remaining = ~is_validation & (cases != case)
        if set(classes[remaining]) == set(classes):
            is_validation |= cases == case
    if not is_validation.any():
        return cases == shuffled_cases[0]
    return is_validation
