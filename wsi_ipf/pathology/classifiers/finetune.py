"""Fine-tuning a backbone on patches, as a task of a study and as the `train` command."""

import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from classify.backbones import Encoder, PatchClassifier
from classify.discriminant import fit_discriminant
from classify.settings import FitSettings
from classify.training import BatchFunction
from wsi_ipf.core.errors import raise_if_problems
from wsi_ipf.core.files import write_json, write_text
from wsi_ipf.core.names import join_names
from wsi_ipf.core.progress import LOG_FILE, SILENT, Reporter
from wsi_ipf.experiment.backbones import DINOV2_MODELS, Backbone, find_backbone
from wsi_ipf.experiment.labels import Classes
from wsi_ipf.pathology.classifiers.card import write_card
from wsi_ipf.pathology.classifiers.features import encode, encode_with_colour, split_by_case
from wsi_ipf.pathology.classifiers.kinds import load_patch_classifier
from wsi_ipf.pathology.classifiers.model import (
    FAILED_AUDIT,
    WEIGHTS,
    ModelJob,
    PretrainingDetails,
    SavedModel,
    TrainingDetails,
    TrainingSpec,
)
from wsi_ipf.pathology.classifiers.references import reference_indices, save_class_statistics, save_ood_reference
from wsi_ipf.pathology.cost import CostModel
from wsi_ipf.pathology.recipe.settings import Recipe
from wsi_ipf.pathology.store import Store, View
from wsi_ipf.pathology.store.cases import open_view, received_set_caveats
from wsi_ipf.pathology.store.loader import BalancedPatchLoader
from wsi_ipf.pathology.store.uniformity import training_problems
from wsi_ipf.pathology.synthesis.received_set import ReceivedSet
from wsi_ipf.workflow import compat
from wsi_ipf.workflow.artifacts import MANIFEST, Artifact, artifact_kind
from wsi_ipf.workflow.devices import ComputeConfig, default_device
from wsi_ipf.workflow.lineage import Lineage
from wsi_ipf.workflow.runner import has_finished_result, run_single_task
from wsi_ipf.workflow.tasks import CHECKPOINT, Cost, Step, Task, TaskContext, TaskResult
from wsi_ipf.workflow.training import patch_trainer, run_training, save_state

HEAD_PATCHES = 4096  # the size of the sample to which a linear head is first fitted

FineTuneFrom = Callable[[Task | Artifact | None], Task]  # from a pretrained model, or none, to its fine-tuning


class FineTuneJob(ModelJob):
    """The settings of a task that trains a whole network on patches."""

    fit: FitSettings
    stain_jitter: float
    examples: int | None  # the patches in an epoch, if not those of the cases


@dataclass(frozen=True)
class FineTuner:
    """The maker of the tasks that train one backbone by one recipe."""

    backbone: Backbone
    recipe: Recipe
    caveat_keys: tuple[str, ...] = ()  # besides the recipe's

    def pretrain_task(self, name: str, store: Task | Artifact, spec: TrainingSpec, examples: int | None = None) -> Task:
        """Return the task that pretrains the backbone. `examples` sets the number of patches in an epoch."""
        return self._build_task(name, {"store": store}, spec, self.recipe.pretrain, examples)

    def finetune_task(
        self, name: str, store: Artifact, spec: TrainingSpec, start: Task | Artifact | None = None
    ) -> Task:
        """Return the task that fine-tunes the backbone, or the pretrained model `start`."""
        inputs = {"store": store, "start": start} if start else {"store": store}
        return self._build_task(name, inputs, spec, self.recipe.finetune, examples=None)

    def _build_task(
        self,
        name: str,
        inputs: Mapping[str, Task | Artifact],
        spec: TrainingSpec,
        fit: FitSettings,
        examples: int | None,
    ) -> Task:
        job = FineTuneJob(
            **spec.job_fields(inputs["store"]),
            backbone=self.backbone.settings,
            marks=(*self.recipe.caveat_keys, *self.caveat_keys),
            fit=fit,
            stain_jitter=self.recipe.stain_jitter,
            examples=examples,
            linear_head=self.recipe.has_fitted_head,
        )
        return Task(name, FINETUNE, job, inputs, self.recipe.seed, self.backbone.files)


def recipe_backbone(name: str, recipe: Recipe) -> Backbone:
    """Find a backbone by its name, with the recipe's input size, weights and stain normalisation."""
    return find_backbone(name, recipe.input_px, recipe.pretrained, recipe.normalisation, recipe.backbone_arguments)


def classifier_backbone(name: str, recipe: Recipe) -> Backbone:
    """Find a backbone with the recipe's number of flipped and rotated views, and for DINOv2 its number of blocks.

    A foundation model averages over its tiles instead, and is costly enough.
    """
    backbone = recipe_backbone(name, recipe)
    views = 1 if backbone.settings.encoder.tile_um else recipe.views
    blocks = recipe.blocks if name.lower() in DINOV2_MODELS else 1
    encoder = replace(backbone.settings.encoder, views=views, blocks=blocks, ignore_glass=recipe.ignore_glass)
    return replace(backbone, settings=backbone.settings.model_copy(update={"encoder": encoder}))


