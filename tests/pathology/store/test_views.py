"""Stores and views: selecting cases, and how they print."""

from pathlib import Path

import pytest
from sample_data import write_small_slide

import wsi_ipf
from wsi_ipf.pathology.store import Entry, Store, View


@pytest.mark.slow
def test_every_command_says_why_a_store_has_no_patches(lab, tmp_path, run):
    empty = tmp_path / "empty"
    real = lab.root / "g-store"
    status, output = run("tile", lab.new, "-o", empty, "--size", 32, "--min-focus", 1000)
    assert status == 1, output
    assert "has no patches" in output, output
    for command in (
        ("train", empty),
        ("train", real, "--pretrain", empty),
        ("gan", "train", empty),
        ("gan", "audit", empty, "--train", real),
        ("gan", "audit", lab.root / "synthetic", "--train", empty),
        ("export", empty),
        ("predict", lab.model, empty),
        ("evaluate", lab.model, empty),
    ):
        status, output = run(*command, "-o", tmp_path / command[0])
        assert status == 2, (command, output)
        assert "12 were out of focus by --min-focus" in output, (command, output)


@pytest.mark.parametrize(("cases", "cause"), [("007", "takes a list"), (["7"], "no case '7'"), ([7], "no case 7")])
def test_a_view_of_unknown_cases_is_refused(cases, cause, tmp_path):
    store = wsi_ipf.tile(write_small_slide(tmp_path / "007.svs"), tmp_path / "store", size=16).store
    assert len(store.view(["007"])) == 12
    with pytest.raises(wsi_ipf.InputError, match=cause):
        store.view(cases)


def test_a_store_and_its_views_print_a_summary():
    entries = [Entry(f"s{index}", f"p{index % 16}", "IPF", "slide", "part", 0, 43) for index in range(28)]
    store = Store(Path("store"), 256, entries, {})
    assert repr(store) == "Store('store', 16 cases, 1,204 patches of 256 px)"
    assert repr(store.view(["p0"])) == "View('store', 1 case, 86 patches of 256 px)"


def test_a_summary_stays_short_for_a_deep_folder():
    store = Store(Path("deep/" * 200), 256, [], {})
    assert len(repr(store)) < 400
    assert len(repr(View(store, []))) < 400
