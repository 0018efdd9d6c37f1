"""Checking that patches which are learned or scored together were cut alike."""

from collections import defaultdict
from collections.abc import Sequence
from enum import Enum

from wsi_ipf.core.errors import Message, Problem, TileOption
from wsi_ipf.core.listing import join_names
from wsi_ipf.core.progress import pluralise
from wsi_ipf.pathology.cohort.sources import InspectedImage
from wsi_ipf.pathology.slides.settings import TileSettings
from wsi_ipf.pathology.store import Entry, View
from wsi_ipf.pathology.store.index import is_same_scale

MAX_NAMED = 5
NOMINAL_SPREAD = 1.5  # scanners differ by less than this at one nominal magnification


class ScaleKind(Enum):
    KNOWN = "of known scale"
    UNSCALED_SLIDE = "cut by pixels, with no pixel size"
    UNSCALED_PATCH = "ready-made, of no known scale"


def training_problems(view: View) -> list[Message]:
    """Differences in how slides were cut, which a network could learn in place of the disease."""
    problems = mixed_scale_problems(view.entries)
    if {True, False} <= {entry.in_regions for entry in view.entries}:
        problems.append("only some slides were cut inside regions; give regions for all or for none")
    if view.patch_um is None and (widths := [entry.patch_um for entry in view.entries if entry.patch_um]):
        problems.append(
            Problem(
                None,
                f"its patches are from {min(widths)} to {max(widths)} µm wide",
                ("cut them to one width with ", TileOption("patch_um")),
            )
        )
    return problems + _unlike_feature_files(view)


def _unlike_feature_files(view: View) -> list[Message]:
    """CLAM's files state no scale, but the slides' pixel sizes show one cut at 20x beside another at 40x."""
    widths = {}
    for entry in view.entries:
        if entry.features and (facts := view.part_metadata(entry))["mpp"] and (cell_px := facts["patches"]["size"][0]):
            widths[round(cell_px * facts["mpp"])] = entry.name
    if not widths or max(widths) <= NOMINAL_SPREAD * min(widths):
        return []
    narrow, wide = (f"{width} µm in {widths[width]}" for width in (min(widths), max(widths)))
    return [f"its patches are {narrow} and {wide}; extract all features at one scale, or check the pixel sizes"]


def pretraining_problems(view: View, real_um: float | None) -> list[Message]:
    """For a store that is learned before real patches of this width."""
    problems = training_problems(view) + oversized_problems(view)
    alike = is_same_scale(view.patch_um, real_um) if view.patch_um and real_um else view.patch_um == real_um
    if not problems and not alike:
        own, real = (f"{width} µm wide" if width else "of no known scale" for width in (view.patch_um, real_um))
        problems.append(f"its patches are {own} and the real ones {real}; use one scale")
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
    """A problem if only some have a scale. `only_ready_made` lets slides that are cut by pixels differ."""
    names = defaultdict(list)
    for image in images:
        scale, name = _scale_and_name(image)
        names[scale].append(name)
    if len(names) < 2 or (only_ready_made and ScaleKind.UNSCALED_PATCH not in names):
        return []
    kinds = " and ".join(
        f"{pluralise(len(found), 'image')} {scale.value} ({join_names(found, MAX_NAMED)})"
        for scale, found in names.items()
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
    if isinstance(image, Entry):
        known, ready_made, name = image.patch_um, image.kind != "slide", image.name
    else:
        row = image.row
        known, ready_made = image.mpp or image.exported_um, row.ready_made
        name = f"{row.place}: {row.path.name}" if row.line else row.path.name
    if known:
        return ScaleKind.KNOWN, name
    return ScaleKind.UNSCALED_PATCH if ready_made else ScaleKind.UNSCALED_SLIDE, name


def differing_tile_settings(cut_by: TileSettings, wanted: TileSettings, entries: Sequence[Entry]) -> list[str]:
    """The names of the settings that differ, among those that shaped these entries."""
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
        name for name, value in wanted if name not in unused and _compared(value) != _compared(getattr(cut_by, name))
    ]


def _compared(setting: object) -> object:
    """Region classes count in any order and letter case."""
    return {name.strip().casefold() for name in setting} if isinstance(setting, tuple) else setting


def format_tile_settings(settings: TileSettings, names: Sequence[str]) -> str:
    """As in `min_tissue 0.1, roi_exclude Vessel`."""
    values = {name: getattr(settings, name) for name in names}
    shown = {name: "+".join(value) if isinstance(value, tuple) else value for name, value in values.items()}
    return ", ".join(f"{name} {'none' if value in ('', None) else value}" for name, value in shown.items())
