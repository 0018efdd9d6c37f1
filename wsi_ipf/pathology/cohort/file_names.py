"""Find case ids in file names, and match annotation and feature files to their slides."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from wsi_ipf.core.errors import InputError
from wsi_ipf.core.names import canonical_name, fold_case, normalise_unicode, preferred_spellings
from wsi_ipf.pathology.cohort.table import CohortRow

NameTokens = tuple[str, ...]

CASE_PLACEHOLDER = "{case}"
DICOM_UID = re.compile(r"(?<!\d)(1\.[23]|2\.16|2\.25)\.[\d.]{12,}")  # its numbers are nobody's id
WILDCARDS = {"*": "[^/]*", "?": "[^/]", CASE_PLACEHOLDER: "(?P<case>[^/]+?)"}

NEAREST_FOLDERS = 3  # above a slide; those further up say where the archive is, and not whose the slide is
ACCESSION_NUMBER = re.compile(r"\d{4}")
# What any patient's slide may be called: a stain, a scanner's word or a small number.
GENERIC_NAME = re.compile(r"(h[&_-]?e|image|img|slide|scan|section|wsi)[\W_]*\d*[a-z]?|[a-z]?\d{1,3}", re.IGNORECASE)
# How extractors and annotation tools name their folders, which are no patient's.
PROGRAMS_FOLDER = re.compile(r"h5|feat|embed|patch|tile|\d(x|px|um)|region|annot|outline|geojson|qupath|^rois?$")


class FileNamePattern:
    """Such as `*_HE.svs` or `{case}/HE/*`. It must fit the end of a path; letter case and the suffix do not count."""

    def __init__(self, text: str) -> None:
        if text.count(CASE_PLACEHOLDER) > 1:
            raise InputError(f"--pattern {text} has {CASE_PLACEHOLDER} twice. Put * in place of one.")
        pieces = re.split(
            r"(\*|\?|\{case\}|\[[^]]+\])", re.sub(r"\*+", "*", normalise_unicode(text).replace("\\", "/"))
        )
        try:
            self._expression = re.compile(f"(?:.*/)?{''.join(map(_translated, pieces))}", re.IGNORECASE)
        except re.error as error:
            raise InputError(f"--pattern {text} cannot be read ({error.msg}). Check its brackets.") from error

    def matches(self, slide: Path) -> bool:
        return self._match(slide) is not None

    def extract_case(self, slide: Path) -> str | None:
        match = self._match(slide)
        return match.groupdict().get("case") if match else None

    def _match(self, slide: Path) -> re.Match[str] | None:
        without_suffix, whole = (normalise_unicode(path.as_posix()) for path in (_without_suffix(slide), slide))
        return self._expression.fullmatch(without_suffix) or self._expression.fullmatch(whole)


def _translated(piece: str) -> str:
    if piece.startswith("[") and piece.endswith("]"):
        return piece.replace("[!", "[^", 1)
    return WILDCARDS.get(piece) or re.escape(piece)


def _without_suffix(slide: Path) -> Path:
    if slide.suffix[1:].isdigit():  # a DICOM file without a suffix, whose name ends in a number
        return slide
    return slide.with_name(slide.stem.removesuffix(".ome") or slide.stem)


def infer_case_ids(slides: Sequence[Path], pattern: FileNamePattern) -> list[str]:
    """What the pattern takes for the case. Otherwise a slide's name, with its folders where two share it."""
    names = [_without_suffix(slide) for slide in slides]
    counts = Counter(canonical_name(name.name) for name in names)
    own = [name.name if counts[canonical_name(name.name)] == 1 else name.as_posix() for name in names]
    cases = [pattern.extract_case(slide) or normalise_unicode(name) for slide, name in zip(slides, own, strict=True)]
    usual = preferred_spellings(cases)
    return [usual[case] for case in cases]


