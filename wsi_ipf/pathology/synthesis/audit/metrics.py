"""The audit's metrics for one synthetic set: copies, fixed patterns and distances to real patches."""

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

MAX_UNSEEN = 500  # of the training patches, and of the held-out ones, that show how near other cases come
PAIRS_SHOWN = 8
CORNERS = torch.tensor([[-1.0, -1, 1], [1, -1, 1], [1, 1, 1], [-1, 1, 1]])  # of a patch, as x, y and 1

AUDIT_ENCODER, TOKEN_PX = "vit_small_patch14_dinov2.lvd142m", 14
MAX_ENCODED_PATCHES = 500  # of each set; every patch is checked for copying
MAX_AVERAGED = 1000  # of each set, in the search for a fixed pattern
ROUNDS = 10
# What passes: conventions, fixed beforehand. Precision and recall must pass a share of the real figure, and a floor.
MAX_COPIED, EXACT_COPY = 0.01, 0.95
MAX_FIXED_PATTERN = 0.25
LEAST = {"precision": (0.5, 0.2, "too few look like tissue"), "recall": (0.25, 0.1, "they lack its variety")}


class CopySearch(NamedTuple):
    """What one of the two searches found."""

    matches: NearestMatches
    unseen: Tensor  # the similarities that it gives real patches of other cases

    @property
    def threshold(self) -> float:
        return copy_threshold(self.unseen)


class CopySearchResults(NamedTuple):
    whole: CopySearch
    moved: CopySearch

    @property
    def copied(self) -> Tensor:
        """For each patch, whether either search takes it for a copy."""
        return torch.stack([search.matches.similarity >= search.threshold for search in self]).any(0)

    @property
    def best(self) -> NearestMatches:
        """Each patch's better match."""
        whole, moved = self.whole.matches, self.moved.matches
        better = moved.similarity > whole.similarity
        return NearestMatches(
            moved.similarity.where(better, whole.similarity),
            moved.nearest.where(better, whole.nearest),
            moved.pose.where(better[:, None, None], whole.pose),
        )


class NearestPair(NamedTuple):
    similarity: float
    synthetic: Pixels
    real: Pixels  # the whole training patch, flipped and turned to lie most like the synthetic one
    outline: NDArray[np.float32]  # 4 x 2: the synthetic patch's corners on it, as x and y from -1 to 1


