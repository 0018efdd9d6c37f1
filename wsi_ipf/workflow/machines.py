"""Where work runs: on this box's devices, or on the workers of a Dask scheduler."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Union

from wsi_ipf.core.errors import InputError
from wsi_ipf.core.listing import join_names

if TYPE_CHECKING:
    from distributed.deploy.cluster import Cluster

Devices = Sequence[str | int] | None
DaskScheduler = Union[str, "Cluster", None]


@dataclass(frozen=True)
class Machines:
    devices: tuple[str, ...] = ("cpu",)
    scheduler: DaskScheduler = None
    tasks_per_gpu: int = 1

    @classmethod
    def select(
        cls, devices: Devices = None, scheduler: DaskScheduler = None, tasks_per_gpu: int | None = 1
    ) -> "Machines":
        """By default, every GPU. A device is a GPU's number, or "cpu" for a process that uses none.

        Each chosen GPU must work, and no other is touched. `tasks_per_gpu=None` gives as many as there is room for.
        """
        from wsi_ipf.workflow.devices import gpu_indices, max_tasks_per_gpu, probe_gpu, require_working_gpu

        if devices and scheduler:
            raise InputError("Give --devices or --scheduler, not both: a cluster's workers bring their own devices.")
        if tasks_per_gpu is not None and tasks_per_gpu < 1:
            raise InputError(f"tasks_per_gpu is {tasks_per_gpu}. Give 1 or more.")
        if scheduler:  # this machine only times the forecast, and the workers probe their own
            here = next((gpu.device for gpu in map(probe_gpu, gpu_indices()) if not gpu.fault), "cpu")
            return cls((here,), scheduler)
        numbers = [str(number) for number in gpu_indices()]
        names, known = [str(device) for device in devices or numbers or ["cpu"]], [*numbers, "cpu"]
        if unknown := [name for name in names if name not in known]:
            raise InputError(f"There is no device {', '.join(unknown)}. Give --devices some of {','.join(known)}.")
        cards = {name: require_working_gpu(int(name)) for name in dict.fromkeys(names) if name != "cpu"}
        chosen = tuple(cards[name].device if name in cards else name for name in names)
        if not cards:
            return cls(chosen)
        return cls(chosen, None, tasks_per_gpu or max_tasks_per_gpu(list(cards.values())))

    @property
    def workers(self) -> list[str]:
        """The device of each process."""
        shared = [device for device in self.devices if device != "cpu"]
        return [*self.devices, *shared * (self.tasks_per_gpu - 1)]

    @property
    def is_distributed(self) -> bool:
        return bool(self.scheduler) or len(self.workers) > 1

    def __str__(self) -> str:
        if self.scheduler:
            return "a Dask cluster"
        sharing = f", with {self.tasks_per_gpu} tasks at once on a GPU" if self.tasks_per_gpu > 1 else ""
        return ", ".join(self.devices) + sharing


def require_shared_paths(*paths: Path) -> None:
    if missing := [str(path) for path in paths if not path.exists()]:
        raise InputError(f"A worker cannot see {join_names(missing)}. It needs the same paths, on shared storage.")
