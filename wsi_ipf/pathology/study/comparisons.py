"""Paired differences between a study's arms."""

from collections.abc import Mapping
from typing import Any

from classify.paired import CANNOT_TELL
from wsi_ipf.pathology.report.measures import Measured
from wsi_ipf.pathology.study.arms.clinical import CLINICAL_ARMS
from wsi_ipf.pathology.study.baseline import lacks_clinical_data
from wsi_ipf.pathology.study.plan import Plan, Run

NO_CONCLUSION = "no conclusion"


def described(run: Run, plan: Plan) -> dict[str, str]:
    """As metrics.json names a run."""
    return {"name": plan.name_of(run), "backbone": run.backbone, "arm": run.arm.name}


def compare(plan: Plan, measured: Mapping[Run, Measured], generators_passed: bool) -> list[dict[str, Any]]:
    """The primary comparison, if there is one, and then the exploratory ones."""
    chosen = plan.recipe.primary_comparison
    primary = [(plan.run_of(chosen[0]), plan.run_of(chosen[1]))] if chosen else []
    runs = sorted(plan.runs, key=lambda run: run.arm.precedence)
    usual = [(run, plan.run_of(other, run.backbone)) for run in runs for other in run.arm.compared_with]
    others = [(plan.primary, plan.run_of(arm.name)) for arm in plan.recipe.chosen_arms if not arm.leaks]
    pairs: dict[frozenset[Run], tuple[Run, Run]] = {}
    for pair in [*primary, *usual, *others]:
        if len(set(pair) & measured.keys()) == 2:
            pairs.setdefault(frozenset(pair), pair)
    rows = []
    lacks_data = lacks_clinical_data(plan.shared.covariates, plan.shared.class_of)
    for first, second in pairs.values():
        differences = measured[first].minus(measured[second])
        barred = not generators_passed and (first.arm.synthetic or second.arm.synthetic)
        too_sparse = lacks_data and bool({first.arm.name, second.arm.name} & set(CLINICAL_ARMS))
        if (barred or too_sparse) and differences["reading"] != CANNOT_TELL:
            differences["reading"] = NO_CONCLUSION
        rows.append(
            {
                "first": described(first, plan),
                "second": described(second, plan),
                "primary": (first, second) in primary,
                **differences,
                "barred_by_audit": barred,
            }
        )
    return rows
