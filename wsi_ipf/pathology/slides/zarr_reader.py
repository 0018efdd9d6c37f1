"""OME-Zarr, versions 0.4 and 0.5: one image, or several as bioformats2raw lays them out."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from numpy.typing import NDArray

from wsi_ipf.core.arrays import Mask, Pixels
from wsi_ipf.core.errors import Problem, SlideError
from wsi_ipf.pathology.slides import colour, metadata, scenes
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
from wsi_ipf.pathology.slides.metadata import ChannelMetadata, find_unusable_reason
from wsi_ipf.pathology.slides.scenes import ImageSeries

SAMPLE_PX = 1024
ALPHA_NAMES = ("a", "alpha", "opacity", "transparency")
LEAST_BINARY_SHARE = 0.9  # of an alpha channel's samples, which are opaque or clear but for the edges


class Multiscale:
    """One entry of a group's `multiscales`."""

    def __init__(self, root: Path, group: Any, described: dict[str, Any]) -> None:
        self.root, self.described = root, described
        self.axes = [axis["name"].upper() for axis in described["axes"]]
        self.arrays = [group[dataset["path"]] for dataset in described["datasets"]]
        self.file_shape = dict(zip(self.axes, self.arrays[0].shards or self.arrays[0].chunks, strict=True))

    def size(self, level: int) -> tuple[int, int]:
        shape = self.arrays[level].shape
        return shape[self.axes.index("X")], shape[self.axes.index("Y")]

    def scale(self, level: int, axis: str) -> float:
        owners = self.described["datasets"][level], self.described
        transforms = [transform for owner in owners for transform in owner.get("coordinateTransformations", [])]
        return math.prod(transform["scale"][self.axes.index(axis)] for transform in transforms if "scale" in transform)

    def microns(self, axis: str) -> float:
        return self.scale(0, axis) * MICRONS_PER_UNIT.get(self.described["axes"][self.axes.index(axis)].get("unit"), 0)

    def downsample(self, level: int) -> float:
        """A padded level's size misleads, and then only its scale tells."""
        declared = self.scale(level, "X") / self.scale(0, "X")
        if integer_downsample(self.size(0), self.size(level)) or declared <= 1:
            return level_downsample(self.size(0), self.size(level))
        return declared

    def read(self, level: int, x: int, y: int, width: int, height: int) -> RawPixels:
        window = {"C": slice(None), "Y": slice(y, y + height), "X": slice(x, x + width)}
        kept = [axis for axis in self.axes if axis in window]
        samples = self.arrays[level][tuple(window.get(axis, 0) for axis in self.axes)]
        native = samples.dtype.newbyteorder("=")
        samples = np.ascontiguousarray(samples.transpose([kept.index(axis) for axis in "YXC"]), native)
        if samples.min() == 0 and not self.written.all():
            samples[self._unscanned(level, x, y, samples)] = np.iinfo(native).max
        return samples

    @cached_property
    def written(self) -> Mask:
        """Which of the finest level's files exist, in any channel, by row and column."""
        finest = self.arrays[0]
        counts = [math.ceil(size / self.file_shape[axis]) for axis, size in zip(self.axes, finest.shape, strict=True)]
        folder = self.root / finest.path
        exists = [(folder / finest.metadata.encode_chunk_key(place)).exists() for place in np.ndindex(*counts)]
        by_place = np.moveaxis(np.reshape(exists, counts), [self.axes.index(axis) for axis in "YX"], [0, 1])
        return np.asarray(by_place.reshape(*by_place.shape[:2], -1).any(2))

    def _unscanned(self, level: int, x: int, y: int, samples: RawPixels) -> Mask:
        """What was never written reads as black, and coarser levels were made from that black."""

        def files(first: int, count: int, axis: str) -> NDArray[np.intp]:
            centres = (np.arange(first, first + count) + 0.5) * self.downsample(level)
            return np.minimum(centres, self.size(0)["XY".index(axis)] - 1).astype(np.intp) // int(self.file_shape[axis])

        written = self.written[np.ix_(files(y, samples.shape[0], "Y"), files(x, samples.shape[1], "X"))]
        return np.asarray(~written & ~samples.any(2))

    def white(self) -> int:
        if self.arrays[0].dtype == np.uint8:
            return WHITE
        return colour.estimate_white_level(self._sampled_tiles())

    def has_alpha(self, channels: Sequence[ChannelMetadata]) -> bool:
        """Return whether there are four channels, of which the last is opacity, by its name or else by its samples."""
        finest = self.arrays[0]
        if dict(zip(self.axes, finest.shape, strict=True)).get("C") != 4 or finest.dtype.kind != "u":
            return False
        if channels and channels[-1].name.casefold() in ALPHA_NAMES:
            return True
        last = np.concatenate([np.empty(0), *(tile[..., 3].ravel() for tile in self._sampled_tiles())])
        opaque = last == np.iinfo(finest.dtype).max
        return bool(opaque.any() and np.mean(opaque | (last == 0)) >= LEAST_BINARY_SHARE)

    def _sampled_tiles(self) -> Iterator[RawPixels]:
        for row, column in colour.sample_evenly(np.argwhere(self.written).tolist()):
            yield self.read(0, column * self.file_shape["X"], row * self.file_shape["Y"], SAMPLE_PX, SAMPLE_PX)


