"""Arguments and options that several commands share.

Typer names an option after the parameter that it annotates. A default of None means that the option was not given, so
the settings file or the preset decides.
"""

from collections.abc import Callable
from functools import wraps
from inspect import Parameter, signature
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from gan.families import FAMILIES

OUTPUT_OPTION = Option("--output", "-o", help="The folder to write.")
BACKBONE_HELP = "A timm name, an hf-hub: name or a file of weights."

# Inputs and outputs
Inputs = Annotated[
    list[Path], Argument(metavar="INPUT...", help="Slides, a folder of them, a cohort table or a store.")
]
StorePath = Annotated[Path, Argument(metavar="STORE", help="A store from `tile`.")]
Output = Annotated[Path, OUTPUT_OPTION]
OptionalOutput = Annotated[Path | None, OUTPUT_OPTION]
Json = Annotated[bool, Option("--json")]

# Settings
Preset = Annotated[str | None, Option(help="quick, standard (the default) or paper.")]
Config = Annotated[Path | None, Option(help="A TOML file of settings. It overrides the preset; options override it.")]
Prevalence = Annotated[
    float | None, Option(metavar="SHARE", help="The positive label's share in your clinic, for predictive values.")
]
Seed = Annotated[int | None, Option(help="Default 0.")]
Backbone = Annotated[str | None, Option(help=BACKBONE_HELP)]
FrozenBackbone = Annotated[str | None, Option(help=f"{BACKBONE_HELP} It stays frozen.")]
_GAN_MODEL_CHOICES = [
    f"{name} (the default of {' and '.join(family.default_of)})" if family.default_of else name
    for name, family in FAMILIES.items()
]
GanModel = Annotated[str | None, Option(help=f"One of {', '.join(_GAN_MODEL_CHOICES)}.")]

# Labels
Positive = Annotated[str | None, Option(metavar="LABEL", help="The positive label. Default IPF.")]
Negative = Annotated[str | None, Option(metavar="A,B", help="The negative labels, if there are more than two labels.")]
MulticlassLabels = Annotated[
    str | None, Option(metavar="A,B,C", help="Several diagnoses, each with a probability, in place of --positive.")
]
Exclude = Annotated[str | None, Option(metavar="A,B", help="Labels to leave out.")]

# Further inputs of a model
Features = Annotated[
    Path | None,
    Option(metavar="DIR", help="Use each slide's .h5 file of features, from TRIDENT, CLAM, STAMP or `features`."),
]
CovariatesFrom = Annotated[
    list[Path] | None,
    Option(metavar="TABLE", help="A table with more covariates and a `case`, as from `ct density`. May be repeated."),
]

# Checks that the user can waive
SkipFailed = Annotated[bool, Option("--skip-failed", help="Go on without unreadable or empty slides.")]
DifferentPatients = Annotated[
    bool,
    Option("--different-patients", help="Cases that share only an id, or look like near copies, are different people."),
]
WholeSlide = Annotated[
    bool, Option("--whole-slide", help="Score all tissue, though the model was trained inside regions.")
]

# Hardware
Devices = Annotated[str | None, Option(metavar="0,1", help="GPUs by number, or cpu. Default: every GPU.")]
Scheduler = Annotated[str | None, Option(metavar="ADDRESS", help="A Dask scheduler whose workers share this storage.")]
WorkerCount = Annotated[int | None, Option("--workers", min=1, max=1024, help="Threads. Default: all cores, up to 32.")]

# Tiling
PatchUm = Annotated[float | None, Option(help="Patch width in microns. Default 492.8, or the model's.")]
PatchPx = Annotated[int | None, Option(help="Patch width in full-resolution pixels, in place of --patch-um.")]
Size = Annotated[int | None, Option(help="Stored patch width in pixels. Default 256.")]
MinTissue = Annotated[float | None, Option(help="Least share of tissue in a patch. Default 0.1.")]
MinFocus = Annotated[float | None, Option(help="Drop patches with a lower focus score.")]
Overlap = Annotated[float | None, Option(help="Share of its width by which a patch overlaps the next. Default 0.")]
Mpp = Annotated[float | None, Option(help="Microns per pixel, for slides that record none. A table's `mpp` overrides.")]
Roi = Annotated[Path | None, Option(help="A file of regions to stay inside, for one slide.")]
RoiInclude = Annotated[str | None, Option(metavar="A,B", help="Use only regions of these classes.")]
RoiExclude = Annotated[str | None, Option(metavar="A,B", help="Cut out regions of these classes.")]
Scene = Annotated[int | None, Option(help="Use only this scene of a file that has several.")]
TILING_OPTIONS = {
    "patch_um": PatchUm,
    "patch_px": PatchPx,
    "size": Size,
    "min_tissue": MinTissue,
    "min_focus": MinFocus,
    "overlap": Overlap,
    "mpp": Mpp,
    "roi": Roi,
    "roi_include": RoiInclude,
    "roi_exclude": RoiExclude,
    "scene": Scene,
}
ClassFolders = Annotated[
    bool | None,
    Option(help="Take the subfolders of a folder of pictures as labels. Default: if they look like classes."),
]


def split_commas(text: str | None) -> tuple[str, ...] | None:
    """Return the items of an option such as `A,B`, or None if the option was not given."""
    if text is None:
        return None
    return tuple(item.strip() for item in text.split(",") if item.strip())


def with_tiling_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add `TILING_OPTIONS` to a command whose last parameter is `**tiling`, which then receives them.

    An option that the command declares itself is not added.
    """

    @wraps(command)
    def tiling_command(**arguments: Any) -> None:
        for name in ("roi_include", "roi_exclude"):
            arguments[name] = split_commas(arguments[name])
        command(**arguments)

    # Typer reads the options from the signature, so they take the place of `**tiling` there.
    declared = signature(command)
    named_parameters = list(declared.parameters.values())[:-1]
    tiling_parameters = [
        Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=option)
        for name, option in TILING_OPTIONS.items()
        if name not in declared.parameters
    ]
    extended = declared.replace(parameters=[*named_parameters, *tiling_parameters])
    tiling_command.__signature__ = extended  # type: ignore[attr-defined]
    return tiling_command
