"""Maps of findings: their shares of each slide, and their figures and GeoJSON files."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import shapely
from matplotlib.patches import Patch

from wsi_ipf.core.arrays import Ints
from wsi_ipf.core.files import fit_file_name, write_json
from wsi_ipf.core.names import canonical_name
from wsi_ipf.core.progress import pluralise
from wsi_ipf.experiment.plots import set_title, shorten_label
from wsi_ipf.experiment.publisher import Publisher
from wsi_ipf.experiment.results import OVERLAYS_DIR
from wsi_ipf.pathology.findings.model import OTHER
from wsi_ipf.pathology.overlay.exports import split_by_scene
from wsi_ipf.pathology.overlay.figures import MAP_OPACITY, plot_slide_with_maps, save_overlay_figure
from wsi_ipf.pathology.overlay.index import write_viewer_index
from wsi_ipf.pathology.overlay.scores import StoredSlide
from wsi_ipf.pathology.squares.classifier import NOT_SCORED, SquareLabels
from wsi_ipf.pathology.squares.grid import SQUARES_PER_SIDE, SquareGrid
from wsi_ipf.pathology.store.cases import CaseCoverage

# Okabe and Ito's colours, which differ under every common kind of colour blindness, and then Paul Tol's.
PALETTE = (
    *("#d55e00", "#0072b2", "#f0e442", "#009e73", "#cc79a7", "#56b4e9", "#e69f00", "#332288", "#882255", "#999933"),
    *("#44aa99", "#663333", "#bbcc33", "#aa4499", "#225555", "#ee8866", "#77aadd", "#117733", "#ffaabb", "#222222"),
)
OTHER_COLOUR = "#a9b8c4"


@dataclass(frozen=True)
class MappedImage(StoredSlide):
    findings: Sequence[str]
    calls: SquareLabels
    caveat: str = ""

    @property
    def scored(self) -> SquareGrid:
        return SquareGrid.of(self.store, self.entry).subset(self.calls != NOT_SCORED)

    @property
    def found(self) -> Ints:
        """The number of each scored square's finding."""
        return self.calls[self.calls != NOT_SCORED].astype(np.int64)

    @property
    def counts(self) -> Ints:
        return np.bincount(self.found, minlength=len(self.findings))

    @property
    def square_mm2(self) -> float:
        """NaN without a scale."""
        patch_um = self.entry.patch_um or np.nan
        if self.entry.kind == "slide" and self.facts["mpp"]:  # the patch was rounded to whole pixels
            patch_um = self.facts["mpp"] * self.store.column(self.entry, "size")[0]
        return (patch_um / SQUARES_PER_SIDE / 1000) ** 2

    def runs(self) -> Ints:
        """Left, top, right, bottom and finding of each row of like squares, in whole pixels."""
        squares = self.scored
        corners = (squares.x, squares.y, squares.x + squares.side, squares.y + squares.side)
        boxes = np.column_stack([*np.rint(corners).astype(np.int64), self.found])
        boxes = boxes[np.lexsort((boxes[:, 0], boxes[:, 1]))]
        left, top, right, _, finding = boxes.T
        begins, ends = np.ones((2, len(boxes)), bool)
        begins[1:] = ends[:-1] = (left[1:] != right[:-1]) | (top[1:] != top[:-1]) | (finding[1:] != finding[:-1])
        runs = boxes[begins]
        runs[:, 2] = right[ends]
        return runs


def share_tables(images: Sequence[MappedImage]) -> dict[str, pd.DataFrame]:
    """By slide and by case. A case's slides count by their area."""
    cases, slides = [image.entry.case for image in images], [image.entry.name for image in images]
    index = pd.MultiIndex.from_arrays([cases, slides], names=["case", "slide"])
    counts = pd.DataFrame([image.counts for image in images], index, list(images[0].findings))
    areas = counts.mul([image.square_mm2 for image in images], axis=0)
    by_case = (table.groupby("case").sum(min_count=1) for table in (counts, areas))
    return {"slides": _shares_and_areas(counts, areas), "cases": _shares_and_areas(*by_case)}


def _shares_and_areas(counts: pd.DataFrame, areas: pd.DataFrame) -> pd.DataFrame:
    shares = counts.div(counts.sum(axis=1), axis=0)
    return pd.concat([shares.add_suffix("_share"), areas.add_suffix("_mm2")], axis=1).round(6).reset_index()


