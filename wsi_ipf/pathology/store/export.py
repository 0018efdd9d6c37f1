"""A store as PNG files."""

from dataclasses import replace
from itertools import islice
from pathlib import Path

from PIL import Image, PngImagePlugin

from wsi_ipf.core.arrays import Pixels
from wsi_ipf.core.digests import digest, pixel_digest
from wsi_ipf.core.errors import InputError
from wsi_ipf.core.progress import SILENT, Reporter, counted
from wsi_ipf.core.tables import write_csv
from wsi_ipf.core.threads import Workers
from wsi_ipf.pathology.store.index import TABLE_COLUMNS, Entry, Store, lineage_name
from wsi_ipf.pathology.store.sidecar import SYNTHETIC_MARK, Origin, Sidecar
from wsi_ipf.pathology.store.verdicts import verdict_of
from wsi_ipf.pathology.store.views import View
from wsi_ipf.workflow.artifacts import write_manifest
from wsi_ipf.workflow.folders import building, is_finished


def export(store: Path | str, output: Path | str, *, reporter: Reporter = SILENT) -> Path:
    """Write every patch as a PNG file, with their lineage and a cohort table that lists them. Returns the table."""
    opened, output = Store.open(store), Path(output)
    view, key = opened.view(), digest("export", opened.key)
    if is_finished(output, key):
        if sum(1 for _ in output.glob("*/*.png")) < len(view):
            raise InputError(
                f"{output}: holds this export, but some of its files are gone. Delete it, or choose another -o."
            )
        reporter.say(f"{output} is already finished.")
        return output / "cohort.csv"
    sidecar = Sidecar({}, [], {}, list(verdict_of(opened).audits))
    origins: dict[Origin, int] = {}
    listed = []
    rows = view.rows()
    for entry in view.entries:
        number = origins.setdefault(_origin(opened, entry, sidecar), len(origins))
        for index, row in enumerate(islice(rows, entry.count)):
            stem = {"slide": f"{entry.name}/{row[3]}_{row[4]}", "generated": f"{entry.name}/{index:06d}"}
            listed.append((row, stem.get(entry.kind, f"patches/{entry.name}"), number, entry.synthetic))
    sidecar.origins = list(origins)

    with building(output, key) as folder, Workers() as workers:

        def save(job: tuple[tuple[object, str, int, bool], Pixels]) -> dict[str, int]:
            (_, stem, number, synthetic), pixels = job
            text = PngImagePlugin.PngInfo()
            if synthetic:
                text.add_text(*SYNTHETIC_MARK)
            (folder / stem).parent.mkdir(exist_ok=True)
            Image.fromarray(pixels).save(folder / f"{stem}.png", pnginfo=text, compress_level=1)
            return {stem: number, pixel_digest(pixels): number}

        with reporter.working(f"Writing {counted(len(listed), 'patch')}") as update:
            for done, names in enumerate(workers.stream(save, zip(listed, view.patches(), strict=True))):
                sidecar.patches |= names
                update(done, len(listed))
        sidecar.write(folder)
        write_csv(folder / "cohort.csv", (*TABLE_COLUMNS, "path"), ((*row, f"{stem}.png") for row, stem, *_ in listed))
        write_manifest(folder, "export", key, lineage=view.lineage)
    return output / "cohort.csv"


def _origin(store: Store, entry: Entry, sidecar: Sidecar) -> Origin:
    if entry.synthetic and entry.inherited:
        name, lineage = entry.inherited, store.inherited[entry.inherited]
    else:
        # A real patch's own digest is that of its PNG's pixels, so it needs no listing.
        lineage = replace(View(store, [entry]).lineage, patches=frozenset())
        name = lineage_name(lineage)
    sidecar.lineages[name] = lineage
    return Origin(name, entry.synthetic, entry.patch_um, entry.in_regions)
