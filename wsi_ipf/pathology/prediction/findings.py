"""`findings predict`: mapping new slides with a findings model."""

from pathlib import Path
from typing import Any

from wsi_ipf.core.progress import SILENT, Reporter, counted
from wsi_ipf.experiment.backbones import check_registered
from wsi_ipf.experiment.guard import unchecked_marks
from wsi_ipf.experiment.publishing import publishing
from wsi_ipf.experiment.results import CASES, OVERLAYS, Results, with_note, with_seen, write_tables
from wsi_ipf.pathology.cohort.inputs import Paths
from wsi_ipf.pathology.findings import mapped
from wsi_ipf.pathology.findings.inputs import STORE
from wsi_ipf.pathology.findings.mapped import MappedImage, share_tables
from wsi_ipf.pathology.findings.maps import write_maps
from wsi_ipf.pathology.findings.record import FindingsModel
from wsi_ipf.pathology.overlay.scored import caveat
from wsi_ipf.pathology.prediction.inputs import ResultStore, require_cut_alike, require_like_training, tile_for
from wsi_ipf.pathology.squares.finder import map_new_images
from wsi_ipf.pathology.store.coverage import Coverage
from wsi_ipf.workflow.machines import Devices, Machines

RESULT_NAMES = (f"{mapped.SLIDES}.csv", CASES, OVERLAYS)


def predict_findings(
    model: Path | str,
    inputs: Paths,
    output: Path | str,
    *,
    whole_slide: bool = False,
    devices: Devices = None,
    reporter: Reporter = SILENT,
    **tiling: Any,
) -> Results:
    """Map slides, and give each finding's share and area. `tiling` are the options of `tile`."""
    trained, output, device = FindingsModel.open(model), Path(output), Machines.chosen(devices).devices[0]
    marks = (*trained.job.marks, *unchecked_marks(trained.artifact.lineage))
    with publishing(output, "findings prediction", RESULT_NAMES, reporter, scratch=[STORE]) as publisher:
        check_registered(trained.job.backbone, trained.path, publisher.reporter.say)
        own_store = ResultStore(output / STORE)
        tiled = tile_for(trained, inputs, own_store.update, False, publisher.reporter, **tiling)
        view, lineage = tiled.store.view(), trained.artifact.lineage
        require_cut_alike(trained, tiled.store, tiling)
        require_like_training(trained, view, whole_slide, tiling.get("patch_um"))
        seen = {case: lineage.match(part.lineage) or "no" for case, part in view.by_case().items()}
        with publisher.reporter.working(f"Mapping {counted(len(view), 'patch')}") as update:
            images = [
                MappedImage(tiled.store, entry, trained.findings, calls, caveat({"seen_in_training": seen[entry.case]}))
                for entry, calls in map_new_images(trained.path, trained.job.backbone.encoder, view, device, update)
            ]
        tables = with_seen(share_tables(images), seen)
        tables[mapped.CASES] = Coverage(tiled.store).noted_in(tables[mapped.CASES])
        write_tables(publisher.stage, tables | {mapped.CASES: with_note(tables[mapped.CASES], marks)})
        write_maps(publisher, images, marks)
        publisher.publish()
        own_store.commit()
    return Results(output, tables, None, tiled.failures + tiled.empty, marks)
