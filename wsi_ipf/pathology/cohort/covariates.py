"""Clinical columns of the user's tables, parsed into one value for each case.

Labs write numbers with units, categories in many spellings, and "missing" in many ways. Nothing here is fitted, and no
label is read.
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import NamedTuple

from wsi_ipf.core.errors import InputError, Message, Problem, raise_if_problems
from wsi_ipf.core.names import canonical_name, normalise_unicode, preferred_spellings
from wsi_ipf.core.settings import Settings
from wsi_ipf.core.tables import (
    FAILED_FORMULAS,
    NO_VALUE_PATTERN,
    MissingColumnError,
    TableRecord,
    describe_columns,
    read_table,
)
from wsi_ipf.pathology.cohort.table import VALUE_SEPARATOR

CovariateValue = float | str

# Column headings.
HEADING_WITH_UNIT = re.compile(
    r"(?P<name>.+?)[\s_]*(?:[(\[\uff08](?P<bracketed>.*)[)\]\uff09]|, *(?P<after>.+)|(?P<percent>%.*))"
)
VOLUME_SUFFIX = "_ml"  # how the CT commands end the name of a volume
# The headings that wsi-ipf gives to what it measures and scores, and those that users give to its scores.
COMPUTED_HEADING = re.compile(r".*probability.*|.*_(share|mm2|ml|hu)|ila_score|score|call|distance|skewness|kurtosis")
RENAMED_SCORE = re.compile(r"score|risk|prob|prediction|model|logit|\bai\b")

# Missing values.
MISSING = re.compile(
    rf"'?[-\u2013\u2014.?/_* ]*|[\[(<]?#?n[./ ]*[adk]\.?[\])>]?|{NO_VALUE_PATTERN.pattern}", re.IGNORECASE
)
NOT_REPORTED = re.compile(r"[\[(<]?n[./ ]*r\.?[\])>]?", re.IGNORECASE)  # among words, NR is a non-responder
MISSING_CODE = re.compile(r"-?9{3,}|-99?|-1")
OUTLIER_RANGES = 3  # how far an outlier lies beyond the other values, in multiples of their range

# Numbers and their units. A letter that is joined to a number, as in stage 2b, is no unit.
QUANTITY = re.compile(
    r"(?P<number>[-+]?(?:\d{1,3}(?:[ '\u2019]\d{3})+(?:[.,]\d+)?|\d+(?:[.,]\d+)*[.,]?|[.,]\d+))"
    r"(?P<exponent>e[-+]?\d{1,2})?(?![a-e]$) *(?P<unit>(?:[%°]|[^\W\d_])(?:[^\d]|(?<=[^\W\d_]|\^)[23]\b)*)?",
    re.IGNORECASE,
)
MAX_DIGITS = 30
IN_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}([.,])\d{3}(?:\1\d{3})*")
UNITS = {
    "years": r"y|yrs?\.?|years?|yo|y/o|years old",
    "%": r"(%|percent) *(pred\.?|predicted)?",
    "L": r"l|lit(re|er)s?",
}
MAX_MEDIAN_RATIO = 5  # between two groups of values that are in the same unit

# Categories.
PLUS_GRADE = re.compile(r"[1-4]?\++")
VOCABULARIES = (
    {"m": "male", "male": "male", "man": "male", "f": "female", "female": "female", "woman": "female"},
    {"y": "yes", "yes": "yes", "true": "yes", "n": "no", "no": "no", "false": "no"},
)

MAX_PROBLEMS_PER_COLUMN = 10


@dataclass(frozen=True)
class CovariateCell:
    """One case's value of a covariate, as a table has it."""

    case: str  # canonical
    text: str
    place: str  # its table and row, for messages
    unit: str  # as its column's heading gives it
    table: Path | None = None
    heading: str = ""
    row: Mapping[str, str] = field(default_factory=dict, compare=False)  # all its cells, by lower-case heading

    @property
    def is_computed(self) -> bool:
        """Whether wsi-ipf computed the value, so that its row's caveats concern it."""
        if "path" not in self.row:
            return True
        # A cohort table holds the clinic's own columns beside pasted ones.
        return bool(COMPUTED_HEADING.fullmatch(self.heading) or RENAMED_SCORE.search(self.heading))

    def flags(self, heading: str) -> set[str]:
        """Return the words in another cell of its row, in lower case."""
        return set(self.row.get(heading, "").lower().split(VALUE_SEPARATOR)) - {""}


