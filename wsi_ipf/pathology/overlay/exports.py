"""The files of a slide's map that QuPath and other programs open: GeoJSON and OME-TIFF."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from uuid import UUID

import numpy as np
import shapely
import tifffile
from matplotlib.colors import to_rgba_array
from numpy.typing import NDArray
from shapely.affinity import translate

from classify.metrics import predicted_classes
from wsi_ipf.core.arrays import Mask
from wsi_ipf.core.digests import digest, pixel_digest
from wsi_ipf.core.files import atomic_write, fit_file_name, write_json
from wsi_ipf.experiment.labels import Classes
from wsi_ipf.experiment.plots import LINE_COLOURS
from wsi_ipf.pathology.overlay.maps import ProbabilityMap
from wsi_ipf.pathology.overlay.scores import CELL_COLUMNS, TILE_PX, ScoredSlide, StoredSlide, apply_colour_scale

MAX_CLASS_NAME_LENGTH = 24  # in a file's name

Properties = dict[str, Any]  # of a GeoJSON feature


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


def write_geojson(folder: Path, slide: ScoredSlide, probability_map: ProbabilityMap) -> list[Path]:
    """Write a slide's evaluated patches and its map's regions, in one file for each scene, and return the paths."""
    x, y, size = slide.patches[CELL_COLUMNS].to_numpy(np.int64).T
    squares = shapely.box(x, y, x + size, y + size)
    tiles = _tile_properties(slide)
    regions, annotations = _region_annotations(slide, probability_map)
    paths = []
    for path, (left, top), in_scene in split_by_scene(folder, slide, np.array([*squares, *regions])):
        features = [
            _tile_feature(int(x[index] - left), int(y[index] - top), int(size[index]), tiles[index])
            for index in np.flatnonzero(in_scene[: len(tiles)])
        ]
        for index in np.flatnonzero(in_scene[len(tiles) :]):
            geometry = shapely.geometry.mapping(translate(regions[index], -left, -top))
            features.append({"type": "Feature", "geometry": geometry, "properties": annotations[index]})
        write_json(path, {"type": "FeatureCollection", "features": features}, indent=None)
        paths.append(path)
    return paths


def _class_colours(classes: Classes) -> list[list[int]]:
    """Return each class's RGB colour, in the order of `classes.names`."""
    if not classes.is_multiclass:
        return apply_colour_scale(np.array([0.0, 1.0])).tolist()
    palette = np.rint(255 * to_rgba_array(LINE_COLOURS)[:, :3]).astype(int)
    return palette[np.arange(len(classes.names)) % len(palette)].tolist()


def _tile_properties(slide: ScoredSlide) -> list[Properties]:
    """Return QuPath's properties for each patch.

    With two classes, a tile has the colour of its probability. With more, it has the colour of its call.
    """
    names = slide.classes.names
    columns = list(slide.classes.columns.values())
    probabilities = slide.patches[columns].to_numpy(float)
    calls = predicted_classes(probabilities)
    class_colours = _class_colours(slide.classes)
    if slide.classes.is_multiclass:
        tile_colours = [class_colours[call] for call in calls]
    else:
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


def _tile_feature(x: int, y: int, size: int, properties: Properties) -> dict[str, Any]:
    ring = [[x, y], [x + size, y], [x + size, y + size], [x, y + size], [x, y]]
    return {"type": "Feature", "geometry": {"type": "Polygon", "coordinates": [ring]}, "properties": properties}


def _region_annotations(
    slide: ScoredSlide, probability_map: ProbabilityMap
) -> tuple[list[shapely.Polygon], list[Properties]]:
    """Return the regions that are called positive, or called each of several classes, and their properties."""
    classes = slide.classes
    colours = dict(zip(classes.names, _class_colours(classes), strict=True))
    mpp = slide.facts["mpp"]
    polygons = []
    annotations = []
    for channel, name in enumerate(classes.columns):
        for polygon, means in probability_map.outline_regions(channel):
            area = {"area_mm2": polygon.area * (mpp / 1000) ** 2} if mpp else {"area_px": polygon.area}
            polygons.append(polygon)
            annotations.append(
                {
                    "objectType": "annotation",
                    "classification": {"name": name, "color": colours[name]},
                    "measurements": dict(zip(classes.columns.values(), means, strict=True)) | area,
                }
            )
    return polygons, annotations


