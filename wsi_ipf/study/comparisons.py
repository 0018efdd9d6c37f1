"""Paired differences between a study's arms."""

from collections.abc import Mapping
from typing import Any

from classify.evidence import Evidence
from wsi_ipf.models.settings import GAN_ARMS, LEAKING_ARM
from wsi_ipf.study.plan import Plan, Run

CANNOT_TELL, NO_CONCLUSION = "cannot tell", "no conclusion"
USUAL_PAIRS = (("gan", "real-long"), ("gan", "real"), ("real-long", "real"), (LEAKING_ARM, "gan"), ("mil", "frozen"))


def run_name(run: Run, plan: Plan) -> str:
    arm = f"{run.arm} (leaking)" if run.arm == LEAKING_ARM else run.arm
    return f"{run.backbone} {arm}" if len(plan.backbones) > 1 and run.backbone in plan.backbones else arm


def compare(plan: Plan, evidence: Mapping[Run, Evidence], generators_passed: bool) -> list[dict[str, Any]]:
    """The primary comparison, if there is one, and then the exploratory ones."""
    chosen = plan.recipe.primary_comparison
    primary = [(plan.run_of(chosen[0]), plan.run_of(chosen[1]))] if chosen else []
    usual = [
        (plan.run_of(a, backbone), plan.run_of(b, backbone)) for backbone in plan.backbones for a, b in USUAL_PAIRS
    ]
    others = [(plan.primary, plan.run_of(arm)) for arm in plan.recipe.arms if arm != LEAKING_ARM]
    pairs: dict[frozenset[Run], tuple[Run, Run]] = {}
    for pair in [*primary, *usual, *others]:
        if len(set(pair) & evidence.keys()) == 2:
            pairs.setdefault(frozenset(pair), pair)
    rows = []
    for first, second in pairs.values():
        differences = {name: evidence[first].minus(evidence[second], name) for name in ("auc", "accuracy")}
        area = differences["auc"]
        barred = not generators_passed and not {first.arm, second.arm}.isdisjoint(GAN_ARMS)
        if area is None or area.low <= 0 <= area.high:
            reading = CANNOT_TELL
        elif barred:
            reading = NO_CONCLUSION
        else:
            reading = "higher" if area.value > 0 else "lower"
        rows.append(
            {
                "first": first._asdict() | {"name": run_name(first, plan)},
                "second": second._asdict() | {"name": run_name(second, plan)},
                "primary": (first, second) in primary,
                **{name: found and found._asdict() for name, found in differences.items()},
                "reading": reading,
                "barred_by_audit": barred,
            }
        )
    return rows
