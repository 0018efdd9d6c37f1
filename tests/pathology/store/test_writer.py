"""A part is cut once, and reused until its slide or the version changes."""

from sample_data import write_small_slide

import wsi_ipf
from wsi_ipf.pathology.store import writer


def test_only_new_or_changed_slides_are_tiled(tmp_path, monkeypatch):
    first = write_small_slide(tmp_path / "x/a.svs")
    second = write_small_slide(tmp_path / "y/a.svs", 1)
    opened = []
    open_slide = writer.open_slide

    def record_opening(path, *arguments):
        opened.append(path)
        return open_slide(path, *arguments)

    monkeypatch.setattr(writer, "open_slide", record_opening)
    wsi_ipf.tile(first, tmp_path / "store", size=16)
    wsi_ipf.tile(second, tmp_path / "store", size=16)
    store = wsi_ipf.tile([second, first], tmp_path / "store", size=16).store
    assert opened == [first, second]
    assert [(entry.name, entry.case, entry.count) for entry in store.entries] == [("a", "a", 12), ("a-2", "a-2", 12)]
    key = store.key
    del store  # parts stay while someone may read them
    write_small_slide(first, 2)
    assert wsi_ipf.tile(first, tmp_path / "store", size=16).store.key != key
    assert len(list((tmp_path / "store/parts").iterdir())) == 2


def test_a_store_keeps_its_key_when_a_new_version_cuts_the_same_patches(tmp_path, monkeypatch):
    slide = write_small_slide(tmp_path / "a.svs")
    before = wsi_ipf.tile(slide, tmp_path / "store").store
    monkeypatch.setattr(writer, "SLIDE_PART_VERSION", writer.SLIDE_PART_VERSION + 1)
    after = wsi_ipf.tile(slide, tmp_path / "store").store
    assert after.entries[0].part != before.entries[0].part
    assert after.key == before.key
