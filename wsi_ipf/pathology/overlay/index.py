"""The index that the viewer reads: each slide's scores, and how to find the slide again."""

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
from wsi_ipf.pathology.store.cases import CaseCoverage
from wsi_ipf.pathology.store.parts import OVERVIEW_IMAGE

IndexFields = dict[str, Any]

SLIDE_FOLDERS_FILE = ".slide-folders.json"


def write_viewer_index(
    publisher: Publisher,
    slides: Sequence[tuple[StoredSlide, IndexFields]],
    coverage: CaseCoverage,
    caveat_keys: Sequence[str],
    **of_run: object,
) -> None:
    """Each slide comes with what its kind of map needs."""
    warnings = [RESULT_CAVEATS[mark].sentence for mark in caveat_keys]
    if coverage.left_out:
        unscored = (
            f", which leaves {pluralise(len(coverage.unscored), 'case')} with no score" if coverage.unscored else ""
        )
        warnings.append(f"{pluralise(len(coverage.left_out), 'slide')} could not be scored{unscored}.")
    index = {
        **of_run,
        "marks": warnings,
        "slides": [
            _location_fields(publisher.folder, slide) | {"shortfall": coverage.shortfall(slide.entry.case)} | described
            for slide, described in slides
        ],
        "left_out": [
            {key: getattr(entry, key) for key in ("name", "case", "label", "reason")}
            | {
                "verdict": f"This case{' is' if entry.case in coverage.unscored else ':'} "
                f"{coverage.describe_case(entry.case)}."
            }
            for entry in coverage.left_out
        ],
    }
    write_json(publisher.stage / VIEWER_INDEX, index, indent=None)


def call_fields(call: CaseCall) -> IndexFields:
    return {"call": call.name, "wrong": call.wrong, "verdict": call.sentence}


def class_fields(classes: Classes, model: str) -> IndexFields:
    return {"classes": list(classes.columns), "threshold": THRESHOLD, "model": describe_call_rule(classes, model)}


def _location_fields(folder: Path, slide: StoredSlide) -> IndexFields:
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
    if not (folder / VIEWER_INDEX).is_file():
        raise InputError(f"{folder}: has no overlays. Give the folder of a study, prediction or evaluation of slides.")
    index = read_json(folder / VIEWER_INDEX)
    metrics = read_json(folder / METRICS_JSON) if (folder / METRICS_JSON).is_file() else {}
    index["marks"] += metrics.get("warnings", [])
    return _of_version_0_1(index, metrics) if "positive" in index else index


def _of_version_0_1(index: IndexFields, metrics: Mapping[str, Any]) -> IndexFields:
    """It had one class and no calls. Only a study or an evaluation has `metrics`, which name the other labels."""
    positive = index["positive"]
    classes = Classes(positive=positive, negative=metrics.get("negative", ()))
    model = f"the {metrics['primary']['arm']} arm" if "primary" in metrics else "a model of version 0.1"
    for slide in index["slides"]:
        slide["of_case"] = [slide["probability"]]
        slide["of_slide"] = [fmean(patch[3] for patch in slide["patches"][: slide["evaluated"]])]
        slide |= call_fields(CaseCall.from_probabilities(classes, {positive: slide["probability"]}, slide["label"]))
    return index | class_fields(classes, model) | {"left_out": [], "marks": index["marks"] + _lost(metrics)}


def _lost(metrics: Mapping[str, Any]) -> list[str]:
    left_out = metrics.get("left_out")
    return [f"{pluralise(len(left_out), 'slide')} could not be scored; see the report."] if left_out else []


class SlideVariant(NamedTuple):
    """One way in which a file may have been read."""

    scene: int | None
    digests: set[str]
    box: Box


class SlideFinder:
    """Looks at a slide's old place, in every folder that `--slides` has named for these results, and then beside it."""

    def __init__(self, results: Path, named: Path | None, say: Callable[[str], None]) -> None:
        self.results, self._forms_of = results, cache(_forms_of)
        if named and not named.is_dir():
            raise InputError(f"{named}: is not a folder. Give --slides the folder that holds the slides.")
        self._folders = read_json(results / SLIDE_FOLDERS_FILE) if (results / SLIDE_FOLDERS_FILE).is_file() else []
        if named:
            relative = os.path.relpath(named.resolve(), results.resolve())  # for when both are moved together
            self._folders = list(dict.fromkeys([str(named.resolve()), relative, *self._folders]))
            try:
                write_json(results / SLIDE_FOLDERS_FILE, self._folders)
            except OSError as error:
                say(f"{results} cannot be written to ({error.strerror}), so give --slides again next time.")

    def open(self, file: Mapping[str, Any], extent: tuple[int, int]) -> tuple[Slide, Box]:
        """The very slide that was scored, as the map would mislead on any other, and the part that the map covers.

        Its width and height count too, as a DICOM series that has lost its finest level keeps its digest.
        """
        if not file["digests"]:
            raise SlideError("Its features were scored without the slide, so score them again with it at hand.")
        places = [self.results / path for path in file["paths"]]
        for path in self._candidates(places, file.get("bytes")):
            with suppress(SlideError, OSError):
                for scene, digests, box in self._forms_of(path, path.stat().st_ctime_ns, file["scene"]):
                    if digests <= set(file["digests"]) and (box.width, box.height) == extent:
                        return open_slide(path, scene, file.get("czi_colour", "stored")), box
        other = next(filter(os.path.exists, places), None)
        state = f"{other} is not the slide that was scored" if other else f"{places[0]} is no longer there"
        command = shlex.join(["wsi-ipf", "view", str(self.results.resolve()), "--slides", "FOLDER"])
        raise SlideError(f"{state}. Name the folder that holds it now, under any name: {command}")

    def _candidates(self, places: list[Path], size: int | None) -> Iterator[Path]:
        """The likeliest first, as each one costs some megabytes of reading."""
        yield from places
        old, suffixes = places[0], SLIDE_SUFFIXES | IMAGE_SUFFIXES
        for files in self._listings(places):
            if size:
                files = [path for path in files if path.name == old.name or file_size(path) == size]
            else:  # a folder, or a slide that version 0.1 cut
                files = [path for path in files if path.suffix.lower() in suffixes or file_size(path) is None]
            yield from sorted(files, key=lambda path: (path.name != old.name, path.suffix != old.suffix))

    def _listings(self, places: list[Path]) -> Iterator[list[Path]]:
        for folder in dict.fromkeys((self.results / name).resolve() for name in self._folders):
            yield list_input_files(folder, skip_unreadable=True)
        for folder in dict.fromkeys(place.parent.resolve() for place in places):
            with suppress(OSError):
                yield sorted(folder.iterdir())


def _forms_of(path: Path, changed: int, scene: int | None) -> list[SlideVariant]:
    """`changed` is there for the cache."""
    with open_slide(path, scene) as slide:
        digests = content_digests(slide, sampled_file_digest(path))
        forms = [SlideVariant(scene, set(digests), Box(0, 0, slide.width, slide.height))]
        if slide.has_separate_scenes and (largest := largest_scene(slide)) in slide.selected_scenes:
            # Version 0.1 read that image alone.
            forms.append(
                SlideVariant(largest, {digests[list(slide.selected_scenes).index(largest)]}, slide.scenes[largest])
            )
        return forms
