"""The command-line interface, a thin layer over the Python API."""

import io
import logging
import os
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

from cyclopts import App, CycloptsError, Parameter
from PIL import Image

import pestzoo
from pestzoo._utils.errors import PestzooError
from pestzoo._utils.logging import logger, on_command_line
from pestzoo._utils.text import escape_control_characters
from pestzoo.cli.evaluation import audit, evaluate
from pestzoo.cli.prediction import predict
from pestzoo.cli.sharing import export, publish
from pestzoo.cli.training import list_models, run_script, train

app = App(
    name="pestzoo",
    help="Train, evaluate and run classifiers of crop pests and diseases.",
    version=pestzoo.__version__,
    default_parameter=Parameter(negative=(), show_default=False),
)
app.command(list_models, name="list")
app.command(evaluate, name="eval")
app.command(run_script, name="run")
for _command in (audit, export, predict, publish, train):
    app.command(_command)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and report a user error as one line on stderr.

    Args:
        arguments: The command-line arguments without the program name. By default `sys.argv[1:]`.

    Returns:
        The exit status: 0 for success, 1 for a failure, 2 for a usage error, 130 for an interrupt.
    """
    arguments = sys.argv[1:] if arguments is None else arguments
    match arguments:
        # Bypass the parser and the error handling, so that the script receives all of its options,
        # including --help, and shows its own tracebacks.
        case ["run", script, *script_arguments] if Path(script).is_file():
            run_script(Path(script), *script_arguments)
            return 0
    if isinstance(sys.stdout, io.TextIOWrapper):
        # On Windows a pipe uses the locale's encoding, which cannot represent most writing systems.
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    # huggingface_hub warns on every download retry, but a failure should print only one line.
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    token = on_command_line.set(True)
    try:
        command, bound, _ = app.parse_args(arguments, print_error=False, exit_on_error=False)
        # Pillow's warning would repeat the error that pestzoo reports for an oversized image.
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            command(*bound.args, **bound.kwargs)
    except CycloptsError as error:
        _log_error(f"{' '.join(str(error).split())} See pestzoo --help.")
        return 2
    except BrokenPipeError:
        # The reader, such as `head`, closed the pipe. Redirect stdout, or else Python's flush at
        # exit raises the error again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (PestzooError, OSError) as error:
        _log_error(str(error))
        return 1
    except KeyboardInterrupt:
        _log_error("interrupted.")
        return 130
    finally:
        on_command_line.reset(token)
    return 0


def _log_error(message: str) -> None:
    logger.error(escape_control_characters(f"pestzoo: {message}"))
