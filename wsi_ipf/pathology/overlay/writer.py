"""A result's folder of overlays. A slide's files are drawn only if the published ones would differ."""

import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from wsi_ipf.core.digests import digest, full_file_digest
from wsi_ipf.core.files import fit_file_name, read_json
from wsi_ipf.core.progress import pluralise
from wsi_ipf.experiment.labels import Classes
from wsi_ipf.experiment.pages import format_probability
from wsi_ipf.experiment.publisher import Publisher
from wsi_ipf.experiment.results import OVERLAYS_DIR, VIEWER_INDEX
from wsi_ipf.pathology.overlay.exports import write_colour_tiffs, write_geojson, write_probability_tiff
from wsi_ipf.pathology.overlay.figures import write_overlay_figure
from wsi_ipf.pathology.overlay.index import IndexFields, call_fields, class_fields, write_viewer_index
from wsi_ipf.pathology.overlay.maps import describe_detail, render_map
from wsi_ipf.pathology.overlay.scores import CELL_COLUMNS, ScoredSlide, colour_scale
from wsi_ipf.pathology.store.cases import CaseCoverage
from wsi_ipf.pathology.store.parts import OVERVIEW_IMAGE
from wsi_ipf.workflow.artifacts import package_versions

OVERLAYS_VERSION = 1  # raise it when the same scores give other files, so that a rerun draws them again
POSITIVE_SHARE_COLUMN = "positive_share"
SHARE_DIGITS = 4
ROUNDING_TOLERANCE = 1e-5  # other slides in its batch move a patch's score by less
MEAN_TOLERANCE = 1e-3  # between a slide's probability and the mean of its patches'


class OverlayWriter:
    """The writer of one model's overlays, and of the viewer's index.

    The index records what each slide's files were drawn from. A rerun copies those that are unchanged and intact.

    Args:
        publisher: The publisher of the results, into whose stage the files are written.
        slides: The slides with their scores.
        model_key: Anything that changes with the model or models that scored them.
    """

    def __init__(self, publisher: Publisher, slides: Sequence[ScoredSlide], model_key: object) -> None:
        self._publisher = publisher
        self._slides = slides
        common_key = digest(OVERLAYS_VERSION, package_versions(), model_key)
        self._map_keys = {slide.entry.name: _map_key(slide, common_key) for slide in slides}
        self._published = self._read_published_maps()

    def measure_shares(self) -> pd.DataFrame:
        """Return, by slide, the share of each map that is called positive, or called each of several classes."""
        shares = {}
        for slide in self._slides:
            published = self._published.get(slide.entry.name)
            shares[slide.entry.name] = published["shares"] if published else render_map(slide.without_overlap()).shares
        columns = _share_columns(self._slides[0].classes) if self._slides else []
        return pd.DataFrame(list(shares.values()), list(shares), columns, dtype=float).round(SHARE_DIGITS)

    def write(self, caveat_keys: Sequence[str], model: str, coverage: CaseCoverage) -> list[Path]:
        """Stage every slide's overlays and the viewer's index.

        Args:
            caveat_keys: The results' caveats, which each figure names.
            model: What scored the slides, as in "the gan arm".
            coverage: Which slides and cases were left out.

        Returns:
            The paths of the slides' files.
        """
        slides = self._slides
        if not slides:
            return []
        if any(map(_is_scored_as_a_whole, slides)):
            model += ", which scores a case as a whole and not by the mean of its patches"
        figure_keys = [_figure_key(slide, caveat_keys, model) for slide in slides]
        maps = [self._copy_published(slide, key) for slide, key in zip(slides, figure_keys, strict=True)]
        if changed := [index for index, fields in enumerate(maps) if not fields]:
            with self._publisher.reporter.track(f"Drawing {pluralise(len(changed), 'overlay')}") as progress:
                for done, index in enumerate(changed):
                    progress(done, len(changed))
                    maps[index] = self._draw(slides[index], caveat_keys, model) | {"figure_key": figure_keys[index]}

        run_fields = class_fields(slides[0].classes, model) | {"colours": colour_scale().tolist()}
        indexed = [(slide, _score_fields(slide) | {"map": fields}) for slide, fields in zip(slides, maps, strict=True)]
        write_viewer_index(self._publisher, indexed, coverage, caveat_keys, **run_fields)
        return [self._publisher.stage / OVERLAYS_DIR / name for fields in maps for name in fields["files"]]

    def _draw(self, slide: ScoredSlide, caveat_keys: Sequence[str], model: str) -> IndexFields:
        """Stage one slide's figure, OME-TIFF files and GeoJSON files, and return what the index records of them."""
        folder = self._publisher.stage / OVERLAYS_DIR
        probability_map = render_map(slide)
        figure = folder / fit_file_name(slide.entry.name, ".png")
        write_overlay_figure(figure, slide, probability_map, caveat_keys, model)
        probabilities = write_probability_tiff(folder, slide, probability_map)
        colours = write_colour_tiffs(folder, slide, probability_map)
        # Overlap only smooths the pictures, and changes nothing that is measured.
        measured = probability_map if slide.overlapping_patches is None else render_map(slide.without_overlap())
        outlines = write_geojson(folder, slide, measured)
        return {
            "file": probabilities.name,
            "downsample": probability_map.downsample,
            "detail": describe_detail(slide, probability_map.tokens_across),
            "shares": measured.shares,
            "files": [path.name for path in (figure, probabilities, *colours, *outlines)],
            "key": self._map_keys[slide.entry.name],
        }

    def _read_published_maps(self) -> dict[str, IndexFields]:
        """Return what the folder's index records of each map that is still the same, by the slide's name."""
        if not self._is_intact(VIEWER_INDEX):
            return {}
        published = {slide["name"]: slide for slide in read_json(self._publisher.folder / VIEWER_INDEX)["slides"]}
        maps = {}
        for slide in self._slides:
            name = slide.entry.name
            fields = published.get(name, {})
            has_same_key = "map" in fields and fields["map"]["key"] == self._map_keys[name]
            if has_same_key and np.allclose(fields["patches"], _patch_rows(slide), rtol=0, atol=ROUNDING_TOLERANCE):
                maps[name] = fields["map"]
        return maps

    def _copy_published(self, slide: ScoredSlide, figure_key: str) -> IndexFields:
        """Stage copies of a slide's published files and return their record, or return {} if they must be drawn."""
        published = self._published.get(slide.entry.name)
        if not published or published["figure_key"] != figure_key:
            return {}
        names = [f"{OVERLAYS_DIR}/{name}" for name in published["files"]]
        if not all(map(self._is_intact, names)):
            return {}
        (self._publisher.stage / OVERLAYS_DIR).mkdir(parents=True, exist_ok=True)
        for name in names:
            shutil.copyfile(self._publisher.folder / name, self._publisher.stage / name)
        return published

    def _is_intact(self, name: str) -> bool:
        """Return whether a file of the folder's results is as it was published."""
        path = self._publisher.folder / name
        return path.is_file() and full_file_digest(path) == self._publisher.record.files.get(name)


