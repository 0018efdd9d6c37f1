"""Copies of models and generators that work as the originals do, and hold nothing of one patient's."""

import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from wsi_ipf.core.digests import digest, whole_digest
from wsi_ipf.core.errors import InputError
from wsi_ipf.core.files import write_json
from wsi_ipf.core.progress import Reporter, counted
from wsi_ipf.experiment.ct_record import CtSettings
from wsi_ipf.experiment.pages import render
from wsi_ipf.pathology.classifiers.card import evidence_of, write_card
from wsi_ipf.pathology.classifiers.clinical.regression import ClinicalDetails, clinical_of
from wsi_ipf.pathology.classifiers.features import ENCODER
from wsi_ipf.pathology.classifiers.record import Model
from wsi_ipf.pathology.classifiers.trained import WEIGHTS
from wsi_ipf.pathology.sharing.clinical import MIN_PATIENTS, suppress_small_groups, without_warnings_about
from wsi_ipf.pathology.sharing.datasheet import PAGE
from wsi_ipf.pathology.sharing.folder import Exported, count_files, exporting, is_exported
from wsi_ipf.pathology.squares.finder import FINDER, SQUARE_ENCODER
from wsi_ipf.pathology.store.audit_record import Audit
from wsi_ipf.pathology.store.verdicts import generator_verdict, proven_copies, write_audits
from wsi_ipf.pathology.synthesis.record import TrainedGenerator
from wsi_ipf.workflow.artifacts import MANIFEST, Artifact, new_manifest
from wsi_ipf.workflow.training import load_state

# Of CT models: their SVMs, forests and nearest-neighbour baselines.
CT_ESTIMATORS, CT_BASELINE = "estimators.safetensors", "histogram"


@dataclass(frozen=True)
class Copy:
    """All that is taken from the original. Its log, its curves and its key stay behind."""

    source: Artifact
    weights: Sequence[Path]
    settings: Mapping[str, Any]
    details: Mapping[str, Any]
    pictures: Sequence[Path] = ()
    describe: Callable[[Artifact], None] | None = None  # writes a page into the copy
    notice: str = ""
    for_sender: str = ""  # said on the terminal, and kept out of the copy's log
    audits: Sequence[Audit] = ()  # of a generator's samples


def export_copy(copy: Copy, output: Path, reporter: Reporter) -> None:
    source, lineage = copy.source, copy.source.lineage.anonymous()
    files = _whole_weights(copy)
    audits = [audit.model_dump(mode="json") for audit in copy.audits]
    key = digest("export", source.kind, files, copy.settings, copy.details, lineage.to_json(), *audits)
    if is_exported(output, key, reporter):
        return
    with exporting(output, key, reporter) as (folder, log):
        with log.working(f"Copying {counted(len(copy.weights) + len(copy.pictures), 'file')}"):
            for path in (*copy.weights, *copy.pictures):
                target = folder / path.relative_to(source.path)
                target.parent.mkdir(exist_ok=True)
                shutil.copyfile(path, target)
        write_audits(folder, copy.audits)
        manifest = new_manifest(source.kind, key, copy.settings, lineage, copy.details)
        manifest["versions"] = source.versions  # those that trained it
        if copy.describe:
            copy.describe(Artifact(folder, manifest))
        details = {**copy.details, **Exported(exported_files=count_files(folder)).model_dump()}
        write_json(folder / MANIFEST, manifest | {"details": details})
        log.say(f"The copy holds no case id and no real patch's features. {copy.notice}".strip())
    if copy.for_sender:
        reporter.say(copy.for_sender)


def _whole_weights(copy: Copy) -> dict[str, str]:
    """Their digests. A damaged file would only be noticed by the receiver."""
    if not copy.weights:
        raise InputError(f"{copy.source.path}: its weights are gone. Restore them, or train it again.")
    recorded, digests = copy.source.provenance.files if copy.source.provenance else {}, {}
    for path in copy.weights:
        load_state(path)
        digests[path.name] = whole_digest(path)
        if path.name in recorded and recorded[path.name].digest != digests[path.name]:
            raise InputError(f"{path}: has changed since it was written. Restore it, or train it again.")
    return digests


