"""The viewer's index, `overlays/viewer.json`, and the search for the slides that it names.

The index holds each slide's scores and the digests of its file. `SlideFinder` finds the file again by that content,
wherever it was moved and whatever it is called now.
"""

import os
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from classify.metrics import THRESHOLD
from wsi_ipf.core.digests import sampled_file_digest
from wsi_ipf.core.errors import InputError, SlideError
from wsi_ipf.core.files import file_size, read_json, write_json
from wsi_ipf.core.progress import pluralise
from wsi_ipf.experiment.caveats import RESULT_CAVEATS
from wsi_ipf.experiment.labels import Classes
from wsi_ipf.experiment.publisher import Publisher
from wsi_ipf.experiment.results import METRICS_JSON, VIEWER_INDEX
from wsi_ipf.pathology.cohort.inputs import list_input_files
from wsi_ipf.pathology.cohort.sources import content_digests, largest_scene
from wsi_ipf.pathology.overlay.scores import CaseCall, StoredSlide, describe_call_rule
from wsi_ipf.pathology.slides.base import Box, Slide
from wsi_ipf.pathology.slides.formats import IMAGE_SUFFIXES, SLIDE_SUFFIXES, open_slide
from wsi_ipf.pathology.store import Entry
from wsi_ipf.pathology.store.cases import CaseCoverage
from wsi_ipf.pathology.store.parts import OVERVIEW_IMAGE

IndexFields = dict[str, Any]

SLIDE_FOLDERS_FILE = ".slide-folders.json"  # the folders that `view --slides` has named


def write_viewer_index(
    publisher: Publisher,
    slides: Sequence[tuple[StoredSlide, IndexFields]],
    coverage: CaseCoverage,
    caveat_keys: Sequence[str],
    **run_fields: object,
) -> None:
    """Stage the viewer's index.

    Args:
        publisher: The publisher of the results, into whose stage it is written.
        slides: Each slide, with the fields that its kind of map needs.
        coverage: Which slides and cases were left out.
        caveat_keys: The results' caveats, which the viewer shows.
        **run_fields: The fields that all slides share, such as the classes.
    """
    warnings = [RESULT_CAVEATS[key].sentence for key in caveat_keys]
    if coverage.left_out:
        warnings.append(_describe_left_out(coverage))
    index = {
        **run_fields,
        "marks": warnings,
        "slides": [
            {**_location_fields(publisher.folder, slide), "shortfall": coverage.shortfall(slide.entry.case), **fields}
            for slide, fields in slides
        ],
        "left_out": [_left_out_fields(entry, coverage) for entry in coverage.left_out],
    }
    write_json(publisher.stage / VIEWER_INDEX, index, indent=None)


def call_fields(call: CaseCall) -> IndexFields:
    """Return a slide's fields that give its case's call."""
    return {"call": call.name, "wrong": call.wrong, "verdict": call.sentence}


def class_fields(classes: Classes, model: str) -> IndexFields:
    """Return the run's fields that name the classes and the model, and give the threshold."""
    return {"classes": list(classes.columns), "threshold": THRESHOLD, "model": describe_call_rule(classes, model)}


def _describe_left_out(coverage: CaseCoverage) -> str:
    warning = f"{pluralise(len(coverage.left_out), 'slide')} could not be scored"
    if coverage.unscored:
        warning += f", which leaves {pluralise(len(coverage.unscored), 'case')} with no score"
    return f"{warning}."


def _left_out_fields(entry: Entry, coverage: CaseCoverage) -> IndexFields:
    """Return the fields of a slide that could not be scored."""
    opening = "This case is" if entry.case in coverage.unscored else "This case:"
    return {
        "name": entry.name,
        "case": entry.case,
        "label": entry.label,
        "reason": entry.reason,
        "verdict": f"{opening} {coverage.describe_case(entry.case)}.",
    }


def _location_fields(folder: Path, slide: StoredSlide) -> IndexFields:
    """Return a slide's names and geometry, and how to find its file from the results' `folder`."""
    entry = slide.entry

    def relative(path: Path | str) -> str:
        return os.path.relpath(Path(path).resolve(), folder.resolve())

    return {
        "name": entry.name,
        "case": entry.case,
        "label": entry.label,
        **{key: slide.facts[key] for key in ("width", "height", "mpp", "regions", "overview_downsample")},
        "file": {
            "paths": [entry.path, relative(entry.path or "")],  # the second serves when both were moved together
            "scene": entry.scene,
            "czi_colour": slide.store.tiling.czi_colour,
            "digests": list(entry.sources[1:] if entry.features else entry.sources),  # less the feature file's own
            "bytes": slide.facts.get("file_bytes"),
            "overview": relative(slide.store.folder(entry) / OVERVIEW_IMAGE),
        },
    }


def read_viewer_index(folder: Path) -> IndexFields:
    """Read a result's index in today's format, and add the warnings of its metrics.

    Raises:
        InputError: If the folder has no overlays.
    """
    if not (folder / VIEWER_INDEX).is_file():
        raise InputError(f"{folder}: has no overlays. Give the folder of a study, prediction or evaluation of slides.")
    index = read_json(folder / VIEWER_INDEX)
    metrics = read_json(folder / METRICS_JSON) if (folder / METRICS_JSON).is_file() else {}
    index["marks"] += metrics.get("warnings", [])
    if "positive" in index:
        return _upgrade_version_0_1(index, metrics)
    return index


