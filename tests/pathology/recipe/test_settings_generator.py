"""The generator's settings, which depend on its family."""

import json
from dataclasses import asdict

import pytest

import wsi_ipf
from gan.families import FAMILIES
from wsi_ipf.pathology.recipe.settings import PRESETS, Recipe
from wsi_ipf.pathology.synthesis.record import GeneratorJob


def generator_settings(preset, **generator):
    return Recipe.load(preset, None, generator=generator).generator


def test_presets_choose_a_family_and_give_it_its_published_settings():
    assert [generator_settings(preset).model for preset in ("quick", "standard", "paper")] == [
        "projected",
        "projected",
        "pggan",
    ]
    assert generator_settings("paper").learning_rate == 1e-5
    assert generator_settings("paper").betas == (0.9, 0.999)
    assert generator_settings("paper").epochs == 50 * 7
    assert generator_settings("standard", model="pggan").learning_rate == 1e-3
    assert generator_settings("standard", model="pggan").betas == (0, 0.99)
    assert generator_settings("paper", model="dcgan").learning_rate == 2e-5
    assert generator_settings("paper", model="dcgan").epochs == 2000
    assert generator_settings("paper", images=5).total_images(patches=100, classes=2) == 10


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("model", FAMILIES)
def test_recorded_and_printed_settings_read_back(model, preset, tmp_path):
    recipe = Recipe.load(preset, None, generator={"model": model, "batch": 6})
    assert Recipe.model_validate_json(recipe.model_dump_json()) == recipe
    text = wsi_ipf.settings_file(preset=preset, generator={"model": model, "batch": 6})
    (tmp_path / "c.toml").write_text(text, encoding="utf-8")
    assert Recipe.load(None, tmp_path / "c.toml").generator == recipe.generator
    lines = text.splitlines()
    for key in FAMILIES[model].setting_names:
        line_index = next(n for n, line in enumerate(lines) if line.removeprefix("# ").startswith(f"{key} = "))
        assert lines[line_index - 1].endswith("."), f"{key} has no description"


@pytest.mark.parametrize("model", FAMILIES)
def test_a_key_holds_the_familys_name_and_its_changed_values_alone(model):
    foreign = {"max_batch": 16, "augment": 0.1, "code_length": 5}
    job = GeneratorJob(cases={}, gan={"model": model, "batch": 6, **foreign})
    family_values = {key: value for key, value in foreign.items() if key in FAMILIES[model].setting_names}
    assert job.key_fields() == {"cases": {}, "gan": {"model": model, "batch": 6, **family_values}}


@pytest.mark.parametrize("model", ["pggan", "dcgan", "stylegan"])
def test_a_released_manifest_lists_every_familys_keys_and_still_loads(model, released):
    recorded = json.loads((released / "generator/manifest.json").read_text())["settings"]["gan"]
    recorded |= {"model": model, "resolution": 16, "betas": (0.5, 0.9)}
    loaded = asdict(GeneratorJob(cases={}, gan=recorded).gan)
    assert loaded == {key: recorded[key] for key in FAMILIES[model].setting_names}


@pytest.mark.parametrize("asked", [{"penalty": 5.0}, {"max_batch": 16}, {"resolution": 16}, {"resolution": 512}])
def test_values_that_suit_only_pggan_keep_it(asked):
    assert generator_settings("quick", **asked) == generator_settings("quick", model="pggan", **asked)


@pytest.mark.parametrize(
    ("preset", "asked", "cause"),
    [
        ("standard", {"augment": 0.1}, "augment: is a setting of stylegan, not of projected; set generator.model"),
        ("paper", {"code_length": 8}, "code_length: is a setting of projected, not of pggan"),
        ("standard", {"penalty": -1}, "penalty must be at least 0"),
        ("standard", {"penalty": 1, "imags": 8}, "generator.imags: is not a setting"),
        ("standard", {"model": "dcgan", "imags": 8}, "generator.imags: is not a setting"),
        ("standard", {"model": "biggan"}, "no model named biggan; choose from projected, pggan"),
        ("standard", {"model": "projected", "resolution": 512}, "must be a power of two from 32 to 256"),
        ("standard", {"learning_rate": float("nan")}, "generator.learning_rate"),
    ],
)
def test_no_value_is_lost_in_silence(preset, asked, cause):
    with pytest.raises(wsi_ipf.InputError, match=cause):
        generator_settings(preset, **asked)
