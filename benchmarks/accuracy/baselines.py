"""Baselines that train with fastai and timm, as those libraries' docs recommend.

Each training function takes a `directory` with the subdirectories train/CLASS and val/CLASS, the
number of `epochs`, a timm `model_name` and the input `size` in pixels. It returns a `Predictor`.
All use bfloat16 wherever pestzoo does, although fastai itself offers it only on a GPU.
"""

import copy
import os
import subprocess
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import timm
import torch
from timm.loss import LabelSmoothingCrossEntropy
from timm.optim import create_optimizer_v2
from timm.scheduler import create_scheduler_v2
from timm.utils import random_seed
from torch import Tensor, nn

from benchmarks.accuracy.datasets import MissingPrerequisiteError
from benchmarks.accuracy.precision import DEVICE, create_autocast, uses_bfloat16
from pestzoo.data.decoding.images import load_image
from pestzoo.data.records import Record
from pestzoo.models.ensemble import MAIN

BATCH_SIZE = 16
TIMM_LEARNING_RATE, TIMM_WEIGHT_DECAY = 1e-4, 0.05

# A function from image paths to their predicted labels.
type Predictor = Callable[[Sequence[Path]], list[str]]


def train_with_fastai(
    directory: Path, epochs: int, model_name: str = MAIN, size: int = 224
) -> Predictor:
    """Train with fastai's `fine_tune`, using the presizing and `aug_transforms` of its tutorial.

    The initial epoch with a frozen backbone counts toward `epochs`.
    """
    from fastai.vision import all as fastai

    fastai.set_seed(0)
    loaders = fastai.ImageDataLoaders.from_folder(
        directory,
        valid="val",
        item_tfms=fastai.Resize(2 * size, method="squish"),
        batch_tfms=fastai.aug_transforms(size=size, min_scale=0.75),
        bs=BATCH_SIZE,
    )
    learner = fastai.vision_learner(loaders, model_name, metrics=fastai.accuracy)
    forward = create_autocast()(learner.model.forward)
    # fastai's tensor subclass adds overhead to every operation, so pass a plain tensor.
    learner.model.forward = lambda images: forward(images.as_subclass(Tensor)).float()
    learner.fine_tune(max(1, epochs - 1))

    def predict(paths: Sequence[Path]) -> list[str]:
        probabilities, _ = learner.get_preds(dl=loaders.test_dl(paths))
        return [loaders.vocab[index] for index in probabilities.argmax(dim=1)]

    return predict


def train_with_timm(
    directory: Path, epochs: int, model_name: str = MAIN, size: int = 224
) -> Predictor:
    """Train in a plain loop over timm's components, and keep the best validation epoch.

    The settings are those that `train_with_timm_script` passes to timm's train.py.
    """
    random_seed(0)
    train_dataset = timm.data.create_dataset("", str(directory / "train"))
    class_indices = train_dataset.reader.class_to_idx
    val_dataset = timm.data.create_dataset("", str(directory / "val"), class_map=class_indices)
    model = timm.create_model(model_name, pretrained=True, num_classes=len(class_indices))
    model.to(DEVICE)
    data_config = timm.data.resolve_data_config({"img_size": size}, model=model)
    loader_options = {"batch_size": BATCH_SIZE, "num_workers": 2, "device": DEVICE, **data_config}
    val_loader = timm.data.create_loader(val_dataset, **loader_options)
    loader_options["interpolation"] = "random"
    train_loader = timm.data.create_loader(train_dataset, is_training=True, **loader_options)
    optimizer = create_optimizer_v2(
        model, "adamw", lr=TIMM_LEARNING_RATE, weight_decay=TIMM_WEIGHT_DECAY
    )
    scheduler, _ = create_scheduler_v2(
        optimizer,
        num_epochs=epochs,
        warmup_epochs=1,
        step_on_epochs=False,
        updates_per_epoch=len(train_loader),
    )
    criterion = LabelSmoothingCrossEntropy(0.1)

    @create_autocast()
    def compute_logits(images: Tensor) -> Tensor:
        return model(images.contiguous(memory_format=torch.channels_last)).float()

    best_model, best_correct_count = model, -1
    for epoch in range(epochs):
        model.train()
        for step, (images, targets) in enumerate(train_loader, epoch * len(train_loader) + 1):
            criterion(compute_logits(images), targets).backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step_update(step)
        model.eval()
        with torch.no_grad():
            correct_count = sum(
                int((compute_logits(images).argmax(dim=1) == targets).sum())
                for images, targets in val_loader
            )
        if correct_count > best_correct_count:
            best_model, best_correct_count = copy.deepcopy(model).cpu(), correct_count
    return _create_timm_predictor(best_model, list(class_indices), size)


def train_with_timm_script(
    directory: Path, epochs: int, model_name: str = MAIN, size: int = 224
) -> Predictor:
    """Train with timm's train.py, using AdamW at a fine-tuning learning rate.

    The script's own defaults are for training on ImageNet from scratch.

    Raises:
        MissingPrerequisiteError: The environment variable TIMM_TRAIN_SCRIPT is not set.
    """
    if "TIMM_TRAIN_SCRIPT" not in os.environ:
        raise MissingPrerequisiteError("Set TIMM_TRAIN_SCRIPT to the path of timm's train.py.")
    labels = sorted(path.name for path in (directory / "train").iterdir())
    class_map = directory / "classes.txt"
    class_map.write_text("\n".join(labels), "utf-8")
    command = [sys.executable, os.environ["TIMM_TRAIN_SCRIPT"], "--class-map", str(class_map)]
    command += ["--data-dir", str(directory), "--output", str(directory)]
    command += (
        f"--val-split val --model {model_name} --pretrained --num-classes {len(labels)} "
        f"--img-size {size} --batch-size {BATCH_SIZE} --opt adamw --lr {TIMM_LEARNING_RATE} "
        f"--weight-decay {TIMM_WEIGHT_DECAY} --sched-on-updates --warmup-epochs 1 "
        f"--epochs {epochs} --device {DEVICE} --channels-last --experiment run"
    ).split()
    if uses_bfloat16():
        command += ["--amp", "--amp-dtype", "bfloat16"]
    subprocess.run(command, check=True)
    model = timm.create_model(model_name, num_classes=len(labels)).eval()
    timm.models.load_checkpoint(model, str(directory / "run/model_best.pth.tar"), weights_only=True)
    return _create_timm_predictor(model, labels, size)


def link_class_directories(records: Iterable[Record], output_directory: Path) -> None:
    """Symlink the images of `records`, except the test split, in `output_directory`/SPLIT/CLASS."""
    for index, record in enumerate(records):
        if record.split != "test":
            class_directory = output_directory / str(record.split) / record.label
            class_directory.mkdir(parents=True, exist_ok=True)
            (class_directory / f"{index}{record.path.suffix}").symlink_to(record.path.resolve())


def _create_timm_predictor(model: nn.Module, labels: Sequence[str], size: int) -> Predictor:
    data_config = timm.data.resolve_data_config({"img_size": size}, model=model)
    transform = timm.data.create_transform(**data_config)

    @torch.no_grad()
    def predict(paths: Sequence[Path]) -> list[str]:
        return [labels[model(transform(load_image(path))[None]).argmax()] for path in paths]

    return predict
