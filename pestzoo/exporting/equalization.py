"""Rewrites that keep a graph's function, and even out the ranges of its activations' channels.

An 8-bit activation has one scale for all its channels, so a few large channels would otherwise
leave the rest with almost no resolution. Their scale moves into the weights that read them.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from pestzoo.exporting.editable_graph import EditableGraph, get_attribute

if TYPE_CHECKING:
    from onnx import NodeProto

# These operators commute with a positive factor on each channel.
SCALE_EQUIVARIANT_OPS = ("Relu", "Add", "MaxPool")
# A channel that is small on the calibration images may be larger on others.
MIN_FRACTION_OF_MEDIAN = 0.25


def smooth_matmul_inputs(
    graph: EditableGraph, matmuls: Sequence[NodeProto], images: Sequence[np.ndarray]
) -> None:
    """Rescale the input channels of `matmuls`, as SmoothQuant does (Xiao et al., 2023)."""
    maxima = graph.measure_channel_maxima({node.input[0] for node in matmuls}, images, -1)
    for node in filter(graph.is_editable, matmuls):
        weight = graph.get_constant(node.input[1])
        scales = np.sqrt(
            _clip_to_median_fraction(maxima[node.input[0]]) / abs(weight).max(axis=1).clip(1e-5)
        )
        graph.set_constant(node.input[1], weight * scales[:, None])
        graph.scale_input(node, 1 / scales)


def equalize_conv_channels(graph: EditableGraph, images: Sequence[np.ndarray]) -> None:
    """Rescale the channels between convolutions, across ReLUs and residual connections.

    This is cross-layer equalization (Nagel et al., 2019), with the ranges measured on `images`.
    """
    groups = _find_channel_groups(graph)
    names = {reader.input[0] for _, readers in groups for reader in readers}
    maxima = graph.measure_channel_maxima(names, images, channel_axis=1)
    for writers, readers in groups:
        ranges = _clip_to_median_fraction(
            np.max([maxima[node.input[0]] for node in readers], axis=0)
        )
        scales = ranges / ranges.max() / np.sqrt(_measure_importance(graph, readers, ranges))
        for name in (name for node in writers for name in node.input[1:]):
            graph.set_constant(name, (graph.get_constant(name).T / scales).T)
        for node in readers:
            if node.op_type == "Conv":
                weight, group_count = (
                    graph.get_constant(node.input[1]),
                    get_attribute(node, "group", 1),
                )
                factors = scales.reshape(group_count, -1).repeat(len(weight) // group_count, axis=0)
                graph.set_constant(node.input[1], weight * factors[:, :, None, None])
            else:
                graph.scale_input(node, scales[:, None, None])


def _find_channel_groups(graph: EditableGraph) -> list[tuple[list[NodeProto], list[NodeProto]]]:
    """Return the writers and the readers of each set of tensors that can share channel scales.

    The writers are convolutions, and the readers are convolutions or averages.
    """
    groups: dict[str, dict[str, NodeProto]] = {}
    for node in graph.classification_nodes:
        if graph.is_editable_conv(node):
            groups[node.output[0]] = {node.output[0]: node}
        elif node.op_type in SCALE_EQUIVARIANT_OPS and groups.keys() >= set(node.input):
            merged = {key: x for name in node.input for key, x in groups[name].items()}
            merged[node.output[0]] = node
            groups |= dict.fromkeys(merged, merged)
    results = []
    for group in {min(group): group for group in groups.values()}.values():
        writers = [node for node in group.values() if node.op_type == "Conv"]
        readers = [
            node
            for name in group
            for node in graph.readers[name]
            if node.op_type == "Conv" or node.output[0] not in group
        ]
        has_one_width = len({graph.get_shape(node.input[1])[0] for node in writers}) == 1
        is_closed = all(x.op_type == "ReduceMean" or graph.is_editable_conv(x) for x in readers)
        if readers and has_one_width and is_closed:
            results.append((writers, readers))
    return results


def _measure_importance(
    graph: EditableGraph, readers: Sequence[NodeProto], ranges: np.ndarray
) -> np.ndarray:
    """Return each channel's effect on the dense convolutions among `readers`, at most 1.

    An important channel gets more of the activation's range, and its weights less of theirs. A
    depthwise convolution has a scale for each channel, and so is indifferent.
    """
    convs = [x for x in readers if x.op_type == "Conv" and get_attribute(x, "group", 1) == 1]
    if not convs:
        return np.ones_like(ranges)
    weights = [abs(graph.get_constant(node.input[1])).max(axis=(2, 3)) for node in convs]
    effects = np.concatenate(weights) * ranges
    effects /= effects.max(axis=1, keepdims=True).clip(1e-12)
    return _clip_to_median_fraction(np.sqrt(np.square(effects).mean(axis=0)))


def _clip_to_median_fraction(values: np.ndarray) -> np.ndarray:
    """Raise `values` to `MIN_FRACTION_OF_MEDIAN` of the median of the positive ones."""
    median = float(np.median(values[values > 0])) if values.any() else 1.0
    return values.clip(MIN_FRACTION_OF_MEDIAN * median)
