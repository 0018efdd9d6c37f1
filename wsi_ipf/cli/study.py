"""study and demo."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import wsi_ipf
from wsi_ipf.cli import options
from wsi_ipf.cli.models import summarise
from wsi_ipf.cli.options import finish, listed
from wsi_ipf.progress import Terminal, counted


class Stage(StrEnum):
    TILE = "tile"


def demo(output: options.Output = Path("demo")) -> None:
    """Draw a small cohort of lung-like slides and run a study on it."""
    summarise(wsi_ipf.run_demo(output, reporter=Terminal()))


def study(
    cohort: Annotated[Path, Argument(metavar="COHORT", help="A table with the columns case, label and path.")],
    output: options.Output,
    preset: options.Preset = None,
    config: options.Config = None,
    positive: options.Positive = None,
    negative: options.Negative = None,
    exclude: options.Exclude = None,
    arms: Annotated[str | None, Option(metavar="A,B", help="Default real,gan.")] = None,
    backbones: Annotated[str | None, Option(metavar="A,B", help="timm model names.")] = None,
    folds: Annotated[int | None, Option(help="Default 5.")] = None,
    seed: options.Seed = None,
    mpp: options.Mpp = None,
    roi_include: options.RoiInclude = None,
    roi_exclude: options.RoiExclude = None,
    until: Annotated[Stage | None, Option(help="Stop after tiling, to read the quality page.")] = None,
    skip_failed: Annotated[bool, Option("--skip-failed", help="Go on without unreadable or empty slides.")] = False,
    different_patients: options.DifferentPatients = False,
) -> None:
    """Cross-validate by case, with and without GAN pretraining, and write a report."""
    arguments: dict[str, Any] = {
        "preset": preset,
        "config": config,
        "positive": positive,
        "negative": listed(negative),
        "exclude": listed(exclude),
        "arms": listed(arms),
        "backbones": listed(backbones),
        "folds": folds,
        "seed": seed,
        "mpp": mpp,
        "tiling": {"roi_include": listed(roi_include), "roi_exclude": listed(roi_exclude)},
        "skip_failed": skip_failed,
        "reporter": Terminal(),
    }
    if until:
        tiled = wsi_ipf.tile_study(cohort, output, **arguments)
        print(f"Tiled into {counted(len(tiled.store), 'patch')}. See {tiled.store.path / 'quality.html'}")
        finish(tiled.failures + tiled.empty, "Left out")
    else:
        summarise(wsi_ipf.run_study(cohort, output, different_patients=different_patients, **arguments))
