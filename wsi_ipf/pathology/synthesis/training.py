"""The task that trains generators, its sample grids and curves, and the estimate of its cost."""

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
from torch.utils.tensorboard import SummaryWriter

from classify.transforms import random_flip_rotate
from gan.families import FAMILIES
from gan.sampling import sample_images
from gan.settings import RESOLUTIONS
from gan.training import GanTrainer, RealBatch, TrainerSetup, TrainingSchedule
from wsi_ipf.core.arrays import Pixels
from wsi_ipf.core.digests import case_digest, digest
from wsi_ipf.core.errors import InputError, Problem, TileOption, raise_if_problems
from wsi_ipf.core.files import atomic_write
from wsi_ipf.core.names import canonical_name
from wsi_ipf.core.progress import SILENT, ProgressCallback, Reporter
from wsi_ipf.core.threads import ThreadPool
from wsi_ipf.experiment.backbones import Backbone, find_backbone
from wsi_ipf.pathology.cost import CostModel
from wsi_ipf.pathology.recipe.settings import Recipe, generator_notices
from wsi_ipf.pathology.store import Store, View
from wsi_ipf.pathology.store.cases import hash_case_ids, open_view
from wsi_ipf.pathology.store.loader import BalancedPatchLoader
from wsi_ipf.pathology.store.uniformity import training_problems
from wsi_ipf.pathology.synthesis.record import (
    GENERATOR_KIND,
    GeneratorClass,
    GeneratorDetails,
    GeneratorJob,
    TrainedGenerator,
    network_file,
)
from wsi_ipf.workflow.artifacts import Artifact, artifact_kind
from wsi_ipf.workflow.devices import ComputeConfig, default_device
from wsi_ipf.workflow.lineage import Lineage
from wsi_ipf.workflow.runner import run_single_task
from wsi_ipf.workflow.tasks import CHECKPOINT, Cost, Step, Task, TaskContext, TaskResult
from wsi_ipf.workflow.training import run_training, save_state

UNLABELLED = "unlabelled"

GRIDS, CURVE_POINTS = 10, 200


def generator_task(
    name: str, store: Artifact, cases: Mapping[str, Sequence[str]], recipe: Recipe, pretrained: Mapping[str, Backbone]
) -> Task:
    """Generators never work at a higher resolution than the store's."""
    largest = min(Store.from_artifact(store).size, recipe.generator.resolution)
    try:
        settings = replace(recipe.generator, resolution=max(side for side in RESOLUTIONS if side <= largest))
    except ValueError as error:
        raise InputError(
            Problem(
                store.path,
                f"its patches are too small: {error}.",
                ("Cut them with a larger ", TileOption("size"), ", or choose another model."),
            )
        ) from error
    job = GeneratorJob(
        cases={label: hash_case_ids(found) for label, found in sorted(cases.items())},
        gan=settings,
        **{role: network.settings.weights for role, network in pretrained.items()},
    )
    files = {role: network.files["weights"] for role, network in pretrained.items()}
    return Task(name, GENERATOR_STEP, job, {"store": store}, recipe.seed, files)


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
    """A task for each network, so that several devices can share the work. `roles` names each class's task."""
    if FAMILIES[recipe.generator.model].conditional:
        return [generator_task(f"{folder}/generator", store, cases, recipe, pretrained)]
    return [
        generator_task(f"{folder}/generator-{roles[name]}", store, {name: cases[name]}, recipe, pretrained)
        for name in cases
    ]


