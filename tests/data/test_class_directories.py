"""Datasets whose directories are the classes and the splits."""

import os
import re
import shutil
import unicodedata
from collections import Counter

import pytest

from pestzoo import PestzooError
from pestzoo.data.readers import read_layout
from pestzoo.data.readers.path_names import to_directory_name
from tests.support import create_empty_files, make_images


def count_records(directory, counts, **options):
    """Create `counts` images per subdirectory, and count the records by split and label."""
    records = read_layout(make_images(directory, counts), **options).records
    return Counter((record.split, record.label) for record in records)


def test_class_depth_one_includes_subdirectories(tmp_path):
    actual = count_records(
        tmp_path, {"rust": 2, "rust/field 2": 1, "test": 1, "empty": 0}, class_depth=1
    )
    assert actual == {(None, "rust"): 3, (None, "test"): 1}


@pytest.mark.parametrize(
    "names",
    [
        ("train", "val", "test"),
        ("Training", "VALID", "Testing"),
        ("train_set", "Validation Data", "testset"),
        ("1_train_images", "2-validate", "images_test2026"),
    ],
)
def test_split_directories_accept_common_spellings(names, tmp_path):
    actual = count_records(tmp_path, {f"{name}/rust": count for count, name in enumerate(names, 1)})
    assert actual == {("train", "rust"): 1, ("val", "rust"): 2, ("test", "rust"): 3}


def test_images_outside_class_directories_are_reported(tmp_path, capsys):
    assert count_records(tmp_path, {"train/rust": 1, "test": 2, "extra/rust": 1}) == {
        ("train", "rust"): 1
    }
    assert "Left out 3 images" in capsys.readouterr().err


@pytest.mark.parametrize("counts", [{".": 2}, {"train": 2, "test": 2}])
def test_images_without_labels_raise(counts, tmp_path):
    with pytest.raises(PestzooError, match="have no labels"):
        count_records(tmp_path, counts)


def test_directory_names_are_unicode_normalized(tmp_path):
    decomposed = unicodedata.normalize("NFD", "ácaro")
    actual = count_records(tmp_path, {"train/ácaro": 1, f"val/{decomposed}": 1})
    assert actual == {("train", "ácaro"): 1, ("val", "ácaro"): 1}


def test_beans_dataset_has_published_split_counts(real_data):
    splits = Counter(record.split for record in read_layout(real_data / "beans").records)
    assert splits == {"train": 1034, "val": 133, "test": 128}


def test_files_of_unknown_type_are_reported(tmp_path, capsys):
    make_images(tmp_path, {"train/rust": 1, "train/mites": 0, "train/empty": 0})
    (tmp_path / "train/mites/1.dng").touch()
    assert len(read_layout(tmp_path).records) == 1
    assert capsys.readouterr().err.endswith(f"known type: {tmp_path / 'train/mites/1.dng'}\n")


@pytest.mark.parametrize("prefix", ["", "archive/", "archive/D0/"])
@pytest.mark.parametrize(
    "template",
    ["{0}/{1}", "{1}/{0}", "{0}/images/{1}", "{0}/{1}/day 1", "{0}/{0}/{1}", "seg_{0}/seg_{0}/{1}"],
)
def test_splits_and_classes_are_found_in_any_nesting(prefix, template, tmp_path):
    expected = {("train", "rust"): 2, ("train", "mite"): 1, ("test", "rust"): 1}
    assert (
        count_records(
            tmp_path, {prefix + template.format(*key): count for key, count in expected.items()}
        )
        == expected
    )


def test_plantvillage_reads_only_color_version(tmp_path):
    versions = ("color", "grayscale", "segmented")
    counts = {f"raw/{version}/{name}": 1 for version in versions for name in ("scab", "rust")}
    assert count_records(tmp_path, counts | {"plots": 1}) == {(None, "scab"): 1, (None, "rust"): 1}
    assert {record.path.parts[-3] for record in read_layout(tmp_path).records} == {"color"}


def test_single_directory_is_class_if_model_has_it(tmp_path):
    make_images(tmp_path, {"rust/monday": 1, "rust/tuesday": 1})
    assert {record.label for record in read_layout(tmp_path, known=["rust"]).records} == {"rust"}


@pytest.mark.parametrize("template", ["{0}/{1}/rust", "{1}/{0}/rust"])
def test_shared_subdirectory_name_logs_class_depth_hint(template, tmp_path, capsys):
    split_crops = [("train", "bean"), ("train", "coffee"), ("val", "bean")]
    make_images(tmp_path, {template.format(*pair): 1 for pair in split_crops})
    assert {record.label for record in read_layout(tmp_path).records} == {"bean", "coffee"}
    assert "class_depth=2" in capsys.readouterr().err
    actual = sorted(
        (record.split, record.label) for record in read_layout(tmp_path, class_depth=2).records
    )
    assert actual == [(split, f"{crop}/rust") for split, crop in split_crops]


