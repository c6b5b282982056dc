"""`predict --sort`, and training again on its corrected output."""

import shutil

from PIL import Image

import pestzoo
from pestzoo.data.readers.path_names import to_directory_name
from tests.support import COLORS, make_images, make_noisy_image, read_directory_contents, train_tiny

UNSAFE_LABELS = ["../x", "a/b", "a%2Fb", "..", ".", "C:\\x", "unsure", "NUL", "x.", "~$a", "\n"]
UNSAFE_LABELS += ["稻" * 99]


def test_retraining_on_sorted_images_keeps_old_classes_and_adds_a_new_one(
    branched_options, command, tmp_path
):
    data = make_images(tmp_path / "photos", {"red": 5, "green": 5})
    inbox = make_images(tmp_path / "inbox", {"red": 3, "green": 3, "blue": 4})
    first_run = pestzoo.finetune(data, out=tmp_path / "v1", **branched_options)
    output, originals = tmp_path / "sorted", read_directory_contents(inbox)
    arguments = ("predict", first_run.folder, inbox, "--sort", output)
    assert command(*arguments)[0] == 0
    assert sorted(read_directory_contents(output).values()) == sorted(originals.values())
    path_by_content = {content: path for path, content in read_directory_contents(output).items()}
    blue_paths = [path_by_content[originals[path]] for path in sorted(inbox.glob("blue/*"))]
    assert [path.parent.name for path in blue_paths] == ["unsure"] * 4

    (output / "blue").mkdir()
    for path in blue_paths[:2]:
        path.rename(output / "blue" / f"renamed-{path.name}")
    corrected = read_directory_contents(output)
    assert "Copied 0 images" in command(*arguments)[2]
    assert read_directory_contents(output) == corrected
    assert read_directory_contents(inbox) == originals

    second_run = pestzoo.finetune([data, output], out=tmp_path / "v2", **branched_options)
    images = [make_noisy_image(color, seed=5) for color in COLORS.values()]
    assert [x.label for x in pestzoo.load(second_run).predict(images)] == list(COLORS)


def test_to_directory_name_gives_each_label_a_distinct_visible_directory(tmp_path):
    for label in UNSAFE_LABELS:
        (tmp_path / to_directory_name(label)).mkdir()
    names = [path.name for path in tmp_path.iterdir()]
    assert len(names) == len(UNSAFE_LABELS)
    for name in names:
        assert name[0] not in ".~"
        assert name[-1] not in ". "
        assert name not in ("unsure", "NUL")
    assert [to_directory_name(label) for label in ("50% rust", "稻飞虱")] == ["50% rust", "稻飞虱"]


def test_sort_stays_inside_its_directory_and_its_labels_read_back(shared_images, command, tmp_path):
    labels = {"red": "../x", "green": "a/b", "blue": "blue"}
    pairs = [(path, labels[path.parent.name]) for path in sorted(shared_images.glob("*/*"))]
    run = train_tiny(pairs, tmp_path / "run", epochs=8)
    inbox = make_images(tmp_path / "inbox", {"red": 4, "green": 4})
    (inbox / "broken.jpg").touch()
    # The output is inside the input directory, so the search must skip the sorted files.
    status, stdout, _ = command("predict", run.folder, inbox, "--sort", inbox / "sorted")
    assert (status, len(stdout.splitlines())) == (1, 8)
    names = {path.name for path in (inbox / "sorted").iterdir()}
    assert names - {"unsure"} == {"%2E.%2Fx", "a%2Fb"}
    assert pestzoo.evaluate(run, inbox / "sorted")["per_class"].keys() == {"../x", "a/b"}
    assert "is inside" in command("predict", run.folder, inbox, "--sort", tmp_path)[2]


def test_sort_numbers_different_images_with_the_same_name(shared_run, command, tmp_path):
    for level, day in enumerate(("monday", "tuesday", "wednesday")):
        (tmp_path / "in" / day).mkdir(parents=True)
        Image.new("RGB", (9, 9), (level,) * 3).save(tmp_path / "in" / day / "IMG_1.png")
    shutil.copy(tmp_path / "in/monday/IMG_1.png", tmp_path / "in/duplicate.png")
    for source in ("in/monday", "in"):
        command("predict", shared_run, tmp_path / source, "--sort", tmp_path / "out")
    contents = read_directory_contents(tmp_path / "out")
    assert sorted(path.name for path in contents) == ["IMG_1-2.png", "IMG_1-3.png", "IMG_1.png"]
    assert set(contents.values()) == set(read_directory_contents(tmp_path / "in").values())
