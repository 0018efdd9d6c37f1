"""Annotation tables that many scans share, and the points that 3D Slicer exports."""

import json
import os
from unittest.mock import Mock

import pytest
from sample_data import write_table

from wsi_ipf import InputError
from wsi_ipf.ct import annotations
from wsi_ipf.ct.annotations import read_point_file
from wsi_ipf.ct.nodules.reference import NODULE_TYPES, read_tabulated_nodules
from wsi_ipf.ct.scans.reader import scan_digest
from wsi_ipf.ct.table import ScanRow

LUNA16_HEADER = ("seriesuid", "coordX", "coordY", "coordZ", "diameter_mm")
UIDS = ("1.2.3.4.5.6.7", "1.2.3.4.5.6.8")


def write_markups(folder, statuses, unit="mm"):
    """Write 3D Slicer markups with a point for each position status, whose x is its index."""
    points = [
        {"label": "solid-1", "position": [index, 0, 0], "positionStatus": status}
        for index, status in enumerate(statuses)
    ]
    markup = {"coordinateSystem": "LPS", "coordinateUnits": unit, "controlPoints": points}
    path = folder / "a.mrk.json"
    path.write_text(json.dumps({"markups": [markup]}))
    return path


def read_nodules_of_series(table, uid):
    return read_tabulated_nodules(table, ScanRow("a", {"path": table.with_name(f"{uid}.mhd")}))


def test_a_shared_table_knows_a_case_by_any_spelling(tmp_path):
    rows = [("7", 1, 0, 0, 5, "solid"), ("70", 2, 0, 0, 5, "solid"), ("p 9", 3, 0, 0, 5, "Non\N{EN DASH}solid")]
    path = write_table(tmp_path / "n.csv", rows, ("case", "x", "y", "z", "diameter_mm", "label"))
    for case, x, ground_glass in (("007", 1, 0), ("P-09", 3, 1)):
        (nodule,) = read_tabulated_nodules(path, ScanRow(case, {"path": path}))
        assert nodule.x == x
        assert nodule.ground_glass == ground_glass
        [(point, class_index)] = read_point_file(path, case, NODULE_TYPES, ())
        assert point.coordinates[0] == x
        assert class_index == ground_glass


def test_only_the_points_that_3d_slicer_never_placed_are_left_out(tmp_path):
    rows = [("solid-1", x, 0, 0, defined) for x, defined in enumerate((1, 0, 1))]
    table = write_table(tmp_path / "a.csv", rows, ("label", "l", "p", "s", "defined"))
    markups = write_markups(tmp_path, ["defined", "undefined", " Defined"])
    for path in (table, markups):
        assert [point.coordinates[0] for point, _ in read_point_file(path, "a", NODULE_TYPES, ())] == [0, 2]
    with pytest.raises(InputError, match=r"positionStatus is 'definde'"):
        read_point_file(write_markups(tmp_path, ["defined", "definde"]), "a", NODULE_TYPES, ())
    with pytest.raises(InputError, match="in um, not in mm"):
        read_point_file(write_markups(tmp_path, ["defined"], unit="um"), "a", NODULE_TYPES, ())


def test_a_nodule_of_no_series_is_refused(tmp_path):
    path = write_table(tmp_path / "luna.csv", [(UIDS[0], 1, 2, 3, 4), ("", 5, 6, 7, 8)], LUNA16_HEADER)
    with pytest.raises(InputError, match="row 3: `seriesuid` is empty"):
        read_nodules_of_series(path, UIDS[1])


def test_a_shared_table_is_read_once_until_it_changes(tmp_path, monkeypatch):
    path = tmp_path / "luna.csv"

    def save_table(xs, modified):
        write_table(path, [(uid, x, 0, 0, 5) for uid, x in zip(UIDS, xs, strict=True)], LUNA16_HEADER)
        os.utime(path, (modified, modified))

    def read_xs():
        return [read_nodules_of_series(path, uid)[0].x for uid in UIDS]

    read_table = Mock(wraps=annotations.read_table_any_layout)
    monkeypatch.setattr(annotations, "read_table_any_layout", read_table)
    save_table([1, 2], modified=1)
    assert read_xs() == [1, 2]
    first_digest = scan_digest(path)
    save_table([3, 4], modified=3)
    assert read_xs() == [3, 4]
    assert scan_digest(path) != first_digest
    assert read_table.call_count == 2
