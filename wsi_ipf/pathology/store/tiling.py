"""Bringing a store up to date with a list of images."""

import shutil
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from wsi_ipf.core.digests import folded
from wsi_ipf.core.errors import InputError, refuse
from wsi_ipf.core.files import write_json
from wsi_ipf.core.log import logged
from wsi_ipf.core.progress import SILENT, Reporter, counted
from wsi_ipf.core.threads import Workers
from wsi_ipf.experiment.cases import case_problems, usual_spellings
from wsi_ipf.pathology.cohort.inputs import Paths, gather
from wsi_ipf.pathology.cohort.sources import Inspection, Source, class_problems, duplicate_problems, inspect
from wsi_ipf.pathology.slides.settings import TileSettings
from wsi_ipf.pathology.store import readers
from wsi_ipf.pathology.store.cutting import Cutter, cut_slide
from wsi_ipf.pathology.store.index import KIND, PARTS, TABLE, Entry, Store
from wsi_ipf.pathology.store.quality import QUALITY_PAGE, write_page
from wsi_ipf.pathology.store.views import same_scale
from wsi_ipf.workflow.artifacts import MANIFEST, Artifact, new_manifest
from wsi_ipf.workflow.folders import building, claimed
from wsi_ipf.workflow.machines import Machines, Scheduler

IMAGES_PER_PART = 1024


@dataclass(frozen=True)
class Order:
    """What a store is to hold."""

    inspection: Inspection
    settings: TileSettings
    stores: Sequence[Path] = ()  # to merge into it
    keep_others: bool = False  # the images that it holds and that are not named now
    workers: int | None = None
    scheduler: Scheduler = None


@dataclass(frozen=True)
class Tiled:
    store: Store
    failures: list[str]  # a message for each image that could not be read
    empty: list[str]  # a message for each slide that gave no patch


def tile(
    inputs: Paths,
    output: Path | str,
    *,
    mpp: float | None = None,
    roi: Path | str | None = None,
    scene: int | None = None,
    workers: int | None = None,
    scheduler: Scheduler = None,
    reporter: Reporter = SILENT,
    **settings: Any,
) -> Tiled:
    """Cut slides into patches, and add them to a store. `settings` are the fields of `TileSettings`."""
    resolved = tile_settings({}, settings)
    rows, stores = gather(inputs, reporter, mpp, roi, scene)
    with Workers(workers) as pool:
        inspection = inspect(rows, resolved, pool)
    refuse(duplicate_problems(inspection.sources) + class_problems(rows, resolved), "The input")
    order = Order(inspection, resolved, stores, keep_others=True, workers=workers, scheduler=scheduler)
    with claimed_store(Path(output), order), logged(reporter, Path(output)) as log:
        return commit(draft(Path(output), order, log))


def tile_settings(base: dict[str, Any], given: dict[str, Any]) -> TileSettings:
    if given.get("patch_um") is not None:
        if given.get("patch_px") is not None:
            raise InputError("Give --patch-um or --patch-px, not both.")
        base = base | {"patch_px": None}
    return TileSettings.resolve(base, given)


def update_store(path: Path, order: Order, reporter: Reporter) -> Tiled:
    with claimed_store(path, order):
        return commit(draft(path, order, reporter))


def claimed_store(path: Path, order: Order) -> AbstractContextManager[None]:
    """`draft` and `commit` need it."""
    sources = order.inspection.sources
    if not sources and not order.stores:
        raise InputError("\n".join(order.inspection.failures) or "There is nothing to tile. Name a slide.")
    if any(source.row.path.resolve().is_relative_to(path.resolve()) for source in sources):
        raise InputError(f"{path}: holds the slides, and a store needs a folder of its own. Choose another -o.")
    return claimed(path, KIND, (PARTS, TABLE, QUALITY_PAGE))


@dataclass(frozen=True)
class Draft:
    """A store whose parts are cut, and whose index is not yet written."""

    tiled: Tiled
    artifact: Artifact  # as it will be, so that work on it can be planned
    is_first: bool  # the store has no index yet
    replaces_other: bool  # it has one, of other patches, cases or labels


