"""What a study's metrics allow one to say, in plain sentences."""

from classify.paired import CANNOT_TELL, HIGHER, LOWER
from wsi_ipf.experiment.results import SIGNIFICANT
from wsi_ipf.pathology.report.wording import (
    Metrics,
    cases_that_would_tell,
    difference_in_words,
    performance,
    site_warnings,
)
from wsi_ipf.pathology.study.arms import ARMS
from wsi_ipf.pathology.study.comparisons import NO_CONCLUSION

AS_WELL = 0.02  # a control this close in AUC does as well
AUDIT = "the audit, which checks that they look like real tissue and copy none of it"
NO_PAIRS = "no fold (a group of cases that is tested together) holds two classes"


def study_findings(metrics: Metrics) -> dict[str, list[str]]:
    primary = next(run for run in metrics["results"] if metrics["primary"].items() <= run.items())
    main = f"The main model, “{primary['name']}”, is {ARMS[primary['arm']].in_plain_words}."
    finding = [
        f"{main} It {performance(primary['case'], metrics.get('marks', ()))}.",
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


def card_findings(metrics: Metrics) -> dict[str, list[str]]:
    """A stand-in's card gives its own figures, not those of the primary arm."""
    if not _stand_in(metrics):
        return {"finding": study_findings(metrics)["finding"]}  # without the advice to the study's own user
    own = _shipped_performance(metrics)
    return {"finding": [own], "warnings": [warning.removesuffix(f" {own}") for warning in metrics["warnings"]]}


def _chance(metrics: Metrics) -> str:
    """The test refits a model of its own, so its p stands beside that model's AUC and no arm's."""
    if not (tested := metrics["permutation_test"]):
        return f"The cohort could not be tested against chance, as {NO_PAIRS}."
    model = f"a very simple classifier of the same cases (case AUC {tested['auc']:.2f})"
    if tested["p"] <= SIGNIFICANT:
        return f"In a separate test with shuffled labels, {model} does better than chance (p = {tested['p']:.3f})."
    return f"A separate test with shuffled labels cannot tell {model} from chance (p = {tested['p']:.2f})."


def _stand_in(metrics: Metrics) -> list[str]:
    shipped, primary = metrics["model"]["arm"], metrics["primary"]["arm"]
    if shipped == primary:
        return []
    return [
        f"The final model is {_explained(shipped)}, not “{primary}”: the synthetic patches that it would have "
        f"learned from failed {AUDIT}. {_shipped_performance(metrics)}"
    ]


def _shipped_performance(metrics: Metrics) -> str:
    name = metrics["model"]["name"]
    run = next((run for run in metrics["results"] if run["name"] == name), None)
    if not run:
        return f"The model “{name}” was not cross-validated; add it to --arms to measure it."
    return f"The model “{name}” {performance(run['case'])}."


def _comparison(metrics: Metrics) -> str:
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
        figures = difference_in_words(sides, row)
        if second != ARMS[first].compared_with[0]:
            figures += ", and the model with them also trained for longer"
    else:
        better, worse = (f"The model “{first}” did {how} than “{second}”" for how in ("better", "worse"))
        readings = better, worse, "The data cannot tell two of the models apart"
        figures = difference_in_words({_explained(first): of_first, _explained(second): of_second}, row)
    return f"{readings[(HIGHER, LOWER, CANNOT_TELL).index(row['reading'])]}: {figures}.{cases_that_would_tell(row)}"


def _explained(arm: str) -> str:
    return f"“{arm}” ({ARMS[arm].in_plain_words})"


def _run_named(metrics: Metrics, name: str) -> Metrics:
    return next(run for run in metrics["results"] if run["name"] == name)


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
