"""The publisher, which stages results, moves the earlier ones aside, and renames the new ones into place."""

import csv
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

from wsi_ipf.core.digests import digest, full_file_digest
from wsi_ipf.core.errors import InputError, Message
from wsi_ipf.core.files import write_json, write_text
from wsi_ipf.core.progress import Reporter, log_to_folder, pluralise
from wsi_ipf.experiment.results import (
    CASES_CSV,
    FIGURES_DIR,
    NOT_SCORED,
    REPORT_HTML,
    RESULTS_CSV,
    SLIDES_DISAGREE,
    SLIDES_SCORED,
    VIEWER_INDEX,
    WHY_LEFT_OUT,
    ResultRow,
    Results,
    add_caveat_column,
    write_metrics,
    write_results_csv,
    write_tables,
)
from wsi_ipf.workflow.artifacts import (
    MANIFEST,
    Artifact,
    Record,
    artifact_kind,
    has_damaged_manifest,
    package_versions,
    write_manifest,
)
from wsi_ipf.workflow.folders import claim_folder, is_empty_or_missing, is_own_folder, move_aside
from wsi_ipf.workflow.lineage import Lineage
from wsi_ipf.workflow.progress_file import WORK_DIR, mark_published

if TYPE_CHECKING:
    import pandas as pd

STAGE, EARLIER, CHANGED = ".partial-results", "earlier", "changed"
# Columns of the table of cases whose change makes no new look.
UNSCORED = ("scan", SLIDES_DISAGREE, SLIDES_SCORED, WHY_LEFT_OUT)
STORE_DIR, QUALITY_PAGE = "store", "quality.html"
LINK_TO_OTHER_STORE = re.compile(r'<a href="(?=[^"]*" class="unserved">The quality page)')  # as links.html writes it
PICTURE_IN_STORE = re.compile(r"parts/[0-9a-f]+/\w+\.jpg")


class PublicationRecord(Record):
    """The details of a results folder's manifest."""

    files: Mapping[str, str] = {}  # the digest of each one, by its path
    look: str = ""  # a digest of the last scores, and of the choices behind them; version 0.1 recorded none
    earlier_looks: int = 0
    first_primaries: Mapping[str, Sequence[str]] = {}  # by preset: what a slide study first named as primary


