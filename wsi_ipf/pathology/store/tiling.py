"""Tiling into a store: draft its parts and key, or link those of another store, then commit its index."""

import os
import shutil
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import RootModel, ValidationError

from wsi_ipf.core.digests import digest
from wsi_ipf.core.errors import InputError, Problem, TileOption, group_messages, raise_if_problems
from wsi_ipf.core.files import write_json
from wsi_ipf.core.progress import SILENT, Reporter, log_to_folder
from wsi_ipf.core.threads import ThreadPool
from wsi_ipf.experiment.cases import case_problems
from wsi_ipf.pathology.cohort.inputs import InputPaths, require_plausible_mpp, resolve_inputs
from wsi_ipf.pathology.cohort.sources import (
    ImageFailure,
    Inspection,
    duplicate_image_problems,
    failure_problems,
    roi_class_problems,
)
from wsi_ipf.pathology.slides.settings import TileSettings
from wsi_ipf.pathology.store.index import (
    FEATURE_CACHE_FOLDER,
    PARTS_FOLDER,
    PATCH_TABLE,
    QUALITY_PAGE,
    STORE_KIND,
    Entry,
)
from wsi_ipf.pathology.store.inspection import inspect_images
from wsi_ipf.pathology.store.merge import EntryMerger, shared_image_problems
from wsi_ipf.pathology.store.quality import write_quality_page
from wsi_ipf.pathology.store.sidecar import read_patch_selections, save_inherited_audits
from wsi_ipf.pathology.store.uniformity import differing_tile_settings, format_tile_settings, mixed_scale_problems
from wsi_ipf.pathology.store.views import Store
from wsi_ipf.pathology.store.writer import (
    PartWriter,
    copy_parts,
    delete_unused_parts,
    write_parts,
    write_parts_on_cluster,
)
from wsi_ipf.workflow.artifacts import MANIFEST, Artifact, Record, build_manifest
from wsi_ipf.workflow.folders import claim_folder
from wsi_ipf.workflow.machines import DaskScheduler


@dataclass(frozen=True)
class TilingRequest:
    """What a store is to hold."""

    inspection: Inspection
    settings: TileSettings
    stores: Sequence[Path] = ()  # to merge into it
    keep_others: bool = False  # the images that it holds and that are not named now
    workers: int | None = None
    scheduler: DaskScheduler = None
    key_file: Path | None = None  # see `assign_store_key`
    may_mix_scales: bool = False  # ready-made patches of no known scale beside other images


@dataclass(frozen=True)
class Tiled:
    store: Store
    read_problems: list[Problem]
    empty_problems: list[Problem]

    @property
    def failures(self) -> list[str]:
        """A message for each image that could not be read."""
        return [str(problem) for problem in self.read_problems]

    @property
    def empty(self) -> list[str]:
        """A message for each slide that gave no patch."""
        return [str(problem) for problem in self.empty_problems]

    @property
    def problems(self) -> list[Problem]:
        """The problems of all the images that gave no patch, for either reason."""
        return self.read_problems + self.empty_problems


@dataclass(frozen=True)
class StoreDraft:
    """A store whose parts are cut, and whose index is not yet written."""

    tiled: Tiled
    artifact: Artifact  # as it will be, so that work on it can be planned
    is_first: bool  # the store has no index yet
    replaces_content: bool  # it has one, of other patches, cases or labels


def tile(
    inputs: InputPaths,
    output: Path | str,
    *,
    mpp: float | None = None,
    roi: Path | str | None = None,
    scene: int | None = None,
    class_folders: bool | None = None,
    workers: int | None = None,
    scheduler: DaskScheduler = None,
    reporter: Reporter = SILENT,
    **settings: Any,
) -> Tiled:
    """Cut slides into patches, and add them to a store. `settings` are the fields of `TileSettings`."""
    output, resolved = Path(output), resolve_tile_settings({}, settings)
    require_plausible_mpp(mpp)
    rows, stores = resolve_inputs(inputs, reporter, roi=roi, scene=scene, class_folders=class_folders)
    with ThreadPool(workers) as pool:
        inspection = inspect_images(rows, resolved, mpp, pool)
    if mpp and stores:
        inspection.notices.append(f"--mpp {mpp} is ignored for {stores[0]}, which is cut already.")
    in_use = _classes_in_use([output, *stores], inspection)
    raise_if_problems(
        duplicate_image_problems(inspection.sources) + roi_class_problems(inspection, resolved, in_use), "The input"
    )
    order = TilingRequest(inspection, resolved, stores, keep_others=True, workers=workers, scheduler=scheduler)
    with claim_store(output, order), log_to_folder(reporter, output) as log:
        return commit_store(draft_store(output, order, log))


def resolve_tile_settings(base: dict[str, Any], given: dict[str, Any]) -> TileSettings:
    if given.get("patch_um") is not None:
        if given.get("patch_px") is not None:
            raise InputError(
                Problem(None, ("Give ", TileOption("patch_um"), " or ", TileOption("patch_px"), ", not both."))
            )
        base = base | {"patch_px": None}
    return TileSettings.resolve(base, given)


