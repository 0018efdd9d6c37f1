"""Tell the scenes of a multi-image file from its associated images, and lay them out as one slide.

Associated images are the photographs of the label and of the whole glass (the macro image), and thumbnails. They are
recognised by their names, and failing that by their size and pixel size.
"""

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
from wsi_ipf.pathology.slides.canvas import best_level_for_downsample
from wsi_ipf.pathology.slides.level_check import find_mismatched_level

MAX_ASSOCIATED_PX = 4096
MIN_ASSOCIATED_MPP = 5.0
MIN_LEVEL_STEP = 1.4  # the least downsample between two levels of a pyramid
GAP_PX = 256  # scenes begin at multiples of this, so that their levels fall on whole pixels

# The words of an image's name.
LABEL_WORD = re.compile(r"(slide)?(label|macro|barcode)s?(image|img)?")
OVERVIEW_WORD = re.compile(r"(slide)?(overview|thumbnail|preview)s?(image|img)?")
MAP_WORD = re.compile(r"(mask|map)(image|img)?")
STOP_WORDS = {"image", "img", "series", "slide", "rgb", "jpg", "jpeg", "png", "tif", "tiff", "ome"}
SOURCE_FILE_NAME = re.compile(r".*\.(czi|svs|vsi|ndpi|scn|mrxs|bif|dcm|(qp)?tiff?)(?![a-z])", re.IGNORECASE)


class ImageSeries(NamedTuple):
    """One image of a multi-image file, which Bio-Formats calls a series."""

    number: int
    name: str
    image: Slide
    has_mpp_from_tags: bool = False  # programs give every page of a TIFF the same resolution, the label too


class SeriesKind(Enum):
    """What the name of a series says that it is."""

    LABEL = auto()  # or a macro image
    OVERVIEW = auto()
    LABEL_OR_SCAN = auto()  # such as "lung_macro", where no other name is more like a scan's
    MAP_OR_SCAN = auto()  # such as "tumour map"
    SCAN = auto()
    UNNAMED = auto()


def assemble_slide(all_series: Sequence[ImageSeries], request: OpenRequest) -> Slide:
    """Return a file's scenes as one slide: all of them side by side, or the requested one in its place among them.

    A file with a single scene gives that image as a plain slide.

    Raises:
        SlideError: If the file holds only associated images, or lacks the requested scene.
    """
    kinds = _classify_names(all_series, request.path)
    scenes = _drop_associated_by_name(all_series, kinds)
    scenes = _merge_flattened_levels(scenes)
    scenes = _drop_associated_by_size(scenes)
    if not scenes:
        raise SlideError(Problem(request.path, "holds only a label or macro image.", "Export the scanned tissue."))
    if request.scene is not None and request.scene not in scenes:
        raise missing_scene_error(request.path, request.scene, scenes)
    if len(scenes) == 1:
        return next(iter(scenes.values()))

    boxes = _lay_out(scenes)
    width = int(max(box.x + box.width for box in boxes.values()))
    height = int(max(box.y + box.height for box in boxes.values()))
    selected = scenes if request.scene is None else {request.scene: scenes[request.scene]}
    pyramids = [(boxes[number], image.levels) for number, image in selected.items()]
    downsamples = sorted({level.downsample for image in selected.values() for level in image.levels})
    first_scene = next(iter(selected.values()))
    may_hold_label = any(_may_be_label(series, kinds[series.number], selected) for series in all_series)
    return Slide(
        request.path,
        first_scene.format,
        width,
        height,
        mpp=first_scene.mpp if _have_same_mpp(selected) else None,
        levels=[MultiSceneLevel(pyramids, (width, height), downsample) for downsample in downsamples],
        unusable_reason=_find_unusable_reason(selected, may_hold_label=may_hold_label),
        scenes=boxes,
        scene=request.scene,
        has_separate_scenes=True,
    )


