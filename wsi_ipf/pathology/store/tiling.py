"""Tiling into a store: draft its parts and key, or link those of another store, then commit its index."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from wsi_ipf.core.errors import InputError, Problem, TileOption, group_messages, raise_if_problems
from wsi_ipf.core.files import link_or_copy, write_json
from wsi_ipf.core.progress import SILENT, Reporter, log_to_folder, pluralise
from wsi_ipf.core.threads import ThreadPool
from wsi_ipf.experiment.cases import case_problems
from wsi_ipf.experiment.publisher import QUALITY_PAGE, STORE_DIR, Publisher
from wsi_ipf.pathology.cohort.inputs import InputPaths, require_plausible_mpp, resolve_inputs
from wsi_ipf.pathology.cohort.sources import ImageFailure, Inspection, failure_problems
from wsi_ipf.pathology.slides.settings import TileSettings
from wsi_ipf.pathology.store.feature_cache import delete_unused_features, link_cached_features
from wsi_ipf.pathology.store.index import PARTS_FOLDER, PATCH_TABLE, STORE_KIND, Entry
from wsi_ipf.pathology.store.inspection import image_problems, inspect_images
from wsi_ipf.pathology.store.merge import EntryMerger, assign_store_key, shared_image_problems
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
from wsi_ipf.workflow.artifacts import MANIFEST, Artifact, build_manifest
from wsi_ipf.workflow.folders import claim_folder
from wsi_ipf.workflow.machines import DaskScheduler

Commit = Literal["now", "with results", "never"]


@dataclass(frozen=True)
class TilingRequest:
    """What a store is to hold.

    Attributes:
        inspection: The images to cut.
        settings: How to cut them.
        stores: Other stores to merge into it.
        keep_others: Whether it keeps the images that it holds and that are not named now.
        workers: The number of threads, or None for the default.
        scheduler: A Dask cluster on which to cut the slides.
        key_file: Where the keys of version 0.1 are kept. See `assign_store_key`.
        may_mix_scales: Whether ready-made patches of no known scale may stand beside other images.
        linked: Another store's entries under new labels, whose parts are shared in place of cutting anything.
    """

    inspection: Inspection
    settings: TileSettings
    stores: Sequence[Path] = ()
    keep_others: bool = False
    workers: int | None = None
    scheduler: DaskScheduler = None
    key_file: Path | None = None
    may_mix_scales: bool = False
    linked: Store | None = None


@dataclass(frozen=True)
class Tiled:
    """The result of tiling: the store, and the images that gave it no patch.

    Attributes:
        store: The store, with all that it holds now.
        read_problems: A problem for each image that could not be read. `failures` gives them as text.
        empty_problems: A problem for each slide that was read and gave no patch. `empty` gives them as text.
    """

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

    def __repr__(self) -> str:
        failures = pluralise(len(self.read_problems), "failure")
        return f"Tiled({self.store!r}, {failures}, {pluralise(len(self.empty_problems), 'empty slide')})"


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
    """Cut slides into patches, and add them to a store. Slides that it holds already are not cut again.

    Args:
        inputs: One or more slides, ready-made patches, folders of them, cohort tables or other stores.
        output: The store's folder, which is made if need be.
        mpp: Microns per pixel, for images whose scale is not known. Pictures are then cut as slides.
        roi: A region file, if the input is one slide. For several, use a table's `roi` column.
        scene: The scene to read from files that have several, unless a table gives one.
        class_folders: Whether the names of folders of pictures are labels. If None, they are if they look like classes.
        workers: The number of threads, or None for the default.
        scheduler: A Dask cluster on which to cut the slides.
        reporter: Receives progress and notices. By default nothing is printed.
        **settings: The fields of `TileSettings`: `patch_um` or `patch_px`, `size`, `min_tissue`, `min_focus`,
            `overlap`, `roi_include`, `roi_exclude` and `czi_colour`.

    Returns:
        The `store`, with messages for the images that could not be read (`failures`) or gave no patch (`empty`).

    Raises:
        InputError: The input or a setting is bad, no image can be read, or the store was cut with other settings.

    Example:
        >>> tiled = wsi_ipf.tile("cohort.csv", "out/store", size=224)
        >>> pixels = tiled.store.view(["007"]).load()
    """
    output = Path(output)
    tile_settings = resolve_tile_settings({}, settings)
    require_plausible_mpp(mpp)
    rows, stores = resolve_inputs(inputs, reporter, roi=roi, scene=scene, class_folders=class_folders)
    with ThreadPool(workers) as pool:
        inspection = inspect_images(rows, tile_settings, mpp, pool)
    if mpp and stores:
        inspection.notices.append(f"--mpp {mpp} is ignored for {stores[0]}, which is cut already.")
    known_classes = _find_classes_in_use([output, *stores], inspection)
    raise_if_problems(image_problems(inspection, tile_settings, known_classes), "The input")
    request = TilingRequest(inspection, tile_settings, stores, keep_others=True, workers=workers, scheduler=scheduler)
    with claim_store(output, request), log_to_folder(reporter, output) as log:
        return commit_store(draft_store(output, request, log))


def resolve_tile_settings(base: dict[str, Any], overrides: dict[str, Any]) -> TileSettings:
    """Return the `base` settings with the user's overrides, whose `patch_um` replaces a `patch_px`."""
    if overrides.get("patch_um") is not None:
        if overrides.get("patch_px") is not None:
            raise InputError(
                Problem(None, ("Give ", TileOption("patch_um"), " or ", TileOption("patch_px"), ", not both."))
            )
        base = base | {"patch_px": None}
    return TileSettings.resolve(base, overrides)


