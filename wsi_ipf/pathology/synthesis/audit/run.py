"""Auditing a synthetic store: on its own, or as a task of a study."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from gan.quality import MIN_SET
from wsi_ipf.core.digests import folded
from wsi_ipf.core.errors import LeakError, refuse
from wsi_ipf.core.files import write_json
from wsi_ipf.core.progress import SILENT, Reporter, Update
from wsi_ipf.core.settings import Settings
from wsi_ipf.experiment.backbones import Backbone, BackboneSettings
from wsi_ipf.experiment.pages import embedded, render
from wsi_ipf.experiment.publishing import publishing
from wsi_ipf.pathology.cohort.inputs import Paths, as_paths
from wsi_ipf.pathology.store import Store, View
from wsi_ipf.pathology.store.selection import digests_of, view_of
from wsi_ipf.pathology.store.views import same_scale
from wsi_ipf.pathology.synthesis.audit.measure import Auditor, find_encoder
from wsi_ipf.pathology.synthesis.audit.pictures import write_pairs, write_sheet
from wsi_ipf.pathology.synthesis.generators import UNLABELLED
from wsi_ipf.workflow.artifacts import Artifact
from wsi_ipf.workflow.devices import default_device
from wsi_ipf.workflow.lineage import Lineage
from wsi_ipf.workflow.tasks import Context, Outcome, Step, Task

FIGURES, SHEET, PAIRS, PAGE = "audit.json", "sheet.png", "pairs.png", "report.html"
ByLabel = Mapping[str, View]


def audit_synthetic(
    store: Path | str,
    train: Path | str,
    output: Path | str,
    *,
    held_out: Path | str | None = None,
    compare: Paths = (),
    reporter: Reporter = SILENT,
) -> dict[str, Any]:
    """Measure a synthetic store against the store that trained its generators. Returns what audit.json holds.

    `compare` names more synthetic stores to show beside it.
    """
    output, real = Path(output), Store.open(train).view()
    training = _by_label(real, {})
    unseen = _by_label(Store.open(held_out).view(), training) if held_out else {}
    sets: dict[str, ByLabel] = {}
    for path in [Path(store), *as_paths(compare)]:
        opened = Store.open(path)
        labelled = _by_label(opened.view(), training)
        _require_comparable(opened.view(), labelled, real, training, unseen)
        model = opened.facts(opened.view().entries[0]).get("model", path.resolve().name)
        sets[f"{model} ({path})" if model in (*sets, "real") else model] = labelled
    encoder = find_encoder()
    unseen = {label: view for label, view in unseen.items() if len(view) >= MIN_SET}
    with publishing(output, "audit", (FIGURES, SHEET, PAIRS, PAGE), reporter) as publisher:
        stage = publisher.stage
        with publisher.reporter.working("Auditing") as update:
            figures = _audit(stage, sets, training, unseen, encoder, default_device(), update)
        render("audit.html", stage / PAGE, name=next(iter(sets)), audit=figures, held_out=unseen, **pictures(stage))
        publisher.publish(lineage=real.lineage)
    return figures


def pictures(folder: Path) -> dict[str, str]:
    return {Path(name).stem: embedded(Image.open(folder / name), "jpeg") for name in (SHEET, PAIRS)}


def _by_label(view: View, spelling: ByLabel) -> dict[str, View]:
    known, entries = {folded(label): label for label in spelling}, defaultdict(set)
    for entry in view.entries:
        label = entry.label or UNLABELLED
        entries[known.get(folded(label), label)].add(entry.label)
    return {label: view.where(lambda e, found=found: e.label in found) for label, found in sorted(entries.items())}  # type: ignore[misc]


def _require_comparable(drawn: View, labelled: ByLabel, real: View, training: ByLabel, unseen: ByLabel) -> None:
    problems = [] if labelled else ["it has no patches"]
    for label, view in labelled.items():
        if label not in training:
            problems.append(f"{real.path} has no label {label}, only {', '.join(training)}; give the training store")
        elif min(len(view), len(training[label])) < MIN_SET:
            problems.append(f"{label} needs at least {MIN_SET} synthetic and {MIN_SET} training patches")
        elif len(real.by_case()) < 2 and len(unseen.get(label, ())) < MIN_SET:
            problems.append(f"with one training case, nothing shows how near unseen {label} comes; give --held-out")
    shaped_by = drawn.where(lambda entry: entry.synthetic).inherited
    if not shaped_by.sources <= real.lineage.sources:
        problems.append(
            f"its generators saw images that {real.path} lacks, whose copies would be missed; give --train all"
        )
    if any(entry.synthetic for view in (real, *unseen.values()) for entry in view.entries):
        problems.append("--train and --held-out must hold real patches only")
    widths = [view.patch_um for view in (drawn, real, *unseen.values()) if view.patch_um]
    if widths and not same_scale(min(widths), max(widths)):
        problems.append(f"the stores' patches are from {min(widths)} to {max(widths)} µm wide; use one scale")
    refuse(problems, drawn.path)
    for view in unseen.values():
        if Lineage.union([real.lineage, shaped_by]).match(view.lineage):
            raise LeakError(
                f"{view.path}: shares cases or images with {real.path}. Hold cases out with `cohort split`."
            )


def _audit(
    folder: Path,
    sets: Mapping[str, ByLabel],
    training: ByLabel,
    held_out: ByLabel,
    encoder: Backbone,
    device: str,
    update: Update,
) -> dict[str, Any]:
    """The first set is the one audited; the others' figures go under `compared`."""
    (_, audited), *others = sets.items()
    side = min(view.size for views in (training, held_out, *sets.values()) for view in views.values())
    auditor = Auditor(training, held_out, side, encoder, device)
    figures, pairs, rows = {}, {}, {}
    for done, (label, view) in enumerate(audited.items()):
        update(done, len(audited))
        figures[label], pairs[label] = auditor.audit(label, view)
        figures[label]["compared"] = {name: auditor.audit(label, of[label])[0] for name, of in others if label in of}
        rows[label] = {"real": training[label]} | {name: of[label] for name, of in sets.items() if label in of}
    write_json(folder / FIGURES, figures)
    write_sheet(folder / SHEET, rows, side)
    write_pairs(folder / PAIRS, pairs)
    return figures


class AuditJob(Settings):
    cases: Mapping[str, tuple[str, ...]]  # for each class, the digests of its training cases
    encoder: BackboneSettings


def audit_task(
    name: str, synthetic: Task, store: Artifact, cases: Mapping[str, Sequence[str]], encoder: Backbone
) -> Task:
    """A study's audit reads training cases only."""
    job = AuditJob(cases={label: digests_of(found) for label, found in cases.items()}, encoder=encoder.settings)
    return Task(name, AUDIT, job, {"synthetic": synthetic, "store": store}, 0, encoder.files)


def _audit_fold(context: Context, job: AuditJob) -> Outcome:
    training = {label: view_of(context.inputs["store"], cases) for label, cases in job.cases.items()}
    synthetic = Store.of(context.inputs["synthetic"])
    sets = {synthetic.facts(synthetic.entries[0])["model"]: _by_label(synthetic.view(), training)}
    encoder = Backbone(job.encoder, context.files.get("weights"))
    figures = _audit(context.folder, sets, training, {}, encoder, context.device, context.update)
    return Outcome(synthetic.view().lineage, figures)


AUDIT = Step("audit", _audit_fold, version=1)
