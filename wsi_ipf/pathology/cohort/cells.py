"""Clinical values as labs write them: numbers with units, categories, and the many ways to say "missing"."""

import re
import unicodedata
from collections.abc import Iterable
from typing import NamedTuple

from wsi_ipf.core.names import canonical
from wsi_ipf.core.tables import NO_VALUE

MISSING = re.compile(rf"'?[-\u2013\u2014.?/_* ]*|[\[(<]?#?n[./ ]*[adk]\.?[\])>]?|{NO_VALUE.pattern}", re.IGNORECASE)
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


class Quantity(NamedTuple):
    """A number as it is written."""

    digits: str  # with its sign and its points or commas
    exponent: str
    unit: str

    @classmethod
    def of(cls, cell: str) -> "Quantity | None":
        match = QUANTITY.fullmatch(unicodedata.normalize("NFKC", cell).replace("\N{MINUS SIGN}", "-"))
        if not match or len(match["number"]) > MAX_DIGITS:
            return None
        digits = re.sub(r"[ '\u2019]", "", match["number"])
        whole, _, _ = digits.rpartition(_last_mark(digits) or " ")
        if _last_mark(whole) and not IN_THOUSANDS.fullmatch(whole):  # a date, say
            return None
        return cls(digits, match["exponent"] or "", usual_unit(match["unit"] or ""))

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


class Notation:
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


def has_signs(cells: Iterable[str]) -> bool:
    """As a column of antibody tests may, whose `-` is a result."""
    return any(map(PLUSES.fullmatch, cells))


def is_missing(cell: str, among_signs: bool, among_numbers: bool = False) -> bool:
    if among_numbers and NOT_REPORTED.fullmatch(cell):
        return True
    return bool(MISSING.fullmatch(cell)) and not (among_signs and canonical(cell) == "-")


def usual_unit(unit: str) -> str:
    unit = unit.strip()
    return next((usual for usual, spellings in UNITS.items() if re.fullmatch(spellings, unit, re.IGNORECASE)), unit)


def vocabulary_of(cells: Iterable[str]) -> dict[str, str]:
    """That of sexes, or of yes and no, if it has all these words, or they have both its meanings. Otherwise empty."""
    words = set(map(canonical, cells))
    for vocabulary in VOCABULARIES:
        if words and (words <= vocabulary.keys() or len({vocabulary[word] for word in words & vocabulary.keys()}) == 2):
            return vocabulary
    return {}


def usual_word(cell: str) -> str:
    return vocabulary_of([cell]).get(canonical(cell), canonical(cell))
