"""Tables that hold an image's directory and its file name in separate columns."""

import pytest

from pestzoo import PestzooError
from pestzoo.data.readers import read_layout
from tests.data.table_helpers import format_csv, write_table
from tests.support import create_empty_files

LABELS = {"cam1": ["moth", "wasp", "moth"], "cam2": ["beetle", "moth", "wasp"]}


def write_camera_table(root, heading, prefix, labels=LABELS):
    rows = [
        ("Study", f"IMG_{index}.JPG", prefix + camera, label)
        for camera, camera_labels in labels.items()
        for index, label in enumerate(camera_labels)
    ]
    return write_table(
        root, format_csv([("RootFolder", "File", heading, "Species"), *rows]), "data.csv"
    )


def read_existing_labels(root, **columns):
    records = read_layout(root, columns).records
    return {
        (record.path.parent.name, record.path.name): record.label
        for record in records
        if record.path.exists()
    }


def get_expected_labels(*cameras):
    return {
        (camera, f"IMG_{index}.JPG"): LABELS[camera][index]
        for camera in cameras
        for index in range(3)
    }


@pytest.mark.parametrize("cameras", [["cam1"], ["cam2"], ["cam1", "cam2"]], ids=str)
@pytest.mark.parametrize(
    ("heading", "prefix"),
    [
        ("RelativePath", "Site\\"),
        ("folder", "Site/"),
        ("Directory", "D:\\Study\\Site\\"),
        ("Ordner", "Site\\"),
        ("Camera", ""),
    ],
)
def test_directory_column_is_joined_to_file_names(heading, prefix, cameras, tmp_path):
    create_empty_files(
        tmp_path, *(f"Site/{camera}/{name}" for camera, name in get_expected_labels(*cameras))
    )
    write_camera_table(tmp_path, heading, prefix)
    assert read_existing_labels(tmp_path) == get_expected_labels(*cameras)


@pytest.mark.parametrize(("heading", "prefix"), [("RelativePath", "Site\\"), ("Camera", "")])
def test_absent_camera_does_not_label_another_cameras_images(heading, prefix, tmp_path):
    create_empty_files(tmp_path, *(f"Site/cam1/IMG_{index}.JPG" for index in range(3)))
    write_camera_table(tmp_path, heading, prefix, LABELS | {"cam1": [""] * 3})
    with pytest.raises(PestzooError, match=rf"None of the 3 images.*'{heading}'"):
        read_layout(tmp_path)


def test_columns_option_names_or_ignores_the_directory_column(tmp_path):
    create_empty_files(tmp_path, "images/1.jpg", "images/2.jpg")
    write_table(tmp_path, "file,folder,dir,label\n1.jpg,old,x,a\n2.jpg,old,y,b")
    with pytest.raises(PestzooError, match="directory column could be any of 'folder', 'dir'"):
        read_layout(tmp_path)
    with pytest.raises(PestzooError, match=r"old/1\.jpg"):
        read_layout(tmp_path, {"directory": "folder"})
    expected = {("images", "1.jpg"): "a", ("images", "2.jpg"): "b"}
    assert read_existing_labels(tmp_path, directory="") == expected


def test_column_that_names_only_some_directories_is_not_joined(tmp_path):
    create_empty_files(tmp_path, "north/1.jpg", "rest/2.jpg")
    write_table(tmp_path, "file,site,label\n1.jpg,north,a\n2.jpg,south,b")
    assert read_existing_labels(tmp_path) == {("north", "1.jpg"): "a", ("rest", "2.jpg"): "b"}
