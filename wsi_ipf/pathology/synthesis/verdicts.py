"""The verdict of all audits of a synthetic set or a generator, and the links that let an audit reach both."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from wsi_ipf.core.digests import digest
from wsi_ipf.core.errors import InputError
from wsi_ipf.core.files import read_json, write_json
from wsi_ipf.core.names import canonical_name
from wsi_ipf.core.progress import pluralise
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

# An audit records its failures as text, and the one for copies holds these words.
COPY_FAILURE_TEXT = "copy a training patch"
STANDINGS_BY_PRECEDENCE: tuple[AuditStanding, ...] = ("failed", "passed", "likeness only")

GENERATOR_LINK = "generator.json"  # in a store's part, so that it follows the patches into a merged store
SAMPLE_LINKS = "sample-*.json"  # in a generator's folder


class AuditVerdict(Record):
    """The outcome of all the audits of a synthetic set. One failure outweighs any number of passes.

    Attributes:
        audits: The audits that count, each with its metrics by label.
    """

    audits: Sequence[Audit] = ()

    def __repr__(self) -> str:
        return f"AuditVerdict({self.standing!r}, {pluralise(len(self.audits), 'audit')})"

    @property
    def standing(self) -> AuditStanding:
        """The verdict in a word or two: "passed", "failed", "likeness only" or "not audited"."""
        standings = {audit.standing for audit in self.audits}
        return next((standing for standing in STANDINGS_BY_PRECEDENCE if standing in standings), "not audited")

    @property
    def passed(self) -> bool:
        """Whether the set passed in full, the search for copies included. One that has not may not have failed."""
        return self.standing == "passed"

    @property
    def failed(self) -> bool:
        """Whether the set has ever failed an audit."""
        return self.standing == "failed"

    @property
    def failures(self) -> dict[str, list[str]]:
        """The distinct reasons for failing, by label. A label that never failed is not listed."""
        failures: dict[str, list[str]] = {}
        for audit in self.audits:
            for label, metrics in audit.labels.items():
                if metrics.failures:
                    failures.setdefault(label, []).extend(metrics.failures)
        return {label: list(dict.fromkeys(reasons)) for label, reasons in failures.items()}

    @property
    def sentence(self) -> str:
        """The verdict as reports word it, with what the set was judged against and any caveat."""
        deciding = next((audit for audit in self.audits if audit.standing == self.standing), None)
        if not deciding:
            return "The set is not audited."
        reasons = ". ".join(f"{label}: {'; '.join(failures)}" for label, failures in self.failures.items())
        sentences = {
            "failed": f"The set failed an audit against {deciding.against}. {reasons}.",
            "passed": f"The set passed an audit against {deciding.against}.",
            "likeness only": f"The set's likeness is within the limits, against {deciding.against}.",
        }
        sentence = sentences[self.standing]
        return f"{sentence} {deciding.caveat}" if deciding.caveat else sentence


def verdict_of(store: Store | Path | str) -> AuditVerdict:
    """Return the verdict of all the audits of a synthetic store.

    A store has failed if any of its synthetic patches ever failed an audit, and passed only if all have passed one.

    Args:
        store: A store, or its folder.

    Returns:
        The verdict, with its `standing`, its `failures` by label, and a `sentence` that sums it up.

    Raises:
        InputError: The folder holds no store, or the record of an audit is damaged.

    Example:
        >>> verdict_of("synthetic").standing
        'passed'
    """
    if not isinstance(store, Store):
        store = Store.open(store)
    audits_by_part = [
        [*read_audits(store.path / PARTS_FOLDER / part), *inherited]
        for part, inherited in read_inherited_audits(store).items()
    ]
    return AuditVerdict(audits=combine_audits(audits_by_part))


def generator_verdict(generator: Artifact) -> AuditVerdict:
    """Return the verdict of the audits of a generator's samples, whether its folder or theirs records them."""
    audits = list(read_audits(generator.path))
    for store in _find_audited_stores(generator):
        labels = _labels_generated_by(generator, store)
        parts = {store.folder(entry) for entry in store.entries if entry.label in labels}
        audits += [_select_labels(audit, labels) for part in parts for audit in read_audits(part)]
    by_digest = {audit_digest(audit): audit for audit in audits if audit.labels}
    return AuditVerdict(audits=[by_digest[name] for name in sorted(by_digest)])


def copy_failures(verdict: AuditVerdict) -> list[str]:
    """Return the failures that are for copying patients, each after its label. Other failures give no one away."""
    messages = []
    for label, failures in verdict.failures.items():
        messages += [f"{label}: {failure}" for failure in failures if COPY_FAILURE_TEXT in failure]
    return messages


def record_audit(store: Store, audit: Audit) -> None:
    """Record an audit with a store and its generators, beside any earlier ones.

    Raises:
        OSError: The store cannot be written.
    """
    audit = audit.without_comparisons()
    for generator in find_generators(store):
        generator_audit = _select_labels(audit, _labels_generated_by(generator, store))
        if generator_audit.labels:
            with suppress(OSError):  # `generator_verdict` also reads the store's record
                write_audit_file(generator.path, generator_audit)
    for part in audited_entries_by_part(store):
        write_audit_file(store.path / PARTS_FOLDER / part, audit)


