"""An exported file as the model of `load`, `predict` and `eval`."""

import json
import shutil

import onnx
import pytest
from PIL import Image

import pestzoo
from pestzoo import PestzooError
from tests.support import make_noisy_image

# From green to red, and one OOD image.
IMAGES = [make_noisy_image((60 + x, 190 - x, 60), x) for x in range(0, 128, 4)]
IMAGES.append(Image.new("RGB", (40, 40), "blue"))


@pytest.fixture(scope="module")
def model_path(shared_run, build_once):
    def export_model(directory):
        pestzoo.export(shared_run, directory / "Model.ONNX").metadata_path.unlink()

    return build_once("exported-model", export_model) / "Model.ONNX"


@pytest.mark.parametrize("classes", [None, ["blue", "red"]])
def test_loaded_file_predicts_as_its_checkpoint_does(classes, model_path, shared_run):
    classifier = pestzoo.load(shared_run)
    expected = classifier.predict(IMAGES, classes=classes)
    actual = pestzoo.load(model_path).predict(IMAGES, classes=classes)
    assert {"", "unfamiliar"} <= {x.reason for x in actual}
    for x, y, whole in zip(actual, expected, classifier.predict(IMAGES), strict=True):
        assert x.probabilities == pytest.approx(y.probabilities, abs=1e-3)
        # The file has no OOD score, so an image that fails both thresholds has a low confidence.
        is_low = whole.confidence < classifier._backend.thresholds.confidence
        assert (x.label, x.reason) == (y.label, "low confidence" if is_low else y.reason)


def test_file_with_a_fixed_batch_size_takes_any_number_of_images(shared_run, model_path, tmp_path):
    classifier = pestzoo.load(pestzoo.export(shared_run, tmp_path / "m.onnx", batch_size=7))
    expected = [x.confidence for x in pestzoo.load(model_path).predict(IMAGES)]
    for batch_size in (None, 10):
        actual = classifier.predict(IMAGES, batch_size=batch_size)
        assert [x.confidence for x in actual] == pytest.approx(expected, abs=1e-5)


def test_commands_take_a_file(command, model_path, shared_run, shared_images, tmp_path):
    status, out, _ = command("predict", model_path, shared_images / "red/0.png", "--json")
    assert (status, json.loads(out)["label"]) == (0, "red")
    status, out, err = command("eval", model_path, shared_images, "--report", tmp_path / "r.html")
    assert status == 0
    assert "may have been trained on any of them" in out + err
    actual = pestzoo.evaluate(model_path, shared_images)
    expected = pestzoo.evaluate(shared_run, shared_images, split="all")
    assert (actual["photos"], actual["trained_on"]) == (60, None)
    assert actual["per_class"] == expected["per_class"]


@pytest.mark.parametrize(
    "options",
    [{"answer_share": 0.9}, {"target_accuracy": 0.9}, {"device": "cuda"}, {"compile": True}],
)
def test_file_refuses_options_that_it_cannot_apply(options, model_path):
    with pytest.raises(PestzooError, match=f"{next(iter(options))}=.* an ONNX file"):
        pestzoo.load(model_path, **options)


def test_file_refuses_heatmaps_embeddings_and_training(
    command, model_path, shared_images, tmp_path
):
    classifier = pestzoo.load(model_path)
    for function in (classifier.heatmap, classifier.embed):
        with pytest.raises(PestzooError, match="Load the checkpoint instead"):
            function(IMAGES[0])
    for arguments in [
        ("predict", model_path, shared_images, "--heatmaps", tmp_path / "maps"),
        ("train", shared_images, "--model", model_path, "--out", tmp_path / "run"),
        ("export", model_path, "--out", tmp_path / "again.onnx"),
    ]:
        status, _, err = command(*arguments)
        assert (status, "ONNX file" in err, "checkpoint" in err) == (1, True, True)


@pytest.mark.parametrize(
    ("key", "value", "pattern"),
    [
        ("preprocessing", None, "Export the model again"),
        ("labels", '["a", "b"]', "one unique label for each of 3"),
        ("labels", "[", "Expecting value"),
        ("preprocessing", '{"input_size": [3, 99999, 99999]}', "input_size must be"),
    ],
)
def test_invalid_metadata_is_named(key, value, pattern, model_path, tmp_path):
    model = onnx.load_from_string(model_path.read_bytes())
    metadata = {entry.key: entry.value for entry in model.metadata_props} | {key: value}
    onnx.helper.set_model_props(model, {key: x for key, x in metadata.items() if x})
    onnx.save(model, tmp_path / "edited.onnx")
    with pytest.raises(PestzooError, match=rf"Cannot load .*edited\.onnx: .*{pattern}"):
        pestzoo.load(tmp_path / "edited.onnx")


def test_missing_or_truncated_file_is_named(model_path, tmp_path):
    with pytest.raises(PestzooError, match=r"a\.onnx: No such file"):
        pestzoo.load(tmp_path / "a.onnx")
    (tmp_path / "a.onnx").write_bytes(model_path.read_bytes()[:999])
    with pytest.raises(PestzooError, match=r"a\.onnx: ONNX Runtime cannot"):
        pestzoo.load(tmp_path / "a.onnx")


def test_run_directory_may_have_the_suffix_of_a_file(shared_run, tmp_path):
    assert pestzoo.load(shutil.copytree(shared_run, tmp_path / "run.onnx")).has_heatmaps
