"""Files that label the images and that no reader uses."""

import json

import pytest

from pestzoo import PestzooError
from pestzoo.data.readers import read_layout
from tests.data.table_helpers import format_csv, write_table
from tests.support import create_empty_files

INDEX_BY_PATH = {f"{('north', 'south')[index % 2]}/{index}.jpg": index for index in range(1, 13)}
CLASSES = ["rust", "mite", "healthy"]
LABELS = {path: CLASSES[index % 3] for path, index in INDEX_BY_PATH.items()}


def create_label_studio_export(labels, url="/data/local-files/?d={path}"):
    tasks = [
        {
            "id": 100 + INDEX_BY_PATH[path],
            "data": {
                "image": url.format(path=path, name=path.partition("/")[2]),
                "site": path.partition("/")[0],
            },
            "annotations": [{"result": [{"type": "choices", "value": {"choices": [label]}}]}],
        }
        for path, label in labels.items()
    ]
    return json.dumps(tasks)


LABEL_FILES = {
    "project-1.json": create_label_studio_export(LABELS),
    "truncated.json": create_label_studio_export(LABELS)[:-9],
    "floats.csv": format_csv(
        [("id", "stress"), *((float(index), float(index % 3)) for index in range(1, 13))]
    ),
    "signed_urls.json": create_label_studio_export(LABELS, "https://example.org/{path}?sig=a&v=2"),
    "stale.json": create_label_studio_export(
        {path: ("north", "south")[index > 6] for path, index in INDEX_BY_PATH.items()}
    ),
    "submissions.json": json.dumps(
        [{"photo": path, "species": "bean", "disease": label} for path, label in LABELS.items()]
    ),
    "via.json": json.dumps(
        {
            f"{path}123": {"filename": path, "file_attributes": {"kind": {label: True}}}
            for path, label in LABELS.items()
        }
    ),
    "meta/scores.csv": format_csv(
        [("file", "label"), *((path, index % 3 / 2) for path, index in INDEX_BY_PATH.items())]
    ),
    "uploads.json": create_label_studio_export(LABELS, "/data/upload/1/0a1b2c3d-{name}"),
    "fiftyone.json": json.dumps(
        {"classes": CLASSES, "labels": {str(index): index % 3 for index in INDEX_BY_PATH.values()}}
    ),
    "metadata/camera_traps.json": json.dumps(
        {
            "images": [
                {"id": f"i{index}", "file_name": path} for path, index in INDEX_BY_PATH.items()
            ],
            "annotations": [
                {"image_id": f"i{index}", "category_id": index % 3}
                for index in INDEX_BY_PATH.values()
            ],
        }
    ),
    "by_file.json": json.dumps(LABELS),
    "by_class.json": json.dumps(
        {
            class_name: [path for path in LABELS if LABELS[path] == class_name]
            for class_name in CLASSES
        }
    ),
    "metadata.jsonl": "\n".join(
        json.dumps({"file_name": path, "y": label}) for path, label in LABELS.items()
    ),
    "dataset.csv": format_csv(
        [("id", "stress", "severity"), *((index, index % 3, index % 4) for index in range(1, 13))]
    ),
    "liste.csv": format_csv([("Datei", "Art"), *LABELS.items()], ";"),
    "ranks.csv": format_csv(
        [("file", "order", "genus"), *((path, "x", label) for path, label in LABELS.items())]
    ),
    "north/sheets/survey.csv": format_csv([("file", "label"), *LABELS.items()]),
    "ground_truth.txt": format_csv(LABELS.items(), " "),
    "labels.xls": "not parsed",
    "annotations.xml": "<annotations/>",
    "metadata.parquet": "PAR1",
}


@pytest.mark.parametrize("name", LABEL_FILES)
def test_unused_label_file_stops_reading_until_class_depth_is_given(name, tmp_path):
    create_empty_files(tmp_path, *INDEX_BY_PATH)
    write_table(tmp_path, LABEL_FILES[name], name)
    with pytest.raises(PestzooError, match=f"{name}.*class_depth=1"):
        read_layout(tmp_path)
    for options in ({"class_depth": 1}, {"known": ["north", "south"]}):
        assert {record.label for record in read_layout(tmp_path, **options).records} == {
            "north",
            "south",
        }


@pytest.mark.parametrize("directory", [".", "data", "train", "north/monday"])
@pytest.mark.parametrize("name", ["fiftyone.json", "metadata/camera_traps.json", "dataset.csv"])
def test_unused_label_file_is_named_where_no_classes_are_found(name, directory, tmp_path):
    create_empty_files(tmp_path, *(f"{directory}/{index}.jpg" for index in INDEX_BY_PATH.values()))
    write_table(tmp_path, LABEL_FILES[name], name)
    with pytest.raises(PestzooError, match=name) as error:
        read_layout(tmp_path)
    assert "detection" not in str(error.value)


