"""Encoding one bag of patches, and writing its feature file."""

import math
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import openslide
import torch
from torch import Tensor

from classify.backbones import Encoder
from classify.settings import EncoderSettings
from wsi_ipf.core.digests import digest
from wsi_ipf.core.errors import Problem, SlideError, TileOption, as_problem
from wsi_ipf.core.progress import ProgressCallback
from wsi_ipf.experiment.backbones import Backbone
from wsi_ipf.experiment.foundation_models import find_foundation_model
from wsi_ipf.pathology.classifiers.features import FEATURES, encode, feature_function, map_batches
from wsi_ipf.pathology.feature_extraction.bags import PatchBag
from wsi_ipf.pathology.feature_extraction.layouts import PatchCoordinates, write_feature_file
from wsi_ipf.pathology.feature_extraction.streaming import stream_patches
from wsi_ipf.pathology.store import View
from wsi_ipf.pathology.store.feature_files import FeatureLayout, FeatureProvenance, FeatureSpace
from wsi_ipf.pathology.store.feature_parts import OFFSET_ORIGIN_SUFFIXES, scanned_area_origin
from wsi_ipf.pathology.store.loader import batch_patches, high_resolution_problems, open_source_slide
from wsi_ipf.workflow.devices import ComputeConfig

# A file has a peer's name for an encoder only if it has that peer's features. The peers' `resnet50` has other weights.
NAMES_IN_FILES = {"prov-gigapath": "gigapath", "resnet50": "resnet50.a1_in1k"}
# STAMP's slide encoders check these names, and its plain ones for Virchow mean the class token.
NAMES_IN_STAMP_FILES = NAMES_IN_FILES | {
    "uni2-h": "uni2",
    "virchow": "virchow-full",
    "virchow-cls": "virchow",
    "virchow2": "virchow2-full",
    "virchow2-cls": "virchow2",
}


class CentreCropEncoder(Encoder):
    """An encoder that is given larger images than its backbone takes, and shows it their centre."""

    def backbone_batches(self, images: Tensor) -> Iterator[Tensor]:
        """Yield the centre of each of the backbone's normalised inputs."""
        start = (images.shape[-1] - self.size) // 2
        centre = slice(start, start + self.size)
        return (batch[..., centre, centre] for batch in super().backbone_batches(images))


@dataclass
class FeatureFileWriter:
    """A writer of feature files that all come from one backbone.

    Attributes:
        backbone: The frozen network.
        layout: The files' layout.
        device: The device that runs the network.
        seed: The seed of the network's weights, if they are random.
    """

    backbone: Backbone
    layout: FeatureLayout
    device: str
    seed: int
    _encoder_by_tiles: dict[int, Encoder] = field(default_factory=dict)

    def key(self, bag: PatchBag) -> str:
        """Return a digest of everything that decides the content of a bag's file."""
        return digest(self._settings_digest(bag), bag.content, self.layout)

    def prepare(self, bag: PatchBag) -> View:
        """Return the view that `write` takes. Any thread may call it. Raises `SlideError` if tiling fails."""
        return bag.places() if bag.places and self._is_streamed(bag) else bag.patches()

    def write(self, path: Path, bag: PatchBag, view: View, progress: ProgressCallback) -> None:
        """Encode a bag's patches, which `prepare` gave as `view`, and write their file.

        Raises:
            SlideError: The patches cannot be encoded or written in this layout, or their features are not finite.
        """
        first = view.entries[0]
        settings = self.backbone.for_patches_of(view.patch_um).settings
        self._require_encodable(view, settings.encoder)
        cropped_from_px = self._cropped_from_px(view.patch_um)
        encoder = self._load_encoder(settings.encoder, CentreCropEncoder if cropped_from_px else Encoder)
        input_px = cropped_from_px or settings.encoder.size
        compute = ComputeConfig.for_device(self.device, input_px)
        encode_view = _encode_from_slide if self._is_streamed(bag) else encode
        features = encode_view(encoder, input_px, view, compute, progress).numpy()
        if not np.isfinite(features).all():
            cause = f"{settings.name} gives features that are not numbers."
            raise SlideError(Problem(first.path, cause, "Check its weights.", kind="features not numbers"))

        space = FeatureSpace(
            encoder.width,
            self._name_in_file(settings.encoder),
            view.patch_um,
            input_px * settings.encoder.tiles,
            settings=self._settings_digest(bag),
            pretrained=settings.weights is not None,
        )
        lineage = replace(view.lineage, cases=frozenset()).without_patch_fingerprints()
        provenance = FeatureProvenance(
            key=self.key(bag), space=space, lineage=lineage.to_json(), in_regions=first.in_regions
        )
        if first.kind == "slide":
            coordinates, geometry = _slide_coordinates(view)
        else:
            coordinates, geometry = _mosaic_coordinates(view)
        write_feature_file(path, self.layout, features, coordinates, provenance.model_copy(update=geometry))

    def _is_streamed(self, bag: PatchBag) -> bool:
        """Return whether a bag is encoded straight from its slide. Other networks get the patches of a study."""
        return bool(bag.places and self.backbone.settings.encoder.tile_um)

    def _require_encodable(self, view: View, encoder: EncoderSettings) -> None:
        """Raise `SlideError` if the patches are synthetic, or lack a scale or a resolution that is needed."""
        path = view.entries[0].path
        if any(entry.synthetic for entry in view.entries):
            cause = "is synthetic, and its features would pass for a patient's."
            raise SlideError(Problem(path, cause, "Leave it out."))
        if self.layout == "stamp" and not view.patch_um:
            cause = "has no pixel size, and STAMP's files are in microns."
            raise SlideError(Problem(path, cause, ("Give ", TileOption("mpp"), ".")))
        if encoder.tiles > 1:
            problems = high_resolution_problems(view, encoder.side)
            if problems:
                raise SlideError(as_problem(problems[0]).followed_by("."))

    def _cropped_from_px(self, patch_um: float | None) -> int | None:
        """Return the size to which a patch is resized before its centre is encoded, if the model's recipe says so.

        That is for a patch of one tile. Several tiles are each encoded whole, so that they cover their patch.
        """
        settings = self.backbone.for_patches_of(patch_um).settings
        model = find_foundation_model(settings.name) if settings.encoder.tile_um else None
        return model.cropped_from_px if model and settings.encoder.tiles == 1 else None

    def _name_in_file(self, encoder: EncoderSettings) -> str:
        """Return the encoder's name as the file states it, with whatever makes its features unlike the peers'."""
        settings = self.backbone.settings
        differences = []
        if encoder.tiles > 1:
            differences.append(f"{encoder.tiles}x{encoder.tiles}-mean")
        if encoder.normalisation != "none":
            differences.append(encoder.normalisation)
        if encoder.tile_um and not settings.weights:
            differences.append("random")
        names = NAMES_IN_STAMP_FILES if self.layout == "stamp" else NAMES_IN_FILES
        return "-".join([names.get(settings.name, settings.name), *differences])

    def _settings_digest(self, bag: PatchBag) -> str:
        """Return a digest of the network and the tiling, which files must share to be comparable."""
        settings = self.backbone.settings
        tiling_fields = {name: value for name, value in bag.tiling.key_fields().items() if name != "czi_colour"}
        network = [settings.key_fields()["encoder"], settings.weights or self.seed, settings.code]
        if cropped_from_px := self._cropped_from_px(bag.patch_um):
            network.append(cropped_from_px)
        return digest(FEATURES.version, network, tiling_fields)

    def _load_encoder(self, settings: EncoderSettings, kind: type[Encoder]) -> Encoder:
        """Return the encoder for this number of tiles. Only the latest is kept, as each may be large."""
        if settings.tiles not in self._encoder_by_tiles:
            torch.manual_seed(self.seed)
            self._encoder_by_tiles = {settings.tiles: kind(settings, self.backbone.weights)}
        return self._encoder_by_tiles[settings.tiles]


