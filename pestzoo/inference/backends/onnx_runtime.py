"""The backend for an exported graph, which runs in ONNX Runtime on the CPU."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import batched
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from pestzoo._utils.errors import PestzooError, summarize_error
from pestzoo.inference.backends.base import (
    BatchOutput,
    BatchPredictor,
    InferenceBackend,
    find_excluded_predictions,
)
from pestzoo.uncertainty.thresholds import MIN_CONFIDENCE_THRESHOLD

if TYPE_CHECKING:
    from onnx import ModelProto

# The names of an exported file's input and outputs.
PIXELS = "pixels"
PROBABILITIES = "probabilities"
UNSURE = "unsure"
# For a graph with a dynamic batch size. It differs from the size of 2 that export traces with.
DYNAMIC_BATCH_SIZE = 4


class OnnxRuntimeBackend(InferenceBackend):
    """Runs an exported graph, which has probabilities and `unsure` but no OOD score.

    Args:
        model: The graph or its serialization. Its input is uint8 RGB pixels (B, H, W, 3).

    Attributes:
        metadata: The graph's metadata.
        input_shape: The shape of its input, with a name for a dynamic size.
        output_shapes: The shape of each output, by name.
        confidence_threshold: The threshold that the graph applies. An abstention at or above this
            confidence is attributed to the OOD score.

    Raises:
        PestzooError: ONNX Runtime cannot load `model`.
    """

    def __init__(self, model: ModelProto | bytes) -> None:
        disable_telemetry()
        import onnxruntime

        content = model if isinstance(model, bytes) else model.SerializeToString()
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4  # Log only fatal errors: the others are raised as well.
        # Threads that spin between batches would take the cores from the decoding threads.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        with _translate_runtime_errors():
            self._session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
            self.input_shape: list[int | str] = self._session.get_inputs()[0].shape
        self.metadata: dict[str, str] = self._session.get_modelmeta().custom_metadata_map
        self.output_shapes = {output.name: output.shape for output in self._session.get_outputs()}
        self.confidence_threshold = MIN_CONFIDENCE_THRESHOLD

    @property
    def fixed_batch_size(self) -> int | None:
        """The only batch size that the graph takes, or None if it is dynamic."""
        return size if isinstance(size := self.input_shape[0], int) else None

    def create_predictor(self, class_indices: list[int]) -> BatchPredictor:
        """Create a function from a batch to its predictions among `class_indices`."""

        def predict_batch(pixels: Tensor) -> BatchOutput:
            outputs = self.run(pixels.permute(0, 2, 3, 1).numpy())
            probabilities = torch.from_numpy(outputs[PROBABILITIES])
            unsure = torch.from_numpy(outputs[UNSURE])
            is_ood = unsure & (probabilities.amax(dim=1) >= self.confidence_threshold)
            unsure = unsure | find_excluded_predictions(probabilities, class_indices)
            # The lower bound avoids 0 / 0 if all requested probabilities have underflowed.
            requested = probabilities[:, class_indices].clamp(min=torch.finfo(torch.float32).tiny)
            return BatchOutput(requested / requested.sum(dim=1, keepdim=True), unsure, is_ood)

        return predict_batch

    def run(self, images: Iterable[np.ndarray]) -> dict[str, np.ndarray]:
        """Return each of the graph's outputs by name, for any number of `images` (H, W, 3)."""
        batch_outputs = [
            {name: output[:image_count] for name, output in self.run_batch(batch).items()}
            for batch, image_count in create_batches(images, self.fixed_batch_size)
        ]
        return {
            name: np.concatenate([outputs[name] for outputs in batch_outputs])
            for name in self.output_shapes
        }

    def run_batch(self, batch: np.ndarray) -> dict[str, np.ndarray]:
        """Return each of the graph's outputs by name, for one `batch` from `create_batches`."""
        with _translate_runtime_errors():
            outputs = self._session.run(None, {PIXELS: batch})
        return dict(zip(self.output_shapes, outputs, strict=True))


def create_batches(
    images: Iterable[np.ndarray], fixed_batch_size: int | None
) -> Iterator[tuple[np.ndarray, int]]:
    """Stack images into batches that a graph accepts.

    Args:
        images: uint8 RGB images (H, W, 3).
        fixed_batch_size: The graph's batch size, to which the last batch is padded, or None.

    Yields:
        A batch (B, H, W, 3), and the number of its images that are not padding.
    """
    for batch in batched(images, fixed_batch_size or DYNAMIC_BATCH_SIZE):
        padding = batch[-1:] * (fixed_batch_size - len(batch)) if fixed_batch_size else ()
        yield np.stack(batch + padding), len(batch)


def get_fixed_batch_size(model: ModelProto) -> int | None:
    """Return the batch size of the input of `model`, or None if it is dynamic."""
    return model.graph.input[0].type.tensor_type.shape.dim[0].dim_value or None


def disable_telemetry() -> None:
    """Keep ONNX Runtime from reporting its use to Microsoft, unless the user has chosen otherwise.

    Call it before `onnxruntime` is imported, which reads the environment variable once.
    """
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


@contextmanager
def _translate_runtime_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # ONNX Runtime's exceptions have no common base class.
        raise PestzooError(
            f"ONNX Runtime cannot run this model: {summarize_error(error)}"
        ) from error
