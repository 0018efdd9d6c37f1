"""Caricatures of the patterns of lung disease."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from wsi_ipf.core.arrays import Floats

LUNG_HU = -860
AT_THE_WALL = ("subpleural line", "paraseptal emphysema")


def texture(
    pattern: str, lung: NDArray[Any], wall_mm: NDArray[Any], spacing: Floats, random: np.random.Generator
) -> NDArray[Any]:
    """What becomes of healthy lung that far from the chest wall."""

    def noise(grain_mm: float) -> NDArray[Any]:
        field = ndimage.gaussian_filter(
            random.standard_normal(lung.shape, np.float32), grain_mm / spacing, truncate=2.5
        )
        return field / field.std()

    match pattern:
        case "ground glass":
            return lung + 250 + 30 * noise(4)
        case "consolidation":
            return np.where(noise(1.2) > 2.4, -800, 30)
        case "dense fibrosis":
            return np.where(noise(1.2) > 1.1, -850, -240 + 50 * noise(1))
        case "reticular":
            return np.where(np.abs(noise(1.6)) < 0.32, -330, lung + 70)
        case "honeycombing":
            return np.where(np.abs(noise(2.4)) < 0.5, -50, -980)
        case "nodular":
            return np.where(noise(1.0) > 1.25, -80, lung)
        case "linear scar":
            y, x = np.indices(lung.shape[1:])
            angle = random.uniform(0, np.pi)
            return np.where(((y * np.cos(angle) + x * np.sin(angle)) * spacing[1] + noise(5)) % 13 < 2.2, -120, lung)
        case "subpleural line":
            return np.where(np.abs(wall_mm - 7) < 1.1, -230, lung)
        case "paraseptal emphysema":
            return np.where((np.abs(noise(4)) < 0.08) | (wall_mm > 12.8), -620, -1000)
        case "centrilobular emphysema":
            return np.where(noise(2) > 0.1, -1000, lung)
    return lung
