"""The merge of new images into a store's entries: which stay, under what names, and in what order and key."""

import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from pydantic import RootModel, ValidationError

from wsi_ipf.core.digests import digest
from wsi_ipf.core.errors import InputError, Problem, TileOption
from wsi_ipf.core.files import write_json
from wsi_ipf.core.names import canonical_name, fold_case, join_names, preferred_spellings
from wsi_ipf.core.progress import pluralise
from wsi_ipf.pathology.cohort.sources import ImageFailure, Inspection
from wsi_ipf.pathology.cohort.table import NO_CASE, ImageKey
from wsi_ipf.pathology.store.index import Entry
from wsi_ipf.pathology.store.views import Store
from wsi_ipf.workflow.artifacts import Record

MAX_NAMED = 10


class EntryMerger:
    """The effect of an input on the entries that a store already has, which is known before anything is cut.

    A store follows its tables: when the input holds the present version of one, the images that it no longer lists are
    removed. All other entries stay.

    Args:
        old: The store's entries.
        inspection: The input.
    """

    def __init__(self, old: Sequence[Entry], inspection: Inspection) -> None:
        self.old = old
        self.rows = {row.image_key: row for row in inspection.rows}
        self.tables = {row.table for row in inspection.rows if row.table}
        self._readable = {source.row.image_key for source in inspection.sources}
        self._input_digests = {digest for source in inspection.sources for digest in source.digests}
        self._followed_tables = self._find_followed_tables()

    def _find_followed_tables(self) -> set[str | None]:
        """Return the old entries' tables of which the input holds the present version."""
        by_table = defaultdict(list)
        for entry in self.old:
            if entry.from_table and self.tables:
                by_table[entry.table].append(entry)
        return {table for table, entries in by_table.items() if self._is_followed(table, entries)}

    def _is_followed(self, table: str | None, entries: Sequence[Entry]) -> bool:
        """Return whether the input holds the present version of the table that listed these entries."""
        cases = {row.case for row in self.rows.values() if row.table}
        repeated = [entry.image_key in self.rows or self._is_in_input(entry) for entry in entries]
        # The case counts too, as its path may have been corrected.
        share = fmean(is_repeated or entry.case in cases for is_repeated, entry in zip(repeated, entries, strict=True))
        if table is None:  # version 0.1 recorded none
            return share >= 0.5
        if Path(table) in self.tables:
            return True
        if not Path(table).exists():  # it was moved or renamed
            return any(repeated)
        has_same_name = Path(table).name in {path.name for path in self.tables}
        return any(repeated) and (share > 0.5 or (has_same_name and share == 0.5))  # or it was saved under another name

    def _is_in_input(self, entry: Entry) -> bool:
        """Return whether the input holds the entry's image, under whatever path."""
        return not self._input_digests.isdisjoint(entry.sources)

    def _is_unlisted(self, entry: Entry) -> bool:
        """Return whether the entry's table no longer lists it."""
        return entry.from_table and entry.table in self._followed_tables and entry.image_key not in self.rows

    @property
    def carried_over(self) -> list[Entry]:
        """The old entries that stay without being cut again."""
        return [entry for entry in self.old if not self._is_superseded(entry)]

    def _is_superseded(self, entry: Entry) -> bool:
        """Return whether the entry's image is cut again, is no longer listed, or was moved."""
        if entry.image_key in self._readable or self._is_unlisted(entry):
            return True
        return self._is_in_input(entry) and _is_gone(entry)

    def merge(self, fresh: Sequence[Entry]) -> tuple[list[Entry], list[str]]:
        """Return the store's entries with the `fresh` ones, and notices. Old entries keep their place and name."""
        arriving = {entry.image_key for entry in fresh}
        entries, new = self._update_known_entries(fresh, arriving)
        not_arriving = [entry for entry in entries.values() if entry.image_key not in arriving]
        removed = [entry for entry in not_arriving if self._is_unlisted(entry)]
        failed = [entry for entry in not_arriving if entry.image_key in self.rows]
        for entry in removed:
            del entries[entry.image_key]
        for entry in failed:
            entries[entry.image_key] = self._relabel_from_row(entry)

        kept = list(entries.values())
        merged = kept + _assign_names(new, kept)
        labels = preferred_spellings(entry.label for entry in merged)
        in_input = arriving | self.rows.keys()
        of_other_tables = [entry for entry in kept if entry.from_table and entry.image_key not in in_input]
        notices = _merge_notices(removed, failed, others=of_other_tables if self.tables else [])
        return [replace(entry, label=labels[entry.label]) for entry in merged], notices

    def _update_known_entries(
        self, fresh: Sequence[Entry], arriving: set[ImageKey]
    ) -> tuple[dict[ImageKey, Entry], list[Entry]]:
        """Return the old entries by image, updated from the fresh ones, and the fresh entries that are new."""
        entries = {entry.image_key: entry for entry in self.old}
        movable = {
            tuple(entry.sources): entry for entry in self.old if entry.sources and entry.image_key not in arriving
        }
        new = []
        for entry in map(self._with_table, fresh):
            known = entries.get(entry.image_key) or self._pop_moved_entry(entry, movable)
            if not known:
                new.append(entry)
                continue
            if known.table and entry.table and known.table not in self._followed_tables:
                entry = replace(entry, table=known.table)  # it goes on following the table that brought it
            entries[known.image_key] = _update_entry(known, entry)
        return entries, new

    def list_unread(
        self, old: Sequence[Entry], failed: Sequence[ImageFailure], entries: Sequence[Entry]
    ) -> list[Entry]:
        """Return the images that `entries` lack: those that `failed` now, and `old` ones still wanted."""
        held = {entry.image_key for entry in entries}
        earlier = [entry for entry in old if entry.image_key not in self.rows and self._is_still_wanted(entry)]
        lacking = [entry for entry in (*earlier, *map(_make_unread_entry, failed)) if entry.image_key not in held]
        return _assign_names(lacking, entries)

    def _is_still_wanted(self, entry: Entry) -> bool:
        """Return whether an image that failed earlier, and is not named now, should stay listed."""
        if entry.table:
            return Path(entry.table) not in self.tables and not self._is_unlisted(entry)
        return not _is_gone(entry)

    def _pop_moved_entry(self, entry: Entry, movable: dict[tuple[str, ...], Entry]) -> Entry | None:
        """Take from `movable` the old entry of a file that was moved, renamed or copied, if any."""
        earlier = movable.get(tuple(entry.sources))
        if earlier and (_is_gone(earlier) or earlier.case == entry.case or self._is_unlisted(earlier)):
            return movable.pop(tuple(entry.sources))
        return None

    def _with_table(self, entry: Entry) -> Entry:
        """Return the entry with the table that lists it in the input."""
        row = self.rows.get(entry.image_key)
        if not row:
            return entry  # from another store
        return replace(entry, table=str(row.table or ""))

    def _relabel_from_row(self, entry: Entry) -> Entry:
        """Give the old patches of an image that cannot be read now its present case and label."""
        row = self.rows[entry.image_key]
        listed = replace(entry, case=row.case, label=row.label, site=row.site, fold=row.fold)
        return _update_entry(entry, self._with_table(listed))


