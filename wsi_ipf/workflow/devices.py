"""Probing GPUs, and choosing the device, precision and memory layout. Every command asks here before it starts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import psutil
import torch
from torch import nn

from wsi_ipf.core.errors import InputError
from wsi_ipf.core.threads import available_cores

GPU_REMEDY = "Free the GPU, or install the build of torch that pytorch.org names for it and its driver."

MAX_TASKS_PER_GPU = 4
# What one task of a standard study is allowed: its patches, which take up to 8 GB, and its network.
TASK_GPU_BYTES = 16e9
TASK_HOST_BYTES = 12e9
TASK_CORES = 2

MIN_BF16_PX = 64  # smaller images shrink to one pixel, where torch's CPU convolutions in bf16 can return NaN
MAX_RESIDENT_SHARE = 0.4  # of free GPU memory, for training data; the network needs the rest

Module = TypeVar("Module", bound=nn.Module)


class GpuError(InputError):
    """The error for a GPU that is to be used and does not work."""


class GpuInfo(NamedTuple):
    """What probing a GPU showed."""

    number: int
    name: str = ""
    free_bytes: int = 0
    total_bytes: int = 0
    fault: str = ""  # why it cannot be used

    @property
    def device(self) -> str:
        """The GPU's name in torch, such as `cuda:0`."""
        return f"cuda:{self.number}"


def gpu_indices() -> range:
    """Return the indices of all GPUs, even those that torch cannot use. Counting touches no card."""
    return range(torch.cuda.device_count())


def probe_gpu(index: int) -> GpuInfo:
    """Run a kernel on a GPU, as only that shows that the driver, the card and the build of torch go together."""
    device = torch.device("cuda", index)
    try:
        torch.cuda.set_device(device)
        torch.ones(1, device=device).sum().item()
        total_bytes = torch.cuda.mem_get_info(device)[1]
        return GpuInfo(index, torch.cuda.get_device_name(device), free_gpu_bytes(device), total_bytes)
    except (RuntimeError, torch.cuda.DeferredCudaCallError) as error:
        first_line = str(error).strip().partition("\n")[0].rstrip(".")
        return GpuInfo(index, fault=first_line or type(error).__name__)


def require_working_gpu(index: int) -> GpuInfo:
    """Probe a GPU, and raise `GpuError` if it does not work."""
    gpu = probe_gpu(index)
    if gpu.fault:
        raise GpuError(
            f"GPU {index} cannot be used: {gpu.fault}. {GPU_REMEDY} "
            "To go on without it, set CUDA_VISIBLE_DEVICES to the "
            "numbers of other GPUs, or to -1 for the CPU."
        )
    return gpu


def free_gpu_bytes(device: torch.device) -> int:
    """Return the memory that new tensors can have, including torch's cache, which the driver counts as taken."""
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def max_tasks_per_gpu(gpus: Sequence[GpuInfo]) -> int:
    """Return how many tasks can run at once on each of these GPUs, by its memory and its share of the host."""
    by_card = min(gpu.free_bytes for gpu in gpus) / TASK_GPU_BYTES
    by_host = min(psutil.virtual_memory().available / TASK_HOST_BYTES, available_cores() / TASK_CORES) / len(gpus)
    return max(1, int(min(by_card, by_host, MAX_TASKS_PER_GPU)))


def default_device() -> str:
    """Return the first GPU, or "cpu" if there is none. A broken GPU raises, as the CPU would take days."""
    return require_working_gpu(0).device if gpu_indices() else "cpu"


def _cpu_has_bf16() -> bool:
    """Return whether torch says that the CPU has bfloat16 instructions. Its older versions cannot say."""
    capabilities = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
    return bool(capabilities.get("avx512_bf16")) and torch.backends.mkldnn.is_available()


@dataclass(frozen=True)
class ComputeConfig:
    """A device, and the dtype in which to autocast on it. With None, networks compute in float32."""

    device: torch.device
    autocast: torch.dtype | None

    @classmethod
    def for_device(cls, name: str, side: int = MIN_BF16_PX) -> "ComputeConfig":
        """Choose mixed precision where the hardware has it: emulated, it is slower than float32.

        Args:
            name: A torch device. A GPU becomes the current one.
            side: The width of the input images in pixels. On a CPU, small ones stay in float32.
        """
        device = torch.device(name)
        if device.type == "cuda":
            torch.cuda.set_device(device)  # or autocast and the optimisers would wake GPU 0
            torch.backends.cudnn.benchmark = True
            major = torch.cuda.get_device_capability(device)[0]
            if major >= 8:
                return cls(device, torch.bfloat16)
            return cls(device, torch.float16 if major == 7 else None)
        return cls(device, torch.bfloat16 if _cpu_has_bf16() and side >= MIN_BF16_PX else None)

    def autocast_for(self, takes_float16: bool) -> torch.dtype | None:
        """Return the autocast dtype for a network, or None if it is float16 and the network cannot take that."""
        return self.autocast if takes_float16 or self.autocast is torch.bfloat16 else None

    def to_device(self, network: Module) -> Module:
        """Move a network to the device, in the memory format that is fastest there."""
        if self.device.type == "cuda" and not self.autocast:  # cuDNN's float32 kernels want channels first
            return network.to(self.device)
        return network.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def has_room_for(self, size_bytes: int) -> bool:
        """Return whether the device is a GPU on which so much training data can stay."""
        return self.device.type == "cuda" and size_bytes < MAX_RESIDENT_SHARE * free_gpu_bytes(self.device)
