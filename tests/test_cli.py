"""The command-line interface."""

import csv
import functools
import inspect
import itertools
import json
import shutil
import socket
import sys
from unittest import mock

import pytest
from PIL import Image

import pestzoo
from pestzoo import cli
from pestzoo.cli.options import inherit_options
from tests.support import make_images, read_directory_contents, run_python_preloaded


def test_list_help_and_version_print_the_expected_text(command, monkeypatch):
    monkeypatch.setattr(pestzoo, "list_models", functools.cache(pestzoo.list_models))
    status, stdout, _ = command("list")
    assert status == 0
    assert "am_msff_r50.tv_in1k" in stdout
    assert json.loads(command("list", "--json")[1].splitlines()[0])["input_size"] == 224
    assert "non-commercial" in stdout
    assert all("non-commercial" in info.terms for info in pestzoo.list_models())
    assert "--model-kwargs" in command("train", "--help")[1]
    assert command("--version")[1].strip() == pestzoo.__version__


def test_train_has_every_option_of_finetune():
    actual, expected = (
        {
            name: parameter.default
            for name, parameter in inspect.signature(function).parameters.items()
        }
        for function in (cli.train, pestzoo.finetune)
    )
    assert actual == expected


@pytest.mark.parametrize("function", [cli.audit, cli.evaluate, cli.export, cli.publish, cli.train])
def test_every_inherited_option_has_help(function):
    for name, parameter in inspect.signature(function).parameters.items():
        assert parameter.annotation.__metadata__[-1].help, name


def test_inherit_options_takes_help_from_the_args_section_only():
    def resize(image_size: int = 1, keep_ratio: bool = False):
        """Resize an image.

        Args:
            image_size: The size, which
                `keep_ratio` applies to the `short` side.
            keep_ratio: Keep the aspect ratio.

        Returns:
            image_size: The new size.
        """

    command = inherit_options(resize)(lambda **options: None)
    annotation = inspect.signature(command).parameters["image_size"].annotation
    expected = "The size, which --keep-ratio applies to the `short` side."
    assert annotation.__metadata__[-1].help == expected


def test_train_passes_its_options_to_finetune(command, tmp_path):
    data = make_images(tmp_path / "data", {"blue": 4, "red": 4})
    options = (
        "--model am_msff_r18 --no-pretrained --epochs 1 --img-size 32 --lr 1e-4 --loss logit "
        "--model-kwargs rga=false msff_width=8 wiring=paper grids=(2,2,2,2) --seed 5 --device cpu"
    )
    status, stdout, _ = command("train", data, "--out", tmp_path / "run", *options.split())
    assert (status, stdout.count("\n")) == (0, 1)
    config = json.loads((tmp_path / "run/config.json").read_bytes())
    arguments = {"rga": False, "msff_width": 8, "wiring": "paper", "grids": [2, 2, 2, 2]}
    assert arguments.items() <= config["model_args"].items()
    assert {"lr": 1e-4, "loss": "logit", "seed": 5}.items() <= config["pestzoo"]["recipe"].items()
    assert config["pestzoo"]["base_models"] == []


def test_eval_prints_the_result_of_evaluate(command, shared_run, shared_images):
    _, stdout, _ = command("eval", shared_run, shared_images, "--json")
    assert json.loads(stdout) == pestzoo.evaluate(shared_run, shared_images)
    status, stdout, _ = command("eval", shared_run, shared_images)
    assert status == 0
    assert "Scored 9 of the 60 images" in stdout
    assert "accuracy 100.00%" in " ".join(stdout.split())


def test_predict_searches_directories_and_continues_after_an_unreadable_image(
    command, shared_run, image_directory
):
    (image_directory / "green/0.png").write_bytes(b"")
    status, stdout, stderr = command("predict", shared_run, image_directory, "--json")
    lines = [json.loads(line) for line in stdout.splitlines()]
    assert (status, len(lines)) == (1, 60)
    assert lines[20].keys() == {"path", "error"}
    assert lines[-1].keys() == {"path", "label", "confidence", "unsure", "reason", "top_k"}
    expected_labels = ["blue"] * 20 + [None] + ["green"] * 19 + ["red"] * 20
    assert [line.get("label") for line in lines] == expected_labels
    assert "1 of the 60 images could not be read" in stderr