def _make_unread_entry(failure: ImageFailure) -> Entry:
    """Return the entry of an image that failed. Pages that show it are sent on, so its reason names no folder."""
    row = failure.row
    files = filter(None, (row.path, row.roi, *failure.related_paths))
    folders = {_make_printable(f"{path.parent}{os.sep}") for file in files for path in (file, file.resolve())}
    reason = _make_printable(str(failure.problem))
    for folder in sorted(folders, key=len, reverse=True):
        reason = reason.replace(folder, "")
    resolved_path, scene = row.image_key
    return Entry(
        name=_make_printable(row.path.stem),
        case=row.case,
        label=row.label,
        kind="patch" if row.ready_made else "slide",
        part="",
        start=0,
        count=0,
        path=_make_printable(resolved_path),
        scene=scene,
        table=str(row.table or ""),
        reason=reason,
    )


def _make_printable(name: str) -> str:
    """Replace what is not UTF-8 in a name, which may be why its image failed."""
    return name.encode(errors="replace").decode()


def _is_gone(entry: Entry) -> bool:
    """Return whether the entry's file no longer exists."""
    return not Path(entry.path or "").exists()


def _update_entry(known: Entry, entry: Entry) -> Entry:
    """Return a fresh entry under the name of the `known` one that it replaces.

    An image that is named without its table stays with its case. It never loses its regions or its scale unasked.
    """
    if known.in_regions and not entry.in_regions and not entry.case:
        raise InputError(f"{entry.path}: is in the store inside regions. Give them again, or choose another -o.")
    if (known.kind, entry.kind) == ("slide", "patch"):
        raise InputError(
            Problem(
                entry.path,
                "is in the store as a slide, and would now be shrunk to one patch.",
                (
                    "Give its pixel size again, with ",
                    TileOption("mpp"),
                    " or a table's `mpp` column, or choose another -o.",
                ),
            )
        )
    if known.from_table and not entry.from_table:
        case_source = known
    elif entry.case or known.case.startswith(NO_CASE):
        case_source = entry
    else:
        case_source = known
    case = case_source.case or known.name
    return replace(
        entry,
        name=known.name,
        case=case,
        label=case_source.label,
        site=case_source.site,
        fold=case_source.fold,
        table=case_source.table,
    )


