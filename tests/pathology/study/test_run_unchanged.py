"""A finished study does nothing again for the same request, and sees any change."""

import json
import os
import shutil
from types import SimpleNamespace

import pandas as pd
import pytest
from safetensors.torch import save_file
from sample_data import read_rows, write_slide_cohort, write_small_slide, write_table
from timm import create_model

import wsi_ipf
from wsi_ipf.pathology.store.writer import PartWriter

pytestmark = pytest.mark.slow

SETTINGS = {"preset": "quick", "arms": ["frozen"], "folds": 2, "input_px": 32, "tiling": {"size": 32}}


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    root = tmp_path_factory.mktemp("nothing")
    # These ids are such as CSV readers take for numbers.
    rows = [(f"00{n}", row["label"], row["path"]) for n, row in enumerate(read_rows(write_slide_cohort(root, 4)))]
    weights = root / "net.safetensors"
    save_file(create_model("test_resnet").state_dict(), weights)
    table = write_table(root / "cohort.csv", rows)
    backbone = f"test_resnet.r160_in1k={weights}"

    def call(function, **changes):
        return function(table, root / "out", **SETTINGS | {"backbones": [backbone]} | changes)

    first = call(wsi_ipf.run_study)
    return SimpleNamespace(root=root, table=table, out=root / "out", backbone=backbone, call=call, first=first)


def modification_times(folder):
    results = [*folder.glob("*.csv"), folder / "report.html", *folder.glob("work/*/*/*")]
    return {path: path.stat().st_mtime_ns for path in results}


def test_the_same_request_gives_the_same_results_and_writes_nothing(lab):
    before = modification_times(lab.out)
    again = lab.call(wsi_ipf.run_study)
    assert modification_times(lab.out) == before
    assert json.dumps(again.metrics) == json.dumps(lab.first.metrics)
    assert again.caveat_keys == lab.first.caveat_keys
    assert list(again.tables) == list(lab.first.tables)
    for name, table in lab.first.tables.items():
        pd.testing.assert_frame_equal(again.tables[name], table, check_exact=True)
    assert wsi_ipf.status(lab.out).finished


def flip_a_byte_unseen(path):
    before = path.stat()
    content = bytearray(path.read_bytes())
    content[-3] ^= 1
    path.write_bytes(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def swap_two_labels(lab):
    rows = [list(row.values()) for row in read_rows(lab.table)]
    rows[0][1], rows[1][1] = rows[1][1], rows[0][1]
    write_table(lab.table, rows)


CHANGES = {
    "labels": swap_two_labels,
    "slide": lambda lab: write_small_slide(lab.root / "s1.svs", seed=9),
    "weights": lambda lab: flip_a_byte_unseen(lab.root / "net.safetensors"),
    "task": lambda lab: shutil.rmtree(lab.out / "work/fold-1"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_input_leaves_work_to_do(lab, change):
    lab.call(wsi_ipf.run_study)
    assert not lab.call(wsi_ipf.plan_study).tasks
    CHANGES[change](lab)
    assert lab.call(wsi_ipf.plan_study).tasks


def test_a_damaged_result_is_restored(lab):
    lab.call(wsi_ipf.run_study)
    written = (lab.out / "cases.csv").read_bytes()
    flip_a_byte_unseen(lab.out / "cases.csv")
    lab.call(wsi_ipf.run_study)
    assert (lab.out / "cases.csv").read_bytes() == written


def test_a_slide_that_failed_to_be_cut_is_tried_again(lab, tmp_path, monkeypatch):
    table = write_slide_cohort(tmp_path, 6)
    write = PartWriter._write_slide
    settings = SETTINGS | {"backbones": [lab.backbone], "skip_failed": True}

    def unreliable(writer, folder, source):
        if source.row.path.name == "s0.svs":
            raise wsi_ipf.SlideError("s0.svs: the network drive did not answer.")
        return write(writer, folder, source)

    with monkeypatch.context() as patched:
        patched.setattr(PartWriter, "_write_slide", unreliable)
        assert len(wsi_ipf.run_study(table, tmp_path / "out", **settings).cases) == 5
    assert len(wsi_ipf.run_study(table, tmp_path / "out", **settings).cases) == 6
