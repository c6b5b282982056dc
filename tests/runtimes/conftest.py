"""The runtimes and the exported files that these tests share."""

import shutil
import subprocess
import venv
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def node_project(build_once):
    """A copy of this directory in which npm has installed the packages of `package.json`."""
    if not (npm := shutil.which("npm")):
        pytest.skip("npm is not installed")

    def install_packages(directory):
        shutil.copytree(Path(__file__).parent, directory, dirs_exist_ok=True)
        # The packages contain their CPU binaries. Their install scripts would download CUDA's.
        arguments = [npm, "install", "--ignore-scripts", "--no-audit", "--no-fund"]
        subprocess.run(arguments, cwd=directory, check=True)

    return build_once("node", install_packages)


@pytest.fixture(scope="session")
def runtime_python(build_once):
    """An interpreter with OpenVINO and OpenCV. OpenVINO needs an older NumPy than pestzoo does."""

    def install_packages(directory):
        venv.create(directory, with_pip=True)
        packages = ["openvino", "opencv-python-headless"]
        subprocess.run([directory / "bin/pip", "install", "--quiet", *packages], check=True)

    return build_once("runtimes", install_packages) / "bin/python"


@pytest.fixture(scope="session")
def export_once(build_once, real_data):
    """A function from a model, and whether to quantize it, to its ONNX file."""
    import pestzoo

    def export_model(name, int8):
        def write_files(directory):
            data = real_data / "beans/validation" if int8 else None
            pestzoo.export(name, directory / "model.onnx", int8=int8, data=data)

        return build_once(f"export-{Path(name).name}-{int8}", write_files) / "model.onnx"

    return export_model
