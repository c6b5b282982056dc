"""Label tables in the forms that users save them, and lists of (path, label) pairs."""

import csv
import tracemalloc
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from openpyxl import Workbook
from openpyxl.styles import PatternFill

import pestzoo
from pestzoo import PestzooError
from pestzoo.data.readers import read_layout
from tests.data.table_helpers import format_csv, read_labels, read_rows, write_table
from tests.support import create_empty_files, make_images, read_csv, train_tiny

HEADER = ["file", "label", "split", "group"]
ROWS = [
    ["images/a 1.jpg", "NA", "train", "p1"],
    ["images/b.JPG", "None", "train", "p1"],
    ["images/锈.png", "007", "val", "p2"],
    ["images/d.jpg", "rust, late; ácaro", "test", ""],
]


@pytest.fixture
def dataset_directory(tmp_path):
    """A directory with an empty file for each of `ROWS`."""
    create_empty_files(tmp_path, *(row[0] for row in ROWS))
    return tmp_path


def format_table_with_paths(transform):
    """Return the table of `ROWS`, with `transform` applied to each path."""
    return format_csv([HEADER, *([transform(file), *rest] for file, *rest in ROWS)])


CLEAN_TABLE = format_csv([HEADER, *ROWS])
MESSY_ROWS = [
    ["Survey 2026, site B"],
    [],
    ["", "", "", ""],
    [f" {heading.upper()} " for heading in HEADER],
] + [
    row
    for file, *rest in ROWS
    for row in ([f" {file}".replace("/", "\\"), *(f"{cell}\xa0" for cell in rest)], [""] * 4)
]
VARIANTS = {
    "clean": CLEAN_TABLE,
    "Excel with semicolons": format_csv(MESSY_ROWS, ";").replace("\n", "\r\n").encode("utf-8-sig"),
    "Unicode text": format_csv(MESSY_ROWS, "\t").encode("utf-16"),
    "sep line": "sep=;\n" + format_csv([HEADER, *ROWS], ";"),
    "title of two cells": "Photos,2026\n" + CLEAN_TABLE,
    "title with the other delimiter": "Photos, labels\n" + format_csv([HEADER, *ROWS], ";"),
    "carriage returns": CLEAN_TABLE.replace("\n", "\r"),
    "quoted": format_csv([HEADER, *ROWS], quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "reordered": format_csv([row[::-1] for row in [HEADER, *ROWS]]),
    "pandas' index": format_csv(
        [[index - 1 if index else "", *row] for index, row in enumerate([HEADER, *ROWS])]
    ),
    "empty outer columns": format_csv([["", *row, "", ""] for row in [HEADER, *ROWS]]),
    "concatenated": format_csv([HEADER, *ROWS[:2], HEADER, *ROWS[1:]]),
    "footer": CLEAN_TABLE + "Counted on Monday\n",
    "other headings": format_csv([["Image ID", "Class name", "Set", "group_id"], *ROWS]),
    "another language": format_csv([["Datei", "Art", "Teil", "Group"], *ROWS]),
    "split spellings": CLEAN_TABLE.replace("train", "Training").replace("val", "VALIDATION"),
    "invisible spaces": CLEAN_TABLE.replace("None", "None\u200b\0").replace("a 1", "a\xa01"),
    "bare names": format_table_with_paths(lambda file: file.removeprefix("images/")),
    "no extensions": format_table_with_paths(lambda file: file.rpartition(".")[0]),
    "letter case": format_table_with_paths(str.swapcase),
    "dot prefix": format_table_with_paths(lambda file: f"./{file}"),
    "another computer": format_table_with_paths(
        lambda file: rf"C:\Users\me\data\{file}".replace("/", "\\")
    ),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_table_variant_reads_like_clean_table(variant, dataset_directory):
    assert (
        read_rows(write_table(dataset_directory, VARIANTS[variant]))
        == read_rows(dataset_directory)
        == ROWS
    )


def test_workbook_cells_are_read_as_displayed(dataset_directory):
    workbook = Workbook()
    workbook.active.append(["Notes", "on the survey"])
    sheet = workbook.create_sheet("Photos")
    for row in MESSY_ROWS:
        sheet.append([7 if cell.strip() == "007" else cell for cell in row])
    sheet["B9"].number_format = "000"
    workbook.save(dataset_directory / "Survey.XLSX")
    create_empty_files(dataset_directory, "~$Survey.XLSX")
    assert read_rows(dataset_directory) == ROWS


def test_merged_cell_applies_to_all_its_rows(dataset_directory):
    workbook = Workbook()
    for row in [["Survey"], HEADER, ROWS[0], ROWS[1][:2], *ROWS[2:]]:
        workbook.active.append(row)
    for cells in ("A1:D1", "C3:C4", "D3:D4"):
        workbook.active.merge_cells(cells)
    workbook.save(dataset_directory / "labels.xlsx")
    assert read_rows(dataset_directory) == ROWS


def test_fastai_is_valid_and_one_hot_columns_are_read(dataset_directory):
    content = "image_id,healthy,pest,scab,is_valid\nd,0,1,0,False\nb,1,0,0,True\n"
    assert [row[1:3] for row in read_rows(write_table(dataset_directory, content))] == [
        ["pest", "train"],
        ["healthy", "val"],
    ]


def test_table_in_annotations_directory_is_found(tmp_path):
    create_empty_files(tmp_path, "images/1.jpg", "masks/1.jpg", "annotations/labels.csv")
    write_table(tmp_path, "file,label\n1.jpg,a\n", "annotations/labels.csv")
    assert read_rows(tmp_path) == [["images/1.jpg", "a", None, ""]]


def test_headerless_table_keeps_its_first_row(dataset_directory):
    rows = [row[:2] for row in ROWS]
    assert [
        row[:2]
        for row in read_rows(write_table(dataset_directory, format_csv([["My list"], *rows])))
    ] == rows


def test_paths_may_be_absolute_or_relative_to_parent_directory(dataset_directory):
    (dataset_directory / "meta").mkdir()
    for content in (
        CLEAN_TABLE,
        format_table_with_paths(lambda file: str(dataset_directory / file)),
    ):
        records = read_layout(write_table(dataset_directory / "meta", content)).records
        assert [record.path.resolve() for record in records] == [
            dataset_directory / row[0] for row in ROWS
        ]


@pytest.mark.parametrize(
    "content",
    [
        "file,label\ntrain/1.jpg,a\ntest/2.jpg,a\n",
        "file,label,split\ntrain/1.jpg,a,\ntest/2.jpg,a,test\n",
        "id,diagnosis,subset\n1,a,train\n2,a,test\n",
        'file,healthy,pest,notes\ntrain/1.jpg,1,0,"two\nlines"\ntest/2.jpg,0,1,\n',
    ],
)
def test_split_is_inferred_from_column_or_directory(content, tmp_path):
    create_empty_files(tmp_path, "train/1.jpg", "test/2.jpg")
    assert [row[2] for row in read_rows(write_table(tmp_path, content))] == ["train", "test"]


@pytest.mark.parametrize(
    ("content", "columns", "message"),
    [
        ("file,species,disease\nd.jpg,a,b", {}, "any of 'species', 'disease'.*columns={'label'"),
        ("file,label,class\nd.jpg,a,b", {}, "any of 'label', 'class'"),
        ("Datei,Art,Ort\nd.jpg,a,b", {}, "any of 'Art', 'Ort'"),
        ("image,photo,label\nd.jpg,d.jpg,b", {}, "columns={'file'"),
        ("file,label\nd.jpg,a", {"label": "kind"}, "no column 'kind'"),
        ("file,label\nd.jpg,a", {"kind": "label"}, "takes file, label"),
        ("file,label,split\nd.jpg,a,fold1", {}, "Line 2.*split 'fold1'"),
        ("file,label,split\nd.jpg,a,train\nb.jpg,a,", {}, "no split for 'b.jpg'"),
        ("file,label\nd.jpg,Rust\nb.jpg,rust", {}, "'Rust' and 'rust'"),
        ("file,label\n\nd.jpg,rust, late", {}, "Line 3.*more cells"),
        ('file,label\nd.jpg,"rust\nb.jpg,mite', {}, "unclosed quote"),
        ('file,label,notes\nd.jpg,rust,"big\nb.jpg,mite,', {}, "unclosed quote"),
        ("file,label\nd.jpg,2\nb.jpg,2.0", {}, "'2' and '2.0'"),
        ("file,label,set\nd.jpg,a,train\nb.jpg,a,test\n锈.png,a,NA", {}, "split 'NA'"),
        ("file,species,disease_type\nd.jpg,a,b", {}, "any of 'species', 'disease_type'"),
        (",0,1\n0,d.jpg,a", {}, "any of 'column 1', '1'"),
        ("file,label\nd.jpg,ácaro".encode("cp1252"), {}, "Line 2.*CSV UTF-8"),
        ("file,label\nother.jpg,a", {}, "None of the 1 images.*'other.jpg'"),
        ("file,label\n", {}, "no row"),
        ("d.jpg\nb.jpg", {}, "needs a column"),
        ("", {}, "is empty"),
    ],
)
def test_invalid_table_raises_with_cause(content, columns, message, dataset_directory):
    with pytest.raises(PestzooError, match=message):
        read_rows(write_table(dataset_directory, content), **columns)


@pytest.mark.parametrize("name", ["labels.csv", "train.txt"])
def test_empty_label_file_raises(name, dataset_directory):
    write_table(dataset_directory, "", name)
    with pytest.raises(PestzooError, match="is empty"):
        read_rows(dataset_directory)


def test_columns_option_selects_and_ignores_columns(dataset_directory):
    content = "Datei;Art;Wirt;Falle;Split\nd.jpg;Laus;Bohne;T 1;1\n"
    actual = read_rows(
        write_table(dataset_directory, content), label="art", group="Falle", split=""
    )
    assert actual == [["images/d.jpg", "Laus", None, "t 1"]]


def test_skipped_rows_and_unlisted_images_are_counted(dataset_directory, capsys):
    write_table(dataset_directory, "file,label\nd.jpg,a\nb.jpg,\n锈.png,#N/A\n")
    assert len(read_rows(dataset_directory)) == 1
    log = capsys.readouterr().err
    assert "Left out 2 rows" in log
    assert "Left out 3 images" in log


@pytest.mark.parametrize(
    "content",
    [
        "path,label,confidence,unsure\na/1.jpg,b,0.9,False\nb/1.jpg,a,0.9,False",
        "file,date\na/1.jpg,2026-01-01\nb/1.jpg,2026-01-02",
        "file,width,height\na/1.jpg,4,3",
        "Düngung;kg\nMai;4".encode("cp1252"),
    ],
)
@pytest.mark.parametrize("wrapper", ["", "images/"])
def test_unrelated_table_does_not_relabel_class_directories(content, wrapper, tmp_path):
    create_empty_files(tmp_path, f"{wrapper}a/1.jpg", f"{wrapper}b/1.jpg")
    write_table(tmp_path, content, "notes.csv")
    assert [row[:2] for row in read_rows(tmp_path)] == [
        [f"{wrapper}{label}/1.jpg", label] for label in "ab"
    ]


@pytest.mark.parametrize("content", ["id,label\n0,a\n1,b", "index,name\n0,a\n1,b", "a\nb"])
def test_class_list_does_not_replace_class_directories(content, tmp_path):
    create_empty_files(tmp_path, "a/0.jpg", "b/1.jpg", "b/2.jpg")
    write_table(tmp_path, content)
    assert [row[1] for row in read_rows(tmp_path)] == ["a", "b", "b"]


def test_header_only_table_next_to_directories_is_reported(tmp_path, capsys):
    create_empty_files(tmp_path, "cam1/1.jpg", "cam2/2.jpg")
    path = write_table(tmp_path, "File,Species\n", "export.csv")
    assert read_labels(tmp_path) == {"1.jpg": "cam1", "2.jpg": "cam2"}
    assert str(path) in capsys.readouterr().err


def test_table_of_few_images_in_class_directories_raises(tmp_path):
    create_empty_files(tmp_path, "a/1.jpg", "a/2.jpg", "a/3.jpg", "b/1.jpg")
    write_table(tmp_path, "file,label\na/1.jpg,a", "doubtful.csv")
    with pytest.raises(PestzooError, match="class directories, and a label file"):
        read_rows(tmp_path)


def test_headerless_split_table_is_read_with_other_splits(tmp_path):
    create_empty_files(tmp_path, "images/1.jpg", "images/2.jpg", "images/3.jpg")
    write_table(tmp_path, "file,label\n1.jpg,a\n2.jpg,b", "train.csv")
    write_table(tmp_path, "3.jpg,b", "test.csv")
    assert [row[1:3] for row in read_rows(tmp_path)] == [
        ["a", "train"],
        ["b", "train"],
        ["b", "test"],
    ]


@pytest.mark.parametrize("name", ["metadata_0601.csv", "labels.csv"])
@pytest.mark.parametrize("prefix", ["./trap/cropped/insect/", ""])
def test_single_label_table_yields_to_class_directories(name, prefix, tmp_path):
    create_empty_files(tmp_path, "ant/1.jpg", "bee/2.jpg")
    rows = [("insect", 0.8, f"{prefix}{index}.jpg") for index in (1, 2)]
    write_table(tmp_path, format_csv([("label", "confidence", "file_path"), *rows]), name)
    assert read_labels(tmp_path) == {"1.jpg": "ant", "2.jpg": "bee"}


@pytest.mark.parametrize(("encoding", "label"), [("cp1252", "brûlure"), ("GBK", "锈病")])
@pytest.mark.parametrize("name", ["labels.csv", "survey.csv", "train.txt"])
def test_legacy_encoding_requires_encoding_option(name, encoding, label, tmp_path):
    create_empty_files(tmp_path, "monday/1.jpg", "tuesday/2.jpg")
    content = f"file;label\n1.jpg;{label}\n2.jpg;b\n"
    write_table(tmp_path, content.encode(encoding), name)
    with pytest.raises(PestzooError, match=r"Line 2.*encoding='NAME'"):
        read_layout(tmp_path)
    assert read_labels(tmp_path, encoding=encoding) == {"1.jpg": label, "2.jpg": "b"}
    write_table(tmp_path, content.encode("utf-8-sig"), name)
    assert read_labels(tmp_path, encoding=encoding)["1.jpg"] == label


def test_encoding_option_is_accepted_by_every_command(command, tmp_path):
    images = make_images(tmp_path / "data", {"red": 4, "blue": 4}).glob("*/*")
    rows = [(path, f"{path.parent.name} brûlé") for path in images]
    path = write_table(tmp_path / "data", format_csv(rows).encode("cp1252"))
    run = train_tiny(path, tmp_path / "run", encoding="cp1252")
    assert pestzoo.load(run).labels == ["blue brûlé", "red brûlé"]
    assert "red brûlé" in command("audit", path, "--encoding", "cp1252")[1]
    assert command("eval", run.folder, path, "--encoding", "cp1252")[0] == 0
    export = ["export", run.folder, "--out", tmp_path / "m.onnx", "--int8", "--data"]
    for arguments in (
        ["audit"],
        ["eval", run.folder],
        ["train", "--out", tmp_path / "new"],
        export,
    ):
        assert "no encoding 'ansi-1'" in command(*arguments, path, "--encoding", "ansi-1")[2]


def test_distant_styled_cell_does_not_increase_memory(tmp_path):
    create_empty_files(tmp_path, *(f"{index}.jpg" for index in range(12)))
    workbook = Workbook()
    for row in [("file", "label"), *((f"{index}.jpg", "ab"[index % 2]) for index in range(12))]:
        workbook.active.append(row)
    # Creating every cell up to this one would take over 500 MB.
    workbook.active["E1048576"].fill = PatternFill("solid", fgColor="FFFF00")
    workbook.save(tmp_path / "labels.xlsx")
    tracemalloc.start()
    try:
        assert Counter(read_labels(tmp_path).values()) == {"a": 6, "b": 6}
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()


def test_single_label_table_overrides_directories_that_it_lists(tmp_path):
    create_empty_files(tmp_path, "day 1/1.jpg", "day 2/2.jpg")
    write_table(tmp_path, "file,label\nday 1/1.jpg,rust\nday 2/2.jpg,rust")
    assert read_labels(tmp_path) == {"1.jpg": "rust", "2.jpg": "rust"}


def test_coffee_dataset_has_published_split_counts(real_data):
    records = read_layout(real_data / "coffee").records
    assert Counter(record.split for record in records) == {"train": 1180, "val": 253, "test": 252}
    assert len({record.label for record in records}) == 5
    assert all(record.path.is_file() for record in records)


def test_pairs_may_come_from_any_iterable():
    records = read_layout(
        zip(["a.jpg", Path("b.jpg")], [" rust", np.int64(7)], strict=True)
    ).records
    assert [(record.path, record.label) for record in records] == [
        (Path("a.jpg"), "rust"),
        (Path("b.jpg"), "7"),
    ]


@pytest.mark.parametrize(
    "data", [[], ["ab", ("a.jpg", "rust")], [("a.jpg", float("nan"))], [("a.jpg", " ")], 7, [1]]
)
def test_invalid_pairs_raise(data):
    with pytest.raises(PestzooError, match="list of"):
        read_layout(data)


def test_finetune_and_evaluate_accept_grouped_tables_and_pairs(tmp_path, capsys):
    images = sorted(make_images(tmp_path / "p", {"red": 12, "blue": 12}).rglob("*.png"))
    rows = [
        (image.relative_to(tmp_path), image.parent.name, int(image.stem) % 6) for image in images
    ]
    path = write_table(
        tmp_path, format_csv([("file", "label", "trap"), *rows, ("p/gone.png", "red", 0)])
    )
    run = train_tiny(path, tmp_path / "run", columns={"group": "trap"}, epochs=8, batch_size=8)
    log = capsys.readouterr().err
    assert log.index("gone.png") < log.index("Training tiny_net")
    val_paths = [row["path"] for row in read_csv(run.folder / "split.csv") if row["split"] == "val"]
    assert (len(val_paths), len({int(Path(name).stem) % 6 for name in val_paths})) == (4, 1)

    pairs = [(image, image.parent.name) for image in images]
    for data in (path, pairs):
        result = pestzoo.evaluate(run, data)
        assert (result["photos"], result["selected_on"], result["accuracy"]) == (4, 4, 1)
    assert pestzoo.load(train_tiny(pairs, tmp_path / "again")).labels == ["blue", "red"]
    with pytest.raises(PestzooError, match="inside the data directory"):
        train_tiny(pairs, tmp_path / "p/red/run")
