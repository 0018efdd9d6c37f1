"""Which reader opens a file."""

import logging
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from wsi_ipf.core.errors import SlideError
from wsi_ipf.pathology.slides.base import Slide, reading
from wsi_ipf.pathology.slides.settings import CziColour

IMAGE_SUFFIXES = frozenset({".png", ".jpg", ".jpeg"})
TIFF_SUFFIXES = frozenset({".svs", ".tif", ".tiff", ".btf", ".tf2", ".tf8", ".qptiff"})
SLIDE_SUFFIXES = TIFF_SUFFIXES | {".czi", ".zarr", ".ndpi", ".vms", ".vmu", ".mrxs", ".scn", ".bif", ".svslide", ".dcm"}

logging.getLogger("tifffile").addHandler(logging.NullHandler())  # what matters comes back as an error


def open_slide(path: Path, scene: int | None = None, czi_colour: CziColour = "displayed") -> Slide:
    """Open a slide of any supported format, or one scene of a CZI file."""
    if not path.exists():
        raise SlideError(f"{path}: no such file. Check the path.")
    with ExitStack() as resources, reading(path):
        slide = _open(path, resources, scene)
        slide.resources = resources.pop_all()
    return slide


def _open(path: Path, resources: ExitStack, scene: int | None) -> Slide:
    # Each reader is imported on demand, as together they take a second to load.
    suffix = path.suffix.lower()
    if suffix == ".czi":
        from wsi_ipf.pathology.slides import czi_reader

        return czi_reader.open_slide(path, resources, scene)
    if scene is not None:
        raise SlideError(f"{path}: only CZI files have scenes. Leave `scene` empty.")
    if path.is_dir():
        if suffix != ".zarr":
            raise SlideError(f"{path}: is a folder. Name a slide file.")
        from wsi_ipf.pathology.slides import zarr_reader

        return zarr_reader.open_slide(path)
    if suffix in IMAGE_SUFFIXES:
        from wsi_ipf.pathology.slides import image_reader

        return image_reader.open_slide(path)
    from wsi_ipf.pathology.slides import openslide_reader, tiff_reader

    vendor = openslide_reader.detect(path)
    if vendor in ("aperio", "generic-tiff") or (vendor is None and suffix in TIFF_SUFFIXES):
        return tiff_reader.open_slide(path, resources)
    if vendor is None:
        known = " ".join(sorted(SLIDE_SUFFIXES | IMAGE_SUFFIXES))
        raise SlideError(f"{path}: is corrupt, or not a slide in a supported format ({known}).")
    return openslide_reader.open_slide(path, resources)


def slide_info(path: Path | str) -> dict[str, Any]:
    """A slide's format, size in pixels, microns per pixel (None if not recorded), levels and scenes."""
    with open_slide(Path(path)) as slide:
        return {
            "format": slide.format,
            "width": slide.width,
            "height": slide.height,
            "mpp": slide.mpp,
            "levels": [{"width": x.width, "height": x.height, "downsample": x.downsample} for x in slide.levels],
            "scenes": [{"scene": number, **box._asdict()} for number, box in slide.scenes.items()],
            "unusable": slide.unusable,
        }