def _classes_in_use(stores: Sequence[Path], inspection: Inspection) -> list[str]:
    """The region classes by which other slides were cut. A slide that joins them need not have each one."""
    names: list[str] = []
    for path in stores:
        with suppress(InputError):  # the output need not be a store yet
            store = Store.from_manifest(Artifact.open(path, STORE_KIND))
            if any(entry.in_regions for entry in EntryMerger(store.entries, inspection).carried_over):
                names += [*store.tiling.roi_include, *store.tiling.roi_exclude]
    return names


def update_store(
    path: Path, order: TilingRequest, reporter: Reporter, before_replacing: Callable[[], None] = lambda: None
) -> Tiled:
    """Bring a store up to date. `before_replacing` is called first if it held other patches, cases or labels."""
    with claim_store(path, order):
        drafted = draft_store(path, order, reporter)
        if drafted.replaces_content:
            before_replacing()
        return commit_store(drafted)


def claim_store(path: Path, order: TilingRequest) -> AbstractContextManager[None]:
    """`draft_store` and `commit_store` need it."""
    sources = order.inspection.sources
    if not sources and not order.stores:
        if order.inspection.problems:
            raise InputError(*order.inspection.problems)
        raise InputError("There is nothing to tile. Name a slide.")
    if any(source.row.path.resolve().is_relative_to(path.resolve()) for source in sources):
        raise InputError(f"{path}: holds the slides, and a store needs a folder of its own. Choose another -o.")
    return claim_folder(path, STORE_KIND, (PARTS_FOLDER, PATCH_TABLE, QUALITY_PAGE))


def draft_store(path: Path, order: TilingRequest, reporter: Reporter) -> StoreDraft:
    """It only adds parts, so the store stays as it was for its readers."""
    settings, artifact = order.settings, Artifact.open(path)
    before = Store.from_manifest(artifact) if artifact.details else Store(path, settings.size, [], {})
    merged = [Store.open(other) for other in order.stores if not other.samefile(path)]
    keeps_old = order.keep_others or len(merged) < len(order.stores)
    merger = EntryMerger(before.entries if keeps_old else [], order.inspection)
    _require_alike(order, before, merger.carried_over, merged)

    arrived, failed = _arrivals(path, order, merged, reporter)
    failures = failure_problems(failed)
    entries, notices = merger.merge(arrived.entries)
    cut_now = {entry.image for entry in arrived.entries}
    if differing_tile_settings(before.tiling, settings, [entry for entry in entries if entry.image not in cut_now]):
        raise InputError(*failures, f"{path} is left as it was.")
    raise_if_problems(case_problems(entries) + shared_image_problems(entries), f"{path}, with the new input,")
    for notice in notices:
        reporter.say(notice)

    inherited = {**before.inherited, **arrived.inherited}
    earlier = [entry for other in ([before, *merged] if keeps_old else merged) for entry in other.unread]
    unread = merger.list_unread(earlier, failed, entries)
    store = Store(path, settings.size, entries, inherited, tiling=_as_cut(settings, entries), unread=unread)
    assign_store_key(store, before, order.key_file)
    tiled = Tiled(store, failures, store.no_patch_problems(arrived.entries))
    manifest = build_manifest(STORE_KIND, store.key, store.tiling.model_dump(mode="json"), *store.to_outcome())
    replaces_content = bool(before.entries) and before.key != store.key
    return StoreDraft(tiled, Artifact(path, manifest), not before.entries, replaces_content)


def _require_alike(order: TilingRequest, before: Store, carried: Sequence[Entry], merged: Sequence[Store]) -> None:
    """Before any cutting: all that the store will hold must be cut by the same settings, and be scaled or not."""
    inspection = order.inspection
    if names := differing_tile_settings(before.tiling, order.settings, carried):
        earlier = format_tile_settings(before.tiling, names)
        cause = f"{before.path}: holds other images, cut with other settings ({earlier})."
        raise InputError(*inspection.problems, f"{cause} Name them too, or choose another -o.")
    for other in merged:
        if names := differing_tile_settings(other.tiling, order.settings, other.entries):
            raise InputError(
                f"{other.path}: was cut with {format_tile_settings(other.tiling, names)}, not "
                f"{format_tile_settings(order.settings, names)}, so it cannot be merged. Give its slides."
            )
    if not order.may_mix_scales:
        held = [*carried, *(entry for other in merged for entry in other.entries)]
        subject = f"{before.path}, with the new input," if carried else "The input"
        raise_if_problems(mixed_scale_problems([*held, *inspection.sources], only_ready_made=True), subject)


