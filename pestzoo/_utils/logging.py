"""Messages and progress bars. Both follow the level of the logger "pestzoo"."""

import logging
import sys
from contextvars import ContextVar
from typing import Any

from tqdm import tqdm

from pestzoo._utils.text import escape_control_characters

# True while a CLI command runs, so that messages name options as command-line flags.
on_command_line = ContextVar("on_command_line", default=False)


class _ConsoleHandler(logging.Handler):
    """Writes to stderr above any progress bar, unless another handler writes to the console."""

    def emit(self, record: logging.LogRecord) -> None:
        handlers = [*logger.handlers, *(logging.root.handlers if logger.propagate else ())]
        streams = [
            handler.stream for handler in handlers if isinstance(handler, logging.StreamHandler)
        ]
        if sys.stderr not in streams and sys.stdout not in streams:
            tqdm.write(self.format(record), file=sys.stderr)


logger = logging.getLogger("pestzoo")
logger.addHandler(_ConsoleHandler())
logger.setLevel(logger.level or logging.INFO)


def log_info(message: str) -> None:
    """Log `message` at level INFO, with its control characters escaped."""
    logger.info(escape_control_characters(message))


def log_warning(message: str) -> None:
    """Log `message` at level WARNING, with its control characters escaped."""
    logger.warning(escape_control_characters(message))


def format_option(name: str, value: object = None) -> str:
    """Format an option for a message, as a flag in the CLI and as a keyword argument in Python.

    Args:
        name: The Python parameter name.
        value: The value to show, or None to show only the option's name.
    """
    if not on_command_line.get():
        return f"`{name}`" if value is None else f"{name}={value!r}"
    flag = name.replace("_", "-")
    if isinstance(value, dict):
        value = " ".join(f"{key}={item}" for key, item in value.items())
    if value is None or isinstance(value, bool):
        return f"--no-{flag}" if value is False else f"--{flag}"
    return f"--{flag} {value}"


def create_progress_bar(
    description: str, total: int, *, initial: int = 0, delay: float = 0, hide: bool = False
) -> tqdm[Any]:
    """Create a progress bar on stderr. It is disabled if the logger's level is above INFO.

    Args:
        description: The text before the bar.
        total: The number of steps.
        initial: The number of steps that are already complete.
        delay: The number of seconds before the bar appears.
        hide: Whether to disable the bar regardless of the logger's level.
    """
    return tqdm(
        desc=description,
        total=total,
        initial=initial,
        delay=delay,
        file=sys.stderr,
        leave=False,
        disable=hide or not logger.isEnabledFor(logging.INFO),
        mininterval=1 if sys.stderr.isatty() else 10,  # A log file retains every update.
        miniters=1,
        smoothing=0,
        bar_format=(
            "{desc} {percentage:3.0f}%|{bar:20}| {elapsed} elapsed, {remaining} left{postfix}"
        ),
    )
