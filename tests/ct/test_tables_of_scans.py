"""Scan tables, and the annotation tables that many scans share."""

import json
import os

import numpy as np
import pytest
from sample_data import write_table

from wsi_ipf import InputError
from wsi_ipf.core.digests import digest
from wsi_ipf.ct import annotations
from wsi_ipf.ct.annotations import read_point_file
from wsi_ipf.ct.base.records import scan_lineage
from wsi_ipf.ct.nodules.reference import NODULE_TYPES, read_tabulated_nodules
from wsi_ipf.ct.scans.reader import scan_digest
from wsi_ipf.ct.scans.scan import Scan
from wsi_ipf.ct.table import MethodColumns, ScanRow, parse_grade, read_scan_table
from wsi_ipf.workflow.lineage import Lineage

LUNA16 = ("seriesuid", "coordX", "coordY", "coordZ", "diameter_mm")
UIDS = ("1.2.3.4.5.6.7", "1.2.3.4.5.6.8")


def scan_table(folder, rows, header):
    for number in range(len(rows)):
        (folder / f"{number}.nii").touch()
    table = write_table(folder / "t.csv", [(f"{n}.nii", *row) for n, row in enumerate(rows)], ("path", *header))
    return read_scan_table(table, MethodColumns(optional=("kernel", "label", "nodules"), files=("nodules",)))


@pytest.mark.parametrize("ids", [("007", "7"), ("P-9", "P9"), ("7.0", "7")])
def test_one_patient_under_two_spellings_is_a_problem(tmp_path, ids):
    (problem,) = scan_table(tmp_path, [[case] for case in ids], ["case"])[1]
    assert "may be one patient" in str(problem)


def test_scanners_kernels_folds_and_grades_each_get_one_spelling(tmp_path):
    cells = [("a", "GE-750", "B30f", "1", "No ILA"), ("a", "ge 750", "b 30 f", "1.0", "0,0"), ("b", "", "B31f", 2, 2)]
    rows, problems = scan_table(tmp_path, cells, ("case", "scanner", "kernel", "fold", "label"))
    assert problems == []
    assert [(*(row.cells[name] for name in ("scanner", "kernel", "fold")), row.label) for row in rows] == [
        ("GE-750", "B30f", "1", "noila"),
        ("GE-750", "B30f", "1", "noila"),
        ("", "B31f", "2", "ila"),
    ]


@pytest.mark.parametrize("text", ["ILA-", "-1", "1-", "0.2"])
def test_a_sign_is_not_dropped_from_a_grade(text):
    with pytest.raises(InputError, match="is not a grade"):
        parse_grade(text)


def test_a_shared_table_knows_a_case_by_any_spelling(tmp_path):
    rows = [("7", 1, 0, 0, 5, "solid"), ("70", 2, 0, 0, 5, "solid"), ("p 9", 3, 0, 0, 5, "Non\N{EN DASH}solid")]
    path = write_table(tmp_path / "n.csv", rows, ("case", "x", "y", "z", "diameter_mm", "label"))
    for case, x, kind in (("007", 1, 0), ("P-09", 3, 1)):
        assert [(n.x, n.ground_glass) for n in read_tabulated_nodules(path, ScanRow(case, {"path": path}))] == [
            (x, kind)
        ]
        assert [(point.coordinates[0], number) for point, number in read_point_file(path, case, NODULE_TYPES, ())] == [
            (x, kind)
        ]


def test_only_the_points_that_3d_slicer_never_placed_are_left_out(tmp_path):
    def markups(*statuses, unit="mm"):
        points = [{"label": "solid-1", "position": [n, 0, 0], "positionStatus": s} for n, s in enumerate(statuses)]
        markup = {"coordinateSystem": "LPS", "coordinateUnits": unit, "controlPoints": points}
        (path := tmp_path / "a.mrk.json").write_text(json.dumps({"markups": [markup]}))
        return path

    rows = [("solid-1", x, 0, 0, defined) for x, defined in enumerate((1, 0, 1))]
    table = write_table(tmp_path / "a.csv", rows, ("label", "l", "p", "s", "defined"))
    for path in (table, markups("defined", "undefined", " Defined")):
        assert [point.coordinates[0] for point, _ in read_point_file(path, "a", NODULE_TYPES, ())] == [0, 2]
    with pytest.raises(InputError, match=r"positionStatus is 'definde'"):
        read_point_file(markups("defined", "definde"), "a", NODULE_TYPES, ())
    with pytest.raises(InputError, match="in um, not in mm"):
        read_point_file(markups("defined", unit="um"), "a", NODULE_TYPES, ())


def test_the_guard_knows_a_respelled_case_and_those_of_released_models():
    def lineage(case, hu=0):
        scan = Scan(np.full((1, 2, 2), hu, np.int16), np.ones(3), np.zeros(3), np.eye(3))
        return scan_lineage(case, scan, np.ones((1, 2, 2), np.uint8))

    assert [lineage("007", 1).match(lineage(case)) for case in ("7", "07", "70")] == ["id", "id", None]
    released = Lineage(frozenset([digest("case", "p-007"), digest("case", "8")]))
    assert [released.match(lineage(case)) for case in ("P-007", "008", "9")] == ["id", "id", None]


def test_only_a_table_with_luna16s_columns_can_serve_two_scans_of_a_case(tmp_path):
    write_table(tmp_path / "luna.csv", [(UIDS[0], 1, 2, 3, 4)], LUNA16)
    write_table(tmp_path / "annotations.csv", [(1, 2, 3, 4)], ("x", "y", "z", "diameter_mm"))
    assert scan_table(tmp_path, [("a", "luna.csv")] * 2, ("case", "nodules"))[1] == []
    (problem,) = scan_table(tmp_path, [("a", "annotations.csv")] * 2, ("case", "nodules"))[1]
    assert "2 scans of case a share" in str(problem)


def test_a_nodule_of_no_series_is_refused(tmp_path):
    path = write_table(tmp_path / "luna.csv", [(UIDS[0], 1, 2, 3, 4), ("", 5, 6, 7, 8)], LUNA16)
    with pytest.raises(InputError, match="row 3: `seriesuid` is empty"):
        read_tabulated_nodules(path, ScanRow("a", {"path": tmp_path / f"{UIDS[1]}.mhd"}))


def test_a_shared_table_is_read_once_until_it_changes(tmp_path, monkeypatch):
    def saved(x):
        path = write_table(tmp_path / "luna.csv", [(uid, x + n, 0, 0, 5) for n, uid in enumerate(UIDS)], LUNA16)
        os.utime(path, (x, x))
        found = [read_tabulated_nodules(path, ScanRow("a", {"path": tmp_path / f"{uid}.mhd"}))[0].x for uid in UIDS]
        return found, scan_digest(path)

    readings, read = [], annotations.read_table_any_layout
    monkeypatch.setattr(annotations, "read_table_any_layout", lambda *arguments: readings.append(1) or read(*arguments))
    (first, before), (second, after) = saved(1), saved(3)
    assert (first, second, len(readings)) == ([1, 2], [3, 4], 2)
    assert before != after
