"""The rules for when two ids, labels, sites, folds or file names are the same."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable

ALPHANUMERIC = r"[^\W_]"
# What may stand between the parts of a name. A hyphen that joins nothing, as in `UIP-`, is a sign and stays.
# So does one that only follows a word, as in `ER- PR+`.
JOINT = rf"(?<={ALPHANUMERIC})(?!-[\s/]+[^\W\d_])[-\s_./#:]+(?={ALPHANUMERIC})|(?<={ALPHANUMERIC})[._]+$"
DECIMAL = r"(?<![\w.])(?P<whole>\d+)[.,](?P<fraction>\d+)(?![\d.])"
PART = re.compile(rf"{DECIMAL}|(?P<number>\d+)|{JOINT}|(?P<sign>\S)")


def canonical_name(name: str) -> str:
    """Equal for names that differ only in letter case, width, leading zeros, a final `.0`, or how parts are joined.

    `P-009`, `p 9` and `P9` are the same. `1-12` and `11-2` are not, nor `IPF?` and `IPF`, nor `UIP+` and `UIP-`.
    """
    parts: list[str] = []
    for part in PART.finditer("".join(map(_plain, unicodedata.normalize("NFKC", name).casefold()))):
        if part["sign"]:
            parts.append(part["sign"])
        elif digits := part["whole"] or part["number"]:
            if parts and parts[-1][-1].isdigit():
                parts.append("-")
            parts.append(digits.lstrip("0") or "0")
            if part["fraction"] and part["fraction"].strip("0"):
                parts.append(f".{part['fraction']}")
    return "".join(parts)


def _plain(character: str) -> str:
    """One form for what keyboards and word processors vary, and nothing for what cannot be seen."""
    category = unicodedata.category(character)
    if category == "Nd":
        return str(unicodedata.digit(character))
    if category == "Pd" or character == "\N{MINUS SIGN}":
        return "-"
    return "" if category == "Cf" else character.replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")


def preferred_spellings(names: Iterable[str]) -> dict[str, str]:
    """Maps `LEEDS` to `Leeds`: each name to the commonest of those that are the same, and then to the shortest."""
    counts = Counter(names)
    usual: dict[str, str] = {}
    ranked = sorted(counts, key=lambda name: (-counts[name], len(name), name))
    return {name: usual.setdefault(canonical_name(name), name) for name in ranked}


def spelling_variants(names: Iterable[str]) -> list[list[str]]:
    """Each group of names that are the same, but are spelled in more than one way."""
    groups = defaultdict(list)
    for name in sorted(set(names)):
        groups[canonical_name(name)].append(name)
    return [group for group in groups.values() if len(group) > 1]


def normalise_unicode(text: str) -> str:
    """One spelling for accented letters, which macOS and Windows store differently."""
    return unicodedata.normalize("NFC", text)


def fold_case(text: str) -> str:
    """The form in which file names are compared, and ids are hashed. `canonical` says which ids are the same."""
    return unicodedata.normalize("NFC", text).casefold()
