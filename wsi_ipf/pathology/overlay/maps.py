"""A slide's map of probabilities: its tokens' logits, smoothed across patches and clipped to the section."""

import base64
import math
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import contourpy
import cv2
import numpy as np
import shapely
import tifffile
from numpy.typing import NDArray

from classify.metrics import THRESHOLD
from wsi_ipf.core.arrays import Ints, Mask
from wsi_ipf.core.errors import InputError
from wsi_ipf.experiment.results import OVERLAYS_DIR
from wsi_ipf.pathology.overlay.scores import CELL_COLUMNS, ScoredSlide
from wsi_ipf.pathology.slides.base import Box
from wsi_ipf.pathology.slides.tiler import PatchGrid
from wsi_ipf.pathology.store.section import rasterise_regions, read_section

if TYPE_CHECKING:
    from wsi_ipf.pathology.classifiers.tokens import TokenLogits

# A map is as fine as the slide's overview, within these limits along a patch's side.
MIN_PX_PER_PATCH = 32
MAX_PX_PER_PATCH = 128
MAX_PIXELS = 16e6
SMOOTHING_PATCHES = 1.5 / 16  # the Gaussian's std: one and a half tokens of the default model
MIN_SMOOTHING_TOKENS = 0.5  # for coarser tokens
OUTLINE_TOLERANCE_PX = 0.25
MIN_INNER_COVERAGE = 0.9
MIN_PATCHES_FOR_BIAS = 9

Image32 = NDArray[np.float32]


class ProbabilityMap(NamedTuple):
    """A slide's probabilities, from its top left corner.

    Attributes:
        values: A channel for each class in `Classes.columns`, C x H x W. It is NaN off the scored tissue.
        downsample: The slide's full-resolution pixels along one pixel of the map.
        tokens_across: The number of tokens along a patch's side. With 1, the map shows whole patches.
    """

    values: Image32
    downsample: int
    tokens_across: int

    @property
    def called_masks(self) -> list[Mask]:
        """For each channel, the pixels that are called its class."""
        if len(self.values) == 1:
            return [self.values[0] >= THRESHOLD]
        highest = np.where(np.isnan(self.values[0]), -1, self.values.argmax(0))
        return [highest == index for index in range(len(self.values))]

    @property
    def shares(self) -> list[float | None]:
        """For each channel, the share of the scored tissue that is called its class. None if no tissue is shown."""
        scored = np.count_nonzero(~np.isnan(self.values[0]))
        return [np.count_nonzero(mask) / scored if scored else None for mask in self.called_masks]

    def outline_regions(self, channel: int) -> list[tuple[shapely.Polygon, list[float]]]:
        """Return each connected region that is called a channel's class, with the mean of every channel over it.

        The polygons are in the slide's full-resolution pixels.
        """
        mask = self.called_masks[channel]
        _, labels = cv2.connectedComponents(mask.view(np.uint8), connectivity=4)
        sums = np.array([np.bincount(labels[mask], values[mask]) for values in self.values])
        counts = np.bincount(labels[mask])
        # Just above a half, the contour passes between two pixels that touch only at a corner.
        contours = contourpy.contour_generator(z=np.pad(mask, 1), fill_type="OuterOffset").filled(0.5 + 1e-6, 2)
        regions = []
        for points, offsets in zip(*contours, strict=True):
            column, row = np.rint(points[0]).astype(int) - 1  # the nearest pixel lies inside
            label = labels[row, column]
            shell, *holes = np.split((points - 0.5).round(1) * self.downsample, offsets[1:-1])
            polygon = shapely.Polygon(shell, holes).simplify(OUTLINE_TOLERANCE_PX * self.downsample)
            regions.append((polygon, (sums[:, label] / counts[label]).tolist()))
        return regions


def render_map(slide: ScoredSlide) -> ProbabilityMap:
    """Return a slide's map: of its tokens if the model's scores were split among them, and otherwise of its patches."""
    facts = slide.facts
    patch_px = int(slide.patches["size"].iloc[0])
    wanted = np.clip(facts["overview_downsample"], patch_px / MAX_PX_PER_PATCH, patch_px / MIN_PX_PER_PATCH)
    downsample = max(int(wanted), math.ceil(math.sqrt(facts["width"] * facts["height"] / MAX_PIXELS)))
    shape = math.ceil(facts["height"] / downsample), math.ceil(facts["width"] / downsample)
    section = _section_mask(slide, shape, downsample)

    tokens = slide.read_tokens() if slide.read_tokens else None
    if tokens and slide.overlapping_tokens:
        tokens = tokens.join(slide.overlapping_tokens)
    if tokens and tokens.side > 1:
        values = _map_tokens(tokens, len(slide.classes.columns), section, downsample)
    else:
        values = _map_patches(slide, tokens, shape, downsample)
    values[:, ~section] = np.nan
    return ProbabilityMap(values, downsample, tokens.side if tokens else 1)


