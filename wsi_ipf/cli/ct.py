"""The `ct` commands: measurements of chest scans, and `study`, `evaluate` and `predict` for each method."""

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
SkipFailedScans = Annotated[bool, Option("--skip-failed", help="Go on without scans that cannot be used.")]


@app.command()
def info(scan: ScanPath, as_json: options.Json = False) -> None:
    """Show a scan's size, spacing, position and range of Hounsfield units."""
    metadata = ct.scan_info(scan)
    if as_json:
        print(json.dumps(metadata, indent=1))
        return
    for name, value in metadata.items():
        print(f"{name}: {'not recorded' if value is None else value}")


@app.command()
def lungs(
    scan: ScanPath,
    output: OutputFile,
    distance: Annotated[Path | None, Option(help="Also write the distance from the chest wall here.")] = None,
    mask: MaskPath = None,
) -> None:
    """Write a label map of the right (1) and left (2) lung, and a picture of it."""
    volumes = ct.segment_lungs(scan, output, distance=distance, mask=mask)
    # Imported only now, because the call above first checks that the `ct` extra is installed.
    from wsi_ipf.ct.measurements import mask_picture_path

    print("Right lung {right_ml:,.0f} mL, left lung {left_ml:,.0f} mL.".format(**volumes))
    for column, sentence in QUALITY_FLAGS.items():
        if volumes[column] == "yes":
            print(sentence)
    print(f"The mask is {output}, and its picture {mask_picture_path(output)}")


@app.command()
def density(scans: ScanPaths, output: OutputFile, mask: MaskPath = None) -> None:
    """Measure each scan's lung volume and density, zone by zone. Needs no labels and no model."""
    densitometry = ct.density(scans, output, mask=mask, reporter=Terminal())
    from wsi_ipf.ct.densitometry import maps_folder

    scan_count = pluralise(len(densitometry.table), "scan")
    print(f"{output} describes {scan_count}. Masks and pictures are in {maps_folder(output)}")
    for warning in format_quality_warnings(densitometry.table.to_dict("records")):
        print(warning)
    raise_on_failures(densitometry.problems)


@app.command()
def demo(output: options.Output = Path("ct-demo")) -> None:
    """Draw chest phantoms, and run a study of each method on them."""
    for name, results in ct.run_demo(output, reporter=Terminal()).items():
        print(f"\nct {name}")
        print_results(results)


def _add_method_commands(method: str, purpose: str) -> Typer:
    """Add the group `ct METHOD`, with `purpose` as its help, and return it."""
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
        skip_failed: SkipFailedScans = False,
        devices: options.Devices = None,
        scheduler: options.Scheduler = None,
    ) -> None:
        """Cross-validate by case, write a report, and fit a model to all cases."""
        results = ct.run_study(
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
        print_results(results)

    @commands.command()
    def evaluate(
        model: CtModelPath,
        table: ScanTablePath,
        output: options.Output,
        exclude: Exclude = None,
        skip_failed: SkipFailedScans = False,
        different_patients: options.DifferentPatients = False,
    ) -> None:
        """Measure a model on labelled cases that did not shape it."""
        results = ct.evaluate(
            model,
            table,
            output,
            method=method,
            exclude=split_commas(exclude),
            skip_failed=skip_failed,
            different_patients=different_patients,
            reporter=Terminal(),
        )
        print_results(results)

    @commands.command()
    def predict(
        model: CtModelPath,
        scans: ScanPaths,
        output: options.Output,
        mask: MaskPath = None,
    ) -> None:
        """Score scans that have no labels."""
        results = ct.predict(model, scans, output, method=method, mask=mask, reporter=Terminal())
        print_results(results)

    return commands


_add_method_commands("texture", "Six patterns of diffuse lung disease, from texture features.")
_add_method_commands("patterns", "Eight patterns of early interstitial change, from an ensemble of networks.")
_add_method_commands("ila", "The probability of interstitial lung abnormality for a scan.")
nodules_app = _add_method_commands("nodules", "Find nodules, and tell ground glass from the rest.")


@nodules_app.command()
def candidates(scan: ScanPath, output: OutputFile, mask: MaskPath = None) -> None:
    """List round structures in the lungs, best first. Needs no model."""
    table = ct.nodule_candidates(scan, output, mask=mask)
    print(f"{output} lists {pluralise(len(table), 'candidate')}.")
