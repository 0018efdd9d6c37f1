"""Probing GPUs, and choosing the device, precision and memory layout."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import psutil
import torch
from torch import nn

from wsi_ipf.core.errors import InputError
from wsi_ipf.core.threads import available_cores

GPU_REMEDY = "Free the GPU, or install the build of torch that pytorch.org names for it and its driver."
MOST_TASKS_PER_GPU = 4
# What one task of a standard study is allowed: its patches, which take up to 8 GB, and its network.
TASK_GPU_BYTES, TASK_HOST_BYTES, TASK_CORES = 16e9, 12e9, 2

Module = TypeVar("Module", bound=nn.Module)

LEAST_BF16_PX = 64  # smaller images shrink to one pixel, where torch's CPU convolutions in bf16 can return NaN
RESIDENT_SHARE = 0.4  # of free GPU memory; the network needs the rest


class GpuError(InputError):
    """A GPU that is to be used does not work."""


class GpuInfo(NamedTuple):
    number: int
    name: str = ""
    free_bytes: int = 0
    total_bytes: int = 0
    fault: str = ""  # why it cannot be used

    @property
    def device(self) -> str:
        return f"cuda:{self.number}"


def gpu_indices() -> range:
    """Counting touches no card, and includes those that torch cannot use."""
    return range(torch.cuda.device_count())


def probe_gpu(number: int) -> GpuInfo:
    """Only a kernel that runs shows that the driver, the card and the build of torch go together."""
    device = torch.device("cuda", number)
    try:
        torch.cuda.set_device(device)
        torch.ones(1, device=device).sum().item()
        return GpuInfo(
            number, torch.cuda.get_device_name(device), free_gpu_bytes(device), torch.cuda.mem_get_info(device)[1]
        )
    except (RuntimeError, torch.cuda.DeferredCudaCallError) as error:
        return GpuInfo(number, fault=str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__)


def require_working_gpu(number: int) -> GpuInfo:
    gpu = probe_gpu(number)
    if gpu.fault:
        raise GpuError(
            f"GPU {number} cannot be used: {gpu.fault}. {GPU_REMEDY} "
            "To go on without it, set CUDA_VISIBLE_DEVICES to the "
            "numbers of other GPUs, or to -1 for the CPU."
        )
    return gpu


def free_gpu_bytes(device: torch.device) -> int:
    """The driver counts what torch keeps from earlier tensors as taken, but new tensors can have it."""
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def max_tasks_per_gpu(gpus: Sequence[GpuInfo]) -> int:
    """How many can run at once on each of these, by its memory and its share of the host."""
    by_card = min(gpu.free_bytes for gpu in gpus) / TASK_GPU_BYTES
    by_host = min(psutil.virtual_memory().available / TASK_HOST_BYTES, available_cores() / TASK_CORES) / len(gpus)
    return max(1, int(min(by_card, by_host, MOST_TASKS_PER_GPU)))


def default_device() -> str:
    """The first GPU. One that does not work is an error, as the CPU would take days in its place."""
    return require_working_gpu(0).device if gpu_indices() else "cpu"


@dataclass(frozen=True)
class ComputeConfig:
    device: torch.device
    autocast: torch.dtype | None

    @classmethod
    def for_device(cls, name: str, side: int = LEAST_BF16_PX) -> "ComputeConfig":
        """Mixed precision only where the hardware has it: emulated, it is slower than float32."""
        device = torch.device(name)
        if device.type == "cuda":
            torch.cuda.set_device(device)  # or autocast and the optimisers would wake GPU 0
            torch.backends.cudnn.benchmark = True
            major = torch.cuda.get_device_capability(device)[0]
            return cls(device, torch.bfloat16 if major >= 8 else torch.float16 if major == 7 else None)
        native = torch.cpu._is_avx512_bf16_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
        return cls(device, torch.bfloat16 if native and side >= LEAST_BF16_PX else None)

    def autocast_for(self, takes_float16: bool) -> torch.dtype | None:
        return self.autocast if takes_float16 or self.autocast is torch.bfloat16 else None

    def to_device(self, network: Module) -> Module:
        if self.device.type == "cuda" and not self.autocast:  # cuDNN's float32 kernels want channels first
            return network.to(self.device)
        return network.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def has_room_for(self, size_bytes: int) -> bool:
        """Return whether the device is a GPU on which so much training data can stay."""
        return self.device.type == "cuda" and size_bytes < RESIDENT_SHARE * free_gpu_bytes(self.device)
