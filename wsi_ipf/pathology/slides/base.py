"""What every reader provides: levels made of tiles that can be decoded from any thread."""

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

# What the decoders raise between them when a file is damaged.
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

MPP_RANGE = (0.02, 50.0)
WHITE = 255
MICRONS_PER_UNIT = {
    **dict.fromkeys(("nm", "nanometer"), 1e-3),
    **dict.fromkeys(("µm", "μm", "um", "micron", "microns", "micrometer", "micrometre"), 1.0),
    **dict.fromkeys(("mm", "millimeter"), 1e3),
    **dict.fromkeys(("cm", "centimeter"), 1e4),
    **dict.fromkeys(("m", "meter"), 1e6),
}


class UnsupportedLayoutError(Exception):
    """Names a layout that a reader does not take, in a file that may well be sound."""


@contextmanager
def translate_read_errors(path: Path) -> Iterator[None]:
    """Turns what a reader or its library raises into an error that names the file."""
    try:
        yield
    except (UnsupportedLayoutError, NotImplementedError) as error:
        raise SlideError(Problem(path, f"{unsupported_layout_message(error)}.")) from error
    except (PermissionError, FileNotFoundError) as error:
        raise SlideError(
            Problem(
                path,
                f"cannot be read ({error.strerror}).",
                "Check its path and permissions.",
                kind=f"unreadable file: {error.strerror}",
            )
        ) from error
    except DECODER_ERRORS as error:
        raise damaged_file_error(path, error) from error


def damaged_file_error(path: Path, cause: object) -> SlideError:
    return SlideError(
        Problem(
            path,
            f"cannot be read ({cause}).",
            "If it is truncated or corrupt, copy or export it again.",
            kind="damaged file",
        )
    )


def mismatched_level_error(path: Path, downsample: float) -> SlideError:
    return SlideError(
        Problem(
            path,
            f"its pyramid level at downsample {downsample:.4g} does not match the finer one in place, scale or colour.",
            f"{CONVERSION_ADVICE}.",
            kind="mismatched pyramid level",
        )
    )


def missing_scene_error(path: Path, scene: int, scenes: Iterable[int]) -> SlideError:
    return SlideError(
        Problem(path, f"has no scene {scene}.", f"Choose from {', '.join(map(str, scenes))}.", kind="no such scene")
    )


def unsupported_layout_message(layout: object) -> str:
    return f"its layout is not supported ({layout}). {CONVERSION_ADVICE}"


def not_brightfield_message(what: str) -> str:
    return f"it holds {what}. Only brightfield RGB images can be tiled, not fluorescence or other multichannel ones"


def multiple_planes_message(axis: str, count: int) -> str:
    if axis.upper() == "Z":
        return f"it is a focus stack of {count} planes. Export one plane, or merge them into one sharp image"
    return f"it holds {count} planes along {axis.upper()}, as a time series or focus stack does. Export one plane"


class Box(NamedTuple):
    """A rectangle in full-resolution pixels, from the image's top left."""

    x: float
    y: float
    width: float
    height: float


class Tile(NamedTuple):
    number: int
    box: Box


class Level(ABC):
    def __init__(self, width: int, height: int, downsample: float) -> None:
        self.width, self.height, self.downsample = width, height, downsample

    @abstractmethod
    def tiles(self, box: Box) -> list[Tile]:
        """The tiles that touch the box, in the order of painting."""

    @abstractmethod
    def decode(self, tile: Tile, shrink: int) -> Pixels | None:
        """The whole tile, or None if the file leaves it to the finer levels.

        A decoder may return it up to `shrink` times smaller, where that saves time.
        """

    def scanned(self, tile: Tile) -> Sequence[Box] | None:
        """The parts of the tile that hold scanned pixels, or None for all of it."""
        return None

    def for_small_reads(self) -> "Level":
        """The same pixels, in whatever tiles make a small window cheapest."""
        return self


class GridLevel(Level):
    """Equal tiles in rows."""

    def __init__(
        self, width: int, height: int, downsample: float, tile: tuple[int, int], corner: tuple[float, float] = (0, 0)
    ) -> None:
        super().__init__(width, height, downsample)
        self.tile_width, self.tile_height = tile
        self.columns, self.rows = math.ceil(width / tile[0]), math.ceil(height / tile[1])
        self.corner = corner

    def tiles(self, box: Box) -> list[Tile]:
        width, height = self.tile_width * self.downsample, self.tile_height * self.downsample
        left, top = self.corner

        def span(start: float, length: float, step: float, count: int) -> range:
            return range(max(0, math.floor(start / step)), min(count, math.ceil((start + length) / step)))

        return [
            Tile(row * self.columns + column, Box(left + column * width, top + row * height, width, height))
            for row in span(box.y - top, box.height, height, self.rows)
            for column in span(box.x - left, box.width, width, self.columns)
        ]