def test_predict_marks_unsure_predictions(command, shared_run, shared_images, tmp_path):
    image_path = shared_images / "red/0.png"
    assert f"{image_path}  red  " in command("predict", shared_run, image_path)[1]
    restricted_output = command("predict", shared_run, image_path, "--classes", "blue")[1]
    assert restricted_output == f"{image_path}  UNSURE: low confidence (perhaps blue)\n"
    Image.new("RGB", (40, 40), "white").save(tmp_path / "blank.png")
    blank_output = command("predict", shared_run, tmp_path / "blank.png")[1]
    assert blank_output.endswith("blank.png  UNSURE: unlike the training photos\n")


def test_predict_escapes_file_names(command, shared_run, shared_images, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = ["=1+1.png", "[bold]a,b.png", "x\x1b[2J\u202e.png"]
    for name in names:
        shutil.copy(shared_images / "red/0.png", name)
    rows = list(csv.DictReader(command("predict", shared_run, ".", "--csv")[1].splitlines()))
    assert [(row["path"], row["label"]) for row in rows] == [
        (name, "red") for name in ["'=1+1.png", *names[1:]]
    ]
    printed_names = [
        line.split()[0] for line in command("predict", shared_run, ".")[1].splitlines()
    ]
    assert printed_names == [*names[:2], r"x\x1b[2J\u202e.png"]


@pytest.mark.parametrize(
    ("command_line", "expected_text"),
    [
        ("train missing --out o", "missing does not exist"),
        ("train one --out o", "only one class, 'red'"),
        ("train two --out o --model am_msf", "Unknown model 'am_msf'"),
        ("train two --out o --model-kwargs --model am_msf", "Unknown model"),
        ("train two", "--out"),
        ("train two --out o --epochs many", "--epochs"),
        ("train two --out o --epoch 3", "--epoch"),
        ("train two --out o --model-kwargs rga", "KEY=VALUE"),
        ("eval missing two", "missing does not exist"),
        ("eval run missing", "missing does not exist"),
        ("predict am_msff_r50 two", "pestzoo train"),
        ("predict two two", "not a checkpoint"),
        ("predict two/red/0.png", "0.png is an image. Pass crops for a leaf or a plant, or pests "),
        (
            "predict missing.jpg two",
            "any ready model: pests, beans, cashew, cassava, coffee, crops",
        ),
        ("predict run/model.safetensors two", "a checkpoint is a directory"),
        ("train two --out o --model two", "not a checkpoint"),
        ("predict run", "at least one image"),
        ("predict run missing", "missing does not exist"),
        ("predict run run", "no images in run"),
        ("predict run two --json --csv", "not both"),
        ("predict run two --csv --classes pink", "no class 'pink'"),
        ("predict run two --answer-share 97", "from 0.5 to 0.999"),
        ("predict run two --heatmaps two/red/0.png", "is a file"),
        ("predict am_msff_mnv3.cofee two", "mean 'am_msff_mnv3.coffee'"),
        ("fit", "fit"),
    ],
)
def test_user_error_prints_one_line(
    command_line, expected_text, command, run, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    make_images(tmp_path, {"one/red": 3, "two/red": 3, "two/blue": 3})
    status, stdout, stderr = command(*command_line.split())
    assert status != 0
    assert (stdout, stderr.count("\n")) == ("", 1)
    assert expected_text in stderr


@pytest.mark.parametrize("offline", ["0", "1"])
def test_train_prints_one_error_and_writes_nothing_if_the_hub_is_unreachable(
    offline, shared_images, tmp_path
):
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))  # Bound but not listening, so it refuses connections.
        env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{unused_socket.getsockname()[1]}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": offline,
        }
        arguments = ["train", shared_images, "--out", tmp_path / "run"]
        # The client still retries, but without its 50 seconds of backoff.
        script = (
            "import runpy, time; time.sleep = lambda _: None\n"
            "runpy.run_module('pestzoo', run_name='__main__')"
        )
        result = run_python_preloaded("-c", script, *arguments, env=env, check=False)
    assert result.returncode == 1
    notice, error = result.stderr.splitlines()
    assert notice.startswith("Downloading timm/convnext_tiny.fb_in22k")
    assert "Cannot download model.safetensors of timm/convnext_tiny.fb_in22k" in error
    assert not (tmp_path / "run").exists()


