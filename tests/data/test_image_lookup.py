"""Lookup of the image files that a table names."""

import json

import pytest

from pestzoo import PestzooError
from pestzoo.data.readers import read_layout
from tests.data.table_helpers import format_csv, read_rows, write_table
from tests.support import create_empty_files


def list_missing_files(data):
    return [record.path.name for record in read_layout(data).records if not record.path.exists()]


@pytest.mark.parametrize(
    ("tables", "images"),
    [
        (("train.csv", "test.csv"), ("images/1.jpg", "test_images/1.jpg")),
        (("rice_train.csv", "rice_test.csv"), ("rice_train/1.jpg", "rice_test/1.jpg")),
        (("train/labels.csv", "test/labels.csv"), ("train/images/1.jpg", "test/images/1.jpg")),
    ],
)
def test_split_table_resolves_images_in_its_own_directory(tables, images, tmp_path):
    create_empty_files(tmp_path, *images)
    for name in tables:
        write_table(tmp_path, "file,label\n1.jpg,a\n", name)
    assert {row[2]: row[0] for row in read_rows(tmp_path)} == {
        "train": images[0],
        "test": images[1],
    }


def test_split_tables_may_repeat_file_names(tmp_path):
    create_empty_files(tmp_path, "train_images/1.jpg", "test_images/1.jpg", "valid/1.jpg")
    for name in ("train", "test", "valid"):
        write_table(tmp_path, f"file,label\n1.jpg,of {name}\n", f"{name}.csv")
    assert read_rows(tmp_path) == [
        ["test_images/1.jpg", "of test", "test", ""],
        ["train_images/1.jpg", "of train", "train", ""],
        ["valid/1.jpg", "of valid", "val", ""],
    ]


@pytest.mark.parametrize("file", ["{label}/{number}.jpg", "{number}.jpg"])
def test_missing_image_is_not_replaced_from_another_class_directory(file, tmp_path):
    rows = [(label, number) for label in "ab" for number in range(12)]
    create_empty_files(tmp_path, *(f"{label}/{number}.jpg" for label, number in rows[1:]))
    content = "".join(
        f"{file.format(label=label, number=number)},{label}\n" for label, number in rows
    )
    missing, *actual = read_layout(write_table(tmp_path, content)).records
    assert not missing.path.exists()
    assert all(record.path.parent.name == record.label for record in actual)


def test_ambiguous_file_name_and_second_table_raise(tmp_path):
    create_empty_files(tmp_path, "monday/1.jpg", "tuesday/1.jpg")
    with pytest.raises(PestzooError, match=r"could be .*monday.* or .*tuesday"):
        read_rows(write_table(tmp_path, "file,label\n1.jpg,a"))
    write_table(tmp_path, "file,label\n1.jpg,b", "labels (old).csv")
    with pytest.raises(PestzooError, match="Several tables"):
        read_rows(tmp_path)


@pytest.mark.parametrize(
    ("healthy_directory", "rust_directory", "other_directory"),
    [
        ("healthy", "rust", "rust"),
        ("all/Healthy/may", "all/Rust/may", "all/Rust/may"),
        ("healthy", "rust", "mite"),
        ("0", "1", "1"),
        ("survey", "survey", "last year"),
    ],
)
def test_missing_image_is_not_replaced_by_unlisted_file_of_same_name(
    healthy_directory, rust_directory, other_directory, tmp_path, capsys
):
    rows = {f"IMG_{index}.jpg": "healthy" if index < 4 else "rust" for index in range(8)}
    directory_by_label = {"healthy": healthy_directory, "rust": rust_directory}
    parents = {name: directory_by_label[label] for name, label in rows.items()}
    parents["IMG_3.jpg"] = other_directory
    create_empty_files(tmp_path, *(f"{parent}/{name}" for name, parent in parents.items()))
    assert list_missing_files(write_table(tmp_path, format_csv(rows.items()))) == ["IMG_3.jpg"]
    assert (
        f"different images: {tmp_path / other_directory / 'IMG_3.jpg'}." in capsys.readouterr().err
    )

    rows[f"{other_directory}/IMG_3.jpg"] = rows.pop("IMG_3.jpg")  # Apply the warning's fix.
    assert list_missing_files(write_table(tmp_path, format_csv(rows.items()))) == []


