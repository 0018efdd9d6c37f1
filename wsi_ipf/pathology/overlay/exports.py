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
from wsi_ipf.core.arrays import Mask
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
    ScoredSlide,
    StoredSlide,
    apply_colour_scale,
    colour_scale,
    probability_map,
)
from wsi_ipf.pathology.store.cases import CaseCoverage

PX_PER_PATCH, MAX_PIXELS = 32, 16e6
TILE_PX = 256
MAX_NAME = 24  # of a class, in a file's name


def write_overlays(
    publisher: Publisher, slides: Sequence[ScoredSlide], caveat_keys: Sequence[str], model: str, coverage: CaseCoverage
) -> list[Path]:
    """Stage every slide's exports. `model` says what scored them, as in `the gan arm`."""
    if not slides:
        return []
    folder, paths = publisher.stage / OVERLAYS_DIR, []
    if _scores_cases_whole(slides):
        model += ", which scores a case as a whole and not by the mean of its patches"
    with publisher.reporter.track(f"Drawing {pluralise(len(slides), 'overlay')}") as update:
        for done, slide in enumerate(slides):
            update(done, len(slides))
            paths += write_slide_overlays(folder, slide, caveat_keys, model)
    of_run = class_fields(slides[0].classes, model) | {"colours": colour_scale().tolist()}
    write_viewer_index(publisher, [(slide, _score_fields(slide)) for slide in slides], coverage, caveat_keys, **of_run)
    return paths


def write_slide_overlays(folder: Path, slide: ScoredSlide, caveat_keys: Sequence[str], model: str) -> list[Path]:
    figure = folder / fit_file_name(slide.entry.name, ".png")
    write_overlay_figure(figure, slide, caveat_keys, model)
    return [figure, *write_ome_tiffs(folder, slide), *write_patch_geojson(folder, slide)]


def _scores_cases_whole(slides: Sequence[ScoredSlide]) -> bool:
    """Return whether some slide's probability is not the mean of its map, which would pass for a mistake."""
    name = slides[0].classes.positive
    column = slides[0].classes.columns[name]
    return any(abs(slide.probabilities[name] - slide.patches[column].mean()) > 1e-3 for slide in slides)


def _score_fields(slide: ScoredSlide) -> IndexFields:
    return call_fields(slide.call) | {
        "of_case": list(slide.case_probabilities.values()),  # like a patch's, in the order of the classes
        "of_slide": list(slide.probabilities.values()),
        "caveat": slide.caveat,
        "evaluated": len(slide.patches),  # they come first
        "patches": slide.map_patches[[*CELL_COLUMNS, *slide.classes.columns.values()]].to_numpy(object).tolist(),
    }


def split_by_scene(
    folder: Path, slide: StoredSlide, shapes: NDArray[Any]
) -> Iterator[tuple[Path, tuple[int, int], Mask]]:
    """QuPath opens each scene as an image of its own. For each: its file, its corner, and which shapes lie in it."""
    scenes = slide.facts["scenes"] or {"": [0, 0, slide.facts["width"], slide.facts["height"]]}
    boxes = [shapely.box(x, y, x + width, y + height) for x, y, width, height in scenes.values()]
    owner = np.argmax([shapely.area(shapely.intersection(shapes, box)) for box in boxes], 0)
    for number, (scene, (left, top, _, _)) in enumerate(scenes.items()):
        part = f".scene-{scene}" if len(scenes) > 1 else ""
        yield folder / fit_file_name(slide.entry.name, f"{part}.geojson"), (left, top), owner == number


def write_patch_geojson(folder: Path, slide: ScoredSlide) -> list[Path]:
    x, y, size = slide.patches[CELL_COLUMNS].to_numpy(float).T
    properties, paths = _properties(slide), []
    for path, (left, top), in_scene in split_by_scene(folder, slide, shapely.box(x, y, x + size, y + size)):
        features = [
            _tile(int(x[n] - left), int(y[n] - top), int(size[n]), properties[n]) for n in np.flatnonzero(in_scene)
        ]
        write_json(path, {"type": "FeatureCollection", "features": features}, indent=None)
        paths.append(path)
    return paths


