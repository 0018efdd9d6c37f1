"""The writer of a store's parts, from slides, ready-made patches, feature files or another store."""

import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from wsi_ipf.core.arrays import Pixels
from wsi_ipf.core.digests import digest, pixel_digest
from wsi_ipf.core.errors import Problem, SlideError, as_problem
from wsi_ipf.core.files import file_size
from wsi_ipf.core.progress import Reporter, pluralise
from wsi_ipf.core.threads import ThreadPool
from wsi_ipf.pathology.cohort.sources import ImageFailure, InspectedImage
from wsi_ipf.pathology.slides.canvas import resize_pixels
from wsi_ipf.pathology.slides.formats import IMAGE_SUFFIXES, open_slide
from wsi_ipf.pathology.slides.image_reader import read_image
from wsi_ipf.pathology.slides.settings import TileSettings
from wsi_ipf.pathology.slides.tiler import CellStatus, Patch, Tiler
from wsi_ipf.pathology.slides.tissue import focus_score, tissue_fraction
from wsi_ipf.pathology.store import feature_parts
from wsi_ipf.pathology.store.index import PARTS_FOLDER, Entry, lineage_name
from wsi_ipf.pathology.store.inspection import FeatureSource
from wsi_ipf.pathology.store.parts import (
    is_unlocked,
    overview_fingerprints,
    read_part_metadata,
    write_part_metadata,
    write_pixels,
)
from wsi_ipf.pathology.store.quality import write_overviews
from wsi_ipf.pathology.store.sidecar import SIDECAR_FILE, SYNTHETIC_PNG_TAG, ExportSidecar, find_sidecar
from wsi_ipf.pathology.store.views import Store
from wsi_ipf.workflow.folders import build_folder
from wsi_ipf.workflow.lineage import Lineage
from wsi_ipf.workflow.machines import DaskScheduler, Machines, require_shared_paths
from wsi_ipf.workflow.near_duplicates.fingerprints import patch_fingerprint

# Raise one when the same input would give other patches. A store whose patches stay the same keeps its key.
SLIDE_PART_VERSION = 3  # of slides
READY_MADE_PART_VERSION = 2

IMAGES_PER_PART = 1024


def write_slide_part(parts: Path, settings: TileSettings, source: InspectedImage) -> None:
    """On a cluster's worker."""
    require_shared_paths(parts.parent, source.row.path)
    with ThreadPool() as workers:
        PartWriter(parts, settings, workers).add_slide(source)


def is_recoloured(source: InspectedImage, settings: TileSettings) -> bool:
    """The colour policy is part of a key only where it can show."""
    return source.row.path.suffix.lower() == ".czi" and settings.czi_colour == "displayed"


class PartWriter:
    """Returns entries that still lack a name, and collects the failures of single images."""

    def __init__(self, parts: Path, settings: TileSettings, workers: ThreadPool) -> None:
        self.parts, self.settings, self.workers = parts, settings, workers
        self.failed: list[ImageFailure] = []
        self.inherited: dict[str, Lineage] = {}
        self._sidecar = cache(ExportSidecar.read)

    def add_slide(self, source: InspectedImage) -> list[Entry]:
        regions = source.regions and source.regions.wkb_hex
        settings = self.settings.model_dump(exclude=None if is_recoloured(source, self.settings) else {"czi_colour"})
        key = digest(SLIDE_PART_VERSION, settings, source.digests, source.modified, source.mpp, regions)
        try:
            facts = self._part(key, lambda folder: self._write_slide(folder, source))
            # An exported patch is still that patch when it is given a pixel size.
            origin = self._origin(source.row.path, facts["image"]) if facts["image"] else {}
        except SlideError as error:
            self.failed.append(ImageFailure(source.row, as_problem(error)))
            return []
        measured_um = source.mpp and round(source.mpp * source.cell_px, 3)
        patch_um = measured_um if self.settings.patch_px else self.settings.patch_um
        contents = (*source.digests, facts["image"]["pixels"]) if facts["image"] else source.digests
        known = origin | {"sources": contents, "patch_um": patch_um, "in_regions": source.regions is not None}
        return [_entry(source, "slide", key, 0, len(facts["patches"]["digest"]), **known)]

    def add_patches(self, sources: Sequence[InspectedImage]) -> list[Entry]:
        key = digest(READY_MADE_PART_VERSION, self.settings.size, [source.digests for source in sources])
        facts = self._part(key, lambda folder: self._write_patches(folder, sources))
        entries = []
        for source, image in zip(sources, facts["images"], strict=True):
            try:
                if "failure" in image:
                    read_image(source.row.path)  # a part keeps only the text, so this raises the whole problem again
                    raise SlideError(str(source.row.path) + image["failure"])
                origin = self._origin(source.row.path, image)
            except SlideError as error:
                self.failed.append(ImageFailure(source.row, as_problem(error)))
                continue
            contents = (*source.digests, image["pixels"])
            entries.append(_entry(source, "patch", key, image["index"], 1, sources=contents, **origin))
        return entries

    def add_features(self, source: FeatureSource) -> list[Entry]:
        key = feature_parts.feature_part_key(source)
        try:
            facts = self._part(key, lambda folder: feature_parts.write_feature_part(folder, source, self.workers))
        except SlideError as error:
            self.failed.append(ImageFailure(source.row, as_problem(error)))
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
            with build_folder(self.parts / key, key) as folder:
                write(folder)
        return read_part_metadata(self.parts / key)

    def _write_slide(self, folder: Path, source: InspectedImage) -> None:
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
        write_part_metadata(
            folder,
            columns,
            width=slide.width,
            height=slide.height,
            mpp=source.mpp,
            file_bytes=file_size(source.row.path),
            scenes={scene: slide.scenes[scene] for scene in slide.selected_scenes},
            regions=[ring.round().astype(int).tolist() for ring in survey.outlines()],
            image=_identity(*read_image(slide.path)) if slide.path.suffix.lower() in IMAGE_SUFFIXES else None,
            threshold=survey.threshold,
            cells={status.name.lower(): int(counts[status]) for status in CellStatus},
            **write_overviews(folder, survey),
            fingerprints=fingerprints,
            cuttings=cuttings,
        )

    def _write_patches(self, folder: Path, sources: Sequence[InspectedImage]) -> None:
        size = self.settings.size
        images: list[dict[str, Any]] = []
        fingerprints: list[str | None] = []

        def read(source: InspectedImage) -> tuple[Patch | None, str | None, dict[str, Any]]:
            try:
                original, text = read_image(source.row.path)
            except SlideError as error:
                return None, None, {"failure": f": {replace(as_problem(error), place=None)}"}
            pixels = resize_pixels(original, size, size)
            patch = Patch(pixels, pixel_digest(pixels), tissue_fraction(pixels), focus_score(pixels))
            return patch, patch_fingerprint(original), _identity(original, text)

        def readable() -> Iterator[Patch]:
            for patch, fingerprint, image in self.workers.imap(read, sources):
                images.append(image | {"index": len(fingerprints)})
                if patch:
                    fingerprints.append(fingerprint)
                    yield patch

        columns = write_pixels(folder, readable(), len(sources), size)
        write_part_metadata(folder, columns, images=images, fingerprints=fingerprints)

    def _origin(self, path: Path, image: dict[str, Any]) -> dict[str, Any]:
        if found := find_sidecar(path):
            sidecar = self._sidecar(found)
            if origin := sidecar.origin(path.resolve().relative_to(found.parent), image["pixels"]):
                self.inherited[origin.lineage] = sidecar.lineages[origin.lineage]
                known = {"synthetic": origin.synthetic, "patch_um": origin.patch_um, "in_regions": origin.in_regions}
                return known | {"inherited": origin.lineage}
        if image["marked"]:
            raise SlideError(
                Problem(
                    path,
                    f"is synthetic, and the {SIDECAR_FILE} that says which cases shaped it is gone.",
                    "Put that file back in the image's folder or the one above.",
                )
            )
        return {}


