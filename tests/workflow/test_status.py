"""The status of a folder, during a run and after it."""

import subprocess
import sys

import pytest
from toy_steps import toy_task

import wsi_ipf
from wsi_ipf.core.progress import SILENT
from wsi_ipf.workflow import progress_file
from wsi_ipf.workflow.artifact_cache import ArtifactCache
from wsi_ipf.workflow.folders import claim_folder
from wsi_ipf.workflow.machines import Machines
from wsi_ipf.workflow.runner import Runner, run_single_task
from wsi_ipf.workflow.status import RunStatus


def test_status_follows_a_run_through_a_stop_to_its_end(tmp_path, monkeypatch, run):
    monkeypatch.setattr(progress_file, "PROGRESS_EVERY_SECONDS", -1)
    seen = []

    def train(context):
        (context.folder / "samples").mkdir(exist_ok=True)
        (context.folder / "samples/0-100.png").touch()
        context.progress(1, 10)
        context.progress(4, 10)
        seen.append((wsi_ipf.status(tmp_path), run("status", tmp_path)[1]))
        if len(seen) == 1:
            raise KeyboardInterrupt

    goal = toy_task("last", a=toy_task("generator", train, a=toy_task("first")))
    runner = Runner(ArtifactCache(tmp_path / "work", SILENT), Machines())
    with pytest.raises(KeyboardInterrupt), claim_folder(tmp_path, "study", ()):
        runner.run([goal], {"first": 5000, "generator": 1000, "last": 600})
    (running, printed) = seen[0]
    stopped = wsi_ipf.status(tmp_path)
    assert running.active
    assert running.done == ["first"]
    assert running.running == [("generator", 0.4)]
    assert running.left == ["last"]
    for said in ("1 done, 1 running, 1 left", "generator: 40%", "about 10.0 min", "0-100.png"):
        assert said in printed, printed
    assert stopped.active is False
    assert stopped.running == []
    assert stopped.left == ["generator", "last"]
    assert stopped.seconds_left == pytest.approx(0.6 * 1000 + 600)
    runner.run([goal])
    assert len(wsi_ipf.status(tmp_path).done) == 3
    assert wsi_ipf.status(tmp_path).sample_grid.exists()


def test_status_refuses_other_folders(tmp_path, run):
    for folder in (tmp_path, tmp_path / "missing"):
        status, printed = run("status", folder)
        assert status == 2, printed
        assert str(folder) in printed, printed


@pytest.mark.slow
def test_status_and_help_load_no_torch(tmp_path):
    run_single_task(toy_task("generator"), tmp_path / "out", "cpu", SILENT)
    code = "import sys; sys.modules['torch'] = None; from wsi_ipf.cli import main; main()"
    for arguments in (["status", tmp_path / "out"], ["study", "--help"], ["study", "--print-config"]):
        ended = subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True)
        assert ended.returncode == 0, ended.stderr


def test_a_status_prints_a_summary():
    running = RunStatus(active=True, done=["a"] * 4, left=["b"] * 700, seconds_left=720)
    assert repr(running) == "RunStatus(active, 4 tasks done, 0 running, 700 left, about 12.0 min to go)"
    assert repr(RunStatus(active=False, finished=True)) == "RunStatus(finished)"
