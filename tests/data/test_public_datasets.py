"""The label files of IP102, Cassava 2020 and AI Challenger 2018."""

import json
import os
import shutil
from collections import Counter

import pytest

from pestzoo import PestzooError
from pestzoo.data.readers import read_layout
from tests.support import create_empty_files

IP102_COUNTS = {"train": 45095, "val": 7508, "test": 22619}


def create_placeholder_images(paths):
    """Create many empty files quickly. `read_layout` does not open the images."""
    paths = list(paths)
    for directory in {os.path.dirname(path) for path in paths}:  # noqa: PTH120 (pathlib is slower)
        os.makedirs(directory, exist_ok=True)  # noqa: PTH103
    for path in paths:
        os.close(os.open(path, os.O_CREAT))


def read_labels_and_splits(data):
    return {str(record.path): (record.label, record.split) for record in read_layout(data).records}


def copy_label_files(real_data, name, directory):
    directory.mkdir(parents=True, exist_ok=True)
    for path in (real_data / "label-files" / name).iterdir():
        shutil.copyfile(path, directory / path.name)


@pytest.mark.parametrize("template", ["images/{file}", "classification/{split}/{index}/{file}"])
def test_ip102_is_read_in_official_and_kaggle_layouts(template, real_data, tmp_path):
    copy_label_files(real_data, "ip102", tmp_path)
    lines = (tmp_path / "classes.txt").read_text("ascii").splitlines()
    names = [" ".join(line.split()[1:]) for line in lines]
    assert (names[0], names[101], len(names)) == ("rice leaf roller", "Cicadellidae", 102)
    expected = {}
    for split, count in IP102_COUNTS.items():
        lines = (tmp_path / f"{split}.txt").read_text("ascii").splitlines()
        assert len(lines) == count
        for line in lines:
            file, index = line.split()
            path = f"{tmp_path}/{template.format(file=file, split=split, index=index)}"
            expected[path] = (names[int(index)], split)
    create_placeholder_images(expected)
    assert read_labels_and_splits(tmp_path) == expected


def test_cassava_has_published_class_counts(real_data, tmp_path):
    copy_label_files(real_data, "cassava", tmp_path)
    (tmp_path / "sample_submission.csv").write_bytes(b"image_id,label\n2216849948.jpg,4\n")
    files = [line.partition(",")[0] for line in (tmp_path / "train.csv").read_text("ascii").split()]
    create_placeholder_images(f"{tmp_path}/train_images/{file}" for file in files[1:])
    create_empty_files(tmp_path, "test_images/2216849948.jpg", "train_tfrecords/0.tfrec")
    records = read_labels_and_splits(tmp_path)
    assert Counter(records.values()) == {
        ("Cassava Bacterial Blight (CBB)", "train"): 1087,
        ("Cassava Brown Streak Disease (CBSD)", "train"): 2189,
        ("Cassava Green Mottle (CGM)", "train"): 2386,
        ("Cassava Mosaic Disease (CMD)", "train"): 13158,
        ("Healthy", "train"): 2577,
    }
    assert records.keys() == {f"{tmp_path}/train_images/{file}" for file in files[1:]}


def test_ai_challenger_is_read_with_and_without_class_names(real_data, tmp_path):
    copy_label_files(real_data, "ai-challenger", tmp_path)
    lines = (tmp_path / "class_names.tsv").read_text("utf-8").splitlines()
    names = [" ".join(line.split("\t")[1].split()) for line in lines]
    expected = {}
    for split, file_infix, archive, count in [
        ("train", "train", "training", 31718),
        ("val", "validation", "validation", 4540),
    ]:
        source = tmp_path / f"AgriculturalDisease_{file_infix}_annotations.json"
        archive_directory = (
            tmp_path / f"ai_challenger_pdr2018_{archive}set/AgriculturalDisease_{archive}set"
        )
        archive_directory.mkdir(parents=True)
        annotations = json.loads(source.read_bytes())
        assert len({item["image_id"] for item in annotations}) == count
        source.rename(archive_directory / source.name)
        for item in annotations:
            expected[f"{archive_directory}/images/{item['image_id']}"] = (
                names[item["disease_class"]],
                split,
            )
    create_placeholder_images(expected)
    assert read_labels_and_splits(tmp_path) == expected
    assert len({label for label, _ in expected.values()}) == 61

    (tmp_path / "class_names.tsv").unlink()
    assert {label for label, _ in read_labels_and_splits(tmp_path).values()} == set(
        map(str, range(61))
    )


def read_list_labels(directory, classes, train):
    """Write `classes.txt` and `train.txt` for two images, and return their labels."""
    create_empty_files(directory, "images/a.jpg", "images/b 2.jpg")
    (directory / "classes.txt").write_bytes(classes.encode())
    (directory / "train.txt").write_bytes(train.encode())
    return [label for label, _ in read_labels_and_splits(directory).values()]


