"""The option that chooses a generator family."""

from typing import Annotated

from typer import Option

from gan.families import FAMILIES

_CHOICES = [
    f"{name} (the default of {' and '.join(family.default_of)})" if family.default_of else name
    for name, family in FAMILIES.items()
]
Family = Annotated[str | None, Option(help=f"One of {', '.join(_CHOICES)}.")]