@dataclass(frozen=True)
class CovariateColumn:
    """The cells of one covariate, from all the tables that have it."""

    name: str  # as it was asked for
    cells: list[CovariateCell]


class Covariate(Settings):
    """A clinical variable, with one value for each case that has it."""

    name: str
    numeric: bool  # if not, its values are categories
    unit: str = ""
    values: dict[str, CovariateValue]  # by case; a missing one is left out


def find_covariate_columns(
    names: Sequence[str], tables: Sequence[Path], fallbacks: Sequence[Path] = ()
) -> list[CovariateColumn]:
    """Find each covariate's column, in all the tables that have it.

    Args:
        names: The covariates. `age` finds a column `Age`, or else `Age (years)`.
        tables: Tables that have a `case` column.
        fallbacks: Tables that are read only for a covariate which none of `tables` has.

    Raises:
        InputError: No table has a covariate, or a name fits two columns of one.
    """
    records_by_table: dict[Path, list[TableRecord]] = {}
    fallbacks = [path for path in fallbacks if path.resolve() not in map(Path.resolve, tables)]

    def cells_in(paths: Iterable[Path], name: str) -> list[CovariateCell]:
        for path in paths:
            if path not in records_by_table:
                records_by_table[path] = _read_records(path)
        return [cell for path in dict.fromkeys(paths) for cell in _read_cells(path, records_by_table[path], name)]

    columns = [CovariateColumn(name, cells_in(tables, name) or cells_in(fallbacks, name)) for name in names]
    lacking = [column.name for column in columns if not column.cells]
    if lacking:
        searched = [
            f"{path}: {describe_columns(list(rows[0].cells) if rows else [])}"
            for path, rows in records_by_table.items()
        ]
        remedy = "Check the names, or give --covariates-from a table that has them and a `case`."
        raise InputError("\n".join([f"No table has the covariates {', '.join(lacking)}. {remedy}", *searched]))
    return columns


def _read_records(path: Path) -> list[TableRecord]:
    """Read a table that has a `case`. Of a workbook, the sheet of slides is preferred."""
    with suppress(MissingColumnError):
        return read_table(path, ("case", "path"), others=True)
    return read_table(path, ("case",), others=True)


def _read_cells(path: Path, records: Sequence[TableRecord], name: str) -> list[CovariateCell]:
    """Return a table's cells of one covariate, which are none if it lacks the column."""
    heading = _find_heading(path, records[0].cells.keys(), name) if records else None
    if not heading:
        return []
    _, unit = _split_heading(heading)
    first_records: dict[tuple[str, str], TableRecord] = {}  # a table of patches repeats each value many times
    for record in records:
        # The volume of truncated lungs would read as restriction.
        is_truncated = heading.endswith(VOLUME_SUFFIX) and record.cells.get("truncated") == "yes"
        value = "" if is_truncated else record.cells[heading]
        first_records.setdefault((record.cells["case"], value), record)
    cells = []
    for (case, value), record in first_records.items():
        place = f"{path.name}, row {record.line}"
        row = {key.lower(): text for key, text in record.cells.items()}
        for part in value.split(VALUE_SEPARATOR):
            text = normalise_unicode(part.strip())
            cells.append(CovariateCell(canonical_name(case), text, place, unit, path, heading.lower(), row))
    return cells


def _find_heading(path: Path, headings: Collection[str], name: str) -> str | None:
    """Return the heading that is this name, or else the one that is this name with a unit."""
    wanted = canonical_name(name)
    matches = [heading for heading in headings if canonical_name(heading) == wanted]
    if not matches:
        matches = [heading for heading in headings if canonical_name(_split_heading(heading)[0]) == wanted]
    if len(matches) > 1:
        raise InputError(
            f"{path}: {name} fits the columns `{'` and `'.join(matches)}`. Name one in full, or rename it."
        )
    return matches[0] if matches else None


