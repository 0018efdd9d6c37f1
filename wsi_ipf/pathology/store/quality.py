"""Tiling quality control: each slide's overview with its kept and dropped cells, and the page that shows them."""

import math
import os
from collections import Counter
from pathlib import Path
from statistics import median
from typing import Any
from urllib.parse import quote

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from wsi_ipf.core.arrays import Ints, Pixels
from wsi_ipf.core.threads import ThreadPool
from wsi_ipf.experiment.pages import data_url, image_data_url, render_page
from wsi_ipf.pathology.slides.canvas import resize_pixels
from wsi_ipf.pathology.slides.tiler import MAX_INK_FRACTION, MIN_ROI_FRACTION, CellStatus, PatchGrid, SlideSurvey
from wsi_ipf.pathology.store.index import QUALITY_PAGE, Entry
from wsi_ipf.pathology.store.parts import CELLS_IMAGE, OVERVIEW_IMAGE
from wsi_ipf.pathology.store.views import Store

MAX_PICTURE_PX = 1600
GREY = 110
# Okabe and Ito's colours, which differ under every common kind of colour blindness.
STATUS_COLOURS = {
    CellStatus.KEPT: (0, 158, 115),
    CellStatus.LITTLE_TISSUE: (GREY,) * 3,
    CellStatus.OUTSIDE_REGIONS: (86, 180, 233),
    CellStatus.INK: (213, 94, 0),
    CellStatus.OUT_OF_FOCUS: (230, 200, 0),
}
SHADE_OPACITY = 0.5
REGION_COLOUR = (0, 0, 0)
LEAST_OUTLINED_PX = 8  # around smaller cells, the outlines would hide the tissue
MANY_OUTLINES = 500  # so many are drawn thinly, or they would hide the slide

PICTURES_BYTES = 8_000_000  # in all, so that the page can be mailed
LEAST_PICTURE_BYTES = 20_000  # any smaller would not show the cells
BYTES_A_PIXEL = 0.3  # of such a picture as a JPEG, on the high side
STATUS_NAMES = {
    CellStatus.KEPT: "kept",
    CellStatus.LITTLE_TISSUE: "too little tissue",
    CellStatus.OUTSIDE_REGIONS: "outside the regions",
    CellStatus.INK: "ink or dirt",
    CellStatus.OUT_OF_FOCUS: "out of focus",
}


