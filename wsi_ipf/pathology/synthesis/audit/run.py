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
from wsi_ipf.core.names import canonical_name, join_names
from wsi_ipf.core.progress import SILENT, ProgressCallback, Reporter
from wsi_ipf.core.settings import Settings
from wsi_ipf.experiment.backbones import Backbone, BackboneSettings
from wsi_ipf.experiment.pages import image_data_url, render_page
from wsi_ipf.experiment.publisher import open_publisher
from wsi_ipf.experiment.results import REPORT_HTML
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

AUDIT_JSON = "audit.json"
SHEET_PNG = "sheet.png"
PAIRS_PNG = "pairs.png"

RESULT_NAMES = (AUDIT_JSON, SHEET_PNG, PAIRS_PNG, REPORT_HTML)

FLOPS_PER_PAIR = 290_000  # of a synthetic and a real patch, in the search for copies


class RealPatches(NamedTuple):
    """The real patches that synthetic ones are measured against."""

    training: ViewsByLabel
    held_out: ViewsByLabel


class SyntheticSet(NamedTuple):
    """A synthetic store in an audit."""

    name: str  # in the report
    views: ViewsByLabel
    searched: SearchedImages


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
    """Measure a synthetic store against real patches, write a report, and record the verdict with the store.

    Args:
        store: The folder of the synthetic store.
        train: The store of real patches that its generators learned from.
        output: The folder for the report, its pictures and audit.json.
        held_out: A store of other cases' real patches, which show how near unseen tissue comes. Without it, half of
            the training cases are measured against the other half.
        compare: More synthetic stores to show beside the first.
        received: Whether the generators of a set without a lineage learned from other images than `train`.
        reporter: Where progress and the summary are shown.

    Returns:
        What audit.json holds: each label's metrics, with `passed` and `failures`. A failed audit raises nothing.

    Raises:
        InputError: The stores cannot be compared, as when their labels or scales differ.
        LeakError: `held_out` shares cases or images with `train`, or with what the generators saw.

    Example:
        >>> audit_synthetic("synthetic", "store", "audit")["IPF"]["passed"]
        True
    """
    stores = [_open_nonempty_store(path) for path in [Path(store), *as_paths(compare)]]
    all_training = _open_nonempty_store(train).view()
    training = _group_by_label(all_training, lambda label: label)
    held_out_views = _group_like(Store.open(held_out).view(), training) if held_out else {}
    sets = _prepare_sets(stores, RealPatches(training, held_out_views), all_training, received=received)
    large_enough = {label: view for label, view in held_out_views.items() if len(view) >= MIN_SET_SIZE}
    real = RealPatches(training, large_enough)
    encoder = find_audit_encoder()
    with open_publisher(Path(output), "audit", RESULT_NAMES, reporter) as publisher:
        with publisher.reporter.track("Auditing") as progress:
            audit = _run_audit(publisher.stage, sets, real, encoder, default_device(), progress)
        notes = _record_verdict(stores[0], audit)
        for compared_store, compared_set in zip(stores[1:], sets[1:], strict=True):
            with suppress(OSError):  # the report still shows the copies
                record_compared_copies(compared_store, compared_set.name, audit)
        for line in [*_summary_lines(audit), *notes]:
            publisher.reporter.say(line)
        render_page(
            "audit.html",
            publisher.stage / REPORT_HTML,
            name=sets[0].name,
            audit=audit.labels,
            held_out=real.held_out,
            notes=notes,
            **embed_audit_pictures(publisher.stage),
        )
        publisher.publish(lineage=all_training.lineage)
    return audit.model_dump(mode="json")


def embed_audit_pictures(folder: Path) -> dict[str, str]:
    """Return the pictures in an audit's folder as data URLs, under the keys `sheet` and `pairs`."""
    return {Path(name).stem: image_data_url(Image.open(folder / name), "jpeg") for name in (SHEET_PNG, PAIRS_PNG)}


