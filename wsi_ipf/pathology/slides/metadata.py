"""Read pixel sizes and channel descriptions from OME-XML and TIFF tags, and detect fluorescence."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self
from xml.etree.ElementTree import Element

import numpy as np
from defusedxml import ElementTree

from wsi_ipf.pathology.slides.base import MICRONS_PER_UNIT, multiple_planes_message, not_brightfield_message, parse_mpp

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

MICRONS_PER_TIFF_UNIT = {2: 25_400.0, 3: 1e4, 4: 1e3, 5: 1.0}
FINEST_PRINT_MPP = 10.0  # 2,400 dpi: anything coarser in the resolution tags was written for a printer
NDPI_FILTER_SET = 65434


@dataclass(frozen=True)
class ChannelMetadata:
    name: str = ""
    contrast: str = ""
    illumination: str = ""
    acquisition: str = ""
    dye: str = ""
    has_wavelength: bool = False

    @classmethod
    def from_fields(cls, fields: Mapping[str, str | None]) -> Self:
        """From the fields that OME and CZI share."""
        texts = ("Name", "ContrastMethod", "IlluminationType", "AcquisitionMode", "Fluor")
        name, contrast, illumination, acquisition, dye = ((fields.get(key) or "").strip() for key in texts)
        has_wavelength = any(float(fields.get(f"{kind}Wavelength") or 0) for kind in ("Emission", "Excitation"))
        return cls(name, contrast, illumination, acquisition, dye, has_wavelength)

    @property
    def is_fluorescent(self) -> bool:
        # The surest field decides: Zeiss names a "dye" for brightfield too, and Bio-Formats copies it.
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
        return any(map(_means_brightfield, (self.contrast, self.illumination, self.acquisition, self.dye, self.name)))


def _means_brightfield(field: str) -> bool:
    return bool(BRIGHTFIELD.search(field) or PRIMARY_COLOUR.search(field))


def find_unusable_reason(
    sizes: Mapping[str, int], dtype: np.dtype[Any], channels: Sequence[ChannelMetadata]
) -> str | None:
    """`sizes` is by axis: S for the samples of a colour image, C for channels that need not be colours."""
    if any(channel.is_fluorescent for channel in channels):
        return not_brightfield_message("a fluorescence channel")
    samples, count = sizes.get("S", 1), sizes.get("C", 1)
    for axis, size in sizes.items():
        if axis not in "XYSC" and size > 1:
            return multiple_planes_message(axis, size)
    if (samples, count) not in ((3, 1), (4, 1), (1, 3)):
        return not_brightfield_message("grey levels" if samples * count == 1 else f"{samples * count} channels")
    if dtype.kind != "u" or dtype.itemsize > 2:
        return not_brightfield_message(f"{dtype} pixels")
    if count == 3 and dtype.itemsize == 2 and not any(channel.is_declared_brightfield for channel in channels):
        return not_brightfield_message("three 16-bit channels that are not declared as brightfield")
    return None


class OmeImage(NamedTuple):
    name: str
    size: tuple[int, int]
    mpp: float | None
    states_pixel_size: bool  # though perhaps an absurd one
    channels: list[ChannelMetadata]


def parse_ome_xml(xml: str | bytes) -> list[OmeImage]:
    return [
        OmeImage(
            image.get("Name", ""),
            (int(pixels.attrib["SizeX"]), int(pixels.attrib["SizeY"])),
            parse_mpp(_microns(pixels, "X"), _microns(pixels, "Y")),
            "PhysicalSizeX" in pixels.attrib,
            [ChannelMetadata.from_fields(channel.attrib) for channel in pixels.iterfind("{*}Channel")],
        )
        for image in ElementTree.fromstring(xml).iterfind("{*}Image")
        for pixels in image.iterfind("{*}Pixels")
    ]


def _microns(pixels: Element, axis: str) -> float:
    unit = pixels.get(f"PhysicalSize{axis}Unit", "µm")
    return float(pixels.get(f"PhysicalSize{axis}", 0)) * MICRONS_PER_UNIT.get(unit, 0)


def read_tiff_mpp(tiff: Any, page: Any) -> float | None:
    if tiff.is_svs:
        found = re.match(r"\d+[.,]?\d*(?:[eE][-+]?\d+)?", _aperio_fields(page.description).get("MPP", ""))
        return parse_mpp(found[0].replace(",", ".") if found else None, None)
    # ImageJ keeps its unit in the description, where it writes µ as an escape.
    unit = str((tiff.imagej_metadata or {}).get("unit", "")).lower().replace("\\u00b5", "µ").replace("\\u03bc", "µ")
    microns = MICRONS_PER_UNIT.get(unit) or MICRONS_PER_TIFF_UNIT.get(page.resolutionunit, 0)
    if "XResolution" not in page.tags:
        return None
    mpp = parse_mpp(*(microns / per_unit if per_unit else None for per_unit in page.resolution))
    return mpp if mpp and (mpp < FINEST_PRINT_MPP or microns <= MICRONS_PER_UNIT["mm"]) else None


def read_tiff_channels(tiff: Any) -> list[ChannelMetadata]:
    page = tiff.pages.first
    if tiff.is_svs:
        fields = {name.replace(" ", ""): value for name, value in _aperio_fields(page.description).items()}
        return [ChannelMetadata.from_fields(fields | {"Fluor": fields.get("Dye"), "Name": None})]
    if tiff.is_qpi:
        return [_qptiff_channel(page)]
    if tiff.is_scn:
        return _leica_channels(page.description)
    if tiff.is_ndpi:
        return [ChannelMetadata(dye=str(page.tags.valueof(NDPI_FILTER_SET, "")).strip())]
    imagej = tiff.imagej_metadata or {}
    if imagej.get("channels", 1) > 1:
        return [ChannelMetadata(name=label.strip()) for label in imagej.get("Labels", [])]
    return []


def _aperio_fields(description: str) -> dict[str, str]:
    """The first of each: a resized copy keeps its source's fields after its own."""
    pairs = (field.partition("=") for field in reversed(description.split("|")[1:]))
    return {name.strip(): value.strip() for name, _, value in pairs}


def _qptiff_channel(page: Any) -> ChannelMetadata:
    if page.samplesperpixel == 1:  # brightfield is always written as RGB
        return ChannelMetadata(contrast="fluorescence")
    mode = re.search(r"(?:Mode|Type)>([^<]*(?:Brightfield|Fluoresc)[^<]*)<", page.description, re.IGNORECASE)
    name = re.search(r"<Name>([^<]*)<", page.description)
    return ChannelMetadata(name=name[1] if name else "", contrast=mode[1] if mode else "")


def _leica_channels(xml: str) -> list[ChannelMetadata]:
    """Of the scans, unless one is brightfield: OpenSlide then reads that. The macro image is always brightfield."""
    channels = []
    for collection in ElementTree.fromstring(xml).iterfind("{*}collection"):
        for image in collection.iterfind("{*}image"):
            view = image.find("{*}view")
            if view is None or any(view.get(size) != collection.get(size) for size in ("sizeX", "sizeY")):
                channels.append(ChannelMetadata(illumination=image.findtext(".//{*}illuminationSource", "")))
    return channels if all(channel.is_fluorescent for channel in channels) else []
