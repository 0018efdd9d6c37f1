"""Plain sentences that summarise a result's metrics and warn of their limits."""

from collections.abc import Mapping, Sequence

from wsi_ipf.core.names import MAX_NAMED
from wsi_ipf.core.progress import pluralise
from wsi_ipf.experiment.caveats import UNCHECKED_LEAK_CAVEATS
from wsi_ipf.experiment.pages import format_interval, format_limit
from wsi_ipf.experiment.results import SIGNIFICANCE_LEVEL
from wsi_ipf.pathology.report.metrics import MetricsDict


def summarise_evaluation(metrics: MetricsDict, far: Sequence[str], disagreeing: Sequence[str]) -> dict[str, list[str]]:
    """Return an evaluation's `finding` and `warnings`, as lists of sentences.

    Args:
        metrics: The evaluation's metrics.
        far: The cases that lie far from the training patches.
        disagreeing: The cases whose slides get different calls.
    """
    case = metrics["results"][0]["case"]
    finding = [f"The model {describe_performance(case, metrics['marks'])}.", compare_with_chance(case)]
    warnings = _out_of_distribution_warnings(far) + disagreement_warnings(disagreeing) + site_warnings(metrics)
    return {"finding": finding, "warnings": warnings}


def beats_chance(case: MetricsDict, p: float | None = None) -> bool:
    """Return whether the AUC's interval lies above 0.5, and the model's permutation test, if it has one, agrees."""
    return case["auc"] is not None and case["intervals"]["auc"][0] > 0.5 and (p is None or p <= SIGNIFICANCE_LEVEL)


def compare_with_chance(case: MetricsDict, p: float | None = None) -> str:
    """Return one verdict from the AUC's interval and from `p`, that of the model's own permutation test."""
    if case["auc"] is None:
        return "With one class only, this cohort cannot tell whether it separates the classes."
    low, high = case["intervals"]["auc"]
    if high < 0.5:
        return "The model does worse than chance."
    if p is None:
        if low > 0.5:
            return "The model does better than chance."
        return "The AUC's interval spans 0.5, so these cases cannot tell the model from chance."
    shuffles = f"refitted to shuffled labels, it did as well in {p:.1%} of the tries (p = {p:.3f})"
    if beats_chance(case, p):
        return f"The model does better than chance: {shuffles}."
    if low <= 0.5 and p > SIGNIFICANCE_LEVEL:
        return f"These cases cannot tell the model from chance: {shuffles}."
    interval = "its interval lies above 0.5" if low > 0.5 else "its interval still spans 0.5"
    return f"The evidence that the model beats chance is borderline: {shuffles}, while {interval}."


def _out_of_distribution_warnings(cases: Sequence[str]) -> list[str]:
    if not cases:
        return []
    named = ", ".join(cases[:MAX_NAMED])
    if len(cases) > MAX_NAMED:
        named += " and others"
    return [f"Far from the training patches, and so not to be trusted: {pluralise(len(cases), 'case')} ({named})."]


def disagreement_warnings(cases: Sequence[str]) -> list[str]:
    """Return a warning if any case's slides disagree. It names no case, as it goes on the model's card."""
    if not cases:
        return []
    return [f"In {pluralise(len(cases), 'case')}, the slides disagree. A case is called by all its patches together."]


def describe_performance(case: MetricsDict, caveat_keys: Sequence[str] = ()) -> str:
    """Return how a model did, for the middle of a sentence. Cases are called unseen only if that was checked."""
    noun = "unseen case" if set(caveat_keys).isdisjoint(UNCHECKED_LEAK_CAVEATS) else "case"
    right = round(case["accuracy"] * case["count"], 1)
    called = f"called {right:g} of {pluralise(case['count'], noun)} correctly"
    if "deviation_over_repeats" in case:
        called += " on average"
    elif case.get("splits", 1) > 1:
        called += f", on average over {case['splits']} rounds of cross-validation"
    if case["auc"] is None:
        return called
    interval = format_interval(case["intervals"]["auc"])
    return f"{called}, with a {auc_name(case)} of {case['auc']:.2f} (95% interval {interval})"


def auc_name(case: MetricsDict) -> str:
    """Return what the AUC in these case metrics is called in a sentence."""
    return "mean one-against-rest case AUC" if "classes" in case else "case AUC"


def describe_difference(cases: Mapping[str, MetricsDict], comparison: MetricsDict) -> str:
    """Return both AUCs and their difference, to end a sentence. `cases` has each side's metrics by name."""
    (first, first_case), (second, second_case) = cases.items()
    value, low, high = (format_limit(comparison["auc"][key], 2) for key in ("value", "low", "high"))
    joint = "; on the one split that both have, they show" if comparison.get("first_split_only") else ","
    return (
        f"the {auc_name(first_case)} is {first_case['auc']:.2f} for {first} and {second_case['auc']:.2f} for {second}"
        f"{joint} a difference of {value} (95% interval {low} to {high})"
    )


def describe_cases_needed(comparison: MetricsDict) -> str:
    """Return a sentence, with a leading space, on the cases that an undecided comparison needs, or ""."""
    needed = comparison["needed"]
    if not needed:
        return ""
    return f" About {needed['cases']:,} cases would show a gain of {needed['gain']:.2f} four times in five."


def site_warnings(metrics: MetricsDict) -> list[str]:
    """Return a warning if the site predicts the label."""
    site = metrics["site"]
    if not site or not site["predicts_label"]:
        return []
    remedy = " Run again with --site-folds." if metrics.get("folds") == "stratified" else ""
    return [f"Site predicts the label (p = {site['p']:.2g}), so recognising the site is enough to score well.{remedy}"]