def _runs(name: str) -> NameTokens:
    """Of letters and of digits, so that P1 is found in P1_HE and P1a, but not in P10."""
    return tuple(re.findall(r"\d+|[^\W\d_]+", fold_case(name)))


def tokenize_name(name: str) -> NameTokens:
    """Its runs as they are compared, so that P1 is also found in P001, and 7.0 from a spreadsheet in 007."""
    return (whole,) if (whole := canonical_name(name)).isdigit() else tuple(map(canonical_name, _runs(name)))


def find_case_ids(slide: Path, known: dict[NameTokens, CohortRow]) -> set[NameTokens]:
    """A number of one or two digits may be a block or a batch. It is an id only where no other number comes first."""
    names = (*slide.parent.parts, _without_suffix(slide).name)
    *folders, stem = [tokenize_name(DICOM_UID.sub("", name)) for name in names]
    numbers = [word for word in stem if word.isdigit()]

    def convincing(found: NameTokens, name: NameTokens) -> bool:
        if len(found) > 1 or len(found[0]) > 2 or not found[0].isdigit() or name == found:
            return True
        if len(known[found].case) > 2 and known[found].case in _runs(str(slide)):  # 007, spelled as in the sheet
            return True
        return found[0] == next(word for word in (*numbers, *name) if word.isdigit())

    return {found for name in (stem, *folders) for found in _ids_in(name, known) if convincing(found, name)}


def _ids_in(name: NameTokens, known: dict[NameTokens, CohortRow]) -> set[NameTokens]:
    """The ids among a name's words, except those that are only part of a longer one."""
    spans = [
        (start, end)
        for start in range(len(name))
        for end in range(start + 1, len(name) + 1)
        if name[start:end] in known
    ]
    return {name[a:b] for a, b in spans if not any(c <= a and b <= d and (c, d) != (a, b) for c, d in spans)}


class SlideFileMatcher:
    """The names of a cohort's cases, slides and folders."""

    def __init__(self, rows: Iterable[CohortRow]) -> None:
        self._cases: set[str] = set()
        self._folders_of: dict[str, set[Path]] = defaultdict(set)
        for row in rows:
            self._cases.add(canonical_name(row.case))
            self._folders_of[fold_case(row.path.stem)].add(row.path.parent)
        self._folders = {canonical_name(folder.name) for folders in self._folders_of.values() for folder in folders}

    def is_match(self, row: CohortRow, file: Path, searched: Path) -> bool:
        """Return whether a file that was found by the slide's name, below the folder `searched`, can be its own."""
        case, is_shared = canonical_name(row.case), len(self._folders_of[fold_case(row.path.stem)]) > 1
        if row.ready_made and canonical_name(file.stem) == case:
            return True
        if case and not case.isdigit() and find_case_ids(Path(file.name), {tokenize_name(row.case): row}):
            return True
        nearest = [canonical_name(name) for name in row.path.absolute().parent.parts[-NEAREST_FOLDERS:]]
        own, root = {case, *nearest} - {""}, canonical_name(searched.absolute().name)
        folders = {canonical_name(name) for name in file.parent.relative_to(searched).parts}
        if case in folders:
            return True
        others = folders - own
        if root in self._cases - own - {""} or others & (self._cases | self._folders):
            return False
        is_generic = bool(GENERIC_NAME.fullmatch(row.path.stem))
        if ACCESSION_NUMBER.search(row.path.stem) and not is_generic and not is_shared:
            return True
        if set(map(_shape, others)) & set(map(_shape, own)) or (root not in own and _shape(root) == _shape(case)):
            return False
        if not fold_case(row.path.name).startswith(fold_case(file.stem)):  # such as `P12-HE`
            return True
        is_told_by_folder = is_generic or case in nearest
        if is_told_by_folder and not all(map(PROGRAMS_FOLDER.search, others)):
            return False
        return nearest[-1] in {root, *folders} or not is_shared


def _shape(name: str) -> str:
    """Return what `P12` and `P77` have in common."""
    return re.sub(r"\d+", "0", name)
