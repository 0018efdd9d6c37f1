"""Blob detection on an isotropic 1 mm grid, rotation-invariant shape features, and the network that ranks blobs.

Densities here are excess densities: HU above the lung's own median. benchmarks/fit_nodule_ranker.py fits the ranker,
and must be run again if the features change.
"""

import json
from dataclasses import dataclass, replace
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open
from safetensors.numpy import save_file
from scipy import ndimage
from scipy.special import expit

from wsi_ipf.core.arrays import Floats, Ints, LabelVolume
from wsi_ipf.ct.scans.scan import Scan, bounding_box

FloatVolume = NDArray[np.float32]
BlobFeatures = NDArray[np.float32]  # blobs x features

MARGIN_MM = 12  # around the lungs
VESSEL_HU = 380

# Density above the first counts for less, or vessels would drown ground glass. Above the second, it is clipped.
FAINT_HU = 250
SOLID_HU = 1100
SOLID_WEIGHT = 0.35

MIN_RESPONSE_HU = 10
PYRAMID_LEVEL_BY_DIAMETER_MM = {4: 0, 6: 0, 9: 1, 13: 1, 19: 1, 28: 2}
FAINT_DIAMETERS_MM = (9, 13, 19)  # these are also sought with the density clipped at `FAINT_HU`
MAX_BLOBS = 30_000  # of one size
RADII = np.array([0.17, 0.33, 0.5, 0.67, 0.85, 1.1, 1.4, 1.9], np.float32)  # of the sampled shells, in diameters

BUNDLED_RANKER_PATH = Path(str(files("wsi_ipf.ct") / "static/nodule-ranker.safetensors"))
SCORE_TEMPERATURE = 4  # keeps the best scores apart when they are rounded


def sphere_directions(count: int) -> Floats:
    """Return `count` unit vectors that are spread evenly over the sphere, on a Fibonacci spiral."""
    height = np.linspace(-1, 1, 2 * count + 1)[1::2]
    azimuth = np.arange(count) * np.pi * (3 - 5**0.5)
    radius = np.sqrt(1 - height**2)
    return np.column_stack([height, radius * np.sin(azimuth), radius * np.cos(azimuth)])


HEMISPHERE = sphere_directions(56)[:28]
DIRECTIONS = np.concatenate([HEMISPHERE, -HEMISPHERE]).astype(np.float32)  # the second half is opposite the first


@dataclass(frozen=True)
class BlobRanker:
    """A small multilayer perceptron that scores blobs by their features.

    Attributes:
        layers: Each layer's weights, inputs x outputs, with the bias as a last row.
        patients: The patients of LIDC-IDRI whose nodules or lungs it was trained on.
    """

    layers: list[NDArray[np.float32]]
    patients: list[str]

    @staticmethod
    @cache
    def load_bundled() -> "BlobRanker":
        """Load the ranker that ships with the package."""
        with safe_open(BUNDLED_RANKER_PATH, "np") as file:
            layers = [file.get_tensor(name) for name in sorted(file.keys())]
            return BlobRanker(layers, json.loads(file.metadata()["patients"]))

    def save(self, path: Path) -> None:
        """Write the ranker as a safetensors file."""
        layers = {str(index): np.ascontiguousarray(layer) for index, layer in enumerate(self.layers)}
        save_file(layers, path, {"patients": json.dumps(self.patients)})

    def scores(self, features: BlobFeatures) -> Floats:
        """Return a score from 0 to 1 for each blob. The scores rank blobs, and are not probabilities."""
        *hidden_layers, output_layer = self.layers
        for layer in hidden_layers:
            features = np.maximum(features @ layer[:-1] + layer[-1], 0)
        logits = (features @ output_layer[:-1] + output_layer[-1])[:, 0]
        return expit(logits.astype(float) / SCORE_TEMPERATURE)


def excess_density(scan: Scan, lungs: LabelVolume) -> tuple[Scan, FloatVolume]:
    """Return the 1 mm grid around the lungs, for its geometry, and the excess density on it.

    The excess is zero outside the lungs, so that a nodule on the pleura stands free.
    """
    kernel = np.ones((3, 3), np.uint8)
    interior = np.stack([cv2.erode(np.minimum(plane, 1), kernel) for plane in lungs]) > 0
    background = np.median(scan.hu[lungs > 0][::16])
    excess = np.where(interior, scan.hu - np.int16(background), 0).astype(np.int16)
    grid = resample_isotropic(scan, lungs, excess)
    return grid, np.maximum(grid.hu, -50).astype(np.float32)


