"""Training a generator for each class, and sampling synthetic stores from them."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from classify.augment import flips_and_turns
from gan import sampling
from gan.pggan import Generator
from gan.settings import RESOLUTIONS, GanSettings
from gan.training import RealImages, Trainer
from wsi_ipf.digests import digest, folded, pixel_digest
from wsi_ipf.errors import InputError
from wsi_ipf.models.batches import PatchBatches, digests_of, view_of
from wsi_ipf.models.settings import Recipe
from wsi_ipf.progress import SILENT, Reporter
from wsi_ipf.settings import Settings
from wsi_ipf.slides.tiler import Patch
from wsi_ipf.store import Entry, Store, View
from wsi_ipf.store.index import PARTS, lineage_name
from wsi_ipf.store.parts import write_pixels, write_records
from wsi_ipf.tiling.inputs import Paths, as_paths
from wsi_ipf.workflow.artifacts import Artifact, building
from wsi_ipf.workflow.devices import Compute, default_device
from wsi_ipf.workflow.lineage import Lineage
from wsi_ipf.workflow.runner import run_alone
from wsi_ipf.workflow.tasks import CHECKPOINT, Context, Outcome, Step, Task
from wsi_ipf.workflow.training import load_state, save_state, train_to_end

UNLABELLED = "unlabelled"
MAX_SAMPLES = 1_000_000


class GeneratorJob(Settings):
    cases: Mapping[str, tuple[str, ...]]  # for each class, the digests of its training cases
    gan: GanSettings


class SampleJob(Settings):
    per_class: int


def generator_task(name: str, store: Artifact, cases: Mapping[str, Sequence[str]], recipe: Recipe) -> Task:
    """Generators never work at a higher resolution than the store's."""
    fitting = max(side for side in RESOLUTIONS if side <= min(store.details["size"], recipe.generator.resolution))
    job = GeneratorJob(
        cases={label: digests_of(found) for label, found in sorted(cases.items())},
        gan=replace(recipe.generator, resolution=fitting),
    )
    return Task(name, TRAIN, job, {"store": store}, recipe.seed)


def sample_task(name: str, generators: Sequence[Task | Artifact], per_class: int, seed: int) -> Task:
    return Task(name, SAMPLE, SampleJob(per_class=per_class), {str(n): g for n, g in enumerate(generators)}, seed)


def _real_images(view: View, size: int, seed: int, compute: Compute) -> RealImages:
    batches = PatchBatches(view, size, lambda entry: 0, seed, compute)
    random = torch.Generator(compute.device)

    def real_images(step: int, count: int) -> Tensor:
        return flips_and_turns(batches.draw(step, count)[0], random.manual_seed(seed + step))

    return real_images


def _train(context: Context, job: GeneratorJob) -> Outcome:
    compute = Compute.on(context.device)
    views = {label: view_of(context.inputs["store"], cases) for label, cases in job.cases.items()}
    classes = []
    for number, (label, view) in enumerate(views.items()):
        weights = context.folder / f"generator-{number}.safetensors"
        classes.append({"label": label, "weights": weights.name, "patches": len(view), "patch_um": view.patch_um})
        if weights.exists():
            continue
        seed = int(digest(context.seed, label)[:12], 16)
        real_images = _real_images(view, job.gan.resolution, seed // 2, compute)
        trainer = Trainer(job.gan, real_images, len(view), seed, compute.device, compute.gan_autocast)

        def update(done: float, total: float, number: int = number) -> None:
            context.update(number + done / total, len(views))

        train_to_end(trainer, context.folder / f"{number}-{CHECKPOINT}", update)
        save_state(trainer.average.state_dict(), weights)
    return Outcome(Lineage.union(view.lineage for view in views.values()), {"model": "pggan", "classes": classes})


def load_generator(artifact: Artifact, number: int, device: str) -> Generator:
    generator = Generator(GanSettings(**artifact.manifest["settings"]["gan"]))
    generator.load_state_dict(load_state(artifact.path / f"generator-{number}.safetensors"))
    return generator.to(device)


def _sample(context: Context, job: SampleJob) -> Outcome:
    sources = [
        (artifact, number, described)
        for artifact in context.inputs.values()
        for number, described in enumerate(artifact.details["classes"])
    ]
    size = sources[0][0].manifest["settings"]["gan"]["resolution"]
    entries: list[Entry] = []
    inherited = {}

    def patches(generator: Generator, seed: int) -> Iterator[Patch]:
        done = len(entries) * job.per_class
        for batch in sampling.sample(generator, job.per_class, seed):
            yield from (Patch(pixels, pixel_digest(pixels)) for pixels in batch.numpy())
            done += len(batch)
            context.update(done, len(sources) * job.per_class)

    for artifact, number, described in sources:
        label = described["label"]
        part = digest(artifact.key, label, context.seed, job.per_class)
        if not (context.folder / PARTS / part).exists():
            seed = int(digest(context.seed, label)[:12], 16)
            with building(context.folder / PARTS / part, part) as folder:
                drawn = patches(load_generator(artifact, number, context.device), seed)
                write_records(folder, write_pixels(folder, drawn, job.per_class, size))
        lineage = lineage_name(artifact.lineage)
        inherited[lineage] = artifact.lineage
        name = re.sub(r"[^\w-]", "_", f"synthetic-{len(entries) + 1}-{label[:80]}")
        facts = {"inherited": lineage, "synthetic": True, "patch_um": described["patch_um"]}
        entries.append(Entry(name, name, label, "generated", part, 0, job.per_class, **facts))
    return Store(context.folder, size, entries, inherited).describe()


TRAIN = Step("generator", _train, version=1)
SAMPLE = Step("store", _sample, version=1)


def train_generator(
    store: Path | str,
    output: Path | str,
    *,
    label: str | None = None,
    preset: str | None = None,
    config: Path | str | None = None,
    reporter: Reporter = SILENT,
    **settings: Any,
) -> Artifact:
    """Train a PGGAN for each label in a store, or for one. `settings` are keys of the settings file."""
    recipe, artifact = Recipe.load(preset, config, **settings), Artifact.open(store, "store")
    cases = defaultdict(list)
    for case, view in Store.of(artifact).view().by_case().items():
        cases[view.entries[0].label or UNLABELLED].append(case)
    if not cases:
        raise InputError(f"{store}: has no patches. See its quality.html.")
    chosen = {name: found for name, found in cases.items() if label is None or folded(name) == folded(label)}
    if not chosen:
        raise InputError(f"{store}: has no patches labelled {label}. Give --label one of {', '.join(sorted(cases))}.")
    return run_alone(generator_task("generator", artifact, chosen, recipe), Path(output), default_device(), reporter)


def sample(generators: Paths, output: Path | str, count: int, *, seed: int = 0, reporter: Reporter = SILENT) -> Store:
    """Write a store of `count` synthetic patches for each label."""
    if not 1 <= count <= MAX_SAMPLES:
        raise InputError(f"-n is {count}. Give a number of patches from 1 to {MAX_SAMPLES:,}.")
    artifacts = [Artifact.open(path, "generator") for path in as_paths(generators)]
    labels = [described["label"] for artifact in artifacts for described in artifact.details["classes"]]
    if len(set(map(folded, labels))) < len(labels):
        raise InputError(f"Two generators share a label (they have {', '.join(labels)}). Give one for each label.")
    if len({artifact.manifest["settings"]["gan"]["resolution"] for artifact in artifacts}) != 1:
        raise InputError("The generators differ in resolution, which would give the label away. Train them alike.")
    return Store.of(
        run_alone(sample_task("synthetic", artifacts, count, seed), Path(output), default_device(), reporter)
    )
