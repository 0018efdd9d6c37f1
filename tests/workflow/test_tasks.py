"""Keys, order, locks, the log and `status`, on tasks that do next to nothing."""

import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
from filelock import FileLock

import wsi_ipf
from wsi_ipf.core.progress import SILENT
from wsi_ipf.core.settings import Settings
from wsi_ipf.workflow import progress_file
from wsi_ipf.workflow.artifact_cache import ArtifactCache, topological_order
from wsi_ipf.workflow.folders import build_folder, claim_folder
from wsi_ipf.workflow.lineage import Lineage
from wsi_ipf.workflow.machines import Machines
from wsi_ipf.workflow.runner import Runner, run_single_task
from wsi_ipf.workflow.tasks import Step, Task, TaskResult


def task(name, work=lambda context: None, settings=None, **inputs):
    def function(context, settings):
        work(context)
        return TaskResult(Lineage(), {})

    return Task(name, Step("toy", function, 1), settings or Settings(), inputs, 0)


def test_a_new_setting_leaves_the_key_as_it_was_until_it_is_used():
    @dataclass(frozen=True)
    class Old:
        images: int = 10

    @dataclass(frozen=True)
    class New(Old):
        decay: float = 0.0

    class OldJob(Settings):
        gan: Old

    class NewJob(Settings):
        gan: New
        shuffled: bool = False

    jobs = OldJob(gan=Old(5)), NewJob(gan=New(5)), NewJob(gan=New(5, 0.1)), NewJob(gan=New(5), shuffled=True)
    old, unused, *used = (task("a", settings=job).key for job in jobs)
    assert old == unused
    assert len({old, *used}) == 3


def test_goals_come_in_turn_and_after_what_they_need():
    shared = task("shared")
    first, second = task("first", a=task("deep", b=shared), c=shared), task("second", a=task("late"), b=shared)
    assert [found.name for found in topological_order([first, second, first])] == [
        "shared",
        "deep",
        "first",
        "late",
        "second",
    ]


def test_no_file_is_open_in_a_folder_when_it_is_renamed(tmp_path, monkeypatch):
    locks, acquire, rename = [], FileLock.acquire, Path.rename

    def watched(lock, **options):
        locks.append(lock)
        return acquire(lock, **options)

    def as_on_windows(folder, target):
        assert locks
        assert not [lock for lock in locks if lock.is_locked and Path(lock.lock_file).is_relative_to(folder)]
        assert not target.exists()
        return rename(folder, target)

    monkeypatch.setattr(FileLock, "acquire", watched)
    monkeypatch.setattr(Path, "rename", as_on_windows)
    (tmp_path / "made").mkdir()
    with build_folder(tmp_path / "made", "key") as folder:
        (folder / "file").touch()
        with pytest.raises(wsi_ipf.InputError, match="another run"), build_folder(tmp_path / "made", "key"):
            pass
    assert [path.name for path in tmp_path.rglob("*")] == ["made", "file"]


def test_status_follows_a_run_through_a_stop_to_its_end(tmp_path, monkeypatch, run):
    monkeypatch.setattr(progress_file, "PROGRESS_EVERY_SECONDS", -1)
    seen = []

    def train(context):
        (context.folder / "samples").mkdir(exist_ok=True)
        (context.folder / "samples/0-100.png").touch()
        context.update(1, 10)
        context.update(4, 10)
        seen.append((wsi_ipf.status(tmp_path), run("status", tmp_path)[1]))
        if len(seen) == 1:
            raise KeyboardInterrupt

    goal = task("last", a=task("generator", train, a=task("first")))
    runner = Runner(ArtifactCache(tmp_path / "work", SILENT), Machines())
    with pytest.raises(KeyboardInterrupt), claim_folder(tmp_path, "study", ()):
        runner.run([goal], {"first": 5000, "generator": 1000, "last": 600})
    (running, printed), stopped = seen[0], wsi_ipf.status(tmp_path)
    assert (running.active, running.done, running.running, running.left) == (
        True,
        ["first"],
        [("generator", 0.4)],
        ["last"],
    )
    for said in ("1 done, 1 running, 1 left", "generator: 40%", "about 10.0 min", "0-100.png"):
        assert said in printed, printed
    assert (stopped.active, stopped.running, stopped.left) == (False, [], ["generator", "last"])
    assert stopped.seconds_left == pytest.approx(0.6 * 1000 + 600)
    runner.run([goal])
    assert (len(wsi_ipf.status(tmp_path).done), wsi_ipf.status(tmp_path).sample_grid.exists()) == (3, True)


def test_a_lone_task_has_a_log_and_a_status_before_its_folder_is_whole(tmp_path):
    seen = []

    def fail(context):
        seen.append((wsi_ipf.status(tmp_path / "out"), (context.folder / "run.log").read_text()))
        if len(seen) == 1:
            raise wsi_ipf.InputError("it went wrong")

    with pytest.raises(wsi_ipf.InputError):
        run_single_task(task("generator", fail), tmp_path / "out", "cpu", SILENT)
    assert (seen[0][0].active, "generator: started" in seen[0][1]) == (True, True)
    run_single_task(task("generator", fail), tmp_path / "out", "cpu", SILENT)
    said = [line[21:39] for line in (tmp_path / "out/run.log").read_text().splitlines()]
    assert said == ["generator: started", "Error: it went wro", "generator: started", "generator: done in"]
    assert wsi_ipf.status(tmp_path / "out").finished


def test_a_lone_task_is_not_called_finished_over_a_damaged_file(tmp_path):
    made = task("generator", lambda context: (context.folder / "weights").write_text("good"))
    run_single_task(made, tmp_path / "out", "cpu", SILENT)
    (tmp_path / "out/weights").write_text("evil")
    with pytest.raises(wsi_ipf.InputError, match="weights: is missing or damaged"):
        run_single_task(made, tmp_path / "out", "cpu", SILENT)


def test_status_refuses_other_folders(tmp_path, run):
    for folder in (tmp_path, tmp_path / "missing"):
        status, printed = run("status", folder)
        assert (status, str(folder) in printed) == (2, True), printed


def test_status_and_help_load_no_torch(tmp_path):
    run_single_task(task("generator"), tmp_path / "out", "cpu", SILENT)
    code = "import sys; sys.modules['torch'] = None; from wsi_ipf.cli import main; main()"
    for arguments in (["status", tmp_path / "out"], ["study", "--help"], ["study", "--print-config"]):
        ended = subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True)
        assert ended.returncode == 0, ended.stderr
