"""Training steps as CUDA graphs, optionally compiled, where a short trial shows that they are faster."""

import copy
import gc
import logging
import os
import time
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from classify.training import Compiler

LOG = logging.getLogger(__name__)
GRAPHS_VARIABLE, COMPILE_VARIABLE = "WSI_IPF_CUDA_GRAPHS", "WSI_IPF_COMPILE"
GRAPH_WARMUP_STEPS = 2  # of each form, before it is recorded: they choose kernels and make the optimisers' state
COMPARED_STEPS, TIMED_STEPS = 5, 4
LEAST_STEPS = 100  # a shorter run would not earn the trial back
KEPT_GRAPHS = 2  # each holds a step's memory
TOLERANCE = 0.05  # a GPU's sums are not repeatable, and a few steps of a GAN magnify that
# On an H100, compiling a generator's step took 80 s and saved 3/8 of its time, which repays after 213 s of steps.
LEAST_SECONDS_TO_COMPILE = 240

# Whether compiled steps won their trial, for each kind of trainer that this process has compiled. torch keeps the code.
_COMPILED: dict[Hashable, bool] = {}


class TrainerProtocol(Protocol):
    steps_done: int
    total_steps: int

    @property
    def device(self) -> torch.device: ...
    @property
    def optimisers(self) -> list[torch.optim.Optimizer]: ...
    def step(self, run: Callable[..., Any] = ...) -> Tensor:
        """Does the host's part itself, and the device's as `run(form, work, *inputs)`.

        Whenever `form` is the same, `work` must issue the same operators: all that changes is in tensors.
        """

    def compile_with(self, compiler: Compiler) -> bool:
        """Pass the heavy parts of a step through `compiler`, and return whether there are any."""

    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class CapturedGraph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    result: Any  # each replay overwrites its tensors


class GraphRunner:
    """A trainer's `run`, which records each form of step once and then replays it."""

    def __init__(self, trainer: TrainerProtocol) -> None:
        self.trainer, self.seen = trainer, Counter[Hashable]()
        self.recordings: dict[Hashable, CapturedGraph] = {}

    def __call__(self, form: Hashable, work: Callable[..., Any], *inputs: Tensor) -> Any:
        form = (form, *(part.shape for part in inputs))
        self.seen[form] += 1
        if self.seen[form] < GRAPH_WARMUP_STEPS:
            return work(*inputs)
        if self.seen[form] == GRAPH_WARMUP_STEPS:
            with _refusing_to_wait(), _refusing_host_draws():
                return work(*inputs)
        if form not in self.recordings:
            if len(self.recordings) == KEPT_GRAPHS:
                del self.recordings[next(iter(self.recordings))]
            self.recordings[form] = self._record(work, [part.clone() for part in inputs])
        recording = self.recordings[form]
        for recorded, given in zip(recording.inputs, inputs, strict=True):
            recorded.copy_(given)
        recording.graph.replay()
        return recording.result

    def _record(self, work: Callable[..., Any], inputs: list[Tensor]) -> CapturedGraph:
        gc.collect()  # an old graph that is freed during the recording would spoil it
        graph, device = torch.cuda.CUDAGraph(), self.trainer.device
        recording = torch.cuda.graph(graph, stream=torch.cuda.Stream(device), capture_error_mode="thread_local")
        with torch.cuda.device(device), _recovering(device), _capturable(self.trainer.optimisers), recording:
            return CapturedGraph(graph, inputs, work(*inputs))


@contextmanager
def _recovering(device: torch.device) -> Iterator[None]:
    """After a spoilt recording, torch leaves its stream current and its random numbers unusable."""
    random = torch.cuda.default_generators[device.index]
    stream, state = torch.cuda.current_stream(device), random.clone_state()
    try:
        yield
    except RuntimeError:
        torch.cuda.set_stream(stream)
        random.graphsafe_set_state(state)
        raise


@contextmanager
def _refusing_to_wait() -> Iterator[None]:
    """Work that waits for the device cannot be recorded. Here it raises cleanly; in a recording it would not."""
    with warnings.catch_warnings(action="ignore"):  # torch calls the mode a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@contextmanager
def _refusing_host_draws() -> Iterator[None]:
    """A graph would repeat them in every step, and the trial's losses need not show it."""
    before = torch.get_rng_state()
    yield
    if not torch.equal(before, torch.get_rng_state()):
        raise RuntimeError("a step draws random numbers on the host")


