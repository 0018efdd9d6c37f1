"""Passing what a task logs, such as why its steps are slow, on to the user."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

LOG = logging.getLogger("wsi_ipf.workflow")


class _CallbackHandler(logging.Handler):
    """A handler that calls a function with each record's message."""

    def __init__(self, say: Callable[[str], None]) -> None:
        super().__init__()
        self.say = say

    def emit(self, record: logging.LogRecord) -> None:
        self.say(record.getMessage())


@contextmanager
def forward_log(say: Callable[[str], None]) -> Iterator[None]:
    """Call `say` with each message that this package logs during the block, from the level INFO up."""
    handler = _CallbackHandler(say)
    level = LOG.level
    LOG.setLevel(logging.INFO)
    LOG.addHandler(handler)
    try:
        yield
    finally:
        LOG.removeHandler(handler)
        LOG.setLevel(level)