def _run_audit(
    folder: Path,
    sets: Sequence[SyntheticSet],
    real: RealPatches,
    encoder: Backbone,
    device: str,
    progress: ProgressCallback,
) -> Audit:
    """Audit the first set, and write audit.json and the pictures. The other sets' metrics go under `compared`."""
    audited, *others = sets
    all_views = [real.training, real.held_out, *(synthetic.views for synthetic in sets)]
    side = min(view.size for views in all_views for view in views.values())
    auditor = Auditor(real.training, real.held_out, side, encoder, device)
    metrics_by_label = {}
    pairs_by_label = {}
    sheet_views = {}
    for done, (label, view) in enumerate(audited.views.items()):
        progress(done, len(audited.views))
        metrics, pairs_by_label[label] = auditor.audit(label, view, audited.searched)
        sheet_views[label] = {"real": real.training[label], audited.name: view}
        compared = {}
        for other in others:
            if label in other.views:
                compared[other.name], _ = auditor.audit(label, other.views[label], other.searched)
                sheet_views[label][other.name] = other.views[label]
        metrics_by_label[label] = metrics.model_copy(update={"compared": compared})
    audit = Audit(metrics_by_label)
    write_json(folder / AUDIT_JSON, audit.model_dump(mode="json"))
    write_contact_sheet(folder / SHEET_PNG, sheet_views, side)
    write_nearest_pairs(folder / PAIRS_PNG, pairs_by_label)
    return audit


def _record_verdict(store: Store, audit: Audit) -> list[str]:
    """Record the audit with the store, and return what the user should know besides the metrics."""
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


def _summary_lines(audit: Audit) -> list[str]:
    """Return a line for each label, with its main metrics and its outcome."""
    lines = []
    for label, metrics in audit.labels.items():
        if metrics.failures:
            outcome = f"Failed: {'; '.join(metrics.failures)}."
        elif metrics.passed:
            outcome = "Passed."
        else:
            outcome = "Likeness is within the limits."
        source = " from your own patches" if metrics.searched == "other images" else ""
        lines.append(
            f"{label}: kernel distance {metrics.kernel_distance:.2f}, precision {metrics.precision:.2f}, "
            f"recall {metrics.recall:.2f}, copied {metrics.copied:.1%}{source}. {outcome}"
        )
    return lines


def _open_nonempty_store(path: Path | str) -> Store:
    store = Store.open(path)
    store.require_patches()
    return store


def _prepare_sets(
    stores: Sequence[Store], real: RealPatches, all_training: View, *, received: bool
) -> list[SyntheticSet]:
    """Check that each store can be compared with the real patches, and give each a distinct name."""
    sets: list[SyntheticSet] = []
    for store in stores:
        view = store.view()
        views = _group_like(view, real.training)
        _require_comparable(view, views, real)
        name = _generator_family(store) or store.path.resolve().name
        if name in ("real", *(other.name for other in sets)):
            name = f"{name} ({store.path})"
        sets.append(SyntheticSet(name, views, _copy_search_scope(all_training, view, received=received)))
    return sets


def _group_by_label(view: View, group_name: Callable[[str], str | None]) -> dict[str, View]:
    """Split a view by the name that `group_name` gives each label. A label that gets no name is left out."""
    labels_by_group = defaultdict(set)
    for label in {entry.label for entry in view.entries}:
        name = group_name(label or UNLABELLED)
        if name:
            labels_by_group[name].add(label)

    def select(labels: set[str]) -> View:
        return view.where(lambda entry: entry.label in labels)

    return {name: select(labels) for name, labels in sorted(labels_by_group.items())}


def _group_like(view: View, training: ViewsByLabel) -> dict[str, View]:
    """Split a view by label, spelling each label as the training patches do."""
    spellings = {canonical_name(label): label for label in training}
    return _group_by_label(view, lambda label: spellings.get(canonical_name(label), label))


def _generator_family(store: Store) -> str | None:
    """Return the family of the store's generators, or None for patches that were tiled from files."""
    return store.part_metadata(store.view().entries[0]).get("model")


def _generator_lineage(synthetic: View) -> Lineage:
    """Return the lineage of what the generators of these patches saw."""
    return synthetic.where(lambda entry: entry.synthetic).inherited


def _copy_search_scope(real: View, synthetic: View, *, received: bool) -> SearchedImages:
    """Return whether the real patches are those that the generators saw. `received` decides if that is unrecorded."""
    seen = _generator_lineage(synthetic).sources
    if not seen:
        return "other images" if received else "presumed training images"
    return "training images" if seen <= real.lineage.sources else "other images"


