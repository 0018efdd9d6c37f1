"""Reading outlines, and rasterising them onto squares."""

import numpy as np
import pytest
import shapely
from sample_data import write_table
from sample_findings import (
    MPP,
    TISSUE_BOX,
    write_outlines,
)

from wsi_ipf.pathology.findings.outlines import LEFT_OUT, UNOUTLINED, Outline, rasterise_outlines
from wsi_ipf.pathology.squares.grid import SquareGrid

TISSUE_MM2 = TISSUE_BOX[2] * TISSUE_BOX[3] * (MPP / 1000) ** 2


def test_the_smaller_outline_wins_and_ignored_areas_are_left_out():
    squares = SquareGrid(np.arange(4), np.arange(4) * 10.0, np.zeros(4), 10)
    outlines = [
        Outline("focus", shapely.box(0, 0, 10, 10)),
        Outline(None, shapely.box(20, -100, 30, 100)),
        Outline("fibrosis", shapely.box(0, 0, 30, 10)),
    ]
    assert list(rasterise_outlines(squares, outlines, ["fibrosis", "focus"])) == [1, 0, LEFT_OUT, UNOUTLINED]
    assert list(rasterise_outlines(squares, [Outline("focus", shapely.box(90, 0, 99, 9))], ["focus"])) == [LEFT_OUT] * 4


@pytest.mark.slow
def test_all_problems_of_the_outlines_are_named_before_any_work(studied, tmp_path, run):
    (tmp_path / "broken.geojson").write_text("{")
    write_outlines(tmp_path / "stray.geojson", [("focus", shapely.box(900, 900, 950, 950))])
    files = ("absent.geojson", "broken.geojson", "stray.geojson")
    rows = [(f"c{n}", studied.slides / f"c{n}.svs", name) for n, name in enumerate(files)]
    table = write_table(tmp_path / "cohort.csv", rows, ("case", "path", "findings"))
    status, output = run("findings", "study", table, "-o", tmp_path / "out")
    assert status == 2, output
    for name in files:
        assert name in output
    assert not (tmp_path / "out").exists()
