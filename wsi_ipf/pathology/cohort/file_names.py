"""Case ids in file names, and the matching of region and feature files to their slides."""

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
PROGRAMS_FOLDER = re.compile(
    r"h5|^pt.?files$|feat|embed|patch|tile|\d(x|px|um)|region|annot|outline|geojson|qupath|^rois?$"
)


class FileNamePattern:
    """A glob for slides' paths, such as `*_HE.svs` or `{case}/HE/*`, in which `{case}` marks the id.

    It must fit the end of a path. Letter case and the suffix do not count.
    """

    def __init__(self, text: str) -> None:
        if text.count(CASE_PLACEHOLDER) > 1:
            raise InputError(f"--pattern {text} has {CASE_PLACEHOLDER} twice. Put * in place of one.")
        glob = normalise_unicode(text).replace("\\", "/")
        glob = re.sub(r"\*+", "*", glob)
        pieces = re.split(r"(\*|\?|\{case\}|\[[^]]+\])", glob)
        try:
            self._expression = re.compile(f"(?:.*/)?{''.join(map(_piece_to_regex, pieces))}", re.IGNORECASE)
        except re.error as error:
            raise InputError(f"--pattern {text} cannot be read ({error.msg}). Check its brackets.") from error

    def matches(self, slide: Path) -> bool:
        """Return whether the slide's path fits the pattern."""
        return self._match(slide) is not None

    def extract_case(self, slide: Path) -> str | None:
        """Return the text that `{case}` stands for, or None if there is none or the path does not fit."""
        match = self._match(slide)
        return match.groupdict().get("case") if match else None

    def _match(self, slide: Path) -> re.Match[str] | None:
        without_suffix, whole = (normalise_unicode(path.as_posix()) for path in (_without_suffix(slide), slide))
        return self._expression.fullmatch(without_suffix) or self._expression.fullmatch(whole)


def _piece_to_regex(piece: str) -> str:
    """Translate a wildcard, a character class or a literal piece of a glob."""
    if piece.startswith("[") and piece.endswith("]"):
        return piece.replace("[!", "[^", 1)
    return WILDCARDS.get(piece) or re.escape(piece)


def _without_suffix(slide: Path) -> Path:
    if slide.suffix[1:].isdigit():  # a DICOM file without a suffix, whose name ends in a number
        return slide
    return slide.with_name(slide.stem.removesuffix(".ome") or slide.stem)


def infer_case_ids(slides: Sequence[Path], pattern: FileNamePattern) -> list[str]:
    """Return each slide's case: what the pattern marks, or else its name, with its folders where two share that."""
    paths = [_without_suffix(slide) for slide in slides]
    counts = Counter(canonical_name(path.name) for path in paths)
    names = [path.name if counts[canonical_name(path.name)] == 1 else path.as_posix() for path in paths]
    cases = [pattern.extract_case(slide) or normalise_unicode(name) for slide, name in zip(slides, names, strict=True)]
    spellings = preferred_spellings(cases)
    return [spellings[case] for case in cases]


def _split_runs(name: str) -> NameTokens:
    """Split a name into runs of letters and of digits, so that P1 is found in P1_HE and P1a, but not in P10."""
    return tuple(re.findall(r"\d+|[^\W\d_]+", fold_case(name)))


def tokenize_name(name: str) -> NameTokens:
    """Return a name's runs as they are compared, so that P1 is found in P001, and a spreadsheet's 7.0 in 007."""
    canonical = canonical_name(name)
    if canonical.isdigit():
        return (canonical,)
    return tuple(map(canonical_name, _split_runs(name)))


