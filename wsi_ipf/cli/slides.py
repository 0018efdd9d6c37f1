"""The commands that read slides: `info`, `tile` and `features`."""

import json
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import wsi_ipf
from wsi_ipf.cli import options
from wsi_ipf.cli.messages import finish_command
from wsi_ipf.cli.options import split_commas
from wsi_ipf.core.errors import Problem, group_messages
from wsi_ipf.core.progress import Terminal, pluralise


def info(slide: Annotated[Path, Argument(metavar="SLIDE")], as_json: options.Json = False) -> None:
    """Show a slide's size, pixel size, levels and format."""
    metadata = wsi_ipf.slide_info(slide)
    if as_json:
        print(json.dumps(metadata, indent=1))
        return
    print(f"format: {metadata['format']}")
    print(f"width: {metadata['width']}")
    print(f"height: {metadata['height']}")
    print(f"mpp: {metadata['mpp'] or 'not recorded; `tile` needs --mpp'}")
    print(f"levels: {len(metadata['levels'])}")
    for level in metadata["levels"]:
        print("  {width} x {height}, downsample {downsample:g}".format(**level))
    for scene in metadata["scenes"]:
        print("scene {scene}: {width} x {height} at {x}, {y}".format(**scene))
    if metadata["unusable"]:
        print(f"It cannot be tiled: {metadata['unusable']}.")


@options.with_tiling_options
def tile(
    inputs: options.Inputs,
    output: options.Output,
    class_folders: options.ClassFolders = None,
    workers: options.WorkerCount = None,
    scheduler: options.Scheduler = None,
    **tiling: Any,
) -> None:
    """Cut slides into patches of tissue, and add them to a store."""
    from wsi_ipf.experiment.publisher import QUALITY_PAGE  # slow to import

    tiled = wsi_ipf.tile(
        inputs,
        output,
        class_folders=class_folders,
        workers=workers,
        scheduler=scheduler,
        reporter=Terminal(),
        **tiling,
    )
    patches = pluralise(len(tiled.store), "patch")
    images = pluralise(len(tiled.store.entries), "image")
    lines = group_messages(tiled.empty_problems)
    lines.append(f"{output} holds {patches} of {images}. See {output / QUALITY_PAGE}")
    failures = list(tiled.read_problems)
    if not len(tiled.store):
        failures.append(Problem(output, "has no patches."))
    finish_command(output, lines, failures)


class FeatureFormatChoice(StrEnum):
    """A layout of feature files that `--format` offers."""

    TRIDENT = "trident"
    STAMP = "stamp"
    CLAM = "clam"


@options.with_tiling_options
def features(
    inputs: options.Inputs,
    output: options.Output,
    backbone: Annotated[
        str | None, Option(help="A foundation model such as uni, a timm name, an hf-hub: name or a file of weights.")
    ] = None,
    layout: Annotated[
        FeatureFormatChoice, Option("--format", help="The program whose layout the files follow.")
    ] = FeatureFormatChoice.TRIDENT,
    preset: options.Preset = None,
    config: options.Config = None,
    devices: Annotated[str | None, Option(metavar="0", help="A GPU by number, or cpu. Default: the first.")] = None,
    **tiling: Any,
) -> None:
    """Write each slide's patch features to a file that TRIDENT, CLAM or STAMP reads."""
    extracted = wsi_ipf.extract_features(
        inputs,
        output,
        backbone=backbone,
        format=layout.value,
        preset=preset,
        config=config,
        devices=split_commas(devices),
        reporter=Terminal(),
        **tiling,
    )
    summary = f"{pluralise(len(extracted.files), 'file')} of features in {output}"
    finish_command(output, [summary], extracted.problems)
