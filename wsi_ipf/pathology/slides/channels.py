"""Whether an image is one plane of brightfield RGB, by what its file declares."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from wsi_ipf.pathology.slides.refusals import not_brightfield, several_planes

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


@dataclass(frozen=True)
class Channel:
    name: str = ""
    contrast: str = ""
    illumination: str = ""
    acquisition: str = ""
    dye: str = ""
    has_wavelength: bool = False

    @classmethod
    def of(cls, fields: Mapping[str, str | None]) -> Self:
        """From the fields that OME and CZI share."""
        texts = ("Name", "ContrastMethod", "IlluminationType", "AcquisitionMode", "Fluor")
        name, contrast, illumination, acquisition, dye = ((fields.get(key) or "").strip() for key in texts)
        has_wavelength = any(float(fields.get(f"{kind}Wavelength") or 0) for kind in ("Emission", "Excitation"))
        return cls(name, contrast, illumination, acquisition, dye, has_wavelength)

    @property
    def fluorescent(self) -> bool:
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
    def declared_brightfield(self) -> bool:
        return any(map(_means_brightfield, (self.contrast, self.illumination, self.acquisition, self.dye, self.name)))


def _means_brightfield(field: str) -> bool:
    return bool(BRIGHTFIELD.search(field) or PRIMARY_COLOUR.search(field))


def why_unusable(sizes: Mapping[str, int], dtype: np.dtype[Any], channels: Sequence[Channel]) -> str | None:
    """`sizes` is by axis: S for the samples of a colour image, C for channels that need not be colours."""
    if any(channel.fluorescent for channel in channels):
        return not_brightfield("a fluorescence channel")
    samples, count = sizes.get("S", 1), sizes.get("C", 1)
    for axis, size in sizes.items():
        if axis not in "XYSC" and size > 1:
            return several_planes(axis, size)
    if (samples, count) not in ((3, 1), (4, 1), (1, 3)):
        return not_brightfield("grey levels" if samples * count == 1 else f"{samples * count} channels")
    if dtype.kind != "u" or dtype.itemsize > 2:
        return not_brightfield(f"{dtype} pixels")
    if count == 3 and dtype.itemsize == 2 and not any(channel.declared_brightfield for channel in channels):
        return not_brightfield("three 16-bit channels that are not declared as brightfield")
    return None
