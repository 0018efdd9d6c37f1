"""The merge of new images into a store's entries: which stay, and under what names."""

import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

from wsi_ipf.core.errors import InputError, Problem, TileOption
from wsi_ipf.core.names import canonical_name, fold_case, preferred_spellings
from wsi_ipf.core.progress import pluralise
from wsi_ipf.pathology.cohort.sources import ImageFailure, Inspection
from wsi_ipf.pathology.cohort.table import NO_CASE, ImageKey
from wsi_ipf.pathology.store.index import Entry

MAX_NAMED = 10


class EntryMerger:
    """What the input does to the entries that a store already has. It is known before anything is cut."""

    def __init__(self, old: Sequence[Entry], inspection: Inspection) -> None:
        self.old = old
        self.rows = {row.image: row for row in inspection.rows}
        self.tables = {row.table for row in inspection.rows if row.table}
        self._readable = {source.row.image for source in inspection.sources}
        self._contents = {content for source in inspection.sources for content in source.digests}
        self._followed = self._followed_tables()

    def _followed_tables(self) -> set[str | None]:
        """The old entries' tables of which the input holds the present version."""
        by_table = defaultdict(list)
        for entry in self.old:
            if entry.from_table and self.tables:
                by_table[entry.table].append(entry)
        return {table for table, entries in by_table.items() if self._follows(table, entries)}

    def _follows(self, table: str | None, entries: Sequence[Entry]) -> bool:
        cases = {row.case for row in self.rows.values() if row.table}
        repeated = [entry.image in self.rows or self._has_content(entry) for entry in entries]
        # The case counts too, as its path may have been corrected.
        share = fmean(again or entry.case in cases for again, entry in zip(repeated, entries, strict=True))
        if table is None:  # version 0.1 recorded none
            return share >= 0.5
        if Path(table) in self.tables:
            return True
        if not Path(table).exists():  # it was moved or renamed
            return any(repeated)
        copied = Path(table).name in {given.name for given in self.tables}
        return any(repeated) and (share > 0.5 or (copied and share == 0.5))  # or it was saved under another name

    def _has_content(self, entry: Entry) -> bool:
        return not self._contents.isdisjoint(entry.sources)

    def _is_unlisted(self, entry: Entry) -> bool:
        return entry.from_table and entry.table in self._followed and entry.image not in self.rows

    @property
    def carried_over(self) -> list[Entry]:
        """The old entries that stay without being cut again."""
        return [
            entry
            for entry in self.old
            if not (entry.image in self._readable or self._is_unlisted(entry))
            and not (self._has_content(entry) and _is_gone(entry))
        ]

    def merge(self, fresh: Sequence[Entry]) -> tuple[list[Entry], list[str]]:
        """The store's entries, and what the user is to be told. Old ones keep their place and name."""
        entries = {entry.image: entry for entry in self.old}
        arriving = {entry.image for entry in fresh}
        left = {tuple(entry.sources): entry for entry in self.old if entry.sources and entry.image not in arriving}
        new = []
        for entry in map(self._with_table, fresh):
            if known := entries.get(entry.image) or self._moved_from(entry, left):
                if known.table and entry.table and known.table not in self._followed:
                    entry = replace(entry, table=known.table)  # it goes on following the table that brought it
                entries[known.image] = _updated(known, entry)
            else:
                new.append(entry)
        removed = [entry for entry in entries.values() if self._is_unlisted(entry) and entry.image not in arriving]
        failed = [entry for entry in entries.values() if entry.image in self.rows and entry.image not in arriving]
        for entry in removed:
            del entries[entry.image]
        for entry in failed:
            entries[entry.image] = self._as_listed(entry)
        kept = list(entries.values())
        whole = kept + _named(new, kept)
        labels = preferred_spellings(entry.label for entry in whole)
        named_now = arriving | self.rows.keys()
        others = [entry for entry in kept if entry.from_table and entry.image not in named_now]
        notices = _notices(removed, failed, others if self.tables else [])
        return [replace(entry, label=labels[entry.label]) for entry in whole], notices

    def list_unread(
        self, old: Sequence[Entry], failed: Sequence[ImageFailure], entries: Sequence[Entry]
    ) -> list[Entry]:
        """The images that the store lacks: those that failed now, and earlier ones that are still wanted."""
        held = {entry.image for entry in entries}
        earlier = [entry for entry in old if entry.image not in self.rows and self._is_still_wanted(entry)]
        lacking = [entry for entry in (*earlier, *map(_unread, failed)) if entry.image not in held]
        return _named(lacking, entries)

    def _is_still_wanted(self, entry: Entry) -> bool:
        if entry.table:
            return Path(entry.table) not in self.tables and not self._is_unlisted(entry)
        return not _is_gone(entry)

    def _moved_from(self, entry: Entry, left: dict[tuple[str, ...], Entry]) -> Entry | None:
        """The old entry of a file that was moved, renamed or copied."""
        earlier = left.get(tuple(entry.sources))
        if earlier and (_is_gone(earlier) or earlier.case == entry.case or self._is_unlisted(earlier)):
            return left.pop(tuple(entry.sources))
        return None

    def _with_table(self, entry: Entry) -> Entry:
        if not (row := self.rows.get(entry.image)):
            return entry  # from another store
        return replace(entry, table=str(row.table or ""))

    def _as_listed(self, entry: Entry) -> Entry:
        """An image that cannot be read this time keeps its patches, under the case and label that it has now."""
        row = self.rows[entry.image]
        listed = replace(entry, case=row.case, label=row.label, site=row.site, fold=row.fold)
        return _updated(entry, self._with_table(listed))


