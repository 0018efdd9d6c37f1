"""What a slide's features are, as far as their file says. Only features of one space can be compared."""

import math
import re
from dataclasses import asdict, dataclass, replace
from typing import Any

SCALE_TOLERANCE = 0.05
# Up to version 2.3, STAMP ended an extractor's name with a hash of its own code, which says nothing of the encoder.
CODE_HASH = re.compile(r"-[0-9a-f]{8}$")
WORDING = {
    "width": "{} features a patch",
    "encoder": "the encoder {}",
    "patch_um": "patches of {:g} µm",
    "patch_px": "patches of {} px",
    "magnification": "a magnification of {:g}",
    "settings": "weights and settings of the digest {:.8}",
}


@dataclass(frozen=True)
class FeatureSpace:
    """None stands for what the file does not say."""

    width: int
    encoder: str | None = None
    patch_um: float | None = None
    patch_px: int | None = None  # as the encoder was given it
    magnification: float | None = None  # nominal, so no pixel size
    settings: str | None = None  # a digest of all that shaped them, in a file of `wsi-ipf features`
    pretrained: bool = True

    @property
    def name(self) -> str:
        return self.encoder or "features"

    def difference_from(self, expected: "FeatureSpace") -> str | None:
        """The first of what both state, as in `patches of 256 µm, not patches of 128 µm`."""
        for name, wording in WORDING.items():
            own, other = getattr(self, name), getattr(expected, name)
            if own is None or other is None:
                continue
            if not _agree(name, own, other):
                return f"{wording.format(own)}, not {wording.format(other)}"
        return None

    def completed_by(self, other: "FeatureSpace") -> "FeatureSpace":
        return replace(self, **{name: value for name, value in asdict(other).items() if getattr(self, name) is None})


def _agree(name: str, own: Any, other: Any) -> bool:
    if name == "encoder":
        return CODE_HASH.sub("", own.casefold()) == CODE_HASH.sub("", other.casefold())
    return math.isclose(own, other, rel_tol=SCALE_TOLERANCE) if isinstance(own, float) else own == other
