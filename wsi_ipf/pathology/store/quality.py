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
from wsi_ipf.experiment.publisher import QUALITY_PAGE
from wsi_ipf.pathology.slides.canvas import resize_pixels
from wsi_ipf.pathology.slides.tiler import MAX_INK_FRACTION, MIN_ROI_FRACTION, CellStatus, PatchGrid, SlideSurvey
from wsi_ipf.pathology.store.index import Entry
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
MIN_OUTLINED_PX = 8  # around smaller cells, the outlines would hide the tissue
MANY_OUTLINES = 500  # so many are drawn thinly, or they would hide the slide

PICTURES_BYTES = 8_000_000  # in all, so that the page can be mailed
MIN_PICTURE_BYTES = 20_000  # any smaller would not show the cells
JPEG_BYTES_PER_PIXEL = 0.3  # of such a picture as a JPEG, on the high side
STATUS_NAMES = {
    CellStatus.KEPT: "kept",
    CellStatus.LITTLE_TISSUE: "too little tissue",
    CellStatus.OUTSIDE_REGIONS: "outside the regions",
    CellStatus.INK: "ink or dirt",
    CellStatus.OUT_OF_FOCUS: "out of focus",
}


def write_overviews(folder: Path, survey: SlideSurvey) -> dict[str, Any]:
    """Save the overview, plain and with its cells, and return what the part's metadata records of them."""
    factor = math.ceil(max(survey.overview.shape) / MAX_PICTURE_PX)
    rows, columns = (max(1, side // factor) for side in survey.overview.shape[:2])
    picture = resize_pixels(survey.overview[: rows * factor, : columns * factor], columns, rows)
    downsample = survey.downsample * factor
    Image.fromarray(picture).save(folder / OVERVIEW_IMAGE, quality=90, subsampling=0)
    zoom = max(1, min(8, MAX_PICTURE_PX // max(rows, columns)))
    enlarged = resize_pixels(picture, columns * zoom, rows * zoom)
    with_cells = _draw_cells(enlarged, survey, downsample / zoom)
    Image.fromarray(with_cells).save(folder / CELLS_IMAGE, quality=80)
    return {"overview_downsample": downsample, "shaded": True}


def shade_dropped_cells(picture: Pixels, grid: PatchGrid, statuses: Ints, downsample: float) -> Pixels:
    """Shade all but the kept cells. With outlines alone, a gap between kept cells would pass for one."""
    shade = np.full_like(picture, GREY)
    edges = _cell_corners(grid, downsample)[:, [0, 2]].reshape(-1, 4).clip(0)
    for status in (CellStatus.OUTSIDE_REGIONS, CellStatus.INK, CellStatus.OUT_OF_FOCUS):
        for left, top, right, bottom in edges[statuses == status].tolist():
            shade[top:bottom, left:right] = STATUS_COLOURS[status]
    shaded = cv2.addWeighted(shade, SHADE_OPACITY, picture, 1 - SHADE_OPACITY, 0).astype(np.uint8, copy=False)
    for left, top, right, bottom in edges[statuses == CellStatus.KEPT].tolist():
        shaded[top:bottom, left:right] = picture[top:bottom, left:right]
    return shaded


def _cell_corners(grid: PatchGrid, downsample: float) -> NDArray[np.int32]:
    """Return each cell's corners in the picture, N x 4 x 2, clockwise from the top left."""
    square = np.array([[0, 0], [1, 0], [1, 1], [0, 1]]) * grid.size
    return np.rint((np.column_stack([grid.x, grid.y])[:, None] + square) / downsample).astype(np.int32)


def _draw_cells(picture: Pixels, survey: SlideSurvey, downsample: float) -> Pixels:
    """Return the picture with dropped cells shaded and crossed out, and with the cells' and regions' outlines."""
    shaded = shade_dropped_cells(picture, survey.grid, survey.statuses, downsample)
    corners = _cell_corners(survey.grid, downsample)
    for status in sorted(CellStatus, key=lambda status: status == CellStatus.KEPT):  # kept cells are drawn on top
        selected = survey.statuses == status
        if status == CellStatus.LITTLE_TISSUE:
            selected &= survey.tissue > 0  # bare glass needs no explaining
        if status == CellStatus.KEPT and survey.grid.size / downsample < MIN_OUTLINED_PX:
            continue
        if status != CellStatus.KEPT:
            diagonals = np.ascontiguousarray(corners[selected][:, [0, 2, 1, 3]]).reshape(-1, 2, 2)
            cv2.polylines(shaded, list(diagonals), isClosed=False, color=STATUS_COLOURS[status])
        cv2.polylines(shaded, list(corners[selected]), isClosed=True, color=STATUS_COLOURS[status])
    outlines = [np.rint(ring / downsample).astype(np.int32) for ring in survey.outlines()]
    thickness = 2 if len(outlines) < MANY_OUTLINES else 1
    cv2.polylines(shaded, outlines, isClosed=True, color=REGION_COLOUR, thickness=thickness, lineType=cv2.LINE_AA)
    return shaded


def write_quality_page(store: Store) -> None:
    """Write the one-file page that shows what was kept of each slide, what was dropped, and why."""
    entries = [entry for entry in store.entries if entry.kind == "slide"]
    slides = [_summarise_slide(store, entry) for entry in entries]
    max_bytes = max(MIN_PICTURE_BYTES, PICTURES_BYTES // max(1, len(entries)))
    with ThreadPool() as workers:
        pictures = list(workers.imap(lambda entry: _embed_picture(store, entry, max_bytes), entries))
    render_page(
        QUALITY_PAGE,  # its template has the same name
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
    """Return the relative URL of the store's quality page, for a page in the folder `results`."""
    relative = os.path.relpath(store.path.resolve() / QUALITY_PAGE, results.resolve())
    return quote(Path(relative).as_posix())


def _summarise_slide(store: Store, entry: Entry) -> dict[str, Any]:
    """Return what the page says of a slide. A check that was not made has None for its count of cells."""
    metadata = store.part_metadata(entry)
    has_pixels = not entry.features
    checked = {
        CellStatus.KEPT: True,
        CellStatus.LITTLE_TISSUE: has_pixels and store.tiling.min_tissue > 0,
        CellStatus.OUTSIDE_REGIONS: bool(entry.in_regions),
        CellStatus.INK: has_pixels,
        CellStatus.OUT_OF_FOCUS: has_pixels and store.tiling.min_focus > 0,
    }
    cells = {
        name: metadata["cells"][status.name.lower()] if checked[status] else None
        for status, name in STATUS_NAMES.items()
    }
    focus = store.column(entry, "focus") if has_pixels else []
    return {"entry": entry, "facts": metadata, "cells": cells, "focus": (min(focus), median(focus)) if focus else None}


def _embed_picture(store: Store, entry: Entry, max_bytes: int) -> str | None:
    """Return the picture of a slide's cells as a data URL, shrunk to about `max_bytes`, if it has one."""
    path = store.folder(entry) / CELLS_IMAGE
    metadata = store.part_metadata(entry)
    if not path.is_file():  # a feature file without coordinates
        return None
    if metadata.get("shaded") and path.stat().st_size <= max_bytes:
        return data_url(path.read_bytes(), "jpeg")
    with Image.open(path) as picture:
        scale = math.sqrt(max_bytes / JPEG_BYTES_PER_PIXEL / (picture.width * picture.height))
        picture.thumbnail((math.ceil(scale * picture.width), math.ceil(scale * picture.height)), reducing_gap=1)
        if metadata.get("shaded"):
            return image_data_url(picture, "jpeg")
        # Version 0.1 drew outlines only.
        x, y, sizes = (np.array(store.column(entry, name), np.int64) for name in ("x", "y", "size"))
        kept = PatchGrid(x, y, int(sizes.max(initial=1)))
        statuses = np.full(len(x), CellStatus.KEPT)
        pixels = shade_dropped_cells(np.asarray(picture), kept, statuses, metadata["width"] / picture.width)
        return image_data_url(Image.fromarray(pixels), "jpeg")
