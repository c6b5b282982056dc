"""Checking that an exported graph computes what PyTorch does."""

from typing import TYPE_CHECKING

import torch
from torch.nn import functional as F

from pestzoo._utils.errors import PestzooError
from pestzoo.exporting.graph import OOD_SCORE, ExportModule
from pestzoo.inference.backends.onnx_runtime import PROBABILITIES, OnnxRuntimeBackend

if TYPE_CHECKING:
    from onnx import ModelProto

MAX_PROBABILITY_ERROR = 1e-3
MAX_RELATIVE_OOD_ERROR = 1e-2
# The resolutions of the random test images before upsampling. With five images, a graph with a
# dynamic batch size runs at two batch sizes.
NOISE_RESOLUTIONS = (2, 5, 8, 12, 30)


@torch.no_grad()
def verify_graph(model: ModelProto, module: ExportModule) -> None:
    """Compare `model` in ONNX Runtime with the `module` that it was traced from, on random images.

    Raises:
        PestzooError: A probability or an OOD score differs by more than its tolerance.
    """
    generator = torch.Generator().manual_seed(0)
    noise = (torch.rand(1, 3, side, side, generator=generator) for side in NOISE_RESOLUTIONS)
    images = torch.cat([F.interpolate(x, module.image_size, mode="bilinear") for x in noise])
    pixels = (255 * images).to(torch.uint8).permute(0, 2, 3, 1)
    expected_probabilities, _, expected_scores = (output.numpy() for output in module(pixels))
    actual = OnnxRuntimeBackend(model).run(pixels.numpy())
    probability_error = abs(expected_probabilities - actual[PROBABILITIES]).max()
    ood_error = abs(actual[OOD_SCORE] / expected_scores - 1).max()
    if not (probability_error <= MAX_PROBABILITY_ERROR and ood_error <= MAX_RELATIVE_OOD_ERROR):
        raise PestzooError(
            f"The exported model disagrees with PyTorch by {probability_error:.2g} in a "
            f"probability and {ood_error:.1%} in an OOD score, so nothing was written."
        )
