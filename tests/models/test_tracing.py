import pytest
import timm
import torch
from torch import nn

from pestzoo.models.tracing import trace_model

INPUT_SIZE = (3, 2, 2)


def test_trace_counts_flops_and_finds_unused_parameters():
    model = nn.Sequential(nn.Flatten(), nn.Linear(12, 5))
    trace = trace_model(model, INPUT_SIZE)
    assert (trace.flops, trace.has_unused_parameters) == (2 * 12 * 5, False)
    model.unused = nn.Parameter(torch.zeros(1))
    assert trace_model(model, INPUT_SIZE).has_unused_parameters


@pytest.mark.parametrize("return_value", [None, "1", ()])
def test_trace_ignores_a_get_classifier_that_returns_no_module(return_value):
    model = nn.Sequential(nn.Flatten(), nn.Linear(12, 5))
    model.get_classifier = lambda: return_value
    assert trace_model(model, INPUT_SIZE).classifier is model[1]


def test_trace_finds_only_a_classifier_whose_output_is_the_logits():
    model = timm.create_model("test_vit", num_classes=64).eval()
    assert trace_model(model, (3, 160, 160)).classifier is model.head
    model = nn.Sequential(nn.Flatten(), nn.Linear(12, 3), nn.Tanh())
    assert trace_model(model, INPUT_SIZE).classifier is None
