"""Read pixel sizes and channel descriptions from OME-XML and TIFF tags, and detect fluorescence."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self
from xml.etree.ElementTree import Element

import numpy as np
from defusedxml import ElementTree

from wsi_ipf.pathology.slides.base import (
    MICRONS_PER_UNIT,
    fluorescence_message,
    multiple_planes_message,
    not_brightfield_message,
    parse_mpp,
)

# What a channel's fields may say.
BRIGHTFIELD = re.compile(
    r"bright|transmi|^(tl|bf|rgb|he)\b|\bh ?(&|and|\+|/) ?e\b|ha?ematox|eosin|trichrome|masson|gieson|giemsa|movat"
    r"|sirius|\b(dab|pas|evg|ihc)\b",
    re.IGNORECASE,
)
PRIMARY_COLOUR = re.compile(r"^(red|green|blue|r|g|b)$", re.IGNORECASE)
NO_DYE = re.compile(r"(none|no ?dye|n/?a|null|unknown|undefined|empty|\W*)$", re.IGNORECASE)
FLUORESCENCE = re.compile(r"fluoresc|confocal|multiphoton|tirf", re.IGNORECASE)
COMMON_DYES = re.compile(
    r"\b(dapi|hoechst|fitc|tritc|cy ?[2357]|e?[gyrc]fp|mcherry|alexa|af ?\d{3}|opal|texas ?red|rhodamine)(?![a-z])",
    re.IGNORECASE,
)

# TIFF tags.
MICRONS_PER_TIFF_UNIT = {2: 25_400.0, 3: 1e4, 4: 1e3, 5: 1.0}  # by ResolutionUnit: inch, cm, mm and µm
FINEST_PRINT_MPP = 10.0  # 2,400 dpi: anything coarser in the resolution tags was written for a printer
NDPI_FILTER_SET_TAG = 65434


@dataclass(frozen=True)
class ChannelMetadata:
    """What a file declares about one channel. A field that it leaves out is empty."""

    name: str = ""
    contrast: str = ""
    illumination: str = ""
    acquisition: str = ""
    dye: str = ""
    has_wavelength: bool = False

    @classmethod
    def from_fields(cls, fields: Mapping[str, str | None]) -> Self:
        """Describe a channel by the fields that OME-XML and CZI share."""

        def text(key: str) -> str:
            return (fields.get(key) or "").strip()

        return cls(
            name=text("Name"),
            contrast=text("ContrastMethod"),
            illumination=text("IlluminationType"),
            acquisition=text("AcquisitionMode"),
            dye=text("Fluor"),
            has_wavelength=any(float(fields.get(f"{kind}Wavelength") or 0) for kind in ("Emission", "Excitation")),
        )

    @property
    def is_fluorescent(self) -> bool:
        """Whether the fields show that this is a fluorescence channel."""
        # The most reliable field decides: Zeiss names a "dye" for brightfield too, and Bio-Formats copies it.
        for field in (self.contrast, self.illumination, self.acquisition, self.dye):
            if FLUORESCENCE.search(field):
                return True
            if _means_brightfield(field):
                return False
        if not NO_DYE.match(self.dye) or COMMON_DYES.search(self.name):
            return True
        return self.has_wavelength and not BRIGHTFIELD.search(self.name)

    @property
    def is_declared_brightfield(self) -> bool:
        """Whether any field names brightfield, a histological stain or a primary colour."""
        return any(map(_means_brightfield, (self.contrast, self.illumination, self.acquisition, self.dye, self.name)))


def _means_brightfield(field: str) -> bool:
    return bool(BRIGHTFIELD.search(field) or PRIMARY_COLOUR.search(field))


def find_unusable_reason(
    sizes: Mapping[str, int], dtype: np.dtype[Any], channels: Sequence[ChannelMetadata]
) -> str | None:
    """Return why an image is not one plane of brightfield RGB, by what its file declares, or None if it is.

    Args:
        sizes: The length of each axis. S counts the samples of a colour image, and C channels that need not be colours.
        dtype: The type of a sample.
        channels: What the file says of its channels, if anything.
    """
    if has_fluorescence(channels):
        return fluorescence_message()
    if reason := find_multiple_planes(sizes, plane_axes="XYSC"):
        return reason
    sample_count = sizes.get("S", 1)
    channel_count = sizes.get("C", 1)
    if (sample_count, channel_count) not in ((3, 1), (4, 1), (1, 3)):
        total = sample_count * channel_count
        return not_brightfield_message("grey levels" if total == 1 else f"{total} channels")
    if dtype.kind != "u" or dtype.itemsize > 2:
        return not_brightfield_message(f"{dtype} pixels")
    if channel_count == 3 and dtype.itemsize == 2 and not any(channel.is_declared_brightfield for channel in channels):
        return not_brightfield_message("three 16-bit channels that are not declared as brightfield")
    return None


def has_fluorescence(channels: Iterable[ChannelMetadata]) -> bool:
    """Return whether any of the channels is fluorescent."""
    return any(channel.is_fluorescent for channel in channels)


def find_multiple_planes(sizes: Mapping[str, int], plane_axes: str) -> str | None:
    """Return the reason for refusing an image that extends along any axis but `plane_axes`, or else None."""
    for axis, size in sizes.items():
        if axis not in plane_axes and size > 1:
            return multiple_planes_message(axis, size)
    return None


class OmeImage(NamedTuple):
    """What OME-XML says of one image."""

    name: str
    size: tuple[int, int]  # width and height
    mpp: float | None
    states_pixel_size: bool  # true even if the size is absurd, so that `mpp` is None
    channels: list[ChannelMetadata]


def parse_ome_xml(xml: str | bytes) -> list[OmeImage]:
    """Return the images that the OME-XML of an OME-TIFF or an OME-Zarr describes, in its order."""
    return [
        OmeImage(
            name=image.get("Name", ""),
            size=(int(pixels.attrib["SizeX"]), int(pixels.attrib["SizeY"])),
            mpp=parse_mpp(_physical_size_um(pixels, "X"), _physical_size_um(pixels, "Y")),
            states_pixel_size="PhysicalSizeX" in pixels.attrib,
            channels=[ChannelMetadata.from_fields(channel.attrib) for channel in pixels.iterfind("{*}Channel")],
        )
        for image in ElementTree.fromstring(xml).iterfind("{*}Image")
        for pixels in image.iterfind("{*}Pixels")
    ]


def _physical_size_um(pixels: Element, axis: str) -> float:
    """Return a pixel's size along an axis, or 0 if it is missing or its unit is unknown."""
    unit = pixels.get(f"PhysicalSize{axis}Unit", "µm")
    return float(pixels.get(f"PhysicalSize{axis}", 0)) * MICRONS_PER_UNIT.get(unit, 0)