def _identity(pixels: Pixels, text: dict[str, str]) -> dict[str, Any]:
    return {"pixels": pixel_digest(pixels), "marked": SYNTHETIC_PNG_TAG in text.items()}


def _entry(source: InspectedImage, kind: Any, part: str, start: int, count: int, **facts: Any) -> Entry:
    row = source.row
    facts |= {"path": str(row.path.resolve()), "scene": row.scene, "site": row.site, "fold": row.fold}
    return Entry(row.path.stem, row.case, row.label, kind, part, start, count, **facts)


def write_parts(writer: PartWriter, sources: Sequence[InspectedImage], reporter: Reporter) -> list[Entry]:
    by_case = defaultdict(list)
    for source in sources:
        if source.row.ready_made and not isinstance(source, FeatureSource):
            by_case[source.row.case].append(source)
    entries: list[Entry] = []
    of_features = any(isinstance(source, FeatureSource) for source in sources)
    task = (
        f"Reading {pluralise(len(sources), 'feature file')}"
        if of_features
        else f"Tiling {pluralise(len(sources), 'image')}"
    )
    with reporter.track(task) as update:
        for source in sources:
            if isinstance(source, FeatureSource):
                update(len(entries), len(sources))
                entries += writer.add_features(source)
            elif not source.row.ready_made:
                update(len(entries), len(sources))
                entries += writer.add_slide(source)
        for images in by_case.values():
            for start in range(0, len(images), IMAGES_PER_PART):
                update(len(entries), len(sources))
                entries += writer.add_patches(images[start : start + IMAGES_PER_PART])
    return entries


def write_parts_on_cluster(
    scheduler: DaskScheduler, parts: Path, settings: TileSettings, sources: Sequence[InspectedImage], reporter: Reporter
) -> None:
    """Afterwards the parts are there to reuse. A slide that failed is tried here again, which gives its message."""
    from wsi_ipf.workflow.cluster import map_on_workers

    to_cut = [source for source in sources if not source.row.ready_made and not isinstance(source, FeatureSource)]
    slides = [replace(source, row=replace(source.row, path=source.row.path.absolute())) for source in to_cut]
    if not slides:
        return
    with reporter.track(f"Tiling {pluralise(len(slides), 'slide')} on the cluster") as update:
        map_on_workers(
            Machines(scheduler=scheduler),
            write_slide_part,
            [(parts.absolute(), settings, slide) for slide in slides],
            update,
        )


def copy_parts(other: Store, path: Path, copy: Callable[[str, str], object] = shutil.copy2) -> None:
    for part in {entry.part for entry in other.entries}:
        if not (path / PARTS_FOLDER / part).exists():
            with build_folder(path / PARTS_FOLDER / part, part) as folder:
                shutil.copytree(other.path / PARTS_FOLDER / part, folder, copy_function=copy, dirs_exist_ok=True)


def delete_unused_parts(store: Store) -> None:
    """Unless someone may still read them."""
    if is_unlocked(store.path / PARTS_FOLDER):
        used = {entry.part for entry in store.entries}
        for part in (store.path / PARTS_FOLDER).iterdir():
            if part.name not in used and _is_part(part):
                shutil.rmtree(part)


def _is_part(path: Path) -> bool:
    key = path.name.partition(".partial-")[0]
    return path.is_dir() and len(key) == 32 and set(key) <= set("0123456789abcdef")
