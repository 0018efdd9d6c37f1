"""The `generator` table, whose keys depend on the family that it names."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import PlainSerializer, PlainValidator, SerializationInfo, TypeAdapter

from gan.families import FAMILIES, Family, default_family
from gan.settings import GanSettings

PAPER_PRESET = "paper"


_ADAPTERS: dict[type[GanSettings], TypeAdapter[GanSettings]] = {}


def _adapter(settings: type[GanSettings]) -> TypeAdapter[GanSettings]:
    if settings not in _ADAPTERS:
        _ADAPTERS[settings] = TypeAdapter(settings)
    return _ADAPTERS[settings]


def _validated(table: object) -> GanSettings:
    """Another family's keys are dropped, so that one file can serve several. A key of no family is an error."""
    if isinstance(table, GanSettings):
        return table
    if not isinstance(table, Mapping):
        raise ValueError("must be a table of settings")
    if not (family := _named_in(table)):
        raise ValueError(f"there is no model named {table.get('model')}; choose from {', '.join(FAMILIES)}")
    foreign = _keys_of_others(family)
    return _adapter(family.settings).validate_python({key: table[key] for key in table if key not in foreign})


def _dumped(settings: GanSettings, info: SerializationInfo) -> Any:
    return _adapter(type(settings)).dump_python(settings, mode="json", exclude_defaults=info.exclude_defaults)


GeneratorSettings = Annotated[GanSettings, PlainValidator(_validated), PlainSerializer(_dumped)]


def preset_values(preset: str, asked: Mapping[str, Any], recorded: GanSettings | None = None) -> dict[str, Any]:
    """Return what the preset puts under the values that were `asked` for, with the name of the family.

    `recorded` are the settings of the generators that the output folder holds. If an earlier release made those of
    this same request, its preset is returned.
    """
    family = _named_in(asked) or _implied_by(asked, preset)
    values = family.values_under(preset)
    if "images" in asked:  # a length in images replaces the preset's length in epochs
        values.pop("epochs", None)
    earlier = values | dict(family.earlier_presets.get(preset, {}))
    return earlier if recorded and _match({**earlier, **asked}, recorded) else values


def _match(values: Mapping[str, Any], recorded: GanSettings) -> bool:
    """Return whether the values give the recorded settings. A small store may have lowered the resolution."""
    try:
        return _validated({**values, "resolution": recorded.resolution}) == recorded
    except ValueError:  # loading the settings reports it
        return False


def recipe_notices(settings: GanSettings) -> list[str]:
    """Return what a user should know before generators with these settings are trained or used again."""
    if getattr(settings, "periodic", True):
        return []
    return [
        "The generator is not periodic, as in earlier releases, and may fail the audit for a fixed pattern. "
        "A new folder, from the cohort table or a store, gets today's recipe."
    ]


def _named_in(table: Mapping[str, Any]) -> Family | None:
    return FAMILIES.get(str(table.get("model")))


def _implied_by(asked: Mapping[str, Any], preset: str) -> Family:
    """The preset's family, unless the keys or the resolution suit only the paper's."""
    usual, papers = default_family(preset), default_family(PAPER_PRESET)
    family = next((family for family in (usual, papers) if _suits(family, asked)), usual)
    if "model" not in asked and (lost := sorted(asked.keys() & _keys_of_others(family))):
        owners = " or ".join(other.name for other in FAMILIES.values() if lost[0] in other.keys)
        raise ValueError(f"generator.{lost[0]}: is a setting of {owners}, not of {family.name}; set generator.model")
    return family


def _suits(family: Family, asked: Mapping[str, Any]) -> bool:
    sizes = family.settings.resolutions
    return asked.get("resolution", sizes[0]) in sizes and not asked.keys() & _keys_of_others(family)


def _keys_of_others(family: Family) -> set[str]:
    return {key for other in FAMILIES.values() for key in other.keys} - family.keys
