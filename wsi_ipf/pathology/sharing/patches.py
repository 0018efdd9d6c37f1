"""Export a store as PNG files, with their lineage, a cohort table and a datasheet."""

import io
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path
from random import Random
from typing import Any, Literal, Self

from PIL import Image, PngImagePlugin

from wsi_ipf.core.digests import digest
from wsi_ipf.core.files import fit_file_name, write_json
from wsi_ipf.core.progress import ProgressCallback, Reporter, pluralise
from wsi_ipf.core.tables import write_csv
from wsi_ipf.core.threads import ThreadPool
from wsi_ipf.experiment.pages import render_page
from wsi_ipf.pathology.sharing.folder import (
    ExportDetails,
    count_exported_files,
    is_export_finished,
    open_export_folder,
    require_no_copies,
)
from wsi_ipf.pathology.sharing.layouts import (
    LAYOUTS,
    UNLABELLED,
    ExportedPatch,
    PatchFile,
    class_folder_names,
    exported_class_names,
)
from wsi_ipf.pathology.store import Entry, Store, View
from wsi_ipf.pathology.store.audits import Audit, AuditStanding
from wsi_ipf.pathology.store.cases import count_patients_behind
from wsi_ipf.pathology.store.index import PatchRow, lineage_name
from wsi_ipf.pathology.store.sidecar import (
    SYNTHETIC_PNG_TAG,
    ExportSidecar,
    PatchOrigin,
    PatchSelection,
    synthetic_entry_name,
)
from wsi_ipf.pathology.synthesis.verdicts import (
    AuditVerdict,
    find_generators,
    generator_verdict,
    verdict_of,
)
from wsi_ipf.workflow.artifacts import Record, package_versions, write_manifest
from wsi_ipf.workflow.lineage import Lineage

DATASHEET_PAGE = "datasheet.html"
DATASHEET_JSON = "datasheet.json"
COHORT_TABLE = "cohort.csv"


class ClassCounts(Record):
    """The numbers of real and of synthetic patches in one class."""

    name: str
    folder: str | None  # in the imagefolder format
    real: int
    synthetic: int
    patients: int | None = None  # behind the synthetic patches, if that is known


class Datasheet(Record):
    """The description that goes with exported patches. It names no case and no path."""

    content: Literal["real", "synthetic"]  # a mix counts as real
    format: str
    size_px: int
    patch_um: list[float | None]  # each width that occurs; None is unknown
    classes: list[ClassCounts]  # in the order of their class indices in shards
    real_cases: int
    settings: dict[str, Any]
    audit: AuditStanding
    verdict: str
    audits: Sequence[Audit]

    @classmethod
    def from_store(cls, store: Store, patches: Sequence[ExportedPatch], format: str, verdict: AuditVerdict) -> Self:
        """Describe an export of all of a store's patches in a format, with the verdict of their audits."""
        view = store.view()
        names = exported_class_names(patches)
        counts = Counter(view.per_patch(lambda entry: (entry.label or UNLABELLED, entry.synthetic)))
        folders = class_folder_names(names) if format == "imagefolder" else {}
        real_cases = len(view.where(lambda entry: not entry.synthetic).by_case())
        classes = []
        for name in names:
            class_counts = ClassCounts(
                name=name,
                folder=folders.get(name),
                real=counts[name, False],
                synthetic=counts[name, True],
                patients=count_patients_behind(_synthetic_patches_of(view, name)),
            )
            classes.append(class_counts)
        return cls(
            content="real" if real_cases else "synthetic",
            format=format,
            size_px=store.size,
            patch_um=list(dict.fromkeys(entry.patch_um for entry in view.entries)),
            classes=classes,
            real_cases=real_cases,
            settings=_collect_settings(store),
            audit=verdict.standing,
            verdict=verdict.sentence,
            audits=verdict.audits,
        )

    @property
    def notices(self) -> list[str]:
        """The sentences that the sender and the receiver should both read first."""
        if self.content == "synthetic":
            return ["These patches are synthetic. The export names no case.", self.verdict]
        real = (
            f"This export holds real patches of {pluralise(self.real_cases, 'case')}, with their ids and the names of "
            "their images. Share it only where patients' data may go."
        )
        if any(counts.synthetic for counts in self.classes):
            return [f"The set mixes real and synthetic patches, so it counts as real. {real}", self.verdict]
        return [real, self.verdict] if self.audits else [real]

    def write(self, folder: Path) -> None:
        """Write the datasheet into a folder, as JSON and as a page."""
        write_json(folder / DATASHEET_JSON, self.model_dump(mode="json"))
        render_page("datasheet.html", folder / DATASHEET_PAGE, sheet=self, versions=package_versions())


