"""Plain sentences that summarise a result's metrics and warn of their limits."""

from collections.abc import Mapping, Sequence

from wsi_ipf.core.listing import MAX_NAMED
from wsi_ipf.core.progress import pluralise
from wsi_ipf.experiment.caveats import UNCHECKED_LEAK_CAVEATS
from wsi_ipf.pathology.report.metrics import MetricsDict


def summarise_evaluation(metrics: MetricsDict, far: Sequence[str], disagreeing: Sequence[str]) -> dict[str, list[str]]:
    case = metrics["results"][0]["case"]
    if case["auc"] is None:
        chance = "With one class only, this cohort cannot tell whether it separates the classes."
    else:
        low, high = case["intervals"]["auc"]
        spanning = "The AUC's interval spans 0.5, so these cases cannot tell the model from chance."
        chance = spanning if low <= 0.5 <= high else f"The model does {'better' if low > 0.5 else 'worse'} than chance."
    unfamiliar = [_unfamiliar(far)] if far else []
    warnings = unfamiliar + disagreement_warnings(disagreeing) + site_warnings(metrics)
    return {"finding": [f"The model {describe_performance(case, metrics['marks'])}.", chance], "warnings": warnings}


def _unfamiliar(far: Sequence[str]) -> str:
    named = ", ".join(far[:MAX_NAMED]) + (" and others" if len(far) > MAX_NAMED else "")
    return f"Far from the training patches, and so not to be trusted: {pluralise(len(far), 'case')} ({named})."


def disagreement_warnings(cases: Sequence[str]) -> list[str]:
    """A study's warnings go on its model's card, so this names no case."""
    if not cases:
        return []
    return [f"In {pluralise(len(cases), 'case')}, the slides disagree. A case is called by all its patches together."]


def describe_performance(case: MetricsDict, caveat_keys: Sequence[str] = ()) -> str:
    """Return how a model did, for the middle of a sentence. Cases are called unseen only if that was checked."""
    noun = "unseen case" if set(caveat_keys).isdisjoint(UNCHECKED_LEAK_CAVEATS) else "case"
    right = round(case["accuracy"] * case["count"], 1)
    called = f"called {right:g} of {pluralise(case['count'], noun)} correctly"
    called += " on average" if "deviation_over_repeats" in case else ""
    if case["auc"] is None:
        return called
    low, high = case["intervals"]["auc"]
    return f"{called}, with a {auc_name(case)} of {case['auc']:.2f} (95% interval {low:.2f} to {high:.2f})"


def auc_name(case: MetricsDict) -> str:
    return "mean one-against-rest case AUC" if "classes" in case else "case AUC"


def describe_difference(cases: Mapping[str, MetricsDict], comparison: MetricsDict) -> str:
    """What follows a comparison's reading. `cases` holds the two sides' measures, by name."""
    (first, of_first), (second, of_second) = cases.items()
    value, low, high = (comparison["auc"][key] for key in ("value", "low", "high"))
    digits = 2 if min(abs(low), abs(high)) >= 0.005 else 4  # an end must not round to zero
    return (
        f"the {auc_name(of_first)} is {of_first['auc']:.2f} for {first} and {of_second['auc']:.2f} for {second}, "
        f"a difference of {value:+.{digits}f} (95% interval {low:+.{digits}f} to {high:+.{digits}f})"
    )


def describe_cases_needed(comparison: MetricsDict) -> str:
    """A sentence to append, with its leading space, if the comparison could not tell."""
    if not (needed := comparison["needed"]):
        return ""
    return f" About {needed['cases']:,} cases would show a gain of {needed['gain']:.2f} four times in five."


def site_warnings(metrics: MetricsDict) -> list[str]:
    if not (site := metrics["site"]) or not site["predicts_label"]:
        return []
    remedy = " Run again with --site-folds." if metrics.get("folds") == "stratified" else ""
    return [f"Site predicts the label (p = {site['p']:.2g}), so recognising the site is enough to score well.{remedy}"]
