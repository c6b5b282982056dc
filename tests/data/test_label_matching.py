"""Matching of labels between splits and against a model's classes."""

import pytest
import torch

import pestzoo
from pestzoo import PestzooError
from pestzoo.data.label_matching import match_labels, suggest_label
from pestzoo.data.readers import read_layout
from tests.support import create_empty_files, make_images, train_tiny


@pytest.mark.parametrize("label", ["Bean Rust", "bean-rust", "BEAN___RUST", "\uff42ean rust"])
def test_match_labels_ignores_case_separators_and_unicode_form(label):
    assert match_labels([label, "rust"], ["bean_rust", "healthy"]) == {label: "bean_rust"}


def test_match_labels_keeps_signs_and_needs_exact_spelling_among_equal_keys():
    assert match_labels(["+ve", "-1", "2.0"], ["-ve", "1", "2"]) == {"2.0": "2"}
    assert match_labels(["a b", "a-b"], ["a b", "a_b"]) == {"a b": "a b"}


@pytest.mark.parametrize("label", ["helthy", "Heallthy", "haelthy"])
def test_suggest_label_offers_the_class_of_a_typo(label):
    assert "'healthy'" in suggest_label(label, ["rust", "healthy"])


@pytest.mark.parametrize(
    ("label", "class_name"),
    [
        ("bacterial spot", "tomato bacterial wilt"),
        ("tomato early blight", "tomato late blight"),
        ("tomato leaf spot", "tomato leaf rot"),
        ("unhealthy", "healthy"),
        ("stage 12", "stage 1"),
        ("virus X", "virus Y"),
    ],
)
def test_suggest_label_offers_no_other_class(label, class_name):
    assert suggest_label(label, [class_name]) == ""


def test_held_out_labels_take_the_training_spelling(tmp_path):
    create_empty_files(
        tmp_path, "train/bean_rust/1.jpg", "train/mite/2.jpg", "test/Bean Rust/3.jpg"
    )
    assert {record.label for record in read_layout(tmp_path).records} == {"bean_rust", "mite"}


def test_model_spelling_takes_precedence_over_training_spelling(tmp_path):
    create_empty_files(tmp_path, "train/BEAN-RUST/1.jpg", "train/mite/2.jpg", "val/bean_rust/3.jpg")
    records = read_layout(tmp_path, known=["Bean rust"]).records
    assert [record.label for record in records] == ["Bean rust", "mite", "Bean rust"]


def test_two_training_spellings_raise_in_every_layout(tmp_path):
    create_empty_files(tmp_path, "bean_rust/1.jpg", "bean rust/2.jpg")
    for data in (tmp_path, [(path, path.parent.name) for path in tmp_path.glob("*/*")]):
        with pytest.raises(PestzooError, match="'bean rust' and 'bean_rust'"):
            read_layout(data)


def test_evaluate_matches_labels_to_the_model(shared_run, tmp_path):
    data = make_images(tmp_path, {"red": 2, "blue": 1})
    (data / "red").rename(data / "RED")
    result = pestzoo.evaluate(shared_run, data, strangers=True)
    assert (result["per_class"].keys(), result["accuracy"]) == ({"red", "blue"}, 1)
    assert result["strangers"] == {}


def test_unknown_class_error_has_suggestion_and_strangers_option(shared_run, command, tmp_path):
    status, _, error = command("eval", shared_run, make_images(tmp_path, {"gren": 1}))
    assert (status, "Did you mean 'green'" in error, "--strangers" in error) == (1, True, True)


def test_classifier_matches_requested_classes(shared_run, shared_images):
    classifier, image = pestzoo.load(shared_run), shared_images / "red/0.png"
    (prediction,) = classifier.predict(image, classes=["RED", "Blue", "red"])
    assert list(prediction.probabilities) == ["blue", "red"]
    assert classifier.heatmap(image, "Red").label == "red"


@pytest.mark.parametrize("new_name", ["red", "RED"])
def test_training_keeps_the_classifier_of_matching_classes(
    new_name, shared_run, image_directory, tmp_path
):
    (image_directory / "red").rename(image_directory / new_name)  # "RED" sorts before "blue"
    run = train_tiny(image_directory, tmp_path / "run", model=shared_run, lr=1e-9)
    before, after = pestzoo.load(shared_run), pestzoo.load(run)
    assert after.labels == ["blue", "green", new_name]
    assert ([row["epoch"] for row in run.history], run.validation["accuracy"]) == ([1], 1)
    torch.testing.assert_close(after.model[-1].weight, before.model[-1].weight)