def fit_network(
    context: TaskContext,
    job: FineTuneJob,
    wrap_batches: Callable[[BatchFunction], BatchFunction] = lambda draw_batch: draw_batch,
) -> TaskResult:
    """Train a network on the job's cases, and save it in the task's folder.

    Args:
        context: Holds the inputs "store" and, after pretraining, "start".
        job: The task's settings.
        wrap_batches: May change the batches, as the lung benchmark does to try other uses of synthetic patches.
    """
    assert job.backbone
    store = context.inputs["store"]
    start = SavedModel.from_artifact(context.inputs["start"]) if "start" in context.inputs else None
    view = open_view(store, job.cases)
    compute = ComputeConfig.for_device(context.device, job.side)

    torch.manual_seed(context.seed)
    if start:
        network = load_patch_classifier(start)
    else:
        weights = context.files["weights"] if job.backbone.weights else None
        network = PatchClassifier(Encoder(job.backbone.encoder, weights), len(job.classes.names), job.linear_head)
    if job.linear_head:
        _fit_linear_head(network, job, view, compute)
    network.encoder.stain.jitter = job.stain_jitter

    loader = BalancedPatchLoader(
        view, job.side, lambda entry: job.classes.class_index(entry.label), context.seed, compute
    )
    draw_batch = wrap_batches(lambda step: loader.draw(step, job.fit.batch))
    steps = job.fit.steps(job.examples or len(view))
    trainer = patch_trainer(network, draw_batch, job.fit, steps, context.seed, compute)
    run_training(trainer, context.folder / CHECKPOINT, context.progress, runs=context.similar_tasks)

    save_state(network.state_dict(), context.folder / WEIGHTS)
    reach = _save_references(context.folder, network.encoder, job, view, compute) if job.for_use else None
    pretraining = None
    lineage = view.lineage
    if start:
        pretraining = PretrainingDetails(patches=start.training.patches, steps=start.training.steps or 0)
        lineage = Lineage.union([lineage, start.artifact.lineage])
    details = TrainingDetails.from_training(view, store, job.classes, steps=steps, pretraining=pretraining, reach=reach)
    return TaskResult(lineage, details.model_dump(mode="json"))


def _fit_linear_head(network: PatchClassifier, job: FineTuneJob, view: View, compute: ComputeConfig) -> None:
    """Set the head to a linear discriminant of the features of a sample of the patches."""
    sample = view.sample_balanced(max(HEAD_PATCHES, len(view.by_case())))
    bags = split_by_case(sample, encode(network.encoder, job.side, sample, compute))
    fitted = fit_discriminant(list(bags.values()), _case_targets(sample, job.classes))
    network.head.load_state_dict({"weight": fitted.weights, "bias": fitted.biases})


def _save_references(
    folder: Path, encoder: Encoder, job: FineTuneJob, view: View, compute: ComputeConfig
) -> dict[str, float]:
    """Encode a sample of the training patches, save it and its statistics, and return their reach."""
    sample = view.take(reference_indices(view))
    features, colours = encode_with_colour(encoder, job.side, sample, compute)
    save_ood_reference(folder, sample, features, colours)
    bags = list(split_by_case(sample, features).values())
    return save_class_statistics(folder, bags, _case_targets(sample, job.classes), sample, colours)


def _case_targets(view: View, classes: Classes) -> torch.Tensor:
    """Return the class index of each of a view's cases."""
    return torch.tensor([classes.class_index(case_view.entries[0].label) for case_view in view.by_case().values()])


def _finetuning_cost(task: Task, job: FineTuneJob, costs: CostModel) -> Cost:
    assert job.backbone
    steps = job.fit.steps(job.examples or costs.count_patches(job.cases))
    return Cost(steps * costs.training_step_seconds(job.backbone.encoder, job.fit.batch), task.weights_bytes)


FINETUNE = Step("model", fit_network, version=1, cost=_finetuning_cost)


