"""A store that holds another's patches under labels of its own, and shares their files."""

import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from wsi_ipf.core.errors import InputError
from wsi_ipf.pathology.store.filling import copy_parts
from wsi_ipf.pathology.store.index import ENCODED, KIND, Entry, Store
from wsi_ipf.pathology.store.keys import assign_key
from wsi_ipf.pathology.store.tiling import Draft, Tiled
from wsi_ipf.workflow.artifacts import Artifact, new_manifest


def adopted(
    path: Path, source: Store, entries: Sequence[Entry], unread: Sequence[Entry], key_file: Path | None
) -> Draft:
    """As `draft`, but of `entries` whose parts are in `source`. Nothing is cut."""
    artifact = Artifact.open(path)
    before = Store.described_by(artifact) if artifact.details else Store(path, source.size, [], {})
    if path.samefile(source.path) and _described(entries) != _described(before.entries):
        raise InputError(f"{path}: would lose its labels or some of its patches to this study. Choose another -o.")
    copy_parts(Store(source.path, source.size, entries, {}), path, _linked)
    share_features(source.path, path)
    store = Store(path, source.size, entries, source.inherited, tiling=source.tiling, unread=unread)
    assign_key(store, before, key_file)
    manifest = new_manifest(KIND, store.key, store.tiling.model_dump(mode="json"), *store.index())
    replaces_other = bool(before.entries) and before.key != store.key
    tiled = Tiled(store, [], store.why_empty(entries))
    return Draft(tiled, Artifact(path, manifest), not before.entries, replaces_other)


def _described(entries: Sequence[Entry]) -> list[str]:
    return sorted(repr(replace(entry, labels_from=None)) for entry in entries)


def share_features(source: Path, target: Path) -> None:
    """From one store to another. One that cannot be written to goes without."""
    with suppress(OSError):
        for file in (source / ENCODED).glob("[!.]*.safetensors"):
            if not (target / ENCODED / file.name).exists():
                (target / ENCODED).mkdir(exist_ok=True)
                _linked(file, target / ENCODED / file.name)


def _linked(source: Path | str, target: Path | str) -> None:
    """These files never change, so a hard link is as good as a copy, and takes no room."""
    try:
        os.link(source, target)
    except OSError:  # on another disk
        shutil.copyfile(source, target)
