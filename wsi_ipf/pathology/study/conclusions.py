"""Paired comparisons of a study's arms, and what its metrics allow one to say."""

from collections.abc import Mapping
from typing import Any

from classify.comparison import CANNOT_TELL, HIGHER, LOWER
from wsi_ipf.experiment.results import SIGNIFICANCE_LEVEL
from wsi_ipf.pathology.report.metrics import Metrics, MetricsDict
from wsi_ipf.pathology.report.summary import (
    describe_cases_needed,
    describe_difference,
    describe_performance,
    site_warnings,
)
from wsi_ipf.pathology.study.arms import ARMS, CLINICAL_ARMS
from wsi_ipf.pathology.study.covariates import lacks_clinical_data
from wsi_ipf.pathology.study.plan import ArmRun, StudyPlan

NO_CONCLUSION = "no conclusion"

AS_WELL = 0.02  # a control this close in AUC does as well
AUDIT = "the audit, which checks that they look like real tissue and copy none of it"
NO_PAIRS = "no fold (a group of cases that is tested together) holds two classes"


def describe_run(run: ArmRun, plan: StudyPlan) -> dict[str, str]:
    """As metrics.json names a run."""
    return {"name": plan.name_of(run), "backbone": run.backbone, "arm": run.arm.name}


def compare_arms(plan: StudyPlan, measured: Mapping[ArmRun, Metrics], generators_passed: bool) -> list[dict[str, Any]]:
    """The primary comparison, if there is one, and then the exploratory ones."""
    chosen = plan.recipe.primary_comparison
    primary = [(plan.run_of(chosen[0]), plan.run_of(chosen[1]))] if chosen else []
    runs = sorted(plan.runs, key=lambda run: run.arm.precedence)
    usual = [(run, plan.run_of(other, run.backbone)) for run in runs for other in run.arm.compared_with]
    others = [(plan.primary, plan.run_of(arm.name)) for arm in plan.recipe.chosen_arms if not arm.leaks]
    pairs: dict[frozenset[ArmRun], tuple[ArmRun, ArmRun]] = {}
    for pair in [*primary, *usual, *others]:
        if len(set(pair) & measured.keys()) == 2:
            pairs.setdefault(frozenset(pair), pair)
    rows = []
    lacks_data = lacks_clinical_data(plan.shared.covariates, plan.shared.class_of)
    for first, second in pairs.values():
        differences = measured[first].difference_from(measured[second])
        barred = not generators_passed and (first.arm.synthetic or second.arm.synthetic)
        too_sparse = lacks_data and bool({first.arm.name, second.arm.name} & set(CLINICAL_ARMS))
        if (barred or too_sparse) and differences["reading"] != CANNOT_TELL:
            differences["reading"] = NO_CONCLUSION
        rows.append(
            {
                "first": describe_run(first, plan),
                "second": describe_run(second, plan),
                "primary": (first, second) in primary,
                **differences,
                "barred_by_audit": barred,
            }
        )
    return rows


def study_conclusions(metrics: MetricsDict) -> dict[str, list[str]]:
    primary = next(run for run in metrics["results"] if metrics["primary"].items() <= run.items())
    main = f"The main model, “{primary['name']}”, is {ARMS[primary['arm']].plain_description}."
    finding = [
        f"{main} It {describe_performance(primary['case'], metrics.get('marks', ()))}.",
        _comparison(metrics),
        _chance(metrics),
    ]
    return {
        "finding": finding,
        "warnings": _stand_in(metrics)
        + _unpaired(primary["case"])
        + _controls(metrics, primary)
        + site_warnings(metrics),
    }


def card_conclusions(metrics: MetricsDict) -> dict[str, list[str]]:
    """A stand-in's card gives its own figures, not those of the primary arm."""
    if not _stand_in(metrics):
        return {"finding": study_conclusions(metrics)["finding"]}  # without the advice to the study's own user
    own = _shipped_performance(metrics)
    return {"finding": [own], "warnings": [warning.removesuffix(f" {own}") for warning in metrics["warnings"]]}


