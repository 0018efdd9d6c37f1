"""Reading feature files in the layouts of TRIDENT, CLAM and STAMP, and the feature space that each states."""

import glob
import math
import os
import pickle
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import NDArray

from wsi_ipf.core.arrays import Floats
from wsi_ipf.core.errors import Problem, SlideError
from wsi_ipf.core.progress import pluralise
from wsi_ipf.experiment.foundation_models import find_foundation_model
from wsi_ipf.workflow.artifacts import Record

if TYPE_CHECKING:
    import h5py
    import torch


FEATURE_SUFFIX = ".h5"
TENSOR_SUFFIX = ".pt"
# CLAM's folders: of features with coordinates, of features alone, and of coordinates with the patches' size.
CLAM_H5_DIR = "h5_files"
CLAM_PT_DIR = "pt_files"
CLAM_PATCHES_DIR = "patches"
PROVENANCE_ATTRIBUTE = "wsi_ipf"
MAX_VALUES = 2**30  # in one file

SCALE_TOLERANCE = 0.05  # relative
# Up to version 2.3, STAMP ended an extractor's name with a hash of its own code, which says nothing of the encoder.
STAMP_CODE_HASH = re.compile(r"-[0-9a-f]{8}$")
STAMP_1_TILE_PX = 224  # STAMP 1 states no unit: its coordinates are pixels of a slide that is shrunk to such tiles
STAMP_1_TILE_UM = 256.0
UNCROPPED_GIGAPATH = "prov-gigapath"  # in files of version 0.2, which are not those of the peers' `gigapath`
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

FeatureLayout = Literal["trident", "stamp", "clam"]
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
            if name == "encoder" and self.settings and self.settings == expected.settings:
                continue  # the digest covers the network, whatever a layout calls it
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
        return _network_of(first) == _network_of(second)
    if isinstance(first, float):
        return math.isclose(first, second, rel_tol=SCALE_TOLERANCE)
    return first == second


def _network_of(encoder: str) -> str:
    """Return what every program's name for an encoder has in common. The width tells its poolings apart."""
    name = STAMP_CODE_HASH.sub("", encoder.casefold())
    model = find_foundation_model(name)
    return model.repository if model and name != UNCROPPED_GIGAPATH else name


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

    path: Path  # an HDF5 file, or a bare tensor that has one beside it
    dataset: str  # "features" in the layouts of TRIDENT and CLAM, and "feats" in STAMP's
    space: FeatureSpace
    unit: CoordinateUnit | None  # of its coordinates, if it has any that can be placed
    cell_px: int | None = None  # a patch's width at full resolution
    extent: tuple[int, int] | None = None  # of the whole slide
    origin: FeatureProvenance | None = None
    coordinate_scale: float = 1.0  # from the stored coordinates to `unit`
    is_transposed: bool = False  # whether y is stored before x

    @classmethod
    def open(cls, path: Path) -> "FeatureFile":
        """Read and check a file's header. Raises `SlideError` if the file is damaged or holds no features."""
        with _open_hdf5(_require_hdf5_of(path)) as file:
            dataset = "feats" if "feats" in file and "features" not in file else "features"
            if _is_tensor_file(path):
                shape = tuple(_load_tensor(path, "meta").shape)
            elif dataset in file:
                shape = file[dataset].shape
            else:
                raise SlideError(
                    Problem(path, "has no `features` or `feats`.", "Give the folder of features, not of patches.")
                )
            _check_shapes(path, file, dataset, shape)
            width = shape[-1]
            origin = _read_provenance(path, file, width)
            read_header = _read_stamp_header if dataset == "feats" else _read_trident_header
            header = read_header(path, file, width)
        return replace(header, space=origin.space, origin=origin) if origin else header

    def load(self) -> tuple[FeatureMatrix, Floats | None]:
        """Return the features, N x width, and their coordinates, N x 2 or None, as x and y in `unit`.

        Patches with coordinates are sorted by those, whatever their order in the file.
        """
        with _open_hdf5(_require_hdf5_of(self.path)) as file:
            if _is_tensor_file(self.path):
                features = _load_tensor(self.path, "cpu").float().numpy()
            else:
                features = file[self.dataset].astype(np.float32)[:]
            features = features.reshape(-1, self.space.width)
            coordinates = _read_coordinates(file)
        if not np.isfinite(features).all() or (coordinates is not None and not np.isfinite(coordinates).all()):
            raise SlideError(Problem(self.path, "holds values that are not numbers.", "Extract its features again."))
        if coordinates is None:
            return features, None
        order = np.lexsort(coordinates.T)
        coordinates = self.coordinate_scale * coordinates[order]
        return features[order], coordinates[:, ::-1] if self.is_transposed else coordinates


