"""Paired comparisons of a study's arms, and what its metrics allow one to say."""

from collections.abc import Mapping, Set
from typing import Any

from classify.comparison import CANNOT_TELL, HIGHER, LOWER
from wsi_ipf.pathology.report.metrics import Metrics, MetricsDict
from wsi_ipf.pathology.report.readings import NO_CONCLUSION, ChanceVerdicts, own_p_value
from wsi_ipf.pathology.report.summary import (
    compare_with_chance,
    describe_cases_needed,
    describe_difference,
    describe_performance,
    site_warnings,
)
from wsi_ipf.pathology.study.arms import ARMS, CLINICAL_ARMS, FROZEN, FROZEN_ALONE
from wsi_ipf.pathology.study.covariates import lacks_clinical_data
from wsi_ipf.pathology.study.plan import ArmRun, StudyPlan

CONTROL_AUC_MARGIN = 0.02  # a control that comes this close to the primary arm does as well as it

AUDIT = "the audit, which checks that they look like real tissue and copy none of it"
NO_PAIRS = "no fold (a group of cases that is tested together) holds two classes"

RunPair = tuple[ArmRun, ArmRun]


NO_VERDICTS = ChanceVerdicts()


def describe_run(run: ArmRun, plan: StudyPlan) -> dict[str, str]:
    """Return the fields by which metrics.json identifies a run."""
    return {"name": plan.name_of(run), "backbone": run.backbone, "arm": run.arm.name}


def compare_arms(
    plan: StudyPlan, metrics: Mapping[ArmRun, Metrics], generators_passed: bool, chance: ChanceVerdicts = NO_VERDICTS
) -> list[dict[str, Any]]:
    """Return the paired differences between runs: the primary comparison, if any, and then the exploratory ones.

    Args:
        plan: The study's plan.
        metrics: Each run's metrics by case.
        generators_passed: Whether the synthetic sets passed their audit. If not, no conclusion is drawn about them.
        chance: How the runs stand to chance, which a comparison must not contradict.
    """
    primary_arms = plan.recipe.primary_comparison
    primary_pair = (plan.run_of(primary_arms[0]), plan.run_of(primary_arms[1])) if primary_arms else None
    lacks_data = lacks_clinical_data(plan.shared.covariates, plan.shared.class_of)
    rows = []
    for first, second in _choose_pairs(plan, primary_pair, metrics.keys()):
        differences = metrics[first].difference_from(metrics[second])
        barred = not generators_passed and (first.arm.synthetic or second.arm.synthetic)
        too_sparse = lacks_data and bool({first.arm.name, second.arm.name} & set(CLINICAL_ARMS))
        winner, loser = (first, second) if differences["reading"] == HIGHER else (second, first)
        unproven = differences["reading"] != CANNOT_TELL and chance.contradict(winner, loser)
        if (barred or too_sparse or unproven) and differences["reading"] != CANNOT_TELL:
            differences["reading"] = NO_CONCLUSION
        rows.append(
            {
                "first": describe_run(first, plan),
                "second": describe_run(second, plan),
                "primary": (first, second) == primary_pair,
                **differences,
                "barred_by_audit": barred,
                "barred_by_chance": unproven,
            }
        )
    return rows


def _choose_pairs(plan: StudyPlan, primary_pair: RunPair | None, scored: Set[ArmRun]) -> list[RunPair]:
    """Return each pair of scored runs once: the primary pair, each arm and its controls, then the primary and all."""
    runs = sorted(plan.runs, key=lambda run: run.arm.precedence)
    candidates = [primary_pair] if primary_pair else []
    candidates += [(run, plan.run_of(other, run.backbone)) for run in runs for other in run.arm.compared_with]
    candidates += [(plan.primary, plan.run_of(arm.name)) for arm in plan.recipe.chosen_arms if not arm.leaks]
    pairs: dict[frozenset[ArmRun], RunPair] = {}
    for pair in candidates:
        if len(set(pair) & scored) == 2:
            pairs.setdefault(frozenset(pair), pair)
    return list(pairs.values())


