"""A store as files."""

import numpy as np
from made import (
    read_rows,
    slide_cohort,
)

import wsi_ipf


def test_export_gives_back_the_same_patches_and_lineage(tmp_path):
    store = wsi_ipf.tile(slide_cohort(tmp_path / "slides", 2), tmp_path / "store", size=32).store
    table = wsi_ipf.export(store.path, tmp_path / "export")
    assert [row["x"] for row in read_rows(table)] == [row["x"] for row in read_rows(store.path / "patches.csv")]
    again = wsi_ipf.tile(table, tmp_path / "again", size=32).store.view()
    np.testing.assert_array_equal(again.load(), store.view().load())
    assert store.view().lineage.sources <= again.lineage.sources
    assert again.patch_um == 492.8
