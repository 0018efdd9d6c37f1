"""The synthetic sets and the models of other labs that a study's frozen arm learns from: their checks and weights."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from wsi_ipf.core.errors import InputError, LeakError, raise_if_problems
from wsi_ipf.core.names import canonical_name, join_names
from wsi_ipf.core.progress import pluralise
from wsi_ipf.experiment.backbones import BackboneSettings
from wsi_ipf.experiment.caveats import POOLED_MODEL
from wsi_ipf.experiment.labels import Classes
from wsi_ipf.experiment.leak_guard import require_held_out, unchecked_leak_caveats
from wsi_ipf.pathology.classifiers.kinds import get_model_kind
from wsi_ipf.pathology.classifiers.model import MIN_SHARED_CASES, FeatureJob, OtherLab, SavedModel
from wsi_ipf.pathology.classifiers.statistics import (
    FEATURES,
    SET_PATCHES,
    OtherLabInputs,
    load_statistics,
    sample_class,
    set_statistics_task,
    statistics_lineage,
)
from wsi_ipf.pathology.store import Store, View
from wsi_ipf.pathology.store.cases import case_lineages, count_patients_behind, received_set_caveats
from wsi_ipf.pathology.store.uniformity import describe_width, is_same_width, magnification_problems
from wsi_ipf.pathology.synthesis.received_set import ReceivedSet, with_merged_negative_label
from wsi_ipf.pathology.synthesis.verdicts import copy_failures
from wsi_ipf.workflow.artifacts import Artifact
from wsi_ipf.workflow.lineage import Lineage
from wsi_ipf.workflow.tasks import Task

PATCHES_PER_PATIENT = 4  # a few patches place a class badly, however many patients their generator saw
# How a refusal names an encoder's settings, where that is not the field's name.
SETTING_NAMES = {"size": "input_px", "arguments": "backbone_arguments", "deviation": "std"}
LEFT_OUT_CAUSES = {
    "synthetic set": "its labels look shuffled or swapped: a model of the set alone cannot tell its classes apart, or "
    "ranks the training cases the wrong way round",
    "model": "its labels look swapped: alone, it ranks the training cases clearly the wrong way round",
}


@dataclass(frozen=True)
class PooledModel:
    """Another lab's frozen model, whose class statistics are to be pooled with the study's.

    Attributes:
        model: The model.
        rows: For each of the study's classes, its index among the model's.
        patients: The number of the model's training cases in each of the study's classes.
    """

    model: SavedModel
    rows: tuple[int, ...]
    patients: tuple[int, ...]

    @classmethod
    def open(cls, path: Path | str, classes: Classes) -> Self:
        """Open a model, and raise `InputError` unless it has statistics and asks the study's question."""
        model = SavedModel.open(path)
        _require_statistics(model)
        theirs = model.job.classes
        if not _is_same_question(theirs, classes):
            raise InputError(
                f"{path}: asks another question, {_describe_question(theirs)}, where this study asks "
                f"{_describe_question(classes)}. Both labs need the same labels, and the same --positive or --classes."
            )
        rows = tuple(map(theirs.class_index, classes.names))
        cases = load_statistics(model.path)[FEATURES].cases
        return cls(model, rows, tuple(int(cases[row]) for row in rows))

    @property
    def artifact(self) -> Artifact:
        """The model's artifact."""
        return self.model.artifact

    @cached_property
    def lineage(self) -> Lineage:
        """The lineage of the cases behind its statistics."""
        return statistics_lineage(self.artifact)

    def require_same_features(self, view: View, backbone: BackboneSettings | None) -> None:
        """Raise `InputError` unless the model saw patches of the view's scale through the same encoder."""
        training = self.model.training
        their_backbone = self.model.job.backbone
        problems = []
        if not is_same_width(training.patch_um, view.patch_um):
            theirs, ours = map(describe_width, (training.patch_um, view.patch_um))
            problems.append(f"it has another scale: its patches are {theirs}, and this study's {ours}; use one scale")
        elif mismatch := magnification_problems(view, training.feature_patch_um):
            problems += [f"it has another scale than this study: {problem}" for problem in mismatch]
        elif training.features and view.feature_space:
            if difference := training.features.describe_difference(view.feature_space):
                problems.append(f"it has another encoder: {difference}; extract both labs' features alike")
        elif not (their_backbone and backbone):
            theirs, ours = ("feature files", "pixels") if training.features else ("pixels", "feature files")
            problems.append(f"it has another encoder: it was fitted to {theirs}, and this study is of {ours}")
        elif difference := _describe_encoder_difference(their_backbone, backbone):
            problems.append(f"it has another encoder: {difference}; both labs need the same --backbones and settings")
        raise_if_problems(problems, self.model.path)


