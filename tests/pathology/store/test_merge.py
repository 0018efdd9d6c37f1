"""A store follows its table, and holds each slide once."""

import json
import shutil

import pytest
from sample_data import read_rows, write_small_slide, write_table

import wsi_ipf

ROWS = [("1", "IPF", "a.svs"), ("2", "NSIP", "b.svs"), ("3", "IPF", "c.svs")]


@pytest.fixture
def folder(tmp_path):
    for seed, name in enumerate("abcde"):
        write_small_slide(tmp_path / f"lab/{name}.svs", seed)
    wsi_ipf.tile(write_table(tmp_path / "lab/cohort.csv", ROWS), tmp_path / "store", size=16)
    return tmp_path / "lab"


def tile_table(table, rows, store):
    """Write the table, tile it, and return the store's (case, label, file name) triples."""
    entries = wsi_ipf.tile(write_table(table, rows), store, size=16).store.entries
    return {(entry.case, entry.label, f"{entry.path}".rpartition("/")[2]) for entry in entries}


def forget_tables(store):
    """Rewrite the manifest as version 0.1 wrote it."""
    manifest = json.loads((store / "manifest.json").read_text())
    for entry in manifest["details"]["entries"]:
        del entry["table"]
    (store / "manifest.json").write_text(json.dumps(manifest))


EDITS = {
    "corrected path": [*ROWS[:2], ("3", "IPF", "d.svs")],
    "deleted row": ROWS[1:],
    "renamed case": [("P1", "COP", "a.svs"), *ROWS[1:]],
    "swapped slides": [("1", "IPF", "b.svs"), ("2", "NSIP", "a.svs"), ROWS[2]],
}


@pytest.mark.slow
@pytest.mark.parametrize("history", ["same place", "moved", "copied", "released"])
@pytest.mark.parametrize("edit", EDITS)
def test_the_store_holds_what_its_table_lists(edit, history, folder, tmp_path):
    if history == "moved":
        folder = shutil.move(folder, tmp_path / "elsewhere")
    if history == "copied":
        folder = shutil.copytree(folder, tmp_path / "elsewhere")
    if history == "released":
        forget_tables(tmp_path / "store")
    assert tile_table(folder / "cohort.csv", EDITS[edit], tmp_path / "store") == set(EDITS[edit])
    assert len(list((tmp_path / "store/parts").iterdir())) == len(EDITS[edit])


def test_a_released_store_follows_its_table(released, run):
    table = released / "patches/cohort.csv"
    rows = read_rows(table)
    write_table(table, [(row["case"], row["label"], row["path"]) for row in rows if row["case"] != rows[0]["case"]])
    status, output = run("tile", table, "-o", released / "store", "--size", 16)
    assert status == 0, output
    assert "Removed" in output, output
    assert len(wsi_ipf.Store.open(released / "store")) == 12, output


@pytest.mark.slow
@pytest.mark.parametrize("is_released", [False, True])
def test_loose_slides_and_a_second_table_are_added_and_kept(is_released, folder, tmp_path):
    store = tmp_path / "store"
    second = [("4", "NSIP", "d.svs")]
    wsi_ipf.tile([folder / "e.svs", folder / "a.svs"], store, size=16)
    if is_released:
        forget_tables(store)
    everything = {*ROWS, *second, ("e", "", "e.svs")}
    assert tile_table(folder / "second.csv", second, store) == everything
    assert tile_table(folder / "cohort.csv", ROWS[1:], store) == everything - {ROWS[0]}


def test_an_unchanged_table_in_another_order_keeps_the_key(folder, tmp_path):
    key = wsi_ipf.Store.open(tmp_path / "store").key
    tile_table(folder / "cohort.csv", ROWS[::-1], tmp_path / "store")
    assert wsi_ipf.Store.open(tmp_path / "store").key == key


