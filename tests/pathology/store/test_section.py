"""The section on a slide, which must not depend on how much glass was scanned around it."""

import numpy as np
import pytest
from PIL import Image

import wsi_ipf
from wsi_ipf.pathology.demo.slides import write_svs
from wsi_ipf.pathology.store.section import read_section, section_coverage

MPP = 15.4  # so that a patch is 32 px wide


@pytest.mark.slow
def test_airy_lung_counts_the_same_on_a_small_scan_and_on_a_large_one(shared_data, tmp_path):
    lung = np.asarray(Image.open(shared_data / "slides/lung-overview.jpg").convert("RGB"))
    glass = np.median(lung[:8, :8], (0, 1)).astype(np.uint8)
    areas = []
    weights = []
    for name, width in {"small": 1280, "large": 3584}.items():
        scan = np.tile(glass, (1024, width, 1))
        scan[64 : 64 + lung.shape[0], 64 : 64 + lung.shape[1]] = lung
        write_svs(tmp_path / f"{name}.svs", scan, MPP)
        view = wsi_ipf.tile(tmp_path / f"{name}.svs", tmp_path / name, size=32).store.view()
        section = read_section(view.path, view.entries[0])
        areas.append(section.mask.sum() * section.downsample**2)
        weights.append(section_coverage(view, 1).sum())
    assert areas[1] == pytest.approx(areas[0], rel=0.03)
    assert weights[1] == pytest.approx(weights[0], rel=0.03)
