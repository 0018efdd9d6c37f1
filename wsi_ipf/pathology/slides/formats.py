"""Open a slide with the reader for its format.

A reader is a module of this folder with `load(request: OpenRequest) -> Slide`, and a line in `READERS_BY_SUFFIX`.
"""

import logging
import os
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from wsi_ipf.core.errors import Problem, SlideError
from wsi_ipf.pathology.slides.base import DECODER_ERRORS, OpenRequest, Slide, damaged_file_error, translate_read_errors
from wsi_ipf.pathology.slides.level_check import require_matching_levels
from wsi_ipf.pathology.slides.settings import CziColour

IMAGE_SUFFIXES = frozenset({".png", ".jpg", ".jpeg"})
PLAIN_TIFF_SUFFIXES = frozenset({".tif", ".tiff"})
TIFF_SUFFIXES = PLAIN_TIFF_SUFFIXES | {".svs", ".btf", ".tf2", ".tf8", ".qptiff", ".scn", ".bif", ".ndpi"}
# Readers are imported on demand, as together they take a second to load.
READERS_BY_SUFFIX = {
    ".czi": "czi_reader",
    ".dcm": "dicom_reader",
    ".zarr": "zarr_reader",
    **dict.fromkeys(IMAGE_SUFFIXES, "image_reader"),
    **dict.fromkeys(TIFF_SUFFIXES, "tiff_reader"),
    **dict.fromkeys((".vms", ".vmu", ".mrxs", ".svslide"), "openslide_reader"),
}
# By the vendor that OpenSlide detects, for a file whose suffix is missing or may mislead.
READERS_BY_VENDOR = {
    "dicom": "dicom_reader",
    "zeiss": "czi_reader",
    "aperio": "tiff_reader",
    "generic-tiff": "tiff_reader",
}
SLIDE_SUFFIXES = frozenset(READERS_BY_SUFFIX) - IMAGE_SUFFIXES
FORMATS_WITH_SCENES = ("czi", "ome-tiff", "ome-zarr")
DICOM_PREAMBLE_BYTES = 128
MAX_TIFF_PATCH_PX = 1024  # a larger TIFF without a pixel size is more likely a slide that has lost it

# The files whose levels were found to match. Tiling opens each slide twice, and need not check it twice.
_checked_files: set[tuple[int | None, ...]] = set()

logging.getLogger("tifffile").addHandler(logging.NullHandler())  # whatever matters comes back as an error


def open_slide(path: Path, scene: int | None = None, czi_colour: CziColour = "displayed") -> Slide:
    """Open a slide of any supported format.

    Args:
        path: A slide file, an OME-Zarr folder, or a folder that holds one DICOM slide.
        scene: The only scene to show, or None for all.
        czi_colour: Whether a CZI is read as ZEN displays it, or as the camera stored it.

    Returns:
        The slide, for use in a `with` block. One that can be described but not tiled has an `unusable_reason`.

    Raises:
        SlideError: If the file is missing, damaged or unsupported, lacks that scene, or has levels that disagree.
    """
    if not path.exists():
        raise SlideError(Problem(path, "no such file.", "Check the path."))
    with ExitStack() as resources, translate_read_errors(path):
        reader = import_module(f"{__package__}.{_choose_reader(path)}")
        slide: Slide = reader.load(OpenRequest(path, scene, czi_colour, resources))
        if scene is not None and not slide.scenes and slide.format not in FORMATS_WITH_SCENES:
            raise SlideError(Problem(path, "has no scenes to choose from.", "Leave `scene` empty."))
        if not slide.unusable_reason and not slide.has_large_tiles:
            _check_levels_once(slide)
        slide.resources = resources.pop_all()
    return slide


