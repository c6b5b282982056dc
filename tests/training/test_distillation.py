"""Training with a teacher: its cached outputs, the loss, the checkpoint and the refusals."""

import json
import shutil
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from timm.models import save_for_hf
from torch import nn
from torch.nn import functional as F

import pestzoo
from pestzoo import PestzooError, Recipe
from pestzoo.data.dataset import ImageDataset
from pestzoo.data.decoding.images import load_image
from pestzoo.data.preprocessing import Preprocessing
from pestzoo.data.records import Record
from pestzoo.models.adapters import create_adapter
from pestzoo.training import teacher_cache
from pestzoo.training.distributed import DistributedContext
from pestzoo.training.feature_extraction import FeatureExtractor
from pestzoo.training.preparation import create_loader
from pestzoo.training.stages.distillation import DistillationTask
from pestzoo.training.summaries import ModelSummary
from pestzoo.training.teacher import load_teacher
from tests.support import (
    load_weights,
    make_images,
    read_directory_contents,
    save_small_ensemble,
    train_tiny,
)
from tests.training.support import CPU, RESUME_OPTIONS, create_plan, interrupt_run, strip_seconds

LABELS = ["blue", "green", "red"]


class PixelMapNet(nn.Module):
    """A teacher whose feature map is its input, averaged to 16 × 16."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(3, 2)

    def forward_features(self, images):
        return F.adaptive_avg_pool2d(images, 16)

    def forward_head(self, features):
        return self.head(features.mean(dim=(2, 3)))

    def forward(self, images):
        return self.forward_head(self.forward_features(images))


def create_preprocessing(size, crop_mode="squash"):
    return Preprocessing((3, size, size), "bilinear", (0, 0, 0), (1, 1, 1), 1.0, crop_mode)


def save_teacher(directory, architecture="test_convnext", labels=LABELS, **config):
    """Save a random timm model as a plain checkpoint, and return `directory`."""
    model = timm.create_model(architecture, num_classes=len(labels))
    model.pretrained_cfg |= {"crop_mode": "squash", "crop_pct": 1.0} | config
    save_for_hf(model, directory, {"label_names": labels}, safe_serialization=True)
    return directory


@contextmanager
def open_gradient_cache(directory, student_mode, teacher_mode="squash", augment="zoom-flip"):
    """Yield the cache of a `PixelMapNet` on wide color gradients, and the student's first batch."""
    rows, columns = np.indices((64, 128))
    for index in range(4):
        pixels = np.stack([2 * columns, 4 * rows, np.full_like(rows, 60 * index)], axis=-1)
        Image.fromarray(pixels.astype(np.uint8)).save(directory / f"{index}.png")
    records = [Record(directory / f"{index}.png", "ab"[index % 2], "train") for index in range(4)]
    dataset = ImageDataset(records, ["a", "b"], create_preprocessing(32, student_mode))
    context = DistributedContext(CPU)
    teacher = SimpleNamespace(
        adapter=create_adapter(PixelMapNet().eval(), (3, 48, 48)),
        preprocessing=create_preprocessing(48, teacher_mode),
        temperature=1.0,
        class_indices={"a": 0, "b": 1},
    )
    loader = create_loader(dataset, create_plan(Recipe(augment=augment)), context, 1)
    extractor = FeatureExtractor(dataset, context, max_batch_size=3)
    with teacher_cache.create_teacher_cache(teacher, extractor, directory, "float32") as cache:
        yield cache, next(loader.iter_micro_batches(1))


@pytest.mark.parametrize(
    ("crop_mode", "augment"), [("squash", "zoom-flip"), ("center", "zoom-flip"), ("center", "crop")]
)
def test_cached_map_is_cropped_and_flipped_like_the_image(crop_mode, augment, tmp_path):
    with open_gradient_cache(tmp_path, crop_mode, augment=augment) as (cache, batch):
        actual = cache.load_targets(batch)[1] * cache.std + cache.mean
    expected = F.adaptive_avg_pool2d(batch.pixels / 255, 16)
    torch.testing.assert_close(actual, expected, atol=0.03, rtol=0)