def _require_statistics(model: SavedModel) -> None:
    """Raise `InputError`, with the cause, unless the model has statistics of an untouched encoder's features."""
    kind = get_model_kind(model.job.pooling)
    remedy = "Its lab can make one with `wsi-ipf study COHORT --arms frozen`, and export that."
    has_features = model.job.backbone or model.training.features
    if not (has_features and kind.frozen_encoder and kind.sees_tissue) or kind.maps_findings:
        raise InputError(f"{model.path}: cannot be pooled, as it is not a model of the frozen arm. {remedy}")
    if model.training.reach:
        return
    fewest = min(model.training.cases.values())
    if fewest < MIN_SHARED_CASES:
        raise InputError(
            f"{model.path}: cannot be pooled, as one of its classes has {pluralise(fewest, 'case')}. "
            f"An export carries its statistics only with at least {MIN_SHARED_CASES} cases in each class."
        )
    raise InputError(
        f"{model.path}: cannot be pooled, as it was exported without statistics, or made by a release that kept none. "
        f"{remedy}"
    )


def _is_same_question(theirs: Classes, ours: Classes) -> bool:
    """Return whether each of their cases would be in the same class here. They may lack some of the negative labels."""
    if theirs.is_multiclass or ours.is_multiclass:
        same_labels = set(map(canonical_name, theirs.names)) == set(map(canonical_name, ours.names))
        return same_labels and theirs.is_multiclass == ours.is_multiclass
    return ours.is_positive(theirs.positive) and all(map(with_merged_negative_label(ours).includes, theirs.negative))


def _describe_question(classes: Classes) -> str:
    if classes.is_multiclass:
        return classes.description
    return f"{classes.positive} against {join_names(classes.negative)}"


def _describe_encoder_difference(theirs: BackboneSettings, ours: BackboneSettings) -> str | None:
    """Describe the first difference that would change the features, or return None if there is none."""
    same_weights = theirs.weights == ours.weights and theirs.code == ours.code
    if same_weights and theirs.encoder == ours.encoder and (ours.weights or theirs.name == ours.name):
        return None
    if theirs.name != ours.name:
        return f"{theirs.name}, not {ours.name}"
    our_values = asdict(ours.encoder)
    for field, value in asdict(theirs.encoder).items():
        if value != our_values[field]:
            return f"{theirs.name} with {SETTING_NAMES.get(field, field)} {value}, not {our_values[field]}"
    return f"{theirs.name} with other weights"


