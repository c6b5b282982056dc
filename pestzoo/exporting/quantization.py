"""Quantization of an exported graph to 8 bits."""

import math
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING

import numpy as np

from pestzoo._utils.errors import PestzooError, summarize_error
from pestzoo._utils.logging import format_option, log_info
from pestzoo.exporting.editable_graph import EditableGraph
from pestzoo.exporting.equalization import equalize_conv_channels, smooth_matmul_inputs
from pestzoo.exporting.graph import OOD_SCORE, suppress_warnings
from pestzoo.exporting.rounding import round_conv_weights
from pestzoo.inference.backends.onnx_runtime import (
    PIXELS,
    PROBABILITIES,
    OnnxRuntimeBackend,
    create_batches,
    get_fixed_batch_size,
)
from pestzoo.uncertainty.thresholds import LOG_OOD_PRIOR_STD

if TYPE_CHECKING:
    from onnx import ModelProto, NodeProto

# Smaller tensors save little space, and are the most sensitive to rounding.
MIN_WEIGHT_COUNT = 4096
# The integer of a filter's largest weight. Sums of full-range products overflow on x86 CPUs without
# VNNI, so with 8-bit activations only a depthwise convolution gets the full range.
MAX_LEVEL, MAX_REDUCED_LEVEL = 127, 64
FUSED_OPS = ("Relu", "Clip", "Add", "MaxPool")
# The maximum mean total variation distance between an image's float32 and 8-bit probabilities.
MAX_PROBABILITY_ERROR = 0.04
# The maximum mean error of the log OOD score, in its standard deviations over the images.
MAX_OOD_ERROR = 0.2


def quantize_graph(model: ModelProto, images: Sequence[np.ndarray]) -> tuple[ModelProto, str]:
    """Quantize a graph's weights, and its activations if they stay within the error limits.

    Args:
        model: A float32 graph from `convert_to_onnx`. It is not modified.
        images: The uint8 images (H, W, 3) to calibrate on and to measure the error on.

    Returns:
        The 8-bit graph, and which tensors have 8 bits: "weights and activations" or "weights".

    Raises:
        PestzooError: 8-bit weights alone exceed the error limits.
    """
    expected = OnnxRuntimeBackend(model).run(images)
    try:
        candidate = _compress_weights(_quantize_activations(model, images))
        cause = _describe_excess_error(OnnxRuntimeBackend(candidate).run(images), expected)
        if cause is None:
            return candidate, "weights and activations"
        log_info(f"The activations stay in float32, as 8 bits would change the {cause}.")
    except Exception as error:  # The quantizer or the runtime may not support an operator.
        log_info(
            f"The activations stay in float32, as quantization failed: {summarize_error(error)}"
        )
    candidate = _compress_weights(_round_large_convs(model, images))
    if cause := _describe_excess_error(OnnxRuntimeBackend(candidate).run(images), expected):
        raise PestzooError(
            f"8-bit weights change this model's {cause}, so nothing was written. "
            f"Export it without {format_option('int8')}."
        )
    return candidate, "weights"


def _describe_excess_error(
    actual: Mapping[str, np.ndarray], expected: Mapping[str, np.ndarray]
) -> str | None:
    """Return which limit the error of the outputs `actual` exceeds, or None if neither."""
    error = abs(actual[PROBABILITIES] - expected[PROBABILITIES]).sum(axis=1).mean() / 2
    if not error <= MAX_PROBABILITY_ERROR:  # NaN also exceeds the limit.
        return f"probabilities by {error:.2g} on average (the limit is {MAX_PROBABILITY_ERROR})"
    log_ood_std = max(np.log(expected[OOD_SCORE]).std(), LOG_OOD_PRIOR_STD)
    error = abs(np.log(actual[OOD_SCORE] / expected[OOD_SCORE])).mean() / log_ood_std
    if not error <= MAX_OOD_ERROR:
        return f"log OOD scores by {error:.2g} standard deviations (the limit is {MAX_OOD_ERROR})"
    return None


def _quantize_activations(model: ModelProto, images: Sequence[np.ndarray]) -> ModelProto:
    """Quantize the weights and activations of the matrix products, or else of the convolutions."""
    graph = EditableGraph(model)

    def count_weights(*nodes: NodeProto) -> int:
        return sum(math.prod(graph.get_shape(node.input[1])) for node in nodes)

    matmuls = graph.list_weighted_nodes("MatMul")
    if count_weights(*matmuls) > count_weights(*graph.list_weighted_nodes("Conv", "Gemm")):
        # In ConvNeXt and the transformers, the other layers cost little and quantize poorly.
        nodes = [node for node in matmuls if count_weights(node) >= MIN_WEIGHT_COUNT]
        smooth_matmul_inputs(graph, nodes, images)
        return _run_quantizer(graph.model, nodes, images, {})

    nodes = _select_conv_nodes(graph)
    max_levels = {
        node.input[1]: MAX_LEVEL if graph.get_shape(node.input[1])[1] == 1 else MAX_REDUCED_LEVEL
        for node in nodes
        if node.op_type == "Conv"
    }
    equalize_conv_channels(graph, images)
    round_conv_weights(graph, max_levels, images)
    return _run_quantizer(graph.model, nodes, images, max_levels)


