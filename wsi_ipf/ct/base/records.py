"""Typed views of a CT study's artifacts: prepared scans and fitted models."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wsi_ipf.core.arrays import LabelVolume
from wsi_ipf.core.digests import case_digest_variants, pixel_digest
from wsi_ipf.ct.scans.reader import read_label_map, read_scan
from wsi_ipf.ct.scans.scan import Scan
from wsi_ipf.ct.table import ScanRow
from wsi_ipf.experiment.ct_record import CtModelSettings
from wsi_ipf.workflow.artifacts import Artifact, Record
from wsi_ipf.workflow.lineage import Lineage

CT_MODEL_KIND = "ct model"

LUNG_MASK_FILE = "lungs.nii.gz"
RESIDENT_BYTES = 2**31


class ScanDetails(Record):
    drawn: bool = False
    left_out: str | None = None  # the reason
    left_out_kind: str = ""  # groups like reasons; written only for a failure, which is not kept
    ineligible: bool = False  # by the method's rules; any other reason may pass, so it is not kept

    def to_details(self) -> dict[str, Any]:
        """Return the fields as a manifest holds them."""
        return self.model_dump(exclude=None if self.left_out_kind else {"left_out_kind"})


class CtModelDetails(Record):
    """Each method adds details of its own."""

    marks: tuple[str, ...]
    cases: int


@dataclass(frozen=True)
class CtModel:
    artifact: Artifact
    settings: CtModelSettings
    details: CtModelDetails

    @classmethod
    def of(cls, artifact: Artifact) -> "CtModel":
        return cls(artifact, artifact.settings_as(CtModelSettings), artifact.details_as(CtModelDetails))

    @classmethod
    def open(cls, path: Path | str) -> "CtModel":
        return cls.of(Artifact.open(path, CT_MODEL_KIND))


@dataclass(frozen=True)
class PreparedScan:
    artifact: Artifact
    row: ScanRow

    @property
    def case(self) -> str:
        return self.row.case

    @property
    def details(self) -> ScanDetails:
        return self.artifact.details_as(ScanDetails)

    def __getitem__(self, name: str) -> NDArray[Any]:
        return np.load(self.artifact.path / f"{name}.npy", mmap_mode="r")

    def read_scan_and_mask(self) -> tuple[Scan, LabelVolume]:
        scan = read_scan(self.row.files["path"])
        return scan, read_label_map(self.artifact.path / LUNG_MASK_FILE, scan)[0].astype(np.uint8)


def scan_lineage(case: str, scan: Scan, lungs: LabelVolume) -> Lineage:
    """By slice, so that the same scan is known in another format, and so is a slab of it."""
    slices = frozenset(pixel_digest(scan.hu[number]) for number in np.flatnonzero(lungs.any((1, 2))))
    return Lineage(case_digest_variants(case), patches=slices)


class ConcatenatedArray:
    """One array of several scans. It is read from disk batch by batch unless it is small."""

    def __init__(self, scans: Sequence[PreparedScan], name: str) -> None:
        self.scans, self.name = scans, name
        sizes = [(len(array), array.nbytes) for array in (scan[name] for scan in scans)]
        counts, self.resident = [count for count, _ in sizes], sum(size for _, size in sizes) < RESIDENT_BYTES
        self.owners, self.starts = np.repeat(np.arange(len(scans)), counts), np.cumsum([0, *counts])
        self.cases = np.array([scan.case for scan in scans])[self.owners]

    def __len__(self) -> int:
        return len(self.owners)

    @cached_property
    def array(self) -> NDArray[Any]:
        return np.concatenate([np.array(scan[self.name]) for scan in self.scans])

    def take(self, indices: NDArray[np.intp]) -> NDArray[Any]:
        if self.resident:
            return self.array[indices]
        pairs = zip(indices, self.owners[indices], strict=True)
        return np.stack([np.array(self.scans[owner][self.name][index - self.starts[owner]]) for index, owner in pairs])
