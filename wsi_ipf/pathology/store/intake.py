"""Deciding whether each image is a slide or a ready-made patch, and at what scale."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from wsi_ipf.core.digests import pixel_digest
from wsi_ipf.core.errors import SlideError
from wsi_ipf.core.progress import counted
from wsi_ipf.core.threads import Workers
from wsi_ipf.pathology.cohort.sources import Inspection, Source, inspect
from wsi_ipf.pathology.cohort.table import Row
from wsi_ipf.pathology.slides.image_reader import read_image
from wsi_ipf.pathology.slides.settings import TileSettings
from wsi_ipf.pathology.store.sidecar import Sidecar, sidecar_of
from wsi_ipf.pathology.store.views import same_scale
from wsi_ipf.workflow.machines import Scheduler


@dataclass(frozen=True)
class Reading:
    """The options of a command that tiles, other than the settings that its store records."""

    mpp: float | None = None
    roi: Path | str | None = None
    scene: int | None = None
    workers: int | None = None
    scheduler: Scheduler = None


def take_in(rows: Sequence[Row], settings: TileSettings, mpp: float | None, workers: Workers) -> Inspection:
    """Open every image. `mpp` serves those whose scale neither their table, their file nor their export gives."""
    if settings.patch_px:  # it is the way to cut a TIFF slide that has no pixel size
        rows = [replace(row, tiff_patch=False) for row in rows]
    sidecars = cache(Sidecar.read)
    exported_um = {row: _exported_um(row.path, sidecars) for row in rows if row.ready_made}
    unscaled = {row for row, width in exported_um.items() if width is None}
    inspection = inspect([replace(row, mpp=mpp) if row in unscaled else row for row in rows], settings, workers, mpp)
    inspection.sources = [replace(source, exported_um=exported_um.get(source.row)) for source in inspection.sources]
    if mpp:
        inspection.notices += _use_of_mpp(mpp, inspection.sources, len(unscaled))
    inspection.notices += [
        f"{source.row.path}: using the table's {source.mpp} µm per pixel; the slide records {source.recorded_mpp}."
        for source in inspection.sources
        if source.mpp and source.recorded_mpp and not same_scale(source.mpp, source.recorded_mpp)
    ]
    return inspection


def _exported_um(path: Path, sidecars: Callable[[Path], Sidecar]) -> float | None:
    if not (found := sidecar_of(path)):
        return None
    sidecar, name = sidecars(found), path.resolve().relative_to(found.parent)
    try:
        origin = sidecar.origin(name, "") or sidecar.origin(name, pixel_digest(read_image(path)[0]))
    except SlideError:
        return None  # it is named when it is inspected or cut
    return origin.patch_um if origin else None


def _use_of_mpp(mpp: float, sources: Sequence[Source], pictures: int) -> list[str]:
    notices = []
    if pictures:
        notices.append(
            f"With --mpp, {counted(pictures, 'picture')} will be cut as slides at {mpp} µm per pixel. "
            "Leave it out for ready-made patches."
        )
    if own := [source.row.path.name for source in sources if source.mpp != mpp]:
        notices.append(
            f"--mpp {mpp} is ignored for {counted(len(own), 'image')} whose scale is known, such as {own[0]}. "
            "To override what a slide records, use a table's `mpp` column."
        )
    return notices