def test_run_registers_models_and_forwards_arguments_and_exit_status(tmp_path):
    (tmp_path / "sibling.py").write_text("NAME = 'gha_net_r18'", "utf-8")
    (tmp_path / "script.py").write_text(
        "import sys, timm, sibling\n"
        "if __name__ == '__main__':\n"
        "    print(timm.is_model(sibling.NAME), sys.argv[1:])\n"
        "    sys.exit(3)\n",
        "utf-8",
    )
    script_arguments = ["--help", "-b", "8", "--", "--version", "a b"]
    result = run_python_preloaded(
        "-m", "pestzoo", "run", tmp_path / "script.py", *script_arguments, check=False
    )
    assert (result.returncode, result.stdout.strip()) == (3, f"True {script_arguments}")


def test_run_propagates_the_scripts_exception(command, tmp_path, monkeypatch):
    monkeypatch.setattr("sys.argv", [])
    monkeypatch.setattr("sys.path", list(sys.path))
    (tmp_path / "script.py").write_text("open('no such file', 'rb')", "utf-8")
    with pytest.raises(FileNotFoundError):
        command("run", tmp_path / "script.py")


def test_run_points_to_timms_repository_if_the_script_is_missing(command):
    status, _, stderr = command("run", "train.py", "--model", "gha_net_r18")
    assert (status, stderr.count("\n")) == (1, 1)
    assert "pytorch-image-models" in stderr
    assert "SCRIPT" in command("run", "--help")[1]


def test_predict_prints_before_the_image_search_ends(shared_run, shared_images, monkeypatch):
    counter = itertools.count()
    image_paths = (shared_images / "red/0.png" for _ in itertools.islice(counter, 1000))
    monkeypatch.setattr("pestzoo.cli.prediction.find_images", lambda *_, **__: image_paths)
    monkeypatch.setattr(
        "pestzoo.cli.prediction.format_text_line", mock.Mock(side_effect=KeyboardInterrupt)
    )
    monkeypatch.setattr("pestzoo.data.threads.PREFETCH_COUNT", 4)
    assert cli.main(["predict", str(shared_run), str(shared_images)]) == 130
    assert 16 < next(counter) < 30


@pytest.mark.parametrize("subdirectory", ["day1", "day1/morning"])
def test_sort_refuses_a_destination_with_unsorted_input_images(
    subdirectory, command, shared_run, tmp_path
):
    make_images(tmp_path, {subdirectory: 2, "day2": 2})
    expected = read_directory_contents(tmp_path)
    status, stdout, stderr = command("predict", shared_run, tmp_path, "--sort", tmp_path / "day1")
    assert (status, stdout, stderr.count("\n")) == (1, "", 1)
    assert "holds input images that are not sorted" in stderr
    assert read_directory_contents(tmp_path) == expected


def test_sort_repeats_inside_the_source_and_counts_skipped_copies(command, shared_run, tmp_path):
    make_images(tmp_path, {"red": 2})
    arguments = ("predict", shared_run, tmp_path, "--sort", tmp_path / "sorted")
    assert "Skipped" not in command(*arguments)[2]
    (tmp_path / "sorted/new species").mkdir()
    next(tmp_path.glob("sorted/*/0.png")).rename(tmp_path / "sorted/new species/moved.png")
    shutil.rmtree(tmp_path / "red")
    make_images(tmp_path, {"blue": 3})
    status, stdout, stderr = command(*arguments)
    assert (status, stdout.count("\n")) == (0, 3)
    assert "Copied 3 images" in stderr
    assert "Skipped 2 images" in stderr


def test_predict_continues_after_a_failed_heatmap_and_sorted_copy(command, shared_run, tmp_path):
    images = make_images(tmp_path / "images", {"blue": 1, "red": 1})
    (tmp_path / "sorted").mkdir()
    for name in ("blue", "unsure"):
        (tmp_path / "sorted" / name).touch()  # A file blocks the class directory.
    options = ("--sort", tmp_path / "sorted", "--heatmaps", tmp_path / "heatmaps", "--json")
    with mock.patch.object(pestzoo.Heatmap, "_repr_jpeg_", side_effect=[MemoryError, b"jpeg"]):
        status, stdout, stderr = command("predict", shared_run, images, *options)
    rows = [json.loads(line) for line in stdout.splitlines()]
    assert [(row["label"], "heatmap" in row) for row in rows] == [("blue", False), ("red", True)]
    assert (status, (tmp_path / "sorted/red/0.png").is_file()) == (1, True)
    assert "1 of the 2 images got no heatmap. 1 of the 2 images got no sorted copy." in stderr
