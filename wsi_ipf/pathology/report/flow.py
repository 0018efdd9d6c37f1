"""The counts from the images that were listed to the cases that were scored, and where those images came from."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any

from wsi_ipf.core.digests import digest
from wsi_ipf.pathology.store import Entry, Store, View
from wsi_ipf.pathology.store.cases import CaseCoverage

# By a slide's format. Any other format does not tell the maker.
SCANNER_MAKERS = {
    "aperio": "Aperio (Leica)",
    "czi": "Zeiss",
    "hamamatsu": "Hamamatsu",
    "leica": "Leica",
    "mirax": "3DHISTECH",
    "philips": "Philips",
    "ventana": "Ventana (Roche)",
}
FORMATS_BY_SUFFIX = {"svs": "aperio", "ndpi": "hamamatsu", "scn": "leica", "mrxs": "mirax", "bif": "ventana"}


def describe_cohort(coverage: CaseCoverage, excluded: Sequence[str] = ()) -> dict[str, Any]:
    """Return the `flow` and the `scanners` of metrics.json.

    Args:
        coverage: The images that were scored, and those that were left out.
        excluded: The case of each listed image that is not in the store, as its label is excluded.
    """
    store = coverage.store
    scored = [entry for entry in store.entries if entry.count and coverage.wanted(entry)]
    unwanted = [entry for entry in (*store.entries, *store.unread) if not coverage.wanted(entry)]
    excluded = [*excluded, *(entry.case for entry in unwanted)]
    scored_cases = {entry.case for entry in scored}
    steps = {
        "excluded": {"images": len(excluded), "cases": len(set(excluded))},
        "left_out": {"images": len(coverage.left_out), "cases": len(coverage.unscored)},
        "scored": {"images": len(scored), "cases": len(scored_cases)},
    }
    listed = {unit: sum(step[unit] for step in steps.values()) for unit in ("images", "cases")}
    flow = {"listed": listed, **steps, "patches": sum(entry.count for entry in scored)}
    return {"flow": flow, "scanners": _count_scanners(store, scored)}


def _count_scanners(store: Store, entries: Sequence[Entry]) -> list[dict[str, Any]]:
    """Return the images, and the cases of each label, for each scanner and pixel size."""
    groups = defaultdict(list)
    for entry in entries:
        groups[_format_and_pixel_size(store, entry)].append(entry)
    rows = []
    for (file_format, mpp), members in sorted(groups.items()):
        labels = list({entry.case: entry.label for entry in members}.values())
        cases = {label: labels.count(label) for label in sorted(set(labels))}
        maker = SCANNER_MAKERS.get(file_format)
        rows.append({"format": file_format, "maker": maker, "mpp": mpp or None, "images": len(members), "cases": cases})
    return rows


def _format_and_pixel_size(store: Store, entry: Entry) -> tuple[str, float]:
    """Return the kind of file, and the microns per pixel, or 0 if they are not known."""
    if entry.kind != "slide":
        return "ready-made patches", 0
    metadata = store.part_metadata(entry)
    mpp = float(f"{metadata['mpp'] or 0:.3g}")
    if entry.features:
        return "feature files", mpp
    suffix = PurePath(entry.path or "").suffix.lower().removeprefix(".")
    return metadata.get("format") or FORMATS_BY_SUFFIX.get(suffix, suffix), mpp  # up to 0.2, none was recorded


def describe_case_inputs(view: View, values: Sequence[Mapping[str, object]]) -> dict[str, object]:
    """Return what each case is scored from, in a form that no file's name, label or other case changes.

    Args:
        view: The cases' patches.
        values: Whatever else the cases bring, such as a covariate, each by case.
    """
    inputs: dict[str, object] = {}
    for case, case_view in view.by_case().items():
        # A slide has a part to itself, named after all that shaped it. Ready-made patches share theirs.
        images = [entry.part if entry.kind == "slide" else digest(entry.sources) for entry in case_view.entries]
        inputs[case] = [sorted(images), [by_case.get(case) for by_case in values]]
    return inputs
