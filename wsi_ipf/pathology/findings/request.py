"""The arguments that `findings study` and `findings discover` share."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from wsi_ipf.core.errors import Message
from wsi_ipf.core.settings import read_preset_and_config
from wsi_ipf.core.threads import ThreadPool
from wsi_ipf.experiment.backbones import DINOV2, Backbone
from wsi_ipf.experiment.publisher import Publisher
from wsi_ipf.pathology.cohort.inputs import require_plausible_mpp
from wsi_ipf.pathology.cohort.sources import Inspection
from wsi_ipf.pathology.cohort.table import CohortRow
from wsi_ipf.pathology.recipe.settings import PRESETS, Recipe
from wsi_ipf.pathology.store.inspection import inspect_images, training_image_problems
from wsi_ipf.pathology.store.tiling import Tiled, TilingRequest, prepare_store
from wsi_ipf.workflow.machines import DaskScheduler, Devices

DEFAULT_ENCODER = DINOV2  # under every preset: it halves the errors of the convolutional networks


@dataclass(frozen=True)
class FindingsRequest:
    """The arguments that `findings study` and `findings discover` share."""

    output: Path
    recipe: Recipe
    mpp: float | None = None
    skip_failed: bool = False
    devices: Devices = None
    scheduler: DaskScheduler = None

    @classmethod
    def of(cls, output: Path | str, arguments: dict[str, Any]) -> Self:
        options = {name: value for name, value in arguments.items() if name in cls.__dataclass_fields__}
        settings = {name: value for name, value in arguments.items() if name not in options}
        preset, config, backbone = (settings.pop(name, None) for name in ("preset", "config", "backbone"))
        require_plausible_mpp(options.get("mpp"))
        recipe = Recipe.load(preset, config, **settings)
        names_backbones = "backbones" in {*settings, *read_preset_and_config(preset, config, PRESETS)[1]}
        encoder = backbone or recipe.encoder or (recipe.backbones[0] if names_backbones else DEFAULT_ENCODER)
        return cls(Path(output), recipe.model_copy(update={"encoder": encoder}), **options)

    def inspect(self, rows: Sequence[CohortRow]) -> tuple[Inspection, list[Message]]:
        """Open every image, and return what was found with all the problems."""
        with ThreadPool() as workers:
            inspection = inspect_images(rows, self.recipe.tiling, self.mpp, workers)
        return inspection, training_image_problems(inspection, self.recipe.tiling, self.skip_failed)

    def tile(self, publisher: Publisher, inspection: Inspection, stores: Sequence[Path] = ()) -> Tiled:
        """Bring the output's store up to date with these images and other stores."""
        request = TilingRequest(inspection, self.recipe.tiling, stores, scheduler=self.scheduler)
        refusal = None if self.skip_failed else "Mend or remove these, or give --skip-failed."
        return prepare_store(publisher, request, refusal=refusal).tiled

    def backbone(self) -> Backbone:
        from wsi_ipf.pathology.classifiers.finetune import recipe_backbone

        as_stored = self.recipe.model_copy(
            update={"input_px": self.recipe.findings.input_px or self.recipe.tiling.size}
        )
        return recipe_backbone(self.recipe.encoder or DEFAULT_ENCODER, as_stored)