def _map_tokens(tokens: "TokenLogits", channels: int, section: Mask, downsample: int) -> Image32:
    """Return the probabilities of the tokens' logits, after a blur to which only the section contributes."""
    logits = tokens.logits[:, 1:] - tokens.logits[:, :1]
    is_border = tokens.is_border
    logits = logits - estimate_position_bias(logits[~is_border & _lie_within(tokens.places, section, downsample)])
    image = paste_patches(logits[~is_border], tokens.places[~is_border], section.shape, downsample)
    _fill_gaps(image, paste_patches(logits[is_border], tokens.places[is_border], section.shape, downsample))

    is_scored = ~np.isnan(image[0]) & section
    std = tokens.places[0, 2] / downsample * max(SMOOTHING_PATCHES, MIN_SMOOTHING_TOKENS / tokens.side)

    def blur(channel: Image32) -> Image32:
        scored_values = np.where(is_scored, channel, np.float32(0))
        return np.asarray(cv2.GaussianBlur(scored_values, (0, 0), std, borderType=cv2.BORDER_CONSTANT))[is_scored]

    weights = blur(np.ones(section.shape, np.float32))
    smooth = np.stack([np.zeros_like(weights), *(blur(channel) / weights for channel in image)])
    values = np.full((channels, *section.shape), np.nan, np.float32)
    values[:, is_scored] = _softmax(smooth, axis=0)[-channels:]  # of two classes, a table has only the second
    return values


def estimate_position_bias(logits: Image32) -> Image32:
    """Return what a token's place in its patch adds to its logits, from patches x C x side x side.

    It would repeat across the map as a grid. The median over patches takes no real edge for it, and is shrunk by the
    share of its variance that chance explains, as in James and Stein's estimator.
    """
    if len(logits) < MIN_PATCHES_FOR_BIAS:
        return np.zeros(logits.shape[1:], np.float32)
    centred = logits - logits.mean((2, 3), keepdims=True)
    median = np.median(centred, axis=0)
    median -= median.mean((1, 2), keepdims=True)
    by_chance = math.pi / 2 * centred.var(0, ddof=1).mean() / len(logits)  # the variance of a normal sample's median
    return median * (1 - by_chance / median.var()) if median.var() > by_chance else np.zeros_like(median)


def _lie_within(places: Ints, section: Mask, downsample: int) -> Mask:
    """Return which patches lie almost wholly in the section."""
    grid = PatchGrid(places[:, 0], places[:, 1], int(places[0, 2]))
    return grid.mask_fractions(section, downsample) > MIN_INNER_COVERAGE


def _map_patches(slide: ScoredSlide, tokens: "TokenLogits | None", shape: tuple[int, int], downsample: int) -> Image32:
    """Return the probabilities of the table's patches, with those of the border patches where there is none."""
    rows = slide.map_patches
    probabilities = rows[list(slide.classes.columns.values())].to_numpy(np.float32)
    values = paste_patches(probabilities[..., None, None], rows[CELL_COLUMNS].to_numpy(np.int64), shape, downsample)
    if tokens:
        border = _softmax(tokens.logits[tokens.is_border], axis=1)[:, -len(values) :]
        _fill_gaps(values, paste_patches(border, tokens.places[tokens.is_border], shape, downsample))
    return values


def _softmax(logits: Image32, axis: int) -> Image32:
    odds = np.exp(logits - logits.max(axis, keepdims=True))
    return odds / odds.sum(axis, keepdims=True)


def _fill_gaps(image: Image32, filling: Image32) -> None:
    np.copyto(image, filling, where=np.isnan(image))


