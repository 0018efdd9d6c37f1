"""Clinical columns, read into one value for each case. Nothing here is fitted, and no label is read."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from statistics import median

from wsi_ipf.core.errors import refuse
from wsi_ipf.core.names import canonical, usual_spellings
from wsi_ipf.core.settings import Settings
from wsi_ipf.core.tables import FAILED_FORMULAS
from wsi_ipf.pathology.cohort.cells import Notation, Quantity, has_signs, is_missing, vocabulary_of
from wsi_ipf.pathology.cohort.columns import Cell, Column

Value = float | str

MISSING_CODE = re.compile(r"-?9{3,}|-99?|-1")
FAR_IN_RANGES = 3  # beyond the other values, in multiples of their range
SAME_UNIT_WITHIN = 5  # a factor between medians
MAX_PER_COLUMN = 10  # problems listed


class Covariate(Settings):
    name: str
    numeric: bool  # if not, its values are categories
    unit: str = ""
    values: dict[str, Value]  # by case; a missing one is left out


def read_covariates(
    columns: Sequence[Column],
    cases: Collection[str],
    numeric: Mapping[str, bool] | None = None,
    signed: Collection[str] = (),
) -> list[Covariate]:
    """Raises one error that lists every problem. `numeric` and `signed` say, by name, what a model took each for."""
    spelled = {canonical(case): case for case in cases}
    covariates, problems = [], []
    for column in columns:
        among_signs = column.name in signed or has_signs(cell.text for cell in column.cells)
        among_numbers = numeric[column.name] if numeric else any(Quantity.of(cell.text) for cell in column.cells)
        own = [cell for cell in column.cells if cell.case in spelled]
        cells = [cell for cell in own if not is_missing(cell.text, among_signs, among_numbers)]
        reader = _Reader(column.name, cells)
        covariates.append(reader.covariate(spelled, numeric[column.name] if numeric else None))
        problems += list(dict.fromkeys(reader.problems))[:MAX_PER_COLUMN]
    refuse(problems, "The clinical data")
    return covariates


class _Reader:
    """Of one column's filled cells."""

    def __init__(self, name: str, cells: Sequence[Cell]) -> None:
        self.name, self.cells = name, cells
        self.quantities = {cell: quantity for cell in cells if (quantity := Quantity.of(cell.text))}
        self.problems: list[str] = []

    def covariate(self, spelled: Mapping[str, str], numeric: bool | None) -> Covariate:
        if numeric is None:
            numeric = self._holds_numbers()
        values: Mapping[Cell, Value] = self._numbers() if numeric else self._categories()
        by_case = defaultdict(list)
        for cell in values:
            by_case[spelled[cell.case]].append(cell)
        for case, (first, *others) in by_case.items():
            if other := next((cell for cell in others if values[cell] != values[first]), None):
                self.problems.append(
                    f"case {case} has two values of `{self.name}`, {first.text} ({first.place}) and {other.text} "
                    f"({other.place}); a case is a patient, so keep one, such as that at the biopsy"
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
        words = {canonical(cell.text) for cell in self.cells if cell not in self.quantities}
        return 2 * len(self.quantities) >= len(self.cells) or len(numbers) > len(words)

    def _complain(self, cell: Cell, cause: str) -> None:
        self.problems.append(f"{cell.place}: `{self.name}` is {cell.text[:60]!r}{cause}")

    def _categories(self) -> dict[Cell, str]:
        for cell in self.cells:
            if cell.text in FAILED_FORMULAS:
                self._complain(cell, ", which a failed formula leaves; give its value, or leave it empty")
        words = [cell.text for cell in self.cells if cell not in self.quantities]
        if vocabulary := vocabulary_of(words):
            for cell in self.quantities:
                self._complain(cell, f", among words such as {words[0]!r}; write it as they are")
        usual = usual_spellings(cell.text for cell in self.cells)
        return {cell: vocabulary.get(canonical(cell.text), usual[cell.text]) for cell in self.cells}

    def _numbers(self) -> dict[Cell, float]:
        notation, numbers = Notation(self.quantities.values()), {}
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

    def _units(self) -> dict[Cell, str]:
        return {cell: unit for cell, quantity in self.quantities.items() if (unit := quantity.unit or cell.unit)}

    def _check_units(self, numbers: Mapping[Cell, float]) -> None:
        units = self._units()
        if len(examples := {canonical(unit): cell for cell, unit in units.items()}) > 1:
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

    def _check_codes(self, numbers: Mapping[Cell, float]) -> None:
        codes = [cell for cell in numbers if MISSING_CODE.fullmatch(cell.text)]
        others = {number for cell, number in numbers.items() if not MISSING_CODE.fullmatch(cell.text)}
        for cell in codes:
            # Negative codes lie close to small values, but no other value is negative then.
            if len(others) > 1 and (is_far(numbers[cell], others) or numbers[cell] < 0 < min(others)):
                self._complain(cell, f", like a code for a missing value; leave it empty, or write {cell.text}.0")


def is_far(number: float, others: Collection[float]) -> bool:
    margin = FAR_IN_RANGES * (max(others) - min(others))
    return not min(others) - margin <= number <= max(others) + margin
