"""What all readers share: `Slide`, pyramid levels whose tiles any thread can decode, and the readers' errors."""

import lzma
import math
import struct
import threading
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from wsi_ipf.core.arrays import Pixels
from wsi_ipf.core.errors import Message, Problem, SlideError
from wsi_ipf.pathology.slides.settings import CziColour

WHITE = 255
MPP_RANGE = (0.02, 50.0)  # a pixel size outside this range is a mistake in the file
MICRONS_PER_UNIT = {
    **dict.fromkeys(("nm", "nanometer"), 1e-3),
    **dict.fromkeys(("µm", "μm", "um", "micron", "microns", "micrometer", "micrometre"), 1.0),
    **dict.fromkeys(("mm", "millimeter"), 1e3),
    **dict.fromkeys(("cm", "centimeter"), 1e4),
    **dict.fromkeys(("m", "meter"), 1e6),
}

# Everything that the decoding libraries raise when a file is damaged.
DECODER_ERRORS = (
    OSError,
    ValueError,
    RuntimeError,
    LookupError,
    SyntaxError,
    EOFError,
    TypeError,
    ArithmeticError,
    struct.error,
    zlib.error,
    lzma.LZMAError,
)
CONVERSION_ADVICE = "Export it again from the scanner's software, or as a tiled RGB OME-TIFF from QuPath"


class Box(NamedTuple):
    """A rectangle from the image's top left, in level-0 (full-resolution) pixels unless stated otherwise."""

    x: float
    y: float
    width: float
    height: float


class Tile(NamedTuple):
    """The unit in which a level is decoded. Its number is unique within that level."""

    number: int
    box: Box


@dataclass
class Slide:
    """An open slide, which a `with` block closes.

    Attributes:
        path: The file or folder that was opened.
        format: The format's name, such as "aperio", "czi" or "ome-zarr".
        width: The width of level 0 in pixels: within the slide's bounds, and of all scenes together.
        height: The height of level 0, likewise.
        mpp: Microns per pixel at level 0, or None if the file records no usable value.
        levels: The pyramid, finest first.
        resources: The open files and library handles.
        unusable_reason: Why the slide cannot be tiled, though it can be described. None if it can be tiled.
        identity: A hash that identifies a slide that is spread over several files.
        scenes: Each scene's place, by its number.
        scene: The only scene that the levels show, or None if they show all.
        has_separate_scenes: Whether each scene is an image of its own, so that their places are only our layout.
        has_large_tiles: Whether tiles are too slow to decode twice. Levels are then checked while tiling, and not
            on opening.
        origin: The image's top left corner in the file's own coordinates.
        centre_offset_nm: For NDPI, the offset from the centre of the glass slide to that of the image.
        graphics_xml: For CZI, the metadata, which may hold annotations that were drawn in ZEN.
    """

    path: Path
    format: str
    width: int
    height: int
    mpp: float | None
    levels: Sequence["Level"]
    resources: ExitStack = field(default_factory=ExitStack)
    unusable_reason: Message | None = None
    identity: str | None = None
    scenes: dict[int, Box] = field(default_factory=dict)
    scene: int | None = None
    has_separate_scenes: bool = False
    has_large_tiles: bool = False
    origin: tuple[int, int] = (0, 0)
    centre_offset_nm: tuple[float, float] | None = None
    graphics_xml: str | None = None

    @property
    def dimensions(self) -> tuple[int, int]:
        """The width and height of level 0."""
        return self.width, self.height

    @property
    def selected_scenes(self) -> list[int]:
        """The numbers of the scenes that the levels show."""
        return sorted(self.scenes) if self.scene is None else [self.scene]

    @property
    def image_bounds(self) -> list[Box]:
        """The areas that each get a grid of their own: the separate scenes, or else the whole slide."""
        if self.has_separate_scenes:
            return [self.scenes[scene] for scene in self.selected_scenes]
        return [Box(0, 0, self.width, self.height)]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.resources.close()


@dataclass(frozen=True)
class OpenRequest:
    """The arguments of a reader's `load`. The reader puts whatever must be closed on `resources`."""

    path: Path
    scene: int | None
    czi_colour: CziColour
    resources: ExitStack


