"""The `features` command: from slides to a folder of feature files."""

import shutil
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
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
from wsi_ipf.pathology.store.feature_files import (
    CLAM_H5_DIR,
    FEATURE_SUFFIX,
    FeatureFile,
    FeatureLayout,
    clam_tensor_path,
)
from wsi_ipf.pathology.store.inspection import image_problems, inspect_images
from wsi_ipf.pathology.store.tiling import resolve_tile_settings
from wsi_ipf.workflow.folders import claim_folder
from wsi_ipf.workflow.machines import Devices, Machines

if TYPE_CHECKING:
    from wsi_ipf.pathology.feature_extraction.writer import FeatureFileWriter


KIND = "feature files"
SCRATCH_DIR = ".patches"


class _FilesAndFailures(NamedTuple):
    files: list[Path]
    failures: list[str]


class ExtractedFeatures(_FilesAndFailures):
    """The outcome of `extract_features`: a named tuple of `files` and `failures`.

    Attributes:
        files: The paths of the .h5 files, whether they were written now or before.
        failures: A message for each slide or case that got no file.
        problems: The same failures as `Problem` objects, which the command line groups. They are not in the tuple.
    """

    problems: Sequence[Problem] = ()

    @classmethod
    def from_problems(cls, files: list[Path], problems: Sequence[Problem]) -> "ExtractedFeatures":
        """Return the outcome whose failures are these problems' messages."""
        extracted = cls(files, [str(problem) for problem in problems])
        extracted.problems = problems
        return extracted

    def __repr__(self) -> str:
        return f"ExtractedFeatures({pluralise(len(self.files), 'file')}, {pluralise(len(self.failures), 'failure')})"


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
    """Write a file of patch features for each slide, skipping the files that are already written.

    Args:
        inputs: Slides, folders of them, cohort tables or stores. A case's ready-made patches share one file.
        output: The folder for the files.
        backbone: The network that encodes the patches. None gives the settings' `encoder` or first backbone.
        format: The files' layout, `trident`, `stamp` or `clam`.
        preset: `quick`, `standard` or `paper`.
        config: A settings file, which overrides the preset.
        mpp: The slides' pixel size in microns, as for `tile`.
        roi: The regions to which tiling is limited, as for `tile`.
        scene: The scene to read from a file that has several, as for `tile`.
        devices: The device that encodes. Of several, the first is used.
        reporter: Where progress is shown.
        **tiling: The other options of `tile`, such as `patch_um` and `size`.

    Returns:
        A named tuple of the `files`, and of `failures`, a message for each slide or case that got none.

    Raises:
        InputError: An argument cannot be used, no input can be read, or the folder holds another file of a name that
            is needed.

    Example:
        >>> files, failures = extract_features("slides", "features", backbone="uni")
    """
    if format not in get_args(FeatureLayout):
        raise InputError(f"There is no format named {format}. Choose from {', '.join(get_args(FeatureLayout))}.")
    recipe = Recipe.load(preset, config)
    output = Path(output)
    settings = resolve_tile_settings(recipe.tiling.model_dump(), tiling)
    require_plausible_mpp(mpp)
    rows, store_paths = resolve_inputs(inputs, reporter, roi=roi, scene=scene, scored=True)
    stores = [Store.open(path) for path in store_paths]
    for store in stores:
        require_real_patches(store.view())
    if not rows and (mpp or any(value is not None for value in tiling.values())):
        raise InputError(f"{store_paths[0]}: is cut already, so the options of `tile` cannot apply. Give its slides.")
    with ThreadPool() as workers:
        inspection = inspect_images(rows, settings, mpp, workers)
        raise_if_problems(image_problems(inspection, settings), "The input")
        bags = bags_of_images(inspection.sources, settings, output / SCRATCH_DIR, workers)
        for store in stores:
            bags += bags_of_store(store)
        if not bags:
            raise InputError(*inspection.problems)
        folder = output / CLAM_H5_DIR if format == "clam" else output
        bags_by_file = {folder / f"{bag.name}{FEATURE_SUFFIX}": bag for bag in with_unique_names(bags)}

        writer = _make_writer(backbone, recipe, format, devices)
        pending = _find_pending(bags_by_file, writer)
        with claim_folder(output, KIND, [SCRATCH_DIR]), log_to_folder(reporter, output) as log:
            for notice in group_messages(inspection.notices):
                log.say(notice)
            try:
                failures = _write_files(pending, writer, log)
            finally:
                shutil.rmtree(output / SCRATCH_DIR, ignore_errors=True)
    files = [path for path in bags_by_file if path.exists()]
    return ExtractedFeatures.from_problems(files, inspection.problems + failures)


def _make_writer(backbone: str | None, recipe: Recipe, layout: FeatureLayout, devices: Devices) -> "FeatureFileWriter":
    """Return the writer. This loads torch, which takes seconds, so the input is checked first."""
    from wsi_ipf.pathology.classifiers.finetune import recipe_backbone
    from wsi_ipf.pathology.feature_extraction.writer import FeatureFileWriter

    device = Machines.select(devices, None).devices[0]
    network = recipe_backbone(backbone or recipe.encoder or recipe.backbones[0], recipe)
    return FeatureFileWriter(network, layout, device, recipe.seed)


def _find_pending(bags_by_file: dict[Path, PatchBag], writer: "FeatureFileWriter") -> list[tuple[Path, PatchBag]]:
    """Return the files that are still to be written. A different file at one of the paths is an error, not replaced."""
    pending = []
    problems = []
    for path, bag in bags_by_file.items():
        files = [path, clam_tensor_path(path)] if writer.layout == "clam" else [path]
        existing = [file for file in files if file.exists()]
        if other := next((file for file in existing if _read_key(file) != writer.key(bag)), None):
            cause = f"{other} is damaged, or was made from another slide or with other settings"
            remedy = "delete it, or choose another -o"
            problems.append(Problem(other, cause, remedy, kind="other feature file", inline=True))
        elif existing != files:
            pending.append((path, bag))
    raise_if_problems(problems, "The output")
    return pending


def _read_key(path: Path) -> str | None:
    """Return the key that a feature file records, or None if it is damaged or another program wrote it."""
    try:
        provenance = FeatureFile.open(path).origin
    except SlideError:
        return None
    return provenance.key if provenance else None


def _write_files(
    pending: Sequence[tuple[Path, PatchBag]], writer: "FeatureFileWriter", reporter: Reporter
) -> list[Problem]:
    """Write each bag's file, tiling the next bag while this one is encoded, and return the failures."""
    if not pending:
        return []
    bags = [bag for _, bag in pending]
    backbone = writer.backbone.settings
    notice = describe_encoding_scale(backbone.name, backbone.encoder, bags[0].patch_um)
    if notice:
        reporter.say(notice)
    failures = []
    title = f"Writing {pluralise(len(pending), 'file')} with {backbone.name}"
    with ThreadPoolExecutor(1) as tiler, reporter.track(title) as progress:
        next_patches = tiler.submit(writer.prepare, bags[0])
        for index, (path, bag) in enumerate(pending):
            patches = next_patches
            if index + 1 < len(bags):
                next_patches = tiler.submit(writer.prepare, bags[index + 1])

            def file_progress(done: float, total: float, files_done: int = index) -> None:
                progress(files_done + done / total, len(pending))

            try:
                writer.write(path, bag, patches.result(), file_progress)
            except SlideError as error:
                failures.append(as_problem(error))
            bag.discard_patches()
    return failures
