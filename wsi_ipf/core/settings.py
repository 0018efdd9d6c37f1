"""The base class of all settings, the settings file, and readable validation errors."""

import json
import tomllib
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from wsi_ipf.core.errors import InputError, raise_if_problems

UNKNOWN_KEY_ERRORS = ("extra_forbidden", "unexpected_keyword_argument")
MAX_SHOWN_CHARACTERS = 60
# What a value must be, by the type of pydantic's error or else by that type's first word.
EXPECTED_BY_ERROR_TYPE = {
    "int": "a whole number",
    "float": "a number",
    "finite": "a number",
    "bool": "true or false",
    "string": "text in quotation marks",
    "string_pattern_mismatch": "a network's name, such as resnet18",
    **dict.fromkeys(("tuple", "list"), "a list in square brackets"),
    **dict.fromkeys(("dict", "model", "dataclass"), "a table of settings"),
    "literal": "{expected}",
    "greater_than": "above {gt:g}",
    "greater_than_equal": "at least {ge:g}",
    "less_than": "below {lt:g}",
    "less_than_equal": "at most {le:g}",
    "multiple_of": "a multiple of {multiple_of}",
    "too_short": "a list of {min_length} or more",
    "too_long": "a list of {max_length} or fewer",
}
# pydantic reports each member of a union that fails, with the member's name at the end of the error's location.
UNION_MEMBERS = ("bool", "int", "float", "str")


class Settings(BaseModel):
    """The base of all settings, which are immutable and refuse unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    def key_fields(self) -> dict[str, Any]:
        """Return the fields that are hashed into a task's key: those that differ from their defaults.

        Defaults stay out so that a new setting leaves finished work finished. A default must therefore never change:
        tune values in the presets.
        """
        return self.model_dump(mode="json", exclude_defaults=True)

    @classmethod
    def resolve(cls, *layers: Mapping[str, Any], source: object = "The command") -> Self:
        """Merge layers of values, and validate the result.

        Args:
            *layers: Later ones override earlier ones, key by key. None leaves a value as it was.
            source: Where the values came from, for the error's heading.

        Raises:
            InputError: With a line for each invalid value.
        """
        merged: dict[str, Any] = {}
        for layer in layers:
            merged = merge_overrides(merged, layer)
        try:
            return cls.model_validate(merged)
        except ValidationError as error:
            raise_if_problems(list(describe_validation_error(error)), source)
            raise


def read_preset_and_config(
    preset: str | None, config: Path | str | None, presets: Collection[str]
) -> tuple[str, dict[str, Any], str]:
    """Read the settings file, if there is one, and choose the preset.

    Args:
        preset: The preset that the user asked for. None means the file's, or else `standard`.
        config: The path of a TOML file, or None.
        presets: The names of the presets that exist.

    Returns:
        The preset's name, the file's content, and the words by which a message refers to the source of the settings.
    """
    try:
        file_settings = tomllib.loads(Path(config).read_text(encoding="utf-8-sig")) if config else {}
    except (OSError, ValueError) as error:
        raise InputError(f"{config}: cannot be read as settings ({error}). It must be a TOML file in UTF-8.") from error
    name = preset or file_settings.get("preset", "standard")
    if not isinstance(name, str) or name not in presets:
        raise InputError(f"There is no preset named {name}. Choose from {', '.join(presets)}.")
    source = f"{config}, with the command's options," if config else "The command"
    return name, file_settings, source


def merge_overrides(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Return `base` with the changes, merged table by table. None leaves a value as it was."""
    merged = dict(base)
    for key, value in changes.items():
        current = merged.get(key)
        if isinstance(value, Mapping):
            if isinstance(current, str | int | float | list):
                continue  # it should be a table, and is kept so that validation refuses it
            merged[key] = merge_overrides(current if isinstance(current, Mapping) else {}, value)
        elif value is not None:
            merged[key] = value
    return merged


def describe_validation_error(error: ValidationError) -> Iterator[str]:
    """Yield a line for each value that pydantic refused, in the words of a settings file."""
    for problem in error.errors():
        kind = problem["type"]
        location = problem["loc"]
        if kind == "too_short" and problem["input"]:  # it is short only of the items that are reported
            continue
        if kind not in UNKNOWN_KEY_ERRORS and location and location[-1] in UNION_MEMBERS:
            location = location[:-1]
            cause = "must be a number, text, true or false"
        else:
            cause = _describe_cause(problem)
        key = ".".join(part for part in location if isinstance(part, str))
        item = "".join(f"item {part + 1} " for part in location if isinstance(part, int))
        yield f"{key}: {item}{cause}" if key else cause


def _describe_cause(problem: Mapping[str, Any]) -> str:
    """Return what is wrong with the value in one of pydantic's errors."""
    kind = problem["type"]
    if kind in UNKNOWN_KEY_ERRORS:
        return "is not a setting; check its spelling"
    if kind == "value_error":
        return str(problem["ctx"]["error"])
    if kind.startswith("missing"):
        return "is missing"
    actual = json.dumps(problem["input"], ensure_ascii=False, default=str)[:MAX_SHOWN_CHARACTERS]
    expected = EXPECTED_BY_ERROR_TYPE.get(kind) or EXPECTED_BY_ERROR_TYPE.get(kind.partition("_")[0])
    if not expected:
        return f"cannot be {actual}"
    return f"must be {expected.format_map(problem.get('ctx', {}))}, not {actual}"
