"""`Teacher`: the trained model that a run distills, and how its classes map to the data's."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from pestzoo._utils.errors import PestzooError, format_truncated_list
from pestzoo._utils.logging import format_option, log_warning
from pestzoo.checkpoint.format import read_config
from pestzoo.checkpoint.sources import ModelSource, open_model, read_licenses, resolve_model_source
from pestzoo.data.label_matching import suggest_label
from pestzoo.data.preprocessing import Preprocessing
from pestzoo.data.records import Record
from pestzoo.data.splits import read_run_splits
from pestzoo.models.adapters import ModelAdapter, create_adapter
from pestzoo.models.catalog import READY_MODELS
from pestzoo.training.checkpoint_classes import match_short_labels


@dataclass(frozen=True)
class Teacher:
    """A loaded teacher. Its model is on the CPU, except during its pass over the images.

    Attributes:
        source: Its location.
        adapter: Its model, in evaluation mode.
        preprocessing: Its preprocessing.
        temperature: The divisor that calibrates its logits.
        class_indices: The index of its logit for each of the data's class names.
        licenses: The licenses of its weights.
        digest: The SHA-256 hex digest of its weights.
        architecture: Its name in timm's registry.
    """

    source: ModelSource
    adapter: ModelAdapter
    preprocessing: Preprocessing
    temperature: float
    class_indices: dict[str, int]
    licenses: list[str]
    digest: str
    architecture: str

    @property
    def name(self) -> str:
        """Its ready or Hub name, or the last component of its path, which may be private."""
        directory = self.source.get_directory().resolve()
        is_public = self.source.hub_name or self.source.name in READY_MODELS
        return self.source.name if is_public else directory.name

    @property
    def flops(self) -> float:
        """Its floating-point operations for one image."""
        return sum(member.trace.flops for member in self.adapter.members)

    def to_config(self) -> dict[str, Any]:
        """Return the "teacher" entry of the student's config."""
        return {
            "name": self.name,
            "architecture": self.architecture,
            "digest": self.digest,
            "licenses": self.licenses,
        }

    def warn_of_overlap(self, records: Sequence[Record]) -> None:
        """Warn if the teacher was trained on images that `records` hold out."""
        if (splits := read_run_splits(self.source.get_directory())) is None:
            return
        held_out = (record for record in records if record.split in ("val", "test"))
        if count := sum(splits.splits.get(record.digest) == "train" for record in held_out):
            log_warning(
                f"Warning: the teacher {self.source.name} was trained on {count} of this run's "
                "validation and test images, which can inflate the student's scores on them."
            )


def load_teacher(name: str, labels: Sequence[str], output_directory: Path) -> Teacher:
    """Load a teacher, and match its classes to the data's.

    Args:
        name: A checkpoint directory, a ready model or "hf-hub:org/name".
        labels: The data's class names. The teacher may have more classes.
        output_directory: The directory of the student's run.

    Raises:
        PestzooError: The teacher cannot be loaded, lacks one of `labels`, or would be overwritten.
    """
    source = resolve_model_source(name)
    directory = source.get_directory()
    if directory.samefile(output_directory):
        raise PestzooError(
            f"{format_option('out')} is the directory of {format_option('teacher', name)}, which "
            f"the student would replace. Pass another {format_option('out')}."
        )
    checkpoint = open_model(name)[1]
    matches = match_short_labels(labels, checkpoint.labels)
    if missing := [label for label in labels if label not in matches.values()]:
        raise PestzooError(
            f"The teacher {name} lacks the classes {format_truncated_list(map(repr, missing))}. "
            f"It has {format_truncated_list(map(repr, checkpoint.labels))}. Train a teacher on "
            f"this data first, without {format_option('teacher')}."
            f"{suggest_label(missing[0], checkpoint.labels)}"
        )
    preprocessing = Preprocessing(**checkpoint.preprocessing)
    return Teacher(
        source,
        create_adapter(checkpoint.model, preprocessing.input_size),
        preprocessing,
        checkpoint.calibration.temperature,
        class_indices={label: checkpoint.labels.index(key) for key, label in matches.items()},
        licenses=read_licenses(directory, source.hub_name),
        digest=_compute_weight_digest(checkpoint.model),
        architecture=read_config(directory)["architecture"],
    )


def _compute_weight_digest(model: nn.Module) -> str:
    digest = hashlib.sha256()
    for parameter in model.parameters():
        digest.update(parameter.detach().flatten().view(torch.uint8).numpy())
    return digest.hexdigest()
