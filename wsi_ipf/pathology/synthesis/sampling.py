"""Sampling generators: into a synthetic store, or into tensors for the user's own code."""

import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import psutil
import torch
from torch import Tensor

from gan import sampling
from gan.projected.generator import ProjectedGenerator
from wsi_ipf.core.arrays import Pixels
from wsi_ipf.core.digests import digest
from wsi_ipf.core.errors import InputError
from wsi_ipf.core.names import canonical_name, fold_case
from wsi_ipf.core.progress import SILENT, Reporter
from wsi_ipf.core.settings import Settings
from wsi_ipf.pathology.cohort.inputs import InputPaths, as_paths
from wsi_ipf.pathology.store import Entry, Store
from wsi_ipf.pathology.store.index import PARTS_FOLDER, lineage_name
from wsi_ipf.pathology.store.parts import write_part_metadata, write_pixel_batches
from wsi_ipf.pathology.store.sidecar import synthetic_entry_name
from wsi_ipf.pathology.synthesis.record import GeneratorClass, GeneratorJob, TrainedGenerator
from wsi_ipf.pathology.synthesis.verdicts import link_to_generators
from wsi_ipf.workflow.artifacts import Artifact
from wsi_ipf.workflow.devices import ComputeConfig, default_device
from wsi_ipf.workflow.folders import build_folder
from wsi_ipf.workflow.runner import run_single_task
from wsi_ipf.workflow.tasks import Cost, Step, Task, TaskContext, TaskResult, task_seed

if TYPE_CHECKING:  # it loads timm
    from wsi_ipf.pathology.cost import CostModel

MAX_SAMPLES, MAX_SIZE = 1_000_000, 4096
TASK_NAME = "synthetic"


class SampleJob(Settings):
    per_class: int
    size: int | None = None  # if the images are larger than the training patches


def sample_task(
    name: str, generators: Sequence[Task | Artifact], per_class: int, seed: int, size: int | None = None
) -> Task:
    """Return the task that draws a synthetic store from these generators."""
    inputs = {str(number): generator for number, generator in enumerate(generators)}
    return Task(name, SAMPLE_STEP, SampleJob(per_class=per_class, size=size), inputs, seed)


def _draw(
    generator: TrainedGenerator, learned: GeneratorClass, count: int, seed: int, size: int | None, device: str
) -> Iterator[Tensor]:
    """Yield uint8 batches of one class, N x H x W x 3."""
    network, number = generator.load_network(learned, device)
    seed = _class_seed(seed, learned)
    autocast = _autocast(generator, device)
    if not size:
        return sampling.sample_images(network, count, seed, label=number, autocast=autocast)
    assert isinstance(network, ProjectedGenerator)
    return sampling.sample_large_images(network, count, seed, number, size, autocast)


def _class_seed(seed: int, learned: GeneratorClass) -> int:
    return int(digest(seed, learned.label)[:12], 16)


def _autocast(generator: TrainedGenerator, device: str) -> torch.dtype | None:
    """Return the precision to sample in. CPUs keep to float32, so that all of them draw the same patches."""
    return None if device == "cpu" else ComputeConfig.for_device(device).autocast_for(generator.job.family.float16)


def _sample(context: TaskContext, job: SampleJob) -> TaskResult:
    generators = [TrainedGenerator.of(artifact) for artifact in context.inputs.values()]
    sources = [(generator, learned) for generator in generators for learned in generator.classes]
    resolution = generators[0].settings.resolution
    size = job.size or resolution
    entries: list[Entry] = []
    inherited = {}

    def batches(generator: TrainedGenerator, learned: GeneratorClass) -> Iterator[Pixels]:
        done = len(entries) * job.per_class
        for batch in _draw(generator, learned, job.per_class, context.seed, job.size, context.device):
            yield batch.numpy()
            done += len(batch)
            context.update(done, len(sources) * job.per_class)

    for generator, learned in sources:
        artifact, label = generator.artifact, learned.label
        part = digest(artifact.key, label, context.seed, job.per_class, *([job.size] if job.size else []))
        if not (context.folder / PARTS_FOLDER / part).exists():
            _require_disk((len(sources) - len(entries)) * job.per_class, size, context.folder)
            with build_folder(context.folder / PARTS_FOLDER / part, part) as folder:
                written = write_pixel_batches(folder, batches(generator, learned), job.per_class, size)
                settings = generator.job.model_dump(mode="json")["gan"]  # for the datasheet of an export
                write_part_metadata(folder, written, model=generator.settings.model, generator=settings)
        lineage = lineage_name(artifact.lineage)
        inherited[lineage] = artifact.lineage
        name = synthetic_entry_name(len(entries) + 1, label)
        entries.append(
            Entry(
                name,
                name,
                label,
                "generated",
                part,
                0,
                job.per_class,
                inherited=lineage,
                synthetic=True,
                patch_um=learned.patch_um and learned.patch_um * size / resolution,
            )
        )
    return Store(context.folder, size, entries, inherited).write_patch_table()


def _sampling_cost(task: Task, job: SampleJob, costs: "CostModel") -> Cost:
    generator = next(iter(task.inputs.values())).settings
    assert isinstance(generator, GeneratorJob)
    seconds_per_patch = costs.generator_image_seconds(generator.gan) * generator.family.sampling_cost
    return Cost(costs.synthetic_patches * seconds_per_patch, costs.synthetic_patches * costs.synthetic_px**2 * 3)


SAMPLE_STEP = Step("store", _sample, version=1, cost=_sampling_cost)


