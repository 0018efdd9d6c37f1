"""Making the part for a slide, or for a case's ready-made patches. A part that is already there is reused."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from wsi_ipf.core.arrays import Pixels
from wsi_ipf.core.digests import digest, pixel_digest
from wsi_ipf.core.errors import SlideError
from wsi_ipf.core.files import file_bytes
from wsi_ipf.core.threads import Workers
from wsi_ipf.pathology.cohort.sources import Failure, Source
from wsi_ipf.pathology.slides.canvas import resized
from wsi_ipf.pathology.slides.formats import IMAGE_SUFFIXES, open_slide
from wsi_ipf.pathology.slides.image_reader import read_image
from wsi_ipf.pathology.slides.settings import TileSettings
from wsi_ipf.pathology.slides.tiler import CellStatus, Patch, Tiler
from wsi_ipf.pathology.slides.tissue import focus_score, stained_share
from wsi_ipf.pathology.store import feature_parts
from wsi_ipf.pathology.store.feature_intake import FeatureSource
from wsi_ipf.pathology.store.fingerprints import overview_fingerprints
from wsi_ipf.pathology.store.index import Entry, lineage_name
from wsi_ipf.pathology.store.parts import read_records, write_pixels, write_records
from wsi_ipf.pathology.store.quality import write_pictures
from wsi_ipf.pathology.store.sidecar import SIDECAR, SYNTHETIC_MARK, Sidecar, sidecar_of
from wsi_ipf.workflow.folders import building
from wsi_ipf.workflow.likeness.fingerprints import patch_fingerprint
from wsi_ipf.workflow.lineage import Lineage
from wsi_ipf.workflow.machines import require_shared

# Raise one when the same input would give other patches. A store whose patches stay the same keeps its key.
VERSION = 3  # of slides
READY_MADE_VERSION = 2


def cut_slide(parts: Path, settings: TileSettings, source: Source) -> None:
    """On a cluster's worker."""
    require_shared(parts.parent, source.row.path)
    with Workers() as workers:
        Cutter(parts, settings, workers).slide(source)


def is_recoloured(source: Source, settings: TileSettings) -> bool:
    """The colour policy is part of a key only where it can show."""
    return source.row.path.suffix.lower() == ".czi" and settings.czi_colour == "displayed"