@pytest.mark.parametrize(
    ("student_mode", "teacher_mode", "capacity"),
    [("border", "squash", 4), ("squash", "center", 4), ("squash", "squash", 3)],
)
def test_map_is_averaged_if_it_is_unaligned_or_too_large(
    student_mode, teacher_mode, capacity, tmp_path, monkeypatch
):
    monkeypatch.setattr(teacher_cache, "compute_cache_capacity", lambda *_: capacity)
    with open_gradient_cache(tmp_path, student_mode, teacher_mode) as (cache, batch):
        maps = cache.load_targets(batch)[1] * cache.std + cache.mean
    assert maps.shape == (4, 3, 1, 1)
    assert maps[:, 2].flatten().tolist() == pytest.approx(
        [60 * index / 255 for index in batch.indices], abs=0.01
    )


@pytest.mark.parametrize("kind", ["run", "ensemble", "test_vit", "ready"])
def test_cached_logits_give_the_teachers_predictions(kind, shared_run, shared_images, tmp_path):
    name, labels = {
        "run": lambda: (shared_run, ["RED", "Blue"]),
        "ensemble": lambda: (save_small_ensemble(tmp_path / "teacher"), ["y", "x"]),
        "test_vit": lambda: (save_teacher(tmp_path / "teacher", kind), ["red", "blue"]),
        "ready": lambda: ("tomato", ["late blight", "early blight"]),
    }[kind]()
    paths = [shared_images / f"{color}/0.png" for color in LABELS]
    dataset = ImageDataset(
        [Record(path, labels[0], "train") for path in paths], labels, create_preprocessing(16)
    )
    teacher = load_teacher(str(name), labels, tmp_path)
    extractor = FeatureExtractor(dataset, DistributedContext(CPU), max_batch_size=2)
    with teacher_cache.create_teacher_cache(teacher, extractor, tmp_path, "float32") as cache:
        actual = cache.logits.softmax(dim=1)

    classifier = pestzoo.load(name, device="cpu")
    images = torch.stack([classifier.transform(load_image(path)) for path in paths])
    names = [f"{'tomato ' * (kind == 'ready')}{label.lower()}" for label in labels]
    logits = classifier.model(images)[:, [classifier.labels.index(x) for x in names]]
    torch.testing.assert_close(actual, (logits / teacher.temperature).softmax(1), atol=1e-4, rtol=0)


def test_loss_matches_its_definition():
    student = create_adapter(PixelMapNet(), (3, 32, 32))
    task = DistillationTask(student, nn.CrossEntropyLoss(), "float32", None, nn.Conv2d(3, 5, 1))
    images, targets = torch.randn(4, 3, 32, 32), torch.tensor([0, 1, 1, 0])
    teacher_logits, teacher_maps = torch.randn(4, 2), torch.randn(4, 5, 8, 8)

    logits, maps = student.model(images), task.auxiliary(F.avg_pool2d(images, 4))
    p, q = (teacher_logits / 4).softmax(dim=1), (logits / 4).softmax(dim=1)
    expected = 0.3 * F.cross_entropy(logits, targets) + 0.7 * 16 * (p * (p / q).log()).sum() / 4
    for x, y in [(maps, teacher_maps), (maps.sum((2, 3)), teacher_maps.sum((2, 3)))]:
        expected += 15 * (1 - (x * y).sum(dim=1) / x.norm(dim=1) / y.norm(dim=1)).mean()
    torch.testing.assert_close(task(images, targets, teacher_logits, teacher_maps), expected)


def test_student_follows_the_teacher_against_the_labels(shared_run, image_directory, tmp_path):
    for old, new in [("red", "swap"), ("blue", "red"), ("swap", "blue")]:
        (image_directory / old).rename(image_directory / new)
    predictions = []

    class PredictionCallback(pestzoo.Callback):
        def on_epoch_end(self, trainer, row):
            pixels = pestzoo.load(shared_run).transform(load_image(image_directory / "blue/0.png"))
            predictions.append(LABELS[trainer.model(pixels[None]).argmax()])

    for name, teacher in {"labels": None, "student": shared_run}.items():
        options = {"teacher": teacher, "epochs": 6, "callbacks": [PredictionCallback()]}
        train_tiny(image_directory, tmp_path / name, **options)
    assert predictions[5::6] == ["blue", "red"]


