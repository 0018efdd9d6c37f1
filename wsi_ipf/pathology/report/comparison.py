"""The `compare` command: read two models' scores of the same cases, and test their difference."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from classify.comparison import CANNOT_TELL, HIGHER, LOWER
from wsi_ipf.core.errors import InputError, Message, Problem, as_problem, raise_if_problems
from wsi_ipf.core.files import read_json
from wsi_ipf.core.names import canonical_name, join_names, preferred_spellings
from wsi_ipf.core.progress import SILENT, Reporter
from wsi_ipf.core.tables import TableRecord, parse_number_cell, read_table
from wsi_ipf.experiment.caveats import RESULT_CAVEATS
from wsi_ipf.experiment.folds import MISSING_VALUES
from wsi_ipf.experiment.labels import DEFAULT_POSITIVE, PROBABILITY_COLUMN, Classes
from wsi_ipf.experiment.pages import render_page
from wsi_ipf.experiment.plots import plot_roc_curves, write_plot
from wsi_ipf.experiment.publisher import open_publisher
from wsi_ipf.experiment.results import (
    CASES_CSV,
    METRICS_JSON,
    NOT_SCORED,
    PAPER_OUTPUTS,
    REPORT_HTML,
    SLIDES_SCORED,
    SPLITS_CSV,
    ResultRow,
    write_metrics,
    write_results_csv,
    write_tables,
)
from wsi_ipf.pathology.report.metrics import SPLIT_COLUMN, Metrics, MetricsDict
from wsi_ipf.pathology.report.readings import CONCLUSIVE_STANDINGS, NO_CONCLUSION, ChanceVerdicts
from wsi_ipf.pathology.report.references import Citations
from wsi_ipf.pathology.report.summary import describe_cases_needed, describe_difference
from wsi_ipf.pathology.report.tables import difference_rows, metric_rows
from wsi_ipf.workflow.artifacts import Record, artifact_kind

SIDES = ("first", "second")
MAX_CASES = 10_000  # every pair of cases is held in memory

OPTIONAL_COLUMNS = ("fold", "repeat", "arm", "backbone", "leaking", "seen_in_training", SLIDES_SCORED)
NO_DIAGNOSIS = MISSING_VALUES - {"none", "-"}  # those two can name a negative class


def compare(
    first: Path | str,
    second: Path | str,
    output: Path | str | None = None,
    positive: str | None = None,
    *,
    arms: Sequence[str] | None = None,
    reporter: Reporter = SILENT,
) -> dict[str, Any]:
    """Test whether one model's scores separate the classes better than another's, on the same cases.

    Args:
        first: A folder of results, or a table with the columns case, label, probability and, if cross-validated, fold.
        second: Another, of the same cases.
        output: A folder for the report. With None, nothing is written.
        positive: The positive label. By default it is the folders' own, or else IPF.
        arms: One arm of each study, in place of its primary arm.
        reporter: Receives messages for the user.

    Returns:
        What the comparison's metrics.json holds. Its `reading` is "higher", "lower", "cannot tell" or, for a study's
        arm, "no conclusion". `auc` is the paired difference with its interval, and `first` and `second` are each side's
        metrics.

    Raises:
        InputError: If a table is faulty, or the two differ in their cases or labels.

    Example:
        >>> wsi_ipf.compare("out", "out", arms=("gan", "frozen"))["reading"]
    """
    if arms and len(arms) != len(SIDES):
        raise InputError("--arms takes two names, one for each side, as in --arms gan,frozen.")
    sides = [CaseScoreTable.open(path, arm) for path, arm in zip((first, second), arms or (None, None), strict=True)]
    requested = _requested_classes(sides, positive)
    tables, warnings = zip(*(side.read(requested) for side in sides), strict=True)
    classes = _resolve_classes(sides, tables, requested)
    names = [side.name for side in sides] if sides[0].name != sides[1].name else list(SIDES)
    splits = [side.read_splits(requested, table) for side, table in zip(sides, tables, strict=True)]
    first_metrics, second_metrics = (Metrics(table, classes) for table in splits)
    metrics: dict[str, Any] = {
        **classes.model_dump(),
        **first_metrics.difference_from(second_metrics),
        "first": {"name": names[0], **first_metrics.compute()},
        "second": {"name": names[1], **second_metrics.compute()},
        "warnings": _attribute_warnings(names, warnings),
    }
    obstacle = _find_obstacle(sides, metrics)
    if obstacle:
        metrics["reading"] = NO_CONCLUSION
    metrics["finding"] = [_describe_finding(metrics, obstacle)]
    if output is not None:
        _publish(Path(output), metrics, classes, tables, reporter)
    return metrics


def _attribute_warnings(names: Sequence[str], warnings: Sequence[Sequence[str]]) -> list[str]:
    """Return each distinct warning once, after the names of the sides to which it applies."""
    lines = []
    for warning in dict.fromkeys([*warnings[0], *warnings[1]]):
        affected = [name for name, side_warnings in zip(names, warnings, strict=True) if warning in side_warnings]
        lines.append(f"{' and '.join(affected)}: {warning}")
    return lines


class ResultsMetadata(Record):
    """What a folder's metrics.json says of its table of cases."""

    positive: str = ""
    negative: tuple[str, ...] = ()
    apart: bool = False
    primary: dict[str, str] | str = ""  # a study of slides names its backbone and arm
    marks: tuple[str, ...] = ()
    synthetic: dict[str, Any] | None = None
    permutation_test: dict[str, Any] | None = None