def finding_colours(findings: Sequence[str]) -> list[str]:
    return [OTHER_COLOUR if canonical_name(name) == OTHER else PALETTE[number] for number, name in enumerate(findings)]


def write_maps(publisher: Publisher, images: Sequence[MappedImage], caveat_keys: Sequence[str]) -> list[Path]:
    """Stage every slide's files, and return the figures. Ready-made patches get none."""
    slides = [image for image in images if image.entry.kind == "slide"]
    if not slides:
        return []
    folder, findings = publisher.stage / OVERLAYS_DIR, slides[0].findings
    figures = [folder / fit_file_name(slide.entry.name, ".png") for slide in slides]
    with publisher.reporter.track(f"Drawing {pluralise(len(slides), 'map')}") as update:
        for done, (slide, figure) in enumerate(zip(slides, figures, strict=True)):
            update(done, len(slides))
            _write_figure(figure, slide, caveat_keys)
            _write_geojson(folder, slide)
    described = [
        (slide, {"caveat": slide.caveat, "amounts": _amounts(slide), "patches": slide.runs().tolist()})
        for slide in slides
    ]
    legend = [
        {"name": name, "colour": colour} for name, colour in zip(findings, finding_colours(findings), strict=True)
    ]
    write_viewer_index(publisher, described, CaseCoverage(slides[0].store), caveat_keys, findings=legend)
    return figures


def _amounts(slide: MappedImage) -> list[str]:
    """Of each finding, as in `12.5%, 3.10 mm²`."""
    counts, each = slide.counts, slide.square_mm2
    shares = [f"{count / max(1, counts.sum()):.1%}" for count in counts]
    if np.isnan(each):
        return shares
    return [f"{share}, {count * each:.2f} mm²" for share, count in zip(shares, counts, strict=True)]


def _rgb(colour: str) -> list[int]:
    return list(bytes.fromhex(colour.removeprefix("#")))


def _write_figure(path: Path, slide: MappedImage, caveat_keys: Sequence[str]) -> None:
    colours, runs = finding_colours(slide.findings), slide.runs()
    picture = np.zeros((*slide.overview().size[::-1], 4), np.uint8)
    opaque = [[*_rgb(colour), 255] for colour in colours]
    edges = np.rint(runs[:, :4] / slide.facts["overview_downsample"]).astype(int)
    for (left, top, right, bottom), finding in zip(edges, runs[:, 4], strict=True):
        picture[top:bottom, left:right] = opaque[finding]
    figure, (axes,) = plot_slide_with_maps(slide, [picture])
    swatches = [Patch(color=colour, alpha=MAP_OPACITY) for colour in colours]
    labels = [f"{shorten_label(name)}\n{amount}" for name, amount in zip(slide.findings, _amounts(slide), strict=True)]
    axes.legend(swatches, labels, loc="upper left", bbox_to_anchor=(1, 1), frameon=False, ncols=1 + len(labels) // 11)
    set_title(figure, f"{slide.entry.name}: case {slide.entry.case}", slide.caveat)
    save_overlay_figure(figure, path, slide, caveat_keys)


def _write_geojson(folder: Path, slide: MappedImage) -> None:
    """An annotation for each finding, so that the file can be corrected and given back as outlines."""
    runs, colours = slide.runs(), finding_colours(slide.findings)
    for path, corner, in_scene in split_by_scene(folder, slide, shapely.box(*runs[:, :4].T)):
        features = []
        for number in np.unique(runs[in_scene, 4]):
            boxes = runs[in_scene & (runs[:, 4] == number), :4] - np.tile(corner, 2)
            shape = shapely.union_all(shapely.box(*boxes.T)).simplify(0)
            features.append(_annotation(shape, slide.findings[number], colours[number]))
        write_json(path, {"type": "FeatureCollection", "features": features}, indent=None)


def _annotation(shape: shapely.Geometry, finding: str, colour: str) -> dict[str, Any]:
    return {
        "type": "Feature",
        "geometry": shapely.geometry.mapping(shape),
        "properties": {"objectType": "annotation", "classification": {"name": finding, "color": _rgb(colour)}},
    }
