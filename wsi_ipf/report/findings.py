"""What a result's metrics allow one to say, in plain sentences."""

from collections.abc import Mapping, Sequence
from typing import Any

from wsi_ipf.models.settings import CONTROLS, GAN_ARMS
from wsi_ipf.results import SIGNIFICANT

Metrics = Mapping[str, Any]
AS_WELL = 0.02  # a control this close in AUC does as well
CONTROL_NAMES = {"colour": "Colour", "count": "The number of patches"}


def study_findings(metrics: Metrics) -> dict[str, list[str]]:
    primary = next(run for run in metrics["results"] if metrics["primary"].items() <= run.items())
    if not (tested := metrics["permutation_test"]):
        chance = "no fold holds both classes, so it could not be tested against chance"
    elif tested["p"] <= SIGNIFICANT:
        chance = f"in a permutation test, the fixed encoder does better than chance (p = {tested['p']:.3f})"
    else:
        chance = f"a permutation test of the fixed encoder cannot tell this cohort from chance (p = {tested['p']:.2f})"
    finding = [f"The {primary['name']} arm {_performance(primary['case'])}; {chance}.", _comparison(metrics)]
    return {"finding": finding, "warnings": _unpaired(primary["case"]) + _controls(metrics, primary) + _site(metrics)}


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
    return {"finding": [f"The model {_performance(case)}.", chance], "warnings": unfamiliar + _site(metrics)}


def _performance(case: Metrics) -> str:
    right = round(case["confusion"]["true_positive"] + case["confusion"]["true_negative"], 1)
    called = f"called {right:g} of {case['count']} held-out cases correctly"
    called += " on average" if "deviation_over_repeats" in case else ""
    if case["auc"] is None:
        return called
    return called + ", with a case AUC of {:.2f} (95% interval {:.2f} to {:.2f})".format(
        case["auc"], *case["intervals"]["auc"]
    )


def _comparison(metrics: Metrics) -> str:
    row = next((row for row in metrics["comparisons"] if row["primary"]), None)
    if not row:
        return "Whether the GAN helps was not tested, which takes the arms gan and real-long."
    if row["barred_by_audit"]:
        cause = "failed the audit" if metrics["audit"] else "were not audited"
        return f"No conclusion is drawn about the GAN, as its generators {cause}."
    first, second = row["first"]["arm"], row["second"]["arm"]
    if not row["auc"]:
        return f"The data cannot tell {first} from {second}, as no fold holds both classes."
    figures = "case AUC of {} minus {} is {value:+.2f} (95% interval {low:+.2f} to {high:+.2f})".format(
        first, second, **row["auc"]
    )
    if first in GAN_ARMS and second in ("real", "real-long"):
        verdicts = "The GAN helped", "The GAN did harm", "The data cannot tell whether the GAN helped"
        figures += ", and the gan arm also trained for longer" if second == "real" else ""
    else:
        verdicts = f"The {first} arm did better", f"The {first} arm did worse", "The data cannot tell the arms apart"
    return f"{verdicts[('higher', 'lower', 'cannot tell').index(row['reading'])]}: {figures}."


def _unpaired(case: Metrics) -> list[str]:
    if case["cases_in_auc"] in (0, case["count"]):
        return []
    return [
        "Some folds hold one class only, so the AUC, its differences and the permutation test rest on "
        "{cases_in_auc} of the {count} cases. Over all of them, the pooled AUC is {auc_pooled:.2f}.".format(**case)
    ]


def _controls(metrics: Metrics, primary: Metrics) -> list[str]:
    warnings = []
    for run in metrics["results"]:
        if run["arm"] not in CONTROLS or primary["arm"] in CONTROLS:
            continue
        measure = "auc" if run["case"]["auc"] is not None else "auc_pooled"
        control, network = run["case"][measure], primary["case"][measure]
        figures = f"(case AUC {control:.2f}, against {network:.2f} for the {primary['name']} arm)"
        if control >= network - AS_WELL:
            warnings.append(
                f"{CONTROL_NAMES[run['arm']]} alone does as well as the network {figures}, "
                "so nothing here shows that it has learned the disease."
            )
        elif any(
            row["first"]["name"] == primary["name"]
            and row["second"]["arm"] == run["arm"]
            and row["auc"]
            and row["auc"]["low"] <= 0
            for row in metrics["comparisons"]
        ):
            warnings.append(
                f"The data cannot tell whether the network beats {CONTROL_NAMES[run['arm']].lower()} alone {figures}."
            )
    return warnings


def _site(metrics: Metrics) -> list[str]:
    if not (site := metrics["site"]) or not site["predicts_label"]:
        return []
    remedy = " Run again with --site-folds." if metrics.get("folds") == "stratified" else ""
    return [f"Site predicts the label (p = {site['p']:.2g}), so recognising the site is enough to score well.{remedy}"]