def find_blobs(scan: Scan, lungs: LabelVolume, excess: FloatVolume) -> tuple[Floats, BlobFeatures]:
    """Find every blob in the lungs, at six scales.

    Args:
        scan: The scan.
        lungs: Its lung mask.
        excess: The volume that `excess_density` returns for them.

    Returns:
        Each blob's z, y, x on the 1 mm grid and its diameter (N x 4), and its features for the ranker.
    """
    faint = np.minimum(excess, FAINT_HU)
    pyramid = gaussian_pyramid(faint + np.float32(SOLID_WEIGHT) * (np.minimum(excess, SOLID_HU) - faint))
    faint_pyramid = gaussian_pyramid(faint)
    lung_mask = resample_isotropic(scan, lungs, np.minimum(lungs, 1) * np.int16(100)).hu > 50
    # Blurring removes the scanner's noise, and with it the seam around the nodules that the ranker was trained on.
    blurred_pyramid = [gaussian_blur_3d(volume, 0.6) for volume in pyramid]
    geometry = []
    features = []
    for diameter, level in PYRAMID_LEVEL_BY_DIAMETER_MM.items():
        voxel_mm = 2**level
        blurred = blurred_pyramid[level]
        volumes = [pyramid[level]]
        if diameter in FAINT_DIAMETERS_MM:
            volumes.append(faint_pyramid[level])
        for volume in volumes:
            centres, responses = _find_dog_peaks(volume, diameter / voxel_mm)
            ray_points = centres[:, None, None] + diameter / voxel_mm * RADII[:, None, None] * DIRECTIONS
            in_lung = _read_voxels(lung_mask, (ray_points * voxel_mm + 0.5).astype(int))
            shapes = _shape_features(sample_volume(blurred, centres), sample_volume(blurred, ray_points), in_lung)
            diameters = np.full(len(centres), diameter)
            geometry.append(np.column_stack([centres * voxel_mm, diameters]))
            features.append(np.column_stack([shapes, np.log(diameters), np.log(responses)]).astype(np.float32))
    return np.concatenate(geometry), np.concatenate(features)


def _find_dog_peaks(volume: FloatVolume, diameter: float) -> tuple[Floats, FloatVolume]:
    """Return the positions and heights of the peaks of a difference of Gaussians, for a diameter in voxels."""
    blurred = gaussian_blur_3d(volume, diameter / 4)
    response = blurred - gaussian_blur_3d(blurred, 1.25 * diameter / 4)
    peaks = find_local_maxima(response, MIN_RESPONSE_HU)
    strongest = np.argsort(-response[tuple(peaks.T)], kind="stable")[:MAX_BLOBS]
    peaks = peaks[strongest]
    # A parabola through three voxels on each axis places the peak between voxels.
    before, at_peak, after = (
        _read_voxels(response, peaks[:, None] + sign * np.eye(3, dtype=int)) for sign in (-1, 0, 1)
    )
    offsets = (after - before) / (2 * (2 * at_peak - before - after) + 1e-6)
    return peaks + offsets, _read_voxels(response, peaks)


def _shape_features(centre: FloatVolume, rays: FloatVolume, in_lung: NDArray[np.bool_]) -> BlobFeatures:
    """Describe blobs in a way that does not change when they are rotated.

    Args:
        centre: The density at each blob's centre.
        rays: The densities around it, blobs x `RADII` x `DIRECTIONS`.
        in_lung: Whether each of those samples lies in the lungs.
    """
    background = _local_background(rays, in_lung)
    # Outside the lungs the volume is 0, which would be a step in lung that is denser than usual.
    rays = np.where(in_lung, rays - background[:, None, None], 0)
    core = np.maximum(rays[:, 0].mean(1), 20)[:, None]
    unbroken = np.minimum.accumulate(rays, 1)[:, 2:]  # what leaves the blob without a gap, as a vessel does
    two_sided = np.minimum(unbroken[..., : len(HEMISPHERE)], unbroken[..., len(HEMISPHERE) :])
    shell_quantiles = _direction_quantiles(rays, (0, 0.1, 0.3, 0.5, 0.7, 0.85, 0.95, 1))
    unbroken_quantiles = _direction_quantiles(unbroken, (0.5, 0.8, 0.92, 0.97, 1))
    two_sided_quantiles = _direction_quantiles(two_sided, (0.9, 1))

    middle_shells = rays[:, 1:6]
    second_moments = np.einsum("nrd,da,db->nrab", middle_shells, DIRECTIONS, DIRECTIONS, optimize=True) / len(
        DIRECTIONS
    )
    eigenvalues = np.linalg.eigvalsh(second_moments)
    elongation = eigenvalues - eigenvalues.mean(2, keepdims=True)
    asymmetry = np.linalg.norm(middle_shells @ DIRECTIONS, axis=2) / len(DIRECTIONS)

    densities = _join_features(centre - background, background, shell_quantiles, unbroken_quantiles)
    shape = _join_features(
        shell_quantiles[..., (3, 5, 7)], unbroken_quantiles[..., (2, 4)], two_sided_quantiles, elongation, asymmetry
    )
    relative = shape / core
    return _join_features(np.arcsinh(densities / 80), np.arcsinh(2 * relative), in_lung.mean(2, dtype=np.float32))


