"""The `study` and `demo` commands.

`study` gathers its options and calls one function of `wsi_ipf`:

    --print-config   settings_file   in pathology/study/recipe.py
    --until tile     tile_study      in pathology/study/run.py
    --dry-run        plan_study      in pathology/study/run.py
    otherwise        run_study       in pathology/study/run.py
"""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import wsi_ipf
from wsi_ipf.cli import options
from wsi_ipf.cli.messages import finish_command, print_slide_results
from wsi_ipf.cli.options import split_commas
from wsi_ipf.core.progress import Terminal, pluralise
from wsi_ipf.pathology.study.arms import ARMS


class StudyStage(StrEnum):
    """A stage after which `--until` can stop a study."""

    TILE = "tile"


def study(
    cohort: Annotated[
        Path | None, Argument(metavar="COHORT", help="A table with the columns case, label and path, or a store.")
    ] = None,
    output: options.OptionalOutput = None,
    preset: options.Preset = None,
    config: options.Config = None,
    positive: options.Positive = None,
    negative: options.Negative = None,
    classes: options.MulticlassLabels = None,
    exclude: options.Exclude = None,
    labels: Annotated[
        Path | None, Option(metavar="TABLE", help="For a store: the cases to use, with other labels than its own.")
    ] = None,
    arms: Annotated[str | None, Option(metavar="A,B", help=f"Of {', '.join(ARMS)}.")] = None,
    covariates: Annotated[
        str | None,
        Option(metavar="A,B", help="Columns such as age,sex,fvc. Adds the arms clinical and clinical+slide."),
    ] = None,
    covariates_from: options.CovariatesFrom = None,
    backbones: Annotated[
        str | None, Option(metavar="A,B", help="timm names, hf-hub: names or files of weights.")
    ] = None,
    folds: Annotated[int | None, Option(help="Default 5.")] = None,
    site_folds: Annotated[bool, Option("--site-folds", help="Keep each site within one fold.")] = False,
    repeats: Annotated[int | None, Option(help="Fit every classifier this many times.")] = None,
    gan_model: options.GanModel = None,
    features: options.Features = None,
    synthetic: Annotated[
        list[Path] | None, Option(metavar="STORE", help="Also learn from another lab's synthetic set; repeatable.")
    ] = None,
    pool: Annotated[
        list[Path] | None, Option(metavar="MODEL", help="Also learn from another lab's exported model; repeatable.")
    ] = None,
    prevalence: options.Prevalence = None,
    seed: options.Seed = None,
    mpp: options.Mpp = None,
    roi_include: options.RoiInclude = None,
    roi_exclude: options.RoiExclude = None,
    until: Annotated[StudyStage | None, Option(help="Stop after tiling, to read the quality page.")] = None,
    skip_failed: options.SkipFailed = False,
    different_patients: options.DifferentPatients = False,
    devices: options.Devices = None,
    tasks_per_gpu: Annotated[
        int | None, Option(min=1, max=32, help="Tasks at once on each GPU. Default: as its memory allows.")
    ] = None,
    scheduler: options.Scheduler = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Tile, and list the tasks with their time and disk.")] = False,
    print_config: Annotated[
        bool, Option("--print-config", help="Print the settings, as a file to start from.")
    ] = False,
) -> None:
    """Cross-validate by case, with and without GAN pretraining, and write a report."""
    # Where a setting is None, the settings file or the preset decides.
    settings: dict[str, Any] = {
        "preset": preset,
        "config": config,
        "positive": positive,
        "negative": split_commas(negative),
        "classes": split_commas(classes),
        "exclude": split_commas(exclude),
        "arms": split_commas(arms),
        "covariates": split_commas(covariates),
        "backbones": split_commas(backbones),
        "folds": folds,
        "seed": seed,
        "site_folds": site_folds or None,
        "repeats": repeats,
        "prevalence": prevalence,
        "generator": {"model": gan_model},
        "tiling": {"roi_include": split_commas(roi_include), "roi_exclude": split_commas(roi_exclude)},
    }
    if print_config:
        print(wsi_ipf.settings_file(**settings), end="")
        return
    if not cohort or not output:
        raise wsi_ipf.InputError("Give a cohort table and a folder: wsi-ipf study COHORT -o DIR")

    # The remaining options are not settings: they name inputs, waive checks or choose hardware.
    input_options: dict[str, Any] = {
        "mpp": mpp,
        "skip_failed": skip_failed,
        "scheduler": scheduler,
        "reporter": Terminal(),
        "labels": labels,
        "covariates_from": covariates_from or (),
        "features": features,
    }
    training_options: dict[str, Any] = {
        "synthetic": synthetic,
        "pool": pool,
        "different_patients": different_patients,
        "devices": split_commas(devices),
        "tasks_per_gpu": tasks_per_gpu,
    }

    if until:
        from wsi_ipf.experiment.publisher import QUALITY_PAGE  # slow to import

        tiled = wsi_ipf.tile_study(cohort, output, **settings, **input_options)
        summary = f"Tiled into {pluralise(len(tiled.store), 'patch')}. See {tiled.store.path / QUALITY_PAGE}"
        finish_command(output, [summary], tiled.problems, heading="Left out")
    elif dry_run:
        wsi_ipf.plan_study(cohort, output, **settings, **input_options, **training_options)  # it prints the plan
    else:
        results = wsi_ipf.run_study(cohort, output, **settings, **input_options, **training_options)
        print_slide_results(results)


def demo(output: options.Output = Path("demo")) -> None:
    """Draw a small cohort of lung-like slides and run a study on it."""
    results = wsi_ipf.run_demo(output, reporter=Terminal())
    print_slide_results(results)
