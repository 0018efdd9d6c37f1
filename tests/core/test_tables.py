"""Reading tables under several layouts, and workbooks as their sheets show them."""

import openpyxl
import pytest

from wsi_ipf import InputError
from wsi_ipf.core.tables import parse_number_cell, read_table, read_table_any_layout
from wsi_ipf.pathology.cohort.covariates import find_covariate_columns, parse_covariates


def workbook(folder, lines, merged=(), formats=None):
    book = openpyxl.Workbook()
    for line in lines:
        book.active.append(line)
    for cells in merged:
        book.active.merge_cells(cells)
    for cell, number_format in (formats or {}).items():
        book.active[cell].number_format = number_format
    book.save(folder / "sheet.xlsx")
    return folder / "sheet.xlsx"


def cells_of(path, required=("case",)):
    return [record.cells for record in read_table(path, required, others=True)]


@pytest.mark.parametrize(
    ("value", "number_format", "shown"),
    [
        (0.57, "0%", "57%"),
        (1, "0%", "100%"),
        (0.6049, "0.0%;[Red]-0.0%", "60.49%"),
        (60, '0"%"', "60 %"),
        (60, r"0\%", "60 %"),
        (2.45, '0.0 "L"', "2.45 L"),
        (2400, '#,##0 "mL"', "2400 mL"),
        (67, 'General" years"', "67 years"),
        (1234.5, r"_-* #,##0.00_-;\-* #,##0.00_-", "1234.5"),
        (12, "0.00E+00", "12"),
        (12, "0.00", "12"),
        (12, "@", "12"),
        (-7, "000", "-7"),
        (7, "000", "007"),
        (7, '"P"000', "P007"),
        (21045, r"\S00\-0000", "S02-1045"),
    ],
)
def test_a_number_is_read_as_its_format_shows_it(tmp_path, value, number_format, shown):
    sheet = workbook(tmp_path, [("case", "x"), ("a", value)], formats={"B2": number_format})
    assert cells_of(sheet) == [{"case": "a", "x": shown}]


def test_percentages_are_the_same_covariate_however_they_were_typed(tmp_path):
    sheet = workbook(tmp_path, [("case", "FVC (%)"), ("a", 0.6), ("b", 72), ("c", "104%")], formats={"B2": "0%"})
    (fvc,) = parse_covariates(find_covariate_columns(["fvc"], [sheet]), "abc")
    assert fvc.values == {"a": 60, "b": 72, "c": 104}


@pytest.mark.parametrize("number_format", ["0%", '0.0 "mm"'])
def test_a_probability_or_a_coordinate_is_the_number_itself(tmp_path, number_format):
    (record,) = read_table(workbook(tmp_path, [("x",), (0.25,)], formats={"A2": number_format}), ["x"])
    assert parse_number_cell(record, "x") == 0.25


def test_a_merged_cell_holds_for_every_row_and_column_that_it_covers(tmp_path):
    lines = [
        ("Biopsies",),
        ("case", "site", "ana", "rf"),
        ("a", "North", "negative"),
        (None, None, "positive", "negative"),
        (),
        ("b",),
        ("c", None, "not done"),
    ]
    sheet = workbook(tmp_path, lines, ("A1:D1", "A3:A4", "B3:B6", "C3:D3", "C7:D7"))
    assert [list(cells.values()) for cells in cells_of(sheet)] == [
        ["a", "North", "negative", "negative"],
        ["a", "North", "positive", "negative"],
        ["b", "North", "", ""],
        ["c", "", "not done", "not done"],
    ]


def test_a_header_of_two_rows_is_read_by_its_lower_names(tmp_path):
    lines = [("case", "Lung function", None, "age"), (None, "FVC", "DLCO"), ("a", 70, 45, 61)]
    sheet = workbook(tmp_path, lines, ("A1:A2", "B1:C1"))
    assert cells_of(sheet) == [{"case": "a", "FVC": "70", "DLCO": "45", "age": "61"}]


def test_columns_that_are_merged_for_their_width_and_a_sections_heading_add_no_values(tmp_path):
    lines = [("case", None, "label"), ("Second batch",), ("a", None, "IPF")]
    sheet = workbook(tmp_path, lines, ("A1:B1", "A2:C2", "A3:B3"))
    assert cells_of(sheet, ("case", "label")) == [{"case": "Second batch", "label": ""}, {"case": "a", "label": "IPF"}]


LAYOUTS = [("x", "y", "label"), ("region", "type", "x_point")]


def test_a_fully_quoted_table_is_read_under_a_later_layout(tmp_path):
    (path := tmp_path / "points.csv").write_text('"Region","Type","X point"\n"lung","normal","1.5"\n')
    assert [record.cells for record in read_table_any_layout(path, LAYOUTS)] == [
        {"region": "lung", "type": "normal", "x_point": "1.5"}
    ]


def test_the_missing_column_is_that_of_the_nearest_layout(tmp_path):
    (path := tmp_path / "points.csv").write_text("region,x point\nlung,1.5\n")
    with pytest.raises(InputError, match=r"no column named type\."):
        read_table_any_layout(path, LAYOUTS)
