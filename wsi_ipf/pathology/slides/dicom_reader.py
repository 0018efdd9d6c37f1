"""Read DICOM slides. OpenSlide decodes the pixels, and the headers correct what it gets wrong."""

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
    fluorescence_message,
    level_downsample,
    multiple_planes_message,
    not_brightfield_message,
)
from wsi_ipf.pathology.slides.openslide_reader import LevelCorrection

EPIFLUORESCENCE_CODE = "111743"
PIXEL_DATA_HEADER_BYTES = 12


class DicomInstance(NamedTuple):
    """One file of a series: a level of the pyramid, or a label or overview image."""

    path: Path
    header: pydicom.Dataset
    pixel_data_offset: int

    @property
    def size(self) -> tuple[int, int]:
        """The width and height of the whole image."""
        return self.header.get("TotalPixelMatrixColumns", 0), self.header.get("TotalPixelMatrixRows", 0)

    @property
    def spacing(self) -> float | None:
        """The pixel spacing in millimetres, or None if the header has none."""
        for group in self.header.get("SharedFunctionalGroupsSequence", []):
            for measures in group.get("PixelMeasuresSequence", []):
                spacings = measures.get("PixelSpacing") or [0]
                return float(spacings[0]) or None
        return None


def load(request: OpenRequest) -> Slide:
    """Open a DICOM slide by any one of its files, or by a folder that holds no other slide."""
    levels = [instance for instance in _read_series(request.path) if "VOLUME" in instance.header.get("ImageType", [])]
    if not levels:
        cause = "its series holds only label or overview images."
        raise SlideError(Problem(request.path, cause, "Copy all of its files."))
    finest = max(levels, key=lambda level: level.size)
    if reason := _find_unusable_reason(finest, levels):
        raise SlideError(Problem(request.path, f"{reason}."))
    corrections = {level.size: _find_correction(level, finest) for level in levels}
    file_path = finest.path if request.path.is_dir() else request.path
    slide = openslide_reader.load(replace(request, path=file_path), corrections)
    return replace(slide, path=request.path)


def has_slide_sop_class(path: Path) -> bool:
    """Return whether a DICOM file says that it belongs to a slide, even if the rest of it is damaged."""
    try:
        return _is_slide(read_file_meta_info(path))
    except (*DECODER_ERRORS, BytesLengthException):
        return False


def _is_slide(file_meta: pydicom.Dataset) -> bool:
    return bool(file_meta.get("MediaStorageSOPClassUID") == uid.VLWholeSlideMicroscopyImageStorage)


def _read_series(path: Path) -> list[DicomInstance]:
    """Return all instances of the slide that a file belongs to, or of the only slide in a folder."""
    if path.is_dir():
        files_by_series = _group_slide_files(path)
        if len(files_by_series) != 1:
            contents = f"the files of {len(files_by_series)} DICOM slides" if files_by_series else "no DICOM slide"
            cause = f"is a folder that holds {contents}."
            raise SlideError(Problem(path, cause, "Name a slide file.", kind=f"folder of {contents}"))
        (files,) = files_by_series.values()
    else:
        series_uid = _read_series_uid(path)
        if not series_uid:
            cause = "is a DICOM image, but not a whole slide."
            raise SlideError(Problem(path, cause, "For a CT scan, use `wsi-ipf ct`."))
        files = _group_slide_files(path.parent).get(series_uid, [path])
    return [_read_instance(file) for file in files]


def _group_slide_files(folder: Path) -> dict[str, list[Path]]:
    """Return a folder's DICOM slide files by series UID."""
    files_by_series: dict[str, list[Path]] = {}
    for path in sorted(folder.iterdir()):
        if not path.is_file():
            continue
        if series_uid := _cached_series_uid(path, path.stat().st_mtime_ns):
            files_by_series.setdefault(series_uid, []).append(path)
    return files_by_series