def _split_heading(heading: str) -> tuple[str, str]:
    """Split a heading into its name and its unit, which may be empty."""
    match = HEADING_WITH_UNIT.fullmatch(heading)
    if not match:
        return heading, ""
    return match["name"], _normalise_unit(match["bracketed"] or match["after"] or match["percent"] or "")


def parse_covariates(
    columns: Sequence[CovariateColumn],
    cases: Collection[str],
    numeric: Mapping[str, bool] | None = None,
    signed: Collection[str] = (),
) -> list[Covariate]:
    """Parse columns into one value for each case.

    Args:
        columns: The covariates' cells.
        cases: The cases whose values are wanted, spelled as the result is to spell them.
        numeric: Whether a fitted model took each covariate, by name, for a number. If None, the cells decide.
        signed: The covariates in which a fitted model met plus grades, so that `-` is a result.

    Raises:
        InputError: Cells could be misread, or a case has two values. One error lists the problems of all columns.
    """
    case_spellings = {canonical_name(case): case for case in cases}
    covariates = []
    problems = []
    for column in columns:
        among_grades = column.name in signed or has_plus_grades(cell.text for cell in column.cells)
        among_numbers = numeric[column.name] if numeric else any(Quantity.parse(cell.text) for cell in column.cells)
        cohort_cells = [cell for cell in column.cells if cell.case in case_spellings]
        filled = [cell for cell in cohort_cells if not is_missing_value(cell.text, among_grades, among_numbers)]
        parser = _ColumnParser(column.name, filled)
        covariates.append(parser.parse(case_spellings, numeric=numeric[column.name] if numeric else None))
        problems += list(dict.fromkeys(parser.problems))[:MAX_PROBLEMS_PER_COLUMN]
    raise_if_problems(problems, "The clinical data")
    return covariates


