"""The record of an audit, as it is kept in a store's parts and travels with its exports.

An audit is a file in each part that it covered, so it follows them into a merged store and vouches for no later patch.
"""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import RootModel, SerializerFunctionWrapHandler, ValidationError, model_serializer

from wsi_ipf.core.digests import digest
from wsi_ipf.core.errors import InputError
from wsi_ipf.core.files import read_json, write_json
from wsi_ipf.core.progress import pluralise
from wsi_ipf.workflow.artifacts import Artifact, Record

AuditStanding = Literal["failed", "not audited", "likeness only", "passed"]
# How the patches that were searched for copies relate to those that the generators saw.
SearchedImages = Literal["training images", "presumed training images", "other images"]

SEARCH_CAVEATS: dict[SearchedImages, str] = {
    "other images": "Copies of the sender's patients could not be checked, as the generators' training images "
    "were not at hand. This is not a full audit.",
    "presumed training images": "The set does not record what its generators saw, so the real patches were "
    "taken to be their training images. Copies of any other patients could not be checked.",
}

AUDIT_FILES = "audit-*.json"
STANDING_RANK = {"failed": 0, "likeness only": 1, "passed": 2}


class DistanceRecord(Record):
    """The distances between two sets of patches in feature space, with precision and recall."""

    kernel_distance: float
    frechet_distance: float
    precision: float
    recall: float


class SimilaritySummary(Record):
    """The median and the maximum of patches' similarities to their nearest training patch."""

    median: float
    highest: float


class CopySearchMetrics(Record):
    """The similarity to the training patches of synthetic patches, and of real ones of other cases."""

    nearest: SimilaritySummary
    nearest_unseen: SimilaritySummary
    copy_threshold: float


class AuditReference(Record):
    """The real patches that one label was judged against."""

    cases: int
    patches: int
    held_out_patches: int


class AuditMetrics(CopySearchMetrics, DistanceRecord):
    """One label's audit metrics, with the search for whole copies. They name no case and no path."""

    real: DistanceRecord | None
    copied: float
    copies: int
    moved: CopySearchMetrics | None = None  # version 0.1 looked for whole copies only
    fixed_pattern: float | None = None  # its strength; earlier audits did not look for one
    patches: int
    compared_at_px: int
    passed: bool | None  # None where nothing failed, but the generators' own images could not be searched
    failures: list[str]
    searched: SearchedImages = "training images"
    caveat: str | None = None
    against: AuditReference | None = None  # version 0.1 did not record it
    compared: Mapping[str, "AuditMetrics"] = {}

    @model_serializer(mode="wrap")
    def _serialize_as_recorded(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Leave out what an earlier audit did not measure, so that its digest, and its export's, stay the same."""
        values = serialize(self)
        if self.fixed_pattern is None:
            values.pop("fixed_pattern", None)
        return values


class Audit(RootModel[dict[str, AuditMetrics]]):
    """An audit's metrics by label: what audit.json holds, and the details of an audit task's artifact."""

    @classmethod
    def from_artifact(cls, artifact: Artifact) -> Self:
        """Read the audit from an audit task's artifact."""
        return artifact.details_as(cls)

    @property
    def labels(self) -> dict[str, AuditMetrics]:
        """The metrics of each label."""
        return self.root

    @property
    def standing(self) -> AuditStanding:
        """The outcome over all labels. It is "likeness only" if none failed, but copies could not be ruled out."""
        if any(metrics.failures for metrics in self.labels.values()):
            return "failed"
        return "passed" if all(metrics.passed for metrics in self.labels.values()) else "likeness only"

    @property
    def caveat(self) -> str | None:
        """The first caveat that a label has, if any has one."""
        return next((metrics.caveat for metrics in self.labels.values() if metrics.caveat), None)

    @property
    def against(self) -> str:
        """The real patches that the set was judged against, in words."""
        references = [metrics.against for metrics in self.labels.values() if metrics.against]
        patches = sum(reference.patches for reference in references)
        cases = sum(reference.cases for reference in references)
        real = f"{pluralise(patches, 'real patch')} of {pluralise(cases, 'case')}" if references else "real patches"
        first_metrics = next(iter(self.labels.values()))
        return f"{real}, at {first_metrics.compared_at_px} px"

    def without_comparisons(self) -> "Audit":
        """Return the audit without the compared sets, whose paths must not travel with this one."""
        return Audit({label: metrics.model_copy(update={"compared": {}}) for label, metrics in self.labels.items()})


def combine_audits(groups: Sequence[Sequence[Audit]]) -> list[Audit]:
    """Return the audits that hold for several groups of patches together, given the audits of each group.

    Every failure is kept. Any other audit is kept only if every group has one at least as strong.
    """
    best_ranks = [max((STANDING_RANK[audit.standing] for audit in group), default=0) for group in groups]
    weakest_rank = min(best_ranks, default=0)
    distinct = {id(audit): audit for group in groups for audit in group}.values()  # so as to hash each only once
    by_digest = {audit_digest(audit): audit for audit in distinct if STANDING_RANK[audit.standing] <= weakest_rank}
    return list(by_digest.values())


def read_audits(part: Path) -> Iterable[Audit]:
    """Yield the audits in a part's folder, and raise `InputError` at a damaged one."""
    for path in sorted(part.glob(AUDIT_FILES)):
        try:
            yield Audit.model_validate(read_json(path))
        except ValidationError as error:
            raise InputError(f"{path}: is damaged. Restore it, or delete it and audit the store again.") from error


def write_audit_file(part: Path, audit: Audit) -> None:
    """Write an audit into a part's folder, in a file named by its digest."""
    write_json(part / AUDIT_FILES.replace("*", audit_digest(audit)), audit.model_dump(mode="json"))


def audit_digest(audit: Audit) -> str:
    """Return a short digest of an audit's content."""
    return digest(audit.model_dump(mode="json"))[:12]
