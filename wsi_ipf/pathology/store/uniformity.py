"""Checks that patches which are learned or scored together were cut alike."""

from collections import defaultdict
from collections.abc import Sequence
from enum import Enum

from wsi_ipf.core.errors import Message, Problem, TileOption
from wsi_ipf.core.names import join_names
from wsi_ipf.core.progress import pluralise
from wsi_ipf.pathology.cohort.sources import InspectedImage
from wsi_ipf.pathology.slides.settings import TileSettings
from wsi_ipf.pathology.store import Entry, View
from wsi_ipf.pathology.store.index import is_same_scale

MAX_NAMED = 5
MAX_NOMINAL_RATIO = 1.5  # scanners differ by less than this at one nominal magnification


class ScaleKind(Enum):
    """What is known of an image's scale. The values are the words of messages."""

    KNOWN = "of known scale"
    UNSCALED_SLIDE = "cut by pixels, with no pixel size"
    UNSCALED_PATCH = "ready-made, of no known scale"


def training_problems(view: View) -> list[Message]:
    """Return the differences in how slides were cut, which a network could learn in place of the disease."""
    problems = mixed_scale_problems(view.entries)
    if {True, False} <= {entry.in_regions for entry in view.entries}:
        problems.append("only some slides were cut inside regions; give regions for all or for none")
    widths = [entry.patch_um for entry in view.entries if entry.patch_um]
    if widths and view.patch_um is None:
        problems.append(
            Problem(
                None,
                f"its patches are from {min(widths)} to {max(widths)} µm wide",
                ("cut them to one width with ", TileOption("patch_um")),
            )
        )
    return problems + feature_scale_problems(view)


def feature_patch_widths(view: View) -> dict[str, float]:
    """Return the width in microns of each feature file's patches, by the slide's name, where it can be known.

    CLAM's files state no scale, but their slides' pixel sizes show it.
    """
    widths = {}
    for entry in view.entries:
        if not entry.features:
            continue
        metadata = view.part_metadata(entry)
        cell_px = metadata["patches"]["size"][0] if metadata["mpp"] else None
        if width := entry.patch_um or (cell_px and round(cell_px * metadata["mpp"])):
            widths[entry.name] = width
    return widths


def is_same_magnification(first_um: float, second_um: float) -> bool:
    """Return whether patches of these widths may be of one nominal magnification, on different scanners."""
    return max(first_um, second_um) <= MAX_NOMINAL_RATIO * min(first_um, second_um)


def feature_scale_problems(view: View) -> list[Message]:
    """Return a problem if feature files were cut at different scales, such as 20x and 40x."""
    names_by_width = {width: name for name, width in feature_patch_widths(view).items()}
    if not names_by_width or is_same_magnification(min(names_by_width), max(names_by_width)):
        return []
    narrow, wide = (f"{width:g} µm in {names_by_width[width]}" for width in (min(names_by_width), max(names_by_width)))
    return [f"its patches are {narrow} and {wide}; extract all features at one scale, or check the pixel sizes"]


def magnification_problems(view: View, model_um: float | None) -> list[Message]:
    """Return a problem if feature files were cut at another magnification than a model's, where both are known."""
    for name, width in feature_patch_widths(view).items():
        if model_um and not is_same_magnification(width, model_um):
            return [
                f"the patches are {width:g} µm wide in {name}, and the model's {model_um:g} µm; extract the features "
                "at the model's scale, or check the pixel sizes, and that CLAM's `patches` lie beside its features"
            ]
    return []


def is_same_width(first_um: float | None, second_um: float | None) -> bool:
    """Return whether two widths of patches are of the same scale, or both unknown."""
    return is_same_scale(first_um, second_um) if first_um and second_um else first_um == second_um


def describe_width(patch_um: float | None) -> str:
    """Return the words that follow "its patches are" for this width."""
    return f"{patch_um} µm wide" if patch_um else "of no known scale"