@dataclass(frozen=True)
class OtherLabs:
    """All that `--synthetic` and `--pool` bring to the frozen arm.

    Attributes:
        classes: The study's classes.
        sets: The synthetic sets, in an order of their own, so that the order of the options changes nothing.
        models: The models, likewise.
        repeated: The folders of those that are left out, as another has some of the same images behind it.
    """

    classes: Classes
    sets: Sequence[ReceivedSet]
    models: Sequence[PooledModel]
    repeated: Sequence[Path]

    @classmethod
    def open(cls, classes: Classes, sets: Sequence[ReceivedSet], model_paths: Sequence[Path]) -> Self:
        """Open the models, and raise `InputError` if one of them, or one of the sets, cannot serve."""
        for synthetic in sets:
            if copies := copy_failures(synthetic.verdict):
                raise InputError(
                    f"{synthetic.artifact.path}: cannot be learned from, as an audit found copies of patients' tissue "
                    f"in it ({'; '.join(copies)}). Ask its lab for another set."
                )
            if min(len(sample_class(view)) for view in synthetic.by_class(classes)) < PATCHES_PER_PATIENT:
                raise InputError(
                    f"{synthetic.artifact.path}: needs at least {PATCHES_PER_PATIENT} patches of each class, and is "
                    f"best with {SET_PATCHES}. Ask its lab for more."
                )
        models = [PooledModel.open(path, classes) for path in model_paths]
        sources: list[ReceivedSet | PooledModel] = [*models, *sets]
        kept: list[ReceivedSet | PooledModel] = []
        repeated = []
        for source in sorted(sources, key=_preference):
            if any(source.lineage.shares_content(other.lineage) for other in kept):
                repeated.append(source.artifact.path)
            else:
                kept.append(source)
        kept_sets = [source for source in kept if isinstance(source, ReceivedSet)]
        kept_models = [source for source in kept if isinstance(source, PooledModel)]
        return cls(classes, kept_sets, kept_models, repeated)

    @property
    def model_caveat_keys(self) -> list[str]:
        """The caveats of the pooled models, such as that of drawn slides, which a model that pools them inherits."""
        return [key for pooled in self.models for key in pooled.model.job.marks]

    def require_other_patients(self, view: View, different_patients: bool) -> None:
        """Raise `LeakError` if one of the study's cases is behind a set or a model."""
        cases = case_lineages(view)
        for source in self._sources:
            try:
                require_held_out(source.lineage, cases, different_patients)
            except LeakError as error:
                error.postscript = f"They are behind {source.artifact.path}, which must come from other patients."
                raise

    def model_inputs(self, features: Task) -> OtherLabInputs:
        """Return each set and model as a job lists it, with the input that holds its statistics of these features.

        Raises:
            InputError: If one of them does not suit the features' encoder or scale.
        """
        store = features.inputs["store"]
        assert isinstance(store, Artifact)
        assert isinstance(features.settings, FeatureJob)
        view = Store.from_artifact(store).view()
        backbone = features.settings.backbone
        inputs: list[Task | Artifact] = []
        for synthetic in self.sets:
            _require_encodable(synthetic, view, backbone)
            name = f"{features.name.removesuffix('-features')}-set-{synthetic.artifact.key[:6]}"
            inputs.append(set_statistics_task(name, synthetic, features, self.classes))
        for pooled in self.models:
            pooled.require_same_features(view, backbone)
            inputs.append(pooled.artifact)
        return list(zip(self._weights, inputs, strict=True))

    def caveat_keys(self, view: View) -> list[str]:
        """Return the study's caveats: what the leak guard cannot check of the view's cases, and the models' own."""
        keys = [key for synthetic in self.sets for key in received_set_caveats(synthetic.view, view)]
        if any(unchecked_leak_caveats(pooled.lineage) for pooled in self.models):
            keys.append(POOLED_MODEL)
        return [*keys, *self.model_caveat_keys]

    def notices(self) -> list[str]:
        """Return a sentence for the plan on each set and model, with its weight."""
        sentences = []
        for source, lab in zip(self._sources, self._weights, strict=True):
            cases = [f"{round(count, 1):g} {name}" for name, count in self._by_class(lab.cases).items()]
            if lab.share_of_own:
                share = "" if lab.share_of_own == 1 else f"{lab.share_of_own:.0%} of "
                weight = f"It does not say how many patients are behind it, so it weighs at most {share}your own cases."
            else:
                weight = f"It weighs as {join_names(cases, before_last=' and ')} cases."
            sentences.append(f"The frozen arm also learns from {source.artifact.path}. {weight}")
        used = {source.artifact.path.resolve() for source in self._sources}
        for path in self.repeated:
            if path.resolve() in used:
                sentences.append(f"{path} was given again, and counts once.")
            else:
                sentences.append(f"{path} is left out, as it shares patients with one of those, who would count twice.")
        return sentences

    def describe(self, final: SavedModel | None, folds: Sequence[SavedModel]) -> list[dict[str, Any]]:
        """Return what metrics.json says of each set and model, given the models that were fitted with them."""
        rows = []
        for index, source in enumerate(self._sources):
            verdict = source.senders_verdict if isinstance(source, ReceivedSet) else None
            weight = final.training.other_cases[index] if final else None
            row = {
                "name": source.artifact.path.resolve().name,
                "kind": "synthetic set" if verdict else "model",
                "patients": self._by_class(self._patients[index]),
                "weight": self._by_class(weight) if weight else None,
                "left_out_of_final_model": bool(final and not weight),
                "left_out_of_folds": sum(not fold.training.other_cases[index] for fold in folds),
                "folds": len(folds),
                "standing": verdict.standing if verdict else None,
                "verdict": verdict.sentence if verdict else None,
            }
            rows.append(row)
        return rows

    @property
    def _sources(self) -> list[ReceivedSet | PooledModel]:
        return [*self.sets, *self.models]

    @cached_property
    def _patients(self) -> list[Sequence[int | None]]:
        """For each set and model, the patients behind each class, or None where a set does not say."""
        of_sets = [list(map(count_patients_behind, synthetic.by_class(self.classes))) for synthetic in self.sets]
        return [*of_sets, *(pooled.patients for pooled in self.models)]

    @cached_property
    def _weights(self) -> list[OtherLab]:
        """Weigh each set and model by its patients. The sets that do not count theirs may all be of the same ones."""
        uncounted = sum(not all(patients) for patients in self._patients)
        labs = []
        for source, patients in zip(self._sources, self._patients, strict=True):
            cases = [count or math.inf for count in patients]
            if isinstance(source, PooledModel):
                labs.append(OtherLab(synthetic=False, rows=source.rows, cases=tuple(cases)))
                continue
            limits = [len(sample_class(view)) / PATCHES_PER_PATIENT for view in source.by_class(self.classes)]
            lab = OtherLab(
                synthetic=True,
                rows=tuple(range(len(cases))),
                cases=tuple(map(min, cases, limits)),
                share_of_own=None if all(patients) else 1 / uncounted,
            )
            labs.append(lab)
        return labs

    def _by_class(self, values: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(self.classes.names, values, strict=True))


