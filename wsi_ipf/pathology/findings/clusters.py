"""Clustering tiles on frozen features, and reading the names that a pathologist gave the clusters."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from zipfile import BadZipFile

import numpy as np
import pandas as pd
import shapely
from numpy.typing import NDArray

from wsi_ipf.core.arrays import Floats, Ints
from wsi_ipf.core.errors import InputError, Message, Problem, raise_if_problems
from wsi_ipf.core.names import canonical_name, normalise_unicode, preferred_spellings
from wsi_ipf.core.progress import pluralise
from wsi_ipf.core.settings import Settings
from wsi_ipf.core.tables import read_table
from wsi_ipf.pathology.findings.features import SquareFeatures, sample_evenly_by_case
from wsi_ipf.pathology.findings.outlines import CohortOutlines, Outline, finding_count_problems, image_digest
from wsi_ipf.pathology.squares.grid import SQUARES_PER_PATCH, SQUARES_PER_SIDE, SquareGrid
from wsi_ipf.pathology.store import Entry
from wsi_ipf.workflow.artifacts import Artifact, artifact_kind
from wsi_ipf.workflow.tasks import Step, Task, TaskContext, TaskResult

TILES = "tiles.npz"
FITTED_TILES, COMPONENTS = 20_000, 32

DISCOVERY_KIND = "discovery"
NAMES_TABLE, MEMBERS = "clusters.csv", "members.npz"
DROPPED = frozenset(map(canonical_name, ("", "drop", "-", "?", "n/a", "#N/A")))


class ClusterJob(Settings):
    clusters: int
    split: int  # tiles along a patch's side


class ClusteredTiles(NamedTuple):
    """Those that are mostly tissue."""

    image: Ints  # the number of each one's image in the store's view
    square: Ints  # the number of its top left square in that image
    x: Floats
    y: Floats
    size: Floats
    cluster: Ints  # from 1, the largest first

    @classmethod
    def read(cls, clusters: Artifact) -> "ClusteredTiles":
        with np.load(clusters.path / TILES) as arrays:
            return cls(**arrays)


def cluster_task(squares: Task, job: ClusterJob, seed: int) -> Task:
    return Task("all-cases/clusters", CLUSTER, job, {"squares": squares, **squares.inputs}, seed)


def _tiles_of(features: SquareFeatures, entry: Entry, split: int) -> tuple[Ints, NDArray[np.float16]]:
    """Each tile's top left square, and the mean of its squares' features."""
    shape = (-1, split, SQUARES_PER_SIDE // split, split, SQUARES_PER_SIDE // split)
    numbers = np.arange(entry.count * SQUARES_PER_PATCH)
    kept = np.isin(numbers, features.scored(entry).numbers).reshape(shape).mean((2, 4)).ravel() >= 0.5
    means = [
        batch.reshape(*shape, batch.shape[1]).mean((2, 4), np.float32).reshape(-1, batch.shape[1]).astype(np.float16)
        for batch in features.batches(entry)
    ]
    return numbers.reshape(shape).min((2, 4)).ravel()[kept], np.concatenate(means)[kept]


def _cluster(context: TaskContext, job: ClusterJob) -> TaskResult:
    from sklearn.cluster import KMeans
    from sklearn.decomposition import PCA
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    features = SquareFeatures(context.inputs["store"], context.inputs["squares"])
    view, places, values = features.store.view(), [], []
    for number, entry in enumerate(view.entries):
        first, means = _tiles_of(features, entry, job.split)
        corners = SquareGrid.of(features.store, entry).subset(first)
        size = np.full(len(first), corners.side * SQUARES_PER_SIDE / job.split)
        places.append((np.full(len(first), number), first, corners.x, corners.y, size))
        values.append(means)
        context.update(number, len(view.entries))
    image, square, x, y, size = map(np.concatenate, zip(*places, strict=True))
    if len(image) < job.clusters:
        raise InputError(f"The input has {pluralise(len(image), 'tile')} of tissue. Lower --clusters, or add slides.")
    cases, every = np.array([entry.case for entry in view.entries])[image], np.concatenate(values)
    fitted = every[sample_evenly_by_case(cases, FITTED_TILES, np.random.default_rng(context.seed))].astype(np.float32)
    seed = context.seed % 2**32
    reduction = PCA(min(COMPONENTS, *fitted.shape), svd_solver="randomized", random_state=seed)
    model = make_pipeline(StandardScaler(), reduction, KMeans(job.clusters, n_init=4, random_state=seed)).fit(fitted)
    blocks = np.array_split(every, 1 + len(every) // FITTED_TILES)
    found = np.concatenate([model.predict(block.astype(np.float32)) for block in blocks])
    rank = np.argsort(np.argsort(-np.bincount(found), kind="stable"))
    np.savez(context.folder / TILES, **ClusteredTiles(image, square, x, y, size, rank[found] + 1)._asdict())
    return TaskResult(view.lineage, {"tiles": len(image)})


CLUSTER = Step("clusters", _cluster, version=1, needs_device=False)


def run_stamp(key: str) -> str:
    """In each row of the table, to tell it from one of other clusters. No spreadsheet takes it for a number."""
    return f"run-{key[:8]}"


@dataclass(frozen=True)
class NamedClusters:
    discovery: Artifact
    members: pd.DataFrame  # image (a digest), x, y, size, and the finding of each tile of a named cluster

    @classmethod
    def read(cls, path: Path) -> "NamedClusters":
        """`path` is the folder that `findings discover` wrote, or a table in it."""
        table = path / NAMES_TABLE if path.is_dir() else path
        if path.exists() and not artifact_kind(table.parent):
            raise InputError(f"{table}: does not lie in a folder that `findings discover` wrote. Move it there.")
        discovery = Artifact.open(table.parent if path.exists() else path, DISCOVERY_KIND)
        try:
            with np.load(discovery.path / MEMBERS) as arrays:
                members = pd.DataFrame(dict(arrays))
        except (OSError, ValueError, BadZipFile, EOFError) as error:
            raise InputError(
                f"{discovery.path / MEMBERS}: is missing or damaged. Run `findings discover` again; the names are kept."
            ) from error
        names = _names(table, set(members["cluster"]), run_stamp(discovery.key))
        return cls(discovery, members.assign(finding=members["cluster"].map(names)).dropna())

    def outlines_on(self, entries: Sequence[Entry]) -> CohortOutlines:
        """Each tile is an outline of its cluster's name."""
        tiles, by_image = dict(iter(self.members.groupby("image"))), {}
        for entry in entries:
            if (own := tiles.get(image_digest(entry))) is not None:
                boxes = shapely.box(own["x"], own["y"], own["x"] + own["size"], own["y"] + own["size"])
                by_image[entry.image] = list(map(Outline, own["finding"], boxes))
        if not by_image:
            raise InputError(f"{self.discovery.path}: was made from other images. Run `findings discover` on these.")
        return CohortOutlines(by_image)


