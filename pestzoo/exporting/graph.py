"""The exported function, from pixels to probabilities and `unsure`, and its conversion to ONNX."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from pestzoo._utils.errors import PestzooError, summarize_error
from pestzoo._utils.logging import format_option
from pestzoo.exporting.compatibility import make_portable
from pestzoo.inference.backends.onnx_runtime import (
    PIXELS,
    PROBABILITIES,
    UNSURE,
    get_fixed_batch_size,
)
from pestzoo.inference.module import InferenceModule
from pestzoo.uncertainty.thresholds import AbstentionThresholds

if TYPE_CHECKING:
    from onnx import ModelProto

# A third output for verification and quantization, which is removed before the file is written.
OOD_SCORE = "ood_score"
OPSET_VERSION = 18


class ExportModule(nn.Module):
    """An `InferenceModule` with the input layout and the outputs of an exported file.

    Args:
        module: The module that prediction also runs.
        thresholds: The thresholds that decide `unsure`.

    Attributes:
        image_size: The input's height and width.
    """

    def __init__(self, module: InferenceModule, thresholds: AbstentionThresholds) -> None:
        super().__init__()
        self.module, self.thresholds = module, thresholds
        self.image_size = module.preprocessing.input_size[1:]
        self.eval()

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Classify uint8 RGB `pixels` (B, H, W, 3).

        Returns:
            The probabilities (B, C), the mask `unsure` (B,) and the OOD scores (B,).
        """
        # TensorRT accepts a uint8 input only if the first operator casts it.
        logits, ood_scores = self.module(pixels.float().permute(0, 3, 1, 2))
        probabilities = logits.softmax(dim=1)
        is_low, is_ood = self.thresholds.find_rejections(probabilities, ood_scores)
        return probabilities, is_low | is_ood, ood_scores


def convert_to_onnx(module: ExportModule, batch_size: int | None) -> ModelProto:
    """Trace a module to an ONNX graph.

    Args:
        module: The module to trace.
        batch_size: A fixed batch size, or None for a dynamic one.

    Returns:
        A graph with the outputs `PROBABILITIES`, `UNSURE` and `OOD_SCORE`.

    Raises:
        PestzooError: The model cannot be traced, or not with a dynamic batch size.
    """
    example = torch.zeros(batch_size or 2, *module.image_size, 3, dtype=torch.uint8)
    batch_option = format_option("batch_size")
    try:
        with suppress_warnings(), torch.no_grad():
            program = torch.onnx.export(
                module,
                (example,),
                input_names=[PIXELS],
                output_names=[PROBABILITIES, UNSURE, OOD_SCORE],
                opset_version=OPSET_VERSION,
                dynamic_shapes=None if batch_size else ({0: torch.export.Dim("batch")},),
                dynamo=True,
                optimize=True,
                verbose=False,
            )
    except Exception as error:  # Tracing runs the model's code, which can raise anything.
        hint = "" if batch_size else f" A fixed {batch_option} may help."
        cause = summarize_error(error.__cause__ or error)
        raise PestzooError(f"PyTorch cannot export this model: {cause}{hint}") from error
    assert program is not None
    model = program.model_proto
    # The exporter silently fixes the batch size if the model's code depends on it.
    if not batch_size and get_fixed_batch_size(model):
        raise PestzooError(f"This model needs a fixed batch size. Set one with {batch_option}.")
    _remove_stack_traces(model)
    make_portable(model)
    return model


def _remove_stack_traces(model: ModelProto) -> None:
    """Remove the exporter's annotations, which contain the user's file paths."""
    graph = model.graph
    values = (*graph.input, *graph.output, *graph.value_info, *graph.initializer)
    for message in (graph, *graph.node, *values):
        message.ClearField("metadata_props")
        message.ClearField("doc_string")


@contextmanager
def suppress_warnings() -> Iterator[None]:
    """Suppress warnings and log records up to WARNING: exporters emit them about internals."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    # The quantizer calls `logging.warning`, which installs a permanent root handler if none exists.
    logging.root.addHandler(handler := logging.NullHandler())
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.root.removeHandler(handler)
        logging.disable(previous_level)
