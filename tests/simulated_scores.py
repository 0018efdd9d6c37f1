"""Simulated cohorts, scored by regressions that are refitted in every fold.

Run as a script, it prints the tables of docs/statistics.md from more cohorts than the tests have time for.
"""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from scipy.special import expit, ndtr, ndtri

from classify.comparison import ModelScores, PairedComparison, comparison_verdict
from classify.cross_validation import count_splits
from classify.intervals import repeated_newcombe_interval
from classify.metrics import BinaryMetrics, CaseTally, pair_weights, pair_wins

# Ways in which an arm turns the same logits into probabilities.
SCORE_SHAPES = {
    "plain": expit,
    "confident": lambda logits: expit(8 * logits),
    "timid": lambda logits: expit(logits / 8),
    "saturated": lambda logits: expit(8 * logits).round(3),
    "hard calls": lambda logits: (logits > 0).astype(float),
    "skewed": lambda logits: expit(logits) ** 4,
}


@dataclass(frozen=True)
class Design:
    """A simulated study, in which two arms see Gaussian features of the same cases."""

    distances: tuple[float, float]  # between the classes' means, for each arm
    correlation: float = 0.9  # of the arms' noise; that of their scores is then about 0.8
    features: int = 6
    cases: tuple[int, int] = (12, 12)  # positive and negative
    fold_count: int = 5
    shapes: tuple[str, str] = ("plain", "plain")  # each arm's key in SCORE_SHAPES
    same_folds: bool = True
    spreads: tuple[float, float] = (1, 1)  # of each arm's positive cases, where the negatives' is 1
    splits: int = 1
    first_split: int = 0  # another number draws other splits, as another seed does

    @property
    def targets(self):
        """The targets: whether each case is positive."""
        return np.arange(sum(self.cases)) < self.cases[0]

    def folds(self, arm=0, split=0):
        """Return the name of each case's fold in one arm."""
        folds = (np.arange(sum(self.cases)) % self.fold_count).astype(str)
        split += self.first_split
        if split or (arm and not self.same_folds):
            for in_class in (self.targets, ~self.targets):
                folds[in_class] = np.random.default_rng(in_class.argmax() + 1000 * split).permutation(folds[in_class])
        return folds

    def all_folds(self, arm=0):
        """Return each case's fold, or splits x cases if there are several splits."""
        return np.array([self.folds(arm, split) for split in range(self.splits)]).squeeze()


@dataclass(frozen=True)
class FixedDesign:
    """An external cohort, which two finished models of the same AUC score."""

    cases: tuple[int, int]  # positive and negative
    spreads: tuple[float, float] = (0.5, 2)  # of each model's positive scores, where the negatives' is 1
    auc: float = 0.8
    correlation: float = 0.7
    second_shape: str = "plain"


FIXED_DESIGNS = {
    "12 + 12": FixedDesign((12, 12)),
    "6 + 18": FixedDesign((6, 18)),
    "10 + 30": FixedDesign((10, 30)),
    "10 + 90": FixedDesign((10, 90)),
    "25 + 75": FixedDesign((25, 75)),
    "75 + 25": FixedDesign((75, 25)),
    "25 + 75, both wide": FixedDesign((25, 75), spreads=(3, 3)),
    "25 + 75, close models": FixedDesign((25, 75), spreads=(0.7, 1.4), auc=0.9, correlation=0.97),
    "50 + 50, one skewed": FixedDesign((50, 50), second_shape="skewed"),
    "100 + 300": FixedDesign((100, 300)),
    "100 + 900, one skewed": FixedDesign((100, 900), second_shape="skewed"),
}