def _names(table: Path, clusters: set[int], stamp: str) -> dict[int, str]:
    """Of the clusters that are kept. Those of one name are merged by having it."""
    records = read_table(table, ("cluster", "name"), ("run",))
    if {canonical_name(record.cells["run"]) for record in records} - {"", canonical_name(stamp)}:
        raise InputError(
            f"{table}: names the clusters of another run. Fill in the {NAMES_TABLE} that is beside it now."
        )
    number_of = {str(number): number for number in clusters}
    spelling = preferred_spellings(normalise_unicode(record.cells["name"]) for record in records)
    names: dict[int, str] = {}
    problems: list[Message] = []
    for line, cells in records:
        number, name = number_of.get(canonical_name(cells["cluster"])), spelling[normalise_unicode(cells["name"])]
        if canonical_name(name) in DROPPED:
            name = ""
        if number is None:
            if name:
                problems.append(
                    Problem(
                        None,
                        f"`cluster` is {cells['cluster']!r}",
                        f"give one from 1 to {max(clusters)}",
                        kind="unknown cluster",
                        row=line,
                    )
                )
        elif names.setdefault(number, name) != name:
            problems.append(
                Problem(
                    None,
                    f"cluster {number} is listed twice, with different names",
                    "keep one row",
                    kind="cluster listed twice",
                    row=line,
                )
            )
    findings = sorted(set(names.values()) - {""})
    if len(findings) < 2 and not problems:
        problems.append("its `name` column holds fewer than two findings; name the clusters that are to be learned")
    raise_if_problems(problems + finding_count_problems(findings), table)
    return {number: name for number, name in names.items() if name}