@pytest.mark.parametrize(
    ("classes", "train"),
    [
        ("1  x \t\r\n2  y z\t\r\n3 w\r\n", "a.jpg 0\nb 2.jpg 1\n"),
        ("1 w\n2 x\n3 y z\n", "a.jpg 2\nb 2.jpg 3\n"),
        ("Classes\n\n0 w\n1 x\n2 y z\n3 v", "\ufeffMy list\r\n\r\na.jpg\t1\r\nb 2.jpg\t02 \r\n"),
        ("x\ny z\n", "images\\a.jpg,0\nimages\\b 2.jpg,1"),
        ("name\nx\ny z", "a.jpg 0\nb 2.jpg 1"),
        ("y z 1\nx 0", "a.jpg 0\nb 2.jpg 1"),
        ("", "a.jpg x\nb 2.jpg y z"),
        ("1 rice leaf roller\n2 x\n3 y z\n4 w", "a.jpg 1\nb 2.jpg 2\n"),
    ],
)
def test_split_lists_and_class_names_may_count_from_zero_or_one(classes, train, tmp_path):
    assert read_list_labels(tmp_path, classes, train) == ["x", "y z"]


@pytest.mark.parametrize(
    ("classes", "train", "message"),
    [
        ("1 w\n2 x\n3 y", "a.jpg 1\nb 2.jpg 2", "from 0 or from 1"),
        ("1 w\n2 x", "a.jpg 0\nb 2.jpg 2", "no name for the class 2"),
        ("1 w\n2 w", "a.jpg 0\nb 2.jpg 1", "'w' to two classes"),
        ("1 w\n2 x", "a.jpg 0\nb 2.jpg", "Line 2"),
        ("0 w\n1 x\n1 y", "a.jpg 0\nb 2.jpg 1", "number 1 to two classes"),
        ("Bean survey\nw\nx", "a.jpg 0\nb 2.jpg 1", "'Bean survey' could be a title"),
    ],
)
def test_ambiguous_split_lists_raise(classes, train, message, tmp_path):
    with pytest.raises(PestzooError, match=message):
        read_list_labels(tmp_path, classes, train)


def test_ip102_is_found_from_parent_child_and_list_paths(tmp_path):
    dataset_directory = tmp_path / "ip102_v1.1"
    create_empty_files(dataset_directory, "classification/train/0/a.jpg")
    (dataset_directory / "train.txt").write_bytes(b"a.jpg 0")
    (tmp_path / "classes.txt").write_bytes(b"1 rice leaf roller\n2 x")
    for data in (
        tmp_path,
        dataset_directory,
        dataset_directory / "classification",
        dataset_directory / "train.txt",
    ):
        assert list(read_labels_and_splits(data).values()) == [("rice leaf roller", "train")]


def test_cassava_accepts_float_class_numbers(tmp_path):
    create_empty_files(tmp_path, "train_images/a.jpg")
    (tmp_path / "train.csv").write_bytes(b"image_id,label\na.jpg,1.0")
    (tmp_path / "label_num_to_disease_map.json").write_bytes(b'{"0": "x", "1": "y"}')
    assert list(read_labels_and_splits(tmp_path).values()) == [("y", "train")]


@pytest.mark.parametrize("names", ["0\tx\t甲\n1\ty\t乙", 'id;name;zh\n"0";"x";"甲"\n"1";"y";"乙"'])
def test_ai_challenger_accepts_resaved_names_and_rejects_invalid_numbers(names, tmp_path):
    create_empty_files(tmp_path, "images/a.jpg")
    annotations = tmp_path / "AgriculturalDisease_train_annotations.json"
    annotations.write_bytes(b'[{"disease_class": 1, "image_id": "a.jpg"}]')
    (tmp_path / "class_names.tsv").write_bytes(names.encode())
    assert list(read_labels_and_splits(tmp_path).values()) == [("y", "train")]
    annotations.write_bytes(b'[{"disease_class": Infinity, "image_id": "a.jpg"}]')
    with pytest.raises(PestzooError, match="a class number"):
        read_labels_and_splits(tmp_path)


def test_ai_challenger_class_number_with_two_names_raises(tmp_path):
    create_empty_files(tmp_path, "images/a.jpg")
    annotations = tmp_path / "AgriculturalDisease_train_annotations.json"
    annotations.write_bytes(b'[{"disease_class": 1, "image_id": "a.jpg"}]')
    (tmp_path / "class_names.tsv").write_bytes(b"0\tx\n1\ty\n1\tz")
    with pytest.raises(PestzooError, match="number 1 to two classes, 'y' and 'z'"):
        read_layout(tmp_path)


def test_table_in_outer_directory_takes_precedence_over_nested_split_lists(tmp_path):
    create_empty_files(tmp_path, "archive/a.jpg")
    (tmp_path / "archive/train.txt").write_bytes(b"a.jpg 0")
    (tmp_path / "labels.csv").write_bytes(b"file,label\narchive/a.jpg,rust")
    assert list(read_labels_and_splits(tmp_path).values()) == [("rust", None)]


def test_split_lists_without_labels_use_directory_names(tmp_path):
    create_empty_files(tmp_path, "images/a/1.jpg", "images/b/1.jpg")
    (tmp_path / "train.txt").write_bytes(b"a/1.jpg")
    (tmp_path / "test.txt").write_bytes(b"b/1.jpg")
    assert list(read_labels_and_splits(tmp_path).values()) == [("b", "test"), ("a", "train")]
