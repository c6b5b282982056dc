"""Duplicates between splits, folds and sources."""

import shutil
from collections import Counter

import pytest
import torch

import pestzoo
from pestzoo import PestzooError
from pestzoo.data.holdout import make_folds
from pestzoo.data.readers import read_layout
from pestzoo.data.training_set import validate_and_split, validate_records
from tests.support import create_empty_files, make_textured_image, read_csv, train_tiny


def save_textured_images(directory, seeds, suffix=".png"):
    """Save distinct images, into the class "a" for even seeds and "b" for odd ones."""
    for seed in seeds:
        (directory / "ab"[seed % 2]).mkdir(parents=True, exist_ok=True)
        make_textured_image(seed).save(
            directory / "ab"[seed % 2] / f"{seed}{suffix}", compress_level=1
        )
    return directory


def count_seeds_by_split(sources):
    """Count the (split, seed) pairs that training would use from `sources`."""
    records = validate_and_split(read_layout(sources).records, 0.15, 0, None)
    return Counter((record.split, int(record.path.stem)) for record in records)


def test_make_folds_keeps_same_class_roboflow_versions_in_one_fold(tmp_path):
    for seed in range(36):
        path = tmp_path / "ab"[seed % 2] / f"IMG_{seed // 6}_JPG.rf.{seed:032x}.jpg"
        path.parent.mkdir(exist_ok=True)
        make_textured_image(seed).save(path)  # The images are unrelated, so only names link them.
    records = validate_and_split(read_layout(tmp_path).records, 0, 0, None)
    assert sorted(Counter(record.identity for record in records).values()) == [3] * 12
    assignments = {
        (records[index].label, records[index].path.name.partition(".")[0], fold_index)
        for fold_index, fold in enumerate(make_folds(records, 10))
        for index in fold
    }
    assert len(assignments) == 12


@pytest.mark.parametrize("suffix", [".png", ".jpg"], ids=["identical", "re-encoded"])
@pytest.mark.parametrize("split", ["val", "test"])
def test_validate_and_split_ignores_the_order_of_sources(split, suffix, tmp_path):
    save_textured_images(tmp_path / "data/train", range(8))
    save_textured_images(tmp_path / "data" / split, range(8, 12))
    sources = [tmp_path / "data", save_textured_images(tmp_path / "phone", range(8, 14), suffix)]
    splits = count_seeds_by_split(sources)
    assert splits == count_seeds_by_split(sources[::-1])
    assert {key: count for key, count in splits.items() if 8 <= key[1] < 12} == {
        (split, seed): 1 for seed in range(8, 12)
    }


@pytest.mark.parametrize("suffix", [".png", ".jpg"], ids=["identical", "re-encoded"])
def test_finetune_and_evaluate_exclude_leaked_images_from_validation_scores(
    suffix, tmp_path, capsys
):
    data = tmp_path / "data"
    save_textured_images(data / "train", range(12))
    save_textured_images(data / "val", range(20, 24))
    clean_run = train_tiny(data, tmp_path / "clean", epochs=3)
    save_textured_images(data / "val", range(7), suffix)
    run = train_tiny(data, tmp_path / "run", epochs=3)
    assert "Left out 7 of the 11 validation images" in capsys.readouterr().err
    assert (run.validation, run.best_epoch) == (clean_run.validation, clean_run.best_epoch)
    assert [row["val_photos"] for row in run.history] == [4] * 3
    assert {split for split, _ in count_seeds_by_split(data)} == {"train", "val"}
    result = pestzoo.evaluate(run, data)
    assert (result["photos"], result["trained_on"]) == (4, 0)
    assert result["accuracy"] == clean_run.validation["accuracy"]
    for text in (run.summary, result["summary"], (run.folder / "README.md").read_text("utf-8")):
        assert " 7 more " in text


def test_finetune_replaces_an_entirely_leaked_validation_split(tmp_path):
    data = tmp_path / "data"
    shutil.copytree(save_textured_images(data / "train", range(20)), data / "val")
    run = train_tiny(data, tmp_path / "run")
    splits = Counter(row["split"] for row in read_csv(run.folder / "split.csv"))
    assert splits == {"train": 16, "val": 4, "leaked": 20}
    result = pestzoo.evaluate(run, data)
    assert (result["split"], result["photos"], result["trained_on"]) == ("val", 4, 0)


