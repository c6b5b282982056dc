"""Rewrites of an exported graph that keep its function, so that older runtimes can load it."""

from typing import TYPE_CHECKING

import numpy as np

from pestzoo.exporting.editable_graph import get_attribute

if TYPE_CHECKING:
    from onnx import ModelProto

# The version that belongs to opset 18. ONNX Runtime 1.17 refuses the exporter's version 10.
IR_VERSION = 8
DEFAULT_EPSILON = 1e-5


def make_portable(model: ModelProto) -> None:
    """Rewrite `model` in place for ONNX Runtime 1.17 and later, and for TensorRT."""
    model.ir_version = IR_VERSION
    _cast_input_first(model)
    _expand_batch_norms(model)


def _cast_input_first(model: ModelProto) -> None:
    """Make a cast the only reader of the uint8 input. The exporter also takes its shape."""
    graph, input_name = model.graph, model.graph.input[0].name
    readers = [node for node in graph.node if input_name in node.input]
    cast = next(node for node in readers if node.op_type == "Cast")
    for node in readers:
        if node.op_type == "Shape":
            node.input[0] = cast.output[0]
    nodes = sorted(graph.node, key=lambda node: node.name != cast.name)
    graph.ClearField("node")
    graph.node.extend(nodes)


def _expand_batch_norms(model: ModelProto) -> None:
    """Replace each batch norm that was not folded into a convolution by a product and a sum.

    ONNX Runtime 1.18 to 1.20 fuse a batch norm into a preceding MatMul as a Gemm, which then fails
    if the input has rank 3.
    """
    from onnx import helper, numpy_helper

    graph, nodes = model.graph, []
    initializers = {tensor.name: tensor for tensor in graph.initializer}
    ranks = {value.name: len(value.type.tensor_type.shape.dim) for value in graph.value_info}
    for node in graph.node:
        is_batch_norm = node.op_type == "BatchNormalization" and len(node.output) == 1
        if not (
            is_batch_norm and ranks.get(node.input[0]) and initializers.keys() >= {*node.input[1:]}
        ):
            nodes.append(node)
            continue
        source, *parameter_names = node.input
        weight, bias, mean, variance = (
            numpy_helper.to_array(initializers[name]).astype(np.float64) for name in parameter_names
        )
        epsilon = get_attribute(node, "epsilon", DEFAULT_EPSILON)
        scale, prefix = weight / np.sqrt(variance + epsilon), node.output[0]
        shape = (-1,) + (1,) * (ranks[source] - 2)
        for suffix, values in (("scale", scale), ("shift", bias - mean * scale)):
            array = values.astype(np.float32).reshape(shape)
            graph.initializer.append(numpy_helper.from_array(array, f"{prefix}.{suffix}"))
        nodes += [
            helper.make_node(
                "Mul", [source, f"{prefix}.scale"], [f"{prefix}.scaled"], f"{prefix}.mul"
            ),
            helper.make_node(
                "Add", [f"{prefix}.scaled", f"{prefix}.shift"], [prefix], f"{prefix}.add"
            ),
        ]
    graph.ClearField("node")
    graph.node.extend(nodes)

    # A runtime warns of each initializer that no node reads.
    read_names = {name for node in nodes for name in node.input}
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name not in read_names:
            del graph.initializer[index]