class Publisher:
    """Write the results into `stage`, and call `publish`.

    Users keep figures of their own beside a study, so in figures/ only the files that were written here are results.
    """

    def __init__(self, folder: Path, names: Sequence[str], reporter: Reporter) -> None:
        self.folder, self.names, self.reporter, self.stage = folder, names, reporter, folder / STAGE
        self._before = Artifact.open(folder)
        self.record = self._before.details_as(PublicationRecord)
        self.is_up_to_date = False  # with this run's work
        self.after_publishing: list[Callable[[], object]] = []  # called once the new results are in place

    def count_look(self, *choices: object) -> int:
        """How many times the folder showed other results before these. Stage the tables first.

        A rerun is a new look if it changes a case's score, or one of the `choices`.
        """
        record, scores = self.record, _scores_in(self.stage)
        look = digest(scores, choices)
        if record.look:
            earlier = record.earlier_looks + int(record.look != look)
        else:  # the first run, one after version 0.1, or one after the manifest was lost
            shown = [
                folder for folder in (self.folder, *self.folder.glob(f"{EARLIER}-*")) if (folder / CASES_CSV).is_file()
            ]
            earlier = len(set(map(_scores_in, shown)) - {scores})
        self.record = record.model_copy(update={"look": look, "earlier_looks": earlier})
        return earlier

    def is_current(self, key: str) -> bool:
        """Whether these very results are there, and whole."""
        files = self.record.files
        same = self._before.key == key and bool(files)
        self.is_up_to_date = same and files.items() <= self._digests(self.folder).items()
        return self.is_up_to_date

    def publish(self, key: str = "", settings: Mapping[str, Any] | None = None, lineage: Lineage | None = None) -> None:
        """Without a key, the results are known by their content."""
        fresh = self._digests(self.stage)
        self._make_way(fresh)
        present, written = self._digests(self.folder), self.record.files
        # Files that the user has added are no results. Version 0.1 did not record which are.
        ours = [name for name in present if name in fresh or name in written or not written]
        differing = [name for name in ours if present[name] != fresh.get(name) and name != VIEWER_INDEX]
        if any(present[name] == written.get(name, present[name]) for name in differing):
            self._keep_earlier()
        else:  # these are the same results, so what differs was changed after it was written
            self._keep_changed(differing)
        self._record_files(fresh)  # first, so that a run which is stopped here still knows them for its own
        for name in fresh:
            if present.get(name) != fresh[name] or not (self.folder / name).exists():
                (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.move(self.stage / name, self.folder / name)
        details = self.record.model_dump(mode="json")
        write_manifest(self.folder, self._before.kind, key or digest(fresh), settings, lineage, details)
        self.is_up_to_date = True
        for callback in self.after_publishing:
            callback()

    def withdraw(self) -> None:
        """Move the results aside, as what they describe is about to change."""
        if self._digests(self.folder):
            self._keep_earlier()
            self._record_files({})

    def adopt(self) -> None:
        """After the manifest was lost, take what lies under the results' names for results."""
        self._record_files(self._digests(self.folder))

    def require_names_free(self) -> None:
        ours = {name.partition("/")[0] for name in self.record.files}
        if self._before.details and "files" not in self._before.details:  # version 0.1 did not list them
            ours = set(self.names) - {RESULTS_CSV, FIGURES_DIR}
        if (self.folder / FIGURES_DIR).is_dir():
            ours.add(FIGURES_DIR)
        if taken := [name for name in self.names if name not in ours and not is_empty_or_missing(self.folder / name)]:
            raise InputError(
                f"{self.folder}: already has {', '.join(taken)}, which would be overwritten. Move that elsewhere."
            )

    def _record_files(self, files: Mapping[str, str]) -> None:
        """The manifest is left without a key, so that it vouches for no results."""
        self.record = self.record.model_copy(update={"files": files})
        write_manifest(self.folder, self._before.kind, details=self.record.model_dump(mode="json"))
        self._before = Artifact.open(self.folder)

    def _own_names(self) -> list[str]:
        figures = [name for name in self.record.files if name.startswith(f"{FIGURES_DIR}/")]
        return [*(name for name in self.names if name != FIGURES_DIR), *figures]

    def _make_way(self, fresh: Mapping[str, str]) -> None:
        """For figures whose names the user's own have."""
        for name, content in fresh.items():
            path = self.folder / name
            foreign = name.startswith(f"{FIGURES_DIR}/") and name not in self.record.files and path.exists()
            if foreign and not (path.is_file() and full_file_digest(path) == content):
                self.reporter.say(f"{path} was not written by wsi-ipf, and is now {move_aside(path, 'yours').name}")

    def _keep_earlier(self) -> None:
        # Its manifest comes last, so that a move which was stopped half-way goes on into the same folder.
        kept = next(path for path in self._numbered(EARLIER) if not (path / MANIFEST).exists())
        kept.mkdir(exist_ok=True)
        for name in self._own_names():
            if (self.folder / name).exists():
                if (kept / name).exists():
                    move_aside(kept / name, EARLIER)
                (kept / name).parent.mkdir(exist_ok=True)
                shutil.move(self.folder / name, kept / name)
        self._keep_links_alive(kept)
        write_json(kept / MANIFEST, {**self._before.manifest, "kind": "earlier result"})
        self.reporter.say(f"The results that were in {self.folder} are now in {kept}")

    def _keep_links_alive(self, kept: Path) -> None:
        """Give moved results what they link to in the folder's store, which will go on to describe other input."""
        report, store = _text_of(kept / REPORT_HTML), self.folder / STORE_DIR
        if LINK_TO_OTHER_STORE.search(report):  # that store lies one folder further away now
            write_text(kept / REPORT_HTML, LINK_TO_OTHER_STORE.sub(r"\g<0>../", report))
            return
        # The viewer falls back on a slide's overview, and the quality page of version 0.1 links to its pictures.
        pictures = PICTURE_IN_STORE.findall(_text_of(kept / VIEWER_INDEX) + _text_of(store / QUALITY_PAGE))
        for name in {QUALITY_PAGE, *pictures}:
            if (store / name).is_file():
                (kept / STORE_DIR / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(store / name, kept / STORE_DIR / name)

    def _keep_changed(self, names: Sequence[str]) -> None:
        """Files that were damaged, or edited by the user."""
        kept = next(path for path in self._numbered(CHANGED) if not path.exists())
        for name in names:
            (kept / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(self.folder / name, kept / name)
            self.reporter.say(f"{self.folder / name} was changed or damaged, and is restored. That copy is in {kept}")

    def _numbered(self, stem: str) -> Iterator[Path]:
        return (self.folder / f"{stem}-{number}" for number in count(1))

    def _digests(self, folder: Path) -> dict[str, str]:
        names = self.names if folder == self.stage else self._own_names()
        paths = (path for name in names for path in (folder / name, *sorted((folder / name).rglob("*"))))
        return {path.relative_to(folder).as_posix(): full_file_digest(path) for path in paths if path.is_file()}


def _text_of(path: Path) -> str:
    """Return a file's text, or nothing if it is not there."""
    return path.read_text("utf-8", errors="replace") if path.is_file() else ""


def _scores_in(folder: Path) -> str:
    """A digest of its table of cases that changes with no row order, file name or rounding."""
    with (folder / CASES_CSV).open(encoding="utf-8-sig", errors="replace", newline="") as file:
        scored = [row for row in csv.DictReader(file) if row.get(SLIDES_SCORED) != NOT_SCORED]
    rows = [[_rounded(cell) for name, cell in row.items() if name not in UNSCORED] for row in scored]
    return digest(sorted(rows))


def _rounded(cell: object) -> str:
    try:
        return f"{float(str(cell)):.6f}"
    except ValueError:
        return str(cell)


@contextmanager
def open_publisher(
    folder: Path, kind: str, names: Sequence[str], reporter: Reporter, scratch: Iterable[str] = ()
) -> Iterator[Publisher]:
    """Claims the folder, and logs there. `names` are the results, and `scratch` the command's other folders."""
    linked_work = [WORK_DIR] if (folder / WORK_DIR).is_symlink() else []  # it may lie on another disk
    scratch = [name for name in scratch if name not in linked_work]
    # These manifests hold nothing that the command cannot work out again.
    damaged = [
        path
        for path in (folder, *(folder / name for name in scratch))
        if has_damaged_manifest(path) and is_own_folder(path)
    ]
    for path in damaged:
        move_aside(path / MANIFEST, "damaged")
    manifest_lost = not artifact_kind(folder) and is_own_folder(folder)
    reserved = [name for name in (*names, *scratch) if name != FIGURES_DIR]
    with claim_folder(folder, kind, reserved), log_to_folder(reporter, folder) as log:
        for path in damaged:
            log.say(f"{path / MANIFEST} was damaged, and is written again. Finished work is kept.")
        publisher = Publisher(folder, names, log)
        if manifest_lost:
            publisher.adopt()
        publisher.require_names_free()
        shutil.rmtree(publisher.stage, ignore_errors=True)
        try:
            yield publisher
            if publisher.is_up_to_date:
                mark_published(folder / WORK_DIR)
        finally:
            shutil.rmtree(publisher.stage, ignore_errors=True)


def write_results(
    publisher: Publisher,
    tables: Mapping[str, "pd.DataFrame"],
    metrics: Mapping[str, Any],
    *,
    result_rows: Callable[[Mapping[str, Any]], Iterable[ResultRow]],
    write_pages: Callable[[Results], None],
    problems: Sequence[Message],
    note_caveats: bool = False,
    choices: Sequence[object] = (),
    settings: Mapping[str, Any] | None = None,
    sources: object = None,
    lineage: Lineage | None = None,
) -> Results:
    """Write and publish what any command that measures a model leaves: tables, metrics.json, results.csv and pages.

    Args:
        publisher: Of the command's folder.
        tables: Each is written as NAME.csv. One is named `cases`.
        metrics: The content of metrics.json, with `warnings` and the keys of its caveats as `marks`. The count of
            earlier looks, and the warning about them, are added here.
        result_rows: Turns the metrics into the rows of results.csv.
        write_pages: Writes the report and all else into `publisher.stage`.
        problems: One for each input that failed or was left out.
        note_caveats: Whether to give the table of cases a column with the caveats' titles.
        choices: What makes a rerun a new look if it changes, besides the cases' scores.
        settings: For the folder's manifest.
        sources: All that the pages rest on besides the metrics and settings, as JSON. If it is given, results that are
            there already are not written again.
        lineage: For the folder's manifest.
    """
    caveat_keys = tuple(metrics["marks"])
    write_tables(publisher.stage, tables)
    earlier_looks = publisher.count_look(*choices)
    if note_caveats:  # only now, as a note makes no new look
        tables = {**tables, "cases": add_caveat_column(tables["cases"], caveat_keys)}
        write_tables(publisher.stage, {"cases": tables["cases"]})
    warnings = [*metrics["warnings"], *_earlier_looks_warnings(earlier_looks)]
    metrics = {**metrics, "earlier_looks": earlier_looks, "warnings": warnings}
    results = Results(publisher.folder, tables, metrics, problems, caveat_keys)

    key = "" if sources is None else digest(sources, metrics, settings, package_versions())
    if not (key and publisher.is_current(key)):
        write_metrics(publisher.stage, metrics)
        write_results_csv(publisher.stage, result_rows(metrics), metrics)
        write_pages(results)
        publisher.publish(key, settings, lineage)
    return results


def _earlier_looks_warnings(earlier_looks: int) -> list[str]:
    if not earlier_looks:
        return []
    return [
        f"This folder has had {pluralise(earlier_looks, 'earlier look')}, with other settings or input; those results "
        f"were moved to its {EARLIER}-N folders. The intervals do not allow for choosing among them."
    ]
