"""Rounding of convolution weights that compensates its own error, as GPTQ (Frantar et al., 2023).

The inputs of a convolution are strongly correlated, so the weights that are still to be rounded can
cancel most of the error of the earlier ones. The bias then cancels the error's mean.
"""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from pestzoo.exporting.editable_graph import EditableGraph, get_attribute

if TYPE_CHECKING:
    from onnx import NodeProto

# The covariance grows with the square of a filter's size. Larger filters are rounded to nearest.
MAX_FILTER_SIZE = 2304
# Patches are sampled from a grid with about this many positions per side.
GRID_SIDE = 10
# The ridge on the covariance, as a multiple of its mean variance.
RIDGE = 0.01


def round_conv_weights(
    graph: EditableGraph, max_levels: Mapping[str, int], images: Sequence[np.ndarray]
) -> None:
    """Round weights to integer multiples of one step per filter, and keep them in float32.

    A filter's largest weight is unchanged, so a later quantizer finds the same step.

    Args:
        graph: The graph to edit.
        max_levels: By the name of each weight to round, the integer of a filter's largest weight.
        images: The uint8 images (H, W, 3) on which the error should be small.
    """
    convs = [
        node
        for node in filter(graph.is_editable_conv, graph.classification_nodes)
        if node.input[1] in max_levels
        and math.prod(graph.get_shape(node.input[1])[1:]) <= MAX_FILTER_SIZE
    ]
    moments: list[Tensor] = [torch.zeros(())] * len(convs)
    for activations in graph.iter_activations({node.input[0] for node in convs}, images):
        for index, node in enumerate(convs):
            if (inputs := activations.get(node.input[0])) is not None:
                patches = _sample_patches(graph, node, torch.from_numpy(inputs))
                moments[index] = moments[index] + patches @ patches.mT

    for node, sums in zip(convs, moments, strict=True):
        sums = sums.double() / sums[:, -1:, -1:]
        has_bias = len(node.input) > 2
        mean = sums[:, :-1, -1:] * has_bias
        weight = torch.tensor(graph.get_constant(node.input[1]))
        filters = weight.flatten(1).unflatten(0, (len(sums), -1))
        covariance = sums[:, :-1, :-1] - mean @ mean.mT
        variances = covariance.diagonal(dim1=1, dim2=2)
        # Constant inputs leave only the rounding error of float32 in the covariance.
        variances += 1e-4 * sums.diagonal(dim1=1, dim2=2)[:, :-1] + 1e-9
        variances += RIDGE * variances.mean(dim=1, keepdim=True)
        rounded = _round_filters(filters, covariance, max_levels[node.input[1]])
        graph.set_constant(node.input[1], rounded.reshape(weight.shape).numpy())
        if has_bias:
            shift = ((filters - rounded) @ mean.float()).flatten().numpy()
            graph.set_constant(node.input[2], graph.get_constant(node.input[2]) + shift)


def _sample_patches(graph: EditableGraph, conv: NodeProto, inputs: Tensor) -> Tensor:
    """Return N patches (groups, filter size + 1, N) of `inputs` (B, C, H, W), each ending in 1."""
    top, left, bottom, right = get_attribute(conv, "pads", [0] * 4)
    patches = F.unfold(
        F.pad(inputs, (left, right, top, bottom)),
        graph.get_shape(conv.input[1])[2:],
        dilation=get_attribute(conv, "dilations", [1, 1]),
        stride=tuple(max(1, side // GRID_SIDE) for side in inputs.shape[2:]),
    )
    patches = patches.movedim(1, 0).flatten(1).unflatten(0, (get_attribute(conv, "group", 1), -1))
    return F.pad(patches, (0, 0, 0, 1), value=1)


def _round_filters(filters: Tensor, covariance: Tensor, max_level: int) -> Tensor:
    """Round `filters` (groups, count, D), given their inputs' `covariance` (groups, D, D)."""
    precision = torch.cholesky_inverse(torch.linalg.cholesky(covariance))
    factor = torch.linalg.cholesky(precision, upper=True)
    factor = (factor / factor.diagonal(dim1=1, dim2=2)[:, :, None]).float()
    steps = filters.abs().amax(dim=2, keepdim=True).clamp(min=1e-12) / max_level
    original = (filters / steps).mT
    levels, is_largest = (
        original.clone(memory_format=torch.contiguous_format),
        original.abs() > max_level - 1e-3,
    )
    for index in range(levels.shape[1]):
        values = levels[:, index]
        rounded = original[:, index].where(is_largest[:, index], values).round()
        error = values - rounded.clamp_(-max_level, max_level)
        levels[:, index + 1 :] -= factor[:, index, index + 1 :, None] * error[:, None]
        levels[:, index] = rounded
    return levels.mT * steps
