"""Read Zeiss CZI slides: all scenes in their places on the stage, or one scene of them.

Sub-blocks, the tiles of a CZI, are parsed here and not by pylibCZIrw, so that each is decoded once, on any thread.
"""

import math
import struct
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple
from xml.etree.ElementTree import Element

import cv2
import imagecodecs
import numpy as np
from defusedxml import ElementTree
from pylibCZIrw import czi

from wsi_ipf.core.arrays import Floats, Pixels
from wsi_ipf.pathology.slides.base import (
    Box,
    Level,
    OpenRequest,
    SharedFile,
    Slide,
    Tile,
    UnsupportedLayoutError,
    fluorescence_message,
    missing_scene_error,
    not_brightfield_message,
    parse_mpp,
)
from wsi_ipf.pathology.slides.colour import (
    PixelConverter,
    RawPixels,
    estimate_white_level,
    sample_evenly,
    scale_to_uint8,
)
from wsi_ipf.pathology.slides.metadata import ChannelMetadata, find_multiple_planes, has_fluorescence

# The file is a run of segments, each of which starts with a header.
SEGMENT_HEADER_BYTES = 32
DIRECTORY_POINTER_OFFSET = SEGMENT_HEADER_BYTES + 52  # within the file's first segment
DIRECTORY_HEADER_BYTES = 128
MIN_SUB_BLOCK_HEADER_BYTES = 256
DIRECTORY_ENTRY = struct.Struct("<2siqii6xi")  # schema, pixel type, offset, file part, compression, dimension count
DIMENSION_ENTRY = struct.Struct("<4sii4xi")  # name, start, size, stored size

# A sub-block's compression.
UNCOMPRESSED = 0
JPEG = 1
JPEG_XR = 4
ZSTD = 5
ZSTD_WITH_HEADER = 6
STREAM_SIGNATURES = {JPEG: b"\xff\xd8\xff", JPEG_XR: b"II\xbc"}

DTYPES_BY_PIXEL_TYPE = {3: "<u1", 4: "<u2"}  # Bgr24 and Bgr48


class SubBlock(NamedTuple):
    """A sub-block's entry in the file's directory."""

    offset: int
    entry_size: int
    pixel_type: int
    compression: int
    box: Box  # in stage coordinates, until `_shift_to_image` moves it
    stored_size: tuple[int, int]  # columns and rows
    scene: int
    mosaic_index: int  # later sub-blocks are painted over earlier ones

    @property
    def downsample(self) -> float:
        """The number of level-0 pixels across a stored one, which is only approximate for a small edge block."""
        return max(self.box.width, self.box.height) / max(self.stored_size)


Pyramid = dict[int, list[SubBlock]]  # one scene's sub-blocks, by their level's downsample


def load(request: OpenRequest) -> Slide:
    """Open a CZI slide. Its coordinates start at the corner of all scenes together, even if one is selected."""
    file = SharedFile(request.path, request.resources)
    blocks = _read_directory(file)
    with czi.open_czi(str(request.path)) as document:
        xml = document.raw_metadata
        extents = document.total_bounding_box
        pixel_types = document.pixel_types
    metadata = ElementTree.fromstring(xml)

    level_0_blocks = [block for block in blocks if block.downsample == 1]
    bounds = BlockIndex(level_0_blocks).bounds()
    pyramids = _group_into_pyramids([_shift_to_image(block, bounds) for block in blocks])
    scenes = {scene: BlockIndex(pyramid[1]).bounds() for scene, pyramid in pyramids.items()}
    if request.scene is not None:
        if request.scene not in scenes:
            raise missing_scene_error(request.path, request.scene, scenes)
        pyramids = {request.scene: pyramids[request.scene]}

    unusable_reason = _find_unusable_reason(metadata, extents, pixel_types)
    if unusable_reason or request.czi_colour == "stored":
        to_uint8 = _make_stored_converter(metadata)
    else:
        sampled_tiles = (_decode_sub_block(file, block) for block in sample_evenly(level_0_blocks))
        to_uint8 = _make_display_converter(metadata, sampled_tiles if "Bgr48" in pixel_types.values() else None)
    downsamples = sorted({downsample for pyramid in pyramids.values() for downsample in pyramid})
    return Slide(
        request.path,
        "czi",
        int(bounds.width),
        int(bounds.height),
        mpp=_read_mpp(metadata),
        levels=[CziLevel(file, pyramids, bounds, downsample, to_uint8) for downsample in downsamples],
        unusable_reason=unusable_reason,
        scenes=scenes,
        scene=request.scene,
        has_large_tiles=True,
        origin=(int(bounds.x), int(bounds.y)),
        graphics_xml=xml,
    )


