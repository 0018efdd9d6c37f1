"""Running a plan's tasks one after another."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from wsi_ipf.progress import Reporter
from wsi_ipf.workflow.artifacts import Artifact, is_finished
from wsi_ipf.workflow.machines import Machines
from wsi_ipf.workflow.tasks import Task, execute


def in_order(goals: Iterable[Task]) -> list[Task]:
    """The goals and all they need, each once and after its inputs."""
    ordered: dict[Task, None] = {}

    def visit(task: Task) -> None:
        for source in task.inputs.values():
            if isinstance(source, Task) and source not in ordered:
                visit(source)
        ordered[task] = None

    for goal in goals:
        visit(goal)
    return list(ordered)


class Runner:
    """Keeps each artifact under its key, so that changing a setting never destroys earlier work."""

    def __init__(self, folder: Path, device: str, reporter: Reporter) -> None:
        self.folder, self.device, self.reporter = folder, device, reporter

    def path(self, task: Task) -> Path:
        return self.folder / f"{task.name}-{task.key[:12]}"

    def pending(self, goals: Iterable[Task]) -> list[Task]:
        return [task for task in in_order(goals) if not is_finished(self.path(task), task.key)]

    def result(self, source: Task | Artifact) -> Artifact:
        return Artifact.open(self.path(source)) if isinstance(source, Task) else source

    def run(self, goals: Iterable[Task]) -> None:
        pending = self.pending(goals)
        for number, task in enumerate(pending, 1):
            inputs = {name: self.result(source) for name, source in task.inputs.items()}
            with self.reporter.working(f"[{number}/{len(pending)}] {task.name}") as update:
                execute(task, self.path(task), inputs, self.device if task.step.needs_device else "cpu", update)


@contextmanager
def open_runner(folder: Path, machines: Machines, reporter: Reporter) -> Iterator[Runner]:
    if not machines.several:
        yield Runner(folder, machines.devices[0], reporter)
        return
    from wsi_ipf.workflow.cluster import connected
    from wsi_ipf.workflow.dask_runner import DaskRunner

    with connected(machines) as client:
        yield DaskRunner(folder, machines.devices[0], reporter, client)


def run_alone(task: Task, path: Path, device: str, reporter: Reporter) -> Artifact:
    """Run a task whose inputs all exist, into a folder of the user's choice."""
    if is_finished(path, task.key):
        reporter.say(f"{path} is already finished.")
        return Artifact.open(path)
    inputs = {name: source for name, source in task.inputs.items() if isinstance(source, Artifact)}
    with reporter.working(task.name) as update:
        return execute(task, path, inputs, device, update)