def _require_comparable(synthetic: View, synthetic_by_label: ViewsByLabel, real: RealPatches) -> None:
    """Raise `InputError` if comparing these sets would mislead, or `LeakError` if the held-out patches are not."""
    raise_if_problems(oversized_problems(synthetic), synthetic.path)
    all_training = View.concat(list(real.training.values()))
    real_views = [all_training, *real.held_out.values()]
    problems = _label_problems(synthetic_by_label, real, all_training)
    seen = _generator_lineage(synthetic)
    training_lineage = all_training.lineage
    if seen.anonymised().match(training_lineage) and not seen.sources <= training_lineage.sources:
        problems.append(
            f"{all_training.path} holds only some of the images that its generators saw, so copies would be missed; "
            "give --train the whole training store"
        )
    if any(entry.synthetic for view in real_views for entry in view.entries):
        problems.append("--train and --held-out must hold real patches only")
    widths = [view.patch_um for view in (synthetic, *real_views) if view.patch_um]
    if widths and not is_same_scale(min(widths), max(widths)):
        problems.append(
            f"the stores' patches are from {min(widths)} to {max(widths)} µm wide; tile the real ones to match"
        )
    raise_if_problems(problems, synthetic.path)
    for view in real.held_out.values():
        if Lineage.union([training_lineage, seen]).match(view.lineage):
            raise LeakError(
                f"{view.path}: shares cases or images with {all_training.path}, or with what the generators saw. "
                "Hold cases out with `cohort split`."
            )


def _label_problems(synthetic: ViewsByLabel, real: RealPatches, all_training: View) -> list[str]:
    """Return a problem for the labels that the training patches lack, and for each label with too few patches."""
    problems = []
    unknown = [label for label in synthetic if label not in real.training]
    if unknown:
        problems.append(
            f"it has patches labelled {join_names(unknown)}, "
            f"and {all_training.path} has only {', '.join(real.training)}; "
            "give --train a store with the same labels, or rename them in the set's table and tile that again"
        )
    for label in sorted(synthetic.keys() & real.training.keys()):
        if min(len(synthetic[label]), len(real.training[label])) < MIN_SET_SIZE:
            problems.append(f"{label} needs at least {MIN_SET_SIZE} synthetic and {MIN_SET_SIZE} training patches")
        elif len(all_training.by_case()) < 2 and len(real.held_out.get(label, ())) < MIN_SET_SIZE:
            problems.append(f"with one training case, nothing shows how near unseen {label} comes; give --held-out")
    return problems


class AuditJob(Settings):
    """The settings of a study's audit task."""

    cases: Mapping[str, tuple[str, ...]]  # the digests of each class's training cases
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
    """Return the task that audits a synthetic set within a study. `Audit.from_artifact` reads its result.

    Args:
        name: The task's name.
        synthetic: The synthetic store, or the task that writes it.
        store: The study's store of real patches.
        cases: The training cases of each class. The audit reads no others.
        encoder: The network that `find_audit_encoder` returned.
        labels: The class of each label of a received set. Labels that it omits are left out.
    """
    digests = {label: hash_case_ids(class_cases) for label, class_cases in cases.items()}
    job = AuditJob(cases=digests, encoder=encoder.settings, labels=labels)
    return Task(name, AUDIT_STEP, job, {"synthetic": synthetic, "store": store}, 0, encoder.files)


def _audit_fold(context: TaskContext, job: AuditJob) -> TaskResult:
    """Audit a synthetic store against one fold's training cases."""
    training = {label: open_view(context.inputs["store"], cases) for label, cases in job.cases.items()}
    synthetic = Store.from_artifact(context.inputs["synthetic"])
    labels = job.labels or {name: name for name in training}
    class_of_label = {canonical_name(label): name for label, name in labels.items()}
    views = _group_by_label(synthetic.view(), lambda label: class_of_label.get(canonical_name(label)))
    scarce = [name for name in training if len(views.get(name, ())) < MIN_SET_SIZE]
    if scarce:
        raise InputError(
            f"{synthetic.path}: needs at least {MIN_SET_SIZE} patches of {', '.join(scarce)} to be audited."
        )
    all_training = View.concat(list(training.values()))
    searched = _copy_search_scope(all_training, synthetic.view(), received=True)
    sets = [SyntheticSet(_generator_family(synthetic) or "received", views, searched)]
    encoder = Backbone(job.encoder, context.files.get("weights"))
    real = RealPatches(training, held_out={})
    audit = _run_audit(context.folder, sets, real, encoder, context.device, context.progress)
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
