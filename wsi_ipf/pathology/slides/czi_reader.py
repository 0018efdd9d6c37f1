"""Read Zeiss CZI slides. Sub-blocks are parsed here, not by pylibCZIrw, so that each is decoded once, on any thread."""

import math
import struct
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element

import cv2
import imagecodecs
import numpy as np
from defusedxml import ElementTree
from numpy.typing import NDArray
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
    missing_scene_error,
    multiple_planes_message,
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
from wsi_ipf.pathology.slides.metadata import ChannelMetadata

SEGMENT_HEADER = 32
ENTRY = struct.Struct("<2siqii6xi")
DIMENSION = struct.Struct("<4sii4xi")
BGR_TYPES = {3: "<u1", 4: "<u2"}
UNCOMPRESSED, JPEG, JPEG_XR, ZSTD, ZSTD_WITH_HEADER = 0, 1, 4, 5, 6
SIGNATURES = {JPEG: b"\xff\xd8\xff", JPEG_XR: b"II\xbc"}


class SubBlock(NamedTuple):
    offset: int
    entry_size: int
    pixel_type: int
    compression: int
    box: Box  # in stage coordinates
    stored: tuple[int, int]
    scene: int
    order: int  # later ones are painted over earlier ones


def _read_directory(file: SharedFile) -> list[SubBlock]:
    (position,) = struct.unpack("<q", file.read(SEGMENT_HEADER + 52, 8))
    size, count = struct.unpack("<16xq8xi", file.read(position, SEGMENT_HEADER + 4))
    data = file.read(position + SEGMENT_HEADER, size)
    blocks, cursor = [], 128
    for _ in range(count):
        schema, pixel_type, offset, part, compression, dimension_count = ENTRY.unpack_from(data, cursor)
        if schema != b"DV" or dimension_count < 2:
            raise ValueError("its directory is damaged")
        if part:
            raise UnsupportedLayoutError("a CZI that is split over several files")
        entry_size = ENTRY.size + dimension_count * DIMENSION.size
        fields = DIMENSION.iter_unpack(data[cursor + ENTRY.size : cursor + entry_size])
        dimensions = {name[:1]: values for name, *values in fields}
        (x, width, columns), (y, height, rows) = dimensions[b"X"], dimensions[b"Y"]
        scene, order = (dimensions.get(name, [0])[0] for name in (b"S", b"M"))
        stored = (columns or width, rows or height)
        blocks.append(
            SubBlock(offset, entry_size, pixel_type, compression, Box(x, y, width, height), stored, scene, order)
        )
        cursor += entry_size
    return blocks


def _decode_sub_block(file: SharedFile, block: SubBlock) -> NDArray[Any]:
    """RGB pixels, of 8 or 16 bits."""
    kind, metadata_size, size = struct.unpack("<16s16xi4xq", file.read(block.offset, SEGMENT_HEADER + 16))
    if kind.rstrip(b"\0") != b"ZISRAWSUBBLOCK":
        raise ValueError("a sub-block is missing")
    data = file.read(block.offset + SEGMENT_HEADER + max(256, 16 + block.entry_size) + metadata_size, size)
    columns, rows = block.stored
    sample_type = np.dtype(BGR_TYPES[block.pixel_type])
    if block.compression in SIGNATURES:
        # ZEN now and then stores a block raw, and still flags it as compressed.
        if size != rows * columns * 3 * sample_type.itemsize or data.startswith(SIGNATURES[block.compression]):
            return imagecodecs.jpegxr_decode(data) if block.compression == JPEG_XR else imagecodecs.jpeg8_decode(data)
    elif block.compression == ZSTD:
        data = bytes(imagecodecs.zstd_decode(data))
    elif block.compression == ZSTD_WITH_HEADER:
        low_bytes_first = data[0] == 3 and data[2] & 1
        data = bytes(imagecodecs.zstd_decode(data[data[0] :]))
        if low_bytes_first:
            data = np.frombuffer(data, np.uint8).reshape(2, -1).T.tobytes()
    elif block.compression != UNCOMPRESSED:
        raise UnsupportedLayoutError(f"CZI compression {block.compression}")
    bgr = np.frombuffer(data, sample_type, rows * columns * 3).reshape(rows, columns, 3)
    return np.ascontiguousarray(bgr[..., ::-1])


