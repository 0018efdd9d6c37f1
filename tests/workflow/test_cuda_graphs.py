"""Training steps as CUDA graphs."""

import time

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from classify.settings import FitSettings
from classify.training import SupervisedTrainer
from classify.transforms import StainTransform, random_flip_rotate
from gan.families import FAMILIES
from gan.training import InMemoryPatches, TrainerSetup
from wsi_ipf.workflow import cuda_graphs
from wsi_ipf.workflow.cuda_graphs import GRAPH_WARMUP_STEPS, GraphedStep, GraphRunner, select_fastest_step
from wsi_ipf.workflow.training import load_state, save_state

SMALL = {"resolution": 32, "max_channels": 8, "images": 160, "batch": 4, "max_batch": 4, "critic_channels": 8}
SMALL |= {"periodic": True, "softplus": True, "rotation": 0.6}
every_trainer = pytest.mark.parametrize("kind", [*FAMILIES, "classifier"])


def make_trainer(kind, device, autocast=None, normalisation="none", **changes):
    patches = InMemoryPatches.from_noise(20, 32, device)
    if kind in FAMILIES:
        family = FAMILIES[kind]
        values = SMALL | changes
        settings = family.settings(kind, **{key: values[key] for key in values.keys() & family.setting_names})
        return family.trainer(settings, patches, TrainerSetup(0, torch.device(device), autocast))
    torch.manual_seed(0)
    layers = [
        StainTransform(normalisation, 0.1),
        nn.Conv2d(3, 4, 3, bias=False),
        nn.BatchNorm2d(4),
        nn.Dropout(),
        nn.Flatten(),
    ]
    network = nn.Sequential(*layers, nn.Linear(3600, 2)).to(device)

    def batches(step):
        batch = patches.draw(step, 8)
        return batch.images, batch.indices % 2

    return SupervisedTrainer(
        network, batches, functional.cross_entropy, FitSettings(), 120, 0, random_flip_rotate, autocast
    )


def weights(trainer):
    network = trainer.module if isinstance(trainer, SupervisedTrainer) else trainer.average
    return nn.utils.parameters_to_vector(p.contiguous() for p in network.parameters()).detach().cpu()


class OperatorRecorder(TorchDispatchMode):
    """Notes each operator with its arguments, of which tensors by their shape alone."""

    def __init__(self):
        super().__init__()
        self.issued = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "aten":
            self.issued.append(str((operator, tree_map(self.outline, (args, kwargs)))))
        return operator(*args, **kwargs or {})

    @staticmethod
    def outline(value):
        if isinstance(value, torch.Tensor):
            return list(value.shape)
        return type(value) if isinstance(value, torch.Generator) else value


@pytest.mark.slow
@every_trainer
def test_steps_of_one_form_issue_the_same_operators_and_read_no_number_back(kind):
    trainer = make_trainer(kind, "cpu", images=128 if kind == "pggan" else 72)
    by_form = {}

    def run(form, work, *inputs):
        with OperatorRecorder() as operators:
            result = work(*inputs)
        by_form.setdefault(form, []).append(operators.issued)
        return result

    step_count = {"pggan": 32, "stylegan": 18}.get(kind, 4)
    for _ in range(min(trainer.total_steps, step_count)):
        trainer.step(run)
    assert any(len(steps) > 2 for steps in by_form.values())
    for _, *later in by_form.values():  # the first makes the optimisers' state
        assert all(issued == later[0] for issued in later)
        assert not [line for issued in later for line in issued if "_local_scalar_dense" in line]


@pytest.fixture
def no_room_to_record(monkeypatch):
    def record(*arguments):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", lambda mode: None)
    monkeypatch.setattr(GraphRunner, "_capture", record)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["dcgan", "classifier"])
def test_a_step_that_cannot_be_recorded_is_taken_plainly_as_are_the_rest(kind, no_room_to_record, monkeypatch):
    plain = make_trainer(kind, "cpu")
    tried = make_trainer(kind, "cpu")
    monkeypatch.setattr(torch, "get_rng_state", lambda: torch.zeros(1))  # here the host is the device
    step = GraphedStep(tried)
    assert [step() for _ in range(5)] == [plain.step() for _ in range(5)]
    assert torch.equal(weights(tried), weights(plain))
    assert not step.runner


def test_a_step_that_draws_on_the_host_is_not_recorded(no_room_to_record):
    runner = GraphRunner(None)
    for _ in range(GRAPH_WARMUP_STEPS - 1):
        runner(None, lambda: torch.randint(5, (2,)).tolist())
    with pytest.raises(RuntimeError, match="draws random numbers on the host"):
        runner(None, lambda: torch.randint(5, (2,)).tolist())


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["projected", "classifier"])
def test_a_second_fold_compiles_nothing_and_takes_the_plain_steps(kind):
    counter = CompileCounter()
    graphs = []
    for _ in range(2):
        plain = make_trainer(kind, "cpu")
        compiled = make_trainer(kind, "cpu")
        assert compiled.compile_with(lambda function: torch.compile(function, dynamic=False, backend=counter))
        assert [compiled.step().item() for _ in range(2)] == pytest.approx([plain.step().item() for _ in range(2)])
        assert compiled.state_dict().keys() == plain.state_dict().keys()
        graphs.append(counter.frame_count)
    torch.compiler.reset()
    assert graphs[0] == graphs[1] > 0


