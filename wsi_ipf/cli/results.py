"""The commands that read a run's folder: `status`, `compare`, `view`, `figure` and `export`."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import wsi_ipf
from wsi_ipf.cli import options
from wsi_ipf.cli.messages import finish_command, report_line
from wsi_ipf.cli.options import split_commas
from wsi_ipf.core.errors import InputError
from wsi_ipf.core.progress import Terminal, format_duration

SCORES_HELP = "A folder of results, or a table with the columns case, label, probability and fold."
FORMAT_HELP = "For a store: png (the default), imagefolder or webdataset."


def status(folder: Annotated[Path, Argument(metavar="DIR", help="The -o of a command.")]) -> None:
    """Show how far a run has come."""
    progress = wsi_ipf.status(folder)
    if progress.active:
        print(f"{folder}: running.")
    elif progress.finished:
        print(f"{folder}: finished.")
    else:
        print(f"{folder}: not running. The same command goes on from here.")
    if progress.done or progress.running or progress.left:
        print(f"Tasks: {len(progress.done)} done, {len(progress.running)} running, {len(progress.left)} left.")
    for task in progress.running:
        print(f"  {task.name}: {task.share:.0%}")
    if progress.running or progress.left:
        if progress.seconds_left is None:
            print("Time left: not known yet.")
        else:
            print(f"Time left: about {format_duration(progress.seconds_left)}.")
    if progress.sample_grid:
        print(f"Last sample grid: {progress.sample_grid}")
    if progress.log:
        print(f"Log: {progress.log}")


def compare(
    first: Annotated[Path, Argument(metavar="A", help=SCORES_HELP)],
    second: Annotated[Path, Argument(metavar="B", help="Another, of the same cases.")],
    output: Annotated[Path | None, Option("--output", "-o", help="A folder for the report.")] = None,
    positive: Annotated[
        str | None, Option(metavar="LABEL", help="The positive label. Default: the folders' own, or IPF.")
    ] = None,
    arms: Annotated[
        str | None, Option(metavar="A,B", help="An arm of each study. Default: their primary arms.")
    ] = None,
) -> None:
    """Test whether A separates the classes better than B, on the same cases."""
    metrics = wsi_ipf.compare(first, second, output, positive, arms=split_commas(arms), reporter=Terminal())
    lines = [*metrics["finding"], *metrics["warnings"]]
    if output:
        finish_command(output, [*lines, report_line(output)])
    else:
        print(*lines, sep="\n")


def view(
    folder: Annotated[Path, Argument(metavar="DIR", help="From `study`, `predict`, `evaluate` or `findings`.")],
    slides: Annotated[
        Path | None,
        Option(metavar="FOLDER", help="Where the slides are now, under any names. It is remembered."),
    ] = None,
    port: Annotated[int, Option(min=0, max=65535, help="Default: any free one.")] = 0,
) -> None:
    """Look at the slides under their maps, or name clusters, in a browser."""
    with wsi_ipf.Viewer(folder, slides=slides, port=port, reporter=Terminal()) as viewer, suppress(KeyboardInterrupt):
        # No browser is started: the machine's other users could read the address from its command line.
        port = viewer.server_port
        print(f"Open {viewer.url}\nFrom another computer, first run: ssh -N -L {port}:127.0.0.1:{port} THIS_MACHINE")
        print("The address is a password. Ctrl-C stops the viewer.", flush=True)
        viewer.serve_forever()


def figure(
    folder: Annotated[Path, Argument(metavar="DIR", help="From `study`, `predict` or `evaluate`.")],
    slide: Annotated[str, Argument(metavar="SLIDE", help="Its name in slides.csv.")],
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="A .png, .svg or .pdf file.")],
    class_name: Annotated[
        str | None, Option("--class", metavar="LABEL", help="Of several diagnoses, whose map. Default: the call.")
    ] = None,
    colours: Annotated[str | None, Option(metavar="NAME", help="A matplotlib colour map, such as coolwarm.")] = None,
    opacity: Annotated[float, Option(help="Of the map, from 0 to 1.")] = 0.65,
    region: Annotated[
        str | None, Option(metavar="X,Y,WIDTH,HEIGHT", help="In full-resolution pixels. Default: the whole slide.")
    ] = None,
    width_mm: Annotated[float, Option(help="The width of the whole figure.")] = 120,
    dpi: Annotated[int, Option(help="Dots per inch.")] = 300,
    insets: Annotated[int, Option(metavar="N", help="Enlarge so many of the highest patches.")] = 0,
    side_by_side: Annotated[bool, Option("--side-by-side", help="Add the bare slide.")] = False,
    slides: Annotated[Path | None, Option(metavar="FOLDER", help="Where the slide is now, under any name.")] = None,
) -> None:
    """Draw one slide under its map, for a paper."""
    try:
        box = None if region is None else [float(number) for number in region.split(",")]
    except ValueError:
        raise InputError(f"--region must be four numbers, X,Y,WIDTH,HEIGHT, not {region}.") from None
    written = wsi_ipf.draw_figure(
        folder,
        slide,
        output,
        class_name=class_name,
        colours=colours,
        opacity=opacity,
        region=box,
        width_mm=width_mm,
        dpi=dpi,
        insets=insets,
        side_by_side=side_by_side,
        slides=slides,
        reporter=Terminal(),
    )
    print(f"The figure is {written}")


def export(
    source: Annotated[Path, Argument(metavar="STORE|MODEL|GENERATOR")],
    output: options.Output,
    format: Annotated[str | None, Option(metavar="NAME", help=FORMAT_HELP)] = None,
    statistics: Annotated[
        bool, Option(help="Whether a model keeps the statistics by which it is pooled and marks unfamiliar tissue.")
    ] = True,
) -> None:
    """Write patches, a model or a generator for other people. Only real patches carry case ids."""
    written = wsi_ipf.export(source, output, format=format, statistics=statistics, reporter=Terminal())
    if written == output:
        print(f"The copy is {written}")
    else:
        print(f"The patches are listed in {written}")
