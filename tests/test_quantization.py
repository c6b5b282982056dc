"""The equalization and the rounding that prepare a convolutional network for 8 bits."""

from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn

from pestzoo.exporting.editable_graph import EditableGraph
from pestzoo.exporting.equalization import equalize_conv_channels
from pestzoo.exporting.graph import convert_to_onnx
from pestzoo.exporting.quantization import quantize_graph
from pestzoo.exporting.rounding import round_conv_weights
from tests.test_export import compute_probabilities, create_export_module, create_pixels


class UnbalancedNet(nn.Module):
    """A residual network in which one channel of each activation is 300 times the others."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 16, 3, stride=2, padding=1)
        self.expand = nn.Conv2d(16, 32, 3, padding=1)
        self.depthwise = nn.Conv2d(32, 32, 3, padding=1, groups=32)
        self.project = nn.Conv2d(32, 16, 1, groups=2)
        self.classifier = nn.Linear(16, 5)
        with torch.no_grad():
            for layer in self.children():
                nn.init.kaiming_normal_(layer.weight)
            for writer in (self.stem, self.expand, self.project):
                writer.weight[0] *= 300
                writer.bias[0] *= 300
            for weight in (
                self.expand.weight[:, 0],
                self.depthwise.weight[0],
                self.classifier.weight[:, 0],
            ):
                weight /= 300

    def forward(self, images):
        x = self.stem(images).relu()
        x = x + self.project(self.depthwise(self.expand(x).relu()).relu())
        return self.classifier(x.mean(dim=(2, 3)))


@pytest.fixture(scope="module")
def float_graph():
    torch.manual_seed(0)
    return convert_to_onnx(create_export_module(UnbalancedNet(), 32), None)


@pytest.fixture(scope="module")
def images():
    return create_pixels(32, 32)


def test_equalization_keeps_the_function_and_evens_out_the_channels(float_graph, images):
    graph = EditableGraph(float_graph)
    names = [node.input[0] for node in graph.list_weighted_nodes("Conv")[1:3]]

    def measure_imbalances():
        maxima = graph.measure_channel_maxima(names, images, channel_axis=1)
        return [x.max() / np.median(x) for x in maxima.values()]

    assert min(measure_imbalances()) > 100
    equalize_conv_channels(graph, images)
    assert max(measure_imbalances()) < 5
    actual, expected = (compute_probabilities(x, images) for x in (graph.model, float_graph))
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_compensated_rounding_stays_on_the_grid_and_beats_nearest_rounding(float_graph, images):
    compensated, nearest = EditableGraph(float_graph), EditableGraph(float_graph)
    for graph in (compensated, nearest):
        equalize_conv_channels(graph, images)
    names = [node.input[1] for node in nearest.list_weighted_nodes("Conv")]
    round_conv_weights(compensated, dict.fromkeys(names, 7), images[:16])
    for name in names:
        weight = nearest.get_constant(name)
        steps = abs(weight).max(axis=(1, 2, 3), keepdims=True) / 7
        nearest.set_constant(name, (weight / steps).round() * steps)
        levels = compensated.get_constant(name) / steps
        np.testing.assert_allclose(levels, levels.round(), atol=1e-4)
        np.testing.assert_allclose(abs(levels).max(axis=(1, 2, 3)), 7, atol=1e-4)

    expected = compute_probabilities(float_graph, images[16:])
    compensated_error, nearest_error = (
        abs(compute_probabilities(graph.model, images[16:]) - expected).mean()
        for graph in (compensated, nearest)
    )
    assert compensated_error < nearest_error / 2


def test_convolutions_run_in_8_bits_despite_an_outlier_channel(float_graph, images, tmp_path):
    int8_graph, int8_tensors = quantize_graph(float_graph, images[:24])
    assert int8_tensors == "weights and activations"
    expected, actual = (compute_probabilities(x, images[24:]) for x in (float_graph, int8_graph))
    assert abs(actual - expected).max() < 0.03 < np.ptp(expected, axis=0).max() / 3

    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    onnxruntime.InferenceSession(int8_graph.SerializeToString(), options)
    counts = Counter(x.op_type for x in onnx.load(tmp_path / "optimized.onnx").graph.node)
    assert (counts["QLinearConv"], counts["Relu"], counts["QuantizeLinear"]) == (3, 0, 1)


@pytest.mark.parametrize("image_count", [1, 5])
def test_rounding_ignores_the_padding_of_a_fixed_batch(image_count, float_graph, images):
    torch.manual_seed(0)
    fixed_graph = convert_to_onnx(create_export_module(UnbalancedNet(), 32), batch_size=40)
    biases = []
    for graph in map(EditableGraph, (float_graph, fixed_graph)):
        convs = graph.list_weighted_nodes("Conv")
        round_conv_weights(graph, {node.input[1]: 7 for node in convs}, images[:image_count])
        biases.append(np.concatenate([graph.get_constant(node.input[2]) for node in convs]))
    np.testing.assert_allclose(*biases, rtol=1e-3, atol=1e-4)
