"""Fine-tuning a backbone on patches, as a task of a study and as the `train` command."""

import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from classify.backbones import Encoder, PatchClassifier
from classify.linear import fit_discriminant
from classify.settings import FitSettings
from classify.training import BatchFunction
from wsi_ipf.core.errors import raise_if_problems
from wsi_ipf.core.files import write_json, write_text
from wsi_ipf.core.listing import join_names
from wsi_ipf.core.progress import LOG_FILE, SILENT, Reporter
from wsi_ipf.experiment.backbones import Backbone, find_backbone
from wsi_ipf.pathology.classifiers.card import write_card
from wsi_ipf.pathology.classifiers.features import encode, split_by_case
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
from wsi_ipf.pathology.classifiers.predictor import save_ood_reference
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

HEAD_PATCHES = 4096  # at most, from which a linear head is first fitted


class FineTuneJob(ModelJob):
    fit: FitSettings
    stain_jitter: float
    examples: int | None  # the patches in an epoch, if not those of the cases


@dataclass(frozen=True)
class FineTuner:
    """Makes the tasks that fit one backbone by one recipe."""

    backbone: Backbone
    recipe: Recipe
    caveat_keys: tuple[str, ...] = ()  # besides the recipe's

    def pretraining(self, name: str, store: Task | Artifact, spec: TrainingSpec, examples: int | None = None) -> Task:
        return self._task(name, {"store": store}, spec, self.recipe.pretrain, examples)

    def finetune_task(
        self, name: str, store: Artifact, spec: TrainingSpec, start: Task | Artifact | None = None
    ) -> Task:
        inputs = {"store": store, "start": start} if start else {"store": store}
        return self._task(name, inputs, spec, self.recipe.finetune, None)

    def _task(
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
    return find_backbone(name, recipe.input_px, recipe.pretrained, recipe.normalisation, recipe.backbone_arguments)


def classifier_backbone(name: str, recipe: Recipe) -> Backbone:
    """With the recipe's views. A foundation model averages over its tiles instead, and is costly enough."""
    backbone = recipe_backbone(name, recipe)
    if backbone.settings.encoder.tile_um:
        return backbone
    encoder = replace(backbone.settings.encoder, views=recipe.views)
    return replace(backbone, settings=backbone.settings.model_copy(update={"encoder": encoder}))


def _fit_head(network: PatchClassifier, job: FineTuneJob, view: View, compute: ComputeConfig) -> None:
    sample = view.sample_balanced(max(HEAD_PATCHES, len(view.by_case())))
    bags = split_by_case(sample, encode(network.encoder, job.side, sample, compute, lambda done, total: None))
    classes = [job.classes.class_index(part.entries[0].label) for part in sample.by_case().values()]
    weights, biases = fit_discriminant(list(bags.values()), torch.tensor(classes))
    network.head.load_state_dict({"weight": weights, "bias": biases})


def fit_network(
    context: TaskContext, job: FineTuneJob, mixed: Callable[[BatchFunction], BatchFunction] = lambda batches: batches
) -> TaskResult:
    """`mixed` may change the batches, as the lung benchmark does to try other uses of synthetic patches."""
    assert job.backbone
    store = context.inputs["store"]
    start = SavedModel.of(context.inputs["start"]) if "start" in context.inputs else None
    view, compute = open_view(store, job.cases), ComputeConfig.for_device(context.device, job.side)
    torch.manual_seed(context.seed)
    if start:
        network = load_patch_classifier(start)
    else:
        weights = context.files["weights"] if job.backbone.weights else None
        network = PatchClassifier(Encoder(job.backbone.encoder, weights), len(job.classes.names), job.linear_head)
    if job.linear_head:
        _fit_head(network, job, view, compute)
    network.encoder.stain.jitter = job.stain_jitter
    batches = BalancedPatchLoader(
        view, job.side, lambda entry: job.classes.class_index(entry.label), context.seed, compute
    )
    steps = job.fit.steps(job.examples or len(view))
    fitter = patch_trainer(
        network, mixed(lambda step: batches.draw(step, job.fit.batch)), job.fit, steps, context.seed, compute
    )
    run_training(fitter, context.folder / CHECKPOINT, context.update, runs=context.similar_tasks)
    save_state(network.state_dict(), context.folder / WEIGHTS)
    if job.for_use:
        save_ood_reference(context.folder, network.encoder, job.side, view, compute)
    pretraining = start and PretrainingDetails(patches=start.training.patches, steps=start.training.steps or 0)
    training = TrainingDetails.on(view, store, job.classes, steps=steps, pretraining=pretraining)
    lineage = Lineage.union([view.lineage, start.artifact.lineage]) if start else view.lineage
    return TaskResult(lineage, training.model_dump(mode="json"))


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
    """Train a classifier on a store, after pretraining on another if one is given.

    `settings` are keys of the settings file.
    """
    recipe, output = Recipe.load(preset, config, **settings), Path(output)
    real = Artifact.open(store, "store")
    whole = Store.from_artifact(real).view()
    classes, problems = recipe.resolve_classes(entry.label for entry in whole.entries)
    if unlabelled := sorted({entry.case for entry in whole.entries if not entry.label}):
        problems = [f"these cases have no label: {join_names(unlabelled)}; tile them from a cohort table"]
    view = whole.where(lambda entry: classes.includes(entry.label))
    raise_if_problems(problems + training_problems(view), store)
    synthetic = ReceivedSet.open(pretrain_on, classes, recipe.exclude) if pretrain_on else None
    if synthetic:
        synthetic.require_compatible(view)
        reporter.say(synthetic.verdict.sentence)
    marks: tuple[str, ...] = (FAILED_AUDIT,) if synthetic and synthetic.verdict.failed else ()
    # The store itself may hold received patches, beside the real ones or in place of them.
    sets = [view.where(lambda entry: entry.synthetic), *([synthetic.view] if synthetic else [])]
    marks += tuple({mark for patches in sets for mark in received_set_caveats(patches, view)})
    learner = FineTuner(classifier_backbone(backbone or recipe.backbones[0], recipe), recipe, marks)

    def finetuning(start: Task | Artifact | None) -> Task:
        return learner.finetune_task("fine-tune", real, TrainingSpec(classes, view.by_case(), for_use=True), start)

    device = default_device()
    pretraining = None
    if synthetic:
        pretraining = learner.pretraining(
            "pretrain", synthetic.artifact, TrainingSpec(classes, synthetic.view.by_case())
        )
        # Version 0.1 listed a case once for each of its files, which shows in the key of a model that it trained.
        listed = TrainingSpec(classes, [entry.case for entry in synthetic.view.entries])
        as_released = learner.pretraining("pretrain", synthetic.artifact, listed)
        if artifact_kind(output) and compat.is_legacy_result(
            Artifact.open(output), finetuning(as_released), lambda need: None
        ):
            pretraining = as_released
    if not pretraining or has_finished_result(output, finetuning(pretraining)):
        model = run_single_task(finetuning(pretraining), output, device, reporter)
    else:
        interim = output.resolve().with_name(f"{output.resolve().name}.pretrained-{pretraining.key[:12]}")
        model = run_single_task(
            finetuning(run_single_task(pretraining, interim, device, reporter)), output, device, reporter
        )
        write_text(output / LOG_FILE, "".join((folder / LOG_FILE).read_text("utf-8") for folder in (interim, output)))
        shutil.rmtree(interim)
    model = _marked(model, marks)
    write_card(SavedModel.of(model))
    return model


def _marked(model: Artifact, marks: Sequence[str]) -> Artifact:
    """Return the model with these marks added. Its set may have failed an audit since it was trained."""
    own = SavedModel.of(model).job.marks
    if added := [mark for mark in marks if mark not in own]:
        write_json(model.path / MANIFEST, {**model.manifest, "settings": {**model.settings, "marks": [*own, *added]}})
    return Artifact.open(model.path)
