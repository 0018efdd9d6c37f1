"""The audit's metrics for one synthetic set: copies, fixed patterns and distances to real patches."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from classify.backbones import Encoder
from classify.training import predict_outputs
from gan.memorisation import (
    GroupIds,
    NearestMatches,
    SearchImages,
    TrainingImageIndex,
    apply_symmetry,
    copy_threshold,
    nearest_symmetry,
)
from gan.quality import (
    MIN_SET_SIZE,
    DistributionMetrics,
    FixedPattern,
    compare_distributions,
    downsample_batches,
    find_fixed_pattern,
)
from wsi_ipf.core.arrays import Pixels
from wsi_ipf.experiment.backbones import Backbone, find_backbone
from wsi_ipf.pathology.store import View
from wsi_ipf.pathology.store.audits import (
    SEARCH_CAVEATS,
    AuditMetrics,
    AuditReference,
    CopySearchMetrics,
    DistanceRecord,
    SearchedImages,
    SimilaritySummary,
)
from wsi_ipf.pathology.store.loader import BatchResizer, inference_batch_size, iter_batches
from wsi_ipf.pathology.synthesis.verdicts import COPY_FAILURE_TEXT
from wsi_ipf.workflow.devices import ComputeConfig

AUDIT_ENCODER = "vit_small_patch14_dinov2.lvd142m"
TOKEN_PX = 14

MAX_ENCODED_PATCHES = 500  # of each set; every patch is checked for copying
MAX_AVERAGED_PATCHES = 1000  # of each set, in the search for a fixed pattern
MAX_UNSEEN_PATCHES = 500  # of the training patches, and of the held-out ones, that show how near other cases come
ROUNDS = 10  # of random subsets, over which the distances are averaged

PAIRS_SHOWN = 8
CORNERS = torch.tensor([[-1.0, -1, 1], [1, -1, 1], [1, 1, 1], [-1, 1, 1]])  # of a patch, in homogeneous coordinates


class MetricLimit(NamedTuple):
    """The values that a metric must exceed: a share of the real patches' value, and an absolute floor."""

    share_of_real: float
    floor: float
    meaning: str  # of a failure


# The limits for passing are conventions, fixed beforehand.
MAX_COPIED = 0.01  # share of the patches
EXACT_COPY = 0.95  # the similarity at which a single patch fails the set
MAX_FIXED_PATTERN = 0.25
METRIC_LIMITS = {
    "precision": MetricLimit(share_of_real=0.5, floor=0.2, meaning="too few look like tissue"),
    "recall": MetricLimit(share_of_real=0.25, floor=0.1, meaning="they lack its variety"),
}


def find_audit_encoder() -> Backbone:
    """Return the network in whose features the audit compares sets, after downloading it if it is missing."""
    return find_backbone(AUDIT_ENCODER, 4 * TOKEN_PX)


