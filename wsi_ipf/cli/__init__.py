"""The `wsi-ipf` command line.

Each command is a function in one of this package's modules. It turns its options into one call of the `wsi_ipf`
function that does the work, and prints what that returns. To trace a command, find it in the list below, and then look
up the function that it calls in `wsi_ipf/__init__.pyi`. For example, `wsi-ipf study` is `study.study`, which calls
`wsi_ipf.run_study` in `wsi_ipf/pathology/study/run.py`.

The exit status is 0 if all was done, 1 if some inputs failed, and 2 after bad input, bad settings or a leak.
"""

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

EXIT_PARTIAL_FAILURE = 1
EXIT_ERROR = 2
EXIT_INTERRUPTED = 130  # Typer's status after Ctrl-C

RESUME_ADVICE = "Finished work is kept, and the same command goes on from there."
MEMORY_ADVICE = "Free some, or lower `batch` in the settings file; a task whose settings change starts again."

GC_THRESHOLD = 50_000  # new objects between two runs of the garbage collector

app = typer.Typer(
    help="Classify lung biopsy slides, with and without GAN pretraining. Research software, not a medical device.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

# `--help` lists the commands in this order. Each takes its name and its help from its function.
app.command()(study.demo)
app.command()(study.study)
app.command()(results.status)
app.command()(slides.info)
app.command()(slides.tile)
app.command()(slides.features)
app.command()(results.export)
app.command()(models.train)
app.command()(models.evaluate)
app.command()(models.predict)
app.command()(results.compare)
app.command()(results.view)
app.command()(results.figure)
app.command()(machine.doctor)

# Groups of commands, such as `wsi-ipf gan train`.
app.add_typer(cohort.app, name="cohort")
app.add_typer(gan.app, name="gan")
app.add_typer(findings.app, name="findings")
app.add_typer(ct.app, name="ct")
app.add_typer(machine.weights_app, name="weights")


def main(arguments: Sequence[str] | None = None) -> None:
    """Run one command, and turn the errors that a user can cause into a message and an exit status.

    Args:
        arguments: The words after `wsi-ipf`. None takes them from `sys.argv`, as the installed program does.

    Raises:
        SystemExit: At the end of every command, with its exit status.
    """
    if arguments is None:  # no other program shares this process
        _reduce_garbage_collection()
    try:
        app(arguments, prog_name="wsi-ipf")
    except SystemExit as stop:
        if stop.code == EXIT_INTERRUPTED:
            print(f"\nStopped. {RESUME_ADVICE}", file=sys.stderr)
        raise
    except PartialFailureError as error:
        print(_render_error(error, arguments), file=sys.stderr)
        sys.exit(EXIT_PARTIAL_FAILURE)
    except InputError as error:
        _exit_with_error(_render_error(error, arguments))
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            _exit_with_error(f"The disk is full ({error}). Make room. {RESUME_ADVICE}")
        _exit_with_error(f"{error}. Check the path, its permissions and the free space. {RESUME_ADVICE}")
    except MemoryError:
        _exit_with_error(f"Out of memory. {MEMORY_ADVICE} {RESUME_ADVICE}")
    except RuntimeError as error:
        # torch's errors are recognised by their text, because naming their class would import torch.
        if "out of memory" in str(error).lower():
            _exit_with_error(f"Out of GPU memory. {MEMORY_ADVICE} {RESUME_ADVICE}")
        if "can't allocate memory" in str(error):
            _exit_with_error(f"Out of memory. {MEMORY_ADVICE} {RESUME_ADVICE}")
        raise


def _reduce_garbage_collection() -> None:
    """Run the collector less often, as it would spend over a second on the million objects that torch creates."""
    gc.set_threshold(GC_THRESHOLD)
    atexit.register(gc.freeze)


def _render_error(error: InputError | PartialFailureError, arguments: Sequence[str] | None) -> str:
    """Return the error's text, with advice that names only options which the running command has."""
    return error.render(option_wording(app, arguments or sys.argv[1:]))


def _exit_with_error(message: str) -> NoReturn:
    print(f"Error: {message}", file=sys.stderr)
    sys.exit(EXIT_ERROR)
