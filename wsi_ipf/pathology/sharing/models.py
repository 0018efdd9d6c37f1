"""Export models and generators without anything that belongs to one patient or to a small group."""

import re
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from wsi_ipf.core.digests import digest, full_file_digest
from wsi_ipf.core.errors import InputError
from wsi_ipf.core.files import write_json
from wsi_ipf.core.progress import Reporter, pluralise
from wsi_ipf.experiment.ct_record import CtModelSettings
from wsi_ipf.experiment.pages import render_page
from wsi_ipf.pathology.classifiers.card import card_metrics, write_card
from wsi_ipf.pathology.classifiers.clinical import (
    ClinicalDetails,
    ClinicalModel,
    CovariateEncoder,
    CovariateJob,
    CovariateRegression,
    load_clinical_model,
)
from wsi_ipf.pathology.classifiers.kinds import get_model_kind
from wsi_ipf.pathology.classifiers.model import MIN_SHARED_CASES, SavedModel
from wsi_ipf.pathology.classifiers.statistics import STATISTICS, load_statistics
from wsi_ipf.pathology.sharing.folder import (
    ExportDetails,
    count_exported_files,
    is_export_finished,
    open_export_folder,
    require_no_copies,
)
from wsi_ipf.pathology.sharing.patches import DATASHEET_PAGE
from wsi_ipf.pathology.squares.classifier import SQUARE_CLASSIFIER, SQUARE_ENCODER
from wsi_ipf.pathology.store.audits import Audit
from wsi_ipf.pathology.synthesis.record import TrainedGenerator
from wsi_ipf.pathology.synthesis.verdicts import generator_verdict, write_audits
from wsi_ipf.workflow.artifacts import MANIFEST, Artifact, artifact_kind, build_manifest
from wsi_ipf.workflow.folders import SHORT_KEY_LENGTH
from wsi_ipf.workflow.progress_file import WORK_DIR
from wsi_ipf.workflow.training import load_state

CT_ESTIMATORS = "estimators.safetensors"  # a CT model's SVMs, forests and nearest-neighbour baselines
CT_BASELINE = "histogram"  # the baseline that consists of real examples

MIN_PATIENTS = 5  # no exported mean, category or weight rests on fewer


@dataclass(frozen=True)
class ModelExport:
    """All that an export takes from a model or a generator. Its log, its curves and its key stay behind."""

    source: Artifact
    weights: Sequence[Path]
    settings: Mapping[str, Any]
    details: Mapping[str, Any]
    pictures: Sequence[Path] = ()
    describe: Callable[[Artifact], None] | None = None  # writes a page into the copy
    notice: str = ""  # what the copy cannot do, for its log
    for_sender: str = ""  # said on the terminal, and kept out of the copy's log
    audits: Sequence[Audit] = ()  # of a generator's samples


def export_model(copy: ModelExport, output: Path, reporter: Reporter) -> None:
    """Write a copy that works as the original does, with an anonymised lineage and a key of its own."""
    source = copy.source
    lineage = source.lineage.anonymised()
    files = _verify_weights(copy)
    audits = [audit.model_dump(mode="json") for audit in copy.audits]
    key = digest("export", source.kind, files, copy.settings, copy.details, lineage.to_json(), *audits)
    if is_export_finished(output, key, reporter):
        return
    with open_export_folder(output, key, reporter) as (folder, log):
        with log.track(f"Copying {pluralise(len(copy.weights) + len(copy.pictures), 'file')}"):
            for path in (*copy.weights, *copy.pictures):
                target = folder / path.relative_to(source.path)
                target.parent.mkdir(exist_ok=True)
                shutil.copyfile(path, target)
        write_audits(folder, copy.audits)
        manifest = build_manifest(source.kind, key, copy.settings, lineage, copy.details)
        manifest["versions"] = source.versions  # those that trained it
        if copy.describe:
            copy.describe(Artifact(folder, manifest))
        details = {**copy.details, **ExportDetails(exported_files=count_exported_files(folder)).model_dump()}
        write_json(folder / MANIFEST, manifest | {"details": details})
        log.say(f"The copy holds no case id and no real patch's features. {copy.notice}".strip())
    if copy.for_sender:
        reporter.say(copy.for_sender)


