"""A result's folder of overlays: for each slide a figure, an OME-TIFF and GeoJSON for QuPath."""

import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from uuid import UUID

import numpy as np
import shapely
import tifffile
from matplotlib.colors import to_rgba_array
from numpy.typing import NDArray

from classify.metrics import predicted_classes
from wsi_ipf.core.arrays import Floats, Mask, Pixels
from wsi_ipf.core.digests import digest, pixel_digest
from wsi_ipf.core.files import atomic_write, fit_file_name, write_json
from wsi_ipf.core.progress import pluralise
from wsi_ipf.experiment.plots import LINE_COLOURS
from wsi_ipf.experiment.publisher import Publisher
from wsi_ipf.experiment.results import OVERLAYS_DIR
from wsi_ipf.pathology.overlay.figures import write_overlay_figure
from wsi_ipf.pathology.overlay.index import IndexFields, call_fields, class_fields, write_viewer_index
from wsi_ipf.pathology.overlay.scores import (
    CELL_COLUMNS,
    TILE_PX,
    ScoredSlide,
    StoredSlide,
    apply_colour_scale,
    colour_scale,
    probability_map,
)
from wsi_ipf.pathology.store.cases import CaseCoverage

PX_PER_PATCH = 32  # along a patch's side, at the finest level of an OME-TIFF
MAX_PIXELS = 16e6  # in that level
MAX_CLASS_NAME_LENGTH = 24  # in a file's name
MEAN_TOLERANCE = 1e-3  # between a slide's probability and the mean of its patches'


def write_overlays(
    publisher: Publisher, slides: Sequence[ScoredSlide], caveat_keys: Sequence[str], model: str, coverage: CaseCoverage
) -> list[Path]:
    """Stage every slide's overlays and the viewer's index.

    Args:
        publisher: The publisher of the results, into whose stage they are written.
        slides: The slides with their scores.
        caveat_keys: The results' caveats, which each figure names.
        model: What scored the slides, as in "the gan arm".
        coverage: Which slides and cases were left out.

    Returns:
        The paths of the slides' files.
    """
    if not slides:
        return []
    if _scores_whole_cases(slides):
        model += ", which scores a case as a whole and not by the mean of its patches"

    paths = []
    with publisher.reporter.track(f"Drawing {pluralise(len(slides), 'overlay')}") as progress:
        for done, slide in enumerate(slides):
            progress(done, len(slides))
            paths += write_slide_overlays(publisher.stage / OVERLAYS_DIR, slide, caveat_keys, model)

    run_fields = class_fields(slides[0].classes, model) | {"colours": colour_scale().tolist()}
    slides_with_fields = [(slide, _score_fields(slide)) for slide in slides]
    write_viewer_index(publisher, slides_with_fields, coverage, caveat_keys, **run_fields)
    return paths


def write_slide_overlays(folder: Path, slide: ScoredSlide, caveat_keys: Sequence[str], model: str) -> list[Path]:
    """Write one slide's figure, OME-TIFF files and GeoJSON files, and return their paths."""
    figure = folder / fit_file_name(slide.entry.name, ".png")
    write_overlay_figure(figure, slide, caveat_keys, model)
    return [figure, *write_ome_tiffs(folder, slide), *write_patch_geojson(folder, slide)]


def _scores_whole_cases(slides: Sequence[ScoredSlide]) -> bool:
    """Return whether some slide's probability is not the mean of its map, which would pass for a mistake."""
    name = slides[0].classes.positive
    column = slides[0].classes.columns[name]
    return any(abs(slide.probabilities[name] - slide.patches[column].mean()) > MEAN_TOLERANCE for slide in slides)


def _score_fields(slide: ScoredSlide) -> IndexFields:
    """Return a slide's call and scores, as the viewer's index holds them."""
    return call_fields(slide.call) | {
        "of_case": list(slide.case_probabilities.values()),  # like a patch's, in the order of the classes
        "of_slide": list(slide.probabilities.values()),
        "caveat": slide.caveat,
        "evaluated": len(slide.patches),  # the evaluated patches come first
        "patches": slide.map_patches[[*CELL_COLUMNS, *slide.classes.columns.values()]].to_numpy(object).tolist(),
    }


def split_by_scene(
    folder: Path, slide: StoredSlide, shapes: NDArray[Any]
) -> Iterator[tuple[Path, tuple[int, int], Mask]]:
    """Share out shapes among a slide's scenes, because QuPath opens each scene as an image of its own.

    Args:
        folder: The folder of overlays.
        slide: The slide. One without scenes counts as a single scene.
        shapes: Shapely geometries, in the slide's full-resolution pixels. Each goes to the scene that it overlaps most.

    Yields:
        For each scene, the path of its GeoJSON file, its top left corner as (x, y), and a mask over `shapes`.
    """
    scenes = slide.facts["scenes"] or {"": [0, 0, slide.facts["width"], slide.facts["height"]]}
    boxes = [shapely.box(x, y, x + width, y + height) for x, y, width, height in scenes.values()]
    overlaps = [shapely.area(shapely.intersection(shapes, box)) for box in boxes]
    scene_indices = np.argmax(overlaps, axis=0)
    for index, (scene, (left, top, _, _)) in enumerate(scenes.items()):
        infix = f".scene-{scene}" if len(scenes) > 1 else ""
        path = folder / fit_file_name(slide.entry.name, f"{infix}.geojson")
        yield path, (left, top), scene_indices == index


