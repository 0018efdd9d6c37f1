"""What the findings commands do before they learn: settings, checks and tiling."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from wsi_ipf.core.errors import InputError
from wsi_ipf.core.listing import in_grouped_lines
from wsi_ipf.core.progress import Reporter
from wsi_ipf.core.settings import chosen_settings
from wsi_ipf.core.threads import Workers
from wsi_ipf.experiment.backbones import DINOV2, Backbone
from wsi_ipf.pathology.cohort.inputs import require_plausible_mpp
from wsi_ipf.pathology.cohort.sources import Inspection, class_problems, duplicate_problems
from wsi_ipf.pathology.cohort.table import Row
from wsi_ipf.pathology.recipe.settings import PRESETS, Recipe
from wsi_ipf.pathology.store.intake import take_in
from wsi_ipf.pathology.store.tiling import Order, Tiled, update_store
from wsi_ipf.pathology.store.uniformity import mixed_scales
from wsi_ipf.workflow.machines import Devices, Scheduler

STORE = "store"
USUAL_ENCODER = DINOV2  # under every preset: it halves the errors of the convolutional networks


@dataclass(frozen=True)
class Request:
    """The arguments that `findings study` and `findings discover` share."""

    output: Path
    recipe: Recipe
    mpp: float | None = None
    skip_failed: bool = False
    devices: Devices = None
    scheduler: Scheduler = None

    @classmethod
    def of(cls, output: Path | str, arguments: dict[str, Any]) -> Self:
        options = {name: value for name, value in arguments.items() if name in cls.__dataclass_fields__}
        settings = {name: value for name, value in arguments.items() if name not in options}
        preset, config, backbone = (settings.pop(name, None) for name in ("preset", "config", "backbone"))
        require_plausible_mpp(options.get("mpp"))
        recipe = Recipe.load(preset, config, **settings)
        names_backbones = "backbones" in {*settings, *chosen_settings(preset, config, PRESETS)[1]}
        encoder = backbone or recipe.encoder or (recipe.backbones[0] if names_backbones else USUAL_ENCODER)
        return cls(Path(output), recipe.model_copy(update={"encoder": encoder}), **options)

    def inspected(self, rows: Sequence[Row]) -> tuple[Inspection, list[str]]:
        """With every problem. The images get an order of their own, so that the table's does not shape the results."""
        with Workers() as workers:
            inspection = take_in(rows, self.recipe.tiling, self.mpp, workers)
        sources = sorted(inspection.sources, key=lambda source: (source.row.case, source.digests))
        problems = duplicate_problems(sources) + class_problems(inspection, self.recipe.tiling) + mixed_scales(sources)
        if not self.skip_failed:
            problems += [f"{failure} (--skip-failed would leave it out.)" for failure in inspection.failures]
        return replace(inspection, sources=sources), problems

    def tiled(
        self,
        inspection: Inspection,
        reporter: Reporter,
        stores: Sequence[Path] = (),
        before_replacing: Callable[[], None] = lambda: None,
    ) -> Tiled:
        order = Order(inspection, self.recipe.tiling, stores, scheduler=self.scheduler)
        tiled = update_store(self.output / STORE, order, reporter, before_replacing)
        if (tiled.failures or tiled.empty) and not self.skip_failed:
            raise InputError(
                in_grouped_lines(*tiled.failures, *tiled.empty, "Mend or remove these, or give --skip-failed.")
            )
        return tiled

    def backbone(self) -> Backbone:
        from wsi_ipf.pathology.classifiers.fitting import backbone_for

        as_stored = self.recipe.model_copy(
            update={"input_px": self.recipe.findings.input_px or self.recipe.tiling.size}
        )
        return backbone_for(self.recipe.encoder or USUAL_ENCODER, as_stored)
