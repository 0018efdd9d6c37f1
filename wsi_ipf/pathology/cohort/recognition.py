"""What the leak guard knows images by, without tiling them."""

import math
from collections.abc import Sequence

from wsi_ipf.core.arrays import Pixels
from wsi_ipf.core.digests import file_digest, pixel_digest
from wsi_ipf.core.errors import SlideError
from wsi_ipf.core.progress import Reporter, counted
from wsi_ipf.core.threads import Workers
from wsi_ipf.pathology.cohort.sources import MAX_READY_MADE_PX, content_digests
from wsi_ipf.pathology.cohort.table import Row
from wsi_ipf.pathology.slides.base import Slide
from wsi_ipf.pathology.slides.canvas import Canvas
from wsi_ipf.pathology.slides.formats import IMAGE_SUFFIXES, open_slide
from wsi_ipf.pathology.slides.image_reader import read_image
from wsi_ipf.pathology.slides.refusals import reading
from wsi_ipf.workflow.likeness.fingerprints import patch_fingerprint, slide_fingerprint
from wsi_ipf.workflow.likeness.pieces import Piece, pieces_in, worth_a_closer_look
from wsi_ipf.workflow.lineage import Lineage

OVERVIEW_PX = 2048  # along the longer side
MOST_PICTURES = 500  # without a pixel size that are also compared as slides, which is slow


def slide_fingerprints(slide: Slide, overview: Pixels, downsample: float) -> list[str | None]:
    """Of all its tissue, and of each large piece that this shows too coarsely."""
    pieces = []
    for image in slide.images:
        left, top = math.ceil(image.x / downsample), math.ceil(image.y / downsample)
        right, bottom = int((image.x + image.width) / downsample), int((image.y + image.height) / downsample)
        if (part := overview[top:bottom, left:right]).size:
            pieces += [piece.placed(left * downsample, top * downsample, downsample) for piece in pieces_in(part)]
    close_ups = (_close_up(slide, piece) for piece in worth_a_closer_look(pieces, downsample))
    return [slide_fingerprint(overview), *map(slide_fingerprint, close_ups)]


def _close_up(slide: Slide, piece: Piece) -> Pixels:
    canvas = Canvas(slide, piece.shrink)
    left, top, right, bottom = (round(edge / canvas.downsample) for edge in piece[:4])
    return canvas.read(left, top, right - left, bottom - top)


def lineages_of(rows: Sequence[Row], reporter: Reporter) -> list[tuple[str, Lineage]]:
    """Each row's case and lineage. An image that cannot be read is known by its bytes alone."""
    as_slides, has_patches = _compared_as_slides(rows), any(row.ready_made for row in rows)
    lineages: list[tuple[str, Lineage]] = []
    with Workers() as workers, reporter.working(f"Comparing {counted(len(rows), 'image')}") as update:
        for row in rows:
            update(len(lineages), len(rows))
            with reading(row.path):
                of_file = file_digest(row.path)
            try:
                lineages.append((row.case, _lineage(row, of_file, row in as_slides, has_patches, workers)))
            except SlideError as error:
                reporter.say(f"{error} Near copies of it cannot be found.")
                lineages.append((row.case, Lineage(sources=frozenset({of_file}))))
    return lineages


def _compared_as_slides(rows: Sequence[Row]) -> set[Row]:
    """Beside slides, a picture without a pixel size may show one of them. It is then among the largest."""
    slides = {row for row in rows if not row.ready_made}
    pictures = sorted((row for row in rows if row.ready_made), key=lambda row: row.path.stat().st_size)
    return slides.union(pictures[-MOST_PICTURES:]) if slides else set()


def _lineage(row: Row, of_file: str, as_slide: bool, among_patches: bool, workers: Workers) -> Lineage:
    with open_slide(row.path, row.scene) as slide:
        if slide.unusable:
            raise SlideError(f"{row.path}: {slide.unusable}.")
        side, sources = max(slide.width, slide.height), set(content_digests(slide, of_file))
        if row.ready_made or row.path.suffix.lower() in IMAGE_SUFFIXES:
            overview, downsample = read_image(row.path)[0], 1.0
            sources.add(pixel_digest(overview))
        else:
            wanted = max(1, side / OVERVIEW_PX)
            overview, downsample = Canvas(slide, wanted).overview(wanted, workers)
        is_small, fingerprints = side <= MAX_READY_MADE_PX, []
        if as_slide or not is_small:
            fingerprints += slide_fingerprints(slide, overview, downsample)
        if row.ready_made or (among_patches and is_small):
            fingerprints.append(patch_fingerprint(overview))
    return Lineage(sources=frozenset(sources), fingerprints=frozenset(filter(None, fingerprints)))
