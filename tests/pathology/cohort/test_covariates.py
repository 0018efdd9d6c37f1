"""Clinical columns as labs write them."""

import pytest
from sample_data import write_table

import wsi_ipf
from wsi_ipf.pathology.classifiers.clinical import ClinicalModel, CovariateEncoder, CovariateRegression
from wsi_ipf.pathology.cohort.covariates import find_covariate_columns, parse_covariates
from wsi_ipf.pathology.prediction.covariates import read_patient_values


def read_column(tmp_path, cells, heading="x"):
    cases = [f"p{index}" for index in range(len(cells))]
    table = write_table(tmp_path / "t.csv", zip(cases, cells, strict=True), ("case", heading))
    (covariate,) = parse_covariates(find_covariate_columns(["x"], [table]), cases)
    return [covariate.values.get(case) for case in cases], covariate.unit


@pytest.mark.parametrize(
    ("cells", "values", "unit"),
    [
        (["2,4", "3.1", ",5", "2,345"], [2.4, 3.1, 0.5, 2.345], ""),
        (["2.345", "3", "1e1"], [2.345, 3, 10], ""),
        (["4 523,5", "1.234,5", "1,234.5", "1'200", "1,234,567"], [4523.5, 1234.5, 1234.5, 1200, 1234567], ""),
        (["\N{MINUS SIGN}812,5", "-790", "-999", "-850"], [-812.5, -790, -999, -850], ""),
        (["72%", "68 % pred", "81", "NA"], [72, 68, 81, None], "%"),
        (["72", "NR", "n.r."], [72, None, None], ""),
        (["CR", "NR", "NA"], ["CR", "NR", None], ""),
        (["65y", "70 Years", "58 yrs"], [65, 70, 58], "years"),
        (["2.4L", "3,0 l"], [2.4, 3], "L"),
        (["24 kg/m²", "31 kg/m2"], [24, 31], "kg/m2"),
        (["1", "", "n/a", "N.A.", "#N/A", "?", "-", ".", "NaN", "Unknown", "not done", "n.d."], [1, *[None] * 11], ""),
        (["M", "m", "Male", "F", "FEMALE", "na"], ["male", "male", "male", "female", "female", None], ""),
        (["M", "male", "f", "X"], ["male", "male", "female", "X"], ""),
        (["Y", "no", "TRUE"], ["yes", "no", "yes"], ""),
        (["none", "Ex-smoker", "ex smoker", "Ex-smoker"], ["none", *["Ex-smoker"] * 3], ""),
        (["60-69", "70-79", ">80"], ["60-69", "70-79", ">80"], ""),
        (["1a", "1b", "2a"], ["1a", "1b", "2a"], ""),
        (["+", "-", "\N{EN DASH}", "++", "", "n/a"], ["+", "-", "-", "++", None, None], ""),
        (["2+", "-"], ["2+", "-"], ""),
        (["65+", "under 65", "-"], ["65+", "under 65", None], ""),
    ],
)
def test_cells_are_read_as_they_are_meant(tmp_path, cells, values, unit):
    parsed_values, parsed_unit = read_column(tmp_path, cells)
    assert parsed_values == values
    assert parsed_unit == unit


@pytest.mark.parametrize(("heading", "unit"), [("X", ""), ("X (L)", "L"), ("x [ml]", "ml"), ("X_%pred", "%")])
def test_a_heading_may_name_its_unit(tmp_path, heading, unit):
    values, parsed_unit = read_column(tmp_path, ["2"], heading)
    assert values == [2]
    assert parsed_unit == unit


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        (["4,523", "987"], "row 2: `x` is '4,523', which may be decimals or thousands"),
        (["4.523", "987"], "decimals or thousands"),
        (["2.4 L", "2400 mL"], r"given in L \(t.csv, row 2\) and mL"),
        (["72%", "68%", "0.7"], "give all in one unit"),
        (["61", "70", ">90"], "row 4: `x` is '>90', in a column of numbers"),
        (["61", "70", "03.04.2021"], "in a column of numbers"),
        (["61", "70", "9" * 400], "in a column of numbers"),
        (["61", "70", "#DIV/0!"], "in a column of numbers"),
        (["61", "70", "55", "999"], "like a code for a missing value"),
        (["2.1", "3.4", "-9"], "like a code for a missing value"),
        (["M", "F", "1"], "among words"),
        (["61 | 63", "70"], "case p0 has two values of `x`, 61 .* and 63"),
    ],
)
def test_what_could_be_misread_is_refused(tmp_path, cells, cause):
    with pytest.raises(wsi_ipf.InputError, match=cause):
        read_column(tmp_path, cells)


def test_a_cases_rows_may_leave_a_value_out_but_not_differ(tmp_path):
    rows = [("a", "", "M"), ("a", "61", "male"), ("a", "61,0", ""), ("b", "50", "F"), ("b", "51", "F")]
    columns = find_covariate_columns(["age", "sex"], [write_table(tmp_path / "t.csv", rows, ("case", "age", "sex"))])
    assert [covariate.values for covariate in parse_covariates(columns, ["a"])] == [{"a": 61}, {"a": "male"}]
    with pytest.raises(wsi_ipf.InputError, match=r"two values of `age`, 50 \(t.csv, row 5\) and 51 \(t.csv, row 6\)"):
        parse_covariates(columns, ["a", "b"])


@pytest.mark.parametrize("headings", [("FVC (L)", "FVC (%)"), ("fvc", "FVC")])
def test_a_name_that_fits_two_columns_is_refused(tmp_path, headings):
    with pytest.raises(wsi_ipf.InputError, match="fvc fits the columns"):
        find_covariate_columns(["fvc"], [write_table(tmp_path / "t.csv", [("a", "2", "70")], ("case", *headings))])


def test_a_lone_minus_is_a_result_to_a_model_that_learned_from_signs():
    encoder = CovariateEncoder(name="ana", numeric=False, shares={"+": 0.5, "-": 0.5})
    clinical = ClinicalModel(
        regression=CovariateRegression(codings=[encoder], weights=[[0, 0], [1, -1]], intercepts=[0, 0])
    )
    (covariate,) = read_patient_values(clinical, {"ana": "-"})
    assert list(covariate.values.values()) == ["-"]


def test_the_volume_of_truncated_lungs_is_missing_and_their_density_is_not(tmp_path):
    rows = [("a", 5200, -850, "no"), ("b", 1989, -830, "yes")]
    table = write_table(tmp_path / "density.csv", rows, ("case", "lung_ml", "mean_hu", "truncated"))
    volume, density = parse_covariates(find_covariate_columns(["lung_ml", "mean_hu"], [table]), ["a", "b"])
    assert volume.values == {"a": 5200}
    assert density.values == {"a": -850, "b": -830}


@pytest.mark.parametrize(
    "word",
    ["[Not Available]", "[Not Evaluated]", "[Unknown]", "not reported", "(missing)", "NOT_APPLICABLE", "'--", "k.A."],
)
def test_a_word_for_a_missing_value_leaves_a_column_numeric_however_common_it_is(tmp_path, word):
    assert read_column(tmp_path, ["20", word, word, word, "40"])[0] == [20, None, None, None, 40]


def test_another_common_word_among_measurements_is_refused(tmp_path):
    with pytest.raises(wsi_ipf.InputError, match="'never', in a column of numbers"):
        read_column(tmp_path, ["20", "never", "never", "never", "40"])


def test_a_unit_may_stand_in_full_width_brackets(tmp_path):
    values, unit = read_column(tmp_path, ["61"], "X\uff08years\uff09")
    assert values == [61]
    assert unit == "years"
