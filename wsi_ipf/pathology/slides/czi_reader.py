"""Zeiss CZI: all scenes on one canvas, or one scene of it."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from defusedxml import ElementTree
from pylibCZIrw import czi

from wsi_ipf.core.arrays import Pixels
from wsi_ipf.pathology.slides import czi_blocks, czi_display
from wsi_ipf.pathology.slides.base import Box, Level, Request, SharedFile, Slide, Tile, plausible_mpp
from wsi_ipf.pathology.slides.channels import Channel
from wsi_ipf.pathology.slides.colour import ToPixels, a_few_of
from wsi_ipf.pathology.slides.czi_blocks import SubBlock
from wsi_ipf.pathology.slides.refusals import no_such_scene, not_brightfield, several_planes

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
        self, file: SharedFile, pyramids: dict[int, SceneBlocks], image: Box, downsample: int, to_pixels: ToPixels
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
        return self.to_pixels(czi_blocks.decode(self.file, self.blocks[tile.number]))

    def scanned(self, tile: Tile) -> list[Box] | None:
        # Pyramid tiles are filled out with a background that could hide a neighbouring scene.
        block = self.blocks[tile.number]
        if _reduction(block) == 1:
            return None
        return [self.pyramids[block.scene][1][n].box for n in self.cameras[block.scene].touching(tile.box)]


def load(request: Request) -> Slide:
    path, scene = request.path, request.scene
    file = SharedFile(path, request.resources)
    blocks = czi_blocks.read_directory(file)
    with czi.open_czi(str(path)) as document:
        xml, extents, pixel_types = document.raw_metadata, document.total_bounding_box, document.pixel_types
    metadata = ElementTree.fromstring(xml)
    cameras = [block for block in blocks if _reduction(block) == 1]
    stage = BoxIndex([block.box for block in cameras]).bounds()
    pyramids = _pyramids([b._replace(box=b.box._replace(x=b.box.x - stage.x, y=b.box.y - stage.y)) for b in blocks])
    scenes = {number: BoxIndex([block.box for block in pyramid[1]]).bounds() for number, pyramid in pyramids.items()}
    if scene is not None:
        if scene not in scenes:
            raise no_such_scene(path, scene, scenes)
        pyramids = {scene: pyramids[scene]}
    unusable = _why_unusable(metadata, extents, pixel_types)
    if unusable or request.czi_colour == "stored":
        to_pixels = czi_display.as_stored(metadata)
    else:
        samples = (czi_blocks.decode(file, block) for block in a_few_of(cameras))
        to_pixels = czi_display.as_displayed(metadata, samples if "Bgr48" in pixel_types.values() else None)
    metres = (metadata.findtext(f".//Scaling/Items/Distance[@Id='{axis}']/Value") or 0 for axis in "XY")
    downsamples = sorted({downsample for pyramid in pyramids.values() for downsample in pyramid})
    return Slide(
        path,
        "czi",
        int(stage.width),
        int(stage.height),
        plausible_mpp(*(round(float(value) * 1e6, 9) for value in metres)),
        [CziLevel(file, pyramids, stage, downsample, to_pixels) for downsample in downsamples],
        unusable=unusable,
        scenes=scenes,
        scene=scene,
        large_tiles=True,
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
        return not_brightfield(f"{len(pixel_types)} channels")
    channels = metadata.iterfind(".//Information/Image/Dimensions/Channels/Channel")
    if any(Channel.of({child.tag: child.text for child in channel}).fluorescent for channel in channels):
        return not_brightfield("a fluorescence channel")
    if (pixel_type := next(iter(pixel_types.values()))) not in ("Bgr24", "Bgr48"):
        return not_brightfield(f"{pixel_type} pixels")
    for axis, (first, end) in extents.items():
        if axis not in "XY" and end - first > 1:
            return several_planes(axis, end - first)
    return None
