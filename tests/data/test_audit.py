"""`pestzoo.audit`, its report and its command."""

import base64
import io
import json
import re
import shutil

import pytest
from PIL import ExifTags, Image, ImageEnhance

import pestzoo
from examples.drawn_leaves import draw_leaves
from pestzoo import PestzooError
from tests.support import make_textured_image, read_csv, read_directory_contents, train_tiny


def find_duplicate_paths(data):
    """Return the paths of each set of duplicates that the audit reports."""
    duplicates = pestzoo.audit(data)["copies"]
    return [{image["path"] for image in entry["photos"]} for entry in duplicates]


def save_images(directory, images):
    for name, image in images.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        image.save(directory / name)
    return directory


@pytest.fixture
def dataset_with_findings(tmp_path):
    """A dataset with a mislabeled leak, an exact duplicate and two unreadable files."""
    images = {
        f"train/{label}/{index}.jpg": make_textured_image(index)
        for index, label in enumerate("aaaabbbb")
    }
    images |= {
        "test/b/leak.png": make_textured_image(0).resize((70, 50)),
        "test/a/new.jpg": make_textured_image(9),
    }
    data = save_images(tmp_path / "data", images)
    shutil.copy(data / "train/b/5.jpg", data / "train/b/duplicate.jpg")
    (data / "train/a/truncated.jpg").write_bytes((data / "train/a/1.jpg").read_bytes()[:1500])
    (data / "train/a/empty.jpg").touch()
    return data


def test_audit_reports_counts_corruption_leaks_and_conflicts_without_writing(
    dataset_with_findings, tmp_path
):
    original_contents = read_directory_contents(dataset_with_findings)
    result = pestzoo.audit(dataset_with_findings, report=tmp_path / "audit.html")
    assert result["counts"] == {"train": {"a": 6, "b": 5}, "test": {"a": 1, "b": 1}}
    unreadable = [entry["path"] for entry in result["unreadable"]]
    assert unreadable == [
        str(dataset_with_findings / f"train/a/{name}.jpg") for name in ("empty", "truncated")
    ]
    leak, exact_pair = result["copies"]
    assert leak == {
        "photos": [
            {"path": str(dataset_with_findings / "test/b/leak.png"), "label": "b", "split": "test"},
            {"path": str(dataset_with_findings / "train/a/0.jpg"), "label": "a", "split": "train"},
        ],
        "exact": False,
        "crosses_splits": True,
        "conflicting_labels": True,
    }
    flags = [exact_pair[key] for key in ("exact", "crosses_splits", "conflicting_labels")]
    assert flags == [True, False, False]
    assert result["leaked"] == {"test": 1}
    assert read_directory_contents(dataset_with_findings) == original_contents


def test_audit_command_matches_the_python_api(dataset_with_findings, command):
    status, stdout, _ = command("audit", dataset_with_findings, "--json")
    assert (status, json.loads(stdout)) == (0, pestzoo.audit(dataset_with_findings))
    status, stdout, _ = command("audit", dataset_with_findings)
    assert status == 0
    assert "Leak: 1 of the 2 test images" in stdout


def test_train_warns_of_a_leak_in_predefined_splits(dataset_with_findings, tmp_path, capsys):
    train_tiny(dataset_with_findings, tmp_path / "run")
    assert "leak: 1 test images" in capsys.readouterr().err


def test_audit_report_rejects_existing_paths_and_the_data_directory(
    dataset_with_findings, tmp_path
):
    (tmp_path / "existing.html").write_bytes(b"existing")
    for path, cause in [
        (tmp_path / "existing.html", "exists"),
        (dataset_with_findings / "a.html", "inside the data"),
    ]:
        with pytest.raises(PestzooError, match=cause):
            pestzoo.audit(dataset_with_findings, report=path)
    assert (tmp_path / "existing.html").read_bytes() == b"existing"


def test_audit_report_escapes_labels_and_strips_metadata(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.ImageDescription] = "farm location"
    (tmp_path / "images").mkdir()
    make_textured_image(0).save(tmp_path / "images/a.jpg", exif=exif, comment="farm location")
    pairs = [
        (tmp_path / "images/a.jpg", "<script>x</script>"),
        (tmp_path / "images/a.jpg", "{{ 7 * 7 }}"),
    ]
    pestzoo.audit(pairs, report=tmp_path / "audit.html")
    html = (tmp_path / "audit.html").read_text("utf-8")
    assert "<script>" not in html
    assert "&lt;script&gt;" in html
    assert "{{ 7 * 7 }}" in html
    thumbnail, _ = map(base64.b64decode, re.findall(r'base64,([^"]+)', html))
    assert Image.open(io.BytesIO(thumbnail)).size == (192, 144)
    assert b"farm location" not in thumbnail