def _find_classes_in_use(stores: Sequence[Path], inspection: Inspection) -> list[str]:
    """Return the region classes by which other slides were cut, which a new slide need not all have."""
    names: list[str] = []
    for path in stores:
        with suppress(InputError):  # the output need not be a store yet
            store = Store.from_manifest(Artifact.open(path, STORE_KIND))
            if any(entry.in_regions for entry in EntryMerger(store.entries, inspection).carried_over):
                names += [*store.tiling.roi_include, *store.tiling.roi_exclude]
    return names


def prepare_store(
    publisher: Publisher, request: TilingRequest, *, commit: Commit = "now", refusal: str | None = None
) -> StoreDraft:
    """Bring the store in a command's folder up to date, so that it never contradicts the results beside it.

    Args:
        publisher: The publisher of the command's folder.
        request: What the store is to hold.
        commit: When the store's index and quality page are replaced, if there are earlier ones.
            With "now", results of other content are first moved aside; it is for studies, whose long runs show the
            new quality page at once. With "with results", a run that fails leaves the folder as it was.
            "never" is for a dry run.
        refusal: If given, an image that gave no patch is an error, whose message ends with this remedy.

    Returns:
        The store as it is or will be.
    """
    path = publisher.folder / STORE_DIR
    with claim_store(path, request):
        draft = draft_store(path, request, publisher.reporter)
        if commit == "now" and draft.replaces_content:
            publisher.withdraw()
        if commit == "with results" and publisher.has_results:
            draft = _commit_with_results(publisher, request, draft, refusal)
        elif commit != "never" or draft.is_first:
            draft = replace(draft, tiled=commit_store(draft))
    if refusal and draft.tiled.problems:
        raise InputError(*draft.tiled.problems, refusal)
    return draft


