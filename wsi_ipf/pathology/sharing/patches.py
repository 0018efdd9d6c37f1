"""A store as PNG files, with their lineage, a cohort table and a datasheet."""

import io
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from itertools import count
from pathlib import Path
from random import Random

from PIL import Image, PngImagePlugin

from wsi_ipf.core.digests import digest
from wsi_ipf.core.errors import InputError
from wsi_ipf.core.file_names import file_name
from wsi_ipf.core.progress import Reporter, Update, counted
from wsi_ipf.core.tables import write_csv
from wsi_ipf.core.threads import Workers
from wsi_ipf.pathology.sharing.datasheet import Datasheet
from wsi_ipf.pathology.sharing.folder import Exported, count_files, exporting, is_exported
from wsi_ipf.pathology.sharing.layouts import LAYOUTS, Listed, Placed
from wsi_ipf.pathology.store import Entry, Store, View
from wsi_ipf.pathology.store.audit_record import AuditVerdict
from wsi_ipf.pathology.store.index import TABLE_COLUMNS, lineage_name
from wsi_ipf.pathology.store.samples import generators_of
from wsi_ipf.pathology.store.sidecar import SYNTHETIC_MARK, Origin, Selection, Sidecar, synthetic_name
from wsi_ipf.pathology.store.verdicts import generator_verdict, proven_copies, verdict_of
from wsi_ipf.workflow.artifacts import write_manifest
from wsi_ipf.workflow.lineage import Lineage

TABLE = "cohort.csv"


def export_patches(store: Store, output: Path, format: str, reporter: Reporter) -> Path:
    """Returns the table."""
    view, layout, verdict = store.view(), LAYOUTS[format], verdict_of(store)
    view.require_pixels()
    _require_no_copies(store, verdict)
    patches = list(_listed(store))
    placed = list(map(Placed, patches, layout.paths(patches)))
    sidecar, datasheet = _sidecar(store, placed), Datasheet.of(store, patches, format, verdict)
    sidecar.audits = list(verdict.audits)
    # Not the store's key: that is made from case ids, and from digests that the export shows.
    key = digest("export", placed, sidecar.patches, list(map(asdict, sidecar.origins)), datasheet.model_dump())
    if is_exported(output, key, reporter):
        return output / TABLE

    order = Random(0).sample(placed, len(placed)) if layout.shuffled else placed
    with exporting(output, key, reporter) as (folder, log):
        with log.working(f"Writing {counted(len(placed), 'patch')}") as update:
            layout.write(folder, order, _encoded(view, order, update))
        sidecar.write(folder)
        rows = (
            (patch.case, patch.label, patch.image, *row[3:], path)
            for (patch, path), row in zip(placed, view.rows(), strict=True)
        )
        write_csv(folder / TABLE, (*TABLE_COLUMNS, "path"), rows)
        datasheet.write(folder)
        for sentence in datasheet.notices:
            log.say(sentence)
        lineage = Lineage.union([*sidecar.lineages.values(), _real_lineage(view)])
        details = Exported(exported_files=count_files(folder)).model_dump()
        write_manifest(folder, "export", key, {"format": format}, lineage, details)
    return output / TABLE


def _require_no_copies(store: Store, verdict: AuditVerdict) -> None:
    """Refuse a set that copies patients, and one that was never searched though its generator is known to copy."""
    if copies := proven_copies(verdict):
        raise InputError(
            f"{store.path}: cannot be exported, as an audit found copies of patients' tissue in it "
            f"({'; '.join(copies)}). Train a generator on more cases or for fewer images, and audit its sample."
        )
    if any(figures.searched != "other images" for audit in verdict.audits for figures in audit.labels.values()):
        return
    for generator in generators_of(store):
        if copies := proven_copies(generator_verdict(generator)):
            raise InputError(
                f"{store.path}: cannot be exported, as an audit found copies of patients' tissue in another sample of "
                f"{generator.path} ({'; '.join(copies)}). Audit this set against the generator's training store first."
            )


def _listed(store: Store) -> Iterator[Listed]:
    """Synthetic patches are named anew, as a user may have tiled them under a patient's id."""
    entries, numbers = store.view().entries, count()
    labels = dict.fromkeys(entry.label for entry in entries if entry.synthetic)
    sets = {label: (synthetic_name(place, label), count()) for place, label in enumerate(labels, 1)}
    for entry in entries:
        for x, y in zip(store.column(entry, "x"), store.column(entry, "y"), strict=True):
            if entry.synthetic:
                name, drawn = sets[entry.label]
                yield Listed(next(numbers), name, entry.label, name, f"{name}/{next(drawn):06d}")
            else:
                name = file_name(entry.name, spare_bytes=len(".png"))
                stem = f"{name}/{x}_{y}" if entry.kind == "slide" else f"patches/{name}"
                yield Listed(next(numbers), entry.case, entry.label, entry.name, stem)


def _sidecar(store: Store, placed: Sequence[Placed]) -> Sidecar:
    sidecar, upcoming = Sidecar({}, [], {}), iter(placed)
    numbers: dict[Origin, int] = {}
    anonymous = {name: lineage.anonymous() for name, lineage in store.inherited.items()}
    # A lineage's name is its digest, which would confirm a guess at the ids that were taken out of it.
    renamed = {name: lineage_name(lineage) for name, lineage in anonymous.items()}
    for entry in store.view().entries:
        if entry.synthetic and entry.inherited:
            name, lineage = renamed[entry.inherited], anonymous[entry.inherited]
        else:
            lineage = _own_lineage(store, entry)
            name = lineage_name(lineage)
        sidecar.lineages[name] = lineage
        number = numbers.setdefault(Origin(name, entry.synthetic, entry.patch_um, entry.in_regions), len(numbers))
        for pixel_digest in store.column(entry, "digest"):
            sidecar.patches |= {next(upcoming).path.removesuffix(".png"): number, pixel_digest: number}
    sidecar.origins = list(numbers)
    if any(entry.is_exported or (entry.kind == "slide" and not entry.synthetic) for entry in store.entries):
        sidecar.selection = Selection.model_validate(store.tiling.model_dump())
    return sidecar


def _own_lineage(store: Store, entry: Entry) -> Lineage:
    """A real patch's own digest is that of its PNG's pixels, so it needs no listing."""
    return replace(View(store, [entry]).lineage, patches=frozenset())


def _real_lineage(view: View) -> Lineage:
    return view.where(lambda entry: not entry.synthetic).lineage


def _encoded(view: View, placed: Sequence[Placed], update: Update) -> Iterator[bytes]:
    read, synthetic = view.reader(), view.per_patch(lambda entry: entry.synthetic)

    def encode(number: int) -> bytes:
        text, content = PngImagePlugin.PngInfo(), io.BytesIO()
        if synthetic[number]:
            text.add_text(*SYNTHETIC_MARK)
        Image.fromarray(read(number)).save(content, "png", pnginfo=text, compress_level=1)
        return content.getvalue()

    with Workers() as workers:
        for done, content in enumerate(workers.stream(encode, [patch.number for patch, _ in placed])):
            update(done, len(placed))
            yield content
