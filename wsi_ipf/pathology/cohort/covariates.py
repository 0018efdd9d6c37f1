"""Find clinical columns in the user's tables, and parse them into one value for each case."""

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

MISSING = re.compile(
    rf"'?[-\u2013\u2014.?/_* ]*|[\[(<]?#?n[./ ]*[adk]\.?[\])>]?|{NO_VALUE_PATTERN.pattern}", re.IGNORECASE
)
NOT_REPORTED = re.compile(r"[\[(<]?n[./ ]*r\.?[\])>]?", re.IGNORECASE)  # among words, NR is a non-responder
PLUSES = re.compile(r"[1-4]?\++")
# A letter that is joined to a number, as in stage 2b, is no unit.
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
VOCABULARIES = (
    {"m": "male", "male": "male", "man": "male", "f": "female", "female": "female", "woman": "female"},
    {"y": "yes", "yes": "yes", "true": "yes", "n": "no", "no": "no", "false": "no"},
)

WITH_UNIT = re.compile(
    r"(?P<name>.+?)[\s_]*(?:[(\[\uff08](?P<bracketed>.*)[)\]\uff09]|, *(?P<after>.+)|(?P<percent>%.*))"
)
VOLUME_SUFFIX = "_ml"  # how the CT commands end the name of a volume
# The names that wsi-ipf gives to what it measures and scores.
COMPUTED = re.compile(r".*probability.*|.*_(share|mm2|ml|hu)|ila_score|score|call|distance|skewness|kurtosis")
RENAMED_SCORE = re.compile(r"score|risk|prob|prediction|model|logit|\bai\b")

CovariateValue = float | str

MISSING_CODE = re.compile(r"-?9{3,}|-99?|-1")
FAR_IN_RANGES = 3  # beyond the other values, in multiples of their range
SAME_UNIT_WITHIN = 5  # a factor between medians
MAX_PER_COLUMN = 10  # problems listed


class Quantity(NamedTuple):
    """A number as it is written."""

    digits: str  # with its sign and its points or commas
    exponent: str
    unit: str

    @classmethod
    def parse(cls, cell: str) -> "Quantity | None":
        match = QUANTITY.fullmatch(unicodedata.normalize("NFKC", cell).replace("\N{MINUS SIGN}", "-"))
        if not match or len(match["number"]) > MAX_DIGITS:
            return None
        digits = re.sub(r"[ '\u2019]", "", match["number"])
        whole, _, _ = digits.rpartition(_last_mark(digits) or " ")
        if _last_mark(whole) and not IN_THOUSANDS.fullmatch(whole):  # a date, say
            return None
        return cls(digits, match["exponent"] or "", _normalise_unit(match["unit"] or ""))

    @property
    def is_ambiguous(self) -> bool:
        """As 1,250 and 1.250 are."""
        return bool(IN_THOUSANDS.fullmatch(self.digits)) and len(re.findall("[.,]", self.digits)) == 1

    @property
    def decimal_mark(self) -> str:
        """Empty if it shows none."""
        return "" if IN_THOUSANDS.fullmatch(self.digits) else _last_mark(self.digits)


def _last_mark(digits: str) -> str:
    return re.sub("[^.,]", "", digits)[-1:]


class NumberFormat:
    """What a column's numbers show of how it writes them."""

    def __init__(self, quantities: Iterable[Quantity]) -> None:
        column = list(quantities)
        self._decimal_marks = {quantity.decimal_mark for quantity in column} - {""}
        has_commas = any("," in quantity.digits for quantity in column)
        has_hundreds = any(re.fullmatch(r"[-+]?\d{3,}", quantity.digits) for quantity in column)
        if not has_commas and not has_hundreds:  # nothing suggests that a point parts thousands
            self._decimal_marks.add(".")

    def value(self, quantity: Quantity) -> float | None:
        """None where a mark may part decimals or thousands."""
        mark = quantity.decimal_mark
        if quantity.is_ambiguous:
            mark = _last_mark(quantity.digits)
            if mark not in self._decimal_marks:
                return None
        whole, fraction = quantity.digits.rsplit(mark, 1) if mark else (quantity.digits, "")
        return float(f"{re.sub('[.,]', '', whole)}.{fraction}{quantity.exponent}")


