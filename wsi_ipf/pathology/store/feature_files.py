"""HDF5 feature files in the layouts of TRIDENT, CLAM and STAMP, and the feature space that each states."""

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from wsi_ipf.core.arrays import Floats, Ints
from wsi_ipf.core.errors import Problem, SlideError
from wsi_ipf.core.files import atomic_write
from wsi_ipf.core.progress import pluralise
from wsi_ipf.workflow.artifacts import Record

if TYPE_CHECKING:
    import h5py


SCALE_TOLERANCE = 0.05
# Up to version 2.3, STAMP ended an extractor's name with a hash of its own code, which says nothing of the encoder.
CODE_HASH = re.compile(r"-[0-9a-f]{8}$")
WORDING = {
    "width": "{} features a patch",
    "encoder": "the encoder {}",
    "patch_um": "patches of {:g} µm",
    "patch_px": "patches of {} px",
    "magnification": "a magnification of {:g}",
    "settings": "weights and settings of the digest {:.8}",
}

FEATURE_SUFFIX, OWN_ATTRIBUTE = ".h5", "wsi_ipf"
MAX_VALUES = 2**30  # in one file
UM_AT_1X = 10  # a pixel's width, by the convention that 20x is 0.5 µm

FeatureLayout = Literal["trident", "stamp"]
FeatureMatrix = NDArray[np.float32]  # patches x width


@dataclass(frozen=True)
class FeatureSpace:
    """None stands for what the file does not say."""

    width: int
    encoder: str | None = None
    patch_um: float | None = None
    patch_px: int | None = None  # as the encoder was given it
    magnification: float | None = None  # nominal, so no pixel size
    settings: str | None = None  # a digest of all that shaped them, in a file of `wsi-ipf features`
    pretrained: bool = True

    @property
    def name(self) -> str:
        return self.encoder or "features"

    def describe_difference(self, expected: "FeatureSpace") -> str | None:
        """The first of what both state, as in `patches of 256 µm, not patches of 128 µm`."""
        for name, wording in WORDING.items():
            own, other = getattr(self, name), getattr(expected, name)
            if own is None or other is None:
                continue
            if not _agree(name, own, other):
                return f"{wording.format(own)}, not {wording.format(other)}"
        return None

    def fill_missing_from(self, other: "FeatureSpace") -> "FeatureSpace":
        return replace(self, **{name: value for name, value in asdict(other).items() if getattr(self, name) is None})


def _agree(name: str, own: Any, other: Any) -> bool:
    if name == "encoder":
        return CODE_HASH.sub("", own.casefold()) == CODE_HASH.sub("", other.casefold())
    return math.isclose(own, other, rel_tol=SCALE_TOLERANCE) if isinstance(own, float) else own == other


class FeatureProvenance(Record):
    """What `wsi-ipf features` adds to a file, and other programs pass over. It names no case or label."""

    key: str
    space: FeatureSpace
    lineage: dict[str, list[str]]  # so that the leak guard knows the slide without having it
    pictures: tuple[str, ...] = ()  # the names of its ready-made patches; their coordinates are only a layout
    in_regions: bool | None = None
    mpp: float | None = None
    corner: tuple[int, int] = (0, 0)  # of the scanned area, in the file's coordinates
    extent: tuple[int, int] = (0, 0)  # of the scanned area, in full-resolution pixels


@dataclass(frozen=True)
class FeatureFile:
    """What a file says of itself. `load` reads the rest."""

    path: Path
    dataset: str
    space: FeatureSpace
    unit: Literal["px", "um"] | None  # of its coordinates, if it has any that can be placed
    cell_px: int | None = None  # a patch's width at full resolution
    extent: tuple[int, int] | None = None  # of the whole slide
    origin: FeatureProvenance | None = None

    @classmethod
    def open(cls, path: Path) -> "FeatureFile":
        with _open_hdf5(path) as file:
            dataset = next((name for name in ("features", "feats") if name in file), None)
            if not dataset:
                raise SlideError(
                    Problem(path, "has no `features` or `feats`.", "Give the folder of features, not of patches.")
                )
            width = _width(path, file, dataset)
            origin = (
                FeatureProvenance.model_validate_json(file.attrs[OWN_ATTRIBUTE])
                if OWN_ATTRIBUTE in file.attrs
                else None
            )
            if origin and origin.space.width != width:
                raise SlideError(
                    Problem(path, "its features were changed.", f"Delete its attribute `{OWN_ATTRIBUTE}`.")
                )
            if dataset == "feats":
                space, unit = _of_stamp(file, width)
                return cls(path, dataset, origin.space if origin else space, unit, origin=origin)
            stated = dict(file["coords"].attrs) if "coords" in file else {}
            space = FeatureSpace(
                width,
                _text(file[dataset].attrs.get("encoder")),
                patch_px=_whole(stated, "patch_size"),
                magnification=_number(stated, "target_magnification"),
            )
            cell_px = _whole(stated, "patch_size_level0") or (
                space.patch_px if stated.get("patch_level") == 0 else None
            )
            across, down = _whole(stated, "level0_width"), _whole(stated, "level0_height")
            extent = (across, down) if across and down else None
            unit = "px" if "coords" in file else None
            return cls(path, dataset, origin.space if origin else space, unit, cell_px, extent, origin)

    def load(self) -> tuple[FeatureMatrix, Floats | None]:
        """With their coordinates, row by row of the slide, whatever the order in the file."""
        with _open_hdf5(self.path) as file:
            features = file[self.dataset].astype(np.float32)[:].reshape(-1, self.space.width)
            coordinates = file["coords"].astype(np.float64)[:].reshape(-1, 2) if "coords" in file else None
        if not np.isfinite(features).all() or (coordinates is not None and not np.isfinite(coordinates).all()):
            raise SlideError(Problem(self.path, "holds values that are not numbers.", "Extract its features again."))
        if coordinates is None:
            return features, None
        order = np.lexsort(coordinates.T)
        return features[order], coordinates[order]