@pytest.mark.parametrize(
    ("counts", "split"),
    [
        ({"data/a": 1, "data/b": 1, "data": 1}, None),
        ({"set/set/train/a": 1, "set/set/train/b": 1, "test/test": 1}, "train"),
    ],
)
def test_stray_image_does_not_change_labels(counts, split, tmp_path, capsys):
    assert count_records(tmp_path, counts) == {(split, "a"): 1, (split, "b"): 1}
    assert "Left out 1 images" in capsys.readouterr().err


NESTED_DIRECTORIES = [
    ["tomato/blight", "tomato/healthy", "corn_rust", "corn_healthy"],
    ["tomato/blight", "tomato/healthy", "corn/rust", "corn/healthy"],
    ["tomato/blight", "corn/rust"],
    ["tomato", "tomato/blight", "corn_rust"],
]


@pytest.mark.parametrize(("prefix", "split"), [("", None), ("train/", "train")])
@pytest.mark.parametrize("names", NESTED_DIRECTORIES, ids=str)
def test_ambiguous_subdirectories_require_class_depth(names, prefix, split, tmp_path):
    counts = {prefix + name: 1 for name in names}
    with pytest.raises(PestzooError, match=r"tomato/blight.*class_depth=2.*class_depth=1"):
        count_records(tmp_path, counts)
    two_level_counts = Counter((split, name) for name in names)
    one_level_counts = Counter((split, name.partition("/")[0]) for name in names)
    for depth, expected in ((1, one_level_counts), (2, two_level_counts)):
        assert count_records(tmp_path, counts, class_depth=depth) == expected
        assert count_records(tmp_path, counts, known=[label for _, label in expected]) == expected


@pytest.mark.parametrize(
    "name",
    [
        "no_label",
        "unlabeled",
        "Unlabelled",
        "_unsorted",
        "Not sure",
        "unlabeled_data",
        "UNSURE/monday",
        "rust/unsure",
    ],
)
def test_unlabeled_directory_is_not_a_class(name, tmp_path, capsys):
    actual = count_records(tmp_path, {"train/rust": 1, "train/unknown": 1, f"train/{name}": 3})
    assert actual == {("train", "rust"): 1, ("train", "unknown"): 1}
    assert "Left out 3 unlabeled images" in capsys.readouterr().err


def test_unlabeled_directory_is_class_if_model_has_it(tmp_path):
    actual = count_records(tmp_path, {"rust": 1, "unsure": 2}, known=["rust", "unsure"])
    assert actual == {(None, "rust"): 1, (None, "unsure"): 2}


YOLO_BOX = "0 0.5 0.5 0.2 0.2\n"


@pytest.mark.parametrize(
    ("images", "files", "message"),
    [
        (
            "train/images/a.jpg valid/images/b.jpg",
            {"train/labels/a.txt": YOLO_BOX},
            "YOLO detection",
        ),
        ("images/train/a.jpg images/val/b.jpg", {"labels/train/a.txt": YOLO_BOX}, "YOLO detection"),
        ("obj/a.jpg", {"obj/a.txt": YOLO_BOX, "train.txt": "obj/a.jpg"}, "YOLO detection"),
        ("a.jpg", {"a.xml": "<annotation><object><bndbox>"}, "Pascal VOC"),
        ("train/a.jpg", {"train/_annotations.json": '{"images": [{"file_name": 1}]}'}, "COCO"),
        ("images/11.jpg", {"occurrence.txt": "gbifID\tspecies\n11\tAphis fabae"}, "GBIF"),
        ("media/11.jpg", {"0012-24.csv": "gbifID\tspecies\n11\tAphis fabae"}, "GBIF"),
        ("images/a.jpg masks/a.png", {}, "'images' holds unlabeled"),
        ("unsorted/monday/a.jpg unsorted/tuesday/a.jpg", {}, "have no labels"),
    ],
)
def test_unsupported_format_is_named_in_error(images, files, message, tmp_path):
    create_empty_files(tmp_path, *images.split(), *files)
    for name, content in files.items():
        (tmp_path / name).write_text(content, "utf-8")
    with pytest.raises(PestzooError, match=message):
        read_layout(tmp_path)


def test_box_annotations_in_class_directories_are_ignored(tmp_path):
    make_images(tmp_path, {"ant": 1})
    (tmp_path / "ant/0.txt").write_text(YOLO_BOX, "utf-8")
    assert count_records(tmp_path, {"bee": 1}) == {(None, "ant"): 1, (None, "bee"): 1}


