"""What the names of a container's images say about them."""

import re
from collections.abc import Sequence
from enum import Enum, auto
from pathlib import Path

LABEL_WORD = re.compile(r"(slide)?(label|macro|barcode)s?(image|img)?")
OVERVIEW_WORD = re.compile(r"(slide)?(overview|thumbnail|preview)s?(image|img)?")
MAP_WORD = re.compile(r"(mask|map)(image|img)?")
FILLERS = {"image", "img", "series", "slide", "rgb", "jpg", "jpeg", "png", "tif", "tiff", "ome"}
SOURCE_FILE = re.compile(r".*\.(czi|svs|vsi|ndpi|scn|mrxs|bif|dcm|(qp)?tiff?)(?![a-z])", re.IGNORECASE)


class Named(Enum):
    LABEL = auto()
    OVERVIEW = auto()
    LABEL_OR_SCAN = auto()  # such as "lung_macro", where no other name is more like a scan's
    MAP_OR_SCAN = auto()  # such as "tumour map"
    SCAN = auto()
    NOTHING = auto()


def meanings(names: Sequence[str], container: Path) -> list[Named]:
    own = [_own_words(name, names, container) for name in names]
    of_scans = [words for words in own if not _only_a_kind(words)]
    shared = set.intersection(*of_scans) if of_scans else set()
    return [_meaning(words, shared) for words in own]


def _meaning(words: set[str], shared: set[str]) -> Named:
    if not words:
        return Named.NOTHING
    if _has(LABEL_WORD, words):
        return Named.LABEL if _only_a_kind(words) or _has(LABEL_WORD, words - shared) else Named.LABEL_OR_SCAN
    if _only_a_kind(words) or _has(OVERVIEW_WORD, words - shared):
        return Named.OVERVIEW
    return Named.MAP_OR_SCAN if _has(MAP_WORD, words - shared) else Named.SCAN


def _own_words(name: str, names: Sequence[str], container: Path) -> set[str]:
    """Without the file's name, which Bio-Formats puts first, and which may hold any word."""
    source = SOURCE_FILE.match(name)
    prefix = source[0] if source else container.name.partition(".")[0]
    is_whole_name = name == prefix and sum(other.startswith(prefix) for other in names) == 1
    if is_whole_name or _only_a_kind(_words(prefix)):
        return _words(name)
    return _words(re.sub(rf"^{re.escape(prefix)}(?![a-z])", "", name))


def _words(name: str) -> set[str]:
    return {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\W\d_]+", name)} - FILLERS


def _has(kind: re.Pattern[str], words: set[str]) -> bool:
    return any(kind.fullmatch(word) for word in words)


def _only_a_kind(words: set[str]) -> bool:
    kinds = LABEL_WORD, OVERVIEW_WORD, MAP_WORD
    return bool(words) and all(any(kind.fullmatch(word) for kind in kinds) for word in words)
