"""load_model, and a user's own network as a backbone."""

import importlib.util
import os
import subprocess
import sys

import pytest
import timm
import torch
from safetensors.torch import load_file, save_file
from sample_data import TINY_SETTINGS, read_rows, write_patch_cohort
from torch.utils.data import DataLoader

import wsi_ipf

NETWORK = """
from timm.models import register_model
from torch import nn


@register_model
def lab_net(pretrained=False, **arguments):
    return nn.Sequential(nn.Conv2d(3, {width}, 3, padding=1), nn.{activation}())
"""
SETTINGS = TINY_SETTINGS | {"arms": ["frozen"], "folds": 2, "tiling": {"size": 32}}
pytestmark = pytest.mark.filterwarnings("ignore:Overwriting lab_net")


@pytest.fixture
def register(tmp_path, monkeypatch):
    def written_and_imported(width=8, activation="ReLU"):
        file = tmp_path / f"nets_{width}_{activation}.py"
        file.write_text(NETWORK.format(width=width, activation=activation))
        specification = importlib.util.spec_from_file_location(file.stem, file)
        monkeypatch.setitem(sys.modules, file.stem, importlib.util.module_from_spec(specification))
        specification.loader.exec_module(sys.modules[file.stem])
        return file

    return written_and_imported


@pytest.mark.slow
@pytest.mark.parametrize("arm", ["real", "frozen", "mil", "colour"])
def test_a_loaded_model_scores_as_predict_does(tmp_path, lab, arm):
    model = lab.model
    if arm != "real":
        settings = SETTINGS | {"arms": [arm], "mil": {"epochs": 1, "min_steps": 5}}
        model = wsi_ipf.run_study(lab.root / "s-store", tmp_path / "out", **settings).path / "model"
    expected = wsi_ipf.predict(model, lab.root / "new-store", tmp_path / "scored", devices=["cpu"])
    loaded = wsi_ipf.load_model(model)
    images, _ = next(iter(DataLoader(wsi_ipf.Store.open(lab.root / "new-store").view(["new1"]).dataset(), 100)))
    patches = loaded(images).softmax(1)[:, loaded.classes.index("IPF")]
    assert patches.tolist() == pytest.approx(list(expected.patches.query("case == 'new1'")["probability"]), abs=1e-4)
    case = loaded.case_probabilities(loaded.features(images))
    assert case["IPF"] == pytest.approx(expected.cases.set_index("case")["probability"]["new1"], abs=1e-4)
    with pytest.raises(wsi_ipf.InputError, match="values from 0 to 255"):
        loaded(torch.rand(1, 3, loaded.input_px, loaded.input_px))


@pytest.mark.slow
def test_a_loaded_model_prints_as_one_line(lab):
    assert repr(wsi_ipf.load_model(lab.model)) == "LoadedModel(test_resnet; classes NSIP, IPF; takes 16 px)"


@pytest.mark.slow
def test_an_own_network_takes_its_weights_and_predicts_in_a_new_process(tmp_path, register):
    file = register()
    table = write_patch_cohort(tmp_path, 6, 2)
    with pytest.raises(wsi_ipf.InputError, match=r"lab_net=weights\.safetensors, or set pretrained = false"):
        wsi_ipf.run_study(table, tmp_path / "out", **SETTINGS | {"backbones": ["lab_net"], "pretrained": True})
    weights = timm.create_model("lab_net").state_dict()
    save_file(weights, tmp_path / "lab.safetensors")
    settings = SETTINGS | {"backbones": [f"lab_net={tmp_path / 'lab.safetensors'}"], "pretrained": True}
    wsi_ipf.run_study(table, tmp_path / "out", **settings)
    assert torch.equal(load_file(tmp_path / "out/model/encoder.safetensors")["backbone.0.weight"], weights["0.weight"])

    arguments = [tmp_path / "out/model", tmp_path / "p0-0.png", "-o", tmp_path / "scored"]
    twice = f"""
import os, sys
from wsi_ipf.cli import main
for networks in ("", {str(file)!r}):
    os.environ["WSI_IPF_NETWORKS"] = networks
    try:
        main(["predict", *sys.argv[1:]])
    except SystemExit as stopped:
        print("status", stopped.code, os.path.exists(sys.argv[-1]), flush=True)
"""
    done = subprocess.run([sys.executable, "-c", twice, *map(os.fspath, arguments)], capture_output=True, text=True)
    assert [line for line in done.stdout.splitlines() if "status" in line] == ["status 2 False", "status 0 True"], done
    assert "not registered here. timm has no model named lab_net" in done.stderr
    assert float(read_rows(tmp_path / "scored/cases.csv")[0]["probability"]) > 0.5


@pytest.mark.slow
def test_a_change_to_an_own_network_is_noticed(tmp_path, register):
    table = write_patch_cohort(tmp_path, 6, 2)
    settings = SETTINGS | {"backbones": ["lab_net"]}
    register()
    first = wsi_ipf.run_study(table, tmp_path / "out", **settings)
    register(activation="Tanh")
    with pytest.warns(UserWarning, match="code of lab_net is not what"):
        wsi_ipf.load_model(tmp_path / "out/model")
    second = wsi_ipf.run_study(table, tmp_path / "out", **settings)
    assert list(first.cases["probability"]) != list(second.cases["probability"])
    register(width=4)
    with pytest.raises(wsi_ipf.InputError, match="does not fit the network as it is built here"):
        wsi_ipf.predict(tmp_path / "out/model", table, tmp_path / "scored")


def test_feature_files_notice_a_change_to_an_own_network(tmp_path, register, tiny_config):
    table = write_patch_cohort(tmp_path, 2, 2)
    register()
    wsi_ipf.extract_features(table, tmp_path / "out", backbone="lab_net", config=tiny_config)
    register(activation="Tanh")
    with pytest.raises(wsi_ipf.InputError, match="other settings"):
        wsi_ipf.extract_features(table, tmp_path / "out", backbone="lab_net", config=tiny_config)
