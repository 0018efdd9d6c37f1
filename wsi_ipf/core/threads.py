"""A thread pool with a bounded, ordered map."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

MAX_DEFAULT_WORKERS = 32

Item = TypeVar("Item")
Result = TypeVar("Result")


def available_cores() -> int:
    """Return the number of cores that this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


class ThreadPool(ThreadPoolExecutor):
    """A pool of `count` threads, by default one for each available core up to `MAX_DEFAULT_WORKERS`."""

    def __init__(self, count: int | None = None) -> None:
        self.count = count or min(available_cores(), MAX_DEFAULT_WORKERS)
        super().__init__(self.count)

    def imap(self, function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        """Yield results in order, working only a little ahead of the consumer so that memory stays bounded."""
        pending: deque[Future[Result]] = deque()
        for item in items:
            pending.append(self.submit(function, item))
            if len(pending) > self.count + 2:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
