"""File names that fit the file system, atomic writes, users' paths, and safe reading of users' JSON and XML."""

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

MAX_NAME_BYTES = 255  # on common file systems; a Japanese letter takes three
NAME_DIGEST_LENGTH = 10
KEPT_SUFFIX_LENGTH = len(".ome.tif")  # some writers choose the format by the end of the name

# Limits that keep a bad JSON or XML file cheap.
MAX_DOCUMENT_MEGABYTES = 200
MAX_XML_DEPTH = 100
TOO_DEEP = "it is nested too deeply to be an annotation file. Export it again."


def fit_file_name(stem: str, suffix: str = "", spare_bytes: int = 0) -> str:
    """Return `stem + suffix`, shortened if it is too long for the file system.

    Args:
        stem: A name that comes from the user. If it must be cut, its digest replaces its end, so names stay distinct.
        suffix: The ending, which is always kept whole.
        spare_bytes: Room to leave for whatever is added to the name later.
    """
    encoded_stem = os.fsencode(stem)
    max_stem_bytes = MAX_NAME_BYTES - spare_bytes - len(os.fsencode(suffix))
    if len(encoded_stem) <= max_stem_bytes:
        return stem + suffix
    start = encoded_stem[: max_stem_bytes - NAME_DIGEST_LENGTH - 1].decode(errors="ignore")
    stem_digest = hashlib.sha256(encoded_stem).hexdigest()[:NAME_DIGEST_LENGTH]
    return f"{start}~{stem_digest}{suffix}"


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to, which replaces `path` if the block ends without an error."""
    path.parent.mkdir(parents=True, exist_ok=True)
    stem = path.name[:-KEPT_SUFFIX_LENGTH]
    suffix = path.name[-KEPT_SUFFIX_LENGTH:]
    temporary = path.with_name(fit_file_name(f".partial-{stem}", suffix))
    try:
        yield temporary
        with temporary.open("r+b") as file:
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Write UTF-8 text atomically."""
    with atomic_write(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


def write_json(path: Path, content: object, indent: int | None = 1) -> None:
    """Write JSON atomically. NaN and infinity raise `ValueError`."""
    write_text(path, json.dumps(content, indent=indent, allow_nan=False) + "\n")


def link_or_copy(source: Path | str, target: Path | str) -> None:
    """Hard-link a file that never changes, which takes no room, or copy it where that cannot be done."""
    try:
        os.link(source, target)
    except OSError:  # such as to another disk
        shutil.copyfile(source, target)


def read_json(path: Path) -> Any:
    """Read a JSON file that this program wrote, and raise `InputError` if it is missing or damaged."""
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: is missing or damaged ({error}). Restore it, or make its folder again.") from error


def file_size(path: Path) -> int | None:
    """Return a file's size in bytes, or None if the path is a folder or does not exist."""
    return path.stat().st_size if exists(path) and path.is_file() else None


def resolve_user_path(folder: Path, text: str) -> Path:
    """Return the path that a user wrote, relative to `folder`.

    Backslashes and a leading `~/` are understood. Of the ways to encode accented letters, one that exists is chosen.
    """
    text = text.replace("\\", "/")
    spellings = [text, unicodedata.normalize("NFC", text), unicodedata.normalize("NFD", text)]
    candidates = [folder / _expand_home(spelling) for spelling in spellings]
    return next(filter(exists, candidates), candidates[0])


def _expand_home(text: str) -> Path:
    return Path.home() / text[2:] if text.startswith("~/") else Path(text)


class DocumentError(Exception):
    """An error in a user's JSON or XML file. It holds the cause and the remedy; the caller names the file."""


def read_document(path: Path) -> bytes:
    """Return the bytes of a user's file, and raise `DocumentError` if it is unreadable or too large."""
    try:
        if path.stat().st_size > MAX_DOCUMENT_MEGABYTES * 1_000_000:
            raise DocumentError(
                f"it is over the limit of {MAX_DOCUMENT_MEGABYTES} MB. Export the annotations without detections."
            )
        return path.read_bytes()
    except OSError as error:
        cause = f"it cannot be read ({error.strerror})."
        problem = Problem(None, cause, "Check its path and permissions.", kind=f"unreadable file: {error.strerror}")
        raise DocumentError(problem) from error


def parse_json(content: bytes) -> Any:
    """Parse a user's JSON, and raise `DocumentError` if it is invalid."""
    try:
        return json.loads(content.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise DocumentError("it is not UTF-8 text. Save it as UTF-8.") from error
    except RecursionError:
        raise DocumentError(TOO_DEEP) from None
    except ValueError as error:
        problem = Problem(None, f"it is not valid JSON ({error}).", "Export it again.", kind="invalid JSON")
        raise DocumentError(problem) from error


def parse_xml(source: io.BytesIO | io.StringIO) -> Element:
    """Return the root of a user's XML, and raise `DocumentError` if it is invalid, unsafe or nested too deeply."""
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
        remedy = "Save it as UTF-8, or export it again."
        raise DocumentError(Problem(None, f"it is not valid XML ({error}).", remedy, kind="invalid XML")) from error
    return events.root
