"""The settings as a commented TOML file."""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import tomlkit
from pydantic import BaseModel
from tomlkit.items import Item

from gan.families import FAMILIES
from gan.settings import GanSettings
from wsi_ipf.pathology.recipe.settings import Recipe

HEADING = "Settings for `wsi-ipf study --config`. Options override this file."
# The values that the file shows, commented out, for settings that are unset.
EXAMPLES = {
    "primary": "gan",
    "comparison": ["gan", "real-long"],
    "encoder": "uni",
    "patch_px": 2240,
    "input_px": 256,
    "epochs": 100,
}


def format_settings_file(recipe: Recipe) -> str:
    """Return the text of a settings file that holds every setting under its description.

    The values that the generator's family would take anyway are commented out, so that `model` can be changed.
    """
    values = recipe.model_dump(mode="json")
    descriptions = _field_descriptions(recipe)
    table_names = [key for key in values if _field_descriptions(getattr(recipe, key))]
    top_level = {key: value for key, value in values.items() if key not in table_names}
    family_values = _family_values(recipe)

    document = tomlkit.document().add(tomlkit.comment(HEADING)).add(tomlkit.nl())
    _add_settings(document, top_level, descriptions, implied={})
    for name in table_names:
        table = tomlkit.table().comment(descriptions[name])
        implied = family_values if name == "generator" else {}
        _add_settings(table, values[name], _field_descriptions(getattr(recipe, name)), implied)
        document.add(name, table)
    return document.as_string()


def _family_values(recipe: Recipe) -> dict[str, Any]:
    """Return the generator's settings, other than `model`, that follow from the preset and the family alone."""
    unchanged = Recipe.load(recipe.preset, None, generator={"model": recipe.generator.model})
    values = unchanged.model_dump(mode="json")["generator"]
    return {key: value for key, value in values.items() if key != "model"}


def _add_settings(
    table: Any, values: Mapping[str, Any], descriptions: Mapping[str, str], implied: Mapping[str, Any]
) -> None:
    """Add each setting to a TOML table, commented out if it is unset or has its implied value."""
    for key, value in values.items():
        if descriptions.get(key):
            table.add(tomlkit.comment(descriptions[key]))
        if value is None or value == implied.get(key):
            example = EXAMPLES.get(key, "") if value is None else value
            table.add(tomlkit.comment(f"{key} = {_to_inline_item(example).as_string()}"))
        else:
            table.add(key, _to_inline_item(value))


def _to_inline_item(value: Any) -> Item:
    """Return the value as a TOML item that fits on one line."""
    if not isinstance(value, dict):
        return tomlkit.item(value)
    table = tomlkit.inline_table()
    table.update(value)
    return table


def _field_descriptions(settings: object) -> dict[str, str]:
    """Return the description of each field of a model or a dataclass. Any other value has no fields."""
    if isinstance(settings, BaseModel):
        return {name: field.description or "" for name, field in type(settings).model_fields.items()}
    if not is_dataclass(settings):
        return {}
    descriptions = {field.name: field.metadata.get("description", "") for field in fields(settings)}
    if isinstance(settings, GanSettings):
        descriptions["model"] = f"One of {', '.join(FAMILIES)}. Each has its own keys, and its own values for them."
    return descriptions
