"""`cohort split` holds out whole cases, and refuses copies of an image."""

import shutil

import numpy as np
import pytest
import tifffile
from PIL import Image
from sample_data import read_rows, write_patch_cohort, write_slide_cohort, write_table

import wsi_ipf
from wsi_ipf.pathology.cohort.table import read_cohort


@pytest.mark.slow
def test_split_holds_out_whole_cases_of_each_label(tmp_path, run):
    status, printed = run("cohort", "split", write_slide_cohort(tmp_path / "slides", 10), "-o", tmp_path / "split")
    assert status == 0, printed
    assert "Held out 2 of 10 cases" in (tmp_path / "split/run.log").read_text()
    train, problems = read_cohort(tmp_path / "split/train.csv")
    test, _ = read_cohort(tmp_path / "split/test.csv")
    assert len(train) == 8
    assert problems == []
    assert sorted(row.label for row in test) == ["IPF", "NSIP"]
    assert not {row.case for row in train} & {row.case for row in test}


@pytest.mark.parametrize(
    ("cohort", "original", "copy"),
    [(write_slide_cohort, "s0.svs", "s2.svs"), (write_patch_cohort, "s0-1.png", "s2-3.png")],
)
def test_a_byte_copy_under_two_ids_cannot_be_waived(cohort, original, copy, tmp_path, run):
    table = cohort(tmp_path, prefix="s")
    shutil.copy(tmp_path / original, tmp_path / copy)
    status, text = run("cohort", "split", table, "-o", tmp_path / "split", "--different-patients")
    assert status == 2, text
    assert "s0 and s2" in text, text
    assert not (tmp_path / "split").exists(), text


@pytest.mark.slow
@pytest.mark.parametrize("cohort", [write_slide_cohort, write_patch_cohort])
def test_a_near_copy_under_two_ids_is_refused_unless_waived(cohort, tmp_path, run):
    table = cohort(tmp_path, prefix="s")
    if cohort is write_slide_cohort:  # as a TIFF without a pixel size
        tifffile.imwrite(tmp_path / "s2.svs", np.rot90(tifffile.imread(tmp_path / "s0.svs")), tile=(128, 128))
    else:
        Image.open(tmp_path / "s0-1.png").rotate(90).save(tmp_path / "s2-3.png")
    status, text = run("cohort", "split", table, "-o", tmp_path / "split")
    assert status == 2, text
    assert "s0 and s2 hold near copies" in text, text
    assert not (tmp_path / "split").exists(), text
    status, text = run("cohort", "split", table, "-o", tmp_path / "split", "--different-patients")
    assert status == 0, text


@pytest.mark.slow
def test_an_unreadable_image_is_named_and_kept(tmp_path, run):
    table = write_slide_cohort(tmp_path)
    (tmp_path / "s1.svs").write_bytes(b"cut short")
    status, text = run("cohort", "split", table, "-o", tmp_path / "split")
    assert status == 0, text
    assert "s1.svs" in text, text
    assert sum(len(read_cohort(path)[0]) for path in (tmp_path / "split").glob("*.csv")) == 6


@pytest.mark.slow
@pytest.mark.parametrize("name", ["copy.png", "copy.jpg"])
def test_a_picture_of_a_slide_needs_no_pixel_size_to_be_known(name, tmp_path, run):
    rows = [list(row.values()) for row in read_rows(write_slide_cohort(tmp_path))]
    Image.fromarray(tifffile.imread(tmp_path / "s0.svs")[30:, :350]).save(tmp_path / name)
    table = write_table(tmp_path / "mixed.csv", [*rows, ("again", "IPF", name)])
    status, text = run("cohort", "split", table, "-o", tmp_path / "split")
    assert status == 2, text
    assert "again and s0 hold near copies" in text, text
    assert text.count("Cases") == 1, text


@pytest.mark.slow
def test_a_patch_is_known_with_and_without_a_pixel_size(tmp_path, run):
    rows = [[*row.values(), ""] for row in read_rows(write_patch_cohort(tmp_path))]
    Image.open(tmp_path / "p0-1.png").rotate(90).save(tmp_path / "copy.png")
    header = ("case", "label", "path", "mpp")
    table = write_table(tmp_path / "mixed.csv", [*rows, ("again", "IPF", "copy.png", 15.4)], header)
    status, text = run("cohort", "split", table, "-o", tmp_path / "split")
    assert status == 2, text
    assert "again and p0 hold near copies" in text, text
    assert text.count("Cases") == 1, text


@pytest.mark.slow
@pytest.mark.parametrize("kind", [np.uint8, bool])
def test_a_sound_image_that_is_not_in_colour_is_not_called_corrupt(kind, tmp_path, run):
    table = write_slide_cohort(tmp_path)
    tifffile.imwrite(tmp_path / "s1.svs", np.eye(256, dtype=kind), tile=(128, 128))
    status, text = run("cohort", "split", table, "-o", tmp_path / "split")
    assert status == 0, text
    assert "brightfield" in text, text
    assert "corrupt" not in text, text


def test_a_split_keeps_the_other_columns(tmp_path):
    rows = [(*row.values(), f"6{row['case'][1]}") for row in read_rows(write_patch_cohort(tmp_path, 4, 1))]
    table = write_table(tmp_path / "cohort.csv", rows, ("case", "label", "path", "Age"))
    parts = wsi_ipf.split_cohort(table, tmp_path / "split")
    assert {row["case"]: row["Age"] for part in parts for row in read_rows(part)} == {row[0]: row[3] for row in rows}
