"""Which generators drew a store's patches, and which stores hold a generator's samples.

Sampling leaves each one's place with the other. So either may be moved afterwards, and both may be moved together.
"""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from wsi_ipf.core.digests import digest
from wsi_ipf.core.errors import InputError
from wsi_ipf.core.files import read_json, write_json
from wsi_ipf.pathology.store.index import KIND, PARTS, Entry, Store, lineage_name
from wsi_ipf.workflow.artifacts import Artifact

GENERATOR_LINK = "generator.json"  # in a store's part, so that it follows the patches into a merged store
SAMPLE_LINKS = "sample-*.json"  # in a generator's folder


def link_to_generators(store: Store, generators: Sequence[Artifact]) -> None:
    """Record where a sampled store and its generators lie. A folder that cannot be written goes without."""
    if not (store.artifact and store.artifact.provenance):  # version 0.1 wrote it, and it stays as it is
        return
    for generator in generators:
        link = {"key": generator.key, "places": _places_of(generator.path, store.path)}
        with suppress(OSError):
            for entry in store.entries:
                if entry.label in _labels_of(generator):
                    write_json(store.folder(entry) / GENERATOR_LINK, link)
            # An export may be tried out before it is sent, and must name no path.
            if "exported_files" not in generator.details:
                places = _places_of(store.path, generator.path)
                write_json(generator.path / SAMPLE_LINKS.replace("*", digest(places)[:12]), places)


def labels_drawn_by(generator: Artifact, store: Store) -> set[str]:
    """Return the labels of the store's patches that this generator drew."""
    return {entry.label for entry in _generated(store) if _drew(generator, store, entry)}


def generators_of(store: Store) -> list[Artifact]:
    """Return the generators that drew the store's patches, as far as they can be found."""
    if not (generated := _generated(store)):
        return []
    links = [read_json(path) for entry in generated if (path := store.folder(entry) / GENERATOR_LINK).is_file()]
    places = [place for link in links for place in link["places"]]
    found = _found_near(store.path, places, "generator", "generator-*.safetensors")
    return [generator for generator in found if labels_drawn_by(generator, store)]


def samples_of(generator: Artifact, holding: str) -> list[Store]:
    """Return the stores of its patches that can be found, if they have a part with a file of the pattern `holding`."""
    places = [place for link in sorted(generator.path.glob(SAMPLE_LINKS)) for place in read_json(link)]
    found = _found_near(generator.path, places, KIND, f"{PARTS}/*/{holding}")
    stores = [Store.described_by(artifact) for artifact in found if artifact.details]
    return [store for store in stores if labels_drawn_by(generator, store)]


def _generated(store: Store) -> list[Entry]:
    return [entry for entry in store.entries if entry.kind == "generated"]


def _labels_of(generator: Artifact) -> list[str]:
    return [learned["label"] for learned in generator.details["classes"]]


def _drew(generator: Artifact, store: Store, entry: Entry) -> bool:
    if entry.label not in _labels_of(generator):
        return False
    if (link := store.folder(entry) / GENERATOR_LINK).is_file():
        return read_json(link)["key"] == generator.key
    if provenance := Artifact.open(store.path).provenance:
        return generator.key in provenance.inputs.values()
    # A store of version 0.1, or a merged one, knows only its generator's family and training patches.
    same_family = store.facts(entry)["model"] == generator.settings["gan"]["model"]
    return same_family and entry.inherited == lineage_name(generator.lineage)


def _places_of(folder: Path, seen_from: Path) -> list[str]:
    """Return its absolute path, and the relative one that serves when both folders were moved together."""
    return [str(folder.resolve()), os.path.relpath(folder.resolve(), seen_from.resolve())]


def _found_near(folder: Path, places: Iterable[str], kind: str, pattern: str) -> Iterator[Artifact]:
    """Yield the artifacts that have a file of this pattern, at or beside the places, and beside `folder` itself.

    That finds one that was renamed, and those of a study, which keeps a fold's generators beside their sample.
    """
    parents = {(folder.resolve() / place).resolve().parent for place in (".", *places)}
    depth = pattern.count("/")
    for path in sorted({file.parents[depth] for parent in parents for file in parent.glob(f"*/{pattern}")}):
        try:
            artifact = Artifact.open(path, kind)
        except InputError:  # it is unfinished, or of another kind
            continue
        yield artifact
