"""The arguments that `findings study` and `findings discover` share, and their first steps: checks and tiling."""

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
from wsi_ipf.pathology.store import Store
from wsi_ipf.pathology.store.inspection import inspect_images, training_image_problems
from wsi_ipf.pathology.store.tiling import Commit, Tiled, TilingRequest, prepare_store
from wsi_ipf.workflow.machines import DaskScheduler, Devices

DEFAULT_ENCODER = DINOV2  # under every preset: it halves the errors of the convolutional networks


@dataclass(frozen=True)
class FindingsRequest:
    """The arguments that `findings study` and `findings discover` share.

    Attributes:
        output: The folder for the results.
        recipe: The settings, whose `encoder` is the backbone to use.
        mpp: The pixel size in microns that the user gave, if any.
        skip_failed: Whether to go on without the images that cannot be used.
        devices: The devices to compute on.
        scheduler: The Dask scheduler to compute on, if any.
    """

    output: Path
    recipe: Recipe
    mpp: float | None = None
    skip_failed: bool = False
    devices: Devices = None
    scheduler: DaskScheduler = None

    @classmethod
    def from_arguments(cls, output: Path | str, arguments: dict[str, Any]) -> Self:
        """Make a request from a command's keyword arguments.

        Those that are not fields of this class, `preset`, `config` or `backbone` are keys of the settings file.
        """
        options = {name: value for name, value in arguments.items() if name in cls.__dataclass_fields__}
        settings = {name: value for name, value in arguments.items() if name not in options}
        preset = settings.pop("preset", None)
        config = settings.pop("config", None)
        backbone = settings.pop("backbone", None)
        require_plausible_mpp(options.get("mpp"))
        recipe = Recipe.load(preset, config, **settings)
        _, file_values, _ = read_preset_and_config(preset, config, PRESETS)
        user_gave_backbones = "backbones" in settings or "backbones" in file_values
        fallback = recipe.backbones[0] if user_gave_backbones else DEFAULT_ENCODER
        encoder = backbone or recipe.encoder or fallback
        return cls(Path(output), recipe.model_copy(update={"encoder": encoder}), **options)

    def inspect(self, rows: Sequence[CohortRow]) -> tuple[Inspection, list[Message]]:
        """Open every image, and return the inspection and all the problems."""
        with ThreadPool() as workers:
            inspection = inspect_images(rows, self.recipe.tiling, self.mpp, workers)
        return inspection, training_image_problems(inspection, self.recipe.tiling, self.skip_failed)

    def tile(
        self, publisher: Publisher, inspection: Inspection, stores: Sequence[Path] = (), commit: Commit = "now"
    ) -> Tiled:
        """Bring the output's store up to date, as `prepare_store` does. A lone store is read where it is."""
        if len(stores) == 1 and not inspection.rows:
            return Tiled(Store.open(stores[0]), [], [])
        request = TilingRequest(inspection.sorted_by_content(), self.recipe.tiling, stores, scheduler=self.scheduler)
        refusal = None if self.skip_failed else "Mend or remove these, or give --skip-failed."
        return prepare_store(publisher, request, commit=commit, refusal=refusal).tiled

    def backbone(self) -> Backbone:
        """Return the backbone that encodes the squares, after downloading its weights if they are missing."""
        from wsi_ipf.pathology.classifiers.finetune import recipe_backbone

        input_px = self.recipe.findings.input_px or self.recipe.tiling.size
        recipe = self.recipe.model_copy(update={"input_px": input_px})
        return recipe_backbone(self.recipe.encoder or DEFAULT_ENCODER, recipe)
