"""Sampling generators: into a synthetic store, or into tensors for the user's own code."""

import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from textwrap import shorten
from typing import TYPE_CHECKING

import psutil
import torch
from torch import Tensor

from gan import sampling
from gan.families import ProjectedSettings
from gan.projected.generator import ProjectedGenerator
from wsi_ipf.core.arrays import Pixels
from wsi_ipf.core.digests import digest
from wsi_ipf.core.errors import InputError
from wsi_ipf.core.names import canonical_name, fold_case, join_names
from wsi_ipf.core.progress import SILENT, ProgressCallback, Reporter
from wsi_ipf.core.settings import Settings
from wsi_ipf.pathology.cohort.inputs import InputPaths, as_paths
from wsi_ipf.pathology.store import Entry, Store
from wsi_ipf.pathology.store.index import PARTS_FOLDER, lineage_name
from wsi_ipf.pathology.store.parts import write_part_metadata, write_pixel_batches
from wsi_ipf.pathology.store.sidecar import synthetic_entry_name
from wsi_ipf.pathology.synthesis.record import GeneratorClass, GeneratorJob, TrainedGenerator, seed_for_labels
from wsi_ipf.pathology.synthesis.verdicts import link_to_generators
from wsi_ipf.workflow.artifacts import Artifact
from wsi_ipf.workflow.devices import ComputeConfig, default_device
from wsi_ipf.workflow.folders import build_folder
from wsi_ipf.workflow.runner import run_single_task
from wsi_ipf.workflow.tasks import Cost, Step, Task, TaskContext, TaskResult, task_seed

if TYPE_CHECKING:  # it loads timm
    from wsi_ipf.pathology.cost import CostModel