def _stored_converter(metadata: Element) -> PixelConverter:
    bits = _declared_bits(metadata) or 16
    return partial(scale_to_uint8, white=2 ** (bits if bits > 8 else 16) - 1)


def _display_converter(metadata: Element, deep_tiles: Iterable[RawPixels] | None) -> PixelConverter:
    """`deep_tiles` are a few tiles of a 16-bit file, which show how many of the bits are in use."""
    display = metadata.find("Metadata/DisplaySetting/Channels/Channel")
    if display is None:
        display = Element("Channel")
        gamma = float(metadata.findtext(".//GammaDefault") or 1)  # the camera's own
    else:
        gamma = float(display.findtext("Gamma") or 1)
    low, high = float(display.findtext("Low") or 0), float(display.findtext("High") or 1)
    if not (0 < gamma < np.inf and -np.inf < low < high < np.inf):
        raise ValueError(f"its display setting has gamma {gamma}, black at {low} and white at {high}")

    largest = 255 if deep_tiles is None else 65535
    in_use = largest if deep_tiles is None else estimate_white_level(deep_tiles, _declared_bits(metadata))
    # Black and white are shares of the sample type's range, unless that puts white far past all that the camera gives.
    unit = largest if high * largest <= 2 * in_use else in_use
    ramp = np.clip((np.arange(largest + 1) / unit - low) / (high - low), 0, 1)
    is_spline = display.findtext("Mode", "").lower() == "spline"
    curve = _spline(ramp, display.findtext("Points", "")) if is_spline else ramp**gamma
    table = np.rint(255 * curve).astype(np.uint8)

    if deep_tiles is not None:
        return table.take
    if np.array_equal(table, np.arange(256)):
        return np.asarray
    return lambda samples: np.asarray(cv2.LUT(samples, table))


def _declared_bits(metadata: Element) -> int | None:
    return int(metadata.findtext(".//Information/Image/ComponentBitCount") or 0) or None


def _spline(ramp: Floats, points: str) -> Floats:
    """A curve drawn in ZEN, through points written as "x,y x,y"."""
    from scipy.interpolate import CubicSpline  # slow to import, and rarely needed

    drawn = {float(x): float(y) for x, y in (point.split(",") for point in points.split())}
    x, y = zip(*sorted(({0.0: 0.0, 1.0: 1.0} | drawn).items()), strict=True)
    return np.clip(CubicSpline(x, y, bc_type="natural")(ramp), 0, 1)


SceneBlocks = dict[int, list[SubBlock]]  # one scene's sub-blocks by downsample


class BoxIndex:
    def __init__(self, boxes: Sequence[Box]) -> None:
        self.left, self.top, width, height = np.array(boxes).T
        self.right, self.bottom = self.left + width, self.top + height

    def touching(self, box: Box) -> list[int]:
        across = (self.left < box.x + box.width) & (self.right > box.x)
        return np.flatnonzero(across & (self.top < box.y + box.height) & (self.bottom > box.y)).tolist()

    def bounds(self) -> Box:
        left, top = int(self.left.min()), int(self.top.min())
        return Box(left, top, int(self.right.max()) - left, int(self.bottom.max()) - top)


