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
from wsi_ipf.pathology.classifiers.bags import CaseBags, iter_case_groups
from wsi_ipf.pathology.classifiers.model import COLOUR_WIDTH, ENCODER, FeatureJob
from wsi_ipf.pathology.classifiers.tokens import (
    TOKEN_FEATURES_FOLDER,
    TokenWriter,
    count_token_bytes,
    has_slides,
    token_features_file,
    with_border_patches,
)
from wsi_ipf.pathology.cost import CostModel
from wsi_ipf.pathology.store import Store, View
from wsi_ipf.pathology.store.feature_cache import BAG_KEY, FeatureCache, is_intact
from wsi_ipf.pathology.store.loader import inference_batch_size, iter_batches, iter_tiled_batches
from wsi_ipf.pathology.store.section import section_coverage
from wsi_ipf.workflow.artifacts import Artifact
from wsi_ipf.workflow.devices import ComputeConfig
from wsi_ipf.workflow.lineage import Lineage
from wsi_ipf.workflow.tasks import Cost, Step, Task, TaskContext, TaskResult
from wsi_ipf.workflow.training import save_state

BAGS = "bags.safetensors"  # every case's bag in one file: counts of findings, and features up to version 0.2
BATCHES_PER_FETCH = 16
COVERAGE_POWER = 8  # a token's weight falls steeply with its glass, as one on the section's edge shows the outline

BatchFunction = Callable[[Tensor], Tensor]  # a row for each image of a batch, on its device
MapsCallback = Callable[[Tensor, Tensor], None]  # takes a batch's features and feature maps, on its device


def encode(
    encoder: Encoder | None,
    side: int,
    view: View,
    compute: ComputeConfig,
    progress: ProgressCallback = ignore_progress,
    on_maps: MapsCallback | None = None,
) -> Tensor:
    """Return the features of a view's patches, N x width, on the host.

    Args:
        encoder: The network. With None, the features are those of the view's feature files, or else its colour.
        side: The width in pixels to which each patch, or each of its tiles, is resized.
        view: The patches.
        compute: The device and precision.
        progress: Called with the patches done and their total.
        on_maps: Called with each batch's features and the encoder's feature maps of it.
    """
    if not encoder and view.feature_space:
        return torch.from_numpy(view.features())
    function = feature_function(encoder, view, compute, on_maps) if encoder else colour_moments
    tiles = encoder.tiles if encoder else 1
    batches = iter_tiled_batches(view, side, tiles, compute)
    return map_batches(function, batches, lambda done: progress(done, len(view)))


