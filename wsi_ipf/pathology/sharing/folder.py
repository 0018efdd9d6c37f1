"""What all exports share: their folder, and the refusal of proven copies of patients' tissue.

An export's key and its log must give away no more than its files do.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from wsi_ipf.core.errors import InputError
from wsi_ipf.core.progress import LOG_FILE, Reporter, log_to_folder
from wsi_ipf.pathology.synthesis.verdicts import AuditVerdict, copy_failures
from wsi_ipf.workflow.artifacts import MANIFEST, Artifact, Record
from wsi_ipf.workflow.folders import build_folder, is_finished

RETRAIN_ADVICE = "Train a generator on more cases or for fewer images, and audit its sample."


class ExportDetails(Record):
    """The details that every export's manifest holds."""

    exported_files: int = 0


def is_export_finished(output: Path, key: str, reporter: Reporter) -> bool:
    """Return whether `output` already holds this export, and raise `InputError` if it has lost files."""
    if not is_finished(output, key):
        return False
    if count_exported_files(output) < Artifact.open(output).details_as(ExportDetails).exported_files:
        raise InputError(
            f"{output}: holds this export, but some of its files are gone. Delete it, or choose another -o."
        )
    reporter.say(f"{output} is already finished.")
    return True


def count_exported_files(folder: Path) -> int:
    """Return the number of files in an export, without its manifest and log."""
    return sum(1 for path in folder.rglob("*") if path.name not in (MANIFEST, LOG_FILE) and path.is_file())


@contextmanager
def open_export_folder(output: Path, key: str, reporter: Reporter) -> Iterator[tuple[Path, Reporter]]:
    """Yield the folder to write in, and a reporter that logs there. Tell the reporter no case and no path.

    An error's message may hold both, but a failed run's folder is emptied by the next.
    """
    with build_folder(output, key) as folder, log_to_folder(reporter, folder) as log:
        yield folder, log


def require_no_copies(source: Path, verdict: AuditVerdict, *, found_in: str, remedy: str = RETRAIN_ADVICE) -> None:
    """Raise `InputError` if an audit found copies of training patches.

    Args:
        source: The store or generator that was to be exported.
        verdict: The audits to go by.
        found_in: What those audits searched, as the message says it after "in".
        remedy: The message's last sentence.
    """
    if copies := copy_failures(verdict):
        raise InputError(
            f"{source}: cannot be exported, as an audit found copies of patients' tissue in {found_in} "
            f"({'; '.join(copies)}). {remedy}"
        )
