"""A stand-in for CUDA: tensors say cuda:N, compute on the CPU, and refuse what CUDA refuses.

It refuses mixed devices, a random generator of the wrong device, `.numpy()`, unlike layouts in fused Adam, and waiting
for the device where torch is told to forbid that. It records no CUDA graph, and shows nothing about kernels, rounding,
streams, memory or speed. `install` patches private parts of torch for good, so it needs a process of its own.
"""

import ctypes
import sys
from collections import Counter
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map

KNOWN_TORCH = "2.14"  # it is tried on any other too, so that a new torch fails its test and does not drop it
IS_SUPPORTED = sys.platform == "linux" and bool(torch.version.cuda)
NO_GRAPHS = "the stand-in records no graphs"

aten = torch.ops.aten
CPU = torch.device("cpu")
RealGenerator = torch.Generator
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
SYNCHRONISING = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal, aten._unique2}
MATRIX_PRODUCTS = {aten.mm, aten.addmm, aten.bmm}
COPYING = {aten._to_copy, aten.copy_}


@dataclass
class Machine:
    """The machine that is simulated, and what has been done on it."""

    capability: tuple[int, int] = (9, 0)
    cards: int = 2
    current: int = 0  # the current card
    may_wait: bool = True  # whether operators may synchronise with the device
    touched: set[int] = field(default_factory=set)  # the cards on which a real driver would have made a context
    convolutions: set[tuple[torch.dtype, bool]] = field(default_factory=set)  # precision, and whether channels last
    operators: Counter = field(default_factory=Counter)

    def reset(self, **values):
        """Return to the defaults, but for these values."""
        vars(self).update(vars(Machine(**values)))


MACHINE = Machine()
_generators = {}  # by C++ address: its device, and the generator, which is thus kept alive


class OnGpu(torch.Tensor):
    """A tensor that reports a CUDA device, and keeps its values in the CPU tensor `inner`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, inner, device):
        tensor = cls._make_wrapper_subclass(
            cls, inner.shape, inner.stride(), inner.storage_offset(), dtype=inner.dtype, device=device
        )
        tensor.inner = inner
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, types, arguments=(), options=None):
        return _dispatch(operator, arguments, options or {})

    def numpy(self, *, force=False):
        if not force:
            raise TypeError(f"can't convert {self.device} device type tensor to numpy. Use Tensor.cpu() first.")
        return self.detach().cpu().numpy()

    def tolist(self):
        return self.cpu().tolist()

    def __repr__(self):
        return f"OnGpu({self.inner}, {self.device})"


class _DispatchEveryOperator(TorchDispatchMode):
    """A mode that sends every operator through the stand-in, including those that make a tensor from nothing."""

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        return _dispatch(operator, arguments, options or {})


class Generator(RealGenerator):
    """A CPU random generator that is registered as belonging to the device that it was asked for."""

    def __new__(cls, device="cpu"):
        generator = RealGenerator()
        _generators[generator._cdata] = _indexed_device(device), generator
        return generator


def _indexed_device(device):
    """Return a `torch.device`, with the current card's index if it is a CUDA device without one."""
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device or "cuda")
    return torch.device("cuda", MACHINE.current) if device.type == "cuda" and device.index is None else device


def _dispatch(operator, arguments, options):
    """Check an operator as CUDA would, run it on the CPU, and put its result on the right device."""
    tensors = [x for x in tree_leaves((arguments, options)) if isinstance(x, torch.Tensor)]
    on_gpu = [x for x in tensors if isinstance(x, OnGpu)]
    target = _target_device(operator, arguments, options, on_gpu)
    if operator.overloadpacket is not aten.copy_:
        _require_one_device(operator, arguments, tensors, on_gpu)
    generators = [x for x in (*arguments, *options.values()) if isinstance(x, RealGenerator)]
    for generator in generators:
        generator_device, _ = _generators.get(generator._cdata, (CPU, None))
        if generator_device.type != target.type:
            raise RuntimeError(f"Expected a '{target.type}' device type for generator: {operator}")
    if not on_gpu and target.type != "cuda":
        return operator(*arguments, **options)

    if not MACHINE.may_wait and _synchronises(operator, arguments, options, tensors, target):
        raise RuntimeError(f"called a synchronizing CUDA operation: {operator}")
    if operator.overloadpacket is aten._fused_adam_:
        _require_same_layouts(*arguments[:4])
    _record(operator, arguments, target)
    plain, plain_options = tree_map(lambda x: x.inner if isinstance(x, OnGpu) else x, (arguments, options))
    if plain_options.get("device"):
        plain_options["device"] = CPU
    uses_default_generator = not generators and torch.Tag.nondeterministic_seeded in operator.tags
    with _using_generator_of(target) if uses_default_generator else nullcontext():
        result = _compute_on_cpu(operator, plain, plain_options)
    if target.type != "cuda":
        return result

    written = {id(x.inner): x for x in on_gpu} if operator._schema.is_mutable else {}

    def wrap(x):
        if not isinstance(x, torch.Tensor):
            return x
        return written[id(x)] if id(x) in written else OnGpu(x, target)

    result = tree_map(wrap, result)
    if torch.Tag.inplace_view in operator.tags:
        return return_and_correct_aliasing(operator, arguments, options, result)
    return result


