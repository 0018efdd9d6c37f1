"""Calls on Dask workers, one at a time on each. Only work for several devices imports this."""

import logging
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from tempfile import TemporaryDirectory
from typing import Any, TypeVar
from uuid import uuid4

import dask.config
from distributed import Client, Future, KilledWorker, Nanny, Scheduler, Security, SpecCluster, as_completed, get_worker

from wsi_ipf.core.errors import InputError
from wsi_ipf.core.progress import ProgressCallback
from wsi_ipf.core.threads import available_cores
from wsi_ipf.workflow.machines import Machines

Result = TypeVar("Result")

VISIBLE, NO_GPU = "CUDA_VISIBLE_DEVICES", "-1"
LOOPBACK = "127.0.0.1"
CONNECT_SECONDS = 15
NO_CTRL_C = "import signal\nsignal.signal(signal.SIGINT, signal.SIG_IGN)"  # the command stops its workers itself
PRIVATE: dict[str, Any] = {"distributed.scheduler.http.routes": [], "distributed.worker.http.routes": []}


class WorkerLostError(InputError):
    """A call ended each worker that tried it."""


@contextmanager
def connect_client(machines: Machines) -> Iterator[Client]:
    with ExitStack() as stack:
        cluster = machines.scheduler or stack.enter_context(_local_cluster(machines.workers))
        try:
            client = Client(cluster, timeout=CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError, TypeError, RuntimeError) as error:
            raise InputError(
                f"No Dask scheduler answers at {cluster} ({error}). Check the address, and Dask's TLS settings."
            ) from error
        stack.callback(client.close)
        yield client


@contextmanager
def _local_cluster(devices: Sequence[str]) -> Iterator[SpecCluster]:
    """Loopback alone would let in the box's other users, so every connection needs a certificate made for this run."""
    security = Security.temporary()
    common = {"host": LOOPBACK, "protocol": "tls://", "security": security, "dashboard_address": f"{LOOPBACK}:0"}
    with TemporaryDirectory() as scratch, dask.config.set(PRIVATE | {"distributed.nanny.pre-spawn-environ": {}}):
        each = common | {"nthreads": 1, "memory_limit": 0, "local_directory": scratch, "silence_logs": logging.CRITICAL}
        workers = {
            number: {"cls": Nanny, "options": each | {"env": {VISIBLE: _seen_alone(device)}, "preload": [NO_CTRL_C]}}
            for number, device in enumerate(devices)
        }
        scheduler = {"cls": Scheduler, "options": common | {"port": 0, "dashboard": False}}
        with SpecCluster(workers, scheduler, security=security, silence_logs=logging.CRITICAL) as cluster:
            yield cluster


def _seen_alone(device: str) -> str:
    """How the driver names a device, so that its worker can reach no other."""
    if device == "cpu":
        return NO_GPU
    number = device.removeprefix("cuda:")
    return os.environ[VISIBLE].split(",")[int(number)].strip() if VISIBLE in os.environ else number


def submit_call(client: Client, name: str, function: Callable[..., Any], *arguments: object) -> "Future[Any]":
    """The function must be a module's own, and every path absolute."""
    torch = sys.modules.get("torch")
    call = _Call(function, arguments, torch.get_num_threads() if torch else 0)
    return client.submit(call, key=f"{name}-{uuid4().hex}")


def future_result(future: "Future[Any]") -> Any:
    try:
        return future.result()
    except KilledWorker as error:
        raise WorkerLostError(
            f"{str(future.key).rpartition('-')[0]} ended each worker that tried it, most likely for lack of memory. "
            "Give the workers more, and run the same command again."
        ) from error


def map_on_workers(
    machines: Machines, function: Callable[..., Result], calls: Sequence[tuple[Any, ...]], update: ProgressCallback
) -> list[Result]:
    """The result of each call, in order."""
    with connect_client(machines) as client:
        futures = [submit_call(client, function.__name__, function, *arguments) for arguments in calls]
        results = {}
        for future in as_completed(futures, loop=client.loop):
            results[future.key] = future_result(future)
            update(len(results), len(futures))
        return [results[future.key] for future in futures]


def worker_device() -> str:
    from wsi_ipf.workflow.devices import default_device  # tiling needs no torch

    return default_device()


class _Call:
    def __init__(self, function: Callable[..., Any], arguments: tuple[object, ...], threads: int) -> None:
        self.function, self.arguments, self.threads = function, arguments, threads

    def __call__(self) -> Any:
        if get_worker().state.nthreads > 1:
            raise InputError(
                "Tasks in one Dask worker would share their random numbers. Start each worker with --nthreads 1."
            )
        if self.threads:  # on a CPU, the number of threads decides the last bits of a sum
            import torch

            torch.set_num_threads(min(self.threads, available_cores()))
        return self.function(*self.arguments)
