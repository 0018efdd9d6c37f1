"""gan train and gan sample."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

import wsi_ipf
from wsi_ipf.cli import options
from wsi_ipf.cli.generator_options import Family
from wsi_ipf.core.progress import Terminal, counted

app = Typer(help="Train generators, draw synthetic patches and audit them.", no_args_is_help=True)


@app.command()
def train(
    store: options.StorePath,
    output: options.Output,
    model: Family = None,
    label: Annotated[str | None, Option(help="Train for this label only.")] = None,
    preset: options.Preset = None,
    config: options.Config = None,
    seed: options.Seed = None,
) -> None:
    """Train a generator for each label in a store."""
    from wsi_ipf.pathology.synthesis.record import TrainedGenerator  # it imports torch

    trained = wsi_ipf.train_generator(
        store,
        output,
        label=label,
        preset=preset,
        config=config,
        seed=seed,
        model=model,
        reporter=Terminal(),
    )
    print(f"{output} generates {', '.join(learned.label for learned in TrainedGenerator.of(trained).classes)}.")


@app.command()
def sample(
    generators: Annotated[list[Path], Argument(metavar="GENERATOR...")],
    count: Annotated[int, Option("--count", "-n", help="Patches for each label.")],
    output: options.Output,
    seed: int = 0,
    size: Annotated[
        int | None,
        Option(metavar="PX", help="Draw seamless images this wide, up to 4096, at the scale of the training patches."),
    ] = None,
) -> None:
    """Write a store of synthetic patches."""
    store = wsi_ipf.sample(generators, output, count, seed=seed, size=size, reporter=Terminal())
    print(f"{output} holds {counted(len(store), 'synthetic patch')}.")
