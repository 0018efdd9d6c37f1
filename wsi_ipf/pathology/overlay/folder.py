"""A result's folder of overlays."""

from collections.abc import Sequence
from pathlib import Path

from wsi_ipf.core.file_names import file_name
from wsi_ipf.core.progress import counted
from wsi_ipf.experiment.publishing import Publisher
from wsi_ipf.experiment.results import OVERLAYS
from wsi_ipf.pathology.overlay.exports import write_geojson, write_ome_tiffs
from wsi_ipf.pathology.overlay.figures import write_figure
from wsi_ipf.pathology.overlay.index import Described, described_call, described_classes, write_index
from wsi_ipf.pathology.overlay.scored import CELL_COLUMNS, ScoredSlide, colour_scale
from wsi_ipf.pathology.store.coverage import Coverage


def write_overlays(
    publisher: Publisher, slides: Sequence[ScoredSlide], marks: Sequence[str], model: str, coverage: Coverage
) -> list[Path]:
    """Stage every slide's exports. `model` says what scored them, as in `the gan arm`."""
    if not slides:
        return []
    folder, paths = publisher.stage / OVERLAYS, []
    if _scores_cases_whole(slides):
        model += ", which scores a case as a whole and not by the mean of its patches"
    with publisher.reporter.working(f"Drawing {counted(len(slides), 'overlay')}") as update:
        for done, slide in enumerate(slides):
            update(done, len(slides))
            paths += export_slide(folder, slide, marks, model)
    of_run = described_classes(slides[0].classes, model) | {"colours": colour_scale().tolist()}
    write_index(publisher, [(slide, _described(slide)) for slide in slides], coverage, marks, **of_run)
    return paths


def export_slide(folder: Path, slide: ScoredSlide, marks: Sequence[str], model: str) -> list[Path]:
    figure = folder / file_name(slide.entry.name, ".png")
    write_figure(figure, slide, marks, model)
    return [figure, *write_ome_tiffs(folder, slide), *write_geojson(folder, slide)]


def _scores_cases_whole(slides: Sequence[ScoredSlide]) -> bool:
    """Return whether some slide's probability is not the mean of its map, which would pass for a mistake."""
    name = slides[0].classes.positive
    column = slides[0].classes.columns[name]
    return any(abs(slide.probabilities[name] - slide.patches[column].mean()) > 1e-3 for slide in slides)


def _described(slide: ScoredSlide) -> Described:
    return described_call(slide.call) | {
        "of_case": list(slide.case_probabilities.values()),  # like a patch's, in the order of the classes
        "of_slide": list(slide.probabilities.values()),
        "caveat": slide.caveat,
        "evaluated": len(slide.patches),  # they come first
        "patches": slide.mapped[[*CELL_COLUMNS, *slide.classes.columns.values()]].to_numpy(object).tolist(),
    }