def _commit_with_results(
    publisher: Publisher, request: TilingRequest, draft: StoreDraft, refusal: str | None
) -> StoreDraft:
    """Return the draft with a store that can be read already, and commit it once the results are published."""
    store = Store.from_manifest(draft.artifact)
    store.artifact = draft.artifact
    # The draft's own messages point to a quality page, which a run that is refused does not write.
    empty_problems = [store.no_patch_problem(entry) for entry in store.entries if not entry.count]
    if refusal and draft.tiled.problems:
        raise InputError(*draft.tiled.read_problems, *empty_problems, refusal)
    if not len(store):
        raise InputError("There is nothing to score.", *draft.tiled.read_problems, *empty_problems)

    def commit() -> None:
        with claim_store(store.path, request):
            commit_store(draft)

    publisher.after_publishing.append(commit)
    return replace(draft, tiled=replace(draft.tiled, store=store))


def update_store(path: Path, request: TilingRequest, reporter: Reporter) -> Tiled:
    """Bring a store that no results describe up to date."""
    with claim_store(path, request):
        return commit_store(draft_store(path, request, reporter))


def claim_store(path: Path, request: TilingRequest) -> AbstractContextManager[None]:
    """Check that there is something to tile, and return the lock that drafting and committing need."""
    sources = request.inspection.sources
    if not sources and not request.stores and request.linked is None:
        if request.inspection.problems:
            raise InputError(*request.inspection.problems)
        raise InputError("There is nothing to tile. Name a slide.")
    if any(source.row.path.resolve().is_relative_to(path.resolve()) for source in sources):
        raise InputError(f"{path}: holds the slides, and a store needs a folder of its own. Choose another -o.")
    return claim_folder(path, STORE_KIND, (PARTS_FOLDER, PATCH_TABLE, QUALITY_PAGE))


def draft_store(path: Path, request: TilingRequest, reporter: Reporter) -> StoreDraft:
    """Write a store's new parts, and work out its index. Its readers still see the store as it was."""
    artifact = Artifact.open(path)
    before = Store.from_manifest(artifact) if artifact.details else Store(path, request.settings.size, [], {})
    if request.linked is None:
        tiled = _cut_parts(path, request, before, reporter)
    else:
        tiled = _link_parts(path, request.linked, before)
    store = tiled.store
    assign_store_key(store, before, request.key_file)
    manifest = build_manifest(STORE_KIND, store.key, store.tiling.model_dump(mode="json"), *store.to_task_result())
    replaces_content = bool(before.entries) and before.key != store.key
    return StoreDraft(tiled, Artifact(path, manifest), is_first=not before.entries, replaces_content=replaces_content)


def _cut_parts(path: Path, request: TilingRequest, before: Store, reporter: Reporter) -> Tiled:
    """Cut the request's images, and merge them and its other stores with the entries of `before`."""
    settings = request.settings
    other_stores = [Store.open(other) for other in request.stores if not other.samefile(path)]
    keeps_old = request.keep_others or len(other_stores) < len(request.stores)
    merger = EntryMerger(before.entries if keeps_old else [], request.inspection)
    _require_uniform(request, before, merger.carried_over, other_stores)

    arrived, failed = _write_new_parts(path, request, other_stores, reporter)
    failures = failure_problems(failed)
    entries, notices = merger.merge(arrived.entries)
    cut_now = {entry.image_key for entry in arrived.entries}
    cut_earlier = [entry for entry in entries if entry.image_key not in cut_now]
    if differing_tile_settings(before.tiling, settings, cut_earlier):  # a slide that was to be cut again has failed
        raise InputError(*failures, f"{path} is left as it was.")
    raise_if_problems(case_problems(entries) + shared_image_problems(entries), f"{path}, with the new input,")
    for notice in notices:
        reporter.say(notice)

    inherited = {**before.inherited, **arrived.inherited}
    earlier_stores = [before, *other_stores] if keeps_old else other_stores
    unread_earlier = [entry for other in earlier_stores for entry in other.unread]
    unread = merger.list_unread(unread_earlier, failed, entries)
    store = Store(path, settings.size, entries, inherited, tiling=_settings_to_record(settings, entries), unread=unread)
    return Tiled(store, failures, store.no_patch_problems(arrived.entries))


