"""The commands for a single classifier: `train`, `evaluate` and `predict`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import wsi_ipf
from wsi_ipf.cli import options
from wsi_ipf.cli.messages import MAX_PRINTED_CASES, caveat_lines, finish_command, print_slide_results, report_line
from wsi_ipf.cli.options import split_commas
from wsi_ipf.core.progress import Terminal, pluralise
from wsi_ipf.experiment.labels import PROBABILITY_COLUMN
from wsi_ipf.experiment.results import CASES_CSV, NOT_SCORED

ModelPath = Annotated[Path, Argument(metavar="MODEL", help="From `train`, or a study's model folder.")]


def train(
    store: options.StorePath,
    output: options.Output,
    pretrain: Annotated[Path | None, Option(metavar="SYNTHETIC", help="A store to pretrain on.")] = None,
    backbone: options.Backbone = None,
    positive: options.Positive = None,
    negative: options.Negative = None,
    classes: options.MulticlassLabels = None,
    exclude: options.Exclude = None,
    preset: options.Preset = None,
    config: options.Config = None,
    seed: options.Seed = None,
) -> None:
    """Train a classifier on a store."""
    wsi_ipf.train(
        store,
        output,
        pretrain_on=pretrain,
        backbone=backbone,
        positive=positive,
        negative=split_commas(negative),
        classes=split_commas(classes),
        exclude=split_commas(exclude),
        preset=preset,
        config=config,
        seed=seed,
        reporter=Terminal(),
    )
    print(f"The model is in {output}")


def evaluate(
    model: ModelPath,
    inputs: options.Inputs,
    output: options.Output,
    negative: options.Negative = None,
    exclude: options.Exclude = None,
    prevalence: options.Prevalence = None,
    different_patients: options.DifferentPatients = False,
    whole_slide: options.WholeSlide = False,
    features: options.Features = None,
    covariates_from: options.CovariatesFrom = None,
    patch_um: options.PatchUm = None,
    patch_px: options.PatchPx = None,
    mpp: options.Mpp = None,
    roi_include: options.RoiInclude = None,
    roi_exclude: options.RoiExclude = None,
    workers: options.WorkerCount = None,
) -> None:
    """Measure a model on labelled cases that did not shape it."""
    results = wsi_ipf.evaluate(
        model,
        inputs,
        output,
        negative=split_commas(negative),
        exclude=split_commas(exclude),
        prevalence=prevalence,
        different_patients=different_patients,
        whole_slide=whole_slide,
        features=features,
        covariates_from=covariates_from or (),
        patch_um=patch_um,
        patch_px=patch_px,
        mpp=mpp,
        roi_include=split_commas(roi_include),
        roi_exclude=split_commas(roi_exclude),
        workers=workers,
        reporter=Terminal(),
    )
    print_slide_results(results)


@options.with_tiling_options
def predict(
    model: ModelPath,
    inputs: options.Inputs,
    output: options.Output,
    whole_slide: options.WholeSlide = False,
    features: options.Features = None,
    covariates_from: options.CovariatesFrom = None,
    overlap: Annotated[
        float, Option(help="Smooth the map with patches that overlap by this share. Scores stay as they are.")
    ] = 0,
    training_store: Annotated[
        str | None,
        Option(
            metavar="STORE",
            help="The store or study that trained the model. The report then shows its most alike patches, "
            "which are other patients' tissue, with their ids and diagnoses.",
        ),
    ] = None,
    workers: options.WorkerCount = None,
    devices: options.Devices = None,
    scheduler: options.Scheduler = None,
    **tiling: Any,
) -> None:
    """Score slides, draw overlays and report why. Slides are tiled as the model's training slides were."""
    results = wsi_ipf.predict(
        model,
        inputs,
        output,
        whole_slide=whole_slide,
        features=features,
        covariates_from=covariates_from or (),
        overlap=overlap,
        training_store=training_store,
        devices=split_commas(devices),
        scheduler=scheduler,
        workers=workers,
        reporter=Terminal(),
        **tiling,
    )
    cases = results.tables["cases"]
    lines = [_format_case(row) for row in cases.head(MAX_PRINTED_CASES).to_dict("records")]
    lines += caveat_lines(results)
    lines.append(f"The table of {pluralise(len(cases), 'case')} is {output / CASES_CSV}")
    lines.append(report_line(output))
    finish_command(output, lines, results.problems)


def _format_case(row: Mapping[str, Any]) -> str:
    """Return the line that `predict` prints for a row of cases.csv."""
    from wsi_ipf.pathology.overlay.scores import case_caveat  # slow to import

    if not row["patches"]:
        return f"{row['case']}: {NOT_SCORED}."
    return (
        f"{row['case']}: {_format_probabilities(row)}, called {row['call']}, "
        f"from {pluralise(row['patches'], 'patch')}. {case_caveat(row)}"
    )


def _format_probabilities(row: Mapping[str, Any]) -> str:
    """Return a case's one probability, or with several classes each probability after its class's name."""
    from wsi_ipf.experiment.pages import format_probability  # slow to import

    texts = []
    for column, probability in row.items():
        if column.startswith(PROBABILITY_COLUMN):
            class_name = column.removeprefix(PROBABILITY_COLUMN).removeprefix("_")
            texts.append(f"{class_name} {format_probability(probability, 3)}".strip())
    return ", ".join(texts)
