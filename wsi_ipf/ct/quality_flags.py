"""The quality flags of a lung mask. Each is a column of `yes` and `no` beside the lung volumes.

They stand apart from `chest.py`, which computes them, so that the command line can word them without the CT packages.
"""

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
MAX_NAMED_SCANS = 5


def format_quality_warnings(rows: Iterable[Mapping[Any, Any]]) -> list[str]:
    """Return a warning for each flag that is set in some row, which names those rows' scans."""
    rows = list(rows)
    warnings = []
    for column, explanation in QUALITY_FLAGS.items():
        scans = sorted({row["scan"] for row in rows if row.get(column) == "yes"})
        if not scans:
            continue
        names = ", ".join(scans[:MAX_NAMED_SCANS])
        if len(scans) > MAX_NAMED_SCANS:
            names += f" and {len(scans) - MAX_NAMED_SCANS} more (see the column {column})"
        warnings.append(f"{names}: {explanation}")
    return warnings
