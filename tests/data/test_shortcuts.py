"""Detection of labels that the image border or the file properties predict."""

import random

import pytest
from PIL import Image, ImageOps

import pestzoo
from pestzoo.data.readers import read_layout
from pestzoo.data.training_set import validate_records
from tests.support import make_textured_image

LABELS = "abcd"


def write_dataset_with_shortcut(directory, shortcut_name):
    """Write images of which only the class "c" has the shortcut, and return (path, label) pairs."""
    pairs = []
    for index in range(80):
        image, label, suffix = make_textured_image(index), LABELS[index % 4], "png"
        if label == "c" and shortcut_name == "border":
            interior = ImageOps.crop(image, 3)
            # The border is tinted, because a solid one would also reduce the file size.
            red, green, blue = image.split()
            image = Image.merge("RGB", [red.point(lambda level: 0), green, blue])
            image.paste(interior, (3, 3))
        if label == "c" and shortcut_name == "file":
            suffix = "jpg"
        path = directory / f"{index}.{suffix}"
        image.save(path, quality=95, compress_level=1)
        pairs.append((path, label))
    return pairs


@pytest.mark.parametrize("shortcut_name", ["border", "file"])
def test_find_shortcuts_reports_a_planted_shortcut_unless_labels_are_shuffled(
    shortcut_name, tmp_path, capsys
):
    pairs = write_dataset_with_shortcut(tmp_path, shortcut_name)
    shortcuts = pestzoo.audit(pairs)["shortcuts"]
    reported = {name: entry["classes"] for name, entry in shortcuts.items() if entry["is_high"]}
    assert reported == {shortcut_name: ["c"]}
    assert shortcuts[shortcut_name]["accuracy"] > shortcuts[shortcut_name]["majority"] == 0.25
    validate_records(read_layout(pairs).records, None)
    assert capsys.readouterr().err.count("this shortcut") == 1

    paths, labels = zip(*pairs, strict=True)
    shuffled = list(zip(paths, random.Random(0).sample(labels, len(labels)), strict=True))
    assert not any(entry["is_high"] for entry in pestzoo.audit(shuffled)["shortcuts"].values())
    validate_records(read_layout(shuffled).records, None)
    assert "this shortcut" not in capsys.readouterr().err


def test_find_shortcuts_keeps_groups_in_one_fold_and_counts_duplicates_once(tmp_path):
    rows = ["file,label,group"]
    for index in range(100):
        group = index // 5
        border_color = make_textured_image(1000 + group).getpixel((0, 0))
        image = ImageOps.expand(make_textured_image(index), 4, border_color)
        image.save(tmp_path / f"{index}.png", compress_level=1)
        rows.append(f"{index}.png,{LABELS[group % 4]},{group}")
    (tmp_path / "labels.csv").write_text("\n".join(rows), "utf-8")
    assert not pestzoo.audit(tmp_path)["shortcuts"]["border"]["is_high"]
    assert pestzoo.audit(tmp_path, columns={"group": ""})["shortcuts"]["border"]["is_high"]
    pairs = [(tmp_path / f"{index % 12}.png", LABELS[index % 4]) for index in range(60)]
    assert pestzoo.audit(pairs)["shortcuts"]["border"]["photos"] == 12