class MultiSceneLevel(Level):
    """A level that shows each scene in its place, from that scene's coarsest level that is fine enough.

    Tile numbers interleave the scenes: tile n of scene i is `n * len(scenes) + i`.

    Args:
        pyramids: Each scene's place and levels.
        size: The width and height of the whole layout, in level-0 pixels.
        downsample: The number of level-0 pixels across one of the level's own.
    """

    def __init__(
        self, pyramids: Sequence[tuple[Box, Sequence[Level]]], size: tuple[int, int], downsample: float
    ) -> None:
        super().__init__(int(size[0] / downsample), int(size[1] / downsample), downsample)
        self.scenes = [(box, best_level_for_downsample(levels, downsample)) for box, levels in pyramids]

    def tiles(self, box: Box) -> list[Tile]:
        return [
            Tile(tile.number * len(self.scenes) + index, _translate(tile.box, scene_box.x, scene_box.y))
            for index, (scene_box, level) in enumerate(self.scenes)
            for tile in level.tiles(_translate(box, -scene_box.x, -scene_box.y))
        ]

    def decode(self, tile: Tile, shrink: int) -> Pixels | None:
        number, index = divmod(tile.number, len(self.scenes))
        scene_box, level = self.scenes[index]
        return level.decode(Tile(number, _translate(tile.box, -scene_box.x, -scene_box.y)), shrink)

    def scanned_parts(self, tile: Tile) -> list[Box]:
        """Return the box of the tile's scene, as a tile at the scene's edge runs past it."""
        scene_box, _ = self.scenes[tile.number % len(self.scenes)]
        return [scene_box]


class SeriesLevel(Level):
    """Level 0 of a small image, serving as the level at `downsample` of a larger one."""

    def __init__(self, level: Level, downsample: float) -> None:
        super().__init__(level.width, level.height, downsample)
        self.level = level

    def tiles(self, box: Box) -> list[Tile]:
        tiles = self.level.tiles(_scale(box, 1 / self.downsample))
        return [Tile(tile.number, _scale(tile.box, self.downsample)) for tile in tiles]

    def decode(self, tile: Tile, shrink: int) -> Pixels | None:
        return self.level.decode(Tile(tile.number, _scale(tile.box, 1 / self.downsample)), shrink)


def _translate(box: Box, dx: float, dy: float) -> Box:
    return box._replace(x=box.x + dx, y=box.y + dy)


def _scale(box: Box, factor: float) -> Box:
    return Box(*(value * factor for value in box))


# What the images' names say.


def _classify_names(all_series: Sequence[ImageSeries], path: Path) -> dict[int, SeriesKind]:
    """Return the kind that each series' name suggests, by its number."""
    names = [series.name for series in all_series]
    word_sets = [_split_name(name, names, path) for name in names]
    scan_word_sets = [words for words in word_sets if not _has_only_keywords(words)]
    common_words = set.intersection(*scan_word_sets) if scan_word_sets else set()
    return {
        series.number: _classify_words(words, common_words) for series, words in zip(all_series, word_sets, strict=True)
    }


def _classify_words(words: set[str], common_words: set[str]) -> SeriesKind:
    """Return the kind that a name's words suggest. A word that every possible scan's name holds says little."""
    if not words:
        return SeriesKind.UNNAMED
    distinct_words = words - common_words
    if _has_word(LABEL_WORD, words):
        is_certain = _has_only_keywords(words) or _has_word(LABEL_WORD, distinct_words)
        return SeriesKind.LABEL if is_certain else SeriesKind.LABEL_OR_SCAN
    if _has_only_keywords(words) or _has_word(OVERVIEW_WORD, distinct_words):
        return SeriesKind.OVERVIEW
    return SeriesKind.MAP_OR_SCAN if _has_word(MAP_WORD, distinct_words) else SeriesKind.SCAN