PAPERS_GAIN = Design((1.78, 1.27))  # true AUCs of 0.84 and 0.73
EQUAL_ARMS = Design((1.5, 1.5))
UNEQUAL_SPREADS = Design((1.2 * np.hypot(1, 0.5), 1.2 * np.hypot(1, 2)), features=1, spreads=(0.5, 2))
NULL_DESIGNS = {
    "equal": EQUAL_ARMS,
    "equal, unrelated": replace(EQUAL_ARMS, correlation=0),
    "equal, in other folds": replace(EQUAL_ARMS, same_folds=False),
    "useless": Design((0, 0)),
    "useless, unrelated": Design((0, 0), correlation=0),
    "one feature": Design((0.8, 0.8), correlation=0.5, features=1),
    "30 features": Design((2, 2), features=30),
    "60 features": Design((2.3, 2.3), features=60),
    "3 folds": replace(EQUAL_ARMS, fold_count=3),
    "10 folds": replace(EQUAL_ARMS, fold_count=10),
    "6 + 18 cases": replace(EQUAL_ARMS, correlation=0.5, cases=(6, 18)),
    "30 + 30 cases, 20 features": Design((1.3, 1.3), features=20, cases=(30, 30)),
    "confident against timid": replace(EQUAL_ARMS, shapes=("confident", "timid")),
    "one skewed": replace(EQUAL_ARMS, correlation=0.97, cases=(24, 24), shapes=("skewed", "plain")),
    "one saturated": Design((2.6, 2.6), correlation=0.5, shapes=("saturated", "plain")),
    "both saturated": Design((2, 2), correlation=0.5, cases=(8, 16), shapes=("saturated", "saturated")),
    "hard calls": Design((2, 2), correlation=0.5, shapes=("hard calls", "hard calls")),
    "8 + 24, unequal spreads": replace(UNEQUAL_SPREADS, cases=(8, 24)),
    "25 + 75, unequal spreads": replace(UNEQUAL_SPREADS, cases=(25, 75)),
}
COVERAGE_DESIGNS = {
    "random labels": Design((0, 0)),
    "a weak signal": Design((0.7, 0.7), features=3),
    "a strong signal": Design((2.6, 2.6)),
    "8 + 16 cases, 2 folds": replace(EQUAL_ARMS, cases=(8, 16), fold_count=2),
    "30 + 30 cases, 20 features": Design((1.3, 1.3), features=20, cases=(30, 30)),
}
REPEATED_DESIGNS = {
    **COVERAGE_DESIGNS,
    "random labels, 60 features": Design((0, 0), features=60),
    "random labels, 8 + 16 cases": Design((0, 0), features=20, cases=(8, 16)),
    "6 + 18 cases": replace(EQUAL_ARMS, cases=(6, 18)),
}


@cache
def simulate_scores(design, cohorts, seed=0, split=0):
    """Return probabilities (arms x cohorts x cases), and the mean true AUC of the folds' models (arms x cohorts)."""
    rng = np.random.default_rng(seed)
    targets = design.targets
    first_noise, independent_noise = rng.normal(size=(2, cohorts, len(targets), design.features))
    second_noise = design.correlation * first_noise + np.sqrt(1 - design.correlation**2) * independent_noise
    probabilities = np.zeros((2, cohorts, len(targets)))
    true_aucs = np.zeros((2, cohorts))
    for arm, noise in enumerate((first_noise, second_noise)):
        shift = design.distances[arm] / np.sqrt(design.features)
        spread = design.spreads[arm]
        features = np.where(targets[:, None], shift + spread * noise, noise)
        to_probability = SCORE_SHAPES[design.shapes[arm]]
        for fold in np.unique(design.folds()):
            test = design.folds(arm, split) == fold
            mean = features[:, ~test].mean(1, keepdims=True)
            std = features[:, ~test].std(1, keepdims=True)
            standardised = np.dstack([(features - mean) / std, np.ones(features.shape[:2])])
            weights = _fit_logistic(standardised[:, ~test], targets[~test])
            probabilities[arm][:, test] = to_probability((standardised[:, test] @ weights)[..., 0])
            direction = weights[:, :-1, 0] / std[:, 0]
            separation = shift * direction.sum(1) / np.linalg.norm(direction, axis=1)
            true_aucs[arm] += ndtr(separation / np.hypot(1, spread)) / design.fold_count
    return probabilities, true_aucs


def simulate_splits(design, cohorts, seed=0):
    """Return probabilities (arms x cohorts x splits x cases), and the mean true AUC of all folds' models."""
    splits = [simulate_scores(design, cohorts, seed, split) for split in range(design.splits)]
    probabilities, true_aucs = zip(*splits, strict=True)
    return np.stack(probabilities, 2), np.mean(true_aucs, 0)


def _fit_logistic(features, targets):
    """Fit ridge logistic regressions to all cohorts by Newton's method. The last feature is the intercept."""
    width = features.shape[2] - 1
    ridge = np.append(np.full(width, max(1, width / 10)), 0)
    class_weights = 0.5 / np.where(targets, targets.mean(), 1 - targets.mean())[:, None]
    transposed = features.swapaxes(1, 2)
    weights = np.zeros((len(features), width + 1, 1))
    for _ in range(3):
        fitted = expit(features @ weights)
        gradient = transposed @ (class_weights * (fitted - targets[:, None])) + ridge[:, None] * weights
        hessian = transposed @ (class_weights * fitted * (1 - fitted) * features) + np.diag(ridge)
        weights -= np.linalg.solve(hessian, gradient)
    return weights


