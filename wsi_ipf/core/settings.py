"""The base of all settings: immutable, and strict about unknown keys."""

import tomllib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from wsi_ipf.core.errors import InputError, refuse
from wsi_ipf.core.invalid import problems_in


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    def shaping(self) -> dict[str, Any]:
        """What goes into a key. Defaults stay out, so that a new setting leaves finished work finished.

        A default must therefore never change: tune values in the presets.
        """
        return self.model_dump(mode="json", exclude_defaults=True)

    @classmethod
    def resolve(cls, *layers: Mapping[str, Any], source: object = "The command") -> Self:
        """Later layers override earlier ones, key by key; None leaves a value as it was."""
        merged: dict[str, Any] = {}
        for layer in layers:
            merged = overridden(merged, layer)
        try:
            return cls.model_validate(merged)
        except ValidationError as error:
            refuse(list(problems_in(error)), source)
            raise


def chosen_settings(
    preset: str | None, config: Path | str | None, presets: Collection[str]
) -> tuple[str, dict[str, Any], str]:
    """The preset's name, what the settings file holds, and how a message names the two."""
    try:
        written = tomllib.loads(Path(config).read_text(encoding="utf-8-sig")) if config else {}
    except (OSError, ValueError) as error:
        raise InputError(f"{config}: cannot be read as settings ({error}). It must be a TOML file in UTF-8.") from error
    name = preset or written.get("preset", "standard")
    if not isinstance(name, str) or name not in presets:
        raise InputError(f"There is no preset named {name}. Choose from {', '.join(presets)}.")
    return name, written, f"{config}, with the command's options," if config else "The command"


def overridden(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Return `base` with the changes, merged table by table. None leaves a value as it was."""
    merged = dict(base)
    for key, value in changes.items():
        if isinstance(value, Mapping) and isinstance(merged.get(key), str | int | float | list):
            continue  # it should be a table, and stays to be refused
        if isinstance(value, Mapping):
            merged[key] = overridden(merged[key] if isinstance(merged.get(key), Mapping) else {}, value)
        elif value is not None:
            merged[key] = value
    return merged
