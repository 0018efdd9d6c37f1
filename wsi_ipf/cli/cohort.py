"""The `cohort` commands: `init` and `split`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

import wsi_ipf
from wsi_ipf.cli import options
from wsi_ipf.cli.messages import raise_on_failures
from wsi_ipf.core.progress import Terminal, pluralise

app = Typer(help="Make cohort tables.", no_args_is_help=True)


@app.command()
def init(
    folder: Annotated[Path, Argument(metavar="FOLDER", help="Slides and region files, at any depth.")],
    output: Annotated[Path, Option("--output", "-o", help="The CSV file to write.")],
    labels: Annotated[
        Path | None, Option(help="A sheet with a row for each patient. Its other columns are carried over.")
    ] = None,
    case_column: Annotated[str, Option(help="The sheet's column of patient ids.")] = "case",
    label_column: Annotated[str, Option(help="The sheet's column of diagnoses, or none.")] = "label",
    site_column: Annotated[str | None, Option(help="The sheet's column of laboratories. Default: site.")] = None,
    pattern: Annotated[
        str, Option(help="Only slides whose name fits, such as '*_HE*'. In '{case}_HE*', {case} marks the id.")
    ] = "*",
) -> None:
    """Join slides, region files and diagnoses into a cohort table."""
    joined = wsi_ipf.init_cohort(
        folder,
        labels,
        output,
        case_column=case_column,
        label_column=None if label_column.lower() == "none" else label_column,
        site_column=site_column,
        pattern=pattern,
        reporter=Terminal(),
    )
    images = pluralise(len(joined.rows), "image")
    cases = pluralise(len({row.case for row in joined.rows}), "case")
    print(f"{output} lists {images} of {cases}. Read it before you use it.")
    raise_on_failures(joined.problems, heading="Not matched")


@app.command()
def split(
    cohort: Annotated[Path, Argument(metavar="COHORT")],
    output: options.Output,
    test_share: Annotated[float, Option(help="Share of each label's cases to hold out.")] = 0.2,
    seed: Annotated[int, Option(min=0)] = 0,
    different_patients: options.DifferentPatients = False,
) -> None:
    """Hold cases out: write train.csv and test.csv."""
    train_table, test_table = wsi_ipf.split_cohort(
        cohort, output, test_share=test_share, seed=seed, different_patients=different_patients, reporter=Terminal()
    )
    print(f"Wrote {train_table} and {test_table}")
