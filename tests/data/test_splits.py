"""The assignment of hold-out splits, and the file that records them."""

import hashlib
import random
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest

from pestzoo import PestzooError
from pestzoo.data.holdout import assign_splits
from pestzoo.data.readers import Layout
from pestzoo.data.records import Record
from pestzoo.data.splits import SPLIT_FILE, read_run_splits, serialize_splits

LAYOUT = Layout([], "images", Path())


def create_records(split=None, **class_sizes):
    """Return records with distinct digests, whose files do not exist."""
    records = []
    for label, count in class_sizes.items():
        for index in range(count):
            name = f"{split}/{label}/{index}.jpg"
            digest = hashlib.sha256(name.encode()).hexdigest()
            records.append(Record(Path(name), label, split, digest))
    return records


def assign_groups(records, group_count):
    return [
        replace(record, group=f"field {index % group_count}")
        for index, record in enumerate(records)
    ]


def get_splits_by_digest(records):
    return {record.digest: record.split for record in records}


def assert_one_split_per_value(records, attribute):
    pairs = {(getattr(record, attribute), record.split) for record in records}
    split_counts = Counter(value for value, _ in pairs if value)
    assert set(split_counts.values()) == {1}


def test_assign_splits_stratifies_and_keeps_a_two_image_class_in_training(capsys):
    assigned = assign_splits(create_records(common=100, rare=10, three=3, two=2), 0.2, 0.1)
    counts = Counter((record.label, record.split) for record in assigned)
    table = {
        label: [counts[label, split] for split in ("train", "val", "test")] for label, _ in counts
    }
    assert table == {
        "common": [70, 20, 10],
        "rare": [7, 2, 1],
        "three": [1, 1, 1],
        "two": [2, 0, 0],
    }
    assert "training: 'two'" in capsys.readouterr().err


def test_assign_splits_ignores_file_order_and_names():
    records = create_records(a=30, b=30)
    renamed = [
        replace(record, path=Path(f"{index}.jpg")) for index, record in enumerate(reversed(records))
    ]
    expected = get_splits_by_digest(assign_splits(records, 0.2, 0.2))
    assert get_splits_by_digest(assign_splits(renamed, 0.2, 0.2)) == expected


def test_assign_splits_keeps_identical_files_in_one_split():
    records = create_records(a=20, b=20)
    assigned = assign_splits(records * 3, 0.3, 0.3)
    assert len({(record.digest, record.split) for record in assigned}) == len(records)


def test_assign_splits_does_not_hold_out_files_with_two_labels_or_in_the_test_split():
    records = create_records("train", a=20)
    relabeled = [replace(record, label="b") for record in records[:8]]
    test_records = [replace(record, split="test") for record in records[8:16]]
    assigned = assign_splits(records + relabeled + test_records, 0.5, 0)
    val_digests = {record.digest for record in assigned if record.split == "val"}
    assert len(val_digests) == 2
    assert val_digests < {record.digest for record in records[16:]}


def test_assign_splits_keeps_an_existing_validation_split():
    records = create_records("train", a=20, b=20) + create_records("val", a=1)
    assert assign_splits(records, 0.5, 0) == records


def test_assign_splits_raises_if_every_class_is_too_small():
    with pytest.raises(PestzooError, match="needs 3 images"):
        assign_splits(create_records(a=2, b=1), 0.2, 0)


@pytest.mark.parametrize(("group_count", "val_count"), [(20, 30), (10, 20), (3, 66), (2, 100)])
def test_assign_splits_holds_out_whole_groups_closest_to_val_fraction(group_count, val_count):
    assigned = assign_splits(assign_groups(create_records(a=120, b=80), group_count), 0.15, 0)
    assert_one_split_per_value(assigned, "group")
    assert sum(record.split == "val" for record in assigned) == val_count