@contextmanager
def _open_hdf5(path: Path) -> Iterator["h5py.File"]:
    import h5py

    try:
        with h5py.File(path, "r", locking=False) as file:  # many network drives cannot lock
            yield file
    except (OSError, ValueError, TypeError, KeyError, AttributeError, RuntimeError) as error:
        cause = " ".join(str(error).split())[:200]
        raise SlideError(
            Problem(
                path,
                f"cannot be read as a file of features ({cause}).",
                "Extract it again.",
                kind="damaged feature file",
            )
        ) from error


def _width(path: Path, file: "h5py.File", dataset: str) -> int:
    shape = file[dataset].shape
    if len(shape) < 2 or any(side != 1 for side in shape[:-2]):
        raise SlideError(
            Problem(
                path,
                f"its `{dataset}` has the shape {shape}.",
                "Give patches' features, a row for each.",
                kind="wrong feature shape",
            )
        )
    if not 0 < math.prod(shape) <= MAX_VALUES:
        raise SlideError(
            Problem(
                path,
                f"has {math.prod(shape):,} values, and needs from 1 to {MAX_VALUES:,}.",
                "Check it.",
                kind="wrong number of features",
            )
        )
    if "coords" in file and (file["coords"].shape[-1], file["coords"].size) != (2, 2 * shape[-2]):
        raise SlideError(
            Problem(
                path,
                f"has {pluralise(shape[-2], 'row')} of features, and `coords` of the shape {file['coords'].shape}.",
                "Extract it again.",
                kind="mismatched coords",
            )
        )
    return shape[-1]


def _of_stamp(file: "h5py.File", width: int) -> tuple[FeatureSpace, Literal["px", "um"] | None]:
    """Before version 2.1 the width was `tile_size`, and before version 2 the coordinates had no stated unit."""
    stated = dict(file.attrs)
    patch_um = _number(stated, "tile_size_um")
    if not patch_um and _text(stated.get("unit")) == "um":
        patch_um = _number(stated, "tile_size")
    space = FeatureSpace(width, _text(stated.get("extractor")), patch_um, _whole(stated, "tile_size_px"))
    return space, "um" if patch_um and "coords" in file else None


def _text(value: object) -> str | None:
    return (value.decode() if isinstance(value, bytes) else str(value or ""))[:100] or None


def _number(attributes: Mapping[str, Any], name: str) -> float | None:
    value = float(attributes.get(name, 0))
    return value if 0 < value < math.inf else None


def _whole(attributes: Mapping[str, Any], name: str) -> int | None:
    return round(_number(attributes, name) or 0) or None


class PatchCoordinates(NamedTuple):
    corners: Ints  # N x 2, in full-resolution pixels from the corner of the scanned area
    size: int
    whole: tuple[int, int]  # the width and height of the slide, with what was not scanned
    overlap: float = 0  # as a share


def write_feature_file(
    path: Path, layout: FeatureLayout, features: FeatureMatrix, cells: PatchCoordinates, origin: FeatureProvenance
) -> None:
    import h5py

    space, coordinates = origin.space, cells.corners + np.array(origin.corner)
    assert space.patch_px
    with atomic_write(path) as temporary, h5py.File(temporary, "w", locking=False) as file:
        file.attrs[OWN_ATTRIBUTE] = origin.model_dump_json()
        if layout == "stamp":
            assert origin.mpp
            file["feats"], file["coords"] = features, (coordinates * origin.mpp).astype(np.float32)
            file.attrs.update(
                unit="um",
                tile_size_um=space.patch_um,
                tile_size_px=space.patch_px,
                extractor=space.encoder,
                feat_type="tile",
            )
            return
        file["features"], file["coords"] = features, coordinates.astype(np.int64)
        file["features"].attrs.update(name=path.stem, encoder=space.encoder)
        file["coords"].attrs.update(
            name=path.stem,
            patch_size=space.patch_px,
            patch_size_level0=cells.size,
            overlap=round(cells.overlap * space.patch_px),
            level0_width=cells.whole[0],
            level0_height=cells.whole[1],
        )
        if origin.mpp:  # TRIDENT works out a patch's width from their ratio, so that is exact
            scanned_at = max(1, round(UM_AT_1X / origin.mpp))
            file["coords"].attrs.update(
                level0_magnification=scanned_at, target_magnification=scanned_at * space.patch_px / cells.size
            )
