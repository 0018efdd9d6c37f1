"""The writer of a store's parts, from slides, ready-made patches, feature files or another store."""

import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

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
    BORDER_FOLDER,
    count_cells,
    is_unlocked,
    overview_fingerprints,
    read_part_metadata,
    write_part_metadata,
    write_pixels,
)
from wsi_ipf.pathology.store.quality import write_overviews
from wsi_ipf.pathology.store.section import write_section
from wsi_ipf.pathology.store.sidecar import SIDECAR_FILE, SYNTHETIC_PNG_TAG, ExportSidecar, find_sidecar
from wsi_ipf.pathology.store.views import Store
from wsi_ipf.workflow.folders import build_folder
from wsi_ipf.workflow.lineage import Lineage
from wsi_ipf.workflow.machines import DaskScheduler, Machines, require_shared_paths
from wsi_ipf.workflow.near_duplicates.fingerprints import patch_fingerprint

# Raise one when the same input would give other patches. A store whose patches stay the same keeps its key.
SLIDE_PART_VERSION = 4
READY_MADE_PART_VERSION = 2

IMAGES_PER_PART = 1024


class PartWriter:
    """The writer of the part for a slide, a case's ready-made patches or a feature file. It reuses existing parts.

    The entries that it returns are named by their files' stems, which `EntryMerger` makes unique.

    Args:
        parts: The folder of the store's parts.
        settings: How to cut slides.
        workers: Threads to read with.

    Attributes:
        failed: The images that could not be read so far. They have no entry.
        inherited: The lineages that the images arrived with, by name.
    """

    def __init__(self, parts: Path, settings: TileSettings, workers: ThreadPool) -> None:
        self.parts = parts
        self.settings = settings
        self.workers = workers
        self.failed: list[ImageFailure] = []
        self.inherited: dict[str, Lineage] = {}
        self._read_sidecar = cache(ExportSidecar.read)

    def add_slide(self, source: InspectedImage) -> list[Entry]:
        """Cut a slide into a part, and return its one entry, or none if it fails."""
        regions = source.regions and source.regions.wkb_hex
        unused_settings = None if is_recoloured(source, self.settings) else {"czi_colour"}
        settings = self.settings.model_dump(exclude=unused_settings)
        key = digest(SLIDE_PART_VERSION, settings, source.digests, source.modified, source.mpp, regions)
        try:
            metadata = self._ensure_part(key, lambda folder: self._write_slide(folder, source))
            # An exported patch is still that patch when it is given a pixel size.
            origin = self._inherit_origin(source.row.path, metadata["image"]) if metadata["image"] else {}
        except SlideError as error:
            self.failed.append(ImageFailure(source.row, as_problem(error)))
            return []
        measured_um = round(source.mpp * source.cell_px, 3) if source.mpp else None
        patch_um = measured_um if self.settings.patch_px else self.settings.patch_um
        digests = (*source.digests, metadata["image"]["pixels"]) if metadata["image"] else source.digests
        fields = origin | {"sources": digests, "patch_um": patch_um, "in_regions": source.regions is not None}
        return [_make_entry(source, "slide", key, start=0, count=len(metadata["patches"]["digest"]), **fields)]

    def add_patches(self, sources: Sequence[InspectedImage]) -> list[Entry]:
        """Store ready-made patches in one part, and return an entry for each that can be read."""
        key = digest(READY_MADE_PART_VERSION, self.settings.size, [source.digests for source in sources])
        metadata = self._ensure_part(key, lambda folder: self._write_patches(folder, sources))
        entries = []
        for source, image in zip(sources, metadata["images"], strict=True):
            try:
                if "failure" in image:
                    read_image(source.row.path)  # a part keeps only the text, so this raises the whole problem again
                    raise SlideError(str(source.row.path) + image["failure"])
                origin = self._inherit_origin(source.row.path, image)
            except SlideError as error:
                self.failed.append(ImageFailure(source.row, as_problem(error)))
                continue
            digests = (*source.digests, image["pixels"])
            entries.append(_make_entry(source, "patch", key, start=image["index"], count=1, sources=digests, **origin))
        return entries

    def add_features(self, source: FeatureSource) -> list[Entry]:
        """Store a feature file as a part, and return its one entry, or none if it fails."""
        key = feature_parts.feature_part_key(source)
        try:
            metadata = self._ensure_part(
                key, lambda folder: feature_parts.write_feature_part(folder, source, self.workers)
            )
        except SlideError as error:
            self.failed.append(ImageFailure(source.row, as_problem(error)))
            return []
        file = source.file
        count = len(metadata["patches"]["x"])
        slide_digests = source.slide.digests if source.slide else ()
        extracted_in_regions = file.origin.in_regions if file.origin else False
        lineage = Lineage.from_json(metadata["lineage"])
        self.inherited[lineage_name(lineage)] = lineage
        fields = {
            "sources": (metadata["content"], *slide_digests) if count else (),
            "inherited": lineage_name(lineage),
            "patch_um": file.space.patch_um,
            "in_regions": source.regions is not None or extracted_in_regions,
        }
        return [_make_entry(source, "slide", key, start=0, count=count, features=file.space, **fields)]

    def _ensure_part(self, key: str, write: Callable[[Path], None]) -> dict[str, Any]:
        """Write the part named `key` unless it exists, and return its metadata."""
        if not (self.parts / key).exists():
            with build_folder(self.parts / key, key) as folder:
                write(folder)
        return read_part_metadata(self.parts / key)

    def _write_slide(self, folder: Path, source: InspectedImage) -> None:
        """Write a slide's patches, overviews, fingerprints and metadata into a part's folder."""
        patch_fingerprints: list[str | None] = []

        def record_fingerprint(patch: Patch) -> Patch:
            patch_fingerprints.append(patch_fingerprint(patch.pixels))
            return patch

        with open_slide(source.row.path, source.row.scene, self.settings.czi_colour) as slide:
            tiler = Tiler(slide, source.cell_px, source.mpp, source.regions, self.settings, self.workers)
            survey = tiler.survey
            kept = int((survey.statuses == CellStatus.KEPT).sum())
            columns = write_pixels(folder, map(record_fingerprint, tiler.patches()), kept, self.settings.size)
            if border_cells := len(tiler.border.x):
                border = write_pixels(folder / BORDER_FOLDER, tiler.border_patches(), border_cells, self.settings.size)
                write_part_metadata(folder / BORDER_FOLDER, border)
            fingerprints = overview_fingerprints(slide, survey.overview, survey.downsample, len(survey.statuses))
        is_picture = slide.path.suffix.lower() in IMAGE_SUFFIXES
        write_part_metadata(
            folder,
            columns,
            width=slide.width,
            height=slide.height,
            mpp=source.mpp,
            format=slide.format,
            file_bytes=file_size(source.row.path),
            scenes={scene: slide.scenes[scene] for scene in slide.selected_scenes},
            regions=[ring.round().astype(int).tolist() for ring in survey.outlines()],
            image=_identify_picture(*read_image(slide.path)) if is_picture else None,
            threshold=survey.threshold,
            cells=count_cells(survey.statuses),
            **write_overviews(folder, survey),
            **write_section(folder, survey, source.mpp),
            fingerprints=fingerprints,
            cuttings=patch_fingerprints,
        )

    def _write_patches(self, folder: Path, sources: Sequence[InspectedImage]) -> None:
        """Write ready-made patches into a part's folder. Its metadata records those that failed."""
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
            return patch, patch_fingerprint(original), _identify_picture(original, text)

        def readable_patches() -> Iterator[Patch]:
            for patch, fingerprint, image in self.workers.imap(read, sources):
                images.append(image | {"index": len(fingerprints)})
                if patch:
                    fingerprints.append(fingerprint)
                    yield patch

        columns = write_pixels(folder, readable_patches(), len(sources), size)
        write_part_metadata(folder, columns, images=images, fingerprints=fingerprints)

    def _inherit_origin(self, path: Path, image: dict[str, Any]) -> dict[str, Any]:
        """Return the fields of `Entry` that a picture's export records, and keep its lineage in `inherited`."""
        sidecar_path = find_sidecar(path)
        if sidecar_path:
            sidecar = self._read_sidecar(sidecar_path)
            origin = sidecar.origin(path.resolve().relative_to(sidecar_path.parent), image["pixels"])
            if origin:
                self.inherited[origin.lineage] = sidecar.lineages[origin.lineage]
                fields = {"synthetic": origin.synthetic, "patch_um": origin.patch_um, "in_regions": origin.in_regions}
                return fields | {"inherited": origin.lineage, "patients": origin.patients}
        if image["marked"]:
            raise SlideError(
                Problem(
                    path,
                    f"is synthetic, and the {SIDECAR_FILE} that says which cases shaped it is gone.",
                    "Put that file back in the image's folder or the one above.",
                )
            )
        return {}


