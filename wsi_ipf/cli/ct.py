"""ct and its commands."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from wsi_ipf import ct
from wsi_ipf.cli import options
from wsi_ipf.cli.messages import print_results, raise_on_failures
from wsi_ipf.cli.options import split_commas
from wsi_ipf.core.progress import Terminal, pluralise
from wsi_ipf.ct.quality_flags import QUALITY_FLAGS, format_quality_warnings

app = Typer(help="Chest CT: lungs, tissue patterns, ILA probability and nodules.", no_args_is_help=True)

ScanPath = Annotated[Path, Argument(metavar="SCAN", help="A DICOM folder or file, or NIfTI, NRRD or MetaImage.")]
ScanPaths = Annotated[list[Path], Argument(metavar="TABLE|SCAN...", help="Scans, or one table of them.")]
ScanTablePath = Annotated[
    Path, Argument(metavar="TABLE", help="A row for each scan: case, path and the method's columns.")
]
CtModelPath = Annotated[Path, Argument(metavar="MODEL", help="A study's model folder.")]
OutputFile = Annotated[Path, Option("--output", "-o", help="The file to write.")]
MaskPath = Annotated[Path | None, Option(help="Your own lung mask, on the scan's grid.")]
Exclude = Annotated[str | None, Option(metavar="A,B", help="For texture and patterns: labels to leave out.")]
SkipFailed = Annotated[bool, Option("--skip-failed", help="Go on without scans that cannot be used.")]


@app.command()
def info(scan: ScanPath, as_json: options.Json = False) -> None:
    """Show a scan's size, spacing, position and range of Hounsfield units."""
    facts = ct.scan_info(scan)
    lines = [f"{name}: {'not recorded' if value is None else value}" for name, value in facts.items()]
    print(json.dumps(facts, indent=1) if as_json else "\n".join(lines))


@app.command()
def lungs(
    scan: ScanPath,
    output: OutputFile,
    distance: Annotated[Path | None, Option(help="Also write the distance from the chest wall here.")] = None,
    mask: MaskPath = None,
) -> None:
    """Write a label map of the right (1) and left (2) lung, and a picture of it."""
    volumes = ct.segment_lungs(scan, output, distance=distance, mask=mask)
    from wsi_ipf.ct.measurements import mask_picture_path

    print("Right lung {right_ml:,.0f} mL, left lung {left_ml:,.0f} mL.".format(**volumes))
    for column, sentence in QUALITY_FLAGS.items():
        if volumes[column] == "yes":
            print(sentence)
    print(f"The mask is {output}, and its picture {mask_picture_path(output)}")


@app.command()
def density(scans: ScanPaths, output: OutputFile, mask: MaskPath = None) -> None:
    """Measure each scan's lung volume and density, zone by zone. Needs no labels and no model."""
    measured = ct.density(scans, output, mask=mask, reporter=Terminal())
    from wsi_ipf.ct.densitometry import maps_folder

    print(
        f"{output} describes {pluralise(len(measured.table), 'scan')}. Masks and pictures are in {maps_folder(output)}"
    )
    for warning in format_quality_warnings(measured.table.to_dict("records")):
        print(warning)
    raise_on_failures(measured.problems)


@app.command()
def demo(output: options.Output = Path("ct-demo")) -> None:
    """Draw chest phantoms, and run a study of each method on them."""
    for name, results in ct.run_demo(output, reporter=Terminal()).items():
        print(f"\nct {name}")
        print_results(results)


def _commands_of(method: str, purpose: str) -> Typer:
    commands = Typer(help=purpose, no_args_is_help=True)
    app.add_typer(commands, name=method)

    @commands.command()
    def study(
        table: ScanTablePath,
        output: options.Output,
        preset: options.Preset = None,
        config: options.Config = None,
        folds: Annotated[int | None, Option(help="Unless the table has a fold column.")] = None,
        exclude: Exclude = None,
        seed: options.Seed = None,
        skip_failed: SkipFailed = False,
        devices: options.Devices = None,
        scheduler: options.Scheduler = None,
    ) -> None:
        """Cross-validate by case, write a report, and fit a model to all cases."""
        print_results(
            ct.run_study(
                method,
                table,
                output,
                preset=preset,
                config=config,
                folds=folds,
                exclude=split_commas(exclude),
                seed=seed,
                skip_failed=skip_failed,
                devices=split_commas(devices),
                scheduler=scheduler,
                reporter=Terminal(),
            )
        )

    @commands.command()
    def evaluate(
        model: CtModelPath,
        table: ScanTablePath,
        output: options.Output,
        exclude: Exclude = None,
        skip_failed: SkipFailed = False,
        different_patients: options.DifferentPatients = False,
    ) -> None:
        """Measure a model on labelled cases that did not shape it."""
        waivers = {"skip_failed": skip_failed, "different_patients": different_patients}
        print_results(
            ct.evaluate(
                model, table, output, method=method, exclude=split_commas(exclude), reporter=Terminal(), **waivers
            )
        )

    @commands.command()
    def predict(
        model: CtModelPath,
        scans: ScanPaths,
        output: options.Output,
        mask: MaskPath = None,
    ) -> None:
        """Score scans that have no labels."""
        print_results(ct.predict(model, scans, output, method=method, mask=mask, reporter=Terminal()))

    return commands


_commands_of("texture", "Six patterns of diffuse lung disease, from texture features.")
_commands_of("patterns", "Eight patterns of early interstitial change, from an ensemble of networks.")
_commands_of("ila", "The probability of interstitial lung abnormality for a scan.")
nodules = _commands_of("nodules", "Find nodules, and tell ground glass from the rest.")


@nodules.command()
def candidates(scan: ScanPath, output: OutputFile, mask: MaskPath = None) -> None:
    """List round structures in the lungs, best first. Needs no model."""
    print(f"{output} lists {pluralise(len(ct.nodule_candidates(scan, output, mask=mask)), 'candidate')}.")
