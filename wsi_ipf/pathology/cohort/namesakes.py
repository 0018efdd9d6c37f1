"""Whether a file that is named after a slide is that slide's, where every patient's may be called `HE`."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from wsi_ipf.core.digests import folded
from wsi_ipf.core.names import canonical
from wsi_ipf.pathology.cohort.file_names import ids_of, words_of
from wsi_ipf.pathology.cohort.table import Row

NEAREST_FOLDERS = 3  # above a slide; those further up say where the archive is, and not whose the slide is
ACCESSION_NUMBER = re.compile(r"\d{4}")
# What any patient's slide may be called: a stain, a scanner's word or a small number.
GENERIC_NAME = re.compile(r"(h[&_-]?e|image|img|slide|scan|section|wsi)[\W_]*\d*[a-z]?|[a-z]?\d{1,3}", re.IGNORECASE)
# How extractors and annotation tools name their folders, which are no patient's.
PROGRAMS_FOLDER = re.compile(r"h5|feat|embed|patch|tile|\d(x|px|um)|region|annot|outline|geojson|qupath|^rois?$")


class Namesakes:
    """The names of a cohort's cases, slides and folders."""

    def __init__(self, rows: Iterable[Row]) -> None:
        self._cases: set[str] = set()
        self._folders_of: dict[str, set[Path]] = defaultdict(set)
        for row in rows:
            self._cases.add(canonical(row.case))
            self._folders_of[folded(row.path.stem)].add(row.path.parent)
        self._folders = {canonical(folder.name) for folders in self._folders_of.values() for folder in folders}

    def may_be_of(self, row: Row, file: Path, searched: Path) -> bool:
        """Return whether a file that was found by the slide's name, below the folder `searched`, can be its own."""
        case, is_shared = canonical(row.case), len(self._folders_of[folded(row.path.stem)]) > 1
        if row.ready_made and canonical(file.stem) == case:
            return True
        if case and not case.isdigit() and ids_of(Path(file.name), {words_of(row.case): row}):
            return True
        nearest = [canonical(name) for name in row.path.absolute().parent.parts[-NEAREST_FOLDERS:]]
        own, root = {case, *nearest} - {""}, canonical(searched.absolute().name)
        folders = {canonical(name) for name in file.parent.relative_to(searched).parts}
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
        if not folded(row.path.name).startswith(folded(file.stem)):  # such as `P12-HE`
            return True
        is_told_by_folder = is_generic or case in nearest
        if is_told_by_folder and not all(map(PROGRAMS_FOLDER.search, others)):
            return False
        return nearest[-1] in {root, *folders} or not is_shared


def _shape(name: str) -> str:
    """Return what `P12` and `P77` have in common."""
    return re.sub(r"\d+", "0", name)
