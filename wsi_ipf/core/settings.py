"""The base class of all settings, the settings file, and readable validation errors."""

import json
import tomllib
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from wsi_ipf.core.errors import InputError, raise_if_problems

UNKNOWN_KEY = ("extra_forbidden", "unexpected_keyword_argument")
SHOWN_LETTERS = 60
# By the type of the error, or else by its first word.
WANTED = {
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
OF_A_UNION = ("bool", "int", "float", "str")  # pydantic reports each member that fails, with its name as a last step


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    def key_fields(self) -> dict[str, Any]:
        """What goes into a key. Defaults stay out, so that a new setting leaves finished work finished.

        A default must therefore never change: tune values in the presets.
        """
        return self.model_dump(mode="json", exclude_defaults=True)

    @classmethod
    def resolve(cls, *layers: Mapping[str, Any], source: object = "The command") -> Self:
        """Later layers override earlier ones, key by key; None leaves a value as it was."""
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
    """The preset's name, what the settings file holds, and how a message names the two."""
    try:
        written = tomllib.loads(Path(config).read_text(encoding="utf-8-sig")) if config else {}
    except (OSError, ValueError) as error:
        raise InputError(f"{config}: cannot be read as settings ({error}). It must be a TOML file in UTF-8.") from error
    name = preset or written.get("preset", "standard")
    if not isinstance(name, str) or name not in presets:
        raise InputError(f"There is no preset named {name}. Choose from {', '.join(presets)}.")
    return name, written, f"{config}, with the command's options," if config else "The command"


def merge_overrides(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Return `base` with the changes, merged table by table. None leaves a value as it was."""
    merged = dict(base)
    for key, value in changes.items():
        if isinstance(value, Mapping) and isinstance(merged.get(key), str | int | float | list):
            continue  # it should be a table, and stays to be refused
        if isinstance(value, Mapping):
            merged[key] = merge_overrides(merged[key] if isinstance(merged.get(key), Mapping) else {}, value)
        elif value is not None:
            merged[key] = value
    return merged


def describe_validation_error(error: ValidationError) -> Iterator[str]:
    for problem in error.errors():
        kind, steps = problem["type"], problem["loc"]
        if kind == "too_short" and problem["input"]:  # it is short only of the items that are reported
            continue
        if kind not in UNKNOWN_KEY and steps and steps[-1] in OF_A_UNION:
            steps, cause = steps[:-1], "must be a number, text, true or false"
        else:
            cause = _cause(problem)
        key = ".".join(step for step in steps if isinstance(step, str))
        item = "".join(f"item {step + 1} " for step in steps if isinstance(step, int))
        yield f"{key}: {item}{cause}" if key else cause


def _cause(problem: Mapping[str, Any]) -> str:
    kind = problem["type"]
    if kind in UNKNOWN_KEY:
        return "is not a setting; check its spelling"
    if kind == "value_error":
        return str(problem["ctx"]["error"])
    if kind.startswith("missing"):
        return "is missing"
    given = json.dumps(problem["input"], ensure_ascii=False, default=str)[:SHOWN_LETTERS]
    wanted = WANTED.get(kind) or WANTED.get(kind.partition("_")[0])
    return f"must be {wanted.format_map(problem.get('ctx', {}))}, not {given}" if wanted else f"cannot be {given}"
