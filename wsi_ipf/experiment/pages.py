"""Filling in HTML templates. Users' text is escaped."""

import base64
import io
import re
from functools import cache
from pathlib import Path

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined
from PIL import Image

from wsi_ipf.core.files import write_text
from wsi_ipf.core.progress import pluralise
from wsi_ipf.experiment.caveats import RESULT_CAVEATS

SECTION = re.compile(r'<h2(?: id="([^"]*)")?>(.*?)</h2>')
CONTENTS = '<nav class="contents"></nav>'
SECTIONS_LISTED = range(3, 13)  # fewer need no list, and more would not fit on a line or two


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
    environment.filters |= {"metric": format_metric, "probability": format_probability, "pluralise": pluralise}
    environment.globals["RESULT_CAVEATS"] = RESULT_CAVEATS
    return environment


def format_metric(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.3f}"


def format_probability(probability: float, digits: int = 2) -> str:
    """Return a probability in so many digits. Rounding never lifts one to the threshold that it missed."""
    from classify.metrics import THRESHOLD  # it loads scipy, which `tile` and an idle study do without

    if probability < THRESHOLD:
        probability = min(probability, THRESHOLD - 10**-digits)
    return f"{probability:.{digits}f}"


def render_page(template: str, path: Path, **values: object) -> None:
    write_text(path, _with_contents(_environment().get_template(template).render(values)))


def _with_contents(page: str) -> str:
    """Users' text is escaped by now, so every heading is the template's own."""
    links: list[str] = []

    def anchored(heading: re.Match[str]) -> str:
        anchor = heading[1] or f"section-{len(links) + 1}"
        links.append(f'<a href="#{anchor}">{heading[2]}</a>')
        return f'<h2 id="{anchor}">{heading[2]}</h2>'

    page = SECTION.sub(anchored, page)
    listed = f'<nav class="contents" aria-label="Contents"><strong>Contents</strong> {" ".join(links)}</nav>'
    return page.replace(CONTENTS, listed if len(links) in SECTIONS_LISTED else "", 1)


def image_data_url(image: Image.Image, kind: str = "png") -> str:
    """A data URL, so that the page is one file."""
    buffer = io.BytesIO()
    image.convert("RGB").save(buffer, kind, quality=82)
    return data_url(buffer.getvalue(), kind)


def data_url(picture: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(picture).decode()}"
