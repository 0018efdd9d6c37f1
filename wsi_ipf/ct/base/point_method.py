"""The base of the two methods that learn from labelled points and map patterns over whole lungs."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

import numpy as np
import pandas as pd
from matplotlib.colors import to_rgba
from numpy.typing import ArrayLike, NDArray
from pydantic import Field
from scipy import ndimage

from classify.comparison import CANNOT_TELL, comparison_verdict
from classify.intervals import Estimate
from classify.metrics import PER_CLASS_METRICS, MulticlassMetrics, per_class_metrics
from wsi_ipf.core.arrays import Floats, Ints, LabelVolume, Mask
from wsi_ipf.core.errors import InputError, ScanError
from wsi_ipf.core.progress import pluralise
from wsi_ipf.ct.annotations import LabelVocabulary, read_point_file, read_point_positions
from wsi_ipf.ct.base.method import ALL_GROUPS, CtMethod, CtRecipe, ModelT, ResultTables
from wsi_ipf.ct.base.records import PreparedScan
from wsi_ipf.ct.base.report import COMPARISON_PHRASES, ReportContent, ScanOutputs, format_percent_ci, label_if_primary
from wsi_ipf.ct.plots import PATTERN_COLOURS, plot_pattern_map
from wsi_ipf.ct.scans.scan import Scan, bounding_box
from wsi_ipf.ct.scans.volumes import is_volume_file
from wsi_ipf.ct.table import ScanRow
from wsi_ipf.experiment.results import SIGNIFICANCE_LEVEL

# The metrics that can head a report, and the words that follow their value in its first sentence.
HEADLINE_PHRASES = {"accuracy": "of them", "sn": "of each pattern's points, on average"}
METRIC_HEADINGS = {"sn": "Sensitivity", "sp": "Specificity", "gm": "Geometric mean", "ba": "Balanced accuracy"}
MAX_NAMED_PATTERNS = 3  # in the sentence about a prediction
CROSS_GROUP_PREFIX = "inter-"  # begins the name of a design that tests on another scanner or kernel

# A design says what a model was trained and tested on, such as "integrated" or "inter-scanner: A to B".
MetricsByDesign = dict[str, dict[str, MulticlassMetrics]]  # by design, then by classifier
DifferencesByDesign = dict[str, tuple[Estimate, float]]  # the primary classifier minus its control, and the p-value


class PointRecipe(CtRecipe):
    """The settings that both point methods have."""

    exclude: tuple[str, ...] = ()  # labels whose points are skipped
    pixel_mm: float = Field(default=0.7, ge=0.3, le=3)


PointRecipeT = TypeVar("PointRecipeT", bound=PointRecipe)


class PointMethod(CtMethod[PointRecipeT, ModelT]):
    """A method that classifies the pattern of the parenchyma around a point.

    Its `extract` must return the arrays "positions" and "classes", as `read_points` gives them.

    Attributes:
        vocabulary: The patterns, and the labels that stand for them.
        control_descriptions: The classifiers that the primary one can be compared with, in the report's words.
        classifiers_note: A note that explains the classifiers' names in the report's tables.
    """

    vocabulary: ClassVar[LabelVocabulary]
    control_descriptions: ClassVar[Mapping[str, str]]
    classifiers_note: ClassVar[str]

    def check_row(self, row: ScanRow) -> None:
        """Parse the row's point file, unless it is a label map, which needs the scan."""
        if "points" in row.files and not is_volume_file(row.files["points"]):
            read_point_file(row.files["points"], row.case, self.vocabulary, self.recipe.exclude)

    def read_points(self, scan: Scan, lungs: LabelVolume, row: ScanRow) -> tuple[Floats, Ints]:
        """Return the positions (N x 3, LPS mm) and class indices of the row's labelled points, which may be none."""
        if "points" not in row.files:
            return np.zeros((0, 3)), np.zeros(0, np.int64)
        return read_point_positions(row.files["points"], row.case, scan, lungs, self.vocabulary, self.recipe.exclude)

    def strata(self, scans: Sequence[PreparedScan]) -> dict[str, str]:
        """Stratify by each case's rarest pattern, so that every pattern is spread over the folds."""
        patterns_by_case: dict[str, set[int]] = defaultdict(set)
        for scan in scans:
            patterns_by_case[scan.case] |= set(scan["classes"].tolist())
        case_counts = Counter(pattern for patterns in patterns_by_case.values() for pattern in patterns)
        return {
            case: str(min(sorted(patterns), key=case_counts.__getitem__, default=-1))
            for case, patterns in patterns_by_case.items()
        }

    def require_trainable(self, classes: Ints, cases: Sequence[str]) -> None:
        """Raise `InputError` unless the training points cover at least two classes and two cases."""
        if len(set(classes)) < 2 or len(set(cases)) < 2:
            raise InputError(
                "A model needs points of at least two patterns from at least two cases, and one fold's has fewer. "
                f"Add cases, raise --folds, or drop the `{self.group_column}` column."
            )

    def tabulate_predictions(self, scan: PreparedScan, predictions: dict[str, Ints], primary: str) -> ResultTables:
        """Return a scan's tables "points" and "cases".

        Args:
            scan: Holds the points' positions and true classes.
            predictions: By classifier, the predicted class of each point.
            primary: The classifier whose accuracy "cases" gives.
        """
        class_names = np.array(self.vocabulary.names)
        targets = scan["classes"]
        points = pd.DataFrame(scan["positions"].round(2), columns=list("xyz")).assign(label=class_names[targets])
        points = points.assign(**{name: class_names[predicted] for name, predicted in predictions.items()})
        accuracy = float(np.mean(predictions[primary] == targets)) if len(targets) else None
        return {"points": points, "cases": pd.DataFrame([{"points": len(targets), "accuracy": accuracy}])}

    def write_map(self, scan: Scan, labels: LabelVolume, outputs: ScanOutputs) -> None:
        """Write a label map of patterns (0 outside the lungs, else class + 1), its colour table and a picture."""
        outputs.write_volume("patterns", scan, labels)
        colours = [to_rgba("none"), to_rgba("grey"), *map(to_rgba, PATTERN_COLOURS[1:])]
        outputs.write_colour_table("patterns", ["background", *self.vocabulary.names], colours)
        figure = plot_pattern_map(scan, labels, self.vocabulary.names)
        outputs.write_figure("patterns", figure, "model-labelled patterns")

    def describe_prediction(self, case_row: Mapping[Any, Any]) -> str:
        """Name the patterns that fill most of the lungs."""
        shares = {name: case_row[f"{pattern_column_prefix(name)}_share"] for name in self.vocabulary.names}
        largest = sorted(shares, key=shares.__getitem__, reverse=True)[:MAX_NAMED_PATTERNS]
        return "labels the lungs " + ", ".join(f"{shares[name]:.1%} {name}" for name in largest if shares[name])

    def summarise_points(
        self, points: pd.DataFrame, classifiers: Sequence[str], control: str, metric: str
    ) -> ReportContent:
        """Return the part of the report that is about labelled points.

        Args:
            points: The table "points" of all scored scans.
            classifiers: The classifiers to report, with the primary one first.
            control: The classifier with which the primary one is compared.
            metric: The headline metric, on which they are compared: "accuracy", or "sn" for mean sensitivity.
        """
        if points.empty:
            return ReportContent(["The table has no labelled points, so no accuracy was measured."])
        primary = classifiers[0]
        results = {
            design: {name: self._measure_classifier(rows, name) for name in classifiers}
            for design, rows in self._split_by_design(points).items()
        }
        differences = {}
        if control != primary:
            cross_validated = "fold" in points
            for design, metrics in results.items():
                differences[design] = metrics[primary].compare_with(metrics[control], metric, cross_validated)
        return PointReport(self, results, differences, primary, control, metric).build(points["case"].nunique())

    def _split_by_design(self, points: pd.DataFrame) -> dict[str, pd.DataFrame]:
        """Return the points of each design, with the main design first."""
        if "trained_on" not in points:
            return {"outside cases": points}
        trained_on_all = points[points["trained_on"] == ALL_GROUPS]
        if points["trained_on"].nunique() <= 1:
            return {"cross-validated": trained_on_all}
        column = self.group_column
        designs = {"integrated": trained_on_all}
        for (trained_on, tested_on), rows in points.groupby(["trained_on", column]):
            if trained_on == ALL_GROUPS:
                continue
            if trained_on == tested_on:
                designs[f"intra-{column}: {tested_on}"] = rows
            else:
                designs[f"{CROSS_GROUP_PREFIX}{column}: {trained_on} to {tested_on}"] = rows
        return designs

    def _measure_classifier(self, rows: pd.DataFrame, classifier: str) -> MulticlassMetrics:
        class_names = self.vocabulary.names
        targets = rows["label"].map(class_names.index).to_numpy()
        predictions = rows[classifier].map(class_names.index).to_numpy()
        repeats = rows["repeat"].nunique() if "repeat" in rows else 1
        case_indices = pd.factorize(rows["case"], sort=True)[0]
        return MulticlassMetrics(
            case_indices, targets, predictions, len(class_names), repeats, cross_validated="fold" in rows
        )


