"""What a finished run notes down, so that the same request again needs no planning.

Planning loads torch and builds every network. Where the request and each file that it rests on are as they were,
it could only find that nothing is left to do. After any change, or any doubt, the receipt is passed over.
"""

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from pydantic import ValidationError

from wsi_ipf.core.digests import digest
from wsi_ipf.core.files import read_json, write_text
from wsi_ipf.core.progress import LOG_FILE
from wsi_ipf.experiment.results import METRICS_JSON, Results
from wsi_ipf.workflow.artifacts import Artifact, Record
from wsi_ipf.workflow.progress_file import TASK_LIST_FILE, WORK_DIR

if TYPE_CHECKING:
    import pandas as pd

RECEIPT = f"{WORK_DIR}/.receipt.json"
WRITTEN_BY_EVERY_RUN = (LOG_FILE, TASK_LIST_FILE, "__pycache__")  # as are the locks, whose names start with a dot


def stamps(paths: Iterable[Path]) -> dict[str, str]:
    """For each file or folder, a digest that changes when anything in it is written, added, removed or replaced."""
    return {str(path.absolute()): digest([*map(_state, _files_in(path))]) for path in paths}


def _files_in(path: Path) -> Iterator[Path]:
    if not path.is_dir():
        yield path
    for folder, subfolders, names in os.walk(path, followlinks=True):
        subfolders[:] = filter(_is_watched, sorted(subfolders))
        yield from (Path(folder, name) for name in filter(_is_watched, sorted(names)))


def _is_watched(name: str) -> bool:
    return not name.startswith(".") and name not in WRITTEN_BY_EVERY_RUN


def _state(file: Path) -> tuple[object, ...]:
    if not os.path.exists(file):
        return ()
    found = file.stat()
    return str(file.absolute()), found.st_size, found.st_mtime_ns, found.st_ctime_ns, found.st_ino


class Receipt(Record):
    request: str  # a digest
    stamps: Mapping[str, str]
    key: str  # of the published results
    tasks: int
    failures: Sequence[str]
    marks: tuple[str, ...]
    tables: str  # JSON, which keeps the types and digits that the CSV files lose

    @classmethod
    def write(cls, request: str, watched: Mapping[str, str], tasks: int, results: Results) -> None:
        tables = {
            name: {"types": table.dtypes.astype(str).to_dict(), "columns": table.to_dict("list")}
            for name, table in results.tables.items()
        }
        receipt = cls(
            request=request,
            stamps=watched,
            key=Artifact.open(results.path).key,
            tasks=tasks,
            failures=results.failures,
            marks=results.caveat_keys,
            tables=json.dumps(tables),
        )
        text = receipt.model_dump_json()
        write_text(results.path / RECEIPT, f"{digest(text)}\n{text}")

    @classmethod
    def still_good(cls, folder: Path, request: str) -> Self | None:
        try:
            checksum, _, text = (folder / RECEIPT).read_text("utf-8").partition("\n")
            receipt = cls.model_validate_json(text)
            same = (checksum, receipt.request) == (digest(text), request)
            return receipt if same and stamps(map(Path, receipt.stamps)) == receipt.stamps else None
        except (OSError, UnicodeError, ValidationError):
            return None

    def results(self, folder: Path) -> Results:
        return Results(folder, _Tables(self.tables), read_json(folder / METRICS_JSON), self.failures, self.marks)


class _Tables(Mapping[str, "pd.DataFrame"]):
    """Built on first use, as the command line prints only the metrics and need not load pandas."""

    def __init__(self, text: str) -> None:
        self.text = text

    @cached_property
    def built(self) -> dict[str, Any]:
        import pandas as pd

        saved = json.loads(self.text)
        return {name: pd.DataFrame(table["columns"]).astype(table["types"]) for name, table in saved.items()}

    def __getitem__(self, name: str) -> "pd.DataFrame":
        return self.built[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.built)

    def __len__(self) -> int:
        return len(self.built)
