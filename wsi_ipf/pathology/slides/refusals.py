"""The reasons for which a slide is refused, in the same words for every format."""

import lzma
import struct
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from wsi_ipf.core.errors import SlideError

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
CONVERT = "Export it again from the scanner's software, or as a tiled RGB OME-TIFF from QuPath"


class UnsupportedError(Exception):
    """Names a layout that a reader does not take, in a file that may well be sound."""


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns what a reader or its library raises into an error that names the file."""
    try:
        yield
    except (UnsupportedError, NotImplementedError) as error:
        raise SlideError(f"{path}: {unsupported(error)}.") from error
    except (PermissionError, FileNotFoundError) as error:
        raise SlideError(f"{path}: cannot be read ({error.strerror}). Check its path and permissions.") from error
    except DECODER_ERRORS as error:
        raise damaged(path, error) from error


def damaged(path: Path, cause: object) -> SlideError:
    return SlideError(f"{path}: cannot be read ({cause}). If it is truncated or corrupt, copy or export it again.")


def mismatched_level(path: Path, downsample: float) -> SlideError:
    return SlideError(
        f"{path}: its pyramid level at downsample {downsample:.4g} does not match the finer one "
        f"in place, scale or colour. {CONVERT}."
    )


def no_such_scene(path: Path, scene: int, scenes: Iterable[int]) -> SlideError:
    return SlideError(f"{path}: has no scene {scene}. Choose from {', '.join(map(str, scenes))}.")


def unsupported(layout: object) -> str:
    return f"its layout is not supported ({layout}). {CONVERT}"


def not_brightfield(what: str) -> str:
    return f"it holds {what}. Only brightfield RGB images can be tiled, not fluorescence or other multichannel ones"


def several_planes(axis: str, count: int) -> str:
    if axis.upper() == "Z":
        return f"it is a focus stack of {count} planes. Export one plane, or merge them into one sharp image"
    return f"it holds {count} planes along {axis.upper()}, as a time series or focus stack does. Export one plane"