@dataclass(frozen=True)
class PointReport:
    """The measured classifiers of a point method, and the wording of their part of the report.

    Attributes:
        method: Gives the names of the patterns, and the descriptions of the classifiers.
        results: The metrics of every design, of which the first is the main one.
        differences: The comparison in every design. It is empty if the primary classifier is the control.
        primary: The name of the primary classifier.
        control: The name of the classifier that it is compared with.
        metric: The name of the headline metric.
    """

    method: PointMethod[Any, Any]
    results: MetricsByDesign
    differences: DifferencesByDesign
    primary: str
    control: str
    metric: str

    def build(self, num_cases: int) -> ReportContent:
        """Return the conclusions, metrics and tables. `num_cases` counts the cases that have points."""
        content = ReportContent(self._conclusions(num_cases), self._metrics())
        content.add_heading("Points")
        self._add_main_table(content)
        if len(self.results) > 1:
            self._add_design_table(content)
        if self.differences:
            self._add_comparison_table(content)
        self._add_pattern_tables(content)
        return content

    @property
    def _main_design(self) -> str:
        return next(iter(self.results))

    @property
    def _confusion(self) -> Floats:
        """The primary classifier's confusion matrix in the main design, true x predicted."""
        return self.results[self._main_design][self.primary].confusion

    @property
    def _chance(self) -> float:
        """The headline metric of a classifier that always predicts the commonest pattern."""
        class_counts = self._confusion.sum(1)
        if self.metric == "accuracy":
            return float(class_counts.max() / class_counts.sum())
        return float(1 / np.count_nonzero(class_counts))

    def _headline(self, design: str, classifier: str) -> Estimate:
        return self.results[design][classifier].estimates[self.metric]

    def _conclusions(self, num_cases: int) -> list[str]:
        num_points = round(self._confusion.sum(1).sum())
        conclusions = [
            f"Tested on {num_points:,} labelled points of {pluralise(num_cases, 'case')} "
            f"that it had not learned from, the model named the right pattern for "
            f"{format_percent_ci(self._headline(self._main_design, self.primary))} {HEADLINE_PHRASES[self.metric]}. "
            f"Always naming one pattern would give {self._chance:.1%}."
        ]
        if self.differences:
            difference, p_value = self.differences[self._main_design]
            phrase = COMPARISON_PHRASES[_verdict(difference, p_value)]
            value, low, high = (f"{100 * number:+.1f}" for number in difference)
            conclusions.append(
                f"{phrase} {self.method.control_descriptions[self.control]}: "
                f"the difference is {value} percentage points (95% interval {low} to {high})."
            )
        cross_group = [design for design in self.results if design.startswith(CROSS_GROUP_PREFIX)]
        if cross_group:
            lowest = min(self._headline(design, self.primary) for design in cross_group)
            conclusions.append(
                f"Where it learned from one {self.method.group_column} and was tested on another, "
                f"the lowest figure was {format_percent_ci(lowest)}."
            )
        return conclusions

    def _metrics(self) -> dict[str, Any]:
        return {
            "primary": self.primary,
            "classes": self.method.vocabulary.names,
            "chance": self._chance,
            "results": {
                design: {name: metrics.estimates for name, metrics in by_classifier.items()}
                for design, by_classifier in self.results.items()
            },
            "comparisons": {
                design: {"minus": self.control, self.metric: difference, "p": p_value}
                for design, (difference, p_value) in self.differences.items()
            },
            "confusion": self._confusion.round(2).tolist(),
        }

    def _add_main_table(self, content: ReportContent) -> None:
        header = ["", "Accuracy", *(METRIC_HEADINGS[name] for name in PER_CLASS_METRICS)]
        rows = (
            [label_if_primary(name, self.primary), *map(metrics.estimates.get, ("accuracy", *PER_CLASS_METRICS))]
            for name, metrics in self.results[self._main_design].items()
        )
        content.add_table(self._main_design.capitalize(), header, rows)
        content.add_note(
            f"{self.method.classifiers_note} The last two columns are means of the two before them, and all four are "
            "averaged over the patterns. Intervals resample whole cases, and each counts once however many repeats "
            f"there are. Only {self.primary} minus {self.control}, in the first design, was fixed beforehand; the rest "
            "is exploratory."
        )

    def _add_design_table(self, content: ReportContent) -> None:
        classifiers = self.results[self._main_design]
        rows = ([name, *(self._headline(design, name) for design in self.results)] for name in classifiers)
        content.add_table(f"{METRIC_HEADINGS.get(self.metric, 'Accuracy')} by design", ["", *self.results], rows)
        content.add_note(
            f"An integrated model learns from every {self.method.group_column}. The others learn from one, and are "
            "tested on the same (intra) or on another (inter)."
        )

    def _add_comparison_table(self, content: ReportContent) -> None:
        rows = []
        for design, (difference, p_value) in self.differences.items():
            estimates = [self._headline(design, name) for name in (self.primary, self.control)]
            rows.append([design, *estimates, difference, p_value, _verdict(difference, p_value)])
        header = ["Design", self.primary, self.control, "Difference", "p", "Reading"]
        content.add_table(f"{self.primary} minus {self.control}, paired by case", header, rows)
        content.add_note(
            "A reading needs both a small p and an interval clear of zero. The p alone is too bold, as it does not "
            "allow for cases that train each other's models."
        )

    def _add_pattern_tables(self, content: ReportContent) -> None:
        """Add the primary classifier's metrics for each pattern, and its confusion matrix."""
        names = self.method.vocabulary.names
        header = ["", *(METRIC_HEADINGS[name] for name in PER_CLASS_METRICS)]
        metric_rows = zip(names, *per_class_metrics(self._confusion).values(), strict=True)
        content.add_table(f"{self.primary}, by pattern", header, metric_rows)
        confusion_rows = (
            [name, *(f"{round(count, 1):g}" for count in counts)]
            for name, counts in zip(names, self._confusion, strict=True)
        )
        content.add_table("What it called the points of each pattern", ["Truly", *names], confusion_rows)


