"""The `demo` command: draw a cohort, study the default model on it, and show synthetic patches and findings."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from classify.metrics import roc_auc
from wsi_ipf.core.progress import SILENT, Reporter
from wsi_ipf.experiment.backbones import find_backbone
from wsi_ipf.experiment.hub import WeightsError
from wsi_ipf.experiment.publisher import STORE_DIR
from wsi_ipf.experiment.results import OVERLAYS_DIR, REPORT_HTML, Results
from wsi_ipf.pathology.cohort.table import read_cohort, write_cohort
from wsi_ipf.pathology.demo.slides import MASK_DOWNSAMPLE, draw_cohort, fibrosis_mask_path
from wsi_ipf.pathology.findings.discover import PAGE, discover_findings
from wsi_ipf.pathology.findings.study import study_findings
from wsi_ipf.pathology.overlay.index import read_viewer_index
from wsi_ipf.pathology.overlay.maps import read_probabilities, resample_map
from wsi_ipf.pathology.slides.base import Box
from wsi_ipf.pathology.store import Store, View
from wsi_ipf.pathology.study.recipe import StudyRecipe
from wsi_ipf.pathology.study.run import RESERVED_NAMES, run_study
from wsi_ipf.pathology.synthesis.audit.pictures import write_contact_sheet
from wsi_ipf.pathology.synthesis.sampling import sample
from wsi_ipf.pathology.synthesis.training import find_critic_networks, train_generator
from wsi_ipf.workflow.folders import claim_folder

CASES_PER_LABEL = 6
SLIDES_DIR = "slides"
# The default model. To keep to a few minutes, it sees each patch in one orientation, and at three quarters the size.
STUDY_SETTINGS: dict[str, Any] = {"arms": ["frozen", "colour"], "folds": 3, "views": 1, "input_px": 168, "drawn": True}
# For the generator and the findings.
QUICK_SETTINGS: dict[str, Any] = {"preset": "quick", "folds": 3, "findings": {"input_px": 128}, "drawn": True}

GENERATOR_DIR = "generator"
SYNTHETIC_DIR = "synthetic"
SYNTHETIC_PICTURE = "synthetic.png"
SYNTHETIC_PER_LABEL = 64
FINDINGS_DIR = "findings"
CLUSTERS_DIR = "clusters"
FINDINGS_TABLE = "findings.csv"
MAPPED_SLIDES = 7  # the last has no outlines


def run_demo(output: Path | str = "demo", *, reporter: Reporter = SILENT) -> Results:
    """Draw lung-like slides, study the default model on them, generate synthetic patches, and map findings.

    If pretrained weights cannot be had, the demo goes on from random weights, and says so.

    Args:
        output: The study's folder. It also gets the drawn `slides`, a `generator` with its `synthetic` patches, and
            the slides' `findings` and `clusters`.
        reporter: Receives progress and messages for the user.

    Returns:
        The study's results.

    Raises:
        InputError: If `output` holds something else.
    """
    output = Path(output)
    with claim_folder(output, "study", (SLIDES_DIR, SYNTHETIC_PICTURE, *RESERVED_NAMES)):
        table = draw_cohort(output / SLIDES_DIR, CASES_PER_LABEL, reporter)
    pretrained = _has_weights()
    if not pretrained:
        reporter.say(
            "Pretrained weights could not be had, so the demo goes on from random weights. A study would stop here."
        )
    results = run_study(table, output, reporter=reporter, pretrained=pretrained, **STUDY_SETTINGS)
    reporter.say(f"The report is ready to read, while the demo goes on: {output / REPORT_HTML}")

    quick_settings = QUICK_SETTINGS | {"pretrained": pretrained}
    run_generator_demo(output, quick_settings, reporter)
    run_findings_demo(table, output, quick_settings, reporter)
    reporter.say(f"Synthetic patches from a short trial are shown beside real ones in {output / SYNTHETIC_PICTURE}")
    fibrotic, spared, auc = fibrosis_scores(output)
    reporter.say(
        f"Within the drawn IPF slides, the maps in {output / OVERLAYS_DIR} average {fibrotic:.2f} on fibrosis and "
        f"{spared:.2f} on spared lung (AUC by pixel {auc:.2f})."
    )
    return results


def _has_weights() -> bool:
    """Return whether all the demo's pretrained networks are at hand, or could be downloaded."""
    quick = StudyRecipe.load("quick", None)
    try:
        for recipe in (StudyRecipe.load(None, None, **STUDY_SETTINGS), quick):
            find_backbone(recipe.backbones[0], recipe.input_px)
        find_critic_networks(quick)
    except WeightsError:
        return False
    return True


def fibrosis_scores(output: Path) -> tuple[float, float, float | None]:
    """Return the mean of the demo's maps on the IPF slides' fibrosis and spared lung, and the AUC between them."""
    fibrotic = []
    scores = []
    for slide in read_viewer_index(output)["slides"]:
        if slide["label"] != "IPF":
            continue
        with Image.open(fibrosis_mask_path(output / SLIDES_DIR, slide["name"])) as image:
            mask = np.asarray(image)
        (probabilities,) = read_probabilities(output / OVERLAYS_DIR / slide["map"]["file"])
        extent = Box(0, 0, mask.shape[1] * MASK_DOWNSAMPLE, mask.shape[0] * MASK_DOWNSAMPLE)
        on_mask = resample_map(probabilities, slide["map"]["downsample"], extent, mask.shape)
        fibrotic.append(mask[~np.isnan(on_mask)])
        scores.append(on_mask[~np.isnan(on_mask)])
    is_fibrotic = np.concatenate(fibrotic)
    values = np.concatenate(scores)
    return float(values[is_fibrotic].mean()), float(values[~is_fibrotic].mean()), roc_auc(is_fibrotic, values)


def run_generator_demo(output: Path, settings: dict[str, Any], reporter: Reporter) -> None:
    """Run `gan train` and `gan sample` on the study's store, and draw the synthetic patches under real ones."""
    generator = train_generator(output / STORE_DIR, output / GENERATOR_DIR, reporter=reporter, **settings)
    synthetic = sample(generator.path, output / SYNTHETIC_DIR, SYNTHETIC_PER_LABEL, reporter=reporter).view()
    real = Store.open(output / STORE_DIR).view()
    rows = {
        label: {"real": _with_label(real, label), "synthetic": _with_label(synthetic, label)}
        for label in sorted({entry.label for entry in real.entries})
    }
    write_contact_sheet(output / SYNTHETIC_PICTURE, rows, synthetic.size)


def _with_label(view: View, label: str) -> View:
    return view.where(lambda entry: entry.label == label)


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
