"""Digital chest phantoms: two lungs with vessels, a trachea, a spine, a table, and disease where it is asked for."""

from dataclasses import dataclass, field
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from wsi_ipf.core.arrays import Floats, LabelVolume, Mask
from wsi_ipf.ct.morphology import distance_transform
from wsi_ipf.ct.scans.scan import Scan

SHAPE, SPACING, ORIGIN = (40, 224, 320), np.array([2.0, 0.8, 0.8]), np.array([-128.0, -84.0, -240.0])
SCANNERS = {"smooth": (1.0, 14, 0), "sharp": (0.45, 36, 12)}  # blur in pixels, noise and offset in HU
SITE_MM = 19
# z, y, x in mm from the middle of the chest, for the left lung.
SITES = [(z, y, x) for z in (-20, 19) for y, x in ((-36, 68), (2, 80), (40, 64))]

LUNG_HU = -860
SUBPLEURAL_PATTERNS = ("subpleural line", "paraseptal emphysema")


@dataclass
class Phantom:
    """Draw into it, and then `scanned` gives its image."""

    seed: int
    hu: NDArray[np.float32] = field(init=False)
    lungs: LabelVolume = field(init=False)
    trachea: Mask = field(init=False)
    regions: dict[str, Mask] = field(default_factory=dict)
    cores: dict[str, Mask] = field(default_factory=dict)  # where points of each pattern may lie
    nodules: list[tuple[Any, ...]] = field(default_factory=list)  # x, y, z, diameter and kind

    def __post_init__(self) -> None:
        self.random = np.random.default_rng(self.seed)
        self.z, self.y, self.x = z, y, x = np.ix_(
            *((np.arange(n, dtype=np.float32) - n / 2) * np.float32(s) for n, s in zip(SHAPE, SPACING, strict=True))
        )
        size = self.random.uniform(0.95, 1.02)
        chest = np.hypot(x / 102, y / 68) / size
        inside = chest < 1 - 0.12 * np.clip(z / 40, 0, 1) ** 2
        heart = np.hypot((x - 6) / 36, (y + 22) / 34) < 1 - np.clip(z / 45, 0, 1)
        lung = inside & ~heart & (np.abs(x) > 6 + 16 * np.clip((y + 62) / 45, 0, 1))
        self.lungs = (lung * np.where(x < 0, 1, 2)).astype(np.uint8)
        self.wall = np.stack([distance_transform(plane) for plane in inside]) * np.float32(SPACING[1])
        self.trachea = (np.hypot(x, y - 12) < 8) & (z > -10)
        plane = np.select(
            [np.hypot(x, y - 52) < 15, chest < 1.11, chest < 1.19, np.abs(y - 86) < 1.5], [350, 40, -95, 100], -1000
        )
        self.hu = np.where(lung, LUNG_HU + self.random.uniform(-15, 15), np.where(self.trachea, -1000, plane)).astype(
            np.float32
        )
        self.vessels = self._vessels() * lung

    def _vessels(self) -> NDArray[np.float32]:
        """The share of each voxel that lies in one. They leave the hila, fork and thin out."""
        shares = np.zeros(SHAPE, np.float32)
        waiting = [
            (np.array([0, 8, 18 * side]), self.random.normal((0, 0, 0.8 * side), (0.5, 0.7, 0.3)), 1.9)
            for side in (-1, 1)
            for _ in range(9)
        ]
        while waiting:
            start, heading, radius = waiting.pop()
            heading = heading / np.linalg.norm(heading)
            end = start + heading * self.random.uniform(16, 30)
            if box := self._box((start + end) / 2, np.abs(end - start) / 2 + 3):
                offsets = [axis - at for axis, at in zip(self._axes(box), start, strict=True)]
                along = np.clip(sum(map(np.multiply, offsets, heading)), 0, np.linalg.norm(end - start))
                away = np.sqrt(sum((o - along * h) ** 2 for o, h in zip(offsets, heading, strict=True)))
                shares[box] = np.maximum(shares[box], np.clip(radius + 0.5 - away, 0, 1))
                waiting += [
                    (end, heading + self.random.normal(0, 0.45, 3), 0.66 * radius) for _ in range(2 * (radius > 0.7))
                ]
        return shares

    def _box(self, centre: Any, reach: Any) -> tuple[slice, ...] | None:
        low, high = (
            np.clip((np.add(centre, sign * np.asarray(reach))) / SPACING + np.divide(SHAPE, 2), 0, SHAPE).astype(int)
            for sign in (-1, 1)
        )
        return tuple(map(slice, low, high + 1)) if (high > low).all() else None

    def _axes(self, box: tuple[slice, ...]) -> list[NDArray[Any]]:
        return [self.z[box[0]], self.y[:, box[1]], self.x[..., box[2]]]

    def _distance(self, box: tuple[slice, ...], centre: Any) -> NDArray[Any]:
        return np.sqrt(sum((axis - at) ** 2 for axis, at in zip(self._axes(box), centre, strict=True)))

    def add_patterns(self, patterns: list[str]) -> None:
        """Each in a site of its own."""
        sites = self.random.permutation([(z, y, side * x) for z, y, x in SITES for side in (-1, 1)])
        self.cores = {"normal": self.lungs > 0}
        for pattern, site in zip(patterns, sites, strict=False):
            box = self._box(site, SITE_MM + 8)
            assert box
            distance, wall = self._distance(box, site), self.wall[box]
            reach = SITE_MM + 5 * (pattern in SUBPLEURAL_PATTERNS)
            # A rim of healthy lung keeps consolidation apart from the chest wall.
            region = (
                (distance < reach)
                & (self.lungs[box] > 0)
                & ((wall < 14) if pattern in SUBPLEURAL_PATTERNS else (wall > 4))
            )
            self.hu[box] = np.where(
                region, draw_pattern_texture(pattern, self.hu[box], wall, SPACING, self.random), self.hu[box]
            )
            core = (
                (distance < reach - 6) & (np.abs(wall - 7) < 2)
                if pattern in SUBPLEURAL_PATTERNS
                else (distance < 10) & (wall > 10)
            )
            self.cores["normal"][box] &= distance > reach + 3
            for masks, mask in ((self.regions, region), (self.cores, core & region)):
                masks.setdefault(pattern, np.zeros(SHAPE, bool))[box] |= mask

    def add_fibrosis(self, pattern: str, below_mm: float, depth_mm: float, strength: float = 1) -> float:
        """Under the pleura of the back and sides, from the base up. Returns the z at which it ends."""
        box = np.s_[: int(below_mm / SPACING[0])]
        region = (self.wall[box] < depth_mm) & (self.lungs[box] > 0) & (self.y > -15)
        self.hu[box] += (
            strength
            * region
            * (draw_pattern_texture(pattern, self.hu[box], self.wall[box], SPACING, self.random) - self.hu[box])
        )
        return float(ORIGIN[2] + (box.stop - 1) * SPACING[0])

    def add_nodule(self, diameter: float, ground_glass: bool, wall_mm: float | None = None) -> None:
        """Anywhere in the lungs, or with its centre that far from the chest wall."""
        allowed = (self.lungs > 0) & (np.abs(self.x) > 48) & (np.abs(self.z) < 28)
        allowed &= np.abs(self.wall - wall_mm) < 0.5 if wall_mm else self.wall > diameter / 2 + 16
        for index in np.transpose(np.unravel_index(self.random.choice(np.flatnonzero(allowed), 100), SHAPE)):
            position = ORIGIN + (index * SPACING)[::-1]
            if all(np.linalg.norm(position - other[:3]) > 25 for other in self.nodules):
                break
        box = self._box(centre := (index - np.divide(SHAPE, 2)) * SPACING, diameter)
        assert box
        share = np.clip(diameter / 2 + 0.5 - self._distance(box, centre), 0, 1)
        self.hu[box] += share * np.maximum((-590 if ground_glass else 20) - self.hu[box], 0)
        self.nodules.append((*position.round(2), round(diameter, 1), "ground glass" if ground_glass else "solid"))

    def points(self, count: int) -> list[tuple[Floats, str]]:
        return [
            (ORIGIN + (index * SPACING)[::-1], pattern)
            for pattern, core in self.cores.items()
            for index in self.random.permutation(np.argwhere(core))[: count * (3 if pattern == "normal" else 1)]
        ]

    def to_scan(self, scanner: str) -> Scan:
        blur, noise, offset = SCANNERS[scanner]
        hu = ndimage.convolve1d(self.hu + self.vessels * (40 - self.hu), [0.1, 0.8, 0.1], 0)
        hu += noise * 3.5 * max(blur, 0.4) * self.random.standard_normal(SHAPE, np.float32)
        image = np.stack([cv2.GaussianBlur(plane, (0, 0), blur) for plane in hu]) + offset
        return Scan(image.clip(-1024).astype(np.int16), SPACING, ORIGIN, np.eye(3), is_phantom=True)


def draw_pattern_texture(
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
