"""Filling in HTML templates. Users' text is escaped."""

import base64
import io
from functools import cache
from pathlib import Path

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined
from PIL import Image

from wsi_ipf.core.files import write_text
from wsi_ipf.core.progress import counted
from wsi_ipf.experiment.marks import MARKS


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=ChoiceLoader(
            [PackageLoader("wsi_ipf", f"{part}/templates") for part in ("experiment", "pathology", "ct")]
        ),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"figure": figure, "counted": counted}
    environment.globals["MARKS"] = MARKS
    return environment


def figure(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.3f}"


def render(template: str, path: Path, **values: object) -> None:
    write_text(path, _environment().get_template(template).render(values))


def embedded(image: Image.Image, kind: str = "png") -> str:
    """A data URL, so that the page is one file."""
    buffer = io.BytesIO()
    image.convert("RGB").save(buffer, kind, quality=82)
    return f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"
