"""A view's patches for torch's DataLoader."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from wsi_ipf.core.errors import InputError
from wsi_ipf.core.names import canonical_name
from wsi_ipf.pathology.slides.canvas import resize_pixels
from wsi_ipf.pathology.store.index import Entry
from wsi_ipf.pathology.store.parts import hold_read_lock, read_patch

Transform = Callable[[Tensor], Any]

NO_LABEL = -1


class PatchDataset(Dataset[tuple[Any, int]]):
    """In the order of `View.rows`. It holds arrays and no open file, so workers may be forked or spawned."""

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
        self.size, self.transform = size, transform
        self.classes = list(classes)
        owners = [entry for entry in entries for _ in range(entry.count)]
        self.cases = np.array([entry.case for entry in owners])
        self.targets = np.repeat(_targets(entries, self.classes), [entry.count for entry in entries])
        self._folder, self._stored_size = parts_folder.absolute(), stored_size
        self._parts = np.array([entry.part for entry in owners])
        self._places = np.array([entry.start + offset for entry in entries for offset in range(entry.count)])
        self._digests = np.array(digests)
        hold_read_lock(self._folder, self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__ = state
        hold_read_lock(self._folder, self)

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, number: int) -> tuple[Any, int]:
        part, place = self._folder / self._parts[number], int(self._places[number])
        patch = read_patch(part, place, self._stored_size, self._digests[number])
        image = torch.from_numpy(resize_pixels(patch, self.size, self.size)).permute(2, 0, 1)
        return self.transform(image) if self.transform else image, int(self.targets[number])


def _targets(entries: Sequence[Entry], classes: Sequence[str]) -> list[int]:
    numbers = {canonical_name(name): number for number, name in enumerate(classes)} | {"": NO_LABEL}
    if unplaced := sorted(
        label for label in {entry.label for entry in entries} if canonical_name(label) not in numbers
    ):
        raise InputError(
            f"The view has the labels {', '.join(unplaced)}, which are not among the classes {', '.join(classes)}. "
            "Add them, or leave their cases out of the view."
        )
    return [numbers[canonical_name(entry.label)] for entry in entries]