@dataclass(frozen=True)
class CaseScoreTable:
    """One model's scores of a cohort, in a folder of results or in anyone's table.

    Attributes:
        path: The table's file.
        metadata: What the metrics.json beside it says. A bare table has the defaults.
        arm: The arm to read, in place of the primary one.
    """

    path: Path
    metadata: ResultsMetadata
    arm: str | None = None

    @classmethod
    def open(cls, path: Path | str, arm: str | None = None) -> "CaseScoreTable":
        """Locate the table of a folder or a file, and read its metadata."""
        table = Path(path) / CASES_CSV if Path(path).is_dir() else Path(path)
        if Path(path).is_dir() and not table.is_file():
            raise InputError(
                f"{path}: has no {CASES_CSV}. Give the folder of a finished study or evaluation, or a table."
            )
        metrics_file = table.with_name(METRICS_JSON)
        has_metrics = table.name == CASES_CSV and artifact_kind(table.parent) and metrics_file.is_file()
        metrics = read_json(metrics_file) if has_metrics else {}
        return cls(table, ResultsMetadata.model_validate(metrics), arm)

    @property
    def name(self) -> str:
        """The name of the folder or file, with that of the arm."""
        name = self.path.resolve().parent.name if self.path.name == CASES_CSV else self.path.stem
        return f"{name} ({self.chosen_arm})" if self.chosen_arm else name

    @property
    def chosen_arm(self) -> str | None:
        """The arm that was asked for, or else a study's primary arm, or else None."""
        primary = self.metadata.primary
        return self.arm or (primary["arm"] if isinstance(primary, dict) else None)

    @property
    def lacks_audit(self) -> bool:
        """Whether the arm learned from synthetic patches that did not pass an audit."""
        synthetic = self.metadata.synthetic or {}
        return self.chosen_arm in synthetic.get("arms", ()) and synthetic["standing"] not in CONCLUSIVE_STANDINGS

    def read(self, classes: Classes) -> tuple[pd.DataFrame, list[str]]:
        """Return a table with a row for each case and repeat, and the warnings for the reader.

        Its `case` is the id in canonical form, and its `id` is the id as it was written.
        """
        sources = self._source_columns(classes)
        rows = self._select_model_rows(read_table(self.path, ["case", "label", *sources.values()], OPTIONAL_COLUMNS))
        rows = [row for row in rows if row.cells[SLIDES_SCORED] != NOT_SCORED]
        raise_if_problems(_find_row_problems(rows, list(sources.values())), self.path)
        table = _to_score_table(rows, sources)
        return table.sort_values(["repeat", "case"], ignore_index=True), self._list_warnings(rows)

    def read_splits(self, classes: Classes, cases: pd.DataFrame) -> pd.DataFrame:
        """Return the model's scores in every split of its study, or else `cases`, which is what `read` gave."""
        file = self.path.with_name(SPLITS_CSV)
        if not (self.metadata.primary and file.is_file()):
            return cases
        sources = self._source_columns(classes)
        rows = read_table(file, ["case", "label", "fold", "backbone", "arm", SPLIT_COLUMN, *sources.values()])
        rows = [row for row in rows if row.cells["arm"] == self.chosen_arm]
        if not rows:
            return cases
        rows = self._select_model_rows(rows)
        table = _to_score_table(rows, sources).assign(**{SPLIT_COLUMN: [int(row.cells[SPLIT_COLUMN]) for row in rows]})
        table = table.sort_values([SPLIT_COLUMN, "case"], ignore_index=True)
        # If cases.csv was edited, the splits no longer belong to it.
        columns = ["case", "label", *sources]
        return table if table[columns][table[SPLIT_COLUMN] == 1].equals(cases[columns]) else cases

    def _source_columns(self, classes: Classes) -> dict[str, str]:
        """Map each of `classes.columns` to the column of this table that holds it."""
        metadata = self.metadata
        if not metadata.apart:
            if metadata.positive and not classes.is_positive(metadata.positive):
                raise InputError(
                    f"{self.path}: gives the probability of {metadata.positive}, not of {classes.positive}. "
                    "Compare results of one question."
                )
            return {PROBABILITY_COLUMN: PROBABILITY_COLUMN}
        spellings = {canonical_name(name): name for name in (metadata.positive, *metadata.negative)}
        if missing := [name for name in classes.columns if canonical_name(name) not in spellings]:
            raise InputError(f"{self.path}: has no class {missing[0]}. Name one that both have with --positive.")
        return {
            column: f"{PROBABILITY_COLUMN}_{spellings[canonical_name(name)]}".lower()
            for name, column in classes.columns.items()
        }

    def _select_model_rows(self, rows: list[TableRecord]) -> list[TableRecord]:
        """Return the rows of the chosen arm and the primary backbone."""
        arms = sorted({row.cells["arm"] for row in rows})
        primary = self.metadata.primary
        if self.chosen_arm:
            rows = [row for row in rows if row.cells["arm"] == self.chosen_arm]
        if (self.chosen_arm and not rows) or (not self.chosen_arm and len(arms) > 1):
            if any(arms):
                raise InputError(f"{self.path}: holds the arms {', '.join(arms)}; choose with --arms.")
            raise InputError(f"{self.path}: names no arms; drop --arms.")
        if isinstance(primary, dict) and len({row.cells["backbone"] for row in rows}) > 1:
            rows = [row for row in rows if row.cells["backbone"] == primary["backbone"]]
        return rows

    def _list_warnings(self, rows: Sequence[TableRecord]) -> list[str]:
        warnings = [RESULT_CAVEATS[key].sentence for key in self.metadata.marks if key in RESULT_CAVEATS]
        if any(row.cells["leaking"] == "yes" or row.cells["seen_in_training"] not in ("", "no") for row in rows):
            warnings.append("Some of these cases shaped its model, so its figures are no estimate of accuracy.")
        if not self.metadata.positive and not any(row.cells["fold"] for row in rows):
            warnings.append(
                "It has no `fold`, so its scores are taken to come from one model that learned from none of these "
                "cases. If they were cross-validated, add that column, or the intervals are too narrow."
            )
        if self.lacks_audit:
            warnings.append("Its synthetic patches did not pass an audit, so draw no conclusion about them.")
        return warnings


