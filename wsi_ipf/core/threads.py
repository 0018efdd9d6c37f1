"""Work on several threads."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


MAX_DEFAULT_WORKERS = 32
Item = TypeVar("Item")
Result = TypeVar("Result")


class ThreadPool(ThreadPoolExecutor):
    def __init__(self, count: int | None = None) -> None:
        self.count = count or min(available_cores(), MAX_DEFAULT_WORKERS)
        super().__init__(self.count)

    def imap(self, function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        """Like map, but never far ahead of the consumer, so that memory stays bounded."""
        pending: deque[Future[Result]] = deque()
        for item in items:
            pending.append(self.submit(function, item))
            if len(pending) > self.count + 2:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