def has_plus_grades(cells: Iterable[str]) -> bool:
    """As a column of antibody tests may, whose `-` is a result."""
    return any(map(PLUSES.fullmatch, cells))


def is_missing_value(cell: str, among_signs: bool, among_numbers: bool = False) -> bool:
    if among_numbers and NOT_REPORTED.fullmatch(cell):
        return True
    return bool(MISSING.fullmatch(cell)) and not (among_signs and canonical_name(cell) == "-")


def _normalise_unit(unit: str) -> str:
    unit = unit.strip()
    return next((usual for usual, spellings in UNITS.items() if re.fullmatch(spellings, unit, re.IGNORECASE)), unit)


def _find_vocabulary(cells: Iterable[str]) -> dict[str, str]:
    """That of sexes, or of yes and no, if it has all these words, or they have both its meanings. Otherwise empty."""
    words = set(map(canonical_name, cells))
    for vocabulary in VOCABULARIES:
        if words and (words <= vocabulary.keys() or len({vocabulary[word] for word in words & vocabulary.keys()}) == 2):
            return vocabulary
    return {}


def normalise_category(cell: str) -> str:
    return _find_vocabulary([cell]).get(canonical_name(cell), canonical_name(cell))


@dataclass(frozen=True)
class CovariateCell:
    case: str  # canonical
    text: str
    place: str
    unit: str  # as its column's heading gives it
    table: Path | None = None
    heading: str = ""
    row: Mapping[str, str] = field(default_factory=dict, compare=False)  # all its cells, by lower-case heading

    @property
    def is_computed(self) -> bool:
        """Whether its row's caveats concern it. A cohort table holds the clinic's own columns beside pasted ones."""
        return "path" not in self.row or bool(COMPUTED.fullmatch(self.heading) or RENAMED_SCORE.search(self.heading))

    def flags(self, heading: str) -> set[str]:
        """Return the words in another cell of its row, in lower case."""
        return set(self.row.get(heading, "").lower().split(VALUE_SEPARATOR)) - {""}


@dataclass(frozen=True)
class CovariateColumn:
    name: str  # as it was asked for
    cells: list[CovariateCell]


def find_covariate_columns(
    names: Sequence[str], tables: Sequence[Path], fallbacks: Sequence[Path] = ()
) -> list[CovariateColumn]:
    """Each from all the tables that have it. `fallbacks` are read only for what none of those has."""
    read: dict[Path, list[TableRecord]] = {}
    fallbacks = [path for path in fallbacks if path.resolve() not in map(Path.resolve, tables)]

    def cells_in(paths: Iterable[Path], name: str) -> list[CovariateCell]:
        for path in paths:
            if path not in read:
                read[path] = _records(path)
        return [cell for path in dict.fromkeys(paths) for cell in _cells(path, read[path], name)]

    columns = [CovariateColumn(name, cells_in(tables, name) or cells_in(fallbacks, name)) for name in names]
    if lacking := [column.name for column in columns if not column.cells]:
        searched = [f"{path}: {describe_columns(list(rows[0].cells) if rows else [])}" for path, rows in read.items()]
        remedy = "Check the names, or give --covariates-from a table that has them and a `case`."
        raise InputError("\n".join([f"No table has the covariates {', '.join(lacking)}. {remedy}", *searched]))
    return columns


def _records(path: Path) -> list[TableRecord]:
    """Of a workbook, the sheet of slides comes first."""
    with suppress(MissingColumnError):
        return read_table(path, ("case", "path"), others=True)
    return read_table(path, ("case",), others=True)


