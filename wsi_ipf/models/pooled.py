"""The arms that fit a small model to fixed features, and the permutation test that refits one of them."""

import shutil
from collections.abc import Collection, Mapping
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from classify.backbones import Encoder
from classify.fitting import Fitter
from classify.logistic import fit_logistic, permutation_test
from classify.pooling import AttentionPooling, MeanPooling
from classify.sampling import BalancedSampler
from classify.settings import FitSettings
from wsi_ipf.digests import case_digest
from wsi_ipf.labels import Classes
from wsi_ipf.models.batches import digests_of, view_of
from wsi_ipf.models.features import ENCODER, FeatureJob, read_bags
from wsi_ipf.models.settings import Recipe
from wsi_ipf.models.trained import POOLINGS, WEIGHTS, ModelJob, save_familiar, tiling_of, training_facts
from wsi_ipf.settings import Settings
from wsi_ipf.store import View
from wsi_ipf.workflow.devices import Compute
from wsi_ipf.workflow.tasks import CHECKPOINT, Context, Outcome, Step, Task
from wsi_ipf.workflow.training import load_state, save_state, train_to_end

Pooling = Literal["mean", "count", "attention"]
BAG_PATCHES = 128  # drawn from a case at each step of fitting attention


class PoolJob(ModelJob):
    pooling: Pooling
    fit: FitSettings | None  # for attention


def pool_task(
    name: str, features: Task, cases: Collection[str], classes: Classes, pooling: Pooling, recipe: Recipe, for_use: bool
) -> Task:
    assert isinstance(features.settings, FeatureJob)
    job = PoolJob(
        backbone=features.settings.backbone,
        classes=classes,
        cases=digests_of(cases),
        marks=recipe.marks,
        for_use=for_use,
        tiling=tiling_of(features.inputs["store"], for_use),
        pooling=pooling,
        fit=recipe.mil if pooling == "attention" else None,
    )
    return Task(name, POOL, job, {"features": features, "store": features.inputs["store"]}, recipe.seed)


def _labelled_bags(context: Context, view: View, classes: Classes) -> tuple[Mapping[str, Tensor], np.ndarray]:
    parts = dict(sorted(view.by_case().items()))
    truth = np.array([classes.is_positive(part.entries[0].label) for part in parts.values()])
    return read_bags(context.inputs["features"], parts), truth


def _fit(context: Context, job: PoolJob) -> Outcome:
    store, compute = context.inputs["store"], Compute.on(context.device, job.side)
    view = view_of(store, job.cases)
    by_case, truth = _labelled_bags(context, view, job.classes)
    bags = list(by_case.values())
    torch.manual_seed(context.seed)
    model = POOLINGS[job.pooling](width := bags[0].shape[1])
    if isinstance(model, MeanPooling):
        weights, intercept = fit_logistic(torch.cat([model.pooled(bag[None]) for bag in bags]).numpy(), truth[None])
        model.linear.load_state_dict({"weight": torch.from_numpy(weights), "bias": torch.from_numpy(intercept)})
    else:
        assert job.fit
        train_to_end(
            _attention_fitter(model, bags, truth, job.fit, context), context.folder / CHECKPOINT, context.update
        )
    save_state(model.state_dict(), context.folder / WEIGHTS)
    if job.for_use:
        encoder = Encoder(job.backbone.encoder) if job.backbone else None
        if encoder:
            shutil.copyfile(context.inputs["features"].path / ENCODER, context.folder / ENCODER)
            encoder.load_state_dict(load_state(context.folder / ENCODER))
        save_familiar(context.folder, encoder, job.side, view, compute)
    return Outcome(view.lineage, training_facts(store, view, job.classes) | {"width": width, "pretraining": None})


def _attention_fitter(
    model: AttentionPooling, bags: list[Tensor], truth: np.ndarray, fit: FitSettings, context: Context
) -> Fitter:
    deviation, model.mean = torch.std_mean(torch.cat(bags), 0)
    model.deviation = deviation + 0.1 * deviation.mean() + 1e-6
    sampler = BalancedSampler(truth, np.arange(len(bags)), context.seed)

    def batches(step: int) -> tuple[Tensor, Tensor]:
        chosen, random = sampler.draw(step, fit.batch), np.random.default_rng([context.seed, step, 1])
        drawn = [bags[case][random.integers(len(bags[case]), size=BAG_PATCHES)] for case in chosen]
        return torch.stack(drawn), torch.from_numpy(truth[chosen]).long()

    return Fitter(model.to(context.device), batches, functional.cross_entropy, fit, fit.steps(len(bags)), context.seed)


class PermutationJob(Settings):
    classes: Classes
    folds: Mapping[str, str]  # by case digest


def permutation_task(name: str, features: Task, folds: Mapping[str, str], classes: Classes, seed: int) -> Task:
    job = PermutationJob(classes=classes, folds={case_digest(case): fold for case, fold in folds.items()})
    return Task(name, PERMUTE, job, {"features": features, "store": features.inputs["store"]}, seed)


def _permute(context: Context, job: PermutationJob) -> Outcome:
    view = view_of(context.inputs["store"], job.folds)
    bags, truth = _labelled_bags(context, view, job.classes)
    means = torch.stack([bag.double().mean(0) for bag in bags.values()]).numpy()
    tested = permutation_test(means, truth, np.array([job.folds[case_digest(case)] for case in bags]), context.seed)
    return Outcome(view.lineage, tested._asdict() if tested else {})


POOL = Step("model", _fit, version=1)
PERMUTE = Step("permutation test", _permute, version=1, needs_device=False)