def read_tiff_mpp(tiff: Any, page: Any) -> float | None:
    """Return a TIFF page's microns per pixel, from Aperio's description or the resolution tags, or else None."""
    if tiff.is_svs:
        number = re.match(r"\d+[.,]?\d*(?:[eE][-+]?\d+)?", _parse_aperio_fields(page.description).get("MPP", ""))
        return parse_mpp(number[0].replace(",", ".")) if number else None
    # ImageJ keeps its unit in the description, where it writes µ as an escape.
    imagej_unit = str((tiff.imagej_metadata or {}).get("unit", "")).lower()
    imagej_unit = imagej_unit.replace("\\u00b5", "µ").replace("\\u03bc", "µ")
    unit_um = MICRONS_PER_UNIT.get(imagej_unit) or MICRONS_PER_TIFF_UNIT.get(page.resolutionunit, 0)
    if "XResolution" not in page.tags:
        return None
    mpp_x, mpp_y = (unit_um / px_per_unit if px_per_unit else None for px_per_unit in page.resolution)
    mpp = parse_mpp(mpp_x, mpp_y)
    if mpp is None:
        return None
    is_print_resolution = mpp >= FINEST_PRINT_MPP and unit_um > MICRONS_PER_UNIT["mm"]
    return None if is_print_resolution else mpp


def read_tiff_channels(tiff: Any) -> list[ChannelMetadata]:
    """Return what an Aperio, QPTIFF, Leica, Hamamatsu or ImageJ file says of its channels. Others give no channels."""
    page = tiff.pages.first
    if tiff.is_svs:
        fields = {name.replace(" ", ""): value for name, value in _parse_aperio_fields(page.description).items()}
        return [ChannelMetadata.from_fields(fields | {"Fluor": fields.get("Dye"), "Name": None})]
    if tiff.is_qpi:
        return [_read_qptiff_channel(page)]
    if tiff.is_scn:
        return _read_leica_channels(page.description)
    if tiff.is_ndpi:
        filter_set = str(page.tags.valueof(NDPI_FILTER_SET_TAG, ""))
        return [ChannelMetadata(dye=filter_set.strip())]
    imagej = tiff.imagej_metadata or {}
    if imagej.get("channels", 1) > 1:
        return [ChannelMetadata(name=label.strip()) for label in imagej.get("Labels", [])]
    return []


def _parse_aperio_fields(description: str) -> dict[str, str]:
    """Return the first value of each field, as a resized copy keeps its source's fields after its own."""
    pairs = (field.partition("=") for field in reversed(description.split("|")[1:]))
    return {name.strip(): value.strip() for name, _, value in pairs}


def _read_qptiff_channel(page: Any) -> ChannelMetadata:
    if page.samplesperpixel == 1:  # brightfield is always written as RGB
        return ChannelMetadata(contrast="fluorescence")
    mode = re.search(r"(?:Mode|Type)>([^<]*(?:Brightfield|Fluoresc)[^<]*)<", page.description, re.IGNORECASE)
    name = re.search(r"<Name>([^<]*)<", page.description)
    return ChannelMetadata(name=name[1] if name else "", contrast=mode[1] if mode else "")


def _read_leica_channels(xml: str) -> list[ChannelMetadata]:
    """Return a channel for each scan, or none if any scan is brightfield, as OpenSlide then reads that one.

    The macro image, which covers the whole collection, is always brightfield and does not count.
    """
    channels = []
    for collection in ElementTree.fromstring(xml).iterfind("{*}collection"):
        for image in collection.iterfind("{*}image"):
            view = image.find("{*}view")
            is_macro = view is not None and all(view.get(size) == collection.get(size) for size in ("sizeX", "sizeY"))
            if not is_macro:
                channels.append(ChannelMetadata(illumination=image.findtext(".//{*}illuminationSource", "")))
    return channels if all(channel.is_fluorescent for channel in channels) else []
