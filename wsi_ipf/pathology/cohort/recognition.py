"""What the leak guard knows a table's images by, without tiling them."""

from collections.abc import Sequence

from wsi_ipf.core.digests import file_digest, pixel_digest
from wsi_ipf.core.errors import SlideError
from wsi_ipf.core.progress import Reporter, counted
from wsi_ipf.core.threads import Workers
from wsi_ipf.pathology.cohort.sources import MAX_READY_MADE_PX, content_digests
from wsi_ipf.pathology.cohort.table import Row
from wsi_ipf.pathology.slides.canvas import Canvas
from wsi_ipf.pathology.slides.formats import IMAGE_SUFFIXES, open_slide
from wsi_ipf.pathology.slides.image_reader import read_image
from wsi_ipf.pathology.slides.refusals import reading
from wsi_ipf.workflow.likeness.fingerprints import patch_fingerprint, slide_fingerprint
from wsi_ipf.workflow.lineage import Lineage

OVERVIEW_PX = 2048  # along the longer side


def lineages_of(rows: Sequence[Row], reporter: Reporter) -> list[tuple[str, Lineage]]:
    """Each row's case and lineage. An image that cannot be read is known by its bytes alone."""
    lineages: list[tuple[str, Lineage]] = []
    with Workers() as workers, reporter.working(f"Comparing {counted(len(rows), 'image')}") as update:
        for row in rows:
            update(len(lineages), len(rows))
            with reading(row.path):
                of_file = file_digest(row.path)
            try:
                lineages.append((row.case, _lineage(row, of_file, workers)))
            except SlideError as error:
                reporter.say(f"{error} Near copies of it cannot be found.")
                lineages.append((row.case, Lineage(sources=frozenset({of_file}))))
    return lineages


def _lineage(row: Row, of_file: str, workers: Workers) -> Lineage:
    if row.path.suffix.lower() in IMAGE_SUFFIXES:
        pixels = read_image(row.path)[0]
        sources: Sequence[str] = (of_file, pixel_digest(pixels))
        is_patch = row.ready_made and max(pixels.shape) <= MAX_READY_MADE_PX
        fingerprint = patch_fingerprint(pixels) if is_patch else slide_fingerprint(pixels)
    else:
        with open_slide(row.path, row.scene) as slide:
            downsample = max(1, max(slide.width, slide.height) / OVERVIEW_PX)
            sources = content_digests(slide, of_file)
            fingerprint = slide_fingerprint(Canvas(slide, downsample).overview(downsample, workers)[0])
    return Lineage(sources=frozenset(sources), fingerprints=frozenset([fingerprint] if fingerprint else []))
