"""Training generators, with a network for each class or one conditional network for all, and monitoring them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from classify.transforms import random_flip_rotate
from gan.families import FAMILIES
from gan.sampling import sample_images
from gan.settings import RESOLUTIONS
from gan.training import GanTrainer, RealBatch, TrainerSetup, TrainingSchedule, TrainingStage
from wsi_ipf.core.arrays import Pixels
from wsi_ipf.core.digests import case_digest
from wsi_ipf.core.errors import InputError, Problem, TileOption, raise_if_problems
from wsi_ipf.core.files import atomic_write
from wsi_ipf.core.names import canonical_name
from wsi_ipf.core.progress import SILENT, ProgressCallback, Reporter
from wsi_ipf.core.threads import ThreadPool
from wsi_ipf.experiment.backbones import Backbone, find_backbone
from wsi_ipf.pathology.cost import CostModel
from wsi_ipf.pathology.recipe.settings import Recipe, generator_notices
from wsi_ipf.pathology.store import Store, View
from wsi_ipf.pathology.store.cases import count_real_patients, hash_case_ids, open_view
from wsi_ipf.pathology.store.loader import BalancedPatchLoader
from wsi_ipf.pathology.store.uniformity import training_problems
from wsi_ipf.pathology.synthesis.curves import CurveWriter
from wsi_ipf.pathology.synthesis.record import (
    GENERATOR_KIND,
    GeneratorClass,
    GeneratorDetails,
    GeneratorJob,
    TrainedGenerator,
    network_file,
    seed_for_labels,
)
from wsi_ipf.workflow.artifacts import Artifact, artifact_kind
from wsi_ipf.workflow.devices import ComputeConfig, default_device
from wsi_ipf.workflow.lineage import Lineage
from wsi_ipf.workflow.runner import run_single_task
from wsi_ipf.workflow.tasks import CHECKPOINT, Cost, Step, Task, TaskContext, TaskResult
from wsi_ipf.workflow.training import run_training, save_state

UNLABELLED = "unlabelled"

# How many times in a run the monitor writes each.
SAMPLE_GRIDS = 10
CURVE_POINTS = 200


def train_generator(
    store: Path | str,
    output: Path | str,
    *,
    model: str | None = None,
    label: str | None = None,
    preset: str | None = None,
    config: Path | str | None = None,
    reporter: Reporter = SILENT,
    **settings: Any,
) -> Artifact:
    """Train a generator of each label in a store, or of one label. A run that was stopped resumes.

    Args:
        store: The folder of a store of real patches.
        output: The generator's folder.
        model: The generator's family, such as `projected` or `pggan`. None gives the preset's.
        label: The one label to learn. None learns all of them.
        preset: `quick`, `standard` or `paper`.
        config: A settings file, which overrides the preset.
        reporter: Where progress is shown.
        **settings: Keys of the settings file, which override it.

    Returns:
        The generator's artifact.

    Raises:
        InputError: A setting is invalid, the store has no suitable patches, or training diverges.

    Example:
        >>> train_generator("store", "generator", preset="quick", generator={"batch": 16})
    """
    settings["generator"] = {**settings.get("generator", {})}
    if model:
        settings["generator"]["model"] = model
    recorded = TrainedGenerator.open(output).settings if artifact_kind(Path(output)) == GENERATOR_KIND else None
    recipe = Recipe.load(preset, config, recorded, **settings)
    artifact = Artifact.open(store, "store")
    cases = _select_training_cases(Store.from_artifact(artifact), label, store)
    task = generator_task("generator", artifact, cases, recipe, find_critic_networks(recipe))
    reporter.say(f"The model is {recipe.generator.model}.")
    for notice in generator_notices(recipe.generator):
        reporter.say(notice)
    reporter.say(f"Sample grids and loss curves grow in {output}.partial-{task.key[:12]} until it is done.")
    return run_single_task(task, Path(output), default_device(), reporter)


def _select_training_cases(store: Store, label: str | None, path: Path | str) -> dict[str, list[str]]:
    """Return the cases of each label, or of the one label. Errors name the store by `path`, as the user gave it."""
    cases_by_label = defaultdict(list)
    for case, view in store.view().by_case().items():
        cases_by_label[view.entries[0].label or UNLABELLED].append(case)
    if not cases_by_label:
        raise InputError(f"{path}: has no patches. See its quality.html.")
    selected = {
        name: cases
        for name, cases in cases_by_label.items()
        if label is None or canonical_name(name) == canonical_name(label)
    }
    if not selected:
        labels = ", ".join(sorted(cases_by_label))
        raise InputError(f"{path}: has no patches labelled {label}. Give --label one of {labels}.")
    training_view = store.view([case for cases in selected.values() for case in cases])
    raise_if_problems(training_problems(training_view), path)
    return selected


def find_critic_networks(recipe: Recipe) -> dict[str, Backbone]:
    """Return the networks that the generator trains with, by role, after downloading those that are missing."""
    settings = recipe.generator
    names = FAMILIES[settings.model].pretrained_networks(settings) if recipe.pretrained else {}
    return {role: find_backbone(name, settings.critic_px) for role, name in names.items()}


def generator_tasks(
    folder: str,
    store: Artifact,
    cases: Mapping[str, Sequence[str]],
    roles: Mapping[str, str],
    recipe: Recipe,
    pretrained: Mapping[str, Backbone],
) -> list[Task]:
    """Return a training task for each network, so that several devices can share the work.

    Args:
        folder: The start of the tasks' names, such as `fold-1`.
        store: The store of real patches.
        cases: The training cases of each class.
        roles: The name of each class within its task's name.
        recipe: The settings.
        pretrained: The networks that `find_critic_networks` returned.
    """
    if FAMILIES[recipe.generator.model].conditional:
        return [generator_task(f"{folder}/generator", store, cases, recipe, pretrained)]
    return [
        generator_task(f"{folder}/generator-{roles[name]}", store, {name: cases[name]}, recipe, pretrained)
        for name in cases
    ]


def generator_task(
    name: str, store: Artifact, cases: Mapping[str, Sequence[str]], recipe: Recipe, pretrained: Mapping[str, Backbone]
) -> Task:
    """Return the task that trains a generator on each class's cases, at no higher resolution than the store's."""
    max_resolution = min(Store.from_artifact(store).size, recipe.generator.resolution)
    try:
        settings = replace(recipe.generator, resolution=max(side for side in RESOLUTIONS if side <= max_resolution))
    except ValueError as error:
        remedy = ("Cut them with a larger ", TileOption("size"), ", or choose another model.")
        raise InputError(Problem(store.path, f"its patches are too small: {error}.", remedy)) from error
    job = GeneratorJob(
        cases={label: hash_case_ids(class_cases) for label, class_cases in sorted(cases.items())},
        gan=settings,
        **{role: network.settings.weights for role, network in pretrained.items()},
    )
    files = {role: network.files["weights"] for role, network in pretrained.items()}
    return Task(name, GENERATOR_STEP, job, {"store": store}, recipe.seed, files)


def _train(context: TaskContext, job: GeneratorJob) -> TaskResult:
    """Train each of the job's networks that an earlier run has not finished."""
    for index, class_indices in enumerate(job.classes_by_network):

        def progress(steps: float, total_steps: float, networks_done: int = index) -> None:
            context.progress(networks_done + steps / total_steps, len(job.classes_by_network))

        if not network_file(context.folder, class_indices).exists():
            _train_network(context, job, class_indices, progress)
    views = {label: open_view(context.inputs["store"], cases) for label, cases in job.cases.items()}
    classes = [
        GeneratorClass(label=label, patches=len(view), patch_um=view.patch_um, patients=count_real_patients(view))
        for label, view in views.items()
    ]
    lineage = Lineage.union(view.lineage for view in views.values())
    return TaskResult(lineage, GeneratorDetails(classes=classes).model_dump())


