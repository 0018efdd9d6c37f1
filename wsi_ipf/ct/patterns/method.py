"""`ct patterns`: classify labelled points, map whole lungs and compute the ILA score."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure
from torch import nn

from wsi_ipf.core.arrays import Floats, Ints, LabelVolume, Mask
from wsi_ipf.core.errors import InputError, Problem, ScanError
from wsi_ipf.ct.annotations import GRADED_EMPHYSEMA, LabelVocabulary
from wsi_ipf.ct.base.estimators import EstimatorArrays, load_estimators
from wsi_ipf.ct.base.method import ResultTables, ScanArrays
from wsi_ipf.ct.base.networks import forward_in_batches, load_network_weights
from wsi_ipf.ct.base.point_method import PointMethod, SamplingGrid, measure_pattern_volumes, pattern_column_prefix
from wsi_ipf.ct.base.records import ConcatenatedArray, PreparedScan
from wsi_ipf.ct.base.report import ReportContent, ScanOutputs, average_graded_cases, compute_ila_metrics
from wsi_ipf.ct.chest import compute_quality_flags
from wsi_ipf.ct.lungs import chest_wall_distance
from wsi_ipf.ct.patterns.ensemble import (
    HISTOGRAM_MEMBER,
    NETWORKS_MEMBER,
    TEXTURE_MEMBER,
    TEXTURE_MEMBER_FILE,
    PointFeatures,
    average_probabilities,
    blend_members,
    compute_point_features,
    majority_vote,
    predict_members,
)
from wsi_ipf.ct.patterns.networks import (
    NETWORKS_2D,
    NUM_CHANNELS,
    PRETRAINED_BASELINES,
    STORED_VIEW_PX,
    VIEW_CHANNELS,
    VIEW_PX,
    BaselineNetwork,
    PatternNetwork,
    axial_grad_cam,
    centre_crop_views,
    extract_views,
    predict_dense,
    resample_around_points,
)
from wsi_ipf.ct.patterns.training import (
    INTERSTITIAL_PATTERNS,
    NUM_PATTERNS,
    PATTERN_NAMES,
    PATTERNS_PRESETS,
    PatternsRecipe,
    fit_pattern_ensemble,
)
from wsi_ipf.ct.plots import plot_roc, show_in_lung_window
from wsi_ipf.ct.scans.scan import Scan
from wsi_ipf.ct.table import MethodColumns, ScanRow, parse_grade
from wsi_ipf.experiment.backbones import find_backbone
from wsi_ipf.experiment.plots import new_figure
from wsi_ipf.workflow.artifacts import Artifact, Record
from wsi_ipf.workflow.devices import ComputeConfig
from wsi_ipf.workflow.tasks import TaskContext

COMBINED = "combined"
MAJORITY_VOTE = "majority-vote"
MIN_LUNG_ML = 2000  # for the sponge model, where a scan covers only part of the lungs
ILA_MIN_PROBABILITY = 0.95  # the ILA score is the share of lung that is interstitial with at least this probability


class PatternsDetails(Record):
    """The details that `ct patterns` adds to a model's manifest."""

    weights: dict[str, dict[str, float]]  # of the ensemble's networks, by search
    members: dict[str, float] | None = None  # the weights of the networks together, and of the other two models


class PatternEnsemble(NamedTuple):
    """A loaded model of `ct patterns`."""

    networks: dict[str, PatternNetwork]
    baselines: dict[str, nn.Module]
    members: dict[str, EstimatorArrays]  # the histogram and texture models
    details: PatternsDetails
    compute: ComputeConfig


