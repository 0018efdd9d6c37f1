"""Tell the scenes of a multi-image file from its label and macro images, and lay them out as one slide."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

from wsi_ipf.core.arrays import Pixels
from wsi_ipf.core.errors import Message, Problem, SlideError, TileOption
from wsi_ipf.pathology.slides.base import (
    Box,
    Level,
    OpenRequest,
    Slide,
    Tile,
    integer_downsample,
    level_downsample,
    missing_scene_error,
)
from wsi_ipf.pathology.slides.level_check import find_mismatched_level

LARGEST_PHOTO_PX = 4096
FINEST_PHOTO_MPP = 5.0
GAP_PX = 256  # scenes begin at multiples of this, so that their levels fall on whole pixels

LABEL_WORD = re.compile(r"(slide)?(label|macro|barcode)s?(image|img)?")
OVERVIEW_WORD = re.compile(r"(slide)?(overview|thumbnail|preview)s?(image|img)?")
MAP_WORD = re.compile(r"(mask|map)(image|img)?")
FILLERS = {"image", "img", "series", "slide", "rgb", "jpg", "jpeg", "png", "tif", "tiff", "ome"}
SOURCE_FILE = re.compile(r".*\.(czi|svs|vsi|ndpi|scn|mrxs|bif|dcm|(qp)?tiff?)(?![a-z])", re.IGNORECASE)


class ImageSeries(NamedTuple):
    """One image of a container."""

    number: int
    name: str
    image: Slide
    has_mpp_from_tags: bool = False  # programs give every page of a TIFF the same resolution, the label too


class MultiSceneLevel(Level):
    """Each scene at its coarsest level that is fine enough."""

    def __init__(self, placed: Sequence[tuple[Box, Sequence[Level]]], size: tuple[int, int], downsample: float) -> None:
        super().__init__(int(size[0] / downsample), int(size[1] / downsample), downsample)
        self.scenes = [
            (box, max((level for level in levels if level.downsample <= downsample), key=lambda x: x.downsample))
            for box, levels in placed
        ]

    def tiles(self, box: Box) -> list[Tile]:
        return [
            Tile(tile.number * len(self.scenes) + index, _moved(tile.box, scene.x, scene.y))
            for index, (scene, level) in enumerate(self.scenes)
            for tile in level.tiles(_moved(box, -scene.x, -scene.y))
        ]

    def decode(self, tile: Tile, shrink: int) -> Pixels | None:
        number, index = divmod(tile.number, len(self.scenes))
        scene, level = self.scenes[index]
        return level.decode(Tile(number, _moved(tile.box, -scene.x, -scene.y)), shrink)

    def scanned(self, tile: Tile) -> list[Box]:
        return [self.scenes[tile.number % len(self.scenes)][0]]  # tiles at a scene's edge run past it


class SeriesLevel(Level):
    """A whole image, serving as a level of a larger one."""

    def __init__(self, level: Level, downsample: float) -> None:
        super().__init__(level.width, level.height, downsample)
        self.level = level

    def tiles(self, box: Box) -> list[Tile]:
        found = self.level.tiles(_scaled(box, 1 / self.downsample))
        return [Tile(tile.number, _scaled(tile.box, self.downsample)) for tile in found]

    def decode(self, tile: Tile, shrink: int) -> Pixels | None:
        return self.level.decode(Tile(tile.number, _scaled(tile.box, 1 / self.downsample)), shrink)


def assemble_slide(members: Sequence[ImageSeries], request: OpenRequest) -> Slide:
    """All scenes side by side, or the one that was asked for in its place among them."""
    meant = _classify_names([member.name for member in members], request.path)
    named = {member.number: meaning for member, meaning in zip(members, meant, strict=True)}
    scenes = _without_photos(_without_reductions(_not_named_as_photos(members, named)))
    if not scenes:
        raise SlideError(Problem(request.path, "holds only a label or macro image.", "Export the scanned tissue."))
    if request.scene is not None and request.scene not in scenes:
        raise missing_scene_error(request.path, request.scene, scenes)
    if len(scenes) == 1:
        return next(iter(scenes.values()))
    boxes = _layout(scenes)
    width = int(max(box.x + box.width for box in boxes.values()))
    height = int(max(box.y + box.height for box in boxes.values()))
    shown = scenes if request.scene is None else {request.scene: scenes[request.scene]}
    placed = [(boxes[number], image.levels) for number, image in shown.items()]
    downsamples = sorted({level.downsample for image in shown.values() for level in image.levels})
    first = next(iter(shown.values()))
    doubtful = [member.number for member in members if _may_be_label(member, named[member.number], shown)]
    return Slide(
        request.path,
        first.format,
        width,
        height,
        first.mpp if _share_pixel_size(shown) else None,
        [MultiSceneLevel(placed, (width, height), downsample) for downsample in downsamples],
        unusable_reason=_why_unusable(shown, doubtful),
        scenes=boxes,
        scene=request.scene,
        has_separate_scenes=True,
    )


class SeriesKind(Enum):
    LABEL = auto()
    OVERVIEW = auto()
    LABEL_OR_SCAN = auto()  # such as "lung_macro", where no other name is more like a scan's
    MAP_OR_SCAN = auto()  # such as "tumour map"
    SCAN = auto()
    UNNAMED = auto()


def _not_named_as_photos(members: Sequence[ImageSeries], named: Mapping[int, SeriesKind]) -> dict[int, Slide]:
    scans, overviews = {}, {}
    for member in members:
        image, meaning = member.image, named[member.number]
        like_a_photo = _is_small(image) and (image.mpp is None or image.mpp >= FINEST_PHOTO_MPP)
        if meaning is SeriesKind.LABEL or (meaning is SeriesKind.LABEL_OR_SCAN and like_a_photo):
            continue
        if meaning is SeriesKind.OVERVIEW or (meaning is SeriesKind.MAP_OR_SCAN and image.unusable_reason):
            overviews[member.number] = image
        else:
            scans[member.number] = image
    return scans or overviews


def _without_reductions(images: Mapping[int, Slide]) -> dict[int, Slide]:
    """Bio-Formats writes each level of a pyramid as an image of its own, unless it is told not to."""
    kept: dict[int, Slide] = {}
    for number, image in sorted(images.items(), key=lambda item: -_area(item[1])):
        # Its own scene is the nearest before it.
        by_nearness = sorted(kept, key=lambda other: (other > number, abs(other - number)))
        owner = next((other for other in by_nearness if _is_reduction(image, kept[other])), None)
        if owner is None:
            kept[number] = image
        elif factor := integer_downsample(_size(kept[owner]), _size(image)):
            levels = kept[owner].levels
            if factor > levels[-1].downsample and not image.unusable_reason:
                kept[owner] = replace(kept[owner], levels=[*levels, SeriesLevel(image.levels[0], factor)])
    return dict(sorted(kept.items()))


def _is_reduction(small: Slide, large: Slide) -> bool:
    factor = level_downsample(_size(large), _size(small))
    same_shape = all(abs(whole / factor - part) <= 2 for whole, part in zip(_size(large), _size(small), strict=True))
    if factor < 1.4 or not same_shape or bool(small.unusable_reason) != bool(large.unusable_reason):
        return False
    if large.unusable_reason:
        return True
    finer = [level for level in large.levels if level.downsample * 1.4 <= factor][-1]
    return find_mismatched_level(replace(large, levels=[finer, SeriesLevel(small.levels[0], factor)])) is None


def _without_photos(images: Mapping[int, Slide]) -> dict[int, Slide]:
    return {
        number: image
        for number, image in images.items()
        if not any(_is_photo_beside(image, other) for other in images.values())
    }


def _is_photo_beside(image: Slide, scan: Slide) -> bool:
    """Whether an image without a telling name is a photograph of the label or of the whole glass."""
    if image.mpp and scan.mpp and image.mpp >= max(FINEST_PHOTO_MPP, 4 * scan.mpp):
        return True
    if not _is_small(image):
        return False
    if image.mpp is None:
        lacks_pyramid = len(image.levels) == 1 < len(scan.levels)
        return bool(scan.mpp or lacks_pyramid) and _area(scan) > 2 * _area(image)
    return scan.mpp is not None and image.mpp >= 4 * scan.mpp and _area(scan) > 100 * _area(image)


def _may_be_label(member: ImageSeries, meaning: SeriesKind, shown: Mapping[int, Slide]) -> bool:
    """Whether nothing tells a scene from a label. To drop it could lose tissue, and to tile it could leak a name."""
    image = shown.get(member.number)
    if image is None or len(shown) == 1 or not _is_small(image) or len(image.levels) > 1:
        return False
    dwarfed = any(len(scan.levels) > 1 and _area(scan) > 100 * _area(image) for scan in shown.values())
    return member.has_mpp_from_tags or (meaning is SeriesKind.UNNAMED and (image.mpp is None or dwarfed))


def _layout(scenes: Mapping[int, Slide]) -> dict[int, Box]:
    """In rows. The stage positions that some files record may overlap, and programs differ on their meaning."""
    columns = math.ceil(math.sqrt(len(scenes)))
    boxes: dict[int, Box] = {}
    x = y = bottom = 0
    for index, (number, image) in enumerate(scenes.items()):
        if index and index % columns == 0:
            x, y = 0, _after_gap(bottom)
        boxes[number] = Box(x, y, image.width, image.height)
        x, bottom = _after_gap(x + image.width), max(bottom, y + image.height)
    return boxes


def _after_gap(edge: int) -> int:
    return (math.ceil(edge / GAP_PX) + 1) * GAP_PX


def _share_pixel_size(scenes: Mapping[int, Slide]) -> bool:
    sizes = [image.mpp or 0 for image in scenes.values()]
    return math.isclose(min(sizes), max(sizes), rel_tol=0.005)


def _why_unusable(scenes: Mapping[int, Slide], doubtful: Sequence[int]) -> Message | None:
    choose = ("with a row for each in the table's `scene` column", TileOption("scene", conjunction=", or with "))
    usable = ", ".join(str(number) for number, image in scenes.items() if not image.unusable_reason)
    for number, image in scenes.items():
        if image.unusable_reason:
            reason = f"in scene {number}, {image.unusable_reason}"
            if not usable:
                return reason
            remedy = (f"Choose among the other scenes ({usable}) ", *choose)
            return Problem(None, f"{reason}.", remedy, kind=f"unusable scene: {image.unusable_reason}")
    if not _share_pixel_size(scenes):
        sizes = ", ".join(f"scene {number}: {image.mpp or 'none'}" for number, image in scenes.items())
        return Problem(
            None,
            f"its scenes differ in pixel size ({sizes}).",
            ("Choose them one by one ", *choose),
            kind="scenes of different pixel sizes",
        )
    if doubtful:
        sizes = ", ".join(f"scene {number}: {image.width} x {image.height} px" for number, image in scenes.items())
        return Problem(
            None,
            f"nothing tells whether its images are tissue or a label ({sizes}).",
            ("Choose the tissue ", *choose),
            kind="tissue or label",
        )
    return None


def _is_small(image: Slide) -> bool:
    return max(_size(image)) <= LARGEST_PHOTO_PX


def _size(image: Slide) -> tuple[int, int]:
    return image.width, image.height


def _area(image: Slide) -> int:
    return image.width * image.height


def _moved(box: Box, across: float, down: float) -> Box:
    return box._replace(x=box.x + across, y=box.y + down)


def _scaled(box: Box, factor: float) -> Box:
    return Box(*(value * factor for value in box))


def _classify_names(names: Sequence[str], container: Path) -> list[SeriesKind]:
    own = [_own_words(name, names, container) for name in names]
    of_scans = [words for words in own if not _only_a_kind(words)]
    shared = set.intersection(*of_scans) if of_scans else set()
    return [_classify_name(words, shared) for words in own]


def _classify_name(words: set[str], shared: set[str]) -> SeriesKind:
    if not words:
        return SeriesKind.UNNAMED
    if _has(LABEL_WORD, words):
        return SeriesKind.LABEL if _only_a_kind(words) or _has(LABEL_WORD, words - shared) else SeriesKind.LABEL_OR_SCAN
    if _only_a_kind(words) or _has(OVERVIEW_WORD, words - shared):
        return SeriesKind.OVERVIEW
    return SeriesKind.MAP_OR_SCAN if _has(MAP_WORD, words - shared) else SeriesKind.SCAN


def _own_words(name: str, names: Sequence[str], container: Path) -> set[str]:
    """Without the file's name, which Bio-Formats puts first, and which may hold any word."""
    source = SOURCE_FILE.match(name)
    prefix = source[0] if source else container.name.partition(".")[0]
    is_whole_name = name == prefix and sum(other.startswith(prefix) for other in names) == 1
    if is_whole_name or _only_a_kind(_words(prefix)):
        return _words(name)
    return _words(re.sub(rf"^{re.escape(prefix)}(?![a-z])", "", name))


def _words(name: str) -> set[str]:
    return {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\W\d_]+", name)} - FILLERS


def _has(kind: re.Pattern[str], words: set[str]) -> bool:
    return any(kind.fullmatch(word) for word in words)


def _only_a_kind(words: set[str]) -> bool:
    kinds = LABEL_WORD, OVERVIEW_WORD, MAP_WORD
    return bool(words) and all(any(kind.fullmatch(word) for kind in kinds) for word in words)
