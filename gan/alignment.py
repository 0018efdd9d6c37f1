"""Affine registration of greyscale images: keypoint matches propose a pose, and Lucas-Kanade steps refine it.

Coordinates are those of `grid_sample`: -1 to 1 across an image. A pose is a 3 x 3 affine map from one image's
coordinates to another's.

A keypoint is a dark or light blob, often a nucleus. Its frame is an affine map from the unit disc to the image, rotated
towards the brighter side, so that a blob has the same descriptor however the image is shifted, rotated or rescaled.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

ALIGNMENT_PX = 64  # the side of the greyscale images

# A keypoint's scale and its descriptor's radius, in pixels of a greyscale image before any zoom.
KEYPOINT_PX = 1.5
DESCRIPTOR_RADIUS_PX = 9.0
DESCRIPTOR_SAMPLES_ACROSS = 11
TRAINING_KEYPOINTS = 32  # in each training image
QUERY_KEYPOINTS = 4  # in each query, at each zoom
ZOOMS = tuple(2 ** (step / 4) for step in range(-2, 5))  # how much larger a copy may show the tissue
RIVAL_IMAGES = 4  # a keypoint's best match is judged against the mean of this many best
CPU_CHUNK_ELEMENTS = 2**19  # of the matrix of descriptor similarities, at one time
GPU_CHUNK_ELEMENTS = 2**28

REFINEMENT_RADII = (0.4, 0.6, 0.9, 1.5, 3.0)  # how far from the matched keypoint each Lucas-Kanade step looks
REFINEMENT_BAND_PX = (0.7, 2.5)


class Keypoints(NamedTuple):
    """The keypoints of a batch of images."""

    descriptors: Tensor  # images x keypoints x samples, of unit length
    frames: Tensor  # images x keypoints x 3 x 3

    @classmethod
    def concatenate(cls, parts: list["Keypoints"], dim: int) -> "Keypoints":
        """Join more images (`dim` 0), or more keypoints of the same images (`dim` 1)."""
        return cls(*(torch.cat(tensors, dim) for tensors in zip(*parts, strict=True)))


class PoseProposals(NamedTuple):
    """Several candidate matches for each query. Every tensor begins queries x proposals."""

    images: Tensor  # indices of training images
    poses: Tensor  # rough, from the query's coordinates to that training image's
    keypoints: Tensor  # the query's x and y near which the pose holds


def detect_training_keypoints(grey: Tensor) -> Keypoints:
    """Return the keypoints of training images, which are given as `to_greyscale` returns them."""
    return _detect_keypoints(grey, zoom=1.0, count=TRAINING_KEYPOINTS, mirrored=False)


def propose_poses(grey: Tensor, training: Keypoints, excluded: Tensor, count: int) -> PoseProposals:
    """Propose which training images each query shows, from its most distinctive keypoint matches.

    Args:
        grey: The queries, as `to_greyscale` returns them.
        training: The keypoints of all training images.
        excluded: Queries x training images, true for the pairs that must not match.
        count: The number of proposals for each query.
    """
    at_each_zoom = [_detect_keypoints(grey, zoom, QUERY_KEYPOINTS, mirrored=True) for zoom in ZOOMS]
    query = Keypoints.concatenate(at_each_zoom, dim=1)
    similarities = _best_similarity_per_image(query.descriptors, training.descriptors)
    similarities.masked_fill_(excluded[:, None], -1)
    best = similarities.topk(min(RIVAL_IMAGES, similarities.shape[-1]))
    # A plain edge resembles many images, and a copied keypoint just one.
    distinctiveness = 2 * best.values[..., 0] - best.values.mean(-1)
    query_keypoints = distinctiveness.topk(count).indices

    rows = torch.arange(len(grey), device=grey.device)[:, None]
    images = best.indices[rows, query_keypoints, 0]
    descriptors = query.descriptors[rows, query_keypoints, :, None]
    training_keypoints = (training.descriptors[images] @ descriptors)[..., 0].argmax(-1)
    frames = query.frames[rows, query_keypoints]
    poses = training.frames[images, training_keypoints] @ frames.inverse()
    return PoseProposals(images, poses, keypoints=frames[..., :2, 2])


def refine_poses(templates: Tensor, images: Tensor, poses: Tensor, keypoints: Tensor) -> Tensor:
    """Return better poses, by the inverse compositional algorithm of Baker and Matthews (2004).

    Args:
        templates: The greyscale images that the poses start from.
        images: The greyscale image that each template is aligned with.
        poses: The rough poses, N x 3 x 3.
        keypoints: A point in each template, N x 2. Each pose need only be right near its point.
    """
    side = ALIGNMENT_PX // 2
    device = templates.device
    centres = pixel_centres(side, device)
    template = band_pass(functional.avg_pool2d(templates, 2), *REFINEMENT_BAND_PX)
    gradients = torch.gradient(template, dim=(1, 2))
    gradient_y, gradient_x = (gradient.flatten(1)[:, None] * side / 2 for gradient in gradients)
    steepest_descent = torch.cat([gradient_x * centres.T, gradient_y * centres.T], 1)
    template = template.flatten(1)
    distances = torch.cdist(keypoints, centres[:, :2])
    for radius in REFINEMENT_RADII:
        warped, inside = warp_images(images[:, None], poses, side)
        warped = band_pass(warped[:, 0], *REFINEMENT_BAND_PX).flatten(1)
        weights = inside.flatten(1) * (1 - distances / radius).clamp(min=0)
        # The copy may have another contrast, or the opposite one.
        gain = ((weights * template.square()).sum(1) / ((weights * warped.square()).sum(1) + 1e-6)).sqrt()
        gain = gain * (weights * template * warped).sum(1).sign()
        error = (gain[:, None] * warped - template)[..., None]

        weighted = steepest_descent * weights[:, None]
        hessian = weighted @ steepest_descent.mT
        damping = (1e-4 * hessian.diagonal(dim1=1, dim2=2).sum(1) + 1e-3)[:, None, None]
        step = torch.linalg.solve(hessian + damping * torch.eye(6, device=device), weighted @ error)
        increment = functional.pad(step.view(-1, 2, 3).clamp(-0.2, 0.2), (0, 0, 0, 1))
        poses = poses @ (torch.eye(3, device=device) + increment).inverse()
    return poses


def warp_images(images: Tensor, poses: Tensor, side: int) -> tuple[Tensor, Tensor]:
    """Resample N x C x H x W images in the coordinates that the poses start from.

    Returns:
        The warped images, N x C x side x side, and a mask of the pixels that fell inside the originals.
    """
    points = (poses[:, :2] @ pixel_centres(side, images.device).T).unflatten(2, (side, side))
    warped = functional.grid_sample(images, points.permute(0, 2, 3, 1), padding_mode="border", align_corners=False)
    inside = torch.maximum(points[:, 0].abs(), points[:, 1].abs()) <= 1
    return warped, inside


def to_greyscale(images: Tensor) -> Tensor:
    """Convert uint8 images, N x 3 x H x W, to floats of 0 to 255, N x ALIGNMENT_PX x ALIGNMENT_PX."""
    grey = images.float().mean(1, keepdim=True)
    return functional.interpolate(grey, (ALIGNMENT_PX, ALIGNMENT_PX), mode="bicubic", antialias=True)[:, 0]


def band_pass(images: Tensor, fine_px: float, coarse_px: float) -> Tensor:
    """Return the difference of Gaussians with these two sigmas, over the last two dimensions of square images."""
    positions = torch.arange(images.shape[-1], device=images.device)

    def blur(sigma: float) -> Tensor:
        distances = (positions[:, None] - positions).abs() / sigma
        weights = (-0.5 * distances.square()).masked_fill(distances > 4, -torch.inf).softmax(1)
        return weights @ images @ weights.T

    return blur(fine_px) - blur(coarse_px)


def pixel_centres(side: int, device: torch.device) -> Tensor:
    """Return the homogeneous coordinates (x, y, 1) of a square image's pixels, row by row."""
    steps = (2 * torch.arange(side, device=device) + 1) / side - 1
    points = torch.cartesian_prod(steps, steps).flip(1)
    return functional.pad(points, (0, 1), value=1)