class CopyFinder:
    def __init__(self, training: Mapping[str, View], held_out: Mapping[str, View], side: int, device: str) -> None:
        self.training, self.held_out, self.side, self.compute = (
            training,
            held_out,
            side,
            ComputeConfig.for_device(device),
        )
        self.everyone = View.concat(list(training.values()))
        self.searched = TrainingImageIndex(self._images(self.everyone))
        cases = np.unique(self.everyone.per_patch(lambda entry: entry.case), return_inverse=True)[1]
        self.cases = torch.from_numpy(cases).to(device)
        self._unseen: dict[str, list[Tensor]] = {}

    def find(self, label: str, synthetic: View) -> CopySearchResults:
        searches = self.searched.nearest_whole, self.searched.nearest_moved
        if label not in self._unseen:
            self._unseen[label] = [self._nearest_unseen(label, search) for search in searches]
        images = self._images(synthetic)
        return CopySearchResults(
            *(CopySearch(search(images), unseen) for search, unseen in zip(searches, self._unseen[label], strict=True))
        )

    def closest_pairs(self, synthetic: View, copies: CopySearchResults) -> list[NearestPair]:
        best, pairs = copies.best, []
        for index in (best.similarity + copies.copied).argsort(descending=True, stable=True)[:PAIRS_SHOWN].tolist():
            real = torch.from_numpy(self.everyone.take([int(best.nearest[index])]).load(self.side))
            symmetry, pose = nearest_symmetry(best.pose[index])
            upright = apply_symmetry(real[0].permute(2, 0, 1), symmetry).permute(1, 2, 0).numpy()
            outline = (CORNERS @ pose[:2].T).numpy()
            drawn = synthetic.take([index]).load(self.side)[0]
            pairs.append(NearestPair(float(best.similarity[index]), drawn, upright, outline))
        return pairs

    def _nearest_unseen(self, label: str, search: Callable[[SearchImages, GroupIds | None], NearestMatches]) -> Tensor:
        """How near the training patches come to other cases' patches, and held-out patches to any."""
        found = []
        if self.cases.max():
            cases = set(self.training[label].by_case())
            own = torch.tensor(self.everyone.per_patch(lambda entry: entry.case in cases)).nonzero()[:, 0]
            own = own[:: -(-len(own) // MAX_UNSEEN)].to(self.compute.device)
            found.append(search(self.searched.images.take(own), (self.cases[own], self.cases)))
        if label in self.held_out:
            found.append(search(self._images(self.held_out[label].sample_balanced(MAX_UNSEEN)), None))
        return NearestMatches.concatenate(found).similarity

    def _images(self, view: View) -> SearchImages:
        return SearchImages.from_batches(iter_batches(view, self.side, self.compute))


def find_audit_encoder() -> Backbone:
    return find_backbone(AUDIT_ENCODER, 4 * TOKEN_PX)


def audit_input_px(side: int) -> int:
    """A token for every 8 px, up to the usual 224 px."""
    return TOKEN_PX * min(16, max(4, side // 8))


class Auditor:
    """Real and synthetic patches are both reduced to `side`, so that resolution alone tells neither from the other."""

    def __init__(
        self, training: Mapping[str, View], held_out: Mapping[str, View], side: int, encoder: Backbone, device: str
    ) -> None:
        self.training, self.held_out, self.side = training, held_out, side
        self.input_px = audit_input_px(side)
        self.encoder = Encoder(replace(encoder.settings.encoder, size=self.input_px), encoder.weights).to(device)
        self.compute = ComputeConfig.for_device(device)
        self.finder = CopyFinder(training, held_out, side, device)
        self._real: dict[str, tuple[Tensor, np.ndarray, Tensor | None]] = {}

    def audit(self, label: str, synthetic: View, searched: SearchedImages) -> tuple[AuditMetrics, list[NearestPair]]:
        copies = self.finder.find(label, synthetic)
        whole, moved = (_nearness(search) for search in copies)
        distances, real = self._likeness(label, synthetic)
        training = self.training[label]
        pattern = find_fixed_pattern(self._reduced(synthetic), self._reduced(training))
        failures = _copy_failures(copies) + _pattern_failures(pattern) + _likeness_failures(distances, real)
        figures = AuditMetrics(
            **distances.model_dump(),
            real=real,
            **whole.model_dump(),
            moved=moved,
            copied=float(copies.copied.double().mean()),
            copies=int(copies.copied.sum()),
            fixed_pattern=pattern.strength,
            patches=len(synthetic),
            compared_at_px=self.side,
            passed=None if searched == "other images" and not failures else not failures,
            failures=failures,
            searched=searched,
            caveat=SEARCH_CAVEATS.get(searched),
            against=AuditReference(
                cases=len(training.by_case()), patches=len(training), held_out_patches=len(self.held_out.get(label, ()))
            ),
        )
        return figures, self.finder.closest_pairs(synthetic, copies)

    def _likeness(self, label: str, synthetic: View) -> tuple[DistanceRecord, DistanceRecord | None]:
        """Of the synthetic and of real patches. In each round, sets of one size meet the same reference."""
        if label not in self._real:
            view, held = self.training[label].sample_balanced(MAX_ENCODED_PATCHES), self.held_out.get(label)
            cases = np.array(view.per_patch(lambda entry: entry.case))
            self._real[label] = (
                self._features(view),
                cases,
                self._features(held.sample_balanced(MAX_ENCODED_PATCHES)) if held else None,
            )
        (real, cases, held_out), drawn = (
            self._real[label],
            self._features(synthetic.sample_balanced(MAX_ENCODED_PATCHES)),
        )
        random = np.random.default_rng(0)
        rounds = [(real, held_out)] * ROUNDS if held_out is not None else []
        for _ in range(0 if rounds else ROUNDS):
            half = torch.from_numpy(np.isin(cases, random.permutation(np.unique(cases))[::2]))
            if min(half.sum(), (~half).sum()) >= MIN_SET_SIZE:
                rounds.append((real[half], real[~half]))
        if not rounds:
            return DistanceRecord(**compare_distributions(real, drawn)._asdict()), None

        def mean(choose: Callable[[Tensor], Tensor]) -> DistanceRecord:
            measured = []
            for reference, other in rounds:
                chosen = choose(other)
                count = min(len(other), len(drawn))
                measured.append(compare_distributions(reference, chosen[random.permutation(len(chosen))[:count]]))
            return DistanceRecord(**DistributionMetrics(*np.mean(measured, 0).tolist())._asdict())

        return mean(lambda other: drawn), mean(lambda other: other)

    def _reduced(self, view: View) -> Tensor:
        return downsample_batches(iter_batches(view.sample_balanced(MAX_AVERAGED), self.side, self.compute))

    def _features(self, view: View) -> Tensor:
        resize = BatchResizer(self.side, self.input_px, self.compute.device)
        images = torch.cat([resize(batch) for batch in iter_batches(view, self.side, self.compute)])
        batches = images.split(inference_batch_size(self.input_px, self.compute))
        return torch.cat([predict_outputs(self.encoder, batch) for batch in batches])


def _nearness(search: CopySearch) -> CopySearchMetrics:
    nearest, unseen = (
        SimilaritySummary(median=float(found.median()), highest=float(found.max()))
        for found in (search.matches.similarity, search.unseen)
    )
    return CopySearchMetrics(nearest=nearest, nearest_unseen=unseen, copy_threshold=search.threshold)


def _copy_failures(copies: CopySearchResults) -> list[str]:
    copied = copies.copied
    if copied.double().mean() > MAX_COPIED or copies.best.similarity.max() >= EXACT_COPY:
        return [f"{int(copied.sum())} of the {len(copied)} patches {COPY_FAILURE_TEXT}"]
    return []


def _pattern_failures(pattern: FixedPattern) -> list[str]:
    if pattern.strength < MAX_FIXED_PATTERN:
        return []
    return [
        f"it has a fixed pattern of strength {pattern.strength:.2f}: its patches show the same thing "
        f"{pattern.x:.0%} across and {pattern.y:.0%} down, or where a flip or turn moves that place"
    ]


def _likeness_failures(synthetic: DistanceRecord, real: DistanceRecord | None) -> list[str]:
    if not real:
        return ["there are too few real cases to compare with"]
    return [
        f"{name} is {getattr(synthetic, name):.2f}, against {getattr(real, name):.2f} for real patches: {meaning}"
        for name, (share, floor, meaning) in LEAST.items()
        if getattr(synthetic, name) <= max(share * getattr(real, name), floor)
    ]
