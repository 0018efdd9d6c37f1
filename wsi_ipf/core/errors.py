"""The errors that a user can cause, the problems that they carry, and the grouping of like problems into one line.

Each message names the file, the cause and the remedy.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Self

from wsi_ipf.core.names import join_names

MAX_LISTED_PROBLEMS = 200
MAX_EXAMPLES = 10  # places that are named after a group's count
MIN_GROUP_SIZE = 6

# The packages that each optional extra installs.
EXTRAS = {"ct": ("SimpleITK", "nibabel", "skimage", "optuna", "numba"), "slurm": ("dask_jobqueue",)}


@dataclass(frozen=True)
class TileOption:
    """An option of `tile` that a message offers. A command that lacks the option words it differently.

    Attributes:
        name: The option's name in Python, such as `patch_um`.
        conjunction: If the option is only an alternative, the words that join it to the sentence, such as " or ".
            They are left out together with the option.
    """

    name: str
    conjunction: str = ""

    def __str__(self) -> str:
        return f"{self.conjunction}--{self.name.replace('_', '-')}"


Text = str | tuple[str | TileOption, ...]
OptionWording = Callable[[TileOption], str]


def render_text(text: Text, word_option: OptionWording = str) -> str:
    """Return the text as one string, with each option as `word_option` words it."""
    return "".join(part if isinstance(part, str) else word_option(part) for part in _text_parts(text))


def _text_parts(text: Text) -> tuple[str | TileOption, ...]:
    """Return the strings and options of which a text is made."""
    return (text,) if isinstance(text, str) else text


@dataclass(frozen=True)
class Problem:
    """One thing that is wrong with the input. `str()` gives its message, `row N: PLACE: cause; remedy`.

    Attributes:
        place: The file or case that has the problem. None if a caller adds it, or if the row says enough.
        cause: What is wrong.
        remedy: What the user can do about it. It follows a semicolon, unless cause and remedy are whole sentences.
        kind: A name that all problems of this kind share, for when the cause or the remedy holds values. Without one,
            problems are alike only if their cause and remedy are the same.
        row: The number of the table's row that has the problem.
        inline: Whether the cause names the row or place itself, so that the message does not start with them.

    Example:
        >>> print(Problem(None, "`mpp` is 'x'", "give a number", kind="invalid mpp", row=7))
        row 7: `mpp` is 'x'; give a number
    """

    place: Path | str | None
    cause: Text
    remedy: Text = ""
    _: KW_ONLY
    kind: str = ""
    row: int | None = None
    inline: bool = False

    def __str__(self) -> str:
        return self.render()

    @property
    def group(self) -> str:
        """The key that all problems of this kind share."""
        return self.kind or str(Problem(None, self.cause, self.remedy))

    def render(self, word_option: OptionWording = str) -> str:
        """Return the message, with each option of `tile` as `word_option` words it."""
        message = render_text(self.cause, word_option)
        if self.remedy:
            remedy = render_text(self.remedy, word_option)
            is_sentence = message.endswith(".") and not remedy[0].islower()
            message = f"{message} {remedy}" if is_sentence else f"{message}; {remedy}"
        if self.place and not self.inline:
            message = f"{self.place}: {message}"
        if self.row and not self.inline:
            message = f"row {self.row}: {message}"
        return message

    def at(self, place: Path | str | None = None, row: int | None = None) -> "Problem":
        """Return the problem with a place or a row in front. A place that it had becomes part of its cause."""
        if self.inline or self.row or (place and self.place):
            return Problem(place, str(self), kind=self.group, row=row)
        return replace(self, place=place or self.place, row=row)

    def followed_by(self, ending: str) -> Self:
        """Return the problem with more text at the end of its message."""
        if self.remedy:
            return replace(self, remedy=(*_text_parts(self.remedy), ending))
        return replace(self, cause=(*_text_parts(self.cause), ending))


Message = Problem | str  # a plain string serves for what can come only once, and offers no option of `tile`


class InputError(Exception):
    """An error in the user's input or settings.

    Its arguments are messages, which it prints on a line each, with like problems grouped.

    Attributes:
        subject: If given, the messages are listed under a heading that says how many problems this has.
        postscript: A last line, for a caller that knows more about the cause.
    """

    def __init__(self, *messages: Message, subject: str = "") -> None:
        super().__init__(*messages)
        self.subject = subject
        self.postscript = ""

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self)!r})"

    def __str__(self) -> str:
        return self.render()

    def render(self, word_option: OptionWording = str) -> str:
        """Return the error's text, with each option of `tile` as `word_option` words it."""
        lines = group_messages(self.args, word_option=word_option)
        if self.subject:
            lines = _list_under_heading(self.subject, lines)
        if self.postscript:
            lines.append(self.postscript)
        return "\n".join(lines)


