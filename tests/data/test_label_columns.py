"""Selection and decoding of a table's label column: one-hot, numbered, multi-label and so on."""

import re

import pytest

import pestzoo
from pestzoo import PestzooError
from pestzoo.data.readers import read_layout
from tests.data.table_helpers import format_csv, read_labels, write_table
from tests.support import create_empty_files, make_images, train_tiny


def write_roboflow_export(directory, **splits):
    """Write one one-hot table per split, from a string of rows such as "100 010"."""
    for split, rows in splits.items():
        names = [f"{split}{number}.jpg" for number in range(len(rows.split()))]
        create_empty_files(directory / split, *names)
        lines = [[name, *bits] for name, bits in zip(names, rows.split(), strict=True)]
        content = format_csv([["filename", "healthy", "rust", "pest"], *lines]).replace(",", ", ")
        write_table(directory / split, content, "_classes.csv")
    return directory


@pytest.mark.parametrize(
    ("invalid_row", "message"), [("011", "1.jpg ('rust' and 'pest', line 3"), ("000", "line 3")]
)
@pytest.mark.parametrize("split", ["train", "valid", "test"])
def test_invalid_one_hot_row_is_reported_and_its_split_is_kept(
    split, invalid_row, message, tmp_path, capsys
):
    splits = dict.fromkeys(("train", "valid", "test"), "100 010 001") | {
        split: f"100 {invalid_row} 001"
    }
    classes = ["healthy", "rust", "pest"]
    expected = {f"{name}{index}.jpg": classes[index] for name in splits for index in range(3)}
    del expected[f"{split}1.jpg"]
    assert read_labels(write_roboflow_export(tmp_path, **splits)) == expected
    assert message in capsys.readouterr().err
    assert {record.split for record in read_layout(tmp_path).records} == {"train", "val", "test"}


@pytest.mark.parametrize(
    ("test", "message"),
    [
        ("110 011 101 100", "several labels per image"),
        ("110", "several labels per image"),
        ("100 010 001 0x0", "Line 5.*'x' in the column 'rust'"),
    ],
)
def test_invalid_one_hot_table_of_one_split_raises(test, message, tmp_path):
    with pytest.raises(PestzooError, match=message):
        read_layout(write_roboflow_export(tmp_path, train="100 010 001 " * 2, test=test))


@pytest.mark.parametrize(
    ("content", "message"),
    [("file,label\n1.jpg,rouillé".encode("cp1252"), "encoding="), ("", "is empty")],
)
def test_unreadable_table_of_one_split_raises(content, message, tmp_path):
    create_empty_files(write_roboflow_export(tmp_path, train="100 010"), "test/1.jpg")
    write_table(tmp_path / "test", content, "images.csv")
    with pytest.raises(PestzooError, match=message):
        read_layout(tmp_path)


def write_six_row_table(directory, header, *columns):
    """Write six images and their table. `columns` are those after the file column."""
    create_empty_files(directory, *(f"images/{index}.jpg" for index in range(6)))
    rows = zip((f"{index}.jpg" for index in range(6)), *columns, strict=True)
    return write_table(directory, format_csv([header.split(), *rows]))


@pytest.mark.parametrize(
    ("header", "columns", "expected"),
    [
        ("Filename Label Species", ["012012", "xyzxyz"], "xyzxyz"),
        ("file class_id class_name", ["012012", "xyzxyz"], "xyzxyz"),
        ("file label Art", ["012012", ["x", "y", "z", "", "y", "z"]], "xyzxyz"),
        ("file label site species", ["012012", "abcabc", "xyzxyz"], "xyzxyz"),
        ("file label site host", ["012012", "abcabc", "xyzxyz"], "012012"),
        ("file label species", ["012012", "xyyxyy"], "012012"),
        ("file label species", ["012012", "xyzzyx"], "012012"),
        ("file label plot", ["012012", "789789"], "012012"),
        ("file label remark", ["012345", "abcdef"], "012345"),
        ("file target blurry", ["010101", "101010"], "010101"),
        ("file species blurry night", ["xyzxyz", "110010", "010001"], "xyzxyz"),
        ("file species a b", ["xxxxxx", "110010", "001101"], "aabbab"),
    ],
)
def test_label_column_is_selected_by_headings_and_values(header, columns, expected, tmp_path):
    assert (
        "".join(read_labels(write_six_row_table(tmp_path, header, *columns)).values()) == expected
    )


