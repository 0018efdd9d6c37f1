"""The table of scans gives each case, group and grade one spelling."""

import numpy as np
import pytest
from sample_data import write_table

from wsi_ipf import InputError
from wsi_ipf.core.digests import digest
from wsi_ipf.ct.base.records import scan_lineage
from wsi_ipf.ct.scans.scan import Scan
from wsi_ipf.ct.table import MethodColumns, parse_grade, read_scan_table
from wsi_ipf.workflow.lineage import Lineage

COLUMNS = MethodColumns(optional=("kernel", "label", "nodules"), files=("nodules",))


def write_and_read_table(folder, rows, header):
    """Give each row an empty file as its scan, and return the rows and the problems of their table."""
    rows_with_paths = []
    for index, row in enumerate(rows):
        (folder / f"{index}.nii").touch()
        rows_with_paths.append((f"{index}.nii", *row))
    table = write_table(folder / "t.csv", rows_with_paths, ("path", *header))
    return read_scan_table(table, COLUMNS)


@pytest.mark.parametrize("cases", [("007", "7"), ("P-9", "P9"), ("7.0", "7")])
def test_one_patient_under_two_spellings_is_a_problem(tmp_path, cases):
    _, (problem,) = write_and_read_table(tmp_path, [[case] for case in cases], ["case"])
    assert "may be one patient" in str(problem)


def test_the_guard_knows_a_respelled_case_and_those_of_released_models():
    def lineage(case, hu=0):
        scan = Scan(np.full((1, 2, 2), hu, np.int16), np.ones(3), np.zeros(3), np.eye(3))
        return scan_lineage(case, scan, np.ones((1, 2, 2), np.uint8))

    trained_on = lineage("007", hu=1)
    assert trained_on.match(lineage("7")) == "id"
    assert trained_on.match(lineage("07")) == "id"
    assert trained_on.match(lineage("70")) is None
    released = Lineage(frozenset([digest("case", "p-007"), digest("case", "8")]))
    assert released.match(lineage("P-007")) == "id"
    assert released.match(lineage("008")) == "id"
    assert released.match(lineage("9")) is None


def test_scanners_kernels_folds_and_grades_each_get_one_spelling(tmp_path):
    cells = [("a", "GE-750", "B30f", "1", "No ILA"), ("a", "ge 750", "b 30 f", "1.0", "0,0"), ("b", "", "B31f", 2, 2)]
    rows, problems = write_and_read_table(tmp_path, cells, ("case", "scanner", "kernel", "fold", "label"))
    assert problems == []
    assert [row.cells["scanner"] for row in rows] == ["GE-750", "GE-750", ""]
    assert [row.cells["kernel"] for row in rows] == ["B30f", "B30f", "B31f"]
    assert [row.cells["fold"] for row in rows] == ["1", "1", "2"]
    assert [row.label for row in rows] == ["noila", "noila", "ila"]


@pytest.mark.parametrize("text", ["ILA-", "-1", "1-", "0.2"])
def test_a_sign_is_not_dropped_from_a_grade(text):
    with pytest.raises(InputError, match="is not a grade"):
        parse_grade(text)


def test_only_a_table_with_luna16s_columns_can_serve_two_scans_of_a_case(tmp_path):
    luna16_header = ("seriesuid", "coordX", "coordY", "coordZ", "diameter_mm")
    write_table(tmp_path / "luna.csv", [("1.2.3.4.5.6.7", 1, 2, 3, 4)], luna16_header)
    _, problems = write_and_read_table(tmp_path, [("a", "luna.csv")] * 2, ("case", "nodules"))
    assert problems == []

    write_table(tmp_path / "annotations.csv", [(1, 2, 3, 4)], ("x", "y", "z", "diameter_mm"))
    _, (problem,) = write_and_read_table(tmp_path, [("a", "annotations.csv")] * 2, ("case", "nodules"))
    assert "2 scans of case a share" in str(problem)
