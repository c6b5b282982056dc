"""`EditableGraph`: a copy of an exported graph, with the lookups that quantization needs."""

import copy
import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from pestzoo.inference.backends.onnx_runtime import (
    PROBABILITIES,
    OnnxRuntimeBackend,
    create_batches,
    get_fixed_batch_size,
)

if TYPE_CHECKING:
    from onnx import ModelProto, NodeProto

# The number of images whose activations of all layers may be in memory at once.
MAX_IMAGES_IN_MEMORY = 16


class EditableGraph:
    """Reads and rewrites the constants of a copy of `model`.

    Attributes:
        model: The copy.
        readers: The nodes that read each tensor, by its name, as they were in `model`.
        classification_nodes: The nodes that the probabilities depend on, in order. The others
            compute the OOD score, which needs full precision.
    """

    def __init__(self, model: ModelProto) -> None:
        self.model = copy.deepcopy(model)
        self._constants = {tensor.name: tensor for tensor in self.model.graph.initializer}
        self.readers: dict[str, list[NodeProto]] = defaultdict(list)
        self.classification_nodes: list[NodeProto] = []
        required_names = {PROBABILITIES}
        for node in reversed(self.model.graph.node):
            for name in node.input:
                self.readers[name].append(node)
            if required_names.intersection(node.output):
                required_names.update(node.input)
                self.classification_nodes.insert(0, node)

    def list_weighted_nodes(self, *op_types: str) -> list[NodeProto]:
        """Return the classification nodes of `op_types` whose second input is a constant."""
        nodes = (node for node in self.classification_nodes if node.op_type in op_types)
        return [node for node in nodes if node.input[1] in self._constants]

    def is_editable(self, node: NodeProto) -> bool:
        """Return whether the weight and any bias of `node` are constants that only it reads."""
        return all(x in self._constants and len(self.readers[x]) == 1 for x in node.input[1:])

    def is_editable_conv(self, node: NodeProto) -> bool:
        """Return whether `node` is a 2D convolution that `is_editable`."""
        is_conv = node.op_type == "Conv" and self.is_editable(node)
        return is_conv and len(self.get_shape(node.input[1])) == 4

    def get_shape(self, name: str) -> tuple[int, ...]:
        """Return the shape of the constant `name`."""
        return tuple(self._constants[name].dims)

    def get_constant(self, name: str) -> np.ndarray:
        """Return the values of the constant `name`."""
        from onnx import numpy_helper

        return numpy_helper.to_array(self._constants[name])

    def set_constant(self, name: str, values: np.ndarray) -> None:
        """Replace or add the constant `name`, in float32."""
        from onnx import numpy_helper

        if name not in self._constants:
            self._constants[name] = self.model.graph.initializer.add()
        self._constants[name].CopyFrom(numpy_helper.from_array(values.astype(np.float32), name))

    def scale_input(self, node: NodeProto, factors: np.ndarray) -> None:
        """Insert a node that multiplies the first input of `node` by `factors`."""
        from onnx import helper

        name, nodes = f"{node.name}.scaled", self.model.graph.node
        self.set_constant(f"{name}.factors", factors)
        product = helper.make_node("Mul", [node.input[0], f"{name}.factors"], [name], name)
        nodes.insert(next(i for i, x in enumerate(nodes) if x.output == node.output), product)
        node.input[0] = name

    def iter_activations(
        self, names: Collection[str], images: Sequence[np.ndarray]
    ) -> Iterator[dict[str, np.ndarray]]:
        """Yield some of the tensors `names` for a batch of uint8 `images` (H, W, 3), until all are.

        A graph with a large fixed batch size runs several times, to bound the memory.
        """
        batch_size, names = get_fixed_batch_size(self.model), sorted(set(names))
        pass_count = min(len(names), math.ceil((batch_size or 1) / MAX_IMAGES_IN_MEMORY))
        for index in range(pass_count):
            model = copy.deepcopy(self.model)
            model.graph.ClearField("output")
            for name in names[index::pass_count]:
                model.graph.output.add(name=name)
            backend = OnnxRuntimeBackend(model)
            for batch, image_count in create_batches(images, batch_size):
                outputs = backend.run_batch(batch).items()
                yield {k: x[:image_count] if len(x) == len(batch) else x for k, x in outputs}

    def measure_channel_maxima(
        self, names: Collection[str], images: Sequence[np.ndarray], channel_axis: int
    ) -> dict[str, np.ndarray]:
        """Return the largest magnitude in each channel of the tensors `names`, over `images`."""
        maxima = dict.fromkeys(names, np.zeros(1, np.float32))
        for activations in self.iter_activations(names, images):
            for name, x in activations.items():
                axes = tuple(axis for axis in range(x.ndim) if axis != channel_axis % x.ndim)
                maxima[name] = np.maximum(maxima[name], abs(x).max(axis=axes))
        return maxima


def get_attribute(node: NodeProto, name: str, default: Any) -> Any:
    """Return the attribute `name` of `node`, or `default` if it has none."""
    from onnx import helper

    return next((helper.get_attribute_value(x) for x in node.attribute if x.name == name), default)
