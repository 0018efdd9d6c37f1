"""`ct patterns`: classify labelled points, map whole lungs and compute the ILA score."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure
from torch import nn

from wsi_ipf.core.arrays import Floats, LabelVolume, Mask
from wsi_ipf.core.errors import InputError, Problem, ScanError
from wsi_ipf.ct.annotations import GRADED_EMPHYSEMA, LabelVocabulary
from wsi_ipf.ct.base.estimators import EstimatorArrays, load_estimators
from wsi_ipf.ct.base.method import ResultTables, ScanArrays
from wsi_ipf.ct.base.networks import forward_in_batches, load_network_weights
from wsi_ipf.ct.base.point_method import PointMethod, SamplingGrid, measure_pattern_volumes, pattern_column_prefix
from wsi_ipf.ct.base.records import ConcatenatedArray, PreparedScan
from wsi_ipf.ct.base.report import ReportContent, ScanOutputs, average_graded_cases, ila_evidence
from wsi_ipf.ct.chest import compute_quality_flags
from wsi_ipf.ct.lungs import chest_wall_distance
from wsi_ipf.ct.patterns.ensemble import (
    HISTOGRAM_MEMBER,
    NETWORKS_MEMBER,
    TEXTURE_MEMBER,
    TEXTURE_MEMBER_FILE,
    PointFeatures,
    blend_members,
    compute_point_features,
    majority_vote,
    predict_members,
)
from wsi_ipf.ct.patterns.networks import (
    NETWORKS_2D,
    PRETRAINED_BASELINES,
    STORED_VIEW_PX,
    VIEW_CHANNELS,
    VIEW_PX,
    BaselineNetwork,
    PatternNetwork,
    average_probabilities,
    axial_grad_cam,
    centre_crop_views,
    extract_views,
    predict_dense,
    resample_around_points,
)
from wsi_ipf.ct.patterns.training import (
    INTERSTITIAL_PATTERNS,
    PATTERN_NAMES,
    PATTERNS_PRESETS,
    PatternsRecipe,
    fit_pattern_ensemble,
)
from wsi_ipf.ct.plots import plot_pooled_roc, show_in_lung_window
from wsi_ipf.ct.scans.scan import Scan
from wsi_ipf.ct.table import MethodColumns, ScanRow, parse_grade
from wsi_ipf.experiment.backbones import find_backbone
from wsi_ipf.experiment.plots import new_figure
from wsi_ipf.workflow.artifacts import Artifact, Record
from wsi_ipf.workflow.devices import ComputeConfig
from wsi_ipf.workflow.tasks import TaskContext

COMBINED = "combined"
LEAST_LUNG_ML = 2000  # for the sponge model, where a scan covers part of the lungs

CERTAIN = 0.95


class PatternsDetails(Record):
    """This method's part of a model's details."""

    weights: dict[str, dict[str, float]]  # of the ensemble's networks, by search
    members: dict[str, float] | None = None  # the weights of the networks together, and of the other two models


class PatternEnsemble(NamedTuple):
    networks: dict[str, PatternNetwork]
    baselines: dict[str, nn.Module]
    members: dict[str, EstimatorArrays]  # the histogram and texture models
    details: PatternsDetails
    compute: ComputeConfig


class PatternsMethod(PointMethod[PatternsRecipe, PatternEnsemble]):
    name, title = "patterns", "CT patterns: early interstitial change and emphysema"
    limitations = (
        "The model has no honeycombing class: it is meant for early disease, not established fibrosis. "
        "The networks are rebuilt from a published description, and not validated on patients."
    )
    columns = MethodColumns(optional=("points", "label", "kernel"), files=("points",))
    presets: ClassVar = PATTERNS_PRESETS
    extraction_settings = ("exclude", "pixel_mm", "networks", "baselines", "combined")
    group_column, recipe_type = "kernel", PatternsRecipe
    vocabulary = LabelVocabulary(PATTERN_NAMES, GRADED_EMPHYSEMA)
    control_descriptions: ClassVar = {
        HISTOGRAM_MEMBER: "a simple model of the densities round each point (histogram)",
        "majority-vote": "a plain vote of the networks (majority-vote)",
    }
    classifiers_note = (
        "Rows that end in 2d, 2.5d or 3d are single networks, which the ensemble weighs. Histogram and texture are "
        "simple models without a network, and combined joins them to the ensemble."
    )

    def pretrained_files(self) -> dict[str, Path]:
        needed = set(self.recipe.baselines) & set(PRETRAINED_BASELINES)
        return {"vgg16": find_backbone("vgg16", VIEW_PX).files["weights"]} if needed else {}

    def check_row(self, row: ScanRow) -> None:
        if "points" not in row.files and not row.label:
            raise InputError("it has neither `points` nor `label`; give one, or delete the row")
        if row.label:
            parse_grade(row.cells["label"])
        super().check_row(row)

    def extract(self, scan: Scan, lungs: LabelVolume, row: ScanRow) -> ScanArrays:
        spacing, (positions, classes) = self._spacing(scan), self.read_points(scan, lungs, row)
        nearest, views = (
            scan.lps_to_index(positions).round(),
            np.zeros((0, 10, STORED_VIEW_PX, STORED_VIEW_PX), np.int16),
        )
        if len(positions):
            views = extract_views(*resample_around_points(scan, nearest, spacing, STORED_VIEW_PX), STORED_VIEW_PX)
        middles = np.column_stack([np.arange(len(views)), np.full((len(views), 2), STORED_VIEW_PX // 2)])
        wall_mm = chest_wall_distance(lungs, scan)[tuple(nearest.astype(int).T)]
        return compute_point_features(views[:, VIEW_CHANNELS["axial"].start], middles, wall_mm)._asdict() | {
            "positions": positions,
            "classes": classes,
            "views": views,
            "lung_ml": np.full(len(views), max(LEAST_LUNG_ML, np.count_nonzero(lungs) * scan.voxel_ml), np.float32),
        }

    def fit(self, scans: Sequence[PreparedScan], context: TaskContext) -> dict[str, Any]:
        classes = ConcatenatedArray(scans, "classes")
        self.require_trainable(classes.array, classes.cases.tolist())
        return fit_pattern_ensemble(scans, self.recipe, len(PATTERN_NAMES), context)

    def load(self, model: Artifact, device: str) -> PatternEnsemble:
        recipe, count = self.recipe, len(PATTERN_NAMES)
        members = load_estimators(model.path) if HISTOGRAM_MEMBER in recipe.baselines else {}
        if recipe.combined:
            members[TEXTURE_MEMBER] = load_estimators(model.path, TEXTURE_MEMBER_FILE)
        return PatternEnsemble(
            {
                n: load_network_weights(PatternNetwork(n, recipe.width, count), model.path, n, device)
                for n in recipe.networks
            },
            {
                name: load_network_weights(BaselineNetwork(name, count), model.path, name, device)
                for name in recipe.deep_baselines
            },
            members,
            model.details_as(PatternsDetails),
            ComputeConfig.for_device(device, VIEW_PX),
        )

    def score(self, model: PatternEnsemble, scan: PreparedScan, files: ScanOutputs | None) -> ResultTables:
        views, calls = centre_crop_views(scan["views"]), dict.fromkeys(self._classifiers, np.zeros(0, np.int64))
        if len(views):
            each = {
                name: forward_in_batches(network, views, model.compute).softmax(1)
                for name, network in model.networks.items()
            }
            scores = {
                f"ensemble-{search}": average_probabilities(each, weights)
                for search, weights in model.details.weights.items()
            }
            scores |= each | {
                name: forward_in_batches(network, views, model.compute) for name, network in model.baselines.items()
            }
            calls |= {name: score.argmax(1).numpy() for name, score in scores.items()}
            calls["majority-vote"] = majority_vote(each).numpy()
            # Scans that were prepared for a model without the texture member have no textures.
            points = PointFeatures(scan["histograms"], scan["textures"] if self.recipe.combined else np.zeros(0))
            others = predict_members(model.members, points, len(PATTERN_NAMES))
            calls |= {name: found.argmax(1) for name, found in others.items()}
            if self.recipe.combined:
                calls[COMBINED] = self._combined(model, each, points).argmax(1)
        tables = self.tabulate_predictions(scan, calls, self._classifiers[0])
        tables["cases"]["label"] = scan.row.cells.get("label") or None
        if files and scan.row.label:
            opened = scan.read_scan_and_mask()
            tables["cases"] = tables["cases"].assign(
                **self._whole_lung(model, *opened, files), **compute_quality_flags(*opened)
            )
        if files and len(views) and (flat := [name for name in NETWORKS_2D if name in model.networks]):
            files.write_figure("grad-cam", _attention(model.networks[flat[0]], scan), f"Grad-CAM of {flat[0]}")
        return tables

    def summarise(self, tables: ResultTables, fits: Sequence[Artifact]) -> ReportContent:
        control = "histogram" if "histogram" in self.recipe.baselines else "majority-vote"
        summary = self.summarise_points(tables["points"], self._classifiers, control, "sn")
        found = [fit.details_as(PatternsDetails).weights for fit in fits]
        weights = {s: pd.DataFrame(each[s] for each in found).mean().to_dict() for s in self.recipe.searches}
        rows = ([name, *(own[name] for own in weights.values())] for name in self.recipe.networks)
        summary.add_table("Mean weight of each network", ["", *weights], rows)
        if members := [fit.details_as(PatternsDetails).members for fit in fits if self.recipe.combined]:
            summary.metrics["members"] = shares = pd.DataFrame(members).mean().to_dict()
            summary.add_table(f"Mean weight of each member of {COMBINED}", list(shares), [list(shares.values())])
            summary.add_note(f"{COMBINED} draws the maps. The ensemble rows are the paper's, of networks alone.")
        if "ila_score" in tables["cases"]:
            add_ila_scores(tables["cases"], summary)
        return summary

    def predict(
        self, model: PatternEnsemble, scan: Scan, lungs: LabelVolume, row: ScanRow, files: ScanOutputs
    ) -> ResultTables:
        return {"cases": pd.DataFrame([self._whole_lung(model, scan, lungs, files)])}

    @property
    def _classifiers(self) -> list[str]:
        ensembles = [f"ensemble-{search}" for search in self.recipe.searches]
        names = list(dict.fromkeys([*ensembles, "majority-vote", *self.recipe.networks, *self.recipe.baselines]))
        return [COMBINED, *names, TEXTURE_MEMBER] if self.recipe.combined else names

    def _of_networks(self, model: PatternEnsemble, each: Mapping[str, torch.Tensor]) -> Floats:
        return average_probabilities(each, model.details.weights[self.recipe.searches[0]]).numpy()

    def _combined(self, model: PatternEnsemble, each: Mapping[str, torch.Tensor], points: PointFeatures) -> Floats:
        others = predict_members(model.members, points, len(PATTERN_NAMES))
        return blend_members(others | {NETWORKS_MEMBER: self._of_networks(model, each)}, model.details.members or {})

    def _spacing(self, scan: Scan) -> Floats:
        if scan.is_gapped and not self.recipe.is_2d:
            raise ScanError(
                Problem(
                    None,
                    f"its slices are {scan.spacing[0]:g} mm apart, too far for the 2.5D and 3D networks.",
                    f"For such scans, train with networks = {list(NETWORKS_2D)} in the settings file.",
                    kind="slices too far apart for 3D",
                )
            )
        pixel = self.recipe.pixel_mm
        return np.array([scan.spacing[0] if self.recipe.is_2d else pixel, pixel, pixel])

    def _whole_lung(
        self, model: PatternEnsemble, scan: Scan, lungs: LabelVolume, files: ScanOutputs
    ) -> dict[str, float]:
        spacing, step = self._spacing(scan), self.recipe.grid_px
        apart = np.array([max(1, round(step * spacing[1] / spacing[0])), step, step])
        lattice = SamplingGrid(scan, lungs, apart * spacing / scan.spacing, lungs > 0)
        grid, nodes = resample_around_points(scan, lattice.indices, spacing, VIEW_PX)
        each = predict_dense(model.networks, grid, nodes, step, model.compute)
        if self.recipe.combined:
            wall_mm = chest_wall_distance(lungs, scan)[tuple(lattice.indices.round().astype(int).T)]
            probabilities = self._combined(model, each, compute_point_features(grid, nodes, wall_mm))
        else:
            probabilities = self._of_networks(model, each)
        certainty, classes = probabilities.max(1), probabilities.argmax(1)
        labels = lattice.fill_lungs(classes.astype(np.uint8) + 1)
        self.write_map(scan, labels, files)
        files.write_volume("certainty", scan, lattice.fill_lungs((100 * certainty).astype(np.uint8)))
        abnormal = lattice.fill_lungs(is_confidently_interstitial(probabilities, of_any_kind=self.recipe.combined))
        return {"ila_score": round(np.count_nonzero(abnormal) / np.count_nonzero(lungs), 5)} | measure_pattern_volumes(
            labels, PATTERN_NAMES, scan
        )


def _attention(network: PatternNetwork, scan: PreparedScan) -> Figure:
    """The scan's first point of each pattern."""
    classes, first = np.unique(scan["classes"], return_index=True)
    views = np.array(centre_crop_views(scan["views"][first]))
    calls, support = axial_grad_cam(network, torch.from_numpy(views).to(next(network.parameters()).device))
    figure = new_figure(max(4.5, 1.45 * len(first)), 3.6)
    for number, (bare, marked) in enumerate(figure.subplots(2, len(first), squeeze=False).T):
        plane = views[number, VIEW_CHANNELS["axial"]][0]
        show_in_lung_window(bare, plane, PATTERN_NAMES[classes[number]].replace(" ", "\n"))
        show_in_lung_window(marked, plane, f"called {PATTERN_NAMES[calls[number]].split()[0]}")
        marked.imshow(support[number].numpy(), cmap="inferno", vmin=0, vmax=1, alpha=0.5)
    return figure


