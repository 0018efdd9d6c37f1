"""Digital chest phantoms: two lungs with vessels, a trachea, a spine, a table, and disease where it is asked for."""

from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from wsi_ipf.core.arrays import Floats, Ints, LabelVolume, Mask
from wsi_ipf.ct.morphology import LEFT_LUNG, RIGHT_LUNG, distance_transform
from wsi_ipf.ct.scans.scan import AIR_HU, Scan

Box = tuple[slice, ...]


class Scanner(NamedTuple):
    """A simulated scanner's blur, noise and calibration error."""

    blur_px: float
    noise_hu: float
    offset_hu: int


class PhantomNodule(NamedTuple):
    """A drawn nodule, as a row of a table of nodules. Its centre is in LPS millimetres."""

    x: float
    y: float
    z: float
    diameter_mm: float
    label: str


SHAPE = (40, 224, 320)  # z, y, x
SPACING = np.array([2.0, 0.8, 0.8])  # z, y, x
ORIGIN = np.array([-128.0, -84.0, -240.0])  # LPS
SCANNERS = {
    "smooth": Scanner(blur_px=1.0, noise_hu=14, offset_hu=0),
    "sharp": Scanner(blur_px=0.45, noise_hu=36, offset_hu=12),
}

LUNG_HU = -860
SOFT_TISSUE_HU = 40

SUBPLEURAL_PATTERNS = ("subpleural line", "paraseptal emphysema")
LESION_RADIUS_MM = 19
# The (z, y, x) centres that lesions may have in the left lung, in mm from the middle of the chest.
LESION_SITES = [(z, y, x) for z in (-20, 19) for y, x in ((-36, 68), (2, 80), (40, 64))]