class TimedTrainer:
    """A trainer on a pretended GPU, whose clock advances by 3 s a plain step and by 2 s a replayed one."""

    device = torch.device("cuda:0")
    optimisers = ()
    total_steps = 100

    def __init__(self, clock):
        self.clock = clock
        self.steps_done = 0
        self.forward = self.uncompiled

    def uncompiled(self):
        return 1.0, 2

    def compile_with(self, compiler):
        self.forward = compiler(self.uncompiled)
        return True

    def step(self, run=None):
        loss, seconds = self.forward()
        self.clock[0] += seconds if run else 3
        self.steps_done += 1
        return torch.tensor(loss)

    def state_dict(self):
        return {"steps_done": self.steps_done}

    def load_state_dict(self, state):
        self.steps_done = state["steps_done"]


def no_compiler():
    raise OSError("no C compiler")


@pytest.mark.parametrize(
    ("compiled", "runs", "variable", "used", "attempts"),
    [
        pytest.param(lambda: (1.0, 1), 5, "1", True, 2, id="faster"),
        pytest.param(lambda: (1.0, 1), 1, "1", False, 0, id="too short to repay"),
        pytest.param(lambda: (1.0, 1), 5, "0", False, 0, id="switched off"),
        pytest.param(lambda: (1.0, 4), 5, "1", True, 2, id="timed once other tasks have begun"),
        pytest.param(lambda: (1.2, 1), 5, "1", False, 1, id="other losses"),
        pytest.param(no_compiler, 5, "1", False, 1, id="no compiler"),
    ],
)
def test_compiled_steps_are_used_only_where_they_repay_and_agree(compiled, runs, variable, used, attempts, monkeypatch):
    clock = [0]
    compile_calls = []
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(cuda_graphs, "_COMPILING_WON", {})
    monkeypatch.setattr(cuda_graphs, "compile_function", lambda function: compile_calls.append(function) or compiled)
    monkeypatch.setenv(cuda_graphs.COMPILE_VARIABLE, variable)
    for runs_left in (runs, 1):  # the first fold, and the last
        trainer = TimedTrainer(clock)
        step = select_fastest_step(trainer, runs_left)
        assert step.runner
        assert (trainer.forward is compiled) == used
        assert trainer.steps_done in (0, cuda_graphs.COMPARED_STEPS + cuda_graphs.TIMED_STEPS)
    assert len(compile_calls) == attempts


@pytest.mark.parametrize(("loss", "used"), [(1.0, True), (1.2, False), (float("nan"), False)])
def test_graphs_are_judged_by_their_losses_and_not_by_the_load_of_other_tasks(loss, used, monkeypatch):
    clock = [0]
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    trainer = TimedTrainer(clock)
    eager_results = iter([(1.0, 2)] * (cuda_graphs.COMPARED_STEPS + cuda_graphs.TIMED_STEPS))
    trainer.forward = lambda: next(eager_results, (loss, 8))  # three other tasks begin after the eager trial
    assert isinstance(select_fastest_step(trainer), GraphedStep) == used


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["projected", "classifier"])
def test_compiled_steps_are_recorded_and_give_the_plain_steps_losses(kind):
    plain, compiled = (make_trainer(kind, "cuda:0", torch.bfloat16, vit=True, learning_rate=1e-4) for _ in range(2))
    expected = [plain.step().item() for _ in range(5)]
    compiled.compile_with(cuda_graphs.compile_function)
    runner = GraphRunner(compiled)
    assert [compiled.step(runner).item() for _ in range(5)] == pytest.approx(expected, rel=cuda_graphs.LOSS_TOLERANCE)
    assert runner.graphs


@pytest.mark.gpu
@every_trainer
def test_replayed_steps_give_the_plain_steps_weights(kind):
    plain, replayed = (make_trainer(kind, "cuda:0", learning_rate=1e-4, images=200) for _ in range(2))
    start = weights(plain)
    runner = GraphRunner(replayed)
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        for _ in range(plain.total_steps):
            plain.step()
        for _ in range(plain.total_steps):
            replayed.step(runner)
    assert runner.graphs
    assert (weights(replayed) - weights(plain)).norm() < 0.1 * (weights(plain) - start).norm()


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["projected", "classifier"])
@pytest.mark.parametrize("precision", [torch.bfloat16, torch.float16])
def test_the_trial_chooses_replay_and_its_checkpoint_goes_on_on_the_cpu(kind, precision, tmp_path):
    trainer = make_trainer(kind, "cuda:0", precision, images=800)
    step = select_fastest_step(trainer)
    before = weights(trainer)
    assert step != trainer.step
    assert all(step().isfinite() for _ in range(20))
    assert not torch.equal(weights(trainer), before)
    save_state(trainer.state_dict(), tmp_path / "checkpoint")
    on_cpu = make_trainer(kind, "cpu", images=800)
    on_cpu.load_state_dict(load_state(tmp_path / "checkpoint"))
    assert torch.equal(weights(on_cpu), weights(trainer))
    assert on_cpu.step().isfinite()


@pytest.mark.gpu
def test_a_step_that_waits_for_the_device_stays_plain_and_starts_afresh():
    trainer = make_trainer("classifier", "cuda:0", normalisation="macenko")
    start = weights(trainer)
    assert select_fastest_step(trainer) == trainer.step
    assert trainer.steps_done == 0
    assert torch.equal(weights(trainer), start)
    assert trainer.step().isfinite()


@pytest.mark.gpu
def test_training_goes_on_after_a_spoilt_recording():
    trainer = make_trainer("classifier", "cuda:0")

    def spoil(module, inputs):
        if torch.cuda.is_current_stream_capturing():
            torch.cuda.current_stream().synchronize()

    trainer.module.register_forward_pre_hook(spoil)
    assert select_fastest_step(trainer) == trainer.step
    assert trainer.step().isfinite()
