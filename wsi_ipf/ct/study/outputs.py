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
from wsi_ipf.files import write_json, write_text
from wsi_ipf.progress import Reporter
from wsi_ipf.report.marks import MARKS
from wsi_ipf.report.pages import embedded, render
from wsi_ipf.report.plots import as_image
from wsi_ipf.tables import write_csv
from wsi_ipf.workflow.artifacts import Artifact, versions, write_manifest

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
def staged(output: Path, kind: str, key: str, reporter: Reporter) -> Iterator[Path]:
    """A folder whose files then move into `output`. Results of another run are set aside, not overwritten."""
    stage = output / STAGE
    shutil.rmtree(stage, ignore_errors=True)
    stage.mkdir()
    yield stage
    earlier = [output / name for name in RESULT_NAMES if (output / name).exists()]
    if earlier and Artifact.open(output).key != key:
        kept = Path(mkdtemp(prefix="earlier-", dir=output))
        write_manifest(output, kind)
        for path in earlier:
            path.rename(kept / path.name)
        reporter.say(f"The results that were in {output} are now in {kept}")
    for path in stage.iterdir():
        if not (output / path.name).exists():
            path.rename(output / path.name)
    shutil.rmtree(stage)
    write_manifest(output, kind, key)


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
