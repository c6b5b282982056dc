"""Which images `evaluate` scores, and how it reports their overlap with the training run."""

import shutil

import pytest
from PIL import Image, ImageOps

import pestzoo
from pestzoo import PestzooError
from tests.support import make_images, make_textured_image, read_csv, train_tiny


def get_counts(result):
    """Return the split, and the numbers of scored, training and validation images."""
    return tuple(result[key] for key in ("split", "photos", "trained_on", "selected_on"))


def test_evaluate_scores_the_held_out_images_of_a_moved_training_dataset(
    shared_run, image_directory, tmp_path
):
    result = pestzoo.evaluate(shared_run, image_directory, predictions=tmp_path / "predictions.csv")
    assert get_counts(result) == ("val", 9, 0, 9)
    assert "selected on 9 of them" in result["summary"]
    validation_paths = {
        image_directory / row["path"]
        for row in read_csv(shared_run / "split.csv")
        if row["split"] == "val"
    }
    assert {row["path"] for row in read_csv(tmp_path / "predictions.csv")} == set(
        map(str, validation_paths)
    )
    assert get_counts(pestzoo.evaluate(shared_run, image_directory, split="train")) == (
        "train",
        51,
        51,
        0,
    )
    assert get_counts(pestzoo.evaluate(shared_run, image_directory, split="all")) == (
        "all",
        60,
        51,
        9,
    )


def test_evaluate_defaults_to_the_test_split_from_test_fraction(tmp_path):
    counts = {"train/red": 10, "train/blue": 10, "val/red": 2, "val/blue": 2}
    data = make_images(tmp_path / "data", counts)
    run = train_tiny(data, tmp_path / "run", test_fraction=0.3)
    assert get_counts(pestzoo.evaluate(run, data)) == ("test", 6, 0, 0)
    assert get_counts(pestzoo.evaluate(run, data, split="validation")) == ("val", 4, 0, 4)


def test_evaluate_matches_labels_by_name(shared_run, tmp_path):
    data = make_images(tmp_path / "new", {"train/blue": 2, "test/green": 1, "test/red": 3})
    shutil.move(data / "train/blue/0.png", data / "test/red/blue.png")
    result = pestzoo.evaluate(shared_run, data)
    assert get_counts(result) == ("test", 5, 0, 0)
    assert (result["accuracy"], result["macro_recall"]) == (4 / 5, (1 + 3 / 4) / 2)


def test_evaluate_scores_all_of_another_dataset_and_counts_its_overlap(
    shared_run, shared_images, tmp_path
):
    data = make_images(tmp_path / "new", {"green": 4})
    shutil.copytree(shared_images / "red", data / "red")
    result = pestzoo.evaluate(shared_run, data)
    assert get_counts(result) == ("all", 24, 17, 3)
    assert "trained on 17 and selected on 3" in result["summary"]


def test_evaluate_reports_unknown_overlap_without_the_split_file(run, shared_images):
    (run / "split.csv").unlink()
    result = pestzoo.evaluate(run, shared_images)
    assert get_counts(result) == ("all", 60, None, None)
    assert "unknown" in result["summary"]


def test_evaluate_logs_and_counts_unreadable_images(shared_run, tmp_path, capsys):
    data = make_images(tmp_path / "new", {"red": 3})
    (data / "red/1.png").write_bytes(b"")
    result = pestzoo.evaluate(shared_run, data)
    assert (result["photos"], result["unreadable"]) == (2, 1)
    assert "1 more could not be read" in result["summary"]
    assert "1.png" in capsys.readouterr().err


def test_evaluate_rejects_an_unknown_class_a_missing_split_and_an_existing_output(
    shared_run, shared_images, tmp_path
):
    with pytest.raises(PestzooError, match=r"'redd'.*Did you mean 'red'"):
        pestzoo.evaluate(shared_run, make_images(tmp_path / "new", {"redd": 1}))
    with pytest.raises(PestzooError, match="no test split"):
        pestzoo.evaluate(shared_run, shared_images, split="test")
    (tmp_path / "existing.csv").write_bytes(b"user data")
    with pytest.raises(PestzooError, match="already exists"):
        pestzoo.evaluate(shared_run, shared_images, predictions=tmp_path / "existing.csv")
    assert (tmp_path / "existing.csv").read_bytes() == b"user data"


