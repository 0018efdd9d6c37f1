"""Read PNG and JPEG files, as slides or as ready-made patches, and small TIFF files as ready-made patches."""

import threading
import warnings
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image

from wsi_ipf.core.arrays import Pixels
from wsi_ipf.core.errors import Problem, SlideError, as_problem
from wsi_ipf.pathology.slides.base import (
    OpenRequest,
    Slide,
    WindowLevel,
    composite_on_white,
    not_brightfield_message,
    translate_read_errors,
)
from wsi_ipf.pathology.slides.canvas import SlideCanvas
from wsi_ipf.pathology.slides.formats import PLAIN_TIFF_SUFFIXES, open_slide

# Large images are expected here. Pillow still refuses those past twice the size it warns at.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def load(request: OpenRequest) -> Slide:
    """Open a PNG or JPEG file as a slide of one level, which is decoded whole on the first read."""
    path = request.path
    with _open_image(path) as image:
        width, height = image.size
        image_format = str(image.format).lower()
    decode_once = cache(lambda: read_image(path)[0])
    lock = threading.Lock()

    def read_window(x: int, y: int, columns: int, rows: int) -> Pixels:
        with lock:
            return decode_once()[y : y + rows, x : x + columns]

    return Slide(path, image_format, width, height, mpp=None, levels=[WindowLevel(width, height, 1.0, read_window)])


def read_image(path: Path) -> tuple[Pixels, dict[str, str]]:
    """Return a whole image as 8-bit RGB, and its text fields, which only a PNG file has."""
    if path.suffix.lower() in PLAIN_TIFF_SUFFIXES:
        return _read_tiff(path), {}
    with translate_read_errors(path), _open_image(path) as image:
        if image.mode.startswith(("I", "F")):
            raise SlideError(Problem(path, f"{not_brightfield_message('grey levels of more than 8 bits')}."))
        pixels = np.asarray(image.convert("RGBA" if image.has_transparency_data else "RGB"))
        return composite_on_white(pixels), dict(getattr(image, "text", {}))


def _read_tiff(path: Path) -> Pixels:
    """Return the pixels as a slide's are read, since Pillow would take 12-bit samples for nearly black ones."""
    with open_slide(path) as slide:
        if slide.unusable_reason:
            raise SlideError(as_problem(slide.unusable_reason).at(path).followed_by("."))
        canvas = SlideCanvas(slide, downsample=1)
        return canvas.read_region(0, 0, slide.width, slide.height)


def _open_image(path: Path) -> Image.Image:
    try:
        return Image.open(path)
    except Image.DecompressionBombError as error:
        raise SlideError(Problem(path, "is over the limit of 178 megapixels.", "Save it as a tiled TIFF.")) from error
