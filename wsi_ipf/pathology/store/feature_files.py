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


FEATURE_SUFFIX = ".h5"
PROVENANCE_ATTRIBUTE = "wsi_ipf"
MAX_VALUES = 2**30  # in one file
UM_AT_1X = 10  # a pixel's width, by the convention that 20x is 0.5 µm

SCALE_TOLERANCE = 0.05  # relative
# Up to version 2.3, STAMP ended an extractor's name with a hash of its own code, which says nothing of the encoder.
STAMP_CODE_HASH = re.compile(r"-[0-9a-f]{8}$")
# The fields of `FeatureSpace` that must agree, and how a message words each.
COMPARED_FIELDS = {
    "width": "{} features a patch",
    "encoder": "the encoder {}",
    "patch_um": "patches of {:g} µm",
    "patch_px": "patches of {} px",
    "magnification": "a magnification of {:g}",
    "settings": "weights and settings of the digest {:.8}",
}

CoordinateUnit = Literal["px", "um"]

FeatureLayout = Literal["trident", "stamp"]
FeatureMatrix = NDArray[np.float32]  # patches x width


@dataclass(frozen=True)
class FeatureSpace:
    """What a slide's features are, as far as their file says. Only features of one space can be compared.

    A field is None where the file does not say.
    """

    width: int
    encoder: str | None = None
    patch_um: float | None = None
    patch_px: int | None = None  # as the encoder was given it
    magnification: float | None = None  # nominal, so no pixel size
    settings: str | None = None  # a digest of all that shaped them, in a file of `wsi-ipf features`
    pretrained: bool = True

    @property
    def name(self) -> str:
        """The encoder's name, or "features" if it is unknown."""
        return self.encoder or "features"

    def describe_difference(self, expected: "FeatureSpace") -> str | None:
        """Describe the first difference in what both state, as in `patches of 256 µm, not patches of 128 µm`."""
        for name, wording in COMPARED_FIELDS.items():
            value = getattr(self, name)
            expected_value = getattr(expected, name)
            if value is None or expected_value is None:
                continue
            if not _values_agree(name, value, expected_value):
                return f"{wording.format(value)}, not {wording.format(expected_value)}"
        return None

    def fill_missing_from(self, other: "FeatureSpace") -> "FeatureSpace":
        """Return this space with the other's value for each field that it does not state."""
        return replace(self, **{name: value for name, value in asdict(other).items() if getattr(self, name) is None})


def _values_agree(field: str, first: Any, second: Any) -> bool:
    if field == "encoder":
        return STAMP_CODE_HASH.sub("", first.casefold()) == STAMP_CODE_HASH.sub("", second.casefold())
    if isinstance(first, float):
        return math.isclose(first, second, rel_tol=SCALE_TOLERANCE)
    return first == second


class FeatureProvenance(Record):
    """The record that `wsi-ipf features` adds to a file, and other programs ignore. It has no case or label."""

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
    """A feature file's header. `load` reads the features and coordinates."""

    path: Path
    dataset: str  # "features" in the layouts of TRIDENT and CLAM, and "feats" in STAMP's
    space: FeatureSpace
    unit: CoordinateUnit | None  # of its coordinates, if it has any that can be placed
    cell_px: int | None = None  # a patch's width at full resolution
    extent: tuple[int, int] | None = None  # of the whole slide
    origin: FeatureProvenance | None = None

    @classmethod
    def open(cls, path: Path) -> "FeatureFile":
        """Read and check a file's header. Raises `SlideError` if the file is damaged or holds no features."""
        with _open_hdf5(path) as file:
            dataset = next((name for name in ("features", "feats") if name in file), None)
            if not dataset:
                raise SlideError(
                    Problem(path, "has no `features` or `feats`.", "Give the folder of features, not of patches.")
                )
            width = _read_width(path, file, dataset)
            origin = _read_provenance(path, file, width)
            read_header = _read_stamp_header if dataset == "feats" else _read_trident_header
            header = read_header(path, file, width)
        return replace(header, space=origin.space, origin=origin) if origin else header

    def load(self) -> tuple[FeatureMatrix, Floats | None]:
        """Return the features, N x width, and their coordinates, N x 2 or None.

        Patches with coordinates come row by row of the slide, whatever their order in the file.
        """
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
    """Open a file to read, and turn whatever h5py raises inside the block into a `SlideError`."""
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


def _read_width(path: Path, file: "h5py.File", dataset: str) -> int:
    """Return the number of features of a patch, after checking the shapes of the datasets."""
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


def _read_provenance(path: Path, file: "h5py.File", width: int) -> FeatureProvenance | None:
    if PROVENANCE_ATTRIBUTE not in file.attrs:
        return None
    origin = FeatureProvenance.model_validate_json(file.attrs[PROVENANCE_ATTRIBUTE])
    if origin.space.width != width:
        raise SlideError(Problem(path, "its features were changed.", f"Delete its attribute `{PROVENANCE_ATTRIBUTE}`."))
    return origin