def test_default_student_is_calibrated_and_its_card_names_the_teacher(
    command, shared_images, tmp_path, monkeypatch
):
    teacher = save_teacher(tmp_path / "private/`big`", license="cc-by-nc-4.0")
    image_counts, forward = [], timm.models.ConvNeXt.forward_features

    def count_images(model, images):
        image_counts.append(int(images.flatten(1).any(dim=1).sum()))  # A trial pass has zeros.
        return forward(model, images)

    monkeypatch.setattr(timm.models.ConvNeXt, "forward_features", count_images)
    monkeypatch.setattr("pestzoo.training.recorder.select_best_row", lambda history: history[-1])
    options = ["--teacher", teacher, "--epochs", 2, "--img-size", 64, "--out", tmp_path / "small"]
    assert command("train", shared_images, *options)[0] == 0

    config = json.loads((tmp_path / "small/config.json").read_bytes())
    assert config["architecture"] == "efficientnet_lite0"
    assert sum(image_counts) == config["pestzoo"]["photos"]["train"]
    assert config["pestzoo"]["calibration"]["layers"]
    card = (tmp_path / "small/README.md").read_text("utf-8")
    assert "```text\nname: `big`\narchitecture: test_convnext\n" in card
    assert "license: cc-by-nc-4.0" in card
    assert "private" not in card + json.dumps(config)
    assert pestzoo.evaluate(tmp_path / "small", shared_images)["trained_on"] is None


def test_resumed_student_equals_an_uninterrupted_one(shared_images, tmp_path):
    teacher = save_teacher(tmp_path / "teacher")
    options = {"teacher": teacher, "model": "test_resnet", "model_kwargs": {}, "pretrained": False}
    expected = train_tiny(shared_images, tmp_path / "whole", **RESUME_OPTIONS | options)
    directory = interrupt_run(shared_images, tmp_path / "resumed", **options)

    original = shutil.move(teacher, tmp_path / "original")
    save_teacher(teacher)  # It has the same config, and other weights.
    with pytest.raises(PestzooError, match="did not begin with the weights of"):
        pestzoo.finetune(shared_images, out=directory, resume=True)
    actual = pestzoo.finetune(shared_images, out=directory, resume=True, teacher=original)
    assert strip_seconds(actual.history) == strip_seconds(expected.history)
    assert load_weights(directory) == load_weights(expected.folder)


def test_student_with_a_branch_trains_on_few_images(branched_options, shared_run, tmp_path):
    data = make_images(tmp_path / "data", dict.fromkeys(LABELS, 5))
    options = branched_options | {"recipe": Recipe(patience=1), "teacher": shared_run}
    result = pestzoo.finetune(data, out=tmp_path / "run", **options)
    assert [row["step"] for row in result.history[:2]] == ["probe", "distillation"]


def test_teacher_that_was_trained_on_held_out_images_gives_a_warning(
    command, shared_run, shared_images, tmp_path
):
    options = ["--teacher", shared_run, "--model", "tiny_net", "--epochs", 1, "--img-size", 32]
    assert "inflate" not in command("train", shared_images, *options, "--out", tmp_path / "a")[2]
    options += ["--val-fraction", 0.5, "--out", tmp_path / "b"]
    assert "can inflate the student's scores" in command("train", shared_images, *options)[2]


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"teacher": "am_msff_mnv3.beans"}, "lacks the classes 'blue', 'green', 'red'"),
        ({"teacher": "resnet18"}, "resnet18 has only ImageNet weights"),
        ({"teacher": "student.onnx"}, "is an ONNX file"),
        ({"teacher": nn.Identity()}, "teacher must be .* Identity"),
        ({"model": "small_ensemble", "pretrained": False}, "ensemble cannot be the student"),
        ({"model": None, "epochs": 0}, "`teacher` applies to epochs"),
    ],
)
def test_invalid_teacher_or_student_is_refused(
    options, pattern, shared_run, shared_images, tmp_path
):
    with pytest.raises(PestzooError, match=pattern):
        train_tiny(shared_images, tmp_path, **{"teacher": shared_run} | options)


def test_student_cannot_overwrite_its_teacher(run, shared_images):
    contents = read_directory_contents(run)
    with pytest.raises(PestzooError, match="`out` is the directory of"):
        train_tiny(shared_images, run, teacher=run, overwrite=True)
    assert read_directory_contents(run) == contents


def test_plan_bounds_a_students_epochs_and_counts_the_teachers_pass():
    def plan_student(train_count, teacher_flops):
        return create_plan(Recipe(), ModelSummary((4e8,), teacher_flops=teacher_flops), train_count)

    assert plan_student(1500, 4e10).epochs < plan_student(1500, 9e9).epochs
    small, large = plan_student(100, 9e9), plan_student(100_000, 9e9)
    assert (small.epochs, large.epochs) == (20, 5)
    assert (large.frozen, large.frozen_statistics, large.patience) == (0.5, False, 0)
