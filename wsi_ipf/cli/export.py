"""export."""

import wsi_ipf
from wsi_ipf.cli import options
from wsi_ipf.core.progress import Terminal


def export(store: options.StorePath, output: options.Output) -> None:
    """Write a store's patches as PNG files, with a cohort table."""
    print(f"The patches are listed in {wsi_ipf.export(store, output, reporter=Terminal())}")