def _properties(slide: ScoredSlide) -> list[dict[str, Any]]:
    """Of each tile. Of two classes, a tile has its probability's colour. Of several, it has its call's."""
    names, columns = slide.classes.names, list(slide.classes.columns.values())
    probabilities = slide.patches[columns].to_numpy(float)
    calls = predicted_classes(probabilities)
    if slide.classes.is_multiclass:
        palette = np.rint(255 * to_rgba_array(LINE_COLOURS)[:, :3]).astype(int)
        of_classes = palette[np.arange(len(names)) % len(palette)].tolist()
        of_tiles = [of_classes[call] for call in calls]
    else:
        of_classes, of_tiles = (
            apply_colour_scale(np.array([0.0, 1.0])).tolist(),
            apply_colour_scale(probabilities[:, 0]).tolist(),
        )
    return [
        {
            "objectType": "tile",
            "color": colour,
            "classification": {"name": names[call], "color": of_classes[call]},
            "measurements": dict(zip(columns, own, strict=True)),
        }
        for colour, call, own in zip(of_tiles, calls.tolist(), probabilities.tolist(), strict=True)
    ]


def _tile(x: int, y: int, size: int, properties: dict[str, Any]) -> dict[str, Any]:
    ring = [[x, y], [x + size, y], [x + size, y + size], [x, y + size], [x, y]]
    return {"type": "Feature", "geometry": {"type": "Polygon", "coordinates": [ring]}, "properties": properties}


def write_ome_tiffs(folder: Path, slide: ScoredSlide) -> list[Path]:
    """With several classes there is one for each, such as SLIDE.2-NSIP.ome.tif."""
    paths = []
    for number, (name, column) in enumerate(slide.classes.columns.items(), 1):
        part = f".{number}-{re.sub(r'[^A-Za-z0-9-]+', '_', name)[:MAX_NAME]}" if slide.classes.is_multiclass else ""
        paths.append(folder / fit_file_name(slide.entry.name, f"{part}.ome.tif"))
        _write_ome_tiff(paths[-1], slide, column)
    return paths


def _write_ome_tiff(path: Path, slide: ScoredSlide, column: str) -> None:
    """RGBA, transparent where nothing was scored, from the slide's own top left corner."""
    width, height, mpp = (slide.facts[name] for name in ("width", "height", "mpp"))
    step = max(int(slide.patches["size"].iloc[0]) // PX_PER_PATCH, math.ceil(math.sqrt(width * height / MAX_PIXELS)))
    scores = probability_map(slide.map_patches, (math.ceil(height / step), math.ceil(width / step)), step, column)
    levels = [np.dstack([apply_colour_scale(scores), np.full(scores.shape, 255, np.uint8)])]
    levels[0][np.isnan(scores)] = 255, 255, 255, 0
    while len(levels) < 2 or max(levels[-1].shape) > TILE_PX:
        levels.append(levels[-1][::2, ::2])
    metadata = {"axes": "YXS", "Name": column} | {f"PhysicalSize{axis}": mpp * step for axis in "XY" if mpp}
    metadata["UUID"] = str(
        UUID(digest(slide.entry.name, pixel_digest(levels[0])))
    )  # the same scores give the same file
    with atomic_write(path) as temporary, tifffile.TiffWriter(temporary, ome=True) as file:
        for number, level in enumerate(levels):
            file.write(
                level,
                tile=(TILE_PX, TILE_PX),
                photometric="rgb",
                extrasamples=[tifffile.EXTRASAMPLE.UNASSALPHA],
                compression="zlib",
                resolution=(1e4 / (mpp * step * 2**number),) * 2 if mpp else None,
                resolutionunit="centimeter" if mpp else None,
                subifds=None if number else len(levels) - 1,
                subfiletype=1 if number else 0,
                metadata=None if number else metadata,
            )