def slide_info(path: Path | str) -> dict[str, Any]:
    """Describe a slide, as `wsi-ipf info` does.

    Args:
        path: A slide file, an OME-Zarr folder, or a folder that holds one DICOM slide.

    Returns:
        A dict with these keys:

        - `format`: such as "aperio" or "czi".
        - `width` and `height`: in full-resolution pixels.
        - `mpp`: microns per pixel, or None if the file does not record it.
        - `levels`: each level's `width`, `height` and `downsample`.
        - `scenes`: each scene's number as `scene`, and its `x`, `y`, `width` and `height`.
        - `unusable`: why the slide cannot be tiled, or None if it can.

    Raises:
        SlideError: If the file is missing, damaged or unsupported, or its pyramid levels disagree.

    Example:
        >>> info = wsi_ipf.slide_info("biopsy.svs")
        >>> width_um = info["width"] * info["mpp"]
    """
    with open_slide(Path(path)) as slide:
        if slide.has_large_tiles and not slide.unusable_reason:
            require_matching_levels(slide)
        return {
            "format": slide.format,
            "width": slide.width,
            "height": slide.height,
            "mpp": slide.mpp,
            "levels": [
                {"width": level.width, "height": level.height, "downsample": level.downsample} for level in slide.levels
            ],
            "scenes": [{"scene": scene, **box._asdict()} for scene, box in slide.scenes.items()],
            "unusable": str(slide.unusable_reason) if slide.unusable_reason else None,
        }


def is_dicom_slide(path: Path) -> bool:
    """Return whether a file is part of a DICOM slide. Archives name those by a number or a UID, without a suffix."""
    if path.suffix.lower() in READERS_BY_SUFFIX:
        return path.suffix.lower() == ".dcm"
    if not (os.access(path, os.R_OK) and path.is_file()):
        return False
    with path.open("rb") as file:
        if file.read(DICOM_PREAMBLE_BYTES + 4)[DICOM_PREAMBLE_BYTES:] != b"DICM":
            return False
    from wsi_ipf.pathology.slides.dicom_reader import has_slide_sop_class

    return has_slide_sop_class(path)


def is_tiff_patch_set(paths: Sequence[Path]) -> bool:
    """Return whether these are several ready-made patches, some of them TIFF files, with no slide among them.

    Such a TIFF is one small image that has no tiles and no pixel size. A damaged file counts neither way.
    """
    candidates = [path for path in paths if path.suffix.lower() not in IMAGE_SUFFIXES]
    if len(paths) < 2 or not candidates:
        return False
    if any(path.suffix.lower() not in PLAIN_TIFF_SUFFIXES for path in candidates):
        return False
    from wsi_ipf.pathology.slides.tiff_reader import is_tiff_patch

    has_tiff_patch = False
    for path in candidates:
        with suppress(*DECODER_ERRORS):
            if not is_tiff_patch(path, MAX_TIFF_PATCH_PX):
                return False
            has_tiff_patch = True
    return has_tiff_patch


def _choose_reader(path: Path) -> str:
    """Return the name of the reader's module, by the suffix and, where that leaves doubt, by the contents."""
    suffix = path.suffix.lower()
    if path.is_dir():
        return "zarr_reader" if suffix == ".zarr" else "dicom_reader"
    reader = READERS_BY_SUFFIX.get(suffix)
    if reader in (None, "openslide_reader", "tiff_reader"):
        from wsi_ipf.pathology.slides.openslide_reader import detect_vendor

        vendor = detect_vendor(path)
        if vendor in READERS_BY_VENDOR:
            return READERS_BY_VENDOR[vendor]
        if vendor:
            return reader or "openslide_reader"
    if reader == "openslide_reader":
        raise damaged_file_error(path, f"it is not a {suffix} slide, or the files that belong beside it are missing")
    if reader is None:
        suffixes = " ".join(sorted(READERS_BY_SUFFIX))
        raise SlideError(Problem(path, f"is not a slide in a supported format ({suffixes})."))
    return reader


def _check_levels_once(slide: Slide) -> None:
    """Check that the levels match, unless this process has already done so for the same, unchanged file."""
    stat = slide.path.stat()
    file_key = (stat.st_dev, stat.st_ino, stat.st_size, stat.st_ctime_ns, slide.scene)
    if file_key in _checked_files:
        return
    require_matching_levels(slide)
    if slide.path.is_file() and not slide.identity:  # if a slide has many files, any of them could change
        _checked_files.add(file_key)
