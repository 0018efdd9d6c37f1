"""The settings and training of `ct patterns`. Validation cases stop each network and choose the ensemble's weights."""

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
    TEXTURE_MEMBER_FILE,
    FeatureMembers,
    PointFeatures,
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
    average_probabilities,
    centre_crop_views,
)
from wsi_ipf.workflow.devices import ComputeConfig
from wsi_ipf.workflow.tasks import TaskContext

INTERSTITIAL_PATTERNS = ("ground glass", "reticular", "nodular", "linear scar", "subpleural line")
PATTERN_NAMES = ("normal", *INTERSTITIAL_PATTERNS, "paraseptal emphysema", "centrilobular emphysema")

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

VALIDATION_SHARE, MAX_VALIDATION_POINTS = 0.2, 2000
BASELINE_PACE = 0.1  # VGG-16 has no batch normalisation, and stalls at the small networks' learning rate


class PatternsRecipe(PointRecipe):
    folds: int = Field(default=10, ge=2)
    networks: tuple[str, ...] = Field(default=tuple(PATTERN_NETWORKS), min_length=1)
    baselines: tuple[BaselineName, ...] = ("histogram",)
    searches: tuple[WeightSearch, ...] = Field(default=("tpe",), min_length=1)  # the first gives the ensemble
    combined: bool = False  # whether the histogram and texture models join the networks
    trials: int = Field(default=100, ge=1)
    width: int = Field(default=32, ge=2, le=256)
    examples_a_class: int = Field(default=600, ge=1)  # in an epoch
    patience: int = Field(default=30, ge=1)  # epochs
    l2: float = Field(default=0.0025, ge=0)
    sponge_ml: float = Field(default=100, ge=0, le=1000)
    grid_px: int = Field(default=8, ge=8, le=48, multiple_of=8)
    fit: FitSettings = FitSettings()

    @model_validator(mode="after")
    def _names_its_networks(self) -> Self:
        if not set(self.networks) <= PATTERN_NETWORKS.keys():
            raise ValueError(f"networks must be among {', '.join(PATTERN_NETWORKS)}")
        return self

    @property
    def is_2d(self) -> bool:
        """Whether nothing looks beyond a point's own slice."""
        return set(self.networks) <= set(NETWORKS_2D) and not set(self.baselines) & set(FUSION_BASELINES)

    @property
    def deep_baselines(self) -> list[str]:
        return [name for name in self.baselines if name != "histogram"]


def validation_points(classes: Ints, cases: NDArray[np.str_], seed: int) -> Mask:
    """Those of a fifth of the cases, chosen so that, if it can be done, every pattern is left to train on."""
    shuffled, chosen = np.random.default_rng(seed).permutation(np.unique(cases)), np.zeros(len(cases), bool)
    for case in shuffled:
        if len(set(cases[chosen])) >= math.ceil(VALIDATION_SHARE * len(shuffled)):
            break
        if set(classes[~chosen & (cases != case)]) == set(classes):
            chosen |= cases == case
    return chosen if chosen.any() else cases == shuffled[0]


def fit_pattern_ensemble(
    scans: Sequence[PreparedScan], recipe: PatternsRecipe, count: int, context: TaskContext
) -> dict[str, Any]:
    """`count` is the number of classes."""
    views, classes, lung_ml = (
        ConcatenatedArray(scans, "views"),
        ConcatenatedArray(scans, "classes").array,
        ConcatenatedArray(scans, "lung_ml").array,
    )
    compute, seed = ComputeConfig.for_device(context.device, VIEW_PX), context.seed % 2**32
    aside, random = validation_points(classes, views.cases, seed), np.random.default_rng(seed)
    training, checking = np.flatnonzero(~aside), random.permutation(np.flatnonzero(aside))[:MAX_VALIDATION_POINTS]
    sampler, checked = (
        BalancedSampler(classes[training], views.cases[training], seed),
        centre_crop_views(views.take(checking)),
    )
    sample = centre_crop_views(views.take(random.permutation(training)[:1000]))
    moments = float(sample.mean()), float(sample.std())
    epoch = recipe.examples_a_class * len(set(classes))

    def batch(step: int) -> tuple[Tensor, Tensor]:
        rows = training[sampler.draw(step, recipe.fit.batch)]
        patches, volumes = (torch.from_numpy(x).to(compute.device) for x in (views.take(rows), lung_ml[rows]))
        return augment_views(patches, volumes, recipe.sponge_ml), torch.from_numpy(classes[rows])

    def trainer(network: nn.Module) -> EarlyStopping:
        weights = [weight for weight in network.parameters() if weight.ndim > 1 and weight.requires_grad]
        l2 = 0 if isinstance(network, BaselineNetwork) else recipe.l2

        def loss(logits: Tensor, truth: Tensor) -> Tensor:
            truth = truth[:, None].expand(-1, logits.shape[2]) if logits.ndim == 3 else truth
            penalty = l2 / 2 * sum(weight.square().sum() for weight in weights) if l2 else 0
            return functional.cross_entropy(logits, truth) + penalty

        def validation_loss() -> float:
            logits, truth = forward_in_batches(network, checked, compute), torch.from_numpy(classes[checking])
            return float(
                balanced_sample_weights(classes[checking]) @ functional.cross_entropy(logits, truth, reduction="none")
            )

        pace = BASELINE_PACE if isinstance(network, BaselineNetwork) else 1
        fit = replace(recipe.fit, learning_rate=recipe.fit.learning_rate * pace)
        fitter = SupervisedTrainer(network, batch, loss, fit, fit.steps(epoch), seed, autocast=compute.autocast)
        return EarlyStopping(fitter, validation_loss, math.ceil(epoch / fit.batch), recipe.patience)

    probabilities = {}
    for number, name in enumerate(recipe.networks):
        build = partial(PatternNetwork, name, recipe.width, count, moments)
        network = train_and_save_network(name, build, trainer, replace(context, seed=context.seed + number))
        probabilities[name] = forward_in_batches(network, checked, compute).softmax(1)
    for name in recipe.deep_baselines:
        pretrained = context.files["vgg16"] if name in PRETRAINED_BASELINES else None
        train_and_save_network(name, partial(BaselineNetwork, name, count, moments, pretrained), trainer, context)
    if "histogram" in recipe.baselines:
        save_estimators(
            {"histogram": fit_histogram_knn(ConcatenatedArray(scans, "histograms").array, classes, seed)},
            context.folder,
        )
    weights = {
        s: search_ensemble_weights(probabilities, classes[checking], s, recipe.trials, seed) for s in recipe.searches
    }
    if not recipe.combined:
        return {"weights": weights}
    points = PointFeatures(ConcatenatedArray(scans, "histograms").array, ConcatenatedArray(scans, "textures").array)
    members, together = FeatureMembers(points, classes, views.cases, count, seed), weights[recipe.searches[0]]
    save_estimators(members.texture, context.folder, TEXTURE_MEMBER_FILE)
    shares = members.weights(
        average_probabilities(probabilities, together).numpy(), checking, "histogram" in recipe.baselines
    )
    return {"weights": weights, "members": shares}
