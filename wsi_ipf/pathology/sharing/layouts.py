"""Where exported patches go: in a folder for each image, in a folder for each class, or in shards."""

import io
import json
import os
import re
import tarfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import count, groupby
from pathlib import Path
from typing import NamedTuple

from wsi_ipf.core.files import write_text
from wsi_ipf.core.names import fold_case
from wsi_ipf.core.tables import write_csv

UNLABELLED = "unlabelled"
METADATA = "metadata.csv"
SHARD_PATCHES = 1000
# Without it, Hugging Face's `load_dataset` takes the export's tables and JSON files for the data.
DATASET_CARD = """---
configs:
- config_name: default
  data_files: "shard-*.tar"
---
Patches in WebDataset shards. `datasheet.html` describes them.
"""
MAX_NAME_CHARACTERS = 60  # of at most 4 bytes each, where a name may have 255
# Besides what a file system forbids: what would hide a folder, or make its path a formula or a home folder in a table.
UNSAFE_CHARACTERS = re.compile(r"[\x00-\x1f/\\]|^[.~=@+-]" + (r'|[<>:"|?*]|\.$' if os.name == "nt" else ""))
# A class's folder must not take the name of one of the export's own files.
RESERVED_SUFFIX_DOT = re.compile(r"(?i)\.(?=(csv|json|html|log)$)")


class ExportedPatch(NamedTuple):
    """A patch as an export shows it."""

    number: int  # in the store's view
    case: str
    label: str
    image: str  # the name of its slide, file or synthetic set
    stem: str  # its path in the png format, without the suffix


class PatchFile(NamedTuple):
    """A patch with the path of its PNG file within the export."""

    patch: ExportedPatch
    path: str


class ExportLayout(NamedTuple):
    """One of the formats in which patches are exported.

    Attributes:
        paths: Returns each patch's path within the export.
        write: Writes the patches into a folder, given the content of each one's PNG file.
        shuffled: Whether the patches are written in a shuffled order.
    """

    paths: Callable[[Sequence[ExportedPatch]], list[str]]
    write: Callable[[Path, Sequence[PatchFile], Iterator[bytes]], None]
    shuffled: bool = False


def exported_class_names(patches: Iterable[ExportedPatch]) -> list[str]:
    """Return the sorted names of the patches' classes. A class's index in shards is its place here."""
    return sorted({patch.label or UNLABELLED for patch in patches})


def class_folder_names(names: Iterable[str]) -> dict[str, str]:
    """Return a distinct folder name for each class, escaped as in a URL: `a/b` becomes `a%2Fb`."""
    folders: dict[str, str] = {}
    for name in names:
        escaped = name
        for pattern in (UNSAFE_CHARACTERS, RESERVED_SUFFIX_DOT):
            escaped = pattern.sub(lambda match: f"%{ord(match[0]):02X}", escaped)
        taken = set(map(fold_case, folders.values()))
        spellings = (escaped[:MAX_NAME_CHARACTERS] + (f" ({number})" if number > 1 else "") for number in count(1))
        folders[name] = next(spelling for spelling in spellings if fold_case(spelling) not in taken)
    return folders


def _paths_by_image(patches: Sequence[ExportedPatch]) -> list[str]:
    return [f"{patch.stem}.png" for patch in patches]


def _paths_by_class(patches: Sequence[ExportedPatch]) -> list[str]:
    folders = class_folder_names(exported_class_names(patches))
    return [f"{folders[patch.label or UNLABELLED]}/{patch.number:07d}.png" for patch in patches]


def _paths_in_shards(patches: Sequence[ExportedPatch]) -> list[str]:
    return [f"{patch.number:07d}.png" for patch in patches]


def _write_files(folder: Path, files: Sequence[PatchFile], contents: Iterator[bytes]) -> None:
    for (_, path), content in zip(files, contents, strict=True):
        (folder / path).parent.mkdir(exist_ok=True)
        (folder / path).write_bytes(content)


def _write_image_folder(folder: Path, files: Sequence[PatchFile], contents: Iterator[bytes]) -> None:
    _write_files(folder, files, contents)
    write_csv(folder / METADATA, ("file_name", "label"), ((path, patch.label) for patch, path in files))


def _write_shards(folder: Path, files: Sequence[PatchFile], contents: Iterator[bytes]) -> None:
    classes = {name: number for number, name in enumerate(exported_class_names(patch for patch, _ in files))}
    samples = enumerate(zip(files, contents, strict=True))
    for shard, members in groupby(samples, lambda sample: sample[0] // SHARD_PATCHES):
        with tarfile.open(folder / f"shard-{shard:06d}.tar", "w") as archive:
            for _, ((patch, path), content) in members:
                key = path.removesuffix(".png")
                metadata = {"label": patch.label, "case": patch.case}
                _add_member(archive, path, content)
                _add_member(archive, f"{key}.cls", str(classes[patch.label or UNLABELLED]).encode())
                _add_member(archive, f"{key}.json", json.dumps(metadata).encode())
    write_text(folder / "README.md", DATASET_CARD)


def _add_member(archive: tarfile.TarFile, name: str, content: bytes) -> None:
    member = tarfile.TarInfo(name)  # with no owner and no time
    member.size = len(content)
    archive.addfile(member, io.BytesIO(content))


LAYOUTS = {
    "png": ExportLayout(_paths_by_image, _write_files),
    "imagefolder": ExportLayout(_paths_by_class, _write_image_folder),
    "webdataset": ExportLayout(_paths_in_shards, _write_shards, shuffled=True),  # shards are read as a stream
}
