"""Fixtures for all tests.

Modules that import torch are imported inside the fixtures, because xdist's controller loads this
file before it starts the workers, and does not need them.
"""

import contextlib
import gc
import os
import shlex
import shutil
from pathlib import Path

import pytest
from filelock import FileLock


@pytest.fixture(scope="session", autouse=True)
def _speed_up_session():
    from tests.fast_loading import cache_backbone_verification, use_fast_initialization

    gc.freeze()  # The garbage collector need not scan the imported modules and collected tests.
    with use_fast_initialization(), cache_backbone_verification():
        yield
    gc.unfreeze()


@pytest.fixture(autouse=True)
def _seed_torch():
    import torch

    torch.manual_seed(0)


@pytest.fixture
def command(capsys):
    """A function that runs the CLI in this process and returns `(status, stdout, stderr)`."""
    from pestzoo import cli

    def run_command(*arguments):
        capsys.readouterr()
        status = cli.main([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return run_command


@pytest.fixture(scope="session")
def real_data():
    """The directory of real datasets. The test is skipped if `PESTZOO_DATA` is not set."""
    if "PESTZOO_DATA" not in os.environ:
        pytest.skip("PESTZOO_DATA is not set to a directory of real datasets")
    return Path(os.environ["PESTZOO_DATA"])


@pytest.fixture(scope="session")
def build_once(tmp_path_factory):
    """A function that builds a named directory once for all xdist workers, and returns its path.

    `build_once(name, build)` calls `build(directory)` on an empty directory, unless another worker
    has done so. A worker that arrives during the build waits for it.
    """
    root = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        root = root.parent
    root /= "shared"
    root.mkdir(exist_ok=True)

    def build_directory(name, build):
        directory, completion_marker = root / name, root / f"{name}.complete"
        with FileLock(root / f"{name}.lock"):
            if not completion_marker.exists():
                shutil.rmtree(directory, ignore_errors=True)  # Left by a build that failed.
                directory.mkdir()
                build(directory)
                completion_marker.touch()
        return directory

    return build_directory


@pytest.fixture(scope="session")
def shared_images(build_once):
    """A read-only dataset with 20 images in each of the classes blue, green and red."""
    from tests.support import make_images

    counts = {"blue": 20, "green": 20, "red": 20}
    # The directory's name seeds the images, so renaming it changes every seeded result.
    return build_once("photos0", lambda directory: make_images(directory, counts))


@pytest.fixture
def image_directory(shared_images, tmp_path):
    """A writable copy of the shared dataset."""
    return shutil.copytree(shared_images, tmp_path / "photos")


@pytest.fixture(scope="session")
def shared_run(shared_images, build_once):
    """A read-only run directory of `tiny_net`, trained on the shared dataset."""
    from tests.support import train_tiny

    return build_once("run0", lambda directory: train_tiny(shared_images, directory, epochs=8))


@pytest.fixture
def run(shared_run, tmp_path):
    """A writable copy of the shared run directory."""
    return shutil.copytree(shared_run, tmp_path / "run")


@pytest.fixture(scope="session")
def project(build_once):
    """A user's working directory after the README's `pestzoo` commands have run in it."""
    return build_once("project", run_readme_commands)


def run_readme_commands(directory):
    """Create the images that the README assumes in `directory`, and run its commands there."""
    from examples.drawn_leaves import draw_leaves
    from pestzoo import cli
    from tests.support import ROOT, read_code_blocks

    draw_leaves(directory / "photos", per_class=6)
    shutil.copy(directory / "photos/rust/drawn_000.jpg", directory / "leaf.jpg")
    shutil.copy(directory / "leaf.jpg", directory / "bug.jpg")
    lines = "".join(read_code_blocks(ROOT / "README.md", "sh")).splitlines()
    commands = [shlex.split(line)[1:] for line in lines if line.startswith("pestzoo ")]
    command_names = [arguments[0] for arguments in commands]
    assert command_names == ["predict", "predict", "audit", "train", "eval", "predict"]
    commands[3] += ["--epochs", "1", "--img-size", "64"]  # The default plan takes minutes.
    with contextlib.chdir(directory):
        assert [cli.main(arguments) for arguments in commands] == [0] * 6
