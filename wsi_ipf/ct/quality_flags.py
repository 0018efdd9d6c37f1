"""Quality flags of a lung mask. Each is a column of `yes` and `no` beside the lung volumes."""

from collections.abc import Iterable, Mapping
from typing import Any

QUALITY_FLAGS = {
    "truncated": "The lungs are truncated: the scan cuts them off, so the volumes are not those of whole lungs.",
    "mask_in_doubt": (
        "The mask is in doubt: it leaves out what may be consolidation, a mass or fluid on the pleura, or much of one "
        "lung; or the heart is on the right, so the header may have the sides mirrored. Look at its picture, and give "
        "your own mask if lung is left out."
    ),
}
NAMED_SCANS = 5


def format_quality_warnings(rows: Iterable[Mapping[Any, Any]]) -> list[str]:
    """A sentence for each caveat that applies, with the scans that it applies to."""
    rows, sentences = list(rows), []
    for column, sentence in QUALITY_FLAGS.items():
        if scans := sorted({row["scan"] for row in rows if row.get(column) == "yes"}):
            more = f" and {len(scans) - NAMED_SCANS} more (see the column {column})" if len(scans) > NAMED_SCANS else ""
            sentences.append(f"{', '.join(scans[:NAMED_SCANS])}{more}: {sentence}")
    return sentences