def _target_device(operator, arguments, options, on_gpu):
    """Return the device of an operator's result."""
    if operator.overloadpacket is aten.copy_:
        return arguments[0].device
    if options.get("device"):
        return _indexed_device(options["device"])
    return on_gpu[0].device if on_gpu else CPU


@contextmanager
def _using_generator_of(device):
    """Draw random numbers from a device's default generator, so that the host's stays as it is."""
    card = torch.cuda.default_generators[device.index]
    host = torch.default_generator
    with _disable_current_modes():
        host_state = host.get_state()
        host.set_state(card.get_state())
    try:
        yield
    finally:
        with _disable_current_modes():
            card.set_state(host.get_state())
            host.set_state(host_state)


def _require_one_device(operator, arguments, tensors, on_gpu):
    """Refuse tensors on different devices. A scalar may lie on the CPU, and so may indices."""
    if not on_gpu:
        return
    on_host = [x for x in tensors if not isinstance(x, OnGpu) and x.ndim]
    if operator.overloadpacket in INDEXING and isinstance(arguments[0], OnGpu):
        on_host = [x for x in on_host if not any(x is index for index in arguments[1])]
    writes_to_host = operator._schema.is_mutable and arguments[0] is tensors[0] and arguments[0].is_cpu
    if on_host or writes_to_host or len({x.device for x in on_gpu}) > 1:
        raise RuntimeError(f"Expected all tensors to be on the same device: {operator}, {[x.device for x in tensors]}")


def _layout(tensor):
    """Return a tensor's dtype, and the strides of its dimensions that are longer than one."""
    return tensor.dtype, [stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]


def _require_same_layouts(*tensor_lists):
    """Refuse a parameter whose gradient or moments are laid out otherwise, as fused Adam does."""
    for parameter, *others in zip(*tensor_lists, strict=True):
        if any(_layout(tensor) != _layout(parameter) for tensor in others):
            raise RuntimeError("params, grads, exp_avgs, and exp_avg_sqs must have same dtype, device, and layout")


def _synchronises(operator, arguments, options, tensors, target):
    """Return whether an operator makes the host wait for the device."""
    if operator.overloadpacket not in COPYING:
        return operator.overloadpacket in SYNCHRONISING
    non_blocking = options.get("non_blocking") or any(argument is True for argument in arguments)
    return tensors[-1].device.type != target.type and not non_blocking


def _record(operator, arguments, target):
    """Note the operator, its card, and a convolution's precision and layout in `MACHINE`."""
    if target.type == "cuda":
        MACHINE.touched.add(target.index)
    if not operator.is_view:
        MACHINE.operators[operator.overloadpacket.__name__] += 1
    if operator.overloadpacket is aten.convolution and arguments[0].ndim == 4 and min(arguments[0].shape) > 1:
        MACHINE.convolutions.add((arguments[0].dtype, arguments[0].stride(1) == 1))