def test_a_slide_that_fails_this_time_keeps_its_patches_and_takes_its_new_label(folder, tmp_path, run):
    (folder / "c.svs").write_text("damaged")
    table = write_table(folder / "cohort.csv", [*ROWS[:2], ("3", "COP", "c.svs")])
    status, output = run("tile", table, "-o", tmp_path / "store", "--size", 16, "--min-tissue", 0.5)
    assert status == 2, output
    assert "c.svs" in output, output
    assert "min_tissue 0.1" in output, output
    status, output = run("tile", table, "-o", tmp_path / "store", "--size", 16)
    assert status == 1, output
    assert "keeps the earlier patches" in output, output
    assert [(entry.label, entry.count) for entry in wsi_ipf.Store.open(tmp_path / "store").view(["3"]).entries] == [
        ("COP", 12)
    ]


@pytest.mark.slow
def test_sameness_holds_across_tables(folder, tmp_path):
    with pytest.raises(wsi_ipf.InputError, match="001 and 1 differ only"):
        tile_table(folder / "second.csv", [("001", "IPF", "d.svs")], tmp_path / "store")
    for case, site, name in (("4", "Leeds", "d"), ("5", "LEEDS", "e")):
        table = write_table(folder / f"{name}.csv", [(case, f"{name}.svs", site)], ("case", "path", "site"))
        store = wsi_ipf.tile(table, tmp_path / "store", size=16).store
    assert len({entry.site for entry in store.view(["4", "5"]).entries}) == 1


def test_loose_slides_with_like_names_stay_separate_cases(tmp_path):
    slides = [write_small_slide(tmp_path / "007.svs"), write_small_slide(tmp_path / "7.svs", 1)]
    assert [entry.case for entry in wsi_ipf.tile(slides, tmp_path / "store", size=16).store.entries] == ["007", "7-2"]


def test_a_table_that_was_corrected_and_saved_under_another_name_is_followed(tmp_path):
    rows = [(f"c{index}", "IPF", write_small_slide(tmp_path / f"{index}.svs", index).name) for index in range(4)]
    wsi_ipf.tile(write_table(tmp_path / "a.csv", rows[:3]), tmp_path / "store", size=16)
    corrected = write_table(tmp_path / "a_v2.csv", [*rows[:2], ("c2", "IPF", "3.svs")])
    store = wsi_ipf.tile(corrected, tmp_path / "store", size=16).store
    assert [(entry.case, entry.name) for entry in store.entries] == [("c0", "0"), ("c1", "1"), ("c2", "3")]


@pytest.mark.parametrize(("edited", "remaining"), [("first", ["1", "2", "3"]), ("second", ["0", "1", "2", "3"])])
def test_a_slide_in_two_tables_follows_the_first(edited, remaining, tmp_path):
    rows = [(f"c{index}", "IPF", write_small_slide(tmp_path / f"{index}.svs", index).name) for index in range(4)]
    tables = {"first": rows[:3], "second": [rows[0], rows[3]]}
    for name, listed in [*tables.items(), (edited, tables[edited][1:])]:
        store = wsi_ipf.tile(write_table(tmp_path / f"{name}.csv", listed), tmp_path / "store", size=16).store
    assert [entry.name for entry in store.entries] == remaining


def test_moved_slides_are_not_added_twice(tmp_path):
    write_small_slide(tmp_path / "x/a.svs")
    before = wsi_ipf.tile(tmp_path / "x", tmp_path / "store", size=16).store
    assert wsi_ipf.tile((tmp_path / "x").rename(tmp_path / "y"), tmp_path / "store", size=16).store.key == before.key


def test_a_renamed_or_copied_slide_is_not_added_to_its_case_twice(tmp_path):
    write_small_slide(tmp_path / "a.svs")
    for change, name in ((None, "a.svs"), (shutil.move, "b.svs"), (shutil.copy, "c.svs")):
        if change:
            change(next(tmp_path.glob("*.svs")), tmp_path / name)
        table = write_table(tmp_path / "t.csv", [("1", "IPF", name)])
        assert len(wsi_ipf.tile(table, tmp_path / "store", size=16).store) == 12