def _unread(failure: ImageFailure) -> Entry:
    """Pages that show it are sent on, so its reason names no folder."""
    row, (path, scene) = failure.row, failure.row.image
    reason, files = _printable(str(failure.problem)), filter(None, (row.path, row.roi, *failure.related_paths))
    folders = {_printable(f"{spelled.parent}{os.sep}") for file in files for spelled in (file, file.resolve())}
    for folder in sorted(folders, key=len, reverse=True):
        reason = reason.replace(folder, "")
    facts: dict[str, Any] = {"path": _printable(path), "scene": scene, "table": str(row.table or ""), "reason": reason}
    return Entry(
        _printable(row.path.stem), row.case, row.label, "patch" if row.ready_made else "slide", "", 0, 0, **facts
    )


def _printable(name: str) -> str:
    """An image may have failed because its name is not UTF-8."""
    return name.encode(errors="replace").decode()


def _is_gone(entry: Entry) -> bool:
    return not Path(entry.path or "").exists()


def _updated(known: Entry, entry: Entry) -> Entry:
    """An image that is named without its table stays with its case. It never loses its regions or scale unasked."""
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
        whose = known
    else:
        whose = entry if entry.case or known.case.startswith(NO_CASE) else known
    case = whose.case or known.name
    return replace(
        entry, name=known.name, case=case, label=whose.label, site=whose.site, fold=whose.fold, table=whose.table
    )


def _named(new: Sequence[Entry], kept: Sequence[Entry]) -> list[Entry]:
    """Each takes its file's stem, with a number where that is taken. One without a case is a case of that name."""
    names = {fold_case(entry.name) for entry in kept}
    cases = set(map(canonical_name, {entry.case for entry in (*kept, *new)}))
    clashes: Counter[str] = Counter()
    named: dict[ImageKey, Entry] = {}
    for entry in new:
        if known := named.get(entry.image):
            named[entry.image] = _updated(known, entry)
            continue
        name = entry.name
        while fold_case(name) in names or (not entry.case and canonical_name(name) in cases):
            clashes[entry.name] += 1
            name = f"{entry.name}-{clashes[entry.name] + 1}"
        names.add(fold_case(name))
        if not entry.case:
            cases.add(canonical_name(name))
        named[entry.image] = replace(entry, name=name, case=entry.case or name)
    return list(named.values())


def _notices(removed: Sequence[Entry], failed: Sequence[Entry], others: Sequence[Entry]) -> list[str]:
    notices = []
    if removed:
        notices.append(f"Removed from the store, as the table no longer lists them: {_listed(removed)}.")
    if any(entry.table is None for entry in removed):
        notices.append("If they belong to a second table, tile that again: this store did not record its tables.")
    if failed:
        notices.append(f"The store keeps the earlier patches of what could not be read now: {_listed(failed)}.")
    if others:
        notices.append(f"The store also keeps what other tables listed: {_listed(others)}.")
    return notices


def _listed(entries: Sequence[Entry]) -> str:
    names = ", ".join(f"{entry.name} of case {entry.case}" for entry in entries[:MAX_NAMED])
    return names if len(entries) <= MAX_NAMED else f"{pluralise(len(entries), 'image')}, first {names}"


def shared_image_problems(entries: Sequence[Entry]) -> list[Problem]:
    owners: dict[str, Entry] = {}
    return list(
        dict.fromkeys(
            Problem(
                entry.path,
                f"{first.path} and {entry.path} are the same image, under cases {first.case} and {entry.case}",
                "keep one",
                kind="image under two cases",
                inline=True,
            )
            for entry in entries
            if entry.label
            for content in entry.sources
            if (first := owners.setdefault(content, entry)).case != entry.case
        )
    )