def train(
    store: Path | str,
    output: Path | str,
    *,
    pretrain_on: Path | str | None = None,
    backbone: str | None = None,
    preset: str | None = None,
    config: Path | str | None = None,
    reporter: Reporter = SILENT,
    **settings: Any,
) -> Artifact:
    """Fine-tune a classifier on every case of a store, after pretraining on another store if one is given.

    A stopped run goes on from its checkpoint, and a finished one is skipped.

    Args:
        store: A store of labelled patches.
        output: The model's folder.
        pretrain_on: A store of synthetic patches.
        backbone: A backbone's name, or `NAME=FILE` for a file of weights. The default is the settings' first.
        preset: "quick", "standard" or "paper".
        config: A TOML file of settings, which override the preset's.
        reporter: Where progress is shown.
        **settings: Keys of the settings file, with its tables as dicts, which override both. Those that matter here
            include `positive`, `negative`, `classes`, `exclude`, `seed`, `input_px`, `pretrain` and `finetune`.

    Returns:
        The model's artifact, with its `path`.

    Raises:
        InputError: If a store or a setting cannot be used, or if `output` holds another model.

    Example:
        >>> model = train("store", "model", preset="quick", finetune={"epochs": 5})
    """
    recipe = Recipe.load(preset, config, **settings)
    output = Path(output)
    real = Artifact.open(store, "store")
    classes, view = _select_training_patches(real, recipe, store)
    synthetic = ReceivedSet.open(pretrain_on, classes, recipe.exclude) if pretrain_on else None
    if synthetic:
        synthetic.require_compatible(view)
        reporter.say(synthetic.verdict.sentence)
    caveat_keys = _synthetic_caveat_keys(view, synthetic)
    fine_tuner = FineTuner(classifier_backbone(backbone or recipe.backbones[0], recipe), recipe, caveat_keys)
    spec = TrainingSpec(classes, view.by_case(), for_use=True)
    finetune_from = partial(fine_tuner.finetune_task, "fine-tune", real, spec)

    pretraining = None
    if synthetic:
        pretraining = _find_version_0_1_pretraining(output, fine_tuner, synthetic, classes, finetune_from)
        if not pretraining:
            pretraining_spec = TrainingSpec(classes, synthetic.view.by_case())
            pretraining = fine_tuner.pretrain_task("pretrain", synthetic.artifact, pretraining_spec)
    model = _run_stages(pretraining, finetune_from, output, reporter)
    model = _add_caveats(model, caveat_keys)
    write_card(SavedModel.from_artifact(model))
    return model


def _select_training_patches(store: Artifact, recipe: Recipe, name: Path | str) -> tuple[Classes, View]:
    """Return the classes and the patches that belong to one. `name` is what an error calls the store."""
    all_patches = Store.from_artifact(store).view()
    classes, problems = recipe.resolve_classes(entry.label for entry in all_patches.entries)
    if unlabelled := sorted({entry.case for entry in all_patches.entries if not entry.label}):
        problems = [f"these cases have no label: {join_names(unlabelled)}; tile them from a cohort table"]
    view = all_patches.where(lambda entry: classes.includes(entry.label))
    raise_if_problems(problems + training_problems(view), name)
    return classes, view


def _synthetic_caveat_keys(view: View, synthetic: ReceivedSet | None) -> tuple[str, ...]:
    """Return the caveats that synthetic patches bring, from pretraining or from among the training patches."""
    failed = [FAILED_AUDIT] if synthetic and synthetic.verdict.failed else []
    synthetic_views = [view.where(lambda entry: entry.synthetic)]
    if synthetic:
        synthetic_views.append(synthetic.view)
    received = {key for patches in synthetic_views for key in received_set_caveats(patches, view)}
    return (*failed, *received)


def _find_version_0_1_pretraining(
    output: Path, fine_tuner: FineTuner, synthetic: ReceivedSet, classes: Classes, finetune_from: FineTuneFrom
) -> Task | None:
    """Return the pretraining task as version 0.1 made it, if `output` holds that version's model, or else None.

    Version 0.1 listed a case once for each of its files, which shows in the key of a model that it trained.
    """
    spec = TrainingSpec(classes, [entry.case for entry in synthetic.view.entries])
    pretraining = fine_tuner.pretrain_task("pretrain", synthetic.artifact, spec)
    if not artifact_kind(output):
        return None
    is_its_model = compat.is_legacy_result(Artifact.open(output), finetune_from(pretraining), lambda need: None)
    return pretraining if is_its_model else None


def _run_stages(pretraining: Task | None, finetune_from: FineTuneFrom, output: Path, reporter: Reporter) -> Artifact:
    """Pretrain in a temporary folder beside `output`, if that is still needed, and then fine-tune."""
    device = default_device()
    if not pretraining or has_finished_result(output, finetune_from(pretraining)):
        return run_single_task(finetune_from(pretraining), output, device, reporter)
    interim = output.resolve().with_name(f"{output.resolve().name}.pretrained-{pretraining.key[:12]}")
    pretrained = run_single_task(pretraining, interim, device, reporter)
    model = run_single_task(finetune_from(pretrained), output, device, reporter)
    logs = [(folder / LOG_FILE).read_text("utf-8") for folder in (interim, output)]
    write_text(output / LOG_FILE, "".join(logs))
    shutil.rmtree(interim)
    return model


def _add_caveats(model: Artifact, caveat_keys: Sequence[str]) -> Artifact:
    """Return the model with these caveats in its manifest. Its set may have failed an audit since it was trained."""
    recorded = SavedModel.from_artifact(model).job.marks
    if added := [key for key in caveat_keys if key not in recorded]:
        settings = {**model.settings, "marks": [*recorded, *added]}
        write_json(model.path / MANIFEST, {**model.manifest, "settings": settings})
    return Artifact.open(model.path)
