"""pestzoo neither changes nor depends on the global state of the program that imports it."""

import ast
import logging
import pickle
import random
import re
from graphlib import TopologicalSorter
from unittest import mock

import grimp
import numpy as np
import pillow_heif
import pytest
import torch
from PIL import Image

import pestzoo
from tests.support import (
    COLORS,
    ROOT,
    load_weights,
    make_images,
    make_noisy_image,
    run_python_preloaded,
    save_small_ensemble,
    train_tiny,
)

GLOBAL_SETTINGS_SCRIPT = """
import logging, os, sys, warnings, timm, torch
from PIL import Image, ImageFile

def get_settings():
    pillow = (Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES, Image.core.get_block_size())
    process = (dict(os.environ), logging.root.level, [*logging.root.handlers])
    return pillow, process, sorted(Image.OPEN), [*warnings.filters]

before = get_settings()
import pestzoo
pestzoo.BalancedFocalLoss()(pestzoo.layers.GeM()(torch.rand(2, 3, 4, 4)), torch.arange(2))
assert get_settings() == before
pestzoo.load("am_msff_mnv3.beans").predict(sys.argv[1])
assert "HEIF" not in Image.OPEN
"""


def test_import_and_layer_use_change_no_global_setting(tmp_path):
    pillow_heif.from_pillow(Image.new("RGB", (64, 64), "green")).save(tmp_path / "leaf.heic")
    run_python_preloaded("-c", GLOBAL_SETTINGS_SCRIPT, tmp_path / "leaf.heic", cwd=ROOT)


def test_finetune_and_evaluate_preserve_the_random_state(shared_images, tmp_path):
    def get_random_states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    before = get_random_states()
    run = train_tiny(shared_images, tmp_path, model="resnet18", lr=1e-4)
    pestzoo.evaluate(run, shared_images)
    assert get_random_states() == before


@pytest.mark.parametrize(("level", "line_count"), [(logging.WARNING, 2), (logging.ERROR, 0)])
def test_logger_level_silences_messages_and_progress_bars(
    level, line_count, image_directory, tmp_path, caplog, capfd
):
    (image_directory / "red/0.png").write_bytes(b"")
    with caplog.at_level(level, "pestzoo"):
        train_tiny(image_directory, tmp_path / "run", epochs=8)
    stdout, stderr = capfd.readouterr()
    # One warning names the empty file. The other reports that the border color predicts the class.
    warning_count = sum(bool(re.search(r"0\.png|border", line)) for line in stderr.splitlines())
    assert (stdout, len(stderr.splitlines()), warning_count) == ("", line_count, line_count)
    assert [record.name for record in caplog.records].count("pestzoo") == line_count


def test_user_console_handler_receives_each_message_once(image_directory, capsys):
    (image_directory / "red/notes.xyz").write_bytes(b"x")
    with mock.patch.object(logging.root, "handlers", [handler := logging.StreamHandler()]):
        handler.setFormatter(logging.Formatter("user: %(message)s"))
        pestzoo.audit(image_directory)
    (line,) = capsys.readouterr().err.splitlines()
    assert re.match(r"user: \D*1 file", line)


def test_error_message_formats_an_option_for_the_cli_or_python(command, tmp_path):
    make_images(tmp_path, {"bean/red": 1, "bean/blue": 1, "corn/red": 1, "corn/green": 1})
    assert "--class-depth 2" in command("audit", tmp_path)[2]
    with pytest.raises(pestzoo.PestzooError, match="class_depth=2"):
        pestzoo.audit(tmp_path)


def test_only_the_cli_package_contains_flag_strings():
    constants = [
        node.value
        for path in (ROOT / "pestzoo").rglob("*.py")
        if not path.is_relative_to(ROOT / "pestzoo/cli")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Constant)
    ]
    flags = [word for constant in constants for word in str(constant).split() if word[:2] == "--"]
    # `format_option` builds negative flags from this prefix.
    assert [flag for flag in flags if flag[2:3].isalpha()] == ["--no-"]


def test_no_import_cycle_passes_through_a_package_init():
    """import-linter compares only siblings, so it misses a package that its own module imports."""
    graph = grimp.build_graph("pestzoo", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert imports["pestzoo"]
    TopologicalSorter(imports).prepare()


def test_predict_registers_no_hook_and_runs_one_forward_pass(shared_run):
    classifier, batch_sizes = pestzoo.load(shared_run), []
    classifier.model.register_forward_pre_hook(lambda _, inputs: batch_sizes.append(len(inputs[0])))
    with mock.patch.object(torch.nn.Module, "register_forward_pre_hook") as register:
        classifier.predict([make_noisy_image(color) for color in COLORS.values()])
    assert (batch_sizes, register.call_count) == ([3], 0)


@pytest.mark.parametrize("name", ["am_msff_mnv3.beans", None])
def test_classifier_supports_inference_mode_autocast_pickling_and_tracing(name, shared_run):
    image, batch = make_noisy_image(COLORS["red"]), torch.randn(1, 3, 64, 64)
    expected = pestzoo.load(name or shared_run, device="cpu").heatmap(image).weights
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        classifier = pestzoo.load(name or shared_run, device="cpu")
        np.testing.assert_array_equal(classifier.heatmap(image).weights, expected)
    assert pickle.loads(pickle.dumps(classifier)).predict(image) == classifier.predict(image)
    traced = torch.fx.symbolic_trace(classifier.model)
    torch.testing.assert_close(traced(batch), classifier.model(batch))


def test_finetune_ignores_the_callers_inference_mode(shared_images, tmp_path):
    with torch.inference_mode():
        actual = train_tiny(shared_images, tmp_path / "inside")
    expected = train_tiny(shared_images, tmp_path / "outside")
    assert load_weights(actual.folder) == load_weights(expected.folder)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("has_probe", [False, True])
def test_finetune_ignores_the_callers_autocast(has_probe, precision, shared_images, tmp_path):
    options = {"precision": precision, "epochs": 2, "device": "cpu"}
    if has_probe:
        options["model"] = save_small_ensemble(tmp_path / "pretrained")
    expected = train_tiny(shared_images, tmp_path / "outside", **options)
    with torch.autocast("cpu", torch.bfloat16):
        actual = train_tiny(shared_images, tmp_path / "inside", **options)
        assert torch.is_autocast_enabled("cpu")
        assert torch.is_autocast_cache_enabled()
    assert load_weights(actual.folder) == load_weights(expected.folder)
    for key in ("train_loss", "val_loss"):
        assert [row[key] for row in actual.history] == [row[key] for row in expected.history]
