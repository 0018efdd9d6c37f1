"""When a difference between two arms allows no conclusion, in a study and in `compare` alike."""

from collections.abc import Hashable, Mapping, Set
from typing import Any, NamedTuple, Self

from wsi_ipf.pathology.report.metrics import MetricsDict
from wsi_ipf.pathology.report.summary import beats_chance

NO_CONCLUSION = "no conclusion"
# Only its sender can search a received set for copies of their patients, which says nothing about its use here.
CONCLUSIVE_STANDINGS = ("passed", "likeness only")


class ChanceVerdicts(NamedTuple):
    """The runs that do not clearly beat chance, those among them whose AUC is no more than 0.5, and the primary run."""

    unproven: Set[Hashable] = frozenset()
    no_better: Set[Hashable] = frozenset()
    primary: Hashable = None

    @classmethod
    def from_metrics(cls, cases: Mapping[Any, MetricsDict], primary: Hashable, test: MetricsDict | None) -> Self:
        """Judge each run by its metrics by case, and the primary one by its permutation test too."""
        p_values = {primary: own_p_value(test)}
        unproven = {run for run, case in cases.items() if not beats_chance(case, p_values.get(run))}
        return cls(unproven, {run for run in unproven if (cases[run]["auc"] or 0) <= 0.5}, primary)

    def contradict(self, winner: Hashable, loser: Hashable) -> bool:
        """Return whether calling one run the better would imply a skill that it has not shown."""
        return winner in self.unproven and (winner == self.primary or loser in self.no_better)


def own_p_value(permutation_test: MetricsDict | None) -> float | None:
    """Return the permutation test's p if it is of the primary model, and not merely of the cohort."""
    return permutation_test["p"] if permutation_test and "name" in permutation_test else None
