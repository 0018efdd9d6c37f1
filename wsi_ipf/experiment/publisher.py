"""The publisher, which stages results, moves the earlier ones aside, and renames the new ones into place."""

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
from wsi_ipf.core.progress import Reporter, log_to_folder
from wsi_ipf.experiment.looks import EARLIER_PREFIX, LookRecord, ScoreInputs
from wsi_ipf.experiment.results import (
    FIGURES_DIR,
    REPORT_HTML,
    RESULTS_CSV,
    VIEWER_INDEX,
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

STAGE_DIR = ".partial-results"
CHANGED_PREFIX = "changed"
STORE_DIR = "store"
QUALITY_PAGE = "quality.html"
LINK_TO_OTHER_STORE = re.compile(r'<a href="(?=[^"]*" class="unserved">The quality page)')  # as links.html writes it
PICTURE_IN_STORE = re.compile(r"parts/[0-9a-f]+/\w+\.jpg")


class PublicationRecord(LookRecord):
    """The details of a results folder's manifest."""

    files: Mapping[str, str] = {}  # the digest of each one, by its path
    first_primaries: Mapping[str, Sequence[str]] = {}  # by preset: what a slide study first named as primary


class Publisher:
    """The one way in which results reach their folder: write them into `stage`, and call `publish`.

    Users keep figures of their own beside a study, so in figures/ only the files that were written here are results.

    Args:
        folder: The output folder, which `open_publisher` has claimed.
        names: The files and folders in it that are results.
        reporter: Told of whatever is moved aside.
    """

    def __init__(self, folder: Path, names: Sequence[str], reporter: Reporter) -> None:
        self.folder = folder
        self.names = names
        self.reporter = reporter
        self.stage = folder / STAGE_DIR
        self._artifact = Artifact.open(folder)
        self.record = self._artifact.details_as(PublicationRecord)
        self.is_up_to_date = False  # with this run's work
        self.after_publishing: list[Callable[[], object]] = []  # called once the new results are in place

    def count_look(self, choices: Sequence[object], settings: object, inputs: ScoreInputs | None) -> None:
        """Note in `record` whether the staged tables are another look, or are of a changed cohort."""
        self.record = self.record.after_look(self.folder, self.stage, choices, settings, inputs)

    def is_current(self, key: str) -> bool:
        """Return whether the results with this key are published and intact, and note it in `is_up_to_date`."""
        files = self.record.files
        has_same_key = self._artifact.key == key and bool(files)
        self.is_up_to_date = has_same_key and files.items() <= self._digest_results(self.folder).items()
        return self.is_up_to_date

    def publish(self, key: str = "", settings: Mapping[str, Any] | None = None, lineage: Lineage | None = None) -> None:
        """Move the staged results into the folder, after moving aside any that differ.

        Args:
            key: The results' key, for the manifest. Without one, they are known by their content.
            settings: The settings to record in the manifest.
            lineage: The lineage to record in the manifest.
        """
        staged = self._digest_results(self.stage)
        self._move_user_figures_aside(staged)
        present = self._digest_results(self.folder)
        recorded = self.record.files
        # Files that the user has added are no results. Version 0.1 did not record which are.
        result_names = [name for name in present if name in staged or name in recorded or not recorded]
        differing = [name for name in result_names if present[name] != staged.get(name) and name != VIEWER_INDEX]
        if any(present[name] == recorded.get(name, present[name]) for name in differing):
            self._archive_results()
        else:  # these are the same results, so what differs was changed after it was written
            self._archive_changed_files(differing)
        self._record_files(staged)  # first, so that a run which is stopped here still knows them for its own
        for name in staged:
            if present.get(name) != staged[name] or not (self.folder / name).exists():
                (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.move(self.stage / name, self.folder / name)
        details = self.record.model_dump(mode="json")
        write_manifest(self.folder, self._artifact.kind, key or digest(staged), settings, lineage, details)
        self.is_up_to_date = True
        for callback in self.after_publishing:
            callback()

    @property
    def has_results(self) -> bool:
        """Whether the folder holds results of an earlier run."""
        return any((self.folder / name).exists() for name in self.names if name != FIGURES_DIR)

    def withdraw(self) -> None:
        """Move the results aside, as what they describe is about to change."""
        if self._digest_results(self.folder):
            self._archive_results()
            self._record_files({})

    def adopt(self) -> None:
        """After the manifest was lost, take what lies under the results' names for results."""
        self._record_files(self._digest_results(self.folder))

    def require_names_free(self) -> None:
        """Raise `InputError` if the user's own files lie under the names of results."""
        result_names = {name.partition("/")[0] for name in self.record.files}
        if self._artifact.details and "files" not in self._artifact.details:  # version 0.1 did not list them
            result_names = set(self.names) - {RESULTS_CSV, FIGURES_DIR}
        if (self.folder / FIGURES_DIR).is_dir():
            result_names.add(FIGURES_DIR)
        unclaimed = [name for name in self.names if name not in result_names]
        taken = [name for name in unclaimed if not is_empty_or_missing(self.folder / name)]
        if taken:
            raise InputError(
                f"{self.folder}: already has {', '.join(taken)}, which would be overwritten. Move that elsewhere."
            )

    def _record_files(self, files: Mapping[str, str]) -> None:
        """Record the files' digests in a manifest without a key, which vouches for no results."""
        self.record = self.record.model_copy(update={"files": files})
        write_manifest(self.folder, self._artifact.kind, details=self.record.model_dump(mode="json"))
        self._artifact = Artifact.open(self.folder)

    def _result_names(self) -> list[str]:
        """Return the paths in the folder that are results, with our figures listed one by one."""
        figure_files = [name for name in self.record.files if name.startswith(f"{FIGURES_DIR}/")]
        return [*(name for name in self.names if name != FIGURES_DIR), *figure_files]

    def _move_user_figures_aside(self, staged: Mapping[str, str]) -> None:
        """Rename the user's own figures that have the names of staged ones."""
        for name, file_digest in staged.items():
            path = self.folder / name
            is_users = name.startswith(f"{FIGURES_DIR}/") and name not in self.record.files and path.exists()
            if is_users and not (path.is_file() and full_file_digest(path) == file_digest):
                moved = move_aside(path, "yours")
                self.reporter.say(f"{path} was not written by wsi-ipf, and is now {moved.name}")

    def _archive_results(self) -> None:
        """Move the published results into the next earlier-N folder."""
        # Its manifest comes last, so that a move which was stopped half-way goes on into the same folder.
        archive = next(path for path in self._numbered_folders(EARLIER_PREFIX) if not (path / MANIFEST).exists())
        archive.mkdir(exist_ok=True)
        for name in self._result_names():
            if (self.folder / name).exists():
                if (archive / name).exists():
                    move_aside(archive / name, EARLIER_PREFIX)
                (archive / name).parent.mkdir(exist_ok=True)
                shutil.move(self.folder / name, archive / name)
        self._preserve_links(archive)
        write_json(archive / MANIFEST, {**self._artifact.manifest, "kind": "earlier result"})
        self.reporter.say(f"The results that were in {self.folder} are now in {archive}")

    def _preserve_links(self, archive: Path) -> None:
        """Give moved results what they link to in the folder's store, which will go on to describe other input."""
        report = _read_text_if_exists(archive / REPORT_HTML)
        store = self.folder / STORE_DIR
        if LINK_TO_OTHER_STORE.search(report):  # that store lies one folder further away now
            write_text(archive / REPORT_HTML, LINK_TO_OTHER_STORE.sub(r"\g<0>../", report))
            return
        # The viewer falls back on a slide's overview, and the quality page of version 0.1 links to its pictures.
        viewer_index = _read_text_if_exists(archive / VIEWER_INDEX)
        quality_page = _read_text_if_exists(store / QUALITY_PAGE)
        pictures = PICTURE_IN_STORE.findall(viewer_index + quality_page)
        for name in {QUALITY_PAGE, *pictures}:
            if (store / name).is_file():
                (archive / STORE_DIR / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(store / name, archive / STORE_DIR / name)

    def _archive_changed_files(self, names: Sequence[str]) -> None:
        """Move files that were damaged, or edited by the user, into the next changed-N folder."""
        archive = next(path for path in self._numbered_folders(CHANGED_PREFIX) if not path.exists())
        for name in names:
            (archive / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(self.folder / name, archive / name)
            self.reporter.say(
                f"{self.folder / name} was changed or damaged, and is restored. That copy is in {archive}"
            )

    def _numbered_folders(self, stem: str) -> Iterator[Path]:
        return (self.folder / f"{stem}-{number}" for number in count(1))

    def _digest_results(self, folder: Path) -> dict[str, str]:
        """Return the digest of each result in the output folder or the stage, by its relative path."""
        names = self.names if folder == self.stage else self._result_names()
        paths = (path for name in names for path in (folder / name, *sorted((folder / name).rglob("*"))))
        return {path.relative_to(folder).as_posix(): full_file_digest(path) for path in paths if path.is_file()}


@contextmanager
def open_publisher(
    folder: Path, kind: str, names: Sequence[str], reporter: Reporter, scratch: Iterable[str] = ()
) -> Iterator[Publisher]:
    """Claim an output folder, log to it, and yield its publisher. Whatever stays staged is then deleted.

    Args:
        folder: The output folder.
        kind: The kind of artifact that it is to be.
        names: The files and folders in it that are results.
        reporter: Receives messages and progress. The publisher's own `reporter` also writes them to run.log.
        scratch: The command's other folders in it, such as its store and its work folder.
    """
    linked_work = [WORK_DIR] if (folder / WORK_DIR).is_symlink() else []  # it may lie on another disk
    scratch = [name for name in scratch if name not in linked_work]
    # These manifests hold nothing that the command cannot work out again.
    folders = [folder, *(folder / name for name in scratch)]
    damaged = [path for path in folders if has_damaged_manifest(path) and is_own_folder(path)]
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
    score_inputs: ScoreInputs | None = None,
    settings: Mapping[str, Any] | None = None,
    sources: object = None,
    lineage: Lineage | None = None,
) -> Results:
    """Write and publish what any command that measures a model leaves: tables, metrics.json, results.csv and pages.

    Args:
        publisher: The publisher of the command's folder.
        tables: Each is written as NAME.csv. One is named `cases`.
        metrics: The content of metrics.json, with `warnings` and the keys of its caveats as `marks`. The count of
            earlier looks, the changes of the cohort, and the warnings about them are added here.
        result_rows: Turns the metrics into the rows of results.csv.
        write_pages: Writes the report and all else into `publisher.stage`.
        problems: One for each input that failed or was left out.
        note_caveats: Whether to give the table of cases a column with the caveats' titles.
        choices: What makes a rerun a new look if it changes, besides the cases' scores.
        score_inputs: What else decides the scores. Without it, a change of the cohort is a new look too.
        settings: For the folder's manifest.
        sources: All that the pages rest on besides the metrics and settings, as JSON. If it is given, results that are
            there already are not written again.
        lineage: For the folder's manifest.
    """
    caveat_keys = tuple(metrics["marks"])
    write_tables(publisher.stage, tables)
    publisher.count_look(choices, settings, score_inputs)
    if note_caveats:  # only now, as a note makes no new look
        tables = {**tables, "cases": add_caveat_column(tables["cases"], caveat_keys)}
        write_tables(publisher.stage, {"cases": tables["cases"]})
    record = publisher.record
    metrics = {
        **metrics,
        "earlier_looks": record.earlier_looks,
        "cohort_changes": list(record.cohort_changes),
        "warnings": [*metrics["warnings"], *record.warnings],
    }
    results = Results(publisher.folder, tables, metrics, problems, caveat_keys)

    key = "" if sources is None else digest(sources, metrics, settings, package_versions())
    if not (key and publisher.is_current(key)):
        write_metrics(publisher.stage, metrics)
        write_results_csv(publisher.stage, result_rows(metrics), metrics)
        write_pages(results)
        publisher.publish(key, settings, lineage)
    return results


def _read_text_if_exists(path: Path) -> str:
    """Return a file's text, or nothing if it is not there."""
    return path.read_text("utf-8", errors="replace") if path.is_file() else ""