def _encode_from_slide(
    encoder: Encoder, input_px: int, view: View, compute: ComputeConfig, progress: ProgressCallback
) -> Tensor:
    """Return the features of one slide's patches as `encode` does, from a view that holds only their places."""
    with open_source_slide(view, view.entries[0]) as slide:
        patches = stream_patches(slide, view, input_px * encoder.tiles, encoder.tiles)
        batches = (images.to(compute.device) for images in batch_patches(patches, compute))
        with closing(patches):  # its threads must end before the slide is closed
            extract_features = feature_function(encoder, view, compute)
            return map_batches(extract_features, batches, lambda done: progress(done, len(view)))


def _slide_coordinates(view: View) -> tuple[PatchCoordinates, dict[str, Any]]:
    """Return the patches' coordinates on their slide, and the fields of the provenance that describe the slide."""
    [entry] = view.entries
    boxes = np.array([(row.x, row.y, row.size) for row in view.rows()])
    metadata = view.part_metadata(entry)
    path = Path(entry.path or "")
    origin = (0, 0)
    if path.exists() or path.suffix.lower() in OFFSET_ORIGIN_SUFFIXES:
        with open_source_slide(view, entry) as slide:
            origin = scanned_area_origin(slide)
    scanned_size = (metadata["width"], metadata["height"])
    slide_size = scanned_size
    if any(origin):  # only in OpenSlide's formats does the scanned area start elsewhere
        with openslide.OpenSlide(path) as uncropped:
            slide_size = uncropped.dimensions
    coordinates = PatchCoordinates(boxes[:, :2], int(boxes[0, 2]), slide_size, view.tiling.overlap)
    return coordinates, {"mpp": metadata["mpp"], "corner": origin, "extent": scanned_size}


def _mosaic_coordinates(view: View) -> tuple[PatchCoordinates, dict[str, Any]]:
    """Return coordinates for ready-made patches, and the fields of the provenance that describe them.

    Such patches have no position, but the layouts need one, so they fill a square row by row.
    """
    per_side = math.ceil(math.sqrt(len(view)))
    rows, columns = np.divmod(np.arange(len(view)), per_side)
    corners = np.column_stack([columns, rows]) * view.size
    side = per_side * view.size
    geometry = {
        "pictures": tuple(Path(entry.path or entry.name).name for entry in view.entries),
        "mpp": view.patch_um / view.size if view.patch_um else view.patch_um,
    }
    return PatchCoordinates(corners, view.size, (side, side)), geometry