def _preference(source: ReceivedSet | PooledModel) -> tuple[bool, int, str]:
    """Return a sort key that puts models, which are exact, before sets, and then those of more images first."""
    return isinstance(source, ReceivedSet), -len(source.lineage.sources), source.artifact.key


def _require_encodable(synthetic: ReceivedSet, view: View, backbone: BackboneSettings | None) -> None:
    """Raise `InputError` unless the set's patches can be encoded as the study's own are."""
    path = synthetic.artifact.path
    if not backbone:
        raise InputError(f"{path}: cannot be encoded, as a study of feature files has no encoder. Use --pool instead.")
    synthetic.view.require_pixels()
    synthetic.require_compatible(view)
    if backbone.encoder.tiles > 1:
        raise InputError(
            f"{path}: has patches of {synthetic.view.size} px, and {backbone.name} reads each from the slide at "
            f"{backbone.encoder.side} px. Use --pool instead, or another encoder."
        )


def other_lab_warnings(rows: Sequence[Mapping[str, Any]]) -> list[str]:
    """Return the warnings about the rows of `OtherLabs.describe`. They go on the model card, so name no folder."""
    warnings = []
    for number, row in enumerate(rows, 1):
        noun = "pooled model" if row["kind"] == "model" else row["kind"]
        is_only_one = sum(other["kind"] == row["kind"] for other in rows) == 1
        subject = f"The {noun}" if is_only_one else f"{noun.capitalize()} {number} in the report's table"
        places = []
        if row["left_out_of_folds"]:
            places.append(f"{row['left_out_of_folds']} of {pluralise(row['folds'], 'fold')}")
        if row["left_out_of_final_model"]:
            places.append("the final model")
        if places:
            cause = LEFT_OUT_CAUSES[row["kind"]]
            warnings.append(
                f"{subject} was left out of {' and of '.join(places)}, as {cause}. Ask its lab to check the labels."
            )
        if row["standing"] == "failed":
            warnings.append(f"{subject} failed its own lab's audit, as unlike the tissue that it was made from.")
    return warnings
