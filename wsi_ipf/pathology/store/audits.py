"""The record of an audit, as it is kept in a store's parts and travels with its exports."""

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
    kernel_distance: float
    frechet_distance: float
    precision: float
    recall: float


class SimilaritySummary(Record):
    median: float
    highest: float


class CopySearchMetrics(Record):
    """How near synthetic patches, and real ones of other cases, come to a training patch in one search for copies."""

    nearest: SimilaritySummary
    nearest_unseen: SimilaritySummary
    copy_threshold: float


class AuditReference(Record):
    """The real patches that one label was judged against."""

    cases: int
    patches: int
    held_out_patches: int


class AuditMetrics(CopySearchMetrics, DistanceRecord):
    """Of one label, with the nearness of whole patches. They name no case and no path."""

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
    def _as_recorded(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Leave out what an earlier audit did not measure, so that its digest, and its export's, stay the same."""
        values = serialize(self)
        if self.fixed_pattern is None:
            values.pop("fixed_pattern", None)
        return values


class Audit(RootModel[dict[str, AuditMetrics]]):
    """The figures by label: what audit.json holds, and the details of an audit task's artifact."""

    @classmethod
    def from_artifact(cls, artifact: Artifact) -> Self:
        return artifact.details_as(cls)

    @property
    def labels(self) -> dict[str, AuditMetrics]:
        return self.root

    @property
    def standing(self) -> AuditStanding:
        if any(figures.failures for figures in self.labels.values()):
            return "failed"
        return "passed" if all(figures.passed for figures in self.labels.values()) else "likeness only"

    @property
    def caveat(self) -> str | None:
        return next((figures.caveat for figures in self.labels.values() if figures.caveat), None)

    @property
    def against(self) -> str:
        """What it was judged against, in words."""
        references = [figures.against for figures in self.labels.values() if figures.against]
        patches, cases = sum(one.patches for one in references), sum(one.cases for one in references)
        real = f"{pluralise(patches, 'real patch')} of {pluralise(cases, 'case')}" if references else "real patches"
        return f"{real}, at {next(iter(self.labels.values())).compared_at_px} px"

    def without_comparisons(self) -> "Audit":
        """Other sets are named by their paths, which must not travel with this one."""
        return Audit({label: figures.model_copy(update={"compared": {}}) for label, figures in self.labels.items()})


def combine_audits(groups: Sequence[Sequence[Audit]]) -> list[Audit]:
    """Every failure, and the other audits as far as each group of patches has one as strong."""
    weakest = min((max((STANDING_RANK[audit.standing] for audit in group), default=0) for group in groups), default=0)
    distinct = {id(audit): audit for group in groups for audit in group}.values()
    return list({audit_digest(audit): audit for audit in distinct if STANDING_RANK[audit.standing] <= weakest}.values())


def read_audits(part: Path) -> Iterable[Audit]:
    for path in sorted(part.glob(AUDIT_FILES)):
        try:
            yield Audit.model_validate(read_json(path))
        except ValidationError as error:
            raise InputError(f"{path}: is damaged. Restore it, or delete it and audit the store again.") from error


def write_audit_file(part: Path, audit: Audit) -> None:
    write_json(part / AUDIT_FILES.replace("*", audit_digest(audit)), audit.model_dump(mode="json"))


def audit_digest(audit: Audit) -> str:
    return digest(audit.model_dump(mode="json"))[:12]