def pretraining_problems(view: View, real_um: float | None) -> list[Message]:
    """Return what stops a view from being learned before real patches that are `real_um` microns wide."""
    problems = training_problems(view) + oversized_problems(view)
    if not problems and not is_same_width(view.patch_um, real_um):
        pretraining, real = map(describe_width, (view.patch_um, real_um))
        problems.append(f"its patches are {pretraining} and the real ones {real}; use one scale")
    return problems


def oversized_problems(view: View) -> list[Message]:
    """Return a problem if the view was sampled with `--size`. Where no pixel size is known, nothing else shows it."""
    generators = [view.part_metadata(entry).get("generator", {}) for entry in view.entries if entry.kind == "generated"]
    resolution = min((generator.get("resolution", view.size) for generator in generators), default=view.size)
    if resolution >= view.size:
        return []
    return [
        f"its images are {view.size} px wide, and so show more tissue than the {resolution} px patches that their "
        "generator learned; sample a set without --size for this"
    ]


def mixed_scale_problems(images: Sequence[Entry | InspectedImage], only_ready_made: bool = False) -> list[Message]:
    """Return a problem if only some images have a scale.

    With `only_ready_made`, slides that are cut by pixels may still stand beside slides of known scale.
    """
    names = defaultdict(list)
    for image in images:
        scale, name = _scale_and_name(image)
        names[scale].append(name)
    if len(names) < 2 or (only_ready_made and ScaleKind.UNSCALED_PATCH not in names):
        return []
    kinds = " and ".join(
        f"{pluralise(len(image_names), 'image')} {scale.value} ({join_names(image_names, MAX_NAMED)})"
        for scale, image_names in names.items()
    )
    return [
        Problem(
            None,
            f"it mixes {kinds}, which a network would tell apart by their scale",
            (
                "give the missing pixel sizes with ",
                TileOption("mpp"),
                " or a table's `mpp` column, or keep these images apart",
            ),
        )
    ]


def _scale_and_name(image: Entry | InspectedImage) -> tuple[ScaleKind, str]:
    """Return what is known of an image's scale, and the image's name for a message."""
    if isinstance(image, Entry):
        has_scale = bool(image.patch_um)
        ready_made = image.kind != "slide"
        name = image.name
    else:
        has_scale = bool(image.mpp or image.exported_um)
        ready_made = image.row.ready_made
        name = f"{image.row.place}: {image.row.path.name}" if image.row.line else image.row.path.name
    if has_scale:
        return ScaleKind.KNOWN, name
    if ready_made:
        return ScaleKind.UNSCALED_PATCH, name
    return ScaleKind.UNSCALED_SLIDE, name


def differing_tile_settings(cut_by: TileSettings, wanted: TileSettings, entries: Sequence[Entry]) -> list[str]:
    """Return the names of the settings that differ, among those that shaped these entries.

    Args:
        cut_by: The settings by which the entries were cut.
        wanted: The settings to compare them with.
        entries: They decide which settings matter: only `size` shapes a ready-made patch, for example.
    """
    slides = [entry for entry in entries if entry.kind == "slide"]
    unused = set[str]()
    if not entries:
        unused.add("size")
    if not slides:
        unused |= TileSettings.model_fields.keys() - {"size"}
    if not any(entry.in_regions for entry in slides):
        unused |= {"roi_include", "roi_exclude"}
    if not any(entry.is_czi for entry in slides):
        unused.add("czi_colour")
    if cut_by.patch_px and wanted.patch_px:
        unused.add("patch_um")
    return [
        name
        for name, value in wanted
        if name not in unused and _normalise_setting(value) != _normalise_setting(getattr(cut_by, name))
    ]


def _normalise_setting(setting: object) -> object:
    """Return a setting as it is compared: region classes count in any order and letter case."""
    return {name.strip().casefold() for name in setting} if isinstance(setting, tuple) else setting


def format_tile_settings(settings: TileSettings, names: Sequence[str]) -> str:
    """List the named settings with their values, as in `min_tissue 0.1, roi_exclude Vessel`."""
    values = {name: getattr(settings, name) for name in names}
    shown = {name: "+".join(value) if isinstance(value, tuple) else value for name, value in values.items()}
    return ", ".join(f"{name} {'none' if value in ('', None) else value}" for name, value in shown.items())
