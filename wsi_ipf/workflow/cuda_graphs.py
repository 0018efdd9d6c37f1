"""Training steps as CUDA graphs, optionally compiled, where a short trial shows the same losses.

A step is thousands of small operators, which a GPU runs faster than Python issues them.
"""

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

GRAPHS_VARIABLE = "WSI_IPF_CUDA_GRAPHS"
COMPILE_VARIABLE = "WSI_IPF_COMPILE"

GRAPH_WARMUP_STEPS = 2  # of each form, before it is captured: they choose kernels and make the optimisers' state
COMPARED_STEPS = 5
TIMED_STEPS = 4
MIN_STEPS = 100  # a shorter run would not earn the trial back
MAX_CACHED_GRAPHS = 2  # each holds a step's memory
LOSS_TOLERANCE = 0.05  # a GPU's sums are not repeatable, and a few steps of a GAN magnify that
# On an H100, compiling a generator's step took 80 s and saved 3/8 of its time, which repays after 213 s of steps.
MIN_SECONDS_TO_COMPILE = 240

# Whether compiled steps won their trial, for each kind of trainer that this process has compiled. torch keeps the code.
_COMPILING_WON: dict[Hashable, bool] = {}


class TrainerProtocol(Protocol):
    """What the training loop needs of a trainer, be it of a GAN or of a classifier."""

    steps_done: int
    total_steps: int

    @property
    def device(self) -> torch.device:
        """The device on which the trainer works."""

    @property
    def optimisers(self) -> list[torch.optim.Optimizer]:
        """All the optimisers that a step uses."""

    def step(self, run: Callable[..., Any] = ...) -> Tensor:
        """Take one training step, and return its loss.

        The trainer does the host's part itself, and the device's as `run(form, work, *inputs)`. Whenever `form` is the
        same, `work` must issue the same operators: all that changes is in tensors.
        """

    def compile_with(self, compiler: Compiler) -> bool:
        """Pass the heavy parts of a step through `compiler`, and return whether there are any."""

    def state_dict(self) -> dict[str, Any]:
        """Return all that is needed to resume training."""

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Resume from a state that `state_dict` returned."""


class StepTrial(NamedTuple):
    """The losses of a few training steps, and the time that a few more took."""

    losses: Tensor
    seconds: float

    @classmethod
    def measure(cls, step: Callable[[], Tensor]) -> "StepTrial":
        """Take `COMPARED_STEPS` steps for their losses, and then time `TIMED_STEPS` more."""
        losses = torch.stack([step().clone() for _ in range(COMPARED_STEPS)]).cpu()
        started = time.perf_counter()
        for _ in range(TIMED_STEPS):
            loss = step()
        loss.cpu()  # waits for the device
        return cls(losses, time.perf_counter() - started)

    def agrees_with(self, other: "StepTrial") -> bool:
        """Return whether this trial gave the other's losses."""
        return bool((self.losses - other.losses).abs().max() <= LOSS_TOLERANCE * other.losses.abs().max())


class GraphedStep:
    """A training step that uses CUDA graphs until one fails, and is eager from then on.

    A new form of step may first come hours into a run, such as a larger level that needs more memory.
    """

    def __init__(self, trainer: TrainerProtocol) -> None:
        self.trainer = trainer
        self.runner: GraphRunner | None = GraphRunner(trainer)

    def __call__(self) -> Tensor:
        if self.runner:
            try:
                return self.trainer.step(self.runner)
            except RuntimeError as error:  # out of memory too
                LOG.info("Training steps cannot be recorded as a CUDA graph: %s", _first_line(error))
            self.runner = None
            gc.collect()  # the error's frames hold the graphs, and so their memory
        return self.trainer.step()


def select_fastest_step(trainer: TrainerProtocol, runs: int = 0) -> Callable[[], Tensor]:
    """Return the fastest way to take the trainer's steps: eager, as CUDA graphs, or compiled and as CUDA graphs.

    A faster way is used only if a short trial from the same state gives the same losses. The trials' times are not
    compared: where tasks share a GPU, they depend on what the others are doing. The last trial's steps count as
    training.

    Args:
        trainer: The trainer, in the state from which it is to go on.
        runs: How many runs like this one would share the compiled code. With 0, nothing is compiled.
    """
    graphs_allowed = trainer.device.type == "cuda" and os.environ.get(GRAPHS_VARIABLE) != "0"
    steps_left = trainer.total_steps - trainer.steps_done
    if not graphs_allowed or steps_left < MIN_STEPS:
        return trainer.step
    initial_state = copy.deepcopy(trainer.state_dict())

    def restart() -> GraphedStep:
        # Loading gives the optimisers new tensors, so no earlier graph may be used after it.
        trainer.load_state_dict(copy.deepcopy(initial_state))
        return GraphedStep(trainer)

    eager_trial = StepTrial.measure(trainer.step)
    graphed_step = restart()
    graphed_trial = StepTrial.measure(graphed_step)
    if not (graphed_step.runner and graphed_trial.agrees_with(eager_trial)):
        if graphed_step.runner:
            LOG.info("Training steps are not recorded as a CUDA graph: that gave other losses.")
        trainer.load_state_dict(initial_state)
        return trainer.step

    key = _compilation_key(trainer)
    seconds_ahead = runs * steps_left * graphed_trial.seconds / TIMED_STEPS
    worth_compiling = _COMPILING_WON.get(key, seconds_ahead > MIN_SECONDS_TO_COMPILE)
    if not runs or not worth_compiling or os.environ.get(COMPILE_VARIABLE) == "0":
        return graphed_step
    has_compiled_parts = trainer.compile_with(compile_function)
    if not has_compiled_parts:
        return graphed_step
    graphed_step = restart()
    _COMPILING_WON[key] = _try_compiled(graphed_step, graphed_trial)
    if _COMPILING_WON[key]:
        return graphed_step
    trainer.compile_with(lambda function: function)
    return restart()


