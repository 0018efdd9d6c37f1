"""Finding near duplicates: candidate pairs by keypoints and tissue shape, verified by registering the two images."""

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from wsi_ipf.core.arrays import Floats, Ints, Mask
from wsi_ipf.workflow.near_duplicates.fingerprints import (
    CLEAR_LEVEL,
    FAINT_LEVEL,
    FINGERPRINT_BLUR,
    FingerprintImage,
    GreyImage,
    gaussian_blur,
    is_slide_fingerprint,
)
from wsi_ipf.workflow.near_duplicates.keypoints import (
    DESCRIPTOR_BITS,
    FingerprintKeypoints,
    detect_keypoints,
    top_k_per_group,
)

ORDERS, KEY_BITS = 24, 32
BIT_ORDERS = [np.random.default_rng(seed).permutation(DESCRIPTOR_BITS)[:KEY_BITS] for seed in range(ORDERS)]
NEIGHBOURS = np.arange(-3, 4)
AT_ONCE = 2**15  # landmarks
MOST_BITS_APART = 14
VOTERS = 6  # the matches of the same two fingerprints with which each is compared at first
CANDIDATES_PER_QUERY, SHAPES_EACH = 3, 2  # these bound the work where many images look alike
MOST_SHAPE_DISTANCE = 0.05
MOST_MATCHES = 300
LEAST_SPAN_PX, SLACK_PX, SLACK_SHARE = 3.0, 1.0, 0.3

MOMENTS = ((1, 1), (2, 0), (2, 1), (3, 0), (2, 2), (3, 1), (4, 0))

MIN_PATCH_CORRELATION, MIN_SLIDE_CORRELATION = (
    0.7,
    0.6,
)  # the least of a copy; chance comes closer on a patch's few pixels
MOST_CONFLICT = 0.2
LEAST_OVERLAP = 0.35  # of the texture of the image that has less
AMPLE_PX = 700  # chance agrees better on fewer pixels than these, so that counts for less
HOPELESS = 0.1  # a correlation that no refinement brings up to a copy's
SMOOTHING_PX = 0.4  # of detail that resampling does not keep
DIRECTIONS = np.array([(math.cos(angle), math.sin(angle)) for angle in np.arange(8) * math.pi / 8], np.float32)
DETAIL_PX = 1.2
EDGE_COHERENCE = 0.6
REFINEMENT = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 10, 1e-3)


class PairSimilarity(NamedTuple):
    is_copy: bool = False
    correlation: float = 0.0  # the correlation of the textures where they overlap
    conflict: float = 0.0  # of slides that are alike: the share of the outline that the other has elsewhere


class CandidatePair(NamedTuple):
    """Two fingerprints that may show the same tissue, and about how the first lies on the second."""

    query: str
    indexed: str
    transform: Floats

    def compare(self) -> PairSimilarity:
        return compare_fingerprints(
            FingerprintImage.read(self.query), FingerprintImage.read(self.indexed), self.transform
        )


