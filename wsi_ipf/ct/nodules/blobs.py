"""Blob detection on an isotropic 1 mm grid, rotation-invariant shape features, and the network that ranks blobs."""

import json
from dataclasses import dataclass, replace
from functools import cache
from importlib.resources import files
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open
from safetensors.numpy import save_file
from scipy import ndimage
from scipy.special import expit

from wsi_ipf.core.arrays import Floats, Ints, LabelVolume
from wsi_ipf.ct.scans.scan import Scan, bounding_box

MARGIN_MM = 12
VESSEL_HU = 380  # above the lung's own density, like every density here

FloatVolume = NDArray[np.float32]

# Above the lung's own density. Density past the first counts for less, or vessels would drown ground glass.
FAINT_HU, SOLID_HU, SOLID_WEIGHT = 250, 1100, 0.35
LEAST_RESPONSE_HU = 10
HALVINGS = {4: 0, 6: 0, 9: 1, 13: 1, 19: 1, 28: 2}  # of the 1 mm grid, by diameter in mm
FAINT_DIAMETERS = (9, 13, 19)  # these are also sought with all that is solid cut down to `FAINT_HU`
MAX_BLOBS = 30_000  # of one size
RADII = np.array([0.17, 0.33, 0.5, 0.67, 0.85, 1.1, 1.4, 1.9], np.float32)  # in diameters

BlobFeatures = NDArray[np.float32]

BUNDLED_RANKER_PATH = Path(str(files("wsi_ipf.ct") / "static/nodule-ranker.safetensors"))
SOFTNESS = 4  # keeps the best scores apart when they are rounded


def sphere_directions(count: int) -> Floats:
    """Spread evenly over the sphere, on a golden spiral."""
    height, turn = np.linspace(-1, 1, 2 * count + 1)[1::2], np.arange(count) * np.pi * (3 - 5**0.5)
    return np.column_stack([height, *(np.sqrt(1 - height**2) * wave(turn) for wave in (np.sin, np.cos))])


def resample_isotropic(scan: Scan, lungs: LabelVolume, values: NDArray[np.int16]) -> Scan:
    """Values that are given on the scan's own grid, round the lungs."""
    first, last = bounding_box(lungs)
    shape = (last - first) * scan.spacing + 2 * MARGIN_MM
    grid = replace(scan, hu=values).resample(first - MARGIN_MM / scan.spacing, shape, (1, 1, 1))
    # Resampling repeats the outermost slices, which would stretch a nodule there into a tube.
    planes = scan.lps_to_index(grid.index_to_lps(np.outer(np.arange(len(grid.hu)), (1, 0, 0))))[:, 0]
    grid.hu[(planes < -1) | (planes > len(lungs))] = 0
    return grid


def excess_density(scan: Scan, lungs: LabelVolume) -> tuple[Scan, FloatVolume]:
    """Above the lung's own, and zero outside the lungs, so that a nodule on the pleura stands free."""
    inside = np.stack([cv2.erode(np.minimum(plane, 1), np.ones((3, 3), np.uint8)) for plane in lungs]) > 0
    background = np.median(scan.hu[lungs > 0][::16])
    grid = resample_isotropic(scan, lungs, np.where(inside, scan.hu - np.int16(background), 0).astype(np.int16))
    return grid, np.maximum(grid.hu, -50).astype(np.float32)


def suppress_vessels(excess: FloatVolume) -> FloatVolume:
    """Solid structures take the density of what surrounds them, as they would outshine ground glass."""
    solid = ndimage.binary_dilation(excess > VESSEL_HU, iterations=2)
    clear = (~solid).astype(np.float32)
    return np.where(
        solid, gaussian_blur_3d(excess * clear, 1.5) / (gaussian_blur_3d(clear, 1.5) + np.float32(0.05)), excess
    )


