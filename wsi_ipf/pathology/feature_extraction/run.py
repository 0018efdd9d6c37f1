"""From slides to a folder of feature files."""

import shutil
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, get_args

from wsi_ipf.core.errors import InputError, Problem, SlideError, as_problem, group_messages, raise_if_problems
from wsi_ipf.core.progress import SILENT, Reporter, log_to_folder, pluralise
from wsi_ipf.core.threads import ThreadPool
from wsi_ipf.experiment.foundation_models import describe_encoding_scale
from wsi_ipf.pathology.cohort.inputs import InputPaths, require_plausible_mpp, resolve_inputs
from wsi_ipf.pathology.feature_extraction.bags import PatchBag, bags_of_images, bags_of_store, with_unique_names
from wsi_ipf.pathology.recipe.settings import Recipe
from wsi_ipf.pathology.store import Store
from wsi_ipf.pathology.store.cases import require_real_patches
from wsi_ipf.pathology.store.feature_files import FEATURE_SUFFIX, FeatureFile, FeatureLayout
from wsi_ipf.pathology.store.inspection import image_problems, inspect_images
from wsi_ipf.pathology.store.tiling import resolve_tile_settings
from wsi_ipf.workflow.folders import claim_folder
from wsi_ipf.workflow.machines import Devices, Machines

if TYPE_CHECKING:
    from wsi_ipf.pathology.feature_extraction.writer import FeatureFileWriter


KIND, SCRATCH = "feature files", ".patches"


class ExtractedFeatures(NamedTuple):
    files: list[Path]  # written now or before
    problems: list[Problem]

    @property
    def failures(self) -> list[str]:
        """A message for each slide or case that got no file."""
        return [str(problem) for problem in self.problems]


def extract_features(
    inputs: InputPaths,
    output: Path | str,
    *,
    backbone: str | None = None,
    format: FeatureLayout = "trident",
    preset: str | None = None,
    config: Path | str | None = None,
    mpp: float | None = None,
    roi: Path | str | None = None,
    scene: int | None = None,
    devices: Devices = None,
    reporter: Reporter = SILENT,
    **tiling: Any,
) -> ExtractedFeatures:
    """Write a file of features for each slide, and skip those that are written. `tiling` are the options of `tile`."""
    if format not in get_args(FeatureLayout):
        raise InputError(f"There is no format named {format}. Choose from {', '.join(get_args(FeatureLayout))}.")
    recipe, output = Recipe.load(preset, config), Path(output)
    settings = resolve_tile_settings(recipe.tiling.model_dump(), tiling)
    require_plausible_mpp(mpp)
    rows, paths = resolve_inputs(inputs, reporter, roi=roi, scene=scene, scored=True)
    stores = [Store.open(path) for path in paths]
    for store in stores:
        require_real_patches(store.view())
    if not rows and (mpp or any(value is not None for value in tiling.values())):
        raise InputError(f"{paths[0]}: is cut already, so the options of `tile` cannot apply. Give its slides.")
    with ThreadPool() as workers:
        inspection = inspect_images(rows, settings, mpp, workers)
        raise_if_problems(image_problems(inspection, settings), "The input")
        bags = bags_of_images(inspection.sources, settings, output / SCRATCH, workers)
        if not (bags := with_unique_names([*bags, *(bag for store in stores for bag in bags_of_store(store))])):
            raise InputError(*inspection.problems)

        # Loading torch takes seconds, so the input's problems come first.
        from wsi_ipf.pathology.classifiers.finetune import recipe_backbone
        from wsi_ipf.pathology.feature_extraction.writer import FeatureFileWriter

        device = Machines.select(devices, None).devices[0]
        network = recipe_backbone(backbone or recipe.encoder or recipe.backbones[0], recipe)
        writer = FeatureFileWriter(network, format, device, recipe.seed)
        files = {output / f"{bag.name}{FEATURE_SUFFIX}": bag for bag in bags}
        pending = _pending(files, writer)
        with claim_folder(output, KIND, [SCRATCH]), log_to_folder(reporter, output) as log:
            for notice in group_messages(inspection.notices):
                log.say(notice)
            try:
                failures = _write_all(pending, writer, log)
            finally:
                shutil.rmtree(output / SCRATCH, ignore_errors=True)
    return ExtractedFeatures([path for path in files if path.exists()], inspection.problems + failures)


def _pending(files: dict[Path, PatchBag], writer: "FeatureFileWriter") -> Sequence[tuple[Path, PatchBag]]:
    """A file that is there, and is not this very one, is an error, as it would be lost."""
    others = [path for path, bag in files.items() if path.exists() and _key_of(path) != writer.key(bag)]
    problems = [
        Problem(
            path,
            f"{path} is damaged, or was made from another slide or with other settings",
            "delete it, or choose another -o",
            kind="other feature file",
            inline=True,
        )
        for path in others
    ]
    raise_if_problems(problems, "The output")
    return [(path, bag) for path, bag in files.items() if not path.exists()]


def _key_of(path: Path) -> str | None:
    with suppress(SlideError):
        if origin := FeatureFile.open(path).origin:
            return origin.key
    return None


def _write_all(
    pending: Sequence[tuple[Path, PatchBag]], writer: "FeatureFileWriter", reporter: Reporter
) -> list[Problem]:
    """The next slide is cut while this one is encoded. Returns the failures."""
    if not pending:
        return []
    backbone, failures = writer.backbone.settings, []
    if note := describe_encoding_scale(backbone.name, backbone.encoder, pending[0][1].patch_um):
        reporter.say(note)
    task = f"Writing {pluralise(len(pending), 'file')} with {backbone.name}"
    with ThreadPoolExecutor(1) as cutter, reporter.track(task) as update:
        upcoming = cutter.submit(pending[0][1].patches)
        for number, (path, bag) in enumerate(pending):
            cut = upcoming
            if number + 1 < len(pending):
                upcoming = cutter.submit(pending[number + 1][1].patches)

            def progress(done: float, total: float, before: int = number) -> None:
                update(before + done / total, len(pending))

            try:
                writer.write(path, bag, cut.result(), progress)
            except SlideError as error:
                failures.append(as_problem(error))
            bag.discard_patches()
    return failures
