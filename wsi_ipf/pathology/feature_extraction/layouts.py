"""Writing one slide's features in the layout of TRIDENT, STAMP or CLAM."""

from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np
import torch

from wsi_ipf.core.arrays import Ints
from wsi_ipf.core.files import atomic_write
from wsi_ipf.pathology.store.feature_files import (
    PROVENANCE_ATTRIBUTE,
    FeatureLayout,
    FeatureMatrix,
    FeatureProvenance,
    clam_tensor_path,
)

UM_AT_1X = 10  # a pixel's width, by the convention that 20x is 0.5 µm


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
        layout: The program whose layout the file follows. "stamp" needs `origin.mpp`, and "clam" adds a .pt file.
        features: The features, N x width.
        cells: The positions of the N patches.
        origin: The feature space and the slide's lineage, which are kept as an attribute.
    """
    coordinates = cells.corners + np.array(origin.corner)
    with atomic_write(path) as temporary, h5py.File(temporary, "w", locking=False) as file:
        file.attrs[PROVENANCE_ATTRIBUTE] = origin.model_dump_json()
        if layout == "stamp":
            _write_stamp_layout(file, features, coordinates, origin)
        else:
            _write_trident_layout(file, path.stem, features, coordinates, cells, origin)
    if layout == "clam":
        with atomic_write(clam_tensor_path(path)) as temporary, temporary.open("wb") as stream:
            torch.save(torch.from_numpy(features), stream)


def _write_stamp_layout(file: h5py.File, features: FeatureMatrix, coordinates: Ints, origin: FeatureProvenance) -> None:
    space = origin.space
    assert space.patch_px
    assert origin.mpp
    file["feats"] = features
    file["coords"] = (coordinates * origin.mpp).astype(np.float32)
    file.attrs.update(
        unit="um", tile_size_um=space.patch_um, tile_size_px=space.patch_px, extractor=space.encoder, feat_type="tile"
    )


def _write_trident_layout(
    file: h5py.File,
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
