"""Making a cohort table from a folder of slides and a sheet of patients."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from wsi_ipf.core.digests import folded
from wsi_ipf.core.errors import InputError, refuse
from wsi_ipf.core.progress import SILENT, Reporter, counted
from wsi_ipf.core.tables import ColumnError
from wsi_ipf.pathology.cohort.file_names import CASE, NamePattern, cases_by_name, ids_of, words_of
from wsi_ipf.pathology.cohort.inputs import files_in, images_in
from wsi_ipf.pathology.cohort.namesakes import Namesakes
from wsi_ipf.pathology.cohort.sheet import Sheet, SheetColumns, read_sheet
from wsi_ipf.pathology.cohort.table import Row, require_new, write_cohort
from wsi_ipf.pathology.slides.annotations import REGION_SUFFIXES


@dataclass(frozen=True)
class Joined:
    rows: list[Row]
    unmatched: list[str]  # a message for each slide, region file and case that is left over


def init_cohort(
    folder: Path | str,
    labels: Path | str | None,
    output: Path | str,
    *,
    case_column: str = "case",
    label_column: str | None = "label",
    site_column: str | None = None,
    pattern: str = "*",
    reporter: Reporter = SILENT,
) -> Joined:
    """Write a cohort table by finding each patient's id in the names of the slides, or of their folders.

    `labels` is the sheet of patients. Without it, or without a `label_column`, the labels are left empty.
    Only slides that fit `pattern` are listed, and `{case}` in it marks where the id stands.
    """
    folder, output, wanted = Path(folder), Path(output), NamePattern(pattern)
    if output.suffix.lower() != ".csv":
        raise InputError(f"{output}: the table is written as CSV. Give -o a name that ends in .csv.")
    require_new(output)
    if not folder.is_dir():
        raise InputError(f"{folder}: is not a folder. Check the path.")
    if site_column and not labels:
        raise InputError("--site-column names a column of the sheet. Give that with --labels.")
    sheet = _sheet(Path(labels), SheetColumns(case_column, label_column, site_column)) if labels else None
    images = images_in(folder, reporter)
    slides = [image for image in images if wanted.fits(image.relative_to(folder))]
    if not slides:
        example = images[0].relative_to(folder)
        raise InputError(f"{folder}: no slide fits --pattern {pattern}. It must fit a whole name, such as {example}.")
    if len(slides) < len(images):
        reporter.say(f"The pattern leaves out {counted(len(images) - len(slides), 'image')} of {len(images)}.")

    if sheet:
        rows, unmatched = _matched(folder, slides, sheet, wanted)
    else:
        cases = cases_by_name([slide.relative_to(folder) for slide in slides], wanted)
        rows, unmatched = [Row(slide, case) for slide, case in zip(slides, cases, strict=True)], []
        if CASE not in pattern:
            reporter.say(f"Each slide is a case of its own. If a patient has several, give --pattern '{CASE}_*'.")
    listed = {row.path: row for row in rows}
    regions = _regions_by_slide(folder, [listed.get(image, Row(image)) for image in images], unmatched)
    rows = [replace(row, roi=regions.get(row.path)) for row in rows]
    if any(row.roi for row in rows):
        unmatched += [f"{row.path}: has no region file, though other slides have" for row in rows if not row.roi]
    if not rows:
        refuse(unmatched, f"Joining {folder} to {labels}")
    write_cohort(output, rows)
    return Joined(rows, unmatched)


def _sheet(path: Path, columns: SheetColumns) -> Sheet:
    try:
        return read_sheet(path, columns)
    except ColumnError as error:
        raise InputError(
            f"{error} Or name its columns with --case-column, --label-column and --site-column. "
            "For a sheet without diagnoses, give --label-column none."
        ) from error


def _matched(folder: Path, slides: Sequence[Path], sheet: Sheet, pattern: NamePattern) -> tuple[list[Row], list[str]]:
    rows, patients, unmatched = [], sheet.patients, list(sheet.incomplete)
    for slide in slides:
        name = slide.relative_to(folder)
        marked = pattern.case_in(name)
        found = patients.keys() & {words_of(marked)} if marked else ids_of(name, patients)
        if len(found) != 1:
            cases = " and ".join(sorted(patients[words].case for words in found))
            unmatched.append(f"{slide}: its name fits {f'the cases {cases}' if found else f'no case in {sheet.path}'}")
        elif sheet.is_usable(patient := patients[found.pop()]):
            rows.append(replace(patient, path=slide, line=None))
        else:
            unmatched.append(f"{slide}: its case, {patient.case}, has no label")
    used = {row.case for row in rows}
    without = [patient for patient in patients.values() if sheet.is_usable(patient) and patient.case not in used]
    return rows, unmatched + [f"case {patient.case}: has no slide" for patient in without]


def _regions_by_slide(folder: Path, rows: Sequence[Row], unmatched: list[str]) -> dict[Path, Path]:
    """A region file has its slide's name, with or without the slide's suffix. One beside the slide comes first."""
    by_name, namesakes = defaultdict(list), Namesakes(rows)
    for row in rows:
        for name in {row.path.name, row.path.stem, row.path.stem.removesuffix(".ome")}:
            by_name[folded(name)].append(row)
    claims = defaultdict(list)
    for path in files_in(folder):
        if path.suffix.lower() in REGION_SUFFIXES:
            named = by_name.get(folded(path.stem), [])
            beside = [row for row in named if row.path.parent == path.parent]
            fitting = beside or [row for row in named if namesakes.may_be_of(row, path, folder)]
            if len(fitting) == 1:
                claims[fitting[0].path].append(path)
            elif len(named) == 1:
                unmatched.append(f"{path}: is named after {named[0].path}, but its folder may be another slide's")
            else:
                unmatched.append(f"{path}: is named after {'several slides' if named else 'no slide'}")
    unmatched += [
        f"{slide}: has several region files ({', '.join(path.name for path in paths)})"
        for slide, paths in claims.items()
        if len(paths) > 1
    ]
    return {slide: paths[0] for slide, paths in claims.items() if len(paths) == 1}