@lru_cache(10_000)  # a folder may hold a whole cohort, and is searched for each of its slides
def _cached_series_uid(path: Path, mtime_ns: int) -> str | None:
    """Return a slide file's series UID, or None for any other file. `mtime_ns` only keys the cache."""
    try:
        return _read_series_uid(path)
    except DECODER_ERRORS:
        return None  # OpenSlide skips a damaged file too


def _read_series_uid(path: Path) -> str | None:
    """Return a DICOM file's series UID, or None if it is not part of a slide."""
    header = _read_instance(path).header
    if not _is_slide(header.file_meta):
        return None
    if "Rows" not in header:
        raise EOFError("the file ends within its header")
    return str(header.get("SeriesInstanceUID"))


def _read_instance(path: Path) -> DicomInstance:
    if not is_dicom(path):
        raise ValueError("it has no DICOM header")
    with path.open("rb") as file:
        try:
            header = pydicom.dcmread(file, stop_before_pixels=True)
        except BytesLengthException as error:
            raise ValueError("its header is damaged") from error
        return DicomInstance(path, header, pixel_data_offset=file.tell())


def _find_unusable_reason(finest: DicomInstance, levels: list[DicomInstance]) -> str | None:
    """Return why the series is not one plane of brightfield RGB, or None if it is."""
    header = finest.header
    for optical_path in header.get("OpticalPathSequence", []):
        for code in optical_path.get("IlluminationTypeCodeSequence", []):
            if code.get("CodeValue") == EPIFLUORESCENCE_CODE or "fluoresc" in code.get("CodeMeaning", "").lower():
                return fluorescence_message()
    channel_count = header.get("NumberOfOpticalPaths") or 1
    if channel_count > 1:
        return not_brightfield_message(f"{channel_count} channels")
    if header.get("SamplesPerPixel") == 1:
        return not_brightfield_message("grey levels")
    # Focal planes lie in one file or in one each. The parts of a concatenation are one image.
    level_0_uids = {
        level.header.get("ConcatenationUID") or level.header.get("SOPInstanceUID")
        for level in levels
        if level.size == finest.size and level.spacing == finest.spacing
    }
    plane_count = len(level_0_uids) * (header.get("TotalPixelMatrixFocalPlanes") or 1)
    return multiple_planes_message("Z", plane_count) if plane_count > 1 else None


def _find_correction(level: DicomInstance, finest: DicomInstance) -> LevelCorrection:
    """Return a level's true downsample, and a colour conversion if its YCbCr JPEG frames are tagged as RGB."""
    downsample = _downsample_from_spacing(level, finest)
    if level.header.file_meta.get("TransferSyntaxUID") != uid.JPEGBaseline8Bit:
        return LevelCorrection(downsample)
    with level.path.open("rb") as file:
        file.seek(level.pixel_data_offset + PIXEL_DATA_HEADER_BYTES)
        frames = generate_frames(file, number_of_frames=int(level.header.get("NumberOfFrames", 1)))
        is_ycbcr = colour.is_ycbcr_jpeg(next(frames, b""))
    is_tagged_rgb = level.header.get("PhotometricInterpretation") == "RGB"
    if is_ycbcr is False and not is_tagged_rgb:
        raise UnsupportedLayoutError("JPEG frames of RGB that are tagged as YCbCr")
    if is_ycbcr and is_tagged_rgb:
        return LevelCorrection(downsample, recolour=colour.ycbcr_to_rgb)
    return LevelCorrection(downsample)


def _downsample_from_spacing(level: DicomInstance, finest: DicomInstance) -> float | None:
    """Return a level's downsample by its pixel spacing, or None if that does not tell.

    Philips pads each level to whole tiles, so its size misleads.
    """
    if level is finest or not (level.spacing and finest.spacing) or level.spacing <= finest.spacing:
        return None
    by_spacing = level.spacing / finest.spacing
    by_size = level_downsample(finest.size, level.size)
    if abs(by_spacing - round(by_spacing)) < 0.001 * by_spacing:
        return float(round(by_spacing))
    return by_size if abs(by_size / by_spacing - 1) < 0.01 else by_spacing  # spacings are written with few digits
