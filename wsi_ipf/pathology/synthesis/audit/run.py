"""Auditing a synthetic store: on its own, or as a task of a study."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from PIL import Image

from gan.quality import MIN_SET
from wsi_ipf.core.errors import InputError
from wsi_ipf.core.files import write_json
from wsi_ipf.core.names import canonical
from wsi_ipf.core.progress import SILENT, Reporter, Update
from wsi_ipf.core.settings import Settings
from wsi_ipf.experiment.backbones import Backbone, BackboneSettings
from wsi_ipf.experiment.pages import embedded, render
from wsi_ipf.experiment.publishing import publishing
from wsi_ipf.pathology.cohort.inputs import Paths, as_paths
from wsi_ipf.pathology.store import Store, View
from wsi_ipf.pathology.store.audit_record import Audit
from wsi_ipf.pathology.store.selection import digests_of, view_of
from wsi_ipf.pathology.store.verdicts import record_audit, record_compared_copies, verdict_of
from wsi_ipf.pathology.synthesis.audit.measure import Auditor, find_encoder
from wsi_ipf.pathology.synthesis.audit.pictures import write_pairs, write_sheet
from wsi_ipf.pathology.synthesis.audit.sets import (
    RealPatches,
    SyntheticSet,
    by_label,
    family_of,
    require_comparable,
    searched_in,
    spelt_as,
)
from wsi_ipf.workflow.artifacts import Artifact
from wsi_ipf.workflow.devices import default_device
from wsi_ipf.workflow.tasks import Context, Outcome, Step, Task

FIGURES, SHEET, PAIRS, PAGE = "audit.json", "sheet.png", "pairs.png", "report.html"


def audit_synthetic(
    store: Path | str,
    train: Path | str,
    output: Path | str,
    *,
    held_out: Path | str | None = None,
    compare: Paths = (),
    received: bool = False,
    reporter: Reporter = SILENT,
) -> dict[str, Any]:
    """Measure a synthetic store against real patches, and record the verdict with it. Returns what audit.json holds.

    `compare` names more synthetic stores to show beside it. `received` says that the generators of a set
    without a lineage learned from other images than `train`.
    """
    stores = [_with_patches(path) for path in [Path(store), *as_paths(compare)]]
    everyone = _with_patches(train).view()
    training = by_label(everyone, spelt_as({}))
    unseen = by_label(Store.open(held_out).view(), spelt_as(training)) if held_out else {}
    sets: list[SyntheticSet] = []
    for opened in stores:
        labels = by_label(opened.view(), spelt_as(training))
        require_comparable(opened.view(), labels, RealPatches(training, unseen))
        name = family_of(opened) or opened.path.resolve().name
        if name in ("real", *(other.name for other in sets)):
            name = f"{name} ({opened.path})"
        sets.append(SyntheticSet(name, labels, searched_in(everyone, opened.view(), received)))
    real = RealPatches(training, {label: view for label, view in unseen.items() if len(view) >= MIN_SET})
    encoder = find_encoder()
    with publishing(Path(output), "audit", (FIGURES, SHEET, PAIRS, PAGE), reporter) as publisher:
        stage = publisher.stage
        with publisher.reporter.working("Auditing") as update:
            audit = _audit(stage, sets, real, encoder, default_device(), update)
        notes = _record(stores[0], audit)
        for other, compared in zip(stores[1:], sets[1:], strict=True):
            with suppress(OSError):  # the report still shows them
                record_compared_copies(other, compared.name, audit)
        for line in [*_summary(audit), *notes]:
            publisher.reporter.say(line)
        shown = {"name": sets[0].name, "audit": audit.labels, "held_out": real.held_out, "notes": notes}
        render("audit.html", stage / PAGE, **shown, **pictures(stage))
        publisher.publish(lineage=everyone.lineage)
    return audit.model_dump(mode="json")


def pictures(folder: Path) -> dict[str, str]:
    return {Path(name).stem: embedded(Image.open(folder / name), "jpeg") for name in (SHEET, PAIRS)}


def _with_patches(path: Path | str) -> Store:
    store = Store.open(path)
    store.require_patches()
    return store


def _record(store: Store, audit: Audit) -> list[str]:
    """Returns what the user should know besides the figures."""
    notes = [audit.caveat] if audit.caveat else []
    earlier = verdict_of(store)
    if earlier.failed and not audit.verdict.failed:
        notes.append(f"An earlier failure stays on record, and remains the verdict. {earlier.sentence}")
    try:
        record_audit(store, audit)
    except OSError as error:
        notes.append(
            f"{store.path}: cannot be written ({error.strerror}), so this verdict is not recorded with the set, and "
            "will not show in its exports. Make the store writable, or copy it, and audit it again."
        )
    return notes


def _summary(audit: Audit) -> list[str]:
    lines = []
    for label, figures in audit.labels.items():
        if figures.failures:
            outcome = f"Failed: {'; '.join(figures.failures)}."
        else:
            outcome = "Passed." if figures.passed else "Likeness is within the limits."
        whose = " from your own patches" if figures.searched == "other images" else ""
        lines.append(
            f"{label}: kernel distance {figures.kernel_distance:.2f}, precision {figures.precision:.2f}, "
            f"recall {figures.recall:.2f}, copied {figures.copied:.1%}{whose}. {outcome}"
        )
    return lines


def _audit(
    folder: Path, sets: Sequence[SyntheticSet], real: RealPatches, encoder: Backbone, device: str, update: Update
) -> Audit:
    """The first set is the one audited; the others' figures go under `compared`."""
    audited, *others = sets
    side = min(view.size for views in (*real, *(one.labels for one in sets)) for view in views.values())
    auditor = Auditor(real.training, real.held_out, side, encoder, device)
    labels, pairs, rows = {}, {}, {}
    for done, (label, view) in enumerate(audited.labels.items()):
        update(done, len(audited.labels))
        figures, pairs[label] = auditor.audit(label, view, audited.searched)
        alike = [other for other in others if label in other.labels]
        compared = {other.name: auditor.audit(label, other.labels[label], other.searched)[0] for other in alike}
        labels[label] = figures.model_copy(update={"compared": compared})
        rows[label] = {"real": real.training[label]} | {one.name: one.labels[label] for one in (audited, *alike)}
    audit = Audit(labels)
    write_json(folder / FIGURES, audit.model_dump(mode="json"))
    write_sheet(folder / SHEET, rows, side)
    write_pairs(folder / PAIRS, pairs)
    return audit


