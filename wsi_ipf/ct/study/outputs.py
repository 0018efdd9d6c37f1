"""Writing CT results. A phantom-trained model's mark goes into every file."""

import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import pandas as pd
from matplotlib.figure import Figure
from numpy.typing import NDArray
from PIL import Image

from wsi_ipf.ct.scans.scan import Scan
from wsi_ipf.ct.study.summary import Summary
from wsi_ipf.digests import whole_digest
from wsi_ipf.errors import InputError
from wsi_ipf.files import write_json, write_text
from wsi_ipf.progress import Reporter
from wsi_ipf.report.marks import MARKS
from wsi_ipf.report.pages import embedded, render
from wsi_ipf.report.plots import as_image
from wsi_ipf.tables import write_csv
from wsi_ipf.workflow.artifacts import Artifact, claimed, versions, write_manifest

SCANS, WORK, STAGE = "scans", "work", ".partial-results"
RESULT_NAMES = (
    *(f"{table}.csv" for table in ("cases", "points", "agreement", "models", "slices", "findings", "nodules")),
    *("metrics.json", "report.html", "model", SCANS),
)
MAX_PICTURES = 60


@dataclass(frozen=True)
class CtResults:
    """What a command wrote to its folder. `tables` are its CSV files, by name."""

    path: Path
    tables: Mapping[str, pd.DataFrame]
    metrics: dict[str, Any]
    failures: list[str]
    marks: Sequence[str]

    @property
    def cases(self) -> pd.DataFrame:
        return self.tables["cases"]


def caveat(marks: Sequence[str]) -> str:
    return "; ".join(MARKS[mark].title for mark in sorted(marks, key=lambda mark: mark != "phantom"))


@dataclass(frozen=True)
class ScanFiles:
    """The folder of one scan's maps and pictures."""

    folder: Path
    name: str
    note: str

    def volume(self, kind: str, scan: Scan, values: NDArray[Any]) -> None:
        scan.write(values, self.folder / f"{kind}.nii.gz", self.note)

    def legend(self, kind: str, names: Sequence[str], colours: Sequence[Sequence[float]]) -> None:
        """A colour table, as 3D Slicer reads it."""
        lines = [
            " ".join([str(value), name.replace(" ", "_"), *(str(round(255 * part)) for part in colour)])
            for value, (name, colour) in enumerate(zip(names, colours, strict=False))
        ]
        write_text(self.folder / f"{kind}.ctbl", "\n".join([f"# Color table file. {self.note}", *lines, ""]))

    def json(self, name: str, content: object) -> None:
        write_json(self.folder / name, content)

    def picture(self, kind: str, figure: Figure, title: str) -> None:
        figure.suptitle(f"{self.name}: {title}" + (f"\n{self.note}" if self.note else ""), fontsize=10)
        self.folder.mkdir(parents=True, exist_ok=True)
        as_image(figure).save(self.folder / f"{kind}.png", compress_level=1)


@contextmanager
def staged(output: Path, kind: str, reporter: Reporter) -> Iterator[Path]:
    """Claims `output`, and gives a folder whose files then move into it. Other results are set aside, not lost."""
    with claimed(output, kind, (WORK, *RESULT_NAMES)):
        stage, ours = output / STAGE, Artifact.open(output).details.get("written", [])
        _require_ours(output, RESULT_NAMES, ours)
        shutil.rmtree(stage, ignore_errors=True)
        stage.mkdir()
        try:
            yield stage
            earlier, fresh = (
                [name for name in ours if (output / name).exists()],
                [path.name for path in stage.iterdir()],
            )
            if _contents(output, earlier) == _contents(stage, fresh):
                return
            _require_ours(output, fresh, ours)
            if earlier:
                kept = Path(mkdtemp(prefix="earlier-", dir=output))
                for name in earlier:
                    (output / name).rename(kept / name)
                reporter.say(f"The results that were in {output} are now in {kept}")
            write_manifest(output, kind, details={"written": sorted(fresh)})
            for name in fresh:
                (stage / name).rename(output / name)
        finally:
            shutil.rmtree(stage)


def _require_ours(output: Path, names: Sequence[str], ours: Sequence[str]) -> None:
    if taken := [name for name in names if name not in ours and (output / name).exists()]:
        raise InputError(f"{output}: already has {', '.join(taken)}, which would be overwritten. Choose another -o.")


def _contents(folder: Path, names: Sequence[str]) -> dict[Path, str]:
    paths = (path for name in names for path in (folder / name, *(folder / name).rglob("*")))
    return {path.relative_to(folder): whole_digest(path) for path in paths if path.is_file()}


def write_results(folder: Path, results: CtResults, summary: Summary, **described: object) -> None:
    for name, table in results.tables.items():
        table = table.assign(note=caveat(results.marks)) if results.marks else table
        rows = table.astype(object).where(table.notna(), None).itertuples(index=False)
        write_csv(folder / f"{name}.csv", list(table.columns), rows)
    if results.metrics:
        write_json(folder / "metrics.json", results.metrics)
    pictures = sorted(folder.glob(f"{SCANS}/*/*.png"))
    shown = {f"{path.parent.name}: {path.stem}": embedded(Image.open(path), "jpeg") for path in pictures[:MAX_PICTURES]}
    render(
        "ct.html",
        folder / "report.html",
        summary=summary,
        results=results,
        pictures=shown,
        picture_count=len(pictures),
        versions=versions(),
        **described,
    )
