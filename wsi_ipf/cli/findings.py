"""The `findings` commands: `study`, `discover` and `predict`."""

import math
import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

import wsi_ipf
from wsi_ipf.cli import options
from wsi_ipf.cli.messages import MAX_PRINTED_CASES, caveat_lines, finish_command, print_results, report_line
from wsi_ipf.cli.options import split_commas
from wsi_ipf.core.progress import Terminal, pluralise
from wsi_ipf.experiment.results import SLIDES_CSV

app = Typer(help="Map findings, such as fibrosis and fibroblastic foci, and measure them.", no_args_is_help=True)


@app.command()
def study(
    cohort: Annotated[
        list[Path],
        Argument(
            metavar="COHORT",
            help="A table with the columns case, path and findings. With --clusters, any input of `discover`.",
        ),
    ],
    output: options.Output,
    clusters: Annotated[
        Path | None, Option(metavar="DIR|TABLE", help="Learn from the named clusters of `findings discover`.")
    ] = None,
    unoutlined: Annotated[
        str | None, Option(help="What tissue outside the outlines is: other, unknown, or auto (the default).")
    ] = None,
    ignore: Annotated[str | None, Option(metavar="A,B", help="Region classes that are no findings.")] = None,
    preset: options.Preset = None,
    config: options.Config = None,
    backbone: options.FrozenBackbone = None,
    folds: Annotated[int | None, Option(help="Default 5, or the number of outlined cases if that is less.")] = None,
    seed: options.Seed = None,
    mpp: options.Mpp = None,
    skip_failed: options.SkipFailed = False,
    different_patients: options.DifferentPatients = False,
    devices: options.Devices = None,
    scheduler: options.Scheduler = None,
) -> None:
    """Learn findings, validate by case, and map every slide."""
    results = wsi_ipf.study_findings(
        cohort,
        output,
        clusters=clusters,
        findings={"unoutlined": unoutlined, "ignore": split_commas(ignore)},
        preset=preset,
        config=config,
        backbone=backbone,
        folds=folds,
        seed=seed,
        mpp=mpp,
        skip_failed=skip_failed,
        different_patients=different_patients,
        devices=split_commas(devices),
        scheduler=scheduler,
        reporter=Terminal(),
    )
    print_results(results)


@app.command()
def discover(
    inputs: options.Inputs,
    output: options.Output,
    clusters: Annotated[int, Option(help="How many.")] = 20,
    split: Annotated[int, Option(help="Tiles along a patch's side: 1, 2 or 4.")] = 2,
    preset: options.Preset = None,
    config: options.Config = None,
    backbone: options.FrozenBackbone = None,
    seed: options.Seed = None,
    mpp: options.Mpp = None,
    skip_failed: options.SkipFailed = False,
    devices: options.Devices = None,
    scheduler: options.Scheduler = None,
) -> None:
    """Cluster like tissue, for a pathologist to name. It needs no outlines."""
    results = wsi_ipf.discover_findings(
        inputs,
        output,
        clusters=clusters,
        split=split,
        preset=preset,
        config=config,
        backbone=backbone,
        seed=seed,
        mpp=mpp,
        skip_failed=skip_failed,
        devices=split_commas(devices),
        scheduler=scheduler,
        reporter=Terminal(),
    )
    study_command = ["wsi-ipf", "findings", "study", *inputs, "--clusters", output]
    for option, value in {"--preset": preset, "--config": config, "--backbone": backbone, "--mpp": mpp}.items():
        if value:
            study_command += [option, str(value)]
    if skip_failed:
        study_command.append("--skip-failed")
    lines = [
        *caveat_lines(results),
        f"Name the {len(results.tables['clusters'])} clusters on their page: wsi-ipf view {shlex.quote(str(output))}",
        f"Or look at {output / 'clusters.html'}, and fill in {output / 'clusters.csv'}",
        f"Then run: {shlex.join(map(str, study_command))} -o DIR",
    ]
    finish_command(output, lines, results.problems, heading="Left out")


@app.command()
def predict(
    model: Annotated[Path, Argument(metavar="MODEL", help="The model folder of a `findings study`.")],
    inputs: options.Inputs,
    output: options.Output,
    whole_slide: options.WholeSlide = False,
    patch_um: options.PatchUm = None,
    mpp: options.Mpp = None,
    roi: options.Roi = None,
    scene: options.Scene = None,
    workers: options.WorkerCount = None,
    devices: options.Devices = None,
) -> None:
    """Map new slides. They are tiled as the model's training slides were."""
    results = wsi_ipf.predict_findings(
        model,
        inputs,
        output,
        whole_slide=whole_slide,
        patch_um=patch_um,
        mpp=mpp,
        roi=roi,
        scene=scene,
        workers=workers,
        devices=split_commas(devices),
        reporter=Terminal(),
    )
    from wsi_ipf.pathology.overlay.scores import case_caveat  # slow to import

    lines = []
    for row in results.cases.head(MAX_PRINTED_CASES).to_dict("records"):
        shares = [_format_share(column, row[column]) for column in row if column.endswith("_share")]
        lines.append(f"{row['case']}: {', '.join(shares)}. {case_caveat(row)}".strip())
    lines += caveat_lines(results)
    lines.append(f"The shares and areas of {pluralise(len(results.slides), 'slide')} are in {output / SLIDES_CSV}")
    finish_command(output, [*lines, report_line(output)], results.problems)


def _format_share(column: str, share: float) -> str:
    amount = "not measurable" if math.isnan(share) else f"{share:.1%}"
    return f"{column.removesuffix('_share')} {amount}"