def _cells(path: Path, records: Sequence[TableRecord], name: str) -> list[CovariateCell]:
    if not records or not (heading := _heading(path, records[0].cells.keys(), name)):
        return []
    unit = _split_heading(heading)[1]
    first_records: dict[tuple[str, str], TableRecord] = {}  # a table of patches repeats each value many times
    for record in records:
        cut_off = (
            heading.endswith(VOLUME_SUFFIX) and record.cells.get("truncated") == "yes"
        )  # it would read as restriction
        first_records.setdefault((record.cells["case"], "" if cut_off else record.cells[heading]), record)
    found = []
    for (case, cell), (line, cells) in first_records.items():
        place, row = f"{path.name}, row {line}", {key.lower(): text for key, text in cells.items()}
        found += [
            CovariateCell(
                canonical_name(case), normalise_unicode(text.strip()), place, unit, path, heading.lower(), row
            )
            for text in cell.split(VALUE_SEPARATOR)
        ]
    return found


def _heading(path: Path, headings: Collection[str], name: str) -> str | None:
    """`age` finds `Age`, or else `Age (years)`."""
    fitting = [heading for heading in headings if canonical_name(heading) == canonical_name(name)]
    fitting = fitting or [
        heading for heading in headings if canonical_name(_split_heading(heading)[0]) == canonical_name(name)
    ]
    if len(fitting) > 1:
        raise InputError(
            f"{path}: {name} fits the columns `{'` and `'.join(fitting)}`. Name one in full, or rename it."
        )
    return fitting[0] if fitting else None


def _split_heading(heading: str) -> tuple[str, str]:
    """Its name and its unit."""
    if not (match := WITH_UNIT.fullmatch(heading)):
        return heading, ""
    return match["name"], _normalise_unit(match["bracketed"] or match["after"] or match["percent"] or "")


class Covariate(Settings):
    name: str
    numeric: bool  # if not, its values are categories
    unit: str = ""
    values: dict[str, CovariateValue]  # by case; a missing one is left out


def parse_covariates(
    columns: Sequence[CovariateColumn],
    cases: Collection[str],
    numeric: Mapping[str, bool] | None = None,
    signed: Collection[str] = (),
) -> list[Covariate]:
    """Raises one error that lists every problem. `numeric` and `signed` say, by name, what a model took each for."""
    spelled = {canonical_name(case): case for case in cases}
    covariates, problems = [], []
    for column in columns:
        among_signs = column.name in signed or has_plus_grades(cell.text for cell in column.cells)
        among_numbers = numeric[column.name] if numeric else any(Quantity.parse(cell.text) for cell in column.cells)
        own = [cell for cell in column.cells if cell.case in spelled]
        cells = [cell for cell in own if not is_missing_value(cell.text, among_signs, among_numbers)]
        reader = _ColumnParser(column.name, cells)
        covariates.append(reader.covariate(spelled, numeric[column.name] if numeric else None))
        problems += list(dict.fromkeys(reader.problems))[:MAX_PER_COLUMN]
    raise_if_problems(problems, "The clinical data")
    return covariates