def is_recoloured(source: InspectedImage, settings: TileSettings) -> bool:
    """Return whether the colour policy changes the slide's pixels. Only then is it part of a key."""
    return source.row.path.suffix.lower() == ".czi" and settings.czi_colour == "displayed"


def _identify_picture(pixels: Pixels, text: dict[str, str]) -> dict[str, Any]:
    """Return the digest of a picture's pixels, and whether its text fields mark it as synthetic."""
    return {"pixels": pixel_digest(pixels), "marked": SYNTHETIC_PNG_TAG in text.items()}


def _make_entry(source: InspectedImage, kind: Any, part: str, start: int, count: int, **fields: Any) -> Entry:
    """Return an image's entry, with what its row says of it and any other `fields`."""
    row = source.row
    fields |= {"path": str(row.path.resolve()), "scene": row.scene, "site": row.site, "fold": row.fold}
    return Entry(row.path.stem, row.case, row.label, kind, part, start, count, **fields)


def write_parts(writer: PartWriter, sources: Sequence[InspectedImage], reporter: Reporter) -> list[Entry]:
    """Write a part for each slide and feature file, then for each case's ready-made patches. Return their entries."""
    patches_by_case = defaultdict(list)
    for source in sources:
        if source.row.ready_made and not isinstance(source, FeatureSource):
            patches_by_case[source.row.case].append(source)
    if any(isinstance(source, FeatureSource) for source in sources):
        title = f"Reading {pluralise(len(sources), 'feature file')}"
    else:
        title = f"Tiling {pluralise(len(sources), 'image')}"

    entries: list[Entry] = []
    with reporter.track(title) as progress:
        for source in sources:
            if isinstance(source, FeatureSource):
                progress(len(entries), len(sources))
                entries += writer.add_features(source)
            elif not source.row.ready_made:
                progress(len(entries), len(sources))
                entries += writer.add_slide(source)
        for images in patches_by_case.values():
            for start in range(0, len(images), IMAGES_PER_PART):
                progress(len(entries), len(sources))
                entries += writer.add_patches(images[start : start + IMAGES_PER_PART])
    return entries


