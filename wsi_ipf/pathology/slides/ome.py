"""What OME-XML says of each image, for OME-TIFF and OME-Zarr alike."""

from typing import NamedTuple
from xml.etree.ElementTree import Element

from defusedxml import ElementTree

from wsi_ipf.pathology.slides.base import MICRONS_PER_UNIT, plausible_mpp
from wsi_ipf.pathology.slides.channels import Channel


class OmeImage(NamedTuple):
    name: str
    size: tuple[int, int]
    mpp: float | None
    states_pixel_size: bool  # though perhaps an absurd one
    channels: list[Channel]


def described_images(xml: str | bytes) -> list[OmeImage]:
    return [
        OmeImage(
            image.get("Name", ""),
            (int(pixels.attrib["SizeX"]), int(pixels.attrib["SizeY"])),
            plausible_mpp(_microns(pixels, "X"), _microns(pixels, "Y")),
            "PhysicalSizeX" in pixels.attrib,
            [Channel.of(channel.attrib) for channel in pixels.iterfind("{*}Channel")],
        )
        for image in ElementTree.fromstring(xml).iterfind("{*}Image")
        for pixels in image.iterfind("{*}Pixels")
    ]


def _microns(pixels: Element, axis: str) -> float:
    unit = pixels.get(f"PhysicalSize{axis}Unit", "µm")
    return float(pixels.get(f"PhysicalSize{axis}", 0)) * MICRONS_PER_UNIT.get(unit, 0)
