"""The rules for when two ids, labels, sites, folds or file names are the same, and lists of names in messages."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable

ALPHANUMERIC = r"[^\W_]"
# What may stand between the parts of a name. A hyphen that joins nothing, as in `UIP-`, is a sign and stays.
# So does one that only follows a word, as in `ER- PR+`.
SEPARATOR = rf"(?<={ALPHANUMERIC})(?!-[\s/]+[^\W\d_])[-\s_./#:]+(?={ALPHANUMERIC})|(?<={ALPHANUMERIC})[._]+$"
DECIMAL = r"(?<![\w.])(?P<whole>\d+)[.,](?P<fraction>\d+)(?![\d.])"
NAME_PART = re.compile(rf"{DECIMAL}|(?P<number>\d+)|{SEPARATOR}|(?P<sign>\S)")

MAX_NAMED = 20


def canonical_name(name: str) -> str:
    """Return the form in which ids, labels, sites and folds are compared.

    It ignores letter case, character width, leading zeros, a final `.0`, and the separators between parts.

    `P-009`, `p 9` and `P9` are the same. `1-12` and `11-2` are not, nor `IPF?` and `IPF`, nor `UIP+` and `UIP-`.
    """
    parts: list[str] = []
    folded = unicodedata.normalize("NFKC", name).casefold()
    normalised = "".join(map(_normalise_character, folded))
    for part in NAME_PART.finditer(normalised):
        digits = part["whole"] or part["number"]
        if part["sign"]:
            parts.append(part["sign"])
        elif digits:
            if parts and parts[-1][-1].isdigit():
                parts.append("-")
            parts.append(digits.lstrip("0") or "0")
            if part["fraction"] and part["fraction"].strip("0"):
                parts.append(f".{part['fraction']}")
    return "".join(parts)


def _normalise_character(character: str) -> str:
    """Return one form of a digit, dash or apostrophe, and an empty string for an invisible character."""
    category = unicodedata.category(character)
    if category == "Nd":
        return str(unicodedata.digit(character))
    if category == "Pd" or character == "\N{MINUS SIGN}":
        return "-"
    if category == "Cf":
        return ""
    return character.replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")


def preferred_spellings(names: Iterable[str]) -> dict[str, str]:
    """Map each name to its commonest spelling, such as `LEEDS` to `Leeds`. The shortest wins a tie."""
    counts = Counter(names)
    preferred: dict[str, str] = {}
    ranked = sorted(counts, key=lambda name: (-counts[name], len(name), name))
    return {name: preferred.setdefault(canonical_name(name), name) for name in ranked}


def spelling_variants(names: Iterable[str]) -> list[list[str]]:
    """Return the spellings of each name that is spelled in more than one way."""
    groups = defaultdict(list)
    for name in sorted(set(names)):
        groups[canonical_name(name)].append(name)
    return [group for group in groups.values() if len(group) > 1]


def normalise_unicode(text: str) -> str:
    """Return the text with one encoding of accented letters, which macOS and Windows store differently."""
    return unicodedata.normalize("NFC", text)


def fold_case(text: str) -> str:
    """Return the form in which file names are compared and ids are hashed. To compare ids, use `canonical_name`."""
    return unicodedata.normalize("NFC", text).casefold()


def join_names(names: Iterable[str], most: int = MAX_NAMED, before_last: str = ", ") -> str:
    """Join names into a phrase for a message, which is "none" if there are none.

    Args:
        names: The names, in the order in which to show them.
        most: How many to show. The rest are only counted.
        before_last: The separator before the last name of a complete list, such as " and ".

    Example:
        >>> join_names("abcde", most=3)
        'a, b, c and 2 more'
    """
    names = list(names)
    if len(names) > most:
        return f"{', '.join(names[:most])} and {len(names) - most:,} more"
    parts = [", ".join(names[:-1]), *names[-1:]]
    return before_last.join(filter(None, parts)) or "none"
