"""Finding near duplicates among many fingerprints, without comparing every pair.

Two fingerprints become a candidate pair if several matches of their keypoints agree on a transform, or if their tissue
has the same shape. Only candidates are registered and compared.
"""

import math
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import cv2
import numpy as np

from wsi_ipf.core.arrays import Floats, Ints, Mask
from wsi_ipf.workflow.near_duplicates.descriptors import DescriptorIndex
from wsi_ipf.workflow.near_duplicates.fingerprints import (
    CLEAR_LEVEL,
    FAINT_LEVEL,
    FINGERPRINT_BLUR,
    FingerprintImage,
    GreyImage,
    dilate_square,
    erode_square,
    gaussian_blur,
    is_slide_fingerprint,
)
from wsi_ipf.workflow.near_duplicates.keypoints import (
    BATCH_SIZE,
    FingerprintKeypoints,
    detect_keypoints,
    top_k_per_group,
)

QUERIES_PER_BLOCK = 8 * BATCH_SIZE  # the matches of only so many are held at a time

# Choosing candidates. The two limits for a query bound the work where many images look alike.
CANDIDATES_PER_QUERY = 3
SHAPES_PER_QUERY = 2
MAX_SHAPE_DISTANCE = 0.05
SHAPE_MOMENTS = ((1, 1), (2, 0), (2, 1), (3, 0), (2, 2), (3, 1), (4, 0))
VOTERS = 6  # the matches of the same two fingerprints with which each match is compared at first
MAX_MATCHES = 300
MIN_SPAN_PX = 3.0  # matches that lie closer together confirm nothing
TOLERANCE_PX = 1.0
TOLERANCE_SHARE = 0.3  # of the distance between two matches

# Verifying a candidate.
MIN_PATCH_CORRELATION = 0.7  # higher than a slide's, as chance comes closer on a patch's few pixels
MIN_SLIDE_CORRELATION = 0.6
MIN_CORRELATION_TO_REFINE = 0.1  # no refinement brings a lower one up to a copy's
MAX_CONFLICT = 0.2
MIN_OVERLAP = 0.35  # of the texture of the image that has less
FULL_WEIGHT_PX = 700  # chance agrees better on fewer pixels than these, so that counts for less
SMOOTHING_PX = 0.4  # removes the detail that resampling does not keep
DETAIL_PX = 1.2
EDGE_COHERENCE = 0.6
DIRECTIONS = np.array([(math.cos(angle), math.sin(angle)) for angle in np.arange(8) * math.pi / 8], np.float32)
ECC_CRITERIA = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 10, 1e-3)


class PairSimilarity(NamedTuple):
    """The result of comparing two fingerprints."""

    is_copy: bool = False
    correlation: float = 0.0  # the correlation of the textures where they overlap
    conflict: float = 0.0  # of slides that are alike: the share of the outline that the other has elsewhere


class CandidatePair(NamedTuple):
    """Two fingerprints that may show the same tissue, with a rough transform from the first to the second."""

    query: str
    indexed: str
    transform: Floats  # 2 x 3

    def compare(self) -> PairSimilarity:
        """Register the two fingerprints, and decide whether one is a copy of the other."""
        return compare_fingerprints(
            FingerprintImage.read(self.query), FingerprintImage.read(self.indexed), self.transform
        )


