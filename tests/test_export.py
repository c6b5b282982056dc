"""ONNX export, 8-bit quantization, the ONNX Runtime backend and the example client."""

import json
import logging

import numpy as np
import onnx
import onnxruntime
import pytest
import timm
import torch
from PIL import Image

import pestzoo
from examples.predict_onnx import load_pixels
from pestzoo import PestzooError
from pestzoo.data.decoding.images import load_image
from pestzoo.data.preprocessing import Preprocessing
from pestzoo.exporting.graph import ExportModule, convert_to_onnx, suppress_warnings
from pestzoo.exporting.images import select_quantization_images
from pestzoo.exporting.metadata import describe_resizing
from pestzoo.exporting.quantization import quantize_graph
from pestzoo.inference.backends.onnx_runtime import OnnxRuntimeBackend
from pestzoo.inference.module import InferenceModule
from pestzoo.uncertainty.calibration import Calibration
from tests.models.zoo import BACKBONES, create_perturbed_model
from tests.profiles import COLOR_SPACES, create_icc_profile
from tests.support import (
    COLORS,
    ROOT,
    make_noisy_image,
    make_textured_image,
    read_csv,
    run_python,
    run_python_preloaded,
    train_tiny,
)

RUN_WITHOUT_TORCH = """
import runpy, sys

sys.modules.update(torch=None, pestzoo=None)
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""
# It runs a script up to its import of ONNX Runtime, with the variable set to 0 and then unset.
PRINT_TELEMETRY_SETTINGS = """
import contextlib, os, runpy, sys

class StopScript(BaseException):
    pass

def print_setting(event, arguments):
    if event == "import" and arguments[0].partition(".")[0] == "onnxruntime":
        print(os.environ.get("ORT_DISABLE_TELEMETRY"))
        raise StopScript

sys.addaudithook(print_setting)
del sys.argv[0]
os.environ["ORT_DISABLE_TELEMETRY"] = "0"
for _ in range(2):
    with contextlib.suppress(StopScript):
        runpy.run_path(sys.argv[0], run_name="__main__")
    del os.environ["ORT_DISABLE_TELEMETRY"]
