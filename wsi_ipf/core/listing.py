"""Lists of names in messages: never empty and never endless."""

from collections.abc import Iterable

MAX_NAMED = 20


def join_names(names: Iterable[str], most: int = MAX_NAMED, before_last: str = ", ") -> str:
    names = list(names)
    if len(names) > most:
        return f"{', '.join(names[:most])} and {len(names) - most:,} more"
    return before_last.join(filter(None, [", ".join(names[:-1]), *names[-1:]])) or "none"
