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
MAX_IN_MEMORY_BYTES = 2**31


class ScanDetails(Record):
    """The details in a prepared scan's manifest.

    Attributes:
        drawn: Whether the scan is a phantom.
        left_out: The reason why the scan cannot be used, or None if it can.
        left_out_kind: A name that like reasons share. It is written only for a failure, whose artifact is not kept.
        ineligible: Whether the method's inclusion criteria leave the scan out. Any other reason may be temporary, so
            its artifact is not kept.
    """

    drawn: bool = False
    left_out: str | None = None
    left_out_kind: str = ""
    ineligible: bool = False

    @property
    def failed(self) -> bool:
        """Whether the scan was left out for a reason other than the inclusion criteria."""
        return bool(self.left_out) and not self.ineligible

    def to_details(self) -> dict[str, Any]:
        """Return the fields as a manifest holds them."""
        return self.model_dump(exclude=None if self.left_out_kind else {"left_out_kind"})


@dataclass(frozen=True)
class PreparedScan:
    """A scan's row in the table, and the arrays that a method extracted from it. `scan[name]` returns an array."""

    artifact: Artifact
    row: ScanRow

    @property
    def case(self) -> str:
        """The id of the scan's case."""
        return self.row.case

    @property
    def details(self) -> ScanDetails:
        """The details in the artifact's manifest."""
        return self.artifact.details_as(ScanDetails)

    def __getitem__(self, name: str) -> NDArray[Any]:
        """Return the extracted array of this name, memory-mapped and read-only."""
        return np.load(self.artifact.path / f"{name}.npy", mmap_mode="r")

    def read_scan_and_mask(self) -> tuple[Scan, LabelVolume]:
        """Read the whole scan again, and return it with the mask that was saved at extraction."""
        scan = read_scan(self.row.files["path"])
        mask = read_label_map(self.artifact.path / LUNG_MASK_FILE, scan)[0]
        return scan, mask.astype(np.uint8)


def scan_lineage(case: str, scan: Scan, lungs: LabelVolume) -> Lineage:
    """Return a scan's lineage: digests of its case's id, and of each slice in which the mask `lungs` has a voxel.

    Digests of single slices let the leak guard recognise the same scan in another format, and also a slab of it.
    """
    lung_slices = np.flatnonzero(lungs.any((1, 2)))
    slice_digests = frozenset(pixel_digest(scan.hu[index]) for index in lung_slices)
    return Lineage(case_digest_variants(case), patches=slice_digests)


class ConcatenatedArray:
    """The arrays of one name from several scans, end to end. Unless they are small, rows are read from disk on demand.

    Attributes:
        cases: The case of each row.
    """

    def __init__(self, scans: Sequence[PreparedScan], name: str) -> None:
        self._scans = scans
        self._name = name
        lengths = []
        total_bytes = 0
        for scan in scans:
            array = scan[name]
            lengths.append(len(array))
            total_bytes += array.nbytes
        self._fits_in_memory = total_bytes < MAX_IN_MEMORY_BYTES
        self._scan_indices = np.repeat(np.arange(len(scans)), lengths)
        self._starts = np.cumsum([0, *lengths])
        self.cases = np.array([scan.case for scan in scans])[self._scan_indices]

    def __len__(self) -> int:
        return len(self._scan_indices)

    @cached_property
    def array(self) -> NDArray[Any]:
        """All the rows, in memory."""
        return np.concatenate([np.array(scan[self._name]) for scan in self._scans])

    def take(self, indices: NDArray[np.intp]) -> NDArray[Any]:
        """Return the rows at these indices."""
        if self._fits_in_memory:
            return self.array[indices]
        return np.stack([self._read_row(index) for index in indices])

    def _read_row(self, index: int) -> NDArray[Any]:
        scan_index = self._scan_indices[index]
        array = self._scans[scan_index][self._name]
        return np.array(array[index - self._starts[scan_index]])


class CtModelDetails(Record):
    """The details in every CT model's manifest, to which each method adds its own."""

    marks: tuple[str, ...]  # the keys of its caveats
    cases: int  # the number of training cases


@dataclass(frozen=True)
class CtModel:
    """A fitted model's folder, with the settings and details in its manifest."""

    artifact: Artifact
    settings: CtModelSettings
    details: CtModelDetails

    @classmethod
    def from_artifact(cls, artifact: Artifact) -> "CtModel":
        """Read the settings and details of a model's artifact."""
        return cls(artifact, artifact.settings_as(CtModelSettings), artifact.details_as(CtModelDetails))

    @classmethod
    def open(cls, path: Path | str) -> "CtModel":
        """Open a model's folder, and raise `InputError` if it holds no CT model."""
        return cls.from_artifact(Artifact.open(path, CT_MODEL_KIND))