def _synthetic_patches_of(view: View, label: str) -> View:
    return view.where(lambda entry: entry.synthetic and (entry.label or UNLABELLED) == label)


def _collect_settings(store: Store) -> dict[str, Any]:
    """Return the settings with which the patches were made, as far as the store knows them."""
    entries = store.view().entries
    settings: dict[str, Any] = {}
    if any(entry.kind == "slide" for entry in entries):
        settings["tiling"] = store.tiling.model_dump(mode="json")
    if generated := [entry for entry in entries if entry.kind == "generated"]:
        metadata_by_label = {entry.label: store.part_metadata(entry) for entry in generated}
        settings["generators"] = {
            label: metadata.get("generator", {"model": metadata["model"], "resolution": store.size})
            for label, metadata in metadata_by_label.items()
        }
        if store.artifact and "per_class" in store.artifact.settings:
            settings["sampling"] = dict(store.artifact.settings)
    return settings


def export_patches(store: Store, output: Path, format: str, reporter: Reporter) -> Path:
    """Write a store's patches to `output` in one of `LAYOUTS`, and return the cohort table that lists them."""
    view = store.view()
    layout = LAYOUTS[format]
    verdict = verdict_of(store)
    view.require_pixels()
    _check_audits(store, verdict)
    patches = list(_list_patches(store))
    files = list(map(PatchFile, patches, layout.paths(patches)))
    sidecar = _build_sidecar(store, files)
    datasheet = Datasheet.from_store(store, patches, format, verdict)
    sidecar.audits = list(verdict.audits)
    # The store's key is not used, because it is made from case ids and from digests that the export shows.
    # The patients' numbers stay out of it, so that the exports of earlier releases stay finished.
    described = datasheet.model_dump(exclude={"classes": {"__all__": {"patients"}}})
    key = digest("export", files, sidecar.patches, [origin.to_json() for origin in sidecar.origins], described)
    if is_export_finished(output, key, reporter):
        return output / COHORT_TABLE

    order = Random(0).sample(files, len(files)) if layout.shuffled else files
    with open_export_folder(output, key, reporter) as (folder, log):
        with log.track(f"Writing {pluralise(len(files), 'patch')}") as progress:
            layout.write(folder, order, _encode_pngs(view, order, progress))
        sidecar.write(folder)
        rows = (
            (*row._replace(case=patch.case, label=patch.label, slide=patch.image), path)
            for (patch, path), row in zip(files, view.rows(), strict=True)
        )
        write_csv(folder / COHORT_TABLE, (*PatchRow._fields, "path"), rows)
        datasheet.write(folder)
        for sentence in datasheet.notices:
            log.say(sentence)
        lineage = Lineage.union([*sidecar.lineages.values(), _real_lineage(view)])
        details = ExportDetails(exported_files=count_exported_files(folder)).model_dump()
        write_manifest(folder, "export", key, {"format": format}, lineage, details)
    return output / COHORT_TABLE


