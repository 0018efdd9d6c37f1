"""What the manifests of a prepared CT scan and of a CT model hold."""

from dataclasses import dataclass
from pathlib import Path

from wsi_ipf.experiment.ct_record import CtSettings
from wsi_ipf.workflow.artifacts import Artifact
from wsi_ipf.workflow.records import Record

MODEL_KIND = "ct model"


class ScanFacts(Record):
    drawn: bool = False
    left_out: str | None = None  # the reason
    ineligible: bool = False  # by the method's rules; any other reason may pass, so it is not kept


class ModelFacts(Record):
    """Each method adds details of its own."""

    marks: tuple[str, ...]
    cases: int


@dataclass(frozen=True)
class CtModel:
    artifact: Artifact
    settings: CtSettings
    facts: ModelFacts

    @classmethod
    def of(cls, artifact: Artifact) -> "CtModel":
        return cls(artifact, artifact.settings_as(CtSettings), artifact.details_as(ModelFacts))

    @classmethod
    def open(cls, path: Path | str) -> "CtModel":
        return cls.of(Artifact.open(path, MODEL_KIND))
