"""Users' JSON and XML, with the limits that keep a bad file cheap."""

import io
import json
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

from defusedxml import DefusedXmlException, ElementTree

MAX_MEGABYTES = 200
MAX_XML_DEPTH = 100
TOO_DEEP = "it is nested too deeply to be an annotation file. Export it again."


class DocumentError(Exception):
    """The cause and the remedy. The caller names the file."""


def content_of(path: Path) -> bytes:
    try:
        if path.stat().st_size > MAX_MEGABYTES * 1_000_000:
            raise DocumentError(
                f"it is over the limit of {MAX_MEGABYTES} MB. Export the annotations without detections."
            )
        return path.read_bytes()
    except OSError as error:
        raise DocumentError(f"it cannot be read ({error.strerror}). Check its path and permissions.") from error


def parse_json(content: bytes) -> Any:
    try:
        return json.loads(content.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise DocumentError("it is not UTF-8 text. Save it as UTF-8.") from error
    except RecursionError:
        raise DocumentError(TOO_DEEP) from None
    except ValueError as error:
        raise DocumentError(f"it is not valid JSON ({error}). Export it again.") from error


def parse_xml(source: io.BytesIO | io.StringIO) -> Element:
    depth = 0
    try:
        events = ElementTree.iterparse(source, events=("start", "end"))
        for event, _ in events:
            depth += 1 if event == "start" else -1
            if depth > MAX_XML_DEPTH:
                raise DocumentError(TOO_DEEP)
    except DefusedXmlException as error:
        raise DocumentError("it declares XML entities, which are not safe to expand. Remove its DOCTYPE.") from error
    except (ElementTree.ParseError, LookupError, ValueError) as error:  # the last two: an unsupported encoding
        raise DocumentError(f"it is not valid XML ({error}). Save it as UTF-8, or export it again.") from error
    return events.root