def _train_network(
    context: TaskContext, job: GeneratorJob, class_indices: list[int], progress: ProgressCallback
) -> None:
    """Train the network of these classes, from its checkpoint if it has one, and save its weights."""
    labels = [list(job.cases)[index] for index in class_indices]
    class_of_case = {case: index for index, label in enumerate(labels) for case in job.cases[label]}
    compute = ComputeConfig.for_device(context.device, job.gan.critic_px)
    seed = seed_for_labels(context.seed, labels)
    setup = TrainerSetup(seed, compute.device, compute.autocast_for(job.family.float16), **context.files)
    view = open_view(context.inputs["store"], class_of_case)
    patches = StorePatches(view, class_of_case, job.gan.resolution, setup)
    trainer = job.family.trainer(job.gan, patches, setup)
    with closing(TrainingMonitor(trainer, context.folder, class_indices)) as monitor:
        checkpoint = context.folder / f"{class_indices[0]}-{CHECKPOINT}"
        run_training(trainer, checkpoint, progress, monitor.after_step, context.similar_tasks)
    save_state(trainer.sampling_generator().state_dict(), network_file(context.folder, class_indices))


def _training_cost(task: Task, job: GeneratorJob, costs: CostModel) -> Cost:
    patches = sum(costs.count_patches(cases) for cases in job.cases.values())
    schedule = TrainingSchedule.from_settings(job.gan, patches, len(job.cases))
    training_seconds = sum(
        span.steps * costs.generator_step_seconds(job.gan, span.level, span.batch) for span in schedule.spans
    )
    preparation_seconds = patches * costs.generator_image_seconds(job.gan) * job.family.preparation_cost
    return Cost(seconds=training_seconds + preparation_seconds)


