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
PARTS_FOLDER = "parts"
PATCH_TABLE = "patches.csv"
FEATURE_CACHE_FOLDER = "encoded"  # the folder of the features that studies have computed


class PatchRow(NamedTuple):
    """A patch's row in a store's patches.csv.

    A ready-made patch has no `x`, `y` or `size`. A feature file's patch has no `tissue` or `focus`, and a position only
    if its coordinates can be placed. A generated patch has none of the five. What a patch lacks is None.

    Attributes:
        case: The id of the patient.
        label: The case's label, or "" if it has none.
        slide: The name of its entry: the slide, the ready-made patch or the generated set.
        x: The patch's left edge, in the slide's full-resolution pixels.
        y: The patch's top edge, in the same pixels.
        size: The patch's width, in the same pixels.
        tissue: The share of its area that is tissue.
        focus: Its focus score, which `min_focus` is compared with.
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
    """A slide, a ready-made patch, or one label's generated patches: a run of patches in one part.

    Attributes:
        name: Its name in the store, which is the file's stem, numbered if that was taken.
        case: The id of the patient.
        label: The case's label, or "" if it has none.
        kind: Where its patches came from. A feature file counts as a slide.
        part: The name of the folder that holds its patches.
        start: The index of its first patch in that part.
        count: The number of its patches.
        sources: The digests of the image that it came from.
        inherited: The key in `Store.inherited` of the lineage that it arrived with.
        synthetic: Whether a generator made its patches, even if they were exported and tiled since.
        patch_um: The width of its patches in microns, if that is known.
        in_regions: Whether it was cut inside regions, if that is known.
        path: The resolved path of its image.
        scene: The scene that was chosen, in a file that has several.
        site: The site that its table gives.
        table: The path of the table that lists it. It is "" for none, and None where that is unknown.
        fold: The fold that its table gives.
        features: The feature space, if its part holds a feature file's features and no pixels.
        reason: Why it is in `Store.left_out`. The text names the file, and no folder.
        labels_from: The path of the table from which `study --labels` took its label.
        patients: The number of patients of its label from whom its generator learned, if that is known.
    """

    name: str
    case: str
    label: str
    kind: Literal["slide", "patch", "generated"]
    part: str
    start: int
    count: int
    sources: Sequence[str] = ()
    inherited: str | None = None
    synthetic: bool = False
    patch_um: float | None = None
    in_regions: bool | None = None
    path: str | None = None
    scene: int | None = None
    site: str = ""
    table: str | None = None
    fold: str = ""
    features: FeatureSpace | None = None
    reason: str = ""
    labels_from: str | None = None
    patients: int | None = None

    @property
    def image_key(self) -> ImageKey:
        """The path and scene that tell this entry from the others of any store."""
        return self.path or self.part, self.scene

    @property
    def is_czi(self) -> bool:
        """Whether the image is a CZI file, whose colours depend on `czi_colour`."""
        return (self.path or "").lower().endswith(".czi")

    @property
    def is_exported(self) -> bool:
        """Whether this is a real patch that `export` took from a slide."""
        return self.kind == "patch" and self.in_regions is not None and not self.synthetic

    @property
    def from_table(self) -> bool:
        """Whether a table listed the image."""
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
    """Return a lineage's digest, without a sketch that released stores lack, so that those keep their keys."""
    sketches = frozenset(sketch for sketch in lineage.sketches if not sketch.startswith(EXTREMES_PREFIX))
    return digest(replace(lineage, sketches=sketches).to_json())


def is_same_scale(first: float, second: float) -> bool:
    """Return whether two pixel sizes or patch widths agree within `SCALE_TOLERANCE`."""
    return math.isclose(first, second, rel_tol=SCALE_TOLERANCE)
