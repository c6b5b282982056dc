"""Experiment tracking, through Accelerate's trackers."""

import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from pestzoo._utils.errors import PestzooError
from pestzoo.training.options import TrainingOptions

PROJECT_NAME = "pestzoo"


def validate_trackers(names: Sequence[str]) -> None:
    """Raise a `PestzooError` if any of the trackers `names` is unknown or not installed."""
    if not names:
        return
    from accelerate.tracking import LOGGER_TYPE_TO_CLASS, get_available_trackers

    for name in names:
        if name not in LOGGER_TYPE_TO_CLASS:
            raise PestzooError(
                f"log_with must be one of {', '.join(LOGGER_TYPE_TO_CLASS)}, got {name!r}."
            )
        if name not in map(str, get_available_trackers()):
            raise PestzooError(f"The tracker {name} is not installed. Run: pip install {name}")


@contextmanager
def open_trackers(options: TrainingOptions, log_directory: Path) -> Iterator[list[Any]]:
    """Start the trackers of `options.log_with`, and finish them on exit. Call it on rank 0 only.

    Args:
        options: The run's resolved options, which are logged as its hyperparameters.
        log_directory: Where a tracker that writes local files puts them.

    Yields:
        The trackers, each with a method `log(values, step)`.
    """
    if not options.log_with:
        yield []
        return
    from accelerate import PartialState
    from accelerate.tracking import LOGGER_TYPE_TO_CLASS

    hyperparameters = {
        name: value if isinstance(value, str | int | float) else json.dumps(value)
        for name, value in options.to_dict().items()
        if name != "state_dir"  # It is a private path.
    }
    with ExitStack() as stack:
        # The trackers need Accelerate's process-wide state. It would fix the device of a later
        # Accelerator, and there is no public way to reset it.
        if not PartialState._shared_state:
            stack.callback(PartialState._reset_state)
        PartialState()
        trackers = []
        for tracker_class in map(LOGGER_TYPE_TO_CLASS.__getitem__, dict.fromkeys(options.log_with)):
            arguments = [log_directory] if tracker_class.requires_logging_directory else []
            tracker = tracker_class(PROJECT_NAME, *arguments)
            tracker.start()
            stack.callback(tracker.finish)
            tracker.store_init_configuration(hyperparameters)
            trackers.append(tracker)
        yield trackers
