"""The `demo` command: draw a cohort, run a study on it, and map its findings."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from classify.metrics import roc_auc
from wsi_ipf.core.progress import SILENT, Reporter
from wsi_ipf.experiment.backbones import find_backbone
from wsi_ipf.experiment.hub import WeightsError
from wsi_ipf.experiment.publisher import STORE_DIR
from wsi_ipf.experiment.results import REPORT_HTML, Results
from wsi_ipf.pathology.cohort.table import read_cohort, write_cohort
from wsi_ipf.pathology.demo.slides import MASK_DOWNSAMPLE, draw_cohort, fibrosis_mask_path
from wsi_ipf.pathology.findings.discover import PAGE, discover_findings
from wsi_ipf.pathology.findings.study import study_findings
from wsi_ipf.pathology.study.recipe import StudyRecipe
from wsi_ipf.pathology.study.run import RESERVED_NAMES, run_study
from wsi_ipf.pathology.synthesis.training import find_critic_networks
from wsi_ipf.workflow.folders import claim_folder

CASES_PER_LABEL = 8
SLIDES_DIR = "slides"
# To keep to a few minutes, it has fewer folds and lighter classifiers than the quick preset.
SETTINGS: dict[str, Any] = {
    "folds": 3,
    "synthetic_per_class": 128,
    "pretrain": {"epochs": 1},
    "finetune": {"epochs": 0.5, "batch": 16},
    "findings": {"input_px": 128},
    "drawn": True,
}

FINDINGS_DIR = "findings"
CLUSTERS_DIR = "clusters"
FINDINGS_TABLE = "findings.csv"
MAPPED_SLIDES = 7  # the last has no outlines


def run_demo(output: Path | str = "demo", *, reporter: Reporter = SILENT) -> Results:
    """Draw lung-like slides, run a quick study on them, and map their findings.

    If ImageNet weights cannot be had, the demo goes on from random weights, and says so.

    Args:
        output: The study's folder. It also gets the drawn `slides`, their `findings` and their `clusters`.
        reporter: Receives progress and messages for the user.

    Returns:
        The study's results.

    Raises:
        InputError: If `output` holds something else.
    """
    output = Path(output)
    recipe = StudyRecipe.load("quick", None)
    with claim_folder(output, "study", (SLIDES_DIR, *RESERVED_NAMES)):
        table = draw_cohort(output / SLIDES_DIR, CASES_PER_LABEL, reporter)
    pretrained = True
    try:
        find_backbone(recipe.backbones[0], recipe.input_px)
        find_critic_networks(recipe)
    except WeightsError:
        reporter.say(
            "ImageNet weights could not be had, so the demo goes on from random weights. A study would stop here."
        )
        pretrained = False
    settings = {"preset": "quick", "pretrained": pretrained, "backbones": recipe.backbones, **SETTINGS}
    results = run_study(table, output, arms=[*recipe.arms, "findings"], reporter=reporter, **settings)
    run_findings_demo(table, output, settings, reporter)
    fibrotic, spared, auc = fibrosis_scores(results.patches[results.patches["arm"] == "gan"], output / SLIDES_DIR)
    reporter.say(
        f"Within the drawn IPF slides, the overlays average {fibrotic:.2f} on fibrosis and {spared:.2f} on spared lung "
        f"(AUC {auc:.2f})."
    )
    return results


def fibrosis_scores(patches: pd.DataFrame, slides: Path) -> tuple[float, float, float | None]:
    """Return the mean score on fibrosis, the mean score on spared lung, and the AUC between them.

    Only the IPF slides count, and a patch is fibrotic if at least half of it is in the mask that lies in `slides`.
    """
    fibrotic = []
    scores = []
    for slide, rows in patches[patches["label"] == "IPF"].groupby("slide"):
        with Image.open(fibrosis_mask_path(slides, slide)) as image:
            mask = np.asarray(image)
        for x, y, size in (rows[["x", "y", "size"]] // MASK_DOWNSAMPLE).itertuples(index=False):
            fibrotic.append(mask[y : y + size, x : x + size].mean() >= 0.5)
        scores += list(rows["probability"])
    is_fibrotic = np.array(fibrotic)
    values = np.array(scores)
    return float(values[is_fibrotic].mean()), float(values[~is_fibrotic].mean()), roc_auc(is_fibrotic, values)


def run_findings_demo(cohort: Path, output: Path, settings: dict[str, Any], reporter: Reporter) -> None:
    """Run `findings study` and `findings discover` on the cohort's first few slides."""
    rows, _ = read_cohort(cohort)
    table = cohort.with_name(FINDINGS_TABLE)
    write_cohort(table, rows[:MAPPED_SLIDES])
    mapped = study_findings(table, output / FINDINGS_DIR, reporter=reporter, **settings)
    discover_findings(
        output / FINDINGS_DIR / STORE_DIR, output / CLUSTERS_DIR, clusters=8, reporter=reporter, **settings
    )
    assert mapped.metrics
    reporter.say(f"Findings: {mapped.metrics['finding'][0]} The maps are in {mapped.path / REPORT_HTML}")
    reporter.say(f"Clusters that were found without outlines are in {output / CLUSTERS_DIR / PAGE}")
