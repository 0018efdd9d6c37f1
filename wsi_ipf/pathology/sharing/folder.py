"""An export's folder. Its key and its log must give away no more than its files do."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from wsi_ipf.core.errors import InputError
from wsi_ipf.core.progress import LOG_FILE, Reporter, log_to_folder
from wsi_ipf.workflow.artifacts import MANIFEST, Artifact, Record
from wsi_ipf.workflow.folders import build_folder, is_finished


class ExportDetails(Record):
    """In the details of every export's manifest."""

    exported_files: int = 0


def is_export_finished(output: Path, key: str, reporter: Reporter) -> bool:
    if not is_finished(output, key):
        return False
    if count_exported_files(output) < Artifact.open(output).details_as(ExportDetails).exported_files:
        raise InputError(
            f"{output}: holds this export, but some of its files are gone. Delete it, or choose another -o."
        )
    reporter.say(f"{output} is already finished.")
    return True


def count_exported_files(folder: Path) -> int:
    return sum(1 for path in folder.rglob("*") if path.name not in (MANIFEST, LOG_FILE) and path.is_file())


@contextmanager
def open_export_folder(output: Path, key: str, reporter: Reporter) -> Iterator[tuple[Path, Reporter]]:
    """The folder to write in, and a reporter that logs there. Tell it no case and no path.

    An error's message may hold both, but a failed run's folder is emptied by the next.
    """
    with build_folder(output, key) as folder, log_to_folder(reporter, folder) as log:
        yield folder, log