def test_evaluate_scores_all_images_if_the_held_out_ones_are_missing(shared_run, image_directory):
    for row in read_csv(shared_run / "split.csv"):
        if row["split"] == "val":
            (image_directory / row["path"]).unlink()
    make_images(image_directory / "red", {"new": 5})
    assert get_counts(pestzoo.evaluate(shared_run, image_directory)) == ("all", 56, 51, 0)


def test_evaluate_reports_unknown_overlap_for_a_run_started_from_a_checkpoint(
    shared_run, shared_images, tmp_path
):
    run = train_tiny(shared_images, tmp_path, model=f"local-dir:{shared_run}", test_fraction=0.15)
    result = pestzoo.evaluate(run, shared_images)
    assert get_counts(result) == ("test", 9, None, None)
    assert "may have seen" in result["summary"]


def test_evaluate_counts_damaged_and_missing_held_out_images(shared_run, image_directory):
    validation_paths = [
        row["path"] for row in read_csv(shared_run / "split.csv") if row["split"] == "val"
    ]
    (image_directory / validation_paths[0]).write_bytes(b"")
    (image_directory / validation_paths[1]).unlink()
    result = pestzoo.evaluate(shared_run, image_directory)
    assert (result["photos"], result["unreadable"]) == (7, 2)
    assert "2 more of the run's val images are missing or have changed" in result["summary"]


def test_evaluate_prefers_a_predefined_validation_split(shared_run, shared_images, tmp_path):
    shutil.copytree(shared_images, tmp_path / "data/train")
    data = make_images(tmp_path / "data", {"val/red": 4})
    assert get_counts(pestzoo.evaluate(shared_run, data)) == ("val", 4, 0, 0)


@pytest.fixture(scope="module")
def textured_dataset_and_run(tmp_path_factory):
    """A dataset with enough detail for near-duplicate detection, and a run trained on it."""
    directory = tmp_path_factory.mktemp("textured")
    for seed in range(40):
        (directory / "data" / "ab"[seed % 2]).mkdir(parents=True, exist_ok=True)
        make_textured_image(seed).save(directory / "data" / "ab"[seed % 2] / f"{seed}.png")
    return directory / "data", train_tiny(directory / "data", directory / "run").folder


@pytest.mark.parametrize(
    "edit",
    [lambda image: image, ImageOps.mirror, lambda image: image.crop((8, 6, 150, 115)).reduce(2)],
    ids=["re-encoded", "mirrored", "cropped and downscaled"],
)
def test_evaluate_counts_edited_duplicates_as_overlap(edit, textured_dataset_and_run, tmp_path):
    data, run = textured_dataset_and_run
    for path in data.glob("*/*"):
        (tmp_path / path.parent.name).mkdir(exist_ok=True)
        edit(Image.open(path)).save(tmp_path / path.parent.name / f"{path.stem}.jpg", quality=85)
    for seed in range(100, 105):
        make_textured_image(seed).save(tmp_path / f"a/new {seed}.jpg")
    result = pestzoo.evaluate(run, tmp_path)
    assert get_counts(result) == ("all", 45, 34, 6)
    assert "neither" not in result["summary"]


def test_evaluate_and_audit_count_the_same_leaked_test_images(textured_dataset_and_run, tmp_path):
    shutil.copytree(textured_dataset_and_run[0], tmp_path / "data/train")
    (tmp_path / "data/test/a").mkdir(parents=True)
    for seed in (0, 2, 100):
        make_textured_image(seed).save(tmp_path / f"data/test/a/{seed}.jpg", quality=85)
    run = train_tiny(tmp_path / "data", tmp_path / "run")
    assert get_counts(pestzoo.evaluate(run, tmp_path / "data")) == ("test", 3, 2, 0)
    assert pestzoo.audit(tmp_path / "data")["leaked"] == {"test": 2}


def test_evaluate_reports_unknown_overlap_without_fingerprints(run, tmp_path):
    data = make_images(tmp_path / "new", {"red": 3})
    (run / ".pestzoo-fingerprints").write_bytes(b"truncated")
    with pytest.raises(PestzooError, match="fingerprints is damaged"):
        pestzoo.evaluate(run, data)
    (run / ".pestzoo-fingerprints").unlink()
    result = pestzoo.evaluate(run, data)
    assert get_counts(result) == ("all", 3, None, None)
    assert ".pestzoo-fingerprints, edited duplicates" in result["summary"]