def draft(path: Path, order: Order, reporter: Reporter) -> Draft:
    """It only adds parts, so the store stays as it was for its readers."""
    inspection, settings, artifact = order.inspection, order.settings, Artifact.open(path)
    before = Store.described_by(artifact) if artifact.details else Store(path, settings.size, [], {})
    keep_others = order.keep_others or any(other.samefile(path) for other in order.stores)
    old = before if keep_others else Store(path, settings.size, [], {})
    merged = [_mergeable(other, settings) for other in order.stores if not other.samefile(path)]
    named = {(str(source.row.path.resolve()), source.row.scene) for source in inspection.sources}
    contents = {content for source in inspection.sources for content in source.digests}
    named |= {(e.path or "", e.scene) for e in old.entries if _gone(e) and contents.intersection(e.sources)}
    changed = before.tiling != Store(path, settings.size, before.entries, {}, tiling=settings).tiling
    if changed and any((entry.path, entry.scene) not in named for entry in old.entries):
        raise InputError(f"{path}: holds other images, cut with other settings. Name them too, or choose another -o.")

    if unused := inspection.unused_classes(settings):
        reporter.say(f"No region file has the class {' or '.join(unused)}. Check its spelling.")
    if order.scheduler:
        _cut_on_cluster(order.scheduler, path / PARTS, settings, inspection.sources, reporter)
    with Workers(order.workers) as workers:
        cutter = Cutter(path / PARTS, settings, workers)
        fresh = _cut(cutter, inspection.sources, reporter)
    failures = inspection.failures + cutter.failures
    if changed and old.entries and cutter.failures:
        raise InputError("\n".join([*failures, f"{path} is left as it was."]))
    inherited = {**old.inherited, **cutter.inherited}
    for other in merged:
        fresh += _copied(other, path)
        inherited |= other.inherited
    if not fresh and not order.stores:
        raise InputError("\n".join(failures))
    entries = _combined(old.entries, fresh)
    refuse(case_problems(entries) + _shared_images(entries), f"{path}, with the new input,")

    store = _keyed(Store(path, settings.size, entries, inherited, tiling=settings), before)
    empty = [
        f"{entry.path}: gave no patches. See why in {path / QUALITY_PAGE}; a slide must be at least one patch wide."
        for entry in fresh
        if not entry.count
    ]
    manifest = new_manifest(KIND, store.key, store.tiling.model_dump(mode="json"), *store.index())
    replaces_other = bool(before.entries) and before.key != store.key
    return Draft(Tiled(store, failures, empty), Artifact(path, manifest), not before.entries, replaces_other)


def commit(drafted: Draft) -> Tiled:
    """Write the index. Parts that it no longer lists are deleted, unless someone may still read them."""
    store = drafted.tiled.store
    write_page(store)
    store.describe()
    write_json(store.path / MANIFEST, drafted.artifact.manifest)
    if readers.is_unread(store.path / PARTS):
        used = {entry.part for entry in store.entries}
        for part in (store.path / PARTS).iterdir():
            if part.name not in used and _is_part(part):
                shutil.rmtree(part)
    return replace(drafted.tiled, store=Store.open(store.path))


def _keyed(store: Store, before: Store) -> Store:
    """The same content under other names or in another order keeps its order and its key, so nothing is redone."""
    store.key = store.content_key()
    with suppress(InputError):  # an old part may have been deleted
        earlier = [before.content_of(entry) for entry in before.entries]
        if sorted(earlier) == sorted(map(store.content_of, store.entries)):
            place = {content: number for number, content in enumerate(earlier)}
            store.entries = sorted(store.entries, key=lambda entry: place[store.content_of(entry)])
            store.key = before.key
    return store


def _gone(entry: Entry) -> bool:
    return not Path(entry.path or "").exists()


def _is_part(path: Path) -> bool:
    key = path.name.partition(".partial-")[0]
    return path.is_dir() and len(key) == 32 and set(key) <= set("0123456789abcdef")