@pytest.mark.parametrize("source_names", [["later"], ["first", "later"]], ids=str)
def test_validate_records_drops_and_reports_a_file_with_two_labels(source_names, tmp_path, capsys):
    save_textured_images(tmp_path / "first", range(4))
    later = save_textured_images(tmp_path / "later", range(4))
    shutil.copy(later / "a/0.png", later / "b/0.png")
    records = validate_records(
        read_layout([tmp_path / name for name in source_names]).records, None
    )
    assert sorted(record.path.stem for record in records) == ["1", "2", "3"]
    assert f"labels: {later / 'a/0.png'} = {later / 'b/0.png'}" in capsys.readouterr().err


def test_validate_records_rejects_a_class_that_has_only_conflicting_duplicates(tmp_path):
    shutil.copytree(save_textured_images(tmp_path, range(6)) / "a", tmp_path / "c")
    with pytest.raises(PestzooError, match="'a', 'c' remains, since each duplicates"):
        validate_records(read_layout(tmp_path).records, None)


def test_validate_records_rejects_a_class_without_readable_images(tmp_path):
    create_empty_files(save_textured_images(tmp_path, range(4)), "c/0.png")
    with pytest.raises(PestzooError, match="'c' can be read"):
        validate_records(read_layout(tmp_path).records, None)


def test_read_layout_drops_an_unsure_image_unless_a_later_source_labels_it(tmp_path):
    first = tmp_path / "first"
    save_textured_images(first / "train", range(4))
    image = save_textured_images(first / "test", [4]) / "a/4.png"
    for name, label in (("unsure.csv", "unsure"), ("relabeled.csv", "b")):
        (tmp_path / name).write_text(f"file,label\n{image},{label}\n", "utf-8")
    sources = [first, tmp_path / "unsure.csv"]
    assert image not in [record.path for record in read_layout(sources).records]
    records = read_layout([*sources, tmp_path / "relabeled.csv"]).records
    assert [(record.label, record.split) for record in records if record.path == image] == [
        ("b", "test")
    ]


def test_validate_and_split_drops_exact_and_near_duplicates_of_another_sources_test_images(
    tmp_path,
):
    save_textured_images(tmp_path / "data/train", range(8))
    save_textured_images(tmp_path / "data/test", range(8, 12))
    for suffix in (".png", ".jpg"):
        save_textured_images(tmp_path / "phone", range(8, 12), suffix)
    splits = count_seeds_by_split([tmp_path / "data", tmp_path / "phone"])
    assert {split for split, seed in splits if seed >= 8} == {"test"}


@pytest.mark.parametrize("source_count", [1, 2])
def test_validate_records_does_not_link_unrelated_images_by_roboflow_name(source_count, tmp_path):
    """One source gives every image the same name, or two sources both number images from 0."""
    sources = [tmp_path / f"export {index}" for index in range(source_count)]
    for seed in range(16):
        stem = "image" if source_count == 1 else seed // 4
        path = sources[seed // 2 % source_count] / "ab"[seed % 2] / f"{stem}_jpg.rf.{seed:x}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        make_textured_image(seed).save(path)
    records = validate_records(read_layout(sources).records, None)
    assert len({record.identity for record in records}) == 16


def test_read_layout_drops_an_image_that_a_later_table_gives_two_labels(tmp_path):
    data = save_textured_images(tmp_path / "data", range(4))
    rows = "file,label\ndata/a/0.png,a\ndata/a/0.png,b\ndata/a/2.png,b"
    (tmp_path / "corrections.csv").write_text(rows, "utf-8")
    records = read_layout([data, tmp_path / "corrections.csv"]).records
    assert {record.path.stem: record.label for record in records} == dict.fromkeys("123", "b")


def test_evaluate_excludes_the_same_label_conflicts_as_training(tmp_path):
    data = tmp_path / "data"
    save_textured_images(data / "train", range(12))
    save_textured_images(data / "val", range(20, 26))
    shutil.copy(data / "train/a/0.png", data / "val/b/0.png")
    shutil.copy(data / "val/a/20.png", data / "val/b/20.png")
    run = train_tiny(data, tmp_path / "run")
    assert pestzoo.evaluate(run, data)["photos"] == run.history[0]["val_photos"] == 5


def test_audit_ignores_the_callers_autocast(tmp_path):
    save_textured_images(save_textured_images(tmp_path, range(12)), range(4), ".jpg")
    expected = pestzoo.audit(tmp_path)
    assert len(expected["copies"]) == 4
    with torch.autocast("cpu", torch.bfloat16):
        assert pestzoo.audit(tmp_path) == expected
