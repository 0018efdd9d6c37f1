"""The command line. Exit status: 0 all done, 1 some inputs failed, 2 bad input or settings, or a leak."""

import sys
from collections.abc import Sequence

import typer

from wsi_ipf.cli import cohort, gan, models, slides, study, view
from wsi_ipf.errors import InputError

app = typer.Typer(
    help="Classify lung biopsy slides, with and without GAN pretraining. Research software, not a medical device.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    study.demo,
    study.study,
    slides.info,
    slides.tile,
    slides.export,
    models.train,
    models.evaluate,
    models.predict,
    view.view,
):
    app.command()(command)
app.add_typer(cohort.app, name="cohort")
app.add_typer(gan.app, name="gan")


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        app(arguments, prog_name="wsi-ipf")
    except InputError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
    except OSError as error:
        print(
            f"Error: {error}. Check the path, its permissions and the free space; finished work is kept.",
            file=sys.stderr,
        )
        sys.exit(2)
