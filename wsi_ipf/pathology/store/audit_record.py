"""What an audit found. It lies here, below the audit itself, because it travels with stores and their exports."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self

from pydantic import RootModel, SerializerFunctionWrapHandler, model_serializer

from wsi_ipf.core.progress import counted
from wsi_ipf.workflow.artifacts import Artifact
from wsi_ipf.workflow.records import Record

Standing = Literal["failed", "not audited", "likeness only", "passed"]
# How the patches that were searched for copies relate to those that the generators saw.
Searched = Literal["training images", "presumed training images", "other images"]

CAVEATS: dict[Searched, str] = {
    "other images": "Copies of the sender's patients could not be checked, as the generators' training images "
    "were not at hand. This is not a full audit.",
    "presumed training images": "The set does not record what its generators saw, so the real patches were "
    "taken to be their training images. Copies of any other patients could not be checked.",
}


class Distances(Record):
    kernel_distance: float
    frechet_distance: float
    precision: float
    recall: float


class Similarities(Record):
    median: float
    highest: float


class Nearness(Record):
    """How near synthetic patches, and real ones of other cases, come to a training patch in one search for copies."""

    nearest: Similarities
    nearest_unseen: Similarities
    copy_threshold: float


class Reference(Record):
    """The real patches that one label was judged against."""

    cases: int
    patches: int
    held_out_patches: int


class Figures(Nearness, Distances):
    """Of one label, with the nearness of whole patches. They name no case and no path."""

    real: Distances | None
    copied: float
    copies: int
    moved: Nearness | None = None  # version 0.1 looked for whole copies only
    fixed_pattern: float | None = None  # its strength; earlier audits did not look for one
    patches: int
    compared_at_px: int
    passed: bool | None  # None where nothing failed, but the generators' own images could not be searched
    failures: list[str]
    searched: Searched = "training images"
    caveat: str | None = None
    against: Reference | None = None  # version 0.1 did not record it
    compared: Mapping[str, "Figures"] = {}

    @model_serializer(mode="wrap")
    def _as_recorded(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Leave out what an earlier audit did not measure, so that its digest, and its export's, stay the same."""
        values = serialize(self)
        if self.fixed_pattern is None:
            values.pop("fixed_pattern", None)
        return values


class Audit(RootModel[dict[str, Figures]]):
    """The figures by label: what audit.json holds, and the details of an audit task's artifact."""

    @classmethod
    def of(cls, artifact: Artifact) -> Self:
        return artifact.details_as(cls)

    @property
    def labels(self) -> dict[str, Figures]:
        return self.root

    @property
    def standing(self) -> Standing:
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
        real = f"{counted(patches, 'real patch')} of {counted(cases, 'case')}" if references else "real patches"
        return f"{real}, at {next(iter(self.labels.values())).compared_at_px} px"

    @property
    def verdict(self) -> "AuditVerdict":
        return AuditVerdict(audits=[self])

    def without_comparisons(self) -> "Audit":
        """Other sets are named by their paths, which must not travel with this one."""
        return Audit({label: figures.model_copy(update={"compared": {}}) for label, figures in self.labels.items()})


class AuditVerdict(Record):
    """Where a set stands after all its audits. One failure outweighs any number of passes."""

    audits: Sequence[Audit] = ()

    @property
    def standing(self) -> Standing:
        found = {audit.standing for audit in self.audits}
        by_weight: tuple[Standing, ...] = ("failed", "passed", "likeness only")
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