def _compute_on_cpu(operator, arguments, options):
    """Run an operator, imitating CUDA where the CPU lacks it or treats 16 bits otherwise."""
    kind = operator.overloadpacket
    if kind is aten.cudnn_batch_norm:
        return *aten.native_batch_norm(*arguments), torch.empty(0, dtype=torch.uint8)
    if kind is aten.cudnn_batch_norm_backward:
        x, gradient, *statistics, epsilon = arguments[:8]
        return aten.native_batch_norm_backward(gradient, x, *statistics, True, epsilon, [True] * 3)
    if kind in (aten.convolution, aten.convolution_backward) and arguments[0].itemsize == 2:
        precision = arguments[0].dtype
        if arguments[1].dtype != precision:
            raise RuntimeError(f"Input type ({precision}) and weight type ({arguments[1].dtype}) should be the same")
        in_float32 = operator(*(x.float() if isinstance(x, torch.Tensor) else x for x in arguments))
        return tree_map(lambda x: x if x is None else x.to(precision), in_float32)
    if kind in MATRIX_PRODUCTS and not options and {x.dtype for x in arguments} in ({torch.float16}, {torch.bfloat16}):
        # CUDA sums in float32 too, and a CPU without these types takes far longer in them.
        return operator(*(x.float() for x in arguments)).to(arguments[0].dtype)
    if kind in (aten._log_softmax, aten._softmax) and arguments[2]:  # half_to_float
        return operator(arguments[0].float(), arguments[1], False)
    if kind in (aten._log_softmax_backward_data, aten._softmax_backward_data):
        return operator(*arguments[:3], arguments[0].dtype).to(arguments[3])
    return operator(*arguments, **options)


def _claim_a_context():
    """Make the CUDA hooks' hasPrimaryContext answer yes, as isBuilt does, since autograd asks for a context."""
    hooks = ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / "libtorch_cpu.so"))._ZN2at6detail12getCUDAHooksEv
    hooks.restype = ctypes.POINTER(ctypes.c_void_p)
    table = (ctypes.c_void_p * 128).from_buffer_copy(ctypes.string_at(hooks()[0] - 16, 1024))
    table[2 + 4] = table[2 + 2]  # the order in ATen/detail/AcceleratorHooksInterface.h
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(table))  # C++ still reads it at exit
    hooks()[0] = ctypes.addressof(table) + 16


def _touch(device=None):
    MACHINE.touched.add(_indexed_device(device).index)


def _set_device(device):
    MACHINE.current = _indexed_device(device).index


def _mem_get_info(device=None):
    _touch(device)
    return 70 * 10**9, 80 * 10**9


def _has_bfloat16(including_emulation=True):
    _touch()
    return MACHINE.capability[0] >= 8


def _refuse_graph(*arguments):
    raise RuntimeError(NO_GRAPHS)


@contextmanager
def uninstalled():
    """Hide the stand-in from work that involves no GPU, which is then several times as fast."""
    cards = MACHINE.cards
    MACHINE.cards = 0
    try:
        with _disable_current_modes():
            yield
    finally:
        MACHINE.cards = cards


def install():
    """Replace CUDA by the stand-in, for the rest of the process."""
    for module in ("torch._dynamo", "torchvision"):  # they look at torch.cuda when imported
        import_module(module)
    torch._C._ensureCUDADeviceGuardSet()
    _claim_a_context()
    torch._C._set_only_lift_cpu_tensors(True)
    torch.autograd.set_multithreading_enabled(False)
    torch.__future__.set_overwrite_module_params_on_conversion(True)
    torch.backends.cudnn.enabled = False
    for name in ("flash", "mem_efficient", "cudnn"):
        getattr(torch.backends.cuda, f"enable_{name}_sdp")(False)
    replacements = {
        "_lazy_init": lambda: None,
        "is_available": lambda: MACHINE.cards > 0,
        "device_count": lambda: MACHINE.cards,
        "current_device": lambda: MACHINE.current,
        "set_device": _set_device,
        "synchronize": _touch,
        "get_device_capability": lambda device=None: MACHINE.capability,
        "get_device_name": lambda device=None: "stand-in",
        "is_bf16_supported": _has_bfloat16,
        "is_current_stream_capturing": lambda: False,
        "mem_get_info": _mem_get_info,
        "memory_reserved": lambda device=None: 0,
        "memory_allocated": lambda device=None: 0,
        "set_sync_debug_mode": lambda mode: setattr(MACHINE, "may_wait", mode != "error"),
        "default_generators": tuple(Generator(f"cuda:{index}") for index in range(MACHINE.cards)),
        "CUDAGraph": _refuse_graph,
    }
    for name, value in replacements.items():
        setattr(torch.cuda, name, value)
    torch.optim.Optimizer._accelerator_graph_capture_health_check = lambda self: None
    torch.Generator = Generator
    _DispatchEveryOperator().__enter__()
