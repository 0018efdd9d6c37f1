"""Lists in messages: never empty, never endless, and with one mistake said once."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import groupby, takewhile

MAX_NAMED, MAX_EXAMPLES = 20, 10
GROUPED_FROM = 6
SENTENCE_WORDS = 4  # so many at the start of every message are its wording, not a part of a path

QUOTED = re.compile(r"""(?<!\w)(['"]).*?\1(?!\w)""")
PLACE = re.compile(r"^(row \d+: )?(.*?: )?")
NAME = re.compile(r"^.*?(?= does not exist)|/[^;:,`]*?\.[a-zA-Z]\w+|\bcases? \S+")  # paths may hold spaces
OWN_WORD = re.compile(r"`[^`]*`|(?<![^\s(])[a-z-]{2,}(?=[,;:.)]*(?:\s|$))")
ROW = re.compile(r"(?:^|\()row (\d+)\b")


def join_names(names: Iterable[str], most: int = MAX_NAMED, before_last: str = ", ") -> str:
    names = list(names)
    if len(names) > most:
        return f"{', '.join(names[:most])} and {len(names) - most:,} more"
    return before_last.join(filter(None, [", ".join(names[:-1]), *names[-1:]])) or "none"


def group_messages(messages: Iterable[str], examples: int = MAX_EXAMPLES) -> list[str]:
    """Many that differ only in their rows, files, cases or numbers become the first of them, with a count."""
    kinds = {message: _kind(message) for message in messages}
    alike = defaultdict(list)
    for message, kind in kinds.items():
        alike[kind].append(message)
    lines = []
    for message, kind in kinds.items():
        if len(alike[kind]) < GROUPED_FROM:
            lines.append(message)
        elif message == alike[kind][0]:
            lines.append(f"{message} [{len(alike[kind]):,} like this: {_where(alike[kind], examples)}]")
    return lines


def format_messages(*messages: str) -> str:
    return "\n".join(group_messages(messages))


def _kind(message: str) -> str:
    """Our own words in it. A message reads `PLACE: cause; remedy`, and names columns in backticks."""
    return " ".join(OWN_WORD.findall(NAME.sub(" ", PLACE.sub("", QUOTED.sub(" ", message))))) or message


def _where(messages: Sequence[str], examples: int) -> str:
    places = [message.split(": ") for message in messages]
    skipped = _shared(places)  # such as the table that they are all in
    words = [": ".join(parts[skipped:]).split(" ") for parts in places]
    ending = _shared([one[::-1] for one in words])
    opening = shared - 1 if (shared := _shared(words)) >= SENTENCE_WORDS else 0
    own = [" ".join(one[opening : len(one) - ending]) for one in words]
    rows = [int(row[1]) for text in own if (row := ROW.search(text))]
    if len(set(rows)) == len(own):
        return f"rows {join_names(_ranges(sorted(rows)), examples)}"
    return join_names((text.partition(": ")[0].removesuffix(":") for text in own), examples)


def _shared(lists: Sequence[Sequence[str]]) -> int:
    """How many items they all begin with."""
    return len(list(takewhile(lambda items: len(set(items)) == 1, zip(*lists, strict=False))))


def _ranges(numbers: Sequence[int]) -> list[str]:
    runs = ([number for _, number in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]))
    return [text for run in runs for text in ([f"{run[0]} to {run[-1]}"] if len(run) > 2 else map(str, run))]
