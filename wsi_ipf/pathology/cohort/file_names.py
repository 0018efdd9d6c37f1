"""What a slide's name says: whose it is, and whether it is wanted."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from wsi_ipf.core.digests import folded
from wsi_ipf.core.errors import InputError
from wsi_ipf.core.names import canonical, usual_spellings
from wsi_ipf.core.tables import composed
from wsi_ipf.pathology.cohort.table import Row

Words = tuple[str, ...]

CASE = "{case}"
DICOM_UID = re.compile(r"(?<!\d)(1\.[23]|2\.16|2\.25)\.[\d.]{12,}")  # its numbers are nobody's id
WILDCARDS = {"*": "[^/]*", "?": "[^/]", CASE: "(?P<case>[^/]+?)"}


class NamePattern:
    """Such as `*_HE.svs` or `{case}/HE/*`. It must fit the end of a path; letter case and the suffix do not count."""

    def __init__(self, text: str) -> None:
        if text.count(CASE) > 1:
            raise InputError(f"--pattern {text} has {CASE} twice. Put * in place of one.")
        pieces = re.split(r"(\*|\?|\{case\}|\[[^]]+\])", re.sub(r"\*+", "*", composed(text).replace("\\", "/")))
        try:
            self._expression = re.compile(f"(?:.*/)?{''.join(map(_translated, pieces))}", re.IGNORECASE)
        except re.error as error:
            raise InputError(f"--pattern {text} cannot be read ({error.msg}). Check its brackets.") from error

    def fits(self, slide: Path) -> bool:
        return self._match(slide) is not None

    def case_in(self, slide: Path) -> str | None:
        match = self._match(slide)
        return match.groupdict().get("case") if match else None

    def _match(self, slide: Path) -> re.Match[str] | None:
        without_suffix, whole = (composed(path.as_posix()) for path in (_without_suffix(slide), slide))
        return self._expression.fullmatch(without_suffix) or self._expression.fullmatch(whole)


def _translated(piece: str) -> str:
    if piece.startswith("[") and piece.endswith("]"):
        return piece.replace("[!", "[^", 1)
    return WILDCARDS.get(piece) or re.escape(piece)


def _without_suffix(slide: Path) -> Path:
    if slide.suffix[1:].isdigit():  # a DICOM file without a suffix, whose name ends in a number
        return slide
    return slide.with_name(slide.stem.removesuffix(".ome") or slide.stem)


def cases_by_name(slides: Sequence[Path], pattern: NamePattern) -> list[str]:
    """What the pattern takes for the case. Otherwise a slide's name, with its folders where two share it."""
    names = [_without_suffix(slide) for slide in slides]
    counts = Counter(canonical(name.name) for name in names)
    own = [name.name if counts[canonical(name.name)] == 1 else name.as_posix() for name in names]
    cases = [pattern.case_in(slide) or composed(name) for slide, name in zip(slides, own, strict=True)]
    usual = usual_spellings(cases)
    return [usual[case] for case in cases]


def _runs(name: str) -> Words:
    """Of letters and of digits, so that P1 is found in P1_HE and P1a, but not in P10."""
    return tuple(re.findall(r"\d+|[^\W\d_]+", folded(name)))


def words_of(name: str) -> Words:
    """Its runs as they are compared, so that P1 is also found in P001, and 7.0 from a spreadsheet in 007."""
    return (whole,) if (whole := canonical(name)).isdigit() else tuple(map(canonical, _runs(name)))


def ids_of(slide: Path, known: dict[Words, Row]) -> set[Words]:
    """A number of one or two digits may be a block or a batch. It is an id only where no other number comes first."""
    names = (*slide.parent.parts, _without_suffix(slide).name)
    *folders, stem = [words_of(DICOM_UID.sub("", name)) for name in names]
    numbers = [word for word in stem if word.isdigit()]

    def convincing(found: Words, name: Words) -> bool:
        if len(found) > 1 or len(found[0]) > 2 or not found[0].isdigit() or name == found:
            return True
        if len(known[found].case) > 2 and known[found].case in _runs(str(slide)):  # 007, spelled as in the sheet
            return True
        return found[0] == next(word for word in (*numbers, *name) if word.isdigit())

    return {found for name in (stem, *folders) for found in _ids_in(name, known) if convincing(found, name)}


def _ids_in(name: Words, known: dict[Words, Row]) -> set[Words]:
    """The ids among a name's words, except those that are only part of a longer one."""
    spans = [
        (start, end)
        for start in range(len(name))
        for end in range(start + 1, len(name) + 1)
        if name[start:end] in known
    ]
    return {name[a:b] for a, b in spans if not any(c <= a and b <= d and (c, d) != (a, b) for c, d in spans)}
