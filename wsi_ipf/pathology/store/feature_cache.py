"""The features that studies have encoded, kept in a store with a file for each case and encoder.

A file is named by the case's patches and not by its id or label, so a second question encodes nothing again.
"""

from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from wsi_ipf.core.digests import digest, pixel_digest
from wsi_ipf.core.files import atomic_write, link_or_copy
from wsi_ipf.pathology.store.index import FEATURE_CACHE_FOLDER
from wsi_ipf.pathology.store.views import Store, View

BAG_KEY = "features"  # the one tensor of a file, patches x width


class FeatureCache:
    """The cached features of a view's cases, by one encoder.

    Args:
        view: Whole cases of a store.
        signature: A digest of all that shapes the features, besides the patches.

    Attributes:
        files: Where each case's features are, or will be.
    """

    def __init__(self, view: View, signature: str) -> None:
        self._view = view
        self._patches_digests = {case: case_view.patches_digest for case, case_view in view.by_case().items()}
        self.files = {
            case: view.path / FEATURE_CACHE_FOLDER / f"{digest(signature, patches)}.safetensors"
            for case, patches in self._patches_digests.items()
        }

    def count_missing_patches(self) -> int:
        """Return the number of patches whose case has no file. It is quick, as no file is read."""
        missing_cases = {case for case, file in self.files.items() if not file.exists()}
        return len(self._view.where(lambda entry: entry.case in missing_cases))

    def intact_cases(self) -> set[str]:
        """Return the cases whose file is there and undamaged."""
        return {case for case, file in self.files.items() if is_intact(file)}

    def write(self, case: str, bag: NDArray[Any], **arrays: NDArray[Any]) -> None:
        """Keep a case's features, with a row for each patch, and any further arrays that belong to them."""
        # One key holds both, as safetensors writes several in no fixed order.
        metadata = {"digest": f"{_bag_digest(bag)}:{self._patches_digests[case]}"}
        with atomic_write(self.files[case]) as temporary:
            temporary.write_bytes(save({BAG_KEY: bag, **arrays}, metadata))


def link_cached_features(source: Path, target: Path) -> None:
    """Give one store the cached features of another. A store that cannot be written to goes without."""
    with suppress(OSError):
        for file in _list_cached_files(source):
            link = target / FEATURE_CACHE_FOLDER / file.name
            if not link.exists():
                link.parent.mkdir(exist_ok=True)
                link_or_copy(file, link)


def delete_unused_features(store: Store) -> None:
    """Delete the cached features of patches that are no longer a case of the store.

    The files of version 0.2 do not say whose they are, and stay.
    """
    files = _list_cached_files(store.path)
    if not files:
        return
    cases = store.view().by_case() if len(store) else {}
    in_use = {case_view.patches_digest for case_view in cases.values()}
    for file in files:
        _, patches_digest = _read_digests(file)
        if patches_digest and patches_digest not in in_use:
            file.unlink(missing_ok=True)


def _list_cached_files(store: Path) -> list[Path]:
    return list((store / FEATURE_CACHE_FOLDER).glob("[!.]*.safetensors"))


def _read_digests(file: Path) -> tuple[str, str]:
    """Return the digests that a file records of its features and of their patches. One that it lacks is empty."""
    with suppress(OSError, SafetensorError), safe_open(file, "np") as opened:
        features_digest, _, patches_digest = (opened.metadata() or {}).get("digest", "").partition(":")
        return features_digest, patches_digest
    return "", ""


def is_intact(file: Path) -> bool:
    """Return whether the file can be read, and its features match the digest that it records."""
    features_digest, _ = _read_digests(file)
    with suppress(OSError, SafetensorError), safe_open(file, "np") as opened:
        return _bag_digest(opened.get_tensor(BAG_KEY)) == features_digest
    return False


def _bag_digest(bag: NDArray[Any]) -> str:
    return pixel_digest(bag.view(np.uint8))