def _verdict(difference: Estimate, p_value: float) -> str:
    """Return the reading of a comparison, which needs both a small p-value and an interval that excludes zero."""
    return comparison_verdict(difference) if p_value <= SIGNIFICANCE_LEVEL else CANNOT_TELL


class SamplingGrid:
    """A regular grid over the lungs' bounding box, whose nodes are classified in place of every voxel.

    Args:
        scan: The scan, for its spacing.
        lungs: The lung mask.
        step: The distance between nodes along z, y and x, in voxels of the scan. It may be fractional.
        usable: The voxels on which a node may lie. Other nodes are dropped.

    Raises:
        ScanError: If no node is left.
    """

    def __init__(self, scan: Scan, lungs: LabelVolume, step: ArrayLike, usable: Mask) -> None:
        self._lungs = lungs > 0
        self._step = np.asarray(step, float)
        self._origin, last = bounding_box(lungs)
        shape = ((last - self._origin) // self._step).astype(int) + 1
        voxels_by_axis = [
            (start + stride * np.arange(count)).round().astype(int)
            for start, stride, count in zip(self._origin, self._step, shape, strict=True)
        ]
        is_kept = usable[np.ix_(*voxels_by_axis)]
        self._nodes: Ints = np.argwhere(is_kept)
        if not len(self._nodes):
            raise ScanError("its lungs are too small to classify. Check them with `wsi-ipf ct lungs`.")
        nearest = ndimage.distance_transform_edt(
            ~is_kept, self._step * scan.spacing, return_distances=False, return_indices=True
        )
        node_indices = (is_kept.cumsum() - 1).reshape(is_kept.shape)
        self._nearest_node = node_indices[tuple(nearest)]

    @property
    def indices(self) -> Floats:
        """The nodes' z, y, x voxel coordinates in the scan, N x 3."""
        return self._origin + self._nodes * self._step

    def fill_lungs(self, values: NDArray[Any]) -> NDArray[Any]:
        """Return a volume in which each lung voxel has the value of the nearest node, and all other voxels are 0."""
        volume = values[self._nearest_node]
        for axis, length in enumerate(self._lungs.shape):
            nearest = ((np.arange(length) - self._origin[axis]) / self._step[axis]).round().astype(int)
            volume = volume.take(nearest, axis, mode="clip")
        volume *= self._lungs
        return volume

    def to_label_map(self, classes: Ints) -> LabelVolume:
        """Return the nodes' classes as a label map, which is 0 outside the lungs and class + 1 inside."""
        return self.fill_lungs(classes.astype(np.uint8) + 1)


def pattern_column_prefix(pattern: str) -> str:
    """Return a pattern's name as it begins the names of columns, such as `ground_glass` in `ground_glass_ml`."""
    return pattern.replace(" ", "_")


def measure_pattern_volumes(labels: LabelVolume, names: tuple[str, ...], scan: Scan) -> dict[str, float]:
    """Return the columns `lung_ml`, PATTERN_ml and PATTERN_share. The scan's quality flags must go with them.

    Args:
        labels: A label map, which is 0 outside the lungs and class + 1 inside.
        names: The name of each class.
        scan: The scan, for the volume of a voxel.
    """
    counts = np.bincount(labels[labels > 0], minlength=len(names) + 1)[1:]
    columns = {"lung_ml": round(float(counts.sum() * scan.voxel_ml), 1)}
    for prefix, count in zip(map(pattern_column_prefix, names), counts, strict=True):
        columns[f"{prefix}_ml"] = round(float(count * scan.voxel_ml), 1)
        columns[f"{prefix}_share"] = round(float(count / counts.sum()), 5)
    return columns
