"""`findings predict`: mapping new slides with a findings model."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from wsi_ipf.core.progress import SILENT, ProgressCallback, Reporter, pluralise
from wsi_ipf.experiment.backbones import check_custom_network
from wsi_ipf.experiment.caveats import caveats_on_new_input
from wsi_ipf.experiment.leak_guard import unchecked_leak_caveats
from wsi_ipf.experiment.pages import render_page
from wsi_ipf.experiment.publisher import STORE_DIR, open_publisher
from wsi_ipf.experiment.results import (
    CASES_CSV,
    OVERLAYS_DIR,
    REPORT_HTML,
    SLIDES_CSV,
    Results,
    add_caveat_column,
    add_seen_column,
    write_tables,
    yes_or_no,
)
from wsi_ipf.pathology.cohort.inputs import InputPaths
from wsi_ipf.pathology.findings.features import patch_features
from wsi_ipf.pathology.findings.maps import MappedImage, share_tables, write_maps_for_report
from wsi_ipf.pathology.findings.model import UNCLIPPED_WARNING, FindingsModel
from wsi_ipf.pathology.overlay.scores import case_caveat
from wsi_ipf.pathology.prediction.inputs import seen_in_training, tile_for_prediction
from wsi_ipf.pathology.squares.classifier import SquareClassifier, encode_new_images
from wsi_ipf.pathology.squares.grid import MAP_CELLS_PER_SIDE, ImageSquares
from wsi_ipf.pathology.store import Store, View
from wsi_ipf.pathology.store.cases import CaseCoverage
from wsi_ipf.workflow.machines import Devices, Machines

RESULT_NAMES = (SLIDES_CSV, CASES_CSV, OVERLAYS_DIR, REPORT_HTML)


def predict_findings(
    model: Path | str,
    inputs: InputPaths,
    output: Path | str,
    *,
    whole_slide: bool = False,
    devices: Devices = None,
    reporter: Reporter = SILENT,
    **tiling: Any,
) -> Results:
    """Map the findings on new slides, and give each finding's share and area, and warn of unfamiliar tissue.

    Args:
        model: The folder of a model from `study_findings`.
        inputs: Slides, patches, folders, cohort tables or stores.
        output: The folder for the tables, the maps and the report. Earlier results there are moved aside.
        whole_slide: Whether to map all tissue, although the model was trained inside regions.
        devices: The devices to choose from, of which the first is used. None chooses one.
        reporter: Where progress is shown.
        **tiling: `mpp`, `roi`, `scene`, `workers` and the settings of `tile`, as `predict` describes them.

    Returns:
        The shares and areas of `slides` and `cases` as data frames, and the `failures`.

    Raises:
        InputError: If the input does not suit the model, or none of it can be mapped.
    """
    findings_model = FindingsModel.open(model)
    output = Path(output)
    device = Machines.select(devices).devices[0]
    backbone = findings_model.job.backbone
    leak_caveats = unchecked_leak_caveats(findings_model.artifact.lineage)
    caveat_keys = (*caveats_on_new_input(findings_model.job.marks), *leak_caveats)
    with open_publisher(output, "findings prediction", RESULT_NAMES, reporter, scratch=[STORE_DIR]) as publisher:
        check_custom_network(backbone, findings_model.path, publisher.reporter.say)
        tiled = tile_for_prediction(findings_model, inputs, publisher, tiling, whole_slide=whole_slide)
        view = tiled.store.view()
        with publisher.reporter.track(f"Mapping {pluralise(len(view), 'patch')}") as progress:
            images, distances = _map_images(findings_model, tiled.store, device, progress)
        tables = add_seen_column(share_tables(images), seen_in_training(findings_model, view))
        slide_distances = tables["slides"]["slide"].map(distances)
        tables["slides"] = _add_distances(tables["slides"], slide_distances)
        case_distances = _case_distances(view, distances)
        mapped_cases = _add_distances(tables["cases"], tables["cases"]["case"].map(case_distances))
        tables["cases"] = CaseCoverage(tiled.store).annotate_cases(mapped_cases)
        write_tables(publisher.stage, tables | {"cases": add_caveat_column(tables["cases"], caveat_keys)})

        slide_caveats = {row["slide"]: case_caveat(row) for row in tables["slides"].to_dict("records")}
        images = [replace(image, warning=slide_caveats[image.entry.name]) for image in images]
        warnings = [] if findings_model.job.clipped else [UNCLIPPED_WARNING]
        for warning in warnings:
            publisher.reporter.say(warning)
        render_page(
            "findings_prediction.html",
            publisher.stage / REPORT_HTML,
            model=findings_model,
            evidence=findings_model.evidence,
            caveat_keys=caveat_keys,
            warnings=warnings,
            caveats={row["case"]: case_caveat(row) for row in mapped_cases.to_dict("records")},
            **write_maps_for_report(publisher, images, mapped_cases, caveat_keys),
        )
        publisher.publish()
    return Results(output, tables, None, tiled.problems, caveat_keys)


def _map_images(
    model: FindingsModel, store: Store, device: str, progress: ProgressCallback
) -> tuple[list[MappedImage], dict[str, float]]:
    """Return the mapped images, and by name each one's distance from the training patches, or NaN if it has none."""
    classifier = SquareClassifier.load(model.path)
    reference = model.load_reference()
    unlearned = model.unlearned(model.findings)
    images = []
    distances = {}
    for entry, batches in encode_new_images(model.path, model.job.backbone.encoder, store.view(), device, progress):
        features = list(batches)
        labels = classifier.predict(store, entry, features, MAP_CELLS_PER_SIDE)
        images.append(MappedImage(store, entry, model.findings, labels, unlearned))
        patches = patch_features(ImageSquares(store, entry), features)
        distances[entry.name] = reference.distance(torch.from_numpy(patches)) if reference and len(patches) else np.nan
    return images, distances


def _case_distances(view: View, distances: Mapping[str, float]) -> dict[str, float]:
    """Return each case's distance: that of its furthest slide, as one of another stain spoils the case's shares.

    A case's ready-made patches count together, by their median, as a slide's patches do.
    """
    groups = [(entry.case, entry.name if entry.kind == "slide" else "") for entry in view.entries]
    by_image = pd.Series([distances[entry.name] for entry in view.entries], pd.MultiIndex.from_tuples(groups))
    by_case = by_image.groupby(level=[0, 1]).median().groupby(level=0).max()
    return {str(case): distance for case, distance in by_case.items()}


def _add_distances(table: pd.DataFrame, distances: "pd.Series[float]") -> pd.DataFrame:
    """Return the table with the columns `distance` and `far_from_training`, as `predict` writes them."""
    is_far = (distances > 1).map(yes_or_no).where(distances.notna(), "unknown")
    return table.assign(distance=distances.round(3), far_from_training=is_far)
