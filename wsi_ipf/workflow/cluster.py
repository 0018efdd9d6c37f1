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

VISIBLE_DEVICES_VARIABLE = "CUDA_VISIBLE_DEVICES"
NO_GPU = "-1"
LOOPBACK = "127.0.0.1"
CONNECT_SECONDS = 15
IGNORE_SIGINT = "import signal\nsignal.signal(signal.SIGINT, signal.SIG_IGN)"  # the command stops its workers itself
NO_HTTP_ROUTES: dict[str, Any] = {"distributed.scheduler.http.routes": [], "distributed.worker.http.routes": []}


class WorkerLostError(InputError):
    """The error for a call that killed every worker that tried it."""


@contextmanager
def connect_client(machines: Machines) -> Iterator[Client]:
    """Yield a client of the user's scheduler, or else of a local cluster that lasts as long as the block."""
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
    """Start a cluster on this machine, with one worker for each entry of `devices`.

    Loopback alone would let in the machine's other users, so every connection needs a certificate made for this run.
    """
    security = Security.temporary()
    network = {"host": LOOPBACK, "protocol": "tls://", "security": security, "dashboard_address": f"{LOOPBACK}:0"}
    config: dict[str, Any] = NO_HTTP_ROUTES | {"distributed.nanny.pre-spawn-environ": {}}
    with TemporaryDirectory() as scratch, dask.config.set(config):
        workers = {}
        for index, device in enumerate(devices):
            options = network | {
                "nthreads": 1,
                "memory_limit": 0,
                "local_directory": scratch,
                "silence_logs": logging.CRITICAL,
                "env": {VISIBLE_DEVICES_VARIABLE: _visible_device_id(device)},
                "preload": [IGNORE_SIGINT],
            }
            workers[index] = {"cls": Nanny, "options": options}
        scheduler = {"cls": Scheduler, "options": network | {"port": 0, "dashboard": False}}
        with SpecCluster(workers, scheduler, security=security, silence_logs=logging.CRITICAL) as cluster:
            yield cluster


def _visible_device_id(device: str) -> str:
    """Return the value of CUDA_VISIBLE_DEVICES under which a worker sees this device and no other."""
    if device == "cpu":
        return NO_GPU
    index = device.removeprefix("cuda:")
    if VISIBLE_DEVICES_VARIABLE not in os.environ:
        return index
    return os.environ[VISIBLE_DEVICES_VARIABLE].split(",")[int(index)].strip()


def submit_call(client: Client, name: str, function: Callable[..., Any], *arguments: object) -> "Future[Any]":
    """Submit `function(*arguments)` under a name. The function must be importable, and every path absolute."""
    torch = sys.modules.get("torch")
    threads = torch.get_num_threads() if torch else 0
    call = _WorkerCall(function, arguments, threads)
    return client.submit(call, key=f"{name}-{uuid4().hex}")


def future_result(future: "Future[Any]") -> Any:
    """Wait for a call's result, and raise `WorkerLostError` if the call killed its workers."""
    try:
        return future.result()
    except KilledWorker as error:
        name = str(future.key).rpartition("-")[0]
        raise WorkerLostError(
            f"{name} ended each worker that tried it, most likely for lack of memory. "
            "Give the workers more, and run the same command again."
        ) from error


def map_on_workers(
    machines: Machines, function: Callable[..., Result], calls: Sequence[tuple[Any, ...]], progress: ProgressCallback
) -> list[Result]:
    """Run calls of one function on Dask workers, and return their results in order.

    Args:
        machines: The scheduler to use, or the devices on which to start workers.
        function: A module-level function.
        calls: The arguments of each call. Paths must be absolute.
        progress: Told how many calls have finished.
    """
    with connect_client(machines) as client:
        futures = [submit_call(client, function.__name__, function, *arguments) for arguments in calls]
        results = {}
        for future in as_completed(futures, loop=client.loop):
            results[future.key] = future_result(future)
            progress(len(results), len(futures))
        return [results[future.key] for future in futures]


def worker_device() -> str:
    """Return the device of the worker that calls this."""
    from wsi_ipf.workflow.devices import default_device  # tiling needs no torch

    return default_device()


class _WorkerCall:
    """A call that runs with the client's number of torch threads. With `threads` 0, torch is not imported."""

    def __init__(self, function: Callable[..., Any], arguments: tuple[object, ...], threads: int) -> None:
        self.function = function
        self.arguments = arguments
        self.threads = threads

    def __call__(self) -> Any:
        if get_worker().state.nthreads > 1:
            raise InputError(
                "Tasks in one Dask worker would share their random numbers. Start each worker with --nthreads 1."
            )
        if self.threads:  # on a CPU, the number of threads decides the last bits of a sum
            import torch

            torch.set_num_threads(min(self.threads, available_cores()))
        return self.function(*self.arguments)
