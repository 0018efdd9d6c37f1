"""Encoding one bag of patches, and writing its file."""

import math
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import openslide
import torch

from classify.backbones import Encoder
from wsi_ipf.core.digests import digest
from wsi_ipf.core.errors import Problem, SlideError, TileOption, as_problem
from wsi_ipf.core.progress import ProgressCallback
from wsi_ipf.experiment.backbones import Backbone
from wsi_ipf.pathology.classifiers.features import FEATURES, encode
from wsi_ipf.pathology.feature_extraction.bags import PatchBag
from wsi_ipf.pathology.slides.settings import TileSettings
from wsi_ipf.pathology.store import View
from wsi_ipf.pathology.store.feature_files import (
    FeatureLayout,
    FeatureProvenance,
    FeatureSpace,
    PatchCoordinates,
    write_feature_file,
)
from wsi_ipf.pathology.store.feature_parts import OFFSET_ORIGIN_SUFFIXES, scanned_area_origin
from wsi_ipf.pathology.store.loader import high_resolution_problems, open_source_slide
from wsi_ipf.workflow.devices import ComputeConfig


@dataclass
class FeatureFileWriter:
    backbone: Backbone
    layout: FeatureLayout
    device: str
    seed: int  # of random weights
    _encoders: dict[int, Encoder] = field(default_factory=dict)  # by their tiles

    def key(self, bag: PatchBag) -> str:
        """It changes with anything that would change the file."""
        return digest(self._settings(bag.tiling), bag.content, self.layout)

    def write(self, path: Path, bag: PatchBag, view: View, update: ProgressCallback) -> None:
        first, settings = view.entries[0], self.backbone.for_patches_of(view.patch_um).settings
        if any(entry.synthetic for entry in view.entries):
            raise SlideError(
                Problem(first.path, "is synthetic, and its features would pass for a patient's.", "Leave it out.")
            )
        if self.layout == "stamp" and not view.patch_um:
            raise SlideError(
                Problem(
                    first.path,
                    "has no pixel size, and STAMP's files are in microns.",
                    ("Give ", TileOption("mpp"), "."),
                )
            )
        if settings.encoder.tiles > 1 and (problems := high_resolution_problems(view, settings.encoder.side)):
            raise SlideError(as_problem(problems[0]).followed_by("."))
        side, encoder = settings.encoder.size, self._encoder(view)
        features = encode(encoder, side, view, ComputeConfig.for_device(self.device, side), update).numpy()
        if not np.isfinite(features).all():
            raise SlideError(
                Problem(
                    first.path,
                    f"{settings.name} gives features that are not numbers.",
                    "Check its weights.",
                    kind="features not numbers",
                )
            )
        space = FeatureSpace(
            encoder.width,
            settings.name,
            view.patch_um,
            settings.encoder.side,
            settings=self._settings(bag.tiling),
            pretrained=settings.weights is not None,
        )
        lineage = replace(view.lineage, cases=frozenset()).without_patch_fingerprints()
        origin = FeatureProvenance(
            key=self.key(bag), space=space, lineage=lineage.to_json(), in_regions=first.in_regions
        )
        place = _on_slide if first.kind == "slide" else _side_by_side
        write_feature_file(path, self.layout, features, *place(view, origin))

    def _settings(self, tiling: TileSettings) -> str:
        settings = self.backbone.settings
        cut_by = {name: value for name, value in tiling.key_fields().items() if name != "czi_colour"}
        network = settings.key_fields()["encoder"], settings.weights or self.seed, settings.code
        return digest(FEATURES.version, network, cut_by)

    def _encoder(self, view: View) -> Encoder:
        settings = self.backbone.for_patches_of(view.patch_um).settings.encoder
        if settings.tiles not in self._encoders:
            torch.manual_seed(self.seed)
            self._encoders = {settings.tiles: Encoder(settings, self.backbone.weights)}  # one is large enough
        return self._encoders[settings.tiles]


def _on_slide(view: View, origin: FeatureProvenance) -> tuple[PatchCoordinates, FeatureProvenance]:
    [entry] = view.entries
    places, facts = np.array([(row.x, row.y, row.size) for row in view.rows()]), view.part_metadata(entry)
    corner, extent = (0, 0), (facts["width"], facts["height"])
    whole, path = extent, Path(entry.path or "")
    if path.exists() or path.suffix.lower() in OFFSET_ORIGIN_SUFFIXES:
        with open_source_slide(view, entry) as slide:
            corner = scanned_area_origin(slide)
    if any(corner):  # only OpenSlide's formats have one
        with openslide.OpenSlide(path) as uncropped:
            whole = uncropped.dimensions
    where = {"mpp": facts["mpp"], "corner": corner, "extent": extent}
    return PatchCoordinates(places[:, :2], int(places[0, 2]), whole, view.tiling.overlap), origin.model_copy(
        update=where
    )


def _side_by_side(view: View, origin: FeatureProvenance) -> tuple[PatchCoordinates, FeatureProvenance]:
    """Ready-made patches have no place, and the layouts need one: they fill a square, row by row."""
    across = math.ceil(math.sqrt(len(view)))
    rows, columns = np.divmod(np.arange(len(view)), across)
    where = {
        "pictures": tuple(Path(entry.path or entry.name).name for entry in view.entries),
        "mpp": view.patch_um and view.patch_um / view.size,
    }
    corners, side = np.column_stack([columns, rows]) * view.size, across * view.size
    return PatchCoordinates(corners, view.size, (side, side)), origin.model_copy(update=where)
