"""Where work runs: on this box's devices, or on the workers of a Dask scheduler."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Union

from wsi_ipf.core.errors import InputError

if TYPE_CHECKING:
    from distributed.deploy.cluster import Cluster

Devices = Sequence[str | int] | None
Scheduler = Union[str, "Cluster", None]


@dataclass(frozen=True)
class Machines:
    devices: tuple[str, ...] = ("cpu",)
    scheduler: Scheduler = None

    @classmethod
    def chosen(cls, devices: Devices = None, scheduler: Scheduler = None) -> "Machines":
        """By default, every GPU. A device is a GPU's number, or "cpu" for a process that uses none."""
        import torch

        if devices and scheduler:
            raise InputError("Give --devices or --scheduler, not both: a cluster's workers bring their own devices.")
        gpus = {str(number): f"cuda:{number}" for number in range(torch.cuda.device_count())}
        known = gpus | {"cpu": "cpu"}
        if unknown := [str(device) for device in devices or () if str(device) not in known]:
            raise InputError(f"There is no device {', '.join(unknown)}. Give --devices some of {','.join(known)}.")
        return cls(tuple(known[str(device)] for device in devices or gpus or ["cpu"]), scheduler)

    @property
    def several(self) -> bool:
        return bool(self.scheduler) or len(self.devices) > 1

    def __str__(self) -> str:
        return "a Dask cluster" if self.scheduler else ", ".join(self.devices)


def require_shared(*paths: Path) -> None:
    if missing := [str(path) for path in paths if not path.exists()]:
        raise InputError(f"A worker cannot see {', '.join(missing)}. It needs the same paths, on shared storage.")