class PatternsMethod(PointMethod[PatternsRecipe, PatternEnsemble]):
    """A weighted ensemble of 2D, 2.5D and 3D networks, which is compared within and across reconstruction kernels."""

    name = "patterns"
    title = "CT patterns: early interstitial change and emphysema"
    limitations = (
        "The model has no honeycombing class: it is meant for early disease, not established fibrosis. "
        "The networks are rebuilt from a published description, and not validated on patients."
    )
    columns = MethodColumns(optional=("points", "label", "kernel"), files=("points",))
    presets: ClassVar = PATTERNS_PRESETS
    extraction_settings = ("exclude", "pixel_mm", "networks", "baselines", "combined")
    group_column = "kernel"
    recipe_type = PatternsRecipe
    vocabulary = LabelVocabulary(PATTERN_NAMES, GRADED_EMPHYSEMA)
    control_descriptions: ClassVar = {
        HISTOGRAM_MEMBER: "a simple model of the densities round each point (histogram)",
        MAJORITY_VOTE: "a plain vote of the networks (majority-vote)",
    }
    classifiers_note = (
        "Rows that end in 2d, 2.5d or 3d are single networks, which the ensemble weighs. Histogram and texture are "
        "simple models without a network, and combined joins them to the ensemble."
    )

    def pretrained_files(self) -> dict[str, Path]:
        """Return VGG-16's weights, if a baseline starts from them."""
        if set(self.recipe.baselines).isdisjoint(PRETRAINED_BASELINES):
            return {}
        return {"vgg16": find_backbone("vgg16", VIEW_PX).files["weights"]}

    def check_row(self, row: ScanRow) -> None:
        """Require labelled points or an ILA grade."""
        if "points" not in row.files and not row.label:
            raise InputError("it has neither `points` nor `label`; give one, or delete the row")
        if row.label:
            parse_grade(row.cells["label"])
        super().check_row(row)

    def extract(self, scan: Scan, lungs: LabelVolume, row: ScanRow) -> ScanArrays:
        """Return the labelled points with their views, their `PointFeatures` and the scan's lung volume."""
        spacing = self._model_spacing(scan)
        positions, classes = self.read_points(scan, lungs, row)
        voxels = scan.lps_to_index(positions).round()
        if len(positions):
            volume, points = resample_around_points(scan, voxels, spacing, STORED_VIEW_PX)
            views = extract_views(volume, points, STORED_VIEW_PX)
        else:
            views = np.zeros((0, NUM_CHANNELS, STORED_VIEW_PX, STORED_VIEW_PX), np.int16)
        # The stack of axial views serves as a volume, with a point in the middle of each slice.
        axial_views = views[:, VIEW_CHANNELS["axial"].start]
        centres = np.column_stack([np.arange(len(views)), np.full((len(views), 2), STORED_VIEW_PX // 2)])
        features = compute_point_features(axial_views, centres, _wall_distances(scan, lungs, voxels))
        lung_ml = max(MIN_LUNG_ML, np.count_nonzero(lungs) * scan.voxel_ml)
        return features._asdict() | {
            "positions": positions,
            "classes": classes,
            "views": views,
            "lung_ml": np.full(len(views), lung_ml, np.float32),
        }

    def fit(self, scans: Sequence[PreparedScan], context: TaskContext) -> dict[str, Any]:
        """Train the ensemble and the baselines on the labelled points."""
        classes = ConcatenatedArray(scans, "classes")
        self.require_trainable(classes.array, classes.cases.tolist())
        return fit_pattern_ensemble(scans, self.recipe, context)

    def load(self, model: Artifact, device: str) -> PatternEnsemble:
        """Load the networks, baselines and other members that the recipe names."""
        recipe = self.recipe
        members = load_estimators(model.path) if HISTOGRAM_MEMBER in recipe.baselines else {}
        if recipe.combined:
            members[TEXTURE_MEMBER] = load_estimators(model.path, TEXTURE_MEMBER_FILE)
        networks = {
            name: load_network_weights(PatternNetwork(name, recipe.width, NUM_PATTERNS), model.path, name, device)
            for name in recipe.networks
        }
        baselines: dict[str, nn.Module] = {
            name: load_network_weights(BaselineNetwork(name, NUM_PATTERNS), model.path, name, device)
            for name in recipe.deep_baselines
        }
        compute = ComputeConfig.for_device(device, VIEW_PX)
        return PatternEnsemble(networks, baselines, members, model.details_as(PatternsDetails), compute)

    def score(self, model: PatternEnsemble, scan: PreparedScan, outputs: ScanOutputs | None) -> ResultTables:
        """Classify the labelled points. With `outputs`, also map a scan that has an ILA grade, and plot Grad-CAM."""
        has_points = len(scan["views"]) > 0
        predictions = dict.fromkeys(self._classifiers, np.zeros(0, np.int64))
        if has_points:
            predictions |= self._classify_points(model, scan)
        tables = self.tabulate_predictions(scan, predictions, primary=self._classifiers[0])
        tables["cases"]["label"] = scan.row.cells.get("label") or None
        if not outputs:
            return tables
        if scan.row.label:
            whole_scan, lungs = scan.read_scan_and_mask()
            measurements = self._map_lungs(model, whole_scan, lungs, outputs)
            tables["cases"] = tables["cases"].assign(**measurements, **compute_quality_flags(whole_scan, lungs))
        networks_2d = [name for name in NETWORKS_2D if name in model.networks]
        if has_points and networks_2d:
            name = networks_2d[0]
            outputs.write_figure("grad-cam", _plot_grad_cam(model.networks[name], scan), f"Grad-CAM of {name}")
        return tables

    def summarise(self, tables: ResultTables, models: Sequence[Artifact]) -> ReportContent:
        """Report the mean sensitivity on points, the weights of networks and members, and the ILA scores."""
        recipe = self.recipe
        control = HISTOGRAM_MEMBER if HISTOGRAM_MEMBER in recipe.baselines else MAJORITY_VOTE
        content = self.summarise_points(tables["points"], self._classifiers, control, metric="sn")
        details = [model.details_as(PatternsDetails) for model in models]
        mean_weights = {
            search: pd.DataFrame(model.weights[search] for model in details).mean().to_dict()
            for search in recipe.searches
        }
        rows = ([name, *(weights[name] for weights in mean_weights.values())] for name in recipe.networks)
        content.add_table("Mean weight of each network", ["", *mean_weights], rows)
        if recipe.combined:
            members = pd.DataFrame([model.members for model in details]).mean().to_dict()
            content.metrics["members"] = members
            content.add_table(f"Mean weight of each member of {COMBINED}", list(members), [list(members.values())])
            content.add_note(f"{COMBINED} draws the maps. The ensemble rows are the paper's, of networks alone.")
        if "ila_score" in tables["cases"]:
            _add_ila_score_section(content, tables["cases"])
        return content

    def predict(
        self, model: PatternEnsemble, scan: Scan, lungs: LabelVolume, row: ScanRow, outputs: ScanOutputs
    ) -> ResultTables:
        """Map the lungs, and return the ILA score and each pattern's volume."""
        return {"cases": pd.DataFrame([self._map_lungs(model, scan, lungs, outputs)])}

    @property
    def _classifiers(self) -> list[str]:
        """The names of all classifiers that are reported, with the primary one first."""
        ensembles = [f"ensemble-{search}" for search in self.recipe.searches]
        names = list(dict.fromkeys([*ensembles, MAJORITY_VOTE, *self.recipe.networks, *self.recipe.baselines]))
        return [COMBINED, *names, TEXTURE_MEMBER] if self.recipe.combined else names

    def _classify_points(self, model: PatternEnsemble, scan: PreparedScan) -> dict[str, Ints]:
        """Return every classifier's predicted class for each of the scan's labelled points."""
        views = centre_crop_views(scan["views"])
        by_network = {
            name: forward_in_batches(network, views, model.compute).softmax(1)
            for name, network in model.networks.items()
        }
        scores = dict(by_network)
        for search, weights in model.details.weights.items():
            scores[f"ensemble-{search}"] = average_probabilities(by_network, weights)
        for name, baseline in model.baselines.items():
            scores[name] = forward_in_batches(baseline, views, model.compute)
        predictions = {name: values.argmax(1).numpy() for name, values in scores.items()}
        predictions[MAJORITY_VOTE] = majority_vote(by_network).numpy()

        # Scans that were prepared for a model without the texture member have no textures.
        textures = scan["textures"] if self.recipe.combined else np.zeros(0)
        by_member = predict_members(model.members, PointFeatures(scan["histograms"], textures), NUM_PATTERNS)
        predictions |= {name: probabilities.argmax(1) for name, probabilities in by_member.items()}
        if self.recipe.combined:
            predictions[COMBINED] = self._combine(model, by_network, by_member).argmax(1)
        return predictions

    def _average_networks(self, model: PatternEnsemble, by_network: Mapping[str, torch.Tensor]) -> Floats:
        """Return the probabilities of the networks' ensemble, with the weights from the first search."""
        return average_probabilities(by_network, model.details.weights[self.recipe.searches[0]]).numpy()

    def _combine(
        self, model: PatternEnsemble, by_network: Mapping[str, torch.Tensor], by_member: dict[str, Floats]
    ) -> Floats:
        """Return the probabilities of the combined model, from those of the networks and of the other members."""
        probabilities = by_member | {NETWORKS_MEMBER: self._average_networks(model, by_network)}
        return blend_members(probabilities, model.details.members or {})

    def _model_spacing(self, scan: Scan) -> Floats:
        """Return the z, y, x spacing at which the networks see the scan. 2D networks keep its slices as they are."""
        pixel_mm = self.recipe.pixel_mm
        if self.recipe.is_2d:
            return np.array([scan.spacing[0], pixel_mm, pixel_mm])
        if scan.is_gapped:
            cause = f"its slices are {scan.spacing[0]:g} mm apart, too far for the 2.5D and 3D networks."
            remedy = f"For such scans, train with networks = {list(NETWORKS_2D)} in the settings file."
            raise ScanError(Problem(None, cause, remedy, kind="slices too far apart for 3D"))
        return np.array([pixel_mm, pixel_mm, pixel_mm])

    def _map_lungs(
        self, model: PatternEnsemble, scan: Scan, lungs: LabelVolume, outputs: ScanOutputs
    ) -> dict[str, float]:
        """Write the maps of patterns and of certainty, and return the ILA score and the patterns' volumes."""
        spacing = self._model_spacing(scan)
        step = self.recipe.grid_px
        slice_step = max(1, round(step * spacing[1] / spacing[0]))
        step_in_voxels = np.array([slice_step, step, step]) * spacing / scan.spacing
        grid = SamplingGrid(scan, lungs, step_in_voxels, usable=lungs > 0)
        volume, points = resample_around_points(scan, grid.indices, spacing, VIEW_PX)
        by_network = predict_dense(model.networks, volume, points, step, model.compute)
        if self.recipe.combined:
            features = compute_point_features(volume, points, _wall_distances(scan, lungs, grid.indices))
            probabilities = self._combine(model, by_network, predict_members(model.members, features, NUM_PATTERNS))
        else:
            probabilities = self._average_networks(model, by_network)

        labels = grid.to_label_map(probabilities.argmax(1))
        self.write_map(scan, labels, outputs)
        certainty_percent = (100 * probabilities.max(1)).astype(np.uint8)
        outputs.write_volume("certainty", scan, grid.fill_lungs(certainty_percent))
        interstitial = grid.fill_lungs(is_confidently_interstitial(probabilities, of_any_kind=self.recipe.combined))
        ila_score = round(np.count_nonzero(interstitial) / np.count_nonzero(lungs), 5)
        return {"ila_score": ila_score} | measure_pattern_volumes(labels, PATTERN_NAMES, scan)


def _wall_distances(scan: Scan, lungs: LabelVolume, indices: Floats) -> Floats:
    """Return the distance in mm from the chest wall at each of these z, y, x voxel coordinates."""
    voxels = indices.round().astype(int)
    return chest_wall_distance(lungs, scan)[tuple(voxels.T)]


def _plot_grad_cam(network: PatternNetwork, scan: PreparedScan) -> Figure:
    """Plot the scan's first point of each pattern, above the same patch with its Grad-CAM."""
    classes, first_points = np.unique(scan["classes"], return_index=True)
    views = np.array(centre_crop_views(scan["views"][first_points]))
    device = next(network.parameters()).device
    predictions, heatmaps = axial_grad_cam(network, torch.from_numpy(views).to(device))
    figure = new_figure(max(4.5, 1.45 * len(classes)), 3.6)
    for index, (upper, lower) in enumerate(figure.subplots(2, len(classes), squeeze=False).T):
        plane = views[index, VIEW_CHANNELS["axial"]][0]
        show_in_lung_window(upper, plane, PATTERN_NAMES[classes[index]].replace(" ", "\n"))
        show_in_lung_window(lower, plane, f"called {PATTERN_NAMES[predictions[index]].split()[0]}")
        lower.imshow(heatmaps[index].numpy(), cmap="inferno", vmin=0, vmax=1, alpha=0.5)
    return figure


def is_confidently_interstitial(probabilities: Floats, *, of_any_kind: bool) -> Mask:
    """Return which points count towards the ILA score.

    Args:
        probabilities: N x patterns.
        of_any_kind: Whether to sum the interstitial patterns' probabilities. The paper asks for certainty of one
            pattern, which a mixture of models seldom has, as they differ on the kind.
    """
    interstitial = probabilities[:, np.isin(PATTERN_NAMES, INTERSTITIAL_PATTERNS)]
    certainty = interstitial.sum(1) if of_any_kind else interstitial.max(1)
    return certainty >= ILA_MIN_PROBABILITY


def _add_ila_score_section(content: ReportContent, scans: pd.DataFrame) -> None:
    """Add each graded case's ILA score, and how well the score detects ILA if both kinds of case occur."""
    share_columns = [f"{pattern_column_prefix(name)}_share" for name in INTERSTITIAL_PATTERNS]
    scans = scans.assign(interstitial=scans[share_columns].sum(axis=1))
    cases = average_graded_cases(scans, "ila_score", "interstitial")
    content.add_heading("Score of interstitial lung abnormality (ILA)")
    content.add_note(
        f"The share of lung that the model calls interstitial with at least {ILA_MIN_PROBABILITY:.0%} certainty. "
        "A model that is seldom so certain gives diseased lungs low scores too, so compare the last two columns."
    )
    if cases["is_ila"].nunique() > 1:
        estimates = compute_ila_metrics(cases, cases["ila_score"]).estimates
        aucs = {name: estimates[name] for name in ("auc", "auc_pooled")}
        content.metrics["ila_score"] = aucs
        content.add_table(
            "ILA against the other grades", ["Cases", "AUC", "Pooled AUC"], [[len(cases), *aucs.values()]]
        )
        roc = plot_roc(cases["is_ila"], {"ILA score": cases["ila_score"]}, cases.get("fold"))
        content.add_figure("roc", roc, "ROC curve over held-out cases.")
    ranked = cases.sort_values("ila_score", ascending=False)[["label", "ila_score", "interstitial"]]
    content.add_table("Cases", ["Case", "Label", "ILA score", "At any certainty"], ranked.itertuples())
