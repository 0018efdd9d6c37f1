"""train, evaluate and predict."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import wsi_ipf
from wsi_ipf.cli import options
from wsi_ipf.cli.options import listed
from wsi_ipf.cli.summary import caveats, conclude, summarise_slides
from wsi_ipf.core.progress import Terminal, counted
from wsi_ipf.experiment.labels import PROBABILITY
from wsi_ipf.experiment.results import NOT_SCORED, REPORT

Model = Annotated[Path, Argument(metavar="MODEL", help="From `train`, or a study's model folder.")]
MAX_PRINTED = 30


def train(
    store: options.StorePath,
    output: options.Output,
    pretrain: Annotated[Path | None, Option(metavar="SYNTHETIC", help="A store to pretrain on.")] = None,
    backbone: Annotated[str | None, Option(help="A timm name, an hf-hub: name or a file of weights.")] = None,
    positive: options.Positive = None,
    negative: options.Negative = None,
    classes: options.SeveralClasses = None,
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
        negative=listed(negative),
        classes=listed(classes),
        exclude=listed(exclude),
        preset=preset,
        config=config,
        seed=seed,
        reporter=Terminal(),
    )
    print(f"The model is in {output}")


def evaluate(
    model: Model,
    inputs: options.Inputs,
    output: options.Output,
    negative: options.Negative = None,
    exclude: options.Exclude = None,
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
    summarise_slides(
        wsi_ipf.evaluate(
            model,
            inputs,
            output,
            negative=listed(negative),
            exclude=listed(exclude),
            different_patients=different_patients,
            whole_slide=whole_slide,
            features=features,
            covariates_from=covariates_from or (),
            patch_um=patch_um,
            patch_px=patch_px,
            mpp=mpp,
            roi_include=listed(roi_include),
            roi_exclude=listed(roi_exclude),
            workers=workers,
            reporter=Terminal(),
        )
    )


@options.with_tiling
def predict(
    model: Model,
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
        devices=listed(devices),
        scheduler=scheduler,
        workers=workers,
        reporter=Terminal(),
        **tiling,
    )
    from wsi_ipf.pathology.overlay.scored import caveat

    cases = results.tables["cases"]
    lines = [
        f"{row['case']}: {_probabilities(row)}, called {row['call']}, "
        f"from {counted(row['patches'], 'patch')}. {caveat(row)}"
        if row["patches"]
        else f"{row['case']}: {NOT_SCORED}."
        for row in cases.head(MAX_PRINTED).to_dict("records")
    ]
    place = f"The table of {counted(len(cases), 'case')} is {output / 'cases.csv'}"
    conclude(output, [*lines, *caveats(results), place, f"The report is {output / REPORT}"], results.failures)


def _probabilities(case: Mapping[str, Any]) -> str:
    """One bare figure, or with several classes each after its name."""
    from wsi_ipf.experiment.pages import probability_text

    found = {name.removeprefix(PROBABILITY)[1:]: value for name, value in case.items() if name.startswith(PROBABILITY)}
    return ", ".join(f"{name} {probability_text(value, 3)}".strip() for name, value in found.items())