def is_feature_file(path: Path) -> bool:
    """Return whether the path has the suffix of a feature file."""
    return path.suffix.lower() in (FEATURE_SUFFIX, TENSOR_SUFFIX)


def select_feature_files(paths: Iterable[Path]) -> list[Path]:
    """Return the feature files among a folder's files, one for each slide where CLAM keeps several.

    A .pt file counts if it has its .h5 file, and that is not among them with the features itself. One that lacks it
    counts if it lies among CLAM's others, so that its slide is reported and not passed over.
    """
    candidates = list(filter(is_feature_file, paths))
    hdf5_by_tensor = {path: _find_hdf5_of(path) for path in candidates if _is_tensor_file(path)}
    companions = set(hdf5_by_tensor.values())
    files = set()
    for path in candidates:
        may_lack_features = path in companions or path.parent.name == CLAM_PATCHES_DIR
        if not _is_tensor_file(path) and not (may_lack_features and _holds_only_coordinates(path)):
            files.add(path)
    files |= {tensor for tensor, hdf5 in hdf5_by_tensor.items() if hdf5 and hdf5 not in files}
    tensor_folders = {tensor.parent for tensor, hdf5 in hdf5_by_tensor.items() if hdf5}
    for tensor, hdf5 in hdf5_by_tensor.items():
        if not hdf5 and (tensor.parent in tensor_folders or tensor.parent.name == CLAM_PT_DIR):
            files.add(tensor)
    return [path for path in candidates if path in files]


def describe_unstated_geometry(files: Sequence[FeatureFile]) -> list[str]:
    """Return a notice for the files that do not say how wide their patches are, and one for those with no places."""
    notices = []
    if unsized := [file.path for file in files if file.unit == "px" and not file.cell_px]:
        notices.append(
            f"No patch width is stated by {pluralise(len(unsized), 'file')}, such as {unsized[0]}, so it is taken to "
            f"be the step between patches. If they overlap, put CLAM's `{CLAM_PATCHES_DIR}` beside its `{CLAM_H5_DIR}`."
        )
    if unplaced := [file.path for file in files if not file.unit]:
        notices.append(
            f"No overlay is drawn for {pluralise(len(unplaced), 'file')}, such as {unplaced[0]}: there are no "
            "coordinates, or nothing says in what unit they are."
        )
    return notices


def clam_tensor_path(path: Path) -> Path:
    """Return where CLAM keeps the tensor of a file in its `h5_files`."""
    return path.parent.parent / CLAM_PT_DIR / f"{path.stem}{TENSOR_SUFFIX}"


def _is_tensor_file(path: Path) -> bool:
    return path.suffix.lower() == TENSOR_SUFFIX


def _find_hdf5_of(tensor: Path) -> Path | None:
    """Return the .h5 file of a .pt file: in the same folder, or in one of CLAM's beside that."""
    above = Path(os.path.normpath(tensor.parent / ".."))
    folders = (tensor.parent, above / CLAM_H5_DIR, above / CLAM_PATCHES_DIR)
    return next(filter(Path.is_file, (folder / f"{tensor.stem}{FEATURE_SUFFIX}" for folder in folders)), None)


def _require_hdf5_of(path: Path) -> Path:
    """Return the HDF5 file that has a feature file's coordinates, which may be that file itself."""
    hdf5 = _find_hdf5_of(path) if _is_tensor_file(path) else path
    if not hdf5:
        cause = f"has no {path.stem}{FEATURE_SUFFIX} beside it, to say where its patches lie."
        remedy = f"Put CLAM's `{CLAM_H5_DIR}` beside its `{CLAM_PT_DIR}`."
        raise SlideError(Problem(path, cause, remedy, kind="tensor without coordinates"))
    return hdf5


def _holds_only_coordinates(path: Path) -> bool:
    with suppress(SlideError), _open_hdf5(path) as file:
        return "coords" in file and "features" not in file and "feats" not in file
    return False  # it is named as damaged when it is read


def _load_tensor(path: Path, device: str) -> "torch.Tensor":
    """Load a .pt file of one tensor, without running any code that it holds."""
    import torch

    try:
        content = torch.load(path, map_location=device, weights_only=True)
    except (pickle.UnpicklingError, EOFError, IndexError, OSError, RuntimeError):
        content = None
    if not isinstance(content, torch.Tensor):
        cause = "is damaged, or holds something else than one tensor of features."
        raise SlideError(Problem(path, cause, "Extract it again.", kind="damaged feature file"))
    return content.detach()