GENERATOR_STEP = Step(GENERATOR_KIND, _train, version=1, cost=_training_cost)


class StorePatches:
    """A trainer's source of real patches, balanced by class and case, with random flips and quarter rotations.

    Args:
        view: The training patches.
        class_of_case: The index of each case's class, by the case's digest.
        size: The width in pixels to which patches are resized.
        setup: The trainer's seed, device and precision.
    """

    def __init__(self, view: View, class_of_case: Mapping[str, int], size: int, setup: TrainerSetup) -> None:
        compute = ComputeConfig(setup.device, setup.autocast)
        self.loader = BalancedPatchLoader(
            view, size, lambda entry: class_of_case[case_digest(entry.case)], setup.seed, compute
        )
        self.seed = setup.seed
        self.rng = torch.Generator(setup.device)
        self.classes = self.loader.classes.cpu()
        self.sampling_weights = torch.from_numpy(np.diff(self.loader.sampler.cumulative, prepend=0))

    def draw(self, step: int, count: int) -> RealBatch:
        """Return the augmented batch of a training step."""
        images, classes = self.loader.draw(step, count)
        self.rng.manual_seed(self.seed // 2 + step)
        augmented = random_flip_rotate(images, self.rng)
        indices = self.loader.sampler.draw(step, count)  # those of `images`, as a draw depends only on seed and step
        return RealBatch(augmented, classes, torch.from_numpy(indices))

    def in_order(self) -> Iterator[Tensor]:
        """Yield every patch once, without augmentation, in uint8 batches of N x 3 x H x W."""
        return self.loader.in_order()


class TrainingMonitor:
    """A writer of loss curves and sample grids, for the user to watch while a network trains.

    Args:
        trainer: The network's trainer.
        folder: The generator's folder, which gets `curves/` and `samples/`.
        class_indices: The classes that the network learns. A grid is named by its class's index and by the number of
            real images seen so far.
    """

    def __init__(self, trainer: GanTrainer[Any], folder: Path, class_indices: list[int]) -> None:
        self.trainer = trainer
        self.folder = folder
        self.class_indices = class_indices
        self.writer: CurveWriter | None = None
        self.grid_saver = ThreadPool(1)  # a grid takes as long to compress as several steps do on a GPU
        self.grid_saves: list[Future[None]] = []

    def after_step(self) -> None:
        """Log the losses and save sample grids, if they are due after the step that has just ended."""
        if not self._is_due(CURVE_POINTS):
            return
        trainer = self.trainer
        images_seen = trainer.schedule.images_after(trainer.steps_done)
        stage = trainer.schedule.at(trainer.steps_done - 1)
        if self.writer is None:
            self.writer = CurveWriter(self.folder / "curves" / str(self.class_indices[0]), images_seen)
        losses = {f"loss/{name}": float(loss) for name, loss in trainer.losses.items()}
        self.writer.add(images_seen, losses | {"level": float(stage.level + stage.alpha - 1)})
        if self._is_due(SAMPLE_GRIDS):
            self._save_grids(images_seen, stage)

    def close(self) -> None:
        """Finish the curves and wait for the grids, raising any error from saving one."""
        if self.writer:
            self.writer.close()
        self.grid_saver.shutdown()
        for save in self.grid_saves:
            save.result()

    def _is_due(self, times: int) -> bool:
        """Return whether the last step completed one of `times` equal parts of the run."""
        steps_done = self.trainer.steps_done
        total_steps = self.trainer.total_steps
        return steps_done * times // total_steps > (steps_done - 1) * times // total_steps

    def _save_grids(self, images_seen: int, stage: TrainingStage) -> None:
        """Sample a grid of each class, always from the same seed, and save it in the background."""
        resolution = self.trainer.settings.resolution
        generator = self.trainer.sampling_generator()
        columns = 8 if resolution <= 64 else 4
        for label, class_index in enumerate(self.class_indices):
            batches = sample_images(generator, columns**2, 0, label=label, stage=stage)
            images = torch.cat(list(batches)).numpy()
            path = self.folder / "samples" / f"{class_index}-{images_seen:09d}.png"
            self.grid_saves.append(self.grid_saver.submit(_write_grid, path, images, columns, resolution))


def _write_grid(path: Path, images: Pixels, columns: int, resolution: int) -> None:
    """Write the images as a square PNG, each enlarged to `resolution` if the network has not yet grown to it."""
    rows = [np.hstack(list(row)) for row in np.split(images, columns)]
    side = columns * resolution
    grid = Image.fromarray(np.vstack(rows)).resize((side, side), Image.Resampling.NEAREST)
    with atomic_write(path) as temporary:
        grid.save(temporary, compress_level=1)