def _cut(cutter: Cutter, sources: Sequence[Source], reporter: Reporter) -> list[Entry]:
    by_case = defaultdict(list)
    for source in sources:
        if source.row.ready_made:
            by_case[source.row.case].append(source)
        elif source.mpp and source.recorded_mpp and not same_scale(source.mpp, source.recorded_mpp):
            reporter.say(
                f"{source.row.path}: using {source.mpp} µm per pixel as told; it records {source.recorded_mpp}."
            )
    entries: list[Entry] = []
    with reporter.working(f"Tiling {counted(len(sources), 'image')}") as update:
        for source in sources:
            if not source.row.ready_made:
                update(len(entries), len(sources))
                entries += cutter.slide(source)
        for images in by_case.values():
            for start in range(0, len(images), IMAGES_PER_PART):
                update(len(entries), len(sources))
                entries += cutter.patches(images[start : start + IMAGES_PER_PART])
    return entries


def _cut_on_cluster(
    scheduler: Scheduler, parts: Path, settings: TileSettings, sources: Sequence[Source], reporter: Reporter
) -> None:
    """Afterwards the parts are there to reuse. A slide that failed is tried here again, which gives its message."""
    from wsi_ipf.workflow.cluster import spread

    slides = [replace(s, row=replace(s.row, path=s.row.path.absolute())) for s in sources if not s.row.ready_made]
    with reporter.working(f"Tiling {counted(len(slides), 'slide')} on the cluster") as update:
        spread(
            Machines(scheduler=scheduler), cut_slide, [(parts.absolute(), settings, slide) for slide in slides], update
        )


def _mergeable(path: Path, settings: TileSettings) -> Store:
    other = Store.open(path)
    ours = Store(path, settings.size, other.entries, {}, tiling=settings).tiling
    if differing := [name for name, value in ours if getattr(other.tiling, name) != value]:
        raise InputError(
            f"{path}: was cut with another {', '.join(differing)}, so it cannot be merged. Give its slides."
        )
    return other


def _copied(other: Store, path: Path) -> Sequence[Entry]:
    for part in {entry.part for entry in other.entries}:
        if not (path / PARTS / part).exists():
            with building(path / PARTS / part, part) as folder:
                shutil.copytree(other.path / PARTS / part, folder, dirs_exist_ok=True)
    return other.entries


def _combined(old: Sequence[Entry], fresh: Sequence[Entry]) -> list[Entry]:
    """Old entries keep their place and name. A new one takes its file's stem, with a number where that is taken."""
    entries = {(entry.path, entry.scene): entry for entry in old}
    arriving = {(entry.path, entry.scene) for entry in fresh}
    by_content = {tuple(entry.sources): place for place, entry in entries.items() if place not in arriving}
    names = {folded(entry.name) for entry in old}
    cases = {folded(entry.case) for entry in (*old, *fresh)}
    clashes: Counter[str] = Counter()
    for entry in fresh:
        place = (entry.path, entry.scene)
        earlier = None if place in entries else by_content.get(tuple(entry.sources))
        if earlier and (_gone(entries[earlier]) or entries[earlier].case == entry.case):
            place = by_content.pop(tuple(entry.sources))  # the file was moved, renamed or copied
        if known := entries.get(place):
            if known.in_regions and not entry.in_regions and not entry.case:
                raise InputError(
                    f"{entry.path}: is in the store inside regions. Give them again, or choose another -o."
                )
            whose = entry if entry.case else known
            entries[place] = replace(entry, name=known.name, case=whose.case, label=whose.label, site=whose.site)
            continue
        name = entry.name
        while folded(name) in names or (not entry.case and folded(name) in cases):
            clashes[entry.name] += 1
            name = f"{entry.name}-{clashes[entry.name] + 1}"
        names.add(folded(name))
        entries[place] = replace(entry, name=name, case=entry.case or name)
    spelling = usual_spellings(entry.label for entry in entries.values())
    return [replace(entry, label=spelling[entry.label]) for entry in entries.values()]


def _shared_images(entries: Sequence[Entry]) -> list[str]:
    owners: dict[str, Entry] = {}
    return list(
        dict.fromkeys(
            f"{first.path} and {entry.path} are the same image, under cases {first.case} and {entry.case}; keep one"
            for entry in entries
            if entry.label
            for content in entry.sources
            if (first := owners.setdefault(content, entry)).case != entry.case
        )
    )
