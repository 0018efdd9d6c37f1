"""The time that a head takes on many patches' features, scaled up from a trial on noise."""

import numpy as np
import torch
from torch.nn import functional

from classify.discriminant import MAX_SAMPLED_PATCHES
from classify.permutation import CHUNK_PATCHES, MAX_PERMUTED_SPLITS, PERMUTATIONS
from classify.settings import FitSettings
from classify.training import SupervisedTrainer
from wsi_ipf.pathology.classifiers.kinds import TRAINING_BAG_PATCHES, get_model_kind
from wsi_ipf.pathology.classifiers.model import ModelJob
from wsi_ipf.pathology.cost import CostModel, time_call
from wsi_ipf.workflow.devices import ComputeConfig
from wsi_ipf.workflow.training import UNLIMITED_STEPS, time_step

TRIAL_PATCHES = 4096
MIN_VALUES = 10**7  # fewer features than these take less time than the trial would
FIT_PASSES = 2  # over a bag: for its mean, and to balance the biases
FINAL_FIT_FACTOR = 2  # a final model also takes its cohort's statistics, and cross-validates their reach
SCORING_PASSES = 4  # over a bag: for its patches, its case, its weights and its slides


def head_fitting_seconds(job: ModelJob, costs: CostModel) -> float:
    """Return the time to read the job's bags and fit its head to them."""
    patches = costs.count_patches(job.cases)
    if patches * costs.feature_width < MIN_VALUES:
        return 0
    if job.fit:
        reading = patches * costs.reading_seconds()
        steps = job.fit.steps(len(job.cases or ()))
        return reading + steps * costs.time_once(_time_step, job.pooling, costs.feature_width, job.fit)
    fitting = _covariance_seconds(job, costs) + FIT_PASSES * _pass_seconds(job, patches, costs)
    return fitting * (FINAL_FIT_FACTOR if job.for_use else 1)


def head_scoring_seconds(job: ModelJob, patches: int, costs: CostModel) -> float:
    """Return the time to read so many patches' features and score them with the job's head."""
    if patches * costs.feature_width < MIN_VALUES:
        return 0
    return SCORING_PASSES * _pass_seconds(job, patches, costs)


def head_refitting_seconds(job: ModelJob, splits: int, folds: int, permute: bool, costs: CostModel) -> float:
    """Return the time to cross-validate a closed-form head on the job's cases, and to do so under shuffled labels.

    A split takes each case's covariance at most once, and each of its folds passes over all the bags.
    """
    patches = costs.count_patches(job.cases)
    if patches * costs.feature_width < MIN_VALUES:
        return 0
    covariances = _covariance_seconds(job, costs)
    one_pass = _pass_seconds(job, patches, costs)
    seconds = (1 + splits) * (covariances + one_pass) + splits * folds * one_pass
    if permute:
        per_patch = costs.time_once(_time_labellings, len(job.cases or ()), len(job.classes.names))
        shuffling = _count_sampled_patches(job, costs) * per_patch
        seconds += min(splits, MAX_PERMUTED_SPLITS) * (covariances + one_pass + shuffling)
    return seconds


def _count_sampled_patches(job: ModelJob, costs: CostModel) -> int:
    return sum(min(costs.count_patches([case]), MAX_SAMPLED_PATCHES) for case in job.cases or ())


def _covariance_seconds(job: ModelJob, costs: CostModel) -> float:
    """Return the time of the part of a closed-form fit that sees only a sample of each case."""
    return _count_sampled_patches(job, costs) * costs.time_once(_time_fit, job.pooling, costs.feature_width)


def _pass_seconds(job: ModelJob, patches: int, costs: CostModel) -> float:
    """Return the time to read so many patches' features, and to take them through the head once."""
    return patches * (costs.reading_seconds() + costs.time_once(_time_forward, job.pooling, costs.feature_width))


def _time_labellings(compute: ComputeConfig, cases: int, classes: int) -> float:
    """Return the seconds to score a patch under all the labellings of a permutation test, on the host."""
    weights = torch.rand(PERMUTATIONS, classes, cases)
    patches = torch.rand(cases, CHUNK_PATCHES)
    return time_call(lambda: (weights @ patches).softmax(1)) / CHUNK_PATCHES


def _time_fit(compute: ComputeConfig, kind: str, width: int) -> float:
    """Return the seconds a patch of a closed-form fit, which runs on the host."""
    head = get_model_kind(kind)(width, 2)
    bags = torch.rand(2, TRIAL_PATCHES // 2, width).unbind()
    return time_call(lambda: head.fit(bags, np.arange(2))) / TRIAL_PATCHES


@torch.no_grad()
def _time_forward(compute: ComputeConfig, kind: str, width: int) -> float:
    """Return the seconds a patch of one pass through a head, on the host."""
    head = get_model_kind(kind)(width, 2).eval()
    bag = torch.rand(TRIAL_PATCHES, width)
    return time_call(lambda: head.bag_probabilities(bag)) / TRIAL_PATCHES


def _time_step(compute: ComputeConfig, kind: str, width: int, fit: FitSettings) -> float:
    head = get_model_kind(kind)(width, 2).to(compute.device)
    batch = torch.rand(fit.batch, TRAINING_BAG_PATCHES, width), torch.arange(fit.batch) % 2
    return time_step(
        SupervisedTrainer(head, lambda step: batch, functional.cross_entropy, fit, UNLIMITED_STEPS, 0).step
    )