class SlideError(InputError):
    """An error that makes one image unusable, and leaves the others usable."""


class ScanError(InputError):
    """An error that makes one CT scan unusable, and leaves the others usable."""


class LeakError(InputError):
    """The refusal to score a case with a model that it helped to shape."""


def as_problem(source: Message | Exception) -> Problem:
    """Return the problem that a message is or an error carries. Mere text becomes the cause of one without a place."""
    if isinstance(source, Problem):
        return source
    if not (isinstance(source, Exception) and len(source.args) == 1 and isinstance(source.args[0], Problem)):
        return Problem(None, str(source))
    problem = source.args[0]
    if isinstance(source, InputError) and (source.subject or source.postscript):  # they are part of the message
        return Problem(None, str(source), kind=problem.group)
    return problem


def raise_if_problems(problems: Sequence[Message], subject: object) -> None:
    """Raise one error that lists all the problems, if there are any."""
    if problems:
        raise InputError(*problems, subject=str(subject))


def _list_under_heading(subject: str, lines: Sequence[str]) -> list[str]:
    """Return a heading that counts the problems, followed by a bullet for each."""
    count = "a problem" if len(lines) == 1 else f"{len(lines)} problems"
    items = [f"  - {line}" for line in lines[:MAX_LISTED_PROBLEMS]]
    if len(lines) > MAX_LISTED_PROBLEMS:
        items.append(f"  and {len(lines) - MAX_LISTED_PROBLEMS} more")
    return [f"{subject} has {count}:", *items]


def group_messages(
    messages: Iterable[Message], examples: int = MAX_EXAMPLES, word_option: OptionWording = str
) -> list[str]:
    """Return a line for each distinct message, or for each large group of problems of one kind.

    Args:
        messages: The messages, in the order in which to print them.
        examples: The most places to name for a group, whose line is its first problem, its size and its places.
        word_option: Words the options of `tile` that the problems offer.
    """
    problems = list(dict.fromkeys(map(as_problem, messages)))
    groups = defaultdict(list)
    for problem in problems:
        groups[problem.group].append(problem)

    lines = []
    for problem in problems:
        group = groups[problem.group]
        if len(group) < MIN_GROUP_SIZE:
            lines.append(problem.render(word_option))
        elif problem is group[0]:
            lines.append(f"{problem.render(word_option)} [{len(group):,} like this: {_list_places(group, examples)}]")
    return list(dict.fromkeys(lines))


def _list_places(group: Sequence[Problem], examples: int) -> str:
    """Return the rows or places of a group of problems as one phrase."""
    if all(problem.row for problem in group):
        rows = sorted({problem.row for problem in group if problem.row})
        return f"rows {join_names(_format_ranges(rows), examples)}"
    places = (f"row {problem.row}" if problem.row else str(problem.place or problem) for problem in group)
    return join_names(dict.fromkeys(places), examples)


def _format_ranges(numbers: Sequence[int]) -> list[str]:
    """Return ascending numbers as texts, with three or more in a row as one text, such as `2 to 9`."""
    runs: list[list[int]] = []
    for number in numbers:
        if runs and number == runs[-1][-1] + 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    texts = []
    for run in runs:
        texts += [f"{run[0]} to {run[-1]}"] if len(run) > 2 else [str(number) for number in run]
    return texts


def missing_extra_message(extra: str) -> str | None:
    """Return how to install an optional extra, such as `ct`, or None if all its packages are installed."""
    missing = [package for package in EXTRAS[extra] if not find_spec(package)]
    if not missing:
        return None
    return f"{', '.join(missing)} must be installed. In the wsi-ipf clone, run: pip install '.[{extra}]'"


def require_extra(extra: str) -> None:
    """Raise `InputError` unless every package of an optional extra is installed."""
    if remedy := missing_extra_message(extra):
        raise InputError(remedy)
