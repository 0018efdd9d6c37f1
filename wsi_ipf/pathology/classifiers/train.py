"""Training one classifier on a store, outside a study."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from wsi_ipf.core.errors import refuse
from wsi_ipf.core.files import write_json, write_text
from wsi_ipf.core.listing import in_a_list
from wsi_ipf.core.log import LOG
from wsi_ipf.core.progress import SILENT, Reporter
from wsi_ipf.pathology.classifiers.card import write_card
from wsi_ipf.pathology.classifiers.fitting import Learner, classifier_backbone
from wsi_ipf.pathology.classifiers.record import FAILED_AUDIT, Model, Purpose
from wsi_ipf.pathology.recipe.settings import Recipe
from wsi_ipf.pathology.store import Store
from wsi_ipf.pathology.store.patients import received_set_marks
from wsi_ipf.pathology.store.uniformity import training_problems
from wsi_ipf.pathology.synthesis.received import ReceivedSet
from wsi_ipf.workflow import released
from wsi_ipf.workflow.artifacts import MANIFEST, Artifact, kind_of
from wsi_ipf.workflow.devices import default_device
from wsi_ipf.workflow.runner import holds_result, run_alone
from wsi_ipf.workflow.tasks import Task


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
    classes, problems = recipe.classes_among(entry.label for entry in whole.entries)
    if unlabelled := sorted({entry.case for entry in whole.entries if not entry.label}):
        problems = [f"these cases have no label: {in_a_list(unlabelled)}; tile them from a cohort table"]
    view = whole.where(lambda entry: classes.includes(entry.label))
    refuse(problems + training_problems(view), store)
    synthetic = ReceivedSet.open(pretrain_on, classes, recipe.exclude) if pretrain_on else None
    if synthetic:
        synthetic.require_like(view)
        reporter.say(synthetic.verdict.sentence)
    marks: tuple[str, ...] = (FAILED_AUDIT,) if synthetic and synthetic.verdict.failed else ()
    # The store itself may hold received patches, beside the real ones or in place of them.
    sets = [view.where(lambda entry: entry.synthetic), *([synthetic.view] if synthetic else [])]
    marks += tuple({mark for patches in sets for mark in received_set_marks(patches, view)})
    learner = Learner(classifier_backbone(backbone or recipe.backbones[0], recipe), recipe, marks)

    def finetuning(start: Task | Artifact | None) -> Task:
        return learner.finetuning("fine-tune", real, Purpose(classes, view.by_case(), for_use=True), start)

    device = default_device()
    pretraining = None
    if synthetic:
        pretraining = learner.pretraining("pretrain", synthetic.artifact, Purpose(classes, synthetic.view.by_case()))
        # Version 0.1 listed a case once for each of its files, which shows in the key of a model that it trained.
        listed = Purpose(classes, [entry.case for entry in synthetic.view.entries])
        as_released = learner.pretraining("pretrain", synthetic.artifact, listed)
        if kind_of(output) and released.is_result_of(Artifact.open(output), finetuning(as_released), lambda need: None):
            pretraining = as_released
    if not pretraining or holds_result(output, finetuning(pretraining)):
        model = run_alone(finetuning(pretraining), output, device, reporter)
    else:
        interim = output.resolve().with_name(f"{output.resolve().name}.pretrained-{pretraining.key[:12]}")
        model = run_alone(finetuning(run_alone(pretraining, interim, device, reporter)), output, device, reporter)
        write_text(output / LOG, "".join((folder / LOG).read_text("utf-8") for folder in (interim, output)))
        shutil.rmtree(interim)
    model = _marked(model, marks)
    write_card(Model.of(model))
    return model


def _marked(model: Artifact, marks: Sequence[str]) -> Artifact:
    """Return the model with these marks added. Its set may have failed an audit since it was trained."""
    own = Model.of(model).job.marks
    if added := [mark for mark in marks if mark not in own]:
        write_json(model.path / MANIFEST, {**model.manifest, "settings": {**model.settings, "marks": [*own, *added]}})
    return Artifact.open(model.path)
