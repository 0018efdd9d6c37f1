"""Bringing a store up to date with a list of images."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from wsi_ipf.core.errors import InputError, refuse
from wsi_ipf.core.files import write_json
from wsi_ipf.core.listing import grouped, in_grouped_lines
from wsi_ipf.core.log import logged
from wsi_ipf.core.progress import SILENT, Reporter
from wsi_ipf.core.threads import Workers
from wsi_ipf.experiment.cases import case_problems
from wsi_ipf.pathology.cohort.inputs import Paths, gather, require_plausible_mpp
from wsi_ipf.pathology.cohort.sources import Failure, Inspection, class_problems, duplicate_problems, messages
from wsi_ipf.pathology.slides.settings import TileSettings
from wsi_ipf.pathology.store.combining import Succession, shared_images
from wsi_ipf.pathology.store.cutting import Cutter
from wsi_ipf.pathology.store.filling import clear_unused_parts, copy_parts, cut_all, cut_on_cluster
from wsi_ipf.pathology.store.index import KIND, PARTS, QUALITY_PAGE, TABLE, Entry, Store
from wsi_ipf.pathology.store.intake import take_in
from wsi_ipf.pathology.store.keys import assign_key
from wsi_ipf.pathology.store.quality_page import write_page
from wsi_ipf.pathology.store.sidecar import selections_of
from wsi_ipf.pathology.store.uniformity import described, differing_settings, mixed_scales
from wsi_ipf.pathology.store.verdicts import keep_arrived_audits
from wsi_ipf.workflow.artifacts import MANIFEST, Artifact, new_manifest
from wsi_ipf.workflow.folders import claimed
from wsi_ipf.workflow.machines import Scheduler


@dataclass(frozen=True)
class Order:
    """What a store is to hold."""

    inspection: Inspection
    settings: TileSettings
    stores: Sequence[Path] = ()  # to merge into it
    keep_others: bool = False  # the images that it holds and that are not named now
    workers: int | None = None
    scheduler: Scheduler = None
    key_file: Path | None = None  # see `assign_key`
    may_mix_scales: bool = False  # ready-made patches of no known scale beside other images


@dataclass(frozen=True)
class Tiled:
    store: Store
    failures: list[str]  # a message for each image that could not be read
    empty: list[str]  # a message for each slide that gave no patch


@dataclass(frozen=True)
class Draft:
    """A store whose parts are cut, and whose index is not yet written."""

    tiled: Tiled
    artifact: Artifact  # as it will be, so that work on it can be planned
    is_first: bool  # the store has no index yet
    replaces_other: bool  # it has one, of other patches, cases or labels


def tile(
    inputs: Paths,
    output: Path | str,
    *,
    mpp: float | None = None,
    roi: Path | str | None = None,
    scene: int | None = None,
    class_folders: bool | None = None,
    workers: int | None = None,
    scheduler: Scheduler = None,
    reporter: Reporter = SILENT,
    **settings: Any,
) -> Tiled:
    """Cut slides into patches, and add them to a store. `settings` are the fields of `TileSettings`."""
    output, resolved = Path(output), tile_settings({}, settings)
    require_plausible_mpp(mpp)
    rows, stores = gather(inputs, reporter, roi=roi, scene=scene, class_folders=class_folders)
    with Workers(workers) as pool:
        inspection = take_in(rows, resolved, mpp, pool)
    if mpp and stores:
        inspection.notices.append(f"--mpp {mpp} is ignored for {stores[0]}, which is cut already.")
    in_use = _classes_in_use([output, *stores], inspection)
    refuse(duplicate_problems(inspection.sources) + class_problems(inspection, resolved, in_use), "The input")
    order = Order(inspection, resolved, stores, keep_others=True, workers=workers, scheduler=scheduler)
    with claimed_store(output, order), logged(reporter, output) as log:
        return commit(draft(output, order, log))


def tile_settings(base: dict[str, Any], given: dict[str, Any]) -> TileSettings:
    if given.get("patch_um") is not None:
        if given.get("patch_px") is not None:
            raise InputError("Give --patch-um or --patch-px, not both.")
        base = base | {"patch_px": None}
    return TileSettings.resolve(base, given)


def _classes_in_use(stores: Sequence[Path], inspection: Inspection) -> list[str]:
    """The region classes by which other slides were cut. A slide that joins them need not have each one."""
    names: list[str] = []
    for path in stores:
        with suppress(InputError):  # the output need not be a store yet
            store = Store.described_by(Artifact.open(path, KIND))
            if any(entry.in_regions for entry in Succession(store.entries, inspection).carried):
                names += [*store.tiling.roi_include, *store.tiling.roi_exclude]
    return names


def update_store(
    path: Path, order: Order, reporter: Reporter, before_replacing: Callable[[], None] = lambda: None
) -> Tiled:
    """Bring a store up to date. `before_replacing` is called first if it held other patches, cases or labels."""
    with claimed_store(path, order):
        drafted = draft(path, order, reporter)
        if drafted.replaces_other:
            before_replacing()
        return commit(drafted)


def claimed_store(path: Path, order: Order) -> AbstractContextManager[None]:
    """`draft` and `commit` need it."""
    sources = order.inspection.sources
    if not sources and not order.stores:
        raise InputError(in_grouped_lines(*order.inspection.failures) or "There is nothing to tile. Name a slide.")
    if any(source.row.path.resolve().is_relative_to(path.resolve()) for source in sources):
        raise InputError(f"{path}: holds the slides, and a store needs a folder of its own. Choose another -o.")
    return claimed(path, KIND, (PARTS, TABLE, QUALITY_PAGE))


def draft(path: Path, order: Order, reporter: Reporter) -> Draft:
    """It only adds parts, so the store stays as it was for its readers."""
    settings, artifact = order.settings, Artifact.open(path)
    before = Store.described_by(artifact) if artifact.details else Store(path, settings.size, [], {})
    merged = [Store.open(other) for other in order.stores if not other.samefile(path)]
    keeps_old = order.keep_others or len(merged) < len(order.stores)
    succession = Succession(before.entries if keeps_old else [], order.inspection)
    _require_alike(order, before, succession.carried, merged)

    arrived, failed = _arrivals(path, order, merged, reporter)
    failures = messages(failed)
    entries, notices = succession.combined(arrived.entries)
    cut_now = {entry.image for entry in arrived.entries}
    if differing_settings(before.tiling, settings, [entry for entry in entries if entry.image not in cut_now]):
        raise InputError(in_grouped_lines(*failures, f"{path} is left as it was."))
    refuse(case_problems(entries) + shared_images(entries), f"{path}, with the new input,")
    for notice in notices:
        reporter.say(notice)

    inherited = {**before.inherited, **arrived.inherited}
    earlier = [entry for other in ([before, *merged] if keeps_old else merged) for entry in other.unread]
    unread = succession.unread(earlier, failed, entries)
    store = Store(path, settings.size, entries, inherited, tiling=_as_cut(settings, entries), unread=unread)
    assign_key(store, before, order.key_file)
    tiled = Tiled(store, failures, store.why_empty(arrived.entries))
    manifest = new_manifest(KIND, store.key, store.tiling.model_dump(mode="json"), *store.index())
    replaces_other = bool(before.entries) and before.key != store.key
    return Draft(tiled, Artifact(path, manifest), not before.entries, replaces_other)


def _require_alike(order: Order, before: Store, carried: Sequence[Entry], merged: Sequence[Store]) -> None:
    """Before any cutting: all that the store will hold must be cut by the same settings, and be scaled or not."""
    inspection = order.inspection
    if names := differing_settings(before.tiling, order.settings, carried):
        cause = f"{before.path}: holds other images, cut with other settings ({described(before.tiling, names)})."
        raise InputError(in_grouped_lines(*inspection.failures, f"{cause} Name them too, or choose another -o."))
    for other in merged:
        if names := differing_settings(other.tiling, order.settings, other.entries):
            raise InputError(
                f"{other.path}: was cut with {described(other.tiling, names)}, not "
                f"{described(order.settings, names)}, so it cannot be merged. Give its slides."
            )
    if not order.may_mix_scales:
        held = [*carried, *(entry for other in merged for entry in other.entries)]
        subject = f"{before.path}, with the new input," if carried else "The input"
        refuse(mixed_scales([*held, *inspection.sources], only_ready_made=True), subject)


def _arrivals(path: Path, order: Order, merged: Sequence[Store], reporter: Reporter) -> tuple[Store, list[Failure]]:
    """What is cut or copied now, and the failures."""
    inspection, settings = order.inspection, order.settings
    for notice in grouped(inspection.notices):
        reporter.say(notice)
    if order.scheduler:
        cut_on_cluster(order.scheduler, path / PARTS, settings, inspection.sources, reporter)
    with Workers(order.workers) as workers:
        cutter = Cutter(path / PARTS, settings, workers)
        entries = cut_all(cutter, inspection.sources, reporter)
    failed, inherited = inspection.failed + cutter.failed, dict(cutter.inherited)
    for other in merged:
        copy_parts(other, path)
        entries += other.entries
        inherited |= other.inherited
    if not entries and not order.stores:
        raise InputError(in_grouped_lines(*messages(failed)))
    return Store(path, settings.size, entries, inherited), failed


def _as_cut(settings: TileSettings, entries: Sequence[Entry]) -> TileSettings:
    """A store of exported patches records how they were chosen, so that its models cut new slides alike."""
    selections = set() if any(entry.kind == "slide" for entry in entries) else selections_of(entries)
    return settings.model_copy(update=selections.pop().model_dump()) if len(selections) == 1 else settings


def commit(drafted: Draft) -> Tiled:
    """Write the index. Parts that it no longer lists are deleted, unless someone may still read them."""
    store = drafted.tiled.store
    if len(store):
        keep_arrived_audits(store)
    write_page(store)
    store.describe()
    write_json(store.path / MANIFEST, drafted.artifact.manifest)
    clear_unused_parts(store)
    return replace(drafted.tiled, store=Store.open(store.path))