def load(request: OpenRequest) -> Slide:
    path = request.path
    try:
        root = zarr.open_group(path, mode="r")
    except (FileNotFoundError, zarr.errors.ContainsArrayError):
        raise _not_ome_zarr(path) from None
    members = list(_members(path, root))
    if not members:
        raise _not_ome_zarr(path)
    return scenes.assemble_slide(members, request)


def _members(path: Path, root: Any) -> Iterator[ImageSeries]:
    xml = path / "OME" / "METADATA.ome.xml"
    declared = dict(enumerate(metadata.parse_ome_xml(xml.read_bytes()))) if xml.is_file() else {}
    pyramids = [
        (group, described) for group in _image_groups(root) for described in _attributes(group).get("multiscales", [])
    ]
    for position, (group, described) in enumerate(pyramids):
        if not all(isinstance(axis, dict) for axis in described.get("axes", [""])):
            raise _not_ome_zarr(path)
        number = int(group.basename) if group.basename.isdecimal() else position
        name = described.get("name") or group.basename
        shown = _attributes(group).get("omero", {}).get("channels", [])
        channels = [ChannelMetadata(name=channel.get("label") or "") for channel in shown]
        if number in declared:
            name, channels = declared[number].name or name, declared[number].channels + channels
        yield ImageSeries(number, name, _image(path, Multiscale(path, group, described), channels))


def _image_groups(root: Any) -> list[Any]:
    if "multiscales" in _attributes(root):
        return [root]
    if "OME" in root and (listed := _attributes(root["OME"]).get("series")):
        return [root[name] for name in listed]
    return [root[name] for name in sorted(root.group_keys(), key=lambda name: (len(name), name))]


def _image(path: Path, pyramid: Multiscale, channels: list[ChannelMetadata]) -> Slide:
    white = cache(pyramid.white)

    def reader(level: int) -> Callable[[int, int, int, int], Pixels]:
        return lambda *window: composite_on_white(colour.scale_to_uint8(pyramid.read(level, *window), white()))

    finest = pyramid.arrays[0]
    sizes = dict(zip(pyramid.axes, finest.shape, strict=True))
    if pyramid.has_alpha(channels):
        sizes["C"] = 3
    return Slide(
        path,
        "ome-zarr",
        *pyramid.size(0),
        parse_mpp(pyramid.microns("X"), pyramid.microns("Y")),
        [WindowLevel(*pyramid.size(n), pyramid.downsample(n), reader(n)) for n in range(len(pyramid.arrays))],
        unusable_reason=find_unusable_reason(sizes, finest.dtype, channels),
    )


def _attributes(group: Any) -> Any:
    return group.attrs.get("ome", group.attrs)


def _not_ome_zarr(path: Path) -> SlideError:
    return SlideError(Problem(path, "is not an OME-Zarr image of version 0.4 or later.", "Convert it to one."))
