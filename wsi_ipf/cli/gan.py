"""The `gan` commands: `train`, `sample` and `audit`, and `share`, which runs all three."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option, Typer

import wsi_ipf
from wsi_ipf.cli import options
from wsi_ipf.cli.messages import finish_command, report_line
from wsi_ipf.core.progress import Terminal, pluralise

app = Typer(help="Train generators, draw synthetic patches and audit them.", no_args_is_help=True)

TRAIN_HELP = "The store that trained the generators; for a received set, your own real patches."
RECEIVED_HELP = "The set has no lineage, and its generators learned from other images than --train."


@app.command()
def train(
    store: options.StorePath,
    output: options.Output,
    model: options.GanModel = None,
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
    labels = [learned.label for learned in TrainedGenerator.from_artifact(trained).classes]
    print(f"{output} generates {', '.join(labels)}.")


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
    print(f"{output} holds {pluralise(len(store), 'synthetic patch')}.")


@app.command()
def audit(
    store: Annotated[Path, Argument(metavar="STORE", help="Synthetic patches.")],
    training: Annotated[Path, Option("--train", metavar="STORE", help=TRAIN_HELP)],
    output: options.Output,
    held_out: Annotated[Path | None, Option(metavar="STORE", help="Real patches of other cases.")] = None,
    compare: Annotated[list[Path] | None, Option(metavar="STORE", help="Another synthetic set; repeatable.")] = None,
    received: Annotated[bool, Option("--received", help=RECEIVED_HELP)] = False,
) -> None:
    """Measure how like real tissue a synthetic set is, and find copies of training patches. Exits 1 if it fails."""
    metrics_by_label = wsi_ipf.audit_synthetic(
        store, training, output, held_out=held_out, compare=compare or (), received=received, reporter=Terminal()
    )
    print(report_line(output))
    if any(metrics["failures"] for metrics in metrics_by_label.values()):
        raise Exit(1)


@app.command()
def share(
    cohort: Annotated[Path, Argument(metavar="COHORT", help="A cohort table, a store, or a study's folder.")],
    output: options.Output,
    count: Annotated[int, Option("--count", "-n", help="Patches for each label.")] = 1000,
    exclude: options.Exclude = None,
    preset: options.Preset = None,
    config: options.Config = None,
    seed: options.Seed = None,
    mpp: options.Mpp = None,
) -> None:
    """Make an audited synthetic set for another lab, with its datasheet. Exits 1 if it fails its audit."""
    shared = wsi_ipf.share_synthetic(
        cohort,
        output,
        count=count,
        exclude=options.split_commas(exclude),
        mpp=mpp,
        preset=preset,
        config=config,
        seed=seed,
        reporter=Terminal(),
    )
    if shared.export:
        outcome = f"Send {shared.export}, and nothing else from {output}: the rest holds your patients' data."
    else:
        outcome = "Nothing was exported."
    lines = [shared.verdict.sentence, report_line(output / "audit"), outcome]
    finish_command(output, lines, shared.problems, heading="Left out")
    if not shared.export:
        raise Exit(1)
