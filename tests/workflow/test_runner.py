"""Running one task into a folder of the user's choice."""

import pytest
from toy_steps import toy_task

import wsi_ipf
from wsi_ipf.core.progress import SILENT
from wsi_ipf.workflow.runner import run_single_task


def test_a_lone_task_has_a_log_and_a_status_before_its_folder_is_whole(tmp_path):
    seen = []

    def fail(context):
        seen.append((wsi_ipf.status(tmp_path / "out"), (context.folder / "run.log").read_text()))
        if len(seen) == 1:
            raise wsi_ipf.InputError("it went wrong")

    with pytest.raises(wsi_ipf.InputError):
        run_single_task(toy_task("generator", fail), tmp_path / "out", "cpu", SILENT)
    assert seen[0][0].active
    assert "generator: started" in seen[0][1]
    run_single_task(toy_task("generator", fail), tmp_path / "out", "cpu", SILENT)
    said = [line[21:39] for line in (tmp_path / "out/run.log").read_text().splitlines()]
    assert said == ["generator: started", "Error: it went wro", "generator: started", "generator: done in"]
    assert wsi_ipf.status(tmp_path / "out").finished


def test_a_lone_task_is_not_called_finished_over_a_damaged_file(tmp_path):
    made = toy_task("generator", lambda context: (context.folder / "weights").write_text("good"))
    run_single_task(made, tmp_path / "out", "cpu", SILENT)
    (tmp_path / "out/weights").write_text("evil")
    with pytest.raises(wsi_ipf.InputError, match="weights: is missing or damaged"):
        run_single_task(made, tmp_path / "out", "cpu", SILENT)