def record_compared_copies(store: Store, name: str, audit: Audit) -> None:
    """Record the metrics of a store that an audit only showed for comparison, as `name`, if they prove copying."""
    compared = {label: metrics.compared[name] for label, metrics in audit.labels.items() if name in metrics.compared}
    store_audit = Audit(compared)
    if copy_failures(AuditVerdict(audits=[store_audit])):
        record_audit(store, store_audit)


def write_audits(folder: Path, audits: Iterable[Audit]) -> None:
    """Write audits into the copy of a generator, where `generator_verdict` finds them."""
    for audit in audits:
        write_audit_file(folder, audit)


def _select_labels(audit: Audit, labels: Iterable[str]) -> Audit:
    """Return the part of an audit that is about these labels, as each may have a generator of its own."""
    wanted = set(map(canonical_name, labels))
    return Audit({label: metrics for label, metrics in audit.labels.items() if canonical_name(label) in wanted})


def link_to_generators(store: Store, generators: Sequence[Artifact]) -> None:
    """Record in a sampled store and its generators where the other lies. A read-only folder gets no link."""
    if not (store.artifact and store.artifact.provenance):  # version 0.1 wrote it, and it stays as it is
        return
    for generator in generators:
        link = {"key": generator.key, "places": _link_paths(generator.path, start=store.path)}
        with suppress(OSError):
            for entry in store.entries:
                if entry.label in _labels_of(generator):
                    write_json(store.folder(entry) / GENERATOR_LINK, link)
            # An export may be tried out before it is sent, and must name no path.
            if "exported_files" not in generator.details:
                paths = _link_paths(store.path, start=generator.path)
                write_json(generator.path / SAMPLE_LINKS.replace("*", digest(paths)[:12]), paths)


def find_generators(store: Store) -> list[Artifact]:
    """Return the generators of the store's patches, as far as they can be found."""
    entries = _generated_entries(store)
    if not entries:
        return []
    paths = []
    for entry in entries:
        link = store.folder(entry) / GENERATOR_LINK
        if link.is_file():
            paths += read_json(link)["places"]
    candidates = _find_artifacts_near(store.path, paths, kind="generator", pattern="generator-*.safetensors")
    return [generator for generator in candidates if _labels_generated_by(generator, store)]


def _find_audited_stores(generator: Artifact) -> list[Store]:
    """Return the stores of a generator's patches that hold an audit, as far as they can be found."""
    links = sorted(generator.path.glob(SAMPLE_LINKS))
    paths = [path for link in links for path in read_json(link)]
    candidates = _find_artifacts_near(generator.path, paths, kind=STORE_KIND, pattern=f"{PARTS_FOLDER}/*/{AUDIT_FILES}")
    stores = [Store.from_manifest(artifact) for artifact in candidates if artifact.details]
    return [store for store in stores if _labels_generated_by(generator, store)]


def _labels_generated_by(generator: Artifact, store: Store) -> set[str]:
    """Return the labels of the store's patches that came from this generator."""
    return {entry.label for entry in _generated_entries(store) if _is_generated_by(generator, store, entry)}


def _generated_entries(store: Store) -> list[Entry]:
    return [entry for entry in store.entries if entry.kind == "generated"]


def _labels_of(generator: Artifact) -> list[str]:
    return [generator_class["label"] for generator_class in generator.details["classes"]]


def _is_generated_by(generator: Artifact, store: Store, entry: Entry) -> bool:
    """Return whether an entry's patches came from this generator, by the best evidence that the store has."""
    if entry.label not in _labels_of(generator):
        return False
    link = store.folder(entry) / GENERATOR_LINK
    if link.is_file():
        return read_json(link)["key"] == generator.key
    provenance = Artifact.open(store.path).provenance
    if provenance:
        return generator.key in provenance.inputs.values()
    # A store of version 0.1, or a merged one, knows only its generator's family and training patches.
    same_family = store.part_metadata(entry)["model"] == generator.settings["gan"]["model"]
    return same_family and entry.inherited == lineage_name(generator.lineage)


def _link_paths(folder: Path, start: Path) -> list[str]:
    """Return a folder's absolute path, and its path from `start`, which serves when both were moved together."""
    return [str(folder.resolve()), os.path.relpath(folder.resolve(), start.resolve())]


def _find_artifacts_near(folder: Path, linked_paths: Iterable[str], kind: str, pattern: str) -> Iterator[Artifact]:
    """Yield the artifacts that have a file of this pattern, at or beside the linked paths, and beside `folder`.

    That finds one that was renamed, and those of a study, which keeps a fold's generators beside their sample.
    """
    parents = {(folder.resolve() / path).resolve().parent for path in (".", *linked_paths)}
    depth = pattern.count("/")
    candidates = {file.parents[depth] for parent in parents for file in parent.glob(f"*/{pattern}")}
    for path in sorted(candidates):
        try:
            artifact = Artifact.open(path, kind)
        except InputError:  # it is unfinished, or of another kind
            continue
        yield artifact
