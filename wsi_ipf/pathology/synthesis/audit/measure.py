"""The audit's figures for one synthetic set."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from classify.backbones import Encoder
from classify.fitting import outputs
from gan.fixed_pattern import FixedPattern, fixed_pattern, reduced
from gan.quality import MIN_SET, Likeness, likeness
from wsi_ipf.experiment.backbones import Backbone, find_backbone
from wsi_ipf.pathology.store import View
from wsi_ipf.pathology.store.audit_record import (
    CAVEATS,
    Distances,
    Figures,
    Nearness,
    Reference,
    Searched,
    Similarities,
)
from wsi_ipf.pathology.store.feeding import Resizer, batch_size, fed
from wsi_ipf.pathology.store.verdicts import COPIES
from wsi_ipf.pathology.synthesis.audit.copies import Copies, CopyFinder, Pair, Search
from wsi_ipf.workflow.devices import Compute

ENCODER, TOKEN_PX = "vit_small_patch14_dinov2.lvd142m", 14
MAX_ENCODED = 500  # of each set; every patch is checked for copying
MAX_AVERAGED = 1000  # of each set, in the search for a fixed pattern
ROUNDS = 10
# What passes: conventions, fixed beforehand. Precision and recall must pass a share of the real figure, and a floor.
MAX_COPIED, EXACT_COPY = 0.01, 0.95
MAX_FIXED_PATTERN = 0.25
LEAST = {"precision": (0.5, 0.2, "too few look like tissue"), "recall": (0.25, 0.1, "they lack its variety")}


def find_encoder() -> Backbone:
    return find_backbone(ENCODER, 4 * TOKEN_PX)


def input_px(side: int) -> int:
    """A token for every 8 px, up to the usual 224 px."""
    return TOKEN_PX * min(16, max(4, side // 8))


class Auditor:
    """Real and synthetic patches are both reduced to `side`, so that resolution alone tells neither from the other."""

    def __init__(
        self, training: Mapping[str, View], held_out: Mapping[str, View], side: int, encoder: Backbone, device: str
    ) -> None:
        self.training, self.held_out, self.side = training, held_out, side
        self.input_px = input_px(side)
        self.encoder = Encoder(replace(encoder.settings.encoder, size=self.input_px), encoder.weights).to(device)
        self.compute = Compute.on(device)
        self.finder = CopyFinder(training, held_out, side, device)
        self._real: dict[str, tuple[Tensor, np.ndarray, Tensor | None]] = {}

    def audit(self, label: str, synthetic: View, searched: Searched) -> tuple[Figures, list[Pair]]:
        copies = self.finder.find(label, synthetic)
        whole, moved = (_nearness(search) for search in copies)
        distances, real = self._likeness(label, synthetic)
        training = self.training[label]
        pattern = fixed_pattern(self._reduced(synthetic), self._reduced(training))
        failures = _copy_failures(copies) + _pattern_failures(pattern) + _likeness_failures(distances, real)
        figures = Figures(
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
            caveat=CAVEATS.get(searched),
            against=Reference(
                cases=len(training.by_case()), patches=len(training), held_out_patches=len(self.held_out.get(label, ()))
            ),
        )
        return figures, self.finder.closest_pairs(synthetic, copies)

    def _likeness(self, label: str, synthetic: View) -> tuple[Distances, Distances | None]:
        """Of the synthetic and of real patches. In each round, sets of one size meet the same reference."""
        if label not in self._real:
            view, held = self.training[label].balanced(MAX_ENCODED), self.held_out.get(label)
            cases = np.array(view.per_patch(lambda entry: entry.case))
            self._real[label] = (
                self._features(view),
                cases,
                self._features(held.balanced(MAX_ENCODED)) if held else None,
            )
        (real, cases, held_out), drawn = self._real[label], self._features(synthetic.balanced(MAX_ENCODED))
        random = np.random.default_rng(0)
        rounds = [(real, held_out)] * ROUNDS if held_out is not None else []
        for _ in range(0 if rounds else ROUNDS):
            half = torch.from_numpy(np.isin(cases, random.permutation(np.unique(cases))[::2]))
            if min(half.sum(), (~half).sum()) >= MIN_SET:
                rounds.append((real[half], real[~half]))
        if not rounds:
            return Distances(**likeness(real, drawn)._asdict()), None

        def mean(choose: Callable[[Tensor], Tensor]) -> Distances:
            measured = []
            for reference, other in rounds:
                chosen = choose(other)
                count = min(len(other), len(drawn))
                measured.append(likeness(reference, chosen[random.permutation(len(chosen))[:count]]))
            return Distances(**Likeness(*np.mean(measured, 0).tolist())._asdict())

        return mean(lambda other: drawn), mean(lambda other: other)

    def _reduced(self, view: View) -> Tensor:
        return reduced(fed(view.balanced(MAX_AVERAGED), self.side, self.compute))

    def _features(self, view: View) -> Tensor:
        resize = Resizer(self.side, self.input_px, self.compute.device)
        images = torch.cat([resize(batch) for batch in fed(view, self.side, self.compute)])
        batches = images.split(batch_size(self.input_px, self.compute))
        return torch.cat([outputs(self.encoder, batch) for batch in batches])


def _nearness(search: Search) -> Nearness:
    nearest, unseen = (
        Similarities(median=float(found.median()), highest=float(found.max()))
        for found in (search.matches.similarity, search.unseen)
    )
    return Nearness(nearest=nearest, nearest_unseen=unseen, copy_threshold=search.threshold)


def _copy_failures(copies: Copies) -> list[str]:
    copied = copies.copied
    if copied.double().mean() > MAX_COPIED or copies.best.similarity.max() >= EXACT_COPY:
        return [f"{int(copied.sum())} of the {len(copied)} patches {COPIES}"]
    return []


def _pattern_failures(pattern: FixedPattern) -> list[str]:
    if pattern.strength < MAX_FIXED_PATTERN:
        return []
    return [
        f"it has a fixed pattern of strength {pattern.strength:.2f}: its patches show the same thing "
        f"{pattern.x:.0%} across and {pattern.y:.0%} down, or where a flip or turn moves that place"
    ]


def _likeness_failures(synthetic: Distances, real: Distances | None) -> list[str]:
    if not real:
        return ["there are too few real cases to compare with"]
    return [
        f"{name} is {getattr(synthetic, name):.2f}, against {getattr(real, name):.2f} for real patches: {meaning}"
        for name, (share, floor, meaning) in LEAST.items()
        if getattr(synthetic, name) <= max(share * getattr(real, name), floor)
    ]
