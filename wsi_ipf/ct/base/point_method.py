"""The base of the two methods that learn from labelled points and map patterns over whole lungs."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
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

HEADLINES = {"accuracy": "of them", "sn": "of each pattern's points, on average"}
HEADINGS = {"sn": "Sensitivity", "sp": "Specificity", "gm": "Geometric mean", "ba": "Balanced accuracy"}
NAMED_PATTERNS = 3
ACROSS = "inter-"  # begins the name of a design that tests on another scanner or kernel


class PointRecipe(CtRecipe):
    exclude: tuple[str, ...] = ()
    pixel_mm: float = Field(default=0.7, ge=0.3, le=3)


PointRecipeT = TypeVar("PointRecipeT", bound=PointRecipe)


class PointMethod(CtMethod[PointRecipeT, ModelT]):
    vocabulary: ClassVar[LabelVocabulary]
    control_descriptions: ClassVar[Mapping[str, str]]  # the classifiers that a primary one can be compared with
    classifiers_note: ClassVar[str]  # what the names in the tables stand for

    def check_row(self, row: ScanRow) -> None:
        if "points" in row.files and not is_volume_file(row.files["points"]):
            read_point_file(row.files["points"], row.case, self.vocabulary, self.recipe.exclude)

    def read_points(self, scan: Scan, lungs: LabelVolume, row: ScanRow) -> tuple[Floats, Ints]:
        if "points" not in row.files:
            return np.zeros((0, 3)), np.zeros(0, np.int64)
        return read_point_positions(row.files["points"], row.case, scan, lungs, self.vocabulary, self.recipe.exclude)

    def strata(self, scans: Sequence[PreparedScan]) -> dict[str, str]:
        """A case's rarest pattern, so that each pattern is dealt out among the folds."""
        held: dict[str, set[int]] = defaultdict(set)
        for scan in scans:
            held[scan.case] |= set(scan["classes"].tolist())
        cases = Counter(pattern for patterns in held.values() for pattern in patterns)
        return {case: str(min(sorted(own), key=cases.__getitem__, default=-1)) for case, own in held.items()}

    def require_trainable(self, classes: Ints, cases: Sequence[str]) -> None:
        if len(set(classes)) < 2 or len(set(cases)) < 2:
            raise InputError(
                "A model needs points of at least two patterns from at least two cases, and one fold's has fewer. "
                f"Add cases, raise --folds, or drop the `{self.group_column}` column."
            )

    def tabulate_predictions(self, scan: PreparedScan, calls: dict[str, Ints], primary: str) -> ResultTables:
        names, truth = np.array(self.vocabulary.names), scan["classes"]
        points = pd.DataFrame(scan["positions"].round(2), columns=list("xyz")).assign(label=names[truth])
        case = {"points": len(truth), "accuracy": float(np.mean(calls[primary] == truth)) if len(truth) else None}
        return {
            "points": points.assign(**{name: names[call] for name, call in calls.items()}),
            "cases": pd.DataFrame([case]),
        }

    def write_map(self, scan: Scan, labels: LabelVolume, files: ScanOutputs) -> None:
        files.write_volume("patterns", scan, labels)
        colours = [to_rgba("none"), to_rgba("grey"), *map(to_rgba, PATTERN_COLOURS[1:])]
        files.write_colour_table("patterns", ["background", *self.vocabulary.names], colours)
        files.write_figure("patterns", plot_pattern_map(scan, labels, self.vocabulary.names), "model-labelled patterns")

    def describe_prediction(self, scan: Mapping[Any, Any]) -> str:
        shares = {name: scan[f"{pattern_column_prefix(name)}_share"] for name in self.vocabulary.names}
        largest = sorted(shares, key=shares.__getitem__, reverse=True)[:NAMED_PATTERNS]
        return "labels the lungs " + ", ".join(f"{shares[name]:.1%} {name}" for name in largest if shares[name])

    def summarise_points(
        self, points: pd.DataFrame, classifiers: Sequence[str], control: str, measure: str
    ) -> ReportContent:
        """The first classifier is the primary one, and is compared with `control` by `measure`."""
        if points.empty:
            return ReportContent(["The table has no labelled points, so no accuracy was measured."])
        primary, names, cross_validated = classifiers[0], self.vocabulary.names, "fold" in points
        results = {
            design: {name: self._agreement(rows, name) for name in classifiers}
            for design, rows in self._designs(points).items()
        }
        main = next(iter(results.values()))
        differences = {
            design: found[primary].compare_with(found[control], measure, cross_validated)
            for design, found in results.items()
            if control != primary
        }
        counts, estimate = main[primary].confusion.sum(1), main[primary].estimates[measure]
        chance = counts.max() / counts.sum() if measure == "accuracy" else 1 / np.count_nonzero(counts)
        summary = ReportContent()
        summary.conclusions.append(
            f"Tested on {round(counts.sum()):,} labelled points of {pluralise(points['case'].nunique(), 'case')} "
            f"that it had not learned from, the model named the right pattern for "
            f"{format_percent_ci(estimate)} {HEADLINES[measure]}. "
            f"Always naming one pattern would give {chance:.1%}."
        )
        summary.conclusions += [
            _compared(self.control_descriptions[control], *first) for first in list(differences.values())[:1]
        ]
        if across := [
            found[primary].estimates[measure] for design, found in results.items() if design.startswith(ACROSS)
        ]:
            summary.conclusions.append(
                f"Where it learned from one {self.group_column} and was tested on another, the lowest figure was "
                f"{format_percent_ci(min(across))}."
            )
        summary.metrics = {
            "primary": primary,
            "classes": names,
            "chance": float(chance),
            "results": {design: {name: a.estimates for name, a in found.items()} for design, found in results.items()},
            "comparisons": {design: {"minus": control, measure: d, "p": p} for design, (d, p) in differences.items()},
            "confusion": main[primary].confusion.round(2).tolist(),
        }

        summary.add_heading("Points")
        measures = ("accuracy", *PER_CLASS_METRICS)
        summary.add_table(
            next(iter(results)).capitalize(),
            ["", "Accuracy", *(HEADINGS[name] for name in PER_CLASS_METRICS)],
            ([label_if_primary(name, primary), *map(a.estimates.get, measures)] for name, a in main.items()),
        )
        summary.add_note(
            f"{self.classifiers_note} The last two columns are means of the two before them, and all four are averaged "
            "over the patterns. Intervals resample whole cases, and each counts once however many repeats there are. "
            f"Only {primary} minus {control}, in the first design, was fixed beforehand; the rest is exploratory."
        )
        if len(results) > 1:
            rows = ([name, *(found[name].estimates[measure] for found in results.values())] for name in classifiers)
            summary.add_table(f"{HEADINGS.get(measure, 'Accuracy')} by design", ["", *results], rows)
            summary.add_note(
                f"An integrated model learns from every {self.group_column}. The others learn from one, and are tested "
                "on the same (intra) or on another (inter)."
            )
        if differences:
            summary.add_table(
                f"{primary} minus {control}, paired by case",
                ["Design", primary, control, "Difference", "p", "Reading"],
                (
                    [
                        design,
                        *(results[design][name].estimates[measure] for name in (primary, control)),
                        d,
                        p,
                        _reading(d, p),
                    ]
                    for design, (d, p) in differences.items()
                ),
            )
            summary.add_note(
                "A reading needs both a small p and an interval clear of zero. The p alone is too bold, as it does not "
                "allow for cases that train each other's models."
            )
        _by_pattern(summary, primary, main[primary], names)
        return summary

    def _designs(self, points: pd.DataFrame) -> dict[str, pd.DataFrame]:
        if "trained_on" not in points:
            return {"outside cases": points}
        group, several = self.group_column, points["trained_on"].nunique() > 1
        designs = {"integrated" if several else "cross-validated": points[points["trained_on"] == ALL_GROUPS]}
        for (trained, tested), rows in points.groupby(["trained_on", group]) if several else ():
            if trained != ALL_GROUPS:
                designs[
                    f"intra-{group}: {tested}" if trained == tested else f"{ACROSS}{group}: {trained} to {tested}"
                ] = rows
        return designs

    def _agreement(self, rows: pd.DataFrame, classifier: str) -> MulticlassMetrics:
        truth, calls = (rows[column].map(self.vocabulary.names.index).to_numpy() for column in ("label", classifier))
        repeats = rows["repeat"].nunique() if "repeat" in rows else 1
        cases = pd.factorize(rows["case"], sort=True)[0]
        return MulticlassMetrics(
            cases, truth, calls, len(self.vocabulary.names), repeats, cross_validated="fold" in rows
        )