class CziLevel(Level):
    def __init__(
        self, file: SharedFile, pyramids: dict[int, SceneBlocks], image: Box, downsample: int, to_pixels: PixelConverter
    ) -> None:
        super().__init__(int(image.width // downsample), int(image.height // downsample), downsample)
        self.file, self.to_pixels, self.pyramids = file, to_pixels, pyramids
        # A small scene's pyramid ends sooner than a large one's.
        self.blocks = [
            block for pyramid in pyramids.values() for block in pyramid[max(d for d in pyramid if d <= downsample)]
        ]
        self.index = BoxIndex([block.box for block in self.blocks])
        self.cameras = {scene: BoxIndex([block.box for block in pyramid[1]]) for scene, pyramid in pyramids.items()}

    def tiles(self, box: Box) -> list[Tile]:
        return [Tile(number, self.blocks[number].box) for number in self.index.touching(box)]

    def decode(self, tile: Tile, shrink: int) -> Pixels:
        return self.to_pixels(_decode_sub_block(self.file, self.blocks[tile.number]))

    def scanned(self, tile: Tile) -> list[Box] | None:
        # Pyramid tiles are filled out with a background that could hide a neighbouring scene.
        block = self.blocks[tile.number]
        if _reduction(block) == 1:
            return None
        return [self.pyramids[block.scene][1][n].box for n in self.cameras[block.scene].touching(tile.box)]


def load(request: OpenRequest) -> Slide:
    path, scene = request.path, request.scene
    file = SharedFile(path, request.resources)
    blocks = _read_directory(file)
    with czi.open_czi(str(path)) as document:
        xml, extents, pixel_types = document.raw_metadata, document.total_bounding_box, document.pixel_types
    metadata = ElementTree.fromstring(xml)
    cameras = [block for block in blocks if _reduction(block) == 1]
    stage = BoxIndex([block.box for block in cameras]).bounds()
    pyramids = _pyramids([b._replace(box=b.box._replace(x=b.box.x - stage.x, y=b.box.y - stage.y)) for b in blocks])
    scenes = {number: BoxIndex([block.box for block in pyramid[1]]).bounds() for number, pyramid in pyramids.items()}
    if scene is not None:
        if scene not in scenes:
            raise missing_scene_error(path, scene, scenes)
        pyramids = {scene: pyramids[scene]}
    unusable_reason = _why_unusable(metadata, extents, pixel_types)
    if unusable_reason or request.czi_colour == "stored":
        to_pixels = _stored_converter(metadata)
    else:
        samples = (_decode_sub_block(file, block) for block in sample_evenly(cameras))
        to_pixels = _display_converter(metadata, samples if "Bgr48" in pixel_types.values() else None)
    metres = (metadata.findtext(f".//Scaling/Items/Distance[@Id='{axis}']/Value") or 0 for axis in "XY")
    downsamples = sorted({downsample for pyramid in pyramids.values() for downsample in pyramid})
    return Slide(
        path,
        "czi",
        int(stage.width),
        int(stage.height),
        parse_mpp(*(round(float(value) * 1e6, 9) for value in metres)),
        [CziLevel(file, pyramids, stage, downsample, to_pixels) for downsample in downsamples],
        unusable_reason=unusable_reason,
        scenes=scenes,
        scene=scene,
        has_large_tiles=True,
        origin=(int(stage.x), int(stage.y)),
        graphics_xml=xml,
    )


def _reduction(block: SubBlock) -> float:
    return max(block.box.width, block.box.height) / max(block.stored)


def _pyramids(blocks: list[SubBlock]) -> dict[int, SceneBlocks]:
    # Small edge tiles have rough ratios, so find the pyramid's step (2 or 3) from large ones and snap to its powers.
    step = min((round(r) for b in blocks if (r := _reduction(b)) > 1.5 and max(b.stored) >= 32), default=2)
    pyramids: dict[int, SceneBlocks] = defaultdict(lambda: defaultdict(list))
    for block in sorted(blocks, key=lambda block: (block.scene, block.order)):
        power = 0 if _reduction(block) == 1 else max(1, round(math.log(_reduction(block), step)))
        pyramids[block.scene][step**power].append(block)
    return dict(pyramids)


def _why_unusable(metadata: Any, extents: dict[str, tuple[int, int]], pixel_types: dict[int, str]) -> str | None:
    if len(pixel_types) > 1:
        return not_brightfield_message(f"{len(pixel_types)} channels")
    channels = metadata.iterfind(".//Information/Image/Dimensions/Channels/Channel")
    if any(
        ChannelMetadata.from_fields({child.tag: child.text for child in channel}).is_fluorescent for channel in channels
    ):
        return not_brightfield_message("a fluorescence channel")
    if (pixel_type := next(iter(pixel_types.values()))) not in ("Bgr24", "Bgr48"):
        return not_brightfield_message(f"{pixel_type} pixels")
    for axis, (first, end) in extents.items():
        if axis not in "XY" and end - first > 1:
            return multiple_planes_message(axis, end - first)
    return None
