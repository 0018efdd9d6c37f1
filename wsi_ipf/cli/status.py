"""status."""

from pathlib import Path
from typing import Annotated

from typer import Argument

import wsi_ipf
from wsi_ipf.core.progress import duration


def status(folder: Annotated[Path, Argument(metavar="DIR", help="The -o of a command.")]) -> None:
    """Show how far a run has come."""
    found = wsi_ipf.status(folder)
    if found.active:
        print(f"{folder}: running.")
    elif found.finished:
        print(f"{folder}: finished.")
    else:
        print(f"{folder}: not running. The same command goes on from here.")
    if found.done or found.running or found.left:
        print(f"Tasks: {len(found.done)} done, {len(found.running)} running, {len(found.left)} left.")
    for task in found.running:
        print(f"  {task.name}: {task.share:.0%}")
    if found.running or found.left:
        print(
            f"Time left: {'not known yet' if found.seconds_left is None else f'about {duration(found.seconds_left)}'}."
        )
    if found.sample_grid:
        print(f"Last sample grid: {found.sample_grid}")
    if found.log:
        print(f"Log: {found.log}")
