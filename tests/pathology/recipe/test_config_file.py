"""The commented settings file."""

import json
import tomllib

import pytest

from wsi_ipf.pathology.study.recipe import StudyRecipe


@pytest.mark.parametrize("preset", ["quick", "standard", "paper"])
def test_the_printed_settings_are_complete_and_read_back(preset, tmp_path, run):
    status, text = run("study", "--print-config", "--preset", preset, "--positive", 'é "x"')
    (tmp_path / "c.toml").write_text(text, encoding="utf-8")
    recipe = StudyRecipe.load(None, tmp_path / "c.toml")
    assert status == 0
    assert recipe == StudyRecipe.load(preset, None, positive='é "x"')
    assert tomllib.loads(text)["preset"] == preset
    for key, value in json.loads(recipe.model_dump_json()).items():
        assert all(f"{name} = " in text for name in (value if isinstance(value, dict) else [key]))
