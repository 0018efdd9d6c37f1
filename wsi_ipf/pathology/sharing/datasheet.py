"""The description that goes with exported patches. It names no case and no path."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, Self

from wsi_ipf.core.files import write_json
from wsi_ipf.core.progress import counted
from wsi_ipf.experiment.pages import render
from wsi_ipf.pathology.sharing.layouts import UNLABELLED, Listed, class_folders, class_names
from wsi_ipf.pathology.store import Store
from wsi_ipf.pathology.store.audit_record import Audit, AuditVerdict, Standing
from wsi_ipf.workflow.artifacts import versions
from wsi_ipf.workflow.records import Record

PAGE, FACTS = "datasheet.html", "datasheet.json"


class ClassCounts(Record):
    name: str
    folder: str | None  # in the imagefolder format
    real: int
    synthetic: int


class Datasheet(Record):
    content: Literal["real", "synthetic"]  # a mix counts as real
    format: str
    size_px: int
    patch_um: list[float | None]  # each width that occurs; None is unknown
    classes: list[ClassCounts]  # in the order of their numbers in shards
    real_cases: int
    settings: dict[str, Any]
    audit: Standing
    verdict: str
    audits: Sequence[Audit]

    @classmethod
    def of(cls, store: Store, patches: Sequence[Listed], format: str, verdict: AuditVerdict) -> Self:
        view, names = store.view(), class_names(patches)
        counts = Counter(view.per_patch(lambda entry: (entry.label or UNLABELLED, entry.synthetic)))
        folders = class_folders(names) if format == "imagefolder" else {}
        real_cases = len(view.where(lambda entry: not entry.synthetic).by_case())
        return cls(
            content="real" if real_cases else "synthetic",
            format=format,
            size_px=store.size,
            patch_um=list(dict.fromkeys(entry.patch_um for entry in view.entries)),
            classes=[
                ClassCounts(name=name, folder=folders.get(name), real=counts[name, False], synthetic=counts[name, True])
                for name in names
            ],
            real_cases=real_cases,
            settings=_settings(store),
            audit=verdict.standing,
            verdict=verdict.sentence,
            audits=verdict.audits,
        )

    @property
    def notices(self) -> list[str]:
        """What the sender and the receiver should both be told first."""
        if self.content == "synthetic":
            return ["These patches are synthetic. The export names no case.", self.verdict]
        real = (
            f"This export holds real patches of {counted(self.real_cases, 'case')}, with their ids and the names of "
            "their images. Share it only where patients' data may go."
        )
        if any(counts.synthetic for counts in self.classes):
            return [f"The set mixes real and synthetic patches, so it counts as real. {real}", self.verdict]
        return [real, self.verdict] if self.audits else [real]

    def write(self, folder: Path) -> None:
        write_json(folder / FACTS, self.model_dump(mode="json"))
        render("datasheet.html", folder / PAGE, sheet=self, versions=versions())


def _settings(store: Store) -> dict[str, Any]:
    """How the patches were made, as far as the store knows."""
    entries = store.view().entries
    settings: dict[str, Any] = {}
    if any(entry.kind == "slide" for entry in entries):
        settings["tiling"] = store.tiling.model_dump(mode="json")
    if generated := [entry for entry in entries if entry.kind == "generated"]:
        facts = {entry.label: store.facts(entry) for entry in generated}
        settings["generators"] = {
            label: recorded.get("generator", {"model": recorded["model"], "resolution": store.size})
            for label, recorded in facts.items()
        }
        if store.artifact and "per_class" in store.artifact.settings:
            settings["sampling"] = dict(store.artifact.settings)
    return settings
