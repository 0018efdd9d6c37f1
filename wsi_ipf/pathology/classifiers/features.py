"""Encoding patches, and keeping each case's bag of features for every fold to use."""

from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor

from classify.backbones import Encoder
from classify.training import autocast_context
from classify.transforms import colour_moments
from wsi_ipf.core.digests import case_digest, digest
from wsi_ipf.core.files import link_or_copy
from wsi_ipf.core.progress import ProgressCallback, ignore_progress
from wsi_ipf.experiment.backbones import Backbone
from wsi_ipf.pathology.classifiers.model import COLOUR_WIDTH, ENCODER, FeatureJob
from wsi_ipf.pathology.cost import CostModel
from wsi_ipf.pathology.store import Store, View
from wsi_ipf.pathology.store.feature_cache import BAG_KEY, FeatureCache
from wsi_ipf.pathology.store.loader import inference_batch_size, iter_batches, iter_tiled_batches
from wsi_ipf.workflow.artifacts import Artifact
from wsi_ipf.workflow.devices import ComputeConfig
from wsi_ipf.workflow.lineage import Lineage
from wsi_ipf.workflow.tasks import Cost, Step, Task, TaskContext, TaskResult
from wsi_ipf.workflow.training import save_state

BAGS = "bags.safetensors"  # every case's bag in one file: counts of findings, and features up to version 0.2
BATCHES_PER_FETCH = 16

BatchFunction = Callable[[Tensor], Tensor]  # a row for each image of a batch, on its device


def encode(
    encoder: Encoder | None,
    side: int,
    view: View,
    compute: ComputeConfig,
    progress: ProgressCallback = ignore_progress,
) -> Tensor:
    """Return the features of a view's patches, N x width, on the host.

    Args:
        encoder: The network. With None, the features are those of the view's feature files, or else its colour.
        side: The width in pixels to which each patch, or each of its tiles, is resized.
        view: The patches.
        compute: The device and precision.
        progress: Called with the patches done and their total.
    """
    if not encoder and view.feature_space:
        return torch.from_numpy(view.features())
    function = feature_function(encoder, compute) if encoder else colour_moments
    tiles = encoder.tiles if encoder else 1
    batches = iter_tiled_batches(view, side, tiles, compute)
    return map_batches(function, batches, lambda done: progress(done, len(view)))


def encode_with_colour(
    encoder: Encoder | None, side: int, view: View, compute: ComputeConfig, progress: ProgressCallback = ignore_progress
) -> tuple[Tensor, Tensor]:
    """Return the features and the colour moments of a view's patches, reading each patch once where possible.

    The arguments are those of `encode`. Without an encoder, what `encode` gives serves as both.
    """
    if not encoder:
        encoded = encode(None, side, view, compute, progress)
        return encoded, encoded
    if encoder.tiles > 1:  # colour is measured on the stored patches, whatever the encoder sees
        return encode(encoder, side, view, compute, progress), encode(None, side, view, compute)
    extract_features = feature_function(encoder, compute)
    rows = map_batches(
        lambda images: torch.cat([extract_features(images), colour_moments(images)], 1),
        iter_batches(view, side, compute),
        lambda done: progress(done, len(view)),
    )
    return rows[:, :-COLOUR_WIDTH], rows[:, -COLOUR_WIDTH:]


def feature_function(encoder: Encoder, compute: ComputeConfig) -> BatchFunction:
    """Move the encoder to the device, and return a function from a batch of images to their features."""
    network = compute.to_device(encoder).eval()

    def extract_features(images: Tensor) -> Tensor:
        count = len(images)
        batch_size = inference_batch_size(images.shape[-1], compute)
        if images.is_cuda and count < batch_size:  # cuDNN takes seconds to choose kernels for each new shape
            images = images[torch.arange(batch_size, device=images.device) % count]
        with autocast_context(compute.device, compute.autocast):
            return network(images.contiguous(memory_format=torch.channels_last))[:count].contiguous()

    return extract_features


