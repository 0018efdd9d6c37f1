"""Tables that may have one of several sets of columns."""

import pytest

from wsi_ipf import InputError
from wsi_ipf.core.tables import read_table_any_layout
from wsi_ipf.experiment.folds import given_folds, site_folds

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


@pytest.mark.parametrize("cell", ["", "NaN", "n/a", "N.A", "None", "[Not Available]"])
def test_a_missing_value_is_no_fold(cell):
    given = list(zip("abcde", ["1", "2", "1", "2", cell], strict=True))
    _, problems = given_folds(dict.fromkeys("abcde", "IPF"), given)
    assert [str(problem).partition(" in all")[0] for problem in problems] == ["case e needs the same `fold`"]


def test_words_for_a_missing_value_are_no_site():
    sites = list(zip("abcd", ["North", "South", "[Not Available]", "unknown"], strict=True))
    _, problems = site_folds(dict.fromkeys("abcd", "IPF"), sites, 2)
    assert list(map(str, problems)) == [f"case {case} needs one `site` in all its rows" for case in "cd"]
