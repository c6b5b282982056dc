"""Atomic writes, on file systems with and without hard links."""

import errno
import os
from unittest import mock

import pytest

from pestzoo._utils.files import NumberedFileWriter, write_new_files
from pestzoo.data.files import find_images
from tests.support import make_images, read_directory_contents, run_python_preloaded

# With its default action, SIGXFSZ kills the process in the middle of a write.
KILLED_COMMAND = """
import resource, signal, sys
import tests.support  # Registers tiny_net.
from pestzoo import cli
sys.dont_write_bytecode = True
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
cli.main(sys.argv[1:])
"""


@pytest.fixture(params=["hard links", "no hard links"])
def directory(request, tmp_path, monkeypatch):
    if request.param == "no hard links":
        monkeypatch.setattr(os, "link", mock.Mock(side_effect=OSError(errno.EPERM, "No links")))
    return tmp_path


def test_write_new_files_leaves_only_the_requested_files(directory):
    files = {directory / "a.csv": b"a", directory / ("x" * 255): b"b"}
    write_new_files(files)
    assert read_directory_contents(directory) == files


def test_write_new_files_creates_nothing_if_a_path_appears_during_the_write(directory):
    def create_conflict(_):
        (directory / "b").write_bytes(b"user data")

    with pytest.raises(FileExistsError):
        write_new_files({directory / "a": b"a", directory / "b": create_conflict})
    assert read_directory_contents(directory) == {directory / "b": b"user data"}


def test_numbered_file_writer_skips_existing_files_and_broken_links(directory):
    (directory / "leaf.jpg").write_bytes(b"user data")
    (directory / "leaf-2.jpg").symlink_to("missing")
    path = NumberedFileWriter().write(directory, "leaf", ".jpg", b"copy")
    assert path.name == "leaf-3.jpg"
    assert read_directory_contents(directory) == {
        directory / "leaf.jpg": b"user data",
        path: b"copy",
    }


@pytest.mark.skipif(os.name != "posix", reason="needs a file size limit")
def test_killed_sort_leaves_no_partial_image(command, shared_run, tmp_path):
    source, destination = make_images(tmp_path / "source", {"red": 1}), tmp_path / "sorted"
    arguments = ("predict", shared_run, source, "--sort", destination)
    assert run_python_preloaded("-c", KILLED_COMMAND, *arguments, check=False).returncode < 0
    assert [len(content) for content in read_directory_contents(destination).values()] == [1000]
    assert list(find_images(destination)) == []

    assert command(*arguments)[0] == 0
    (copy,) = find_images(destination)
    assert (copy.name, copy.read_bytes()) == ("0.png", (source / "red/0.png").read_bytes())