class FingerprintIndex:
    """Fingerprints, arranged for searching."""

    def __init__(self, fingerprints: Iterable[str]) -> None:
        self.fingerprints = sorted(fingerprints)
        self._keypoints = detect_keypoints(self.fingerprints)
        self._sorted = [_sorted(keys) for keys in _keys(self._keypoints)]
        self._shapes = {
            n: TissueShape.from_image(FingerprintImage.read(text))
            for n, text in enumerate(self.fingerprints)
            if is_slide_fingerprint(text)
        }

    def find_candidates(self, sought: "FingerprintIndex", groups: Ints | None = None) -> Iterator[CandidatePair]:
        """When it is searched for itself, `groups` numbers its fingerprints; those of one group are not compared."""
        yield from self._leads_by_landmarks(sought, groups)
        yield from self._leads_by_shape(sought, groups)

    def _leads_by_shape(self, sought: "FingerprintIndex", groups: Ints | None) -> Iterator[CandidatePair]:
        if not self._shapes:
            return
        numbers, signatures = list(self._shapes), np.array([shape.signature for shape in self._shapes.values()])
        for wanted, shape in sought._shapes.items():
            distance = np.linalg.norm(signatures - shape.signature, axis=1) / np.linalg.norm(shape.signature + 1e-6)
            if groups is not None:
                distance[groups[numbers] == groups[wanted]] = np.inf
            for nearest in np.argsort(distance, kind="stable")[:SHAPES_EACH]:
                if distance[nearest] <= MOST_SHAPE_DISTANCE:
                    for placed in shape.transforms_onto(self._shapes[numbers[nearest]]):
                        yield CandidatePair(sought.fingerprints[wanted], self.fingerprints[numbers[nearest]], placed)

    def _leads_by_landmarks(self, sought: "FingerprintIndex", groups: Ints | None) -> Iterator[CandidatePair]:
        ours, theirs = self._like_landmarks(sought, groups)
        pair = sought._keypoints.owner[ours] * len(self.fingerprints) + self._keypoints.owner[theirs]
        order = np.argsort(pair, kind="stable")
        pair, ours, theirs = pair[order], ours[order], theirs[order]
        voting = []
        for step in range(1, VOTERS + 1):
            one = np.flatnonzero(pair[:-step] == pair[step:])
            here, there = (
                (sought._keypoints.take(ours[n]), self._keypoints.take(theirs[n])) for n in (one, one + step)
            )
            voting.append(pair[one[_bears_out(*here, *there)]])
        pairs, votes = np.unique(np.concatenate(voting), return_counts=True)
        for chosen in pairs[top_k_per_group(pairs // max(1, len(self.fingerprints)), votes, CANDIDATES_PER_QUERY)]:
            first, last = np.searchsorted(pair, [chosen, chosen + 1])
            matches = slice(first, last, 1 + (last - first) // MOST_MATCHES)
            wanted, found = divmod(chosen, len(self.fingerprints))
            landmarks = sought._keypoints.take(ours[matches]), self._keypoints.take(theirs[matches])
            yield CandidatePair(sought.fingerprints[wanted], self.fingerprints[found], _agreed_placing(*landmarks))

    def _like_landmarks(self, sought: "FingerprintIndex", groups: Ints | None) -> tuple[Ints, Ints]:
        """Pairs of numbers: of a landmark that is sought, and of one that is listed here."""
        count, found = len(self._keypoints.descriptor), [np.empty(0, np.int64)]
        for (keys, order), (sought_keys, sought_order) in zip(self._sorted, sought._sorted, strict=True):
            for start in range(0, len(sought_keys) if count else 0, AT_ONCE):
                numbers = sought_order[start : start + AT_ONCE]
                position = np.searchsorted(keys, sought_keys[start : start + AT_ONCE])
                if sought is self:  # among equal keys, its own place
                    position = np.arange(start, start + len(numbers))
                beside = order.take(position[:, None] + NEIGHBOURS, mode="clip")
                apart = np.bitwise_count(
                    self._keypoints.descriptor.take(beside) ^ sought._keypoints.descriptor[numbers, None]
                )
                alike = np.flatnonzero(apart <= MOST_BITS_APART)
                ours, theirs = numbers[alike // len(NEIGHBOURS)].astype(np.int64), beside.take(alike)
                if groups is not None:
                    foreign = groups[self._keypoints.owner[ours]] != groups[self._keypoints.owner[theirs]]
                    ours, theirs = ours[foreign], theirs[foreign]
                found.append(ours * count + theirs)
        pairs = np.sort(np.concatenate(found))
        return np.divmod(pairs[np.diff(pairs, prepend=-1) > 0], max(1, count))


def _keys(landmarks: FingerprintKeypoints) -> Iterator[NDArray[np.uint32]]:
    bits = np.unpackbits(landmarks.descriptor.view(np.uint8).reshape(-1, DESCRIPTOR_BITS // 8), axis=1)
    for order in BIT_ORDERS:
        yield np.packbits(bits.take(order, axis=1).ravel()).view(">u4").astype(np.uint32)


def _sorted(keys: NDArray[np.uint32]) -> tuple[NDArray[np.uint32], NDArray[np.uint32]]:
    """The keys in order, and their numbers. Sorting both as one number is fast, and leaves no tie."""
    both = np.sort(keys.astype(np.uint64) << 32 | np.arange(len(keys), dtype=np.uint64))
    return (both >> 32).astype(np.uint32), both.astype(np.uint32)


def _bears_out(
    ours: FingerprintKeypoints,
    theirs: FingerprintKeypoints,
    our_other: FingerprintKeypoints,
    their_other: FingerprintKeypoints,
) -> Mask:
    """Whether a second match lies where the first one says that it should."""
    mirrored = ours.mirrored != theirs.mirrored
    span = (our_other.position - ours.position) / ours.orientation
    expected = np.where(mirrored, span.conj(), span) * theirs.orientation
    near = np.abs(their_other.position - theirs.position - expected) <= SLACK_PX + SLACK_SHARE * np.abs(expected)
    return near & (np.abs(span) >= LEAST_SPAN_PX) & (mirrored == (our_other.mirrored != their_other.mirrored))


def _agreed_placing(ours: FingerprintKeypoints, theirs: FingerprintKeypoints) -> Floats:
    """The shift, turn, zoom and mirroring that most matches agree on, as a 2 x 3 matrix."""
    column = np.arange(len(ours.descriptor))[:, None]
    support = _bears_out(ours.take(column), theirs.take(column), ours, theirs)
    support |= support.T | np.eye(len(column), dtype=bool)
    best = support.sum(axis=1).argmax()
    mirrored = ours.mirrored[best] != theirs.mirrored[best]
    source, target = (
        (ours.position.conj() if mirrored else ours.position)[support[best]],
        theirs.position[support[best]],
    )
    return similarity_transform(*_best_fit(source, target), mirrored)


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


class TissueShape(NamedTuple):
    centre: complex
    axis: complex  # the longest, in either direction; as long as the tissue is large
    signature: Floats  # moments, which no shift, turn, zoom or mirroring changes

    @classmethod
    def from_image(cls, sketch: FingerprintImage) -> "TissueShape":
        y, x = np.nonzero(sketch.tissue())
        points = x + 1j * y if len(x) else np.zeros(1, complex)
        size = math.sqrt(len(points))
        z = (points - points.mean()) / size
        signature = np.abs([np.mean(z**p * z.conj() ** q) for p, q in MOMENTS])
        return cls(points.mean(), size * np.exp(0.5j * np.angle(np.mean(z**2))), signature)

    def transforms_onto(self, other: "TissueShape") -> Iterator[Floats]:
        for mirrored in (False, True):
            centre, axis = (self.centre.conjugate(), self.axis.conjugate()) if mirrored else (self.centre, self.axis)
            for turn in (other.axis / axis, -other.axis / axis):
                yield similarity_transform(turn, other.centre - turn * centre, mirrored)


def similarity_transform(turn: complex, shift: complex, mirrored: bool) -> Floats:
    """The 2 x 3 matrix of z -> turn * z + shift, where z is first mirrored if need be."""
    down = -1j * turn if mirrored else 1j * turn
    return np.array([[turn.real, down.real, shift.real], [turn.imag, down.imag, shift.imag]], np.float64)


def compare_fingerprints(first: FingerprintImage, second: FingerprintImage, transform: Floats) -> PairSimilarity:
    """`placing` is a 2 x 3 matrix that takes a point of the first to about its place in the second."""
    zoom = math.sqrt(abs(np.linalg.det(transform[:, :2])))
    if first.is_slide != second.is_slide or not 0.25 < zoom < 4:
        return PairSimilarity()
    if zoom < 1:  # the coarser one sets the scale
        first, second, transform, zoom = second, first, np.asarray(cv2.invertAffineTransform(transform)), 1 / zoom
    fixed, moving = gaussian_blur(first.texture(), SMOOTHING_PX), gaussian_blur(second.texture(), SMOOTHING_PX * zoom)
    if (rough := _gradient_correlation(fixed, moving, transform)) < HOPELESS:
        return PairSimilarity(False, rough)
    with suppress(cv2.error):  # it did not converge, so the rough placing stands
        start = transform.astype(np.float32)
        no_mask: Any = None  # OpenCV's stubs allow None only without the last argument
        transform = np.asarray(cv2.findTransformECC(fixed, moving, start, cv2.MOTION_AFFINE, REFINEMENT, no_mask, 1)[1])
    likeness = _gradient_correlation(fixed, moving, transform)
    if not first.is_slide:
        return PairSimilarity(likeness >= MIN_PATCH_CORRELATION, likeness)
    if likeness < MIN_SLIDE_CORRELATION:
        return PairSimilarity(False, likeness)
    conflict = _conflict(first, second, transform, zoom)
    return PairSimilarity(conflict <= MOST_CONFLICT, likeness, conflict)


def _gradient_correlation(fixed: GreyImage, moving: GreyImage, transform: Floats) -> float:
    moved = _placed(moving, transform, fixed, cv2.INTER_CUBIC)
    shared = _inner(_textured(fixed) & _textured(moved) & _frame(moving, transform, fixed))
    area, moving_area = np.count_nonzero(shared), np.count_nonzero(_textured(moving))
    smaller = min(np.count_nonzero(_textured(fixed)), moving_area / max(1e-6, abs(np.linalg.det(transform[:, :2]))))
    if area <= LEAST_OVERLAP * smaller:
        return 0.0
    slopes = _gradients(fixed), _gradients(moved)
    # Any two edges agree across their length. So plain edges are left out, and the worst direction counts.
    shared &= ~(_on_edge(*slopes[0]) & _on_edge(*slopes[1]))
    ours, theirs = (DIRECTIONS @ np.stack([across[shared], down[shared]]) for across, down in slopes)
    scale = np.linalg.norm(ours, axis=1) * np.linalg.norm(theirs, axis=1)
    correlation = float(((ours * theirs).sum(axis=1) / (scale + 1e-6)).min())
    return math.tanh(math.atanh(0.999 * correlation) * math.sqrt(min(1, np.count_nonzero(shared) / AMPLE_PX)))


def _gradients(picture: GreyImage) -> tuple[GreyImage, GreyImage]:
    detail = picture - gaussian_blur(picture, DETAIL_PX)  # round glands look alike, but their cells do not
    return np.asarray(cv2.Sobel(detail, -1, 1, 0)), np.asarray(cv2.Sobel(detail, -1, 0, 1))


def _on_edge(across: GreyImage, down: GreyImage) -> Mask:
    """Where the slopes nearby all run one way."""
    xx, yy, xy = (gaussian_blur(product, DETAIL_PX) for product in (across * across, down * down, across * down))
    return np.hypot(xx - yy, 2 * xy) > EDGE_COHERENCE * (xx + yy)


def _conflict(first: FingerprintImage, second: FingerprintImage, transform: Floats, zoom: float) -> float:
    """Judged by the outline that fares better, as one scan may lack a piece, or have gained a pen mark."""
    pair = (
        first,
        FingerprintImage(True, _placed(_coarsened(second.levels, zoom), transform, first.levels, cv2.INTER_CUBIC)),
    )
    frame = _frame(second.levels, transform, first.levels)
    clear = [sketch.levels >= CLEAR_LEVEL for sketch in pair]
    bare = [sketch.levels < FAINT_LEVEL for sketch in pair]
    disputed = _grown(((clear[0] & bare[1]) | (clear[1] & bare[0])) & frame, 2)
    outlines = [_outline(sketch.tissue()) & _inner(frame) for sketch in pair]
    return min(float(disputed[outline].mean()) if outline.any() else 0.0 for outline in outlines)


def _coarsened(levels: GreyImage, zoom: float) -> GreyImage:
    """As sharp as it would be in a fingerprint with pixels `zoom` times as large."""
    return gaussian_blur(levels, 0.01 + FINGERPRINT_BLUR * math.sqrt(max(0, zoom**2 - 1)))


def _outline(tissue: Mask) -> Mask:
    contours, _ = cv2.findContours(tissue.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)
    return np.asarray(cv2.drawContours(np.zeros(tissue.shape, np.uint8), contours, -1, (1,))) > 0


def _textured(texture: GreyImage) -> Mask:
    return np.asarray(cv2.blur(np.abs(texture), (3, 3))) > 0.1


def _grown(mask: Mask, reach: int) -> Mask:
    return np.asarray(cv2.dilate(mask.view(np.uint8), np.ones((2 * reach + 1,) * 2, np.uint8))) > 0


def _inner(mask: Mask) -> Mask:
    return np.asarray(cv2.erode(mask.view(np.uint8), np.ones((3, 3), np.uint8), borderValue=(0,))) > 0


def _frame(picture: GreyImage, transform: Floats, onto: GreyImage) -> Mask:
    return _placed(np.ones_like(picture), transform, onto) > 0.99


def _placed(picture: GreyImage, transform: Floats, onto: GreyImage, method: int = cv2.INTER_LINEAR) -> GreyImage:
    return np.asarray(cv2.warpAffine(picture, transform, onto.shape[::-1], flags=method | cv2.WARP_INVERSE_MAP))
