"""Batches of a view's patches: in order, class-balanced, or read again from the slides at high resolution."""

import math
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import groupby, islice
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from classify.training import BalancedSampler
from wsi_ipf.core.arrays import Pixels
from wsi_ipf.core.digests import sampled_file_digest
from wsi_ipf.core.errors import InputError, Message, Problem, SlideError, raise_if_problems
from wsi_ipf.core.threads import ThreadPool, available_cores
from wsi_ipf.pathology.cohort.sources import content_digests
from wsi_ipf.pathology.slides.base import Box, Slide
from wsi_ipf.pathology.slides.canvas import SlideCanvas, resample_window, resize_pixels
from wsi_ipf.pathology.slides.formats import open_slide
from wsi_ipf.pathology.slides.tiler import RESAMPLING_MARGIN_PX
from wsi_ipf.pathology.store import Entry, View
from wsi_ipf.workflow.devices import ComputeConfig

PATCHES_PER_READ = 16  # patches that a thread reads at a time
MAX_READERS = 8  # more would only compete for the interpreter
BATCH_AT_224_PX = {"cpu": 16, "cuda": 256}
MAX_BATCH = {"cpu": 64, "cuda": 1024}
MAX_RESIZED_PIXELS = 2**24  # at a time: 200 MB in float32

MEMORY_BUDGET_VARIABLE = "WSI_IPF_PATCH_MEMORY_GB"
MEMORY_BUDGET_GB = 8.0

MAX_UPSAMPLING = 2  # a scan at 10x passes for a model of 20x, and a coarser one does not
WHY_SLIDES_ARE_READ = "A foundation model reads each patch from its slide, at about 0.5 µm a pixel"