def write_parts_on_cluster(
    scheduler: DaskScheduler, parts: Path, settings: TileSettings, sources: Sequence[InspectedImage], reporter: Reporter
) -> None:
    """Cut slides on a cluster, so that `write_parts` finds their parts.

    A slide that fails is tried again by `write_parts`, which gives its message.
    """
    from wsi_ipf.workflow.cluster import map_on_workers

    to_cut = [source for source in sources if not source.row.ready_made and not isinstance(source, FeatureSource)]
    slides = [replace(source, row=replace(source.row, path=source.row.path.absolute())) for source in to_cut]
    if not slides:
        return
    with reporter.track(f"Tiling {pluralise(len(slides), 'slide')} on the cluster") as progress:
        arguments = [(parts.absolute(), settings, slide) for slide in slides]
        map_on_workers(Machines(scheduler=scheduler), write_slide_part, arguments, progress)


def write_slide_part(parts: Path, settings: TileSettings, source: InspectedImage) -> None:
    """Cut one slide into its part, on a cluster's worker."""
    require_shared_paths(parts.parent, source.row.path)
    with ThreadPool() as workers:
        PartWriter(parts, settings, workers).add_slide(source)


def copy_parts(other: Store, path: Path, copy: Callable[[str, str], object] = shutil.copy2) -> None:
    """Give the store at `path` the parts of another store that it lacks, calling `copy` for each file."""
    for part in {entry.part for entry in other.entries}:
        if not (path / PARTS_FOLDER / part).exists():
            with build_folder(path / PARTS_FOLDER / part, part) as folder:
                shutil.copytree(other.path / PARTS_FOLDER / part, folder, copy_function=copy, dirs_exist_ok=True)


def delete_unused_parts(store: Store) -> None:
    """Delete the parts that the store's index does not list, unless someone may still read them."""
    if is_unlocked(store.path / PARTS_FOLDER):
        used = {entry.part for entry in store.entries}
        for part in (store.path / PARTS_FOLDER).iterdir():
            if part.name not in used and _is_part(part):
                shutil.rmtree(part)


def _is_part(path: Path) -> bool:
    """Return whether the path is a whole or partial part, and so nothing that the user put there."""
    key = path.name.partition(".partial-")[0]
    return path.is_dir() and len(key) == 32 and set(key) <= set("0123456789abcdef")
