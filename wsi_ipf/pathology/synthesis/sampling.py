"""Sampling generators into a synthetic store."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from gan import sampling
from wsi_ipf.core.digests import digest, folded, pixel_digest
from wsi_ipf.core.errors import InputError
from wsi_ipf.core.progress import SILENT, Reporter
from wsi_ipf.core.settings import Settings
from wsi_ipf.pathology.cohort.inputs import Paths, as_paths
from wsi_ipf.pathology.slides.tiler import Patch
from wsi_ipf.pathology.store import Entry, Store
from wsi_ipf.pathology.store.index import PARTS, lineage_name
from wsi_ipf.pathology.store.parts import write_pixels, write_records
from wsi_ipf.pathology.synthesis.generators import load_generator
from wsi_ipf.workflow.artifacts import Artifact
from wsi_ipf.workflow.devices import default_device
from wsi_ipf.workflow.folders import building
from wsi_ipf.workflow.runner import run_alone
from wsi_ipf.workflow.tasks import Context, Outcome, Step, Task

MAX_SAMPLES = 1_000_000


class SampleJob(Settings):
    per_class: int


def sample_task(name: str, generators: Sequence[Task | Artifact], per_class: int, seed: int) -> Task:
    return Task(name, SAMPLE, SampleJob(per_class=per_class), {str(n): g for n, g in enumerate(generators)}, seed)


def _sample(context: Context, job: SampleJob) -> Outcome:
    sources = [
        (artifact, number, described)
        for artifact in context.inputs.values()
        for number, described in enumerate(artifact.details["classes"])
    ]
    size = sources[0][0].manifest["settings"]["gan"]["resolution"]
    entries: list[Entry] = []
    inherited = {}

    def patches(artifact: Artifact, number: int, seed: int) -> Iterator[Patch]:
        generator, label = load_generator(artifact, number, context.device)
        done = len(entries) * job.per_class
        for batch in sampling.sample(generator, job.per_class, seed, label=label):
            yield from (Patch(pixels, pixel_digest(pixels)) for pixels in batch.numpy())
            done += len(batch)
            context.update(done, len(sources) * job.per_class)

    for artifact, number, described in sources:
        label = described["label"]
        part = digest(artifact.key, label, context.seed, job.per_class)
        if not (context.folder / PARTS / part).exists():
            with building(context.folder / PARTS / part, part) as folder:
                drawn = patches(artifact, number, int(digest(context.seed, label)[:12], 16))
                model = artifact.manifest["settings"]["gan"]["model"]
                write_records(folder, write_pixels(folder, drawn, job.per_class, size), model=model)
        lineage = lineage_name(artifact.lineage)
        inherited[lineage] = artifact.lineage
        name = re.sub(r"[^\w-]", "_", f"synthetic-{len(entries) + 1}-{label[:80]}")
        facts = {"inherited": lineage, "synthetic": True, "patch_um": described["patch_um"]}
        entries.append(Entry(name, name, label, "generated", part, 0, job.per_class, **facts))
    return Store(context.folder, size, entries, inherited).describe()


SAMPLE = Step("store", _sample, version=1)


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
