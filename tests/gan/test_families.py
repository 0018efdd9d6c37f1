"""The families' presets."""

from dataclasses import replace

from gan.families import CRITIC_CNN
from wsi_ipf.pathology.recipe.settings import Recipe
from wsi_ipf.pathology.synthesis.audit.metrics import AUDIT_ENCODER


def test_standard_has_the_recipe_that_held_at_256_px_and_not_the_audits_encoder():
    settings = Recipe.load("standard", None).generator
    recipe = {"periodic": True, "softplus": True, "vit": True, "rotation": 0.6, "images": 40_000, "batch": 16}
    assert settings == replace(settings, **recipe)
    assert AUDIT_ENCODER not in (CRITIC_CNN, settings.second_network)
