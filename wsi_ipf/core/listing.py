"""Lists of names in messages: never empty and never endless."""

from collections.abc import Iterable

MAX_NAMED = 20


def join_names(names: Iterable[str], most: int = MAX_NAMED, before_last: str = ", ") -> str:
    """Join names into a phrase for a message, which is "none" if there are none.

    Args:
        names: The names, in the order in which to show them.
        most: How many to show. The rest are only counted.
        before_last: The separator before the last name of a complete list, such as " and ".

    Example:
        >>> join_names("abcde", most=3)
        'a, b, c and 2 more'
    """
    names = list(names)
    if len(names) > most:
        return f"{', '.join(names[:most])} and {len(names) - most:,} more"
    parts = [", ".join(names[:-1]), *names[-1:]]
    return before_last.join(filter(None, parts)) or "none"