class AuditJob(Settings):
    cases: Mapping[str, tuple[str, ...]]  # for each class, the digests of its training cases
    encoder: BackboneSettings
    labels: Mapping[str, str] | None = None  # the class of each label of a received set


def audit_task(
    name: str,
    synthetic: Task | Artifact,
    store: Artifact,
    cases: Mapping[str, Sequence[str]],
    encoder: Backbone,
    labels: Mapping[str, str] | None = None,
) -> Task:
    """A study's audit reads training cases only. `Audit.of` reads its artifact.

    `labels` places a received set's labels among the classes of `cases`; those that it omits are left out.
    """
    digests = {label: digests_of(found) for label, found in cases.items()}
    job = AuditJob(cases=digests, encoder=encoder.settings, labels=labels)
    return Task(name, AUDIT, job, {"synthetic": synthetic, "store": store}, 0, encoder.files)


def _audit_fold(context: Context, job: AuditJob) -> Outcome:
    training = {label: view_of(context.inputs["store"], cases) for label, cases in job.cases.items()}
    synthetic = Store.of(context.inputs["synthetic"])
    placed = {canonical(label): name for label, name in (job.labels or {name: name for name in training}).items()}
    labels = by_label(synthetic.view(), lambda label: placed.get(canonical(label)))
    if scarce := [name for name in training if len(labels.get(name, ())) < MIN_SET]:
        raise InputError(f"{synthetic.path}: needs at least {MIN_SET} patches of {', '.join(scarce)} to be audited.")
    searched = searched_in(View.joined(list(training.values())), synthetic.view(), received=True)
    sets = [SyntheticSet(family_of(synthetic) or "received", labels, searched)]
    encoder = Backbone(job.encoder, context.files.get("weights"))
    audit = _audit(context.folder, sets, RealPatches(training, {}), encoder, context.device, context.update)
    with suppress(OSError):  # a received store may be read-only; the study still has this artifact
        record_audit(synthetic, audit)
    return Outcome(synthetic.view().lineage, audit.model_dump(mode="json"))


AUDIT = Step("audit", _audit_fold, version=4)