def _read_trident_header(path: Path, file: "h5py.File", width: int) -> FeatureFile:
    """Read the layout of TRIDENT, which is CLAM's with more attributes."""
    attributes = dict(file["coords"].attrs) if "coords" in file else {}
    space = FeatureSpace(
        width,
        encoder=_as_text(file["features"].attrs.get("encoder")),
        patch_px=_positive_int(attributes, "patch_size"),
        magnification=_positive_float(attributes, "target_magnification"),
    )
    cell_px = _positive_int(attributes, "patch_size_level0")
    if not cell_px and attributes.get("patch_level") == 0:
        cell_px = space.patch_px
    slide_width = _positive_int(attributes, "level0_width")
    slide_height = _positive_int(attributes, "level0_height")
    extent = (slide_width, slide_height) if slide_width and slide_height else None
    return FeatureFile(path, "features", space, unit="px" if "coords" in file else None, cell_px=cell_px, extent=extent)


def _read_stamp_header(path: Path, file: "h5py.File", width: int) -> FeatureFile:
    """Read STAMP's layout. Before its version 2.1 the width was `tile_size`, and before 2 no unit was stated."""
    attributes = dict(file.attrs)
    patch_um = _positive_float(attributes, "tile_size_um")
    if not patch_um and _as_text(attributes.get("unit")) == "um":
        patch_um = _positive_float(attributes, "tile_size")
    space = FeatureSpace(
        width,
        encoder=_as_text(attributes.get("extractor")),
        patch_um=patch_um,
        patch_px=_positive_int(attributes, "tile_size_px"),
    )
    return FeatureFile(path, "feats", space, unit="um" if patch_um and "coords" in file else None)


def _as_text(value: object) -> str | None:
    """Return an attribute as text of at most 100 characters, or None if it is empty."""
    text = value.decode() if isinstance(value, bytes) else str(value or "")
    return text[:100] or None


def _positive_float(attributes: Mapping[str, Any], name: str) -> float | None:
    value = float(attributes.get(name, 0))
    return value if 0 < value < math.inf else None


def _positive_int(attributes: Mapping[str, Any], name: str) -> int | None:
    return round(_positive_float(attributes, name) or 0) or None


class PatchCoordinates(NamedTuple):
    """The positions of a slide's patches, as a feature file is to record them."""

    corners: Ints  # N x 2, in full-resolution pixels from the corner of the scanned area
    size: int
    whole: tuple[int, int]  # the width and height of the slide, with what was not scanned
    overlap: float = 0  # as a share


def write_feature_file(
    path: Path, layout: FeatureLayout, features: FeatureMatrix, cells: PatchCoordinates, origin: FeatureProvenance
) -> None:
    """Write one slide's features atomically.

    Args:
        path: The HDF5 file.
        layout: The program whose layout the file follows. "stamp" needs `origin.mpp`.
        features: The features, N x width.
        cells: The positions of the N patches.
        origin: The feature space and the slide's lineage, which are kept as an attribute.
    """
    import h5py

    coordinates = cells.corners + np.array(origin.corner)
    with atomic_write(path) as temporary, h5py.File(temporary, "w", locking=False) as file:
        file.attrs[PROVENANCE_ATTRIBUTE] = origin.model_dump_json()
        if layout == "stamp":
            _write_stamp_layout(file, features, coordinates, origin)
        else:
            _write_trident_layout(file, path.stem, features, coordinates, cells, origin)


def _write_stamp_layout(
    file: "h5py.File", features: FeatureMatrix, coordinates: Ints, origin: FeatureProvenance
) -> None:
    space = origin.space
    assert space.patch_px
    assert origin.mpp
    file["feats"] = features
    file["coords"] = (coordinates * origin.mpp).astype(np.float32)
    file.attrs.update(
        unit="um", tile_size_um=space.patch_um, tile_size_px=space.patch_px, extractor=space.encoder, feat_type="tile"
    )


def _write_trident_layout(
    file: "h5py.File",
    name: str,
    features: FeatureMatrix,
    coordinates: Ints,
    cells: PatchCoordinates,
    origin: FeatureProvenance,
) -> None:
    space = origin.space
    assert space.patch_px
    file["features"] = features
    file["coords"] = coordinates.astype(np.int64)
    file["features"].attrs.update(name=name, encoder=space.encoder)
    file["coords"].attrs.update(
        name=name,
        patch_size=space.patch_px,
        patch_size_level0=cells.size,
        overlap=round(cells.overlap * space.patch_px),
        level0_width=cells.whole[0],
        level0_height=cells.whole[1],
    )
    if origin.mpp:  # TRIDENT works out a patch's width from the magnifications' ratio, so that is exact
        magnification = max(1, round(UM_AT_1X / origin.mpp))
        file["coords"].attrs.update(
            level0_magnification=magnification, target_magnification=magnification * space.patch_px / cells.size
        )