def _weights_in(source: Artifact, pattern: str) -> list[Path]:
    """With those that it should have, but has lost."""
    written = [source.path / name for name in (source.provenance.files if source.provenance else ())]
    return sorted({path for path in (*written, *source.path.glob(pattern)) if path.match(pattern)})


def _model(source: Artifact) -> Copy:
    model = Model.of(source)
    keeps_encoder = model.job.pooling and model.job.backbone and model.job.for_use
    beneath = (FINDER, SQUARE_ENCODER) if model.job.pooling == "shares" else (ENCODER,)
    details, evidence, for_sender = {**source.details, "exported": True}, evidence_of(model), ""
    if clinical := clinical_of(model):
        suppressed = suppress_small_groups(model, clinical)
        details |= ClinicalDetails(clinical=suppressed.clinical).model_dump(mode="json")
        evidence = evidence and without_warnings_about(suppressed.covariates, evidence)
        if left_out := [*suppressed.covariates, *suppressed.categories]:
            for_sender = (
                f"Left out, as fewer than {MIN_PATIENTS} patients stand behind each: {'; '.join(left_out)}. "
                "The copy's scores can therefore differ from the original's."
            )
    return Copy(
        source,
        [source.path / name for name in ((WEIGHTS, *beneath) if keeps_encoder else (WEIGHTS,))],
        {**source.settings, "cases": []},
        details,
        describe=lambda copied: write_card(Model.of(copied), evidence),
        notice="It cannot tell whether a case lies far from its training patches.",
        for_sender=for_sender,
    )


def _findings_model(source: Artifact) -> Copy:
    weights = [source.path / name for name in (FINDER, SQUARE_ENCODER)]
    return Copy(source, weights, {**source.settings, "cases": []}, source.details)


def _generator(source: Artifact) -> Copy:
    generator = TrainedGenerator.of(source)
    settings = {**source.settings, "cases": {label: [] for label in generator.job.cases}}
    verdict = generator_verdict(source)
    if copies := proven_copies(verdict):
        raise InputError(
            f"{source.path}: cannot be exported, as an audit found copies of patients' tissue in its sample "
            f"({'; '.join(copies)}). Train a generator on more cases or for fewer images, and audit its sample."
        )
    if verdict.audits:
        notice = f"A set that it drew was audited. {verdict.sentence}"
    else:
        notice = (
            "The generator is not audited. It can repeat its training patches, and only their owner can check that."
        )

    def describe(copied: Artifact) -> None:
        shown = {name: value for name, value in settings.items() if name != "cases"}
        facts = {"classes": generator.classes, "settings": shown, "verdict": verdict, "notice": notice}
        render("generator_datasheet.html", copied.path / PAGE, **facts)

    return Copy(
        source,
        _weights_in(source, "generator-*.safetensors"),
        settings,
        source.details,
        pictures=sorted(source.path.glob("samples/[0-9]*-[0-9]*.png")),
        describe=describe,
        notice=notice,
        audits=verdict.audits,
    )


def _ct_model(source: Artifact) -> Copy:
    settings = source.settings_as(CtSettings)
    method, recipe, notice = settings.method, dict(settings.recipe), ""
    if method not in ("patterns", "nodules", "nodule-crops"):
        raise InputError(
            f"{source.path}: a model of `ct {method}` cannot be exported, as its support vectors and trees are "
            "real patients' features, and it does not work without them. Share its folder only where their data may go."
        )
    if CT_BASELINE in recipe.get("baselines", ()):
        recipe["baselines"] = [name for name in recipe["baselines"] if name != CT_BASELINE]
        notice = f"The {CT_BASELINE} baseline is left out, as it consists of real examples."
        if recipe.get("combined"):
            notice += (
                " The ensemble's other members take its weight, so the copy's maps can differ from the original's."
            )
    weights = [path for path in _weights_in(source, "*.safetensors") if path.name != CT_ESTIMATORS]
    return Copy(source, weights, {"method": method, "recipe": recipe}, source.details, notice=notice)


COPIES: dict[str, Callable[[Artifact], Copy]] = {
    "model": _model,
    "generator": _generator,
    "ct model": _ct_model,
    "findings model": _findings_model,
}