class _ColumnParser:
    """The parser of one column's filled cells, which collects their `problems`."""

    def __init__(self, name: str, cells: Sequence[CovariateCell]) -> None:
        self.name = name
        self.cells = cells
        parsed = {cell: Quantity.parse(cell.text) for cell in cells}
        self.quantities = {cell: quantity for cell, quantity in parsed.items() if quantity}
        self.problems: list[Message] = []

    def parse(self, case_spellings: Mapping[str, str], numeric: bool | None) -> Covariate:
        """Return the covariate, under the cases' own spellings. If `numeric` is None, the cells decide."""
        if numeric is None:
            numeric = self._holds_numbers()
        values: Mapping[CovariateCell, CovariateValue] = self._parse_numbers() if numeric else self._parse_categories()
        by_case = defaultdict(list)
        for cell in values:
            by_case[case_spellings[cell.case]].append(cell)
        for case, (first, *others) in by_case.items():
            other = next((cell for cell in others if values[cell] != values[first]), None)
            if other:
                self.problems.append(
                    Problem(
                        f"case {case}",
                        f"case {case} has two values of `{self.name}`, {first.text} ({first.place}) and "
                        f"{other.text} ({other.place})",
                        "a case is a patient, so keep one, such as that at the biopsy",
                        kind=f"two values of {self.name}",
                        inline=True,
                    )
                )
        return Covariate(
            name=self.name,
            numeric=numeric,
            unit=next(iter(self._units_by_cell().values()), "") if numeric else "",
            values={case: values[cells[0]] for case, cells in sorted(by_case.items())},
        )

    def _holds_numbers(self) -> bool:
        """Return whether half the cells are numbers, or most of the different texts.

        The second keeps one common word, such as `never`, from turning measurements into categories.
        """
        numbers = set(self.quantities.values())
        words = {canonical_name(cell.text) for cell in self.cells if cell not in self.quantities}
        return 2 * len(self.quantities) >= len(self.cells) or len(numbers) > len(words)

    def _add_problem(self, cell: CovariateCell, cause: str, kind: str = "") -> None:
        """Record a problem of one cell. `kind` is needed if the cause holds the cell's own text."""
        text = f"`{self.name}` is {cell.text[:60]!r}{cause}"
        self.problems.append(Problem(cell.place, text, kind=f"{self.name}: {kind or cause}"))

    def _parse_categories(self) -> dict[CovariateCell, str]:
        """Return each cell's category, in one spelling for each."""
        for cell in self.cells:
            if cell.text in FAILED_FORMULAS:
                self._add_problem(cell, ", which a failed formula leaves; give its value, or leave it empty")
        words = [cell.text for cell in self.cells if cell not in self.quantities]
        vocabulary = _find_vocabulary(words)
        if vocabulary:
            for cell in self.quantities:
                self._add_problem(cell, f", among words such as {words[0]!r}; write it as they are")
        spellings = preferred_spellings(cell.text for cell in self.cells)
        return {cell: vocabulary.get(canonical_name(cell.text), spellings[cell.text]) for cell in self.cells}

    def _parse_numbers(self) -> dict[CovariateCell, float]:
        """Return the value of each cell that is a number for certain, and record a problem for the others."""
        number_format = NumberFormat(self.quantities.values())
        numbers = {}
        for cell in self.cells:
            if cell not in self.quantities:
                self._add_problem(cell, ", in a column of numbers; give a number, or leave it empty")
                continue
            number = number_format.value(self.quantities[cell])
            if number is None:
                self._add_problem(cell, ", which may be decimals or thousands; drop the mark, or add a fourth decimal")
            else:
                numbers[cell] = number
        self._check_units(numbers)
        self._check_codes(numbers)
        return numbers

    def _units_by_cell(self) -> dict[CovariateCell, str]:
        """Return the unit of each number that has one, in its own text or else in its heading."""
        units = {cell: quantity.unit or cell.unit for cell, quantity in self.quantities.items()}
        return {cell: unit for cell, unit in units.items() if unit}

    def _check_units(self, numbers: Mapping[CovariateCell, float]) -> None:
        """Record a problem if the numbers name several units, or those that name none seem to be in another."""
        units = self._units_by_cell()
        examples = {canonical_name(unit): cell for cell, unit in units.items()}
        if len(examples) > 1:
            listed = " and ".join(f"{units[cell]} ({cell.place})" for cell in examples.values())
            self.problems.append(f"`{self.name}` is given in {listed}; convert it to one unit")
        with_unit = [abs(number) for cell, number in numbers.items() if number and self.quantities[cell].unit]
        bare = {cell: abs(number) for cell, number in numbers.items() if number and not self.quantities[cell].unit}
        if not with_unit or not bare:
            return
        ratio = median(bare.values()) / median(with_unit)
        if not 1 / MAX_MEDIAN_RATIO < ratio < MAX_MEDIAN_RATIO:
            self._add_problem(next(iter(bare)), ", far from the values that name their unit; give all in one unit")

    def _check_codes(self, numbers: Mapping[CovariateCell, float]) -> None:
        """Record a problem for each number, such as 999 or -9, that seems to stand for "missing" here."""
        codes = [cell for cell in numbers if MISSING_CODE.fullmatch(cell.text)]
        others = {number for cell, number in numbers.items() if not MISSING_CODE.fullmatch(cell.text)}
        for cell in codes:
            # Negative codes lie close to small values, but no other value is negative then.
            if len(others) > 1 and (is_outlier(numbers[cell], others) or numbers[cell] < 0 < min(others)):
                self._add_problem(
                    cell,
                    f", like a code for a missing value; leave it empty, or write {cell.text}.0",
                    kind="missing-value code",
                )