def inference_batch_size(side: int, compute: ComputeConfig) -> int:
    """Return the batch size for images of `side` px, which gives about as many pixels at every size.

    A fixed size would leave a device idle with small images, and exhaust its memory with large ones.
    """
    device_type = compute.device.type
    images = min(BATCH_AT_224_PX[device_type] * 224**2 // side**2, MAX_BATCH[device_type])
    if images < PATCHES_PER_READ:
        return max(1, images)
    return images // PATCHES_PER_READ * PATCHES_PER_READ


def iter_batches(view: View, side: int, compute: ComputeConfig) -> Iterator[Tensor]:
    """Yield a view's patches in order, resized as for training, and read ahead so that the device does not wait.

    Batches are uint8 and channels-last, N x 3 x side x side, on the device of `compute`.
    """
    on_gpu = compute.device.type == "cuda"
    resize = BatchResizer(view.size, side, compute.device)
    batch_size = inference_batch_size(side, compute)
    read_side = view.size if on_gpu else side  # a GPU resizes for itself
    runs = _read_ahead(view, read_side, length=min(PATCHES_PER_READ, batch_size), pinned=on_gpu)
    runs_per_batch = max(1, batch_size // PATCHES_PER_READ)
    while batch := list(islice(runs, runs_per_batch)):
        images = torch.cat([run.to(compute.device, non_blocking=True) for run in batch])
        yield resize(images.permute(0, 3, 1, 2))


class BatchResizer:
    """`resize_pixels` for whole batches on their device. Only a value that falls on a half may round otherwise.

    Args:
        size: The width of the images that it is given, in pixels.
        side: The width of those that it returns.
        device: Where the images are.
    """

    def __init__(self, size: int, side: int, device: torch.device) -> None:
        self.side = side
        # Resizing is linear, so what it makes of each single column is the weight of that column.
        self.weights = torch.from_numpy(resize_pixels(np.eye(size, dtype=np.float32), side, size)).to(device)

    def __call__(self, images: Tensor) -> Tensor:
        """Resize uint8 images, N x 3 x size x size, to N x 3 x side x side."""
        if images.shape[-1] == self.side:
            return images
        chunks = images.split(max(1, MAX_RESIZED_PIXELS // images.shape[-1] ** 2))
        return torch.cat([self._resize(chunk) for chunk in chunks])

    def _resize(self, images: Tensor) -> Tensor:
        values = self.weights.T @ (images.contiguous().float() @ self.weights)
        if images.shape[-1] == 2 * self.side:  # only in halving does OpenCV round halves up
            values += 1 / 8
        return values.round_().clamp_(0, 255).to(torch.uint8, memory_format=torch.channels_last)


def _read_ahead(view: View, side: int, length: int, pinned: bool) -> Iterator[Tensor]:
    """Yield runs of up to `length` patches, N x side x side x 3, which threads read, check and resize."""
    read = view.reader()
    count = len(view)

    def read_run(start: int) -> Tensor:
        run = _allocate_pixels((min(length, count - start), side, side, 3), pinned)
        for index, patch in enumerate(run.numpy(), start):
            patch[:] = resize_pixels(read(index), side, side)
        return run

    with ThreadPool(min(available_cores(), MAX_READERS)) as readers:
        yield from readers.imap(read_run, range(0, count, length))


def _allocate_pixels(shape: tuple[int, ...], pinned: bool) -> Tensor:
    """Return an empty uint8 tensor. A GPU copies from `pinned` memory while the host goes on."""
    try:
        return torch.empty(shape, dtype=torch.uint8, pin_memory=pinned)
    except RuntimeError:  # the system limits how much may be pinned
        return torch.empty(shape, dtype=torch.uint8)


def memory_budget() -> float:
    """Return the bytes of patches that a loader may hold in memory."""
    try:
        return float(os.environ.get(MEMORY_BUDGET_VARIABLE, MEMORY_BUDGET_GB)) * 1e9
    except ValueError as error:
        raise InputError(
            f"{MEMORY_BUDGET_VARIABLE} must be a number of gigabytes, such as {MEMORY_BUDGET_GB:g}."
        ) from error


class BalancedPatchLoader:
    """Class-balanced training batches of a view's patches.

    The patches are held in memory if they fit `memory_budget`, and are otherwise read from the store at every step. The
    batches are the same either way.

    Args:
        view: The training patches.
        size: The width of the images, in pixels.
        class_of: Gives the class index of an entry's patches.
        seed: With the step, it decides each batch.
        compute: Gives the device.
    """

    def __init__(
        self, view: View, size: int, class_of: Callable[[Entry], int], seed: int, compute: ComputeConfig
    ) -> None:
        self.view = view
        self.size = size
        self.compute = compute
        self.device = compute.device
        classes = view.per_patch(class_of)
        self.sampler = BalancedSampler(classes, view.per_patch(lambda entry: entry.case), seed)
        self.classes = torch.tensor(classes, device=compute.device)
        fits_in_memory = len(view) * size * size * 3 <= memory_budget()
        self.pixels = _preload(view, size, compute) if fits_in_memory else None
        self.read = view.reader()
        self.readers = ThreadPool()

    def draw(self, step: int, count: int) -> tuple[Tensor, Tensor]:
        """Return a step's uint8 images, N x 3 x H x W and channels-last, and their classes, on the device."""
        indices = self.sampler.draw(step, count)
        device_indices = torch.from_numpy(indices).to(self.device, non_blocking=True)
        if self.pixels is None:
            patches = self.readers.map(lambda index: resize_pixels(self.read(index), self.size, self.size), indices)
            images = torch.from_numpy(np.stack(list(patches)))
        else:
            images = self.pixels.index_select(0, device_indices if self.pixels.is_cuda else torch.from_numpy(indices))
        return images.to(self.device).permute(0, 3, 1, 2), self.classes[device_indices]

    def in_order(self) -> Iterator[Tensor]:
        """Yield every patch once, in uint8 batches of N x 3 x H x W."""
        if self.pixels is None:
            return iter_batches(self.view, self.size, self.compute)
        return iter(self.pixels.permute(0, 3, 1, 2).split(inference_batch_size(self.size, self.compute)))


def _preload(view: View, size: int, compute: ComputeConfig) -> Tensor:
    """Return all patches, N x size x size x 3, on the device if they fit there. Threads read them."""
    shape = len(view), size, size, 3
    device = compute.device if compute.has_room_for(math.prod(shape)) else torch.device("cpu")
    pixels = torch.empty(shape, dtype=torch.uint8, device=device)
    start = 0
    for images in iter_batches(view, size, compute):
        pixels[start : start + len(images)].copy_(images.permute(0, 2, 3, 1))
        start += len(images)
    return pixels


def batch_patches(patches: Iterable[Pixels], compute: ComputeConfig) -> Iterator[Tensor]:
    """Yield uint8 batches on the host, N x 3 x H x W and channels-last. `iter_batches` is faster for a view."""
    stream = iter(patches)
    for first in stream:
        batch = [first, *islice(stream, inference_batch_size(len(first), compute) - 1)]
        yield torch.from_numpy(np.stack(batch)).permute(0, 3, 1, 2)


def iter_tiled_batches(view: View, size: int, tiles: int, compute: ComputeConfig) -> Iterator[Tensor]:
    """Return batches for an encoder that takes each patch as tiles, reading the slides if the store lacks detail.

    Args:
        view: The patches.
        size: The width of one tile, in pixels.
        tiles: The number of tiles across a patch.
        compute: Gives the device.

    Returns:
        Whole patches, as from `iter_batches`, that are `size * tiles` px wide.
    """
    side = size * tiles
    if tiles == 1 or view.size >= side:
        return iter_batches(view, side, compute)
    raise_if_problems(high_resolution_problems(view, side), "The input")
    batches = batch_patches(read_high_resolution(view, side), compute)
    return (images.to(compute.device) for images in batches)


def high_resolution_problems(view: View, side: int) -> list[Message]:
    """Return why some patches cannot be read at `side` px. No slide is opened, so this is quick."""
    if view.size >= side:
        return []
    problems: list[Message] = []
    for entry, cells in _cells_by_slide(view):
        if entry.kind != "slide":
            problems.append(
                f"{WHY_SLIDES_ARE_READ}, and ready-made patches of {entry.patch_um} µm have none; give their slides"
            )
        elif not Path(entry.path or "").exists():
            problems.append(
                Problem(
                    entry.path,
                    f"{entry.path} is no longer there. {WHY_SLIDES_ARE_READ}",
                    "give the slide in place of its store",
                    kind="slide is gone",
                    inline=True,
                )
            )
        elif cells[0].width * MAX_UPSAMPLING < side:
            problems.append(
                Problem(
                    entry.path,
                    f"{entry.path} has only {cells[0].width} px across a patch, and the model takes {side}",
                    "check its pixel size, or choose a backbone that needs less detail",
                    kind="too few pixels",
                    inline=True,
                )
            )
    return list(dict.fromkeys(problems))


def read_high_resolution(view: View, side: int) -> Iterator[Pixels]:
    """Yield a view's patches at `side` px, read again from their slides, in the order of its rows."""
    with ThreadPool() as workers:
        for entry, cells in _cells_by_slide(view):
            with open_source_slide(view, entry) as slide:
                canvas = SlideCanvas(slide, cells[0].width / side)
                yield from workers.imap(partial(_read_cell, canvas, side), cells)


@contextmanager
def open_source_slide(view: View, entry: Entry) -> Iterator[Slide]:
    """Open the slide that an entry was cut from. Raises `SlideError` if it has changed since."""
    path = Path(entry.path or "")
    with open_slide(path, entry.scene, view.tiling.czi_colour) as slide:
        digests = content_digests(slide, sampled_file_digest(path))
        if not set(digests) <= set(entry.sources):
            raise SlideError(
                Problem(
                    path, f"has changed since it was tiled into {view.path}.", "Tile it again.", kind="changed slide"
                )
            )
        yield slide


def _cells_by_slide(view: View) -> Iterator[tuple[Entry, list[Box]]]:
    """Yield each slide's entry with the boxes of its patches, in full-resolution pixels."""
    patches = zip(view.per_patch(lambda entry: entry), view.rows(), strict=True)
    for _, group in groupby(patches, lambda patch: patch[0].image_key):
        entries, rows = zip(*group, strict=True)
        yield entries[0], [Box(row.x, row.y, row.size, row.size) for row in rows]


def _read_cell(canvas: SlideCanvas, side: int, cell: Box) -> Pixels:
    """Read a cell with a margin for the resampling filter, and resample it to `side` px."""
    x, y, span, _ = (value / canvas.downsample for value in cell)
    left = max(0, int(x) - RESAMPLING_MARGIN_PX)
    top = max(0, int(y) - RESAMPLING_MARGIN_PX)
    right = min(int(canvas.slide.width / canvas.downsample), int(x + span) + RESAMPLING_MARGIN_PX)
    bottom = min(int(canvas.slide.height / canvas.downsample), int(y + span) + RESAMPLING_MARGIN_PX)
    window = canvas.read_region(left, top, right - left, bottom - top)
    return resample_window(window, Box(x - left, y - top, span, span), side, side)