def study_conclusions(metrics: MetricsDict) -> dict[str, list[str]]:
    """Return the report's opening sentences as "finding", and its "warnings"."""
    primary = next(run for run in metrics["results"] if metrics["primary"].items() <= run.items())
    introduction = f"The main model, “{primary['name']}”, is {ARMS[primary['arm']].simplest_description}."
    finding = [
        f"{introduction} It {describe_performance(primary['case'], metrics.get('marks', ()))}.",
        *(_describe_primary_comparison(metrics, row) for row in metrics["comparisons"] if row["primary"]),
        _describe_chance(metrics, primary["case"]),
    ]
    warnings = [
        *_fallback_warnings(metrics),
        *_single_class_fold_warnings(primary["case"]),
        *_control_warnings(metrics, primary),
        *site_warnings(metrics),
    ]
    return {"finding": finding, "warnings": warnings}


def card_conclusions(metrics: MetricsDict) -> dict[str, list[str]]:
    """Return the conclusions for the model card. A fallback model's are about itself, not the primary arm."""
    if not _fallback_warnings(metrics):
        return {"finding": study_conclusions(metrics)["finding"]}  # without the advice to the study's own user
    performance = _describe_final_model(metrics)
    return {
        "finding": [performance],
        "warnings": [warning.removesuffix(f" {performance}") for warning in metrics["warnings"]],
    }


def _describe_chance(metrics: MetricsDict, case: MetricsDict) -> str:
    """Word whether the primary model, whose metrics by case are given, beats chance."""
    if case["auc"] is None:
        return f"The model could not be tested against chance, as {NO_PAIRS}."
    return compare_with_chance(case, own_p_value(metrics["permutation_test"]))


def _fallback_warnings(metrics: MetricsDict) -> list[str]:
    """Return a warning if the final model is not the primary arm's."""
    shipped = metrics["model"]["arm"]
    primary = metrics["primary"]["arm"]
    if shipped == primary:
        return []
    return [
        f"The final model is {_describe_arm(shipped)}, not “{primary}”: the synthetic patches that it would have "
        f"learned from failed {AUDIT}. {_describe_final_model(metrics)}"
    ]


def _describe_final_model(metrics: MetricsDict) -> str:
    """Word the cross-validated performance of the run that gave the final model."""
    name = metrics["model"]["name"]
    run = next((run for run in metrics["results"] if run["name"] == name), None)
    if not run:
        return f"The model “{name}” was not cross-validated; add it to --arms to measure it."
    return f"The model “{name}” {describe_performance(run['case'])}."


def _describe_primary_comparison(metrics: MetricsDict, row: MetricsDict) -> str:
    """Return what the primary comparison shows, or why it allows no conclusion."""
    received = metrics["synthetic"] and metrics["synthetic"]["received"]
    subject = "the received synthetic patches" if received else "synthetic patches"
    if row["barred_by_audit"]:
        cause = "failed" if metrics["synthetic"]["standing"] == "failed" else "were not put through"
        return f"No conclusion is drawn about {subject}, as they {cause} {AUDIT}."
    first = row["first"]["arm"]
    second = row["second"]["arm"]
    tests_other_labs = (first, second) == (FROZEN.name, FROZEN_ALONE.name)
    if tests_other_labs and all(lab["left_out_of_folds"] == lab["folds"] for lab in metrics["other_labs"]):
        return "Whether the other labs' cases help was not tested, as no fold could use them."
    if row["barred_by_chance"]:
        return f"No conclusion is drawn between “{first}” and “{second}”, as the higher does not clearly beat chance."
    if row["reading"] == NO_CONCLUSION:
        return f"No conclusion is drawn between “{first}” and “{second}”, as many cases have no clinical data."
    if not row["auc"]:
        return f"The data cannot tell {_describe_arm(first)} from {_describe_arm(second)}, as {NO_PAIRS}."
    if ARMS[first].synthetic and second in ARMS[first].compared_with and not ARMS[second].synthetic:
        outcome = _describe_synthetic_effect(metrics, row, subject)
    elif tests_other_labs:
        outcome = _describe_synthetic_effect(metrics, row, "the other labs' cases")
    else:
        outcome = _describe_arm_difference(metrics, row)
    return f"{outcome}.{describe_cases_needed(row)}"


