"""Which device to use, and in what precision and memory layout."""

from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import nn

from wsi_ipf.workflow import gpus

Module = TypeVar("Module", bound=nn.Module)

LEAST_BF16_PX = 64  # smaller images shrink to one pixel, where torch's CPU convolutions in bf16 can return NaN
RESIDENT_SHARE = 0.4  # of free GPU memory; the network needs the rest


def default_device() -> str:
    """The first GPU. One that does not work is an error, as the CPU would take days in its place."""
    return gpus.working(0).device if gpus.gpu_numbers() else "cpu"


@dataclass(frozen=True)
class Compute:
    device: torch.device
    autocast: torch.dtype | None

    @classmethod
    def on(cls, name: str, side: int = LEAST_BF16_PX) -> "Compute":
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

    def placed(self, network: Module) -> Module:
        if self.device.type == "cuda" and not self.autocast:  # cuDNN's float32 kernels want channels first
            return network.to(self.device)
        return network.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def has_room_for(self, size_bytes: int) -> bool:
        """Return whether the device is a GPU on which so much training data can stay."""
        return self.device.type == "cuda" and size_bytes < RESIDENT_SHARE * gpus.free_bytes(self.device)