@contextmanager
def _capturable(optimisers: list[torch.optim.Optimizer]) -> Iterator[None]:
    """Fused Adam works alike either way, but torch insists on the flag in a recording, and warns of it outside one."""
    groups = [group for optimiser in optimisers for group in optimiser.param_groups]
    for group in groups:
        group["capturable"] = True
    try:
        yield
    finally:
        for group in groups:
            group["capturable"] = False


class GraphedStep:
    """Once a step fails, they are plain. A form may first come hours in, as a larger level that needs more memory."""

    def __init__(self, trainer: TrainerProtocol) -> None:
        self.trainer = trainer
        self.replay: GraphRunner | None = GraphRunner(trainer)

    def __call__(self) -> Tensor:
        if self.replay:
            try:
                return self.trainer.step(self.replay)
            except RuntimeError as error:  # out of memory too
                LOG.info("Plain training steps: they cannot be recorded as a CUDA graph (%s).", str(error))
            self.replay = None
            gc.collect()  # the error's frames hold the graphs, and so their memory
        return self.trainer.step()


class StepTrial(NamedTuple):
    losses: Tensor
    seconds: float

    @classmethod
    def of(cls, step: Callable[[], Tensor]) -> "StepTrial":
        losses = torch.stack([step().clone() for _ in range(COMPARED_STEPS)]).cpu()
        started = time.perf_counter()
        for _ in range(TIMED_STEPS):
            loss = step()
        loss.cpu()
        return cls(losses, time.perf_counter() - started)

    def improves_on(self, other: "StepTrial") -> bool:
        alike = (self.losses - other.losses).abs().max() <= TOLERANCE * other.losses.abs().max()
        return bool(alike) and self.seconds < other.seconds


def select_fastest_step(trainer: TrainerProtocol, runs: int = 0) -> Callable[[], Tensor]:
    """Return replayed steps if a trial of a few shows the plain steps' losses in less time, and else plain ones.

    They are also compiled, if `runs` runs like this one would repay that and the trial shows a further gain.
    The steps of the trial that wins count as training.
    """
    allowed = trainer.device.type == "cuda" and os.environ.get(GRAPHS_VARIABLE) != "0"
    steps_left = trainer.total_steps - trainer.steps_done
    if not allowed or steps_left < LEAST_STEPS:
        return trainer.step
    start = copy.deepcopy(trainer.state_dict())

    def restarted() -> GraphedStep:
        # Loading gives the optimisers new tensors, so no earlier recording may be used after it.
        trainer.load_state_dict(copy.deepcopy(start))
        return GraphedStep(trainer)

    plain = StepTrial.of(trainer.step)
    replayed = restarted()
    uncompiled = StepTrial.of(replayed)
    if not (replayed.replay and uncompiled.improves_on(plain)):
        if replayed.replay:
            LOG.info("Plain training steps: CUDA graphs gave other losses, or no gain.")
        trainer.load_state_dict(start)
        return trainer.step

    kind = _kind_of(trainer)
    seconds_ahead = runs * steps_left * uncompiled.seconds / TIMED_STEPS
    worth_compiling = _COMPILED.get(kind, seconds_ahead > LEAST_SECONDS_TO_COMPILE)
    if not (
        runs and worth_compiling and os.environ.get(COMPILE_VARIABLE) != "0" and trainer.compile_with(compile_function)
    ):
        return replayed
    replayed = restarted()
    _COMPILED[kind] = _wins_compiled(replayed, uncompiled)
    if _COMPILED[kind]:
        return replayed
    trainer.compile_with(lambda function: function)
    return restarted()


def compile_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return the function under `torch.compile`, with torch's usual random numbers so that losses can be compared."""
    return torch.compile(function, dynamic=False, options={"fallback_random": True})


def _wins_compiled(steps: GraphedStep, uncompiled: StepTrial) -> bool:
    LOG.info("Compiling the training step, once for all folds. That takes a minute or two.")
    try:
        wins = StepTrial.of(steps).improves_on(uncompiled) and steps.replay is not None
    except Exception as error:  # noqa: BLE001 (a missing Triton, C compiler or header each raises its own)
        LOG.info("Training steps are not compiled: %s", str(error).strip().partition("\n")[0])
        return False
    if not wins:
        LOG.info("Training steps are not compiled: that gave other losses, or no gain.")
    return wins


def _kind_of(trainer: TrainerProtocol) -> Hashable:
    """Return what is the same for trainers that share compiled code: their type, device and parameters' shapes."""
    groups = [group for optimiser in trainer.optimisers for group in optimiser.param_groups]
    return type(trainer), trainer.device, *(parameter.shape for group in groups for parameter in group["params"])
