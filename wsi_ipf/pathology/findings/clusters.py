"""Clustering tiles, which are patches or parts of them, and reading the names that a pathologist gave the clusters."""

import shlex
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
from wsi_ipf.pathology.findings.features import SquareFeatures, sample_evenly_by_case, tissue_mask
from wsi_ipf.pathology.findings.outlines import CohortOutlines, Outline, finding_count_problems, image_digest
from wsi_ipf.pathology.overlay.cluster_names import DISCOVERY_KIND, NAMES_TABLE, read_names_table
from wsi_ipf.pathology.squares.grid import SQUARES_PER_PATCH, SQUARES_PER_SIDE, ImageSquares, SquareGrid
from wsi_ipf.pathology.store import Entry
from wsi_ipf.workflow.artifacts import Artifact, artifact_kind
from wsi_ipf.workflow.tasks import Step, Task, TaskContext, TaskResult

TILES_FILE = "tiles.npz"
MAX_FITTED_TILES = 20_000
PCA_COMPONENTS = 32
MIN_TILES_TO_CENTRE = 8  # at each place in the patch; the mean of fewer is mostly their tissue

MEMBERS_FILE = "members.npz"
# A cluster with one of these names is dropped.
DROPPED_NAMES = frozenset(map(canonical_name, ("", "drop", "-", "?", "n/a", "#N/A")))


class ClusterJob(Settings):
    """The settings of the task that clusters tiles."""

    clusters: int
    split: int  # tiles along a patch's side
    clipped: bool = False  # False in version 0.2, which kept tiles of glass and did not centre their features


class ClusteredTiles(NamedTuple):
    """The tiles that are mostly tissue, with their clusters, as one array for each column."""

    image: Ints  # the index of the tile's image in the store's view
    square: Ints  # the index of its top left square in that image
    x: Floats
    y: Floats
    size: Floats
    cluster: Ints  # from 1, the largest first

    @classmethod
    def read(cls, clusters: Artifact) -> "ClusteredTiles":
        """Read the tiles from the artifact of `cluster_task`."""
        with np.load(clusters.path / TILES_FILE) as arrays:
            return cls(**arrays)


def cluster_task(squares: Task, job: ClusterJob, seed: int) -> Task:
    """Return the task that clusters a store's tiles on the frozen features from the task `squares`."""
    return Task("all-cases/clusters", CLUSTER_STEP, job, {"squares": squares, **squares.inputs}, seed)


def _cluster_tiles(context: TaskContext, job: ClusterJob) -> TaskResult:
    """Cluster the tiles of every image, and write where each lies and which cluster it is in."""
    features = SquareFeatures(context.inputs["store"], context.inputs["squares"])
    view = features.store.view()
    columns_by_image = []
    features_by_image = []
    for index, entry in enumerate(view.entries):
        first_squares, tile_features = _pool_tiles(features, entry, job.split)
        corners = SquareGrid.from_entry(features.store, entry).subset(first_squares)
        image = np.full(len(corners), index)
        size = np.full(len(corners), corners.side * SQUARES_PER_SIDE / job.split)
        columns_by_image.append((image, first_squares, corners.x, corners.y, size))
        features_by_image.append(tile_features)
        context.progress(index, len(view.entries))
    image, square, x, y, size = map(np.concatenate, zip(*columns_by_image, strict=True))
    if len(image) < job.clusters:
        raise InputError(f"The input has {pluralise(len(image), 'tile')} of tissue. Lower --clusters, or add slides.")
    cases = np.array([entry.case for entry in view.entries])[image]
    tile_features = np.concatenate(features_by_image)
    centre_by_place(tile_features, square % SQUARES_PER_PATCH)
    cluster = _assign_clusters(tile_features, cases, job.clusters, context.seed)
    tiles = ClusteredTiles(image, square, x, y, size, cluster)
    np.savez(context.folder / TILES_FILE, **tiles._asdict())
    return TaskResult(view.lineage, {"tiles": len(image)})


CLUSTER_STEP = Step("clusters", _cluster_tiles, version=1, needs_device=False)