def gaussian_blur_3d(volume: FloatVolume, sigma: float) -> FloatVolume:
    planes = np.stack([cv2.GaussianBlur(plane, (0, 0), sigma) for plane in volume])
    kernel = cv2.getGaussianKernel(2 * round(3 * sigma) + 1, sigma)
    return cv2.sepFilter2D(planes.reshape(len(volume), -1), -1, np.ones(1), kernel).reshape(volume.shape)  # type: ignore[return-value]


def gaussian_pyramid(volume: FloatVolume) -> list[FloatVolume]:
    """At 1, 2 and 4 mm."""
    levels = [volume]
    while len(levels) < 3:
        levels.append(gaussian_blur_3d(levels[-1], 0.7)[::2, ::2, ::2].copy())
    return levels


def find_local_maxima(volume: FloatVolume, least: float) -> Ints:
    highest = np.stack([cv2.dilate(plane, np.ones((3, 3), np.uint8)) for plane in volume])
    middle = volume[1:-1]
    is_peak = (middle > least) & (middle >= highest[:-2]) & (middle >= highest[1:-1]) & (middle >= highest[2:])
    return np.transpose(np.unravel_index(np.flatnonzero(is_peak), is_peak.shape)) + np.array([1, 0, 0])


def sample_volume(volume: FloatVolume, points: Floats) -> FloatVolume:
    return ndimage.map_coordinates(volume, np.moveaxis(points, -1, 0), order=1)


HEMISPHERE = sphere_directions(56)[:28]
DIRECTIONS = np.concatenate([HEMISPHERE, -HEMISPHERE]).astype(np.float32)


def find_blobs(scan: Scan, lungs: LabelVolume, excess: FloatVolume) -> tuple[Floats, BlobFeatures]:
    """A row for each: z, y, x on the 1 mm grid and its diameter; and what the ranker sees of it."""
    faint = np.minimum(excess, FAINT_HU)
    levels = gaussian_pyramid(faint + np.float32(SOLID_WEIGHT) * (np.minimum(excess, SOLID_HU) - faint))
    faint_levels = gaussian_pyramid(faint)
    inside = resample_isotropic(scan, lungs, np.minimum(lungs, 1) * np.int16(100)).hu > 50
    # Blurring takes away the grain of the scanner, and with it the seam round the nodules that the ranker learned from.
    smooth = [gaussian_blur_3d(level, 0.6) for level in levels]
    places, features = [], []
    for diameter, halvings in HALVINGS.items():
        voxel = 2**halvings
        for searched in (levels, faint_levels) if diameter in FAINT_DIAMETERS else (levels,):
            centres, responses = _blobs(searched[halvings], diameter / voxel)
            points = centres[:, None, None] + diameter / voxel * RADII[:, None, None] * DIRECTIONS
            in_lung = inside[
                tuple(np.moveaxis((points * voxel + 0.5).astype(int).clip(0, np.array(inside.shape) - 1), -1, 0))
            ]
            shapes = _shape_features(
                sample_volume(smooth[halvings], centres), sample_volume(smooth[halvings], points), in_lung
            )
            sizes = np.full(len(centres), diameter)
            places.append(np.column_stack([centres * voxel, sizes]))
            features.append(np.column_stack([shapes, np.log(sizes), np.log(responses)]).astype(np.float32))
    return np.concatenate(places), np.concatenate(features)


def _blobs(volume: FloatVolume, diameter: float) -> tuple[Floats, FloatVolume]:
    """The peaks of a difference of Gaussians, placed between voxels by a parabola on each axis."""
    smooth = gaussian_blur_3d(volume, diameter / 4)
    response = smooth - gaussian_blur_3d(smooth, 1.25 * diameter / 4)
    peaks = find_local_maxima(response, LEAST_RESPONSE_HU)
    peaks = peaks[np.argsort(-response[tuple(peaks.T)], kind="stable")[:MAX_BLOBS]]

    def at(voxels: Ints) -> FloatVolume:
        return response[tuple(np.moveaxis(voxels.clip(0, np.array(response.shape) - 1), -1, 0))]

    before, here, after = (at(peaks[:, None] + sign * np.eye(3, dtype=int)) for sign in (-1, 0, 1))
    return peaks + (after - before) / (2 * (2 * here - before - after) + 1e-6), at(peaks)


