"""Encoding patches, and keeping each case's bag of features for every fold to use."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save as save_arrays
from safetensors.torch import save
from torch import Tensor

from classify.backbones import Encoder
from classify.transforms import colour_moments
from wsi_ipf.core.digests import case_digest, digest, pixel_digest
from wsi_ipf.core.files import atomic_write
from wsi_ipf.core.progress import ProgressCallback
from wsi_ipf.experiment.backbones import Backbone
from wsi_ipf.pathology.classifiers.model import COLOUR_WIDTH, FeatureJob
from wsi_ipf.pathology.store import Store, View
from wsi_ipf.pathology.store.index import FEATURE_CACHE_FOLDER
from wsi_ipf.pathology.store.loader import inference_batch_size, iter_batches, iter_tiled_batches
from wsi_ipf.workflow.artifacts import Artifact
from wsi_ipf.workflow.devices import ComputeConfig
from wsi_ipf.workflow.lineage import Lineage
from wsi_ipf.workflow.tasks import Step, Task, TaskContext, TaskResult
from wsi_ipf.workflow.training import save_state

BAGS, ENCODER = "bags.safetensors", "encoder.safetensors"
BATCHES_PER_FETCH = 16

BatchFunction = Callable[[Tensor], Tensor]  # a row for each image of a batch, on its device

Bag = NDArray[np.float32]  # patches x width


def encode(encoder: Encoder | None, side: int, view: View, compute: ComputeConfig, update: ProgressCallback) -> Tensor:
    """Each patch's features. Without an encoder, they are those of its feature file, or else its colour."""
    if not encoder and view.feature_space:
        return torch.from_numpy(view.features())
    measure = feature_function(encoder, compute) if encoder else colour_moments
    tiles = encoder.tiles if encoder else 1
    batches = iter_tiled_batches(view, side, tiles, compute)
    return map_batches(measure, batches, lambda done: update(done, len(view)))


def encode_with_colour(
    encoder: Encoder | None, side: int, view: View, compute: ComputeConfig, update: ProgressCallback
) -> tuple[Tensor, Tensor]:
    """Each patch's features and its colour. Without an encoder, what `encode` gives serves as both."""
    if not encoder:
        colours = encode(None, side, view, compute, update)
        return colours, colours
    if encoder.tiles > 1:  # colour is measured on the stored patches, whatever the encoder sees
        return encode(encoder, side, view, compute, update), encode(None, side, view, compute, lambda done, total: None)
    features = feature_function(encoder, compute)
    both = map_batches(
        lambda images: torch.cat([features(images), colour_moments(images)], 1),
        iter_batches(view, side, compute),
        lambda done: update(done, len(view)),
    )
    return both[:, :-COLOUR_WIDTH], both[:, -COLOUR_WIDTH:]


def feature_function(encoder: Encoder, compute: ComputeConfig) -> BatchFunction:
    network = compute.to_device(encoder).eval()

    def features(images: Tensor) -> Tensor:
        count, full = len(images), inference_batch_size(images.shape[-1], compute)
        if images.is_cuda and count < full:  # cuDNN takes seconds to choose kernels for each new shape
            images = images[torch.arange(full, device=images.device) % count]
        with torch.autocast(compute.device.type, compute.autocast, enabled=compute.autocast is not None):
            return network(images.contiguous(memory_format=torch.channels_last))[:count].contiguous()

    return features


@torch.no_grad()
def map_batches(measure: BatchFunction, batches: Iterable[Tensor], report: Callable[[int], None]) -> Tensor:
    """The rows of all batches, on the host. Fetching rows waits for the device, so that is seldom done."""
    fetched: list[Tensor] = []
    waiting: list[Tensor] = []
    done = 0
    for images in batches:
        waiting.append(measure(images))
        if len(waiting) == BATCHES_PER_FETCH:
            fetched.append(torch.cat(waiting).cpu())
            waiting.clear()
        report(done := done + len(images))
    return torch.cat([*fetched, *(rows.cpu() for rows in waiting)])


def split_by_case(view: View, rows: Tensor) -> dict[str, Tensor]:
    cases = np.array(view.per_patch(lambda entry: entry.case))
    return {case: rows[torch.from_numpy(cases == case)] for case in view.by_case()}


def feature_task(name: str, store: Artifact, backbone: Backbone | None) -> Task:
    backbone = backbone and backbone.for_patches_of(Store.from_artifact(store).view().patch_um)
    job = FeatureJob(backbone=backbone.settings if backbone else None)
    return Task(name, FEATURES, job, {"store": store}, 0, backbone.files if backbone else {})


class FeatureCache:
    """Of a view's cases, by one encoder. `signature` is a digest of all else that shapes them."""

    def __init__(self, view: View, signature: str) -> None:
        self._view = view
        self._files = {
            case: view.path / FEATURE_CACHE_FOLDER / f"{digest(signature, part.patches_digest)}.safetensors"
            for case, part in view.by_case().items()
        }

    @property
    def patches_left(self) -> int:
        lacking = {case for case, file in self._files.items() if not file.exists()}
        return len(self._view.where(lambda entry: entry.case in lacking))

    def read(self) -> dict[str, Bag]:
        """Those that are there, and whole."""
        return {case: bag for case, file in self._files.items() if (bag := _whole_bag(file)) is not None}

    def keep(self, case: str, bag: Bag) -> None:
        with atomic_write(self._files[case]) as temporary:
            temporary.write_bytes(save_arrays({"features": bag}, {"digest": _digest(bag)}))


def feature_cache(view: View, job: FeatureJob, seed: int) -> FeatureCache:
    """A backbone's name, which may be that of a file, shapes nothing. The seed shapes only random weights."""
    shaping = job.key_fields()
    if job.backbone and job.backbone.weights:
        return FeatureCache(view, digest(FEATURES.version, shaping["backbone"] | {"name": ""}))
    return FeatureCache(view, digest(FEATURES.version, shaping, seed))


def _extract(context: TaskContext, job: FeatureJob) -> TaskResult:
    view = Store.from_artifact(context.inputs["store"]).view()
    torch.manual_seed(context.seed)
    encoder = Encoder(job.backbone.encoder, context.files.get("weights")) if job.backbone else None
    kept = feature_cache(view, job, context.seed)
    known = {case: part.features() for case, part in view.by_case().items()} if view.feature_space else kept.read()
    bags = {case: torch.from_numpy(bag) for case, bag in known.items()}
    if rest := view.where(lambda entry: entry.case not in bags):
        features = encode(encoder, job.side, rest, ComputeConfig.for_device(context.device, job.side), context.update)
        for case, bag in split_by_case(rest, features).items():
            kept.keep(case, bag.numpy())
            bags[case] = bag
    (context.folder / BAGS).write_bytes(save({case_digest(case): bag for case, bag in bags.items()}))
    if encoder:
        save_state(encoder.state_dict(), context.folder / ENCODER)
    return TaskResult(Lineage(), {"patches": len(view)})


def read_bags(features: Artifact, cases: Iterable[str]) -> Mapping[str, Tensor]:
    """Only these cases' bags are read."""
    with safe_open(features.path / BAGS, "pt") as file:
        return {case: file.get_tensor(case_digest(case)) for case in cases}


FEATURES = Step("features", _extract, version=1)


def _whole_bag(path: Path) -> Bag | None:
    with suppress(OSError, SafetensorError), safe_open(path, "np") as file:
        bag = file.get_tensor("features")
        if file.metadata() == {"digest": _digest(bag)}:
            return bag
    return None


def _digest(bag: Bag) -> str:
    return pixel_digest(bag.view(np.uint8))
