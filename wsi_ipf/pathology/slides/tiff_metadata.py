"""What the TIFF dialects other than OME say of pixel size and fluorescence."""

import re
from typing import Any

from defusedxml import ElementTree

from wsi_ipf.pathology.slides.base import MICRONS_PER_UNIT, plausible_mpp
from wsi_ipf.pathology.slides.channels import Channel

MICRONS_PER_TIFF_UNIT = {2: 25_400.0, 3: 1e4, 4: 1e3, 5: 1.0}
FINEST_PRINT_MPP = 10.0  # 2,400 dpi: anything coarser in the resolution tags was written for a printer
NDPI_FILTER_SET = 65434


def recorded_mpp(tiff: Any, page: Any) -> float | None:
    if tiff.is_svs:
        found = re.match(r"\d+[.,]?\d*(?:[eE][-+]?\d+)?", _aperio_fields(page.description).get("MPP", ""))
        return plausible_mpp(found[0].replace(",", ".") if found else None, None)
    # ImageJ keeps its unit in the description, where it writes µ as an escape.
    unit = str((tiff.imagej_metadata or {}).get("unit", "")).lower().replace("\\u00b5", "µ").replace("\\u03bc", "µ")
    microns = MICRONS_PER_UNIT.get(unit) or MICRONS_PER_TIFF_UNIT.get(page.resolutionunit, 0)
    if "XResolution" not in page.tags:
        return None
    mpp = plausible_mpp(*(microns / per_unit if per_unit else None for per_unit in page.resolution))
    return mpp if mpp and (mpp < FINEST_PRINT_MPP or microns <= MICRONS_PER_UNIT["mm"]) else None


def declared_channels(tiff: Any) -> list[Channel]:
    page = tiff.pages.first
    if tiff.is_svs:
        fields = {name.replace(" ", ""): value for name, value in _aperio_fields(page.description).items()}
        return [Channel.of(fields | {"Fluor": fields.get("Dye"), "Name": None})]
    if tiff.is_qpi:
        return [_qptiff_channel(page)]
    if tiff.is_scn:
        return _leica_channels(page.description)
    if tiff.is_ndpi:
        return [Channel(dye=str(page.tags.valueof(NDPI_FILTER_SET, "")).strip())]
    imagej = tiff.imagej_metadata or {}
    if imagej.get("channels", 1) > 1:
        return [Channel(name=label.strip()) for label in imagej.get("Labels", [])]
    return []


def _aperio_fields(description: str) -> dict[str, str]:
    """The first of each: a resized copy keeps its source's fields after its own."""
    pairs = (field.partition("=") for field in reversed(description.split("|")[1:]))
    return {name.strip(): value.strip() for name, _, value in pairs}


def _qptiff_channel(page: Any) -> Channel:
    if page.samplesperpixel == 1:  # brightfield is always written as RGB
        return Channel(contrast="fluorescence")
    mode = re.search(r"(?:Mode|Type)>([^<]*(?:Brightfield|Fluoresc)[^<]*)<", page.description, re.IGNORECASE)
    name = re.search(r"<Name>([^<]*)<", page.description)
    return Channel(name=name[1] if name else "", contrast=mode[1] if mode else "")


def _leica_channels(xml: str) -> list[Channel]:
    """Of the scans, unless one is brightfield: OpenSlide then reads that. The macro image is always brightfield."""
    channels = []
    for collection in ElementTree.fromstring(xml).iterfind("{*}collection"):
        for image in collection.iterfind("{*}image"):
            view = image.find("{*}view")
            if view is None or any(view.get(size) != collection.get(size) for size in ("sizeX", "sizeY")):
                channels.append(Channel(illumination=image.findtext(".//{*}illuminationSource", "")))
    return channels if all(channel.fluorescent for channel in channels) else []