def write_patch_geojson(folder: Path, slide: ScoredSlide) -> list[Path]:
    """Write a slide's evaluated patches as QuPath tiles, in one file for each scene, and return the paths."""
    x, y, size = slide.patches[CELL_COLUMNS].to_numpy(float).T
    squares = shapely.box(x, y, x + size, y + size)
    properties = _tile_properties(slide)
    paths = []
    for path, (left, top), in_scene in split_by_scene(folder, slide, squares):
        features = [
            _tile_feature(int(x[index] - left), int(y[index] - top), int(size[index]), properties[index])
            for index in np.flatnonzero(in_scene)
        ]
        write_json(path, {"type": "FeatureCollection", "features": features}, indent=None)
        paths.append(path)
    return paths


def _tile_properties(slide: ScoredSlide) -> list[dict[str, Any]]:
    """Return QuPath's properties for each patch.

    With two classes, a tile has the colour of its probability. With more, it has the colour of its call.
    """
    names = slide.classes.names
    columns = list(slide.classes.columns.values())
    probabilities = slide.patches[columns].to_numpy(float)
    calls = predicted_classes(probabilities)
    if slide.classes.is_multiclass:
        palette = np.rint(255 * to_rgba_array(LINE_COLOURS)[:, :3]).astype(int)
        class_colours = palette[np.arange(len(names)) % len(palette)].tolist()
        tile_colours = [class_colours[call] for call in calls]
    else:
        class_colours = apply_colour_scale(np.array([0.0, 1.0])).tolist()
        tile_colours = apply_colour_scale(probabilities[:, 0]).tolist()
    return [
        {
            "objectType": "tile",
            "color": colour,
            "classification": {"name": names[call], "color": class_colours[call]},
            "measurements": dict(zip(columns, scores, strict=True)),
        }
        for colour, call, scores in zip(tile_colours, calls.tolist(), probabilities.tolist(), strict=True)
    ]


def _tile_feature(x: int, y: int, size: int, properties: dict[str, Any]) -> dict[str, Any]:
    ring = [[x, y], [x + size, y], [x + size, y + size], [x, y + size], [x, y]]
    return {"type": "Feature", "geometry": {"type": "Polygon", "coordinates": [ring]}, "properties": properties}


def write_ome_tiffs(folder: Path, slide: ScoredSlide) -> list[Path]:
    """Write a slide's map as SLIDE.ome.tif, or one map a class such as SLIDE.2-NSIP.ome.tif, and return the paths."""
    paths = []
    for number, (name, column) in enumerate(slide.classes.columns.items(), 1):
        infix = ""
        if slide.classes.is_multiclass:
            safe_name = re.sub(r"[^A-Za-z0-9-]+", "_", name)[:MAX_CLASS_NAME_LENGTH]
            infix = f".{number}-{safe_name}"
        path = folder / fit_file_name(slide.entry.name, f"{infix}.ome.tif")
        _write_ome_tiff(path, slide, column)
        paths.append(path)
    return paths


def _write_ome_tiff(path: Path, slide: ScoredSlide, column: str) -> None:
    """Write one column's map as a pyramid that starts at the slide's own top left corner."""
    width, height, mpp = (slide.facts[name] for name in ("width", "height", "mpp"))
    patch_px = int(slide.patches["size"].iloc[0])
    least_downsample = math.ceil(math.sqrt(width * height / MAX_PIXELS))
    downsample = max(patch_px // PX_PER_PATCH, least_downsample)
    shape = math.ceil(height / downsample), math.ceil(width / downsample)
    levels = _colour_pyramid(probability_map(slide.map_patches, shape, downsample, column))

    metadata = {"axes": "YXS", "Name": column}
    if mpp:
        metadata["PhysicalSizeX"] = mpp * downsample
        metadata["PhysicalSizeY"] = mpp * downsample
    content_digest = digest(slide.entry.name, pixel_digest(levels[0]))
    metadata["UUID"] = str(UUID(content_digest))  # not a random one, so that the same scores give the same file

    with atomic_write(path) as temporary, tifffile.TiffWriter(temporary, ome=True) as file:
        for index, level in enumerate(levels):
            is_finest = index == 0
            file.write(
                level,
                tile=(TILE_PX, TILE_PX),
                photometric="rgb",
                extrasamples=[tifffile.EXTRASAMPLE.UNASSALPHA],
                compression="zlib",
                resolution=(1e4 / (mpp * downsample * 2**index),) * 2 if mpp else None,
                resolutionunit="centimeter" if mpp else None,
                subifds=len(levels) - 1 if is_finest else None,
                subfiletype=0 if is_finest else 1,
                metadata=metadata if is_finest else None,
            )


def _colour_pyramid(scores: Floats) -> list[Pixels]:
    """Return a map as two or more RGBA levels, finest first. It is transparent where nothing was scored."""
    finest = np.dstack([apply_colour_scale(scores), np.full(scores.shape, 255, np.uint8)])
    finest[np.isnan(scores)] = 255, 255, 255, 0
    levels = [finest]
    while len(levels) < 2 or max(levels[-1].shape) > TILE_PX:
        levels.append(levels[-1][::2, ::2])
    return levels
