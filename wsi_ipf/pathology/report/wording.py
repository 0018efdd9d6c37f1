"""What a result's metrics allow one to say, in plain sentences."""

from collections.abc import Mapping, Sequence
from typing import Any

Metrics = Mapping[str, Any]


def evaluation_findings(metrics: Metrics, far: Sequence[str]) -> dict[str, list[str]]:
    case = metrics["results"][0]["case"]
    if case["auc"] is None:
        chance = "With one class only, this cohort cannot tell whether it separates the classes."
    else:
        low, high = case["intervals"]["auc"]
        spanning = "The interval spans 0.5, so this cohort cannot tell it from chance."
        chance = (
            "That is better than chance." if low > 0.5 else "That is worse than chance." if high < 0.5 else spanning
        )
    unfamiliar = [f"Far from the training patches lie {len(far)} of the cases: {', '.join(far[:20])}."] if far else []
    return {"finding": [f"The model {performance(case)}.", chance], "warnings": unfamiliar + site_warnings(metrics)}


def performance(case: Metrics) -> str:
    right = round(case["confusion"]["true_positive"] + case["confusion"]["true_negative"], 1)
    called = f"called {right:g} of {case['count']} held-out cases correctly"
    called += " on average" if "deviation_over_repeats" in case else ""
    if case["auc"] is None:
        return called
    return called + ", with a case AUC of {:.2f} (95% interval {:.2f} to {:.2f})".format(
        case["auc"], *case["intervals"]["auc"]
    )


def site_warnings(metrics: Metrics) -> list[str]:
    if not (site := metrics["site"]) or not site["predicts_label"]:
        return []
    remedy = " Run again with --site-folds." if metrics.get("folds") == "stratified" else ""
    return [f"Site predicts the label (p = {site['p']:.2g}), so recognising the site is enough to score well.{remedy}"]