@pytest.mark.parametrize("name", ["liste.csv", "north/sheets/survey.csv"])
def test_unused_table_is_read_by_its_own_path(name, tmp_path):
    create_empty_files(tmp_path, *INDEX_BY_PATH)
    content = LABEL_FILES[name]
    path = write_table(tmp_path, content.replace("\nnorth", f"\n{tmp_path}/north"), name)
    path.write_text(path.read_text("utf-8").replace("\nsouth", f"\n{tmp_path}/south"), "utf-8")
    records = read_layout(path).records
    assert {
        record.path.relative_to(tmp_path).as_posix(): record.label for record in records
    } == LABELS


def test_unused_label_file_is_found_by_non_ascii_image_names(tmp_path):
    labels = {path.replace("/", "/叶"): label for path, label in LABELS.items()}
    create_empty_files(tmp_path, *labels)
    write_table(tmp_path, format_csv([("文件", "病害"), *labels.items()]), "调查.csv")
    with pytest.raises(PestzooError, match="'病害'"):
        read_layout(tmp_path)


def test_parquet_directory_gets_its_own_message(tmp_path):
    create_empty_files(tmp_path, "data/train-00000-of-00001.parquet")
    with pytest.raises(PestzooError, match=r"00001\.parquet is a Parquet file"):
        read_layout(tmp_path)


NON_LABEL_FILES = {
    "agrees.json": create_label_studio_export(
        {path: path.partition("/")[0] for path in INDEX_BY_PATH}
    ),
    "indices.txt": format_csv(((path, index % 2) for path, index in INDEX_BY_PATH.items()), " "),
    "attribution.csv": format_csv(
        [
            ("file", "license", "author", "fold"),
            *(
                (path, f"L{index % 3}", f"A{index % 4}", index % 5)
                for path, index in INDEX_BY_PATH.items()
            ),
        ]
    ),
    "coco.json": json.dumps(
        {
            "images": [{"id": index, "file_name": path} for path, index in INDEX_BY_PATH.items()],
            "annotations": [
                {"image_id": index, "category_id": index % 2} for index in INDEX_BY_PATH.values()
            ],
            "categories": [{"id": 0, "name": "north"}, {"id": 1, "name": "south"}],
        }
    ),
    "splits.json": json.dumps({"train": list(INDEX_BY_PATH)[:8], "test": list(INDEX_BY_PATH)[8:]}),
    "predictions.json": "\n".join(
        json.dumps({"path": path, "label": label, "confidence": 0.9, "unsure": False})
        for path, label in LABELS.items()
    ),
    "PREDICTIONS.csv": format_csv(
        [
            ("Path", "Label", "Confidence", "Unsure"),
            *((path, label, 1, 0) for path, label in LABELS.items()),
        ]
    ),
    "trap/metadata.csv": format_csv(
        [
            ("file", "label", "track"),
            *((path, "insect", index % 3) for path, index in INDEX_BY_PATH.items()),
        ]
    ),
    "exif.csv": format_csv(
        [("file", "width", "taken", "latitude")]
        + [
            (path, 640 + index % 2, f"2026-05-0{index % 3 + 1}", 5.25 + index % 2)
            for path, index in INDEX_BY_PATH.items()
        ]
    ),
    "weather.csv": format_csv(
        [("day", "sky"), *((index, ("sun", "rain")[index % 2]) for index in range(1, 13))]
    ),
    "north/2.json": json.dumps({"imagePath": "2.jpg", "shapes": [{"label": "spot"}]}),
    "broken.json": "{",
    "embeddings.parquet": "PAR1",
}


@pytest.mark.parametrize("name", NON_LABEL_FILES)
def test_file_without_other_labels_leaves_class_directories_readable(name, tmp_path):
    create_empty_files(tmp_path, *INDEX_BY_PATH)
    write_table(tmp_path, NON_LABEL_FILES[name], name)
    assert {record.label for record in read_layout(tmp_path).records} == {"north", "south"}


def test_second_label_file_stops_reading_only_if_its_labels_differ(tmp_path):
    create_empty_files(tmp_path, *INDEX_BY_PATH)
    used = write_table(tmp_path, format_csv([("file", "label"), *LABELS.items()]))
    write_table(tmp_path, create_label_studio_export(LABELS), "export.json")
    assert len(read_layout(tmp_path).records) == 12
    write_table(
        tmp_path, create_label_studio_export(LABELS).replace("mite", "rust", 1), "export.json"
    )
    with pytest.raises(PestzooError, match=r"export\.json.*labels\.csv has the correct"):
        read_layout(tmp_path)
    assert len(read_layout(used).records) == 12