def _check_audits(store: Store, verdict: AuditVerdict) -> None:
    """Refuse a set that copies patients, and one that was never searched though its generator is known to copy."""
    require_no_copies(store.path, verdict, found_in="it")
    if any(metrics.searched != "other images" for audit in verdict.audits for metrics in audit.labels.values()):
        return
    for generator in find_generators(store):
        require_no_copies(
            store.path,
            generator_verdict(generator),
            found_in=f"another sample of {generator.path}",
            remedy="Audit this set against the generator's training store first.",
        )


def _list_patches(store: Store) -> Iterator[ExportedPatch]:
    """Yield the store's patches. Synthetic ones are renamed, as a user may have tiled them under a patient's id."""
    entries = store.view().entries
    indices = count()
    labels = dict.fromkeys(entry.label for entry in entries if entry.synthetic)
    sets = {label: (synthetic_entry_name(place, label), count()) for place, label in enumerate(labels, 1)}
    for entry in entries:
        for x, y in zip(store.column(entry, "x"), store.column(entry, "y"), strict=True):
            if entry.synthetic:
                name, drawn = sets[entry.label]
                yield ExportedPatch(next(indices), name, entry.label, name, f"{name}/{next(drawn):06d}")
            else:
                name = fit_file_name(entry.name, spare_bytes=len(".png"))
                stem = f"{name}/{x}_{y}" if entry.kind == "slide" else f"patches/{name}"
                yield ExportedPatch(next(indices), entry.case, entry.label, entry.name, stem)


def _build_sidecar(store: Store, files: Sequence[PatchFile]) -> ExportSidecar:
    """Return the sidecar from which `tile` restores each patch's lineage and scale, by its path or its pixels."""
    sidecar = ExportSidecar({}, [], {})
    remaining_files = iter(files)
    indices: dict[PatchOrigin, int] = {}
    anonymous = {name: lineage.anonymised() for name, lineage in store.inherited.items()}
    # A lineage's name is its digest, which would confirm a guess at the ids that were taken out of it.
    renamed = {name: lineage_name(lineage) for name, lineage in anonymous.items()}
    for entry in store.view().entries:
        if entry.synthetic and entry.inherited:
            lineage = anonymous[entry.inherited]
            name = renamed[entry.inherited]
        else:
            lineage = _entry_lineage(store, entry)
            name = lineage_name(lineage)
        sidecar.lineages[name] = lineage
        origin = PatchOrigin(name, entry.synthetic, entry.patch_um, entry.in_regions, entry.patients)
        index = indices.setdefault(origin, len(indices))
        for pixel_digest in store.column(entry, "digest"):
            sidecar.patches |= {next(remaining_files).path.removesuffix(".png"): index, pixel_digest: index}
    sidecar.origins = list(indices)
    if any(entry.is_exported or (entry.kind == "slide" and not entry.synthetic) for entry in store.entries):
        sidecar.selection = PatchSelection.model_validate(store.tiling.model_dump())
    return sidecar


def _entry_lineage(store: Store, entry: Entry) -> Lineage:
    """Return an image's lineage without its patches' digests, which the PNG files' pixels give anyway."""
    return replace(View(store, [entry]).lineage, patches=frozenset())


def _real_lineage(view: View) -> Lineage:
    return view.where(lambda entry: not entry.synthetic).lineage


def _encode_pngs(view: View, files: Sequence[PatchFile], progress: ProgressCallback) -> Iterator[bytes]:
    """Yield each file's content, encoded on several threads. A synthetic patch is tagged as such."""
    read = view.reader()
    synthetic = view.per_patch(lambda entry: entry.synthetic)

    def encode(index: int) -> bytes:
        text = PngImagePlugin.PngInfo()
        content = io.BytesIO()
        if synthetic[index]:
            text.add_text(*SYNTHETIC_PNG_TAG)
        Image.fromarray(read(index)).save(content, "png", pnginfo=text, compress_level=1)
        return content.getvalue()

    with ThreadPool() as workers:
        for done, content in enumerate(workers.imap(encode, [patch.number for patch, _ in files])):
            progress(done, len(files))
            yield content
