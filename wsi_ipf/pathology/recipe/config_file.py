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
# For settings that are unset.
EXAMPLES = {
    "primary": "gan",
    "comparison": ["gan", "real-long"],
    "encoder": "uni",
    "patch_px": 2240,
    "input_px": 256,
    "epochs": 100,
}


def format_settings_file(recipe: Recipe) -> str:
    """Every setting, with what it means. A family's own values are commented out, so that `model` can be changed."""
    values, described = recipe.model_dump(mode="json"), _descriptions(recipe)
    tables = [key for key in values if _descriptions(getattr(recipe, key))]
    usual = Recipe.load(recipe.preset, None, generator={"model": recipe.generator.model}).model_dump(mode="json")
    implied = {"generator": {key: value for key, value in usual["generator"].items() if key != "model"}}

    document = tomlkit.document().add(tomlkit.comment(HEADING)).add(tomlkit.nl())
    _fill(document, {key: values[key] for key in values if key not in tables}, described, {})
    for name in tables:
        table = tomlkit.table().comment(described[name])
        _fill(table, values[name], _descriptions(getattr(recipe, name)), implied.get(name, {}))
        document.add(name, table)
    return document.as_string()


def _fill(table: Any, values: Mapping[str, Any], described: Mapping[str, str], implied: Mapping[str, Any]) -> None:
    for key, value in values.items():
        if description := described.get(key):
            table.add(tomlkit.comment(description))
        if value is None or value == implied.get(key):
            example = EXAMPLES.get(key, "") if value is None else value
            table.add(tomlkit.comment(f"{key} = {_inline(example).as_string()}"))
        else:
            table.add(key, _inline(value))


def _inline(value: Any) -> Item:
    if not isinstance(value, dict):
        return tomlkit.item(value)
    table = tomlkit.inline_table()
    table.update(value)
    return table


def _descriptions(settings: object) -> dict[str, str]:
    """By field. A plain value has none."""
    if isinstance(settings, BaseModel):
        return {name: field.description or "" for name, field in type(settings).model_fields.items()}
    if not is_dataclass(settings):
        return {}
    described = {field.name: field.metadata.get("description", "") for field in fields(settings)}
    if isinstance(settings, GanSettings):
        described["model"] = f"One of {', '.join(FAMILIES)}. Each has its own keys, and its own values for them."
    return described
