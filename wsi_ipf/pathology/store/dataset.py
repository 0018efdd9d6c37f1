"""A view's patches for torch's DataLoader."""

import textwrap
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from wsi_ipf.core.errors import InputError
from wsi_ipf.core.names import canonical_name, join_names
from wsi_ipf.core.progress import pluralise
from wsi_ipf.pathology.slides.canvas import resize_pixels
from wsi_ipf.pathology.store.index import Entry
from wsi_ipf.pathology.store.parts import hold_read_lock, read_patch

Transform = Callable[[Tensor], Any]

NO_LABEL = -1  # the target of a patch without a label
MAX_REPR_CLASSES_CHARS = 200


class PatchDataset(Dataset[tuple[Any, int]]):
    """A view's patches as a torch dataset of (image, target) pairs, in the order of `View.rows`.

    `View.dataset` makes one. An image is a uint8 tensor, 3 x size x size, unless `transform` changes that.
    The dataset holds arrays and no open file, so it can be pickled, and workers may be forked or spawned.

    Args:
        parts_folder: The folder of the store's parts.
        stored_size: The width of the stored patches, in pixels.
        entries: The view's entries.
        digests: The digest of each patch, against which it is checked when it is read.
        size: The width to which patches are resized, in pixels.
        transform: Applied to each image, unless None.
        classes: The labels, in the order of their targets.

    Attributes:
        classes: The labels, in the order of their targets.
        cases: Each patch's case, as for a sampler.
        targets: Each patch's index into `classes`, or -1 if it has no label.

    Raises:
        InputError: A patch has a label that is not among `classes`.
    """

    def __init__(
        self,
        parts_folder: Path,
        stored_size: int,
        entries: Sequence[Entry],
        digests: Sequence[str],
        size: int,
        transform: Transform | None,
        classes: Sequence[str],
    ) -> None:
        self.size = size
        self.transform = transform
        self.classes = list(classes)
        patch_entries = [entry for entry in entries for _ in range(entry.count)]
        self.cases = np.array([entry.case for entry in patch_entries])
        self.targets = np.repeat(_encode_labels(entries, self.classes), [entry.count for entry in entries])
        self._folder = parts_folder.absolute()
        self._stored_size = stored_size
        self._parts = np.array([entry.part for entry in patch_entries])
        self._indices_in_part = np.array([entry.start + offset for entry in entries for offset in range(entry.count)])
        self._digests = np.array(digests)
        hold_read_lock(self._folder, self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__ = state
        hold_read_lock(self._folder, self)

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        part = self._folder / self._parts[index]
        patch = read_patch(part, int(self._indices_in_part[index]), self._stored_size, self._digests[index])
        image = torch.from_numpy(resize_pixels(patch, self.size, self.size)).permute(2, 0, 1)
        target = int(self.targets[index])
        if self.transform:
            return self.transform(image), target
        return image, target

    def __repr__(self) -> str:
        cases = pluralise(len(set(self.cases)), "case")
        classes = textwrap.shorten(join_names(self.classes), MAX_REPR_CLASSES_CHARS, placeholder=" ...")
        return f"PatchDataset({cases}, {pluralise(len(self), 'patch')} of {self.size} px, classes: {classes})"


def _encode_labels(entries: Sequence[Entry], classes: Sequence[str]) -> list[int]:
    """Return each entry's index into `classes`, however its label is spelled."""
    indices = {canonical_name(name): index for index, name in enumerate(classes)} | {"": NO_LABEL}
    labels = {entry.label for entry in entries}
    unknown = sorted(label for label in labels if canonical_name(label) not in indices)
    if unknown:
        raise InputError(
            f"The view has the labels {', '.join(unknown)}, which are not among the classes {', '.join(classes)}. "
            "Add them, or leave their cases out of the view."
        )
    return [indices[canonical_name(entry.label)] for entry in entries]
