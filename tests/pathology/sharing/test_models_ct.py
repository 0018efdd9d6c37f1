"""CT models that are networks alone can leave the lab."""

import pytest
from sample_data import read_rows

import wsi_ipf
from wsi_ipf import ct
from wsi_ipf.core.digests import case_digest
from wsi_ipf.ct.demo import write_phantom_cohorts

pytestmark = pytest.mark.slow

BRIEF = {"epochs": 1, "min_steps": 2}
SETTINGS = {
    "patterns": {"networks": ["bcnn-2d"], "trials": 2, "fit": BRIEF, "examples_a_class": 16, "baselines": []},
    "nodules": {"candidates": 30, "fit": BRIEF, "ground_glass_fit": BRIEF},
}


@pytest.mark.parametrize(("method", "diffuse", "graded"), [("patterns", 4, 0), ("nodules", 0, 4)])
def test_a_copy_predicts_alike_and_names_no_case(method, diffuse, graded, tmp_path):
    table = write_phantom_cohorts(tmp_path / "phantoms", diffuse, graded)[method]
    model = ct.run_study(method, table, tmp_path / "study", preset="quick", folds=2, **SETTINGS[method]).path / "model"
    copy = wsi_ipf.export(model, tmp_path / "copy")
    rows = read_rows(table)
    content = b"".join(path.read_bytes() for path in copy.iterdir())
    secrets = [text for row in rows for text in (row["case"], case_digest(row["case"]))]
    assert [text for text in secrets if text.encode() in content] == []
    assert not (copy / "estimators.safetensors").exists()
    scan = table.parent / rows[0]["path"]
    by_copy, by_model = (ct.predict(path, scan, tmp_path / f"by-{path.name}") for path in (copy, model))
    assert set(by_copy.caveat_keys) - set(by_model.caveat_keys) == {"no-ids"}
    actual = by_copy.tables
    expected = by_model.tables
    assert [name for name in expected if not actual[name].equals(expected[name])] == []
    with pytest.raises(wsi_ipf.LeakError):
        ct.evaluate(copy, table, tmp_path / "evaluation")


def test_a_copy_says_that_it_lacks_the_histogram_member_and_still_maps(tmp_path, run):
    table = write_phantom_cohorts(tmp_path / "phantoms", 3, 0)["patterns"]
    settings = SETTINGS["patterns"]
    ct.run_study(
        "patterns", table, tmp_path / "study", preset="quick", folds=3, **settings | {"baselines": ["histogram"]}
    )
    status, printed = run("export", tmp_path / "study/model", "-o", tmp_path / "copy")
    assert status == 0, printed
    assert "maps can differ" in printed, printed
    assert not (tmp_path / "copy/estimators.safetensors").exists()
    mapped = ct.predict(tmp_path / "copy", table.with_name("phantom-01.nii.gz"), tmp_path / "out")
    assert mapped.cases["normal_share"][0] > 0.5
