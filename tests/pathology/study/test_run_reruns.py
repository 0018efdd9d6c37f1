"""A rerun redoes only what has changed, says why, and loses nothing."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from sample_data import TINY_SETTINGS, read_rows, write_patch_cohort, write_slide_cohort, write_small_slide, write_table

import wsi_ipf
from gan.families import ZERO_PADDED_PRESET
from wsi_ipf.core.digests import full_file_digest
from wsi_ipf.core.progress import Reporter
from wsi_ipf.workflow.artifacts import Artifact

pytestmark = pytest.mark.slow

SETTINGS = TINY_SETTINGS | {
    "folds": 2,
    "tiling": {"size": 32},
    "finetune": TINY_SETTINGS["finetune"] | {"min_steps": 5},
}
OTHER_TILING = SETTINGS | {"tiling": {"size": 24}}
RESULTS = ("cases.csv", "patches.csv", "metrics.json", "report.html", "model/model.safetensors", "overlays/s0.png")


class Listener(Reporter):
    def __init__(self):
        self.text = ""

    def say(self, text):
        self.text += text + "\n"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """Four cases, the first with two slides."""
    root = tmp_path_factory.mktemp("finished")
    rows = [tuple(row.values()) for row in read_rows(write_slide_cohort(root, 4))]
    table = write_table(root / "cohort.csv", [*rows, ("s0", "IPF", write_small_slide(root / "second.svs", 99).name)])
    wsi_ipf.run_study(table, root / "out", **SETTINGS)
    return root


@pytest.fixture
def study(original, tmp_path):
    root = shutil.copytree(original, tmp_path / "lab")
    return SimpleNamespace(root=root, table=root / "cohort.csv", out=root / "out")


def digests(folder, names=RESULTS):
    return {name: full_file_digest(folder / name) for name in names}


def pending(study, **settings):
    return {task.name: task.reasons for task in wsi_ipf.plan_study(study.table, study.out, **SETTINGS | settings).tasks}


def reorder_and_rename(study):
    (study.root / "second.svs").rename(study.root / "a.svs")
    rows = [(row["case"], row["label"], row["path"].replace("second", "a")) for row in read_rows(study.table)]
    write_table(study.table, rows[::-1])


def test_sorting_the_table_and_renaming_a_slide_redo_nothing_and_show_the_new_name(study):
    before = read_rows(study.out / "patches.csv")
    reorder_and_rename(study)
    assert pending(study) == {}
    results = wsi_ipf.run_study(study.table, study.out, **SETTINGS)
    assert read_rows(study.out / "patches.csv") == [
        row | {"slide": row["slide"].replace("second", "a")} for row in before
    ]
    assert results.metrics["earlier_looks"] == 0


def test_a_fresh_study_of_the_sorted_table_gives_the_same_scores(study):
    reorder_and_rename(study)
    wsi_ipf.run_study(study.table, study.root / "fresh", **SETTINGS)
    same = ("cases.csv", "model/model.safetensors")
    assert digests(study.root / "fresh", same) == digests(study.out, same)


def test_the_plan_says_why_work_is_redone(study):
    longer = pending(study, pretrain=SETTINGS["pretrain"] | {"epochs": 2})
    assert {reason for reasons in longer.values() for reason in reasons} == {"fit.epochs changed from 1.0 to 2.0"}
    assert all("-gan" in name for name in longer), longer
    assert pending(study, seed=1)["fold-1/synthetic"] == ["seed changed from 0 to 1"]
    assert not any(pending(study, arms=["count"]).values())  # new work needs no excuse
    write_small_slide(study.root / "s1.svs", seed=5)
    listener = Listener()
    wsi_ipf.plan_study(study.table, study.out, reporter=listener, **SETTINGS)
    assert "must run again: the store's patches, cases or labels changed" in listener.text, listener.text


def test_earlier_results_are_kept_and_the_report_counts_the_looks(study):
    first = digests(study.out)
    for looks, settings in enumerate([{"seed": 1, "arms": ["real"]}, {}], 1):
        results = wsi_ipf.run_study(study.table, study.out, **SETTINGS | settings)
        assert results.metrics["earlier_looks"] == looks
        assert f"{looks} earlier look" in (study.out / "report.html").read_text()
    assert digests(study.out / "earlier-1") == first
    assert json.loads((study.out / "earlier-2/manifest.json").read_text())["settings"]["seed"] == 1
    assert wsi_ipf.run_study(study.table, study.out, **SETTINGS).metrics["earlier_looks"] == 2
    assert sorted(path.name for path in study.out.glob("earlier-*")) == ["earlier-1", "earlier-2"]


def test_a_dry_run_with_other_tiling_leaves_the_study_as_it_was(study):
    before = digests(study.out)
    pixels = wsi_ipf.Store.open(study.out / "store").view().load()
    assert len(wsi_ipf.plan_study(study.table, study.out, **OTHER_TILING).tasks) > 10
    np.testing.assert_array_equal(wsi_ipf.Store.open(study.out / "store").view().load(), pixels)
    assert digests(study.out) == before
    assert pending(study) == {}


def test_tiling_alone_leaves_no_report_of_other_patches_in_place(study):
    before = digests(study.out)
    quality = (study.out / "store/quality.html").read_bytes()
    wsi_ipf.tile_study(study.table, study.out, **SETTINGS)
    assert digests(study.out) == before
    wsi_ipf.tile_study(study.table, study.out, **OTHER_TILING)
    assert not any((study.out / name).exists() for name in RESULTS)
    assert digests(study.out / "earlier-1") == before
    assert (study.out / "earlier-1/store/quality.html").read_bytes() == quality
    assert not wsi_ipf.status(study.out).finished


def test_a_reader_keeps_its_patches_while_the_store_is_tiled_again(study):
    view = wsi_ipf.Store.open(study.out / "store").view()
    pixels = wsi_ipf.Store.open(study.out / "store").view().load()
    wsi_ipf.tile_study(study.table, study.out, **OTHER_TILING)
    np.testing.assert_array_equal(view.load(), pixels)
    del view
    wsi_ipf.tile_study(study.table, study.out, **OTHER_TILING)
    assert len(list(study.out.glob("store/parts/*"))) == 5


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[-5] ^= 1
    path.write_bytes(content)


def test_damaged_results_are_restored_and_the_users_files_stay(study):
    before = digests(study.out)
    flip_a_byte(study.out / "model/model.safetensors")
    (study.out / "model/manifest.json").write_text("{")
    (study.out / "report.html").unlink()
    (study.out / "cases.csv").write_text("my notes")
    (study.out / "overlays/mine.qpdata").write_text("mine")
    wsi_ipf.run_study(study.table, study.out, **SETTINGS)
    assert digests(study.out) == before
    assert len(wsi_ipf.predict(study.out / "model", study.out / "store", study.root / "scored").cases) == 4
    assert [path.read_text() for path in study.out.glob("*/cases.csv")] == ["my notes"]
    assert (study.out / "overlays/mine.qpdata").exists()


def test_a_damaged_original_never_replaces_a_sound_model(study):
    before = digests(study.out)
    (original,) = study.out.glob(f"work/all-cases/test_resnet-gan-{'?' * 12}/model.safetensors")
    flip_a_byte(original)
    (study.out / "report.html").unlink()
    wsi_ipf.run_study(study.table, study.out, **SETTINGS)
    assert digests(study.out) == before
    assert full_file_digest(original) == before["model/model.safetensors"]


@pytest.mark.parametrize("content", ['{"wsi_ipf_format": 1, "ki', "[]", None])
def test_a_damaged_manifest_is_named_and_only_its_task_is_redone(study, content):
    (manifest,) = study.out.glob("work/fold-2/synthetic-*/manifest.json")
    if content is None:
        manifest.unlink()
    else:
        manifest.write_text(content)
    listener = Listener()
    forecast = wsi_ipf.plan_study(study.table, study.out, reporter=listener, **SETTINGS)
    assert [task.name for task in forecast.tasks] == ["fold-2/synthetic"]
    assert str(manifest) in listener.text, listener.text


@pytest.mark.parametrize(
    "change", [{"wsi_ipf_format": "1"}, {"lineage": {}}, {"task": {}}, {"details": {}}, {"key": "0"}]
)
def test_a_manifest_that_still_parses_can_be_damaged(study, change):
    (manifest,) = study.out.glob(f"work/fold-1/test_resnet-real-{'?' * 12}/manifest.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | change))
    assert list(pending(study)) == ["fold-1/test_resnet-real"]


def test_a_rerun_that_changes_no_score_is_no_new_look(study):
    assert wsi_ipf.run_study(study.table, study.out, **SETTINGS, different_patients=True).metrics["earlier_looks"] == 0
    assert wsi_ipf.status(study.out).finished


@pytest.mark.parametrize("name", ["manifest.json", "store/manifest.json"])
def test_a_study_outlives_its_own_manifests(study, name):
    before = digests(study.out)
    (study.out / name).write_text("\0" * 100)
    (study.out / name).with_name(".lock").unlink(missing_ok=True)  # as after a copy that skips hidden files
    listener = Listener()
    wsi_ipf.run_study(study.table, study.out, reporter=listener, **SETTINGS)
    assert str(study.out / name) in listener.text, listener.text
    assert "Estimated time" not in listener.text, listener.text  # nothing was left to do
    assert digests(study.out) == before


def test_work_may_lie_on_another_disk(study):
    scratch = study.root / "scratch/lost+found"
    scratch.mkdir(parents=True)
    out = study.root / "linked"
    out.mkdir()
    (out / "work").symlink_to(scratch.parent)
    wsi_ipf.run_study(study.table, out, **SETTINGS, arms=["count"])
    assert (out / "work").is_symlink()
    assert list(scratch.parent.glob("fold-1/*count*/model.safetensors"))
    scratch.parent.rename(study.root / "unmounted")
    with pytest.raises(wsi_ipf.InputError, match="links to"):
        wsi_ipf.run_study(study.table, out, **SETTINGS, arms=["count"])


def test_a_study_keeps_the_generator_recipe_of_its_release(tmp_path):
    table = write_patch_cohort(tmp_path / "patches", 4, 2)
    out = tmp_path / "out"
    brief = {"max_channels": 4, "critic_channels": 8, "images": 2, "batch": 4}
    settings = TINY_SETTINGS | {"arms": ["gan"], "folds": 2, "tiling": {"size": 32}, "finetune": {"min_steps": 1}}
    wsi_ipf.run_study(table, out, **settings | {"generator": brief | ZERO_PADDED_PRESET})
    assert not wsi_ipf.plan_study(table, out, **settings | {"generator": brief}).tasks
    longer = wsi_ipf.run_study(table, out, **settings | {"generator": brief | {"images": 4}})
    assert Artifact.open(longer.path).settings["generator"]["periodic"]