class CziLevel(Level):
    """A level whose tiles are sub-blocks, which may overlap and need not lie on a grid.

    Args:
        file: The CZI file.
        pyramids: The pyramid of each scene that is shown.
        bounds: The extent of all scenes.
        downsample: The number of level-0 pixels across one of the level's own.
        to_uint8: Converts decoded samples to 8-bit RGB.
    """

    def __init__(
        self, file: SharedFile, pyramids: dict[int, Pyramid], bounds: Box, downsample: int, to_uint8: PixelConverter
    ) -> None:
        super().__init__(int(bounds.width // downsample), int(bounds.height // downsample), downsample)
        self.file = file
        self.to_uint8 = to_uint8
        self.blocks: list[SubBlock] = []
        for pyramid in pyramids.values():
            # A small scene's pyramid ends sooner than a large one's.
            best_downsample = max(stored for stored in pyramid if stored <= downsample)
            self.blocks += pyramid[best_downsample]
        self.index = BlockIndex(self.blocks)
        self.level_0_by_scene = {scene: BlockIndex(pyramid[1]) for scene, pyramid in pyramids.items()}

    def tiles(self, box: Box) -> list[Tile]:
        return [Tile(index, self.blocks[index].box) for index in self.index.touching(box)]

    def decode(self, tile: Tile, shrink: int) -> Pixels:
        return self.to_uint8(_decode_sub_block(self.file, self.blocks[tile.number]))

    def scanned_parts(self, tile: Tile) -> list[Box] | None:
        """Return the level-0 sub-blocks under a coarser one, whose background could hide a neighbouring scene."""
        block = self.blocks[tile.number]
        if block.downsample == 1:
            return None
        level_0 = self.level_0_by_scene[block.scene]
        return [level_0.blocks[index].box for index in level_0.touching(tile.box)]


class BlockIndex:
    """A spatial index of sub-blocks."""

    def __init__(self, blocks: Sequence[SubBlock]) -> None:
        self.blocks = blocks
        self.left, self.top, width, height = np.array([block.box for block in blocks]).T
        self.right = self.left + width
        self.bottom = self.top + height

    def touching(self, box: Box) -> list[int]:
        """Return the indices of the sub-blocks that overlap a box."""
        overlaps_in_x = (self.left < box.x + box.width) & (self.right > box.x)
        overlaps_in_y = (self.top < box.y + box.height) & (self.bottom > box.y)
        return np.flatnonzero(overlaps_in_x & overlaps_in_y).tolist()

    def bounds(self) -> Box:
        """Return the bounding box of all the sub-blocks."""
        left = int(self.left.min())
        top = int(self.top.min())
        return Box(left, top, int(self.right.max()) - left, int(self.bottom.max()) - top)


# Sub-blocks: where they are, and their pixels.


def _read_directory(file: SharedFile) -> list[SubBlock]:
    """Return the entries of all sub-blocks, in the file's order."""
    (position,) = struct.unpack("<q", file.read(DIRECTORY_POINTER_OFFSET, 8))
    size, entry_count = struct.unpack("<16xq8xi", file.read(position, SEGMENT_HEADER_BYTES + 4))
    directory = file.read(position + SEGMENT_HEADER_BYTES, size)
    blocks = []
    cursor = DIRECTORY_HEADER_BYTES
    for _ in range(entry_count):
        blocks.append(_parse_entry(directory, cursor))
        cursor += blocks[-1].entry_size
    return blocks


def _parse_entry(directory: bytes, start: int) -> SubBlock:
    schema, pixel_type, offset, file_part, compression, dimension_count = DIRECTORY_ENTRY.unpack_from(directory, start)
    if schema != b"DV" or dimension_count < 2:
        raise ValueError("its directory is damaged")
    if file_part:
        raise UnsupportedLayoutError("a CZI that is split over several files")
    entry_size = DIRECTORY_ENTRY.size + dimension_count * DIMENSION_ENTRY.size
    fields = DIMENSION_ENTRY.iter_unpack(directory[start + DIRECTORY_ENTRY.size : start + entry_size])
    dimensions = {name[:1]: values for name, *values in fields}
    x, width, columns = dimensions[b"X"]
    y, height, rows = dimensions[b"Y"]
    return SubBlock(
        offset=offset,
        entry_size=entry_size,
        pixel_type=pixel_type,
        compression=compression,
        box=Box(x, y, width, height),
        stored_size=(columns or width, rows or height),
        scene=dimensions.get(b"S", [0])[0],
        mosaic_index=dimensions.get(b"M", [0])[0],
    )


def _shift_to_image(block: SubBlock, bounds: Box) -> SubBlock:
    """Move a sub-block from stage coordinates to the image's, which start at the corner of `bounds`."""
    box = block.box._replace(x=block.box.x - bounds.x, y=block.box.y - bounds.y)
    return block._replace(box=box)


def _group_into_pyramids(blocks: list[SubBlock]) -> dict[int, Pyramid]:
    """Group sub-blocks by scene and then by level, in the order of painting."""
    # Small edge blocks have rough ratios, so find the pyramid's step (2 or 3) from large ones and snap to its powers.
    reliable = (block.downsample for block in blocks if block.downsample > 1.5 and max(block.stored_size) >= 32)
    step = min(map(round, reliable), default=2)
    pyramids: dict[int, Pyramid] = defaultdict(lambda: defaultdict(list))
    for block in sorted(blocks, key=lambda block: (block.scene, block.mosaic_index)):
        level = 0 if block.downsample == 1 else max(1, round(math.log(block.downsample, step)))
        pyramids[block.scene][step**level].append(block)
    return dict(pyramids)


def _decode_sub_block(file: SharedFile, block: SubBlock) -> RawPixels:
    """Return a sub-block's samples as RGB of 8 or 16 bits."""
    segment_id, metadata_size, size = struct.unpack("<16s16xi4xq", file.read(block.offset, SEGMENT_HEADER_BYTES + 16))
    if segment_id.rstrip(b"\0") != b"ZISRAWSUBBLOCK":
        raise ValueError("a sub-block is missing")
    header_size = max(MIN_SUB_BLOCK_HEADER_BYTES, 16 + block.entry_size)
    data = file.read(block.offset + SEGMENT_HEADER_BYTES + header_size + metadata_size, size)
    columns, rows = block.stored_size
    dtype = np.dtype(DTYPES_BY_PIXEL_TYPE[block.pixel_type])
    if block.compression in STREAM_SIGNATURES:
        # ZEN now and then stores a block raw, and still flags it as compressed.
        raw_size = rows * columns * 3 * dtype.itemsize
        if size != raw_size or data.startswith(STREAM_SIGNATURES[block.compression]):
            return imagecodecs.jpegxr_decode(data) if block.compression == JPEG_XR else imagecodecs.jpeg8_decode(data)
    elif block.compression == ZSTD:
        data = bytes(imagecodecs.zstd_decode(data))
    elif block.compression == ZSTD_WITH_HEADER:
        zstd_header_size = data[0]
        has_low_bytes_first = zstd_header_size == 3 and data[2] & 1
        data = bytes(imagecodecs.zstd_decode(data[zstd_header_size:]))
        if has_low_bytes_first:
            data = np.frombuffer(data, np.uint8).reshape(2, -1).T.tobytes()
    elif block.compression != UNCOMPRESSED:
        raise UnsupportedLayoutError(f"CZI compression {block.compression}")
    bgr = np.frombuffer(data, dtype, rows * columns * 3).reshape(rows, columns, 3)
    return np.ascontiguousarray(bgr[..., ::-1])


# The XML metadata: pixel size, channels and display settings.


def _read_mpp(metadata: Element) -> float | None:
    metres = (metadata.findtext(f".//Scaling/Items/Distance[@Id='{axis}']/Value") or 0 for axis in "XY")
    mpp_x, mpp_y = (round(float(value) * 1e6, 9) for value in metres)
    return parse_mpp(mpp_x, mpp_y)


def _find_unusable_reason(
    metadata: Element, extents: dict[str, tuple[int, int]], pixel_types: dict[int, str]
) -> str | None:
    """Return why the file is not one plane of brightfield RGB, or None. `pixel_types` has an entry for each channel."""
    if len(pixel_types) > 1:
        return not_brightfield_message(f"{len(pixel_types)} channels")
    nodes = metadata.iterfind(".//Information/Image/Dimensions/Channels/Channel")
    channels = (ChannelMetadata.from_fields({child.tag: child.text for child in node}) for node in nodes)
    if has_fluorescence(channels):
        return fluorescence_message()
    pixel_type = next(iter(pixel_types.values()))
    if pixel_type not in ("Bgr24", "Bgr48"):
        return not_brightfield_message(f"{pixel_type} pixels")
    sizes = {axis: stop - start for axis, (start, stop) in extents.items()}
    return find_multiple_planes(sizes, plane_axes="XY")


def _make_stored_converter(metadata: Element) -> PixelConverter:
    """Return a converter that keeps samples as the camera stored them, only scaled from their declared depth."""
    bits = _read_declared_bits(metadata)
    if bits is None or bits <= 8:
        bits = 16
    return partial(scale_to_uint8, white=2**bits - 1)


def _make_display_converter(metadata: Element, tiles_16_bit: Iterable[RawPixels] | None) -> PixelConverter:
    """Return a converter that applies ZEN's black point, white point and gamma or curve, through a lookup table.

    `tiles_16_bit` are a few tiles, which show how many of the 16 bits are in use. It is None for a file of 8 bits.
    """
    display = metadata.find("Metadata/DisplaySetting/Channels/Channel")
    if display is None:
        display = Element("Channel")
        gamma = float(metadata.findtext(".//GammaDefault") or 1)  # the camera's own
    else:
        gamma = float(display.findtext("Gamma") or 1)
    black = float(display.findtext("Low") or 0)
    white = float(display.findtext("High") or 1)
    if not (0 < gamma < np.inf and -np.inf < black < white < np.inf):
        raise ValueError(f"its display setting has gamma {gamma}, black at {black} and white at {white}")

    if tiles_16_bit is None:
        dtype_max = camera_max = 255
    else:
        dtype_max = 65535
        camera_max = estimate_white_level(tiles_16_bit, _read_declared_bits(metadata))
    # Black and white are fractions of the dtype's range, unless that puts white far past all that the camera gives.
    full_scale = dtype_max if white * dtype_max <= 2 * camera_max else camera_max
    ramp = np.clip((np.arange(dtype_max + 1) / full_scale - black) / (white - black), 0, 1)
    is_spline = display.findtext("Mode", "").lower() == "spline"
    curve = _apply_spline(ramp, display.findtext("Points", "")) if is_spline else ramp**gamma
    lookup_table = np.rint(255 * curve).astype(np.uint8)

    if tiles_16_bit is not None:
        return lookup_table.take
    if np.array_equal(lookup_table, np.arange(256)):
        return np.asarray
    return lambda samples: np.asarray(cv2.LUT(samples, lookup_table))


def _read_declared_bits(metadata: Element) -> int | None:
    return int(metadata.findtext(".//Information/Image/ComponentBitCount") or 0) or None


def _apply_spline(ramp: Floats, points: str) -> Floats:
    """Map values from 0 to 1 through a curve that was drawn in ZEN, whose points are written as "x,y x,y"."""
    from scipy.interpolate import CubicSpline  # slow to import, and rarely needed

    knots = {0.0: 0.0, 1.0: 1.0}
    for point in points.split():
        x, y = point.split(",")
        knots[float(x)] = float(y)
    inputs, outputs = zip(*sorted(knots.items()), strict=True)
    spline = CubicSpline(inputs, outputs, bc_type="natural")
    return np.clip(spline(ramp), 0, 1)
