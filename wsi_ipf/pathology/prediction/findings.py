"""`findings predict`: mapping new slides with a findings model."""

from pathlib import Path
from typing import Any

from wsi_ipf.core.progress import SILENT, Reporter, pluralise
from wsi_ipf.experiment.backbones import check_custom_network
from wsi_ipf.experiment.leak_guard import unchecked_leak_caveats
from wsi_ipf.experiment.publisher import STORE_DIR, open_publisher
from wsi_ipf.experiment.results import (
    CASES_CSV,
    OVERLAYS_DIR,
    SLIDES_CSV,
    Results,
    add_caveat_column,
    add_seen_column,
    write_tables,
)
from wsi_ipf.pathology.cohort.inputs import InputPaths
from wsi_ipf.pathology.findings.maps import MappedImage, share_tables, write_maps
from wsi_ipf.pathology.findings.model import FindingsModel
from wsi_ipf.pathology.overlay.scores import case_caveat
from wsi_ipf.pathology.prediction.inputs import (
    require_cut_alike,
    require_like_training,
    result_store_updater,
    tile_for_model,
)
from wsi_ipf.pathology.squares.classifier import map_new_images
from wsi_ipf.pathology.store.cases import CaseCoverage
from wsi_ipf.workflow.machines import Devices, Machines

RESULT_NAMES = (SLIDES_CSV, CASES_CSV, OVERLAYS_DIR)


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
    """Map slides, and give each finding's share and area. `tiling` are the options of `tile`."""
    trained, output, device = FindingsModel.open(model), Path(output), Machines.select(devices).devices[0]
    marks = (*trained.job.marks, *unchecked_leak_caveats(trained.artifact.lineage))
    with open_publisher(output, "findings prediction", RESULT_NAMES, reporter, scratch=[STORE_DIR]) as publisher:
        check_custom_network(trained.job.backbone, trained.path, publisher.reporter.say)
        tiled = tile_for_model(trained, inputs, result_store_updater(publisher), False, publisher.reporter, **tiling)
        view, lineage = tiled.store.view(), trained.artifact.lineage
        require_cut_alike(trained, tiled.store, tiling)
        require_like_training(trained, view, whole_slide, tiling.get("patch_um"))
        seen = {case: lineage.match(part.lineage) or "no" for case, part in view.by_case().items()}
        with publisher.reporter.track(f"Mapping {pluralise(len(view), 'patch')}") as update:
            images = [
                MappedImage(
                    tiled.store, entry, trained.findings, calls, case_caveat({"seen_in_training": seen[entry.case]})
                )
                for entry, calls in map_new_images(trained.path, trained.job.backbone.encoder, view, device, update)
            ]
        tables = add_seen_column(share_tables(images), seen)
        tables["cases"] = CaseCoverage(tiled.store).annotate_cases(tables["cases"])
        write_tables(publisher.stage, tables | {"cases": add_caveat_column(tables["cases"], marks)})
        write_maps(publisher, images, marks)
        publisher.publish()
    return Results(output, tables, None, tiled.problems, marks)