class StorePatches:
    """A view's patches as a trainer draws them: by class, then case, with flips and quarter turns."""

    def __init__(self, view: View, class_of: Mapping[str, int], size: int, setup: TrainerSetup) -> None:
        compute = ComputeConfig(setup.device, setup.autocast)
        self.batches = BalancedPatchLoader(
            view, size, lambda entry: class_of[case_digest(entry.case)], setup.seed, compute
        )
        self.seed, self.random = setup.seed, torch.Generator(setup.device)
        self.classes = self.batches.classes.cpu()
        self.sampling_weights = torch.from_numpy(np.diff(self.batches.sampler.cumulative, prepend=0))

    def draw(self, step: int, count: int) -> RealBatch:
        images, classes = self.batches.draw(step, count)
        turned = random_flip_rotate(images, self.random.manual_seed(self.seed // 2 + step))
        return RealBatch(turned, classes, torch.from_numpy(self.batches.sampler.draw(step, count)))

    def in_order(self) -> Iterator[Tensor]:
        return self.batches.in_order()


def _train(context: TaskContext, job: GeneratorJob) -> TaskResult:
    for done, numbers in enumerate(job.networks):

        def update(steps: float, total: float, done: int = done) -> None:
            context.update(done + steps / total, len(job.networks))

        if not network_file(context.folder, numbers).exists():
            _train_network(context, job, numbers, update)
    views = {label: open_view(context.inputs["store"], cases) for label, cases in job.cases.items()}
    classes = [GeneratorClass(label=label, patches=len(view), patch_um=view.patch_um) for label, view in views.items()]
    return TaskResult(
        Lineage.union(view.lineage for view in views.values()), GeneratorDetails(classes=classes).model_dump()
    )


def _train_network(context: TaskContext, job: GeneratorJob, numbers: list[int], update: ProgressCallback) -> None:
    labels, compute = (
        [list(job.cases)[number] for number in numbers],
        ComputeConfig.for_device(context.device, job.gan.critic_px),
    )
    class_of = {case: position for position, label in enumerate(labels) for case in job.cases[label]}
    seed = int(digest(context.seed, labels)[:12], 16)
    setup = TrainerSetup(seed, compute.device, compute.autocast_for(job.family.float16), **context.files)
    patches = StorePatches(open_view(context.inputs["store"], class_of), class_of, job.gan.resolution, setup)
    trainer = job.family.trainer(job.gan, patches, setup)
    with closing(TrainingMonitor(trainer, context.folder, numbers)) as monitor:
        checkpoint = context.folder / f"{numbers[0]}-{CHECKPOINT}"
        run_training(trainer, checkpoint, update, monitor.after_step, context.similar_tasks)
    save_state(trainer.sampling_generator().state_dict(), network_file(context.folder, numbers))


def _training_cost(task: Task, job: GeneratorJob, costs: CostModel) -> Cost:
    patches = sum(costs.count_patches(cases) for cases in job.cases.values())
    schedule = TrainingSchedule.from_settings(job.gan, patches, len(job.cases))
    training = sum(
        span.steps * costs.generator_step_seconds(job.gan, span.level, span.batch) for span in schedule.spans
    )
    preparation = patches * costs.generator_image_seconds(job.gan) * job.family.preparation_cost
    return Cost(seconds=training + preparation)


GENERATOR_STEP = Step(GENERATOR_KIND, _train, version=1, cost=_training_cost)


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
    """Train a generator of each label in a store, or of one. `settings` are keys of the settings file."""
    settings["generator"] = {**settings.get("generator", {}), **({"model": model} if model else {})}
    recorded = TrainedGenerator.open(output).settings if artifact_kind(Path(output)) == GENERATOR_KIND else None
    recipe = Recipe.load(preset, config, recorded, **settings)
    artifact = Artifact.open(store, "store")
    cases = defaultdict(list)
    for case, view in Store.from_artifact(artifact).view().by_case().items():
        cases[view.entries[0].label or UNLABELLED].append(case)
    if not cases:
        raise InputError(f"{store}: has no patches. See its quality.html.")
    chosen = {
        name: found for name, found in cases.items() if label is None or canonical_name(name) == canonical_name(label)
    }
    if not chosen:
        raise InputError(f"{store}: has no patches labelled {label}. Give --label one of {', '.join(sorted(cases))}.")
    learned = Store.from_artifact(artifact).view([case for found in chosen.values() for case in found])
    raise_if_problems(training_problems(learned), store)
    task = generator_task("generator", artifact, chosen, recipe, find_critic_networks(recipe))
    reporter.say(f"The model is {recipe.generator.model}.")
    for notice in generator_notices(recipe.generator):
        reporter.say(notice)
    reporter.say(f"Sample grids and TensorBoard curves grow in {output}.partial-{task.key[:12]} until it is done.")
    return run_single_task(task, Path(output), default_device(), reporter)


class TrainingMonitor:
    """Call `after_step` after each step. Grids are named by the class's number and the real images shown so far."""

    def __init__(self, trainer: GanTrainer[Any], folder: Path, numbers: list[int]) -> None:
        self.trainer, self.folder, self.numbers = trainer, folder, numbers
        self.writer: SummaryWriter | None = None
        self.saver = ThreadPool(1)  # a grid takes as long to compress as several steps do on a GPU
        self.saved: list[Future[None]] = []

    def after_step(self) -> None:
        trainer = self.trainer

        def due(times: int) -> bool:
            return (
                trainer.steps_done * times // trainer.total_steps
                > (trainer.steps_done - 1) * times // trainer.total_steps
            )

        if not due(CURVE_POINTS):
            return
        shown, stage = trainer.schedule.images_after(trainer.steps_done), trainer.schedule.at(trainer.steps_done - 1)
        # After a resume, purge_step hides what the stopped run logged past its checkpoint.
        self.writer = self.writer or SummaryWriter(self.folder / "curves" / str(self.numbers[0]), purge_step=shown)
        for name, loss in trainer.losses.items():
            self.writer.add_scalar(f"loss/{name}", float(loss), shown)
        self.writer.add_scalar("level", stage.level + stage.alpha - 1, shown)
        if due(GRIDS):
            side, generator = trainer.settings.resolution, trainer.sampling_generator()
            across = 8 if side <= 64 else 4
            for label, number in enumerate(self.numbers):
                images = torch.cat(list(sample_images(generator, across**2, 0, label=label, stage=stage))).numpy()
                path = self.folder / "samples" / f"{number}-{shown:09d}.png"
                self.saved.append(self.saver.submit(_save_grid, path, images, across, side))
            self.writer.flush()

    def close(self) -> None:
        if self.writer:
            self.writer.close()
        self.saver.shutdown()
        for saved in self.saved:
            saved.result()


def _save_grid(path: Path, images: Pixels, across: int, side: int) -> None:
    grid = Image.fromarray(np.vstack([np.hstack(list(row)) for row in np.split(images, across)]))
    with atomic_write(path) as temporary:
        grid.resize((across * side,) * 2, Image.Resampling.NEAREST).save(temporary, compress_level=1)