def _pool_tiles(features: SquareFeatures, entry: Entry, split: int) -> tuple[Ints, NDArray[np.float16]]:
    """Return the top left square and the mean features of each of an image's tiles that is mostly tissue."""
    # The axes are the patch, the tile's row, the square's row in the tile, and then the same two for columns.
    shape = (-1, split, SQUARES_PER_SIDE // split, split, SQUARES_PER_SIDE // split)
    within_tile = (2, 4)
    is_tissue = tissue_mask(entry, ImageSquares(features.store, entry).tissue)
    mostly_tissue = is_tissue.reshape(shape).mean(within_tile).ravel() >= 0.5
    first_squares = np.arange(len(is_tissue)).reshape(shape).min(within_tile).ravel()
    means = []
    for batch in features.batches(entry):
        width = batch.shape[1]
        batch_means = batch.reshape(*shape, width).mean(within_tile, np.float32)
        means.append(batch_means.reshape(-1, width).astype(np.float16))
    return first_squares[mostly_tissue], np.concatenate(means)[mostly_tissue]


def centre_by_place(features: NDArray[np.float16], places: Ints) -> None:
    """Subtract from each tile's features, in place, the mean of the tiles that lie at the same place in their patch.

    A network's features tell where a tile lies, and clusters would otherwise follow the grid.
    """
    distinct_places, counts = np.unique(places, return_counts=True)
    if counts.min() < MIN_TILES_TO_CENTRE:
        return
    for place in distinct_places:
        rows = places == place
        features[rows] -= features[rows].mean(0, np.float32).astype(np.float16)


def _assign_clusters(features: NDArray[np.float16], cases: NDArray[np.str_], num_clusters: int, seed: int) -> Ints:
    """Fit PCA and k-means to a sample of the tiles, and return every tile's cluster, numbered from 1 by size."""
    from sklearn.cluster import KMeans
    from sklearn.decomposition import PCA
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    sampled = sample_evenly_by_case(cases, MAX_FITTED_TILES, np.random.default_rng(seed))
    sample = features[sampled].astype(np.float32)
    random_state = seed % 2**32
    pca = PCA(min(PCA_COMPONENTS, *sample.shape), svd_solver="randomized", random_state=random_state)
    k_means = KMeans(num_clusters, n_init=4, random_state=random_state)
    model = make_pipeline(StandardScaler(), pca, k_means).fit(sample)
    batches = np.array_split(features, 1 + len(features) // MAX_FITTED_TILES)
    labels = np.concatenate([model.predict(batch.astype(np.float32)) for batch in batches])
    largest_first = np.argsort(-np.bincount(labels), kind="stable")
    rank = np.argsort(largest_first)
    return rank[labels] + 1


@dataclass(frozen=True)
class NamedClusters:
    """The clusters of a discovery, as a pathologist has named, merged and dropped them.

    Attributes:
        discovery: The folder that `findings discover` wrote.
        members: A row for each tile of a named cluster: `image` (a digest), `x`, `y`, `size`, `cluster` and `finding`.
    """

    discovery: Artifact
    members: pd.DataFrame

    @classmethod
    def read(cls, path: Path) -> "NamedClusters":
        """Read the names from the folder that `findings discover` wrote, or from a table in it."""
        table = path / NAMES_TABLE if path.is_dir() else path
        if path.exists() and not artifact_kind(table.parent):
            raise InputError(f"{table}: does not lie in a folder that `findings discover` wrote. Move it there.")
        discovery = Artifact.open(table.parent if path.exists() else path, DISCOVERY_KIND)
        members_file = discovery.path / MEMBERS_FILE
        try:
            with np.load(members_file) as arrays:
                members = pd.DataFrame(dict(arrays))
        except (OSError, ValueError, BadZipFile, EOFError) as error:
            raise InputError(
                f"{members_file}: is missing or damaged. Run `findings discover` again; the names are kept."
            ) from error
        names = _read_names(table, set(members["cluster"]), discovery)
        members["finding"] = members["cluster"].map(names)
        return cls(discovery, members.dropna())

    def outlines_on(self, entries: Sequence[Entry]) -> CohortOutlines:
        """Return the tiles on these images as outlines, each of the finding that its cluster is named for."""
        tiles_by_digest = dict(iter(self.members.groupby("image")))
        by_image = {}
        for entry in entries:
            tiles = tiles_by_digest.get(image_digest(entry))
            if tiles is not None:
                boxes = shapely.box(tiles["x"], tiles["y"], tiles["x"] + tiles["size"], tiles["y"] + tiles["size"])
                by_image[entry.image_key] = list(map(Outline, tiles["finding"], boxes))
        if not by_image:
            raise InputError(f"{self.discovery.path}: was made from other images. Run `findings discover` on these.")
        return CohortOutlines(by_image)


def _read_names(table: Path, clusters: set[int], discovery: Artifact) -> dict[int, str]:
    """Return the name of each cluster that is kept. Clusters with the same name become one finding."""
    records = read_names_table(table, discovery)
    cluster_by_text = {str(cluster): cluster for cluster in clusters}
    spellings = preferred_spellings(normalise_unicode(record.cells["name"]) for record in records)
    names: dict[int, str] = {}
    problems: list[Message] = []
    for line, cells in records:
        cluster = cluster_by_text.get(canonical_name(cells["cluster"]))
        name = spellings[normalise_unicode(cells["name"])]
        if canonical_name(name) in DROPPED_NAMES:
            name = ""
        if cluster is None:
            if name:
                cause = f"`cluster` is {cells['cluster']!r}"
                remedy = f"give one from 1 to {max(clusters)}"
                problems.append(Problem(None, cause, remedy, kind="unknown cluster", row=line))
        elif cluster not in names:
            names[cluster] = name
        elif names[cluster] != name:
            cause = f"cluster {cluster} is listed twice, with different names"
            problems.append(Problem(None, cause, "keep one row", kind="cluster listed twice", row=line))
    findings = sorted(set(names.values()) - {""})
    if len(findings) < 2 and not problems:
        command = shlex.join(["wsi-ipf", "view", str(discovery.path)])
        problems.append(f"its `name` column holds fewer than two findings; type names there, or in `{command}`")
    raise_if_problems(problems + finding_count_problems(findings), table)
    return {cluster: name for cluster, name in names.items() if name}
