"""Another lab's synthetic set for the lung benchmark: as it was sent, recoloured, and with wrong labels."""

from pathlib import Path

import cv2
import numpy as np
from PIL import Image

import wsi_ipf
from wsi_ipf.core.tables import write_csv
from wsi_ipf.experiment.labels import Classes
from wsi_ipf.pathology.synthesis.received_set import ReceivedSet

# The optical densities of haematoxylin, eosin and DAB (Ruifrok and Johnston 2001).
STAINS = np.array([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11], [0.27, 0.57, 0.78]])
STAIN_FACTORS = (1.3, 0.4, 1)
BLUR_PX = 1.0


def recolour(pixels: np.ndarray) -> np.ndarray:
    """Return a patch with more haematoxylin and much less eosin, as a softer scanner would show it."""
    concentrations = -np.log((pixels + 1.0) / 256) @ np.linalg.inv(STAINS)
    restained = 256 * np.exp(-(concentrations * STAIN_FACTORS) @ STAINS) - 1
    return cv2.GaussianBlur(restained.clip(0, 255), (0, 0), BLUR_PX).round().astype(np.uint8)


class ReceivedSets:
    """A maker of stores from one set of patches. They do not say how many patients are behind them.

    Args:
        patches: The set's folder, with a folder of PNG files for each class.
        folder: Where the stores are written.
    """

    def __init__(self, patches: Path, folder: Path) -> None:
        self.files = sorted(patches.resolve().glob("*/*.png"))
        self.folder = folder

    def open(self, change: str, classes: Classes) -> ReceivedSet:
        """Return the set "as-sent", "recoloured", or with its labels "shuffled" or "swapped"."""
        folder = self.folder / change
        if not (folder / "store").exists():
            folder.mkdir(parents=True, exist_ok=True)
            labels = [file.parent.name for file in self.files]
            if change == "shuffled":
                labels = np.random.default_rng(0).permutation(labels).tolist()
            elif change == "swapped":
                labels = [classes.names[1 - classes.class_index(label)] for label in labels]
            files = self._write_recoloured(folder) if change == "recoloured" else self.files
            rows = [(f"set-{label}", label, file) for label, file in zip(labels, files, strict=True)]
            write_csv(folder / "set.csv", ("case", "label", "path"), rows)
            wsi_ipf.tile(folder / "set.csv", folder / "store")
        return ReceivedSet.open(folder / "store", classes)

    def _write_recoloured(self, folder: Path) -> list[Path]:
        copies = [folder.resolve() / f"{number}.png" for number in range(len(self.files))]
        for file, copy in zip(self.files, copies, strict=True):
            Image.fromarray(recolour(np.asarray(Image.open(file)))).save(copy, compress_level=1)
        return copies