def _link_parts(path: Path, source: Store, before: Store) -> Tiled:
    """Share the parts and the cached features of another store's entries. Nothing is cut."""
    if path.samefile(source.path) and _comparable_entries(source.entries) != _comparable_entries(before.entries):
        raise InputError(f"{path}: would lose its labels or some of its patches to this study. Choose another -o.")
    copy_parts(source, path, link_or_copy)
    link_cached_features(source.path, path)
    store = Store(path, source.size, source.entries, source.inherited, tiling=source.tiling, unread=source.unread)
    return Tiled(store, [], store.no_patch_problems(source.entries))


def _comparable_entries(entries: Sequence[Entry]) -> list[str]:
    """Return entries in a form that ignores their order, and which table their labels came from."""
    return sorted(repr(replace(entry, labels_from=None)) for entry in entries)


def _require_uniform(
    request: TilingRequest, before: Store, carried: Sequence[Entry], other_stores: Sequence[Store]
) -> None:
    """Refuse, before any cutting, a store that would mix tiling settings, or scaled and unscaled images."""
    inspection = request.inspection
    names = differing_tile_settings(before.tiling, request.settings, carried)
    if names:
        earlier = format_tile_settings(before.tiling, names)
        cause = f"{before.path}: holds other images, cut with other settings ({earlier})."
        raise InputError(*inspection.problems, f"{cause} Name them too, or choose another -o.")
    for other in other_stores:
        names = differing_tile_settings(other.tiling, request.settings, other.entries)
        if names:
            raise InputError(
                f"{other.path}: was cut with {format_tile_settings(other.tiling, names)}, not "
                f"{format_tile_settings(request.settings, names)}, so it cannot be merged. Give its slides."
            )
    if not request.may_mix_scales:
        held = [*carried, *(entry for other in other_stores for entry in other.entries)]
        subject = f"{before.path}, with the new input," if carried else "The input"
        raise_if_problems(mixed_scale_problems([*held, *inspection.sources], only_ready_made=True), subject)


def _write_new_parts(
    path: Path, request: TilingRequest, other_stores: Sequence[Store], reporter: Reporter
) -> tuple[Store, list[ImageFailure]]:
    """Cut the images and copy the other stores' parts. Return a store of those alone, and the failures."""
    inspection = request.inspection
    settings = request.settings
    for notice in group_messages(inspection.notices):
        reporter.say(notice)
    if request.scheduler:
        write_parts_on_cluster(request.scheduler, path / PARTS_FOLDER, settings, inspection.sources, reporter)
    with ThreadPool(request.workers) as workers:
        writer = PartWriter(path / PARTS_FOLDER, settings, workers)
        entries = write_parts(writer, inspection.sources, reporter)
    failed = inspection.failed + writer.failed
    inherited = dict(writer.inherited)
    for other in other_stores:
        copy_parts(other, path)
        entries += other.entries
        inherited |= other.inherited
    if not entries and not request.stores:
        raise InputError(*failure_problems(failed))
    return Store(path, settings.size, entries, inherited), failed


def _settings_to_record(settings: TileSettings, entries: Sequence[Entry]) -> TileSettings:
    """Return a store's settings. Exported patches bring their selection, so that models cut new slides alike."""
    if any(entry.kind == "slide" for entry in entries):
        return settings
    selections = read_patch_selections(entries)
    if len(selections) != 1:
        return settings
    return settings.model_copy(update=selections.pop().model_dump())


def commit_store(draft: StoreDraft) -> Tiled:
    """Write the index. Unused parts, unless someone may still read them, and unused features are deleted."""
    store = draft.tiled.store
    if len(store):
        save_inherited_audits(store)
    write_quality_page(store)
    store.write_patches_csv()
    write_json(store.path / MANIFEST, draft.artifact.manifest)
    delete_unused_parts(store)
    delete_unused_features(store)
    return replace(draft.tiled, store=Store.open(store.path))