@pytest.mark.parametrize(
    ("header", "cells", "directories"),
    [
        ("file label split", (["a", "test"], ["a", "train"]), ("test", "train")),
        ("file label species", ([0, "ant"], [1, "bee"]), ("ant", "bee")),
        ("file label species", ([0, "ant"], [1, "bee"]), ("0", "1")),
    ],
)
def test_missing_images_are_not_replaced_from_another_class_or_split(
    header, cells, directories, tmp_path
):
    rows = [(f"{index}.jpg", *cells[index >= 12]) for index in range(20)]
    create_empty_files(
        tmp_path, *(f"{directories[not 5 <= index < 12]}/{index}.jpg" for index in range(20))
    )
    assert list_missing_files(write_table(tmp_path, format_csv([header.split(), *rows]))) == [
        row[0] for row in rows[:5]
    ]


def test_missing_images_are_not_replaced_from_unlisted_class(tmp_path):
    rows = [(f"{index}.jpg", "ab"[index % 2]) for index in range(20)]
    create_empty_files(
        tmp_path,
        *(f"{label}/{index}" for index, label in rows[5:]),
        *(f"c/{index}" for index, _ in rows),
    )
    assert list_missing_files(write_table(tmp_path, format_csv(rows))) == [
        name for name, _ in rows[:5]
    ]


@pytest.mark.parametrize(
    "get_directory",
    [
        lambda index: f"day {index % 5}",
        lambda index: "card 1" if index > 2 else "card 2",
        lambda index: "ab"[index % 2] if index > 7 else "june",
        lambda index: "train" if index % 5 else "test",
    ],
    ids=["days", "second card", "new batch", "re-split"],
)
def test_bare_file_names_are_found_in_any_directory(get_directory, tmp_path):
    rows = [
        (f"{index}.jpg", "ab"[index % 2], "train" if index > 7 else "test") for index in range(30)
    ]
    create_empty_files(tmp_path, *(f"{get_directory(index)}/{index}.jpg" for index in range(40)))
    assert (
        list_missing_files(write_table(tmp_path, format_csv([("file", "label", "split"), *rows])))
        == []
    )


@pytest.mark.parametrize(
    ("url", "image"),
    [
        ("/data/local-files/?d=leaves/leaf%20{}.jpg", "leaves/leaf {}.jpg"),
        ("http://localhost:8080/data/local-files/?d=home/me/set/{}.jpg", "set/{}.jpg"),
        ("/data/upload/1/0a1b2c3d-leaf{}.jpg", "images/leaf{}.jpg"),
        ("/data/upload/1/0a1b2c3d-my_leaf_{}.jpg", "images/my leaf ({}).jpg"),
        ("/data/upload/1/0a1b2c3d-leaf{}.jpg", "upload/1/0a1b2c3d-leaf{}.jpg"),
    ],
)
def test_label_studio_urls_are_resolved(url, image, tmp_path):
    choices = ["rust", "mite", "rust", json.dumps({"choices": ["rust", "mite"]})]
    header = ["annotation_id", "annotator", "choice", "id", "image", "lead_time"]
    rows = [
        [index + 1, 1, choice, index + 11, url.format(index), 2.5]
        for index, choice in enumerate(choices)
    ]
    create_empty_files(tmp_path, *map(image.format, range(4)))
    write_table(tmp_path, format_csv([header, *rows]), "project-1-at-2026-05-09.csv")
    assert [row[:2] for row in read_rows(tmp_path)] == [
        [image.format(index), choices[index]] for index in range(3)
    ]


@pytest.mark.parametrize(
    ("listed", "on_disk"),
    [
        ("WhatsApp Image at 09.15.jpeg", "WhatsApp_Image_at_09.15.jpeg"),
        ("leaf (1).jpg", "leaf_1.jpg"),
        ("leaf_1.jpg", "leaf 1.jpg"),
        ("leaf%201.jpg", "leaf 1.jpg"),
    ],
)
def test_file_name_changed_by_upload_is_found(listed, on_disk, tmp_path):
    create_empty_files(tmp_path, "media/a/0.jpg", f"media/b/{on_disk}")
    path = write_table(tmp_path, f"file,label\n0.jpg,x\n{listed},y")
    assert read_rows(path) == [
        ["media/a/0.jpg", "x", None, ""],
        [f"media/b/{on_disk}", "y", None, ""],
    ]


def test_missing_file_does_not_take_a_similar_name_that_another_row_lists(tmp_path):
    create_empty_files(tmp_path, "leaf_1.jpg")
    assert list_missing_files(write_table(tmp_path, "file,label\nleaf 1.jpg,x\nleaf_1.jpg,y")) == [
        "leaf 1.jpg"
    ]