def _select_conv_nodes(graph: EditableGraph) -> list[NodeProto]:
    """Return the convolutions, and the operators between them that a runtime fuses in 8 bits."""
    # The first one has only 3 input channels, for which float32 is several times faster.
    selected = {node.output[0]: node for node in graph.list_weighted_nodes("Conv")[1:]}
    for node in graph.classification_nodes:
        inputs = node.input if node.op_type == "Add" else node.input[:1]
        if node.op_type in FUSED_OPS and selected.keys() >= set(inputs):
            selected[node.output[0]] = node
    return list(selected.values())


def _run_quantizer(
    model: ModelProto,
    nodes: Sequence[NodeProto],
    images: Sequence[np.ndarray],
    max_levels: Mapping[str, int],
) -> ModelProto:
    """Quantize `nodes` statically. A weight has 7 bits, unless `max_levels` gives it 8."""
    import onnx
    from onnxruntime.quantization import QuantType, quantize_static

    overrides = {
        name: [{"axis": 0, "reduce_range": False}]
        for name, max_level in max_levels.items()
        if max_level == MAX_LEVEL
    }
    feeds = ({PIXELS: batch} for batch, _ in create_batches(images, get_fixed_batch_size(model)))
    with tempfile.TemporaryDirectory() as directory, suppress_warnings():
        float_path, int8_path = Path(directory, "float.onnx"), Path(directory, "int8.onnx")
        onnx.save(model, float_path)
        quantize_static(
            float_path,
            int8_path,
            SimpleNamespace(get_next=lambda: next(feeds, None)),
            nodes_to_quantize=[node.name for node in nodes],
            op_types_to_quantize=sorted({node.op_type for node in nodes}),
            per_channel=True,
            reduce_range=True,
            activation_type=QuantType.QUInt8,
            extra_options={
                "OpTypesToExcludeOutputQuantization": ["MatMul"],
                "TensorQuantOverrides": overrides,
            },
        )
        return onnx.load(int8_path)


def _round_large_convs(model: ModelProto, images: Sequence[np.ndarray]) -> ModelProto:
    """Round the convolution weights that `_compress_weights` stores in int8, with less error."""
    graph = EditableGraph(model)
    names = [node.input[1] for node in graph.list_weighted_nodes("Conv")]
    large_names = [x for x in names if math.prod(graph.get_shape(x)) >= MIN_WEIGHT_COUNT]
    round_conv_weights(graph, dict.fromkeys(large_names, MAX_LEVEL), images)
    return graph.model


def _compress_weights(model: ModelProto) -> ModelProto:
    """Store large classification weights in int8, and other tensors in float16 where lossless.

    Inserted nodes restore float32, and a runtime constant-folds them when it loads the graph.
    """
    from onnx import TensorProto, helper, numpy_helper

    editable = EditableGraph(model)
    graph, decoding_nodes = editable.model.graph, []
    consumers = {name: node for node in editable.classification_nodes for name in node.input}
    for tensor in list(graph.initializer):
        name, values = tensor.name, numpy_helper.to_array(tensor)
        if values.dtype != np.float32 or values.size < MIN_WEIGHT_COUNT:
            continue
        if name in consumers and values.ndim in (2, 4):
            axes = 0 if consumers[name].op_type == "MatMul" else tuple(range(1, values.ndim))
            scales = abs(values).max(axis=axes, keepdims=True).clip(1e-12) / np.float32(MAX_LEVEL)
            compressed, cast_name = (values / scales).round().astype(np.int8), f"{name}.float"
            graph.initializer.append(numpy_helper.from_array(scales, f"{name}.scales"))
            scaling_nodes = [helper.make_node("Mul", [cast_name, f"{name}.scales"], [name])]
        elif np.array_equal(compressed := values.astype(np.float16), values):
            cast_name, scaling_nodes = name, []
        else:
            continue
        tensor.CopyFrom(numpy_helper.from_array(compressed, f"{name}.compressed"))
        cast_node = helper.make_node("Cast", [tensor.name], [cast_name], to=TensorProto.FLOAT)
        decoding_nodes += [cast_node, *scaling_nodes]
    nodes = decoding_nodes + list(graph.node)
    graph.ClearField("node")
    graph.node.extend(nodes)
    return editable.model