def _best_similarity_per_image(query: Tensor, training: Tensor) -> Tensor:
    """Return each query descriptor's best similarity in each training image: queries x keypoints x training images."""
    flat_query = query.flatten(0, 1)
    chunk_elements = GPU_CHUNK_ELEMENTS if query.is_cuda else CPU_CHUNK_ELEMENTS
    chunk_size = max(1, chunk_elements // (len(flat_query) * training.shape[1]))
    best = [
        (chunk.flatten(0, 1) @ flat_query.T).unflatten(0, chunk.shape[:2]).amax(1)
        for chunk in training.split(chunk_size)
    ]
    return torch.cat(best).T.unflatten(0, query.shape[:2]).contiguous()


def _detect_keypoints(grey: Tensor, zoom: float, count: int, mirrored: bool) -> Keypoints:
    """Find and describe each image's `count` strongest blobs. With `mirrored`, each one's mirror image is added."""
    response = band_pass(grey, KEYPOINT_PX * zoom, 2 * KEYPOINT_PX * zoom)
    centres, signs = _find_extrema(response, count, margin=round(0.8 * DESCRIPTOR_RADIUS_PX * zoom))
    radius = 2 * DESCRIPTOR_RADIUS_PX * zoom / ALIGNMENT_PX
    disc = _unit_disc_points(grey.device)

    # The orientation is the direction of the intensity centroid.
    surroundings = _sample_at(grey, centres[:, :, None] + radius * disc) * signs[..., None]
    window = (1 - disc.square().sum(1, keepdim=True)).clamp(min=0)
    x, y = (surroundings @ (disc * window)).unbind(-1)
    angle = torch.atan2(y, x)
    rotations = torch.stack([angle.cos(), -angle.sin(), angle.sin(), angle.cos()], -1).unflatten(-1, (2, 2))
    frames = torch.eye(3, device=grey.device).repeat(*angle.shape, 1, 1)
    frames[..., :2, :2] = radius * rotations
    frames[..., :2, 2] = centres
    if mirrored:
        frames = torch.cat([frames, frames * frames.new_tensor([1, -1, 1])], 1)
        signs = signs.repeat(1, 2)

    detail = band_pass(grey, 0.6 * KEYPOINT_PX * zoom, 1.5 * KEYPOINT_PX * zoom)
    points = disc @ frames[..., :2, :2].mT + frames[..., None, :2, 2]
    samples = _sample_at(detail, points) * signs[..., None]
    samples = samples - samples.mean(-1, keepdim=True)
    # The square root keeps the blob itself, which all keypoints share, from outweighing its surroundings.
    descriptors = functional.normalize(samples.sign() * samples.abs().sqrt(), dim=-1)
    return Keypoints(descriptors, frames)


def _find_extrema(response: Tensor, count: int, margin: int) -> tuple[Tensor, Tensor]:
    """Return the sub-pixel x and y of each image's strongest extrema, and their signs, away from the margin."""
    strength = response.abs()
    searched = slice(margin - 1, 1 - margin or None)
    window = strength[:, searched, searched]
    vertical_max = torch.maximum(torch.maximum(window[:, :-2], window[:, 1:-1]), window[:, 2:])
    local_max = torch.maximum(torch.maximum(vertical_max[..., :-2], vertical_max[..., 1:-1]), vertical_max[..., 2:])
    inner = window[:, 1:-1, 1:-1]
    indices = (inner * (inner == local_max)).flatten(1).topk(count).indices
    y = indices // inner.shape[-1] + margin
    x = indices % inner.shape[-1] + margin
    image = torch.arange(len(response), device=response.device)[:, None]

    def subpixel_offset(before: Tensor, after: Tensor) -> Tensor:
        """Return the vertex of the parabola through an extremum and its two neighbours."""
        curvature = (2 * strength[image, y, x] - before - after).clamp(min=1e-6)
        return ((after - before) / (2 * curvature)).clamp(-0.5, 0.5)

    exact_x = x + subpixel_offset(strength[image, y, x - 1], strength[image, y, x + 1])
    exact_y = y + subpixel_offset(strength[image, y - 1, x], strength[image, y + 1, x])
    centres = (2 * torch.stack([exact_x, exact_y], -1) + 1) / ALIGNMENT_PX - 1
    return centres, response[image, y, x].sign()


def _unit_disc_points(device: torch.device) -> Tensor:
    """Return the points of a square grid that lie in the unit disc, at which a descriptor samples."""
    steps = torch.linspace(-1, 1, DESCRIPTOR_SAMPLES_ACROSS, device=device)
    points = torch.cartesian_prod(steps, steps)
    return points[points.square().sum(1) <= 1.001]


def _sample_at(grey: Tensor, points: Tensor) -> Tensor:
    """Interpolate N x H x W images at N x keypoints x samples x 2 points."""
    return functional.grid_sample(grey[:, None], points, padding_mode="border", align_corners=False)[:, 0]
