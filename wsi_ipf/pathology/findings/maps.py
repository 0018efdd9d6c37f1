"""Maps of findings: the tables of their shares, and each slide's figure, GeoJSON for QuPath and entry in the viewer."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import shapely
from matplotlib.patches import Patch

from wsi_ipf.core.arrays import Floats, Ints, Pixels
from wsi_ipf.core.files import fit_file_name, write_json
from wsi_ipf.core.names import canonical_name, join_names
from wsi_ipf.core.progress import pluralise
from wsi_ipf.experiment.plots import set_title, shorten_label
from wsi_ipf.experiment.publisher import Publisher
from wsi_ipf.experiment.results import OVERLAYS_DIR
from wsi_ipf.pathology.findings.model import OTHER
from wsi_ipf.pathology.overlay.exports import split_by_scene
from wsi_ipf.pathology.overlay.figures import MAP_OPACITY, plot_slide_with_maps, save_overlay_figure
from wsi_ipf.pathology.overlay.index import write_viewer_index
from wsi_ipf.pathology.overlay.scores import StoredSlide
from wsi_ipf.pathology.report.page import overlays_by_case
from wsi_ipf.pathology.squares.classifier import NOT_SCORED, SquareLabels
from wsi_ipf.pathology.squares.grid import SquareGrid
from wsi_ipf.pathology.store.cases import CaseCoverage
from wsi_ipf.pathology.store.quality import quality_page_link

# Okabe and Ito's colours, which differ under every common kind of colour blindness, and then Paul Tol's.
PALETTE = (
    *("#d55e00", "#0072b2", "#f0e442", "#009e73", "#cc79a7", "#56b4e9", "#e69f00", "#332288", "#882255", "#999933"),
    *("#44aa99", "#663333", "#bbcc33", "#aa4499", "#225555", "#ee8866", "#77aadd", "#117733", "#ffaabb", "#222222"),
)
OTHER_COLOUR = "#a9b8c4"
NOT_MEASURABLE = "not measurable"
NOT_MEASURABLE_COLUMN = "not_measurable"  # it is there only if some share is empty


@dataclass(frozen=True)
class MappedImage(StoredSlide):
    """An image with the predicted finding of each square.

    Attributes:
        findings: The names of the findings, in the order of their indices.
        labels: The label of each cell of the image's map, patch by patch and then row by row.
        unlearned: The findings that the image's model saw no example of. They have no share, not one of 0.
        warning: Why else the image's shares are not to be taken at their word, if at all.
    """

    findings: Sequence[str]
    labels: SquareLabels
    unlearned: Sequence[str] = ()
    warning: str = ""

    @property
    def caveat(self) -> str:
        """The warnings that are shown with the image's map."""
        if not self.unlearned:
            return self.warning
        unlearned = (
            f"Not measurable here: {join_names(self.unlearned)}, which this map's model saw no example of. "
            "Any such tissue is counted under the other findings."
        )
        return f"{self.warning} {unlearned}".strip()

    @property
    def per_side(self) -> int:
        """The number of labels along a patch's side."""
        return math.isqrt(len(self.labels) // self.entry.count)

    @property
    def tissue(self) -> SquareGrid:
        """The squares that are tissue, and so have a finding."""
        return SquareGrid.from_entry(self.store, self.entry, self.per_side).subset(self.labels != NOT_SCORED)

    @property
    def tissue_labels(self) -> Ints:
        """The index of each tissue square's finding."""
        return self.labels[self.labels != NOT_SCORED].astype(np.int64)

    @property
    def counts(self) -> Floats:
        """The number of squares of each finding, or NaN for one that is unlearned."""
        counts = np.bincount(self.tissue_labels, minlength=len(self.findings))
        return np.where([name in self.unlearned for name in self.findings], np.nan, counts)

    @property
    def square_mm2(self) -> float:
        """The area of one square, or NaN if the image has no scale."""
        patch_um = self.entry.patch_um or np.nan
        if self.entry.kind == "slide" and self.facts["mpp"]:  # the patch was rounded to whole pixels
            patch_um = self.facts["mpp"] * self.store.column(self.entry, "size")[0]
        return (patch_um / self.per_side / 1000) ** 2

    def runs(self) -> Ints:
        """Return each horizontal run of squares of one finding, as left, top, right, bottom (pixels) and finding."""
        squares = self.tissue
        edges = (squares.x, squares.y, squares.x + squares.side, squares.y + squares.side)
        boxes = np.column_stack([*np.rint(edges).astype(np.int64), self.tissue_labels])
        reading_order = np.lexsort((boxes[:, 0], boxes[:, 1]))
        boxes = boxes[reading_order]
        left, top, right, _, finding = boxes.T
        is_break = (left[1:] != right[:-1]) | (top[1:] != top[:-1]) | (finding[1:] != finding[:-1])
        starts_run = np.ones(len(boxes), bool)
        starts_run[1:] = is_break
        ends_run = np.ones(len(boxes), bool)
        ends_run[:-1] = is_break
        runs = boxes[starts_run]
        runs[:, 2] = right[ends_run]
        return runs


def share_tables(images: Sequence[MappedImage]) -> dict[str, pd.DataFrame]:
    """Return the tables `slides` and `cases` of each finding's share and area. A case's slides count by their area."""
    cases = [image.entry.case for image in images]
    slides = [image.entry.name for image in images]
    index = pd.MultiIndex.from_arrays([cases, slides], names=["case", "slide"])
    counts = pd.DataFrame([image.counts for image in images], index=index, columns=list(images[0].findings))
    areas = counts.mul([image.square_mm2 for image in images], axis=0)
    case_counts = counts.groupby("case").sum(min_count=1)
    case_areas = areas.groupby("case").sum(min_count=1)
    return {"slides": _share_table(counts, areas), "cases": _share_table(case_counts, case_areas)}


def _share_table(counts: pd.DataFrame, areas: pd.DataFrame) -> pd.DataFrame:
    """Return a table with the columns `FINDING_share` and `FINDING_mm2`, and one that says why any are empty."""
    shares = counts.div(counts.sum(axis=1), axis=0)
    table = pd.concat([shares.add_suffix("_share"), areas.add_suffix("_mm2")], axis=1)
    unlearned = ["; ".join(counts.columns[is_missing]) for is_missing in counts.isna().to_numpy()]
    if any(unlearned):
        table[NOT_MEASURABLE_COLUMN] = unlearned
    return table.round(6).reset_index()


def finding_colours(findings: Sequence[str]) -> list[str]:
    """Return each finding's colour, as `#rrggbb`."""
    return [OTHER_COLOUR if canonical_name(name) == OTHER else PALETTE[index] for index, name in enumerate(findings)]


def write_maps_for_report(
    publisher: Publisher, images: Sequence[MappedImage], cases: pd.DataFrame, caveat_keys: Sequence[str]
) -> dict[str, Any]:
    """Stage the maps, and return the values with which findings_parts.html shows them and the table of `cases`."""
    store = images[0].store
    figure_paths = _write_maps(publisher, images, caveat_keys)
    overlays = overlays_by_case(store.view(), figure_paths, cases["case"])
    return {
        "findings": images[0].findings,
        "colours": finding_colours(images[0].findings),
        "cases": cases.astype(object).where(cases.notna(), None).to_dict("records"),
        "unlearned": {image.entry.case: image.unlearned for image in images},
        "coverage": CaseCoverage(store),
        "quality": quality_page_link(store, publisher.folder),
        "overlays": overlays,
        "figures": {slide: figure for by_slide in overlays.values() for slide, figure in by_slide.items()},
    }


def _write_maps(publisher: Publisher, images: Sequence[MappedImage], caveat_keys: Sequence[str]) -> list[Path]:
    """Stage each slide's figure and GeoJSON, and the viewer's index.

    Args:
        publisher: The publisher whose stage gets the files.
        images: The mapped images. Ready-made patches among them get no files.
        caveat_keys: The caveats that every map shows.

    Returns:
        The paths of the figures.
    """
    slides = [image for image in images if image.entry.kind == "slide"]
    if not slides:
        return []
    folder = publisher.stage / OVERLAYS_DIR
    figure_paths = [folder / fit_file_name(slide.entry.name, ".png") for slide in slides]
    with publisher.reporter.track(f"Drawing {pluralise(len(slides), 'map')}") as progress:
        for done, (slide, path) in enumerate(zip(slides, figure_paths, strict=True)):
            progress(done, len(slides))
            _write_figure(path, slide, caveat_keys)
            _write_geojson(folder, slide)
    viewer_entries = [
        (slide, {"caveat": slide.caveat, "amounts": _format_amounts(slide), "patches": slide.runs().tolist()})
        for slide in slides
    ]
    findings = slides[0].findings
    colours = finding_colours(findings)
    legend = [{"name": name, "colour": colour} for name, colour in zip(findings, colours, strict=True)]
    write_viewer_index(publisher, viewer_entries, CaseCoverage(slides[0].store), caveat_keys, findings=legend)
    return figure_paths


def _write_figure(path: Path, slide: MappedImage, caveat_keys: Sequence[str]) -> None:
    """Write the slide's overview with its map and a legend."""
    colours = finding_colours(slide.findings)
    figure, (axes,) = plot_slide_with_maps(slide, [_render_map(slide, colours)])
    swatches = [Patch(color=colour, alpha=MAP_OPACITY) for colour in colours]
    amounts = _format_amounts(slide)
    labels = [f"{shorten_label(name)}\n{amount}" for name, amount in zip(slide.findings, amounts, strict=True)]
    axes.legend(swatches, labels, loc="upper left", bbox_to_anchor=(1, 1), frameon=False, ncols=1 + len(labels) // 11)
    set_title(figure, f"{slide.entry.name}: case {slide.entry.case}", slide.caveat)
    save_overlay_figure(figure, path, slide, caveat_keys)


def _render_map(slide: MappedImage, colours: Sequence[str]) -> Pixels:
    """Return the map as an RGBA image of the overview's size, which is transparent off the tissue."""
    width, height = slide.overview().size
    image = np.zeros((height, width, 4), np.uint8)
    rgba = [[*_hex_to_rgb(colour), 255] for colour in colours]
    runs = slide.runs()
    boxes = np.rint(runs[:, :4] / slide.facts["overview_downsample"]).astype(int)
    for (left, top, right, bottom), finding in zip(boxes, runs[:, 4], strict=True):
        image[top:bottom, left:right] = rgba[finding]
    return image


def _write_geojson(folder: Path, slide: MappedImage) -> None:
    """Write an annotation for each finding, so that the file can be corrected and given back as outlines."""
    colours = finding_colours(slide.findings)
    runs = slide.runs()
    boxes = runs[:, :4]
    labels = runs[:, 4]
    for path, scene_origin, in_scene in split_by_scene(folder, slide, shapely.box(*boxes.T)):
        annotations = []
        for finding in np.unique(labels[in_scene]):
            scene_boxes = boxes[in_scene & (labels == finding)] - np.tile(scene_origin, 2)
            shape = shapely.union_all(shapely.box(*scene_boxes.T)).simplify(0)
            annotations.append(_qupath_annotation(shape, slide.findings[finding], colours[finding]))
        write_json(path, {"type": "FeatureCollection", "features": annotations}, indent=None)


def _qupath_annotation(shape: shapely.Geometry, finding: str, colour: str) -> dict[str, Any]:
    return {
        "type": "Feature",
        "geometry": shapely.geometry.mapping(shape),
        "properties": {"objectType": "annotation", "classification": {"name": finding, "color": _hex_to_rgb(colour)}},
    }


def _format_amounts(slide: MappedImage) -> list[str]:
    """Return each finding's share and, if the slide has a scale, its area, as in `12.5%, 3.10 mm²`."""
    counts = slide.counts
    total = max(1, np.nansum(counts))
    square_mm2 = slide.square_mm2
    amounts = []
    for count in counts:
        area = "" if np.isnan(square_mm2) else f", {count * square_mm2:.2f} mm²"
        amounts.append(NOT_MEASURABLE if np.isnan(count) else f"{count / total:.1%}{area}")
    return amounts


def _hex_to_rgb(colour: str) -> list[int]:
    return list(bytes.fromhex(colour.removeprefix("#")))