def find_case_ids(slide: Path, known: dict[NameTokens, CohortRow]) -> set[NameTokens]:
    """Return the `known` ids that stand in a slide's name or folders.

    A number of one or two digits may be a block or a batch. It is an id only where no other number comes first.
    """
    names = (*slide.parent.parts, _without_suffix(slide).name)
    *folders, stem = [tokenize_name(DICOM_UID.sub("", name)) for name in names]
    numbers = [word for word in stem if word.isdigit()]

    def is_convincing(case_id: NameTokens, name: NameTokens) -> bool:
        if len(case_id) > 1 or len(case_id[0]) > 2 or not case_id[0].isdigit() or name == case_id:
            return True
        if len(known[case_id].case) > 2 and known[case_id].case in _split_runs(
            str(slide)
        ):  # 007, spelled as in the sheet
            return True
        return case_id[0] == next(word for word in (*numbers, *name) if word.isdigit())

    return {
        case_id for name in (stem, *folders) for case_id in _find_ids_in(name, known) if is_convincing(case_id, name)
    }


def _find_ids_in(name: NameTokens, known: dict[NameTokens, CohortRow]) -> set[NameTokens]:
    """Return the ids among a name's tokens, except those that are only part of a longer one."""
    spans = [
        (start, end)
        for start in range(len(name))
        for end in range(start + 1, len(name) + 1)
        if name[start:end] in known
    ]

    def is_inside_another(start: int, end: int) -> bool:
        return any(first <= start and end <= last for first, last in spans if (first, last) != (start, end))

    return {name[start:end] for start, end in spans if not is_inside_another(start, end)}


class SlideFileMatcher:
    """A test of whether a file named after a slide is that slide's, where every patient's may be called `HE`.

    Args:
        rows: The whole cohort, whose cases, slides and folders a file's folders are compared with.
    """

    def __init__(self, rows: Iterable[CohortRow]) -> None:
        self._cases: set[str] = set()
        self._folders_by_stem: dict[str, set[Path]] = defaultdict(set)
        for row in rows:
            self._cases.add(canonical_name(row.case))
            self._folders_by_stem[fold_case(row.path.stem)].add(row.path.parent)
        self._folders = {
            canonical_name(folder.name) for folders in self._folders_by_stem.values() for folder in folders
        }

    def is_match(self, row: CohortRow, file: Path, searched: Path) -> bool:
        """Return whether a file that was found by the slide's name, below the folder `searched`, can be its own."""
        case = canonical_name(row.case)
        file_folders = {canonical_name(name) for name in file.parent.relative_to(searched).parts}
        if _names_case(file, row) or case in file_folders:
            return True

        root = canonical_name(searched.absolute().name)
        slide_folders = [canonical_name(name) for name in row.path.absolute().parent.parts[-NEAREST_FOLDERS:]]
        slide_names = {case, *slide_folders} - {""}
        foreign_folders = file_folders - slide_names
        if root in self._cases - slide_names - {""} or foreign_folders & (self._cases | self._folders):
            return False  # it lies in the folder of another case or slide

        is_shared = len(self._folders_by_stem[fold_case(row.path.stem)]) > 1
        is_generic = bool(GENERIC_NAME.fullmatch(row.path.stem))
        if ACCESSION_NUMBER.search(row.path.stem) and not is_generic and not is_shared:
            return True

        # A folder `P77` is likely a patient's if the slide's is `P12`, though the cohort may not list that patient.
        if set(map(_mask_digits, foreign_folders)) & set(map(_mask_digits, slide_names)):
            return False
        if root not in slide_names and _mask_digits(root) == _mask_digits(case):
            return False

        if not fold_case(row.path.name).startswith(fold_case(file.stem)):  # such as `P12-HE`
            return True
        is_told_by_folder = is_generic or case in slide_folders
        if is_told_by_folder and not all(map(PROGRAMS_FOLDER.search, foreign_folders)):
            return False
        return slide_folders[-1] in {root, *file_folders} or not is_shared


def _names_case(file: Path, row: CohortRow) -> bool:
    """Return whether the file's own name gives the row's case. In a slide's file, a bare number is not enough."""
    case = canonical_name(row.case)
    if row.ready_made and canonical_name(file.stem) == case:
        return True
    if not case or case.isdigit():
        return False
    return bool(find_case_ids(Path(file.name), {tokenize_name(row.case): row}))


def _mask_digits(name: str) -> str:
    """Return what `P12` and `P77` have in common."""
    return re.sub(r"\d+", "0", name)
