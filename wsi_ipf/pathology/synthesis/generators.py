"""Training generators: a network for each class, or one conditional network for all."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from classify.augment import flips_and_turns
from gan.models import TRAINERS
from gan.settings import CONDITIONAL, RESOLUTIONS, GanSettings
from gan.training import Generator
from wsi_ipf.core.digests import case_digest, digest, folded
from wsi_ipf.core.errors import InputError
from wsi_ipf.core.progress import SILENT, Reporter, Update
from wsi_ipf.core.settings import Settings
from wsi_ipf.pathology.recipe.settings import Recipe
from wsi_ipf.pathology.store import Store
from wsi_ipf.pathology.store.batches import PatchBatches
from wsi_ipf.pathology.store.selection import digests_of, view_of
from wsi_ipf.pathology.synthesis.monitor import Monitor
from wsi_ipf.workflow.artifacts import Artifact
from wsi_ipf.workflow.devices import Compute, default_device
from wsi_ipf.workflow.lineage import Lineage
from wsi_ipf.workflow.runner import run_alone
from wsi_ipf.workflow.tasks import CHECKPOINT, Context, Outcome, Step, Task
from wsi_ipf.workflow.training import load_state, save_state, train_to_end

UNLABELLED = "unlabelled"


class GeneratorJob(Settings):
    cases: Mapping[str, tuple[str, ...]]  # for each class, the digests of its training cases
    gan: GanSettings

    @property
    def networks(self) -> list[list[int]]:
        """For each network, the numbers of the classes that it learns."""
        numbers = list(range(len(self.cases)))
        return [numbers] if self.gan.model in CONDITIONAL else [[number] for number in numbers]


def generator_task(name: str, store: Artifact, cases: Mapping[str, Sequence[str]], recipe: Recipe) -> Task:
    """Generators never work at a higher resolution than the store's."""
    fitting = max(side for side in RESOLUTIONS if side <= min(store.details["size"], recipe.generator.resolution))
    try:
        settings = replace(recipe.generator, resolution=fitting)
    except ValueError as error:
        raise InputError(f"{store.path}: its patches are too small: {error}. Tile with a larger --size.") from error
    job = GeneratorJob(cases={label: digests_of(found) for label, found in sorted(cases.items())}, gan=settings)
    return Task(name, TRAIN, job, {"store": store}, recipe.seed)


def generator_tasks(
    folder: str, store: Artifact, cases: Mapping[str, Sequence[str]], roles: Mapping[str, str], recipe: Recipe
) -> list[Task]:
    """A task for each network, so that several devices can share the work. `roles` names each class's task."""
    if recipe.generator.model in CONDITIONAL:
        return [generator_task(f"{folder}/generator", store, cases, recipe)]
    return [generator_task(f"{folder}/generator-{roles[name]}", store, {name: cases[name]}, recipe) for name in cases]


def _train(context: Context, job: GeneratorJob) -> Outcome:
    for done, numbers in enumerate(job.networks):

        def update(steps: float, total: float, done: int = done) -> None:
            context.update(done + steps / total, len(job.networks))

        if not _weights(context.folder, numbers).exists():
            _train_network(context, job, numbers, update)
    views = {label: view_of(context.inputs["store"], cases) for label, cases in job.cases.items()}
    classes = [{"label": label, "patches": len(view), "patch_um": view.patch_um} for label, view in views.items()]
    return Outcome(Lineage.union(view.lineage for view in views.values()), {"classes": classes})


def _train_network(context: Context, job: GeneratorJob, numbers: list[int], update: Update) -> None:
    labels, compute = [list(job.cases)[number] for number in numbers], Compute.on(context.device, job.gan.resolution)
    class_of = {case: position for position, label in enumerate(labels) for case in job.cases[label]}
    view, seed = view_of(context.inputs["store"], class_of), int(digest(context.seed, labels)[:12], 16)
    batches = PatchBatches(view, job.gan.resolution, lambda entry: class_of[case_digest(entry.case)], seed, compute)
    random = torch.Generator(compute.device)

    def real_images(step: int, count: int) -> tuple[Tensor, Tensor]:
        images, classes = batches.draw(step, count)
        return flips_and_turns(images, random.manual_seed(seed // 2 + step)), classes

    trainer = TRAINERS[job.gan.model](
        job.gan, real_images, len(view), seed, compute.device, compute.gan_autocast, len(labels)
    )
    with closing(Monitor(trainer, context.folder, numbers)) as monitor:
        train_to_end(trainer, context.folder / f"{numbers[0]}-{CHECKPOINT}", update, monitor.after_step)
    save_state(trainer.average.state_dict(), _weights(context.folder, numbers))


def _weights(folder: Path, numbers: list[int]) -> Path:
    return folder / f"generator-{numbers[0]}.safetensors"


def load_generator(artifact: Artifact, number: int, device: str) -> tuple[Generator, int]:
    """The network that draws a class, and that class's number within it."""
    job = GeneratorJob(**{name: artifact.manifest["settings"][name] for name in GeneratorJob.model_fields})
    numbers = next(numbers for numbers in job.networks if number in numbers)
    generator = TRAINERS[job.gan.model].generator_type(job.gan, len(numbers))
    generator.load_state_dict(load_state(_weights(artifact.path, numbers)))
    return generator.to(device), numbers.index(number)


TRAIN = Step("generator", _train, version=1)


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
    recipe, artifact = Recipe.load(preset, config, **settings), Artifact.open(store, "store")
    cases = defaultdict(list)
    for case, view in Store.of(artifact).view().by_case().items():
        cases[view.entries[0].label or UNLABELLED].append(case)
    if not cases:
        raise InputError(f"{store}: has no patches. See its quality.html.")
    chosen = {name: found for name, found in cases.items() if label is None or folded(name) == folded(label)}
    if not chosen:
        raise InputError(f"{store}: has no patches labelled {label}. Give --label one of {', '.join(sorted(cases))}.")
    task = generator_task("generator", artifact, chosen, recipe)
    reporter.say(f"Sample grids and TensorBoard curves grow in {output}.partial-{task.key[:12]} until it is done.")
    return run_alone(task, Path(output), default_device(), reporter)