def _verify_weights(copy: ModelExport) -> dict[str, str]:
    """Return the weights' digests by name. Damage is refused here, or only the receiver would notice it."""
    if not copy.weights:
        raise InputError(f"{copy.source.path}: its weights are gone. Restore them, or train it again.")
    recorded = copy.source.provenance.files if copy.source.provenance else {}
    digests = {}
    for path in copy.weights:
        load_state(path)
        digests[path.name] = full_file_digest(path)
        if path.name in recorded and recorded[path.name].digest != digests[path.name]:
            raise InputError(f"{path}: has changed since it was written. Restore it, or train it again.")
    return digests


def _list_weights(source: Artifact, pattern: str) -> list[Path]:
    """Return an artifact's files that match a pattern, including those that it should have but has lost."""
    written = [source.path / name for name in (source.provenance.files if source.provenance else ())]
    return sorted({path for path in (*written, *source.path.glob(pattern)) if path.match(pattern)})


def plan_model_export(source: Artifact, statistics: bool = True) -> ModelExport:
    """Return what is exported of a slide model. It has its class statistics if wanted, and of enough cases."""
    model = SavedModel.from_artifact(source)
    details = {**source.details, "exported": True}
    files = get_model_kind(model.job.pooling).files(model)
    notice = "It cannot tell whether a case lies far from its training patches, and cannot be pooled."
    if statistics and model.training.reach and min(model.training.cases.values()) >= MIN_SHARED_CASES:
        load_statistics(source.path)  # damage is refused here, and not by the receiver
        files += (STATISTICS,)
        notice = "It holds means and covariances of its training cases' features; its card says what they disclose."
    elif model.training.reach:
        details |= {"reach": None, "own_lineage": None}
        if statistics:
            notice += f" That needs {MIN_SHARED_CASES} cases in each class."
    evidence = card_metrics(model)
    for_sender = ""
    if clinical := load_clinical_model(model):
        suppressed = suppress_small_groups(model, clinical)
        details |= ClinicalDetails(clinical=suppressed.clinical).model_dump(mode="json")
        if evidence:
            evidence = drop_warnings_about(suppressed.covariates, evidence)
        if left_out := [*suppressed.covariates, *suppressed.categories]:
            for_sender = (
                f"Left out, as fewer than {MIN_PATIENTS} patients stand behind each: {'; '.join(left_out)}. "
                "The copy's scores can therefore differ from the original's."
            )
    return ModelExport(
        source,
        [source.path / name for name in files],
        {**source.settings, "cases": []},
        details,
        describe=lambda copied: write_card(SavedModel.from_artifact(copied), evidence),
        notice=notice,
        for_sender=for_sender,
    )


def _plan_findings_export(source: Artifact) -> ModelExport:
    weights = [source.path / name for name in (SQUARE_CLASSIFIER, SQUARE_ENCODER)]
    return ModelExport(source, weights, {**source.settings, "cases": []}, source.details)


def _plan_generator_export(source: Artifact) -> ModelExport:
    generator = TrainedGenerator.from_artifact(source)
    settings = {**source.settings, "cases": {label: [] for label in generator.job.cases}}
    verdict = generator_verdict(source)
    require_no_copies(source.path, verdict, found_in="its sample")
    if verdict.audits:
        notice = f"A set that it drew was audited. {verdict.sentence}"
    else:
        notice = (
            "The generator is not audited. It can repeat its training patches, and only their owner can check that."
        )

    def describe(copied: Artifact) -> None:
        shown = {name: value for name, value in settings.items() if name != "cases"}
        values = {"classes": generator.classes, "settings": shown, "verdict": verdict, "notice": notice}
        render_page("generator_datasheet.html", copied.path / DATASHEET_PAGE, **values)

    return ModelExport(
        source,
        _list_weights(source, "generator-*.safetensors"),
        settings,
        source.details,
        pictures=sorted(source.path.glob("samples/[0-9]*-[0-9]*.png")),
        describe=describe,
        notice=notice,
        audits=verdict.audits,
    )


def _plan_ct_export(source: Artifact) -> ModelExport:
    settings = source.settings_as(CtModelSettings)
    method = settings.method
    recipe = dict(settings.recipe)
    notice = ""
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
    weights = [path for path in _list_weights(source, "*.safetensors") if path.name != CT_ESTIMATORS]
    return ModelExport(source, weights, {"method": method, "recipe": recipe}, source.details, notice=notice)


MODEL_EXPORTS: dict[str, Callable[[Artifact], ModelExport]] = {
    "model": plan_model_export,
    "generator": _plan_generator_export,
    "ct model": _plan_ct_export,
    "findings model": _plan_findings_export,
}


