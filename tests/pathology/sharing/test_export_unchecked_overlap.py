"""Where the leak guard cannot recognise a training patient, the results say so, and call no case unseen."""

import pytest
import tifffile
from sample_data import TINY_SETTINGS, read_rows, write_patch_cohort, write_table

import wsi_ipf
from wsi_ipf.experiment.caveats import NO_FINGERPRINTS, NO_IDS, RECEIVED_SET, RESULT_CAVEATS, UNCHECKED_LEAK_CAVEATS

pytestmark = pytest.mark.slow

BRIEF = TINY_SETTINGS | {"finetune": TINY_SETTINGS["finetune"] | {"min_steps": 2}}


@pytest.fixture(scope="module")
def received(lab, tmp_path_factory):
    """The set of the cases g0 and g1, as another lab gets it."""
    root = tmp_path_factory.mktemp("received")
    return wsi_ipf.tile(wsi_ipf.export(lab.root / "synthetic", root / "sent"), root / "store", size=8).store.path


def assert_has_caveat(results, caveat_key):
    assert [key for key in results.caveat_keys if key in UNCHECKED_LEAK_CAVEATS] == [caveat_key]
    report = (results.path / "report.html").read_text()
    assert RESULT_CAVEATS[caveat_key].title in report
    assert "unseen case" not in report
    assert all(RESULT_CAVEATS[caveat_key].title in row["caveat"] for row in read_rows(results.path / "results.csv"))


def test_an_exported_model_on_its_training_slides_saved_again(lab, tmp_path, run):
    rows = []
    for row in read_rows(lab.root / "s/cohort.csv")[:2]:
        pixels = tifffile.imread(lab.root / "s" / row["path"])
        path = tmp_path / f"{row['case']}.tif"
        tifffile.imwrite(path, pixels, compression="jpeg", resolution=(1e4 / 7.7,) * 2, resolutionunit="centimeter")
        rows.append((f"again-{row['case']}", row["label"], path))
    table = write_table(tmp_path / "again.csv", rows)
    with pytest.raises(wsi_ipf.LeakError):
        wsi_ipf.evaluate(lab.model, table, tmp_path / "refused")
    sent = wsi_ipf.export(lab.model, tmp_path / "sent")
    assert_has_caveat(wsi_ipf.evaluate(sent, table, tmp_path / "evaluated"), NO_IDS)
    _, printed = run("predict", sent, rows[0][2], "-o", tmp_path / "predicted")
    assert RESULT_CAVEATS[NO_IDS].sentence in printed
    assert RESULT_CAVEATS[NO_IDS].title in (tmp_path / "predicted/report.html").read_text()


def test_a_model_of_format_1_cannot_know_near_copies(released, tmp_path):
    new = write_patch_cohort(tmp_path / "new", 2, 1, "n", seed=1)
    assert_has_caveat(wsi_ipf.evaluate(released / "model", new, tmp_path / "out"), NO_FINGERPRINTS)


def test_a_model_that_was_pretrained_on_a_received_set(lab, received, tmp_path):
    model = wsi_ipf.train(lab.root / "s-store", tmp_path / "model", pretrain_on=received, **BRIEF).path
    assert RESULT_CAVEATS[RECEIVED_SET].title in (model / "model_card.html").read_text()
    assert_has_caveat(wsi_ipf.evaluate(model, lab.root / "new-store", tmp_path / "out"), RECEIVED_SET)


def test_a_set_of_the_models_own_training_cases_needs_no_caveat(lab, received, tmp_path):
    model = wsi_ipf.train(lab.root / "g-store", tmp_path / "model", pretrain_on=received, **BRIEF)
    assert RECEIVED_SET not in model.settings["marks"]


@pytest.mark.parametrize("sender", ["wsi-ipf", "another program"])
def test_a_study_of_a_received_set_and_its_model(sender, lab, received, tmp_path):
    cohort = lab.root / "s-store"
    new = lab.root / "new-store"
    if sender == "another program":
        drawn = write_patch_cohort(tmp_path / "drawn", 2, prefix="d", seed=2)
        received = wsi_ipf.tile(drawn, tmp_path / "foreign", size=32).store.path
        cohort = write_patch_cohort(tmp_path / "ours", 4, 2)
        new = write_patch_cohort(tmp_path / "new", 2, 1, "n", seed=1)
    settings = BRIEF | {"arms": ["gan"], "folds": 2, "tiling": {"size": 32}}
    assert_has_caveat(wsi_ipf.run_study(cohort, tmp_path / "study", synthetic=received, **settings), RECEIVED_SET)
    assert_has_caveat(wsi_ipf.evaluate(tmp_path / "study/model", new, tmp_path / "out"), RECEIVED_SET)
