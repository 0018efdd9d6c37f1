"""Fitting a patch classifier: on synthetic patches first, if there are any, then on real ones."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from classify.augment import flips_and_turns
from classify.backbones import Encoder, PatchClassifier
from classify.discriminant import fit_discriminant
from classify.fitting import Batches, Fitter
from classify.settings import FitSettings
from wsi_ipf.experiment.backbones import Backbone, find_backbone
from wsi_ipf.pathology.classifiers.features import by_case, encode
from wsi_ipf.pathology.classifiers.record import Model, ModelJob, Pretraining, Purpose, Training
from wsi_ipf.pathology.classifiers.trained import WEIGHTS, load_classifier, save_familiar
from wsi_ipf.pathology.recipe.settings import Recipe
from wsi_ipf.pathology.store import View
from wsi_ipf.pathology.store.batches import PatchBatches
from wsi_ipf.pathology.store.selection import view_of
from wsi_ipf.workflow.artifacts import Artifact
from wsi_ipf.workflow.devices import Compute
from wsi_ipf.workflow.lineage import Lineage
from wsi_ipf.workflow.tasks import CHECKPOINT, Context, Outcome, Step, Task
from wsi_ipf.workflow.training import save_state, train_to_end

HEAD_PATCHES = 4096  # at most, from which a linear head is first fitted


class FitJob(ModelJob):
    fit: FitSettings
    stain_jitter: float
    examples: int | None  # the patches in an epoch, if not those of the cases


@dataclass(frozen=True)
class Learner:
    """Makes the tasks that fit one backbone by one recipe."""

    backbone: Backbone
    recipe: Recipe
    marks: tuple[str, ...] = ()  # besides the recipe's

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
            marks=(*self.recipe.marks, *self.marks),
            fit=fit,
            stain_jitter=self.recipe.stain_jitter,
            examples=examples,
            linear_head=self.recipe.fitted_head,
        )
        return Task(name, FIT, job, inputs, self.recipe.seed, self.backbone.files)


def backbone_for(name: str, recipe: Recipe) -> Backbone:
    return find_backbone(name, recipe.input_px, recipe.pretrained, recipe.normalisation, recipe.backbone_arguments)


def classifier_backbone(name: str, recipe: Recipe) -> Backbone:
    """With the recipe's views. A foundation model averages over its tiles instead, and is costly enough."""
    backbone = backbone_for(name, recipe)
    if backbone.settings.encoder.tile_um:
        return backbone
    encoder = replace(backbone.settings.encoder, views=recipe.views)
    return replace(backbone, settings=backbone.settings.model_copy(update={"encoder": encoder}))


def patch_fitter(
    network: PatchClassifier, batches: Batches, fit: FitSettings, steps: int, seed: int, compute: Compute
) -> Fitter:
    def augment(images: Tensor) -> Tensor:
        return flips_and_turns(images).contiguous(memory_format=torch.channels_last)

    return Fitter(
        compute.placed(network), batches, functional.cross_entropy, fit, steps, seed, augment, compute.autocast
    )


def _fit_head(network: PatchClassifier, job: FitJob, view: View, compute: Compute) -> None:
    sample = view.balanced(max(HEAD_PATCHES, len(view.by_case())))
    bags = by_case(sample, encode(network.encoder, job.side, sample, compute, lambda done, total: None))
    classes = [job.classes.number_of(part.entries[0].label) for part in sample.by_case().values()]
    weights, biases = fit_discriminant(list(bags.values()), torch.tensor(classes))
    network.head.load_state_dict({"weight": weights, "bias": biases})


def fit_network(
    context: Context, job: FitJob, mixed: Callable[[Batches], Batches] = lambda batches: batches
) -> Outcome:
    """`mixed` may change the batches, as the lung benchmark does to try other uses of synthetic patches."""
    assert job.backbone
    store = context.inputs["store"]
    start = Model.of(context.inputs["start"]) if "start" in context.inputs else None
    view, compute = view_of(store, job.cases), Compute.on(context.device, job.side)
    torch.manual_seed(context.seed)
    if start:
        network = load_classifier(start)
    else:
        weights = context.files["weights"] if job.backbone.weights else None
        network = PatchClassifier(Encoder(job.backbone.encoder, weights), len(job.classes.names), job.linear_head)
    if job.linear_head:
        _fit_head(network, job, view, compute)
    network.encoder.stain.jitter = job.stain_jitter
    batches = PatchBatches(view, job.side, lambda entry: job.classes.number_of(entry.label), context.seed, compute)
    steps = job.fit.steps(job.examples or len(view))
    fitter = patch_fitter(
        network, mixed(lambda step: batches.draw(step, job.fit.batch)), job.fit, steps, context.seed, compute
    )
    train_to_end(fitter, context.folder / CHECKPOINT, context.update, runs=context.similar_tasks)
    save_state(network.state_dict(), context.folder / WEIGHTS)
    if job.for_use:
        save_familiar(context.folder, network.encoder, job.side, view, compute)
    pretraining = start and Pretraining(patches=start.training.patches, steps=start.training.steps or 0)
    training = Training.on(view, store, job.classes, steps=steps, pretraining=pretraining)
    lineage = Lineage.union([view.lineage, start.artifact.lineage]) if start else view.lineage
    return Outcome(lineage, training.model_dump(mode="json"))


FIT = Step("model", fit_network, version=1)
