"""An ONNX file from `export`, opened as a model for `load` and `evaluate`."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from pestzoo._utils.errors import PestzooError, require_extra, summarize_error
from pestzoo._utils.logging import format_option
from pestzoo.checkpoint.format import Checkpoint
from pestzoo.checkpoint.limits import validate_config_values
from pestzoo.checkpoint.sources import is_onnx_file, open_model
from pestzoo.data.preprocessing import Preprocessing
from pestzoo.inference.backends.onnx_runtime import PROBABILITIES, OnnxRuntimeBackend

# Protocol Buffers cannot serialize a larger message.
MAX_MODEL_BYTES = 2**31


@dataclass(frozen=True)
class ExportedModel:
    """A loaded ONNX file, whose calibration and thresholds are part of its graph.

    Attributes:
        backend: Its session.
        labels: The class name of each probability.
        taxa: The scientific name of each label, if the metadata lists them.
        preprocessing: timm's data config.
        is_calibrated: Whether the exported checkpoint had a calibration.
    """

    backend: OnnxRuntimeBackend
    labels: list[str]
    taxa: dict[str, str]
    preprocessing: dict[str, Any]
    is_calibrated: bool

    def validate_options(
        self,
        device: str | torch.device | None,
        answer_share: float | None,
        target_accuracy: float | None,
        *,
        compile: bool,
    ) -> None:
        """Raise a `PestzooError` if one of these arguments of `load` cannot apply to the file."""
        threshold_hint = "whose thresholds are fixed. Pass it when you export the checkpoint"
        for name, value, is_set, hint in [
            ("answer_share", answer_share, answer_share is not None, threshold_hint),
            ("target_accuracy", target_accuracy, target_accuracy is not None, threshold_hint),
            ("device", str(device), str(device or "cpu") != "cpu", "which runs on the CPU"),
            ("compile", compile, compile, "which runs in ONNX Runtime"),
        ]:
            if is_set:
                raise PestzooError(
                    f"{format_option(name, value)} does not apply to an ONNX file, {hint}."
                )


def open_model_or_export(model: str | os.PathLike[str]) -> tuple[Path, Checkpoint | ExportedModel]:
    """Return the result of `open_model`, or for an ONNX file its path and its `ExportedModel`."""
    if not is_onnx_file(model):
        return open_model(model)
    path = Path(model).expanduser()
    return path, open_exported_model(path)


def open_exported_model(path: Path) -> ExportedModel:
    """Load the ONNX file at `path`. The JSON file beside it is not needed.

    Raises:
        PestzooError: The file is missing or damaged, or `export` did not write it.
    """
    require_extra("onnx", "Loading an ONNX file")
    try:
        if path.stat().st_size > MAX_MODEL_BYTES:
            raise ValueError("it is larger than the 2 GB that an ONNX file can hold")
        backend = OnnxRuntimeBackend(path.read_bytes())
        if "preprocessing" not in backend.metadata:
            raise ValueError(
                "it lacks the metadata that this version of pestzoo writes. Export the model again"
            )
        return _parse_metadata(backend)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        cause = getattr(error, "strerror", None) or summarize_error(error)
        raise PestzooError(f"Cannot load {path}: {cause.rstrip('.')}.") from error


def _parse_metadata(backend: OnnxRuntimeBackend) -> ExportedModel:
    labels, preprocessing, is_calibrated, threshold = (
        json.loads(backend.metadata[key])
        for key in ("labels", "preprocessing", "calibrated", "confidence_threshold")
    )
    validate_config_values(preprocessing)
    _, height, width = Preprocessing(**preprocessing).input_size
    if backend.input_shape[1:] != [height, width, 3]:
        raise ValueError(f"its input {backend.input_shape} does not match its metadata")
    class_count = backend.output_shapes[PROBABILITIES][-1]
    if not len(set(labels)) == len(labels) == class_count:
        raise ValueError(
            f"its metadata must have one unique label for each of {class_count} classes"
        )
    backend.confidence_threshold = float(threshold)
    taxa = dict(json.loads(backend.metadata.get("taxa", "{}")))
    return ExportedModel(backend, list(map(str, labels)), taxa, preprocessing, is_calibrated)
