"""The discriminant in a study: the frozen arm, fine-tuning from it, the encoder and the primary arm."""

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from sample_data import TINY_SETTINGS, read_rows, write_patch_cohort

import wsi_ipf
from classify.backbones import Encoder
from classify.settings import EncoderSettings
from wsi_ipf.experiment.backbones import find_backbone
from wsi_ipf.pathology.study.recipe import StudyRecipe


def with_weights(folder, name):
    torch.manual_seed(1)
    save_file(Encoder(EncoderSettings("test_resnet", 32)).backbone.state_dict(), folder / f"{name}.safetensors")
    return f"test_resnet.r160_in1k={folder / name}.safetensors"


@pytest.fixture(scope="module")
def brief(tmp_path_factory):
    root = tmp_path_factory.mktemp("standard")
    settings = {"backbones": [with_weights(root, "small")], "input_px": 32, "folds": 2, "arms": ["real", "frozen"]}
    return write_patch_cohort(root, 8), settings | {"finetune": {"min_steps": 2, "epochs": 0.1, "learning_rate": 1e-12}}


@pytest.fixture(scope="module")
def study(brief):
    table, settings = brief
    return wsi_ipf.run_study(table, table.parent / "out", **settings)


@pytest.mark.slow
def test_fine_tuning_starts_where_the_frozen_arm_ends(study):
    by_arm = study.cases.pivot(index="case", columns="arm", values="probability")
    np.testing.assert_allclose(by_arm["real"], by_arm["frozen"], atol=1e-3)
    assert (by_arm["frozen"] > 0.5).tolist() == [True, False] * 4


@pytest.mark.slow
def test_the_frozen_arm_is_shipped_and_gives_a_case_the_mean_of_its_patches(study, tmp_path):
    assert study.metrics["primary"]["arm"] == study.metrics["model"]["arm"] == "frozen"
    assert "a linear discriminant" in (study.path / "model/model_card.html").read_text()
    for page in ("report.html", "model/model_card.html"):
        assert "averaged over 2 flips and turns" in (study.path / page).read_text()
    wsi_ipf.export(study.path / "model", tmp_path / "exported")
    scored = wsi_ipf.evaluate(
        tmp_path / "exported", write_patch_cohort(tmp_path, prefix="new", seed=1), tmp_path / "out"
    )
    means = scored.patches.groupby("case")["probability"].mean()
    np.testing.assert_allclose(scored.cases.set_index("case")["probability"], means, atol=1e-4)
    assert (means > 0.5).tolist() == [True, False] * 3


@pytest.mark.slow
def test_an_encoder_serves_the_frozen_arm_alone_and_another_primary_arm_is_shipped(brief, tmp_path):
    table, settings = brief
    encoder = with_weights(tmp_path, "large")
    study = wsi_ipf.run_study(table, tmp_path / "out", **settings, encoder=encoder, primary="real")
    rows = read_rows(study.path / "cases.csv")
    assert {(row["arm"], row["backbone"]) for row in rows} == {("real", "small"), ("frozen", "large")}
    assert study.metrics["model"]["arm"] == "real"
    assert "used large instead" in (study.path / "report.html").read_text()
    scored = wsi_ipf.evaluate(
        study.path / "model", write_patch_cohort(tmp_path, prefix="new", seed=1), tmp_path / "scored"
    )
    assert (scored.cases["probability"] > 0.5).tolist() == [True, False] * 3


@pytest.mark.parametrize(
    ("preset", "settings", "primary"),
    [
        ("standard", {}, "frozen"),
        ("standard", {"arms": ["real", "gan"]}, "gan"),
        ("standard", {"primary": "gan"}, "gan"),
        ("quick", {"arms": ["frozen", "real"]}, "real"),
        ("paper", {}, "gan"),
    ],
)
def test_the_settings_alone_fix_the_primary_arm(preset, settings, primary):
    assert StudyRecipe.load(preset, None, **settings).primary_arm.name == primary


@pytest.mark.parametrize("primary", ["mil", "pooled-gan"])
def test_the_primary_arm_must_be_run_and_honest(primary):
    with pytest.raises(wsi_ipf.InputError, match="primary"):
        StudyRecipe.load(TINY_SETTINGS["preset"], None, arms=["real", "pooled-gan"], primary=primary)


@pytest.mark.parametrize(
    ("preset", "settings", "rate"),
    [
        ("standard", {}, 1e-5),
        ("quick", {"discriminant": True}, 1e-5),
        ("standard", {"discriminant": False}, 1e-4),
        ("standard", {"pretrained": False}, 1e-4),
        ("standard", {"finetune": {"learning_rate": 3e-4}}, 3e-4),
    ],
)
def test_only_a_fitted_head_is_fine_tuned_gently(preset, settings, rate):
    assert StudyRecipe.load(preset, None, **settings).finetune.learning_rate == rate


def test_dinov2_s_gives_the_mean_of_its_patch_tokens():
    backbone = find_backbone("dinov2-s", 28, pretrained=False, arguments={"depth": 1})
    network = Encoder(backbone.settings.encoder).backbone.eval()
    images = torch.randn(2, 3, 28, 28)
    torch.testing.assert_close(network(images), network.forward_features(images)[:, 1:].mean(1))
