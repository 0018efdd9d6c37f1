"""Running a plan's tasks one after another."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from wsi_ipf.core.errors import InputError
from wsi_ipf.core.log import logged
from wsi_ipf.core.progress import Reporter
from wsi_ipf.workflow import released
from wsi_ipf.workflow.artifacts import Artifact, kind_of
from wsi_ipf.workflow.board import Board, Listed
from wsi_ipf.workflow.damage import damaged_file
from wsi_ipf.workflow.folders import is_finished, partial_of
from wsi_ipf.workflow.machines import Machines
from wsi_ipf.workflow.shelf import Shelf, in_order
from wsi_ipf.workflow.tasks import Task, count_similar, execute


class Runner:
    def __init__(self, shelf: Shelf, machines: Machines) -> None:
        self.shelf, self.machines, self.reporter = shelf, machines, shelf.reporter

    def run(
        self, goals: Iterable[Task], seconds: Mapping[str, float] | None = None, later: Sequence[Task] = ()
    ) -> None:
        """`seconds` is the forecast, by the task's name. `status` also counts the tasks that are to come `later`."""
        goals = list(goals)
        tasks = in_order([*goals, *later])
        if pending := self.shelf.pending(goals):
            self._post(tasks, seconds or {})
            self._run(pending)
        self._post(tasks, {})

    def _run(self, pending: Sequence[Task]) -> None:
        for number, task in enumerate(pending, 1):
            inputs = {name: self.shelf.result(source) for name, source in task.inputs.items()}
            device = self.machines.devices[0] if task.step.needs_device else "cpu"
            with self.reporter.working(f"[{number}/{len(pending)}] {task.name}") as update:
                execute(task, self.shelf.path(task), inputs, device, update, count_similar(task, pending[number - 1 :]))

    def _post(self, tasks: Sequence[Task], seconds: Mapping[str, float]) -> None:
        folders = [self.shelf.path(task).relative_to(self.shelf.folder).as_posix() for task in tasks]
        listed = [
            Listed(name=task.name, folder=folder, seconds=seconds.get(task.name))
            for task, folder in zip(tasks, folders, strict=True)
        ]
        Board(tasks=listed, devices=len(self.machines.devices) if seconds else 1).write(self.shelf.folder)


@contextmanager
def open_runner(shelf: Shelf, machines: Machines) -> Iterator[Runner]:
    if not machines.several:
        yield Runner(shelf, machines)
        return
    from wsi_ipf.workflow.dask_runner import DaskRunner

    with closing(DaskRunner(shelf, machines)) as runner:
        yield runner


def holds_result(path: Path, task: Task) -> bool:
    """Whether a folder of the user's choice holds this task's artifact. Anything else in it is an error."""
    is_released = kind_of(path) and released.is_result_of(Artifact.open(path), task, lambda need: None)
    if not (is_released or is_finished(path, task.key)):
        return False
    if damaged := damaged_file(path, every_byte=True):
        raise InputError(f"{damaged}: is missing or damaged. Restore it, or delete its folder and run again.")
    return True


def run_alone(task: Task, path: Path, device: str, reporter: Reporter) -> Artifact:
    """Run a task whose inputs all exist, into a folder of the user's choice."""
    if holds_result(path, task):
        reporter.say(f"{path} is already finished.")
        return Artifact.open(path)
    inputs = {name: source for name, source in task.inputs.items() if isinstance(source, Artifact)}
    partial = partial_of(path, task.key)
    partial.mkdir(parents=True, exist_ok=True)  # for the log's first line
    with logged(reporter, partial, path) as log, log.working(task.name) as update:
        return execute(task, path, inputs, device, update)