class Level(ABC):
    """One level of a pyramid.

    Args:
        width: The width in the level's own pixels.
        height: The height in the level's own pixels.
        downsample: The number of level-0 pixels across one of its own.
    """

    def __init__(self, width: int, height: int, downsample: float) -> None:
        self.width = width
        self.height = height
        self.downsample = downsample

    @abstractmethod
    def tiles(self, box: Box) -> list[Tile]:
        """Return the tiles that touch a box. Where tiles overlap, later ones are painted over earlier ones."""

    @abstractmethod
    def decode(self, tile: Tile, shrink: int) -> Pixels | None:
        """Return a whole tile as 8-bit RGB, or None if it must be made from the finer levels.

        The result may be up to `shrink` times smaller than the tile, where that saves the decoder time.
        """

    def scanned_parts(self, tile: Tile) -> Sequence[Box] | None:
        """Return the parts of a tile that hold scanned pixels, or None if all of it does."""
        return None

    def for_small_reads(self) -> "Level":
        """Return this level in whatever tiles make a small region cheapest to read."""
        return self


class GridLevel(Level):
    """A level of equal tiles, which are numbered row by row.

    Args:
        width: The width in the level's own pixels.
        height: The height in the level's own pixels.
        downsample: The number of level-0 pixels across one of its own.
        tile_size: The width and height of a tile, in the level's own pixels.
        corner: The first tile's top left, in level-0 pixels.
    """

    def __init__(
        self,
        width: int,
        height: int,
        downsample: float,
        tile_size: tuple[int, int],
        corner: tuple[float, float] = (0, 0),
    ) -> None:
        super().__init__(width, height, downsample)
        self.tile_width, self.tile_height = tile_size
        self.columns = math.ceil(width / self.tile_width)
        self.rows = math.ceil(height / self.tile_height)
        self.corner = corner

    def tiles(self, box: Box) -> list[Tile]:
        width = self.tile_width * self.downsample
        height = self.tile_height * self.downsample
        left, top = self.corner

        def touched(start: float, length: float, step: float, count: int) -> range:
            return range(max(0, math.floor(start / step)), min(count, math.ceil((start + length) / step)))

        return [
            Tile(row * self.columns + column, Box(left + column * width, top + row * height, width, height))
            for row in touched(box.y - top, box.height, height, self.rows)
            for column in touched(box.x - left, box.width, width, self.columns)
        ]


class WindowLevel(GridLevel):
    """A level behind a library that can read any window of it.

    Args:
        width: The width in the level's own pixels.
        height: The height in the level's own pixels.
        downsample: The number of level-0 pixels across one of its own.
        read_window: Returns the RGB pixels of (x, y, width, height), in the level's own pixels.
        corner: The level's top left, in level-0 pixels.
        window_px: The side of the windows that serve as tiles.
    """

    def __init__(
        self,
        width: int,
        height: int,
        downsample: float,
        read_window: Callable[[int, int, int, int], Pixels],
        corner: tuple[float, float] = (0, 0),
        window_px: int = 1024,
    ) -> None:
        super().__init__(width, height, downsample, (window_px, window_px), corner)
        self.read_window = read_window

    def for_small_reads(self) -> Level:
        return WindowLevel(self.width, self.height, self.downsample, self.read_window, self.corner, window_px=256)

    def decode(self, tile: Tile, shrink: int) -> Pixels:
        row, column = divmod(tile.number, self.columns)
        x = column * self.tile_width
        y = row * self.tile_height
        width = min(self.tile_width, self.width - x)
        height = min(self.tile_height, self.height - y)
        return pad_to_size(self.read_window(x, y, width, height), self.tile_width, self.tile_height)


class SharedFile:
    """A file that several threads read at their own offsets. It stays open until `resources` is closed."""

    def __init__(self, path: Path, resources: ExitStack) -> None:
        self.file = resources.enter_context(path.open("rb", buffering=0))
        self.size = path.stat().st_size
        self.lock = threading.Lock()

    def read(self, offset: int, length: int) -> bytes:
        """Return `length` bytes from `offset`, or raise EOFError if they are not all within the file."""
        if min(offset, length) < 0 or offset + length > self.size:
            raise EOFError("the file ends before its data does")
        with self.lock:
            self.file.seek(offset)
            return self.file.read(length)


def parse_mpp(mpp_x: float | str | None, mpp_y: float | str | None = None) -> float | None:
    """Return the microns per pixel, or None if the value is missing or absurd, or the pixels are not square."""
    if not mpp_x:
        return None
    x = float(mpp_x)
    y = float(mpp_y or mpp_x)
    is_plausible = MPP_RANGE[0] <= x <= MPP_RANGE[1]
    return x if is_plausible and math.isclose(x, y, rel_tol=0.02) else None


