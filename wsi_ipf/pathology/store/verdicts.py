"""Keeping audits with the patches that they judged.

Each is a file in the parts that it covered, so it follows them into a merged store and vouches for no later patch.
The generators that drew the patches keep it too, so that it outlasts a sample that was deleted.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from pydantic import ValidationError

from wsi_ipf.core.digests import digest
from wsi_ipf.core.errors import InputError
from wsi_ipf.core.files import read_json, write_json
from wsi_ipf.core.names import canonical
from wsi_ipf.pathology.store.audit_record import Audit, AuditVerdict
from wsi_ipf.pathology.store.index import PARTS, Entry, Store
from wsi_ipf.pathology.store.samples import generators_of, labels_drawn_by, samples_of
from wsi_ipf.pathology.store.sidecar import Sidecar, sidecar_of
from wsi_ipf.workflow.artifacts import Artifact

AUDIT_FILES = "audit-*.json"
STRENGTH = {"failed": 0, "likeness only": 1, "passed": 2}
COPIES = "copy a training patch"  # an audit records its failures in words, and these are in the one for copies


def verdict_of(store: Store | Path | str) -> AuditVerdict:
    """Failed if any of its synthetic patches ever failed an audit; passed only if all of them have passed one."""
    opened = store if isinstance(store, Store) else Store.open(store)
    arrived = _arrived_with(opened)
    by_part = [[*_recorded(opened.path / PARTS / part), *audits] for part, audits in arrived.items()]
    return AuditVerdict(audits=_holding_for_all(by_part))


def generator_verdict(generator: Artifact) -> AuditVerdict:
    """Return the verdict of the audits of a generator's samples: those that it keeps, and those that they keep."""
    audits = list(_recorded(generator.path))
    for store in samples_of(generator, holding=AUDIT_FILES):
        labels = labels_drawn_by(generator, store)
        parts = {store.folder(entry) for entry in store.entries if entry.label in labels}
        audits += [_of_labels(audit, labels) for part in parts for audit in _recorded(part)]
    by_name = {_name(audit): audit for audit in audits if audit.labels}
    return AuditVerdict(audits=[by_name[name] for name in sorted(by_name)])


def proven_copies(verdict: AuditVerdict) -> list[str]:
    """Return the failures that are for copying patients, each after its label. Other failures give no one away."""
    return [
        f"{label}: {failure}"
        for label, failures in verdict.failures.items()
        for failure in failures
        if COPIES in failure
    ]


def record_audit(store: Store, audit: Audit) -> None:
    """Keep an audit beside any earlier ones. Raises OSError where the store cannot be written."""
    audit = audit.without_comparisons()
    for generator in generators_of(store):
        own = _of_labels(audit, labels_drawn_by(generator, store))
        if own.labels:
            with suppress(OSError):  # `generator_verdict` also reads the store's
                _write(generator.path, own)
    for part in _judged(store):
        _write(store.path / PARTS / part, audit)


def record_compared_copies(store: Store, name: str, audit: Audit) -> None:
    """Keep the figures of a set that was only shown for comparison, as `name`, if they prove that it copies."""
    own = Audit({label: figures.compared[name] for label, figures in audit.labels.items() if name in figures.compared})
    if proven_copies(own.verdict):
        record_audit(store, own)


def write_audits(folder: Path, audits: Iterable[Audit]) -> None:
    """Write audits into the copy of a generator, where `generator_verdict` finds them."""
    for audit in audits:
        _write(folder, audit)


def keep_arrived_audits(store: Store) -> None:
    """Copy in the audits of the exports that a store was tiled from, so that they outlast those folders."""
    for part, audits in _arrived_with(store).items():
        for audit in audits:
            _write(store.path / PARTS / part, audit)


def _judged(store: Store) -> dict[str, list[Entry]]:
    """By part. Patches from another program are not known to be synthetic, and can still be audited."""
    entries, by_part = store.view().entries, defaultdict(list)
    for entry in [entry for entry in entries if entry.synthetic] or entries:
        by_part[entry.part].append(entry)
    return by_part


def _of_labels(audit: Audit, labels: Iterable[str]) -> Audit:
    """Return the part of an audit that is about these labels, as each may have a generator of its own."""
    wanted = set(map(canonical, labels))
    return Audit({label: figures for label, figures in audit.labels.items() if canonical(label) in wanted})


def _holding_for_all(groups: Sequence[Sequence[Audit]]) -> list[Audit]:
    """Every failure, and the other audits as far as each group of patches has one as strong."""
    weakest = min((max((STRENGTH[audit.standing] for audit in group), default=0) for group in groups), default=0)
    distinct = {id(audit): audit for group in groups for audit in group}.values()
    return list({_name(audit): audit for audit in distinct if STRENGTH[audit.standing] <= weakest}.values())


def _arrived_with(store: Store) -> dict[str, list[Audit]]:
    read = cache(Sidecar.read)
    return {
        part: _holding_for_all([_from_export(entry, read) for entry in entries])
        for part, entries in _judged(store).items()
    }


def _from_export(entry: Entry, read: Callable[[Path], Sidecar]) -> Sequence[Audit]:
    path = sidecar_of(Path(entry.path)) if entry.path and entry.inherited else None
    if not path or entry.inherited not in read(path).lineages:
        return []
    sidecar = read(path)
    unedited = any(source in sidecar.patches for source in entry.sources)
    return [audit for audit in sidecar.audits if unedited or audit.standing == "failed"]


def _recorded(part: Path) -> Iterable[Audit]:
    for path in sorted(part.glob(AUDIT_FILES)):
        try:
            yield Audit.model_validate(read_json(path))
        except ValidationError as error:
            raise InputError(f"{path}: is damaged. Restore it, or delete it and audit the store again.") from error


def _write(part: Path, audit: Audit) -> None:
    write_json(part / AUDIT_FILES.replace("*", _name(audit)), audit.model_dump(mode="json"))


def _name(audit: Audit) -> str:
    return digest(audit.model_dump(mode="json"))[:12]