class FingerprintIndex:
    """A search index over fingerprints.

    Attributes:
        fingerprints: The indexed fingerprints, sorted.
    """

    def __init__(self, fingerprints: Iterable[str]) -> None:
        self.fingerprints = sorted(fingerprints)
        self._keypoints = detect_keypoints(self.fingerprints)
        self._shapes = {
            index: TissueShape.from_image(FingerprintImage.read(fingerprint))
            for index, fingerprint in enumerate(self.fingerprints)
            if is_slide_fingerprint(fingerprint)
        }

    @cached_property
    def _descriptors(self) -> DescriptorIndex:
        """The sorted descriptors, which an index that only holds queries never needs."""
        return DescriptorIndex(self._keypoints.descriptor)

    def find_candidates(self, queries: "FingerprintIndex", groups: Ints | None = None) -> Iterator[CandidatePair]:
        """Yield the pairs of a query and an indexed fingerprint that are worth comparing.

        Args:
            queries: The fingerprints to look for. It may be this index itself.
            groups: For a search of itself, the group of each fingerprint. Those of one group are not paired.
        """
        # Keypoints come batch by batch, so those of a block of whole batches lie together.
        ends = np.bincount(queries._keypoints.owner // QUERIES_PER_BLOCK).cumsum().tolist()
        for start, stop in pairwise([0, *ends]):
            yield from self._candidates_by_keypoints(queries, range(start, stop), groups)
        yield from self._candidates_by_shape(queries, groups)

    def _candidates_by_keypoints(
        self, queries: "FingerprintIndex", block: range, groups: Ints | None
    ) -> Iterator[CandidatePair]:
        """Yield, for each query of a block of keypoints, the fingerprints whose matches agree most on a transform."""
        count = len(self.fingerprints)
        query_indices, indices = self._match_keypoints(queries, block, groups)
        # One number stands for the two fingerprints of a match, so that sorting brings a pair's matches together.
        pair_ids = queries._keypoints.owner[query_indices] * count + self._keypoints.owner[indices]
        order = np.argsort(pair_ids, kind="stable")
        pair_ids = pair_ids[order]
        query_indices = query_indices[order]
        indices = indices[order]

        def matches_at(selection: Ints | slice) -> KeypointMatches:
            query_keypoints = queries._keypoints.take(query_indices[selection])
            return KeypointMatches(query_keypoints, self._keypoints.take(indices[selection]))

        votes = []
        for offset in range(1, VOTERS + 1):
            same_pair = np.flatnonzero(pair_ids[:-offset] == pair_ids[offset:])
            is_confirmed = _are_consistent(matches_at(same_pair), matches_at(same_pair + offset))
            votes.append(pair_ids[same_pair[is_confirmed]])
        voted_ids, vote_counts = np.unique(np.concatenate(votes), return_counts=True)
        best = top_k_per_group(voted_ids // max(1, count), vote_counts, CANDIDATES_PER_QUERY)

        for pair_id in voted_ids[best]:
            start, stop = np.searchsorted(pair_ids, [pair_id, pair_id + 1])
            stride = 1 + (stop - start) // MAX_MATCHES
            transform = _consensus_transform(matches_at(slice(start, stop, stride)))
            query, indexed = divmod(pair_id, count)
            yield CandidatePair(queries.fingerprints[query], self.fingerprints[indexed], transform)

    def _match_keypoints(self, queries: "FingerprintIndex", block: range, groups: Ints | None) -> tuple[Ints, Ints]:
        """Return the indices of a block's query keypoints, and of the indexed keypoints whose descriptors are close."""
        if queries is self:
            query_indices, indices = self._descriptors.match_own(block)
        else:
            query_indices, indices = self._descriptors.match(queries._keypoints.descriptor[block.start : block.stop])
            query_indices += block.start
        if groups is None:
            return query_indices, indices
        owner = self._keypoints.owner
        in_other_group = groups[owner[query_indices]] != groups[owner[indices]]
        return query_indices[in_other_group], indices[in_other_group]

    def _candidates_by_shape(self, queries: "FingerprintIndex", groups: Ints | None) -> Iterator[CandidatePair]:
        """Yield, for each query slide, the slides of the closest shape, in each way that it could lie on them."""
        if not self._shapes:
            return
        slides = list(self._shapes)
        signatures = np.array([shape.signature for shape in self._shapes.values()])
        for query, shape in queries._shapes.items():
            distance = np.linalg.norm(signatures - shape.signature, axis=1) / np.linalg.norm(shape.signature + 1e-6)
            if groups is not None:
                distance[groups[slides] == groups[query]] = np.inf
            for nearest in np.argsort(distance, kind="stable")[:SHAPES_PER_QUERY]:
                if distance[nearest] <= MAX_SHAPE_DISTANCE:
                    indexed = slides[nearest]
                    for transform in shape.transforms_onto(self._shapes[indexed]):
                        yield CandidatePair(queries.fingerprints[query], self.fingerprints[indexed], transform)


class KeypointMatches(NamedTuple):
    """Pairs of keypoints with close descriptors: element i of `source` matches element i of `target`."""

    source: FingerprintKeypoints
    target: FingerprintKeypoints

    @property
    def mirrored(self) -> Mask:
        """Whether each match implies that one image is a mirror image of the other."""
        return self.source.mirrored != self.target.mirrored


def _are_consistent(first: KeypointMatches, second: KeypointMatches) -> Mask:
    """Return whether each second match lies where the first one predicts. The arrays are broadcast."""
    mirrored = first.mirrored
    span = (second.source.position - first.source.position) / first.source.orientation
    expected = np.where(mirrored, span.conj(), span) * first.target.orientation
    error = np.abs(second.target.position - first.target.position - expected)
    is_near = error <= TOLERANCE_PX + TOLERANCE_SHARE * np.abs(expected)
    return is_near & (np.abs(span) >= MIN_SPAN_PX) & (mirrored == second.mirrored)


def _consensus_transform(matches: KeypointMatches) -> Floats:
    """Return the shift, rotation, zoom and mirroring on which most matches agree, as a 2 x 3 matrix."""
    column = np.arange(len(matches.source.descriptor))[:, None]
    as_column = KeypointMatches(matches.source.take(column), matches.target.take(column))
    support = _are_consistent(as_column, matches)
    support |= support.T | np.eye(len(column), dtype=bool)
    best = support.sum(axis=1).argmax()
    inliers = support[best]
    mirrored = matches.mirrored[best]
    source = matches.source.position.conj() if mirrored else matches.source.position
    rotation, shift = _fit_similarity(source[inliers], matches.target.position[inliers])
    return similarity_transform(rotation, shift, mirrored)


def _fit_similarity(source: np.ndarray, target: np.ndarray) -> tuple[complex, complex]:
    """Fit `target = rotation * source + shift` by least squares, dropping the worst points until the rest fit."""
    while True:
        centred = source - source.mean()
        rotation = complex(np.vdot(centred, target) / max(1e-6, np.vdot(centred, centred).real))
        shift = complex(target.mean() - rotation * source.mean())
        error = np.abs(rotation * source + shift - target)
        if error.max() <= 2 * TOLERANCE_PX or len(source) <= 2:
            return rotation, shift
        kept = np.argsort(error)[: max(2, int(0.8 * len(error)))]
        source = source[kept]
        target = target[kept]


class TissueShape(NamedTuple):
    """The shape of a slide's tissue, which aligns two scans even where their keypoints all look alike."""

    centre: complex
    axis: complex  # the longest, in either direction; as long as the tissue is large
    signature: Floats  # moments, which no shift, rotation, zoom or mirroring changes

    @classmethod
    def from_image(cls, image: FingerprintImage) -> "TissueShape":
        """Measure the shape of the tissue in a slide's fingerprint."""
        y, x = np.nonzero(image.tissue())
        points = x + 1j * y if len(x) else np.zeros(1, complex)
        size = math.sqrt(len(points))
        z = (points - points.mean()) / size
        signature = np.abs([np.mean(z**p * z.conj() ** q) for p, q in SHAPE_MOMENTS])
        axis = size * np.exp(0.5j * np.angle(np.mean(z**2)))
        return cls(points.mean(), axis, signature)

    def transforms_onto(self, other: "TissueShape") -> Iterator[Floats]:
        """Yield the four transforms that lay this shape's centre and axis on the other's."""
        for mirrored in (False, True):
            centre = self.centre.conjugate() if mirrored else self.centre
            axis = self.axis.conjugate() if mirrored else self.axis
            for rotation in (other.axis / axis, -other.axis / axis):
                yield similarity_transform(rotation, other.centre - rotation * centre, mirrored)


def similarity_transform(rotation: complex, shift: complex, mirrored: bool) -> Floats:
    """Return the 2 x 3 matrix of `z -> rotation * z + shift`, where z is first mirrored if asked.

    The modulus of `rotation` is the zoom.
    """
    y_axis = -1j * rotation if mirrored else 1j * rotation
    return np.array([[rotation.real, y_axis.real, shift.real], [rotation.imag, y_axis.imag, shift.imag]], np.float64)


def compare_fingerprints(first: FingerprintImage, second: FingerprintImage, transform: Floats) -> PairSimilarity:
    """Register two fingerprints, and decide whether they show the same tissue.

    Args:
        first: One fingerprint's image.
        second: The other's. A slide is never a copy of a patch.
        transform: A 2 x 3 matrix that takes a point of the first to about its position in the second.
    """
    zoom = math.sqrt(_area_scale(transform))
    if first.is_slide != second.is_slide or not 0.25 < zoom < 4:
        return PairSimilarity()
    if zoom < 1:  # the coarser one sets the scale
        first, second = second, first
        transform = np.asarray(cv2.invertAffineTransform(transform))
        zoom = 1 / zoom
    fixed = gaussian_blur(first.texture(), SMOOTHING_PX)
    moving = gaussian_blur(second.texture(), SMOOTHING_PX * zoom)
    correlation = _gradient_correlation(fixed, moving, transform)
    if correlation < MIN_CORRELATION_TO_REFINE:
        return PairSimilarity(is_copy=False, correlation=correlation)

    transform = _refine_transform(fixed, moving, transform)
    correlation = _gradient_correlation(fixed, moving, transform)
    if not first.is_slide:
        return PairSimilarity(is_copy=correlation >= MIN_PATCH_CORRELATION, correlation=correlation)
    if correlation < MIN_SLIDE_CORRELATION:
        return PairSimilarity(is_copy=False, correlation=correlation)
    conflict = _outline_conflict(first, second, transform, zoom)
    return PairSimilarity(is_copy=conflict <= MAX_CONFLICT, correlation=correlation, conflict=conflict)


def _area_scale(transform: Floats) -> float:
    return abs(np.linalg.det(transform[:, :2]))


def _refine_transform(fixed: GreyImage, moving: GreyImage, transform: Floats) -> Floats:
    """Return the affine transform that ECC reaches from a rough one, or the rough one if it does not converge."""
    initial = transform.astype(np.float32)
    no_mask: Any = None  # OpenCV's stubs allow None only without the last argument
    try:
        _, refined = cv2.findTransformECC(fixed, moving, initial, cv2.MOTION_AFFINE, ECC_CRITERIA, no_mask, 1)
    except cv2.error:
        return transform
    return np.asarray(refined)


def _gradient_correlation(fixed: GreyImage, moving: GreyImage, transform: Floats) -> float:
    """Return the correlation of two textures' gradients where they overlap, discounted if the overlap is small."""
    warped = _warp(moving, transform, fixed, cv2.INTER_CUBIC)
    fixed_textured = _has_texture(fixed)
    overlap = fixed_textured & _has_texture(warped) & _footprint(moving, transform, fixed)
    overlap = erode_square(overlap, 1, from_border=True)
    fixed_area = np.count_nonzero(fixed_textured)
    moving_area = np.count_nonzero(_has_texture(moving)) / max(1e-6, _area_scale(transform))
    if np.count_nonzero(overlap) <= MIN_OVERLAP * min(fixed_area, moving_area):
        return 0.0

    fixed_dx, fixed_dy = _gradients(fixed)
    warped_dx, warped_dy = _gradients(warped)
    # Any two edges agree across their length. So plain edges are left out, and the worst direction counts.
    overlap &= ~(_is_on_edge(fixed_dx, fixed_dy) & _is_on_edge(warped_dx, warped_dy))
    fixed_gradients = DIRECTIONS @ np.stack([fixed_dx[overlap], fixed_dy[overlap]])
    warped_gradients = DIRECTIONS @ np.stack([warped_dx[overlap], warped_dy[overlap]])
    norms = np.linalg.norm(fixed_gradients, axis=1) * np.linalg.norm(warped_gradients, axis=1)
    by_direction = (fixed_gradients * warped_gradients).sum(axis=1) / (norms + 1e-6)
    fisher_z = math.atanh(0.999 * float(by_direction.min()))
    weight = math.sqrt(min(1, np.count_nonzero(overlap) / FULL_WEIGHT_PX))
    return math.tanh(fisher_z * weight)


def _gradients(image: GreyImage) -> tuple[GreyImage, GreyImage]:
    """Return the x and y gradients of an image's fine detail."""
    detail = image - gaussian_blur(image, DETAIL_PX)  # round glands look alike, but their cells do not
    return np.asarray(cv2.Sobel(detail, -1, 1, 0)), np.asarray(cv2.Sobel(detail, -1, 0, 1))


def _is_on_edge(dx: GreyImage, dy: GreyImage) -> Mask:
    """Return where the gradients nearby all point one way."""
    xx, yy, xy = (gaussian_blur(product, DETAIL_PX) for product in (dx * dx, dy * dy, dx * dy))
    return np.hypot(xx - yy, 2 * xy) > EDGE_COHERENCE * (xx + yy)


def _outline_conflict(first: FingerprintImage, second: FingerprintImage, transform: Floats, zoom: float) -> float:
    """Return the share of a slide's outline near which one image has clear tissue and the other bare glass.

    The outline that fares better counts, as one scan may lack a piece, or have gained a pen mark.
    """
    warped_levels = _warp(_blur_for_zoom(second.levels, zoom), transform, first.levels, cv2.INTER_CUBIC)
    warped = FingerprintImage(is_slide=True, levels=warped_levels)
    footprint = _footprint(second.levels, transform, first.levels)
    only_in_first = (first.levels >= CLEAR_LEVEL) & (warped.levels < FAINT_LEVEL)
    only_in_second = (warped.levels >= CLEAR_LEVEL) & (first.levels < FAINT_LEVEL)
    disputed = dilate_square((only_in_first | only_in_second) & footprint, 2)
    interior = erode_square(footprint, 1, from_border=True)
    outlines = [_outline(image.tissue()) & interior for image in (first, warped)]
    return min(float(disputed[outline].mean()) if outline.any() else 0.0 for outline in outlines)


def _blur_for_zoom(levels: GreyImage, zoom: float) -> GreyImage:
    """Return the levels as sharp as they would be in a fingerprint with pixels `zoom` times as large."""
    return gaussian_blur(levels, 0.01 + FINGERPRINT_BLUR * math.sqrt(max(0, zoom**2 - 1)))


def _outline(tissue: Mask) -> Mask:
    """Return the pixels on the outer contours of the tissue."""
    contours, _ = cv2.findContours(tissue.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)
    return np.asarray(cv2.drawContours(np.zeros(tissue.shape, np.uint8), contours, -1, (1,))) > 0


def _has_texture(texture: GreyImage) -> Mask:
    return np.asarray(cv2.blur(np.abs(texture), (3, 3))) > 0.1


def _footprint(image: GreyImage, transform: Floats, onto: GreyImage) -> Mask:
    """Return the pixels of `onto` that the warped image covers."""
    return _warp(np.ones_like(image), transform, onto) > 0.99


def _warp(image: GreyImage, transform: Floats, onto: GreyImage, interpolation: int = cv2.INTER_LINEAR) -> GreyImage:
    """Resample an image on the grid of `onto`, where `transform` takes a point of `onto` into the image."""
    return np.asarray(cv2.warpAffine(image, transform, onto.shape[::-1], flags=interpolation | cv2.WARP_INVERSE_MAP))