@torch.no_grad()
def map_batches(function: BatchFunction, batches: Iterable[Tensor], on_batch: Callable[[int], None]) -> Tensor:
    """Apply a function to every batch, and return all its rows on the host.

    Fetching rows waits for the device, so that is seldom done. `on_batch` is called with the number of images done.
    """
    fetched: list[Tensor] = []
    waiting: list[Tensor] = []
    done = 0
    for images in batches:
        waiting.append(function(images))
        if len(waiting) == BATCHES_PER_FETCH:
            fetched.append(torch.cat(waiting).cpu())
            waiting.clear()
        done += len(images)
        on_batch(done)
    return torch.cat([*fetched, *(rows.cpu() for rows in waiting)])


def split_by_case(view: View, rows: Tensor) -> dict[str, Tensor]:
    """Split a tensor with a row for each of a view's patches into a bag for each case."""
    cases = np.array(view.per_patch(lambda entry: entry.case))
    return {case: rows[torch.from_numpy(cases == case)] for case in view.by_case()}


def feature_task(name: str, store: Artifact, backbone: Backbone | None) -> Task:
    """Return the task that encodes every patch of a store, or without a backbone measures its colour."""
    if not backbone:
        return Task(name, FEATURES, FeatureJob(backbone=None), {"store": store}, 0, {})
    backbone = backbone.for_patches_of(Store.from_artifact(store).view().patch_um)
    return Task(name, FEATURES, FeatureJob(backbone=backbone.settings), {"store": store}, 0, backbone.files)


def _extract_features(context: TaskContext, job: FeatureJob) -> TaskResult:
    """Encode the cases that the store's cache lacks, and link every case's file, so that it is on disk once."""
    view = Store.from_artifact(context.inputs["store"]).view()
    result = TaskResult(Lineage(), {"patches": len(view)})
    if view.feature_space:  # the store holds the features already
        return result

    torch.manual_seed(context.seed)
    encoder = Encoder(job.backbone.encoder, context.files.get("weights")) if job.backbone else None
    cache = feature_cache(view, job, context.seed)
    cached_cases = cache.intact_cases()
    if missing := view.where(lambda entry: entry.case not in cached_cases):
        compute = ComputeConfig.for_device(context.device, job.side)
        features = encode(encoder, job.side, missing, compute, context.progress)
        for case, bag in split_by_case(missing, features).items():
            cache.write(case, bag.numpy())
    for case, file in cache.files.items():
        _bag_file(context.folder, case).unlink(missing_ok=True)  # a stopped run may have linked it
        link_or_copy(file, _bag_file(context.folder, case))
    if encoder:
        save_state(encoder.state_dict(), context.folder / ENCODER)
    return result


def _extraction_cost(task: Task, job: FeatureJob, costs: CostModel) -> Cost:
    """Return the cost of encoding the patches that the store's cache lacks."""
    store = task.inputs["store"]
    assert isinstance(store, Artifact)
    if not job.backbone:
        return Cost()
    patches = feature_cache(Store.from_artifact(store).view(), job, task.seed).count_missing_patches()
    seconds = patches * costs.encoding_seconds(job.backbone.encoder) if patches else 0
    return Cost(seconds, task.weights_bytes)


def feature_cache(view: View, job: FeatureJob, seed: int) -> FeatureCache:
    """Return the store's cache of this job's features.

    Its key omits the name of a pretrained backbone, which may be a file's. The seed matters only to random weights.
    """
    key_fields = job.key_fields()
    if job.backbone and job.backbone.weights:
        return FeatureCache(view, digest(FEATURES.version, key_fields["backbone"] | {"name": ""}))
    return FeatureCache(view, digest(FEATURES.version, key_fields, seed))


def read_bags(features: Artifact, view: View) -> dict[str, Tensor]:
    """Return the bag of each of a view's cases, patches x width. No other case's is read.

    Args:
        features: The artifact of a feature task, or of one that counts findings.
        view: Whole cases of the store that the task read.
    """
    cases = view.by_case()
    if (features.path / BAGS).exists():
        with safe_open(features.path / BAGS, "pt") as file:
            return {case: file.get_tensor(case_digest(case)) for case in cases}
    if view.feature_space:
        return {case: torch.from_numpy(case_view.features()) for case, case_view in cases.items()}
    return {case: load_file(_bag_file(features.path, case))[BAG_KEY] for case in cases}


def _bag_file(folder: Path, case: str) -> Path:
    return folder / f"{case_digest(case)}.safetensors"


FEATURES = Step("features", _extract_features, version=1, cost=_extraction_cost)