class Phantom:
    """A drawn chest. Add disease to it, and then call `to_scan` for its image.

    Args:
        seed: The seed of the chest's size and vessels, and of all that is drawn later.

    Attributes:
        hu: The attenuation before scanning: without vessels, blur or noise.
        lungs: The true lung mask.
        trachea: The true mask of the trachea.
        wall: Each voxel's in-plane distance in mm from the chest wall, or 0 outside the rib cage.
        vessels: The share of each voxel that lies in a vessel.
        regions: The true mask of each pattern that was added.
        cores: For each pattern and for normal lung, the voxels in which its points may lie.
        nodules: The nodules that were added.
        z: The coordinate in mm from the middle of the chest, shaped to broadcast over the volume, like `y` and `x`.
    """

    def __init__(self, seed: int) -> None:
        self.seed = seed
        self.rng = np.random.default_rng(seed)
        self.regions: dict[str, Mask] = {}
        self.cores: dict[str, Mask] = {}
        self.nodules: list[PhantomNodule] = []

        axes = [
            (np.arange(count, dtype=np.float32) - count / 2) * np.float32(step)
            for count, step in zip(SHAPE, SPACING, strict=True)
        ]
        z, y, x = np.ix_(*axes)
        self.z = z
        self.y = y
        self.x = x

        scale = self.rng.uniform(0.95, 1.02)
        radius = np.hypot(x / 102, y / 68) / scale  # 1 at the chest wall
        cavity = radius < 1 - 0.12 * np.clip(z / 40, 0, 1) ** 2
        heart = np.hypot((x - 6) / 36, (y + 22) / 34) < 1 - np.clip(z / 45, 0, 1)
        mediastinum = np.abs(x) <= 6 + 16 * np.clip((y + 62) / 45, 0, 1)
        lung = cavity & ~heart & ~mediastinum
        self.lungs: LabelVolume = (lung * np.where(x < 0, RIGHT_LUNG, LEFT_LUNG)).astype(np.uint8)
        self.wall = np.stack([distance_transform(plane) for plane in cavity]) * np.float32(SPACING[1])
        self.trachea: Mask = (np.hypot(x, y - 12) < 8) & (z > -10)

        spine = np.hypot(x, y - 52) < 15
        muscle = radius < 1.11
        fat = radius < 1.19
        table = np.abs(y - 86) < 1.5
        body_hu = np.select([spine, muscle, fat, table], [350, SOFT_TISSUE_HU, -95, 100], -1000)
        body_hu = np.where(self.trachea, -1000, body_hu)
        lung_hu = LUNG_HU + self.rng.uniform(-15, 15)
        self.hu: NDArray[np.float32] = np.where(lung, lung_hu, body_hu).astype(np.float32)
        self.vessels = self._draw_vessels() * lung

    def add_patterns(self, patterns: list[str]) -> None:
        """Add a round lesion of each pattern, each at a site of its own."""
        sites = self.rng.permutation([(z, y, sign * x) for z, y, x in LESION_SITES for sign in (-1, 1)])
        self.cores = {"normal": self.lungs > 0}
        for pattern, site in zip(patterns, sites, strict=False):
            box = _box_around(site, LESION_RADIUS_MM + 8)
            assert box
            distance = self._distance_from(site, box)
            wall = self.wall[box]
            if pattern in SUBPLEURAL_PATTERNS:
                radius = LESION_RADIUS_MM + 5
                at_depth = wall < 14
                core = (distance < radius - 6) & (np.abs(wall - 7) < 2)
            else:
                radius = LESION_RADIUS_MM
                at_depth = wall > 4  # a rim of healthy lung keeps consolidation apart from the chest wall
                core = (distance < 10) & (wall > 10)
            region = (distance < radius) & (self.lungs[box] > 0) & at_depth
            texture = draw_pattern_texture(pattern, self.hu[box], wall, SPACING, self.rng)
            self.hu[box] = np.where(region, texture, self.hu[box])
            self.regions.setdefault(pattern, np.zeros(SHAPE, bool))[box] |= region
            self.cores["normal"][box] &= distance > radius + 3
            self.cores.setdefault(pattern, np.zeros(SHAPE, bool))[box] |= core & region

    def add_fibrosis(self, pattern: str, below_mm: float, depth_mm: float, strength: float = 1) -> float:
        """Add subpleural fibrosis to the back and the sides of both lungs, from their bases up.

        Args:
            pattern: The texture, as `draw_pattern_texture` names it.
            below_mm: The height above the lowest slice at which the fibrosis ends.
            depth_mm: Its depth from the chest wall.
            strength: Its blend with healthy lung, from 0 to 1.

        Returns:
            The LPS z of the highest slice that has fibrosis.
        """
        slice_count = int(below_mm / SPACING[0])
        hu = self.hu[:slice_count]
        wall = self.wall[:slice_count]
        region = (wall < depth_mm) & (self.lungs[:slice_count] > 0) & (self.y > -15)
        texture = draw_pattern_texture(pattern, hu, wall, SPACING, self.rng)
        self.hu[:slice_count] += strength * region * (texture - hu)
        return float(ORIGIN[2] + (slice_count - 1) * SPACING[0])

    def add_nodule(self, diameter: float, ground_glass: bool, wall_mm: float | None = None) -> None:
        """Add a spherical nodule at a random place, clear of the other nodules if 100 tries find one.

        Args:
            diameter: Its diameter in mm.
            ground_glass: Whether it is of ground glass, and not solid.
            wall_mm: The distance of its centre from the chest wall. By default it lies well inside a lung.
        """
        allowed = (self.lungs > 0) & (np.abs(self.x) > 48) & (np.abs(self.z) < 28)
        if wall_mm:
            allowed &= np.abs(self.wall - wall_mm) < 0.5
        else:
            allowed &= self.wall > diameter / 2 + 16
        candidates = self.rng.choice(np.flatnonzero(allowed), 100)
        for index in np.transpose(np.unravel_index(candidates, SHAPE)):
            position = _index_to_lps(index)
            if all(np.linalg.norm(position - other[:3]) > 25 for other in self.nodules):
                break

        centre = (index - np.divide(SHAPE, 2)) * SPACING
        box = _box_around(centre, diameter)
        assert box
        partial_volume = np.clip(diameter / 2 + 0.5 - self._distance_from(centre, box), 0, 1)
        nodule_hu = -590 if ground_glass else 20
        self.hu[box] += partial_volume * np.maximum(nodule_hu - self.hu[box], 0)
        x, y, z = position.round(2)
        self.nodules.append(PhantomNodule(x, y, z, round(diameter, 1), "ground glass" if ground_glass else "solid"))

    def sample_points(self, count: int) -> list[tuple[Floats, str]]:
        """Return (LPS position, pattern) pairs: up to `count` of each pattern, and thrice as many of normal lung."""
        points = []
        for pattern, core in self.cores.items():
            limit = 3 * count if pattern == "normal" else count
            indices = self.rng.permutation(np.argwhere(core))[:limit]
            points += [(_index_to_lps(index), pattern) for index in indices]
        return points

    def to_scan(self, scanner: str) -> Scan:
        """Return the image that one of `SCANNERS` makes of the phantom. Each call draws new noise."""
        blur_px, noise_hu, offset_hu = SCANNERS[scanner]
        hu = self.hu + self.vessels * (SOFT_TISSUE_HU - self.hu)
        hu = ndimage.convolve1d(hu, [0.1, 0.8, 0.1], axis=0)
        noise_std = noise_hu * 3.5 * max(blur_px, 0.4)  # the blur then lowers it to about `noise_hu`
        hu += noise_std * self.rng.standard_normal(SHAPE, np.float32)
        image = np.stack([cv2.GaussianBlur(plane, (0, 0), blur_px) for plane in hu]) + offset_hu
        return Scan(image.clip(AIR_HU).astype(np.int16), SPACING, ORIGIN, np.eye(3), is_phantom=True)

    def _draw_vessels(self) -> NDArray[np.float32]:
        """Return the share of each voxel that lies in a vessel. The vessels leave the hila, fork and thin out."""
        partial_volume = np.zeros(SHAPE, np.float32)
        branches = []  # each as its start, its heading and its radius in mm
        for sign in (-1, 1):
            hilum = np.array([0, 8, 18 * sign])
            for _ in range(9):
                branches.append((hilum, self.rng.normal((0, 0, 0.8 * sign), (0.5, 0.7, 0.3)), 1.9))
        while branches:
            start, heading, radius = branches.pop()
            heading = heading / np.linalg.norm(heading)
            end = start + heading * self.rng.uniform(16, 30)
            box = _box_around((start + end) / 2, np.abs(end - start) / 2 + 3)
            if box is None:
                continue
            offsets = self._offsets_from(start, box)
            along = np.clip(sum(map(np.multiply, offsets, heading)), 0, np.linalg.norm(end - start))
            across = [offset - along * component for offset, component in zip(offsets, heading, strict=True)]
            partial_volume[box] = np.maximum(partial_volume[box], np.clip(radius + 0.5 - _norm(across), 0, 1))
            if radius > 0.7:
                for _ in range(2):
                    branches.append((end, heading + self.rng.normal(0, 0.45, 3), 0.66 * radius))
        return partial_volume

    def _offsets_from(self, point: Any, box: Box) -> list[NDArray[Any]]:
        """Return the z, y and x offsets of a box's voxels from a point, shaped to broadcast over the box."""
        axes = [self.z[box[0]], self.y[:, box[1]], self.x[..., box[2]]]
        return [axis - coordinate for axis, coordinate in zip(axes, point, strict=True)]

    def _distance_from(self, point: Any, box: Box) -> NDArray[Any]:
        return _norm(self._offsets_from(point, box))


