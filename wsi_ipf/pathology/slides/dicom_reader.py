"""A DICOM slide, by one of its files or by their folder. OpenSlide reads the pixels, and the headers correct it."""

from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import pydicom
from pydicom import uid
from pydicom.encaps import generate_frames
from pydicom.errors import BytesLengthException
from pydicom.filereader import read_file_meta_info
from pydicom.misc import is_dicom

from wsi_ipf.core.errors import Problem, SlideError
from wsi_ipf.pathology.slides import colour, openslide_reader
from wsi_ipf.pathology.slides.base import (
    DECODER_ERRORS,
    OpenRequest,
    Slide,
    UnsupportedLayoutError,
    integer_downsample,
    multiple_planes_message,
    not_brightfield_message,
)
from wsi_ipf.pathology.slides.openslide_reader import LevelCorrection

EPIFLUORESCENCE = "111743"
PIXEL_DATA_HEADER_BYTES = 12


class DicomInstance(NamedTuple):
    """One file: a level of the pyramid, or a photograph."""

    path: Path
    header: pydicom.Dataset
    pixels_at: int

    @property
    def size(self) -> tuple[int, int]:
        return self.header.get("TotalPixelMatrixColumns", 0), self.header.get("TotalPixelMatrixRows", 0)

    @property
    def spacing(self) -> float | None:
        for group in self.header.get("SharedFunctionalGroupsSequence", []):
            for measures in group.get("PixelMeasuresSequence", []):
                return float((measures.get("PixelSpacing") or [0])[0]) or None
        return None


def load(request: OpenRequest) -> Slide:
    levels = [instance for instance in _series(request.path) if "VOLUME" in instance.header.get("ImageType", [])]
    if not levels:
        raise SlideError(
            Problem(request.path, "its series holds only label or overview images.", "Copy all of its files.")
        )
    finest = max(levels, key=lambda level: level.size)
    if reason := _why_unusable(finest, levels):
        raise SlideError(Problem(request.path, f"{reason}."))
    corrections = {level.size: _correction(level, finest) for level in levels}
    first_file = finest.path if request.path.is_dir() else request.path
    return replace(openslide_reader.load(replace(request, path=first_file), corrections), path=request.path)


def has_slide_sop_class(path: Path) -> bool:
    """Return whether a DICOM file says that it belongs to a slide, even if the rest of it is damaged."""
    try:
        return _is_slide(read_file_meta_info(path))
    except (*DECODER_ERRORS, BytesLengthException):
        return False


def _is_slide(file_meta: pydicom.Dataset) -> bool:
    return bool(file_meta.get("MediaStorageSOPClassUID") == uid.VLWholeSlideMicroscopyImageStorage)


def _series(path: Path) -> list[DicomInstance]:
    if path.is_dir():
        by_series = _slides_in(path)
        if len(by_series) != 1:
            holds = f"the files of {len(by_series)} DICOM slides" if by_series else "no DICOM slide"
            raise SlideError(
                Problem(path, f"is a folder that holds {holds}.", "Name a slide file.", kind=f"folder of {holds}")
            )
        (files,) = by_series.values()
    elif series := _slide_series(_instance(path)):
        files = _slides_in(path.parent).get(series, [path])
    else:
        raise SlideError(Problem(path, "is a DICOM image, but not a whole slide.", "For a CT scan, use `wsi-ipf ct`."))
    return [_instance(file) for file in files]


def _slides_in(folder: Path) -> dict[str, list[Path]]:
    by_series: dict[str, list[Path]] = {}
    for path in sorted(folder.iterdir()):
        if path.is_file() and (series := _series_of_neighbour(path, path.stat().st_mtime_ns)):
            by_series.setdefault(series, []).append(path)
    return by_series


@lru_cache(10_000)  # a folder may hold a whole cohort, and is searched for each of its slides
def _series_of_neighbour(path: Path, modified: int) -> str | None:
    try:
        return _slide_series(_instance(path))
    except DECODER_ERRORS:
        return None  # OpenSlide passes over it too


def _instance(path: Path) -> DicomInstance:
    if not is_dicom(path):
        raise ValueError("it has no DICOM header")
    with path.open("rb") as file:
        try:
            return DicomInstance(path, pydicom.dcmread(file, stop_before_pixels=True), file.tell())
        except BytesLengthException as error:
            raise ValueError("its header is damaged") from error


def _slide_series(instance: DicomInstance) -> str | None:
    is_slide = _is_slide(instance.header.file_meta)
    if is_slide and "Rows" not in instance.header:
        raise EOFError("the file ends within its header")
    return str(instance.header.get("SeriesInstanceUID")) if is_slide else None


def _why_unusable(finest: DicomInstance, levels: list[DicomInstance]) -> str | None:
    header = finest.header
    for optical_path in header.get("OpticalPathSequence", []):
        for code in optical_path.get("IlluminationTypeCodeSequence", []):
            if code.get("CodeValue") == EPIFLUORESCENCE or "fluoresc" in code.get("CodeMeaning", "").lower():
                return not_brightfield_message("a fluorescence channel")
    if (paths := header.get("NumberOfOpticalPaths") or 1) > 1:
        return not_brightfield_message(f"{paths} channels")
    if header.get("SamplesPerPixel") == 1:
        return not_brightfield_message("grey levels")
    # Planes lie in one file or in one each. The parts of a concatenation are one plane.
    wholes = {
        level.header.get("ConcatenationUID") or level.header.get("SOPInstanceUID")
        for level in levels
        if level.size == finest.size and level.spacing == finest.spacing
    }
    if (planes := len(wholes) * (header.get("TotalPixelMatrixFocalPlanes") or 1)) > 1:
        return multiple_planes_message("Z", planes)
    return None


def _correction(level: DicomInstance, finest: DicomInstance) -> LevelCorrection:
    correction = LevelCorrection(_downsample(level, finest))
    if level.header.file_meta.get("TransferSyntaxUID") != uid.JPEGBaseline8Bit:
        return correction
    with level.path.open("rb") as file:
        file.seek(level.pixels_at + PIXEL_DATA_HEADER_BYTES)
        frames = generate_frames(file, number_of_frames=int(level.header.get("NumberOfFrames", 1)))
        is_ycbcr = colour.is_ycbcr_jpeg(next(frames, b""))
    tagged_rgb = level.header.get("PhotometricInterpretation") == "RGB"
    if is_ycbcr is False and not tagged_rgb:
        raise UnsupportedLayoutError("JPEG frames of RGB that are tagged as YCbCr")
    return correction._replace(recolour=colour.ycbcr_to_rgb) if is_ycbcr and tagged_rgb else correction


def _downsample(level: DicomInstance, finest: DicomInstance) -> float | None:
    """Philips pads each level to whole tiles, so its size misleads and only its pixel spacing tells."""
    if level is finest or not (level.spacing and finest.spacing) or level.spacing <= finest.spacing:
        return None
    ratio = level.spacing / finest.spacing
    by_size = integer_downsample(finest.size, level.size) or max(finest.size) / max(level.size)
    if abs(ratio - round(ratio)) < 0.001 * ratio:
        return float(round(ratio))
    return by_size if abs(by_size / ratio - 1) < 0.01 else ratio  # spacings are written with few digits
