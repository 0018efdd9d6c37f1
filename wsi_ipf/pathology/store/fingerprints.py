"""The fingerprints of a store's source images."""

from functools import lru_cache
from pathlib import Path

from wsi_ipf.core.arrays import Pixels
from wsi_ipf.pathology.slides.image_reader import read_image
from wsi_ipf.pathology.store.index import Entry, Store
from wsi_ipf.pathology.store.parts import read_patch, read_records
from wsi_ipf.pathology.store.quality import OVERVIEW
from wsi_ipf.workflow.likeness.fingerprints import patch_fingerprint, slide_fingerprint


def overview_fingerprint(overview: Pixels, cells: int) -> str | None:
    """An image of one cell is a patch that was given a pixel size."""
    return patch_fingerprint(overview) if cells == 1 else slide_fingerprint(overview)


def fingerprints_of(store: Store, entry: Entry) -> list[str]:
    """None of them is of a synthetic patch, which is known by its generators' lineage."""
    if entry.synthetic:
        return []
    of_part = store.facts(entry).get("fingerprints") or _from_pixels(store.folder(entry), store.size)
    own = of_part if entry.kind == "slide" else of_part[entry.start : entry.start + entry.count]
    return [fingerprint for fingerprint in own if fingerprint]


@lru_cache(maxsize=4096)
def _from_pixels(part: Path, size: int) -> list[str | None]:
    """Version 0.1 recorded none. Parts never change, so they can be kept by path."""
    records = read_records(part)
    if "cells" in records:
        return [overview_fingerprint(read_image(part / OVERVIEW)[0], sum(records["cells"].values()))]
    digests = records["patches"]["digest"]
    return [patch_fingerprint(read_patch(part, index, size, digest)) for index, digest in enumerate(digests)]
