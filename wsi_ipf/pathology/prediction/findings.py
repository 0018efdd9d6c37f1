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
from wsi_ipf.pathology.prediction.inputs import seen_in_training, tile_for_prediction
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
    """Map the findings on new slides, and give each finding's share and area.

    Args:
        model: The folder of a model from `study_findings`.
        inputs: Slides, patches, folders, cohort tables or stores.
        output: The folder for the tables and maps. Earlier results there are moved aside.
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
    caveat_keys = (*findings_model.job.marks, *unchecked_leak_caveats(findings_model.artifact.lineage))
    with open_publisher(output, "findings prediction", RESULT_NAMES, reporter, scratch=[STORE_DIR]) as publisher:
        check_custom_network(backbone, findings_model.path, publisher.reporter.say)
        tiled = tile_for_prediction(findings_model, inputs, publisher, tiling, whole_slide=whole_slide)
        view = tiled.store.view()
        seen = seen_in_training(findings_model, view)
        images = []
        with publisher.reporter.track(f"Mapping {pluralise(len(view), 'patch')}") as progress:
            for entry, labels in map_new_images(findings_model.path, backbone.encoder, view, device, progress):
                caveat = case_caveat({"seen_in_training": seen[entry.case]})
                images.append(MappedImage(tiled.store, entry, findings_model.findings, labels, caveat))
        tables = add_seen_column(share_tables(images), seen)
        tables["cases"] = CaseCoverage(tiled.store).annotate_cases(tables["cases"])
        write_tables(publisher.stage, tables | {"cases": add_caveat_column(tables["cases"], caveat_keys)})
        write_maps(publisher, images, caveat_keys)
        publisher.publish()
    return Results(output, tables, None, tiled.problems, caveat_keys)