def paste_patches(values: Image32, places: Ints, shape: tuple[int, ...], downsample: float) -> Image32:
    """Return an image of the patches' values, C x H x W, averaged where patches overlap and NaN where there is none.

    Args:
        values: Patches x C x side x side.
        places: Each patch's x, y and size, in the slide's full-resolution pixels.
        shape: The image's height and width.
        downsample: The slide's full-resolution pixels along one pixel of the image.
    """
    total = np.zeros((values.shape[1], *shape), np.float32)
    count = np.zeros(shape, np.float32)

    def locate(start: int, size: int, limit: int) -> tuple[slice, Ints]:
        """Return the pixels whose centres lie in a patch along one axis, and the token under each."""
        first, stop = (min(limit, max(0, math.ceil(edge / downsample - 0.5))) for edge in (start, start + size))
        offsets = (np.arange(first, stop) + 0.5) * downsample - start
        return slice(first, stop), (offsets * values.shape[-1] // size).astype(np.int64)

    for patch, (x, y, size) in zip(values, places.tolist(), strict=True):
        rows, token_rows = locate(y, size, shape[0])
        columns, token_columns = locate(x, size, shape[1])
        total[:, rows, columns] += patch[:, token_rows[:, None], token_columns]
        count[rows, columns] += 1
    return np.divide(total, count, out=np.full_like(total, np.nan), where=count > 0)


def _section_mask(slide: ScoredSlide, shape: tuple[int, int], downsample: int) -> Mask:
    """Return the pixels of the map that lie in the section, and inside the slide's regions if it has any."""
    mask = np.ones(shape, bool)
    if section := read_section(slide.store.path, slide.entry):
        extent = Box(0, 0, shape[1] * downsample, shape[0] * downsample)
        mask = _resample(section.mask.astype(np.float32), section.downsample, extent, shape) >= 0.5
    if rings := slide.facts["regions"]:
        mask &= rasterise_regions(rings, shape, downsample)
    return mask


def resample_map(channel: Image32, downsample: float, region: Box, shape: tuple[int, int]) -> Image32:
    """Interpolate one channel of a map over a region of the slide, as an image of this height and width."""
    is_scored = ~np.isnan(channel)
    weights = _resample(is_scored.astype(np.float32), downsample, region, shape)
    total = _resample(np.nan_to_num(channel), downsample, region, shape)
    return np.divide(total, weights, out=np.full_like(total, np.nan), where=weights >= 0.5).clip(0, 1)


def _resample(image: Image32, downsample: float, region: Box, shape: tuple[int, int]) -> Image32:
    """Interpolate linearly an image of the whole slide over a region of it. The image's edge is repeated."""
    scale_x = region.width / downsample / shape[1]
    scale_y = region.height / downsample / shape[0]
    offset_x = region.x / downsample + (scale_x - 1) / 2
    offset_y = region.y / downsample + (scale_y - 1) / 2
    matrix = np.array([[scale_x, 0, offset_x], [0, scale_y, offset_y]])
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return np.asarray(cv2.warpAffine(image, matrix, shape[::-1], flags=flags, borderMode=cv2.BORDER_REPLICATE))


def read_probabilities(path: Path) -> Image32:
    """Read the finest level of a slide's OME-TIFF of probabilities, C x H x W."""
    try:
        values = tifffile.imread(path)
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(f"{path}: is missing or damaged ({error}). Run the command that wrote it again.") from error
    return values.reshape(-1, *values.shape[-2:])


def encode_for_viewer(folder: Path, fields: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return the map of a slide in the viewer's index as its page decodes it, or None if the folder has none.

    The values are deflated uint16, in which 0 is unscored and 1 to 65535 are the probabilities from 0 to 1.
    """
    if "map" not in fields:  # findings, or an earlier version's results
        return None
    try:
        values = read_probabilities(folder / OVERLAYS_DIR / fields["map"]["file"])
    except InputError:
        return None
    levels = np.nan_to_num(np.floor(values.astype(float) * 65534) + 1).astype("<u2")  # never rounded up to a threshold
    _, height, width = levels.shape
    deflated = base64.b64encode(zlib.compress(levels.tobytes(), level=1)).decode()
    return {"width": width, "height": height, "downsample": fields["map"]["downsample"], "deflated": deflated}


def describe_detail(slide: ScoredSlide, tokens_across: int) -> str:
    """Return the sentence that says what a slide's map is made of."""
    if tokens_across == 1:
        return "The map shows whole patches, as this model's scores cannot be split, or its tokens were not kept."
    if slide.entry.patch_um:
        return f"The map is smoothed from squares of {slide.entry.patch_um / tokens_across:.0f} µm."
    return f"The map is smoothed from {tokens_across} by {tokens_across} squares in each patch."
