"""The command line. Exit status: 0 all done, 1 some inputs failed, 2 bad input or settings, or a leak."""

import atexit
import errno
import gc
import sys
from collections.abc import Sequence
from typing import NoReturn

import typer

from wsi_ipf.cli import cohort, ct, findings, gan, machine, models, results, slides, study
from wsi_ipf.cli.messages import PartialFailureError, option_wording
from wsi_ipf.core.errors import InputError

INTERRUPTED = 130
COLLECT_AFTER_OBJECTS = 50_000
KEPT = "Finished work is kept, and the same command goes on from there."
SMALLER = "Free some, or lower `batch` in the settings file; a task whose settings change starts again."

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
    results.status,
    slides.info,
    slides.tile,
    slides.features,
    results.export,
    models.train,
    models.evaluate,
    models.predict,
    results.compare,
    results.view,
    machine.doctor,
):
    app.command()(command)
app.add_typer(cohort.app, name="cohort")
app.add_typer(gan.app, name="gan")
app.add_typer(findings.app, name="findings")
app.add_typer(ct.app, name="ct")
app.add_typer(machine.weights_app, name="weights")


def main(arguments: Sequence[str] | None = None) -> None:
    if arguments is None:  # the process is ours
        _collect_rarely()
    try:
        app(arguments, prog_name="wsi-ipf")
    except SystemExit as stop:
        if stop.code == INTERRUPTED:
            print(f"\nStopped. {KEPT}", file=sys.stderr)
        raise
    except PartialFailureError as error:
        print(error.render(option_wording(app, arguments or sys.argv[1:])), file=sys.stderr)
        sys.exit(1)
    except InputError as error:
        _fail(error.render(option_wording(app, arguments or sys.argv[1:])))
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            _fail(f"The disk is full ({error}). Make room. {KEPT}")
        _fail(f"{error}. Check the path, its permissions and the free space. {KEPT}")
    except MemoryError:
        _fail(f"Out of memory. {SMALLER} {KEPT}")
    except RuntimeError as error:
        if "out of memory" in str(error).lower():  # torch's own class would mean importing it
            _fail(f"Out of GPU memory. {SMALLER} {KEPT}")
        if "can't allocate memory" in str(error):
            _fail(f"Out of memory. {SMALLER} {KEPT}")
        raise


def _collect_rarely() -> None:
    """Importing torch leaves a million objects, and Python's collector would spend over a second looking at them."""
    gc.set_threshold(COLLECT_AFTER_OBJECTS)
    atexit.register(gc.freeze)


def _fail(message: str) -> NoReturn:
    print(f"Error: {message}", file=sys.stderr)
    sys.exit(2)
