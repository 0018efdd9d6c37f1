"""The bags of patches that each become one feature file: a slide's patches, or all of a case's ready-made ones."""

import shutil
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from wsi_ipf.core.digests import digest
from wsi_ipf.core.errors import Problem, SlideError, raise_if_problems
from wsi_ipf.core.names import fold_case
from wsi_ipf.core.threads import ThreadPool
from wsi_ipf.pathology.cohort.sources import InspectedImage, failure_problems
from wsi_ipf.pathology.cohort.table import NO_CASE
from wsi_ipf.pathology.feature_extraction.streaming import GridWriter, can_stream
from wsi_ipf.pathology.slides.settings import TileSettings
from wsi_ipf.pathology.store import Store, View
from wsi_ipf.pathology.store.index import PARTS_FOLDER
from wsi_ipf.pathology.store.inspection import feature_file_stem, qualified_feature_stem
from wsi_ipf.pathology.store.writer import PartWriter, is_recoloured

Member = TypeVar("Member")


@dataclass(frozen=True)
class PatchBag:
    """The patches of one feature file, which need not be tiled yet.

    Attributes:
        name: The stem of the file's name.
        qualified_name: A longer stem, for when another bag has the same name.
        content: A digest of what the patches come from, which is known before tiling.
        tiling: How the patches are tiled.
        patch_um: The patches' width in microns, which is approximate before tiling.
        patches: A function that returns the patches, tiling them if need be. It raises `SlideError` if that fails.
        places: The same without the patches' pixels, if the encoder can read those from the slide itself.
        scratch: The folder for the patches that are tiled only for this bag.
    """

    name: str
    qualified_name: str
    content: str
    tiling: TileSettings
    patch_um: float | None
    patches: Callable[[], View]
    places: Callable[[], View] | None = None
    scratch: Path | None = None

    def discard_patches(self) -> None:
        """Delete the patches that were tiled only for this bag."""
        if self.scratch and self.scratch.exists():
            shutil.rmtree(self.scratch)


class SourceImage(NamedTuple):
    """The facts about an image that decide its bag, whether it comes from a table or from a store."""

    path: Path
    scene: int | None
    case: str
    ready_made: bool


def bags_of_images(
    sources: Sequence[InspectedImage], settings: TileSettings, scratch: Path, workers: ThreadPool
) -> list[PatchBag]:
    """Return the bags of these images, each of which is tiled into a folder under `scratch` when it is needed."""
    images = [
        (SourceImage(source.row.path, source.row.scene, source.row.case, source.row.ready_made), source)
        for source in sources
    ]
    bags = []
    for index, (name, qualified_name, group) in enumerate(_group_images(images)):
        first = group[0]
        folder = scratch / str(index)
        tile = partial(_tile_group, group, settings, folder, workers)
        bag = PatchBag(
            name=name,
            qualified_name=qualified_name,
            content=digest([_content_fields(source, settings) for source in group]),
            tiling=settings,
            patch_um=first.mpp * first.cell_px if first.mpp else first.exported_um,
            patches=partial(tile, PartWriter),
            places=partial(tile, GridWriter) if can_stream(first, settings) else None,
            scratch=folder,
        )
        bags.append(bag)
    return bags


def bags_of_store(store: Store) -> list[PatchBag]:
    """Return the bags of a store's patches."""
    images = [
        (SourceImage(Path(entry.path or entry.name), entry.scene, entry.case, ready_made=entry.kind != "slide"), entry)
        for entry in store.view().entries
    ]
    return [
        PatchBag(
            name=name,
            qualified_name=qualified_name,
            content=View(store, entries).patches_digest,
            tiling=store.tiling,
            patch_um=entries[0].patch_um,
            patches=partial(View, store, entries),
        )
        for name, qualified_name, entries in _group_images(images)
    ]


def with_unique_names(bags: Sequence[PatchBag]) -> list[PatchBag]:
    """Give the bags that share a name their qualified names, and raise `InputError` if any still clash."""
    counts = Counter(fold_case(bag.name) for bag in bags)
    renamed = [bag if counts[fold_case(bag.name)] == 1 else replace(bag, name=bag.qualified_name) for bag in bags]
    problems = []
    for name, count in Counter(fold_case(bag.name) for bag in renamed).items():
        if count > 1:
            cause = f"several slides or cases would get the file {name}.h5"
            problems.append(Problem(f"{name}.h5", cause, "rename them", kind="file name clash", inline=True))
    raise_if_problems(problems, "The input")
    return renamed


def _group_images(images: Iterable[tuple[SourceImage, Member]]) -> list[tuple[str, str, list[Member]]]:
    """Group the members by the bag of their image, and return each bag's name, qualified name and members."""
    groups = defaultdict(list)
    names = {}
    for image, member in images:
        key: str | tuple[Path, int | None]
        if image.ready_made and image.case and not image.case.startswith(NO_CASE):
            key = image.case
            name = qualified_name = feature_file_stem(image.case)
        else:
            key = (image.path.resolve(), image.scene)
            name = feature_file_stem(image.path.stem)
            qualified_name = qualified_feature_stem(image.path, image.scene)
        names[key] = (name, qualified_name)
        groups[key].append(member)
    return [(*names[key], members) for key, members in groups.items()]


def _content_fields(source: InspectedImage, settings: TileSettings) -> tuple[object, ...]:
    """Return what decides an image's patches, besides the settings that all images share."""
    regions = source.regions.wkb_hex if source.regions else source.regions
    return source.digests, source.mpp, regions, is_recoloured(source, settings)


def _tile_group(
    group: Sequence[InspectedImage], settings: TileSettings, folder: Path, workers: ThreadPool, kind: type[PartWriter]
) -> View:
    """Tile one bag's images into a folder, and return the patches. Raise `SlideError` if any fails or none result."""
    writer = kind(folder / PARTS_FOLDER, settings, workers)
    entries = writer.add_patches(group) if group[0].row.ready_made else writer.add_slide(group[0])
    store = Store(folder, settings.size, entries, writer.inherited, tiling=settings)
    if writer.failed:
        raise SlideError(*failure_problems(writer.failed))
    if not len(store):
        raise SlideError(store.no_patch_problem(entries[0]))
    return store.view()