def simulate_pairs(design, cohorts, seed=0):
    """Return the comparison of the two arms in each simulated cohort."""
    targets = design.targets[:, None]
    folds = [design.all_folds(arm) for arm in (0, 1)]
    probabilities, _ = simulate_splits(design, cohorts, seed)
    pairs = []
    for scores in probabilities.swapaxes(0, 1):
        first, second = (ModelScores(targets, folds[arm], scores[arm][..., None]) for arm in (0, 1))
        pairs.append(PairedComparison(first, second))
    return pairs


def comparison_rates(design, cohorts, seed=0):
    """Return the share of cohorts with each verdict, and of those whose interval covers the true AUC difference."""
    differences = [pair.auc_difference() for pair in simulate_pairs(design, cohorts, seed)]
    _, true_aucs = simulate_splits(design, cohorts, seed)
    true_differences = true_aucs[0] - true_aucs[1]
    verdicts = np.array([comparison_verdict(difference) for difference in differences])
    covered = [low <= true <= high for (_, low, high), true in zip(differences, true_differences, strict=True)]
    return {
        "higher": np.mean(verdicts == "higher"),
        "lower": np.mean(verdicts == "lower"),
        "covered": np.mean(covered),
    }


def fixed_model_rates(design, cohorts, seed=0):
    """Return the share of cohorts in which two fixed models of equal AUC are called different."""
    rng = np.random.default_rng(seed)
    targets = np.arange(sum(design.cases)) < design.cases[0]
    no_folds = np.full(len(targets), "")
    spreads = np.array(design.spreads)[:, None]
    shifts = ndtri(design.auc) * np.hypot(1, spreads)
    covariance = [[1, design.correlation], [design.correlation, 1]]
    different = 0
    for noise in rng.multivariate_normal([0, 0], covariance, (cohorts, len(targets))):
        first, second = np.where(targets, shifts + spreads * noise.T, noise.T)
        pair = [expit(first), SCORE_SHAPES[design.second_shape](second)]
        scores = [ModelScores(targets[:, None], no_folds, side[None, :, None]) for side in pair]
        different += comparison_verdict(PairedComparison(*scores).auc_difference()) != "cannot tell"
    return different / cohorts


def interval_coverage(design, cohorts, seed=0):
    """Return how often each of the first arm's intervals covers the value that such a cohort gives on average."""
    probabilities, true_aucs = simulate_scores(design, cohorts, seed)
    estimates_by_cohort = []
    for scores in probabilities[0]:
        tally = CaseTally(design.targets, design.folds(), np.arange(len(scores)), scores[None])
        estimates_by_cohort.append(BinaryMetrics(tally).estimates)
    true_values = {
        name: np.mean([estimates[name].value for estimates in estimates_by_cohort]) for name in estimates_by_cohort[0]
    }
    true_values |= dict.fromkeys(("auc", "auc_pooled"), true_aucs[0].mean())
    return {
        name: np.mean([estimates[name].low <= true <= estimates[name].high for estimates in estimates_by_cohort])
        for name, true in true_values.items()
    }


def repeated_aucs(design, cohorts, seed=0):
    """Return the first arm's AUC over all splits with its limits (3 x cohorts), and its true AUC in each cohort."""
    probabilities, true_aucs = simulate_splits(design, cohorts, seed)
    folds = design.all_folds()
    is_paired = pair_weights(design.targets, folds).any(0)
    estimates = []
    for scores in probabilities[0]:
        auc = pair_wins(design.targets, folds, scores)[is_paired].mean()
        estimates.append([auc, *repeated_newcombe_interval(auc, *design.cases, is_paired.sum())])
    return np.transpose(estimates), true_aucs[0]


def repeated_coverage(design, cohorts, seed=0):
    """Return how often the interval over as many splits as a study would take covers the true AUC."""
    design = replace(design, splits=count_splits(sum(design.cases)))
    (_, lows, highs), true_aucs = repeated_aucs(design, cohorts, seed)
    return np.mean((lows <= true_aucs) & (true_aucs <= highs))


def _print_shares(title, shares):
    print(f"{title:28}", *(f"{name} {share:6.1%} " for name, share in shares.items()))


if __name__ == "__main__":
    _print_shares("the paper's gain", comparison_rates(PAPERS_GAIN, 4000))
    for title, design in NULL_DESIGNS.items():
        _print_shares(title, comparison_rates(design, 500))
    for title, design in FIXED_DESIGNS.items():
        cohorts = 3000 if sum(design.cases) <= 24 else 300
        _print_shares(title, {"different": fixed_model_rates(design, cohorts)})
    for title, design in REPEATED_DESIGNS.items():
        _print_shares(title, {"covered over many splits": repeated_coverage(design, 400)})
    for title, design in COVERAGE_DESIGNS.items():
        _print_shares(title, interval_coverage(design, 1500, seed=1))