class SuppressionResult(NamedTuple):
    """A clinical model without its small groups, and the names of what was left out."""

    clinical: ClinicalModel  # what may be exported
    covariates: list[str]  # the names of those that are left out
    categories: list[str]  # those left out of the other covariates, as in `smoking: pipe`


def suppress_small_groups(model: SavedModel, clinical: ClinicalModel) -> SuppressionResult:
    """Leave out each covariate and category that fewer than `MIN_PATIENTS` training cases stand behind.

    A patient whose categories all stay gets the same score as before, unless a whole covariate goes.

    Raises:
        InputError: If no covariate is left.
    """
    regression = clinical.regression
    widths = [len(encoder.columns(None)) for encoder in regression.codings]
    blocks = np.split(np.array(regression.weights), np.cumsum(widths)[:-1], axis=1)  # each is classes x columns
    intercepts = np.array(regression.intercepts)
    codings = []
    weights = []
    covariates = []  # these two name what is left out
    categories = []
    for encoder, block in zip(_with_case_counts(model, regression.codings), blocks, strict=True):
        assert encoder.cases is not None
        if encoder.numeric:
            if encoder.cases < MIN_PATIENTS:
                covariates.append(encoder.name)
                continue
            codings.append(encoder)
            weights.append(block)
            continue
        shares = np.array(list(encoder.shares.values()))
        counts = np.rint(shares * encoder.cases)
        common = counts >= MIN_PATIENTS
        if not common.all() and common.any():
            # Shares sum to 1 and weights to 0, which would give the missing ones away. So centre both again.
            kept_shares = counts[common] / counts[common].sum()
            centre = block[:, common] @ kept_shares
            intercepts = intercepts + centre - block @ shares
            block = block[:, common] - centre[:, None]
            shares = kept_shares
        if common.sum() < 2:  # one category alone says nothing, except that there was another
            covariates.append(encoder.name)
            continue
        kept = [name for name, is_common in zip(encoder.shares, common, strict=True) if is_common]
        categories += [f"{encoder.name}: {name}" for name in encoder.shares if name not in kept]
        changed = {"shares": dict(zip(kept, shares.tolist(), strict=True)), "cases": int(counts[common].sum())}
        codings.append(encoder.model_copy(update=changed))
        weights.append(block)
    if not codings:
        raise InputError(
            f"{model.path}: cannot be exported, as what it learned of each covariate ({', '.join(covariates)}) rests "
            f"on fewer than {MIN_PATIENTS} patients. Run its study with other covariates, or with none."
        )
    shared = CovariateRegression(codings=codings, weights=np.hstack(weights).tolist(), intercepts=intercepts.tolist())
    return SuppressionResult(clinical.model_copy(update={"regression": shared}), covariates, categories)


def drop_warnings_about(covariates: Sequence[str], evidence: Mapping[str, Any]) -> dict[str, Any]:
    """Return a study's evidence without the warnings that name these covariates."""
    names = [re.compile(rf"(?<!\w){re.escape(name)}(?!\w)") for name in covariates]
    warnings = [warning for warning in evidence["warnings"] if not any(name.search(warning) for name in names)]
    return {**evidence, "warnings": warnings}


def _with_case_counts(model: SavedModel, codings: Sequence[CovariateEncoder]) -> list[CovariateEncoder]:
    """Return the encoders with their numbers of cases, from the study's work if the model recorded none."""
    if all(encoder.cases is not None for encoder in codings):
        return list(codings)
    provenance = model.artifact.provenance
    key = provenance.inputs["covariates"] if provenance else None
    studies = [folder for folder in model.path.resolve().parents if artifact_kind(folder) == "study"]
    work_folders: list[Path] = []
    if key:
        for study in studies:
            work_folders += (study / WORK_DIR).glob(f"*/covariates-{key[:SHORT_KEY_LENGTH]}")
    if not work_folders:
        raise InputError(
            f"{model.path}: does not record how many patients had each covariate, so an export could give one away. "
            "Export the model that lies in its study's folder, beside `work`."
        )
    covariates = Artifact.open(work_folders[0]).settings_as(CovariateJob).covariates
    return [
        encoder.model_copy(update={"cases": CovariateEncoder.from_covariate(covariate, model.job.cases or ()).cases})
        for encoder, covariate in zip(codings, covariates, strict=True)
    ]
