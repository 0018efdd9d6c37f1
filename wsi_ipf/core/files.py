"""File names that fit the file system, users' paths, and atomic writes."""

import hashlib
import io
import json
import os
import shutil
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from os.path import exists
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

from defusedxml import DefusedXmlException, ElementTree

from wsi_ipf.core.errors import InputError, Problem

MAX_NAME_BYTES = 255  # of a name, on common file systems; a Japanese letter takes three
NAME_DIGEST_LENGTH = 10

SUFFIX_LENGTH = len(".ome.tif")  # some writers go by the end of the name

MAX_MEGABYTES = 200
MAX_XML_DEPTH = 100
TOO_DEEP = "it is nested too deeply to be an annotation file. Export it again."


def fit_file_name(stem: str, suffix: str = "", spare_bytes: int = 0) -> str:
    """Both together if they fit. Otherwise the stem's end gives way to its digest, so that names stay apart."""
    written, room = os.fsencode(stem), MAX_NAME_BYTES - spare_bytes - len(os.fsencode(suffix))
    if len(written) <= room:
        return stem + suffix
    start = written[: room - NAME_DIGEST_LENGTH - 1].decode(errors="ignore")
    return f"{start}~{hashlib.sha256(written).hexdigest()[:NAME_DIGEST_LENGTH]}{suffix}"


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """A temporary name that takes the place of `path` once the block has ended well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(fit_file_name(f".partial-{path.name[:-SUFFIX_LENGTH]}", path.name[-SUFFIX_LENGTH:]))
    try:
        yield temporary
        with temporary.open("r+b") as file:
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


def write_json(path: Path, content: object, indent: int | None = 1) -> None:
    write_text(path, json.dumps(content, indent=indent, allow_nan=False) + "\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: is missing or damaged ({error}). Restore it, or make its folder again.") from error


def file_size(path: Path) -> int | None:
    """None for a folder, or where there is nothing."""
    return path.stat().st_size if exists(path) and path.is_file() else None


def resolve_user_path(folder: Path, text: str) -> Path:
    text = text.replace("\\", "/")
    spellings = [text, unicodedata.normalize("NFC", text), unicodedata.normalize("NFD", text)]
    candidates = [folder / (Path.home() / s[2:] if s.startswith("~/") else s) for s in spellings]
    return next(filter(exists, candidates), candidates[0])


class DocumentError(Exception):
    """The cause and the remedy. The caller names the file."""


def read_document(path: Path) -> bytes:
    try:
        if path.stat().st_size > MAX_MEGABYTES * 1_000_000:
            raise DocumentError(
                f"it is over the limit of {MAX_MEGABYTES} MB. Export the annotations without detections."
            )
        return path.read_bytes()
    except OSError as error:
        raise DocumentError(
            Problem(
                None,
                f"it cannot be read ({error.strerror}).",
                "Check its path and permissions.",
                kind=f"unreadable file: {error.strerror}",
            )
        ) from error


def parse_json(content: bytes) -> Any:
    try:
        return json.loads(content.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise DocumentError("it is not UTF-8 text. Save it as UTF-8.") from error
    except RecursionError:
        raise DocumentError(TOO_DEEP) from None
    except ValueError as error:
        raise DocumentError(
            Problem(None, f"it is not valid JSON ({error}).", "Export it again.", kind="invalid JSON")
        ) from error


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
        raise DocumentError(
            Problem(
                None, f"it is not valid XML ({error}).", "Save it as UTF-8, or export it again.", kind="invalid XML"
            )
        ) from error
    return events.root


def link_or_copy(source: Path | str, target: Path | str) -> None:
    """Hard-link a file that never changes, which takes no room, or copy it where that cannot be done."""
    try:
        os.link(source, target)
    except OSError:  # such as to another disk
        shutil.copyfile(source, target)
