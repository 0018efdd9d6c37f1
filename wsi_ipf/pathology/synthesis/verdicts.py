"""The verdict of all audits of a synthetic set or a generator, and the links that let an audit reach both."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from wsi_ipf.core.digests import digest
from wsi_ipf.core.errors import InputError
from wsi_ipf.core.files import read_json, write_json
from wsi_ipf.core.names import canonical_name
from wsi_ipf.pathology.store.audits import (
    AUDIT_FILES,
    Audit,
    AuditStanding,
    audit_digest,
    combine_audits,
    read_audits,
    write_audit_file,
)
from wsi_ipf.pathology.store.index import PARTS_FOLDER, STORE_KIND, Entry, lineage_name
from wsi_ipf.pathology.store.sidecar import audited_entries_by_part, read_inherited_audits
from wsi_ipf.pathology.store.views import Store
from wsi_ipf.workflow.artifacts import Artifact, Record

COPY_FAILURE_TEXT = (
    "copy a training patch"  # an audit records its failures in words, and these are in the one for copies
)

GENERATOR_LINK = "generator.json"  # in a store's part, so that it follows the patches into a merged store
SAMPLE_LINKS = "sample-*.json"  # in a generator's folder


class AuditVerdict(Record):
    """Where a set stands after all its audits. One failure outweighs any number of passes."""

    audits: Sequence[Audit] = ()

    @property
    def standing(self) -> AuditStanding:
        found = {audit.standing for audit in self.audits}
        by_weight: tuple[AuditStanding, ...] = ("failed", "passed", "likeness only")
        return next((standing for standing in by_weight if standing in found), "not audited")

    @property
    def passed(self) -> bool:
        """In full, copies included. A set that has not passed need not have failed."""
        return self.standing == "passed"

    @property
    def failed(self) -> bool:
        return self.standing == "failed"

    @property
    def failures(self) -> dict[str, list[str]]:
        """By label."""
        found: dict[str, list[str]] = {}
        for audit in self.audits:
            for label, figures in audit.labels.items():
                if figures.failures:
                    found[label] = list(dict.fromkeys([*found.get(label, []), *figures.failures]))
        return found

    @property
    def sentence(self) -> str:
        deciding = next((audit for audit in self.audits if audit.standing == self.standing), None)
        if not deciding:
            return "The set is not audited."
        reasons = ". ".join(f"{label}: {'; '.join(failures)}" for label, failures in self.failures.items())
        said = {
            "failed": f"The set failed an audit against {deciding.against}. {reasons}.",
            "passed": f"The set passed an audit against {deciding.against}.",
            "likeness only": f"The set's likeness is within the limits, against {deciding.against}.",
        }[self.standing]
        return f"{said} {deciding.caveat}" if deciding.caveat else said


def verdict_of(store: Store | Path | str) -> AuditVerdict:
    """Failed if any of its synthetic patches ever failed an audit; passed only if all of them have passed one."""
    opened = store if isinstance(store, Store) else Store.open(store)
    arrived = read_inherited_audits(opened)
    by_part = [[*read_audits(opened.path / PARTS_FOLDER / part), *audits] for part, audits in arrived.items()]
    return AuditVerdict(audits=combine_audits(by_part))


def generator_verdict(generator: Artifact) -> AuditVerdict:
    """Return the verdict of the audits of a generator's samples: those that it keeps, and those that they keep."""
    audits = list(read_audits(generator.path))
    for store in find_sampled_stores(generator, holding=AUDIT_FILES):
        labels = labels_generated_by(generator, store)
        parts = {store.folder(entry) for entry in store.entries if entry.label in labels}
        audits += [_select_labels(audit, labels) for part in parts for audit in read_audits(part)]
    by_name = {audit_digest(audit): audit for audit in audits if audit.labels}
    return AuditVerdict(audits=[by_name[name] for name in sorted(by_name)])


def copy_failures(verdict: AuditVerdict) -> list[str]:
    """Return the failures that are for copying patients, each after its label. Other failures give no one away."""
    return [
        f"{label}: {failure}"
        for label, failures in verdict.failures.items()
        for failure in failures
        if COPY_FAILURE_TEXT in failure
    ]


def record_audit(store: Store, audit: Audit) -> None:
    """Keep an audit beside any earlier ones. Raises OSError where the store cannot be written."""
    audit = audit.without_comparisons()
    for generator in find_generators(store):
        own = _select_labels(audit, labels_generated_by(generator, store))
        if own.labels:
            with suppress(OSError):  # `generator_verdict` also reads the store's
                write_audit_file(generator.path, own)
    for part in audited_entries_by_part(store):
        write_audit_file(store.path / PARTS_FOLDER / part, audit)


def record_compared_copies(store: Store, name: str, audit: Audit) -> None:
    """Keep the figures of a set that was only shown for comparison, as `name`, if they prove that it copies."""
    own = Audit({label: figures.compared[name] for label, figures in audit.labels.items() if name in figures.compared})
    if copy_failures(AuditVerdict(audits=[own])):
        record_audit(store, own)


def write_audits(folder: Path, audits: Iterable[Audit]) -> None:
    """Write audits into the copy of a generator, where `generator_verdict` finds them."""
    for audit in audits:
        write_audit_file(folder, audit)


def _select_labels(audit: Audit, labels: Iterable[str]) -> Audit:
    """Return the part of an audit that is about these labels, as each may have a generator of its own."""
    wanted = set(map(canonical_name, labels))
    return Audit({label: figures for label, figures in audit.labels.items() if canonical_name(label) in wanted})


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


def labels_generated_by(generator: Artifact, store: Store) -> set[str]:
    """Return the labels of the store's patches that this generator drew."""
    return {entry.label for entry in _generated(store) if _drew(generator, store, entry)}


def find_generators(store: Store) -> list[Artifact]:
    """Return the generators that drew the store's patches, as far as they can be found."""
    if not (generated := _generated(store)):
        return []
    links = [read_json(path) for entry in generated if (path := store.folder(entry) / GENERATOR_LINK).is_file()]
    places = [place for link in links for place in link["places"]]
    found = _found_near(store.path, places, "generator", "generator-*.safetensors")
    return [generator for generator in found if labels_generated_by(generator, store)]


def find_sampled_stores(generator: Artifact, holding: str) -> list[Store]:
    """Return the stores of its patches that can be found, if they have a part with a file of the pattern `holding`."""
    places = [place for link in sorted(generator.path.glob(SAMPLE_LINKS)) for place in read_json(link)]
    found = _found_near(generator.path, places, STORE_KIND, f"{PARTS_FOLDER}/*/{holding}")
    stores = [Store.from_manifest(artifact) for artifact in found if artifact.details]
    return [store for store in stores if labels_generated_by(generator, store)]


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
    same_family = store.part_metadata(entry)["model"] == generator.settings["gan"]["model"]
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
