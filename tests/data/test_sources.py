"""Merging of several sources into one dataset."""

import shutil

import pytest
from PIL import Image

import pestzoo
from pestzoo import PestzooError
from pestzoo.data.readers import read_layout
from pestzoo.data.training_set import validate_and_split
from tests.support import make_images, make_textured_image, train_tiny


def copy_image(source, destination):
    destination.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(source, destination)


def read_sources(sources, **options):
    """Return the label and split by file content, and the number of records."""
    records = read_layout(sources, **options).records
    by_content = {record.path.read_bytes(): (record.label, record.split) for record in records}
    return by_content, len(records)


@pytest.fixture
def first_source(tmp_path):
    counts = {"train/red": 3, "train/blue": 3, "val/red": 1, "test/blue": 1}
    return make_images(tmp_path / "first", counts)


def test_later_source_corrects_labels_and_preserves_splits(first_source, tmp_path, capsys):
    corrected_files = ["train/red/0.png", "val/red/0.png", "test/blue/0.png", "train/blue/1.png"]
    for name, label in zip(corrected_files, ["blue", "blue", "blue", "unsure"], strict=True):
        copy_image(first_source / name, tmp_path / "sorted" / label / name.replace("/", "-"))
    make_images(tmp_path / "sorted", {"green": 1})
    (tmp_path / "fixes.csv").write_text("photo;Species\nfirst/train/red/0.png;green\n")
    actual, record_count = read_sources(
        [first_source, tmp_path / "sorted", tmp_path / "fixes.csv"], columns={"label": "Species"}
    )
    assert record_count == 8
    assert [actual.get((first_source / name).read_bytes()) for name in corrected_files] == [
        ("green", "train"),
        ("blue", "val"),
        ("blue", "test"),
        None,
    ]
    log = capsys.readouterr().err
    assert "sorted adds 1 images, and corrects the labels of 2. It marks 1 as unlabeled" in log
    assert "fixes.csv adds 0 images, and corrects the labels of 1." in log


def test_later_source_may_have_one_image_or_only_unsure_images(first_source, tmp_path):
    single_image = make_images(tmp_path / "a", {"green": 1})
    only_unsure = make_images(tmp_path / "b", {"unsure": 2})
    actual, record_count = read_sources([first_source, single_image, only_unsure])
    assert record_count == 9
    assert actual[(single_image / "green/0.png").read_bytes()] == ("green", None)


def test_later_source_with_another_spelling_corrects_no_label(first_source, tmp_path, capsys):
    copy_image(first_source / "train/red/0.png", tmp_path / "sorted/RED/0.png")
    actual, _ = read_sources([first_source, tmp_path / "sorted"], known=["blue", "red"])
    assert actual[(first_source / "train/red/0.png").read_bytes()] == ("red", "train")
    assert "corrects the labels of 0" in capsys.readouterr().err


def test_invalid_combination_of_sources_raises(first_source, tmp_path):
    with pytest.raises(PestzooError, match="'Red' and 'red'"):
        read_layout([first_source, make_images(tmp_path / "a", {"Red": 1})])
    with pytest.raises(PestzooError, match="have no labels"):
        read_layout([first_source, tmp_path / "a/Red"])
    with pytest.raises(PestzooError, match="inside the data directory"):
        train_tiny([first_source, make_images(tmp_path / "b", {"red": 1})], tmp_path / "b/run")


def test_near_duplicate_of_held_out_image_is_excluded_from_training(tmp_path):
    for seed, name in enumerate(["train/a", "train/b", "val/a", "test/b"]):
        (tmp_path / "first" / name).mkdir(parents=True)
        make_textured_image(seed).save(tmp_path / "first" / name / "1.png")
    (tmp_path / "later/b").mkdir(parents=True)
    Image.open(tmp_path / "first/test/b/1.png").resize((120, 90)).save(
        tmp_path / "later/b/copy.jpg"
    )
    make_textured_image(9).save(tmp_path / "later/b/new.jpg")
    records = read_layout([tmp_path / "first", tmp_path / "later"]).records
    kept = validate_and_split(records, 0.15, 0, None)
    assert sorted(record.path.name for record in kept if record.split == "train") == [
        "1.png",
        "1.png",
        "new.jpg",
    ]


def test_eval_and_audit_accept_multiple_sources(shared_run, command, tmp_path):
    sources = [make_images(tmp_path / name, {name: 2}) for name in ("red", "blue")]
    assert pestzoo.evaluate(shared_run, sources)["photos"] == 4
    assert "Scored 4 of the 4" in command("eval", shared_run, *sources)[1]
    assert "4  in 2 classes" in command("audit", *sources)[1]
    status, _, error = command("audit")
    assert (status, "DATA is missing" in error) == (2, True)
