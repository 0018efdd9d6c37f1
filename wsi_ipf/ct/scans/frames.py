"""The frames of an enhanced or legacy converted multi-frame file, each presented as a single-frame slice."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

import pydicom
from pydicom import Dataset, FileDataset, FileMetaDataset, uid
from pydicom.encaps import encapsulate, generate_frames
from pydicom.pixels.utils import get_expected_length

SHARED, PER_FRAME = "SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"
# The functional groups that hold what a single-frame file has as plain tags. Later ones override earlier ones.
GROUPS = (
    "UnassignedSharedConvertedAttributesSequence",
    "UnassignedPerFrameConvertedAttributesSequence",
    "CTImageFrameTypeSequence",
    "CTReconstructionSequence",
    "CTXRayDetailsSequence",
    "FrameContentSequence",
    "IrradiationEventIdentificationSequence",
    "PixelMeasuresSequence",
    "PixelValueTransformationSequence",
    "PlaneOrientationSequence",
    "PlanePositionSequence",
)
SINGLE_FRAME_NAMES = {
    "FrameType": "ImageType",
    "FrameAcquisitionNumber": "AcquisitionNumber",
    "FrameAcquisitionDateTime": "AcquisitionDateTime",
    "TemporalPositionIndex": "TemporalPositionIdentifier",
}
PIXEL_TAGS = (
    *("Rows", "Columns", "SamplesPerPixel", "PhotometricInterpretation", "PixelRepresentation"),
    *("BitsAllocated", "BitsStored", "HighBit", "RescaleSlope", "RescaleIntercept"),
)


class MultiFrameFile:
    """A file whose pixel data is read once, when the first of its frames is needed."""

    def __init__(self, path: str) -> None:
        self.path = path

    @cached_property
    def encoded_frames(self) -> list[bytes]:
        """Return the pixel data of each frame, as a single-frame file would store it."""
        whole = pydicom.dcmread(self.path, force=True)
        count = len(whole[PER_FRAME].value)
        if whole["PixelData"].is_undefined_length:
            frames = [encapsulate([frame]) for frame in generate_frames(whole.PixelData, number_of_frames=count)]
        else:
            size = get_expected_length(whole) // count
            frames = [whole.PixelData[start : start + size] for start in range(0, count * size, size)]
        if len(frames) != count:
            raise EOFError
        return frames


class Frame(FileDataset):
    """The header of one frame, with the file's tags and those of the frame's functional groups at its top level."""

    source: MultiFrameFile
    number: int

    @contextmanager
    def as_file(self) -> Iterator[Path]:
        """Yield a temporary single-frame file, which holds the frame's pixels and no identifier.

        GDCM decodes every compression, but applies one rescale to all the frames of a file.
        """
        single = Dataset({self[name].tag: self[name] for name in PIXEL_TAGS if name in self})
        single.SOPClassUID = uid.CTImageStorage
        single.SOPInstanceUID = uid.generate_uid()
        single.PixelData = self.source.encoded_frames[self.number]
        single.file_meta = FileMetaDataset()
        single.file_meta.TransferSyntaxUID = self.file_meta.get("TransferSyntaxUID") or uid.ImplicitVRLittleEndian
        with TemporaryDirectory() as folder:
            path = Path(folder) / "frame.dcm"
            single.save_as(path, enforce_file_format=True)
            yield path


def frames_of(image: FileDataset) -> list[Frame]:
    """Return a header for each frame of a file that has per-frame functional groups."""
    source = MultiFrameFile(str(image.filename))
    common = Dataset({tag: image[tag] for tag in image.keys() if not tag.is_private})  # noqa: SIM118 - it yields values
    for name in (SHARED, PER_FRAME, "NumberOfFrames"):
        common.pop(name, None)
    for groups in image.get(SHARED) or ():
        common.update(_flattened(groups))
    frames = []
    for number, groups in enumerate(image[PER_FRAME].value):
        tags = Dataset({**common, **_flattened(groups)})
        frame = Frame(source.path, tags, file_meta=image.file_meta)
        frame.source = source
        frame.number = number
        frames.append(frame)
    return frames


def _flattened(groups: Dataset) -> Dataset:
    """Return the tags inside these functional groups, under the names that a single-frame file gives them."""
    tags = Dataset()
    for group in GROUPS:
        for item in groups.get(group) or ():
            tags.update(item)
    for name, single_frame_name in SINGLE_FRAME_NAMES.items():
        if name in tags:
            setattr(tags, single_frame_name, tags[name].value)
    return tags
