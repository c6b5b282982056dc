"""`ResumeState`: everything from which an interrupted run continues."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from pestzoo._utils.errors import PestzooError
from pestzoo._utils.logging import format_option
from pestzoo.data.records import Record
from pestzoo.training.options import TrainingOptions

# The options that a resumed run may change. The teacher may move, but must keep its weights.
MUTABLE_OPTIONS = ("precision", "accumulate", "log_with", "state_dir", "teacher")
# The key of each field in the file.
_KEYS = {
    "requested_options": "requested",
    "resolved_options": "chosen",
    "fastest_precision": "fastest",
    "data_digest": "data",
    "start_time": "started",
    "history": "history",
    "snapshot": "trainer",
    "teacher": "teacher",
}


@dataclass(frozen=True)
class ResumeState:
    """A run after its last complete probe or epoch.

    Attributes:
        requested_options: `TrainingOptions.to_dict` of the options as they were requested.
        resolved_options: The same with every decision of the run's plan.
        fastest_precision: The fastest precision of the hardware that it ran on.
        data_digest: The `compute_data_digest` of its images.
        start_time: When the run began, which names the directory of its tracker logs.
        history: One row for each probe and each epoch.
        snapshot: The weights, the calibration and, between epochs, the trainer's state.
        teacher: `Teacher.to_config` of the model that it distills, if any.
    """

    requested_options: dict[str, Any]
    resolved_options: dict[str, Any]
    fastest_precision: str
    data_digest: str
    start_time: str = field(default_factory=lambda: datetime.now().strftime("%Y-%m-%d_%H-%M-%S"))
    history: list[dict[str, Any]] = field(default_factory=list)
    snapshot: dict[str, Any] = field(default_factory=dict)
    teacher: dict[str, Any] | None = None

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> ResumeState:
        """Invert `to_dict`. Raise `KeyError` if `values` has another version's keys or options."""
        if values["chosen"].keys() != TrainingOptions().to_dict().keys():
            raise KeyError("chosen")
        return cls(**{name: values[key] for name, key in _KEYS.items()})

    def to_dict(self) -> dict[str, Any]:
        """Return the fields under their keys in the file, without copying them."""
        return {key: getattr(self, name) for name, key in _KEYS.items()}

    def merge_options(self, explicit: Mapping[str, Any], fastest_precision: str) -> dict[str, Any]:
        """Return the options to resume with.

        Args:
            explicit: The options that the caller has set now.
            fastest_precision: That of the current hardware. If it differs from the saved one, the
                precision is selected again.

        Raises:
            PestzooError: An explicit option that is not in `MUTABLE_OPTIONS` has changed.
        """
        for name, value in explicit.items():
            saved_values = (self.requested_options[name], self.resolved_options[name])
            if name not in MUTABLE_OPTIONS and value not in saved_values:
                raise PestzooError(
                    f"Cannot resume with {format_option(name, value)}: the run began with "
                    f"{self.resolved_options[name]!r}. Omit that option, or start a new run."
                )
        options = dict(self.resolved_options)
        if fastest_precision != self.fastest_precision:
            options["precision"] = None
        return options | {name: explicit[name] for name in MUTABLE_OPTIONS if name in explicit}

    def validate_inputs(self, current: ResumeState) -> None:
        """Raise a `PestzooError` unless `current` has the data and the teacher of this state."""
        if (current.teacher or {}).get("digest") != (self.teacher or {}).get("digest"):
            raise PestzooError(
                f"Cannot resume: the run did not begin with the weights of "
                f"{format_option('teacher', current.resolved_options['teacher'])}. Pass the "
                "original teacher if it had one, or start a new run."
            )
        if current.data_digest != self.data_digest:
            raise PestzooError(
                "Cannot resume: `data` has other images, labels or splits than the run began with. "
                "Pass the same data, or start a new run."
            )


def compute_data_digest(records: Sequence[Record]) -> str:
    """Return a SHA-256 hex digest of the content, label and split of each of `records`."""
    rows = [(record.digest, record.label, record.split) for record in records]
    return hashlib.sha256(ascii(rows).encode()).hexdigest()
