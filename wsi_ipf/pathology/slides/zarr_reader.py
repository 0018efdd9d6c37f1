"""Read OME-Zarr slides of versions 0.4 and 0.5: one image, or several as bioformats2raw lays them out."""

import math
from collections.abc import Iterator, Sequence
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from numpy.typing import NDArray

from wsi_ipf.core.arrays import Mask, Pixels
from wsi_ipf.core.errors import Problem, SlideError
from wsi_ipf.pathology.slides import colour
from wsi_ipf.pathology.slides.base import (
    MICRONS_PER_UNIT,
    WHITE,
    OpenRequest,
    Slide,
    WindowLevel,
    composite_on_white,
    integer_downsample,
    level_downsample,
    parse_mpp,
)
from wsi_ipf.pathology.slides.colour import RawPixels
from wsi_ipf.pathology.slides.metadata import ChannelMetadata, find_unusable_reason, parse_ome_xml
from wsi_ipf.pathology.slides.scenes import ImageSeries, assemble_slide

SAMPLE_PX = 1024  # the side of the windows from which bit depth and alpha are judged
ALPHA_NAMES = ("a", "alpha", "opacity", "transparency")
MIN_BINARY_ALPHA_FRACTION = 0.9  # an alpha channel's samples are opaque or clear, except at edges


def load(request: OpenRequest) -> Slide:
    """Open an OME-Zarr folder, which may hold several scenes beside its label and macro images."""
    try:
        root = zarr.open_group(request.path, mode="r")
    except (FileNotFoundError, zarr.errors.ContainsArrayError):
        raise _not_ome_zarr_error(request.path) from None
    series = list(_load_series(request.path, root))
    if not series:
        raise _not_ome_zarr_error(request.path)
    return assemble_slide(series, request)


class Multiscale:
    """One pyramid of an OME-Zarr image. Its methods take a level by its index.

    Args:
        root: The slide's folder.
        group: The zarr group that holds the pyramid's arrays.
        entry: The pyramid's entry in that group's `multiscales`.
    """

    def __init__(self, root: Path, group: Any, entry: dict[str, Any]) -> None:
        self.root = root
        self.entry = entry
        self.axes = [axis["name"].upper() for axis in entry["axes"]]
        self.arrays = [group[dataset["path"]] for dataset in entry["datasets"]]
        self.finest = self.arrays[0]
        # How much of each axis one of level 0's files holds.
        self.file_shape = dict(zip(self.axes, self.finest.shards or self.finest.chunks, strict=True))

    def axis_sizes(self) -> dict[str, int]:
        """Return the length of each axis of level 0."""
        return dict(zip(self.axes, self.finest.shape, strict=True))

    def size(self, level: int) -> tuple[int, int]:
        """Return a level's width and height."""
        shape = self.arrays[level].shape
        return shape[self.axes.index("X")], shape[self.axes.index("Y")]

    def scale(self, level: int, axis: str) -> float:
        """Return the size of a level's pixel in the axis's unit: the level's own scale times the pyramid's."""
        owners = self.entry["datasets"][level], self.entry
        transforms = [transform for owner in owners for transform in owner.get("coordinateTransformations", [])]
        return math.prod(transform["scale"][self.axes.index(axis)] for transform in transforms if "scale" in transform)

    def mpp(self, axis: str) -> float:
        """Return level 0's microns per pixel along an axis, or 0 if the unit is missing or unknown."""
        unit = self.entry["axes"][self.axes.index(axis)].get("unit")
        return self.scale(0, axis) * MICRONS_PER_UNIT.get(unit, 0)

    def downsample(self, level: int) -> float:
        """Return a level's downsample by its size or, where padding makes that misleading, by its scale."""
        by_scale = self.scale(level, "X") / self.scale(0, "X")
        if integer_downsample(self.size(0), self.size(level)) or by_scale <= 1:
            return level_downsample(self.size(0), self.size(level))
        return by_scale

    def read_samples(self, level: int, x: int, y: int, width: int, height: int) -> RawPixels:
        """Return a window of a level as rows x columns x channels, with unscanned areas at the dtype's maximum."""
        window = {"C": slice(None), "Y": slice(y, y + height), "X": slice(x, x + width)}
        samples = self.arrays[level][tuple(window.get(axis, 0) for axis in self.axes)]
        remaining_axes = [axis for axis in self.axes if axis in window]
        channels_last = samples.transpose([remaining_axes.index(axis) for axis in "YXC"])
        native_dtype = samples.dtype.newbyteorder("=")
        samples = np.ascontiguousarray(channels_last, native_dtype)
        if samples.min() == 0 and not self.is_written.all():
            samples[self._mask_unscanned(level, x, y, samples)] = np.iinfo(native_dtype).max
        return samples

    @cached_property
    def is_written(self) -> Mask:
        """Which of level 0's files exist, in any channel, by row and column."""
        shape = zip(self.axes, self.finest.shape, strict=True)
        file_counts = [math.ceil(size / self.file_shape[axis]) for axis, size in shape]
        folder = self.root / self.finest.path
        keys = map(self.finest.metadata.encode_chunk_key, np.ndindex(*file_counts))
        exists = np.reshape([(folder / key).exists() for key in keys], file_counts)
        by_position = np.moveaxis(exists, [self.axes.index(axis) for axis in "YX"], [0, 1])
        return np.asarray(by_position.reshape(*by_position.shape[:2], -1).any(2))

    def white_level(self) -> int:
        """Return the sample value of white."""
        if self.finest.dtype == np.uint8:
            return WHITE
        return colour.estimate_white_level(self._sample_windows())

    def has_alpha(self, channels: Sequence[ChannelMetadata]) -> bool:
        """Return whether there are four channels, of which the last is opacity, by its name or else by its samples."""
        if self.axis_sizes().get("C") != 4 or self.finest.dtype.kind != "u":
            return False
        if channels and channels[-1].name.casefold() in ALPHA_NAMES:
            return True
        fourth_channel = np.concatenate([np.empty(0), *(window[..., 3].ravel() for window in self._sample_windows())])
        is_opaque = fourth_channel == np.iinfo(self.finest.dtype).max
        is_clear = fourth_channel == 0
        return bool(is_opaque.any() and np.mean(is_opaque | is_clear) >= MIN_BINARY_ALPHA_FRACTION)

    def _mask_unscanned(self, level: int, x: int, y: int, samples: RawPixels) -> Mask:
        """Mask a window's black pixels that lie where level 0 has no file.

        What was never written reads as black, and the coarser levels were made from that black.
        """
        width, height = self.size(0)

        def file_indices(first: int, count: int, axis: str, limit: int) -> NDArray[np.intp]:
            centres = (np.arange(first, first + count) + 0.5) * self.downsample(level)
            return np.minimum(centres, limit - 1).astype(np.intp) // int(self.file_shape[axis])

        rows = file_indices(y, samples.shape[0], "Y", height)
        columns = file_indices(x, samples.shape[1], "X", width)
        return np.asarray(~self.is_written[np.ix_(rows, columns)] & ~samples.any(2))

    def _sample_windows(self) -> Iterator[RawPixels]:
        """Yield a few windows of level 0, from where it was written."""
        for row, column in colour.sample_evenly(np.argwhere(self.is_written).tolist()):
            yield self.read_samples(0, column * self.file_shape["X"], row * self.file_shape["Y"], SAMPLE_PX, SAMPLE_PX)