def _describe_synthetic_effect(metrics: MetricsDict, row: MetricsDict, subject: str) -> str:
    """Word the comparison of an arm that learned from synthetic patches with its control."""
    first = row["first"]["arm"]
    second = row["second"]["arm"]
    headlines = {
        HIGHER: f"{subject.capitalize()} helped",
        LOWER: f"{subject.capitalize()} did harm",
        CANNOT_TELL: f"The data cannot tell whether {subject} helped",
    }
    sides = {
        f"the model with them (“{first}”)": _case_metrics(metrics, row["first"]["name"]),
        f"the one without (“{second}”)": _case_metrics(metrics, row["second"]["name"]),
    }
    difference = describe_difference(sides, row)
    if second != ARMS[first].compared_with[0]:
        difference += ", and the model with them also trained for longer"
    return f"{headlines[row['reading']]}: {difference}"


def _describe_arm_difference(metrics: MetricsDict, row: MetricsDict) -> str:
    """Word the comparison of any two arms."""
    first = row["first"]["arm"]
    second = row["second"]["arm"]
    headlines = {
        HIGHER: f"The model “{first}” did better than “{second}”",
        LOWER: f"The model “{first}” did worse than “{second}”",
        CANNOT_TELL: "The data cannot tell two of the models apart",
    }
    sides = {
        _describe_arm(first): _case_metrics(metrics, row["first"]["name"]),
        _describe_arm(second): _case_metrics(metrics, row["second"]["name"]),
    }
    return f"{headlines[row['reading']]}: {describe_difference(sides, row)}"


def _describe_arm(arm: str) -> str:
    return f"“{arm}” ({ARMS[arm].simplest_description})"


def _case_metrics(metrics: MetricsDict, run_name: str) -> MetricsDict:
    return next(run["case"] for run in metrics["results"] if run["name"] == run_name)


def _single_class_fold_warnings(case: MetricsDict) -> list[str]:
    """Return a warning if some cases take no part in the AUC, as their fold holds one class."""
    if case["cases_in_auc"] in (0, case["count"]):
        return []
    return [
        "Some folds hold one class only, so the AUC, its differences and the permutation test rest on "
        "{cases_in_auc} of the {count} cases. Over all of them, the pooled AUC is {auc_pooled:.2f}.".format(**case)
    ]


def _control_warnings(metrics: MetricsDict, primary: MetricsDict) -> list[str]:
    """Return a warning for each control that the primary run does not clearly beat."""
    if ARMS[primary["arm"]].control_for:
        return []
    warnings = []
    for run in metrics["results"]:
        confounder = ARMS[run["arm"]].control_for
        if not confounder or _is_beaten(metrics, run["name"], primary["name"]):
            continue
        measure = "auc" if run["case"]["auc"] is not None else "auc_pooled"
        control_auc = run["case"][measure]
        primary_auc = primary["case"][measure]
        if control_auc >= primary_auc - CONTROL_AUC_MARGIN:
            or_better = " or better" if control_auc > primary_auc + CONTROL_AUC_MARGIN else ""
            warnings.append(
                f"{confounder.capitalize()} alone does as well as the main model{or_better} "
                f"(case AUC {control_auc:.2f} against {primary_auc:.2f}), "
                "so nothing here shows that it has learned the disease."
            )
        elif measure == "auc":
            warnings.append(
                f"The data cannot tell whether the main model beats {confounder} alone "
                f"(case AUC {primary_auc:.2f} against {control_auc:.2f})."
            )
    return warnings


def _is_beaten(metrics: MetricsDict, loser: str, winner: str) -> bool:
    """Return whether a comparison concludes that one run does worse than another."""
    readings = {(row["first"]["name"], row["second"]["name"]): row["reading"] for row in metrics["comparisons"]}
    return readings.get((winner, loser)) == HIGHER or readings.get((loser, winner)) == LOWER
