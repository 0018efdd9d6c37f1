"""The fingerprints of a slide's separate pieces of tissue."""

import numpy as np
import pytest
from PIL import Image
from sample_data import tissue_on_glass

from wsi_ipf.pathology.cohort import sources
from wsi_ipf.pathology.slides.canvas import resize_pixels
from wsi_ipf.pathology.slides.formats import open_slide
from wsi_ipf.workflow.lineage import Lineage


@pytest.mark.slow
def test_a_piece_from_a_fine_overview_needs_no_decoding_and_is_the_piece_from_the_slide(tmp_path, monkeypatch):
    pixels = np.hstack([tissue_on_glass(1600, 640, (600, 120, 400, 400), seed) for seed in range(3)])
    Image.fromarray(pixels).save(tmp_path / "slide.png", compress_level=1)
    with open_slide(tmp_path / "slide.png") as slide:
        _, *from_slide = sources.slide_fingerprints(slide, resize_pixels(pixels, 600, 80), 8)
        monkeypatch.delattr(sources, "SlideCanvas")
        _, *from_overview = sources.slide_fingerprints(slide, resize_pixels(pixels, 2400, 320), 2)
    first, second = ([Lineage(fingerprints=frozenset({piece})) for piece in way] for way in (from_slide, from_overview))
    matches = np.array([[known.shares_near_copy(other) for other in second] for known in first])
    assert matches.sum(0).tolist() == [1, 1, 1]
    assert matches.sum(1).tolist() == [1, 1, 1]
