"""Making cohort tables: from a folder and a sheet of diagnoses, or by splitting one."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from wsi_ipf.core.digests import folded
from wsi_ipf.core.errors import InputError, refuse
from wsi_ipf.core.names import canonical
from wsi_ipf.core.progress import SILENT, Reporter
from wsi_ipf.core.tables import ColumnError, composed, read_table
from wsi_ipf.experiment.cases import case_problems
from wsi_ipf.pathology.cohort.inputs import files_in, images_in
from wsi_ipf.pathology.cohort.table import Row, require_new, write_cohort
from wsi_ipf.pathology.slides.annotations import REGION_SUFFIXES

Words = tuple[str, ...]


@dataclass(frozen=True)
class Joined:
    rows: list[Row]
    unmatched: list[str]  # a message for each slide, region file and case that is left over


def init_cohort(
    folder: Path | str,
    labels: Path | str,
    output: Path | str,
    *,
    case_column: str = "case",
    label_column: str = "label",
    reporter: Reporter = SILENT,
) -> Joined:
    """Write a cohort table by finding each patient's id in the names of the slides, or of their folders."""
    folder, output = Path(folder), Path(output)
    if output.suffix.lower() != ".csv":
        raise InputError(f"{output}: the table is written as CSV. Give -o a name that ends in .csv.")
    require_new(output)
    if not folder.is_dir():
        raise InputError(f"{folder}: is not a folder. Check the path.")
    patients, unmatched = _patients(Path(labels), case_column.lower(), label_column.lower())
    slides = images_in(folder, reporter)
    regions = _regions_by_slide(folder, slides, unmatched)
    rows = []
    for slide in slides:
        found = _ids_of(slide.relative_to(folder), patients)
        if len(found) == 1 and not patients[min(found)].label:
            unmatched.append(f"{slide}: its case, {patients[min(found)].case}, has no label")
        elif len(found) == 1:
            patient = patients[found.pop()]
            rows.append(
                Row(slide, patient.case, patient.label, regions.get(slide), site=patient.site, fold=patient.fold)
            )
        else:
            cases = " and ".join(sorted(patients[words].case for words in found))
            unmatched.append(f"{slide}: its name fits {f'the cases {cases}' if found else f'no case in {labels}'}")
    used = {row.case for row in rows}
    unmatched += [
        f"case {patient.case}: has no slide"
        for patient in patients.values()
        if patient.label and patient.case not in used
    ]
    if regions:
        unmatched += [f"{row.path}: has no region file, though other slides have" for row in rows if not row.roi]
    if not rows:
        refuse(unmatched, f"Joining {folder} to {labels}")
    write_cohort(output, rows)
    return Joined(rows, unmatched)


def _runs(name: str) -> Words:
    """Of letters and of digits, so that P1 is found in P1_HE and P1a, but not in P10."""
    return tuple(re.findall(r"\d+|[^\W\d_]+", folded(name)))


def _words(name: str) -> Words:
    """Its runs as they are compared, so that P1 is also found in P001, and 7.0 from a spreadsheet in 007."""
    return (whole,) if (whole := canonical(name)).isdigit() else tuple(map(canonical, _runs(name)))


def _patients(sheet: Path, case_column: str, label_column: str) -> tuple[dict[Words, Row], list[str]]:
    try:
        records = read_table(sheet, (case_column, label_column), ("site", "fold"))
    except ColumnError as error:
        raise InputError(f"{error} Or name its columns with --case-column and --label-column.") from error
    rows = [
        Row(
            sheet,
            composed(cells[case_column]),
            composed(cells[label_column]),
            site=cells["site"],
            fold=cells["fold"],
            line=line,
        )
        for line, cells in records
    ]
    patients: dict[Words, Row] = {}
    problems, unmatched = case_problems(rows), []
    for row in rows:
        if not (_words(row.case) and row.label):
            unmatched.append(f"{sheet}, {row.place}: lacks a case or a label")
            continue
        first = patients.setdefault(_words(row.case), row)
        if canonical(first.case) != canonical(row.case):
            problems.append(f"cases {first.case} and {row.case} differ only in punctuation; rename one")
        problems += [
            f"case {row.case} has two values of `{column}` ({first.place}, {row.place}); give it one"
            for column, earlier, later in (("site", first.site, row.site), ("fold", first.fold, row.fold))
            if earlier and later and canonical(earlier) != canonical(later)
        ]
        patients[_words(row.case)] = replace(first, site=first.site or row.site, fold=first.fold or row.fold)
    refuse(problems, sheet)
    # Unlabelled patients still claim their slides, or P2-1's would go to P2.
    return {_words(row.case): row for row in rows if _words(row.case)} | patients, unmatched


def _ids_of(slide: Path, known: dict[Words, Row]) -> set[Words]:
    """A number of one or two digits may be a block or a batch. It is an id only where no other number comes first."""
    stem, folders = _words(slide.stem), [_words(name) for name in slide.parent.parts]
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


def _regions_by_slide(folder: Path, slides: Sequence[Path], unmatched: list[str]) -> dict[Path, Path]:
    """A region file has its slide's name, with or without the slide's suffix. One beside the slide comes first."""
    by_name = defaultdict(list)
    for slide in slides:
        for name in {slide.name, slide.stem, slide.stem.removesuffix(".ome")}:
            by_name[folded(name)].append(slide)
    claims = defaultdict(list)
    for path in files_in(folder):
        if path.suffix.lower() in REGION_SUFFIXES:
            fitting = by_name.get(folded(path.stem), [])
            fitting = [slide for slide in fitting if slide.parent == path.parent] or fitting
            if len(fitting) == 1:
                claims[fitting[0]].append(path)
            else:
                unmatched.append(f"{path}: is named after {'several slides' if fitting else 'no slide'}")
    unmatched += [
        f"{slide}: has several region files ({', '.join(path.name for path in paths)})"
        for slide, paths in claims.items()
        if len(paths) > 1
    ]
    return {slide: paths[0] for slide, paths in claims.items() if len(paths) == 1}
