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
ACCESSION_NUMBER = re.compile(r"\d{3}")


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
        if root in self._cases - own - {""}:
            return False
        own_shapes = set(map(_shape, own))
        if any(name in self._cases or name in self._folders or _shape(name) in own_shapes for name in folders - own):
            return False
        has_bare_name = folded(row.path.name).startswith(folded(file.stem))  # not such as `P12-HE`
        if nearest[-1] in {root, *folders} or not has_bare_name:
            return True
        # Nothing in the file's path says whose it is, so the slide's name alone must.
        is_told_by_folder = case in nearest and not ACCESSION_NUMBER.search(row.path.stem)
        return not is_shared and not (is_told_by_folder and folders)


def _shape(name: str) -> str:
    """Return what `P12` and `P77` have in common."""
    return re.sub(r"\d+", "0", name)