def is_confidently_interstitial(probabilities: Floats, of_any_kind: bool) -> Mask:
    """The paper asks for certainty of one pattern. A mix of models seldom has that, as they differ on the kind."""
    own = probabilities[:, np.isin(PATTERN_NAMES, INTERSTITIAL_PATTERNS)]
    return (own.sum(1) if of_any_kind else own.max(1)) >= CERTAIN


def add_ila_scores(scans: pd.DataFrame, summary: ReportContent) -> None:
    interstitial = scans[[f"{pattern_column_prefix(name)}_share" for name in INTERSTITIAL_PATTERNS]].sum(axis=1)
    cases = average_graded_cases(scans.assign(interstitial=interstitial), "ila_score", "interstitial")
    summary.add_heading("Score of interstitial lung abnormality (ILA)")
    summary.add_note(
        f"The share of lung that the model calls interstitial with at least {CERTAIN:.0%} certainty. A model that is "
        "seldom so certain gives diseased lungs low scores too, so compare the last two columns."
    )
    if cases["truth"].nunique() > 1:
        estimates = ila_evidence(cases, cases["ila_score"]).estimates
        summary.metrics["ila_score"] = areas = {name: estimates[name] for name in ("auc", "auc_pooled")}
        summary.add_table(
            "ILA against the other grades", ["Cases", "AUC", "Pooled AUC"], [[len(cases), *areas.values()]]
        )
        summary.add_figure(
            "roc", plot_pooled_roc(cases["truth"], {"ILA score": cases["ila_score"]}), "ROC curve over held-out cases."
        )
    ranked = cases.sort_values("ila_score", ascending=False)[["label", "ila_score", "interstitial"]]
    summary.add_table("Cases", ["Case", "Label", "ILA score", "At any certainty"], ranked.itertuples())