def _chance(metrics: MetricsDict) -> str:
    """The test refits a model of its own, so its p stands beside that model's AUC and no arm's."""
    if not (tested := metrics["permutation_test"]):
        return f"The cohort could not be tested against chance, as {NO_PAIRS}."
    model = f"a very simple classifier of the same cases (case AUC {tested['auc']:.2f})"
    if tested["p"] <= SIGNIFICANCE_LEVEL:
        return f"In a separate test with shuffled labels, {model} does better than chance (p = {tested['p']:.3f})."
    return f"A separate test with shuffled labels cannot tell {model} from chance (p = {tested['p']:.2f})."


def _stand_in(metrics: MetricsDict) -> list[str]:
    shipped, primary = metrics["model"]["arm"], metrics["primary"]["arm"]
    if shipped == primary:
        return []
    return [
        f"The final model is {_explained(shipped)}, not “{primary}”: the synthetic patches that it would have "
        f"learned from failed {AUDIT}. {_shipped_performance(metrics)}"
    ]


def _shipped_performance(metrics: MetricsDict) -> str:
    name = metrics["model"]["name"]
    run = next((run for run in metrics["results"] if run["name"] == name), None)
    if not run:
        return f"The model “{name}” was not cross-validated; add it to --arms to measure it."
    return f"The model “{name}” {describe_performance(run['case'])}."


def _comparison(metrics: MetricsDict) -> str:
    row = next((row for row in metrics["comparisons"] if row["primary"]), None)
    if not row:
        return "Whether synthetic patches help was not tested."
    received = metrics["synthetic"] and metrics["synthetic"]["received"]
    subject = "the received synthetic patches" if received else "synthetic patches"
    if row["barred_by_audit"]:
        cause = "failed" if metrics["synthetic"]["standing"] == "failed" else "were not put through"
        return f"No conclusion is drawn about {subject}, as they {cause} {AUDIT}."
    first, second = row["first"]["arm"], row["second"]["arm"]
    if row["reading"] == NO_CONCLUSION:
        return f"No conclusion is drawn between “{first}” and “{second}”, as many cases have no clinical data."
    if not row["auc"]:
        return f"The data cannot tell {_explained(first)} from {_explained(second)}, as {NO_PAIRS}."
    of_first, of_second = (_run_named(metrics, row[side]["name"])["case"] for side in ("first", "second"))
    if ARMS[first].synthetic and second in ARMS[first].compared_with and not ARMS[second].synthetic:
        opening = subject.capitalize()
        readings = f"{opening} helped", f"{opening} did harm", f"The data cannot tell whether {subject} helped"
        sides = {f"the model with them (“{first}”)": of_first, f"the one without (“{second}”)": of_second}
        figures = describe_difference(sides, row)
        if second != ARMS[first].compared_with[0]:
            figures += ", and the model with them also trained for longer"
    else:
        better, worse = (f"The model “{first}” did {how} than “{second}”" for how in ("better", "worse"))
        readings = better, worse, "The data cannot tell two of the models apart"
        figures = describe_difference({_explained(first): of_first, _explained(second): of_second}, row)
    return f"{readings[(HIGHER, LOWER, CANNOT_TELL).index(row['reading'])]}: {figures}.{describe_cases_needed(row)}"


def _explained(arm: str) -> str:
    return f"“{arm}” ({ARMS[arm].plain_description})"


def _run_named(metrics: MetricsDict, name: str) -> MetricsDict:
    return next(run for run in metrics["results"] if run["name"] == name)


def _unpaired(case: MetricsDict) -> list[str]:
    if case["cases_in_auc"] in (0, case["count"]):
        return []
    return [
        "Some folds hold one class only, so the AUC, its differences and the permutation test rest on "
        "{cases_in_auc} of the {count} cases. Over all of them, the pooled AUC is {auc_pooled:.2f}.".format(**case)
    ]


def _controls(metrics: MetricsDict, primary: MetricsDict) -> list[str]:
    warnings = []
    for run in metrics["results"]:
        cue = ARMS[run["arm"]].control_for
        if not cue or ARMS[primary["arm"]].control_for:
            continue
        measure = "auc" if run["case"]["auc"] is not None else "auc_pooled"
        control, own, arm = run["case"][measure], primary["case"][measure], "the main model"
        if control >= own - AS_WELL:
            warnings.append(
                f"{cue.capitalize()} alone does as well as {arm} (case AUC {control:.2f} against {own:.2f}), "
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
                f"The data cannot tell whether {arm} beats {cue} alone (case AUC {own:.2f} against {control:.2f})."
            )
    return warnings
