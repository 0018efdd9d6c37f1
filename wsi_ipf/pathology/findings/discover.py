"""The `findings discover` command: clusters of similar tissue, for a pathologist to name."""

import math
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from wsi_ipf.core.arrays import Ints
from wsi_ipf.core.errors import InputError, raise_if_problems
from wsi_ipf.core.progress import SILENT, Reporter
from wsi_ipf.experiment.pages import image_data_url, render_page
from wsi_ipf.experiment.publisher import STORE_DIR, Publisher, open_publisher
from wsi_ipf.experiment.results import Results, write_tables
from wsi_ipf.pathology.cohort.inputs import InputPaths, resolve_inputs
from wsi_ipf.pathology.findings.clusters import MEMBERS_FILE, ClusteredTiles, ClusterJob, cluster_task
from wsi_ipf.pathology.findings.features import sample_evenly_by_case, squares_task
from wsi_ipf.pathology.findings.outlines import image_digest
from wsi_ipf.pathology.findings.request import FindingsRequest
from wsi_ipf.pathology.overlay.cluster_names import CLUSTERS_PAGE, DISCOVERY_KIND, NAMES_TABLE, run_stamp
from wsi_ipf.pathology.slides.canvas import resize_pixels
from wsi_ipf.pathology.squares.grid import SQUARES_PER_PATCH, SQUARES_PER_SIDE
from wsi_ipf.pathology.store import View
from wsi_ipf.pathology.store.uniformity import training_problems
from wsi_ipf.workflow.artifact_cache import ArtifactCache
from wsi_ipf.workflow.artifacts import Artifact
from wsi_ipf.workflow.machines import Machines
from wsi_ipf.workflow.progress_file import WORK_DIR
from wsi_ipf.workflow.runner import open_runner

PAGE = CLUSTERS_PAGE
TILE_TABLE = "tiles.csv"
RESULT_NAMES = (NAMES_TABLE, TILE_TABLE, MEMBERS_FILE, PAGE)

MAX_CLUSTERS = 200
SPLITS = (1, 2, 4)
ONE_CASE_SHARE = 0.85  # the page warns of a cluster that one case has so much of

# The layout of each cluster's contact sheet.
SHEET_COLUMNS = 8
SHEET_ROWS = 3
EXAMPLE_PX = 128
GAP_PX = 4


def discover_findings(
    inputs: InputPaths,
    output: Path | str,
    *,
    clusters: int = 20,
    split: int = 2,
    reporter: Reporter = SILENT,
    **arguments: Any,
) -> Results:
    """Cluster tiles on frozen features, and write a page of examples with a table in which to name the clusters.

    Args:
        inputs: Slides, folders of them, cohort tables or stores.
        output: The folder for the results. A rerun that gives the same clusters keeps the names in its table.
        clusters: The number of clusters, from 2 to 200.
        split: The number of tiles along a patch's side: 1, 2 or 4.
        reporter: Where progress is shown.
        **arguments: `backbone`, `preset`, `config`, `mpp`, `skip_failed`, `devices` and `scheduler`, as the command's
            options, and any keys of the settings file.

    Returns:
        The results, whose `tables` hold `clusters` and `tiles`.

    Raises:
        InputError: An input or a setting cannot be used, or there are fewer tiles than clusters.

    Example:
        >>> discover_findings("slides", "clusters", clusters=12).tables["clusters"]
    """
    if not 2 <= clusters <= MAX_CLUSTERS or split not in SPLITS:
        raise InputError(f"Give --clusters from 2 to {MAX_CLUSTERS}, and --split of 1, 2 or 4.")
    request = FindingsRequest.from_arguments(output, arguments)
    recipe = request.recipe
    rows, stores = resolve_inputs(inputs, reporter)
    inspection, problems = request.inspect(rows)
    raise_if_problems(problems, "The input")
    machines = Machines.select(request.devices, request.scheduler)
    backbone = request.backbone()
    scratch = (STORE_DIR, WORK_DIR)
    with open_publisher(request.output, DISCOVERY_KIND, RESULT_NAMES, reporter, scratch=scratch) as publisher:
        # A run that fails must leave a pathologist's names where they are.
        tiled = request.tile(publisher, inspection, stores, commit="with results")
        view = tiled.store.view()
        artifact_cache = ArtifactCache(request.output / WORK_DIR, publisher.reporter)
        raise_if_problems(training_problems(view), "The input")
        assert tiled.store.artifact
        squares = squares_task(tiled.store.artifact, backbone, recipe.findings.input_px)
        task = cluster_task(squares, ClusterJob(clusters=clusters, split=split), recipe.seed)
        if artifact_cache.pending([task]):  # finished clusters of version 0.2 stay, as they may have been named
            task = cluster_task(squares, ClusterJob(clusters=clusters, split=split, clipped=True), recipe.seed)
        with open_runner(artifact_cache, machines) as runner:
            runner.run([task])
        tables = _publish(publisher, artifact_cache.result(task), view, split, recipe.caveat_keys)
    return Results(request.output, tables, None, tiled.problems, recipe.caveat_keys)