def test_audit_reports_a_group_in_two_splits(tmp_path):
    save_images(tmp_path, {f"{index}.png": make_textured_image(index) for index in range(3)})
    rows = "file,label,split,group\n0.png,a,train,p1\n1.png,a,test,P1\n2.png,a,test,p2"
    (tmp_path / "labels.csv").write_text(rows, "utf-8")
    assert pestzoo.audit(tmp_path)["groups_across_splits"] == ["p1"]


def test_audit_finds_transposed_darkened_and_grayscale_duplicates(tmp_path):
    edits = [lambda image, method=method: image.transpose(method) for method in Image.Transpose]
    edits += [
        lambda image: ImageEnhance.Brightness(image).enhance(0.6),
        lambda image: image.convert("L"),
    ]
    images = {f"a/{index}.jpg": make_textured_image(index) for index in range(40)}
    save_images(
        tmp_path,
        images
        | {f"a/{index}b.jpg": edit(make_textured_image(index)) for index, edit in enumerate(edits)},
    )
    expected = [
        {f"{tmp_path}/a/{index}.jpg", f"{tmp_path}/a/{index}b.jpg"} for index in range(len(edits))
    ]
    assert find_duplicate_paths(tmp_path) == expected


def test_audit_merges_many_duplicates_of_two_versions(tmp_path):
    versions = [make_textured_image(0), make_textured_image(0).crop((16, 0, 160, 110)).convert("L")]
    images = {
        f"a/{version_index}-{index}.png": version.resize((90 + index, 80))
        for version_index, version in enumerate(versions)
        for index in range(8)
    }
    assert [len(entry) for entry in find_duplicate_paths(save_images(tmp_path, images))] == [16]


def test_audit_finds_duplicates_in_a_small_augmented_dataset(tmp_path):
    edits = [
        lambda image: image,
        lambda image: image.crop((12, 0, 150, 110)),
        lambda image: image.convert("L"),
        *(
            lambda image, factor=factor: ImageEnhance.Brightness(image).enhance(factor)
            for factor in (0.6, 0.8, 1.3)
        ),
    ]
    images = {
        f"a/{index}-{edit_index}.jpg": edit(make_textured_image(index))
        for index in range(8)
        for edit_index, edit in enumerate(edits)
    }
    assert [len(entry) for entry in find_duplicate_paths(save_images(tmp_path, images))] == [6] * 8


def test_audit_separates_fixed_camera_frames_and_solid_colors(tmp_path):
    images = {
        f"solid/{index}.png": Image.new("RGB", (64, 64), (index, 200, 0)) for index in range(5)
    }
    for index in range(12):
        frame = images[f"trap/{index}.jpg"] = make_textured_image(0)
        frame.paste("black", (12 + 11 * index, 20 + 6 * index, 20 + 11 * index, 26 + 6 * index))
    images["trap/resized.jpg"] = images["trap/3.jpg"].resize((100, 75))
    assert find_duplicate_paths(save_images(tmp_path, images)) == [
        {f"{tmp_path}/trap/3.jpg", f"{tmp_path}/trap/resized.jpg"}
    ]


def test_audit_ignores_a_shared_outline_and_finds_a_resized_drawing(tmp_path):
    leaves = draw_leaves(tmp_path / "leaves", per_class=20)
    assert find_duplicate_paths(leaves) == []
    Image.open(leaves / "healthy/drawn_003.jpg").resize((90, 90)).save(leaves / "rust/small.jpg")
    assert find_duplicate_paths(leaves) == [
        {f"{leaves}/healthy/drawn_003.jpg", f"{leaves}/rust/small.jpg"}
    ]


def test_audit_finds_no_duplicates_in_one_or_zero_images(tmp_path):
    save_images(tmp_path, {"a.jpg": make_textured_image(0)})
    assert find_duplicate_paths([(tmp_path / "a.jpg", "a")]) == []
    assert find_duplicate_paths([(tmp_path / "missing.jpg", "a")]) == []


def test_train_keeps_near_duplicates_in_one_split(tmp_path):
    images = {f"{'ab'[index % 2]}/{index}.jpg": make_textured_image(index) for index in range(20)}
    duplicates = {f"{name}.png": image.crop((8, 0, 150, 110)) for name, image in images.items()}
    data = save_images(tmp_path / "data", images | duplicates)
    run = train_tiny(data, tmp_path / "run", val_fraction=0.3, test_fraction=0.2)
    splits = {row["path"]: row["split"] for row in read_csv(run.folder / "split.csv")}
    assert [splits[name] for name in images] == [splits[name] for name in duplicates]
    assert [list(splits.values()).count(name) for name in ("val", "test")] == [12, 8]


def test_audit_finds_duplicates_and_conflicts_in_rice14(real_data):
    duplicate_sets = pestzoo.audit(real_data / "rice14", workers=0)["copies"]
    single_split_sets = [entry for entry in duplicate_sets if not entry["crosses_splits"]]
    assert {image["split"] for entry in single_split_sets for image in entry["photos"]} == {"train"}
    assert len(single_split_sets) > 100
    assert sum(entry["conflicting_labels"] for entry in single_split_sets) > 40
