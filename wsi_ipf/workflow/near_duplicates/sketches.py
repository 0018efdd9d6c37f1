"""Recognising a slide's features after they were computed again, when rounding has changed every digit.

A file has two sketches. One holds evenly spaced rows, and knows a file of the same patches. The other holds the most
extreme rows, which mostly stay the same when patches are added, dropped or put in another order.
"""

import base64
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

ROWS, DIRECTIONS, LEAST_ROWS = 32, 8, 4
SAME_WITHIN = 0.1  # of the spread among the slide's own patches; two slides lie 1.4 apart or more
EXTREMES_PREFIX, EXTREME_ROWS, EXTREME_DIRECTIONS = "extremes", 64, 16
# Of the distance to the nearest other patch of the same slide. Blank patches, which any two slides have, lie so
# close to each other that they match nothing.
SAME_ROW_WITHIN = 0.2

Rows = NDArray[np.float32]


def sketch_features(features: Rows) -> frozenset[str]:
    """Return some rows, seen along a few fixed directions. Too few rows give no sketch."""
    count, width = features.shape
    if count < LEAST_ROWS:
        return frozenset()
    rows = features[np.linspace(0, count - 1, min(count, ROWS)).astype(int)]
    spaced = rows @ np.random.RandomState(0).standard_normal((width, DIRECTIONS))  # its stream never changes
    return frozenset(
        {f"{count}x{width}:{_encoded(spaced)}", f"{EXTREMES_PREFIX}{width}:{_encoded(_extremes(features))}"}
    )


def _extremes(features: Rows) -> Rows:
    """Return the row that lies furthest along each of some directions, and last its distance to its nearest row."""
    directions = np.random.RandomState(1).standard_normal((features.shape[1], EXTREME_ROWS // 2 + EXTREME_DIRECTIONS))
    along, seen = np.split(features @ directions.astype(np.float32), [EXTREME_ROWS // 2], axis=1)
    chosen = seen[np.concatenate([along.argmax(0), along.argmin(0)])]
    nearest = [np.partition(np.linalg.norm(seen - row, axis=1), 1)[1] for row in chosen]
    return np.column_stack([chosen, nearest])


def match_sketches(sought: Iterable[str], listed: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Yield the pairs that show the same features."""
    by_shape = defaultdict(list)
    for sketch in listed:
        by_shape[sketch.partition(":")[0]].append(sketch)
    stacks: dict[str, Rows] = {}
    for sketch in sought:
        shape = sketch.partition(":")[0]
        if not (others := by_shape[shape]):
            continue
        if shape not in stacks:
            stacks[shape] = np.stack([_values(other) for other in others])
        matching = _sharing_extremes if shape.startswith(EXTREMES_PREFIX) else _with_the_same_rows
        yield from ((sketch, others[number]) for number in matching(_values(sketch), stacks[shape]))


def _with_the_same_rows(sketch: Rows, others: Rows) -> list[int]:
    reach = SAME_WITHIN * np.linalg.norm(sketch - sketch.mean(0))
    return np.flatnonzero(np.linalg.norm(others - sketch, axis=(1, 2)) < reach).tolist()


def _sharing_extremes(sketch: Rows, others: Rows) -> list[int]:
    reach = SAME_ROW_WITHIN * np.minimum(others[..., -1], sketch[:, -1])
    is_same = np.linalg.norm(others[..., :-1] - sketch[:, :-1], axis=2) < reach
    candidates = np.flatnonzero(is_same.sum(1) >= LEAST_ROWS).tolist()
    # One odd patch is the extreme of many directions, and counts once.
    return [number for number in candidates if len(np.unique(sketch[is_same[number]], axis=0)) >= LEAST_ROWS]


def _encoded(values: NDArray[np.floating]) -> str:
    return base64.b64encode(values.astype("<f4").tobytes()).decode()


@lru_cache(maxsize=4096)  # every case is compared with the same training cases
def _values(sketch: str) -> Rows:
    shape, _, encoded = sketch.partition(":")
    columns = EXTREME_DIRECTIONS + 1 if shape.startswith(EXTREMES_PREFIX) else DIRECTIONS
    return np.frombuffer(base64.b64decode(encoded), "<f4").reshape(-1, columns)
