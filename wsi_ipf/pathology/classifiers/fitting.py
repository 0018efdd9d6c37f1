"""Fitting a patch classifier: on synthetic patches first, if there are any, then on real ones."""

import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from classify.augment import flips_and_turns
from classify.backbones import Encoder, PatchClassifier
from classify.fitting import Batches, Fitter
from classify.settings import FitSettings
from wsi_ipf.core.errors import refuse
from wsi_ipf.core.progress import SILENT, Reporter
from wsi_ipf.experiment.backbones import Backbone, find_backbone
from wsi_ipf.experiment.labels import Classes, place_labels
from wsi_ipf.pathology.classifiers.card import write_card
from wsi_ipf.pathology.classifiers.record import Model, ModelJob, Pretraining, Purpose, Training
from wsi_ipf.pathology.classifiers.trained import WEIGHTS, load_classifier, save_familiar
from wsi_ipf.pathology.recipe.settings import Recipe
from wsi_ipf.pathology.store import Store
from wsi_ipf.pathology.store.batches import PatchBatches
from wsi_ipf.pathology.store.selection import view_of
from wsi_ipf.pathology.store.uniformity import training_problems
from wsi_ipf.pathology.store.views import same_scale
from wsi_ipf.workflow.artifacts import Artifact
from wsi_ipf.workflow.devices import Compute, default_device
from wsi_ipf.workflow.lineage import Lineage
from wsi_ipf.workflow.runner import holds_result, run_alone
from wsi_ipf.workflow.tasks import CHECKPOINT, Context, Outcome, Step, Task
from wsi_ipf.workflow.training import save_state, train_to_end


class FitJob(ModelJob):
    fit: FitSettings
    stain_jitter: float
    examples: int | None  # the patches in an epoch, if not those of the cases


@dataclass(frozen=True)
class Learner:
    """Makes the tasks that fit one backbone by one recipe."""

    backbone: Backbone
    recipe: Recipe

    def pretraining(self, name: str, store: Task | Artifact, purpose: Purpose, examples: int | None = None) -> Task:
        return self._task(name, {"store": store}, purpose, self.recipe.pretrain, examples)

    def finetuning(self, name: str, store: Artifact, purpose: Purpose, start: Task | Artifact | None = None) -> Task:
        inputs = {"store": store, "start": start} if start else {"store": store}
        return self._task(name, inputs, purpose, self.recipe.finetune, None)

    def _task(
        self, name: str, inputs: Mapping[str, Task | Artifact], purpose: Purpose, fit: FitSettings, examples: int | None
    ) -> Task:
        job = FitJob(
            **purpose.job_fields(inputs["store"]),
            backbone=self.backbone.settings,
            marks=self.recipe.marks,
            fit=fit,
            stain_jitter=self.recipe.stain_jitter,
            examples=examples,
        )
        return Task(name, FIT, job, inputs, self.recipe.seed, self.backbone.files)


def backbone_for(name: str, recipe: Recipe) -> Backbone:
    return find_backbone(name, recipe.input_px, recipe.pretrained, recipe.normalisation, recipe.backbone_arguments)


def patch_fitter(
    network: PatchClassifier, batches: Batches, fit: FitSettings, steps: int, seed: int, compute: Compute
) -> Fitter:
    def augment(images: Tensor) -> Tensor:
        return flips_and_turns(images).contiguous(memory_format=torch.channels_last)

    return Fitter(
        compute.placed(network), batches, functional.cross_entropy, fit, steps, seed, augment, compute.autocast
    )


def _fit(context: Context, job: FitJob) -> Outcome:
    assert job.backbone
    store = context.inputs["store"]
    start = Model.of(context.inputs["start"]) if "start" in context.inputs else None
    view, compute = view_of(store, job.cases), Compute.on(context.device, job.side)
    torch.manual_seed(context.seed)
    if start:
        network = load_classifier(start)
    else:
        weights = context.files["weights"] if job.backbone.weights else None
        network = PatchClassifier(Encoder(job.backbone.encoder, weights), len(job.classes.names))
    network.encoder.stain.jitter = job.stain_jitter
    batches = PatchBatches(view, job.side, lambda entry: job.classes.number_of(entry.label), context.seed, compute)
    steps = job.fit.steps(job.examples or len(view))
    fitter = patch_fitter(
        network, lambda step: batches.draw(step, job.fit.batch), job.fit, steps, context.seed, compute
    )
    train_to_end(fitter, context.folder / CHECKPOINT, context.update)
    save_state(network.state_dict(), context.folder / WEIGHTS)
    if job.for_use:
        save_familiar(context.folder, network.encoder, job.side, view, compute)
    pretraining = start and Pretraining(patches=start.training.patches, steps=start.training.steps or 0)
    training = Training.on(view, store, job.classes, steps=steps, pretraining=pretraining)
    lineage = Lineage.union([view.lineage, start.artifact.lineage]) if start else view.lineage
    return Outcome(lineage, training.model_dump(mode="json"))


FIT = Step("model", _fit, version=1)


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
    whole = Store.of(real).view()
    classes, problems = place_labels((e.label for e in whole.entries), recipe.positive, recipe.negative, recipe.exclude)
    if unlabelled := sorted({entry.case for entry in whole.entries if not entry.label}):
        problems = [f"these cases have no label: {', '.join(unlabelled[:20])}; tile them from a cohort table"]
    view = whole.where(lambda entry: classes.includes(entry.label))
    refuse(problems + training_problems(view), store)
    synthetic = Artifact.open(pretrain_on, "store") if pretrain_on else None
    synthetic_cases = _pretraining_cases(synthetic, classes, recipe, view.patch_um) if synthetic else []
    learner = Learner(backbone_for(backbone or recipe.backbones[0], recipe), recipe)

    def finetuning(start: Task | Artifact | None) -> Task:
        return learner.finetuning("fine-tune", real, Purpose(classes, view.by_case(), for_use=True), start)

    device = default_device()
    pretraining = synthetic and learner.pretraining("pretrain", synthetic, Purpose(classes, synthetic_cases))
    if not pretraining or holds_result(output, finetuning(pretraining)):
        model = run_alone(finetuning(pretraining), output, device, reporter)
    else:
        interim = output.resolve().with_name(f"{output.resolve().name}.pretrained-{pretraining.key[:12]}")
        model = run_alone(finetuning(run_alone(pretraining, interim, device, reporter)), output, device, reporter)
        shutil.rmtree(interim)
    write_card(Model.of(model))
    return model


def _pretraining_cases(synthetic: Artifact, classes: Classes, recipe: Recipe, patch_um: float | None) -> list[str]:
    view = Store.of(synthetic).view()
    labels = {entry.label for entry in view.entries}
    placed, problems = place_labels(labels, classes.positive, classes.negative, recipe.exclude, strict=False)
    if not placed.negative or not any(map(placed.is_positive, labels)):
        problems.append(f"pretraining needs both classes, and its labels are {', '.join(sorted(labels))}; sample both")
    if view.patch_um and patch_um and not same_scale(view.patch_um, patch_um):
        problems.append(f"its patches are {view.patch_um} µm wide and the real ones {patch_um}; use one scale")
    refuse(problems, synthetic.path)
    return [entry.case for entry in view.entries if placed.includes(entry.label)]
