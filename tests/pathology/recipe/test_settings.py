"""Presets, the settings file and options."""

import pytest

import wsi_ipf
from wsi_ipf.pathology.recipe import settings


def test_flags_override_the_file_which_overrides_the_preset(tmp_path):
    (tmp_path / "c.toml").write_text('preset = "paper"\nseed = 3\nfolds = 4\n[finetune]\nepochs = 7')
    recipe = settings.Recipe.load(None, tmp_path / "c.toml", seed=9, folds=None)
    assert recipe.seed == 9
    assert recipe.folds == 4
    assert recipe.finetune.epochs == 7
    assert recipe.finetune.learning_rate == 1e-5


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[finetune]\nepoch = 1", "finetune.epoch: is not a setting"),
        ("generator.resolution = 100", "power of two"),
        ("seed =", "TOML"),
    ],
)
def test_bad_settings_are_named(text, cause, tmp_path):
    (tmp_path / "c.toml").write_text(text)
    with pytest.raises(wsi_ipf.InputError, match=cause):
        settings.Recipe.load(None, tmp_path / "c.toml")
