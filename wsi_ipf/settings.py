"""The base of all settings: immutable, and strict about unknown keys."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from wsi_ipf.errors import refuse

UNKNOWN_KEY = ("extra_forbidden", "unexpected_keyword_argument")


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @classmethod
    def resolve(cls, *layers: Mapping[str, Any], source: object = "The command") -> Self:
        """Later layers override earlier ones, key by key; None leaves a value as it was."""
        merged: dict[str, Any] = {}
        for layer in layers:
            merged = _overridden(merged, layer)
        try:
            return cls.model_validate(merged)
        except ValidationError as error:
            refuse(
                [
                    _describe(problem)
                    for problem in error.errors()
                    if problem["type"] != "too_short" or not problem["input"]
                ],
                source,
            )
            raise


def _overridden(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in changes.items():
        if isinstance(value, Mapping):
            merged[key] = _overridden(merged[key] if isinstance(merged.get(key), Mapping) else {}, value)
        elif value is not None:
            merged[key] = value
    return merged


def _describe(problem: Mapping[str, Any]) -> str:
    cause = "is not a setting; check its spelling" if problem["type"] in UNKNOWN_KEY else problem["msg"]
    return f"{'.'.join(map(str, problem['loc'])) or 'settings'}: {cause.removeprefix('Value error, ')}"
