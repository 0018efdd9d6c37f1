"""What a task logs reaches the user."""

import pytest
from toy_steps import LOGGING_STEP

from wsi_ipf.core.progress import SILENT, Reporter
from wsi_ipf.core.settings import Settings
from wsi_ipf.workflow import cuda_graphs
from wsi_ipf.workflow.artifact_cache import ArtifactCache
from wsi_ipf.workflow.machines import Machines
from wsi_ipf.workflow.runner import open_runner, run_single_task
from wsi_ipf.workflow.tasks import Task

TASK = Task("generator", LOGGING_STEP, Settings(), {}, 0)


def test_a_lone_task_writes_its_messages_to_the_log(tmp_path):
    run_single_task(TASK, tmp_path / "out", "cpu", SILENT)
    assert "Plain training steps: no room." in (tmp_path / "out/run.log").read_text()


@pytest.mark.parametrize(
    ("devices", "expected"),
    [
        (("cpu",), "Plain training steps: no room."),
        pytest.param(("cpu", "cpu"), "generator: Plain training steps: no room.", marks=pytest.mark.slow),
    ],
)
def test_a_plan_reports_the_messages_of_its_tasks_and_no_others(devices, expected, tmp_path):
    lines = []
    reporter = Reporter()
    reporter.say = lines.append
    with open_runner(ArtifactCache(tmp_path, reporter), Machines(devices)) as runner:
        runner.run([TASK])
        cuda_graphs.LOG.warning("Plain training steps, outside any task.")
    assert [line for line in lines if "Plain" in line] == [expected]