def _to_score_table(rows: Sequence[TableRecord], sources: Mapping[str, str]) -> pd.DataFrame:
    """Return the rows as a table, with the probabilities of each column of `sources` under its key."""
    folds = preferred_spellings(row.cells["fold"] for row in rows)
    return pd.DataFrame(
        {
            "case": canonical_name(row.cells["case"]),
            "id": row.cells["case"],
            "label": row.cells["label"],
            "fold": folds[row.cells["fold"]],
            "repeat": row.cells.get("repeat", ""),
            **{column: parse_number_cell(row, source) for column, source in sources.items()},
        }
        for row in rows
    )


def _resolve_classes(sides: Sequence[CaseScoreTable], tables: Sequence[pd.DataFrame], requested: Classes) -> Classes:
    """Return the classes with their negative labels, and refuse tables whose cases or classes differ."""
    labels = [dict(zip(table["case"], table["label"], strict=True)) for table in tables]
    ids = {case: spelled for table in tables for case, spelled in zip(table["case"], table["id"], strict=True)}
    problems: list[Message] = []
    for side, side_labels, other_labels in zip(sides, labels, labels[::-1], strict=True):
        if extra := [ids[case] for case in side_labels if case not in other_labels]:
            problems.append(f"only {side.path} has {join_names(extra)}; both need the same cases")
    class_of = canonical_name if requested.is_multiclass else requested.is_positive
    problems += [
        Problem(
            f"case {ids[case]}",
            f"case {ids[case]} is {label} in the first and {labels[1][case]} in the second",
            "mend one",
            kind="labels differ",
            inline=True,
        )
        for case, label in labels[0].items()
        if case in labels[1] and class_of(label) != class_of(labels[1][case])
    ]
    present = sorted(set(preferred_spellings(labels[0].values()).values()))
    others = tuple(label for label in present if not requested.is_positive(label))
    if not requested.is_multiclass and len(others) == len(present):
        problems.append(
            f"no case is labelled {requested.positive} (the labels are {join_names(present)}); use --positive"
        )
    elif len(present) == 1:
        problems.append(f"every case is labelled {present[0]}; an AUC needs two classes")
    if len(ids) > MAX_CASES:
        problems.append(f"it has over {MAX_CASES:,} cases; give one row for each patient, not for each patch")
    raise_if_problems(problems, "The comparison")
    return requested if requested.is_multiclass else Classes(positive=requested.positive, negative=others)


