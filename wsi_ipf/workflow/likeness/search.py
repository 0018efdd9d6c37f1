"""Finding near copies among many fingerprints, without comparing every pair.

Landmarks are sorted by their codes, with the bits in several orders: like codes are then neighbours in at least one.
Two fingerprints are laid over each other only if several of their landmarks agree on how.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from wsi_ipf.core.arrays import Floats, Ints, Mask
from wsi_ipf.workflow.likeness.agreement import Agreement, agreement
from wsi_ipf.workflow.likeness.fingerprints import Sketch, is_of_slide
from wsi_ipf.workflow.likeness.landmarks import CODE_BITS, Landmarks, best_of_each, landmarks_of
from wsi_ipf.workflow.likeness.shapes import Shape, placing

ORDERS, KEY_BITS = 24, 32
BIT_ORDERS = [np.random.default_rng(seed).permutation(CODE_BITS)[:KEY_BITS] for seed in range(ORDERS)]
NEIGHBOURS = np.arange(-3, 4)
AT_ONCE = 2**15  # landmarks
MOST_BITS_APART = 14
VOTERS = 6  # the matches of the same two fingerprints with which each is compared at first
LEADS_EACH, SHAPES_EACH = 3, 2  # these bound the work where many images look alike
MOST_SHAPE_DISTANCE = 0.05
MOST_MATCHES = 300
LEAST_SPAN_PX, SLACK_PX, SLACK_SHARE = 3.0, 1.0, 0.3


class Lead(NamedTuple):
    """Two fingerprints that may show the same tissue, and about how the first lies on the second."""

    sought: str
    listed: str
    placing: Floats

    def agreement(self) -> Agreement:
        return agreement(Sketch.read(self.sought), Sketch.read(self.listed), self.placing)


class Catalogue:
    """Fingerprints, arranged for searching."""

    def __init__(self, fingerprints: Iterable[str]) -> None:
        self.fingerprints = sorted(fingerprints)
        self._landmarks = landmarks_of(self.fingerprints)
        self._sorted = [_sorted(keys) for keys in _keys(self._landmarks)]
        self._shapes = {n: Shape.of(Sketch.read(text)) for n, text in enumerate(self.fingerprints) if is_of_slide(text)}

    def leads_for(self, sought: "Catalogue", groups: Ints | None = None) -> Iterator[Lead]:
        """When it is searched for itself, `groups` numbers its fingerprints; those of one group are not compared."""
        yield from self._leads_by_landmarks(sought, groups)
        yield from self._leads_by_shape(sought, groups)

    def _leads_by_shape(self, sought: "Catalogue", groups: Ints | None) -> Iterator[Lead]:
        if not self._shapes:
            return
        numbers, signatures = list(self._shapes), np.array([shape.signature for shape in self._shapes.values()])
        for wanted, shape in sought._shapes.items():
            distance = np.linalg.norm(signatures - shape.signature, axis=1) / np.linalg.norm(shape.signature + 1e-6)
            if groups is not None:
                distance[groups[numbers] == groups[wanted]] = np.inf
            for nearest in np.argsort(distance, kind="stable")[:SHAPES_EACH]:
                if distance[nearest] <= MOST_SHAPE_DISTANCE:
                    for placed in shape.placings_on(self._shapes[numbers[nearest]]):
                        yield Lead(sought.fingerprints[wanted], self.fingerprints[numbers[nearest]], placed)

    def _leads_by_landmarks(self, sought: "Catalogue", groups: Ints | None) -> Iterator[Lead]:
        ours, theirs = self._like_landmarks(sought, groups)
        pair = sought._landmarks.owner[ours] * len(self.fingerprints) + self._landmarks.owner[theirs]
        order = np.argsort(pair, kind="stable")
        pair, ours, theirs = pair[order], ours[order], theirs[order]
        voting = []
        for step in range(1, VOTERS + 1):
            one = np.flatnonzero(pair[:-step] == pair[step:])
            here, there = (
                (sought._landmarks.take(ours[n]), self._landmarks.take(theirs[n])) for n in (one, one + step)
            )
            voting.append(pair[one[_bears_out(*here, *there)]])
        pairs, votes = np.unique(np.concatenate(voting), return_counts=True)
        for chosen in pairs[best_of_each(pairs // max(1, len(self.fingerprints)), votes, LEADS_EACH)]:
            first, last = np.searchsorted(pair, [chosen, chosen + 1])
            matches = slice(first, last, 1 + (last - first) // MOST_MATCHES)
            wanted, found = divmod(chosen, len(self.fingerprints))
            landmarks = sought._landmarks.take(ours[matches]), self._landmarks.take(theirs[matches])
            yield Lead(sought.fingerprints[wanted], self.fingerprints[found], _agreed_placing(*landmarks))

    def _like_landmarks(self, sought: "Catalogue", groups: Ints | None) -> tuple[Ints, Ints]:
        """Pairs of numbers: of a landmark that is sought, and of one that is listed here."""
        count, found = len(self._landmarks.code), [np.empty(0, np.int64)]
        for (keys, order), (sought_keys, sought_order) in zip(self._sorted, sought._sorted, strict=True):
            for start in range(0, len(sought_keys) if count else 0, AT_ONCE):
                numbers = sought_order[start : start + AT_ONCE]
                position = np.searchsorted(keys, sought_keys[start : start + AT_ONCE])
                if sought is self:  # among equal keys, its own place
                    position = np.arange(start, start + len(numbers))
                beside = order.take(position[:, None] + NEIGHBOURS, mode="clip")
                apart = np.bitwise_count(self._landmarks.code.take(beside) ^ sought._landmarks.code[numbers, None])
                alike = np.flatnonzero(apart <= MOST_BITS_APART)
                ours, theirs = numbers[alike // len(NEIGHBOURS)].astype(np.int64), beside.take(alike)
                if groups is not None:
                    foreign = groups[self._landmarks.owner[ours]] != groups[self._landmarks.owner[theirs]]
                    ours, theirs = ours[foreign], theirs[foreign]
                found.append(ours * count + theirs)
        pairs = np.sort(np.concatenate(found))
        return np.divmod(pairs[np.diff(pairs, prepend=-1) > 0], max(1, count))


def _keys(landmarks: Landmarks) -> Iterator[NDArray[np.uint32]]:
    bits = np.unpackbits(landmarks.code.view(np.uint8).reshape(-1, CODE_BITS // 8), axis=1)
    for order in BIT_ORDERS:
        yield np.packbits(bits.take(order, axis=1).ravel()).view(">u4").astype(np.uint32)


def _sorted(keys: NDArray[np.uint32]) -> tuple[NDArray[np.uint32], NDArray[np.uint32]]:
    """The keys in order, and their numbers. Sorting both as one number is fast, and leaves no tie."""
    both = np.sort(keys.astype(np.uint64) << 32 | np.arange(len(keys), dtype=np.uint64))
    return (both >> 32).astype(np.uint32), both.astype(np.uint32)


def _bears_out(ours: Landmarks, theirs: Landmarks, our_other: Landmarks, their_other: Landmarks) -> Mask:
    """Whether a second match lies where the first one says that it should."""
    mirrored = ours.mirrored != theirs.mirrored
    span = (our_other.place - ours.place) / ours.heading
    expected = np.where(mirrored, span.conj(), span) * theirs.heading
    near = np.abs(their_other.place - theirs.place - expected) <= SLACK_PX + SLACK_SHARE * np.abs(expected)
    return near & (np.abs(span) >= LEAST_SPAN_PX) & (mirrored == (our_other.mirrored != their_other.mirrored))


def _agreed_placing(ours: Landmarks, theirs: Landmarks) -> Floats:
    """The shift, turn, zoom and mirroring that most matches agree on, as a 2 x 3 matrix."""
    column = np.arange(len(ours.code))[:, None]
    support = _bears_out(ours.take(column), theirs.take(column), ours, theirs)
    support |= support.T | np.eye(len(column), dtype=bool)
    best = support.sum(axis=1).argmax()
    mirrored = ours.mirrored[best] != theirs.mirrored[best]
    source, target = (ours.place.conj() if mirrored else ours.place)[support[best]], theirs.place[support[best]]
    return placing(*_best_fit(source, target), mirrored)


def _best_fit(source: np.ndarray, target: np.ndarray) -> tuple[complex, complex]:
    """Least squares for target = turn * source + shift, dropping the worst points until the rest fit."""
    while True:
        centred = source - source.mean()
        turn = complex(np.vdot(centred, target) / max(1e-6, np.vdot(centred, centred).real))
        shift = complex(target.mean() - turn * source.mean())
        error = np.abs(turn * source + shift - target)
        if error.max() <= 2 * SLACK_PX or len(source) <= 2:
            return turn, shift
        kept = np.argsort(error)[: max(2, int(0.8 * len(error)))]
        source, target = source[kept], target[kept]
