"""An export's folder. Its key and its log must give away no more than its files do."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from wsi_ipf.core.errors import InputError
from wsi_ipf.core.log import LOG, logged
from wsi_ipf.core.progress import Reporter
from wsi_ipf.workflow.artifacts import MANIFEST, Artifact
from wsi_ipf.workflow.folders import building, is_finished
from wsi_ipf.workflow.records import Record


class Exported(Record):
    """In the details of every export's manifest."""

    exported_files: int = 0


def is_exported(output: Path, key: str, reporter: Reporter) -> bool:
    if not is_finished(output, key):
        return False
    if count_files(output) < Artifact.open(output).details_as(Exported).exported_files:
        raise InputError(
            f"{output}: holds this export, but some of its files are gone. Delete it, or choose another -o."
        )
    reporter.say(f"{output} is already finished.")
    return True


def count_files(folder: Path) -> int:
    return sum(1 for path in folder.rglob("*") if path.name not in (MANIFEST, LOG) and path.is_file())


@contextmanager
def exporting(output: Path, key: str, reporter: Reporter) -> Iterator[tuple[Path, Reporter]]:
    """The folder to write in, and a reporter that logs there. Tell it no case and no path.

    An error's message may hold both, but a failed run's folder is emptied by the next.
    """
    with building(output, key) as folder, logged(reporter, folder) as log:
        yield folder, log