def _find_obstacle(sides: Sequence[CaseScoreTable], metrics: MetricsDict) -> str:
    """Return why a study would draw no conclusion from this difference, or "" if nothing stands in the way."""
    if metrics["reading"] == CANNOT_TELL:
        return ""
    if any(side.lacks_audit for side in sides):
        return "synthetic patches did not pass an audit"
    winner, loser = SIDES if metrics["reading"] == HIGHER else SIDES[::-1]
    higher = sides[SIDES.index(winner)]
    study = higher.metadata
    if not isinstance(study.primary, dict):
        return ""
    primary = winner if higher.chosen_arm == study.primary["arm"] else None
    chance = ChanceVerdicts.from_metrics({side: metrics[side] for side in SIDES}, primary, study.permutation_test)
    return "the higher does not clearly beat chance" if chance.contradict(winner, loser) else ""


def _describe_finding(metrics: MetricsDict, obstacle: str) -> str:
    """Return the comparison's conclusion, in sentences."""
    first, second = (metrics[side]["name"] for side in SIDES)
    if not metrics["auc"]:
        return f"The data cannot tell {first} from {second}, as no fold holds two classes."
    opening = {
        HIGHER: f"The scores of {first} separate the classes better than those of {second}",
        LOWER: f"The scores of {first} separate the classes worse than those of {second}",
        CANNOT_TELL: f"The data cannot tell {first} from {second}",
        NO_CONCLUSION: f"No conclusion is drawn between {first} and {second}, as {obstacle}",
    }[metrics["reading"]]
    difference = describe_difference({metrics[side]["name"]: metrics[side] for side in SIDES}, metrics)
    return f"{opening}: {difference}.{describe_cases_needed(metrics)}"


def _publish(
    folder: Path, metrics: MetricsDict, classes: Classes, tables: Sequence[pd.DataFrame], reporter: Reporter
) -> None:
    """Write the comparison's tables, ROC curves and report."""
    cases = tables[0].drop_duplicates("case").set_index("case")[["id", "label"]].rename(columns={"id": "case"})
    for side, table in zip(SIDES, tables, strict=True):
        means = table.groupby("case")[list(classes.columns.values())].mean()
        cases = cases.join(means.add_prefix(f"{side}_"))
    outputs = (CASES_CSV, METRICS_JSON, REPORT_HTML, *PAPER_OUTPUTS)
    with open_publisher(folder, "comparison", outputs, reporter) as publisher:
        write_tables(publisher.stage, {"cases": cases})
        write_metrics(publisher.stage, metrics)
        write_results_csv(publisher.stage, _result_rows(metrics), {})
        curves = {metrics[side]["name"]: {"case": metrics[side]} for side in SIDES if "roc" in metrics[side]}
        roc = None
        if curves:
            roc = write_plot(publisher.stage, "roc", plot_roc_curves(curves, ["case"]), notes=metrics["warnings"])
        page = publisher.stage / REPORT_HTML
        render_page("comparison.html", page, metrics=metrics, classes=classes, cases=cases, roc=roc, cite=Citations())
        publisher.publish()


