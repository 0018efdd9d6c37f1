"""A scan's extracted examples on disk, and those of many scans end to end."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wsi_ipf.core.arrays import Labels
from wsi_ipf.core.digests import case_digests, pixel_digest
from wsi_ipf.ct.scans.reading import read_label_map, read_scan
from wsi_ipf.ct.scans.scan import Scan
from wsi_ipf.ct.study.record import ScanFacts
from wsi_ipf.ct.table import ScanRow
from wsi_ipf.workflow.artifacts import Artifact
from wsi_ipf.workflow.lineage import Lineage

LUNGS = "lungs.nii.gz"
RESIDENT_BYTES = 2**31


@dataclass(frozen=True)
class Prepared:
    artifact: Artifact
    row: ScanRow

    @property
    def case(self) -> str:
        return self.row.case

    @property
    def facts(self) -> ScanFacts:
        return self.artifact.details_as(ScanFacts)

    def __getitem__(self, name: str) -> NDArray[Any]:
        return np.load(self.artifact.path / f"{name}.npy", mmap_mode="r")

    def open(self) -> tuple[Scan, Labels]:
        scan = read_scan(self.row.files["path"])
        return scan, read_label_map(self.artifact.path / LUNGS, scan)[0].astype(np.uint8)


def lineage_of(case: str, scan: Scan, lungs: Labels) -> Lineage:
    """By slice, so that the same scan is known in another format, and so is a slab of it."""
    slices = frozenset(pixel_digest(scan.hu[number]) for number in np.flatnonzero(lungs.any((1, 2))))
    return Lineage(case_digests(case), patches=slices)


class Stack:
    """One array of several scans. It is read from disk batch by batch unless it is small."""

    def __init__(self, scans: Sequence[Prepared], name: str) -> None:
        self.scans, self.name = scans, name
        sizes = [(len(array), array.nbytes) for array in (scan[name] for scan in scans)]
        counts, self.resident = [count for count, _ in sizes], sum(size for _, size in sizes) < RESIDENT_BYTES
        self.owners, self.starts = np.repeat(np.arange(len(scans)), counts), np.cumsum([0, *counts])
        self.cases = np.array([scan.case for scan in scans])[self.owners]

    def __len__(self) -> int:
        return len(self.owners)

    @cached_property
    def whole(self) -> NDArray[Any]:
        return np.concatenate([np.array(scan[self.name]) for scan in self.scans])

    def take(self, indices: NDArray[np.intp]) -> NDArray[Any]:
        if self.resident:
            return self.whole[indices]
        pairs = zip(indices, self.owners[indices], strict=True)
        return np.stack([np.array(self.scans[owner][self.name][index - self.starts[owner]]) for index, owner in pairs])