def _local_background(rays: FloatVolume, in_lung: NDArray[np.bool_]) -> FloatVolume:
    """Return the lower quartile of the lung's density in each blob's three outer shells, or 0 if they hold no lung."""
    num_blobs = len(rays)
    outer = np.where(in_lung[:, -3:], rays[:, -3:], SOLID_HU)  # so that samples outside the lungs sort last
    ascending = np.sort(outer.reshape(num_blobs, 3 * len(DIRECTIONS)))
    num_in_lung = in_lung[:, -3:].sum((1, 2))
    return ascending[np.arange(num_blobs), num_in_lung // 4] * (num_in_lung > 0)


def _direction_quantiles(values: FloatVolume, quantiles: tuple[float, ...]) -> FloatVolume:
    """Return nearest-rank quantiles over the last axis."""
    ranks = np.round(np.array(quantiles) * (values.shape[-1] - 1)).astype(int)
    return np.sort(values)[..., ranks]


def _join_features(*parts: NDArray[np.float32]) -> BlobFeatures:
    """Flatten each part to a row for each blob, and join the rows. The widths are explicit, as there may be no blob."""
    return np.concatenate([part.reshape(len(part), np.prod(part.shape[1:], dtype=int)) for part in parts], 1)


def resample_isotropic(scan: Scan, lungs: LabelVolume, values: NDArray[np.int16]) -> Scan:
    """Resample values from the scan's own grid to a 1 mm grid around the lungs."""
    first, last = bounding_box(lungs)
    shape = (last - first) * scan.spacing + 2 * MARGIN_MM
    grid = replace(scan, hu=values).resample(first - MARGIN_MM / scan.spacing, shape, (1, 1, 1))
    # Resampling repeats the outermost slices, which would stretch a nodule there into a tube.
    slice_corners = grid.index_to_lps(np.outer(np.arange(len(grid.hu)), (1, 0, 0)))
    z_in_scan = scan.lps_to_index(slice_corners)[:, 0]
    grid.hu[(z_in_scan < -1) | (z_in_scan > len(lungs))] = 0
    return grid


def suppress_vessels(excess: FloatVolume) -> FloatVolume:
    """Give solid structures the density of their surroundings, as they would outshine ground glass."""
    solid = ndimage.binary_dilation(excess > VESSEL_HU, iterations=2)
    clear = (~solid).astype(np.float32)
    surroundings = gaussian_blur_3d(excess * clear, 1.5) / (gaussian_blur_3d(clear, 1.5) + np.float32(0.05))
    return np.where(solid, surroundings, excess)


def gaussian_blur_3d(volume: FloatVolume, sigma: float) -> FloatVolume:
    """Blur a volume with OpenCV, first within slices and then across them. `sigma` is in voxels."""
    planes = np.stack([cv2.GaussianBlur(plane, (0, 0), sigma) for plane in volume])
    kernel = cv2.getGaussianKernel(2 * round(3 * sigma) + 1, sigma)
    blurred = cv2.sepFilter2D(planes.reshape(len(volume), -1), -1, np.ones(1), kernel)
    return blurred.reshape(volume.shape)  # type: ignore[return-value]


def gaussian_pyramid(volume: FloatVolume) -> list[FloatVolume]:
    """Return a 1 mm volume at 1, 2 and 4 mm."""
    levels = [volume]
    while len(levels) < 3:
        levels.append(gaussian_blur_3d(levels[-1], 0.7)[::2, ::2, ::2].copy())
    return levels


def find_local_maxima(volume: FloatVolume, threshold: float) -> Ints:
    """Return the z, y, x of each voxel above the threshold that no neighbour exceeds. The end slices are skipped."""
    dilated = np.stack([cv2.dilate(plane, np.ones((3, 3), np.uint8)) for plane in volume])
    inner = volume[1:-1]
    is_peak = (inner > threshold) & (inner >= dilated[:-2]) & (inner >= dilated[1:-1]) & (inner >= dilated[2:])
    peaks = np.transpose(np.unravel_index(np.flatnonzero(is_peak), is_peak.shape))
    return peaks + np.array([1, 0, 0])


def sample_volume(volume: FloatVolume, points: Floats) -> FloatVolume:
    """Interpolate the volume linearly at points whose last axis is z, y, x."""
    return ndimage.map_coordinates(volume, np.moveaxis(points, -1, 0), order=1)


def _read_voxels(volume: NDArray[Any], voxels: Ints) -> NDArray[Any]:
    """Return the values of voxels whose last axis is z, y, x. Indices beyond the volume are clipped."""
    clipped = voxels.clip(0, np.array(volume.shape) - 1)
    return volume[tuple(np.moveaxis(clipped, -1, 0))]
