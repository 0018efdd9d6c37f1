"""Training generators: a network for each class, or one conditional network for all."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from classify.augment import flips_and_turns
from gan.families import FAMILIES
from gan.patches import Batch
from gan.settings import RESOLUTIONS
from gan.training import Setup
from wsi_ipf.core.digests import case_digest, digest
from wsi_ipf.core.errors import InputError, refuse
from wsi_ipf.core.names import canonical
from wsi_ipf.core.progress import SILENT, Reporter, Update
from wsi_ipf.experiment.backbones import Backbone, find_backbone
from wsi_ipf.pathology.recipe.generator import recipe_notices
from wsi_ipf.pathology.recipe.settings import Recipe
from wsi_ipf.pathology.store import Store, View
from wsi_ipf.pathology.store.batches import PatchBatches
from wsi_ipf.pathology.store.selection import digests_of, view_of
from wsi_ipf.pathology.store.uniformity import training_problems
from wsi_ipf.pathology.synthesis.monitor import Monitor
from wsi_ipf.pathology.synthesis.record import KIND, GeneratorJob, Learned, LearnedClass, TrainedGenerator, network_file
from wsi_ipf.workflow.artifacts import Artifact, kind_of
from wsi_ipf.workflow.devices import Compute, default_device
from wsi_ipf.workflow.lineage import Lineage
from wsi_ipf.workflow.runner import run_alone
from wsi_ipf.workflow.tasks import CHECKPOINT, Context, Outcome, Step, Task
from wsi_ipf.workflow.training import save_state, train_to_end

UNLABELLED = "unlabelled"


def generator_task(
    name: str, store: Artifact, cases: Mapping[str, Sequence[str]], recipe: Recipe, pretrained: Mapping[str, Backbone]
) -> Task:
    """Generators never work at a higher resolution than the store's."""
    largest = min(Store.of(store).size, recipe.generator.resolution)
    try:
        settings = replace(recipe.generator, resolution=max(side for side in RESOLUTIONS if side <= largest))
    except ValueError as error:
        raise InputError(
            f"{store.path}: its patches are too small: {error}. Cut them with a larger --size, or choose another model."
        ) from error
    job = GeneratorJob(
        cases={label: digests_of(found) for label, found in sorted(cases.items())},
        gan=settings,
        **{role: network.settings.weights for role, network in pretrained.items()},
    )
    files = {role: network.files["weights"] for role, network in pretrained.items()}
    return Task(name, TRAIN, job, {"store": store}, recipe.seed, files)


def pretrained_networks(recipe: Recipe) -> dict[str, Backbone]:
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

    def __init__(self, view: View, class_of: Mapping[str, int], size: int, setup: Setup) -> None:
        compute = Compute(setup.device, setup.autocast)
        self.batches = PatchBatches(view, size, lambda entry: class_of[case_digest(entry.case)], setup.seed, compute)
        self.seed, self.random = setup.seed, torch.Generator(setup.device)
        self.classes = self.batches.classes.cpu()
        self.chances = torch.from_numpy(np.diff(self.batches.sampler.cumulative, prepend=0))

    def draw(self, step: int, count: int) -> Batch:
        images, classes = self.batches.draw(step, count)
        turned = flips_and_turns(images, self.random.manual_seed(self.seed // 2 + step))
        return Batch(turned, classes, torch.from_numpy(self.batches.sampler.draw(step, count)))

    def in_order(self) -> Iterator[Tensor]:
        return self.batches.in_order()


def _train(context: Context, job: GeneratorJob) -> Outcome:
    for done, numbers in enumerate(job.networks):

        def update(steps: float, total: float, done: int = done) -> None:
            context.update(done + steps / total, len(job.networks))

        if not network_file(context.folder, numbers).exists():
            _train_network(context, job, numbers, update)
    views = {label: view_of(context.inputs["store"], cases) for label, cases in job.cases.items()}
    classes = [LearnedClass(label=label, patches=len(view), patch_um=view.patch_um) for label, view in views.items()]
    return Outcome(Lineage.union(view.lineage for view in views.values()), Learned(classes=classes).model_dump())


def _train_network(context: Context, job: GeneratorJob, numbers: list[int], update: Update) -> None:
    labels, compute = [list(job.cases)[number] for number in numbers], Compute.on(context.device, job.gan.critic_px)
    class_of = {case: position for position, label in enumerate(labels) for case in job.cases[label]}
    seed = int(digest(context.seed, labels)[:12], 16)
    setup = Setup(seed, compute.device, compute.autocast_for(job.family.float16), **context.files)
    patches = StorePatches(view_of(context.inputs["store"], class_of), class_of, job.gan.resolution, setup)
    trainer = job.family.trainer(job.gan, patches, setup)
    with closing(Monitor(trainer, context.folder, numbers)) as monitor:
        checkpoint = context.folder / f"{numbers[0]}-{CHECKPOINT}"
        train_to_end(trainer, checkpoint, update, monitor.after_step, context.similar_tasks)
    save_state(trainer.result().state_dict(), network_file(context.folder, numbers))


TRAIN = Step(KIND, _train, version=1)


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
    recorded = TrainedGenerator.open(output).settings if kind_of(Path(output)) == KIND else None
    recipe = Recipe.load(preset, config, recorded, **settings)
    artifact = Artifact.open(store, "store")
    cases = defaultdict(list)
    for case, view in Store.of(artifact).view().by_case().items():
        cases[view.entries[0].label or UNLABELLED].append(case)
    if not cases:
        raise InputError(f"{store}: has no patches. See its quality.html.")
    chosen = {name: found for name, found in cases.items() if label is None or canonical(name) == canonical(label)}
    if not chosen:
        raise InputError(f"{store}: has no patches labelled {label}. Give --label one of {', '.join(sorted(cases))}.")
    learned = Store.of(artifact).view([case for found in chosen.values() for case in found])
    refuse(training_problems(learned), store)
    task = generator_task("generator", artifact, chosen, recipe, pretrained_networks(recipe))
    reporter.say(f"The model is {recipe.generator.model}.")
    for notice in recipe_notices(recipe.generator):
        reporter.say(notice)
    reporter.say(f"Sample grids and TensorBoard curves grow in {output}.partial-{task.key[:12]} until it is done.")
    return run_alone(task, Path(output), default_device(), reporter)
