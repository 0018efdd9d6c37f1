"""gan train, gan sample and gan audit."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

import wsi_ipf
from wsi_ipf.cli import options
from wsi_ipf.progress import Terminal, counted

app = Typer(help="Train generators, draw synthetic patches and audit them.", no_args_is_help=True)


@app.command()
def train(
    store: options.StorePath,
    output: options.Output,
    model: Annotated[str | None, Option(help="pggan (the default), dcgan or stylegan.")] = None,
    label: Annotated[str | None, Option(help="Train for this label only.")] = None,
    preset: options.Preset = None,
    config: options.Config = None,
    seed: options.Seed = None,
) -> None:
    """Train a generator for each label in a store."""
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
    print(f"{output} generates {', '.join(described['label'] for described in trained.details['classes'])}.")


@app.command()
def sample(
    generators: Annotated[list[Path], Argument(metavar="GENERATOR...")],
    count: Annotated[int, Option("--count", "-n", help="Patches for each label.")],
    output: options.Output,
    seed: int = 0,
) -> None:
    """Write a store of synthetic patches."""
    store = wsi_ipf.sample(generators, output, count, seed=seed, reporter=Terminal())
    print(f"{output} holds {counted(len(store), 'synthetic patch')}.")


@app.command()
def audit(
    store: Annotated[Path, Argument(metavar="STORE", help="Synthetic patches.")],
    training: Annotated[Path, Option("--train", metavar="STORE", help="The store that trained the generators.")],
    output: options.Output,
    held_out: Annotated[Path | None, Option(metavar="STORE", help="Real patches of other cases.")] = None,
    compare: Annotated[list[Path] | None, Option(metavar="STORE", help="Another synthetic set; repeatable.")] = None,
) -> None:
    """Measure how like real tissue a synthetic set is, and find copies of training patches."""
    figures = wsi_ipf.audit_synthetic(
        store, training, output, held_out=held_out, compare=compare or (), reporter=Terminal()
    )
    for label, found in figures.items():
        summary = (
            "kernel distance {kernel_distance:.2f}, precision {precision:.2f}, recall {recall:.2f}, copied {copied:.1%}"
        )
        verdict = "Passed." if found["passed"] else f"Failed: {'; '.join(found['failures'])}."
        print(f"{label}: {summary.format(**found)}. {verdict}")
    print(f"The report is {output / 'report.html'}")