def _norm(components: list[NDArray[Any]]) -> NDArray[Any]:
    return np.sqrt(sum(component**2 for component in components))


def _box_around(centre: Any, half_size: Any) -> Box | None:
    """Return the voxels round a (z, y, x) point in mm from the middle of the chest, or None if they lie outside."""
    corners_mm = np.array([np.subtract(centre, half_size), np.add(centre, half_size)])
    low, high = np.clip(corners_mm / SPACING + np.divide(SHAPE, 2), 0, SHAPE).astype(int)
    return tuple(map(slice, low, high + 1)) if (high > low).all() else None


def _index_to_lps(index: Ints) -> Floats:
    return ORIGIN + (index * SPACING)[::-1]


def draw_pattern_texture(
    pattern: str, lung: NDArray[Any], wall_mm: NDArray[Any], spacing: Floats, rng: np.random.Generator
) -> NDArray[Any]:
    """Return a block of lung in HU, with a caricature of a disease pattern throughout.

    Args:
        pattern: The pattern's name. One that is not known leaves the lung as it is.
        lung: The healthy lung in HU, of shape (z, y, x).
        wall_mm: Each voxel's distance from the chest wall.
        spacing: The voxel size in mm, along z, y and x.
        rng: The source of the texture's noise.
    """

    def noise(grain_mm: float) -> NDArray[Any]:
        """Return a smooth Gaussian random field with a std of 1."""
        white_noise = rng.standard_normal(lung.shape, np.float32)
        field = ndimage.gaussian_filter(white_noise, grain_mm / spacing, truncate=2.5)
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
            angle = rng.uniform(0, np.pi)
            across_mm = (y * np.cos(angle) + x * np.sin(angle)) * spacing[1] + noise(5)
            return np.where(across_mm % 13 < 2.2, -120, lung)
        case "subpleural line":
            return np.where(np.abs(wall_mm - 7) < 1.1, -230, lung)
        case "paraseptal emphysema":
            return np.where((np.abs(noise(4)) < 0.08) | (wall_mm > 12.8), -620, -1000)
        case "centrilobular emphysema":
            return np.where(noise(2) > 0.1, -1000, lung)
    return lung