def level_downsample(full_size: tuple[int, int], level_size: tuple[int, int]) -> float:
    """Return a level's downsample, given the (width, height) of level 0 and its own.

    The result is a whole number where it can be: the bare ratio of rounded sizes would drift towards the far corner.
    """
    return integer_downsample(full_size, level_size) or max(full_size) / max(level_size)


def integer_downsample(full_size: tuple[int, int], level_size: tuple[int, int]) -> float | None:
    """Return the whole downsample that a level's size was rounded from, or None if there is none."""
    ratio = max(full_size) / max(level_size)
    nearest_power_of_two = 2.0 ** round(math.log2(ratio))
    nearest_integer = float(max(1, round(ratio)))
    for factor in (nearest_power_of_two, nearest_integer):
        if all(abs(full / factor - side) <= 1 for full, side in zip(full_size, level_size, strict=True)):
            return factor
    return None


def pad_to_size(pixels: Pixels, width: int, height: int) -> Pixels:
    """Crop or pad an image at its right and bottom to the given size. Padding repeats the edge."""
    if pixels.shape[:2] == (height, width):
        return pixels
    pixels = pixels[:height, :width]
    return np.pad(pixels, ((0, height - pixels.shape[0]), (0, width - pixels.shape[1]), (0, 0)), mode="edge")


def composite_on_white(pixels: Pixels) -> Pixels:
    """Convert RGB or RGBA to contiguous RGB. Merely dropping the alpha would turn unscanned areas black."""
    if pixels.shape[2] == 3 or pixels[..., 3].min() == WHITE:
        return np.ascontiguousarray(pixels[..., :3])
    darkness = (WHITE - pixels[..., :3]).astype(np.uint16) * pixels[..., 3:] // WHITE
    return (WHITE - darkness).astype(np.uint8)


# The reasons for which a slide is refused, in the same words for every format.


class UnsupportedLayoutError(Exception):
    """A layout that a reader does not support, in a file that may well be sound. The message names the layout."""


@contextmanager
def translate_read_errors(path: Path) -> Iterator[None]:
    """Turn whatever a reader or its library raises within the block into a SlideError that names the file."""
    try:
        yield
    except (UnsupportedLayoutError, NotImplementedError) as error:
        raise SlideError(Problem(path, f"{unsupported_layout_message(error)}.")) from error
    except (PermissionError, FileNotFoundError) as error:
        cause = f"cannot be read ({error.strerror})."
        remedy = "Check its path and permissions."
        raise SlideError(Problem(path, cause, remedy, kind=f"unreadable file: {error.strerror}")) from error
    except DECODER_ERRORS as error:
        raise damaged_file_error(path, error) from error


def damaged_file_error(path: Path, cause: object) -> SlideError:
    """Return the error for a file that cannot be decoded."""
    remedy = "If it is truncated or corrupt, copy or export it again."
    return SlideError(Problem(path, f"cannot be read ({cause}).", remedy, kind="damaged file"))


def mismatched_level_error(path: Path, downsample: float) -> SlideError:
    """Return the error for a pyramid level that does not show what the next finer one shows."""
    cause = f"its pyramid level at downsample {downsample:.4g} does not match the finer one in place, scale or colour."
    return SlideError(Problem(path, cause, f"{CONVERSION_ADVICE}.", kind="mismatched pyramid level"))


def missing_scene_error(path: Path, scene: int, scenes: Iterable[int]) -> SlideError:
    """Return the error for a requested scene that is not among the file's `scenes`."""
    remedy = f"Choose from {', '.join(map(str, scenes))}."
    return SlideError(Problem(path, f"has no scene {scene}.", remedy, kind="no such scene"))


def unsupported_layout_message(layout: object) -> str:
    """Return the reason for refusing a layout that no reader supports."""
    return f"its layout is not supported ({layout}). {CONVERSION_ADVICE}"


def not_brightfield_message(contents: str) -> str:
    """Return the reason for refusing an image that holds `contents`, such as "grey levels", and not RGB."""
    return f"it holds {contents}. Only brightfield RGB images can be tiled, not fluorescence or other multichannel ones"


def fluorescence_message() -> str:
    """Return the reason for refusing an image whose metadata declares fluorescence."""
    return not_brightfield_message("a fluorescence channel")


def multiple_planes_message(axis: str, count: int) -> str:
    """Return the reason for refusing a focus stack or a time series."""
    if axis.upper() == "Z":
        return f"it is a focus stack of {count} planes. Export one plane, or merge them into one sharp image"
    return f"it holds {count} planes along {axis.upper()}, as a time series or focus stack does. Export one plane"
