"""Auditing a synthetic store: on its own, or as a task of a study."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from gan.quality import MIN_SET_SIZE
from wsi_ipf.core.errors import InputError, LeakError, raise_if_problems
from wsi_ipf.core.files import write_json
from wsi_ipf.core.listing import join_names
from wsi_ipf.core.names import canonical_name
from wsi_ipf.core.progress import SILENT, ProgressCallback, Reporter
from wsi_ipf.core.settings import Settings
from wsi_ipf.experiment.backbones import Backbone, BackboneSettings
from wsi_ipf.experiment.pages import image_data_url, render_page
from wsi_ipf.experiment.publisher import open_publisher
from wsi_ipf.pathology.cohort.inputs import InputPaths, as_paths
from wsi_ipf.pathology.cost import CostModel
from wsi_ipf.pathology.store import Store, View
from wsi_ipf.pathology.store.audits import Audit, SearchedImages
from wsi_ipf.pathology.store.cases import hash_case_ids, open_view
from wsi_ipf.pathology.store.index import is_same_scale
from wsi_ipf.pathology.store.uniformity import oversized_problems
from wsi_ipf.pathology.synthesis.audit.metrics import MAX_ENCODED_PATCHES, Auditor, audit_input_px, find_audit_encoder
from wsi_ipf.pathology.synthesis.audit.pictures import write_contact_sheet, write_nearest_pairs
from wsi_ipf.pathology.synthesis.training import UNLABELLED
from wsi_ipf.pathology.synthesis.verdicts import AuditVerdict, record_audit, record_compared_copies, verdict_of
from wsi_ipf.workflow.artifacts import Artifact
from wsi_ipf.workflow.devices import default_device
from wsi_ipf.workflow.lineage import Lineage
from wsi_ipf.workflow.tasks import Cost, Step, Task, TaskContext, TaskResult

ViewsByLabel = Mapping[str, View]

FIGURES, SHEET, PAIRS, PAGE = "audit.json", "sheet.png", "pairs.png", "report.html"


class RealPatches(NamedTuple):
    training: ViewsByLabel
    held_out: ViewsByLabel


class SyntheticSet(NamedTuple):
    name: str
    labels: ViewsByLabel
    searched: SearchedImages


def _group_by_label(view: View, name_of: Callable[[str], str | None]) -> dict[str, View]:
    """Labels to which `name_of` gives no name are left out."""
    members = defaultdict(set)
    for label in {entry.label for entry in view.entries}:
        if name := name_of(label or UNLABELLED):
            members[name].add(label)

    def holding(labels: set[str]) -> View:
        return view.where(lambda entry: entry.label in labels)

    return {name: holding(labels) for name, labels in sorted(members.items())}


def _label_speller(training: ViewsByLabel) -> Callable[[str], str]:
    known = {canonical_name(label): label for label in training}
    return lambda label: known.get(canonical_name(label), label)


def _generator_family(store: Store) -> str | None:
    """Of the generators that drew it. Patches that were tiled from files do not say."""
    return store.part_metadata(store.view().entries[0]).get("model")


def _generator_lineage(synthetic: View) -> Lineage:
    return synthetic.where(lambda entry: entry.synthetic).inherited


def _copy_search_scope(real: View, synthetic: View, received: bool) -> SearchedImages:
    """`received` decides for a set that does not record what its generators saw."""
    seen = _generator_lineage(synthetic).sources
    if not seen:
        return "other images" if received else "presumed training images"
    return "training images" if seen <= real.lineage.sources else "other images"


def _require_comparable(synthetic: View, labels: ViewsByLabel, real: RealPatches) -> None:
    raise_if_problems(oversized_problems(synthetic), synthetic.path)
    everyone = View.concat(list(real.training.values()))
    problems = _label_problems(labels, real, everyone)
    seen, given = _generator_lineage(synthetic), everyone.lineage
    if seen.anonymised().match(given) and not seen.sources <= given.sources:
        problems.append(
            f"{everyone.path} holds only some of the images that its generators saw, so copies would be missed; "
            "give --train the whole training store"
        )
    if any(entry.synthetic for view in (everyone, *real.held_out.values()) for entry in view.entries):
        problems.append("--train and --held-out must hold real patches only")
    widths = [view.patch_um for view in (synthetic, everyone, *real.held_out.values()) if view.patch_um]
    if widths and not is_same_scale(min(widths), max(widths)):
        problems.append(
            f"the stores' patches are from {min(widths)} to {max(widths)} µm wide; tile the real ones to match"
        )
    raise_if_problems(problems, synthetic.path)
    for view in real.held_out.values():
        if Lineage.union([given, seen]).match(view.lineage):
            raise LeakError(
                f"{view.path}: shares cases or images with {everyone.path}, or with what the generators saw. "
                "Hold cases out with `cohort split`."
            )


def _label_problems(labels: ViewsByLabel, real: RealPatches, everyone: View) -> list[str]:
    problems = []
    if foreign := [label for label in labels if label not in real.training]:
        problems.append(
            f"it has patches labelled {join_names(foreign)}, and {everyone.path} has only {', '.join(real.training)}; "
            "give --train a store with the same labels, or rename them in the set's table and tile that again"
        )
    for label in sorted(labels.keys() & real.training.keys()):
        if min(len(labels[label]), len(real.training[label])) < MIN_SET_SIZE:
            problems.append(f"{label} needs at least {MIN_SET_SIZE} synthetic and {MIN_SET_SIZE} training patches")
        elif len(everyone.by_case()) < 2 and len(real.held_out.get(label, ())) < MIN_SET_SIZE:
            problems.append(f"with one training case, nothing shows how near unseen {label} comes; give --held-out")
    return problems


def audit_synthetic(
    store: Path | str,
    train: Path | str,
    output: Path | str,
    *,
    held_out: Path | str | None = None,
    compare: InputPaths = (),
    received: bool = False,
    reporter: Reporter = SILENT,
) -> dict[str, Any]:
    """Measure a synthetic store against real patches, and record the verdict with it. Returns what audit.json holds.

    `compare` names more synthetic stores to show beside it. `received` says that the generators of a set
    without a lineage learned from other images than `train`.
    """
    stores = [_with_patches(path) for path in [Path(store), *as_paths(compare)]]
    everyone = _with_patches(train).view()
    training = _group_by_label(everyone, _label_speller({}))
    unseen = _group_by_label(Store.open(held_out).view(), _label_speller(training)) if held_out else {}
    sets: list[SyntheticSet] = []
    for opened in stores:
        labels = _group_by_label(opened.view(), _label_speller(training))
        _require_comparable(opened.view(), labels, RealPatches(training, unseen))
        name = _generator_family(opened) or opened.path.resolve().name
        if name in ("real", *(other.name for other in sets)):
            name = f"{name} ({opened.path})"
        sets.append(SyntheticSet(name, labels, _copy_search_scope(everyone, opened.view(), received)))
    real = RealPatches(training, {label: view for label, view in unseen.items() if len(view) >= MIN_SET_SIZE})
    encoder = find_audit_encoder()
    with open_publisher(Path(output), "audit", (FIGURES, SHEET, PAIRS, PAGE), reporter) as publisher:
        stage = publisher.stage
        with publisher.reporter.track("Auditing") as update:
            audit = _audit(stage, sets, real, encoder, default_device(), update)
        notes = _record(stores[0], audit)
        for other, compared in zip(stores[1:], sets[1:], strict=True):
            with suppress(OSError):  # the report still shows them
                record_compared_copies(other, compared.name, audit)
        for line in [*_summary(audit), *notes]:
            publisher.reporter.say(line)
        shown = {"name": sets[0].name, "audit": audit.labels, "held_out": real.held_out, "notes": notes}
        render_page("audit.html", stage / PAGE, **shown, **embed_audit_pictures(stage))
        publisher.publish(lineage=everyone.lineage)
    return audit.model_dump(mode="json")


def embed_audit_pictures(folder: Path) -> dict[str, str]:
    return {Path(name).stem: image_data_url(Image.open(folder / name), "jpeg") for name in (SHEET, PAIRS)}


def _with_patches(path: Path | str) -> Store:
    store = Store.open(path)
    store.require_patches()
    return store


def _record(store: Store, audit: Audit) -> list[str]:
    """Returns what the user should know besides the figures."""
    notes = [audit.caveat] if audit.caveat else []
    earlier = verdict_of(store)
    if earlier.failed and not AuditVerdict(audits=[audit]).failed:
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
    folder: Path,
    sets: Sequence[SyntheticSet],
    real: RealPatches,
    encoder: Backbone,
    device: str,
    update: ProgressCallback,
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
    write_contact_sheet(folder / SHEET, rows, side)
    write_nearest_pairs(folder / PAIRS, pairs)
    return audit


FLOPS_PER_PAIR = 290_000  # of a synthetic and a real patch, in the search for copies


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
    """A study's audit reads training cases only. `Audit.from_artifact` reads its artifact.

    `labels` places a received set's labels among the classes of `cases`; those that it omits are left out.
    """
    digests = {label: hash_case_ids(found) for label, found in cases.items()}
    job = AuditJob(cases=digests, encoder=encoder.settings, labels=labels)
    return Task(name, AUDIT_STEP, job, {"synthetic": synthetic, "store": store}, 0, encoder.files)


def _audit_fold(context: TaskContext, job: AuditJob) -> TaskResult:
    training = {label: open_view(context.inputs["store"], cases) for label, cases in job.cases.items()}
    synthetic = Store.from_artifact(context.inputs["synthetic"])
    placed = {canonical_name(label): name for label, name in (job.labels or {name: name for name in training}).items()}
    labels = _group_by_label(synthetic.view(), lambda label: placed.get(canonical_name(label)))
    if scarce := [name for name in training if len(labels.get(name, ())) < MIN_SET_SIZE]:
        raise InputError(
            f"{synthetic.path}: needs at least {MIN_SET_SIZE} patches of {', '.join(scarce)} to be audited."
        )
    searched = _copy_search_scope(View.concat(list(training.values())), synthetic.view(), received=True)
    sets = [SyntheticSet(_generator_family(synthetic) or "received", labels, searched)]
    encoder = Backbone(job.encoder, context.files.get("weights"))
    audit = _audit(context.folder, sets, RealPatches(training, {}), encoder, context.device, context.update)
    with suppress(OSError):  # a received store may be read-only; the study still has this artifact
        record_audit(synthetic, audit)
    return TaskResult(synthetic.view().lineage, audit.model_dump(mode="json"))


def _audit_cost(task: Task, job: AuditJob, costs: CostModel) -> Cost:
    """Return the cost of encoding a sample of each set, and of comparing every pair in the search for copies."""
    real_sizes = [costs.count_patches(cases) for cases in job.cases.values()]
    synthetic_sizes = [costs.synthetic_patches // len(job.cases)] * len(job.cases)
    encoded = sum(min(MAX_ENCODED_PATCHES, size) for size in real_sizes + synthetic_sizes)
    encoder = replace(job.encoder.encoder, size=audit_input_px(costs.synthetic_px))
    pairs = (costs.synthetic_patches + MAX_ENCODED_PATCHES * len(job.cases)) * sum(real_sizes)
    return Cost(seconds=encoded * costs.forward_seconds(encoder) + pairs * FLOPS_PER_PAIR * costs.flop_seconds())


AUDIT_STEP = Step("audit", _audit_fold, version=4, cost=_audit_cost)