def _shape_features(centre: FloatVolume, rays: FloatVolume, in_lung: NDArray[np.bool_]) -> BlobFeatures:
    """`rays` are blobs x radii x directions."""
    count = len(rays)
    outer = np.sort(np.where(in_lung[:, -3:], rays[:, -3:], SOLID_HU).reshape(count, 3 * len(DIRECTIONS)))
    lung_samples = in_lung[:, -3:].sum((1, 2))
    background = outer[np.arange(count), lung_samples // 4] * (lung_samples > 0)
    # Outside the lungs the volume is 0, which would be a step in lung that is denser than usual.
    rays = np.where(in_lung, rays - background[:, None, None], 0)
    core = np.maximum(rays[:, 0].mean(1), 20)[:, None]
    unbroken = np.minimum.accumulate(rays, 1)[:, 2:]  # what leaves the blob without a gap, as a vessel does
    through = np.minimum(unbroken[..., : len(HEMISPHERE)], unbroken[..., len(HEMISPHERE) :])
    shells, leaving = (
        _ranked(rays, (0, 0.1, 0.3, 0.5, 0.7, 0.85, 0.95, 1)),
        _ranked(unbroken, (0.5, 0.8, 0.92, 0.97, 1)),
    )
    moments = np.einsum("nrd,da,db->nrab", rays[:, 1:6], DIRECTIONS, DIRECTIONS, optimize=True) / len(DIRECTIONS)
    axes = np.linalg.eigvalsh(moments)
    stretch = axes - axes.mean(2, keepdims=True)
    lean = np.linalg.norm(rays[:, 1:6] @ DIRECTIONS, axis=2) / len(DIRECTIONS)

    def flat(*parts: NDArray[np.float32]) -> BlobFeatures:
        return np.concatenate([part.reshape(count, np.prod(part.shape[1:], dtype=int)) for part in parts], 1)

    densities = flat(centre - background, background, shells, leaving)
    relative = flat(shells[..., (3, 5, 7)], leaving[..., (2, 4)], _ranked(through, (0.9, 1)), stretch, lean) / core
    return flat(np.arcsinh(densities / 80), np.arcsinh(2 * relative), in_lung.mean(2, dtype=np.float32))


def _ranked(values: FloatVolume, shares: tuple[float, ...]) -> FloatVolume:
    """Quantiles over the directions."""
    return np.sort(values)[..., np.round(np.array(shares) * (values.shape[-1] - 1)).astype(int)]


@dataclass(frozen=True)
class BlobRanker:
    layers: list[BlobFeatures]  # inputs x outputs, with the bias as a last row
    patients: list[str]  # of LIDC-IDRI, whose nodules or lungs shaped it

    @staticmethod
    @cache
    def load_bundled() -> "BlobRanker":
        with safe_open(BUNDLED_RANKER_PATH, "np") as file:
            layers = [file.get_tensor(name) for name in sorted(file.keys())]
            return BlobRanker(layers, json.loads(file.metadata()["patients"]))

    def save(self, path: Path) -> None:
        layers = {str(number): np.ascontiguousarray(layer) for number, layer in enumerate(self.layers)}
        save_file(layers, path, {"patients": json.dumps(self.patients)})

    def scores(self, features: BlobFeatures) -> Floats:
        """From 0 to 1. They rank, and are no probabilities."""
        for layer in self.layers[:-1]:
            features = np.maximum(features @ layer[:-1] + layer[-1], 0)
        return expit((features @ self.layers[-1][:-1] + self.layers[-1][-1])[:, 0].astype(float) / SOFTNESS)