class WindowLevel(GridLevel):
    """A level behind a library call that reads any window (x, y, width, height), in the level's own pixels."""

    def __init__(
        self,
        width: int,
        height: int,
        downsample: float,
        read: Callable[[int, int, int, int], Pixels],
        corner: tuple[float, float] = (0, 0),
        window_px: int = 1024,
    ) -> None:
        super().__init__(width, height, downsample, (window_px, window_px), corner)
        self.read = read

    def for_small_reads(self) -> Level:
        return WindowLevel(self.width, self.height, self.downsample, self.read, self.corner, window_px=256)

    def decode(self, tile: Tile, shrink: int) -> Pixels:
        row, column = divmod(tile.number, self.columns)
        x, y = column * self.tile_width, row * self.tile_height
        width, height = min(self.tile_width, self.width - x), min(self.tile_height, self.height - y)
        return pad_to_size(self.read(x, y, width, height), self.tile_width, self.tile_height)


@dataclass
class Slide:
    """An open slide. Close it, or use it in a `with` block."""

    path: Path
    format: str
    width: int
    height: int
    mpp: float | None
    levels: Sequence[Level]
    resources: ExitStack = field(default_factory=ExitStack)
    unusable_reason: Message | None = None  # why it cannot be tiled, though it can be described
    identity: str | None = None  # of a slide that is spread over several files
    scenes: dict[int, Box] = field(default_factory=dict)
    scene: int | None = None  # the only scene that the levels show
    has_separate_scenes: bool = False  # each is an image of its own, and their places here are only a layout
    has_large_tiles: bool = False  # too slow to decode twice, so its levels are checked as it is tiled
    origin: tuple[int, int] = (0, 0)  # the image's corner in the file's own coordinates
    centre_offset_nm: tuple[float, float] | None = None
    graphics_xml: str | None = None

    @property
    def selected_scenes(self) -> list[int]:
        return sorted(self.scenes) if self.scene is None else [self.scene]

    @property
    def image_bounds(self) -> list[Box]:
        """The areas that each get a grid of their own."""
        if self.has_separate_scenes:
            return [self.scenes[number] for number in self.selected_scenes]
        return [Box(0, 0, self.width, self.height)]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.resources.close()


@dataclass(frozen=True)
class OpenRequest:
    """What a reader is asked to open. It puts whatever must be closed on `resources`."""

    path: Path
    scene: int | None
    czi_colour: CziColour
    resources: ExitStack


class SharedFile:
    """A file that several threads read at their own offsets."""

    def __init__(self, path: Path, resources: ExitStack) -> None:
        self.file = resources.enter_context(path.open("rb", buffering=0))
        self.size = path.stat().st_size
        self.lock = threading.Lock()

    def read(self, offset: int, length: int) -> bytes:
        if min(offset, length) < 0 or offset + length > self.size:
            raise EOFError("the file ends before its data does")
        with self.lock:
            self.file.seek(offset)
            return self.file.read(length)


def parse_mpp(across: float | str | None, down: float | str | None) -> float | None:
    """The pixel size, unless it is missing, absurd or not square."""
    if not across:
        return None
    x, y = float(across), float(down or across)
    return x if MPP_RANGE[0] <= x <= MPP_RANGE[1] and math.isclose(x, y, rel_tol=0.02) else None


def integer_downsample(full: tuple[int, int], level: tuple[int, int]) -> float | None:
    """The whole factor that a level's size was rounded from, if there is one."""
    ratio = max(full) / max(level)
    for factor in (2.0 ** round(math.log2(ratio)), float(max(1, round(ratio)))):
        if all(abs(whole / factor - part) <= 1 for whole, part in zip(full, level, strict=True)):
            return factor
    return None


def level_downsample(full: tuple[int, int], level: tuple[int, int]) -> float:
    """Whole where it can be: the bare ratio of rounded sizes would drift towards the far corner."""
    return integer_downsample(full, level) or max(full) / max(level)


def pad_to_size(pixels: Pixels, width: int, height: int) -> Pixels:
    if pixels.shape[:2] == (height, width):
        return pixels
    pixels = pixels[:height, :width]
    return np.pad(pixels, ((0, height - pixels.shape[0]), (0, width - pixels.shape[1]), (0, 0)), mode="edge")


def composite_on_white(pixels: Pixels) -> Pixels:
    """RGB from RGB or RGBA. Dropping the alpha would turn unscanned areas black."""
    if pixels.shape[2] == 3 or pixels[..., 3].min() == WHITE:
        return np.ascontiguousarray(pixels[..., :3])
    darkness = (WHITE - pixels[..., :3]).astype(np.uint16) * pixels[..., 3:] // WHITE
    return (WHITE - darkness).astype(np.uint8)