def _load_series(path: Path, root: Any) -> Iterator[ImageSeries]:
    """Yield an image for each pyramid, with the name and channels that bioformats2raw's OME-XML adds."""
    xml_path = path / "OME" / "METADATA.ome.xml"
    ome_images = parse_ome_xml(xml_path.read_bytes()) if xml_path.is_file() else []
    pyramids = [
        (group, entry) for group in _find_image_groups(root) for entry in _ome_attributes(group).get("multiscales", [])
    ]
    for position, (group, entry) in enumerate(pyramids):
        if not all(isinstance(axis, dict) for axis in entry.get("axes", [""])):  # before 0.4, axes were names or absent
            raise _not_ome_zarr_error(path)
        number = int(group.basename) if group.basename.isdecimal() else position
        name = entry.get("name") or group.basename
        omero_channels = _ome_attributes(group).get("omero", {}).get("channels", [])
        channels = [ChannelMetadata(name=channel.get("label") or "") for channel in omero_channels]
        if number < len(ome_images):
            name = ome_images[number].name or name
            channels = ome_images[number].channels + channels
        yield ImageSeries(number, name, _load_image(path, Multiscale(path, group, entry), channels))


def _find_image_groups(root: Any) -> list[Any]:
    """Return the root if it is an image, or else the groups that it lists, or else all its groups in numeric order."""
    if "multiscales" in _ome_attributes(root):
        return [root]
    names = _ome_attributes(root["OME"]).get("series") if "OME" in root else None
    if not names:
        names = sorted(root.group_keys(), key=lambda name: (len(name), name))
    return [root[name] for name in names]


def _load_image(path: Path, pyramid: Multiscale, channels: list[ChannelMetadata]) -> Slide:
    """Return one pyramid as a slide."""
    white_level = cache(pyramid.white_level)

    def read_window(level: int, x: int, y: int, width: int, height: int) -> Pixels:
        samples = pyramid.read_samples(level, x, y, width, height)
        return composite_on_white(colour.scale_to_uint8(samples, white_level()))

    sizes = pyramid.axis_sizes()
    if pyramid.has_alpha(channels):
        sizes["C"] = 3
    return Slide(
        path,
        "ome-zarr",
        *pyramid.size(0),
        mpp=parse_mpp(pyramid.mpp("X"), pyramid.mpp("Y")),
        levels=[
            WindowLevel(*pyramid.size(level), pyramid.downsample(level), partial(read_window, level))
            for level in range(len(pyramid.arrays))
        ],
        unusable_reason=find_unusable_reason(sizes, pyramid.finest.dtype, channels),
    )


def _ome_attributes(group: Any) -> Any:
    """Return a group's OME metadata, which version 0.5 nests under "ome"."""
    return group.attrs.get("ome", group.attrs)


def _not_ome_zarr_error(path: Path) -> SlideError:
    return SlideError(Problem(path, "is not an OME-Zarr image of version 0.4 or later.", "Convert it to one."))