def _upgrade_version_0_1(index: IndexFields, metrics: Mapping[str, Any]) -> IndexFields:
    """Complete an index of version 0.1, which had one class and no calls.

    Only a study or an evaluation has `metrics`, which name the other labels.
    """
    positive = index["positive"]
    classes = Classes(positive=positive, negative=metrics.get("negative", ()))
    model = f"the {metrics['primary']['arm']} arm" if "primary" in metrics else "a model of version 0.1"
    for slide in index["slides"]:
        evaluated_patches = slide["patches"][: slide["evaluated"]]  # each is x, y, size and probability
        slide["of_case"] = [slide["probability"]]
        slide["of_slide"] = [fmean(patch[3] for patch in evaluated_patches)]
        call = CaseCall.from_probabilities(classes, {positive: slide["probability"]}, slide["label"])
        slide |= call_fields(call)
    if left_out := metrics.get("left_out"):
        index["marks"].append(f"{pluralise(len(left_out), 'slide')} could not be scored; see the report.")
    return index | class_fields(classes, model) | {"left_out": []}


class SlideVariant(NamedTuple):
    """One way in which a file may have been read when it was scored.

    Attributes:
        scene: The scene that was opened, or None for the whole file.
        digests: The digests of the content that was read.
        box: The part of the slide that a map then covers.
    """

    scene: int | None
    digests: set[str]
    box: Box


class SlideFinder:
    """A search for the slides that were scored.

    It looks at a slide's old place, in every folder that `--slides` has named for these results, and then beside the
    old place.

    Args:
        results: The folder of results.
        slide_folder: A further folder to search, which is remembered in `results`.
        say: Prints a message for the user.
    """

    def __init__(self, results: Path, slide_folder: Path | None, say: Callable[[str], None]) -> None:
        if slide_folder and not slide_folder.is_dir():
            raise InputError(f"{slide_folder}: is not a folder. Give --slides the folder that holds the slides.")
        self.results = results
        self._read_variants = cache(_read_variants)
        self._folders = read_json(results / SLIDE_FOLDERS_FILE) if (results / SLIDE_FOLDERS_FILE).is_file() else []
        if slide_folder:
            self._remember(slide_folder.resolve(), say)

    def open(self, file: Mapping[str, Any], extent: tuple[int, int]) -> tuple[Slide, Box]:
        """Open the very slide that was scored, as its map would mislead on any other.

        Args:
            file: The slide's `file` field in the index.
            extent: The width and height that were scored. They must match too, because a DICOM series that has lost
                its finest level keeps its digest.

        Returns:
            The slide, and the part of it that the map covers.

        Raises:
            SlideError: If no file matches.
        """
        if not file["digests"]:
            raise SlideError("Its features were scored without the slide, so score them again with it at hand.")
        old_paths = [self.results / path for path in file["paths"]]
        for path in self._list_candidates(old_paths, file.get("bytes")):
            with suppress(SlideError, OSError):
                for scene, digests, box in self._read_variants(path, path.stat().st_ctime_ns, file["scene"]):
                    if digests <= set(file["digests"]) and (box.width, box.height) == extent:
                        return open_slide(path, scene, file.get("czi_colour", "stored")), box

        other = next(filter(os.path.exists, old_paths), None)
        cause = f"{other} is not the slide that was scored" if other else f"{old_paths[0]} is no longer there"
        command = shlex.join(["wsi-ipf", "view", str(self.results.resolve()), "--slides", "FOLDER"])
        raise SlideError(f"{cause}. Name the folder that holds it now, under any name: {command}")

    def _remember(self, folder: Path, say: Callable[[str], None]) -> None:
        """Put a folder first among those to search, now and in later runs."""
        relative = os.path.relpath(folder, self.results.resolve())  # for when both are moved together
        self._folders = list(dict.fromkeys([str(folder), relative, *self._folders]))
        try:
            write_json(self.results / SLIDE_FOLDERS_FILE, self._folders)
        except OSError as error:
            say(f"{self.results} cannot be written to ({error.strerror}), so give --slides again next time.")

    def _list_candidates(self, old_paths: list[Path], size: int | None) -> Iterator[Path]:
        """Yield the files that may be the slide, likeliest first, as checking one reads some megabytes."""
        yield from old_paths
        old = old_paths[0]
        suffixes = SLIDE_SUFFIXES | IMAGE_SUFFIXES
        for files in self._list_folders(old_paths):
            if size:
                files = [path for path in files if path.name == old.name or file_size(path) == size]
            else:  # the slide is a folder, or version 0.1 tiled it
                files = [path for path in files if path.suffix.lower() in suffixes or file_size(path) is None]
            yield from sorted(files, key=lambda path: (path.name != old.name, path.suffix != old.suffix))

    def _list_folders(self, old_paths: list[Path]) -> Iterator[list[Path]]:
        """Yield the files of each remembered folder, and then those of the folders that held the slide."""
        for folder in dict.fromkeys((self.results / name).resolve() for name in self._folders):
            yield list_input_files(folder, searching=True)
        for folder in dict.fromkeys(path.parent.resolve() for path in old_paths):
            with suppress(OSError):
                yield sorted(folder.iterdir())


def _read_variants(path: Path, ctime_ns: int, scene: int | None) -> list[SlideVariant]:
    """Return each way in which a file may have been read. `ctime_ns` only keeps a cache from serving a changed file."""
    with open_slide(path, scene) as slide:
        digests = content_digests(slide, sampled_file_digest(path))
        variants = [SlideVariant(scene, set(digests), Box(0, 0, slide.width, slide.height))]
        if slide.has_separate_scenes:
            largest = largest_scene(slide)  # version 0.1 read that image alone
            if largest in slide.selected_scenes:
                position = list(slide.selected_scenes).index(largest)
                variants.append(SlideVariant(largest, {digests[position]}, slide.scenes[largest]))
        return variants
