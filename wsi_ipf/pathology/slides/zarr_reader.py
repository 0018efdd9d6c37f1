"""OME-Zarr, versions 0.4 and 0.5."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import zarr

from wsi_ipf.core.arrays import Pixels
from wsi_ipf.core.errors import SlideError
from wsi_ipf.pathology.slides.base import Slide, WindowLevel, not_brightfield, plausible_mpp, true_downsample

MICRONS_PER_UNIT = {"nanometer": 1e-3, "micrometer": 1.0, "millimeter": 1e3, "centimeter": 1e4, "meter": 1e6}


def open_slide(path: Path) -> Slide:
    group: Any = zarr.open_group(path, mode="r")
    if "bioformats2raw.layout" in group.attrs.get("ome", group.attrs):
        group = group["0"]  # the later series are the label and the macro image
    described = group.attrs.get("ome", group.attrs).get("multiscales")
    if not described or not all(isinstance(axis, dict) for axis in described[0].get("axes", [""])):
        raise SlideError(f"{path}: is not an OME-Zarr image of version 0.4 or later. Convert it to one.")
    pyramid = described[0]
    names = [axis["name"].lower() for axis in pyramid["axes"]]
    arrays = [group[dataset["path"]] for dataset in pyramid["datasets"]]
    extents = dict(zip(names, arrays[0].shape, strict=True))
    full = (extents["x"], extents["y"])

    def mpp(name: str) -> float:
        axis = names.index(name)
        transforms = pyramid["datasets"][0]["coordinateTransformations"] + pyramid.get("coordinateTransformations", [])
        scale = math.prod(transform["scale"][axis] for transform in transforms if "scale" in transform)
        return scale * MICRONS_PER_UNIT.get(pyramid["axes"][axis].get("unit"), 0)

    def level(array: Any) -> WindowLevel:
        def read(x: int, y: int, width: int, height: int) -> Pixels:
            window = {"c": slice(None), "y": slice(y, y + height), "x": slice(x, x + width)}
            kept = [name for name in names if name in window]
            pixels = array[tuple(window.get(name, 0) for name in names)]
            return np.ascontiguousarray(pixels.transpose([kept.index(name) for name in "yxc"]))

        size = (array.shape[names.index("x")], array.shape[names.index("y")])
        return WindowLevel(*size, true_downsample(full, size), read)

    rgb = arrays[0].dtype == np.uint8 and extents.get("c") == 3 and arrays[0].size == 3 * math.prod(full)
    return Slide(
        path,
        "ome-zarr",
        *full,
        plausible_mpp(mpp("x"), mpp("y")),
        [level(array) for array in arrays],
        unusable=None if rgb else not_brightfield(f"{arrays[0].dtype} pixels of shape {arrays[0].shape}"),
    )