def _publish(
    publisher: Publisher, clusters: Artifact, view: View, split: int, caveat_keys: tuple[str, ...]
) -> dict[str, pd.DataFrame]:
    """Publish the tables, the clusters' members and the page of examples, and return the tables."""
    tiles = ClusteredTiles.read(clusters)
    image_rows = [(entry.case, entry.name, image_digest(entry)) for entry in view.entries]
    images = pd.DataFrame(image_rows, columns=["case", "slide", "image"])
    columns: dict[str, Any] = {"x": tiles.x, "y": tiles.y, "size": tiles.size, "cluster": tiles.cluster}
    members = images.iloc[tiles.image].reset_index(drop=True).assign(**columns)
    names_table = _make_names_table(members, run_stamp(clusters.key))
    tables = {"clusters": names_table, "tiles": members.drop(columns="image")}
    write_tables(publisher.stage, tables)
    np.savez_compressed(publisher.stage / MEMBERS_FILE, image=members["image"].to_numpy(str), **columns)

    rng = np.random.default_rng(0)
    cases = members["case"].to_numpy(str)
    sheets = {}
    for cluster in names_table["cluster"]:
        in_cluster = np.flatnonzero(tiles.cluster == cluster)
        examples = in_cluster[sample_evenly_by_case(cases[in_cluster], SHEET_COLUMNS * SHEET_ROWS, rng)]
        sheets[cluster] = image_data_url(_make_contact_sheet(view, tiles, examples, split), "jpeg")
    render_page(
        PAGE,
        publisher.stage / PAGE,
        clusters=names_table.to_dict("records"),
        sheets=sheets,
        one_case_clusters=find_one_case_clusters(pd.crosstab(members["cluster"], members["case"])),
        cases=len(view.by_case()),
        caveat_keys=caveat_keys,
        tile_um=view.patch_um / split if view.patch_um else None,
    )

    # The table of these same clusters may hold hours of a pathologist's work, so it stays as it is.
    earlier_table = publisher.folder / NAMES_TABLE
    if earlier_table.is_file() and Artifact.open(publisher.folder).key == clusters.key:
        shutil.copyfile(earlier_table, publisher.stage / NAMES_TABLE)
    publisher.publish(clusters.key, clusters.settings, clusters.lineage)
    return tables


def _make_names_table(members: pd.DataFrame, stamp: str) -> pd.DataFrame:
    """Return a row for each cluster, with an empty name and how its tiles are spread over the cases."""
    by_case = pd.crosstab(members["cluster"], members["case"])
    tiles = by_case.sum(axis=1)
    columns = {
        "name": "",
        "tiles": tiles,
        "cases": (by_case > 0).sum(axis=1),
        "percent_from_one_case": (100 * by_case.max(axis=1) / tiles).round().astype(int),
        "run": stamp,
    }
    return pd.DataFrame(columns).reset_index()


def find_one_case_clusters(by_case: pd.DataFrame) -> set[int]:
    """Return the clusters that are nearly all of one case, given the numbers of tiles as clusters x cases.

    A large case fills every cluster, so the same must hold when all cases are scaled to one size.
    """
    if len(by_case.columns) < 2:
        return set()
    scaled = by_case / by_case.sum()
    in_tiles, at_one_size = (table.div(table.sum(axis=1), axis=0) >= ONE_CASE_SHARE for table in (by_case, scaled))
    return set(by_case.index[(in_tiles & at_one_size).any(axis=1)])


def _make_contact_sheet(view: View, tiles: ClusteredTiles, examples: Ints, split: int) -> Image.Image:
    """Return a grid of the tiles whose indices are `examples`."""
    read_patch = view.reader()
    first_patches = np.cumsum([0, *(entry.count for entry in view.entries)])
    tile_px = view.size // split
    cell_px = EXAMPLE_PX + GAP_PX
    rows = math.ceil(len(examples) / SHEET_COLUMNS)
    sheet = Image.new("RGB", (SHEET_COLUMNS * cell_px, rows * cell_px), "white")
    for position, tile in enumerate(examples):
        patch, square = divmod(int(tiles.square[tile]), SQUARES_PER_PATCH)
        square_row, square_column = divmod(square, SQUARES_PER_SIDE)
        top = square_row * view.size // SQUARES_PER_SIDE
        left = square_column * view.size // SQUARES_PER_SIDE
        patch_pixels = read_patch(int(first_patches[tiles.image[tile]]) + patch)
        tile_pixels = patch_pixels[top : top + tile_px, left : left + tile_px]
        example = Image.fromarray(resize_pixels(tile_pixels, EXAMPLE_PX, EXAMPLE_PX))
        row, column = divmod(position, SHEET_COLUMNS)
        sheet.paste(example, (column * cell_px, row * cell_px))
    return sheet
