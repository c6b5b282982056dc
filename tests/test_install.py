"""The package as users install it: from a wheel or from git, with and without extras."""

import re
import shutil
import subprocess
import tomllib
import zipfile

import pytest

from tests.support import ROOT, run_python, run_python_preloaded

# Loads the installed console script, and fails if pestzoo is imported from the checkout instead.
LOAD_INSTALLED_CLI = """
import os, sys, pestzoo
assert pestzoo.__file__.startswith(os.environ["PYTHONPATH"]), pestzoo.__file__
from importlib.metadata import entry_points
main = entry_points(group="console_scripts")["pestzoo"].load()
"""
BLOCK_EXTRAS = """
import sys
extras = ("accelerate", "matplotlib", "onnx", "onnxruntime", "openpyxl", "scipy", "sklearn")
sys.modules.update(dict.fromkeys((*extras, "pillow_heif")))
"""
# The remaining scripts take the dataset as their argument, and use the run directory "run".
USE_WITH_EXTRAS = """
assert main(["audit", sys.argv[1], "--report", "audit.html"]) == 0
assert main(["train", sys.argv[1], *"--out run --epochs 1 --img-size 32".split()]) == 0
sys.exit(main(["eval", "run", sys.argv[1], "--report", "report.html"]))
"""
USE_WITHOUT_EXTRAS = """
import pestzoo, timm, torch
logits = timm.create_model("am_msff_r18")(torch.rand(2, 3, 32, 32))
pestzoo.BalancedFocalLoss()(logits, torch.arange(2)).backward()
assert main(["train", sys.argv[1], "--out", "other"]) == 1
assert main(["eval", "run", sys.argv[1]]) == 1
assert main(["predict", "run", sys.argv[1], "--heatmaps", "heatmaps"]) == 0
assert main(["export", "run", "--out", "run.onnx"]) == 1
assert timm.create_model("am_msff_mnv3.beans", pretrained=True).num_classes == 3
assert main(["predict", "am_msff_mnv3.coffee", sys.argv[1] + "/red/0.png"]) == 0
sys.exit(main(["predict", "run", sys.argv[1]]))
"""


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """A git repository of the working tree, so that uncommitted changes are tested too."""
    directory = tmp_path_factory.mktemp("clone")
    shutil.copytree(ROOT / "pestzoo", directory / "pestzoo")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, directory)
    for arguments in (
        "init -q",
        "add .",
        "-c user.name=x -c user.email=x@example.org commit -qm x",
    ):
        subprocess.run(["git", *arguments.split()], cwd=directory, check=True)
    return directory


def assert_wheel_has_data_files(wheel_path):
    names = (
        "py.typed",
        "evaluation/report.html",
        "zoo/crop_centres.safetensors",
        "zoo/gha_net.maize/model.safetensors",
    )
    with zipfile.ZipFile(wheel_path) as wheel:
        assert {f"pestzoo/{name}" for name in names} <= set(wheel.namelist())


def assert_output_without_extras(result):
    """Assert that `USE_WITHOUT_EXTRAS` printed its predictions, and named each missing extra."""
    assert len(result.stdout.splitlines()) == 60 + 1 + 60
    *errors, hint = result.stderr.splitlines()
    assert "pestzoo train my-field" in hint
    assert [re.search(r"pestzoo\[(\w+)", line)[1] for line in errors] == ["train", "train", "onnx"]
    assert ["Python 3.14" in line for line in errors] == [False, False, True]


def make_offline_environment(directory):
    return {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(directory / "empty")}


def test_wheel_contains_the_data_files(tmp_path):
    run_python("-m", "build", "--wheel", "--outdir", tmp_path, ROOT)
    (wheel_path,) = tmp_path.glob("*.whl")
    assert_wheel_has_data_files(wheel_path)


def test_predict_needs_no_extra_and_errors_name_the_missing_extra(run, shared_images, tmp_path):
    script = f"{BLOCK_EXTRAS}import tests.support\nfrom pestzoo.cli import main{USE_WITHOUT_EXTRAS}"
    environment = make_offline_environment(tmp_path)
    result = run_python_preloaded("-c", script, shared_images, cwd=run.parent, env=environment)
    assert_output_without_extras(result)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_package_trains_and_predicts(source, clone, shared_images, tmp_path):
    requirement = f"git+{clone.as_uri()}"
    if source == "wheel":
        run_python("-m", "build", "--outdir", tmp_path, clone)  # Builds the wheel from the sdist.
        (requirement,) = tmp_path.glob("*.whl")
        assert_wheel_has_data_files(requirement)
    run_python("-m", "pip", "install", "--no-deps", "--target", tmp_path / "site", requirement)

    def run_installed(script, **environment):
        environment["PYTHONPATH"] = str(tmp_path / "site")
        return run_python("-c", script, shared_images, cwd=tmp_path, env=environment)

    run_installed(LOAD_INSTALLED_CLI + USE_WITH_EXTRAS)
    script = BLOCK_EXTRAS + LOAD_INSTALLED_CLI + USE_WITHOUT_EXTRAS
    assert_output_without_extras(run_installed(script, **make_offline_environment(tmp_path)))


def test_heic_decoder_is_only_in_its_extra():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    groups = project["optional-dependencies"] | {"default": project["dependencies"]}
    assert [name for name, group in groups.items() if "heif" in " ".join(group)] == ["heic"]