def audit_input_px(side: int) -> int:
    """Return the encoder's input size for patches of this width: a token for every 8 px, up to the usual 224 px."""
    return TOKEN_PX * min(16, max(4, side // 8))


class RealFeatures(NamedTuple):
    """The features of samples of one label's real patches."""

    training: Tensor
    cases: np.ndarray  # the case of each row of `training`
    held_out: Tensor | None


class Auditor:
    """A measurer of synthetic sets against the same real patches.

    Args:
        training: The generators' training patches, by label.
        held_out: Patches of other cases, for the labels that have any.
        side: The width in pixels to which real and synthetic patches are both reduced, so that resolution alone cannot
            tell them apart.
        encoder: The network in whose features the sets are compared.
        device: The device that computes.
    """

    def __init__(
        self, training: Mapping[str, View], held_out: Mapping[str, View], side: int, encoder: Backbone, device: str
    ) -> None:
        self.training = training
        self.held_out = held_out
        self.side = side
        self.input_px = audit_input_px(side)
        self.encoder = Encoder(replace(encoder.settings.encoder, size=self.input_px), encoder.weights).to(device)
        self.compute = ComputeConfig.for_device(device)
        self.copy_finder = CopyFinder(training, held_out, side, device)
        self._real_features: dict[str, RealFeatures] = {}

    def audit(self, label: str, synthetic: View, searched: SearchedImages) -> tuple[AuditMetrics, list["NearestPair"]]:
        """Return the metrics of one label's synthetic patches, and those that are nearest to training patches.

        Args:
            label: The label of the real patches to compare with.
            synthetic: The synthetic patches of that label.
            searched: How the training patches given here relate to those that the generators saw.
        """
        training = self.training[label]
        copies = self.copy_finder.find(label, synthetic)
        distances, real_distances = self._measure_distances(label, synthetic)
        pattern = find_fixed_pattern(self._downsample(synthetic), self._downsample(training))
        failures = (
            _copy_failures(copies) + _pattern_failures(pattern) + _precision_recall_failures(distances, real_distances)
        )
        inconclusive = searched == "other images" and not failures
        reference = AuditReference(
            cases=len(training.by_case()), patches=len(training), held_out_patches=len(self.held_out.get(label, ()))
        )
        metrics = AuditMetrics(
            **distances.model_dump(),
            real=real_distances,
            **_summarise_search(copies.whole).model_dump(),
            moved=_summarise_search(copies.moved),
            copied=float(copies.copied.double().mean()),
            copies=int(copies.copied.sum()),
            fixed_pattern=pattern.strength,
            patches=len(synthetic),
            compared_at_px=self.side,
            passed=None if inconclusive else not failures,
            failures=failures,
            searched=searched,
            caveat=SEARCH_CAVEATS.get(searched),
            against=reference,
        )
        return metrics, self.copy_finder.closest_pairs(synthetic, copies)

    def _measure_distances(self, label: str, synthetic: View) -> tuple[DistanceRecord, DistanceRecord | None]:
        """Return the distances from training patches to synthetic ones, and to real ones of other cases.

        In each round, a synthetic and a real set of one size meet the same reference. The second result is None if
        there are too few real cases for that.
        """
        real = self._encode_real(label)
        synthetic_features = self._encode(synthetic.sample_balanced(MAX_ENCODED_PATCHES))
        rng = np.random.default_rng(0)
        rounds = _split_real_features(real, rng)
        if not rounds:
            return DistanceRecord(**compare_distributions(real.training, synthetic_features)._asdict()), None

        synthetic_rounds = []
        real_rounds = []
        for reference, unseen in rounds:
            count = min(len(unseen), len(synthetic_features))
            synthetic_rounds.append((reference, synthetic_features, count))
            real_rounds.append((reference, unseen, count))
        return _mean_distances(synthetic_rounds, rng), _mean_distances(real_rounds, rng)

    def _encode_real(self, label: str) -> RealFeatures:
        """Return the features of a label's real patches, which are encoded once for all the sets."""
        if label not in self._real_features:
            training = self.training[label].sample_balanced(MAX_ENCODED_PATCHES)
            held_out = self.held_out.get(label)
            self._real_features[label] = RealFeatures(
                training=self._encode(training),
                cases=np.array(training.per_patch(lambda entry: entry.case)),
                held_out=self._encode(held_out.sample_balanced(MAX_ENCODED_PATCHES)) if held_out else None,
            )
        return self._real_features[label]

    def _encode(self, view: View) -> Tensor:
        resize = BatchResizer(self.side, self.input_px, self.compute.device)
        images = torch.cat([resize(batch) for batch in iter_batches(view, self.side, self.compute)])
        batches = images.split(inference_batch_size(self.input_px, self.compute))
        return torch.cat([predict_outputs(self.encoder, batch) for batch in batches])

    def _downsample(self, view: View) -> Tensor:
        """Return a sample of the patches, reduced for the search for a fixed pattern."""
        sample = view.sample_balanced(MAX_AVERAGED_PATCHES)
        return downsample_batches(iter_batches(sample, self.side, self.compute))


def _split_real_features(real: RealFeatures, rng: np.random.Generator) -> list[tuple[Tensor, Tensor]]:
    """Return each round's reference features, and those of other cases: held-out ones, or else a random half."""
    if real.held_out is not None:
        return [(real.training, real.held_out)] * ROUNDS
    rounds = []
    for _ in range(ROUNDS):
        reference_cases = rng.permutation(np.unique(real.cases))[::2]
        in_reference = torch.from_numpy(np.isin(real.cases, reference_cases))
        if min(in_reference.sum(), (~in_reference).sum()) >= MIN_SET_SIZE:
            rounds.append((real.training[in_reference], real.training[~in_reference]))
    return rounds


def _mean_distances(rounds: list[tuple[Tensor, Tensor, int]], rng: np.random.Generator) -> DistanceRecord:
    """Average, over rounds of (reference, features, count), the distances to `count` random rows of the features."""
    distances = []
    for reference, features, count in rounds:
        rows = rng.permutation(len(features))[:count]
        distances.append(compare_distributions(reference, features[rows]))
    means = DistributionMetrics(*np.mean(distances, 0).tolist())
    return DistanceRecord(**means._asdict())


class CopySearch(NamedTuple):
    """The result of one search for copies.

    Attributes:
        matches: Each synthetic patch's nearest training patch.
        unseen: The similarities that the same search gives real patches of other cases.
    """

    matches: NearestMatches
    unseen: Tensor

    @property
    def threshold(self) -> float:
        """The similarity from which a patch counts as a copy."""
        return copy_threshold(self.unseen)


class CopySearchResults(NamedTuple):
    """The results of both searches: for whole copies, and for shifted, cropped or rescaled ones."""

    whole: CopySearch
    moved: CopySearch

    @property
    def copied(self) -> Tensor:
        """A mask of the patches that either search takes for a copy."""
        return torch.stack([search.matches.similarity >= search.threshold for search in self]).any(0)

    @property
    def best(self) -> NearestMatches:
        """The better of each patch's two matches."""
        whole = self.whole.matches
        moved = self.moved.matches
        moved_is_better = moved.similarity > whole.similarity
        return NearestMatches(
            moved.similarity.where(moved_is_better, whole.similarity),
            moved.nearest.where(moved_is_better, whole.nearest),
            moved.pose.where(moved_is_better[:, None, None], whole.pose),
        )


class NearestPair(NamedTuple):
    """A synthetic patch and its nearest training patch."""

    similarity: float
    synthetic: Pixels
    real: Pixels  # the whole training patch, flipped and rotated to lie most like the synthetic one
    outline: NDArray[np.float32]  # 4 x 2: the synthetic patch's corners on the real one, as x and y from -1 to 1


class CopyFinder:
    """A search for synthetic patches that copy a training patch of any label.

    Args:
        training: The generators' training patches, by label.
        held_out: Patches of other cases, for the labels that have any.
        side: The width in pixels at which patches are compared.
        device: The device that computes.
    """

    def __init__(self, training: Mapping[str, View], held_out: Mapping[str, View], side: int, device: str) -> None:
        self.training = training
        self.held_out = held_out
        self.side = side
        self.compute = ComputeConfig.for_device(device)
        self.all_training = View.concat(list(training.values()))
        self.index = TrainingImageIndex(self._load_images(self.all_training))
        _, case_ids = np.unique(self.all_training.per_patch(lambda entry: entry.case), return_inverse=True)
        self.case_ids = torch.from_numpy(case_ids).to(device)
        self._unseen: dict[str, list[Tensor]] = {}

    def find(self, label: str, synthetic: View) -> CopySearchResults:
        """Search for copies among one label's synthetic patches."""
        if label not in self._unseen:
            searches = (self.index.nearest_whole, self.index.nearest_moved)
            self._unseen[label] = [self._search_unseen(label, search) for search in searches]
        unseen_whole, unseen_moved = self._unseen[label]
        images = self._load_images(synthetic)
        return CopySearchResults(
            whole=CopySearch(self.index.nearest_whole(images), unseen_whole),
            moved=CopySearch(self.index.nearest_moved(images), unseen_moved),
        )

    def closest_pairs(self, synthetic: View, copies: CopySearchResults) -> list[NearestPair]:
        """Return the synthetic patches that are most like training patches, copies first, each with its match."""
        best = copies.best
        ranking = (best.similarity + copies.copied).argsort(descending=True, stable=True)
        pairs = []
        for index in ranking[:PAIRS_SHOWN].tolist():
            nearest = self.all_training.take([int(best.nearest[index])])
            real = torch.from_numpy(nearest.load(self.side))[0].permute(2, 0, 1)
            symmetry, pose = nearest_symmetry(best.pose[index])
            pair = NearestPair(
                similarity=float(best.similarity[index]),
                synthetic=synthetic.take([index]).load(self.side)[0],
                real=apply_symmetry(real, symmetry).permute(1, 2, 0).numpy(),
                outline=(CORNERS @ pose[:2].T).numpy(),
            )
            pairs.append(pair)
        return pairs

    def _search_unseen(self, label: str, search: Callable[[SearchImages, GroupIds | None], NearestMatches]) -> Tensor:
        """Return the similarities of training patches to those of other cases, and of held-out patches to any."""
        matches = []
        has_several_cases = self.case_ids.max() > 0
        if has_several_cases:
            cases = set(self.training[label].by_case())
            has_label = torch.tensor(self.all_training.per_patch(lambda entry: entry.case in cases))
            indices = has_label.nonzero()[:, 0]
            stride = math.ceil(len(indices) / MAX_UNSEEN_PATCHES)
            indices = indices[::stride].to(self.compute.device)
            matches.append(search(self.index.images.take(indices), (self.case_ids[indices], self.case_ids)))
        if label in self.held_out:
            held_out = self.held_out[label].sample_balanced(MAX_UNSEEN_PATCHES)
            matches.append(search(self._load_images(held_out), None))
        return NearestMatches.concatenate(matches).similarity

    def _load_images(self, view: View) -> SearchImages:
        return SearchImages.from_batches(iter_batches(view, self.side, self.compute))


def _summarise_search(search: CopySearch) -> CopySearchMetrics:
    return CopySearchMetrics(
        nearest=_summarise_similarities(search.matches.similarity),
        nearest_unseen=_summarise_similarities(search.unseen),
        copy_threshold=search.threshold,
    )


def _summarise_similarities(similarities: Tensor) -> SimilaritySummary:
    return SimilaritySummary(median=float(similarities.median()), highest=float(similarities.max()))


def _copy_failures(copies: CopySearchResults) -> list[str]:
    """Return a failure if too many patches are copies, or if any is an exact one."""
    copied = copies.copied
    if copied.double().mean() > MAX_COPIED or copies.best.similarity.max() >= EXACT_COPY:
        return [f"{int(copied.sum())} of the {len(copied)} patches {COPY_FAILURE_TEXT}"]
    return []


def _pattern_failures(pattern: FixedPattern) -> list[str]:
    """Return a failure if the set's fixed pattern is too strong."""
    if pattern.strength < MAX_FIXED_PATTERN:
        return []
    return [
        f"it has a fixed pattern of strength {pattern.strength:.2f}: its patches show the same thing "
        f"{pattern.x:.0%} across and {pattern.y:.0%} down, or where a flip or turn moves that place"
    ]


def _precision_recall_failures(synthetic: DistanceRecord, real: DistanceRecord | None) -> list[str]:
    """Return a failure for precision, and one for recall, if it does not exceed its limit."""
    if not real:
        return ["there are too few real cases to compare with"]
    failures = []
    for name, limit in METRIC_LIMITS.items():
        value = getattr(synthetic, name)
        real_value = getattr(real, name)
        if value <= max(limit.share_of_real * real_value, limit.floor):
            failures.append(f"{name} is {value:.2f}, against {real_value:.2f} for real patches: {limit.meaning}")
    return failures