class Quantity(NamedTuple):
    """A number as it is written, with its unit."""

    digits: str  # with its sign and its points or commas
    exponent: str
    unit: str

    @classmethod
    def parse(cls, cell: str) -> "Quantity | None":
        """Parse a cell's text, or return None if it is no number."""
        match = QUANTITY.fullmatch(unicodedata.normalize("NFKC", cell).replace("\N{MINUS SIGN}", "-"))
        if not match or len(match["number"]) > MAX_DIGITS:
            return None
        digits = re.sub(r"[ '\u2019]", "", match["number"])
        whole, _, _ = digits.rpartition(_last_separator(digits) or " ")
        if _last_separator(whole) and not IN_THOUSANDS.fullmatch(whole):  # a date, say
            return None
        return cls(digits, match["exponent"] or "", _normalise_unit(match["unit"] or ""))

    @property
    def is_ambiguous(self) -> bool:
        """Whether its one separator may part decimals or thousands, as in 1,250 and 1.250."""
        return bool(IN_THOUSANDS.fullmatch(self.digits)) and len(re.findall("[.,]", self.digits)) == 1

    @property
    def decimal_separator(self) -> str:
        """The point or comma that parts its decimals, or "" if it shows none for certain."""
        return "" if IN_THOUSANDS.fullmatch(self.digits) else _last_separator(self.digits)


def _last_separator(digits: str) -> str:
    """Return the last point or comma among the digits, or "" if there is none."""
    return re.sub("[^.,]", "", digits)[-1:]


class NumberFormat:
    """The decimal separators that a column uses, as far as its numbers show them."""

    def __init__(self, quantities: Iterable[Quantity]) -> None:
        column = list(quantities)
        self._decimal_separators = {quantity.decimal_separator for quantity in column} - {""}
        has_commas = any("," in quantity.digits for quantity in column)
        has_hundreds = any(re.fullmatch(r"[-+]?\d{3,}", quantity.digits) for quantity in column)
        if not has_commas and not has_hundreds:  # nothing suggests that a point parts thousands
            self._decimal_separators.add(".")

    def value(self, quantity: Quantity) -> float | None:
        """Return a quantity's value, or None if its separator may part decimals or thousands."""
        separator = quantity.decimal_separator
        if quantity.is_ambiguous:
            separator = _last_separator(quantity.digits)
            if separator not in self._decimal_separators:
                return None
        whole, fraction = quantity.digits.rsplit(separator, 1) if separator else (quantity.digits, "")
        return float(f"{re.sub('[.,]', '', whole)}.{fraction}{quantity.exponent}")


def has_plus_grades(cells: Iterable[str]) -> bool:
    """Return whether any cell is a grade such as `++`. In such a column, `-` is a result."""
    return any(map(PLUS_GRADE.fullmatch, cells))


def is_missing_value(cell: str, among_grades: bool, among_numbers: bool = False) -> bool:
    """Return whether a cell says "missing". Among plus grades `-` does not, and among numbers `NR` does."""
    if among_numbers and NOT_REPORTED.fullmatch(cell):
        return True
    return bool(MISSING.fullmatch(cell)) and not (among_grades and canonical_name(cell) == "-")


def _normalise_unit(unit: str) -> str:
    """Return the usual spelling of a unit, if it is one of `UNITS`."""
    unit = unit.strip()
    return next((usual for usual, spellings in UNITS.items() if re.fullmatch(spellings, unit, re.IGNORECASE)), unit)


def _find_vocabulary(cells: Iterable[str]) -> dict[str, str]:
    """Return the vocabulary that has all these words, or both of whose meanings they have. Otherwise return {}."""
    words = set(map(canonical_name, cells))
    if not words:
        return {}
    for vocabulary in VOCABULARIES:
        meanings = {vocabulary[word] for word in words & vocabulary.keys()}
        if words <= vocabulary.keys() or len(meanings) == 2:
            return vocabulary
    return {}


def normalise_category(cell: str) -> str:
    """Return a category as it is compared, so that `M` and `Male` are the same."""
    return _find_vocabulary([cell]).get(canonical_name(cell), canonical_name(cell))


def is_outlier(number: float, others: Collection[float]) -> bool:
    """Return whether a number lies more than `OUTLIER_RANGES` times the others' range beyond them."""
    margin = OUTLIER_RANGES * (max(others) - min(others))
    return not min(others) - margin <= number <= max(others) + margin
