"""`compile=True` in `finetune` and `load`."""

from functools import partial

import pytest
import torch

import pestzoo
from tests.support import DETERMINISTIC_OPTIONS, assert_same_training, train_tiny


@pytest.fixture(params=["recorded", pytest.param("inductor", marks=pytest.mark.slow)])
def graphs(request, monkeypatch):
    """The graphs that are compiled. Only a slow test generates code, which needs a C++ compiler."""
    recorded = []

    def compile_graph(graph, inputs):
        recorded.append(graph)
        return torch._inductor.compile(graph, inputs) if request.param == "inductor" else graph

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=compile_graph))
    return recorded


def test_compiled_training_equals_eager_training(graphs, shared_images, tmp_path):
    options = DETERMINISTIC_OPTIONS | {"device": "cpu"}
    expected = train_tiny(shared_images, tmp_path / "eager", **options)
    assert not graphs
    actual = train_tiny(shared_images, tmp_path / "compiled", compile=True, **options)
    assert graphs
    assert_same_training(actual.folder, expected.folder)


def test_compiled_prediction_is_one_graph_and_equals_eager_prediction(
    graphs, shared_run, shared_images
):
    paths = sorted(shared_images.glob("*/*.png"))
    expected = pestzoo.load(shared_run, device="cpu").predict(paths)
    actual = pestzoo.load(shared_run, device="cpu", compile=True).predict(paths, batch_size=20)
    assert len(graphs) == 1
    assert [(x.label, x.reason) for x in actual] == [(x.label, x.reason) for x in expected]
    assert [x.confidence for x in actual] == pytest.approx([x.confidence for x in expected], 1e-4)


def test_compiler_failure_is_a_one_line_error(shared_run, shared_images, monkeypatch):
    def raise_compiler_error(graph, inputs):
        raise OSError("No working C++ compiler found")

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=raise_compiler_error))
    classifier = pestzoo.load(shared_run, device="cpu", compile=True)
    with pytest.raises(pestzoo.PestzooError, match=r"^torch.compile failed.*Omit compile=True.$"):
        classifier.predict(shared_images / "red/0.png")
