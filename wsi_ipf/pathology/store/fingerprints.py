"""The fingerprints of a store's source images, and of the patches that were cut from its slides."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

from wsi_ipf.core.arrays import Pixels
from wsi_ipf.pathology.cohort.recognition import slide_fingerprints
from wsi_ipf.pathology.slides.base import Slide
from wsi_ipf.pathology.slides.formats import open_slide
from wsi_ipf.pathology.slides.image_reader import read_image
from wsi_ipf.pathology.store.index import Entry, Store
from wsi_ipf.pathology.store.parts import read_patch, read_records
from wsi_ipf.pathology.store.quality import OVERVIEW
from wsi_ipf.workflow.likeness.fingerprints import patch_fingerprint


def overview_fingerprints(slide: Slide, overview: Pixels, downsample: float, cells: int) -> list[str | None]:
    """An image of one cell is a patch that was given a pixel size."""
    return [patch_fingerprint(overview)] if cells == 1 else slide_fingerprints(slide, overview, downsample)


def fingerprints_of(store: Store, entry: Entry) -> list[str]:
    """Of a real entry's source image. A synthetic patch is known by its generators' lineage."""
    recorded = store.facts(entry).get("fingerprints")
    if entry.kind == "slide":
        return list(filter(None, recorded or _from_overview(store.folder(entry))))
    return _own(entry, recorded or _from_patches(store.folder(entry), store.size))


def cuttings_of(store: Store, entry: Entry) -> list[str]:
    """Of the patches that were cut from the entry's slide."""
    if entry.kind != "slide":
        return []
    return _own(entry, store.facts(entry).get("cuttings") or _from_patches(store.folder(entry), store.size))


def _own(entry: Entry, of_part: Sequence[str | None]) -> list[str]:
    return list(filter(None, of_part[entry.start : entry.start + entry.count]))


# Version 0.1 recorded no fingerprints. Parts never change, so these two can keep theirs by path.


@lru_cache(maxsize=4096)
def _from_overview(part: Path) -> list[str | None]:
    cells = sum(read_records(part)["cells"].values())
    with open_slide(part / OVERVIEW) as picture:
        return overview_fingerprints(picture, read_image(picture.path)[0], 1, cells)


@lru_cache(maxsize=4096)
def _from_patches(part: Path, size: int) -> list[str | None]:
    digests = read_records(part)["patches"]["digest"]
    return [patch_fingerprint(read_patch(part, index, size, digest)) for index, digest in enumerate(digests)]
