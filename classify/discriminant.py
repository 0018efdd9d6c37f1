"""Fisher's linear discriminant of patches, which is fitted from a few statistics of a cohort.

The statistics of several cohorts add up to those of their union, so labs can fit one model without sharing patches.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import NamedTuple, Self

import torch
from torch import Tensor

SHRINKAGE = 0.6  # the identity's share of the covariance
STD_FLOOR = 0.05  # of the features' mean std, so that a feature that hardly varies is not amplified
CLASS_SEPARATION = 5.0  # in logits, of a class's mean training patch from that of the nearest other class
BALANCING_ITERATIONS = 100
CONTRADICTION_Z = 1.64  # a pair of classes is ranked the wrong way round at a one-sided p of 0.05
MIN_PATCH_AUC = 0.6  # four standard errors above chance, for 500 patches of each of two classes
MAX_SAMPLED_PATCHES = 2048  # of a case, for its covariance. After shrinkage, more would hardly change the weights.
CHUNK_PATCHES = 256  # are converted to float64 at a time, which is ten times as fast as a whole slide's


class CaseMoments(NamedTuple):
    """What a discriminant needs of some cases before their labels are known, in float64.

    Attributes:
        means: Each case's mean features, cases x width.
        within: The covariance of patches about their own case's mean, averaged over the cases.
    """

    means: Tensor
    within: Tensor

    @classmethod
    def from_bags(cls, bags: Iterable[Tensor], tissue: Sequence[Tensor] | None = None) -> Self:
        """Summarise each case's features, patches x width, reading one bag at a time.

        `tissue` gives each patch's weight within its case. By default they weigh alike.
        """
        means = []
        within = torch.zeros((), dtype=torch.float64)
        for index, bag in enumerate(bags):
            shares = patch_shares(bag, tissue[index] if tissue else None)
            means.append(mean_features(bag, shares))
            deviations = weighted_deviations(bag, shares, means[-1])
            within = within + deviations.T @ deviations
        return cls(torch.stack(means), within / len(means))


def patch_shares(bag: Tensor, tissue: Tensor | None) -> Tensor:
    """Return each patch's share in its case, in float64."""
    weights = torch.ones(len(bag), dtype=torch.float64) if tissue is None else tissue.double()
    return weights / weights.sum()


def mean_features(bag: Tensor, shares: Tensor) -> Tensor:
    """Return the weighted mean of a bag's features, in float64."""
    chunks = zip(bag.split(CHUNK_PATCHES), shares.split(CHUNK_PATCHES), strict=True)
    return torch.stack([chunk_shares @ patches.double() for patches, chunk_shares in chunks]).sum(0)


def project(bag: Tensor, weights: Tensor) -> Tensor:
    """Return `bag @ weights.T` in float64."""
    return torch.cat([patches.double() @ weights.T for patches in bag.split(CHUNK_PATCHES)])