@pytest.mark.parametrize("seed", range(20))
def test_assign_splits_keeps_random_groups_and_duplicates_intact_and_trains_every_class(seed):
    generator = random.Random(seed)
    records = [
        replace(
            record,
            group=generator.choice([None, str(generator.randrange(60))]),
            duplicate_id=generator.randrange(1, 600),
        )
        for record in create_records(a=100, b=30, c=6, d=3, e=1)
    ]
    assigned = assign_splits(records, 0.2, 0.2)
    assert_one_split_per_value(assigned, "group")
    assert_one_split_per_value(assigned, "duplicate_id")
    assert {record.label for record in assigned if record.split == "train"} == set("abcde")
    split_sizes = Counter(record.split for record in assigned)
    assert all(20 <= split_sizes[split] <= 36 for split in ("val", "test"))


def test_assign_splits_keeps_a_single_group_class_in_training_and_warns(capsys):
    records = create_records(a=20) + assign_groups(create_records(grouped=20), 1)
    assigned = assign_splits(records, 0.2, 0)
    assert {record.split for record in assigned if record.label == "grouped"} == {"train"}
    assert "training: 'grouped'" in capsys.readouterr().err


def test_assign_splits_raises_if_all_images_are_in_one_group():
    with pytest.raises(PestzooError, match="one group"):
        assign_splits(assign_groups(create_records(a=20, b=20), 1), 0.2, 0)


def test_assign_splits_holds_out_a_group_although_every_group_has_a_rare_class():
    assigned = assign_splits(assign_groups(create_records(a=100, b=100, rare=2), 2), 0.15, 0)
    assert Counter(record.split for record in assigned) == {"train": 101, "val": 101}


def test_assign_splits_validates_on_groups_that_also_occur_in_the_test_split():
    records = create_records("train", a=50, b=50) + create_records("test", a=10)
    assigned = assign_splits(assign_groups(records, 10), 0.2, 0)
    assert Counter(record.split for record in assigned) == {"train": 80, "val": 20, "test": 10}
    assert_one_split_per_value([record for record in assigned if record.split != "test"], "group")


def test_split_file_round_trips_and_prefers_train_for_a_repeated_digest(tmp_path):
    records = assign_splits(create_records(**{"=1+1": 5, 'a,"b"\n锈': 5}), 0.2, 0.2)
    training_record = next(record for record in records if record.split == "train")
    rows = [*records, replace(training_record, split="test")]
    (tmp_path / SPLIT_FILE).write_bytes(serialize_splits(rows, LAYOUT))
    assert read_run_splits(tmp_path).splits == get_splits_by_digest(records)


def test_load_run_splits_returns_leaked_digests_separately(tmp_path):
    training_record, leaked_record = create_records("train", a=1) + create_records("leaked", a=1)
    (tmp_path / SPLIT_FILE).write_bytes(serialize_splits([training_record, leaked_record], LAYOUT))
    run_splits = read_run_splits(tmp_path)
    assert run_splits.splits == {training_record.digest: "train"}
    assert run_splits.leaked_digests == {leaked_record.digest}


def test_load_run_splits_returns_none_without_a_split_file(tmp_path):
    assert read_run_splits(tmp_path) is None


@pytest.mark.parametrize(
    "corrupt_content",
    [
        lambda content: content.replace(b",train,", b",used,"),
        lambda content: content[:-20],
        lambda content: b"",
    ],
    ids=["unknown split", "truncated", "empty"],
)
def test_load_run_splits_rejects_a_corrupt_file(corrupt_content, tmp_path):
    content = serialize_splits(create_records("train", a=3), LAYOUT)
    (tmp_path / SPLIT_FILE).write_bytes(corrupt_content(content))
    with pytest.raises(PestzooError, match=r"split\.csv .*Restore"):
        read_run_splits(tmp_path)


@pytest.mark.parametrize("delimiter", [";", "\t", ", "])
def test_load_run_splits_reads_a_file_saved_by_a_spreadsheet(delimiter, tmp_path):
    records = assign_splits(create_records(a=5, b=5), 0.2, 0.2)
    table = serialize_splits(records, LAYOUT).decode("utf-8-sig").upper().replace(",", delimiter)
    (tmp_path / SPLIT_FILE).write_bytes(f"Répartition\r\n\r\n{table};;;\r\n".encode("cp1252"))
    assert read_run_splits(tmp_path).splits == get_splits_by_digest(records)