def _assign_names(new: Sequence[Entry], kept: Sequence[Entry]) -> list[Entry]:
    """Name new entries by their files' stems, numbered if taken. One without a case becomes a case of its name."""
    names = {fold_case(entry.name) for entry in kept}
    cases = set(map(canonical_name, {entry.case for entry in (*kept, *new)}))
    clashes: Counter[str] = Counter()
    named: dict[ImageKey, Entry] = {}
    for entry in new:
        if entry.image_key in named:
            named[entry.image_key] = _update_entry(named[entry.image_key], entry)
            continue
        name = entry.name
        while fold_case(name) in names or (not entry.case and canonical_name(name) in cases):
            clashes[entry.name] += 1
            name = f"{entry.name}-{clashes[entry.name] + 1}"
        names.add(fold_case(name))
        if not entry.case:
            cases.add(canonical_name(name))
        named[entry.image_key] = replace(entry, name=name, case=entry.case or name)
    return list(named.values())


def _merge_notices(removed: Sequence[Entry], failed: Sequence[Entry], others: Sequence[Entry]) -> list[str]:
    """Say which entries were removed, which keep earlier patches, and which other tables listed."""
    notices = []
    if removed:
        notices.append(f"Removed from the store, as the table no longer lists them: {_list_entries(removed)}.")
    if any(entry.table is None for entry in removed):
        notices.append("If they belong to a second table, tile that again: this store did not record its tables.")
    if failed:
        notices.append(f"The store keeps the earlier patches of what could not be read now: {_list_entries(failed)}.")
    if others:
        notices.append(f"The store also keeps what other tables listed: {_list_entries(others)}.")
    return notices


def _list_entries(entries: Sequence[Entry]) -> str:
    """List entries for a notice. A long list starts with its length."""
    names = join_names(f"{entry.name} of case {entry.case}" for entry in entries[:MAX_NAMED])
    return names if len(entries) <= MAX_NAMED else f"{pluralise(len(entries), 'image')}, first {names}"


def shared_image_problems(entries: Sequence[Entry]) -> list[Problem]:
    """Return a problem for each labelled image that the entries hold under two cases."""
    first_by_digest: dict[str, Entry] = {}
    problems = []
    for entry in entries:
        if not entry.label:
            continue
        for source in entry.sources:
            first = first_by_digest.setdefault(source, entry)
            if first.case != entry.case:
                cause = f"{first.path} and {entry.path} are the same image, under cases {first.case} and {entry.case}"
                problems.append(Problem(entry.path, cause, "keep one", kind="image under two cases", inline=True))
    return list(dict.fromkeys(problems))


class KeyedOrder(Record):
    """A store's key, and the order of entries that it stands for."""

    key: str
    contents: list[str]  # the entries' content digests, in order


class KeyedOrders(RootModel[dict[str, KeyedOrder]]):
    """The content of a key file: each keyed order, by a digest of its sorted contents."""


def assign_store_key(store: Store, before: Store, key_file: Path | None) -> None:
    """Give `store` its key, and the order of entries that the key stands for.

    The same content keeps its key under other names and in another order, so that no work is done again. Version 0.1
    keyed a store by its table's order and file names, which cannot be worked out again. `key_file` keeps such a key,
    for when the store comes back to that content.
    """
    known = _collect_known_keys(before, key_file)
    contents = [store.content_digest(entry) for entry in store.entries]
    order = known.get(digest(sorted(contents)), KeyedOrder(key=digest(contents), contents=contents))
    positions = {content: index for index, content in enumerate(order.contents)}
    ranked = sorted(zip(contents, store.entries, strict=True), key=lambda pair: positions[pair[0]])
    store.key = order.key
    store.entries = [entry for _, entry in ranked]


def _collect_known_keys(before: Store, key_file: Path | None) -> dict[str, KeyedOrder]:
    """Return the key file's orders and that of `before`, which is added to the file if it cannot be worked out."""
    known: dict[str, KeyedOrder] = {}
    if key_file:
        with suppress(OSError, ValidationError):
            known = KeyedOrders.model_validate_json(key_file.read_bytes()).root
    with suppress(InputError):  # an old part may have been deleted
        contents = [before.content_digest(entry) for entry in before.entries]
        name = digest(sorted(contents))
        if contents and name not in known:
            known[name] = KeyedOrder(key=before.key, contents=contents)
            if key_file and before.key != digest(contents):
                write_json(key_file, KeyedOrders(known).model_dump(), indent=None)
    return known