def compile_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return the function under `torch.compile`, with torch's usual random numbers so that losses can be compared."""
    return torch.compile(function, dynamic=False, options={"fallback_random": True})


def _try_compiled(step: GraphedStep, uncompiled: StepTrial) -> bool:
    """Return whether a compiled step can be captured, and gives the uncompiled one's losses."""
    LOG.info("Compiling the training step, once for all folds. That takes a minute or two.")
    try:
        trial = StepTrial.measure(step)
    except Exception as error:  # noqa: BLE001 (a missing Triton, C compiler or header each raises its own)
        LOG.info("Training steps are not compiled: %s", _first_line(error))
        return False
    if not step.runner:
        LOG.info("Training steps are not compiled: compiled steps cannot be recorded, and uncompiled ones can.")
        return False
    if not trial.agrees_with(uncompiled):
        LOG.info("Training steps are not compiled: that gave other losses.")
        return False
    return True


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def _compilation_key(trainer: TrainerProtocol) -> Hashable:
    """Return what is the same for trainers that share compiled code: their type, device and parameters' shapes."""
    groups = [group for optimiser in trainer.optimisers for group in optimiser.param_groups]
    return type(trainer), trainer.device, *(parameter.shape for group in groups for parameter in group["params"])


class CapturedGraph(NamedTuple):
    """A CUDA graph with its static inputs and outputs."""

    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    result: Any  # each replay overwrites its tensors


class GraphRunner:
    """A `run` for a trainer's `step`, which captures each form of step as a CUDA graph and then replays it."""

    def __init__(self, trainer: TrainerProtocol) -> None:
        self.trainer = trainer
        self.call_counts = Counter[Hashable]()
        self.graphs: dict[Hashable, CapturedGraph] = {}

    def __call__(self, form: Hashable, work: Callable[..., Any], *inputs: Tensor) -> Any:
        form = (form, *(tensor.shape for tensor in inputs))
        self.call_counts[form] += 1
        if self.call_counts[form] < GRAPH_WARMUP_STEPS:
            return work(*inputs)
        if self.call_counts[form] == GRAPH_WARMUP_STEPS:
            with _forbid_synchronisation(), _forbid_host_rng():
                return work(*inputs)
        if form not in self.graphs:
            if len(self.graphs) == MAX_CACHED_GRAPHS:
                oldest_form = next(iter(self.graphs))
                del self.graphs[oldest_form]
            self.graphs[form] = self._capture(work, [tensor.clone() for tensor in inputs])
        captured = self.graphs[form]
        for static, current in zip(captured.inputs, inputs, strict=True):
            static.copy_(current)
        captured.graph.replay()
        return captured.result

    def _capture(self, work: Callable[..., Any], inputs: list[Tensor]) -> CapturedGraph:
        """Capture `work(*inputs)` as a graph, without running it."""
        gc.collect()  # an old graph that is freed during the capture would spoil it
        graph = torch.cuda.CUDAGraph()
        device = self.trainer.device
        capture = torch.cuda.graph(graph, stream=torch.cuda.Stream(device), capture_error_mode="thread_local")
        with (
            torch.cuda.device(device),
            _recover_from_failed_capture(device),
            _capturable(self.trainer.optimisers),
            capture,
        ):
            return CapturedGraph(graph, inputs, work(*inputs))


@contextmanager
def _recover_from_failed_capture(device: torch.device) -> Iterator[None]:
    """Restore the current stream and the random generator, which a failed capture leaves unusable."""
    generator = torch.cuda.default_generators[device.index]
    stream = torch.cuda.current_stream(device)
    state = generator.clone_state()
    try:
        yield
    except RuntimeError:
        torch.cuda.set_stream(stream)
        generator.graphsafe_set_state(state)
        raise


@contextmanager
def _forbid_synchronisation() -> Iterator[None]:
    """Raise if the block waits for the device, which would not fail cleanly during a capture."""
    with warnings.catch_warnings(action="ignore"):  # torch calls the mode a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@contextmanager
def _forbid_host_rng() -> Iterator[None]:
    """Raise if the block draws random numbers on the host.

    A graph would repeat them in every step, and the trial's losses need not show it.
    """
    before = torch.get_rng_state()
    yield
    if not torch.equal(before, torch.get_rng_state()):
        raise RuntimeError("a step draws random numbers on the host")


@contextmanager
def _capturable(optimisers: list[torch.optim.Optimizer]) -> Iterator[None]:
    """Mark the optimisers as capturable during the block.

    Fused Adam works alike either way, but torch insists on the flag during a capture, and warns of it outside one.
    """
    groups = [group for optimiser in optimisers for group in optimiser.param_groups]
    for group in groups:
        group["capturable"] = True
    try:
        yield
    finally:
        for group in groups:
            group["capturable"] = False