class Cutter:
    """Returns entries that still lack a name, and collects the failures of single images."""

    def __init__(self, parts: Path, settings: TileSettings, workers: Workers) -> None:
        self.parts, self.settings, self.workers = parts, settings, workers
        self.failed: list[Failure] = []
        self.inherited: dict[str, Lineage] = {}
        self._sidecar = cache(Sidecar.read)

    def slide(self, source: Source) -> list[Entry]:
        regions = source.regions and source.regions.wkb_hex
        settings = self.settings.model_dump(exclude=None if is_recoloured(source, self.settings) else {"czi_colour"})
        key = digest(VERSION, settings, source.digests, source.modified, source.mpp, regions)
        try:
            facts = self._part(key, lambda folder: self._write_slide(folder, source))
            # An exported patch is still that patch when it is given a pixel size.
            origin = self._origin(source.row.path, facts["image"]) if facts["image"] else {}
        except SlideError as error:
            self.failed.append(Failure(source.row, str(error)))
            return []
        measured_um = source.mpp and round(source.mpp * source.cell_px, 3)
        patch_um = measured_um if self.settings.patch_px else self.settings.patch_um
        contents = (*source.digests, facts["image"]["pixels"]) if facts["image"] else source.digests
        known = origin | {"sources": contents, "patch_um": patch_um, "in_regions": source.regions is not None}
        return [_entry(source, "slide", key, 0, len(facts["patches"]["digest"]), **known)]

    def patches(self, sources: Sequence[Source]) -> list[Entry]:
        key = digest(READY_MADE_VERSION, self.settings.size, [source.digests for source in sources])
        facts = self._part(key, lambda folder: self._write_patches(folder, sources))
        entries = []
        for source, image in zip(sources, facts["images"], strict=True):
            try:
                if "failure" in image:
                    raise SlideError(f"{source.row.path}{image['failure']}")
                origin = self._origin(source.row.path, image)
            except SlideError as error:
                self.failed.append(Failure(source.row, str(error)))
                continue
            contents = (*source.digests, image["pixels"])
            entries.append(_entry(source, "patch", key, image["index"], 1, sources=contents, **origin))
        return entries

    def features(self, source: FeatureSource) -> list[Entry]:
        key = feature_parts.part_key(source)
        try:
            facts = self._part(key, lambda folder: feature_parts.write_part(folder, source, self.workers))
        except SlideError as error:
            self.failed.append(Failure(source.row, str(error)))
            return []
        lineage, count, file = Lineage.from_json(facts["lineage"]), len(facts["patches"]["x"]), source.file
        self.inherited[lineage_name(lineage)] = lineage
        known = {
            "sources": (facts["content"], *(source.slide.digests if source.slide else ())) if count else (),
            "inherited": lineage_name(lineage),
            "patch_um": file.space.patch_um,
            "in_regions": source.regions is not None or (file.origin.in_regions if file.origin else False),
        }
        return [_entry(source, "slide", key, 0, count, features=file.space, **known)]

    def _part(self, key: str, write: Callable[[Path], None]) -> dict[str, Any]:
        if not (self.parts / key).exists():
            with building(self.parts / key, key) as folder:
                write(folder)
        return read_records(self.parts / key)

    def _write_slide(self, folder: Path, source: Source) -> None:
        cuttings: list[str | None] = []

        def fingerprinted(patch: Patch) -> Patch:
            cuttings.append(patch_fingerprint(patch.pixels))
            return patch

        with open_slide(source.row.path, source.row.scene, self.settings.czi_colour) as slide:
            tiler = Tiler(slide, source.cell_px, source.mpp, source.regions, self.settings, self.workers)
            survey = tiler.survey
            kept = int((survey.statuses == CellStatus.KEPT).sum())
            columns = write_pixels(folder, map(fingerprinted, tiler.patches()), kept, self.settings.size)
            fingerprints = overview_fingerprints(slide, survey.overview, survey.downsample, len(survey.statuses))
        counts = np.bincount(survey.statuses, minlength=len(CellStatus))
        write_records(
            folder,
            columns,
            width=slide.width,
            height=slide.height,
            mpp=source.mpp,
            file_bytes=file_bytes(source.row.path),
            scenes={scene: slide.scenes[scene] for scene in slide.scenes_shown},
            regions=[ring.round().astype(int).tolist() for ring in survey.outlines()],
            image=_identity(*read_image(slide.path)) if slide.path.suffix.lower() in IMAGE_SUFFIXES else None,
            threshold=survey.threshold,
            cells={status.name.lower(): int(counts[status]) for status in CellStatus},
            **write_pictures(folder, survey),
            fingerprints=fingerprints,
            cuttings=cuttings,
        )

    def _write_patches(self, folder: Path, sources: Sequence[Source]) -> None:
        size = self.settings.size
        images: list[dict[str, Any]] = []
        fingerprints: list[str | None] = []

        def read(source: Source) -> tuple[Patch | None, str | None, dict[str, Any]]:
            try:
                original, text = read_image(source.row.path)
            except SlideError as error:
                return None, None, {"failure": str(error).removeprefix(str(source.row.path))}
            pixels = resized(original, size, size)
            patch = Patch(pixels, pixel_digest(pixels), stained_share(pixels), focus_score(pixels))
            return patch, patch_fingerprint(original), _identity(original, text)

        def readable() -> Iterator[Patch]:
            for patch, fingerprint, image in self.workers.stream(read, sources):
                images.append(image | {"index": len(fingerprints)})
                if patch:
                    fingerprints.append(fingerprint)
                    yield patch

        columns = write_pixels(folder, readable(), len(sources), size)
        write_records(folder, columns, images=images, fingerprints=fingerprints)

    def _origin(self, path: Path, image: dict[str, Any]) -> dict[str, Any]:
        if found := sidecar_of(path):
            sidecar = self._sidecar(found)
            if origin := sidecar.origin(path.resolve().relative_to(found.parent), image["pixels"]):
                self.inherited[origin.lineage] = sidecar.lineages[origin.lineage]
                known = {"synthetic": origin.synthetic, "patch_um": origin.patch_um, "in_regions": origin.in_regions}
                return known | {"inherited": origin.lineage}
        if image["marked"]:
            raise SlideError(
                f"{path}: is synthetic, and the {SIDECAR} that says which cases shaped it is gone. "
                "Put that file back in the image's folder or the one above."
            )
        return {}


def _identity(pixels: Pixels, text: dict[str, str]) -> dict[str, Any]:
    return {"pixels": pixel_digest(pixels), "marked": SYNTHETIC_MARK in text.items()}


def _entry(source: Source, kind: Any, part: str, start: int, count: int, **facts: Any) -> Entry:
    row = source.row
    facts |= {"path": str(row.path.resolve()), "scene": row.scene, "site": row.site, "fold": row.fold}
    return Entry(row.path.stem, row.case, row.label, kind, part, start, count, **facts)
