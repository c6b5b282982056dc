"""Exported files give `predict`'s results in the runtimes that applications ship."""

import json
import subprocess
from itertools import product
from pathlib import Path

import numpy as np
import pytest

import pestzoo
from examples.predict_onnx import load_pixels
from pestzoo.training.plan import DEFAULT_STUDENT

pytestmark = pytest.mark.slow

NODE_PACKAGES = [f"onnxruntime-1.{minor}" for minor in (17, 18, 19, 20, 23)] + ["onnxruntime-web"]
PLAIN_MODEL = DEFAULT_STUDENT
PYTHON_SCRIPT = Path(__file__).with_name("run_model.py")
LEAF_COUNT = 6
CASES = list(product((PLAIN_MODEL, "am_msff_mnv3.beans", "beans"), (False, True)))


@pytest.fixture(scope="module", params=CASES, ids=lambda case: case[0] + "-int8" * case[1])
def case(request):
    return request.param


@pytest.fixture(scope="module")
def model(case, build_once, real_data):
    """A ready model's name, or the directory of a run of a plain timm model."""
    if case[0] != PLAIN_MODEL:
        return case[0]

    def train_probe(directory):
        pestzoo.finetune(real_data / "beans", PLAIN_MODEL, out=directory, recipe="probe")

    return build_once("plain-run", train_probe)


@pytest.fixture(scope="module")
def check_command(case, model, export_once, real_data, tmp_path_factory):
    """A function that checks the outputs of a `run_model` command, on leaves and two insects."""
    int8, pixels_path = case[1], tmp_path_factory.mktemp("pixels") / "pixels.bin"
    model_path = export_once(model, int8)
    paths = sorted(real_data.glob("beans/test/*/*"))[::22][:LEAF_COUNT]
    paths += sorted(real_data.glob("forest99/test/*/*"))[:2]
    rule = json.loads(model_path.with_suffix(".json").read_bytes())["resize"]
    pixels = np.stack([load_pixels(path, rule) for path in paths])
    pixels.tofile(pixels_path)
    # The oracle is PyTorch, or for an 8-bit file the installed ONNX Runtime.
    predictions = pestzoo.load(model_path if int8 else model, device="cpu").predict(paths)
    expected = np.array([list(prediction.probabilities.values()) for prediction in predictions])
    expected_unsure = [prediction.unsure for prediction in predictions]
    assert set(expected_unsure) == {False, True}

    def check_outputs(*command):
        arguments = map(str, [*command, model_path, pixels_path, *pixels.shape[:3]])
        probabilities, unsure = json.loads(subprocess.check_output(list(arguments)))
        actual = np.reshape(probabilities, expected.shape)
        assert list(map(bool, unsure)) == expected_unsure
        if int8:  # Runtimes round quantized activations differently.
            np.testing.assert_allclose(actual[:LEAF_COUNT], expected[:LEAF_COUNT], atol=0.05)
        else:
            np.testing.assert_allclose(actual, expected, atol=1e-3)

    return check_outputs


@pytest.mark.parametrize("package", NODE_PACKAGES)
def test_onnx_runtime_release_matches_predict(package, check_command, node_project):
    check_command("node", node_project / "run_model.js", package)


def test_openvino_matches_predict(check_command, runtime_python):
    check_command(runtime_python, PYTHON_SCRIPT, "openvino")


def test_opencv_matches_predict(model, check_command, runtime_python, request):
    if isinstance(model, str):
        reason = "OpenCV 5.1 fails on the papers' modules, and crashes on the default model"
        mark = pytest.mark.xfail(raises=subprocess.CalledProcessError, strict=True, reason=reason)
        request.applymarker(mark)
    check_command(runtime_python, PYTHON_SCRIPT, "opencv")