"""


def create_export_module(model, side):
    """Wrap an uncalibrated `model` for square inputs of `side` pixels."""
    preprocessing = Preprocessing(
        (3, side, side), "bicubic", (0.5,) * 3, (0.25,) * 3, 1.0, "squash"
    )
    module = InferenceModule(model, preprocessing, Calibration())
    return ExportModule(module, module.calibration.get_thresholds(None))


def create_pixels(count, side):
    return [np.asarray(make_textured_image(seed).resize((side, side))) for seed in range(count)]


def compute_probabilities(graph, images):
    return OnnxRuntimeBackend(graph).run(images)["probabilities"]


def run_exported_file(exported, paths):
    """Return the probabilities and `unsure`, computed as a client without pestzoo would."""
    rule = json.loads(exported.metadata_path.read_bytes())["resize"]
    pixels = np.stack([load_pixels(path, rule) for path in paths])
    return onnxruntime.InferenceSession(exported.path).run(None, {"pixels": pixels})


def assert_export_matches_predict(exported, model, paths):
    probabilities, unsure = run_exported_file(exported, paths)
    predictions = pestzoo.load(model).predict(paths)
    expected = [list(prediction.probabilities.values()) for prediction in predictions]
    np.testing.assert_allclose(probabilities, expected, atol=1e-3)
    assert unsure.tolist() == [prediction.unsure for prediction in predictions]
    assert probabilities.argmax(axis=1).tolist() == np.argmax(expected, axis=1).tolist()


@pytest.fixture(scope="module")
def exported(shared_run, tmp_path_factory):
    """The shared run's export, made under a caller's autocast, which must have no effect."""
    with torch.autocast("cpu", torch.bfloat16):
        return pestzoo.export(shared_run, tmp_path_factory.mktemp("export") / "model.onnx")


@pytest.fixture
def image_paths(tmp_path):
    """Three in-distribution images and one OOD image."""
    for index, color in enumerate((*COLORS.values(), (255, 0, 130))):
        Image.fromarray(make_noisy_image(color)).save(tmp_path / f"{index}.png")
    return sorted(tmp_path.glob("*.png"))


@pytest.mark.parametrize("batch_size", [1, 4])
def test_exported_file_matches_predict(batch_size, exported, shared_run, image_paths):
    assert_export_matches_predict(exported, shared_run, image_paths[:batch_size])


def test_exported_file_is_self_contained_and_has_no_source_paths(exported):
    file_names = sorted(path.name for path in exported.path.parent.iterdir())
    assert file_names == ["model.json", "model.onnx"]
    model = onnx.load(exported.path)
    onnx.checker.check_model(model, full_check=True)
    metadata = {entry.key: json.loads(entry.value) for entry in model.metadata_props}
    assert metadata == json.loads(exported.metadata_path.read_bytes())
    assert metadata["labels"] == ["blue", "green", "red"]
    assert [output.name for output in model.graph.output] == ["probabilities", "unsure"]
    assert b".py" not in exported.path.read_bytes()


def test_export_ignores_caller_autocast(exported):
    graph = onnx.shape_inference.infer_shapes(onnx.load(exported.path)).graph
    types = {value.type.tensor_type.elem_type for value in graph.value_info}
    assert onnx.TensorProto.FLOAT in types
    assert onnx.TensorProto.BFLOAT16 not in types


def test_exported_file_casts_its_input_first_and_suits_onnx_runtime_1_17(exported):
    model = onnx.load(exported.path)
    assert [node.op_type for node in model.graph.node if "pixels" in node.input] == ["Cast"]
    assert model.ir_version <= 9
    assert "BatchNormalization" not in {node.op_type for node in model.graph.node}


def test_example_client_runs_without_torch(exported, image_paths):
    script = ROOT / "examples/predict_onnx.py"
    result = run_python("-c", RUN_WITHOUT_TORCH, script, exported.path, *image_paths)
    assert [line.split()[1] for line in result.stdout.splitlines()] == [*COLORS, "UNSURE"]


def test_example_client_converts_color_profiles_as_predict_does(exported, tmp_path):
    rule = json.loads(exported.metadata_path.read_bytes())["resize"]
    wide_gamut_path, srgb_path = tmp_path / "wide_gamut.png", tmp_path / "srgb.png"
    profile = create_icc_profile(*COLOR_SPACES["ProPhoto"])
    make_textured_image(0).save(wide_gamut_path, icc_profile=profile)
    load_image(wide_gamut_path).save(srgb_path)
    assert np.array_equal(load_pixels(wide_gamut_path, rule), load_pixels(srgb_path, rule))


def test_example_client_disables_telemetry_unless_the_variable_is_set():
    result = run_python("-c", PRINT_TELEMETRY_SETTINGS, ROOT / "examples/predict_onnx.py")
    assert result.stdout.split() == ["0", "1"]


def test_export_disables_telemetry_unless_the_variable_is_set(shared_run, tmp_path):
    # `tests.support` registers the run's architecture. If it imported ONNX Runtime, the audit hook
    # would print nothing.
    code = f"import tests.support\n{PRINT_TELEMETRY_SETTINGS}"
    arguments = ["export", shared_run, "--out", tmp_path / "model.onnx"]
    result = run_python_preloaded("-c", code, ROOT / "pestzoo/__main__.py", *arguments, cwd=ROOT)
    assert result.stdout.split() == ["0", "1"]


@pytest.mark.parametrize("crop_mode", ["squash", "center", "border"])
@pytest.mark.parametrize("crop_pct", [1.0, 0.875])
@pytest.mark.parametrize("size", [(161, 120), (97, 250), (30, 31)])
def test_resize_metadata_reproduces_timm_pixels(crop_mode, crop_pct, size, tmp_path):
    config = {"input_size": (3, 64, 64), "interpolation": "bicubic", "crop_mode": crop_mode}
    config |= {"crop_pct": crop_pct, "mean": (0.2, 0.4, 0.6), "std": (1, 1, 1)}
    image = make_textured_image(0).resize(size)
    image.putalpha(make_textured_image(1).resize(size).convert("L"))
    image.save(tmp_path / "image.png")
    expected = timm.data.create_transform(**config, normalize=False)(load_image(image))
    actual = load_pixels(tmp_path / "image.png", describe_resizing(Preprocessing(**config)))
    np.testing.assert_array_equal(actual, expected.permute(1, 2, 0))


def test_int8_export_with_fixed_batch_size_and_unlabeled_images(
    command, shared_run, shared_images, tmp_path
):
    options = ["--batch-size", 7, "--int8", "--data", shared_images / "red", "--answer-share", 0.9]
    status, out, _ = command("export", shared_run, "--out", tmp_path / "m.onnx", *options)
    assert status == 0
    assert "On 20 images, which also calibrated it" in out
    assert "no labels" in out
    assert onnxruntime.InferenceSession(tmp_path / "m.onnx").get_inputs()[0].shape == [7, 32, 32, 3]
    assert json.loads((tmp_path / "m.json").read_bytes())["answer_share"] == 0.9


def test_int8_activations_tolerate_an_outlier_channel():
    model = timm.create_model(
        "test_convnext", num_classes=5, dims=(64, 64, 64, 64), ls_init_value=1.0
    )
    torch.nn.init.normal_(model.head.fc.weight, std=0.3)
    for block in (block for stage in model.stages for block in stage.blocks):
        torch.nn.init.normal_(block.mlp.fc1.weight, std=0.2)
        block.norm.weight.data[0] = 1000
        block.mlp.fc1.weight.data[:, 0] /= 1000
    float_graph = convert_to_onnx(create_export_module(model, 32), None)
    images = create_pixels(24, 32)
    int8_graph, int8_tensors = quantize_graph(float_graph, images[:16])
    assert int8_tensors == "weights and activations"
    expected, actual = (compute_probabilities(x, images[16:]) for x in (float_graph, int8_graph))
    assert abs(actual - expected).max() < 0.05 < np.ptp(expected, axis=0).max()


def test_int8_rejects_weights_that_exceed_the_error_limit():
    layer = torch.nn.Linear(3 * 32 * 32, 2, bias=False)
    # The outlier sets each row's scale, so that 8 bits round all other weights to 0.
    layer.weight.data = torch.tensor([[0.002], [-0.002]]).repeat(1, layer.in_features)
    layer.weight.data[:, 0] = 10
    model = torch.nn.Sequential(torch.nn.Flatten(), layer)
    graph = convert_to_onnx(create_export_module(model, 32), None)
    with pytest.raises(PestzooError, match=r"8-bit weights change .* probabilities by 0\.[1-5]"):
        quantize_graph(graph, create_pixels(8, 32))


def test_int8_calibrates_on_validation_and_scores_test_split(shared_images, tmp_path):
    run = train_tiny(shared_images, tmp_path, test_fraction=0.2).folder
    images = select_quantization_images(shared_images, None, 1, run, list(COLORS))
    splits = {shared_images / row["path"]: row["split"] for row in read_csv(run / "split.csv")}
    assert {splits[record.path] for record in images.calibration_records} == {"val"}
    assert {splits[record.path] for record in images.evaluation_records} == {"test"}


def test_suppress_warnings_leaves_no_root_log_handler(monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    with suppress_warnings():
        logging.warning("ONNX Runtime's quantizer logs through the root logger.")
    assert logging.root.handlers == []


def test_convert_to_onnx_rejects_an_implicitly_fixed_batch_size():
    model = timm.create_model("plain_net", num_classes=3)
    model.register_forward_hook(lambda _, x, logits: torch.stack(list(logits)))
    with pytest.raises(PestzooError, match="`batch_size`"):
        convert_to_onnx(create_export_module(model, 8), None)


def test_export_writes_nothing_if_the_graph_disagrees(shared_run, tmp_path, monkeypatch):
    def convert_and_change_model(module, batch_size):
        graph = convert_to_onnx(module, batch_size)
        module.module.model[0].bias.data += 0.3
        return graph

    monkeypatch.setattr("pestzoo.exporting.export.convert_to_onnx", convert_and_change_model)
    with pytest.raises(PestzooError, match="disagrees with PyTorch"):
        pestzoo.export(shared_run, tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "options", "pattern"),
    [
        ("existing.onnx", {}, r"existing\.json already exists"),
        ("new.json", {}, r"`out`.* \.onnx"),
        ("new.onnx", {"int8": True}, "`int8` and `data`"),
        ("new.onnx", {"batch_size": 0}, "batch_size.* 1 to 256"),
        ("new.onnx", {"int8": True, "data": "nowhere"}, "nowhere.* does not exist"),
    ],
)
def test_export_rejects_invalid_options(name, options, pattern, shared_run, tmp_path):
    (tmp_path / "existing.json").write_bytes(b"original")
    with pytest.raises(PestzooError, match=pattern):
        pestzoo.export(shared_run, tmp_path / name, **options)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"original"]


@pytest.mark.slow
def test_int8_export_of_a_zoo_model_keeps_accuracy_and_abstention(real_data, tmp_path):
    name, data = "am_msff_mnv3.beans", real_data / "beans"
    exported = pestzoo.export(name, tmp_path / "int8.onnx", int8=True, data=data)
    cost = exported.int8_cost
    assert cost["photos"] == 128
    assert cost["float_accuracy"] == pestzoo.evaluate(name, data)["accuracy"]
    assert cost["int8_accuracy"] >= cost["float_accuracy"] - 0.01
    float32_bytes = 4 * sum(weight.numel() for weight in pestzoo.load(name).model.parameters())
    assert exported.path.stat().st_size < float32_bytes / 3
    assert cost["int8_unsure"] <= 0.1
    _, unsure = run_exported_file(exported, sorted(real_data.glob("forest99/test/*/*"))[::16])
    assert unsure.mean() >= 0.95


@pytest.mark.slow
@pytest.mark.parametrize("name", BACKBONES)
def test_every_architecture_exports_with_a_dynamic_batch_size(name):
    module = create_export_module(create_perturbed_model(name), 96)
    graph, pixels = convert_to_onnx(module, None), np.stack(create_pixels(4, 96))
    expected = module(torch.from_numpy(pixels))[0].detach()
    np.testing.assert_allclose(compute_probabilities(graph, pixels), expected, atol=1e-4)


@pytest.mark.slow
def test_default_model_export_matches_predict(project, tmp_path):
    paths, run = sorted(project.glob("photos/*/*")), project / "runs/first"
    assert_export_matches_predict(pestzoo.export(run, tmp_path / "model.onnx"), run, paths)