def _read_coordinates(file: "h5py.File") -> Floats | None:
    return file["coords"].astype(np.float64)[:].reshape(-1, 2) if "coords" in file else None


@contextmanager
def _open_hdf5(path: Path) -> Iterator["h5py.File"]:
    """Open a file to read, and turn whatever h5py raises inside the block into a `SlideError`."""
    import h5py

    try:
        try:
            file = h5py.File(path, "r", locking=False)  # many network drives cannot lock
        except OSError:  # if this process has the file open already, HDF5 wants the same locking
            file = h5py.File(path, "r")
        with file:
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


def _check_shapes(path: Path, file: "h5py.File", dataset: str, shape: tuple[int, ...]) -> None:
    """Check that features of this shape are a row for each patch, and that each has its coordinates."""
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
        encoder=_as_text(file["features"].attrs.get("encoder")) if "features" in file else None,
        patch_px=_positive_int(attributes, "patch_size"),
        magnification=_positive_float(attributes, "target_magnification"),
    )
    cell_px = _stated_cell_px(attributes) or _find_clam_cell_px(path, file)
    slide_width = _positive_int(attributes, "level0_width")
    slide_height = _positive_int(attributes, "level0_height")
    extent = (slide_width, slide_height) if slide_width and slide_height else None
    return FeatureFile(path, "features", space, unit="px" if "coords" in file else None, cell_px=cell_px, extent=extent)


def _stated_cell_px(attributes: Mapping[str, Any]) -> int | None:
    """Return a patch's width at full resolution, from the attributes that TRIDENT or CLAM give `coords`."""
    if cell_px := _positive_int(attributes, "patch_size_level0"):
        return cell_px
    downsample = 1 if attributes.get("patch_level") == 0 else np.ravel(attributes.get("downsample", 0))[0]
    return (_positive_int(attributes, "patch_size") or 0) * int(downsample + 0.5) or None


def _find_clam_cell_px(path: Path, file: "h5py.File") -> int | None:
    """Return the width that CLAM's file of the same patches states, as its files of features state none.

    Its `patches` folder lies beside that of the features, or in a folder of results beside theirs.
    """
    coordinates = _read_coordinates(file)
    if coordinates is None:
        return None
    name = glob.escape(f"{path.stem}{FEATURE_SUFFIX}")
    patterns = [f"{CLAM_PATCHES_DIR}/{name}"]
    if path.absolute().parent.name in (CLAM_H5_DIR, CLAM_PT_DIR):
        patterns.append(f"*/{CLAM_PATCHES_DIR}/{name}")
    for folder, pattern in product(path.absolute().parents[1:3], patterns):
        for candidate in sorted(folder.glob(pattern)):
            with suppress(SlideError), _open_hdf5(candidate) as patches:
                if np.array_equal(patches["coords"], coordinates):
                    return _stated_cell_px(patches["coords"].attrs)
    return None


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
    header = FeatureFile(path, "feats", space, unit="um" if patch_um and "coords" in file else None)
    return header if patch_um else _read_as_stamp_1(header, file)


def _read_as_stamp_1(header: FeatureFile, file: "h5py.File") -> FeatureFile:
    """Give a header the scale of STAMP 1, if the coordinates lie on its grid. STAMP 2 reads them so too."""
    coordinates = _read_coordinates(file)
    if coordinates is None or not np.isfinite(coordinates).all():
        return header
    if np.gcd.reduce(np.rint(coordinates - coordinates[0]).astype(np.int64), axis=None) != STAMP_1_TILE_PX:
        return header
    # STAMP 1 always goes row by row, but stores y first when it takes the slide from its cache.
    first_ascends, second_ascends = ((np.diff(column) >= 0).all() for column in coordinates.T)
    return replace(
        header,
        space=replace(header.space, patch_um=STAMP_1_TILE_UM, patch_px=STAMP_1_TILE_PX),
        unit="um",
        coordinate_scale=STAMP_1_TILE_UM / STAMP_1_TILE_PX,
        is_transposed=bool("augmented" in file and first_ascends and not second_ascends),
    )


def _as_text(value: object) -> str | None:
    """Return an attribute as text of at most 100 characters, or None if it is empty."""
    text = value.decode() if isinstance(value, bytes) else str(value or "")
    return text[:100] or None


def _positive_float(attributes: Mapping[str, Any], name: str) -> float | None:
    value = float(attributes.get(name, 0))
    return value if 0 < value < math.inf else None


def _positive_int(attributes: Mapping[str, Any], name: str) -> int | None:
    return round(_positive_float(attributes, name) or 0) or None
