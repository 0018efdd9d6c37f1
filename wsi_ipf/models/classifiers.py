"""Fitting a patch classifier: on synthetic patches first, if there are any, then on real ones."""

import shutil
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from classify.augment import flips_and_turns
from classify.backbones import Encoder, PatchClassifier
from classify.fitting import Batches, Fitter
from classify.settings import FitSettings
from wsi_ipf.errors import refuse
from wsi_ipf.labels import Classes, place_labels
from wsi_ipf.models.batches import PatchBatches, digests_of, view_of
from wsi_ipf.models.settings import Recipe
from wsi_ipf.models.trained import WEIGHTS, ModelJob, load_classifier, save_familiar, tiling_of, training_facts
from wsi_ipf.models.weights import Backbone, find_backbone
from wsi_ipf.progress import SILENT, Reporter
from wsi_ipf.report.card import write_card
from wsi_ipf.store import Store, View
from wsi_ipf.store.views import same_scale
from wsi_ipf.workflow.artifacts import Artifact, is_finished
from wsi_ipf.workflow.devices import Compute, default_device
from wsi_ipf.workflow.lineage import Lineage
from wsi_ipf.workflow.runner import run_alone
from wsi_ipf.workflow.tasks import CHECKPOINT, Context, Outcome, Step, Task
from wsi_ipf.workflow.training import save_state, train_to_end


class FitJob(ModelJob):
    fit: FitSettings
    stain_jitter: float
    examples: int | None  # the patches in an epoch, if not those of the cases


def fit_task(
    name: str,
    store: Task | Artifact,
    cases: Collection[str] | None,
    classes: Classes,
    backbone: Backbone,
    recipe: Recipe,
    fit: FitSettings,
    start: Task | Artifact | None = None,
    for_use: bool = False,
    examples: int | None = None,
) -> Task:
    job = FitJob(
        backbone=backbone.settings,
        classes=classes,
        cases=None if cases is None else digests_of(cases),
        marks=recipe.marks,
        for_use=for_use,
        tiling=tiling_of(store, for_use),
        fit=fit,
        stain_jitter=recipe.stain_jitter,
        examples=examples,
    )
    return Task(name, FIT, job, {"store": store} | ({"start": start} if start else {}), recipe.seed, backbone.files)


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
    store, start = context.inputs["store"], context.inputs.get("start")
    view, compute = view_of(store, job.cases), Compute.on(context.device, job.side)
    torch.manual_seed(context.seed)
    weights = context.files["weights"] if job.backbone.weights else None
    network = load_classifier(start) if start else PatchClassifier(Encoder(job.backbone.encoder, weights))
    network.encoder.stain.jitter = job.stain_jitter
    batches = PatchBatches(
        view, job.side, lambda entry: int(job.classes.is_positive(entry.label)), context.seed, compute
    )
    steps = job.fit.steps(job.examples or len(view))
    fitter = patch_fitter(
        network, lambda step: batches.draw(step, job.fit.batch), job.fit, steps, context.seed, compute
    )
    train_to_end(fitter, context.folder / CHECKPOINT, context.update)
    save_state(network.state_dict(), context.folder / WEIGHTS)
    if job.for_use:
        save_familiar(context.folder, network.encoder, job.side, view, compute)
    pretraining = start and start.manifest["settings"]["fit"] | {
        key: start.details[key] for key in ("patches", "steps")
    }
    details = training_facts(store, view, job.classes) | {"steps": steps, "pretraining": pretraining}
    return Outcome(Lineage.union([view.lineage, *([start.lineage] if start else [])]), details)


FIT = Step("model", _fit, version=1)


def training_problems(view: View) -> list[str]:
    """Differences in how slides were cut, which a network could learn in place of the disease."""
    problems = []
    if {True, False} <= {entry.in_regions for entry in view.entries}:
        problems.append("only some slides were cut inside regions; give regions for all or for none")
    if view.patch_um is None and (widths := [entry.patch_um for entry in view.entries if entry.patch_um]):
        problems.append(f"its patches are from {min(widths)} to {max(widths)} µm wide; tile with --patch-um")
    return problems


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
    found = backbone_for(backbone or recipe.backbones[0], recipe)

    def finetuning(start: Task | Artifact | None) -> Task:
        return fit_task("fine-tune", real, view.by_case(), classes, found, recipe, recipe.finetune, start, True)

    device = default_device()
    pretraining = synthetic and fit_task(
        "pretrain", synthetic, synthetic_cases, classes, found, recipe, recipe.pretrain
    )
    if not pretraining or is_finished(output, finetuning(pretraining).key):
        model = run_alone(finetuning(pretraining), output, device, reporter)
    else:
        interim = output.resolve().with_name(f"{output.resolve().name}.pretrained-{pretraining.key[:12]}")
        model = run_alone(finetuning(run_alone(pretraining, interim, device, reporter)), output, device, reporter)
        shutil.rmtree(interim)
    write_card(model)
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