def _by_pattern(summary: ReportContent, classifier: str, found: MulticlassMetrics, names: Sequence[str]) -> None:
    rows = zip(names, *per_class_metrics(found.confusion).values(), strict=True)
    summary.add_table(f"{classifier}, by pattern", ["", *(HEADINGS[name] for name in PER_CLASS_METRICS)], rows)
    counts = ([name, *(f"{round(n, 1):g}" for n in row)] for name, row in zip(names, found.confusion, strict=True))
    summary.add_table("What it called the points of each pattern", ["Truly", *names], counts)


def _compared(control: str, difference: Estimate, p: float) -> str:
    comparison = COMPARISON_PHRASES[_reading(difference, p)]
    value, low, high = (f"{100 * end:+.1f}" for end in difference)
    return f"{comparison} {control}: the difference is {value} percentage points (95% interval {low} to {high})."


def _reading(difference: Estimate, p: float) -> str:
    return comparison_verdict(difference) if p <= SIGNIFICANCE_LEVEL else CANNOT_TELL


class SamplingGrid:
    """Nodes over the lungs, `step` voxels apart, of which those in `usable` are classified."""

    def __init__(self, scan: Scan, lungs: LabelVolume, step: ArrayLike, usable: Mask) -> None:
        self.lungs, self.step = lungs > 0, np.asarray(step, float)
        self.first, last = bounding_box(lungs)
        self.shape = ((last - self.first) // self.step).astype(int) + 1
        axes = zip(self.first, self.step, self.shape, strict=True)
        used = usable[np.ix_(*((first + step * np.arange(count)).round().astype(int) for first, step, count in axes))]
        self.nodes: Ints = np.argwhere(used)
        if not len(self.nodes):
            raise ScanError("its lungs are too small to classify. Check them with `wsi-ipf ct lungs`.")
        nearest = ndimage.distance_transform_edt(~used, self.step * scan.spacing, False, True)
        self._owners = (used.cumsum() - 1).reshape(used.shape)[tuple(nearest)]

    @property
    def indices(self) -> Floats:
        """Of the nodes, in the scan."""
        return self.first + self.nodes * self.step

    def fill_lungs(self, values: NDArray[Any]) -> NDArray[Any]:
        """Each lung voxel takes the value of the nearest node, and the rest are 0."""
        filled = values[self._owners]
        for axis, count in enumerate(self.lungs.shape):
            nearest = ((np.arange(count) - self.first[axis]) / self.step[axis]).round().astype(int)
            filled = filled.take(nearest, axis, mode="clip")
        filled *= self.lungs
        return filled


def pattern_column_prefix(pattern: str) -> str:
    return pattern.replace(" ", "_")


def measure_pattern_volumes(labels: LabelVolume, names: tuple[str, ...], scan: Scan) -> dict[str, float]:
    """The lungs' volume, and each pattern's volume and share of it. `caveats_of` must go with them."""
    counts = np.bincount(labels[labels > 0], minlength=len(names) + 1)[1:]
    found = {"lung_ml": round(float(counts.sum() * scan.voxel_ml), 1)}
    for name, count in zip(map(pattern_column_prefix, names), counts, strict=True):
        found |= {
            f"{name}_ml": round(float(count * scan.voxel_ml), 1),
            f"{name}_share": round(float(count / counts.sum()), 5),
        }
    return found
