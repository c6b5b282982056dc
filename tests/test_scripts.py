"""The scripts that build the zoo's files and record regression results."""

import importlib
import pkgutil
import shutil
from functools import partial

import numpy as np
import pytest
import safetensors.numpy

import pestzoo
import scripts
from benchmarks.accuracy.datasets import load_records
from scripts import regression, train_offline, zoo_files
from tests.support import COLORS, make_images, read_csv


@pytest.mark.parametrize("name", [module.name for module in pkgutil.iter_modules(scripts.__path__)])
def test_script_imports(name):
    importlib.import_module(f"scripts.{name}")


def test_train_offline_distills_and_writes_zoo_model(tmp_path, monkeypatch):
    split_sizes = {"train": 6, "val": 4, "test": 2}
    counts = {f"{split}/{color}": n for split, n in split_sizes.items() for color in COLORS}
    make_images(tmp_path / "beans", counts)
    monkeypatch.setenv("PESTZOO_DATA", str(tmp_path))
    finetune_briefly = partial(train_offline.ensure_finetuned, epochs=1, img_size=32)
    monkeypatch.setattr(train_offline, "ensure_finetuned", finetune_briefly)
    monkeypatch.setattr(train_offline, "load_records", load_records.__wrapped__)
    monkeypatch.setattr(train_offline, "TEACHER", "tiny_net")
    monkeypatch.setattr(train_offline, "RUNS_DIRECTORY", tmp_path / "runs")
    monkeypatch.setattr(zoo_files, "ZOO_DIRECTORY", tmp_path / "zoo")

    train_offline.build_model("beans")
    assert read_csv(tmp_path / "runs/beans/history.csv")[-1]["step"] == "distillation"
    model_directory = tmp_path / "zoo/am_msff_mnv3.beans"
    assert pestzoo.load(model_directory).labels == sorted(COLORS)
    assert "On the 6 images of the test" in (model_directory / "README.md").read_text("utf-8")


def test_regression_comparison_detects_change_of_one_ulp(tmp_path, capsys):
    expected, actual = tmp_path / "expected", tmp_path / "actual"
    regression.record(expected, "am_msff_mnv3.beans")
    shutil.copytree(expected, actual)
    with pytest.raises(SystemExit, match=r"^0$"):
        regression.compare(expected, actual)

    path = actual / "am_msff_mnv3.beans" / regression.RESULT_FILE
    arrays = safetensors.numpy.load(path.read_bytes())
    arrays["probabilities"] = np.nextafter(arrays["probabilities"], 0)
    safetensors.numpy.save_file(arrays, path)
    with pytest.raises(SystemExit, match=r"^1$"):
        regression.compare(expected, actual)
    assert "1 differences, such as probabilities" in capsys.readouterr().out