def test_class_numbers_are_kept_for_columns_option_or_model(tmp_path):
    path = write_six_row_table(tmp_path, "file Label Species", "012012", "xyzxyz")
    for options in ({"columns": {"label": "Label"}}, {"known": "012"}):
        assert "".join(read_labels(path, **options).values()) == "012012"


def test_class_names_of_one_split_apply_to_all_splits(tmp_path):
    write_six_row_table(tmp_path, "file Label Species", "012012", "xyzxyz").rename(
        tmp_path / "train.csv"
    )
    create_empty_files(tmp_path, "images/9.jpg")
    write_table(tmp_path, "file,Label\n9.jpg,2", "test.csv")
    assert read_labels(tmp_path)["9.jpg"] == "z"


@pytest.mark.parametrize("combination", ["rust complex", "rust;complex", "rust, leaf spot"])
def test_combined_label_becomes_class_with_warning(combination, tmp_path, capsys):
    cells = ["rust", "complex", "leaf spot", "rust", combination, "rust"]
    assert list(read_labels(write_six_row_table(tmp_path, "image labels", cells)).values()) == cells
    assert f"several labels: {combination!r}. " in capsys.readouterr().err


def test_image_with_conflicting_rows_is_dropped(tmp_path, capsys):
    path = write_six_row_table(tmp_path, "file label", ["a", "b", "a", "b", "Unlabeled", "b"])
    write_table(tmp_path, path.read_text("utf-8") + "0.JPG,b\n")
    assert read_labels(path) == {"1.jpg": "b", "2.jpg": "a", "3.jpg": "b", "5.jpg": "b"}
    assert "0.jpg ('a' and 'b', line 8" in capsys.readouterr().err


@pytest.mark.parametrize("footer", ["", "Total,3,3\n"])
@pytest.mark.parametrize(
    ("zero", "one"), [("0.0", "1.0"), ("0E+00", "1E+00"), ("\uff10", "\uff11")]
)
def test_class_numbers_and_one_hot_accept_spreadsheet_formats(zero, one, footer, tmp_path):
    numbers = [zero, one] * 3
    for header, second_column in (("file label species", "xyxyxy"), ("file y x", numbers[::-1])):
        path = write_six_row_table(tmp_path, header, numbers, second_column)
        write_table(tmp_path, path.read_text("utf-8") + footer)
        assert "".join(read_labels(path).values()) == "xyxyxy"


def test_text_among_class_numbers_logs_warning(tmp_path, capsys):
    path = write_six_row_table(tmp_path, "file label species", [*"01010", "n/a"], "xyxyxy")
    assert list(read_labels(path).values()) == [*"01010", "n/a"]
    assert re.search("column 'species'.*'n/a'", capsys.readouterr().err)


def test_mismatched_class_name_column_logs_warning(tmp_path, capsys):
    path = write_six_row_table(
        tmp_path, "file label species", "010101", ["ant", "bee"] * 2 + ["ant", "be"]
    )
    assert "".join(read_labels(path).values()) == "010101"
    assert "'species' does not match them one to one" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("header", "columns", "message"),
    [
        ("file species adult larva", ["xyzxyz", "110010", "001100"], "'species', or the.*line 7"),
        ("image label", [['[{"x": 4, "rectanglelabels": ["ant"]}]'] * 6], "detection export"),
    ],
)
def test_ambiguous_label_column_raises(header, columns, message, tmp_path):
    with pytest.raises(PestzooError, match=message):
        read_layout(write_six_row_table(tmp_path, header, *columns))