def _share_columns(classes: Classes) -> list[str]:
    return [f"share_{name}" for name in classes.names] if classes.is_multiclass else [POSITIVE_SHARE_COLUMN]


def _map_key(slide: ScoredSlide, common_key: str) -> str:
    """Return a digest of all that shapes a slide's map, besides its patches' scores. It covers no path."""
    geometry = [slide.facts[name] for name in ("width", "height", "mpp", "scenes", "regions", "overview_downsample")]
    overview = full_file_digest(slide.store.folder(slide.entry) / OVERVIEW_IMAGE)
    content = slide.store.column(slide.entry, "digest"), slide.entry.sources
    places = slide.map_patches[CELL_COLUMNS].to_numpy(np.int64).tolist()
    return digest(common_key, slide.classes.columns, geometry, overview, content, places, bool(slide.read_tokens))


def _figure_key(slide: ScoredSlide, caveat_keys: Sequence[str], model: str) -> str:
    """Return a digest of what a slide's files say besides its map."""
    scores = [
        format_probability(value) for value in (*slide.case_probabilities.values(), *slide.probabilities.values())
    ]
    return digest(slide.entry.case, slide.classes.names, scores, slide.call, slide.caveat, caveat_keys, model)


def _is_scored_as_a_whole(slide: ScoredSlide) -> bool:
    """Return whether a slide's probability is no mean of its patches', which would pass for a mistake."""
    name = slide.classes.positive
    patches = slide.patches[slide.classes.columns[name]].to_numpy(float)
    if abs(slide.probabilities[name] - patches.mean()) <= MEAN_TOLERANCE:
        return False
    return bool(abs(slide.probabilities[name] - np.average(patches, weights=slide.coverage)) > MEAN_TOLERANCE)


def _patch_rows(slide: ScoredSlide) -> list[list[float]]:
    """Return each patch's x, y, size and probabilities. The evaluated patches come first."""
    return slide.map_patches[[*CELL_COLUMNS, *slide.classes.columns.values()]].to_numpy(object).tolist()


def _score_fields(slide: ScoredSlide) -> IndexFields:
    """Return a slide's call and scores, as the viewer's index holds them."""
    coverage = slide.coverage
    return call_fields(slide.call) | {
        "of_case": list(slide.case_probabilities.values()),  # like a patch's, in the order of the classes
        "of_slide": list(slide.probabilities.values()),
        "caveat": slide.caveat,
        "evaluated": len(slide.patches),
        "patches": _patch_rows(slide),
        "mostly_glass": np.flatnonzero(coverage < min(0.5, coverage.max() / 2)).tolist(),  # never shown as the highest
    }