def write_probability_tiff(folder: Path, slide: ScoredSlide, probability_map: ProbabilityMap) -> Path:
    """Write the probabilities themselves as SLIDE.probability.ome.tif, with a float32 channel for each column."""
    path = folder / fit_file_name(slide.entry.name, ".probability.ome.tif")
    values = probability_map.values
    levels = [values[:, ::step, ::step] for step in _pyramid_steps(values.shape[1:])]
    # XML cannot hold every character that a label can.
    names = ["".join(filter(str.isprintable, column)) for column in slide.classes.columns.values()]
    metadata = {"axes": "CYX", "Name": "probability", "Channel": {"Name": names}}
    _write_pyramid(path, slide, levels, probability_map.downsample, metadata, photometric="minisblack")
    return path


def write_colour_tiffs(folder: Path, slide: ScoredSlide, probability_map: ProbabilityMap) -> list[Path]:
    """Write a map's colours as SLIDE.ome.tif, or a file a class such as SLIDE.2-NSIP.ome.tif, and return the paths."""
    paths = []
    for number, (name, column) in enumerate(slide.classes.columns.items(), 1):
        scores = probability_map.values[number - 1]
        infix = ""
        if slide.classes.is_multiclass:
            safe_name = re.sub(r"[^A-Za-z0-9-]+", "_", name)[:MAX_CLASS_NAME_LENGTH]
            infix = f".{number}-{safe_name}"
        path = folder / fit_file_name(slide.entry.name, f"{infix}.ome.tif")
        colours = np.dstack([apply_colour_scale(scores), np.full(scores.shape, 255, np.uint8)])
        colours[np.isnan(scores)] = 255, 255, 255, 0
        levels = [colours[::step, ::step] for step in _pyramid_steps(scores.shape)]
        layout = {"photometric": "rgb", "extrasamples": [tifffile.EXTRASAMPLE.UNASSALPHA]}
        _write_pyramid(path, slide, levels, probability_map.downsample, {"axes": "YXS", "Name": column}, **layout)
        paths.append(path)
    return paths


def _pyramid_steps(shape: tuple[int, ...]) -> list[int]:
    """Return the reduction of each of two or more levels, down to one that fits a tile."""
    steps = [1, 2]
    while max(shape) > TILE_PX * steps[-1]:
        steps.append(2 * steps[-1])
    return steps


def _write_pyramid(
    path: Path, slide: ScoredSlide, levels: list[NDArray[Any]], downsample: int, metadata: dict[str, Any], **layout: Any
) -> None:
    """Write an OME-TIFF pyramid that starts at the slide's own top left corner. `layout` goes to tifffile."""
    mpp = slide.facts["mpp"]
    if mpp:
        metadata = metadata | {"PhysicalSizeX": mpp * downsample, "PhysicalSizeY": mpp * downsample}
    content_digest = digest(slide.entry.name, pixel_digest(levels[0]))
    metadata = metadata | {"UUID": str(UUID(content_digest))}  # not a random one, so the same scores give the same file

    with atomic_write(path) as temporary, tifffile.TiffWriter(temporary, ome=True) as file:
        for index, level in enumerate(levels):
            is_finest = index == 0
            file.write(
                level,
                tile=(TILE_PX, TILE_PX),
                compression="zlib",
                compressionargs={"level": 1},
                resolution=(1e4 / (mpp * downsample * 2**index),) * 2 if mpp else None,
                resolutionunit="centimeter" if mpp else None,
                subifds=len(levels) - 1 if is_finest else None,
                subfiletype=0 if is_finest else 1,
                metadata=metadata if is_finest else None,
                **layout,
            )