def sample_evenly(bag: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
    """Return at most `MAX_SAMPLED_PATCHES` of a bag, spread evenly over its tissue, and their shares."""
    if len(bag) <= MAX_SAMPLED_PATCHES:
        return bag, shares
    quantiles = (torch.arange(MAX_SAMPLED_PATCHES, dtype=torch.float64) + 0.5) / MAX_SAMPLED_PATCHES
    sample = bag[torch.searchsorted(shares.cumsum(0), quantiles)]
    return sample, patch_shares(sample, None)


def weighted_deviations(bag: Tensor, shares: Tensor, mean: Tensor) -> Tensor:
    """Return the matrix D, patches x width, for which D'D is the bag's covariance about `mean`."""
    sample, sample_shares = sample_evenly(bag, shares)
    return (sample - mean).mul_(sample_shares.sqrt()[:, None])


class ClassStatistics(NamedTuple):
    """All that the discriminant's weights need of a cohort, in float64. Every case weighs alike in them.

    Attributes:
        cases: The number of cases in each class, which is the class's weight when cohorts are pooled.
        means: The mean of each class's case means, classes x width.
        within: The covariance of patches about their own case's mean, width x width.
        between: Each feature's variance of the case means about their class's mean.
    """

    cases: Tensor
    means: Tensor
    within: Tensor
    between: Tensor

    @classmethod
    def from_bags(cls, bags: Iterable[Tensor], classes: Tensor, tissue: Sequence[Tensor] | None = None) -> Self:
        """Summarise each case's features and class index. `CaseMoments.from_bags` describes the arguments."""
        return cls.from_moments(CaseMoments.from_bags(bags, tissue), classes)

    @classmethod
    def from_moments(cls, moments: CaseMoments, classes: Tensor) -> Self:
        """Summarise the cases' moments and class indices."""
        case_means, within = moments
        cases = classes.bincount().double()
        means = torch.stack([case_means[classes == index].mean(0) for index in range(len(cases))])
        return cls(cases, means, within, between=(case_means - means[classes]).square().mean(0))

    @classmethod
    def pool(cls, cohorts: Sequence["ClassStatistics"]) -> Self:
        """Return the statistics of the union of several cohorts."""
        cases = torch.stack([cohort.cases for cohort in cohorts]).sum(0)
        means = torch.stack([cohort.cases[:, None] * cohort.means for cohort in cohorts]).sum(0) / cases[:, None]
        within = torch.zeros_like(cohorts[0].within)
        between = torch.zeros_like(cohorts[0].between)
        for cohort in cohorts:
            within += cohort.cases.sum() * cohort.within
            between += cohort.cases.sum() * cohort.between + cohort.cases @ (cohort.means - means).square()
        return cls(cases, means, within / cases.sum(), between / cases.sum())

    @property
    def mean(self) -> Tensor:
        """The mean of all the case means."""
        return self.cases @ self.means / self.cases.sum()

    @property
    def centre(self) -> Tensor:
        """The mean of the class means."""
        return self.means.mean(0)

    def centred_on(self, other: "ClassStatistics") -> Self:
        """Move all the class means by one offset onto another cohort's centre, which undoes a shift in stain."""
        return self._replace(means=self.means - self.centre + other.centre)

    def shrunk_covariance(self) -> tuple[Tensor, Tensor]:
        """Return the shrunk within-case covariance of the standardised features, and the stds that standardise them."""
        between_classes = self.cases @ (self.means - self.mean).square() / self.cases.sum()
        std = (self.within.diagonal() + self.between + between_classes).sqrt()
        std += STD_FLOOR * std.mean() + 1e-12
        within = self.within / (std * std[:, None])
        # Where each case has one patch, the identity is all that there is.
        identity = torch.eye(len(std), dtype=torch.float64) * within.diagonal().mean().clamp(min=1e-6)
        return torch.lerp(within, identity, SHRINKAGE), std

    def solve(self) -> tuple[Tensor, Tensor]:
        """Return the discriminant's weights, classes x width, and Fisher's biases."""
        covariance, std = self.shrunk_covariance()
        offsets = (self.means - self.centre) / std
        weights = torch.cholesky_solve(offsets.T, torch.linalg.cholesky(covariance)).T

        # The distances are squared Mahalanobis distances.
        products = weights @ offsets.T
        to_centre = products.diagonal()
        scale = scale_of_logits(products)
        weights = scale * weights / std
        return weights, -weights @ self.centre - scale * to_centre / 2


def scale_of_logits(products: Tensor) -> Tensor:
    """Return the factor that sets the classes `CLASS_SEPARATION` apart, from the inner products of their offsets.

    Fisher's own scale takes the patches for independent, and would be sure of every case. `products` may be a batch.
    """
    to_centre = products.diagonal(dim1=-2, dim2=-1)
    distances = to_centre[..., :, None] + to_centre[..., None, :] - 2 * products
    distances.diagonal(dim1=-2, dim2=-1).fill_(torch.inf)
    return CLASS_SEPARATION / distances.amin(-1).mean(-1).clamp(min=1e-12)


@dataclass(frozen=True)
class OtherCohort:
    """Another lab's cohort, as a fit is given it.

    Attributes:
        statistics: Its statistics. Their `cases` are the most that it may weigh.
        synthetic: Whether they are those of synthetic patches, which are checked more strictly, and centred.
        share_of_own: If its patients were not counted, it weighs at most this share of the lab's own cases.
        classes_differ: Whether its synthetic patches passed the function of that name.
    """

    statistics: ClassStatistics
    synthetic: bool = False
    share_of_own: float | None = None
    classes_differ: bool = True

    def adapt_to(self, own: ClassStatistics, case_means: Tensor, classes: Tensor) -> ClassStatistics | None:
        """Return the statistics to pool with the lab's own, or None if its labels do not hold up."""
        return self.weighed_against(own) if self.holds_up(case_means, classes) else None

    def holds_up(self, case_means: Tensor, classes: Tensor) -> Tensor:
        """Return whether to learn from it beside the lab's own cases. `classes` may be labellings x cases."""
        logits = case_means @ self._weights.T
        if not self.synthetic:  # real patients are given the benefit of the doubt
            return ~labels_clearly_contradict(logits, classes)
        return ~labels_contradict(logits, classes) & self.classes_differ

    @cached_property
    def _weights(self) -> Tensor:
        """The weights of a discriminant of this cohort alone, which every fold of every split asks for."""
        weights, _ = self.statistics.solve()
        return weights

    def cases_beside(self, own_cases: Tensor) -> Tensor:
        """Return the weight of each of its classes beside so many of the lab's own cases, which may be a batch."""
        cases = self.statistics.cases.expand_as(own_cases)
        return cases.minimum(self.share_of_own * own_cases) if self.synthetic and self.share_of_own else cases

    def weighed_against(self, own: ClassStatistics) -> ClassStatistics:
        """Return the statistics with the weight, and on the centre, that they get beside the lab's own."""
        if not self.synthetic:
            return self.statistics
        return self.statistics._replace(cases=self.cases_beside(own.cases)).centred_on(own)


class Discriminant(NamedTuple):
    """A fitted discriminant.

    Attributes:
        weights: Classes x width, in float64.
        biases: The bias of each class's logit.
        own: The statistics of the lab's own cases.
        others: What each other cohort added, or None for one that was left out.
    """

    weights: Tensor
    biases: Tensor
    own: ClassStatistics
    others: list[ClassStatistics | None]


def fit_discriminant(
    bags: Sequence[Tensor],
    classes: Tensor,
    others: Sequence[OtherCohort] = (),
    tissue: Sequence[Tensor] | None = None,
    moments: CaseMoments | None = None,
) -> Discriminant:
    """Fit a shrinkage linear discriminant to patches, in which cases weigh alike, as do classes.

    It is Fisher's discriminant, with the covariance of patches about their own case's mean: thousands of patches tell
    which directions vary by chance, and so the few cases need only place the classes.

    Args:
        bags: Each case's features, patches x width.
        classes: Each case's class index.
        others: Other labs' cohorts. The weights are then those of the union.
        tissue: For each case, the weight of each patch within it. By default they weigh alike.
        moments: The bags' moments, if they are known already.
    """
    moments = moments or CaseMoments.from_bags(bags, tissue)
    own = ClassStatistics.from_moments(moments, classes)
    adapted = [other.adapt_to(own, moments.means, classes) for other in others]
    cohorts = [own, *filter(None, adapted)]
    weights, biases = ClassStatistics.pool(cohorts).solve()
    logits = [project(bag, weights) for bag in bags]
    shares = [patch_shares(case_logits, tissue[index] if tissue else None) for index, case_logits in enumerate(logits)]
    return Discriminant(weights, _balance_biases(weights, biases, logits, shares, classes, cohorts), own, adapted)


def _balance_biases(
    weights: Tensor,
    biases: Tensor,
    logits: Sequence[Tensor],
    shares: Sequence[Tensor],
    classes: Tensor,
    cohorts: Sequence[ClassStatistics],
) -> Tensor:
    """Return the biases under which all classes get the same mean probability, by iterative scaling.

    A patchy disease has a few extreme patches among many plain ones. Fisher's own biases would call its cases healthy.
    Only the first cohort's patches are at hand, so they stand in for each other cohort's, moved to its class means.
    """
    own = cohorts[0]
    bag_sizes = torch.tensor([len(case_logits) for case_logits in logits])
    patch_classes = classes.repeat_interleave(bag_sizes)
    share_of_class = torch.cat(list(shares)) / own.cases[patch_classes]
    own_logits = torch.cat(list(logits))
    all_cases = torch.stack([cohort.cases for cohort in cohorts]).sum(0)
    shifts = [(cohort.means - own.means) @ weights.T for cohort in cohorts]
    patch_logits = torch.cat([own_logits + shift[patch_classes] for shift in shifts])
    patch_weights = torch.cat([share_of_class * (cohort.cases / all_cases)[patch_classes] for cohort in cohorts])
    # A change of the biases multiplies each class's odds, so the exponentials are taken only once.
    odds = (patch_logits + biases).softmax(1).T.contiguous()
    factors = torch.ones_like(biases)
    for _ in range(BALANCING_ITERATIONS):
        factors = 1 / (odds @ (patch_weights / (factors @ odds)))
    return biases + factors.log()


def labels_contradict(logits: Tensor, classes: Tensor) -> Tensor:
    """Return whether cases' logits rank the classes the wrong way round: on average, or clearly for any two.

    Args:
        logits: Cases x classes, from a model that has not seen these cases.
        classes: Each case's class index, or labellings x cases for an answer to each.
    """
    aucs, _ = _pairwise_aucs(logits, classes)
    return (aucs.mean(0) < 0.5) | labels_clearly_contradict(logits, classes)


def labels_clearly_contradict(logits: Tensor, classes: Tensor) -> Tensor:
    """Return whether cases' logits rank any two classes the wrong way round, by more than chance explains."""
    aucs, null_stds = _pairwise_aucs(logits, classes)
    return (aucs < 0.5 - CONTRADICTION_Z * null_stds).any(0)


def classes_differ(bags: Sequence[Tensor]) -> bool:
    """Return whether a discriminant of every second patch tells the others apart, which shuffled labels do not allow.

    Args:
        bags: The features of each class, patches x width, with at least two patches each.
    """
    indices = torch.arange(len(bags))
    weights, _ = ClassStatistics.from_bags((bag[::2] for bag in bags), indices).solve()
    held_out = [bag[1::2] for bag in bags]
    classes = indices.repeat_interleave(torch.tensor([len(bag) for bag in held_out]))
    aucs, _ = _pairwise_aucs(torch.cat(held_out).double() @ weights.T, classes)
    return bool(aucs.mean() >= MIN_PATCH_AUC)


def _pairwise_aucs(logits: Tensor, classes: Tensor) -> tuple[Tensor, Tensor]:
    """Return the AUC between each two classes, and its std under chance, as in Mann and Whitney's test."""
    aucs = []
    null_variances = []
    for first, second in combinations(range(logits.shape[1]), 2):
        margins = logits[:, first] - logits[:, second]
        in_first = (classes == first).double()
        in_second = (classes == second).double()
        pairs = in_first.sum(-1) * in_second.sum(-1)
        signs = (margins[:, None] - margins).sign().double()
        aucs.append(((in_first @ signs * in_second).sum(-1) / pairs + 1) / 2)
        null_variances.append(((in_first + in_second).sum(-1) + 1) / (12 * pairs))
    return torch.stack(aucs), torch.stack(null_variances).sqrt()
