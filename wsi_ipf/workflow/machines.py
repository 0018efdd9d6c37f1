"""Where work runs: on this machine's devices, or on the workers of a Dask scheduler."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Union

from wsi_ipf.core.errors import InputError
from wsi_ipf.core.names import join_names

if TYPE_CHECKING:
    from distributed.deploy.cluster import Cluster

Devices = Sequence[str | int] | None
DaskScheduler = Union[str, "Cluster", None]


@dataclass(frozen=True)
class Machines:
    """The devices or the Dask cluster on which tasks run.

    Attributes:
        devices: Names of torch devices. With a scheduler, the one on which this machine times the forecast.
        scheduler: The user's Dask cluster or its address, if there is one.
        tasks_per_gpu: How many worker processes share each GPU.
    """

    devices: tuple[str, ...] = ("cpu",)
    scheduler: DaskScheduler = None
    tasks_per_gpu: int = 1

    @classmethod
    def select(
        cls, devices: Devices = None, scheduler: DaskScheduler = None, tasks_per_gpu: int | None = 1
    ) -> "Machines":
        """Check the user's choice of devices. Each chosen GPU must work, and no other is touched.

        Args:
            devices: GPU indices, or "cpu" for a process that uses none. None means every GPU, or the CPU without one.
            scheduler: A Dask cluster or its address, in place of `devices`.
            tasks_per_gpu: How many tasks run at once on each GPU. None gives as many as there is room for.

        Raises:
            InputError: If a device does not exist or does not work, or the arguments conflict.
        """
        from wsi_ipf.workflow.devices import gpu_indices, max_tasks_per_gpu, probe_gpu, require_working_gpu

        if devices and scheduler:
            raise InputError("Give --devices or --scheduler, not both: a cluster's workers bring their own devices.")
        if tasks_per_gpu is not None and tasks_per_gpu < 1:
            raise InputError(f"tasks_per_gpu is {tasks_per_gpu}. Give 1 or more.")
        if scheduler:  # this machine only times the forecast, and the workers probe their own
            working = (gpu.device for gpu in map(probe_gpu, gpu_indices()) if not gpu.fault)
            return cls((next(working, "cpu"),), scheduler)

        gpu_names = [str(index) for index in gpu_indices()]
        known = [*gpu_names, "cpu"]
        names = [str(device) for device in devices or gpu_names or ["cpu"]]
        if unknown := [name for name in names if name not in known]:
            raise InputError(f"There is no device {', '.join(unknown)}. Give --devices some of {','.join(known)}.")
        gpus = {name: require_working_gpu(int(name)) for name in dict.fromkeys(names) if name != "cpu"}
        torch_devices = tuple(gpus[name].device if name in gpus else name for name in names)
        if not gpus:
            return cls(torch_devices)
        tasks_per_gpu = tasks_per_gpu or max_tasks_per_gpu(list(gpus.values()))
        return cls(torch_devices, tasks_per_gpu=tasks_per_gpu)

    @property
    def workers(self) -> list[str]:
        """The device of each process."""
        gpus = [device for device in self.devices if device != "cpu"]
        return [*self.devices, *gpus * (self.tasks_per_gpu - 1)]

    @property
    def is_distributed(self) -> bool:
        """Whether tasks run on Dask workers, and not in this process."""
        return bool(self.scheduler) or len(self.workers) > 1

    def __str__(self) -> str:
        if self.scheduler:
            return "a Dask cluster"
        sharing = f", with {self.tasks_per_gpu} tasks at once on a GPU" if self.tasks_per_gpu > 1 else ""
        return ", ".join(self.devices) + sharing


def require_shared_paths(*paths: Path) -> None:
    """Raise `InputError` unless the worker that calls this can see all the paths."""
    if missing := [str(path) for path in paths if not path.exists()]:
        raise InputError(f"A worker cannot see {join_names(missing)}. It needs the same paths, on shared storage.")
