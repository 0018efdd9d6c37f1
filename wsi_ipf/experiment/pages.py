"""Filling in HTML templates. Users' text is escaped."""

import base64
import io
import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined
from PIL import Image

from wsi_ipf.core.files import write_text
from wsi_ipf.core.progress import pluralise
from wsi_ipf.experiment.caveats import RESULT_CAVEATS

SECTION_HEADING = re.compile(r'<h2(?: id="([^"]*)")?>(.*?)</h2>')
CONTENTS_PLACEHOLDER = '<nav class="contents"></nav>'
MAX_DIGITS = 7
LISTED_SECTION_COUNTS = range(3, 13)  # fewer need no list, and more would not fit on a line or two


def render_page(template: str, path: Path, **values: object) -> None:
    """Fill in a template with the values, add a table of contents, and write the page atomically."""
    page = _environment().get_template(template).render(values)
    write_text(path, _add_contents(page))


def _add_contents(page: str) -> str:
    """Give each heading an anchor, and list them. Users' text is escaped by now, so all are the template's own."""
    links: list[str] = []

    def add_anchor(heading: re.Match[str]) -> str:
        anchor = heading[1] or f"section-{len(links) + 1}"
        links.append(f'<a href="#{anchor}">{heading[2]}</a>')
        return f'<h2 id="{anchor}">{heading[2]}</h2>'

    page = SECTION_HEADING.sub(add_anchor, page)
    contents = f'<nav class="contents" aria-label="Contents"><strong>Contents</strong> {" ".join(links)}</nav>'
    return page.replace(CONTENTS_PLACEHOLDER, contents if len(links) in LISTED_SECTION_COUNTS else "", 1)


@cache
def _environment() -> Environment:
    loaders = [PackageLoader("wsi_ipf", f"{package}/templates") for package in ("experiment", "pathology", "ct")]
    environment = Environment(
        loader=ChoiceLoader(loaders),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"metric": format_metric, "probability": format_probability, "pluralise": pluralise}
    environment.filters |= {"interval": format_interval, "limit": format_limit}
    environment.globals["RESULT_CAVEATS"] = RESULT_CAVEATS
    return environment


def format_metric(value: float | None) -> str:
    """Return a metric with three decimals, or "n/a" for None."""
    return "n/a" if value is None else f"{value:.3f}"


def format_interval(limits: Sequence[float]) -> str:
    """Return an interval with two decimals, or more if a limit would be rounded onto 0.5, which is chance."""
    low, high = (f"{limit:.{_digits_to_tell(limit, 0.5, 2)}f}" for limit in limits)
    return f"{low} to {high}"


def format_limit(limit: float, digits: int = 3) -> str:
    """Return a limit of a difference with its sign, and with more digits if it would be rounded to zero."""
    return f"{limit:+.{_digits_to_tell(limit, 0, digits)}f}"


def _digits_to_tell(value: float, landmark: float, digits: int) -> int:
    """Return the fewest decimals, from `digits` up, that show on which side of a landmark a value lies."""
    return next((count for count in range(digits, MAX_DIGITS) if round(value, count) != landmark), digits)


def format_probability(probability: float, digits: int = 2) -> str:
    """Return a probability in so many digits. Rounding never lifts one to the threshold that it missed."""
    from classify.metrics import THRESHOLD  # it loads scipy, which `tile` and an idle study do without

    if probability < THRESHOLD:
        probability = min(probability, THRESHOLD - 10**-digits)
    return f"{probability:.{digits}f}"


def image_data_url(image: Image.Image, kind: str = "png") -> str:
    """Return an image as a data URL, so that the page is one file. `kind` is a format such as "png" or "jpeg"."""
    buffer = io.BytesIO()
    image.convert("RGB").save(buffer, kind, quality=82)
    return data_url(buffer.getvalue(), kind)


def data_url(picture: bytes, kind: str) -> str:
    """Return the bytes of an encoded image as a data URL."""
    return f"data:image/{kind};base64,{base64.b64encode(picture).decode()}"
