"""File names that are too long for the file system."""

import pytest
from result_checks import assert_ready_for_a_paper
from sample_data import read_rows, write_small_slide, write_table

import wsi_ipf
from wsi_ipf.core.files import fit_file_name

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def test_a_file_keeps_its_name_while_it_fits_and_then_stays_apart():
    assert fit_file_name("a" * 251, ".png") == "a" * 251 + ".png"
    names = {fit_file_name("肺" * 83 + end, ".ome.tif") for end in "12"}
    assert len(names) == 2
    assert all(len(name.encode()) <= 255 and name.endswith(".ome.tif") for name in names)


@pytest.mark.slow
def test_slides_with_the_longest_names_are_scored_and_exported(released, tmp_path):
    name = "肺" * 83 + "ab"
    rows = [(f"症例{n}", "IPF", write_small_slide(tmp_path / str(n) / f"{name}.svs", n)) for n in range(2)]
    out = tmp_path / "out"
    wsi_ipf.evaluate(released / "model", write_table(tmp_path / "cohort.csv", rows), out, patch_um=493)
    assert [row["slide"] for row in read_rows(out / "slides.csv")] == [name, f"{name}-2"]
    assert [len(list(out.glob(f"overlays/*{end}"))) for end in (".png", ".ome.tif", ".geojson")] == [2, 4, 2]
    assert_ready_for_a_paper(out, "calibration")
    wsi_ipf.export(out / "store", tmp_path / "patches")
    assert len(list(tmp_path.glob("patches/肺*"))) == 2
