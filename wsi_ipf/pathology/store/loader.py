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
BATCH_AT_224_PX, LARGEST_BATCH = {"cpu": 16, "cuda": 256}, {"cpu": 64, "cuda": 1024}
RESIZED_PIXELS = 2**24  # at a time: 200 MB in float32

MEMORY_BUDGET_VARIABLE, MEMORY_BUDGET_GB = "WSI_IPF_PATCH_MEMORY_GB", 8.0

MAX_UPSAMPLING = 2  # a scan at 10x passes for a model of 20x, and a coarser one does not
WHY_SLIDES_ARE_READ = "A foundation model reads each patch from its slide, at about 0.5 µm a pixel"


def inference_batch_size(side: int, compute: ComputeConfig) -> int:
    """As many pixels at every size: small images would leave a device idle, and large ones exhaust its memory."""
    kind = compute.device.type
    images = min(BATCH_AT_224_PX[kind] * 224**2 // side**2, LARGEST_BATCH[kind])
    return images // PATCHES_PER_READ * PATCHES_PER_READ or max(1, images)


def iter_batches(view: View, side: int, compute: ComputeConfig) -> Iterator[Tensor]:
    """uint8 batches on the device, N x 3 x side x side and channels-last, resized as for training."""
    on_gpu = compute.device.type == "cuda"
    resize = BatchResizer(view.size, side, compute.device)
    full = inference_batch_size(side, compute)
    runs = _read_ahead(view, view.size if on_gpu else side, min(PATCHES_PER_READ, full), pinned=on_gpu)
    while batch := list(islice(runs, max(1, full // PATCHES_PER_READ))):
        images = torch.cat([run.to(compute.device, non_blocking=True) for run in batch]).permute(0, 3, 1, 2)
        yield resize(images)


class BatchResizer:
    """`canvas.resized` for whole batches on their device. Only a value that falls on a half may round otherwise."""

    def __init__(self, size: int, side: int, device: torch.device) -> None:
        self.side = side
        # Resizing is linear, so what it makes of each single column is the weight of that column.
        self.weights = torch.from_numpy(resize_pixels(np.eye(size, dtype=np.float32), side, size)).to(device)

    def __call__(self, images: Tensor) -> Tensor:
        if images.shape[-1] == self.side:
            return images
        parts = images.split(max(1, RESIZED_PIXELS // images.shape[-1] ** 2))
        return torch.cat([self._resized(part) for part in parts])

    def _resized(self, images: Tensor) -> Tensor:
        values = self.weights.T @ (images.contiguous().float() @ self.weights)
        if images.shape[-1] == 2 * self.side:  # only in halving does OpenCV round halves up
            values += 1 / 8
        return values.round_().clamp_(0, 255).to(torch.uint8, memory_format=torch.channels_last)


def _read_ahead(view: View, side: int, length: int, pinned: bool) -> Iterator[Tensor]:
    """Runs of patches, N x side x side x 3, read, checked and resized on threads."""
    read, count = view.reader(), len(view)

    def read_run(start: int) -> Tensor:
        run = _empty((min(length, count - start), side, side, 3), pinned)
        for number, patch in enumerate(run.numpy(), start):
            patch[:] = resize_pixels(read(number), side, side)
        return run

    with ThreadPool(min(available_cores(), MAX_READERS)) as readers:
        yield from readers.imap(read_run, range(0, count, length))


def _empty(shape: tuple[int, ...], pinned: bool) -> Tensor:
    """A GPU copies from pinned memory while the host goes on."""
    try:
        return torch.empty(shape, dtype=torch.uint8, pin_memory=pinned)
    except RuntimeError:  # the system limits how much may be pinned
        return torch.empty(shape, dtype=torch.uint8)


def memory_budget() -> float:
    try:
        return float(os.environ.get(MEMORY_BUDGET_VARIABLE, MEMORY_BUDGET_GB)) * 1e9
    except ValueError as error:
        raise InputError(
            f"{MEMORY_BUDGET_VARIABLE} must be a number of gigabytes, such as {MEMORY_BUDGET_GB:g}."
        ) from error


class BalancedPatchLoader:
    """The batches are the same either way."""

    def __init__(
        self, view: View, size: int, class_of: Callable[[Entry], int], seed: int, compute: ComputeConfig
    ) -> None:
        classes = view.per_patch(class_of)
        self.sampler = BalancedSampler(classes, view.per_patch(lambda entry: entry.case), seed)
        self.size, self.device, self.classes = size, compute.device, torch.tensor(classes, device=compute.device)
        fits = len(view) * size * size * 3 <= memory_budget()
        self.pixels = _preload(view, size, compute) if fits else None
        self.view, self.compute = view, compute
        self.read, self.readers = view.reader(), ThreadPool()

    def draw(self, step: int, count: int) -> tuple[Tensor, Tensor]:
        """uint8 images, N x 3 x H x W and channels-last, and their classes, on the device."""
        numbers = self.sampler.draw(step, count)
        chosen = torch.from_numpy(numbers).to(self.device, non_blocking=True)
        if self.pixels is None:
            patches = self.readers.map(lambda number: resize_pixels(self.read(number), self.size, self.size), numbers)
            images = torch.from_numpy(np.stack(list(patches)))
        else:
            images = self.pixels.index_select(0, chosen if self.pixels.is_cuda else torch.from_numpy(numbers))
        return images.to(self.device).permute(0, 3, 1, 2), self.classes[chosen]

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
    done = 0
    for images in iter_batches(view, size, compute):
        pixels[done : done + len(images)].copy_(images.permute(0, 2, 3, 1))
        done += len(images)
    return pixels


def batch_patches(patches: Iterable[Pixels], compute: ComputeConfig) -> Iterator[Tensor]:
    """uint8 on the host, N x 3 x H x W and channels-last. `iter_batches` is faster for a view."""
    stream = iter(patches)
    for first in stream:
        batch = [first, *islice(stream, inference_batch_size(len(first), compute) - 1)]
        yield torch.from_numpy(np.stack(batch)).permute(0, 3, 1, 2)


def iter_tiled_batches(view: View, size: int, tiles: int, compute: ComputeConfig) -> Iterator[Tensor]:
    """Whole patches, `tiles` times `size` px wide. What detail the store lacks is read from the slides."""
    side = size * tiles
    if tiles == 1 or view.size >= side:
        return iter_batches(view, side, compute)
    raise_if_problems(high_resolution_problems(view, side), "The input")
    return (images.to(compute.device) for images in batch_patches(read_high_resolution(view, side), compute))


def high_resolution_problems(view: View, side: int) -> list[Message]:
    """Why some patches cannot be had at this many pixels. It opens no slide, so it can be asked before long work."""
    problems: list[Message] = []
    for entry, cells in _cells_by_slide(view) if view.size < side else ():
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
    """In the order of the view's rows."""
    with ThreadPool() as workers:
        for entry, cells in _cells_by_slide(view):
            with open_source_slide(view, entry) as slide:
                yield from workers.imap(partial(_read_cell, SlideCanvas(slide, cells[0].width / side), side), cells)


@contextmanager
def open_source_slide(view: View, entry: Entry) -> Iterator[Slide]:
    """The very slide that the entry was cut from."""
    path = Path(entry.path or "")
    with open_slide(path, entry.scene, view.tiling.czi_colour) as slide:
        if not set(content_digests(slide, sampled_file_digest(path))) <= set(entry.sources):
            raise SlideError(
                Problem(
                    path, f"has changed since it was tiled into {view.path}.", "Tile it again.", kind="changed slide"
                )
            )
        yield slide


def _cells_by_slide(view: View) -> Iterator[tuple[Entry, list[Box]]]:
    patches = zip(view.per_patch(lambda entry: entry), view.rows(), strict=True)
    for _, group in groupby(patches, lambda patch: patch[0].image):
        entries, rows = zip(*group, strict=True)
        yield entries[0], [Box(row.x, row.y, row.size, row.size) for row in rows]


def _read_cell(canvas: SlideCanvas, side: int, cell: Box) -> Pixels:
    x, y, span, _ = (value / canvas.downsample for value in cell)
    left, top = max(0, int(x) - RESAMPLING_MARGIN_PX), max(0, int(y) - RESAMPLING_MARGIN_PX)
    right = min(int(canvas.slide.width / canvas.downsample), int(x + span) + RESAMPLING_MARGIN_PX)
    bottom = min(int(canvas.slide.height / canvas.downsample), int(y + span) + RESAMPLING_MARGIN_PX)
    return resample_window(
        canvas.read(left, top, right - left, bottom - top), Box(x - left, y - top, span, span), side, side
    )