def test_evaluate_excludes_ood_images_from_metrics_and_reports_their_abstention(
    shared_run, tmp_path, command
):
    data = make_images(tmp_path / "data", {"red": 4, "blue": 2, "gray": 3})
    shutil.copytree(data / "red", data / "rose")
    Image.new("RGB", (40, 40), "white").save(data / "rose/white.png")
    with pytest.raises(PestzooError, match="'gray', 'rose'"):
        pestzoo.evaluate(shared_run, data)
    result = pestzoo.evaluate(shared_run, data, strangers=True, predictions=tmp_path / "all.csv")
    assert (result["photos"], result["accuracy"], len(result["per_class"])) == (6, 1, 2)
    classifier = pestzoo.load(shared_run)
    for label, count in (("gray", 3), ("rose", 5)):
        unsure = [prediction.unsure for prediction in classifier.predict((data / label).iterdir())]
        assert result["strangers"][label] == {"photos": count, "unsure": sum(unsure) / count}
    assert 0 < result["strangers"]["rose"]["unsure"] < result["strangers"]["gray"]["unsure"]
    rows = read_csv(tmp_path / "all.csv")
    assert {row["reason"] for row in rows if row["true_label"] == "gray"} == {"unfamiliar"}

    ood_only = make_images(tmp_path / "only", {"gray": 3})
    status, stdout, _ = command("eval", shared_run, ood_only, "--strangers")
    assert (status, stdout.splitlines()[1].split()) == (
        0,
        ["unsure", "of", "100.00%", "of", "3", "gray"],
    )
    assert pestzoo.evaluate(shared_run, ood_only, strangers=True)["accuracy"] is None
    with pytest.raises(PestzooError, match="report needs images of the model's classes"):
        pestzoo.evaluate(shared_run, ood_only, strangers=True, report=tmp_path / "report.html")


@pytest.mark.parametrize("ood_subdirectory", ["gray", "train/gray"])
@pytest.mark.parametrize("split", [None, "test"])
def test_evaluate_scores_ood_images_of_another_source_with_a_test_split(
    split, ood_subdirectory, shared_run, tmp_path
):
    data = make_images(tmp_path / "data", {"train/red": 2, "test/red": 3})
    weeds = make_images(tmp_path / "weeds", {ood_subdirectory: 4})
    result = pestzoo.evaluate(shared_run, [data, weeds], split=split, strangers=True)
    assert (result["photos"], result["strangers"]["gray"]["photos"]) == (3, 4)


def test_evaluate_adds_a_new_unsplit_source_to_the_default_split(
    shared_run, shared_images, tmp_path
):
    data = make_images(tmp_path / "data", {"train/red": 2, "test/red": 3})
    field = make_images(tmp_path / "field", {"blue": 4})
    assert get_counts(pestzoo.evaluate(shared_run, [field, data])) == ("test", 7, 0, 0)
    assert get_counts(pestzoo.evaluate(shared_run, [field, data], split="test")) == (
        "test",
        3,
        0,
        0,
    )
    assert get_counts(pestzoo.evaluate(shared_run, [shared_images, field])) == ("val", 13, 0, 9)
    assert get_counts(pestzoo.evaluate(shared_run, [shared_images, data])) == ("test", 3, 0, 0)


def test_evaluate_scores_ood_images_in_a_placeholder_directory(shared_run, tmp_path):
    data = make_images(tmp_path, {"train/red": 2, "test/unknown": 3})
    assert pestzoo.evaluate(shared_run, data, strangers=True)["strangers"]["unknown"]["photos"] == 3


def test_evaluate_scores_a_source_that_has_one_training_image(shared_run, shared_images, tmp_path):
    data = make_images(tmp_path / "data", {"train/red": 2, "test/red": 3})
    field = make_images(tmp_path / "field", {"blue": 4})
    row = next(row for row in read_csv(shared_run / "split.csv") if row["split"] == "train")
    shutil.copy(shared_images / row["path"], field / "blue/seen.png")
    assert get_counts(pestzoo.evaluate(shared_run, [data, field])) == ("test", 8, 1, 0)
