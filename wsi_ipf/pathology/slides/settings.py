"""The settings of tiling."""

from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import Field

from wsi_ipf.core.settings import Settings

PAPER_PATCH_UM = 492.8  # 2240 px at 0.22 µm
MIN_PATCH_PX = 8

CziColour = Literal["displayed", "stored"]  # as ZEN shows it, with the file's gamma, or as the camera wrote it


class TileSettings(Settings):
    """How a slide is divided into patches, and which of them are kept."""

    patch_um: float = Field(default=PAPER_PATCH_UM, gt=0, le=100_000, description="Width of a patch in microns.")
    patch_px: int | None = Field(
        default=None, ge=4, le=100_000, description="Width in full-resolution pixels; replaces patch_um."
    )
    size: int = Field(default=256, ge=MIN_PATCH_PX, le=1024, description="Stored width in pixels.")
    min_tissue: float = Field(default=0.1, ge=0, le=1, description="Minimum fraction of tissue in a patch.")
    min_focus: float = Field(default=0.0, ge=0, description="Patches with a lower focus score are dropped.")
    overlap: float = Field(
        default=0.0, ge=0, le=0.9, description="Overlap of neighbouring patches, as a fraction of their width."
    )
    roi_include: tuple[str, ...] = Field(default=(), description="Use only regions of these classes.")
    roi_exclude: tuple[str, ...] = Field(default=(), description="Cut out regions of these classes.")
    czi_colour: CziColour = Field(
        default="displayed",
        description="displayed: as ZEN shows a CZI, with its gamma. stored: as its camera wrote it.",
    )

    @classmethod
    def from_manifest(cls, written: Mapping[str, Any]) -> Self:
        """Return the settings that a manifest records. One without `czi_colour` predates it, and means "stored"."""
        return cls.model_validate({"czi_colour": "stored", **written})