@pytest.mark.parametrize(
    ("header", "columns", "candidates"),
    [
        ("file phylum class order", ["pppppp", "iiiiaa", "xxyyzz"], "'class', 'order'"),
        ("file Class Family Genus", ["iiiiii", "ffffgg", "xxyyzz"], "'Class', 'Family', 'Genus'"),
        ("file class scientific_name", ["iiiiaa", "xxyyzz"], "'class', 'scientific_name'"),
        ("file genus species", ["xxyyzz", "aaaabb"], "'species', 'genus'"),
    ],
)
def test_taxonomic_rank_that_another_subdivides_is_ambiguous(header, columns, candidates, tmp_path):
    write_six_row_table(tmp_path, header, *columns)
    with pytest.raises(PestzooError, match=f"any of {candidates}.*columns="):
        read_layout(tmp_path)
    requested_columns = {"label": header.split()[-1]}
    assert "".join(read_labels(tmp_path, columns=requested_columns).values()) == columns[-1]


@pytest.mark.parametrize("header", ["file family species", "file family class", "file genus label"])
def test_label_column_next_to_coarser_ranks_is_read(header, tmp_path):
    assert (
        "".join(read_labels(write_six_row_table(tmp_path, header, "ffffgg", "xxyyzz")).values())
        == "xxyyzz"
    )


@pytest.mark.parametrize("quote", ["", "'", '"'])
def test_bracketed_tag_lists_are_unwrapped(quote, tmp_path, capsys):
    tags = [["rust"], ["leaf spot"], ["rust", "leaf spot"], [], ["rust"], ["mite"]]
    cells = [f"[{', '.join(quote + tag + quote for tag in row_tags)}]" for row_tags in tags]
    expected = {"0.jpg": "rust", "1.jpg": "leaf spot", "4.jpg": "rust", "5.jpg": "mite"}
    assert read_labels(write_six_row_table(tmp_path, "", cells)) == expected
    assert "2.jpg ('rust' and 'leaf spot'" in capsys.readouterr().err


@pytest.mark.parametrize(("true", "false"), [("True", "False"), ("WAHR", "FALSCH"), ("1", "0")])
@pytest.mark.parametrize("header", ["path label confidence unsure", "Path LABEL Confidence Unsure"])
def test_unsure_predictions_are_dropped(header, true, false, tmp_path):
    path = write_six_row_table(
        tmp_path, header, "xyxyxy", [0.9] * 6, [true, false, false, true, false, false]
    )
    assert read_labels(path) == {"1.jpg": "y", "2.jpg": "x", "4.jpg": "x", "5.jpg": "y"}


def test_prediction_files_are_read_back_as_labels(shared_images, command, tmp_path):
    names = {"red": "+ve", "green": "-ve", "blue": "=x"}
    pairs = [(path, names[path.parent.name]) for path in sorted(shared_images.glob("*/*"))]
    run = train_tiny(pairs, tmp_path / "run", epochs=8)
    ood_images = make_images(tmp_path / "new", {"grey": 2}).glob("*/*")
    pairs = [(path, "-ve") for path in [*shared_images.glob("red/?.png"), *ood_images]]
    paths = [path for path, _ in pairs]
    predictions = dict(zip(paths, pestzoo.load(run).predict(paths), strict=True))
    expected = {
        path: prediction.label for path, prediction in predictions.items() if not prediction.unsure
    }
    assert set(expected.values()) == {"+ve"}
    assert len(expected) < len(paths)

    predicted = write_table(tmp_path, command("predict", run.folder, *paths, "--csv")[1], "new.csv")
    assert {record.path: record.label for record in read_layout(predicted).records} == expected
    pestzoo.evaluate(run, pairs, predictions=tmp_path / "scored.csv")
    assert [
        (record.path, record.label) for record in read_layout(tmp_path / "scored.csv").records
    ] == pairs
