"""A store's index: the files in its folder, and an entry for each image that it holds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from wsi_ipf.core.digests import digest
from wsi_ipf.pathology.cohort.table import NO_CASE, ImageKey
from wsi_ipf.pathology.store.feature_files import SCALE_TOLERANCE, FeatureSpace
from wsi_ipf.workflow.artifacts import Record
from wsi_ipf.workflow.lineage import Lineage
from wsi_ipf.workflow.near_duplicates.sketches import EXTREMES_PREFIX

STORE_KIND = "store"
PARTS_FOLDER, PATCH_TABLE, QUALITY_PAGE = "parts", "patches.csv", "quality.html"
FEATURE_CACHE_FOLDER = "encoded"  # the folder of the features that studies have computed


class PatchRow(NamedTuple):
    """A patch's row in a store's patches.csv. What was not cut from a slide has None from `x` onwards.

    Attributes:
        case: The id of the patient.
        label: The case's label, or "" if it has none.
        slide: The name of the slide or the ready-made patch.
        x: The patch's left edge, in the slide's full-resolution pixels.
        y: Its top edge, likewise.
        size: Its side, likewise.
        tissue: The share of its area that is tissue.
        focus: Its sharpness, which `min_focus` is compared with.
    """

    case: str
    label: str
    slide: str
    x: int | None
    y: int | None
    size: int | None
    tissue: float | None
    focus: float | None


@dataclass(frozen=True)
class Entry:
    """A slide, a ready-made patch, or one label's generated patches: a run of patches in one part."""

    name: str
    case: str
    label: str
    kind: Literal["slide", "patch", "generated"]
    part: str
    start: int
    count: int
    sources: Sequence[str] = ()  # digests of the image it came from
    inherited: str | None = None  # names the lineage that it arrived with
    synthetic: bool = False
    patch_um: float | None = None
    in_regions: bool | None = None  # None where that is unknown
    path: str | None = None
    scene: int | None = None
    site: str = ""
    table: str | None = None  # the path of the table that lists it; empty for none, and None where that is unknown
    fold: str = ""  # as its table gives it
    features: FeatureSpace | None = None  # if its part holds those of a feature file, and no pixels
    reason: str = ""  # why it is in `Store.left_out`; it names the file, and no folder
    labels_from: str | None = None  # the path of the table that `study --labels` took its label from

    @property
    def image(self) -> ImageKey:
        """What tells it from the other entries of any store."""
        return self.path or self.part, self.scene

    @property
    def is_czi(self) -> bool:
        return (self.path or "").lower().endswith(".czi")

    @property
    def is_exported(self) -> bool:
        """A real patch that `export` took from a slide."""
        return self.kind == "patch" and self.in_regions is not None and not self.synthetic

    @property
    def from_table(self) -> bool:
        if self.table is not None or self.kind == "generated":
            return bool(self.table)
        # Version 0.1 did not record it, but there only a table gave labels and cases.
        return not self.case.startswith(NO_CASE) and (bool(self.label) or self.case != self.name)


class StoreIndex(Record):
    """The details of a store's manifest."""

    size: int
    entries: list[Entry]
    inherited: dict[str, dict[str, Any]]
    unread: Sequence[Entry] = ()


def lineage_name(lineage: Lineage) -> str:
    """Return its digest, less a sketch that released stores lack, so that those keep their keys when they gain it."""
    sketches = frozenset(sketch for sketch in lineage.sketches if not sketch.startswith(EXTREMES_PREFIX))
    return digest(replace(lineage, sketches=sketches).to_json())


def is_same_scale(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=SCALE_TOLERANCE)