MAX_SAMPLES = 1_000_000
MAX_SIZE = 4096
TASK_NAME = "synthetic"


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
        seed: The random seed. Another seed gives other patches.
        size: The width in pixels of seamless images that are larger than the training patches, at their scale.
        reporter: Where progress is shown.

    Returns:
        The store.

    Raises:
        InputError: The generators share a label or differ in resolution, they cannot generate this size, or the disk
            has no room for the patches.
    """
    require_count("-n", count)
    trained = [TrainedGenerator.open(path) for path in as_paths(generators)]
    labels = [generator_class.label for generator in trained for generator_class in generator.classes]
    if len(set(map(fold_case, labels))) < len(labels):
        raise InputError(f"Two generators share a label (they have {', '.join(labels)}). Give one for each label.")
    if len({generator.settings.resolution for generator in trained}) != 1:
        raise InputError("The generators differ in resolution, which would give the label away. Train them alike.")
    for generator in trained:
        size = _check_size(generator, size)
    artifacts = [generator.artifact for generator in trained]
    task = sample_task(TASK_NAME, artifacts, count, seed, size)
    store = Store.from_artifact(run_single_task(task, Path(output), default_device(), reporter))
    link_to_generators(store, artifacts)
    return store


def load_generator(path: Path | str) -> "LoadedGenerator":
    """Open a generator, to sample it in your own code. It runs on the first GPU, if there is one.

    Args:
        path: A generator's folder, as `gan train`, `export` or a study wrote it.

    Returns:
        A generator with the methods `sample` and `morph`.

    Raises:
        InputError: The folder holds no generator.

    Example:
        >>> generator = load_generator("generator")
        >>> generator.sample("IPF", 8).shape
        torch.Size([8, 3, 256, 256])
    """
    return LoadedGenerator(TrainedGenerator.open(path), default_device())


class LoadedGenerator:
    """A trained generator that returns images as uint8 tensors on the CPU. `load_generator` makes one.

    Args:
        trained: The generator's artifact.
        device: The device that runs its networks.

    Attributes:
        labels: The labels that it can generate.
        resolution: The width of its training patches in pixels.
    """

    def __init__(self, trained: TrainedGenerator, device: str) -> None:
        self._trained = trained
        self._device = device
        self.labels = [generator_class.label for generator_class in trained.classes]
        self.resolution = trained.settings.resolution

    def __repr__(self) -> str:
        labels = shorten(join_names(self.labels), 200, placeholder=" ...")
        return f"LoadedGenerator({self._trained.settings.model}, {self.resolution} px, labels {labels})"

    def sample(self, label: str, count: int, seed: int = 0, size: int | None = None) -> Tensor:
        """Generate patches of one label, the same that `gan sample` would write with this seed and size.

        Args:
            label: One of `labels`, in upper or lower case.
            count: The number of patches.
            seed: The random seed. Another seed gives other patches.
            size: The width in pixels of seamless images that are larger than the training patches, at their scale.
                None gives `resolution`.

        Returns:
            A uint8 tensor, `count` x 3 x H x W.

        Raises:
            InputError: The generator lacks the label or cannot generate this size, or the images do not fit in memory.
        """
        require_count("count", count)
        generator_class = self._find_class(label)
        size = _check_size(self._trained, size)
        batches = _generate_batches(
            self._trained, generator_class, count, task_seed(seed, TASK_NAME), size, self._device
        )
        return _concatenate_batches(batches, count, size or self.resolution)

    def morph(self, first: str, second: str, steps: int, seed: int = 0) -> Tensor:
        """Generate one patch as it passes from one label to another, keeping its layout and its noise.

        Args:
            first: The label of the first image, which is `sample(first, 1, seed)`.
            second: The label of the last image.
            steps: The number of images, at least 2.
            seed: The random seed. Another seed gives another patch.

        Returns:
            A uint8 tensor, `steps` x 3 x H x W.

        Raises:
            InputError: The generator lacks a label or is not conditional, or the images do not fit in memory.
        """
        require_count("steps", steps, minimum=2)
        first_class = self._find_class(first)
        second_class = self._find_class(second)
        model = self._trained.settings.model
        if not self._trained.job.family.conditional:
            raise InputError(f"A {model} generator has a network for each label, so it cannot morph. Train projected.")
        network, first_index = self._trained.load_network(first_class, self._device)
        second_index = self._trained.classes.index(second_class)
        class_seed = seed_for_labels(task_seed(seed, TASK_NAME), first_class.label)
        autocast = _autocast_dtype(self._trained, self._device)
        batches = sampling.morph_images(network, first_index, second_index, steps, class_seed, autocast)
        return _concatenate_batches(batches, steps, self.resolution)

    def _find_class(self, label: str) -> GeneratorClass:
        for generator_class in self._trained.classes:
            if canonical_name(generator_class.label) == canonical_name(str(label)):
                return generator_class
        raise InputError(f"The generator has no label {label}. Give one of {', '.join(self.labels)}.")


class SampleJob(Settings):
    """The settings of a task that samples generators."""

    per_class: int
    size: int | None = None  # None unless the images are larger than the training patches


def sample_task(
    name: str, generators: Sequence[Task | Artifact], per_class: int, seed: int, size: int | None = None
) -> Task:
    """Return the task that writes a synthetic store.

    Args:
        name: The task's name.
        generators: The generators, or the tasks that train them.
        per_class: The number of patches of each class.
        seed: The seed of the run.
        size: The images' width in pixels, if they are larger than the training patches.
    """
    inputs = {str(index): generator for index, generator in enumerate(generators)}
    return Task(name, SAMPLE_STEP, SampleJob(per_class=per_class, size=size), inputs, seed)


def _write_synthetic_store(context: TaskContext, job: SampleJob) -> TaskResult:
    """Write a part for each class of each generator. A resumed task keeps the parts that are finished."""
    generators = [TrainedGenerator.from_artifact(artifact) for artifact in context.inputs.values()]
    sources = [(generator, generator_class) for generator in generators for generator_class in generator.classes]
    resolution = generators[0].settings.resolution
    size = job.size or resolution
    size_if_larger = [job.size] if job.size else []
    total = len(sources) * job.per_class
    entries = []
    lineages = {}
    for index, (generator, generator_class) in enumerate(sources):
        artifact = generator.artifact
        part = digest(artifact.key, generator_class.label, context.seed, job.per_class, *size_if_larger)
        part_path = context.folder / PARTS_FOLDER / part
        if not part_path.exists():
            done = index * job.per_class
            _require_disk_space(total - done, size, context.folder)
            batches = _generate_batches(
                generator, generator_class, job.per_class, context.seed, job.size, context.device
            )
            _write_part(
                part_path, generator, _with_progress(batches, done, total, context.progress), job.per_class, size
            )
        inherited = lineage_name(artifact.lineage)
        lineages[inherited] = artifact.lineage
        name = synthetic_entry_name(index + 1, generator_class.label)
        patch_um = generator_class.patch_um
        entry = Entry(
            name=name,
            case=name,
            label=generator_class.label,
            kind="generated",
            part=part,
            start=0,
            count=job.per_class,
            inherited=inherited,
            synthetic=True,
            patch_um=patch_um * size / resolution if patch_um else patch_um,
            patients=generator_class.patients,
        )
        entries.append(entry)
    return Store(context.folder, size, entries, lineages).finish_as_task_result()


def _write_part(path: Path, generator: TrainedGenerator, batches: Iterator[Pixels], count: int, size: int) -> None:
    """Write a store's part, with the generator's settings for the datasheet of an export."""
    with build_folder(path, path.name) as folder:
        columns = write_pixel_batches(folder, batches, count, size)
        settings = generator.job.model_dump(mode="json")["gan"]
        write_part_metadata(folder, columns, model=generator.settings.model, generator=settings)


def _with_progress(batches: Iterable[Tensor], done: int, total: int, progress: ProgressCallback) -> Iterator[Pixels]:
    """Yield each batch as an array, and report the images so far, counting on from `done`."""
    for batch in batches:
        yield batch.numpy()
        done += len(batch)
        progress(done, total)


def _sampling_cost(task: Task, job: SampleJob, costs: "CostModel") -> Cost:
    generator_job = next(iter(task.inputs.values())).settings
    assert isinstance(generator_job, GeneratorJob)
    seconds_per_patch = costs.generator_image_seconds(generator_job.gan) * generator_job.family.sampling_cost
    return Cost(costs.synthetic_patches * seconds_per_patch, costs.synthetic_patches * costs.synthetic_px**2 * 3)


SAMPLE_STEP = Step("store", _write_synthetic_store, version=1, cost=_sampling_cost)


def _generate_batches(
    generator: TrainedGenerator, generator_class: GeneratorClass, count: int, seed: int, size: int | None, device: str
) -> Iterator[Tensor]:
    """Return an iterator over uint8 batches of one class, N x H x W x 3."""
    network, class_index = generator.load_network(generator_class, device)
    class_seed = seed_for_labels(seed, generator_class.label)
    autocast = _autocast_dtype(generator, device)
    if not size:
        return sampling.sample_images(network, count, class_seed, label=class_index, autocast=autocast)
    assert isinstance(network, ProjectedGenerator)
    return sampling.sample_large_images(network, count, class_seed, class_index, size, autocast)


def _autocast_dtype(generator: TrainedGenerator, device: str) -> torch.dtype | None:
    """Return the precision to sample in. CPUs keep to float32, so that all of them generate the same patches."""
    if device == "cpu":
        return None
    return ComputeConfig.for_device(device).autocast_for(generator.job.family.float16)


def _concatenate_batches(batches: Iterable[Tensor], count: int, size: int) -> Tensor:
    """Copy batches of N x H x W x 3 into one tensor of `count` x 3 x H x W, if the memory can hold it."""
    needed = 3 * count * size**2
    free = psutil.virtual_memory().available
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


def require_count(name: str, count: int, minimum: int = 1) -> None:
    """Raise `InputError` unless the option of this name asks for a number of patches that can be drawn."""
    if not minimum <= count <= MAX_SAMPLES:
        raise InputError(f"{name} is {count}. Give a number of patches from {minimum} to {MAX_SAMPLES:,}.")


def _require_disk_space(count: int, size: int, folder: Path) -> None:
    needed = 3 * count * size**2
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise InputError(
            f"{count:,} images of {size} px take {needed / 1e9:,.1f} GB, and {folder.parent} has "
            f"{free / 1e9:,.1f} GB free. Ask for fewer, or make room."
        )


def _check_size(generator: TrainedGenerator, size: int | None) -> int | None:
    """Return the size if the generator can generate it, or None if it is that of the training patches."""
    settings = generator.settings
    resolution = settings.resolution
    if size is None or size == resolution:
        return None
    if not resolution < size <= MAX_SIZE:
        raise InputError(f"The size is {size}. Give from {resolution} px, that of the training patches, to {MAX_SIZE}.")
    if not (isinstance(settings, ProjectedSettings) and settings.periodic):
        raise InputError(
            f"{generator.artifact.path}: draws only {resolution} px, as it is not periodic. "
            "Leave the size out, or train a projected generator with periodic = true, as the presets have it."
        )
    return size
