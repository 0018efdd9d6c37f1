"""`findings discover`: clusters of like tissue, for a pathologist to name."""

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
from wsi_ipf.pathology.findings.clusters import (
    DISCOVERY_KIND,
    MEMBERS,
    NAMES_TABLE,
    ClusteredTiles,
    ClusterJob,
    cluster_task,
    run_stamp,
)
from wsi_ipf.pathology.findings.features import sample_evenly_by_case, squares_task
from wsi_ipf.pathology.findings.outlines import image_digest
from wsi_ipf.pathology.findings.request import FindingsRequest
from wsi_ipf.pathology.slides.canvas import resize_pixels
from wsi_ipf.pathology.squares.grid import SQUARES_PER_PATCH, SQUARES_PER_SIDE
from wsi_ipf.pathology.store import Store, View
from wsi_ipf.pathology.store.tiling import Tiled
from wsi_ipf.pathology.store.uniformity import training_problems
from wsi_ipf.workflow.artifact_cache import ArtifactCache
from wsi_ipf.workflow.artifacts import Artifact
from wsi_ipf.workflow.machines import Machines
from wsi_ipf.workflow.progress_file import WORK_DIR
from wsi_ipf.workflow.runner import open_runner

PAGE, TILE_TABLE = "clusters.html", "tiles.csv"
MAX_CLUSTERS, SPLITS = 200, (1, 2, 4)
SHEET_COLUMNS, SHEET_ROWS, EXAMPLE_PX, GAP_PX = 8, 3, 128, 4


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

    A patch is `split` tiles across. `arguments` are `backbone`, `preset`, `config`, keys of the settings file, and the
    options that `Request` lists.
    """
    if not 2 <= clusters <= MAX_CLUSTERS or split not in SPLITS:
        raise InputError(f"Give --clusters from 2 to {MAX_CLUSTERS}, and --split of 1, 2 or 4.")
    request = FindingsRequest.of(output, arguments)
    rows, stores = resolve_inputs(inputs, reporter)
    inspection, problems = request.inspect(rows)
    raise_if_problems(problems, "The input")
    machines, backbone = Machines.select(request.devices, request.scheduler), request.backbone()
    results = (NAMES_TABLE, TILE_TABLE, MEMBERS, PAGE)
    with open_publisher(request.output, DISCOVERY_KIND, results, reporter, scratch=(STORE_DIR, WORK_DIR)) as publisher:
        if len(stores) == 1 and not rows:
            tiled = Tiled(Store.open(stores[0]), [], [])
        else:
            tiled = request.tile(publisher, inspection, stores)
        view, artifact_cache = tiled.store.view(), ArtifactCache(request.output / WORK_DIR, publisher.reporter)
        raise_if_problems(training_problems(view), "The input")
        assert tiled.store.artifact
        squares = squares_task(tiled.store.artifact, backbone, request.recipe.findings.input_px)
        task = cluster_task(squares, ClusterJob(clusters=clusters, split=split), request.recipe.seed)
        with open_runner(artifact_cache, machines) as runner:
            runner.run([task])
        tables = _publish(publisher, artifact_cache.result(task), view, split, request.recipe.caveat_keys)
    return Results(request.output, tables, None, tiled.problems, request.recipe.caveat_keys)


def _publish(
    publisher: Publisher, clusters: Artifact, view: View, split: int, caveat_keys: tuple[str, ...]
) -> dict[str, pd.DataFrame]:
    tiles = ClusteredTiles.read(clusters)
    images = pd.DataFrame([(e.case, e.name, image_digest(e)) for e in view.entries], columns=["case", "slide", "image"])
    places: dict[str, Any] = {"x": tiles.x, "y": tiles.y, "size": tiles.size, "cluster": tiles.cluster}
    members = images.iloc[tiles.image].reset_index(drop=True).assign(**places)
    tables = {"clusters": _summary(members, run_stamp(clusters.key)), "tiles": members.drop(columns="image")}
    write_tables(publisher.stage, tables)
    np.savez_compressed(publisher.stage / MEMBERS, image=members["image"].to_numpy(str), **places)
    random, cases, sheets = np.random.default_rng(0), members["case"].to_numpy(str), {}
    for number in tables["clusters"]["cluster"]:
        own = np.flatnonzero(tiles.cluster == number)
        shown = own[sample_evenly_by_case(cases[own], SHEET_COLUMNS * SHEET_ROWS, random)]
        sheets[number] = image_data_url(_sheet(view, tiles, shown, split), "jpeg")
    tile_um = view.patch_um and view.patch_um / split
    listed = tables["clusters"].to_dict("records")
    render_page(PAGE, publisher.stage / PAGE, clusters=listed, sheets=sheets, caveat_keys=caveat_keys, tile_um=tile_um)
    if _names_these(publisher.folder / NAMES_TABLE, clusters):
        shutil.copyfile(publisher.folder / NAMES_TABLE, publisher.stage / NAMES_TABLE)
    publisher.publish(clusters.key, clusters.settings, clusters.lineage)
    return tables


def _names_these(table: Path, clusters: Artifact) -> bool:
    """If so, it may hold hours of work, and stays as it is."""
    return table.is_file() and Artifact.open(table.parent).key == clusters.key


def _summary(members: pd.DataFrame, stamp: str) -> pd.DataFrame:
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


def _sheet(view: View, tiles: ClusteredTiles, shown: Ints, split: int) -> Image.Image:
    step, read = EXAMPLE_PX + GAP_PX, view.reader()
    starts = np.cumsum([0, *(entry.count for entry in view.entries)])
    sheet = Image.new("RGB", (SHEET_COLUMNS * step, -(-len(shown) // SHEET_COLUMNS) * step), "white")
    for place, tile in enumerate(shown):
        patch, square = divmod(int(tiles.square[tile]), SQUARES_PER_PATCH)
        top, left = (part * view.size // SQUARES_PER_SIDE for part in divmod(square, SQUARES_PER_SIDE))
        pixels = read(int(starts[tiles.image[tile]]) + patch)[top:, left:][: view.size // split, : view.size // split]
        row, column = divmod(place, SHEET_COLUMNS)
        sheet.paste(Image.fromarray(resize_pixels(pixels, EXAMPLE_PX, EXAMPLE_PX)), (column * step, row * step))
    return sheet