def write_overviews(folder: Path, survey: SlideSurvey) -> dict[str, Any]:
    """Save the overview, plain and with its cells. Returns what the part records of them."""
    factor = math.ceil(max(survey.overview.shape) / MAX_PICTURE_PX)
    rows, columns = (max(1, side // factor) for side in survey.overview.shape[:2])
    picture = resize_pixels(survey.overview[: rows * factor, : columns * factor], columns, rows)
    downsample = survey.downsample * factor
    Image.fromarray(picture).save(folder / OVERVIEW_IMAGE, quality=90, subsampling=0)
    zoom = max(1, min(8, MAX_PICTURE_PX // max(rows, columns)))
    marked = _with_cells(resize_pixels(picture, columns * zoom, rows * zoom), survey, downsample / zoom)
    Image.fromarray(marked).save(folder / CELLS_IMAGE, quality=80)
    return {"overview_downsample": downsample, "shaded": True}


def shade_dropped_cells(picture: Pixels, grid: PatchGrid, statuses: Ints, downsample: float) -> Pixels:
    """Only kept cells keep their colours. Outlines alone would let a gap between kept cells pass for one of them."""
    shade = np.full_like(picture, GREY)
    edges = _corners(grid, downsample)[:, [0, 2]].reshape(-1, 4).clip(0)
    for status in (CellStatus.OUTSIDE_REGIONS, CellStatus.INK, CellStatus.OUT_OF_FOCUS):
        for left, top, right, bottom in edges[statuses == status].tolist():
            shade[top:bottom, left:right] = STATUS_COLOURS[status]
    marked = cv2.addWeighted(shade, SHADE_OPACITY, picture, 1 - SHADE_OPACITY, 0).astype(np.uint8, copy=False)
    for left, top, right, bottom in edges[statuses == CellStatus.KEPT].tolist():
        marked[top:bottom, left:right] = picture[top:bottom, left:right]
    return marked


def _corners(grid: PatchGrid, downsample: float) -> NDArray[np.int32]:
    square = np.array([[0, 0], [1, 0], [1, 1], [0, 1]]) * grid.size
    return np.rint((np.column_stack([grid.x, grid.y])[:, None] + square) / downsample).astype(np.int32)


def _with_cells(picture: Pixels, survey: SlideSurvey, downsample: float) -> Pixels:
    marked, corners = (
        shade_dropped_cells(picture, survey.grid, survey.statuses, downsample),
        _corners(survey.grid, downsample),
    )
    for status in sorted(CellStatus, key=lambda status: status == CellStatus.KEPT):
        chosen = survey.statuses == status
        if status == CellStatus.LITTLE_TISSUE:
            chosen &= survey.tissue > 0  # bare glass needs no explaining
        if status == CellStatus.KEPT and survey.grid.size / downsample < LEAST_OUTLINED_PX:
            continue
        if status != CellStatus.KEPT:
            diagonals = np.ascontiguousarray(corners[chosen][:, [0, 2, 1, 3]]).reshape(-1, 2, 2)
            cv2.polylines(marked, list(diagonals), False, STATUS_COLOURS[status])
        cv2.polylines(marked, list(corners[chosen]), True, STATUS_COLOURS[status])
    outlines = [np.rint(ring / downsample).astype(np.int32) for ring in survey.outlines()]
    cv2.polylines(marked, outlines, True, REGION_COLOUR, 2 if len(outlines) < MANY_OUTLINES else 1, cv2.LINE_AA)
    return marked


def write_quality_page(store: Store) -> None:
    entries = [entry for entry in store.entries if entry.kind == "slide"]
    slides = [_slide_summary(store, entry) for entry in entries]
    allowance = max(LEAST_PICTURE_BYTES, PICTURES_BYTES // max(1, len(entries)))
    with ThreadPool() as workers:
        pictures = list(workers.imap(lambda entry: _picture(store, entry, allowance), entries))
    render_page(
        "quality.html",
        store.path / QUALITY_PAGE,
        slides=[slide | {"picture": picture} for slide, picture in zip(slides, pictures, strict=True)],
        patches=len(store),
        left_out=store.left_out,
        ready_made=Counter((entry.case, entry.label) for entry in store.entries if entry.kind == "patch"),
        legend={
            name: ", ".join(map(str, (*STATUS_COLOURS[status], SHADE_OPACITY))) for status, name in STATUS_NAMES.items()
        },
        tiling=store.tiling,
        max_ink=MAX_INK_FRACTION,
        least_in_regions=MIN_ROI_FRACTION,
    )


def quality_page_link(store: Store, results: Path) -> str:
    """From a page in the folder `results`."""
    return quote(Path(os.path.relpath(store.path.resolve() / QUALITY_PAGE, results.resolve())).as_posix())


def _slide_summary(store: Store, entry: Entry) -> dict[str, Any]:
    """A check that was not made has None for its count of cells."""
    facts, has_pixels = store.part_metadata(entry), not entry.features
    checked = {
        CellStatus.KEPT: True,
        CellStatus.LITTLE_TISSUE: has_pixels and store.tiling.min_tissue > 0,
        CellStatus.OUTSIDE_REGIONS: bool(entry.in_regions),
        CellStatus.INK: has_pixels,
        CellStatus.OUT_OF_FOCUS: has_pixels and store.tiling.min_focus > 0,
    }
    cells = {
        name: facts["cells"][status.name.lower()] if checked[status] else None for status, name in STATUS_NAMES.items()
    }
    focus = store.column(entry, "focus") if has_pixels else []
    return {"entry": entry, "facts": facts, "cells": cells, "focus": (min(focus), median(focus)) if focus else None}


def _picture(store: Store, entry: Entry, allowance: int) -> str | None:
    path, facts = store.folder(entry) / CELLS_IMAGE, store.part_metadata(entry)
    if not path.is_file():  # a feature file without coordinates
        return None
    if facts.get("shaded") and path.stat().st_size <= allowance:
        return data_url(path.read_bytes(), "jpeg")
    with Image.open(path) as picture:
        scale = math.sqrt(allowance / BYTES_A_PIXEL / (picture.width * picture.height))
        picture.thumbnail((math.ceil(scale * picture.width), math.ceil(scale * picture.height)), reducing_gap=1)
        if facts.get("shaded"):
            return image_data_url(picture, "jpeg")
        # Version 0.1 drew outlines only.
        x, y, sizes = (np.array(store.column(entry, name), np.int64) for name in ("x", "y", "size"))
        kept, statuses = PatchGrid(x, y, int(sizes.max(initial=1))), np.full(len(x), CellStatus.KEPT)
        pixels = shade_dropped_cells(np.asarray(picture), kept, statuses, facts["width"] / picture.width)
        return image_data_url(Image.fromarray(pixels), "jpeg")
