"""A finished study answers the same request at once, and any change makes it look again."""

import json
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pandas as pd
import pytest
from safetensors.torch import save_file
from sample_data import read_rows, write_slide_cohort, write_small_slide, write_table
from timm import create_model

import wsi_ipf
from wsi_ipf.pathology.store.writer import PartWriter
from wsi_ipf.pathology.study import run as study_run

SETTINGS = {"preset": "quick", "arms": ["frozen"], "folds": 2, "input_px": 32, "tiling": {"size": 32}}


class Planned(Exception):
    pass


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    root = tmp_path_factory.mktemp("nothing")
    rows = [
        (f"00{n}", row["label"], row["path"]) for n, row in enumerate(read_rows(write_slide_cohort(root, 4)))
    ]  # ids that CSV readers take for numbers
    save_file(create_model("test_resnet").state_dict(), weights := root / "net.safetensors")
    table, backbone = write_table(root / "cohort.csv", rows), f"test_resnet.r160_in1k={weights}"

    def study(**changes):
        return wsi_ipf.run_study(table, root / "out", **SETTINGS | {"backbones": [backbone]} | changes)

    return SimpleNamespace(root=root, table=table, out=root / "out", backbone=backbone, study=study, first=study())


def forbid_planning(monkeypatch):
    def planned(*arguments):
        raise Planned

    monkeypatch.setattr(study_run, "_planned", planned)


def test_the_same_request_gives_the_same_results_without_a_plan(lab, monkeypatch):
    forbid_planning(monkeypatch)
    again = lab.study()
    assert json.dumps(again.metrics) == json.dumps(lab.first.metrics)
    assert (again.caveat_keys, list(again.tables)) == (lab.first.caveat_keys, list(lab.first.tables))
    for name, table in lab.first.tables.items():
        pd.testing.assert_frame_equal(again.tables[name], table, check_exact=True)
    assert wsi_ipf.status(lab.out).finished
    for change in ({"seed": 1}, {"different_patients": True}, {"arms": ["count"]}):
        with pytest.raises(Planned):
            lab.study(**change)


def flip_a_byte_unseen(path):
    before, content = path.stat(), bytearray(path.read_bytes())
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
    "result": lambda lab: flip_a_byte_unseen(lab.out / "cases.csv"),
    "task": lambda lab: shutil.rmtree(next(lab.out.glob("work/fold-1/*"))),
    "receipt": lambda lab: flip_a_byte_unseen(lab.out / "work/.receipt.json"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_any_change_is_planned_for(lab, change, monkeypatch):
    lab.study()
    forbid_planning(monkeypatch)
    lab.study()
    CHANGES[change](lab)
    with pytest.raises(Planned):
        lab.study()


def test_a_slide_that_failed_to_be_cut_is_tried_again(lab, tmp_path, monkeypatch):
    table, write = write_slide_cohort(tmp_path, 6), PartWriter._write_slide
    settings = SETTINGS | {"backbones": [lab.backbone], "skip_failed": True}

    def unreliable(cutter, folder, source):
        if source.row.path.name == "s0.svs":
            raise wsi_ipf.SlideError("s0.svs: the network drive did not answer.")
        return write(cutter, folder, source)

    with monkeypatch.context() as patched:
        patched.setattr(PartWriter, "_write_slide", unreliable)
        assert len(wsi_ipf.run_study(table, tmp_path / "out", **settings).cases) == 5
    assert len(wsi_ipf.run_study(table, tmp_path / "out", **settings).cases) == 6


def test_the_command_loads_no_heavy_library(lab, run):
    (config := lab.root / "settings.toml").write_text("input_px = 32\ntiling.size = 32")
    command = ["study", lab.table, "-o", lab.out, "--config", config, "--backbones", lab.backbone]
    command += ["--preset", "quick", "--arms", "frozen", "--folds", "2"]
    status, first = run(*command)
    assert status == 0, first
    ran = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "wsi_ipf", *command], capture_output=True, text=True, check=True
    )
    imported = {line.rpartition("|")[2].strip() for line in ran.stderr.splitlines()}
    assert imported & {"typer", "torch", "scipy", "sklearn", "pandas", "matplotlib"} == {"typer"}
    assert first.splitlines()[-2:] == ran.stdout.splitlines()[-2:]