class _ColumnParser:
    """Of one column's filled cells."""

    def __init__(self, name: str, cells: Sequence[CovariateCell]) -> None:
        self.name, self.cells = name, cells
        self.quantities = {cell: quantity for cell in cells if (quantity := Quantity.parse(cell.text))}
        self.problems: list[Message] = []

    def covariate(self, spelled: Mapping[str, str], numeric: bool | None) -> Covariate:
        if numeric is None:
            numeric = self._holds_numbers()
        values: Mapping[CovariateCell, CovariateValue] = self._numbers() if numeric else self._categories()
        by_case = defaultdict(list)
        for cell in values:
            by_case[spelled[cell.case]].append(cell)
        for case, (first, *others) in by_case.items():
            if other := next((cell for cell in others if values[cell] != values[first]), None):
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
            unit=next(iter(self._units().values()), "") if numeric else "",
            values={case: values[cells[0]] for case, cells in sorted(by_case.items())},
        )

    def _holds_numbers(self) -> bool:
        """Return whether half the cells are numbers, or most of the different texts.

        The second keeps one common word, such as `never`, from turning measurements into categories.
        """
        numbers = set(self.quantities.values())
        words = {canonical_name(cell.text) for cell in self.cells if cell not in self.quantities}
        return 2 * len(self.quantities) >= len(self.cells) or len(numbers) > len(words)

    def _complain(self, cell: CovariateCell, cause: str, kind: str = "") -> None:
        """Record a problem of one cell. `kind` is needed if the cause holds the cell's own text."""
        text = f"`{self.name}` is {cell.text[:60]!r}{cause}"
        self.problems.append(Problem(cell.place, text, kind=f"{self.name}: {kind or cause}"))

    def _categories(self) -> dict[CovariateCell, str]:
        for cell in self.cells:
            if cell.text in FAILED_FORMULAS:
                self._complain(cell, ", which a failed formula leaves; give its value, or leave it empty")
        words = [cell.text for cell in self.cells if cell not in self.quantities]
        if vocabulary := _find_vocabulary(words):
            for cell in self.quantities:
                self._complain(cell, f", among words such as {words[0]!r}; write it as they are")
        usual = preferred_spellings(cell.text for cell in self.cells)
        return {cell: vocabulary.get(canonical_name(cell.text), usual[cell.text]) for cell in self.cells}

    def _numbers(self) -> dict[CovariateCell, float]:
        notation, numbers = NumberFormat(self.quantities.values()), {}
        for cell in self.cells:
            if cell not in self.quantities:
                self._complain(cell, ", in a column of numbers; give a number, or leave it empty")
            elif (number := notation.value(self.quantities[cell])) is None:
                self._complain(cell, ", which may be decimals or thousands; drop the mark, or add a fourth decimal")
            else:
                numbers[cell] = number
        self._check_units(numbers)
        self._check_codes(numbers)
        return numbers

    def _units(self) -> dict[CovariateCell, str]:
        return {cell: unit for cell, quantity in self.quantities.items() if (unit := quantity.unit or cell.unit)}

    def _check_units(self, numbers: Mapping[CovariateCell, float]) -> None:
        units = self._units()
        if len(examples := {canonical_name(unit): cell for cell, unit in units.items()}) > 1:
            found = " and ".join(f"{units[cell]} ({cell.place})" for cell in examples.values())
            self.problems.append(f"`{self.name}` is given in {found}; convert it to one unit")
        with_unit = [abs(number) for cell, number in numbers.items() if number and self.quantities[cell].unit]
        bare = {cell: abs(number) for cell, number in numbers.items() if number and not self.quantities[cell].unit}
        if (
            with_unit
            and bare
            and not 1 / SAME_UNIT_WITHIN < median(bare.values()) / median(with_unit) < SAME_UNIT_WITHIN
        ):
            self._complain(next(iter(bare)), ", far from the values that name their unit; give all in one unit")

    def _check_codes(self, numbers: Mapping[CovariateCell, float]) -> None:
        codes = [cell for cell in numbers if MISSING_CODE.fullmatch(cell.text)]
        others = {number for cell, number in numbers.items() if not MISSING_CODE.fullmatch(cell.text)}
        for cell in codes:
            # Negative codes lie close to small values, but no other value is negative then.
            if len(others) > 1 and (is_outlier(numbers[cell], others) or numbers[cell] < 0 < min(others)):
                self._complain(
                    cell,
                    f", like a code for a missing value; leave it empty, or write {cell.text}.0",
                    kind="missing-value code",
                )


def is_outlier(number: float, others: Collection[float]) -> bool:
    margin = FAR_IN_RANGES * (max(others) - min(others))
    return not min(others) - margin <= number <= max(others) + margin