def _arrivals(
    path: Path, order: TilingRequest, merged: Sequence[Store], reporter: Reporter
) -> tuple[Store, list[ImageFailure]]:
    """What is cut or copied now, and the failures."""
    inspection, settings = order.inspection, order.settings
    for notice in group_messages(inspection.notices):
        reporter.say(notice)
    if order.scheduler:
        write_parts_on_cluster(order.scheduler, path / PARTS_FOLDER, settings, inspection.sources, reporter)
    with ThreadPool(order.workers) as workers:
        writer = PartWriter(path / PARTS_FOLDER, settings, workers)
        entries = write_parts(writer, inspection.sources, reporter)
    failed, inherited = inspection.failed + writer.failed, dict(writer.inherited)
    for other in merged:
        copy_parts(other, path)
        entries += other.entries
        inherited |= other.inherited
    if not entries and not order.stores:
        raise InputError(*failure_problems(failed))
    return Store(path, settings.size, entries, inherited), failed


def _as_cut(settings: TileSettings, entries: Sequence[Entry]) -> TileSettings:
    """A store of exported patches records how they were chosen, so that its models cut new slides alike."""
    selections = set() if any(entry.kind == "slide" for entry in entries) else read_patch_selections(entries)
    return settings.model_copy(update=selections.pop().model_dump()) if len(selections) == 1 else settings


def commit_store(drafted: StoreDraft) -> Tiled:
    """Write the index. Parts that it no longer lists are deleted, unless someone may still read them."""
    store = drafted.tiled.store
    if len(store):
        save_inherited_audits(store)
    write_quality_page(store)
    store.write_patch_table()
    write_json(store.path / MANIFEST, drafted.artifact.manifest)
    delete_unused_parts(store)
    return replace(drafted.tiled, store=Store.open(store.path))


class KeyedOrder(Record):
    key: str
    contents: list[str]  # of the entries, in order


class KeyedOrders(RootModel[dict[str, KeyedOrder]]):
    """By a digest of their sorted contents."""


def assign_store_key(store: Store, before: Store, key_file: Path | None) -> None:
    """Give `store` its key, and the order of entries that the key stands for.

    Version 0.1 keyed a store by its table's order and file names, which cannot be worked out again. `key_file` keeps
    such a key, for when the store comes back to that content.
    """
    known: dict[str, KeyedOrder] = {}
    if key_file:
        with suppress(OSError, ValidationError):
            known = KeyedOrders.model_validate_json(key_file.read_bytes()).root
    with suppress(InputError):  # an old part may have been deleted
        earlier = [before.content_digest(entry) for entry in before.entries]
        if earlier and (name := digest(sorted(earlier))) not in known:
            known[name] = KeyedOrder(key=before.key, contents=earlier)
            if key_file and before.key != digest(earlier):
                write_json(key_file, KeyedOrders(known).model_dump(), indent=None)
    contents = [store.content_digest(entry) for entry in store.entries]
    chosen = known.get(digest(sorted(contents)), KeyedOrder(key=digest(contents), contents=contents))
    place = {content: number for number, content in enumerate(chosen.contents)}
    ranked = sorted(zip(contents, store.entries, strict=True), key=lambda pair: place[pair[0]])
    store.key, store.entries = chosen.key, [entry for _, entry in ranked]


def draft_linked_store(
    path: Path, source: Store, entries: Sequence[Entry], unread: Sequence[Entry], key_file: Path | None
) -> StoreDraft:
    """As `draft_store`, but of `entries` whose parts are in `source`. Nothing is cut."""
    artifact = Artifact.open(path)
    before = Store.from_manifest(artifact) if artifact.details else Store(path, source.size, [], {})
    if path.samefile(source.path) and _comparable_entries(entries) != _comparable_entries(before.entries):
        raise InputError(f"{path}: would lose its labels or some of its patches to this study. Choose another -o.")
    copy_parts(Store(source.path, source.size, entries, {}), path, _link_or_copy)
    link_cached_features(source.path, path)
    store = Store(path, source.size, entries, source.inherited, tiling=source.tiling, unread=unread)
    assign_store_key(store, before, key_file)
    manifest = build_manifest(STORE_KIND, store.key, store.tiling.model_dump(mode="json"), *store.to_outcome())
    replaces_content = bool(before.entries) and before.key != store.key
    tiled = Tiled(store, [], store.no_patch_problems(entries))
    return StoreDraft(tiled, Artifact(path, manifest), not before.entries, replaces_content)


def _comparable_entries(entries: Sequence[Entry]) -> list[str]:
    return sorted(repr(replace(entry, labels_from=None)) for entry in entries)


def link_cached_features(source: Path, target: Path) -> None:
    """From one store to another. One that cannot be written to goes without."""
    with suppress(OSError):
        for file in (source / FEATURE_CACHE_FOLDER).glob("[!.]*.safetensors"):
            if not (target / FEATURE_CACHE_FOLDER / file.name).exists():
                (target / FEATURE_CACHE_FOLDER).mkdir(exist_ok=True)
                _link_or_copy(file, target / FEATURE_CACHE_FOLDER / file.name)


def _link_or_copy(source: Path | str, target: Path | str) -> None:
    """These files never change, so a hard link is as good as a copy, and takes no room."""
    try:
        os.link(source, target)
    except OSError:  # on another disk
        shutil.copyfile(source, target)
