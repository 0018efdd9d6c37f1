"""Recognising a slide's features after they were computed again, when rounding has changed every digit.

A sketch is a random projection of a few rows, and a file has two. One holds evenly spaced rows, and recognises a file
of the same patches. The other holds the most extreme rows, which mostly stay the same when patches are added, dropped
or put in another order.
"""

import base64
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property, lru_cache
from itertools import chain
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from wsi_ipf.core.arrays import Floats

if TYPE_CHECKING:
    from scipy.spatial import KDTree

MIN_ROWS = 4  # to make a sketch, and for two sketches of extreme rows to share

SPACED_ROWS = 32
SPACED_DIRECTIONS = 8
SPACED_TOLERANCE = 0.1  # of the spread among the slide's own patches; two slides lie 1.4 apart or more

EXTREMES_PREFIX = "extremes"
EXTREME_ROWS = 64
EXTREME_DIRECTIONS = 16
# A share of the distance to the nearest other patch of the same slide. Blank patches, which any two slides have, lie
# so close to each other that they match nothing.
EXTREME_TOLERANCE = 0.2
ROW_SEPARATION = 1e6  # far beyond the values of any encoder's features

Rows = NDArray[np.float32]


def sketch_features(features: Rows) -> frozenset[str]:
    """Return the two sketches of an N x width array of features, or none if it has too few rows."""
    count, width = features.shape
    if count < MIN_ROWS:
        return frozenset()
    rows = features[np.linspace(0, count - 1, min(count, SPACED_ROWS)).astype(int)]
    directions = np.random.RandomState(0).standard_normal((width, SPACED_DIRECTIONS))  # its stream never changes
    spaced = _encode(rows @ directions)
    extremes = _encode(_project_extreme_rows(features))
    return frozenset({f"{count}x{width}:{spaced}", f"{EXTREMES_PREFIX}{width}:{extremes}"})


def _project_extreme_rows(features: Rows) -> Rows:
    """Project the rows that lie furthest along some directions. A last column is the distance to the nearest row."""
    directions = np.random.RandomState(1).standard_normal((features.shape[1], EXTREME_ROWS // 2 + EXTREME_DIRECTIONS))
    scores, projected = np.split(features @ directions.astype(np.float32), [EXTREME_ROWS // 2], axis=1)
    extreme_rows = projected[np.concatenate([scores.argmax(0), scores.argmin(0)])]
    nearest = [np.partition(np.linalg.norm(projected - row, axis=1), 1)[1] for row in extreme_rows]
    return np.column_stack([extreme_rows, nearest])


def match_sketches(queries: Iterable[str], indexed: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Yield each pair of a query and an indexed sketch that show the same features."""
    indexes = _index_by_shape(frozenset(indexed))
    for sketch in queries:
        if index := indexes.get(_shape_of(sketch)):
            yield from ((sketch, other) for other in index.find_matches(sketch))


class SketchIndex:
    """A search index over sketches of one shape.

    A sketch has a few points, and can match only the sketches that have a point near one of its own. A k-d tree finds
    those, so that no other is compared.
    """

    def __init__(self, sketches: list[str]) -> None:
        self._sketches = sketches

    @cached_property
    def _tree(self) -> "KDTree":
        from scipy.spatial import KDTree

        points = np.concatenate([_search_points(sketch)[0] for sketch in self._sketches])
        return KDTree(points, leafsize=32, balanced_tree=False)  # twice as fast to search as the default

    def find_matches(self, sketch: str) -> list[str]:
        """Return the indexed sketches that show the same features as this one."""
        points, radii = _search_points(sketch)
        near_points = chain.from_iterable(self._tree.query_ball_point(points, radii))
        candidates = [self._sketches[index] for index in sorted({point // len(points) for point in near_points})]
        if not candidates:
            return []
        match = _match_extreme_rows if sketch.startswith(EXTREMES_PREFIX) else _match_spaced_rows
        return [candidates[index] for index in match(_decode(sketch), np.stack(list(map(_decode, candidates))))]


@lru_cache(maxsize=1)  # every case is compared with the same training cases
def _index_by_shape(sketches: frozenset[str]) -> dict[str, SketchIndex]:
    by_shape = defaultdict(list)
    for sketch in sorted(sketches):
        by_shape[_shape_of(sketch)].append(sketch)
    return {shape: SketchIndex(members) for shape, members in by_shape.items()}


def _shape_of(sketch: str) -> str:
    return sketch.partition(":")[0]


def _search_points(sketch: str) -> tuple[Floats, Floats]:
    """Return a sketch's points, and a radius for each. A sketch that matches it has a point within one of them."""
    rows = np.nan_to_num(_decode(sketch)).astype(np.float64)
    if not sketch.startswith(EXTREMES_PREFIX):  # rows that are close together have close means
        radius = SPACED_TOLERANCE * np.linalg.norm(rows - rows.mean(0)) / np.sqrt(len(rows))
        return rows.mean(0, keepdims=True), np.array([radius])
    # A row is compared only with the same row of other sketches, so a last coordinate keeps the rows apart.
    row_offsets = ROW_SEPARATION * np.arange(len(rows))
    return np.column_stack([rows[:, :-1], row_offsets]), EXTREME_TOLERANCE * rows[:, -1]


def _match_spaced_rows(sketch: Rows, others: Rows) -> list[int]:
    """Return the indices of the other sketches whose rows, taken together, are close to this one's."""
    tolerance = SPACED_TOLERANCE * np.linalg.norm(sketch - sketch.mean(0))
    return np.flatnonzero(np.linalg.norm(others - sketch, axis=(1, 2)) < tolerance).tolist()


def _match_extreme_rows(sketch: Rows, others: Rows) -> list[int]:
    """Return the indices of the other sketches that share at least `MIN_ROWS` extreme rows with this one."""
    tolerance = EXTREME_TOLERANCE * np.minimum(others[..., -1], sketch[:, -1])
    is_same = np.linalg.norm(others[..., :-1] - sketch[:, :-1], axis=2) < tolerance
    candidates = np.flatnonzero(is_same.sum(1) >= MIN_ROWS).tolist()
    # One odd patch is the extreme of many directions, and counts once.
    return [index for index in candidates if len(np.unique(sketch[is_same[index]], axis=0)) >= MIN_ROWS]


def _encode(values: NDArray[np.floating]) -> str:
    return base64.b64encode(values.astype("<f4").tobytes()).decode()


def _decode(sketch: str) -> Rows:
    shape, _, encoded = sketch.partition(":")
    columns = EXTREME_DIRECTIONS + 1 if shape.startswith(EXTREMES_PREFIX) else SPACED_DIRECTIONS
    return np.frombuffer(base64.b64decode(encoded), "<f4").reshape(-1, columns)
