"""The commands that prepare a machine: `doctor` and `weights fetch`."""

from itertools import groupby
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

import wsi_ipf
from wsi_ipf.cli import options
from wsi_ipf.cli.messages import finish_command, raise_on_failures
from wsi_ipf.cli.options import split_commas
from wsi_ipf.core.progress import Terminal, pluralise

weights_app = Typer(help="Pretrained weights, for machines without internet.", no_args_is_help=True)


def doctor(
    folder: Annotated[Path, Argument(metavar="[DIR]", help="Where results will go.")] = Path(),
    benchmark: Annotated[
        bool, Option("--benchmark", help="Also time training and scoring, in under two minutes.")
    ] = False,
) -> None:
    """Check devices, readers, weights and free disk."""
    checks = wsi_ipf.diagnose(folder)
    for topic, topic_checks in groupby(checks, lambda check: check.topic):
        print(topic)
        for check in topic_checks:
            print(f"  {check.state:6} {check.text}")
            if check.remedy:
                print(f"         {check.remedy}")
    broken = [check.text for check in checks if check.state == "broken"]
    if benchmark and not broken:
        print(f"\n{wsi_ipf.benchmark(reporter=Terminal())}")
    raise_on_failures(broken, heading="Broken")


@weights_app.command()
def fetch(
    output: options.Output,
    preset: options.Preset = None,
    config: options.Config = None,
    backbones: Annotated[str | None, Option(metavar="A,B", help="In place of the preset's.")] = None,
    gan_model: options.GanModel = None,
) -> None:
    """Download the weights that a study needs into a folder."""
    fetched = wsi_ipf.fetch_weights(
        output,
        preset=preset,
        config=config,
        backbones=split_commas(backbones),
        generator={"model": gan_model},
        reporter=Terminal(),
    )
    summary = f"{output} holds {pluralise(len(fetched.files), 'file')}. Copy it over, and set WSI_IPF_WEIGHTS to it."
    finish_command(output, [summary], fetched.failures)
