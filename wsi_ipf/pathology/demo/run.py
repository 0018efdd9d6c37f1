"""Drawing a cohort and running a study on it."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from classify.metrics import auc
from wsi_ipf.core.digests import digest
from wsi_ipf.core.progress import SILENT, Reporter
from wsi_ipf.core.tables import write_csv
from wsi_ipf.core.threads import Workers
from wsi_ipf.experiment.backbones import find_backbone
from wsi_ipf.experiment.hub import WeightsError
from wsi_ipf.experiment.results import Results
from wsi_ipf.pathology.demo.drawing import FIBROSIS, MPP, draw_lung, write_svs
from wsi_ipf.pathology.demo.findings import OUTLINED, show_findings, write_outlines
from wsi_ipf.pathology.study.recipe import StudyRecipe
from wsi_ipf.pathology.study.run import NAMES, run_study
from wsi_ipf.pathology.synthesis.generators import pretrained_networks
from wsi_ipf.workflow.artifacts import write_manifest
from wsi_ipf.workflow.folders import building, claimed, is_finished

CASES_PER_LABEL = 8
SLIDES = "slides"
TRUTH_DOWNSAMPLE = 16
DRAWING_VERSION = 2
# To keep to a few minutes, it has fewer folds and lighter classifiers than the quick preset.
SETTINGS: dict[str, Any] = {
    "folds": 3,
    "synthetic_per_class": 128,
    "pretrain": {"epochs": 1},
    "finetune": {"epochs": 0.5, "batch": 16},
    "findings": {"input_px": 128},
    "drawn": True,
}


def run_demo(output: Path | str = "demo", *, reporter: Reporter = SILENT) -> Results:
    """Draw lung-like slides into `output/slides`, run a quick study on them, and map their findings."""
    output, recipe, pretrained = Path(output), StudyRecipe.load("quick", None), True
    with claimed(output, "study", (SLIDES, *NAMES)):
        table = draw_cohort(output / SLIDES, CASES_PER_LABEL, reporter)
    try:
        find_backbone(recipe.backbones[0], recipe.input_px)
        pretrained_networks(recipe)
    except WeightsError:
        reporter.say(
            "ImageNet weights could not be had, so the demo goes on from random weights. A study would stop here."
        )
        pretrained = False
    settings = {"preset": "quick", "pretrained": pretrained, "backbones": recipe.backbones, **SETTINGS}
    results = run_study(table, output, arms=[*recipe.arms, "findings"], reporter=reporter, **settings)
    show_findings(table, output, settings, reporter)
    fibrotic, spared, area = fibrosis_scores(results.patches[results.patches["arm"] == "gan"], output / SLIDES)
    reporter.say(
        f"Within the drawn IPF slides, the overlays average {fibrotic:.2f} on fibrosis and {spared:.2f} on spared lung "
        f"(AUC {area:.2f})."
    )
    return results


def draw_cohort(folder: Path | str, per_label: int, reporter: Reporter = SILENT) -> Path:
    """Write the slides, a mask of each one's fibrosis, outlines of the first few, and their table, which it returns."""
    folder, key = Path(folder), digest("drawn", DRAWING_VERSION, per_label)
    rows = [
        (f"{number + 1:02d}", "non-IPF" if number % 2 else "IPF", f"drawn-{number + 1:02d}.svs", _outlines(number))
        for number in range(2 * per_label)
    ]
    if not is_finished(folder, key):
        with (
            building(folder, key) as partial,
            Workers(2) as workers,
            reporter.working(f"Drawing {len(rows)} slides") as update,
        ):

            def draw(row: tuple[str, str, str, str]) -> None:
                case, label, name, outlines = row
                pixels, findings = draw_lung(label == "IPF", int(case))
                write_svs(partial / name, pixels, MPP)
                fibrosis = findings[FIBROSIS][::TRUTH_DOWNSAMPLE, ::TRUTH_DOWNSAMPLE]
                Image.fromarray(fibrosis).save(_truth(partial, Path(name).stem))
                if outlines:
                    write_outlines(partial / outlines, findings)

            for done, _ in enumerate(workers.stream(draw, rows), 1):
                update(done, len(rows))
            write_csv(partial / "cohort.csv", ("case", "label", "path", "findings"), rows)
            write_manifest(partial, "drawn cohort", key)
    return folder / "cohort.csv"


def _outlines(number: int) -> str:
    return f"drawn-{number + 1:02d}.geojson" if number < OUTLINED else ""


def _truth(folder: Path, slide: str) -> Path:
    return folder / f"{slide}.fibrosis.png"


def fibrosis_scores(patches: pd.DataFrame, slides: Path) -> tuple[float, float, float | None]:
    """Within IPF slides: the mean score of patches that are mostly fibrosis, that of the rest, and the AUC."""
    fibrotic, scores = [], []
    for slide, rows in patches[patches["label"] == "IPF"].groupby("slide"):
        with Image.open(_truth(slides, slide)) as image:
            truth = np.asarray(image)
        for x, y, size in (rows[["x", "y", "size"]] // TRUTH_DOWNSAMPLE).itertuples(index=False):
            fibrotic.append(truth[y : y + size, x : x + size].mean() >= 0.5)
        scores += list(rows["probability"])
    mostly, values = np.array(fibrotic), np.array(scores)
    return float(values[mostly].mean()), float(values[~mostly].mean()), auc(mostly, values)