def _split_name(name: str, all_names: Sequence[str], path: Path) -> set[str]:
    """Return a name's words without the file's name, which Bio-Formats puts first, and which may hold any word."""
    source_file = SOURCE_FILE_NAME.match(name)
    prefix = source_file[0] if source_file else path.name.partition(".")[0]
    is_whole_name = name == prefix and sum(other.startswith(prefix) for other in all_names) == 1
    if is_whole_name or _has_only_keywords(_split_words(prefix)):
        return _split_words(name)
    return _split_words(re.sub(rf"^{re.escape(prefix)}(?![a-z])", "", name))


def _split_words(text: str) -> set[str]:
    """Return the lower-case words of a text, split at capitals and at whatever is no letter, without stop words."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\W\d_]+", text)
    return {word.lower() for word in words} - STOP_WORDS


def _has_word(pattern: re.Pattern[str], words: set[str]) -> bool:
    return any(pattern.fullmatch(word) for word in words)


def _has_only_keywords(words: set[str]) -> bool:
    """Return whether there are words, and each of them names a label, an overview or a map."""
    patterns = LABEL_WORD, OVERVIEW_WORD, MAP_WORD
    return bool(words) and all(any(pattern.fullmatch(word) for pattern in patterns) for word in words)


# Which images are scenes.


def _drop_associated_by_name(all_series: Sequence[ImageSeries], kinds: Mapping[int, SeriesKind]) -> dict[int, Slide]:
    """Return the images that may be scans, by number. Overviews count only if there is nothing else."""
    scans = {}
    overviews = {}
    for series in all_series:
        image = series.image
        kind = kinds[series.number]
        looks_associated = _is_small(image) and (image.mpp is None or image.mpp >= MIN_ASSOCIATED_MPP)
        if kind is SeriesKind.LABEL or (kind is SeriesKind.LABEL_OR_SCAN and looks_associated):
            continue
        if kind is SeriesKind.OVERVIEW or (kind is SeriesKind.MAP_OR_SCAN and image.unusable_reason):
            overviews[series.number] = image
        else:
            scans[series.number] = image
    return scans or overviews


def _merge_flattened_levels(images: Mapping[int, Slide]) -> dict[int, Slide]:
    """Turn each image that is a reduced copy of another into a level of that one.

    Bio-Formats writes each level of a pyramid as an image of its own, unless it is told not to.
    """
    scenes: dict[int, Slide] = {}
    for number, image in sorted(images.items(), key=lambda item: -_area(item[1])):
        # A level most likely belongs to the nearest scene before it.
        candidates = sorted(scenes, key=lambda other: (other > number, abs(other - number)))
        parent = next((other for other in candidates if _is_reduced_copy(image, scenes[other])), None)
        if parent is None:
            scenes[number] = image
            continue
        scene = scenes[parent]
        downsample = integer_downsample(scene.dimensions, image.dimensions)
        if downsample and downsample > scene.levels[-1].downsample and not image.unusable_reason:
            scenes[parent] = replace(scene, levels=[*scene.levels, SeriesLevel(image.levels[0], downsample)])
    return dict(sorted(scenes.items()))


def _is_reduced_copy(small: Slide, large: Slide) -> bool:
    """Return whether one image is another at a lower resolution, by its shape and, if readable, by its pixels."""
    downsample = level_downsample(large.dimensions, small.dimensions)
    sides = zip(large.dimensions, small.dimensions, strict=True)
    has_same_shape = all(abs(large_side / downsample - small_side) <= 2 for large_side, small_side in sides)
    if downsample < MIN_LEVEL_STEP or not has_same_shape or bool(small.unusable_reason) != bool(large.unusable_reason):
        return False
    if large.unusable_reason:
        return True
    finer_levels = [level for level in large.levels if level.downsample * MIN_LEVEL_STEP <= downsample]
    trial_pyramid = replace(large, levels=[finer_levels[-1], SeriesLevel(small.levels[0], downsample)])
    return find_mismatched_level(trial_pyramid) is None


def _drop_associated_by_size(images: Mapping[int, Slide]) -> dict[int, Slide]:
    return {
        number: image
        for number, image in images.items()
        if not any(_is_associated_with(image, other) for other in images.values())
    }


def _is_associated_with(image: Slide, scan: Slide) -> bool:
    """Return whether an image is so much coarser or smaller than a scan that it is its label or macro image."""
    if image.mpp and scan.mpp and image.mpp >= max(MIN_ASSOCIATED_MPP, 4 * scan.mpp):
        return True
    if not _is_small(image):
        return False
    if image.mpp is None:
        only_scan_has_pyramid = len(image.levels) == 1 and len(scan.levels) > 1
        return bool(scan.mpp or only_scan_has_pyramid) and _area(scan) > 2 * _area(image)
    return scan.mpp is not None and image.mpp >= 4 * scan.mpp and _area(scan) > 100 * _area(image)


def _may_be_label(series: ImageSeries, kind: SeriesKind, scenes: Mapping[int, Slide]) -> bool:
    """Return whether nothing tells a scene from a label.

    To drop such an image could lose tissue, and to tile it could leak a patient's name.
    """
    image = scenes.get(series.number)
    if image is None or len(scenes) == 1 or not _is_small(image) or len(image.levels) > 1:
        return False
    is_dwarfed = any(len(scan.levels) > 1 and _area(scan) > 100 * _area(image) for scan in scenes.values())
    return series.has_mpp_from_tags or (kind is SeriesKind.UNNAMED and (image.mpp is None or is_dwarfed))


def _is_small(image: Slide) -> bool:
    return max(image.dimensions) <= MAX_ASSOCIATED_PX


def _area(image: Slide) -> int:
    return image.width * image.height


# The scenes together.


def _lay_out(scenes: Mapping[int, Slide]) -> dict[int, Box]:
    """Place the scenes in rows, with gaps between them.

    The stage positions that some files record may overlap, and programs differ on their meaning.
    """
    columns = math.ceil(math.sqrt(len(scenes)))
    boxes: dict[int, Box] = {}
    x = y = bottom = 0
    for index, (number, image) in enumerate(scenes.items()):
        if index and index % columns == 0:
            x = 0
            y = _skip_gap(bottom)
        boxes[number] = Box(x, y, image.width, image.height)
        x = _skip_gap(x + image.width)
        bottom = max(bottom, y + image.height)
    return boxes


def _skip_gap(edge: int) -> int:
    """Return the first multiple of `GAP_PX` that is at least that far past an edge."""
    return (math.ceil(edge / GAP_PX) + 1) * GAP_PX


def _have_same_mpp(scenes: Mapping[int, Slide]) -> bool:
    mpps = [image.mpp or 0 for image in scenes.values()]
    return math.isclose(min(mpps), max(mpps), rel_tol=0.005)


def _find_unusable_reason(scenes: Mapping[int, Slide], *, may_hold_label: bool) -> Message | None:
    """Return why the scenes cannot be tiled together, and how to choose among them, or None if they can."""
    how = ("with a row for each in the table's `scene` column", TileOption("scene", conjunction=", or with "))
    usable_scenes = ", ".join(str(number) for number, image in scenes.items() if not image.unusable_reason)
    for number, image in scenes.items():
        if image.unusable_reason:
            reason = f"in scene {number}, {image.unusable_reason}"
            if not usable_scenes:
                return reason
            remedy = (f"Choose among the other scenes ({usable_scenes}) ", *how)
            return Problem(None, f"{reason}.", remedy, kind=f"unusable scene: {image.unusable_reason}")
    if not _have_same_mpp(scenes):
        mpps = ", ".join(f"scene {number}: {image.mpp or 'none'}" for number, image in scenes.items())
        cause = f"its scenes differ in pixel size ({mpps})."
        return Problem(None, cause, ("Choose them one by one ", *how), kind="scenes of different pixel sizes")
    if may_hold_label:
        sizes = ", ".join(f"scene {number}: {image.width} x {image.height} px" for number, image in scenes.items())
        cause = f"nothing tells whether its images are tissue or a label ({sizes})."
        return Problem(None, cause, ("Choose the tissue ", *how), kind="tissue or label")
    return None
