"""The table in which a discovery's clusters are named, and saving the names that are typed on its served page."""

import shutil
import threading
import unicodedata
from collections.abc import Sequence
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from pydantic import BaseModel

from wsi_ipf.core.errors import InputError
from wsi_ipf.core.names import canonical_name
from wsi_ipf.core.tables import FAILED_FORMULAS, TableRecord, read_table, write_csv
from wsi_ipf.workflow.artifacts import Artifact
from wsi_ipf.workflow.folders import LOCK_FILE, hold_lock

DISCOVERY_KIND = "discovery"
NAMES_TABLE = "clusters.csv"
CLUSTERS_PAGE = "clusters.html"
MAX_NAME_LENGTH = 100


def run_stamp(key: str) -> str:
    """Return the text that ties each row of the names table to its clusters. No spreadsheet takes it for a number."""
    return f"run-{key[:8]}"


def read_names_table(table: Path, discovery: Artifact) -> list[TableRecord]:
    """Read every column of a table of names, and raise `InputError` if they are those of other clusters."""
    records = read_table(table, ("cluster", "name"), ("run",), others=True)
    stamps = {canonical_name(record.cells["run"]) for record in records}
    if stamps - {"", canonical_name(run_stamp(discovery.key))}:
        raise InputError(
            f"{table}: names the clusters of another run. Fill in the {NAMES_TABLE} that is beside it now."
        )
    return records


class ClusterName(BaseModel, strict=True, extra="forbid"):
    """A name that was typed for one cluster, with the stamp of the run whose page it was typed on."""

    run: str
    cluster: int
    name: str


class NamesTable:
    """A discovery's table of names, which is read anew each time, as it may be edited in a spreadsheet too.

    Args:
        folder: The folder that `findings discover` wrote.
    """

    def __init__(self, folder: Path) -> None:
        self.path = folder / NAMES_TABLE
        self._lock = threading.Lock()

    def read(self) -> dict[str, Any]:
        """Return what the page needs: the `run`'s stamp, the `names` by cluster, and their `max_length`."""
        discovery = Artifact.open(self.path.parent)
        records = read_names_table(self.path, discovery)
        names = {canonical_name(cells["cluster"]): cells["name"] for _, cells in records}
        return {"run": run_stamp(discovery.key), "names": names, "max_length": MAX_NAME_LENGTH}

    def save(self, typed: ClusterName) -> None:
        """Change one cluster's name, and keep every other cell.

        Raises:
            InputError: If the name is no short line of text, the clusters have changed, or the table cannot be used.
        """
        name = typed.name.strip()
        has_control_characters = any(unicodedata.category(character) == "Cc" for character in name)
        if len(name) > MAX_NAME_LENGTH or has_control_characters:
            raise InputError(f"A name is one line of up to {MAX_NAME_LENGTH} characters.")
        if canonical_name(name) in map(canonical_name, FAILED_FORMULAS):
            raise InputError(f"{name} is what a failed formula leaves in a table. Choose another name.")
        folder = self.path.parent
        try:
            with self._lock, hold_lock(folder / LOCK_FILE, folder):
                self._replace_name(typed.run, typed.cluster, name)
        except OSError as error:
            raise InputError(
                f"{self.path}: cannot be written ({error.strerror}). Close it in other programs, and check its folder."
            ) from error

    def _replace_name(self, stamp: str, cluster: int, name: str) -> None:
        discovery = Artifact.open(self.path.parent)
        if stamp != run_stamp(discovery.key):
            raise InputError("A rerun has made other clusters. Reload the page.")
        rows = [record.cells for record in read_names_table(self.path, discovery)]
        named_rows = [row for row in rows if canonical_name(row["cluster"]) == str(cluster)]
        if not named_rows:
            raise InputError(f"{self.path}: has no row for cluster {cluster}. Add one there.")
        self._keep_own_layout(rows)
        for row in named_rows:
            row["name"] = name
        _write_rows(self.path, rows)

    def _keep_own_layout(self, rows: Sequence[dict[str, str]]) -> None:
        """Copy the table aside if it holds more than these rows, such as a title, which writing them would lose."""
        with TemporaryDirectory() as scratch:
            rewritten = Path(scratch) / NAMES_TABLE
            _write_rows(rewritten, rows)
            if rewritten.read_bytes() == self.path.read_bytes():
                return
        copies = (self.path.with_stem(f"{self.path.stem}-yours-{number}") for number in count(1))
        shutil.copyfile(self.path, next(copy for copy in copies if not copy.exists()))


def _write_rows(path: Path, rows: Sequence[dict[str, str]]) -> None:
    columns = sorted(rows[0], key=lambda column: column == "run")  # it comes last, as `discover` writes it
    write_csv(path, columns, ([row[column] for column in columns] for row in rows))
