"""The option that chooses a generator family."""

from typing import Annotated

from typer import Option

Family = Annotated[str | None, Option(help="pggan (the default), dcgan or stylegan.")]