def sample(
    generators: InputPaths,
    output: Path | str,
    count: int,
    *,
    seed: int = 0,
    size: int | None = None,
    reporter: Reporter = SILENT,
) -> Store:
    """Write a store of synthetic patches.

    Args:
        generators: One generator's folder or several, with no label in common.
        output: The new store's folder.
        count: The number of patches of each label.
        seed: Another seed gives other patches.
        size: The width in pixels of seamless images that are larger than the training patches, at their scale.
        reporter: Where progress is shown.

    Returns:
        The store.
    """
    _require_count("-n", count)
    opened = [TrainedGenerator.open(path) for path in as_paths(generators)]
    labels = [learned.label for generator in opened for learned in generator.classes]
    if len(set(map(fold_case, labels))) < len(labels):
        raise InputError(f"Two generators share a label (they have {', '.join(labels)}). Give one for each label.")
    if len({generator.settings.resolution for generator in opened}) != 1:
        raise InputError("The generators differ in resolution, which would give the label away. Train them alike.")
    for generator in opened:
        size = _larger_size(generator, size)
    artifacts = [generator.artifact for generator in opened]
    task = sample_task(TASK_NAME, artifacts, count, seed, size)
    store = Store.from_artifact(run_single_task(task, Path(output), default_device(), reporter))
    link_to_generators(store, artifacts)
    return store


def load_generator(path: Path | str) -> "LoadedGenerator":
    """Open a generator that `gan train`, `export` or a study wrote. It draws on the first GPU, if there is one.

    Example:
        >>> generator = load_generator("generator")
        >>> generator.sample("IPF", 8).shape
        torch.Size([8, 3, 256, 256])
    """
    return LoadedGenerator(TrainedGenerator.open(path), default_device())


class LoadedGenerator:
    """A generator that draws uint8 tensors on the CPU, N x 3 x H x W.

    Attributes:
        labels: The labels that it can draw.
        resolution: The width of its training patches in pixels.
    """

    def __init__(self, trained: TrainedGenerator, device: str) -> None:
        self._trained = trained
        self._device = device
        self.labels = [learned.label for learned in trained.classes]
        self.resolution = trained.settings.resolution

    def __repr__(self) -> str:
        return f"<{self._trained.settings.model} generator of {', '.join(self.labels)} at {self.resolution} px>"

    def sample(self, label: str, count: int, seed: int = 0, size: int | None = None) -> Tensor:
        """Return the `count` patches of a label that `gan sample` would write with this `seed` and `size`."""
        _require_count("count", count)
        learned = self._class_named(label)
        size = _larger_size(self._trained, size)
        batches = _draw(self._trained, learned, count, task_seed(seed, TASK_NAME), size, self._device)
        return _collected(batches, count, size or self.resolution)

    def morph(self, first: str, second: str, steps: int, seed: int = 0) -> Tensor:
        """Return `steps` images of one patch that passes from the label `first` to the label `second`.

        It starts as `sample(first, 1, seed)`, and keeps its layout and its noise.
        """
        _require_count("steps", steps, least=2)
        start, end = self._class_named(first), self._class_named(second)
        model = self._trained.settings.model
        if not self._trained.job.family.conditional:
            raise InputError(f"A {model} generator has a network for each label, so it cannot morph. Train projected.")
        network, first_number = self._trained.load_network(start, self._device)
        second_number = self._trained.classes.index(end)
        seed = _class_seed(task_seed(seed, TASK_NAME), start)
        autocast = _autocast(self._trained, self._device)
        batches = sampling.morph_images(network, first_number, second_number, steps, seed, autocast)
        return _collected(batches, steps, self.resolution)

    def _class_named(self, label: str) -> GeneratorClass:
        for learned in self._trained.classes:
            if canonical_name(learned.label) == canonical_name(str(label)):
                return learned
        raise InputError(f"The generator has no label {label}. Give one of {', '.join(self.labels)}.")


def _collected(batches: Iterable[Tensor], count: int, size: int) -> Tensor:
    needed, free = 3 * count * size**2, psutil.virtual_memory().available
    if needed > free:
        raise InputError(
            f"{count:,} images of {size} px take {needed / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB of memory is free. "
            "Ask for fewer, or write them to a store with wsi_ipf.sample."
        )
    images = torch.empty(count, 3, size, size, dtype=torch.uint8)
    done = 0
    for batch in batches:
        images[done : done + len(batch)] = batch.permute(0, 3, 1, 2)
        done += len(batch)
    return images


def _require_count(name: str, count: int, least: int = 1) -> None:
    if not least <= count <= MAX_SAMPLES:
        raise InputError(f"{name} is {count}. Give a number of patches from {least} to {MAX_SAMPLES:,}.")


def _require_disk(count: int, size: int, folder: Path) -> None:
    needed, free = 3 * count * size**2, shutil.disk_usage(folder).free
    if needed > free:
        raise InputError(
            f"{count:,} images of {size} px take {needed / 1e9:,.1f} GB, and {folder.parent} has "
            f"{free / 1e9:,.1f} GB free. Ask for fewer, or make room."
        )


def _larger_size(generator: TrainedGenerator, size: int | None) -> int | None:
    """Return the size if the generator can draw it, or None if it is that of the training patches."""
    resolution = generator.settings.resolution
    if size is None or size == resolution:
        return None
    if not resolution < size <= MAX_SIZE:
        raise InputError(f"The size is {size}. Give from {resolution} px, that of the training patches, to {MAX_SIZE}.")
    if not getattr(generator.settings, "periodic", False):
        raise InputError(
            f"{generator.artifact.path}: draws only {resolution} px, as it is not periodic. "
            "Leave the size out, or train a projected generator with periodic = true, as the presets have it."
        )
    return size
