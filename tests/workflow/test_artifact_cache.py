"""The order in which tasks run."""

from toy_steps import toy_task

from wsi_ipf.workflow.artifact_cache import topological_order


def test_goals_come_in_turn_and_after_what_they_need():
    shared = toy_task("shared")
    first = toy_task("first", a=toy_task("deep", b=shared), c=shared)
    second = toy_task("second", a=toy_task("late"), b=shared)
    assert [found.name for found in topological_order([first, second, first])] == [
        "shared",
        "deep",
        "first",
        "late",
        "second",
    ]