def _result_rows(metrics: MetricsDict) -> Iterator[ResultRow]:
    """Yield the rows of results.csv. Their caveat is the warnings, which hold each side's own caveats."""
    first, second = (metrics[side] for side in SIDES)
    result = ResultRow(level="case", caveat=" ".join(metrics["warnings"]))
    for side in (first, second):
        yield from metric_rows(result._replace(name=side["name"]), side)
    yield from difference_rows(result._replace(name=first["name"], minus=second["name"]), metrics, first["count"])


def _requested_classes(sides: Sequence[CaseScoreTable], positive: str | None) -> Classes:
    """Return all classes if both sides have several and none is asked for, or else one against the rest."""
    first, second = (side.metadata for side in sides)
    if first.apart and second.apart and not positive:
        return Classes(positive=first.positive, negative=first.negative, apart=True)
    binary_positives = (metadata.positive for metadata in (first, second) if metadata.positive and not metadata.apart)
    return Classes(positive=positive or next(binary_positives, DEFAULT_POSITIVE), negative=())


def _find_row_problems(rows: Sequence[TableRecord], columns: Sequence[str]) -> list[Message]:
    """Return the problems of single rows, or if there are none, those of cases that are repeated."""
    if not rows:
        return ["it has no rows"]
    problems: list[Message] = []
    has_folds = any(row.cells["fold"] for row in rows)
    for row in rows:
        problems += _check_row(row, columns, has_folds=has_folds)
    return problems or _find_repeat_problems(rows)


def _check_row(row: TableRecord, columns: Sequence[str], *, has_folds: bool) -> Iterator[Problem]:
    """Yield what is wrong with a row's case, label and fold, and with its probabilities in `columns`."""
    line = row.line
    for name in ("case", "label"):
        if not row.cells[name]:
            yield Problem(None, f"row {line} has no `{name}`", kind=f"no {name}", row=line, inline=True)
    label = row.cells["label"]
    if label and canonical_name(label) in NO_DIAGNOSIS:
        remedy = "give the diagnosis, or delete the row"
        yield Problem(None, f"`label` is {label!r}", remedy, kind="no diagnosis", row=line)
    if has_folds and canonical_name(row.cells["fold"]) in MISSING_VALUES:
        yield Problem(None, f"row {line} has no `fold`, though others do", kind="no fold", row=line, inline=True)
    try:
        if not all(0 <= parse_number_cell(row, column) <= 1 for column in columns):
            yield Problem(None, "a probability must lie between 0 and 1", row=line)
    except ValueError as error:
        yield as_problem(error)


def _find_repeat_problems(rows: Sequence[TableRecord]) -> list[Message]:
    """Return a problem for each case that lacks exactly one row in each repeat, or one label and fold."""
    spelled = {canonical_name(row.cells["case"]): row.cells["case"] for row in rows}
    counts = Counter((canonical_name(row.cells["case"]), row.cells["repeat"]) for row in rows)
    repeats = {repeat for _, repeat in counts}
    variants = {tuple(canonical_name(row.cells[name]) for name in ("case", "label", "fold")) for row in rows}
    variant_counts = Counter(case for case, _, _ in variants)
    needed = "row in each repeat, with one label and fold" if len(repeats) > 1 else "row"
    return [
        Problem(
            f"case {spelled[case]}",
            f"case {spelled[case]} needs one {needed}",
            kind="repeated case",
            inline=True,
        )
        for case in spelled
        if variant_counts[case] > 1 or any(counts[case, repeat] != 1 for repeat in repeats)
    ]