@pytest.mark.parametrize("name", ["loop", "red/loop", "red/loop.jpg"])
def test_symlink_loop_is_reported_and_skipped(name, command, shared_run, image_directory):
    (image_directory / name).symlink_to(image_directory / name)
    for arguments, expected_output in (
        (["audit"], "0 of 60"),
        (["predict", shared_run], "red/9.png  "),
    ):
        status, stdout, stderr = command(*arguments, image_directory)
        assert (
            status,
            expected_output in stdout,
            stderr.count(f"Skipped {image_directory / name}: "),
        ) == (
            0,
            True,
            1,
        )


def test_named_pipe_with_image_suffix_is_skipped(tmp_path, capsys):
    os.mkfifo(make_images(tmp_path, {"rust": 1}) / "rust/camera.jpg")
    assert count_records(tmp_path, {}) == {(None, "rust"): 1}
    assert re.search("camera.jpg: .*pipe", capsys.readouterr().err)


def test_ambiguous_depth_error_suggests_first_differing_level(tmp_path):
    names = [f"{crop}/leaf/{state}" for crop in ("corn", "tomato") for state in ("ill", "well")]
    with pytest.raises(PestzooError, match=r"corn/leaf/ill.*class_depth=3"):
        count_records(tmp_path, dict.fromkeys(names, 1))


def test_images_directory_next_to_classes_is_dropped(tmp_path, capsys):
    actual = count_records(tmp_path, {"train/a": 1, "train/b": 1, "test/images": 2})
    assert actual == {("train", "a"): 1, ("train", "b"): 1}
    assert "Left out 2 images under 'images'" in capsys.readouterr().err


@pytest.mark.parametrize(
    "name", ["test/0", "test/unknown", "val/all_images", "Test/dummy_class", "test/test_folder"]
)
def test_placeholder_directory_of_held_out_split_is_dropped(name, tmp_path, capsys):
    actual = count_records(tmp_path, {"train/a": 1, "train/b": 1, name: 3})
    assert actual == {("train", "a"): 1, ("train", "b"): 1}
    assert "Left out 3 images" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["0", "weeds"])
def test_only_test_directory_is_kept_if_it_is_a_class(name, tmp_path):
    assert (
        count_records(tmp_path, {"train/0": 1, "train/1": 1, f"test/{name}": 3})["test", name] == 3
    )


@pytest.mark.parametrize("output", ["runs/classify/train", "runs/exp", "wandb/run-1/media"])
@pytest.mark.parametrize(("prefix", "split"), [("", None), ("train/", "train")])
@pytest.mark.parametrize("class_depth", [None, 1])
def test_tool_output_directory_is_not_a_class(class_depth, prefix, split, output, tmp_path, capsys):
    counts = {f"{prefix}a": 1, f"{prefix}b": 1, output: 2}
    assert count_records(tmp_path, counts, class_depth=class_depth) == {
        (split, "a"): 1,
        (split, "b"): 1,
    }
    assert "Left out 2 images" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("first", "second"), [("", "set"), ("Set", "set/Set"), ("set/set", "set (1)/set")]
)
@pytest.mark.parametrize("prefixes", [[""], ["train/", "val/"]], ids=["classes", "splits"])
def test_archive_extracted_twice_is_read_once(prefixes, first, second, tmp_path):
    counts = {prefix + name: 2 for prefix in prefixes for name in "ab"}
    expected = count_records(tmp_path / "archive", counts)
    for name in (first, second):
        shutil.copytree(tmp_path / "archive", tmp_path / "data" / name, dirs_exist_ok=True)
    assert count_records(tmp_path / "data", {}) == expected


@pytest.mark.parametrize(
    "labels", [["train", "test"], ["rice_train", "rice_val"], ["images", "a/b"], ["unsure", "50%"]]
)
def test_sorted_directory_names_read_back_as_their_labels(labels, tmp_path):
    actual = count_records(tmp_path, {to_directory_name(label): 1 for label in labels})
    assert actual == {(None, label): 1 for label in labels}


def test_class_copied_out_of_an_unsorted_tree_is_kept(tmp_path):
    make_images(tmp_path, {"unsorted/monday": 2, "unsorted/tuesday": 2, "mite/monday": 1})
    shutil.copytree(tmp_path / "unsorted", tmp_path / "rust", ignore=shutil.ignore_patterns("1.*"))
    assert count_records(tmp_path, {}, class_depth=1) == {(None, "mite"): 1, (None, "rust"): 2}
