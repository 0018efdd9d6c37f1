"""Which patches go into which file: a slide's, or all the ready-made patches of a case."""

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
from wsi_ipf.pathology.slides.settings import TileSettings
from wsi_ipf.pathology.store import Store, View
from wsi_ipf.pathology.store.index import PARTS_FOLDER
from wsi_ipf.pathology.store.inspection import feature_file_stem, qualified_feature_stem
from wsi_ipf.pathology.store.writer import PartWriter, is_recoloured

Member = TypeVar("Member")


class SourceImage(NamedTuple):
    path: Path
    scene: int | None
    case: str
    ready_made: bool


@dataclass(frozen=True)
class PatchBag:
    name: str  # of its file
    long_name: str  # for when another has that name
    content: str  # a digest of what it is cut from, known before it is cut
    tiling: TileSettings
    patch_um: float | None  # about, before it is cut
    patches: Callable[[], View]  # raises `SlideError`
    scratch: Path | None = None  # holds the patches that were cut for it

    def discard_patches(self) -> None:
        if self.scratch and self.scratch.exists():
            shutil.rmtree(self.scratch)


def bags_of_images(
    sources: Sequence[InspectedImage], settings: TileSettings, scratch: Path, workers: ThreadPool
) -> list[PatchBag]:
    def cut(group: Sequence[InspectedImage], folder: Path) -> View:
        writer = PartWriter(folder / PARTS_FOLDER, settings, workers)
        entries = writer.add_patches(group) if group[0].row.ready_made else writer.add_slide(group[0])
        store = Store(folder, settings.size, entries, writer.inherited, tiling=settings)
        if writer.failed:
            raise SlideError(*failure_problems(writer.failed))
        if not len(store):
            raise SlideError(store.no_patch_problem(entries[0]))
        return store.view()

    bags = []
    images = [(SourceImage(s.row.path, s.row.scene, s.row.case, s.row.ready_made), s) for s in sources]
    for number, (names, group) in enumerate(_grouped(images)):
        content = digest(
            [(s.digests, s.mpp, s.regions and s.regions.wkb_hex, is_recoloured(s, settings)) for s in group]
        )
        folder = scratch / str(number)
        first = group[0]
        patch_um = first.mpp * first.cell_px if first.mpp else first.exported_um
        bags.append(PatchBag(*names, content, settings, patch_um, partial(cut, group, folder), folder))
    return bags


def bags_of_store(store: Store) -> list[PatchBag]:
    entries = store.view().entries
    images = [(SourceImage(Path(e.path or e.name), e.scene, e.case, e.kind != "slide"), e) for e in entries]
    return [
        PatchBag(
            *names, View(store, group).patches_digest, store.tiling, group[0].patch_um, partial(View, store, group)
        )
        for names, group in _grouped(images)
    ]


def _grouped(images: Iterable[tuple[SourceImage, Member]]) -> list[tuple[tuple[str, str], list[Member]]]:
    """Each group with its name and its long name."""
    groups, names = defaultdict(list), {}
    for image, member in images:
        by_case = image.ready_made and image.case and not image.case.startswith(NO_CASE)
        key = image.case if by_case else (image.path.resolve(), image.scene)
        own = feature_file_stem(image.case if by_case else image.path.stem)
        names[key] = own, own if by_case else qualified_feature_stem(image.path, image.scene)
        groups[key].append(member)
    return [(names[key], group) for key, group in groups.items()]


def with_unique_names(bags: Sequence[PatchBag]) -> list[PatchBag]:
    uses = Counter(fold_case(bag.name) for bag in bags)
    named = [bag if uses[fold_case(bag.name)] == 1 else replace(bag, name=bag.long_name) for bag in bags]
    clashes = [name for name, count in Counter(fold_case(bag.name) for bag in named).items() if count > 1]
    raise_if_problems(
        [
            Problem(
                f"{name}.h5",
                f"several slides or cases would get the file {name}.h5",
                "rename them",
                kind="file name clash",
                inline=True,
            )
            for name in clashes
        ],
        "The input",
    )
    return named
