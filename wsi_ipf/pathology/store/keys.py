"""A store's key, which the same content keeps under other names and in another order, so that nothing is redone."""

from contextlib import suppress
from pathlib import Path

from pydantic import RootModel, ValidationError

from wsi_ipf.core.digests import digest
from wsi_ipf.core.errors import InputError
from wsi_ipf.core.files import write_json
from wsi_ipf.pathology.store.index import Store
from wsi_ipf.workflow.records import Record


class Arrangement(Record):
    key: str
    contents: list[str]  # of the entries, in order


class Arrangements(RootModel[dict[str, Arrangement]]):
    """By a digest of their sorted contents."""


def assign_key(store: Store, before: Store, key_file: Path | None) -> None:
    """Give `store` its key, and the order of entries that the key stands for.

    Version 0.1 keyed a store by its table's order and file names, which cannot be worked out again. `key_file` keeps
    such a key, for when the store comes back to that content.
    """
    known: dict[str, Arrangement] = {}
    if key_file:
        with suppress(OSError, ValidationError):
            known = Arrangements.model_validate_json(key_file.read_bytes()).root
    with suppress(InputError):  # an old part may have been deleted
        earlier = [before.content_of(entry) for entry in before.entries]
        if earlier and (name := digest(sorted(earlier))) not in known:
            known[name] = Arrangement(key=before.key, contents=earlier)
            if key_file and before.key != digest(earlier):
                write_json(key_file, Arrangements(known).model_dump(), indent=None)
    contents = [store.content_of(entry) for entry in store.entries]
    chosen = known.get(digest(sorted(contents)), Arrangement(key=digest(contents), contents=contents))
    place = {content: number for number, content in enumerate(chosen.contents)}
    ranked = sorted(zip(contents, store.entries, strict=True), key=lambda pair: place[pair[0]])
    store.key, store.entries = chosen.key, [entry for _, entry in ranked]
