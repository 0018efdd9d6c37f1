"""export."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import wsi_ipf
from wsi_ipf.cli import options
from wsi_ipf.core.progress import Terminal

FORMAT_HELP = "For a store: png (the default), imagefolder or webdataset."


def export(
    source: Annotated[Path, Argument(metavar="STORE|MODEL|GENERATOR")],
    output: options.Output,
    format: Annotated[str | None, Option(metavar="NAME", help=FORMAT_HELP)] = None,
) -> None:
    """Write patches, a model or a generator for other people. Only real patches carry case ids."""
    written = wsi_ipf.export(source, output, format=format, reporter=Terminal())
    print(f"The copy is {written}" if written == output else f"The patches are listed in {written}")
