"""gan audit."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

import wsi_ipf
from wsi_ipf.cli import options
from wsi_ipf.core.progress import Terminal

TRAIN_HELP = "The store that trained the generators; for a received set, your own real patches."
RECEIVED_HELP = "The set has no lineage, and its generators learned from other images than --train."


def audit(
    store: Annotated[Path, Argument(metavar="STORE", help="Synthetic patches.")],
    training: Annotated[Path, Option("--train", metavar="STORE", help=TRAIN_HELP)],
    output: options.Output,
    held_out: Annotated[Path | None, Option(metavar="STORE", help="Real patches of other cases.")] = None,
    compare: Annotated[list[Path] | None, Option(metavar="STORE", help="Another synthetic set; repeatable.")] = None,
    received: Annotated[bool, Option("--received", help=RECEIVED_HELP)] = False,
) -> None:
    """Measure how like real tissue a synthetic set is, and find copies of training patches. Exits 1 if it fails."""
    labels = wsi_ipf.audit_synthetic(
        store, training, output, held_out=held_out, compare=compare or (), received=received, reporter=Terminal()
    )
    print(f"The report is {output / 'report.html'}")
    if any(figures["failures"] for figures in labels.values()):
        raise Exit(1)
