"""The arguments that `findings study` and `findings discover` share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from wsi_ipf.core.errors import InputError, Message
from wsi_ipf.core.progress import Reporter
from wsi_ipf.core.settings import read_preset_and_config
from wsi_ipf.core.threads import ThreadPool
from wsi_ipf.experiment.backbones import DINOV2, Backbone
from wsi_ipf.pathology.cohort.inputs import require_plausible_mpp
from wsi_ipf.pathology.cohort.sources import Inspection, duplicate_image_problems, roi_class_problems
from wsi_ipf.pathology.cohort.table import CohortRow
from wsi_ipf.pathology.recipe.settings import PRESETS, Recipe
from wsi_ipf.pathology.store.inspection import inspect_images
from wsi_ipf.pathology.store.tiling import Tiled, TilingRequest, update_store
from wsi_ipf.pathology.store.uniformity import mixed_scale_problems
from wsi_ipf.workflow.machines import DaskScheduler, Devices

STORE = "store"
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

    def inspected(self, rows: Sequence[CohortRow]) -> tuple[Inspection, list[Message]]:
        """With every problem. The images get an order of their own, so that the table's does not shape the results."""
        with ThreadPool() as workers:
            inspection = inspect_images(rows, self.recipe.tiling, self.mpp, workers)
        sources = sorted(inspection.sources, key=lambda source: (source.row.case, source.digests))
        problems = (
            duplicate_image_problems(sources)
            + roi_class_problems(inspection, self.recipe.tiling)
            + mixed_scale_problems(sources)
        )
        if not self.skip_failed:
            problems += [problem.followed_by(" (--skip-failed would leave it out.)") for problem in inspection.problems]
        return replace(inspection, sources=sources), problems

    def tiled(
        self,
        inspection: Inspection,
        reporter: Reporter,
        stores: Sequence[Path] = (),
        before_replacing: Callable[[], None] = lambda: None,
    ) -> Tiled:
        order = TilingRequest(inspection, self.recipe.tiling, stores, scheduler=self.scheduler)
        tiled = update_store(self.output / STORE, order, reporter, before_replacing)
        if tiled.problems and not self.skip_failed:
            raise InputError(*tiled.problems, "Mend or remove these, or give --skip-failed.")
        return tiled

    def backbone(self) -> Backbone:
        from wsi_ipf.pathology.classifiers.finetune import recipe_backbone

        as_stored = self.recipe.model_copy(
            update={"input_px": self.recipe.findings.input_px or self.recipe.tiling.size}
        )
        return recipe_backbone(self.recipe.encoder or DEFAULT_ENCODER, as_stored)