def encode_with_colour(
    encoder: Encoder | None,
    side: int,
    view: View,
    compute: ComputeConfig,
    progress: ProgressCallback = ignore_progress,
    on_maps: MapsCallback | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the features and the colour moments of a view's patches, reading each patch once where possible.

    The arguments are those of `encode`. Without an encoder, what `encode` gives serves as both.
    """
    if not encoder:
        encoded = encode(None, side, view, compute, progress)
        return encoded, encoded
    if encoder.tiles > 1:  # colour is measured on the stored patches, whatever the encoder sees
        return encode(encoder, side, view, compute, progress, on_maps), encode(None, side, view, compute)
    extract_features = feature_function(encoder, view, compute, on_maps)
    rows = map_batches(
        lambda images: torch.cat([extract_features(images), colour_moments(images)], 1),
        iter_batches(view, side, compute),
        lambda done: progress(done, len(view)),
    )
    return rows[:, :-COLOUR_WIDTH], rows[:, -COLOUR_WIDTH:]


def feature_function(
    encoder: Encoder, view: View, compute: ComputeConfig, on_maps: MapsCallback | None = None
) -> BatchFunction:
    """Move the encoder to the device, and return a function from each batch of the view, in turn, to its features."""
    network = compute.to_device(encoder).eval()
    coverage = None
    if network.ignore_glass and has_slides(view):
        coverage = torch.from_numpy(section_coverage(view, network.map_side)).to(compute.device)
    done = 0

    def extract_features(images: Tensor) -> Tensor:
        nonlocal done
        count = len(images)
        batch_size = inference_batch_size(images.shape[-1], compute)
        if images.is_cuda and count < batch_size:  # cuDNN takes seconds to choose kernels for each new shape
            images = images[torch.arange(batch_size, device=images.device) % count]
        images = images.contiguous(memory_format=torch.channels_last)
        with autocast_context(compute.device, compute.autocast):
            if coverage is None and not on_maps:
                return network(images)[:count].contiguous()
            features, maps = (output[:count] for output in network.features_and_maps(images))
        if coverage is not None:
            features = mean_over_section(maps, coverage[done : done + count])
        done += count
        if on_maps:
            on_maps(features, maps)
        return features.contiguous()

    return extract_features


def token_weights(coverage: Tensor) -> Tensor:
    """Return each token's weight in its patch's features, given the section's share in it."""
    return coverage**COVERAGE_POWER


def mean_over_section(maps: Tensor, coverage: Tensor) -> Tensor:
    """Return the features of maps, N x width x side x side, given the section's share in each cell, N x side x side."""
    weights = token_weights(coverage)[:, None]
    return (maps * weights).sum((2, 3)) / weights.sum((2, 3))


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
    token_cache = feature_cache(view, job, context.seed, TOKEN_FEATURES_FOLDER)
    cached_cases = cache.intact_cases()
    cached_cases -= {case for case, file in token_cache.files.items() if file.exists() and not is_intact(file)}
    if missing := view.where(lambda entry: entry.case not in cached_cases):
        compute = ComputeConfig.for_device(context.device, job.side)
        for group, progress in iter_case_groups(missing, context.progress):
            cases = group.by_case()
            mapped = group
            on_maps = None
            if encoder and has_slides(group):
                mapped_cases = {case: with_border_patches(patches) for case, patches in cases.items()}
                on_maps = TokenWriter(token_cache, mapped_cases)
                mapped = View.concat(list(mapped_cases.values()))
            features = encode(encoder, job.side, mapped, compute, progress, on_maps)
            for case, bag in split_by_case(mapped, features).items():
                cache.write(case, bag[: len(cases[case])].numpy())
    for case, file in cache.files.items():
        _link_anew(file, _bag_file(context.folder, case))
        if token_cache.files[case].exists():
            _link_anew(token_cache.files[case], token_features_file(context.folder, case))
    if encoder:
        save_state(encoder.state_dict(), context.folder / ENCODER)
    return result


def _link_anew(source: Path, target: Path) -> None:
    target.parent.mkdir(exist_ok=True)
    target.unlink(missing_ok=True)  # a stopped run may have linked it
    link_or_copy(source, target)


def _extraction_cost(task: Task, job: FeatureJob, costs: CostModel) -> Cost:
    """Return the cost of encoding the patches that the store's cache lacks."""
    store = task.inputs["store"]
    assert isinstance(store, Artifact)
    if not job.backbone:
        return Cost()
    view = Store.from_artifact(store).view()
    patches = feature_cache(view, job, task.seed).count_missing_patches()
    if not patches:
        return Cost(disk_bytes=task.weights_bytes)
    token_bytes = count_token_bytes(job.backbone.encoder, view.patch_um) if has_slides(view) else 0
    return Cost(patches * costs.encoding_seconds(job.backbone.encoder), task.weights_bytes + patches * token_bytes)


def feature_cache(view: View, job: FeatureJob, seed: int, *variant: str) -> FeatureCache:
    """Return the store's cache of this job's features, or of a `variant` of them, such as their tokens.

    Its key omits the name of a pretrained backbone, which may be a file's. The seed matters only to random weights.
    """
    key_fields = job.key_fields()
    if job.backbone and job.backbone.weights:
        return FeatureCache(view, digest(FEATURES.version, key_fields["backbone"] | {"name": ""}, *variant))
    return FeatureCache(view, digest(FEATURES.version, key_fields, seed, *variant))


def read_bags(features: Artifact, view: View) -> CaseBags:
    """Return the bag of each of a view's cases, patches x width. Each is read when it is needed, and no other case's.

    Args:
        features: The artifact of a feature task, or of one that counts findings.
        view: Whole cases of the store that the task read.
    """
    cases = view.by_case()

    def read(case: str) -> Tensor:
        if (features.path / BAGS).exists():
            with safe_open(features.path / BAGS, "pt") as file:
                return file.get_tensor(case_digest(case))
        if cases[case].feature_space:
            return torch.from_numpy(cases[case].features())
        return load_file(_bag_file(features.path, case))[BAG_KEY]

    return CaseBags(cases, read)


def _bag_file(folder: Path, case: str) -> Path:
    return folder / f"{case_digest(case)}.safetensors"


FEATURES = Step("features", _extract_features, version=1, cost=_extraction_cost)
