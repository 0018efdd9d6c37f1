"""gan audit."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import wsi_ipf
from wsi_ipf.cli import options
from wsi_ipf.core.progress import Terminal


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
